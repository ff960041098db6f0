"""The `sampling` stage of `make gpu` races treadle's sampler against transformers' `generate` and `generate_batch`.

Each side answers many prompts at once, and then one alone.
"""

import json
import random
import sys
from pathlib import Path

from benchmarks.gpu.works import RACES, Lab, conclude, in_turn
from benchmarks.harness.measure import print_row, print_table
from benchmarks.harness.race import Side

COLUMNS = ["Sampler", "Tokens/s, all at once", "Tokens/s, one stream", "Peak GiB"]
SAMPLES = 8
SIZES = {"cuda": (32, 40, 200, 256), "cpu": (2, 8, 24, 8)}  # prompts, their least and most tokens, and a reply's


def main(device, scratch):
    lab, work = Lab(device, Path(scratch)), RACES["pretraining"]
    lab.require_models([work])
    folder, (count, shortest, longest, max_tokens) = lab.folder(work.architecture), SIZES[device]
    rows, draw = (folder / "rows.jsonl").read_text().splitlines()[:count], random.Random(0)
    prompts = [json.loads(row)[: draw.randint(shortest, longest)] for row in rows]
    (file := lab.scratch / "prompts.json").write_text(json.dumps([each for each in prompts for _ in range(SAMPLES)]))
    settings = {"model": folder / "model", "prompts": file, "stop_id": 0, "max_tokens": max_tokens, "temperature": 1.0}
    (alone := lab.scratch / "prompt.json").write_text(json.dumps(prompts[:1]))
    settings |= {"next_prompts": alone, "device": device, "dtype": "bfloat16" if device == "cuda" else "float32"}
    peers = {f"generate, batch {count * SAMPLES}": {"batch": count * SAMPLES}}
    if device == "cuda":  # its defaults suit a GPU, and on a CPU take most of the host's memory
        peers["generate_batch"] = {"continuous": {}}
    ours = Side("treadle", "sample_with_treadle.py", settings)
    others = [Side(name, "sample_with_transformers.py", settings | more) for name, more in peers.items()]
    without_graphs = settings | {"overrides": ["train.cuda_graphs=false"]}
    everyone = [ours, *others, Side("treadle, train.cuda_graphs=false", "sample_with_treadle.py", without_graphs)]
    print(f"{work.architecture}: {SAMPLES} samples of {count} prompts, with up to {max_tokens} tokens each.")
    print("treadle's times include the recording of its graphs.\n")
    print_table(COLUMNS, [])
    for side in in_turn(everyone, 2):
        speeds = [*(f"{speed:,.0f}" for speed in side.speeds), side.failure, ""][:2]
        print_row([side.name, *speeds, f"{side.memory / 2**30:.2f}" if side.steps else ""])
    print()
    for step, name in enumerate(["All at once", "In one stream"][: len(ours.steps)]):
        if timed := [side for side in others if side.steps[step:]]:
            speed, best = max((side.speeds[step], side.name) for side in timed)
            print(f"{name}, treadle has {ours.speeds[step] / speed:.2f} times the speed of {best}.")
    conclude(everyone, sound="self-check" not in ours.log)


if __name__ == "__main__":
    main(*sys.argv[1:])
