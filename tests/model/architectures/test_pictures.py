"""The most used vision-language families through the sweep, and at the sizes at which they are published."""

import json

import pytest
import transformers
from transformers.utils import is_torchvision_available

from tests.model.architectures import picture_sweep, sweep, tiny, tiny_seeing
from tests.support import helpers
from treadle import InputError
from treadle.model.self_check import with_pictures
from treadle.pictures.processor import PictureProcessor

WIDELY_USED = ["smolvlm", "gemma4", "llava_onevision", "qwen2_vl", "qwen3_vl_moe", "qwen3_5_moe", "llava_next"]
WIDELY_USED += ["internvl", "glm4v", "mllama", "paligemma", "qwen2_5_omni_thinker"]
WIDELY_USED += ["ovis2_5"]  # It has its own embeddings for the tokens around a picture.


def _text(width, layers, heads, shared, inner, **more):
    sizes = {"hidden_size": width, "num_hidden_layers": layers, "intermediate_size": inner}
    return sizes | {"num_attention_heads": heads, "num_key_value_heads": shared} | more


def _qwen2_5(*sizes):
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]}
    tower = {"hidden_size": 1280, "out_hidden_size": sizes[0], "tokens_per_second": 2}
    images = {"min_pixels": 3136, "max_pixels": 12845056, "patch_size": 14, "temporal_patch_size": 2, "merge_size": 2}
    config = {"text_config": _text(*sizes, rope_parameters=rope), "vision_config": tower}
    return "qwen2_5_vl", config, ("Qwen2VLImageProcessor", images), {}


def _qwen3(sizes, tower):
    rope = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [24, 20, 20], "mrope_interleaved": True}
    text = _text(*sizes, head_dim=128, rope_parameters=rope)
    return "qwen3_vl", {"text_config": text, "vision_config": tower | {"out_hidden_size": sizes[0]}}, _QWEN3_IMAGES, {}


_QWEN3_IMAGES = (
    "Qwen2VLImageProcessorFast",
    {"size": {"longest_edge": 16777216, "shortest_edge": 65536}, "patch_size": 16, "merge_size": 2},
)
_SIGLIP = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27, "num_attention_heads": 16}
_CLIP = {"size": {"shortest_edge": 336}, "crop_size": {"height": 336, "width": 336}}
_LLAVA = {"patch_size": 14, "num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"}
# The type, where the configuration differs from transformers' defaults, the image processor, and the processor.
PUBLISHED = {
    "Qwen2.5-VL-3B": _qwen2_5(2048, 36, 16, 2, 11008),
    "Qwen2.5-VL-7B": _qwen2_5(3584, 28, 28, 4, 18944),
    "Qwen3-VL-4B": _qwen3(
        (2560, 36, 32, 8, 9728),
        {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "deepstack_visual_indexes": [5, 11, 17]},
    ),
    "Qwen3-VL-8B": _qwen3((4096, 36, 32, 8, 12288), {}),
    "Qwen3.5": ("qwen3_5", {"vision_config": {"out_hidden_size": 4096}}, _QWEN3_IMAGES, {}),
    "Gemma-3-4B": (
        "gemma3",
        {
            "text_config": _text(2560, 34, 8, 4, 10240, sliding_window=1024),
            "vision_config": _SIGLIP | {"image_size": 896, "patch_size": 14, "vision_use_head": False},
        },
        ("Gemma3ImageProcessor", {"size": {"height": 896, "width": 896}}),
        {"image_seq_length": 256},
    ),
    "Gemma-4": ("gemma4", {"vision_config": {}}, ("Gemma4ImageProcessor", {}), {}),
    "Mistral-Small-3.1": (
        "mistral3",
        {},
        ("PixtralImageProcessorFast", {"size": {"longest_edge": 1540}, "patch_size": 14}),
        {"patch_size": 14, "spatial_merge_size": 2},
    ),
    "LLaVA-1.5-7B": ("llava", {}, ("CLIPImageProcessor", _CLIP), _LLAVA),
    "LLaVA-1.6-7B": (
        "llava_next",
        {},
        (
            "LlavaNextImageProcessor",
            _CLIP | {"image_grid_pinpoints": [[336, 672], [672, 336], [672, 672], [1008, 336], [336, 1008]]},
        ),
        _LLAVA,
    ),
    "SmolVLM2-2.2B": (
        "smolvlm",
        {
            "text_config": _text(2048, 24, 32, 32, 8192, model_type="llama"),
            "vision_config": _SIGLIP | {"image_size": 384, "patch_size": 14},
            "scale_factor": 3,
        },
        ("SmolVLMImageProcessor", {"size": {"longest_edge": 1536}, "max_image_size": {"longest_edge": 384}}),
        {"image_seq_len": 81},
    ),
    "InternVL3": (
        "internvl",
        {},
        ("GotOcr2ImageProcessorFast", {"size": {"height": 448, "width": 448}, "max_patches": 12}),
        {"image_seq_length": 256},
    ),
    "GLM-4.1V": ("glm4v", {"text_config": tiny.TEXT_CHANGES["glm4v"]}, ("Glm4vImageProcessor", {}), {}),
}
# The least data.max_pixels of those whose pictures can't be made as small as one likes.
LEAST = {"Gemma-3-4B": 896**2, "Gemma-4": 70 * 48**2, "LLaVA-1.5-7B": 336**2, "LLaVA-1.6-7B": 5 * 336**2}
LEAST |= {"InternVL3": 448**2}


