"""Measure what GRPO's defaults learn on sums of two numbers, or race GRPO's steps against TRL's.

docs/benchmarks.md describes the method.
"""

import argparse
import json
import random
import sys
import tempfile
import time
from itertools import product
from pathlib import Path
from statistics import mean

from benchmarks.harness.measure import machine, print_row, print_table
from benchmarks.harness.race import SIDES, Side, fastest, lead, race
from benchmarks.speed.preferences import MODEL, PEERS_PYTHON

PEERS = {f"TRL, batch {size}": {"batch": size} for size in (4, 8, 16, 32)}
COLUMNS = ["Trainer", "Seconds a step", "Peak GiB", "Reply tokens", "No signal", "Reward"]


def write_sums(path, seed):
    pairs = list(product(range(1, 31), repeat=2))
    random.Random(seed).shuffle(pairs)
    system = {"role": "system", "content": "Be brief."}
    rows = ({"prompt": [system, {"role": "user", "content": f"What is {a} + {b}?"}], "answer": a + b} for a, b in pairs)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_stories(path):
    """Write prompts whose replies nearly always run to the limit."""
    asked = (f"Write a long story about {count} weavers and their loom." for count in range(2, 200))
    path.write_text("".join(json.dumps({"prompt": [{"role": "user", "content": text}]}) + "\n" for text in asked))
    return path


def learning(seeds, scratch, overrides):
    import treadle

    results = []
    for seed in seeds:
        settings = [f"model.path={MODEL}", f"data.train={write_sums(scratch / 'sums.jsonl', seed)}", f"seed={seed}"]
        settings += [f"rl.rewards={SIDES}/rewards.py:success", "rl.max_tokens=16", f"output={scratch}/run-{seed}"]
        started = time.perf_counter()
        outcome = treadle.train(treadle.Recipe.load("grpo", [*settings, "train.steps=20", "eval.every=0", *overrides]))
        first, *_, last = (line["reward"] for line in outcome.metrics if line["split"] == "valid")
        results.append([str(seed), f"{first:.0%}", f"{last:.0%}", f"{time.perf_counter() - started:.0f}"])
    print_table(["Seed", "Held-out success before", "After", "Seconds in all"], results)


def sides(settings, peers, python=sys.executable):
    others = [Side(name, "grpo_with_trl.py", settings | more, python, "TRL") for name, more in peers.items()]
    return [Side("treadle", "grpo_with_treadle.py", settings), *others]


def figures(side):
    seconds, reply, no_signal, reward = (
        mean(step[name] for step in side.steps) for name in ("seconds", "reply", "no_signal", "loss")
    )
    return [
        side.name,
        f"{seconds:.2f}",
        f"{side.memory / 2**30:.2f}",
        f"{reply:.1f}",
        f"{no_signal:.0%}",
        f"{reward:.2f}",
    ]


def verdict(ours, best):
    memory = ours.memory / best.memory
    return f"\ntreadle takes {lead(ours, best):.2f} times the steps of {best.name}, in {memory:.2f} of its memory."


def steps_beside_trl(reward, steps, peers, scratch, is_long):
    """Race GRPO against TRL, at a learning rate so low that both sides go on sampling from the same model."""
    import torch

    from treadle.hardware import has_bf16

    cpu = torch.device("cpu")
    settings = {"model": MODEL, "data": write_sums(scratch / "sums.jsonl", 0), "reward": f"rewards:{reward}"}
    settings |= {"prompts_per_step": 4, "max_tokens": 16, "lr": 1e-7, "device": "cpu", "bf16": has_bf16(cpu)}
    if is_long:
        settings |= {"data": write_stories(scratch / "stories.jsonl"), "prompts_per_step": 2, "max_tokens": 200}
    ours, *others = everyone = sides(settings, peers, PEERS_PYTHON)
    race(everyone, steps, cpu, torch.float32)
    print(f"\nThe reward is {reward}.\n")
    print_table(COLUMNS, [])
    for side in everyone:
        print_row(figures(side))
    print(verdict(ours, fastest(others, "TRL")))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", choices=["race", "learning"])
    parser.add_argument("overrides", nargs="*", help="recipe keys, for `learning`")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--rewards", choices=["checksum", "success"], nargs="+", default=["checksum", "success"])
    parser.add_argument("--steps", type=int, default=6, help="timed ones, in the race")
    parser.add_argument("--peers", choices=PEERS, nargs="+", default=list(PEERS))
    parser.add_argument("--long", action="store_true", help="race on stories of 200 tokens, 16 to a step")
    args = parser.parse_args()
    if args.long:
        args.rewards, args.peers = ["checksum"], [name for name in args.peers if PEERS[name]["batch"] <= 16]
    print(machine(), "\n")
    with tempfile.TemporaryDirectory() as scratch:
        if args.work == "learning":
            return learning(args.seeds, Path(scratch), args.overrides)
        for reward in args.rewards:
            steps_beside_trl(reward, args.steps, {name: PEERS[name] for name in args.peers}, Path(scratch), args.long)


if __name__ == "__main__":
    main()
