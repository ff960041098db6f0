"""A tiny random checkpoint of any architecture that transformers has, in the class that is published for it."""

import re
import tempfile
from functools import partial

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.auto import modeling_auto

from tests.support import helpers
from treadle.model.self_check.small_copy import shrunken, steady

CAUSAL, WITH_IMAGES = (
    modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)
TYPES = sorted({*CAUSAL, *WITH_IMAGES})
VOCABULARY = 320
MOST_PARAMETERS = 100e6

_EXPERTS = {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2}
_HEAD = {"head_dim": 128}
_MROPE = {
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.5,
        "mrope_section": [8, 12, 12],
    }
}
_MROPE_BY_LAYER = {
    "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [22, 22, 20]}}
}
_CONVOLUTIONS = {"num_hidden_layers": 4, "layer_types": ["conv", "full_attention"] * 2}
_INDEXER = {
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 256,
    "indexer_budget": 8,
    "indexer_compress_ratio": 2,
}
_SMALL = {"hidden_size": 64, "num_hidden_layers": 2}
TEXT_CHANGES = {  # where the defaults make no model, none that can be made small, or none like the published ones
    **dict.fromkeys(["hunyuan_v1_dense", "hunyuan_v1_moe", "hunyuan_vl", "ministral", "seed_oss"], _HEAD),
    **dict.fromkeys(["glm4_moe", "qwen3_omni_moe_thinker"], _HEAD),
    **dict.fromkeys(["glm4v", "glm46v", "glmga"], _MROPE),
    **dict.fromkeys(["dots1", "deepseek_v2"], _EXPERTS),
    **dict.fromkeys(["lfm2", "lfm2_vl", "lfm2_moe"], _CONVOLUTIONS),
    **dict.fromkeys(["qwen4_exp", "qwen4_exp_text"], _INDEXER),
    "glm4v_moe": _HEAD | _MROPE,
    "deepseek_ocr2": _EXPERTS | {"num_hidden_layers": 2, "mlp_layer_types": ["dense", "sparse"]},
    "nemotron": {"num_key_value_heads": 8},
    "step3p7": {"sliding_window": 4},
    "bamba": {"attn_layer_indices": [1]},
    "mamba2": _SMALL | {"num_heads": 2},
    "rwkv": _SMALL | {"attention_hidden_size": 64},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128, "num_hidden_layers": 2, "num_blocks": 2, "num_heads": 2},
    "zamba": _SMALL
    | {
        "num_hidden_layers": 4,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "attn_layer_period": 1,
        "attn_layer_offset": 0,
    },
    "zamba2": _SMALL | {"num_attention_heads": 2, "layers_block_type": ["linear_attention", "hybrid"]},
    "dbrx": {
        "d_model": 64,
        "n_heads": 2,
        "attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 64, "hidden_size": 64},
    },
    **dict.fromkeys(["cohere_compass", "cohere_compass_text"], _MROPE_BY_LAYER),
    "xmod": {"default_language": "en_XX"},
}
_IMAGE_TOKENS = {"<image>": 3, "<|extra_200|>": 4, "<|image token|>": 5, "<|image start|>": 6, "<|image end|>": 7}
OTHER_CHANGES = {
    **{name: {"vocabulary_map": _IMAGE_TOKENS} for name in ("chameleon", "emu3")},
    **{name: {"vision_start_token_id": 300} for name in ("qwen2_5_omni_thinker", "qwen3_omni_moe_thinker")},
    "granite4_vision": {"deepstack_layer_map": [[-1, 0]], "downsample_rate": "4/8"},
}
TOWER_DEPTH = {
    r"depth|num_(hidden_|global_|encoder_)?layers|encoder_layers|conf_num_hidden_layers|num_blocks|num_res_blocks": 1,
}
TOWER_WIDTH = {
    r"(num_)?(attention_|key_value_)?heads|encoder_attention_heads": 2,
    r".*(hidden_size|embed_dim|intermediate_size|mlp_dim|ffn_dim|d_model|_(in|out)put_dim)": 64,
}
_DRAWS = re.compile("dropout|pdrop|layerdrop|jitter|drop_path")


def auto_class(name):
    return AutoModelForImageTextToText if name in WITH_IMAGES else AutoModelForCausalLM


def published_config(name):
    """At full size, as far as transformers' defaults go."""
    kind, changes = partial(CONFIG_MAPPING[name], **OTHER_CHANGES.get(name, {})), dict(TEXT_CHANGES.get(name, {}))
    text = kind().get_text_config()
    if getattr(text, "is_decoder", None) is False and not getattr(text, "is_encoder_decoder", False):
        changes["is_decoder"] = True
    if not changes or type(text) is CONFIG_MAPPING[name]:
        return kind(**changes)
    return kind(text_config=text.to_dict() | changes)


def tiny_config(name):
    """A tower is never run, so it is cut down in whichever ways leave it valid."""
    for limits in (TOWER_DEPTH | TOWER_WIDTH, TOWER_DEPTH, TOWER_WIDTH):
        try:
            config = cut_down(shrunken(published_config(name)), limits)
            with tempfile.TemporaryDirectory() as folder, torch.device("meta"):
                config.save_pretrained(folder)
                sizes = {
                    auto_class(name).from_config(each).num_parameters()
                    for each in (config, type(config).from_pretrained(folder))
                }
            assert len(sizes) == 1, "it changes when it is saved"
            assert max(sizes) < MOST_PARAMETERS, "it stays too large"
            return config
        except Exception as error:
            failure = error
    raise failure


def cut_down(config, tower_limits, spared=None):
    text = config.get_text_config()
    for part in _parts(config):
        before = dict(vars(part))
        for key, value in before.items():
            if _DRAWS.search(key) and isinstance(value, float):
                setattr(part, key, 0.0)
            elif part is text and re.fullmatch("(unpadded_)?vocab_size(_per_layer_input)?", key) and value:
                setattr(part, key, VOCABULARY)
            elif key in ("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id") and value:
                setattr(part, key, 2 if key == "eos_token_id" else 0)
            elif part not in (config, *_parts(text), *(_parts(spared) if spared else ())) and type(value) is int:
                limit = next((most for names, most in tower_limits.items() if re.fullmatch(names, key)), value)
                setattr(part, key, min(value, limit))
        if part is not text and hasattr(part, "out_hidden_size") and not spared:
            part.out_hidden_size = text.hidden_size
        if part is not text and before.get("layer_types") and before.get("num_hidden_layers"):
            part.layer_types = part.layer_types[: part.num_hidden_layers]
    return config


def _parts(config):
    inner = (getattr(config, name, None) for name in config.sub_configs)
    return [config, *(part for each in inner if each is not None for part in _parts(each))]


def save_tiny(name, folder):
    save_random(name, tiny_config(name), folder)
    helpers.make_tokenizer().save_pretrained(folder)
    return folder


def save_random(name, config, folder):
    torch.manual_seed(0)
    model = auto_class(name).from_config(config, dtype=torch.float32)
    with torch.no_grad():
        for parameter in model.parameters():  # nothing stays at zero or one, where a mistake could hide
            parameter += torch.randn_like(parameter) * (
                0.05 if parameter.ndim < 2 else 0.5 * parameter.shape[-1] ** -0.5
            )
        steady(model)
    model.save_pretrained(folder)
