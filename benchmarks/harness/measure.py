"""These helpers find the benchmarks' data, run Python in a subprocess, and print Markdown tables."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
DATA = ROOT.parent / "shared" / "data"


def gsm8k_text():
    """Return GSM8K's problems as one text, each followed by its worked answer."""
    problems = map(json.loads, (DATA / "gsm8k-train-2000.jsonl").read_text().splitlines())
    return "\n\n".join(f"{each['question']}\n{each['answer']}" for each in problems)


def run_python(*arguments, env=None):
    """Run Python with these arguments, and return its last line of output and its peak resident memory in GiB."""
    with tempfile.TemporaryFile("w+") as errors:
        process = subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
            env=os.environ | (env or {}),
        )
        lines = process.stdout.read().splitlines()
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            errors.seek(0)
            sys.exit(f"{arguments} failed:\n{errors.read()}")
    return lines[-1], usage.ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)


def read_metrics(output):
    return [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]


def machine():
    import torch

    cpu = torch.cpu.get_capabilities()["cpu_name"] + ", " + torch.backends.cpu.get_cpu_capability()
    return f"{cpu}, {torch.get_num_threads()} threads, torch {torch.__version__}"


def print_table(header, rows):
    for row in (header, ["---"] * len(header), *rows):
        print_row(row)


def print_row(cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)
