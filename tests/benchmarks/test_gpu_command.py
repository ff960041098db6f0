"""`make gpu`: its runner, with stand-ins for stages and trainers, and the whole of its CPU form."""

import os
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from benchmarks.gpu import memory, works
from benchmarks.gpu.run import STAGES
from benchmarks.harness import stages
from benchmarks.harness.race import Side
from benchmarks.harness.traces import kernels_of

ROOT = Path(__file__).parents[2]
HANG = "import time; print('first row', flush=True); time.sleep(600)"


@pytest.fixture
def run(tmp_path):
    """Runs rounds of {name: code}, and returns whether all passed and the text of the results."""

    def run(*rounds, seconds=60, **options):
        made = [
            [stages.Stage(name, [sys.executable, "-c", code], 1, **options) for name, code in together.items()]
            for together in rounds
        ]
        passed = stages.run_stages(made, seconds, "# Results", tmp_path / "out/results.md", tmp_path)
        (file,) = (tmp_path / "out").iterdir()
        return passed, file.read_text()

    return run


def verdicts(results):
    summary = results.partition("\n## ")[0]
    return dict(re.findall(r"^\| (\w+) \| (.*) \| \d+ \|$", summary, re.MULTILINE))


def has_gone(pid):
    with suppress(psutil.NoSuchProcess):
        for _ in range(100):
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                break
            time.sleep(0.05)
        else:
            return False
    return True


def test_stages_go_on_past_a_failure_and_a_hang(run, monkeypatch, tmp_path):
    monkeypatch.setattr(stages, "GRACE_SECONDS", 0.2)
    stubborn = f"""
import signal, subprocess, sys
signal.signal(signal.SIGINT, signal.SIG_IGN)
print("child", subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"]).pid)
{HANG}"""
    so_far = f"print('seen:', 'hangs: timed out' in open({str(tmp_path / 'out/results.md')!r}).read())"
    passed, results = run({"fails": "raise ValueError('a cause')"}, {"hangs": stubborn}, {"last": so_far}, seconds=6)
    assert not passed
    assert verdicts(results) == {"fails": "failed, exit status 1", "hangs": "timed out", "last": "passed"}
    assert all(text in results for text in ("ValueError: a cause", "first row", "seen: True"))
    assert has_gone(int(re.search(r"child (\d+)", results)[1]))


def test_a_rounds_stages_run_side_by_side(run, tmp_path):
    meet = "import os, time\nopen({!r}, 'w')\nwhile not os.path.exists({!r}): time.sleep(0.01)"
    one, other = str(tmp_path / "one"), str(tmp_path / "other")
    assert run({"one": meet.format(one, other), "other": meet.format(other, one)})[0]


def test_a_stage_that_only_skips_fails(run):
    passed, results = run({"tests": "print('3 skipped')"}, must_print=r"\d+ passed")
    assert not passed and verdicts(results) == {"tests": "failed, as it ran nothing"}


def test_a_spent_budget_is_a_failure(run):
    passed, results = run({"late": "pass"}, seconds=0)
    assert not passed and verdicts(results) == {"late": "not run"}


def test_an_interrupt_keeps_the_results_so_far(run):
    interrupting = f"import os; print('first row'); os.kill({os.getpid()}, {signal.SIGINT:d}); {HANG}"
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    try:
        passed, results = run({"first": "pass"}, {"second": interrupting}, {"third": "pass"})
    finally:
        signal.signal(signal.SIGINT, before)
    assert not passed and "first row" in results
    assert verdicts(results) == {"first": "passed", "second": "interrupted", "third": "not run"}


@pytest.mark.exhaustive
def test_a_side_that_fails_or_hangs_does_not_lose_the_others(monkeypatch, tmp_path):
    monkeypatch.setattr(works, "seconds_left", lambda: 8)
    codes = {
        "fails": "raise MemoryError('too large')",
        "hangs": "import time; time.sleep(600)",
        "sound": "while True: print('{}', flush=True); input()",
    }
    for name, code in codes.items():
        (tmp_path / name).write_text(code)
    fails, hangs, sound = works.in_turn([Side(name, tmp_path / name, {}) for name in codes], 2)
    assert fails.failure == "failed" and "too large" in fails.log
    assert hangs.failure.startswith("timed out")
    assert not sound.failure and len(sound.steps) == 2


def test_a_gpus_kernels_are_sorted_by_kind():
    kinds = [
        ("nvjet_tst_256x128_64x4_1x2_h_bz_coopA_TNT", "matmul"),
        ("void pytorch_flash::flash_fwd_kernel<Flash_fwd_kernel_traits<64, cutlass::bfloat16_t>>", "attention"),
        ("triton_tem_fused_flex_attention_0", "attention"),
        ("triton_poi_fused__scaled_dot_product_flash_attention_mm_3", "fused/pointwise"),
        ("void at::native::vectorized_elementwise_kernel<4>", "fused/pointwise"),
        ("nvjet_tst_256x128_64x4_1x2_h_bz_coopA_TNT", "optimizer"),
    ]
    events = [{"ph": "X", "cat": "user_annotation", "name": "Optimizer.step#Muon.step", "ts": 45, "dur": 10}]
    for number, (name, _) in enumerate(kinds):
        shared = {"ph": "X", "dur": 2, "args": {"correlation": number}}
        events.append(shared | {"cat": "cuda_runtime", "name": "cudaLaunchKernel", "ts": 10 * number})
        events.append(shared | {"cat": "kernel", "name": name, "ts": 1000 + number})
    kernels = kernels_of({"traceEvents": events}, "cuda")
    assert [(kernel.name, kernel.kind) for kernel in kernels] == kinds


def test_a_gpus_memory_is_compared_without_the_runtime():
    gib = 2**30
    plan = {"peak_memory_bytes": 12 * gib, "memory_bytes_by_part": {"runtime": gib}, "setup": "cuda"}
    report = {"plan": plan, "memory": 10 * gib, "reserved": 13 * gib, "context": gib / 2}
    row = memory.row(works.RACES["lora"], report)
    assert row == ["llama-8b, LoRA", "11.00", "10.00", "+10%", "13.00", "0.50", "1.00", "cuda"]


def test_the_command_exits_with_a_failure_when_a_stage_does_not_pass(tmp_path):
    command = [sys.executable, "-m", "benchmarks.gpu.run", "--device=cpu", "--budget=0", "--results=found.md", "lora"]
    assert subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(ROOT)}).returncode == 1
    (file,) = tmp_path.iterdir()
    assert verdicts(file.read_text()) == {"lora": "not run"}


@pytest.mark.exhaustive
def test_the_cpu_form(tmp_path):
    settings = [f"PYTHON={sys.executable}", "DEVICE=cpu", f"RESULTS={tmp_path}/results.md"]
    settings += ["BUDGET=1200"]  # other tests share the cores
    done = subprocess.run(["make", "gpu", *settings], cwd=ROOT, capture_output=True, text=True)
    (file,) = tmp_path.iterdir()
    results = file.read_text()
    assert verdicts(results) == dict.fromkeys(STAGES, "passed"), results
    assert done.returncode == 0, done.stderr
    assert "This is the CPU form. It measures no GPU." in results
    assert results.count("times the speed of TRL") == 2 and "fp8=true has" in results and "int8=true has" in results
    assert results.count("times the speed of generate") == 2
    assert results.count("times the speed of Trainer") == results.count("\n| matmul | ") == 3
