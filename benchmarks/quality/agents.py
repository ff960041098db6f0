"""Follow the guide to agents for each seed, and print its held-out success before and after RL, and its time.

docs/benchmarks.md describes the method.
"""

import argparse
import json
import re
import shlex
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.harness.measure import ROOT, machine, print_row, print_table

GUIDE = ROOT / "docs/guides/agents.md"


def follow(folder, seed, last_command):
    """Run the guide's blocks in `folder`, up to the first `last_command`, and return what that printed."""
    folder.mkdir(parents=True, exist_ok=True)
    for language, content in re.findall(r"(?ms)^```(\w*)\n(.*?)^```", GUIDE.read_text()):
        if named := re.match(r"# (\w+\.py)\n", content):
            (folder / named[1]).write_text(content)
        elif language == "python":
            subprocess.run([sys.executable, "-c", content], cwd=folder, check=True)
        for line in re.findall(r"(?m)^treadle (.*)", content.replace("\\\n", "")) if language == "sh" else ():
            words = shlex.split(line)
            words += ["--json"] if words[0] == "eval" else [f"seed={seed}"]
            is_last = words[0] == last_command
            command = [sys.executable, "-m", "treadle", *words]
            done = subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE if is_last else sys.stderr)
            if is_last:
                return done.stdout


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--folder", type=Path, default=Path("runs/agents-guide"), help="for each seed's runs")
    args = parser.parse_args()
    print(machine(), "\n")
    print_table(["Seed", "After the fine-tune", "After RL", "Minutes in all"], [])
    for seed in args.seeds:
        started = time.perf_counter()
        models = json.loads(follow(args.folder / str(seed), seed, "eval"))["models"]
        successes = [f"{model['metrics']['exact_match']:.0%}" for model in models]
        print_row([str(seed), *successes, f"{(time.perf_counter() - started) / 60:.1f}"])


if __name__ == "__main__":
    main()
