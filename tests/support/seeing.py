"""Tiny random vision-language models with their processors, and plain transformers' results on them."""

import base64
import io
import json
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer
from transformers import AutoConfig, AutoModelForImageTextToText, AutoTokenizer, PreTrainedTokenizerFast

from benchmarks.harness.seeing_models import chat_template, write_processor
from tests.support import helpers
from treadle.pictures.processor import pillow_class, processor_class

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
_TEXT = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "max_position_embeddings": 512,
}
_TOWER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
_QWEN_TOWER = {"depth": 2, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "out_hidden_size": 32}
_QWEN_TOKENS = {"image": "<|image_pad|>", "video": "<|video_pad|>"}
_QWEN_TOKENS |= {"vision_start": "<|vision_start|>", "vision_end": "<|vision_end|>"}


def _qwen(processor, text, tower):
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3], "partial_rotary_factor": 1.0}
    return {
        "config": {"text_config": _TEXT | {"rope_parameters": rope} | text, "vision_config": _QWEN_TOWER | tower},
        "tokens": _QWEN_TOKENS,
        "written": "<|vision_start|><|image_pad|><|vision_end|>",
        "images": ("Qwen2VL", {"patch_size": 4, "size": {"shortest_edge": 256, "longest_edge": 1536}}),
        "processor": (processor, {}),
    }


FAMILIES = {
    "idefics3": {
        "config": {
            "text_config": _TEXT | {"model_type": "llama"},
            "vision_config": _TOWER | {"image_size": 16, "patch_size": 4},
            "scale_factor": 2,
            "pad_token_id": None,
        },
        "tokens": {"image": "<image>"},
        "more_tokens": ["<fake_token_around_image>", "<end_of_utterance>", "<global-img>"]
        + [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)],
        "written": "<image>",
        "images": ("Idefics3", {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}),
        "processor": ("Idefics3", {"image_seq_len": 4}),
    },
    "qwen2_5_vl": _qwen("Qwen2_5_VL", {}, {"patch_size": 4, "window_size": 16, "fullatt_block_indexes": [1]}),
    "qwen3_vl": _qwen("Qwen3VL", {}, {"patch_size": 4, "num_position_embeddings": 16, "deepstack_visual_indexes": [0]}),
    "qwen3_5": _qwen(
        "Qwen3VL",
        {
            key: value
            for key, value in helpers.ARCHITECTURES["qwen3_5_text"].items()
            if "layer" in key or "linear" in key
        },
        {"patch_size": 4, "num_position_embeddings": 16},
    ),
    "gemma3": {
        "config": {
            "text_config": _TEXT
            | {"sliding_window": 12, "query_pre_attn_scalar": 16}
            | {"layer_types": ["sliding_attention", "full_attention"]},
            "vision_config": _TOWER | {"image_size": 24, "patch_size": 4, "vision_use_head": False},
            "mm_tokens_per_image": 9,
        },
        "tokens": {"image": "<image_soft_token>", "boi": "<start_of_image>", "eoi": "<end_of_image>"},
        "written": "<start_of_image>",
        "images": ("Gemma3", {"size": {"height": 24, "width": 24}}),
        "processor": ("Gemma3", {"image_seq_length": 9}),
    },
    "mistral3": {
        "config": {
            "text_config": _TEXT | {"model_type": "mistral", "sliding_window": None},
            "vision_config": _TOWER | {"model_type": "pixtral", "image_size": 64, "patch_size": 4, "head_dim": 16},
        },
        "tokens": {"image": "[IMG]"},
        "more_tokens": ["[IMG_BREAK]", "[IMG_END]"],
        "written": "[IMG]",
        "images": ("Pixtral", {"size": {"longest_edge": 32}, "patch_size": 4}),
        "processor": ("Pixtral", {"patch_size": 4, "spatial_merge_size": 2}),
    },
    "llava": {
        "config": {
            "text_config": _TEXT | {"model_type": "llama"},
            "vision_config": _TOWER | {"model_type": "clip_vision_model", "image_size": 12, "patch_size": 4},
        },
        "tokens": {"image": "<image>"},
        "written": "<image>\n",
        "images": ("CLIP", {"size": {"shortest_edge": 12}, "crop_size": {"height": 12, "width": 12}}),
        "processor": (
            "Llava",
            {"patch_size": 4, "num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"},
        ),
    },
}


def tokenizer_with(named_tokens):
    return PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(helpers.make_tokenizer().backend_tokenizer.to_str()),
        eos_token="<|im_end|>",
        pad_token="<s>",
        extra_special_tokens=named_tokens,
    )


