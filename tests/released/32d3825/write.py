"""Writes the files beside this one. It was run once, at commit 32d3825, from an empty folder:

    PYTHONPATH=CHECKOUT/src:CHECKOUT python write.py

Do not run it with a later treadle: the point of these files is that the first release wrote them.
"""

import json
import random
import shutil
from pathlib import Path

import treadle
from tests import helpers

SMALL = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
COMMON = helpers.QUICK | {"data.split": [80, 20, 0], "data.cache": "cache", "train.steps": 6, "train.global_batch": 3}
TUNING = COMMON | {"model.path": "base", "data.train": "chats.jsonl", "data.seq_len": 64, "optim.lr": 3e-3}
RUNS = {  # the bundled recipe, its overrides, and the ranks
    "single": (
        "pretrain",
        COMMON
        | {"data.train": "text.txt", "data.seq_len": 16, "tokenizer.vocab_size": 270}
        | {f"model.config.{key}": value for key, value in SMALL.items()},
        1,
    ),
    "two-ranks": ("finetune", TUNING | {"lora": None, "parallel.backend": "fsdp"}, 2),
    "adapter": ("finetune", TUNING | {"lora.r": 2, "log.samples": 1, "log.sample_tokens": 4}, 1),
    "ternary": ("ternarize", TUNING | {"ternary.warmup_steps": 4}, 1),
}


def main():
    draw = random.Random(0)
    Path("text.txt").write_text("".join(helpers.sentence(draw, 8) + ".\n" for _ in range(30)))
    pairs = [{"question": helpers.sentence(draw, 3), "answer": helpers.sentence(draw, 6)} for _ in range(20)]
    helpers.write_jsonl(Path("chats.jsonl"), pairs)
    helpers.save_tiny_model("llama", Path("base"), **SMALL, vocab_size=320)
    expected = {}
    for name, (bundled, overrides, ranks) in RUNS.items():
        for leg in ({"output": f"whole/{name}"}, {"output": name, "train.stop_at": 3}):
            treadle.train(treadle.Recipe.load(bundled, overrides | leg), nproc=ranks)
        expected[name] = {
            "recipe": bundled,
            "overrides": overrides,
            "train": helpers.column(f"whole/{name}"),
            "valid": helpers.column(f"whole/{name}", split="valid"),
            "paused": treadle.evaluate(name, overrides["data.train"], ["train.precision=fp32"]).loss,
            "final": treadle.evaluate(f"whole/{name}", overrides["data.train"], ["train.precision=fp32"]).loss,
        }
    for name in ("adapter", "ternary"):
        shutil.copytree(f"whole/{name}/final", f"{name}-final")
    shutil.copy("whole/adapter/samples.json", "adapter")
    Path("expected.json").write_text(json.dumps(expected, indent=1))
    for folder in ("whole", "cache/hashes"):
        shutil.rmtree(folder)
    for pattern in ("*/*.log", "*/report.html", "cache/*/*.lock"):  # logs name the host
        for file in Path().glob(pattern):
            file.unlink()
    for lock in Path().glob("*/.treadle.lock"):
        lock.write_text("")


if __name__ == "__main__":
    main()
