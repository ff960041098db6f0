"""LoRA on GSM8K on the CPU: treadle's defaults beside each setting of TRL's SFTTrainer that could be its best.

Both sides train the same rows for two epochs at 8 examples a step, and the second epoch is timed.
treadle compiles by default on the whole file and not on so few rows, so it runs both ways.
"""

import argparse
import json
import tempfile
from itertools import islice
from pathlib import Path

import torch
from measure import DATA, machine, print_table, read_metrics, run_python

from treadle.hardware import has_bf16

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXAMPLES_PER_STEP = 8


def run_treadle(data, rows, output, *overrides):
    _, memory = run_python(
        *("-m", "treadle", "finetune", f"model.path={MODEL}", f"data.train={data}", f"output={output}"),
        *("data.split=[1,0,0]", "data.pack=false", f"train.global_batch={EXAMPLES_PER_STEP}", "train.epochs=2"),
        *("optim.schedule=linear", "optim.warmup_steps=0", "train.device=cpu", "log.every=1"),
        *overrides,
    )
    lines = read_metrics(output)[rows // EXAMPLES_PER_STEP - 1 :]
    tokens, seconds = (lines[-1][key] - lines[0][key] for key in ("tokens", "seconds"))
    return tokens, tokens / seconds, memory, sum(line["loss"] for line in lines[1:]) / len(lines[1:])


def run_trl(data, flags):
    script = Path(__file__).with_name("lora_trl.py")
    line, memory = run_python(script, MODEL, data, "--examples-per-step", EXAMPLES_PER_STEP, *flags.split())
    figures = json.loads(line)
    return figures["tokens"], figures["tokens"] / figures["seconds"], memory, figures["loss"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=DATA / "gsm8k-train-2000.jsonl")
    parser.add_argument("--rows", type=int, default=16, choices=range(8, 2001, 8), metavar="N")
    parser.add_argument("--trl", action="append", help='a setting to run in place of the sweep, such as "--batch 1"')
    args = parser.parse_args()
    sweep = ["--batch 1", "--batch 2", "--batch 1 --packing"]
    if has_bf16(torch.device("cpu")):
        sweep = [f"{flags} --bf16" for flags in sweep] + ["--batch 1"]

    with tempfile.TemporaryDirectory() as scratch, args.data.open() as lines:
        data = Path(scratch) / "rows.jsonl"
        data.write_text("".join(islice(lines, args.rows)))
        ours = run_treadle(data, args.rows, Path(scratch) / "compiled", "train.compile=true")
        eager = run_treadle(data, args.rows, Path(scratch) / "eager", "train.compile=false")
        theirs = {f"TRL `{flags}`": run_trl(data, flags) for flags in args.trl or sweep}

    print(machine())
    print_table(
        ["Trainer", "Real tokens an epoch", "Tokens/s", "Peak GiB", "Second epoch's loss"],
        [
            [name, f"{tokens:,}", f"{speed:.0f}", f"{memory:.2f}", f"{loss:.3f}"]
            for name, (tokens, speed, memory, loss) in (
                {"treadle, compiled": ours, "treadle, not compiled": eager} | theirs
            ).items()
        ],
    )
    best = max(theirs.values(), key=lambda figures: figures[1])
    for name, figures in {"Compiled": ours, "Not compiled": eager}.items():
        print(
            f"{name}: {figures[1] / best[1]:.2f} times TRL's best speed, in {figures[2] / best[2]:.2f} of its memory."
        )


if __name__ == "__main__":
    main()
