"""What ternary weights cost a pretrained model on WikiText-2, by method, with every run given the same tokens.

`--curve` trains one longer run on SmolLM2-135M instead, and prints its recovery.
"""

import argparse
import tempfile

from measure import DATA, print_table, read_metrics

import treadle
from treadle.recipe.parsing import parse_overrides

COMMON = {
    "data.train": DATA / "wikitext2-valid.txt",
    "data.split": [97, 3, 0],
    "data.seq_len": 256,
    "train.compile": False,
    "log.to": [],
    "log.samples": 0,
}
SHORT = {"model.path": "EleutherAI/pythia-70m", "train.steps": 64, "train.global_batch": 3, "eval.every": 0}
LONG = {"model.path": "HuggingFaceTB/SmolLM2-135M", "train.steps": 96, "train.global_batch": 8, "eval.every": 16}

ALONE = {"distill": None}
METHODS = {
    "The float model": ALONE | {"ternary": None, "optim.lr": 0, "train.steps": 1},
    "Float control": ALONE | {"ternary": None, "optim.lr": 2e-5},
    "Rounding alone": ALONE | {"optim.lr": 0, "train.steps": 1},
    **{
        f"Schedule {schedule}, norm {norm}": ALONE | {"ternary.schedule": schedule, "ternary.norm": norm}
        for norm in ("none", "all")
        for schedule in ("constant", "linear")
    },
    "Schedule linear, norm none, distilled": {"ternary.schedule": "linear"},
}


def validations(settings, overrides):
    with tempfile.TemporaryDirectory() as scratch:
        values = COMMON | settings | {"output": scratch} | parse_overrides(overrides)
        output = treadle.train(treadle.Recipe.load("ternarize", values)).output
        return [line for line in read_metrics(output) if line["split"] == "valid"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--curve", action="store_true")
    parser.add_argument("--only", action="append", choices=METHODS)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    args = parser.parse_args()
    if args.curve:
        lines = {line["step"]: line for line in validations(LONG | {"eval.at_start": True}, args.overrides)}
    else:
        lines = {name: validations(SHORT | METHODS[name], args.overrides)[-1] for name in args.only or METHODS}
    rows = [[name, f"{line['loss']:.3f}", f"{line['perplexity']:,.1f}"] for name, line in lines.items()]
    print_table(["Step" if args.curve else "Method", "Loss", "Perplexity"], rows)


if __name__ == "__main__":
    main()
