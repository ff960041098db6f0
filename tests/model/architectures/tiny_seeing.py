"""A tiny random checkpoint of any architecture that has a vision tower, with a tokenizer and its own processor."""

import inspect
import json
import re
import sys
from collections import Counter

import torch
import transformers
from transformers import CONFIG_MAPPING
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES

from benchmarks.harness.seeing_models import chat_template
from tests.model.architectures import tiny
from tests.support import seeing
from treadle.model.self_check.small_copy import shrunken, with_small_tower
from treadle.pictures.processor import pillow_class, processor_class, processor_for_stills

TYPES = sorted(name for name in tiny.WITH_IMAGES if "vision_config" in CONFIG_MAPPING[name].sub_configs)
ACROSS = 8  # the patches along the side of a tile

PROCESSORS = {  # where transformers lists none for the type, those of its published checkpoints
    "cosmos3_omni": "Qwen3VLProcessor",
    "fast_vlm": "LlavaProcessor",
    "glm_ocr": "Glm46VProcessor",
    "glmga": "Glm46VProcessor",
    "qwen2_5_omni_thinker": "Qwen2_5OmniProcessor",
    "qwen3_omni_moe_thinker": "Qwen3OmniMoeProcessor",
}
IMAGE_PROCESSORS = {
    **dict.fromkeys(["qwen3_vl_moe", "qwen2_5_omni_thinker", "qwen3_omni_moe_thinker"], "Qwen2VLImageProcessor"),
    "diffusion_gemma": "Gemma4ImageProcessor",
    "fast_vlm": "CLIPImageProcessor",
    "glm4v_moe": "Glm4vImageProcessor",
    "glm_ocr": "Glm46VImageProcessor",
}
_CLIP = {"processor.num_additional_image_tokens": 1}
_FOUR_LAYERS = {  # With all of Gemma 3n's, a random model magnifies rounding errors beyond the tolerance.
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "intermediate_size": [32] * 4,
    "activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0],
}
_QUARTER = ACROSS**2 // 4
_SAM = {"vision_config.image_size": 1024, "images.size": {"height": 1024, "width": 1024}}
# Where the defaults of a model, its image processor and its processor do not fit each other.
CHANGES = {
    **dict.fromkeys(["llava", "llava_next", "llava_next_video", "video_llava"], _CLIP),
    **{name: {"processor.image_seq_len": _QUARTER} for name in ("idefics3", "smolvlm")},
    **{name: {"processor.image_seq_length": _QUARTER, "images.max_patches": 2} for name in ("internvl", "qianfan_ocr")},
    **dict.fromkeys(["got_ocr2", "pp_chart2table"], _SAM),
    "vipllava": _CLIP | {"processor.vision_feature_select_strategy": "default"},
    "aria": {
        "vision_config.patch_size": 70,
        "images.max_image_size": 490,
        "processor.size_conversion": {490: 8, 980: 8},
    }
    | {"projector_patch_to_query_dict": {49: 8, 196: 8}, "max_value_projector_patch_to_query_dict": 8},
    "deepseek_vl_hybrid": {"high_res_vision_config.global_attn_indexes": [0]},
    "granite_docling": {"processor.image_seq_len": ACROSS**2 // 16},
    "llava_onevision1_5": {"images.temporal_patch_size": 1},
    "mllama": {"vision_config.intermediate_layers_indices": [0], "vision_config.vision_output_dim": 64}
    | {"text_config.cross_attention_layers": [1]},
    "gemma3n": {"vision_config.model_args": {"channel_multiplier": 0.05}, "vision_config.hidden_size": 2048}
    | {f"text_config.{key}": value for key, value in _FOUR_LAYERS.items()},
    "gemma4_unified": {"images.max_soft_tokens": 70},
    "gemma3": {"mm_tokens_per_image": _QUARTER, "processor.image_seq_length": _QUARTER},
    "gemma4": {"images.max_soft_tokens": 70, "text_config.use_bidirectional_attention": "vision"},
    "llama4": {"images.max_patches": 2},
    "paligemma": {"images.image_seq_length": ACROSS**2},
    "aya_vision": {"text_config.logit_scale": 1.0}
    | {"processor.img_size": 14 * ACROSS, "processor.patch_size": 28, "images.max_patches": 2},
    "cohere2_vision": {"images.max_patches": 2, "images.patch_size": ACROSS // 2},
    **{name: {"images.overlap_margins": [1, 1], "images.max_crops": 2} for name in ("molmo2", "molmo3")},
    "ovis2": {"processor.image_seq_length": ACROSS**2},
}


def save(name, folder):
    """Returns the processor. `folder` gets its files, and the model's."""
    changes = CHANGES.get(name, {})
    config = _config(name, changes)
    processor = save_processor(name, config, folder, _fitted_to(config), changes)
    text, tokenizer = config.get_text_config(), processor.tokenizer
    for key in ("vocab_size", "vocab_size_per_layer_input", "unpadded_vocab_size"):
        if getattr(text, key, None):
            setattr(text, key, len(tokenizer))
    text.max_position_embeddings = 4096
    with torch.device("meta"):
        assert tiny.auto_class(name).from_config(config).num_parameters() < tiny.MOST_PARAMETERS, "it stays too large"
    tiny.save_random(name, config, folder)
    return processor


def published_config(name):
    config = tiny.published_config(name)
    if config.vision_config is None:  # Gemma 4's tower is optional.
        config.vision_config = CONFIG_MAPPING[f"{name}_vision"]()
    return config


def _config(name, changes):
    config = with_small_tower(shrunken(published_config(name)))
    tower = config.vision_config
    if hasattr(tower, "image_size") and hasattr(tower, "patch_size"):
        side = ACROSS * _first(tower.patch_size)
        tower.image_size = side if isinstance(tower.image_size, int) else [side, side]
        if hasattr(config, "image_grid_pinpoints"):
            config.image_grid_pinpoints = [[side, 2 * side], [2 * side, side]]
    for key, value in changes.items():
        *parts, last = key.split(".")
        if parts not in (["images"], ["processor"]):
            setattr(getattr(config, parts[0]) if parts else config, last, value)
    of_other_towers = {} if name == "idefics2" else tiny.TOWER_DEPTH | tiny.TOWER_WIDTH  # Its perceiver must fit.
    return tiny.cut_down(config, of_other_towers, spared=tower)


def _fitted_to(config):
    """Returns settings for any processor that has them, by which it makes what this model's tower takes."""
    tower = config.vision_config
    found = {key: getattr(config, key, None) for key in ("vision_feature_select_strategy", "image_grid_pinpoints")}
    found |= {key: getattr(config, key, None) for key in ("spatial_merge_size", "downsample_rate")}
    found |= {key: _first(getattr(tower, key, None)) for key in ("patch_size", "temporal_patch_size")}
    found |= {"merge_size": getattr(tower, "spatial_merge_size", None), "num_image_tokens": ACROSS**2}
    return found | {"side": _first(getattr(tower, "image_size", None))}


def _first(value):
    return value[0] if isinstance(value, list | tuple) else value


def _image_processor(name, fitted, changes):
    listed = IMAGE_PROCESSOR_MAPPING_NAMES.get(name) or {}
    stem = IMAGE_PROCESSORS.get(name) or listed.get("pil") or listed["torchvision"]
    kind = pillow_class(stem) or getattr(transformers, stem)
    values = kind().to_dict()
    values |= {key: value for key, value in fitted.items() if value and key in values}
    if (side := fitted.get("side")) and "merge_size" not in values:
        for key in ("size", "crop_size", "max_image_size"):
            if isinstance(values.get(key), dict):
                values[key] = dict.fromkeys(values[key], side * (1 + (key == "size" and "max_image_size" in values)))
    if fitted and "merge_size" in values and "shortest_edge" in (values.get("size") or ()):  # It is an area.
        values["size"] = dict(values["size"]) | {"shortest_edge": 56**2}
        values.pop("min_pixels", None)
    return kind.from_dict(values | changes)


def _tokenizer(kind, config):
    """Returns one that has every special token that the processor's source spells, or asks a tokenizer for."""
    source = "".join(
        inspect.getsource(sys.modules[each.__module__]) for each in kind.__mro__ if ".models." in str(each)
    )
    asked = {*re.findall(r"tokenizer\.(\w+)_token(?:_id)?\b", source), *re.findall(r'"(\w+)_token", None', source)}
    own = dict(re.findall(r'self\.(\w+)_token = "(<.*>)"$', source, re.MULTILINE))
    named = {
        f"{role}_token": own.get(role, f"<|{role}_token|>") for role in sorted(asked - {*_USUAL, "add_bos", "add_eos"})
    }
    tokenizer = seeing.tokenizer_with(named)
    tokenizer.bos_token = "<s>"
    spelled = re.findall(r"<[|\uff5c/]?[A-Za-z][\w▁]*[|\uff5c]?>|\[IMG\w*\]", source)
    spelled += [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7) if "<row_" in source]
    tokenizer.add_tokens(sorted({*spelled, *(f"<|{key}|>" for key in _token_keys(config))}), special_tokens=True)
    return tokenizer


_USUAL = ("bos", "eos", "pad", "unk", "sep", "cls", "mask")


def _token_keys(config):
    keys = (key for key, value in vars(config).items() if value is None or isinstance(value, int))
    return [key for key in keys if re.search("_token_(id|index)$", key) and not key.startswith(_USUAL)]


def save_processor(name, config, folder, fitted, changes):
    """Returns the processor of a type, after saving it and setting the ids of special tokens in `config` to match."""
    of_images, options = (
        {key.removeprefix(start): value for key, value in changes.items() if key.startswith(start)}
        for start in ("images.", "processor.")
    )
    kind = processor_class(PROCESSORS.get(name) or PROCESSOR_MAPPING_NAMES[name])
    accepted = inspect.signature(kind.__init__).parameters
    options = {key: value for key, value in fitted.items() if value and key in accepted} | options
    images = _image_processor(name, fitted, of_images)
    processor = processor_for_stills(kind, images, tokenizer := _tokenizer(kind, config), options)

    for key in _token_keys(config):
        token = getattr(processor, key.rpartition("_")[0], None)
        setattr(config, key, tokenizer.convert_tokens_to_ids(token if isinstance(token, str) else f"<|{key}|>"))
    written = str(getattr(processor, "image_placeholder_token", None) or getattr(processor, "image_token", "<image>"))
    marker = "image" if name.startswith("glm") else "vision"  # The templates of GLM and Qwen enclose it.
    start, end = (getattr(config, f"{marker}_{each}_token_id", None) for each in ("start", "end"))
    if start is not None:
        written = written.join(tokenizer.convert_ids_to_tokens([start, end or tokenizer.bos_token_id]))
    written += "\n" * (name == "hy_v4_vl")  # It can't tell two pictures apart if they touch.
    tokenizer.chat_template, processor.apply_chat_template = chat_template(written), tokenizer.apply_chat_template
    ids = processor(text=[written], images=[[seeing.picture(0, (200, 120))]], return_tensors="pt")["input_ids"][0]
    counts = Counter(each for each in ids.tolist() if each in tokenizer.added_tokens_decoder)
    config.image_token_id = counts.most_common(1)[0][0]

    tokenizer.save_pretrained(folder)
    images.save_pretrained(folder)
    (folder / "processor_config.json").write_text(json.dumps(options | {"processor_class": kind.__name__}))
    return processor
