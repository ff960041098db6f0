"""The `pictures` stage of `make gpu` races three epochs of LoRA on pictures against TRL, and checks the plan."""

import multiprocessing
import sys
from importlib.util import find_spec
from pathlib import Path

from benchmarks.gpu.works import conclude, in_turn
from benchmarks.harness.measure import print_row, print_table
from benchmarks.harness.race import Side
from benchmarks.speed.pictures import speed, write_rows

MODEL, EPOCHS, TARGET = "smolvlm-500m", 3, 2.5
SIZES = {"cuda": {"edge": 512, "rows_per_step": 32}, "cpu": {"edge": 128, "rows_per_step": 2}}
STEPS_PER_EPOCH = 2


def write_model(folder, device):
    import torch
    from transformers import AutoModelForImageTextToText

    from benchmarks.gpu.models import TINY
    from benchmarks.harness.seeing_models import SEEING, write_without_weights

    family = SEEING[MODEL]
    if device == "cpu":
        parts = {name: family["config"][name] for name in ("text_config", "vision_config")}
        tiny = {name: {key: TINY.get(key, value) for key, value in part.items()} for name, part in parts.items()}
        family = family | {"config": family["config"] | tiny}
    config = write_without_weights(folder, family)
    torch.manual_seed(0)
    with torch.device(device):
        AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)


def main(device, scratch):
    (folder := Path(scratch) / "pictures").mkdir()
    # In a process of its own, so that this one holds none of the GPU's memory.
    (builder := multiprocessing.Process(target=write_model, args=(folder / "model", device))).start()
    rows = SIZES[device]["rows_per_step"]
    data = write_rows(folder, STEPS_PER_EPOCH * rows, EPOCHS, rows)
    settings = SIZES[device] | {"model": folder / "model", "data": data, "device": device, "bf16": device == "cuda"}
    ours = Side("treadle", "pictures_with_treadle.py", settings | {"plan": True}, allocator=False)
    peer = Side(f"TRL, batch {rows}", "pictures_with_trl.py", settings | {"batch": rows}, allocator=False)
    sides = [ours, peer] if find_spec("torchvision") else [ours]
    builder.join()
    print(f"{MODEL}: {EPOCHS} epochs of {STEPS_PER_EPOCH * rows} pictures, at {settings['edge']} pixels.\n")
    print_table(["Trainer", "Examples/s", "First epoch", "Later epochs", "Peak GiB"], [])
    for side in in_turn(sides, EPOCHS * STEPS_PER_EPOCH):
        if side.failure:
            print_row([side.name, side.failure, "", "", ""])
            continue
        speeds = map(speed, (side.steps, side.steps[:STEPS_PER_EPOCH], side.steps[STEPS_PER_EPOCH:]))
        print_row([side.name, *(f"{each:.1f}" for each in speeds), f"{side.memory / 2**30:.2f}"])
    if not ours.failure:
        planned = sum(size for part, size in ours.first["plan"].items() if device == "cpu" or part != "runtime")
        print(f"\nThe plan has {planned / 2**30:.2f} GiB for treadle, an error of {planned / ours.memory - 1:+.0%}.")
    if len(sides) == 1:
        print("TRL was left out, as it needs torchvision for pictures.")
    elif not (ours.failure or peer.failure):
        lead = speed(ours.steps) / speed(peer.steps)
        print(f"treadle has {lead:.2f} times the speed of {peer.name}; the target is {TARGET}.")
    conclude(sides, sound="own forward pass" not in ours.log)


if __name__ == "__main__":
    main(*sys.argv[1:])
