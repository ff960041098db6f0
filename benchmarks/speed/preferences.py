"""Measure what DPO's defaults learn from pairs made from GSM8K, or race an epoch of DPO against TRL.

docs/benchmarks.md describes the method.
"""

import argparse
import json
import random
import re
import sys
import tempfile
from pathlib import Path

from benchmarks.harness.measure import DATA, ROOT, machine, print_row, print_table
from benchmarks.harness.race import Side

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TRL = ROOT / ".peers/trl/bin/python"
PEERS_PYTHON = str(TRL) if TRL.exists() else sys.executable
PAIRS_IN_A_STEP = 8
STEP = re.compile(r"<<([^<>=]+)=(\d+)>>\2\b")
PEERS = {
    "TRL, batch 1": {"batch": 1},
    "TRL, batch 2": {"batch": 2},
    "TRL, batch 2, reference first": {"batch": 2, "precompute_ref_log_probs": True},
}
SLOWER_PEERS = {"TRL's defaults: batch 8, recompute": {"batch": 8, "gradient_checkpointing": True}}


def write_pairs(path, count, seed=0):
    """Write preference pairs whose rejected answer has one wrong calculation, with its later steps unchanged."""
    draw, pairs = random.Random(seed), []
    for row in map(json.loads, (DATA / "gsm8k-train-2000.jsonl").read_text("utf-8").splitlines()):
        if steps := list(STEP.finditer(answer := row["answer"])):
            step = draw.choice(steps)
            wrong = abs(int(step[2]) + draw.choice([-1, 1]) * draw.randint(1, 9)) or 11
            rejected = f"{answer[: step.start()]}<<{step[1]}={wrong}>>{wrong}{answer[step.end() :]}"
            pairs += [{"prompt": row["question"], "chosen": answer, "rejected": rejected}] * (rejected != answer)
    path.write_text("".join(json.dumps(pair) + "\n" for pair in pairs[:count]))
    return path


def learning(count, scratch, overrides):
    import treadle

    settings = [
        f"model.path={MODEL}",
        f"data.train={write_pairs(scratch / 'pairs.jsonl', count)}",
        f"output={scratch}/run",
    ]
    treadle.train(treadle.Recipe.load("dpo", [*settings, "log.samples=0", *overrides]))


def race(count, peers, scratch):
    import torch

    from treadle.hardware import has_bf16

    settings = {"model": MODEL, "data": write_pairs(scratch / "race.jsonl", count), "pairs_per_step": PAIRS_IN_A_STEP}
    settings |= {"bf16": has_bf16(torch.device("cpu")), "device": "cpu"}
    ours = Side("treadle", "dpo_with_treadle.py", settings)
    others = [Side(name, "dpo_with_trl.py", settings | more, PEERS_PYTHON) for name, more in peers.items()]
    print_table(["Trainer", "Pairs/s", "Peak GiB", "Last loss"], [])
    for side in (ours, *others):
        side.run_alone(1)
        print_row([side.name, f"{side.speeds[0]:.2f}", f"{side.memory / 2**30:.2f}", f"{side.steps[0]['loss']:.4f}"])
    best = max(others, key=lambda side: side.speeds[0])
    print(f"\ntreadle has {ours.speeds[0] / best.speeds[0]:.2f} times the speed of {best.name},", end=" ")
    print(f"in {ours.memory / best.memory:.2f} of its memory.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", choices=["race", "learning"])
    parser.add_argument("overrides", nargs="*", help="recipe keys, for `learning`")
    parser.add_argument("--pairs", type=int, help="default: 48 for the race, and 500 for learning")
    parser.add_argument("--peers", choices=[*PEERS, *SLOWER_PEERS], nargs="+", default=list(PEERS))
    args = parser.parse_args()
    print(machine(), "\n")
    with tempfile.TemporaryDirectory() as scratch:
        if args.work == "race":
            race(args.pairs or 48, {name: (PEERS | SLOWER_PEERS)[name] for name in args.peers}, Path(scratch))
        else:
            learning(args.pairs or 500, Path(scratch), args.overrides)


if __name__ == "__main__":
    main()
