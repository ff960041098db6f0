"""Writing a GGUF file for llama.cpp: converting and quantising the tensors of a float or ternary model."""

import logging
import shutil
import subprocess
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from treadle.errors import InputError, TreadleError, import_extra
from treadle.export.gguf import settings as gguf_settings
from treadle.export.gguf import vocabulary as gguf_vocabulary
from treadle.export.gguf.vocabulary import Vocabulary
from treadle.export.weight_files import narrowed
from treadle.model.architecture import backbone
from treadle.model.loading.ternary_layout import TernaryLayout
from treadle.model.loading.ternary_weights import gain_of, ternary_weights
from treadle.model.loading.weights import find_blocks

log = logging.getLogger(__name__)

ARCHITECTURES = {
    "llama": "llama",
    "mistral": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3_moe": "qwen3moe",
    "gemma3_text": "gemma3",
    "phi3": "phi3",
}
K_QUANTS = ("q4_k_m", "q5_k_m", "q6_k")  # These types are made by llama.cpp's own quantiser.
DTYPES = ("f16", "q8_0", "bf16", "f32", *K_QUANTS)
QUANTISER = "llama-quantize"
MARK = "treadle.format_version"  # the metadata key by which treadle recognises its own exports
BLOCK, TERNARY_BLOCK = 32, 256  # weights that share a scale in Q4_0 and Q8_0, and in TQ2_0


def unsupported_reason(config: Any, tokenizer: Any, layout: TernaryLayout | None, is_chat: bool) -> str | None:
    """Return the reason why llama.cpp could not run this model as it was trained, or None if it can."""
    if (config := config.get_text_config()).model_type not in ARCHITECTURES:
        return f"treadle writes GGUF for {', '.join(ARCHITECTURES)}, and this model is {config.model_type}"
    if layout and layout.norm == "all":
        return "llama.cpp has no place for the extra norms of ternary.norm=all"
    return gguf_settings.unsupported_reason(config) or gguf_vocabulary.unsupported_reason(tokenizer, is_chat)


def require_quantiser(dtype: str) -> None:
    """Raise InputError if `dtype` is a K-quant and llama-quantize is not on the PATH."""
    if dtype in K_QUANTS and not shutil.which(QUANTISER):
        raise InputError(f"--dtype {dtype} needs llama.cpp's {QUANTISER} on the PATH. Install it, or use --dtype q8_0.")


def is_export(path: Path) -> bool:
    """Return whether a file is a GGUF file that treadle wrote."""
    with path.open("rb") as file:
        head = file.read(256)
    return head.startswith(b"GGUF") and MARK.encode() in head


def write(model: Any, vocabulary: Vocabulary, path: Path, name: str, dtype: str) -> None:
    """Write a model and its tokenizer to a GGUF file.

    `model` must be in fp32, with latent weights if it is ternary. `dtype` applies to the matrices that are not ternary,
    but those in a ternary model's blocks are written in 8 bits, unless it is f32.
    """
    if dtype not in K_QUANTS:
        return _write(model, vocabulary, path, name, dtype)
    with tempfile.TemporaryDirectory(prefix=".", suffix=".draft", dir=path.parent) as scratch:
        _write(model, vocabulary, whole := Path(scratch) / "f16.gguf", name, "f16")
        done = subprocess.run([QUANTISER, whole, path, dtype.upper()], capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise TreadleError(f"{QUANTISER} failed: {' '.join(done.stderr.splitlines()[-2:])}")
    log.info("%s has quantised the matrices to %s.", QUANTISER, dtype.upper())


def _write(model: Any, vocabulary: Vocabulary, path: Path, name: str, dtype: str) -> None:
    gguf = import_extra("gguf")
    config, layout = model.config.get_text_config(), TernaryLayout.of(model.config)
    if config is not model.config:
        log.warning("The GGUF file holds the language model alone, without its vision tower.")
    architecture = ARCHITECTURES[config.model_type]
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_uint32(MARK, 1)
    writer.add_name(gguf_vocabulary.model_name(name, vocabulary.tokenizer))
    gguf_settings.write(writer, config, backbone(model).rotary_emb)
    gguf_vocabulary.write(writer, vocabulary, config.vocab_size)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], config.num_hidden_layers)
    ternary = {layer.weight for layer in layout.layers(model).values()} if layout else set()
    in_blocks = set(nn.ModuleList(find_blocks(model)).parameters()) if layout and dtype != "f32" else set()
    counts: Counter[str] = Counter()
    f16_fallbacks = 0
    for key, parameter, tensor in _tensors(model, architecture, gguf_settings.head_size(config), ternary):
        own_dtype = "q8_0" if parameter in in_blocks else dtype
        data, kind = _ternary(tensor) if parameter in ternary else _float(key, tensor, own_dtype)
        counts[kind] += tensor.ndim > 1
        f16_fallbacks += kind == "F16" and (parameter in ternary or own_dtype == "q8_0")
        writer.add_tensor(names.get_name(key, (".weight", ".bias")), data, raw_dtype=gguf.GGMLQuantizationType[kind])
    commonest = counts.most_common(1)[0][0]
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if commonest == "F32" else f"MOSTLY_{commonest}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    with closing(writer):
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    log.info("Matrices: %s.", ", ".join(f"{count} in {kind}" for kind, count in counts.most_common() if count))
    if counts["Q4_0"]:
        log.info("Q4_0 holds ternary weights exactly. TQ2_0 is half the size, but needs widths that divide by 256.")
    if f16_fallbacks:
        log.warning(
            "%d matrices have a width that does not divide by %d, and so are written in F16.", f16_fallbacks, BLOCK
        )


