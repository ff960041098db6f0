"""Measure the peak memory and the time of starting a run on up to 100,000 pictures, and on the same rows without them.

docs/benchmarks.md describes the method.
"""

import argparse
import json
import random
import tempfile
import time
from pathlib import Path

from PIL import Image

from benchmarks.harness.measure import print_row, print_table, run_python
from benchmarks.quality.pictures import MODEL

FILES_IN_A_FOLDER = 1000
# This runs in a process of its own, because a child's peak memory is never less than its parent's was at the fork.
SAVE_MODEL = """
import sys
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor

config = AutoConfig.from_pretrained(sys.argv[1])
small = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1}
config.text_config.update(small | {"num_key_value_heads": 1})
config.vision_config.update(small)
AutoModelForImageTextToText.from_config(config).save_pretrained(sys.argv[2])
print(AutoProcessor.from_pretrained(sys.argv[1]).save_pretrained(sys.argv[2]))
"""


def write_rows(folder, count):
    """Write `count` different pictures of noise, a file of rows about them, and one of the same rows without them."""
    draw, files = random.Random(0), {"yes": folder / "pictures.jsonl", "no": folder / "text.jsonl"}
    with files["yes"].open("w") as with_pictures, files["no"].open("w") as without:
        for number in range(count):
            path = Path(str(number // FILES_IN_A_FOLDER), f"{number}.png")
            (folder / path.parent).mkdir(exist_ok=True)
            Image.frombytes("RGB", (32, 32), draw.randbytes(3 * 32 * 32)).save(folder / path)
            row = {"question": f"What does picture {number} show?", "answer": draw.randbytes(4).hex()}
            print(json.dumps(row | {"image": str(path)}), file=with_pictures)
            print(json.dumps(row), file=without)
    return files


def start(model, data, output):
    """Take the first step of a run, and return its seconds and peak memory as table cells."""
    settings = {"model.path": model, "data.train": data, "data.cache": data.with_suffix(".cache"), "output": output}
    settings |= {"data.max_pixels": 128**2, "train.steps": 1, "train.global_batch": 4, "train.device": "cpu"}
    settings |= {"eval.batches": 1}
    started = time.perf_counter()
    _, peak = run_python("-m", "treadle", "finetune", *(f"{key}={value}" for key, value in settings.items()))
    return [f"{time.perf_counter() - started:.0f}", f"{peak * 1024:.0f}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[10_000, 100_000])
    args = parser.parse_args()
    print_table(["Rows", "Pictures", "First start, s", "Peak MiB", "Second start, s", "Peak MiB"], [])
    for count in args.rows:
        with tempfile.TemporaryDirectory() as scratch:
            run_python("-c", SAVE_MODEL, MODEL, model := Path(scratch, "model"))
            for has_pictures, data in write_rows(Path(scratch), count).items():
                first, second = (start(model, data, data.with_suffix(f".run{number}")) for number in (1, 2))
                print_row([f"{count:,}", has_pictures, *first, *second])


if __name__ == "__main__":
    main()
