"""Vision-language models at their published sizes, with processors that need no download."""

import json

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, PreTrainedTokenizerFast

from benchmarks.harness.architectures import decoder


def _siglip(hidden, inner, layers, heads, edge, patch):
    sizes = {"hidden_size": hidden, "intermediate_size": inner, "num_hidden_layers": layers}
    return sizes | {"num_attention_heads": heads, "image_size": edge, "patch_size": patch}


_QWEN_ROPE = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [24, 20, 20], "mrope_interleaved": True}
_QWEN_TOWER = {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "num_heads": 16, "out_hidden_size": 2048}
SEEING = {
    "smolvlm-500m": {
        "config": {
            "model_type": "idefics3",
            "text_config": decoder("llama", 49_280, 960, 2560, 32, 15, 5),
            "vision_config": _siglip(768, 3072, 12, 12, 512, 16),
            "scale_factor": 4,
            "pad_token_id": 0,
        },
        "tokens": {"image": "<image>"},
        "more_tokens": ["<fake_token_around_image>", "<end_of_utterance>", "<global-img>"],
        "written": "<image>",
        "images": (
            "Idefics3",
            {"size": {"longest_edge": 512}, "max_image_size": {"longest_edge": 512}, "do_image_splitting": False},
        ),
        "processor": ("Idefics3", {"image_seq_len": 64}),
    },
    "qwen3-vl-2b": {
        "config": {
            "model_type": "qwen3_vl",
            "text_config": decoder("qwen3_vl_text", 151_936, 2048, 6144, 28, 16, 8)
            | {"head_dim": 128, "rope_parameters": _QWEN_ROPE},
            "vision_config": _QWEN_TOWER | {"deepstack_visual_indexes": [5, 11, 17]},
            "tie_word_embeddings": True,
        },
        "tokens": {"image": "<|image_pad|>", "video": "<|video_pad|>"}
        | {"vision_start": "<|vision_start|>", "vision_end": "<|vision_end|>"},
        "written": "<|vision_start|><|image_pad|><|vision_end|>",
        "images": ("Qwen2VL", {"patch_size": 16, "size": {"shortest_edge": 256**2, "longest_edge": 4096**2}}),
        "processor": ("Qwen3VL", {}),
    },
    "gemma3-4b": {
        "config": {
            "model_type": "gemma3",
            "text_config": decoder("gemma3_text", 262_208, 2560, 10240, 34, 8, 4)
            | {"head_dim": 256, "sliding_window": 1024},
            "vision_config": _siglip(1152, 4304, 27, 16, 896, 14) | {"vision_use_head": False},
        },
        "tokens": {"image": "<image_soft_token>", "boi": "<start_of_image>", "eoi": "<end_of_image>"},
        "written": "<start_of_image>",
        "images": ("Gemma3", {"size": {"height": 896, "width": 896}}),
        "processor": ("Gemma3", {"image_seq_length": 256}),
    },
}


def chat_template(written):
    """Return a template in which a picture is `written`."""
    return (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
        "{% for part in m.content %}{{ "
        + json.dumps(written)
        + " if part.type == 'image' else part.text }}{% endfor %}"
        "{% endif %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


def write_processor(folder, family):
    (images, of_images), (processor, of_processor) = family["images"], family["processor"]
    kind = {"processor_class": f"{processor}Processor"}
    of_images = of_images | kind | {"image_processor_type": f"{images}ImageProcessor"}
    (folder / "preprocessor_config.json").write_text(json.dumps(of_images))
    (folder / "processor_config.json").write_text(json.dumps(of_processor | kind))


def write_without_weights(folder, family):
    """Write the config, the processor and a tokenizer with a token for each byte. Return the config."""
    known = ["<s>", "<|im_start|>", "<|im_end|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    by_byte = Tokenizer(models.BPE({token: id for id, token in enumerate(known)}, []))
    by_byte.pre_tokenizer, by_byte.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    named = {f"{role}_token": token for role, token in family["tokens"].items()}
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=by_byte, eos_token="<|im_end|>", pad_token="<s>", extra_special_tokens=named
    )
    tokenizer.add_tokens(["<|im_start|>", *family.get("more_tokens", [])], special_tokens=True)
    tokenizer.chat_template = chat_template(family["written"])
    config = AutoConfig.for_model(**json.loads(json.dumps(family["config"])))
    for name, token in named.items():
        setattr(config, f"{name}_id", tokenizer.convert_tokens_to_ids(token))
    config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    write_processor(folder, family)
    return config
