"""treadle's defaults beside its peers' best settings. docs/benchmarks.md has the method."""

import argparse
import json
import os
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import torch
from measure import DATA, machine, print_table, read_metrics, run_python
from race import ALLOCATOR, SIDES, Side, fastest, lead, race
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from treadle.hardware import has_bf16
from treadle.model.config import preset_config

PEERS = Path(__file__).parents[1] / ".peers"
TRL, LITGPT = (str(PEERS / name / "bin/python") for name in ("trl", "litgpt"))
COLUMNS = [
    "Work",
    "Trainer",
    "Tokens/s",
    "Range",
    "First step, s",
    "Peak GiB",
    "Loss, step 3",
    "Last loss",
    "Share of peak",
]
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
        self._gsm8k("LoRA, GSM8K", True, 2e-4, "3 times, in no more memory")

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
        settings = {"data.seq_len": 256, "ternary.schedule": "constant"}
        sides = [ours(settings), ours(settings | {"plain_ternary": True}), ours({"data.seq_len": 256})]
        sides[1].name, sides[2].name = "Plain straight-through layer", "treadle, float"
        self._race("Ternary, λ = 1", sides)
        tuned, plain, floats = sides
        result = (
            f"{lead(tuned, plain):.2f} times the plain layer's speed; {lead(floats, tuned):.2f} of a float step's time"
        )
        self.verdicts.append(["Ternary, λ = 1", "2 times; at most 1.1", result])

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
            return time.perf_counter() - started, float(last_line)

        def ours(name, *overrides, command="pretrain"):
            output = Path(self.scratch) / name
            settings = f"data.train={text}", "data.split=[90,10,0]", f"output={output}", *overrides
            return *timed(SIDES / "clocked.py", command, *settings), read_metrics(output)[-1]["bits_per_byte"]

        quick = "train.steps=110", "data.seq_len=64", "optim.lr=1e-2", "eval.every=0"
        runs = [ours("quick", *quick)]
        plain_seconds, plain_bits = timed(SIDES / "plain_loop.py", text)
        runs.append(ours("quick-again", *quick))
        seconds = median(run[0] for run in runs)
        result = (
            f"{plain_seconds / seconds:.2f} times: {runs[0][2]:.2f} in {seconds:.0f} s, against {plain_bits:.2f} in "
        )
        result += f"{plain_seconds:.0f} s" + ", but treadle did not reach 2.71" * (runs[0][2] > 2.71)
        self.verdicts.append([f"Shakespeare to 2.71 bits a byte, with `{' '.join(quick)}`", "3 times sooner", result])
        seconds, overhead, bits = ours("plays")
        self.verdicts.append(["Shakespeare, the defaults", "2.12 in 300 s", f"{bits:.3f} in {seconds:.0f} s"])
        self.verdicts.append(["Its batches, logging and saving", "Under 3%", f"{overhead / seconds:.1%}"])
        seconds, _, ternary = ours("plays-ternary", f"model.path={self.scratch}/plays", command="ternarize")
        result = f"{ternary:.3f}, or {ternary / bits - 1:+.1%}, in {seconds:.0f} s"
        self.verdicts.append(["That model, ternarized", "Within 2% in 300 s", result])

    def gpu_pretraining(self):
        model, text, rows = self._random_model("llama-1b", {}, 2048, 32)
        peer = partial(self._peer, model, rows, False, 3e-4, 32, batch=4)
        theirs = peer("Trainer, batch 4"), peer("Trainer, batch 4, compiled", compile=True)
        ours = self._ours(model, text, False, 3e-4, 32, {"data.seq_len": 2048})
        self._compare("Pretraining llama-1b", [ours, *theirs], "45% of peak")

    def gpu_lora(self):
        model, text, rows = self._random_model("llama-8b", {}, 2048, 8)
        peer = partial(self._peer, model, rows, True, 2e-4, 8, bf16_weights=True)
        sides = [
            self._ours(model, text, True, 2e-4, 8, {"data.seq_len": 2048}),
            peer("Trainer, batch 1, compiled", batch=1, compile=True),
            peer("Trainer, batch 4, recompute", batch=4, recompute=True),
        ]
        self._compare("LoRA, llama-8b", sides, "1.5 times")

    def _gsm8k(self, work, lora, lr, target):
        model, data = "HuggingFaceTB/SmolLM2-135M-Instruct", DATA / "gsm8k-train-2000.jsonl"
        peer = partial(self._peer, model, data, lora, lr, 8, family="TRL", bf16_weights=self.bf16 and lora)
        sides = [
            self._ours(model, data, lora, lr, 8, {}),
            peer("TRL's defaults: batch 8, recompute", batch=8, recompute=True, bf16_weights=False, only_shown=True),
            peer("TRL, batch 1", batch=1),
            peer("TRL, batch 1, compiled", batch=1, compile=True),
            peer("TRL, packed", batch=1, packing=True),
        ]
        self._compare(work, sides, target)

    def _ours(self, model, data, lora, lr, rows_per_step, more):
        """As long as a real run, since `auto` goes by the length. The race stops it."""
        settings = {"recipe": "finetune", "model.path": model, "data.train": data, "train.steps": 750}
        settings |= {"data.split": [1, 0, 0], "data.shuffle": False, "train.global_batch": rows_per_step}
        settings |= {"optim.lr": lr, "optim.schedule": "constant", "optim.warmup_steps": 0, "log.every": 1}
        settings |= {"train.device": self.device.type} | ({} if lora else {"lora": None})
        return Side("treadle", "with_treadle.py", settings | (more or {"data.pack": False}))

    def _peer(self, model, data, lora, lr, rows_per_step, name, script="with_trainer.py", family="Trainer", **more):
        python = more.pop("python", TRL if self.device.type == "cpu" else sys.executable)
        settings = {"model": model, "data": data, "lora": lora, "lr": lr, "rows_per_step": rows_per_step}
        settings |= {"steps": self.steps + 2, "bf16": self.bf16, "device": self.device.type}
        return Side(name, script, settings | more, python, family, only_shown=more.get("only_shown", False))

    def _random_model(self, preset, changes, length, rows_per_step):
        """A model, and tokens with the frequencies of words: as text for treadle, and as the same rows for peers."""
        folder, config = Path(tempfile.mkdtemp(dir=self.scratch)), preset_config(preset, changes, {})
        torch.manual_seed(0)
        with self.device:
            AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder / "model")
        torch.cuda.empty_cache()
        words = Tokenizer(models.WordLevel({str(id): id for id in range(1, config.vocab_size)} | {"<end>": 0}, "<end>"))
        words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>").save_pretrained(folder / "model")
        ids = 1 + np.random.default_rng(0).zipf(1.2, (self.steps + 3) * rows_per_step * length) % (
            config.vocab_size - 1
        )
        (folder / "text.txt").write_text(" ".join(map(str, ids)))
        rows = np.lib.stride_tricks.sliding_window_view(ids, length + 1)[::length]
        (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows.tolist()))
        return folder / "model", folder / "text.txt", folder / "rows.jsonl"

    def _compare(self, work, sides, target):
        share, ours = self._race(work, sides), sides[0]
        best = min((fastest(sides, side.family) for side in sides[1:]), key=partial(lead, ours))
        result = (
            f"{lead(ours, best):.2f} times the speed of {best.name}, in {ours.memory / best.memory:.2f} of its memory"
        )
        self.verdicts.append([work, target, f"{result}; {share:.0%} of peak"])

    def _race(self, work, sides, steps=None):
        """Returns the first side's share of the matmul peak."""
        steps = steps or self.steps
        self.peaks.append(peak := race(sides, steps, self.device, torch.bfloat16 if self.bf16 else torch.float32))
        shares = [median(side.speeds) * sides[0].first["flops_per_token"] / peak for side in sides]
        for side, share in zip(sides, shares, strict=True):
            speeds = f"{median(side.speeds):,.0f}", f"{min(side.speeds):,.0f} to {max(side.speeds):,.0f}"
            loss = f"{side.steps[-1]['loss']:.3f}" if len(side.steps) == steps else ""
            early = f"{side.steps[1]['loss']:.3f}" if len(side.steps) > 1 else ""
            costs = f"{side.seconds_to_first_step:.0f}", f"{side.memory / 2**30:.2f}"
            self.rows.append([work * (side is sides[0]), side.name, *speeds, *costs, early, loss, f"{share:.0%}"])
        return shares[0]


