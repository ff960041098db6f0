"""`treadle plan`'s peak memory beside that of the run, for SmolLM2-135M on WikiText-2."""

import json
import sys
import tempfile
from pathlib import Path

from measure import DATA, machine, print_table, read_metrics, run_python

COMMON = "finetune model.path=HuggingFaceTB/SmolLM2-135M data.seq_len=1024 data.split=[1,0,0] train.steps=2"
RUNS = {
    "Full": "lora=null train.global_batch=2",
    "LoRA": "train.global_batch=2",
    "Full, recompute": "lora=null train.global_batch=2 train.micro_batch=2 train.recompute=true",
    "Full, FSDP on 2 ranks": "lora=null train.global_batch=2 --nproc 2 --backend fsdp",
}


def main():
    rows = []
    for name, settings in RUNS.items():
        with tempfile.TemporaryDirectory() as output:
            words = *COMMON.split(), *settings.split(), f"data.train={DATA / 'wikitext2-valid.txt'}", f"output={output}"
            planned = json.loads(run_python("-m", "treadle", "plan", *words, "--json")[0])
            _, of_command = run_python("-m", "treadle", "train", *words, "log.samples=0")
            # The command's peak includes saving, but not the ranks that it starts.
            measured = max(of_command, read_metrics(Path(output))[-1]["peak_memory_bytes"] / 2**30)
        estimate = planned["peak_memory_bytes"] / 2**30
        rows.append([name, f"{estimate:.2f}", f"{measured:.2f}", f"{estimate / measured - 1:+.0%}"])
        print(rows[-1], planned["memory_bytes_by_part"], file=sys.stderr)
    print(machine())
    print_table(["Run", "Planned GiB", "Measured GiB", "Error"], rows)


if __name__ == "__main__":
    main()
