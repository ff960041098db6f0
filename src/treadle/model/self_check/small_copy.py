"""A small random copy of an architecture, with one layer of each kind, on which the self-check runs."""

from typing import Any

import torch
from torch import nn

from treadle.model.architecture import as_language_model, auto_class, non_text_parts, towers
from treadle.model.loading.weights import initialize, modules_outside
from treadle.model.vision.parts import vision_parts

VOCABULARY = 96
MAX_PARAMETERS = 40_000_000

_AT_MOST = {
    **dict.fromkeys(["vocab_size", "vocab_size_per_layer_input", "unpadded_vocab_size"], VOCABULARY),
    **dict.fromkeys(["intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size"], 32),
    **dict.fromkeys(["shared_intermediate_size", "intermediate_size_mlp", "n_inner", "ffn_dim"], 32),
    **dict.fromkeys(["moe_shared_expert_intermediate_size", "share_expert_dim", "decoder_ffn_dim"], 32),
    **dict.fromkeys(["q_lora_rank", "kv_lora_rank", "o_lora_rank"], 32),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"], 4),
    **dict.fromkeys(["num_experts_per_tok", "num_experts_per_token", "moe_k", "first_k_dense_replace"], 2),
    **dict.fromkeys(["n_group", "topk_group", "num_expert_group", "n_groups", "mamba_n_groups"], 1),
    **dict.fromkeys(["sliding_window", "attention_chunk_size", "window_size", "floor_scale"], 4),
    **dict.fromkeys(["index_topk", "index_kpool"], 4),
    **dict.fromkeys(["attn_logit_softcapping", "final_logit_softcapping"], 2.0),
    **dict.fromkeys(["pad_token_id", "bos_token_id"], 0),
    # Recurrent layers, which are slow where their kernels are missing.
    **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim", "linear_head_dim"], 16),
    **dict.fromkeys(["mamba_d_state", "ssm_state_size", "state_size", "mamba_chunk_size", "chunk_size"], 8),
    **dict.fromkeys(["linear_num_key_heads", "linear_num_heads", "index_n_heads", "index_num_heads", "o_groups"], 2),
}
_HEADS = (
    "decoder_attention_heads",
    "encoder_attention_heads",
    "swa_num_attention_heads",
    "num_sliding_attention_heads",
)
_TOWER_WIDTH = 32
_PROJECTOR_WIDTHS = ("projector_hidden_size", "projection_hidden_size", "alignment_intermediate_size")


