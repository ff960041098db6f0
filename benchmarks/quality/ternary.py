"""Measure how general a pretrained model stays when it is made ternary: its perplexity on four kinds of text.

The only data that a run is given is WikiText-2. With `--gguf`, llama.cpp also scores each file, beside its own 2-bit
quantisation of the float model: put .llama-cpp/bin on the PATH.
"""

import argparse
import http.client
import inspect
import re
import subprocess
import tempfile
import time
from pathlib import Path
from statistics import geometric_mean

import torch

import treadle
from benchmarks.harness.measure import DATA, gsm8k_text, print_row
from treadle.recipe.parsing import parse_overrides

COMMON = {
    "data.train": DATA / "wikitext2-valid.txt",
    "data.split": [97, 3, 0],
    "data.seq_len": 256,
    "train.steps": 64,
    "train.global_batch": 3,
    "eval.every": 0,
    "eval.rows": 8,
    "train.compile": False,
    "log.to": [],
    "log.samples": 0,
}
MODELS = {"pythia": "EleutherAI/pythia-70m", "smollm2": "HuggingFaceTB/SmolLM2-135M"}
UNTRAINED, ALL_TERNARY = {"distill": None, "optim.lr": 0, "train.steps": 1}, {"ternary.keep_float": []}
METHODS = {  # a run that trains comes first, so that its time includes the calibration that the next one finds cached
    "defaults": {},
    "calibrated": UNTRAINED,
    "ten times the tokens": {"train.steps": 640},
    "all ternary": ALL_TERNARY,
    "all ternary, data alone": ALL_TERNARY | {"ternary.own_text": 0},
    "rounded": UNTRAINED | ALL_TERNARY | {"ternary.calibration_tokens": 0, "ternary.own_text": 0},
    "row scales": {"ternary.scale": "row"},
}
CHARACTERS = 12_000  # from the end of each text; for WikiText-2 that is within the held-out share


def write_texts(scratch):
    texts = {
        "WikiText-2": (DATA / "wikitext2-valid.txt").read_text(),
        "Shakespeare": (DATA / "tinyshakespeare.txt").read_text(),
        "Python": inspect.getsource(http.client),
        "GSM8K": gsm8k_text(),
    }
    for name, text in texts.items():
        (scratch / f"{name}.txt").write_text(text[-CHARACTERS:])
    return [scratch / f"{name}.txt" for name in texts]


def print_scores(name, size, scores, of_float, *more):
    ratio = geometric_mean(scores) / geometric_mean(of_float)
    print_row([name, size and f"{size / 1e6:.1f}", *(f"{score:,.1f}" for score in scores), f"{ratio:,.2f}", *more])


def in_treadle(model, texts):
    return [treadle.evaluate(model, text, ["data.seq_len=256"]).perplexity for text in texts]


def in_llama_cpp(file, texts):
    options = "--no-escape", "-c", "256", "-t", str(torch.get_num_threads()), "--device", "none", "--no-op-offload"
    commands = (["llama-perplexity", "-m", file, "-f", text, *options] for text in texts)
    printed = (subprocess.check_output(command, stderr=subprocess.STDOUT, text=True) for command in commands)
    return [float(re.search(r"Final estimate: PPL = ([0-9.]+)", each)[1]) for each in printed]


def compare_files(base, outputs, texts, scratch):
    """Score GGUF files in llama.cpp. Like Q2_K, the ternary files hold a tied head and its embeddings in 8 bits."""
    print_row(["In llama.cpp", "MB", *(text.stem for text in texts), "Mean over float's"])
    file, small = treadle.export_model(base, "gguf", scratch / "model.gguf", overwrite=True), scratch / "small.gguf"
    print_scores("float", file.stat().st_size, of_float := in_llama_cpp(file, texts), of_float)
    subprocess.run(["llama-quantize", file, small, "Q2_K"], check=True, capture_output=True)
    print_scores("llama.cpp's Q2_K", small.stat().st_size, in_llama_cpp(small, texts), of_float)
    for name, output in outputs.items():
        treadle.export_model(output, "gguf", file, dtype="q8_0", overwrite=True)
        print_scores(name, file.stat().st_size, in_llama_cpp(file, texts), of_float)


def measure(args, scratch):
    texts, base, outputs = write_texts(scratch), MODELS[args.model], {}
    common = COMMON | {"model.path": base, "data.cache": scratch / "cache"}
    print_row(["Method", "MB", *(text.stem for text in texts), "Mean over float's", "Seconds"])
    print_scores("float", "", of_float := in_treadle(base, texts), of_float, "")
    for name in args.only or METHODS:
        values = common | METHODS[name] | {"output": scratch / name} | parse_overrides(args.overrides)
        started = time.perf_counter()
        outputs[name] = output = treadle.train(treadle.Recipe.load("ternarize", values)).output
        seconds, packed = f"{time.perf_counter() - started:.0f}", output / "final/model.safetensors"
        print_scores(
            name, packed.stat().st_size if packed.exists() else "", in_treadle(output, texts), of_float, seconds
        )
    if args.gguf:
        compare_files(base, outputs, texts, scratch)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="pythia")
    parser.add_argument("--only", action="append", choices=METHODS)
    parser.add_argument("--gguf", action="store_true")
    parser.add_argument("--keep", type=Path, help="a folder for the runs; those that it holds are not repeated")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (folder := args.keep or Path(scratch)).mkdir(parents=True, exist_ok=True)
        measure(args, folder)


if __name__ == "__main__":
    main()