def published(model, folder, max_pixels=None):
    """Returns a model's configuration at full size, and treadle's processor of a folder that has no weights."""
    name, values, (kind, images), options = PUBLISHED[model]
    config = transformers.AutoConfig.for_model(name, **json.loads(json.dumps(values)))
    changes = {f"processor.{key}": value for key, value in options.items()}
    tokenizer = tiny_seeing.save_processor(name, config, folder, {}, changes).tokenizer
    config.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(images | {"image_processor_type": kind}))
    return config, PictureProcessor.find([str(folder)], config, tokenizer, max_pixels, False)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", WIDELY_USED)
def test_the_sweep_and_its_page(name, tmp_path):
    verdict, reason = picture_sweep.outcome(name, tmp_path)
    assert (verdict, sweep.short(reason)) == sweep.recorded(picture_sweep.HEADING)[name]


def test_the_page_has_every_type_with_a_tower():
    recorded = sweep.recorded(picture_sweep.HEADING)
    assert recorded.keys() >= set(tiny_seeing.TYPES)
    assert all(recorded[name].verdict == sweep.FAST for name, *_ in PUBLISHED.values())


@pytest.mark.exhaustive
@pytest.mark.parametrize("model", PUBLISHED)
def test_at_full_size_pictures_take_the_fast_path(model, tmp_path):
    assert with_pictures.unsupported_reason(*published(model, tmp_path), False) is None


@pytest.mark.exhaustive
@pytest.mark.parametrize("max_pixels", [100_000, 1_000_000])
@pytest.mark.parametrize("model", PUBLISHED)
def test_at_full_size_max_pixels_is_kept_or_refused(model, max_pixels, tmp_path):
    config, processor = published(model, tmp_path, max_pixels)
    if max_pixels < LEAST.get(model, 0):
        with pytest.raises(InputError, match=f"fewer than {LEAST[model]:,}"):
            processor.expansion(64, 64)
        return
    sizes = [(3000, 3000), (1600, 1200), (1200, 3600), (4000, 800), (20, 30)]
    assert max(processor.expansion(*size).pixels for size in sizes) <= max_pixels
    if max_pixels == 100_000:  # The tower must still take what the changed processor makes.
        assert with_pictures.unsupported_reason(config, processor, False) is None


@pytest.mark.skipif(is_torchvision_available(), reason="torchvision is installed")
def test_a_processor_that_needs_torchvision_says_so(tmp_path):
    (tmp_path / "preprocessor_config.json").write_text('{"image_processor_type": "Lfm2VlImageProcessorFast"}')
    (config := tiny.published_config("lfm2_vl")).save_pretrained(tmp_path)
    processor = PictureProcessor.find([str(tmp_path)], config, helpers.make_tokenizer(), None, False)
    with pytest.raises(InputError, match=r"needs torchvision\. Install"):
        processor.expansion(64, 64)
