"""Compare what `treadle pretrain` chooses for a text with a grid of other choices, at the same FLOPs.

The text is the source of Python's standard library, or GSM8K's worked problems. The rule was fitted to neither. Each
point of the grid changes one choice, and leaves the others to the rule. All are scored on the same held-out text, in
bits per byte.
"""

import argparse
import math
import random
import sysconfig
import tempfile
from pathlib import Path

import treadle
from benchmarks.harness.measure import gsm8k_text, print_row, read_metrics
from treadle.planning.sizing.rule import Shape

SIZES = {"60kB": 60_000, "1MB": 1_000_000, "30MB": 30_000_000}
HELD_OUT_FILES, HELD_OUT_CHARACTERS = 50, 2000
FEWEST_TOKENS = 257  # the bytes, and the end of a text
COMMON = {"eval.batches": None, "train.compile": False, "log.to": [], "log.samples": 0, "log.every": 500}
GRID = {  # the choice that each point changes, and by what factor
    "wider": ("width", 1.5),
    "narrower": ("width", 2 / 3),
    "longer rows": ("row", 2),
    "shorter rows": ("row", 1 / 2),
    "more tokens": ("vocabulary", 2),
    "fewer tokens": ("vocabulary", 1 / 2),
    "higher rate": ("lr", 2),
    "lower rate": ("lr", 1 / 2),
    "more decay": ("weight_decay", 2),
    "less decay": ("weight_decay", 1 / 2),
    "no induction head": ("induction_head", 0),
}


def write_python(folder):
    """Write the held-out text, and a training text of each size. A small one takes the start of many files."""
    library = Path(sysconfig.get_path("stdlib"))
    files = sorted(file for file in library.rglob("*.py") if "site-packages" not in file.parts)
    random.Random(0).shuffle(files)
    texts = [file.read_text(errors="replace") for file in files]
    (folder / "held-out.txt").write_text("\n".join(text[-HELD_OUT_CHARACTERS:] for text in texts[:HELD_OUT_FILES]))
    for name, size in SIZES.items():
        parts = (text[: max(HELD_OUT_CHARACTERS, size // 100)] for text in texts[HELD_OUT_FILES:])
        (folder / f"{name}.txt").write_text("\n".join(parts)[:size])


def write_gsm8k(folder):
    """Write a training text of the two smaller sizes, and hold out the 46 kB that follow the larger."""
    text = gsm8k_text()
    (folder / "held-out.txt").write_text(text[SIZES["1MB"] :])
    for name in "60kB", "1MB":
        (folder / f"{name}.txt").write_text(text[: SIZES[name]])


TEXTS = {"python": write_python, "gsm8k": write_gsm8k}


def shape_of(choices):
    return Shape(choices["width"], choices["depth"], 0, choices["vocabulary"], choices["row"])


def keys_for(plan, choice, factor):
    """Return the keys that change one of a plan's choices, and spend the same FLOPs in steps of as many tokens."""
    chosen = plan["sizing"] | {"row": plan["seq_len"]}
    if choice == "induction_head":
        return {"model.induction_head": False}
    if choice in ("lr", "weight_decay"):
        return {f"optim.{choice}": factor * chosen[choice]}
    changed = chosen | {choice: 16 * round(factor * chosen[choice] / 16)}
    changed["vocabulary"] = max(FEWEST_TOKENS, changed["vocabulary"])
    return {
        "model.config": {"hidden_size": changed["width"], "num_hidden_layers": changed["depth"]},
        "tokenizer.vocab_size": changed["vocabulary"],
        "data.seq_len": changed["row"],
        "train.global_batch": plan["global_batch"] * chosen["row"] // changed["row"],
        "train.steps": round(plan["steps"] * shape_of(chosen).flops_per_token / shape_of(changed).flops_per_token),
    }


def measure(folder, size, points):
    data = COMMON | {"data.train": folder / f"{size}.txt", "data.valid": folder / "held-out.txt"}
    plan = treadle.plan(treadle.Recipe.load("pretrain", data))
    for name in ["defaults", *points]:
        keys = (
            keys_for(plan, *GRID[name]) | {"eval.every": 0}
            if name in GRID
            else {"eval.every": math.ceil(plan["steps"] / 10)}
        )
        output = treadle.train(treadle.Recipe.load("pretrain", data | keys | {"output": folder / size / name})).output
        scores = [line["bits_per_byte"] for line in read_metrics(output) if "bits_per_byte" in line]
        print_row([size, name, f"{scores[-1]:.3f}", f"{min(scores):.3f}"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", default="python", choices=TEXTS)
    parser.add_argument("--size", action="append", choices=SIZES)
    parser.add_argument("--only", action="append", choices=GRID)
    parser.add_argument("--keep", type=Path, help="a folder for the runs; those that it holds are not repeated")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (folder := (args.keep or Path(scratch)) / args.text).mkdir(parents=True, exist_ok=True)
        TEXTS[args.text](folder)
        written = [size for size in SIZES if (folder / f"{size}.txt").exists()]
        if not set(args.size or ()) <= set(written):
            parser.error(f"--text {args.text} has only these sizes: {', '.join(written)}.")
        print_row(["Text", "Choice", "At the last step", "At the best step"])
        for size in args.size or written:
            measure(folder, size, args.only or GRID)


if __name__ == "__main__":
    main()