def as_stored(model: Any, path: Path) -> Iterator[tuple[Tensor, Callable[[], Tensor]]]:
    """Yield each matrix of a float model, with a function that reads it back from the GGUF file at `path`.

    The function dequantises the matrix and restores transformers' layout. Stacked experts are left out.
    """
    gguf, config = import_extra("gguf"), model.config.get_text_config()
    architecture, head_size = ARCHITECTURES[config.model_type], gguf_settings.head_size(config)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], config.num_hidden_layers)
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}

    def read(key: str) -> Tensor:
        tensor = stored[names.get_name(key, (".weight", ".bias"))]
        values = torch.from_numpy(np.array(gguf.dequantize(tensor.data, tensor.tensor_type), np.float32))
        if architecture == "llama" and key.endswith(("q_proj.weight", "k_proj.weight")):
            return values.unflatten(0, (-1, head_size // 2, 2)).transpose(1, 2).flatten(0, 2)
        return values

    for key, parameter, tensor in _tensors(model, architecture, head_size, set()):
        if tensor.ndim == 2:
            yield parameter, partial(read, key)


def _tensors(model: Any, architecture: str, head_size: int, ternary: set) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Yield each tensor's name as the gguf package knows it, its parameter, and its values in llama.cpp's layout."""
    parameters = dict(backbone(model).named_parameters("model"))
    if (head := model.get_output_embeddings().weight) is not model.get_input_embeddings().weight:
        parameters["lm_head.weight"] = head
    for key, parameter in parameters.items():
        tensor, (holder, _, last) = parameter.detach(), key.rpartition(".")
        if parameter in ternary:
            signs, scale = ternary_weights(tensor)
            log_scale = parameters.get(f"{holder}.log_scale", torch.zeros(1))
            tensor = signs * (scale * gain_of(log_scale, torch.float32))[:, None]
        if last == "log_scale":
            continue
        if last == "gate_up_proj":
            for name, half in zip(("gate_proj", "up_proj"), tensor.chunk(2, 1), strict=True):
                yield f"{holder}.{name}.weight", parameter, half.contiguous()
        elif last == "down_proj":
            yield f"{key}.weight", parameter, tensor
        elif architecture == "llama" and holder.endswith(("q_proj", "k_proj")):
            yield key, parameter, _pairs_side_by_side(tensor, head_size)
        else:  # transformers stores the gain of Gemma's norms minus one.
            yield key, parameter, tensor + 1 if architecture == "gemma3" and holder.endswith("norm") else tensor


def _pairs_side_by_side(rows: Tensor, head_size: int) -> Tensor:
    """Reorder a head's rows for RoPE: transformers pairs its two halves, and llama.cpp's llama pairs neighbours."""
    return rows.unflatten(0, (-1, 2, head_size // 2)).transpose(1, 2).flatten(0, 2)


def _float(key: str, tensor: Tensor, dtype: str) -> tuple[np.ndarray, str]:
    """Return a float tensor's data in `dtype`, or in a wider type if it needs one, and the GGML type's name."""
    gguf = import_extra("gguf")
    # Rounding an MoE router's weights would make it choose other experts.
    is_exact = tensor.ndim == 1 or key.endswith(".gate.weight")
    kind = "F32" if is_exact else "F16" if dtype == "q8_0" and tensor.shape[-1] % BLOCK else dtype.upper()
    if kind == "F16":
        return narrowed(key, tensor, torch.float16).numpy(), kind
    return gguf.quantize(tensor.numpy(), gguf.GGMLQuantizationType[kind]), kind


def _ternary(weight: Tensor) -> tuple[np.ndarray, str]:
    """Return a ternary matrix's data in the smallest GGML type that fits its width, and the name of that type.

    Each row of `weight` must consist of -1, 0 and 1, multiplied by one scale.
    """
    gguf = import_extra("gguf")
    if weight.shape[1] % TERNARY_BLOCK == 0:
        return gguf.quantize(weight.numpy(), gguf.GGMLQuantizationType.TQ2_0), "TQ2_0"
    if weight.shape[1] % BLOCK:
        return weight.half().numpy(), "F16"
    # gguf's own Q4_0 quantiser would put one sign at -8 steps and the other at 7, which is 12.5% off.
    low, high = (weight.sign() + 8).to(torch.uint8).view(len(weight), -1, 2, BLOCK // 2).unbind(2)
    scales = weight.abs().amax(1).half()[:, None, None].view(torch.uint8).expand(*low.shape[:2], 2)
    return torch.cat([scales, low | high << 4], -1).flatten(1).numpy(), "Q4_0"
