"""Measure the peak memory of `treadle select` on made-up files of samples, up to a million of them."""

import argparse
import json
import random
import tempfile
from pathlib import Path

from benchmarks.harness.measure import print_row, print_table, run_python

SAMPLES_IN_A_ROW = 8


def write_samples(path, samples):
    """Write rows as `predict` does. A tenth of the replies are cut short, and some repeat another."""
    draw = random.Random(0)
    with path.open("w") as file:
        for number in range(samples // SAMPLES_IN_A_ROW):
            question = f"Question {number}: {draw.randbytes(60).hex()}"
            replies = [draw.randbytes(100).hex() for _ in range(2 * SAMPLES_IN_A_ROW)]
            listed = [
                {
                    "prediction": replies[choice],
                    "prediction_ended": draw.random() > 0.1,
                    "prediction_scores": {"right": float(choice < 4)},
                }
                for choice in draw.choices(range(len(replies)), k=SAMPLES_IN_A_ROW)
            ]
            prompt = {"prompt": [{"role": "user", "content": question}]}
            print(
                json.dumps({"prompt": question, "prediction_samples": listed, "prediction_prompt": prompt}), file=file
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, nargs="+", default=[10_000, 100_000, 1_000_000])
    arguments = parser.parse_args()
    print_table(["Samples", "File, MB", "Pairs", "Peak memory, MiB"], [])
    for samples in arguments.samples:
        with tempfile.TemporaryDirectory() as folder:
            write_samples(source := Path(folder, "samples.jsonl"), samples)
            out = Path(folder, "pairs.jsonl")
            line, peak = run_python("-m", "treadle", "select", source, "--pairs", "--out", out, "--json")
            result, size = json.loads(line), source.stat().st_size / 1e6
            print_row([f"{result['samples']:,}", f"{size:,.0f}", f"{result['rows']:,}", f"{peak * 1024:.0f}"])


if __name__ == "__main__":
    main()
