"""Race treadle's defaults against the best settings of TRL, Trainer and litgpt, on a CPU.

docs/benchmarks.md describes the method.
"""

import argparse
import os
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median

import torch

from benchmarks.harness.measure import DATA, ROOT, machine, print_table, read_metrics, run_python
from benchmarks.harness.race import (
    ALLOCATOR,
    COLUMNS,
    SIDES,
    SideError,
    fastest,
    figures,
    lead,
    peer_side,
    race,
    treadle_side,
)
from benchmarks.harness.random_model import write_random_model
from treadle.hardware import has_bf16
from treadle.model.loading.config import preset_config

PEERS = ROOT / ".peers"
TRL, LITGPT = (str(PEERS / name / "bin/python") for name in ("trl", "litgpt"))
LONG_ROWS = {
    "hidden_size": 512,
    "intermediate_size": 2048,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "max_position_embeddings": 8192,
}


class Bench:
    def __init__(self, device, steps, scratch):
        self.device, self.steps, self.scratch = device, steps, scratch
        self.bf16 = has_bf16(device)
        self.rows, self.verdicts, self.peaks = [], [], []

    def lora(self):
        self._gsm8k("LoRA, GSM8K", True, 2e-4, "1.7 times")

    def full(self):
        self._gsm8k("Full, GSM8K", False, 2e-5, "2 times")

    def pretraining(self):
        model, text, rows = self._random_model("gpt-124m", {}, 1024, 2)
        peer = partial(self._peer, model, rows, False, 3e-4, 2)
        litgpt = partial(peer, script="with_litgpt.py", python=LITGPT, family="litgpt")
        sides = [
            self._ours(model, text, False, 3e-4, 2, {"data.seq_len": 1024}),
            peer("Trainer's defaults: batch 2, fp32", batch=2, bf16=False, only_shown=True),
            peer("Trainer, batch 1", batch=1),
            peer("Trainer, batch 2, compiled", batch=2, compile="whole"),
            litgpt("litgpt, batch 1", batch=1),
            litgpt("litgpt's defaults: batch 2, compiled", batch=2, compile=True),
        ]
        self._compare("Pretraining gpt-124m", sides, "1.5 times, and 50% of peak")

    def ternary(self):
        ours = partial(self._ours, "HuggingFaceTB/SmolLM2-135M", DATA / "wikitext2-valid.txt", False, 1e-4, 8)
        kinds = {"ternary.schedule": "constant"}, {"plain_ternary": True}, {}
        sides = [ours({"data.seq_len": 256} | kind) for kind in kinds]
        sides[1].name, sides[2].name = "Plain straight-through layer", "treadle, float"
        self._race("Ternary, λ = 1", sides)
        tuned, plain, floats = sides
        result = (
            f"{lead(tuned, plain):.2f} times the plain layer's speed; {lead(floats, tuned):.2f} of a float step's time"
        )
        self.verdicts.append(["Ternary, λ = 1", "1.6 times; at most 1.1", result])

    def long_rows(self):
        model, text, rows = self._random_model("llama-1b", LONG_ROWS, 8192, 1)
        ours = self._ours(model, text, True, 2e-4, 1, {"data.seq_len": 8192})
        theirs = self._peer(
            model, rows, True, 2e-4, 1, "Trainer, recompute", batch=1, recompute=True, bf16_weights=self.bf16
        )
        theirs.allocator = False  # which would raise its peak
        self._race("LoRA, 8,192 tokens", [ours, theirs], steps=1)
        self.verdicts.append(
            ["LoRA, 8,192 tokens", "Half the memory", f"{ours.memory / theirs.memory:.2f} of Trainer's"]
        )

    def shakespeare(self):
        text = DATA / "tinyshakespeare.txt"

        def timed(*command):
            started = time.perf_counter()
            last_line, _ = run_python(*command, env=ALLOCATOR | {"XDG_CACHE_HOME": tempfile.mkdtemp(dir=self.scratch)})
            return time.perf_counter() - started, last_line

        def ours(name, *overrides, command="pretrain"):
            output = Path(self.scratch) / name
            settings = f"data.train={text}", "data.split=[90,10,0]", f"output={output}", *overrides
            return timed("-m", "treadle", command, *settings)[0], read_metrics(output)[-1]["bits_per_byte"]

        quick = "model.preset=tiny", "train.steps=110", "data.seq_len=64", "optim.lr=1e-2", "eval.every=0"
        runs = [ours("quick", *quick)]
        plain_seconds, plain_bits = timed(SIDES / "plain_loop.py", text)
        runs.append(ours("quick-again", *quick))
        seconds = median(run[0] for run in runs)
        result = f"{plain_seconds / seconds:.2f} times: {runs[0][1]:.2f} in {seconds:.0f} s, "
        result += f"against {float(plain_bits):.2f} in {plain_seconds:.0f} s"
        if runs[0][1] > 2.71:
            result += ", but treadle did not reach 2.71"
        self.verdicts.append([f"Shakespeare to 2.71 bits a byte, with `{' '.join(quick)}`", "3 times sooner", result])
        seconds, bits = ours("plays")
        self.verdicts.append(["Shakespeare, the defaults", "2.08 in 300 s", f"{bits:.3f} in {seconds:.0f} s"])
        seconds, ternary = ours("plays-ternary", f"model.path={self.scratch}/plays", command="ternarize")
        result = f"{ternary:.3f}, or {ternary / bits - 1:+.1%}, in {seconds:.0f} s"
        self.verdicts.append(["That model, ternarized", "Within 2% in 300 s", result])

    def _gsm8k(self, work, lora, lr, target):
        model, data = "HuggingFaceTB/SmolLM2-135M-Instruct", DATA / "gsm8k-train-2000.jsonl"
        peer = partial(self._peer, model, data, lora, lr, 8, family="TRL", bf16_weights=self.bf16 and lora)
        narrow = [self._ours(model, data, lora, lr, 8, {"data.pack": False, "train.int8": True})] * lora
        sides = [
            self._ours(model, data, lora, lr, 8, {}),
            *narrow,
            peer("TRL's defaults: batch 8, recompute", batch=8, recompute=True, bf16_weights=False, only_shown=True),
            peer("TRL, batch 1", batch=1),
            peer("TRL, batch 1, compiled", batch=1, compile=True),
            peer("TRL, packed", batch=1, packing=True),
        ]
        for side in narrow:
            side.name = "treadle, train.int8"
        best = self._compare(work, sides, target)
        for side in narrow:
            self.verdicts.append([f"{work}, int8", "2.5 times, in 0.7 of the memory", _against(side, best)])

    def _ours(self, model, data, lora, lr, rows_per_step, more):
        return treadle_side(model, data, lora, lr, rows_per_step, self.device.type, more or {"data.pack": False})

    def _peer(self, model, data, lora, lr, rows_per_step, name, script="with_trainer.py", family="Trainer", **more):
        options = {"python": more.pop("python", TRL), "family": family, "only_shown": more.get("only_shown", False)}
        settings = {"steps": self.steps + 2, "bf16": self.bf16, "device": self.device.type} | more
        return peer_side(name, model, data, lora, lr, rows_per_step, settings, script, **options)

    def _random_model(self, preset, changes, length, rows_per_step):
        folder, config = Path(tempfile.mkdtemp(dir=self.scratch)), preset_config(preset, changes, {})
        return write_random_model(folder, config, self.device, length, (self.steps + 3) * rows_per_step)

    def _compare(self, work, sides, target):
        share, ours = self._race(work, sides), sides[0]
        best = min((fastest(sides, side.family) for side in sides if side.family), key=partial(lead, ours))
        self.verdicts.append([work, target, f"{_against(ours, best)}; {share:.0%} of peak"])
        return best

    def _race(self, work, sides, steps=None):
        """Race the sides, add their rows to the table, and return the first side's share of the matmul peak."""
        steps = steps or self.steps
        self.peaks.append(peak := race(sides, steps, self.device, torch.bfloat16 if self.bf16 else torch.float32))
        shares = [median(side.speeds) * sides[0].first["flops_per_token"] / peak for side in sides]
        for side, share in zip(sides, shares, strict=True):
            self.rows.append([work * (side is sides[0]), side.name, *figures(side, steps, share)])
        return shares[0]


def _against(ours, best):
    return f"{lead(ours, best):.2f} times the speed of {best.name}, in {ours.memory / best.memory:.2f} of its memory"


def main():
    works = ["lora", "full", "pretraining", "ternary", "long_rows", "shakespeare"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=works)
    parser.add_argument("--steps", type=int, default=4, help="timed steps of each side")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{scratch}/compiled"  # so that no compile starts warm
        bench = Bench(torch.device("cpu"), args.steps, scratch)
        try:
            for work in args.only or works:
                known = len(bench.verdicts)
                getattr(bench, work)()
                print(*bench.verdicts[known:], sep="\n", file=sys.stderr)
        except SideError as error:
            sys.exit(str(error))
        finally:
            peaks = ", ".join(f"{peak / 1e9:,.0f}" for peak in bench.peaks)
            print(f"{machine()}; peaks {peaks} GFLOP/s\n")
            print_table(["Work", "Target", "Result"], bench.verdicts)
            print()
            print_table(["Work", *COLUMNS], bench.rows)


if __name__ == "__main__":
    main()
