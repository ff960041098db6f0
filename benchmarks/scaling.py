"""Peak memory per rank as a model of 300M parameters is sharded over more ranks, and DDP's traffic in a step.

Each run loads a stored model, trains two steps, and writes a checkpoint in the background, another in place, and
`final/`. Ranks are CPU processes over gloo, and memory is each one's peak resident size.
"""

import argparse
import json
import os
import resource
import shutil
import sys
import tempfile
from pathlib import Path

import torch
from measure import DATA, machine, print_table, run_python

import treadle

COMMON = {"data.seq_len": 64, "data.split": [1, 0, 0], "optim.name": "adamw", "train.device": "cpu", "log.to": []}


def peak_gib():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def as_rank(overrides, results):
    from treadle.checkpoint.shards import CheckpointWriter
    from treadle.training import loop

    figures = {}
    accumulate, save = loop._accumulate, CheckpointWriter.save

    def watched_accumulate(batches, *rest):
        figures.setdefault("load", peak_gib())
        if overrides["parallel.backend"] != "ddp":
            return accumulate(batches, *rest)
        with torch.profiler.profile(record_shapes=True) as profile:
            sums = accumulate(batches, *rest)
        reductions = [event for event in profile.events() if event.name == "gloo:all_reduce"]
        figures.update(passes=len(batches), reduced=sum(event.input_shapes[0][0] for event in reductions))
        return sums

    def watched_save(*arguments):
        figures.setdefault("step", peak_gib())
        save(*arguments)

    loop._accumulate, CheckpointWriter.save = watched_accumulate, watched_save
    treadle.train(treadle.Recipe.load("pretrain", overrides))
    (Path(results) / f"{os.environ['RANK']}.json").write_text(json.dumps(figures | {"save": peak_gib()}))


def launch(ranks, overrides):
    with tempfile.TemporaryDirectory() as scratch:
        overrides = COMMON | {"output": f"{scratch}/run", "train.steps": 2, "checkpoint.every": 1} | overrides
        run_python(
            "-m",
            "torch.distributed.run",
            "--nproc-per-node",
            ranks,
            __file__,
            "--as-rank",
            json.dumps(overrides),
            scratch,
        )
        return [json.loads(file.read_text()) for file in Path(scratch).glob("*.json")]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default=str(DATA / "tinyshakespeare.txt"))
    parser.add_argument("--as-rank", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.as_rank:
        return as_rank(json.loads(args.as_rank[0]), args.as_rank[1])

    print(machine())
    data = {"data.train": args.data}
    ddp = launch(2, data | {"parallel.backend": "ddp", "train.global_batch": 8, "train.micro_batch": 1})[0]
    print(f"DDP, tiny: {ddp['reduced']:,} gradient values cross ranks in a step of {ddp['passes']} passes a rank.")
    with tempfile.TemporaryDirectory() as base:
        start = {
            "model.preset": "gpt-300m",
            "model.config.vocab_size": 32_000,
            "train.steps": 1,
            "train.global_batch": 1,
        }
        overrides = [f"{key}={json.dumps(value)}" for key, value in (COMMON | data | start).items()]
        run_python("-m", "treadle", "pretrain", f"output={base}", *overrides)
        shutil.rmtree(f"{base}/checkpoints")
        rows = []
        for backend in ("fsdp", "deepspeed"):
            for ranks in (1, 2, 4):
                figures = launch(
                    ranks,
                    data | {"model.path": f"{base}/final", "parallel.backend": backend, "train.global_batch": ranks},
                )
                peaks = [f"{max(rank[phase] for rank in figures):.2f}" for phase in ("load", "step", "save")]
                rows.append([backend.replace("deepspeed", "ZeRO-3"), ranks, *peaks])
                print(rows[-1], file=sys.stderr)
    print_table(["Backend", "Ranks", "GiB through load", "through a step", "through saving"], rows)


if __name__ == "__main__":
    main()