def shrunken(config: Any) -> Any:
    """Return a copy of the configuration with small sizes and few layers. Vision and audio towers keep their size,
    because `random_model` leaves them out. The copy predicts tokens even if the model has a score head, since that
    checks the backbone at every position."""
    config = as_language_model(config)
    text = config.get_text_config()
    for name, part in vars(config).items():
        if part is text:
            setattr(config, name, shrunken(text))
            return config
    for name in config.sub_configs:
        if (part := getattr(config, name, None)) is not None:
            setattr(config, name, shrunken(part))
    by_layer = _take_settings_by_layer(config)
    if keys := getattr(config, "linear_num_key_heads", None):
        config.linear_num_value_heads = min(keys, 2) * min(2, config.linear_num_value_heads // keys)
    for key, limit in _AT_MOST.items():
        if isinstance(value := getattr(config, key, None), int | float) and value > limit:
            setattr(config, key, limit)
        elif key == "intermediate_size" and isinstance(value, list):
            config.intermediate_size = [min(each, limit) for each in value]
    _keep_two_heads(config)
    if by_layer:
        shrunk = {*_AT_MOST, "num_attention_heads", "num_key_value_heads"}
        config.per_layer_config = {
            n: {k: v for k, v in each.items() if k not in shrunk} for n, each in by_layer.items()
        }
    return keep_few_layers(config)


def with_small_tower(config: Any) -> Any:
    """Cut a shrunken configuration's vision tower, in place, to a narrow layer or two. Pictures keep their size."""
    tower, text_width = config.vision_config, config.get_text_config().hidden_size
    values = vars(tower)
    width_key = "embed_dim" if "embed_dim" in values else "hidden_size"  # Qwen2-VL's `hidden_size` is its output's.
    depth = 2 if values.get("deepstack_visual_indexes") else 1  # Qwen3-VL also takes features from within it.
    small = {
        **dict.fromkeys(["hidden_size", "out_hidden_size", "text_hidden_size", "adapter_out_dim"], text_width),
        **dict.fromkeys(["num_heads", "num_attention_heads", "num_key_value_heads"], 1),
        **dict.fromkeys(["depth", "num_hidden_layers"], depth),
        **dict.fromkeys([width_key, "intermediate_size", "mlp_dim", "projection_intermediate_size"], _TOWER_WIDTH),
        **dict.fromkeys(["projector_input_dim", "projector_output_dim", "vision_output_dim"], _TOWER_WIDTH),
        **dict.fromkeys(["projection_hidden_dim", "adapter_in_dim", "moe_intermediate_size"], _TOWER_WIDTH),
        "head_dim": _TOWER_WIDTH,
        "fullatt_block_indexes": [0],
        "projection_dim": text_width,
        "deepstack_visual_indexes": [0, 1][: len(values.get("deepstack_visual_indexes") or ())],
    }
    if "pixel_shuffle_ratio" in values:  # Llama 4's projector takes the size of its input from this key.
        small["intermediate_size"] = round(_TOWER_WIDTH / tower.pixel_shuffle_ratio**2)
    if config.model_type.startswith("ovis"):  # Its tower chooses among visual tokens, which have embeddings.
        small["vocab_size"] = VOCABULARY
    for key in {"layer_types", "mlp_layer_types"} & values.keys():
        small[key] = values[key] and values[key][:depth]
    for key in small.keys() & values.keys():
        setattr(tower, key, small[key])
    if perceiver := getattr(config, "perceiver_config", None):  # Idefics2's projector
        perceiver.hidden_size = text_width
    of_projector = dict.fromkeys(_PROJECTOR_WIDTHS, _TOWER_WIDTH) | {"projection_dim": text_width}
    of_projector["out_hidden_size"] = _TOWER_WIDTH * values.get("merge_size", 1) ** 2
    for key in of_projector.keys() & vars(config).keys():
        setattr(config, key, of_projector[key])
    if isinstance(layers := getattr(config, "vision_feature_layer", None), list | tuple):
        config.vision_feature_layer = [-1, -2][: len(layers)]
    return config


def _take_settings_by_layer(config: Any) -> dict[int, dict[str, Any]]:
    """Remove and return the configuration's `per_layer_config`. While it is present, the keys in it can't be read or
    set for all layers at once."""
    if settings := config.to_dict().get("per_layer_config"):
        config.per_layer_config = None
    return {int(layer): values for layer, values in (settings or {}).items()}


def _keep_two_heads(config: Any) -> None:
    """Cut the configuration to two attention heads. They keep their size, because the RoPE settings depend on it."""
    heads, width = getattr(config, "num_attention_heads", None) or 0, getattr(config, "hidden_size", None)
    own_size = vars(config).get("head_dim") or vars(config).get("v_head_dim")
    if heads <= 2 or not width or (width % heads and not own_size):
        return
    if shared := getattr(config, "num_key_value_heads", None):
        config.num_key_value_heads = 2 if shared == heads else 1
    config.hidden_size = 64 if own_size and own_size * heads != width else width // heads * 2
    config.num_attention_heads = 2
    values = vars(config)
    values.update({key: 2 for key in _HEADS if values.get(key)})
    if values.get("word_embed_proj_dim") == width:
        values["word_embed_proj_dim"] = config.hidden_size
    if values.get("swa_num_key_value_heads"):
        config.swa_num_key_value_heads = 1
    if values.get("num_attention_heads_per_layer"):
        config.num_attention_heads_per_layer = [2] * len(config.num_attention_heads_per_layer)
    if values.get("mamba_d_head") and values.get("mamba_n_heads"):
        inner = values.get("mamba_d_ssm") or config.mamba_expand * config.hidden_size
        config.mamba_n_heads, config.mamba_d_head = 2, inner // 2


def keep_few_layers(config: Any) -> Any:
    """Cut `config`, in place, to its first few layers, which include at least one layer of each kind."""
    if layers := getattr(config, "num_hidden_layers", 0):
        by_layer = {
            key: value for key, value in vars(config).items() if isinstance(value, list) and len(value) == layers
        }
        kinds = [repr([values[layer] for values in by_layer.values()]) for layer in range(layers)]
        # At least four layers are kept, in case they follow a pattern that no list in the configuration shows.
        kept = min(layers, max(4, 1 + max(map(kinds.index, set(kinds)))))
        # Gemma's last layers read the keys and values of earlier ones of their kind.
        if is_repeated := bool(getattr(config, "num_kv_shared_layers", 0)) and 2 * kept <= layers:
            config.num_kv_shared_layers = kept
        elif getattr(config, "num_kv_shared_layers", 0):
            return config
        settings = _take_settings_by_layer(config)
        config.num_hidden_layers = total = kept * (1 + is_repeated)
        if settings:
            config.per_layer_config = {
                layer: settings[layer % kept] for layer in range(total) if layer % kept in settings
            }
        for key, values in by_layer.items():
            setattr(config, key, values[:kept] * (1 + is_repeated))
    return config


def random_model(config: Any, trust_remote_code: bool, with_tower: bool = False) -> Any:
    """Build a shrunken configuration's model with random weights, in fp32. It has a vision tower only on request."""
    options = {"dtype": torch.float32, "attn_implementation": "eager", "trust_remote_code": trust_remote_code}
    with torch.device("meta"):
        model = auto_class(config).from_config(config, **options)
    is_multimodal = bool(non_text_parts(model))
    part: Any
    for name, part in non_text_parts(model).items():
        if with_tower and name in vision_parts(model):
            if part in towers(model).values() and part._supports_sdpa:  # Its scores would take a gigabyte.
                part.set_attn_implementation("sdpa")
            continue
        if part in towers(model).values() or sum(map(torch.numel, part.parameters())) > MAX_PARAMETERS / 8:
            model.set_submodule(name, nn.Identity())
    if model.num_parameters() > MAX_PARAMETERS:
        raise ValueError("it stays too large")
    if is_multimodal:
        initialize(model, 0, list(modules_outside(model, [])))
    else:
        model = auto_class(config).from_config(config, **options)
    with torch.no_grad():
        for parameter in model.parameters():  # nothing stays at zero or one, where a mistake could hide
            parameter += torch.randn_like(parameter) * (0.1 if parameter.ndim < 2 else parameter.shape[-1] ** -0.5)
        model.get_output_embeddings().weight *= 3
        steady(model)
    return model.eval()


def steady(model: Any) -> None:
    """Adjust the parts of a random model that would otherwise magnify rounding errors a hundredfold."""
    for module in model.modules():
        if isinstance(rates := getattr(module, "A_log", None), nn.Parameter):
            # A recurrent state that fades at once would also hide a leak from one example into the next.
            rates.data -= 6
            if hasattr(getattr(module, "norm", None), "variance_epsilon"):
                module.norm.variance_epsilon = 1e-2  # it would blow an output near zero up to full size
        if getattr(module, "scaling", None) == 1 and hasattr(getattr(module, "q_norm", None), "weight"):
            module.q_norm.weight.data *= module.head_dim**-0.5  # Gemma 3n and later do not scale attention scores.
