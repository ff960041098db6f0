"""`make gpu-estimate` estimates the time of a step of each race, and of decoding, on an H100, from the null GPU."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.gpu.works import ESTIMATE, GPU_LENGTH, RACES, estimated_seconds
from benchmarks.harness.architectures import ARCHITECTURES
from benchmarks.harness.measure import ROOT, print_row, print_table
from tests.model.cuda.traced import null_gpu
from treadle.metrics.gauges import GPU_PEAK_FLOPS

COLUMNS = ["Trainer", "Launches", "Host, ms", "TFLOP", "GB moved", "Device, ms", "Step, ms", "Share of peak", "GiB"]
DECODING_COLUMNS = ["Replies", "Launches", "Host, ms", "Kernels", "GB moved", "Device, ms", "Step, ms", "Tokens/s"]
DECODING = {"config": ARCHITECTURES["qwen3-0.6b"], "replies": [1, 40, 256], "length": 256}
STAGES = [*RACES, "decoding"]


def output_of(side, name, settings, environ):
    command = [sys.executable, "-m", f"benchmarks.sides.{side}", json.dumps(settings)]
    done = subprocess.run(command, env=environ, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"The estimate of {name} ended with status {done.returncode}:\n{done.stderr[-4000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def priced(work, settings, environ):
    sizes = {"config": ARCHITECTURES[work.architecture], "lora": work.lora, "rows": work.rows, "length": GPU_LENGTH}
    return output_of("estimate", f"{work.name} with {settings}", sizes | settings, environ)


def cells(step, model_flops):
    seconds, device = estimated_seconds(step), sum(step["device_seconds"].values())
    sizes = step["launches"], 1000 * step["host_seconds"], step["flops"] / 1e12, step["bytes"] / 1e9, 1000 * device
    share = model_flops / seconds / GPU_PEAK_FLOPS["H100"]
    return [*(f"{size:,.0f}" for size in (*sizes, 1000 * seconds)), f"{share:.0%}", f"{step['memory'] / 2**30:.0f}"]


def training(work, environ):
    print(f"\n{work.name}, {work.rows * GPU_LENGTH:,} tokens a step. This is an estimate for an H100.\n")
    print_table(COLUMNS, [])
    steps = {}
    for name, settings in ({"treadle": {}} | work.eager_peers).items():
        steps[name] = priced(work, settings, environ)
        print_row([name, *cells(steps[name], steps["treadle"]["model_flops"])])
    print(f"\ntreadle chose {steps['treadle']['setup']}.")
    return steps


def decoding(environ):
    """Each step waits for its tokens, so the host's time adds to that of the graphs. Plain launches overlap with it."""
    print(f"\nqwen3-0.6b, LoRA, decoding after {DECODING['length']} tokens. This is an estimate for an H100.\n")
    print_table(DECODING_COLUMNS, [])
    steps = output_of("estimate_decoding", "decoding", DECODING, environ)
    for name, step in steps.items():
        host, device = step["host_seconds"], sum(step["device_seconds"].values())
        seconds = estimated_seconds(step) if name.endswith("no graphs") else host + device
        row = [
            name,
            f"{step['launches']:,}",
            f"{1000 * host:.1f}",
            f"{step['kernels']:,}",
            f"{step['bytes'] / 1e9:.1f}",
        ]
        print_row([*row, f"{1000 * device:.1f}", f"{1000 * seconds:.1f}", f"{step['replies'] / seconds:,.0f}"])
    return steps


def main(*stages):
    if unknown := set(stages) - set(STAGES):
        sys.exit(f"There is no stage {min(unknown)}. Choose from {', '.join(STAGES)}.")
    kept = json.loads(ESTIMATE.read_text()) if stages and ESTIMATE.exists() else {}
    with tempfile.TemporaryDirectory() as scratch:
        environ = os.environ | null_gpu.build(Path(scratch)) | {"TORCHINDUCTOR_COMPILE_THREADS": "1"}
        # A cache of its own, since what is tuned here must not reach a real GPU.
        cache = ROOT / ".pytest_cache/d/null-gpu"
        environ |= {"TORCHINDUCTOR_CACHE_DIR": str(cache), "TRITON_CACHE_DIR": str(cache / "triton")}
        for stage in stages or STAGES:
            kept[stage] = training(RACES[stage], environ) if stage in RACES else decoding(environ)
            ESTIMATE.write_text(json.dumps(kept, indent=1) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
