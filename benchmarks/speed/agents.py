"""Race RL in episodes against TRL, on the task of the guide to agents, and measure the wait for slow tools.

docs/benchmarks.md describes the method.
"""

import argparse
from pathlib import Path
from statistics import mean

from benchmarks.harness.measure import machine, print_row, print_table
from benchmarks.harness.race import fastest, race
from benchmarks.quality.agents import follow
from benchmarks.speed.preferences import PEERS_PYTHON
from benchmarks.speed.rl import sides, verdict

PEERS = {f"TRL, batch {size}": {"batch": size} for size in (2, 4, 8)}
SLOW_TOOL_SECONDS = 0.2


def fine_tuned(folder):
    """Return the guide's model from before RL, merged, so that both sides put a new adapter on the same weights."""
    import treadle

    if not (model := folder / "merged").exists():
        follow(folder, 0, "finetune")
        treadle.export_model(folder / "runs/form", out=model, format="hf")
    return model


def figures(side):
    seconds, reply, calls = (mean(step[name] for step in side.steps) for name in ("seconds", "reply", "calls"))
    return [side.name, f"{seconds:.1f}", f"{side.memory / 2**30:.2f}", f"{reply:.1f}", f"{calls:.2f}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("runs/agents-guide/0"), help="for the guide's files")
    parser.add_argument("--steps", type=int, default=3, help="timed ones")
    parser.add_argument("--peers", choices=PEERS, nargs="+", default=list(PEERS))
    args = parser.parse_args()
    import torch

    from treadle.hardware import has_bf16

    print(machine(), "\n")
    cpu, folder = torch.device("cpu"), args.folder.absolute()
    settings = {"model": fine_tuned(folder), "data": folder / "orders.jsonl", "tools": folder / "shop.py"}
    settings |= {"reward": "rewards:any_of_eight", "prompts_per_step": 2, "max_tokens": 40, "max_turns": 4}
    settings |= {"lr": 1e-7, "device": "cpu", "bf16": has_bf16(cpu)}
    peers = {name: PEERS[name] for name in args.peers}
    ours, *others = everyone = sides(settings, peers, PEERS_PYTHON)
    race(everyone, args.steps, cpu, torch.float32)
    print_table(["Trainer", "Seconds a step", "Peak GiB", "Sampled tokens", "Calls"], [])
    for side in everyone:
        print_row(figures(side))
    print(verdict(ours, fastest(others, "TRL")))

    (slow,) = sides(settings | {"tool_seconds": SLOW_TOOL_SECONDS}, {})
    slow.run_alone(args.steps)
    seconds, waiting = (mean(step[name] for step in slow.steps) for name in ("seconds", "waiting"))
    print(f"With tools of {SLOW_TOOL_SECONDS} s, a step takes {seconds:.1f} s, and waits for {waiting / seconds:.1%}.")


if __name__ == "__main__":
    main()
