"""Decoding on the null GPU, by a model that is being trained or by a saved one."""

from peft import LoraConfig, get_peft_model
from transformers import AutoConfig

import treadle
from tests.model.cuda.traced.counters import COUNTED, COUNTS
from tests.support import helpers
from treadle.inference import saved
from treadle.model import device_check
from treadle.model.decoding import cache_check
from treadle.model.loading.weights import build_empty

WARM_PASSES = 12  # for the prompts, and for each graph to be recorded
DRAWINGS = {"greedy": {}, "sampled": {"temperature": 1.0}, "top-p": {"temperature": 1.0, "top_p": 0.9}}


def blank_weights(config, dtype):
    """Memory that is never touched costs nothing."""
    model = build_empty(config)
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    model.to_empty(device="cpu").tie_weights()
    return model


def blank_saved_weights(patch):
    """Let a saved model open without weights, and pass the check of its KV cache."""
    patch.setattr(saved, "load_pretrained", lambda path, config, dtype, *_, **__: blank_weights(config, dtype))
    patch.setattr(cache_check, "_difference", lambda *_: None)


def saved_adapter(patch, folder, config, overrides=()):
    """Saves a LoRA adapter for a base that has no weights, and opens it as a user would."""
    config = AutoConfig.for_model(**config)
    config.save_pretrained(folder / "base")
    helpers.make_tokenizer().save_pretrained(folder / "base")
    (folder / "base/model.safetensors").touch()
    adapted = get_peft_model(blank_weights(config, config.dtype), LoraConfig(r=16, target_modules="all-linear"))
    adapted.peft_config["default"].base_model_name_or_path = str(folder / "base")
    adapted.save_pretrained(folder / "adapter", save_embedding_layers=False)
    blank_saved_weights(patch)
    patch.setattr(device_check, "unsupported_reason", lambda *_, **__: None)
    return treadle.load(folder / "adapter", ["train.device=cuda", *overrides])


def warm_up(engine, replies, drawing, prompt_tokens=16, max_tokens=32):
    for seed in range(replies):
        engine.submit(treadle.TokenRequest([seed + 1] * prompt_tokens, max_tokens, seed=seed, **DRAWINGS[drawing]))
    while len(engine.step()) < replies:
        pass
    for _ in range(WARM_PASSES):
        engine.step()


def counted_steps(engine, sizes):
    """Returns the counts of one whole step of the engine, for each number of replies and each way of drawing."""
    found = []
    with engine.round():
        for replies in sizes:
            for drawing in DRAWINGS:
                warm_up(engine, replies, drawing)
                before = list(COUNTS)
                tokens = sum(len(delta.tokens) for delta in engine.step())
                found.append({name: now - then for name, now, then in zip(COUNTED, COUNTS, before, strict=True)})
                found[-1] |= {"replies": replies, "drawing": drawing, "tokens": tokens}
                engine.reset()
    return found
