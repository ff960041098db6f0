"""GGUF for llama.cpp: Llama and Qwen models, float or ternary."""

import logging
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treadle.errors import import_extra
from treadle.export import gguf_vocabulary
from treadle.export.weight_files import narrowed
from treadle.model.ternary.layout import TernaryLayout
from treadle.model.ternary.quantize import ternary_weights

log = logging.getLogger(__name__)

ARCHITECTURES = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3"}
DTYPES = ("f16", "q8_0", "bf16", "f32")
MARK = "treadle.format_version"
BLOCK, TERNARY_BLOCK = 32, 256  # weights that share a scale in Q4_0 and Q8_0, and in TQ2_0


def unsupported_reason(config: Any, tokenizer: Any, layout: TernaryLayout | None) -> str | None:
    """Why llama.cpp could not run this model as it was trained, or None if it can."""
    if config.model_type not in ARCHITECTURES:
        return f"treadle writes GGUF for {', '.join(ARCHITECTURES)}, and this model is {config.model_type}"
    if layout and layout.norm == "all":
        return "llama.cpp has no place for the extra norms of ternary.norm=all"
    if config.hidden_act not in ("silu", "swish"):
        return f"llama.cpp would use SiLU in place of {config.hidden_act}"
    window = getattr(config, "sliding_window", None)
    is_windowed = "sliding_attention" in getattr(config, "layer_types", ["sliding_attention"])
    if config.model_type != "llama" and is_windowed and window and window < config.max_position_embeddings:
        return "llama.cpp would ignore its sliding window"
    rope = config.rope_parameters["rope_type"]
    if rope not in ("default", "linear") and (rope, config.model_type) != ("llama3", "llama"):
        return f"treadle does not write {rope} rotary scaling to GGUF"
    if config.model_type == "qwen3" and config.attention_bias:
        return "llama.cpp's qwen3 has no attention biases"
    if config.model_type == "qwen2" and _head_size(config) * config.num_attention_heads != config.hidden_size:
        return "llama.cpp's qwen2 takes no head_dim of its own"
    return gguf_vocabulary.unsupported_reason(tokenizer)


def is_export(path: Path) -> bool:
    with path.open("rb") as file:
        head = file.read(256)
    return head.startswith(b"GGUF") and MARK.encode() in head


def write(model: Any, tokenizer: Any, stop_ids: list[int], path: Path, name: str, dtype: str) -> None:
    """`dtype` is that of the matrices which are not ternary. `model` is in fp32, with latent weights if ternary."""
    gguf = import_extra("gguf")
    config, layout = model.config, TernaryLayout.of(model.config)
    architecture = ARCHITECTURES[config.model_type]
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_uint32(MARK, 1)
    writer.add_name(name)
    _write_settings(writer, config)
    gguf_vocabulary.write(writer, tokenizer, config.vocab_size, stop_ids)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], config.num_hidden_layers)
    ternary = {layer.weight for layer in layout.layers(model).values()} if layout else set()
    counts: Counter[str] = Counter()
    odd = 0
    for key, parameter in model.named_parameters():
        tensor = parameter.detach()
        if architecture == "llama" and key.split(".")[-2] in ("q_proj", "k_proj"):
            tensor = _pairs_side_by_side(tensor, _head_size(config))
        data, kind = _ternary(tensor) if parameter in ternary else _float(key, tensor, dtype)
        counts[kind] += tensor.ndim > 1
        odd += kind == "F16" and (parameter in ternary or dtype == "q8_0")
        writer.add_tensor(names.get_name(key, (".weight", ".bias")), data, raw_dtype=gguf.GGMLQuantizationType[kind])
    if config.rope_parameters["rope_type"] == "llama3":
        size = _head_size(config)
        plain = config.rope_parameters["rope_theta"] ** -(torch.arange(0, size, 2) / size)
        writer.add_tensor("rope_freqs.weight", (plain / model.model.rotary_emb.inv_freq).numpy())
    commonest = counts.most_common(1)[0][0]
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if commonest == "F32" else f"MOSTLY_{commonest}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()
    log.info("Matrices: %s.", ", ".join(f"{count} in {kind}" for kind, count in counts.most_common() if count))
    if counts["Q4_0"]:
        log.info("Q4_0 holds ternary weights exactly. TQ2_0 is half the size, but needs widths that divide by 256.")
    if odd:
        log.warning("%d matrices have a width that does not divide by %d, and so are written in F16.", odd, BLOCK)


def _write_settings(writer: Any, config: Any) -> None:
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(_head_size(config))
    writer.add_value_length(_head_size(config))
    writer.add_rope_dimension_count(_head_size(config))
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    if config.rope_parameters["rope_type"] == "linear":
        writer.add_rope_scaling_type(import_extra("gguf").RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(config.rope_parameters["factor"])


def _head_size(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _pairs_side_by_side(rows: Tensor, head_size: int) -> Tensor:
    """Reorder a head's rows for RoPE: transformers pairs its two halves, and llama.cpp's llama pairs neighbours."""
    return rows.unflatten(0, (-1, 2, head_size // 2)).transpose(1, 2).flatten(0, 2)


def _float(key: str, tensor: Tensor, dtype: str) -> tuple[np.ndarray, str]:
    gguf = import_extra("gguf")
    kind = "F32" if tensor.ndim == 1 else "F16" if dtype == "q8_0" and tensor.shape[1] % BLOCK else dtype.upper()
    if kind == "F16":
        return narrowed(key, tensor, torch.float16).numpy(), kind
    return gguf.quantize(tensor.numpy(), gguf.GGMLQuantizationType[kind]), kind


def _ternary(latent: Tensor) -> tuple[np.ndarray, str]:
    gguf = import_extra("gguf")
    signs, scale = ternary_weights(latent)
    if latent.shape[1] % TERNARY_BLOCK == 0:
        return gguf.quantize((signs * scale).numpy(), gguf.GGMLQuantizationType.TQ2_0), "TQ2_0"
    if latent.shape[1] % BLOCK:
        return (signs * scale).half().numpy(), "F16"
    # gguf's own Q4_0 quantiser would put one sign at -8 steps and the other at 7, which is 12.5% off.
    low, high = (signs + 8).to(torch.uint8).view(len(signs), -1, 2, BLOCK // 2).unbind(2)
    scales = scale.half()[None].view(torch.uint8).expand(*low.shape[:2], 2)
    return torch.cat([scales, low | high << 4], -1).flatten(1).numpy(), "Q4_0"
