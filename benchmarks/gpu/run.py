"""`make gpu` runs checks and measurements on one GPU within a time budget, and writes one file of results.

With no CUDA GPU, the same stages run on the CPU at tiny sizes, which tests this command and measures nothing.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.harness.measure import ROOT
from benchmarks.harness.stages import LOG_LINES, Stage, fenced, run_stages, write_results

# These run side by side: they mostly compile on the host, and need little of the GPU. All others have it alone.
TOGETHER = ["doctor", "tests", "models"]
RACES = ["small", "pretraining", "lora"]
POST_TRAINING = ["dpo", "grpo"]
STAGES = [*TOGETHER, *RACES, "sampling", *POST_TRAINING, "pictures", "profile", "memory"]
# They only share out the budget. Those for CUDA are estimates for an H100 with 16 cores, and not measurements.
EXPECTED_SECONDS = {
    "cuda": {
        "doctor": 60,
        "tests": 100,
        "models": 80,
        "small": 70,
        "pretraining": 170,
        "lora": 145,
        "sampling": 80,
        "dpo": 50,
        "grpo": 70,
        "pictures": 60,
        "profile": 20,
        "memory": 85,
    },
    "cpu": {
        "doctor": 60,
        "tests": 240,
        "models": 20,
        "small": 40,
        "pretraining": 50,
        "lora": 50,
        "sampling": 35,
        "dpo": 25,
        "grpo": 25,
        "pictures": 30,
        "profile": 10,
        "memory": 50,
    },
}
PROBE_SECONDS = 90
CLEANING_SECONDS = 10  # for make's own start, and to delete tens of GB of models
MOST_WORKERS = 12


def probe():
    """Return what machine.py reports. It runs in a process of its own, as a broken driver can hang it."""
    command = [sys.executable, "-m", "benchmarks.gpu.machine"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=PROBE_SECONDS)
    except subprocess.TimeoutExpired:
        raise RuntimeError(f"torch did not start within {PROBE_SECONDS} s.") from None
    if done.returncode:
        raise RuntimeError(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def heading(machine):
    if machine["gpu"]:
        lines = ["# GPU results", "", f"- Device: {machine['gpu']}"]
    else:
        lines = ["# GPU results: the CPU form", "", "**This is the CPU form. It measures no GPU.**"]
        lines.append("The stages ran on the CPU at tiny sizes, so the figures show only that the command works.")
        lines += ["The tests ran with torch.compile disabled, and the compiled peers were traced but not built.", ""]
    lines.append(f"- Host: {machine['host']}")
    lines.append(f"- Versions: {machine['versions']}")
    lines.append(f"- Started: {time.strftime('%Y-%m-%d %H:%M UTC', time.gmtime())}")
    lines.append(f"- Of {', '.join(TOGETHER)}, those that run do so side by side, which may lower doctor's speeds.")
    return "\n".join(lines)


def make_rounds(names, device, cores, scratch):
    expected = EXPECTED_SECONDS[device].copy()
    if "profile" in names:  # a race leaves its trace behind, and without the race the step must be run
        expected["profile"] += sum(expected[race] / 2 for race in RACES if race not in names)
    # One GPU, or Trainer would spread over all of them.
    one_gpu = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]}

    def script(name, module, *arguments):
        command = [sys.executable, "-m", f"benchmarks.gpu.{module}", device, scratch, *arguments]
        return Stage(name, command, expected[name], one_gpu, prints_markdown=True)

    # Only the plugin that is needed, since each worker would import all that a host happens to have.
    pytest = [
        sys.executable,
        "-m",
        "pytest",
        "tests/model/cuda/test_on_a_gpu.py",
        "-v",
        "-ra",
        "--tb=short",
        "--durations=3",
    ]
    pytest += [f"--basetemp={scratch}/tests", "-p", "benchmarks.gpu.early_failures"]
    if cores > 1:
        pytest += ["-p", "xdist.plugin", f"--numprocesses={min(cores, MOST_WORKERS)}", "--dist=worksteal"]
    for_tests = {"TREADLE_TEST_DEVICE": device, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    for_tests |= {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}  # the workers fill the cores
    if device == "cpu":  # Inductor's C++ would take many minutes here, and doctor already checks compiled blocks
        for_tests["TORCH_COMPILE_DISABLE"] = "1"
    stages = [
        Stage("doctor", [sys.executable, "-m", "treadle", "doctor", "--device", device], expected["doctor"]),
        Stage("tests", pytest, expected["tests"], for_tests, must_print=r"\d+ passed"),
        script("models", "models"),
        *(script(race, "training", race) for race in RACES),
        script("sampling", "sampling"),
        *(script(method, "post_training", method) for method in POST_TRAINING),
        script("pictures", "pictures"),
        script("profile", "step_profile"),
        script("memory", "memory"),
    ]
    chosen = [stage for stage in stages if stage.name in names]
    together = [stage for stage in chosen if stage.name in TOGETHER]
    return ([together] if together else []) + [[stage] for stage in chosen if stage.name not in TOGETHER]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", help=f"some of {', '.join(STAGES)}; default: all")
    parser.add_argument("--device", choices=["auto", "cuda", "cpu"], default="auto")
    parser.add_argument("--budget", type=float, default=560, help="seconds for all the stages")
    parser.add_argument("--results", type=Path, default="gpu-results.md")
    args = parser.parse_args()
    if unknown := [name for name in args.stages if name not in STAGES]:
        parser.error(f"there is no stage {unknown[0]}. Choose from {', '.join(STAGES)}.")
    end, results = time.time() + args.budget - CLEANING_SECONDS, args.results.resolve()
    try:
        write_results(results, ["# GPU results", "No stage has run: torch was still starting."])
    except OSError as error:
        parser.error(f"can't write {results}: {error.strerror}.")
    # SIGINT too: a shell ignores it in a background job, and the stages would inherit that.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    os.chdir(ROOT)
    os.environ["HF_HUB_OFFLINE"] = "1"
    if args.device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    try:
        machine = probe()
        if args.device == "cuda" and not machine["gpu"]:
            raise RuntimeError("torch finds no CUDA GPU here. `make gpu DEVICE=cpu` runs the CPU form.")
    except RuntimeError as error:
        write_results(results, ["# GPU results", "No stage has run:", fenced(str(error), LOG_LINES)])
        sys.exit(str(error))

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        # The caches start empty and are shared. A race's sides compile different graphs, so none gains from another.
        os.environ |= {"TORCHINDUCTOR_CACHE_DIR": f"{scratch}/compiled", "XDG_CACHE_HOME": f"{scratch}/cache"}
        os.environ["TMPDIR"] = scratch  # so that a killed stage leaves nothing behind
        rounds = make_rounds(args.stages or STAGES, "cuda" if machine["gpu"] else "cpu", machine["cores"], scratch)
        passed = run_stages(rounds, end - time.time(), heading(machine), results, Path(scratch))
    print(f"The results are in {results}" + ("" if machine["gpu"] else ". This was the CPU form: it measures no GPU."))
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