def main():
    works = {"cpu": ["lora", "full", "pretraining", "ternary", "long_rows", "shakespeare"]}
    works["cuda"] = ["gpu_pretraining", "gpu_lora"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=works, default="cpu")
    parser.add_argument("--only", action="append", choices=works["cpu"] + works["cuda"])
    parser.add_argument("--steps", type=int, default=4, help="timed steps of each side")
    args = parser.parse_args()
    # One GPU, or Trainer would spread over all of them.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    if args.device == "cuda" and not torch.cuda.is_available():
        sys.exit("torch finds no CUDA GPU here. `make bench` measures the CPU.")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{scratch}/compiled"  # so that no compile starts warm
        bench = Bench(torch.device(args.device), args.steps, scratch)
        try:
            for work in args.only or works[args.device]:
                known = len(bench.verdicts)
                getattr(bench, work)()
                print(*bench.verdicts[known:], sep="\n", file=sys.stderr)
        finally:
            peaks = ", ".join(f"{peak / 1e9:,.0f}" for peak in bench.peaks)
            print(
                torch.cuda.get_device_name() if args.device == "cuda" else machine(),
                f"; peaks {peaks} GFLOP/s\n",
                sep="",
            )
            print_table(["Work", "Target", "Result"], bench.verdicts)
            print()
            print_table(COLUMNS, bench.rows)


if __name__ == "__main__":
    main()
