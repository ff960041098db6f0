"""Race LoRA on a vision-language model against TRL's SFTTrainer, for several epochs over the same pictures.

docs/benchmarks.md describes the method.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks.harness.measure import machine, print_table
from benchmarks.harness.race import Side, fastest, race
from benchmarks.quality.pictures import MODEL, draw_pictures
from benchmarks.speed.preferences import PEERS_PYTHON

ROWS_PER_STEP = 4
COLUMNS = ["Trainer", "Examples/s", "First epoch", "Later epochs", "Tower, s", "The rest, s", "Peak GiB", "Last loss"]


def write_rows(folder, pictures, epochs, rows_per_step=ROWS_PER_STEP):
    """Write the rows of one untimed step, and then those of every epoch, so that all sides read the same order."""
    draw_pictures(folder)
    lines = (folder / "train.jsonl").read_text().splitlines(keepends=True)
    untimed, epoch = lines[:rows_per_step], lines[rows_per_step:][:pictures]
    if len(epoch) < pictures:
        sys.exit(f"The guide draws only enough for --pictures {len(epoch)}.")
    (file := folder / "race.jsonl").write_text("".join(untimed + epoch * epochs))
    return file


def total(steps, name):
    return sum(step[name] for step in steps)


def speed(steps):
    """Return the examples a second over these steps. A median would hide the cost of the first epoch."""
    return total(steps, "tokens") / total(steps, "seconds")


def cells(side, steps_per_epoch):
    speeds = map(speed, (side.steps, side.steps[:steps_per_epoch], side.steps[steps_per_epoch:]))
    tower, seconds = total(side.steps, "tower"), total(side.steps, "seconds")
    costs = f"{tower:.1f}", f"{seconds - tower:.1f}", f"{side.memory / 2**30:.2f}"
    return [side.name, *(f"{each:.3f}" for each in speeds), *costs, f"{side.steps[-1]['loss']:.3f}"]


def compare(data, args):
    import torch

    from treadle.hardware import has_bf16

    cpu, steps_per_epoch = torch.device("cpu"), args.pictures // ROWS_PER_STEP
    settings = {"model": MODEL, "data": data, "edge": args.edge, "rows_per_step": ROWS_PER_STEP, "bf16": has_bf16(cpu)}
    settings["device"] = "cpu"
    ours = Side("treadle", "pictures_with_treadle.py", settings)
    peers = [
        Side(f"TRL, batch {batch}", "pictures_with_trl.py", settings | {"batch": batch}, PEERS_PYTHON, family="TRL")
        for batch in args.batches
    ]
    race([ours, *peers], steps_per_epoch * args.epochs, cpu, torch.bfloat16 if settings["bf16"] else torch.float32)
    best = fastest(peers, "TRL")
    if ours.first["trained"] != best.first["trained"]:
        sys.exit(f"treadle trained {ours.first['trained']:,} parameters, and TRL {best.first['trained']:,}.")
    print_table(COLUMNS, [cells(side, steps_per_epoch) for side in (ours, best)])
    print(f"\ntreadle has {speed(ours.steps) / speed(best.steps):.2f} times the speed of {best.name},", end=" ")
    print(f"in {ours.memory / best.memory:.2f} of its memory.")
    for side in peers:
        if side is not best:
            print(f"In its trial, {side.name} had {speed(side.steps):.3f} examples/s in {side.memory / 2**30:.2f} GiB.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pictures", type=int, default=12, help="the number in an epoch")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--edge", type=int, choices=[128, 256, 512], default=512, help="of a picture's tile, in pixels")
    parser.add_argument("--batches", type=int, choices=[1, 2, 4], nargs="+", default=[1, 4], help="for TRL to try")
    args = parser.parse_args()
    if args.pictures < 1 or args.pictures % ROWS_PER_STEP or args.epochs < 2:
        parser.error(f"--pictures must be a multiple of {ROWS_PER_STEP}, and --epochs at least 2")
    print(machine(), "\n")
    with tempfile.TemporaryDirectory() as scratch:
        compare(write_rows(Path(scratch), args.pictures, args.epochs), args)


if __name__ == "__main__":
    main()