def save_seeing_model(name, folder):
    family = FAMILIES[name]
    tokenizer = tokenizer_with({f"{role}_token": token for role, token in family["tokens"].items()})
    tokenizer.chat_template = chat_template(family["written"])
    tokenizer.add_tokens(family.get("more_tokens", []), special_tokens=True)
    ids = {f"{role}_token_id": tokenizer.convert_tokens_to_ids(token) for role, token in family["tokens"].items()}
    values = json.loads(json.dumps(family["config"]))
    values["text_config"] |= {"vocab_size": len(tokenizer), "bos_token_id": 0, "eos_token_id": 2, "pad_token_id": None}
    config = AutoConfig.for_model(name, **values)
    for key, value in ids.items():
        setattr(config, key, value)
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config)
    with torch.no_grad():  # Gemma's projector starts at zero, and the others' pictures would hardly matter.
        for parameter in model.parameters():
            parameter += torch.randn_like(parameter) * (0.1 if parameter.ndim < 2 else parameter[0].numel() ** -0.5)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    write_processor(Path(folder), family)
    return folder


def plain_processor(folder):
    """transformers' own. Qwen's and Pixtral's are put together here, as AutoProcessor would need torchvision."""
    settings = json.loads(Path(folder, "processor_config.json").read_text())
    name = settings.pop("processor_class")
    # transformers 5.17 also withholds the image processor of Idefics3.
    is_withheld = name.startswith("Idefics3") and getattr(transformers.Idefics3ImageProcessorPil, "is_dummy", False)
    if not (is_withheld or name.startswith(("Qwen", "Pixtral"))):
        return transformers.AutoProcessor.from_pretrained(folder, backend="pil")
    kind = processor_class(name)
    lenient = type(name, (kind,), {"check_argument_for_proper_class": lambda *_: None})
    tokenizer = AutoTokenizer.from_pretrained(folder)
    of_images = json.loads(Path(folder, "preprocessor_config.json").read_text())
    images = pillow_class(of_images["image_processor_type"]).from_pretrained(folder)
    return lenient(images, tokenizer, chat_template=tokenizer.chat_template, **settings)


def picture(seed, size=(40, 24)):
    """Blocks of random colours, which survive resizing."""
    blocks = np.random.default_rng(seed).integers(0, 256, (3, 4, 3), np.uint8)
    return Image.fromarray(blocks).resize(size, Image.Resampling.NEAREST)


def png(image):
    image.save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def data_url(image):
    return "data:image/png;base64," + base64.b64encode(png(image)).decode()


def write_pictures(folder, count=12):
    """Returns their names. They have three sizes."""
    folder.mkdir(exist_ok=True)
    for number in range(count):
        picture(number, [(40, 24), (24, 40), (33, 33)][number % 3]).save(folder / f"{number}.png")
    return [f"{number}.png" for number in range(count)]


def asking(text, *pictures):
    parts = [*({"type": "image", "image": str(each)} for each in pictures), {"type": "text", "text": text}]
    return {"role": "user", "content": parts}


def saying(text):
    return {"role": "assistant", "content": [{"type": "text", "text": text}]}


def plain_inputs(processor, messages, folder=Path(), ask_for_reply=False):
    parts = [part for message in messages if not isinstance(message["content"], str) for part in message["content"]]
    images = [Image.open(folder / part["image"]).convert("RGB") for part in parts if part["type"] == "image"]
    text = processor.apply_chat_template(messages, tokenize=False, add_generation_prompt=ask_for_reply)
    inputs = processor(text=[text], images=[images] if images else None, return_tensors="pt")
    return dict(inputs.to(torch.float32))  # Llama 4's pixels are in bf16.


def plain_reply_logprobs(model, processor, messages, folder=Path()):
    """The log-probabilities of the last reply's tokens, up to the one that closes it and without the line break."""
    inputs = plain_inputs(processor, messages, folder)
    start = plain_inputs(processor, messages[:-1], folder, ask_for_reply=True)["input_ids"].shape[1]
    ids, logprobs = inputs["input_ids"][0], model(**inputs).logits[0].log_softmax(-1)
    return logprobs[start - 1 : -2].gather(1, ids[start:-1, None])[:, 0]


def plain_reply(model, processor, messages, folder=Path(), tokens=6):
    inputs = plain_inputs(processor, messages, folder, ask_for_reply=True)
    ids = model.generate(**inputs, max_new_tokens=tokens, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    return processor.tokenizer.decode(ids, skip_special_tokens=True)
