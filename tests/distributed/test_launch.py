"""Real launchers, and what happens when a rank is signalled, killed or fails."""

import os
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

import treadle
from tests.support import helpers
from tests.support.helpers import arguments, assert_same_run, column
from treadle.distributed.launchers import adopt_slurm

TREADLE = [sys.executable, "-m", "treadle"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
LONG = {"train.steps": 150, "checkpoint.every": 5, "optim.name": "adamw", "optim.lr": 1e-3}


@contextmanager
def launched(*command, **environ):
    environ = os.environ | {name: str(value) for name, value in environ.items()}
    process = psutil.Popen(
        list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=environ
    )
    try:
        yield process
    finally:
        if process.poll() is None:
            for member in [*process.children(recursive=True), process]:
                member.kill()


def finish(process, code=0, timeout=300):
    printed = process.communicate(timeout=timeout)[0]
    assert process.returncode == code, printed
    return printed


def ranks_of(launcher, output):
    """The ranks' processes, known by the log that each holds open."""
    logs = {Path(file.path).name: child for child in launcher.children(recursive=True) for file in child.open_files()}
    return [logs[path.name] for path in sorted(output.glob("train-rank*.log"))]


def assert_all_gone(processes):
    deadline = time.monotonic() + 30
    while any(process.is_running() and process.status() != psutil.STATUS_ZOMBIE for process in processes):
        assert time.monotonic() < deadline, "a process was left behind"
        time.sleep(0.1)


@pytest.mark.exhaustive
def test_a_job_survives_signals_a_killed_rank_and_a_killed_launcher(pretrain, pretraining, tmp_path):
    expected = pretrain(LONG | {"output": tmp_path / "whole"}).output
    output = tmp_path / "run"
    command = [*TREADLE, "pretrain", *arguments(pretraining | LONG), "--nproc", 2]

    with launched(*command, "--backend", "fsdp") as launcher:
        helpers.wait_for_steps(output, 3, lambda: launcher.poll() is None)
        # As when the whole process group is signalled, and the fork server is the first to go.
        ranks = ranks_of(launcher, output)
        ranks[0].parent().kill()
        launcher.terminate()
        finish(launcher, 143)
    step = column(output, "step")[-1]
    assert len(list(output.glob(f"checkpoints/step-{step:08d}/rank-*"))) == 2
    assert all(f"Paused after step {step} " in (output / f"train-rank{rank}.log").read_text() for rank in (0, 1))

    with launched(*command) as launcher:
        helpers.wait_for_steps(output, step + 12, lambda: launcher.poll() is None)
        everyone = launcher.children(recursive=True)
        ranks_of(launcher, output)[1].kill()
        assert "Rank 1 was killed by SIGKILL" in finish(launcher, 1, timeout=60)
        assert_all_gone(everyone)

    with launched(*command) as launcher:
        helpers.wait_for_steps(output, len(column(output)) + 5, lambda: launcher.poll() is None)
        everyone = launcher.children(recursive=True)
        launcher.kill()
        assert_all_gone(everyone)

    assert treadle.train(helpers.recipe("pretrain", pretraining, LONG), nproc=2).finished
    assert_same_run(output, expected, 1e-4)


def test_an_error_on_one_rank_ends_the_job_with_its_cause(pretraining, tmp_path):
    recipe = helpers.recipe("pretrain", pretraining, {"train.stop_at": 2})
    treadle.train(recipe, nproc=2)
    log = tmp_path / "run/train-rank1.log"
    log.unlink()
    log.mkdir()
    with pytest.raises(treadle.TreadleError, match=r"(?s)Rank 1 failed.*IsADirectoryError"):
        treadle.train(recipe, nproc=2)
    log.rmdir()
    assert treadle.train(recipe, nproc=2).finished


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--nproc", 2, "data.train=absent.txt"], "no such file"),
        (["--nproc", 2, "--backend", "single"], "can't use 2 processes"),
        (["--nproc", 2, "parallel.shard_size=3"], "must divide the 2 processes"),
        (["--backend", "deepspeed"], "Muon needs whole matrices"),
        (["--backend", "ddp", "parallel.offload=true"], "parallel.offload is for fsdp or deepspeed"),
        (["--local_rank", 0, "--nproc", 0], "--nproc must be at least 1"),
    ],
)
def test_bad_input_exits_2_once(flags, cause, cli, pretraining, tmp_path):
    code, _, err = cli("pretrain", *arguments(pretraining), *flags)
    assert code == 2 and err.count(cause) == 1 and not (tmp_path / "run").exists()


@pytest.mark.exhaustive
def test_torchrun_restarts_two_nodes_that_lost_a_rank(pretrain, pretraining, tmp_path):
    expected = pretrain(LONG | {"output": tmp_path / "whole"}).output
    node = [
        *TORCHRUN,
        "--nnodes",
        2,
        "--max-restarts",
        2,
        "--master-addr",
        "127.0.0.1",
        "--master-port",
        helpers.free_port(),
    ]
    job = [
        "-m",
        "treadle",
        "pretrain",
        *arguments(pretraining | LONG),
        f"data.cache={tmp_path / 'cold'}",
        "--backend",
        "fsdp",
    ]
    with launched(*node, "--node-rank", 0, *job) as first, launched(*node, "--node-rank", 1, *job) as second:
        helpers.wait_for_steps(tmp_path / "run", 12, lambda: first.poll() is None)
        second.children()[0].kill()
        assert "Resuming after step" in finish(first)
        finish(second)
    assert_same_run(tmp_path / "run", expected, 1e-4)
    assert "".join(log.read_text() for log in (tmp_path / "run").glob("*.log")).count("Tokenising") == 1


@pytest.mark.exhaustive
def test_the_deepspeed_launcher(finetune, finetuning, tmp_path):
    expected = finetune({"output": tmp_path / "whole"}).output
    launcher = [
        Path(sys.executable).with_name("deepspeed"),
        "--num_accelerators",
        2,
        "--master_port",
        helpers.free_port(),
    ]
    with launched(
        *launcher, "--module", "treadle", "finetune", *arguments(finetuning), "--backend", "deepspeed"
    ) as process:
        assert "2 cpu ranks with ZeRO-3" in finish(process)
    assert_same_run(tmp_path / "run", expected, 1e-4)


@pytest.mark.exhaustive
def test_the_environment_that_srun_gives(pretrain, pretraining, tmp_path):
    expected = pretrain({"output": tmp_path / "whole"}).output
    step = {
        "SLURM_STEP_NUM_TASKS": 2,
        "SLURM_JOB_ID": 7,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": helpers.free_port(),
    }
    command = [*TREADLE, "pretrain", *arguments(pretraining)]
    with (
        launched(*command, **step, SLURM_PROCID=0, SLURM_LOCALID=0) as first,
        launched(*command, **step, SLURM_PROCID=1, SLURM_LOCALID=1) as second,
    ):
        assert "2 cpu ranks with ddp" in finish(first) and "Running on" not in finish(second)
    assert_same_run(tmp_path / "run", expected, 1e-4)


def test_a_batch_script_is_one_process():
    environ = {"SLURM_PROCID": "0", "SLURM_NTASKS": "8"}
    adopt_slurm(environ)
    assert "WORLD_SIZE" not in environ
