"""Compare RL's settings on the task of the guide to agents, after so few steps that none has finished learning.

docs/benchmarks.md describes the method.
"""

import argparse
import tempfile
from pathlib import Path

import treadle
from benchmarks.harness.measure import machine, print_row, print_table
from benchmarks.quality.agents import follow

VARIANTS = [
    "",
    "rl.updates=2",
    "rl.updates=2 rl.loss=cispo",
    "rl.updates=2 rl.loss=gspo",
    "rl.refill=true",
    "rl.lag=1",
    "rl.cut_off=drop",
    "optim.lr=2e-4",
]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("runs/agents-guide/0"), help="for the guide's files")
    parser.add_argument("--steps", type=int, default=3)
    args = parser.parse_args()
    if not (args.folder / "runs/form/final").exists():
        follow(args.folder, 0, "finetune")
    common = [f"model.path={args.folder}/runs/form", f"data.train={args.folder}/orders.jsonl", "rl.rewards=exact_match"]
    common += [f"rl.tools={args.folder}/shop.py:TOOLS", "rl.group_size=4", "rl.max_tokens=40", "rl.max_turns=4"]
    common += [
        "train.global_batch=8",
        f"train.steps={args.steps}",
        "optim.lr=5e-5",
        "eval.every=0",
        "eval.at_start=false",
    ]
    rows = []
    for variant in VARIANTS:
        with tempfile.TemporaryDirectory() as scratch:
            outcome = treadle.train(treadle.Recipe.load("grpo", [*common, *variant.split(), f"output={scratch}/run"]))
            episodes = sum(len(file.read_bytes().splitlines()) for file in (outcome.output / "rollouts").iterdir())
        last = outcome.metrics[-1]
        rows.append([variant or "None", f"{last['reward']:.0%} ± {100 * last['reward_stderr']:.0f}", str(episodes)])
    print(machine(), "\n")
    print_table(["Change", "Sampled success", "Episodes played"], [])
    for row in rows:
        print_row(row)


if __name__ == "__main__":
    main()
