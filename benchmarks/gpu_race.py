"""The `pretraining` and `lora` stages of `make gpu`: treadle's defaults beside Trainer's best settings."""

import sys
from contextlib import suppress
from pathlib import Path
from statistics import median

from gpu_works import RACES, STEPS, Lab, conclude, in_turn
from measure import print_row, print_table
from race import COLUMNS, SideError, figures, lead

TARGETS = {"pretraining": "45% of peak", "lora": "1.5 times the speed"}
NARROW = {"pretraining": "train.fp8", "lora": "train.int8"}
# The uncompiled one first, as it is quick, and a race that runs out of time then still has a peer.
PEERS = {
    "pretraining": {"Trainer, batch 4": {"batch": 4}, "Trainer, batch 4, compiled": {"batch": 4, "compile": True}},
    "lora": {
        "Trainer with PEFT, batch 4, recompute": {"batch": 4, "recompute": True},
        "Trainer with PEFT, batch 1, compiled": {"batch": 1, "compile": True},
    },
}


def main(device, scratch, race):
    lab, work = Lab(device, Path(scratch)), RACES[race]
    lab.require_models([work])
    ours, peers = lab.ours(work), [lab.peer(work, name, **settings) for name, settings in PEERS[race].items()]
    narrow = lab.ours(work, {NARROW[race]: True})
    narrow.name = f"treadle, {NARROW[race]}"
    print(f"{work.name}: {STEPS} timed steps of {work.rows} rows of {lab.length:,} tokens.")
    print("The first step's time leaves out imports, and treadle's hashing of the model's files.\n")
    print_table(COLUMNS, [])
    for side in in_turn([ours, *peers, narrow], STEPS):
        if not side.steps:
            print_row([side.name, side.failure, *[""] * (len(COLUMNS) - 2)])
            continue
        share = median(side.speeds) * ours.steps[0]["mfu_per_speed"] if ours.steps else None
        print_row([side.name, *figures(side, STEPS, share)])
        if side is ours:
            lab.keep_steps(work, ours)
            if not ours.failure:
                with suppress(SideError):  # for the `profile` stage, which would have to load and compile again
                    ours.profile(lab.trace(work))
    if ours.steps:
        print(f"\ntreadle chose {ours.steps[0]['plan']['setup']}.")
    if ours.steps and (timed := [peer for peer in peers if peer.steps]):
        best = min(timed, key=lambda peer: lead(ours, peer))
        print(f"It has {lead(ours, best):.2f} times the speed of {best.name},", end=" ")
        print(f"in {ours.memory / best.memory:.2f} of its memory.")
    if narrow.steps and ours.steps:
        print(f"{NARROW[race]} has {lead(narrow, ours):.2f} times the speed of the run without it.")
    if device == "cuda":
        print(f"The target is {TARGETS[race]}; missing it does not fail the stage.")
    conclude([ours, *peers, narrow])


if __name__ == "__main__":
    main(*sys.argv[1:])
