"""Race the training of a reward model against TRL's RewardTrainer, on pairs made from GSM8K.

docs/benchmarks.md describes the method.
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks.harness.measure import machine, print_row, print_table
from benchmarks.harness.race import Side
from benchmarks.speed.preferences import MODEL, PEERS_PYTHON, write_pairs

PEERS = {"TRL, batch 1": {"batch": 1}, "TRL, batch 2": {"batch": 2}}
SLOWER_PEERS = {
    "TRL, batch 4": {"batch": 4},
    "TRL's defaults: batch 8, recompute": {"batch": 8, "gradient_checkpointing": True},
}


def race(model, steps, pairs_per_step, peers, scratch):
    import torch

    from treadle.hardware import has_bf16

    settings = {"model": model, "data": write_pairs(scratch / "race.jsonl", (1 + steps) * pairs_per_step)}
    settings |= {"pairs_per_step": pairs_per_step, "bf16": has_bf16(torch.device("cpu")), "device": "cpu"}
    ours = Side("treadle", "reward_with_treadle.py", settings)
    others = [Side(name, "reward_with_trl.py", settings | more, PEERS_PYTHON) for name, more in peers.items()]
    print_table(["Trainer", "Pairs/s", "Peak GiB", "Last loss"], [])
    for side in (ours, *others):
        side.run_alone(steps)
        print_row([side.name, f"{speed(side):.2f}", f"{side.memory / 2**30:.2f}", f"{side.steps[-1]['loss']:.4f}"])
    best = max(others, key=speed)
    print(f"\ntreadle has {speed(ours) / speed(best):.2f} times the speed of {best.name},", end=" ")
    print(f"in {ours.memory / best.memory:.2f} of its memory.")


def speed(side):
    """Return a side's pairs a second over all of its timed steps."""
    return sum(step["tokens"] for step in side.steps) / sum(step["seconds"] for step in side.steps)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--steps", type=int, default=3, help="the timed steps, after one that is not timed")
    parser.add_argument("--pairs-per-step", type=int, default=4)
    parser.add_argument("--peers", choices=[*PEERS, *SLOWER_PEERS], nargs="+", default=list(PEERS))
    args = parser.parse_args()
    peers = {name: (PEERS | SLOWER_PEERS)[name] for name in args.peers}
    if any(args.pairs_per_step % peer["batch"] for peer in peers.values()):
        parser.error("--pairs-per-step must be a multiple of each peer's batch")
    print(machine(), "\n")
    with tempfile.TemporaryDirectory() as scratch:
        race(args.model, args.steps, args.pairs_per_step, peers, Path(scratch))


if __name__ == "__main__":
    main()
