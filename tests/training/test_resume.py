import errno
import json
import os
import random
import re
import shutil
import signal
import sys

import pytest

import treadle
from tests.support import helpers
from tests.support.helpers import assert_identical_runs, column
from treadle import InputError, TreadleError

BUSY = {"model.config.attention_dropout": 0.1, "eval.every": 4, "checkpoint.every": 3, "checkpoint.keep": 1}


def checkpoints(output):
    return sorted(int(path.name[5:]) for path in (output / "checkpoints").glob("step-*"))


@pytest.mark.parametrize("job", ["pretrain", "finetune"])
@pytest.mark.sampled(1)
def test_two_pauses_one_across_an_epoch_leave_no_trace(job, request, tmp_path, capsys):
    run = request.getfixturevalue(job)
    common = BUSY | {"train.steps": None, "train.epochs": 3} | ({"lora.dropout": 0.1} if job == "finetune" else {})
    whole = run(common | {"output": tmp_path / "whole"})
    for stop in (2, whole.step // 3 + 1):
        paused = run(common | {"train.stop_at": stop})
        assert (paused.step, paused.finished, paused.exit_code) == (stop, False, 0)
        assert not (paused.output / "final").exists()
    assert_identical_runs(run(common | {"train.stop_at": stop}).output, whole.output)

    before = helpers.snapshot(paused.output)
    assert run(common).finished
    assert "The run is finished" in capsys.readouterr().out
    assert helpers.snapshot(paused.output) == before


def train_until_file_operation(recipe, countdown):
    """SIGKILL this process just before its n-th change to the output folder."""

    def hook(event, details):
        nonlocal countdown
        changes = event in ("os.rename", "os.mkdir", "os.rmdir", "shutil.rmtree") or (
            event == "open" and details[1] in ("w", "a")
        )
        if (changes and str(details[0]).startswith(recipe.output)) or event == "os.remove":
            countdown -= 1
            if countdown == 0:
                os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)
    treadle.train(recipe)


@pytest.mark.exhaustive
def test_a_kill_in_any_file_operation_leaves_no_trace(pretrain, pretraining, tmp_path):
    common = BUSY | {"train.steps": 4, "eval.every": 2, "checkpoint.every": 2, "data.split": [80, 10, 10]}
    whole = pretrain(common | {"output": tmp_path / "whole"}).output
    for countdown in range(1, 1000, 3):
        changes = common | {"output": tmp_path / str(countdown)}
        process = helpers.processes.Process(
            target=train_until_file_operation, args=(helpers.recipe("pretrain", pretraining, changes), countdown)
        )
        process.start()
        process.join()
        assert_identical_runs(pretrain(changes).output, whole)
        assert [path.name for path in (tmp_path / str(countdown)).rglob(".*")] == [".treadle.lock"]
        if process.exitcode != -signal.SIGKILL:
            break
    assert process.exitcode == 0 and countdown > 50


def train_until_killed(recipe, step, calls):
    """SIGKILL this process once it has made so many calls after that step. Unlike a delay, that is the same moment on
    a machine of any speed."""

    def count(frame, event, _):
        nonlocal calls
        calls -= event in ("call", "c_call")
        if calls < 0:
            os.kill(os.getpid(), signal.SIGKILL)

    treadle.train(recipe, hooks=lambda run: sys.setprofile(count) if run.step == step else None)


def test_kills_at_random_moments_leave_no_trace(pretrain, pretraining, tmp_path):
    common, output = BUSY | {"train.steps": 60}, tmp_path / "run"
    whole = pretrain(common | {"output": tmp_path / "whole"}).output
    recipe, draw, saved = helpers.recipe("pretrain", pretraining, common), random.Random(0), [0]
    for step in (5, 20, 35, 50):
        process = helpers.processes.Process(target=train_until_killed, args=(recipe, step, draw.randrange(30_000)))
        process.start()
        process.join()
        assert process.exitcode == -signal.SIGKILL and not (output / "final").exists()
        assert saved[-1] < checkpoints(output)[-1] <= column(output, "step")[-1] < 60
        saved.append(checkpoints(output)[-1])
    assert_identical_runs(pretrain(common).output, whole)
    resumed = re.findall(r"Resuming after step (\d+)", (output / "train-rank0.log").read_text())
    assert list(map(int, resumed)) == saved[1:]


@pytest.mark.parametrize(
    ("number", "code"), [(signal.SIGUSR1, 0), (signal.SIGTERM, 143), (signal.SIGINT, 130), (signal.SIGHUP, 129)]
)
def test_a_signal_checkpoints_and_a_second_run_is_locked_out(number, code, pretrain, pretraining, tmp_path):
    process = helpers.start_command("pretrain", *helpers.arguments(pretraining | {"train.steps": 100_000}))
    try:
        helpers.wait_for_steps(tmp_path / "run", 2, process.is_alive)
        with pytest.raises(InputError, match=f"in use by another run .process {process.pid}"):
            pretrain(restart=True)
        os.kill(process.pid, number)
        process.join(60)
    finally:
        process.kill()
    assert process.exitcode == code
    assert checkpoints(tmp_path / "run") == column(tmp_path / "run", "step")[-1:]


def train_into_a_closed_pipe(recipe):
    reader, writer = os.pipe()
    os.close(reader)
    sys.stdout, sys.stderr = (os.fdopen(os.dup(writer), "w") for _ in range(2))
    sys.exit(treadle.train(recipe, hooks=lambda run: run.step == 3 and signal.raise_signal(signal.SIGINT)).exit_code)


def test_ctrl_c_with_nobody_reading_still_checkpoints(pretraining, tmp_path):
    process = helpers.processes.Process(
        target=train_into_a_closed_pipe, args=(helpers.recipe("pretrain", pretraining),)
    )
    process.start()
    process.join()
    assert process.exitcode == 130 and checkpoints(tmp_path / "run") == [3]


def test_a_run_that_is_extended_is_unfinished_until_it_ends(pretrain, text, capsys):
    first = helpers.weights(pretrain({"train.steps": 2}).output / "final")
    output = pretrain({"train.steps": 5, "train.stop_at": 3}).output
    assert not (output / "final").exists()
    assert all(tensor.equal(first[name]) for name, tensor in helpers.weights(output / "final.old-1").items())
    treadle.evaluate(output, text)
    assert "step-00000003" in capsys.readouterr().err
    assert pretrain({"train.steps": 5}).finished and (output / "final").is_dir()


def test_time_limits(pretrain):
    assert pretrain({"train.max_minutes": 1e-9}).step == 1
    assert checkpoints(pretrain({"checkpoint.every_minutes": 1e-9}).output) == [10, 11, 12]


def test_a_full_disk_keeps_the_last_checkpoint(pretrain, tmp_path, monkeypatch):
    whole = pretrain(BUSY | {"output": tmp_path / "whole"}).output
    output = pretrain(BUSY | {"train.stop_at": 3}).output

    def half_written(tensors, file):
        file.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(TreadleError, match=r"step-00000006.*No space left"):
        patch.setattr("treadle.checkpoint.shards.save_file", half_written)
        pretrain(BUSY)
    assert [path.name for path in (output / "checkpoints").iterdir()] == ["step-00000003"]
    assert_identical_runs(pretrain(BUSY).output, whole)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("file", ["rank-00000.safetensors", "manifest.json"])
def test_a_truncated_checkpoint_gives_way_to_the_one_before(file, pretrain, tmp_path, capsys):
    common = BUSY | {"checkpoint.keep": 2}
    whole = pretrain(common | {"output": tmp_path / "whole"}).output
    output = pretrain(common | {"train.stop_at": 7}).output
    os.truncate(output / "checkpoints/step-00000007" / file, 200)
    assert_identical_runs(pretrain(common).output, whole)
    out, err = capsys.readouterr()
    assert "step-00000007" in err and "Resuming after step 6" in out


def test_a_diverged_run_stops_and_keeps_its_last_good_checkpoint(pretrain, tmp_path):
    with pytest.raises(TreadleError, match=r"Stopped at step \d+") as error:
        pretrain({"optim.lr": 1e15, "optim.clip": None, "checkpoint.every": 1})
    failed = int(str(error.value).split()[3].rstrip(":"))
    assert checkpoints(tmp_path / "run")[-1] == failed - 1 == column(tmp_path / "run", "step")[-1]
    assert not (tmp_path / "run/final").exists()


def test_fp16_overflows_are_skipped_counted_and_resumed(finetune, tmp_path):
    model = helpers.save_tiny_model("llama", tmp_path / "steep", initializer_range=1.0)
    common = {"model.path": model, "train.precision": "fp16", "train.steps": 12}
    whole = finetune(common | {"output": tmp_path / "whole"}).output
    norms = column(whole, "grad_norm")
    assert norms[0] is None and norms[-1] is not None
    assert helpers.metrics(whole)[-1]["overflow_steps"] == norms.count(None)
    finetune(common | {"train.stop_at": 1})
    assert_identical_runs(finetune(common).output, whole)
    helpers.assert_identical_checkpoints(tmp_path / "run", whole)


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    "change",
    [
        {"optim.lr": 1.0},
        {"seed": 1},
        {"data.seq_len": 64},
        {"train.global_batch": 2},
        {"lora.r": 2},
        {"optim.warmup_ratio": 0.5},
        {"train.steps": 5},
        {"data.loss_on": "all"},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_change_to_the_curve_is_refused_by_name(change, finetune):
    output = finetune({"train.stop_at": 1}).output
    before = helpers.snapshot(output)
    with pytest.raises(InputError, match=f"(?s){next(iter(change))}.*--restart"):
        finetune(change)
    assert helpers.snapshot(output) == before


def test_inputs_may_move_but_not_change(finetune, pairs, tiny_model, tmp_path):
    finetune({"train.stop_at": 1})
    with pytest.raises(InputError, match=r"data\.train no longer"):
        finetune({"data.train": helpers.write_jsonl(tmp_path / "other.jsonl", pairs[1:])})
    with pytest.raises(InputError, match=r"model\.path no longer"):
        finetune({"model.path": helpers.save_tiny_model("llama", tmp_path / "other", initializer_range=0.2)})
    moved = {"data.train": helpers.write_jsonl(tmp_path / "same.jsonl", pairs), "train.micro_batch": 1, "log.every": 2}
    assert finetune(moved | {"model.path": shutil.copytree(tiny_model(), tmp_path / "same")}).finished


def test_extending_keeps_the_warm_up_and_the_derived_batch(finetune, capsys):
    common = {"train.global_batch": None, "optim.warmup_ratio": 0.5, "optim.schedule": "linear", "optim.lr": 0.01}
    finetune(common | {"train.steps": 4})
    output = finetune(common | {"train.steps": 12}).output
    assert "from 4 to 12 steps" in capsys.readouterr().out
    assert column(output, "lr") == pytest.approx([0.005, 0.01, 0.01, 0.005, *(0.001 * n for n in range(8, 0, -1))])
    assert json.loads((output / "final/treadle.json").read_text())["step"] == 12


def test_restart_moves_the_old_run_aside(pretrain, tmp_path):
    first = column(pretrain().output)
    assert column(pretrain({"seed": 1}, restart=True).output) != first
    assert column(tmp_path / "run.old-1") == first
    assert pretrain({"output": tmp_path / "run.old-1"}).finished


def test_resume_names_a_checkpoint_for_a_new_output(pretrain, tmp_path):
    whole = pretrain({"checkpoint.every": 5, "output": tmp_path / "whole"}).output
    forked = {"train.resume": whole / "checkpoints/step-00000005"}
    pretrain(forked | {"train.stop_at": 8})
    assert helpers.curve(pretrain(forked).output) == helpers.curve(whole)[5:]


@pytest.mark.parametrize("job", ["pretrain", "finetune"])
def test_the_stored_recipe_repeats_the_run(job, request, tmp_path):
    output = request.getfixturevalue(job)({"train.global_batch": None}).output
    assert treadle.train(treadle.Recipe.load(output / "recipe.yaml")).finished
    again = treadle.train(treadle.Recipe.load(output / "recipe.yaml", [f"output={tmp_path / 'again'}"]))
    assert_identical_runs(again.output, output)


def test_a_lower_rate_is_taken_when_asked_for(pretrain):
    constant = {"optim.schedule": "constant", "optim.warmup_steps": 0, "train.steps": 2}
    pretrain(constant | {"optim.lr": 0.5, "train.stop_at": 1})
    output = pretrain(constant | {"optim.lr": 0.1, "train.accept_changes": "optim.lr"}).output
    assert column(output, "lr") == [0.5, 0.1]


def test_a_base_with_an_edited_config_is_refused(finetune, tiny_model, tmp_path):
    base = shutil.copytree(tiny_model(), tmp_path / "base")
    finetune({"model.path": base, "train.stop_at": 1})
    (base / "config.json").write_text(
        json.dumps(json.loads((base / "config.json").read_text()) | {"rms_norm_eps": 0.1})
    )
    with pytest.raises(InputError, match=r"model\.path no longer"):
        finetune({"model.path": base})


def test_a_template_that_writes_the_date_keeps_the_first_launchs(finetune, tmp_path):
    (tmp_path / "dated.jinja").write_text("{{ strftime_now('%Y') }}" + helpers.CHATML)
    dated = {"tokenizer.chat_template": tmp_path / "dated.jinja"}
    finetune(dated | {"tokenizer.date": "1999-01-01", "train.stop_at": 1})
    assert finetune(dated | {"data.cache": tmp_path / "cold"}).finished
    today = finetune(dated | {"output": tmp_path / "today"}).output
    assert column(today)[0] != column(tmp_path / "run")[0]


def test_another_recipes_best_is_set_aside(finetune, pretrain, tmp_path):
    output = finetune().output
    for name in ("checkpoints", "final"):
        shutil.rmtree(output / name)
    pretrain({"data.split": [1, 0, 0]})
    assert not (output / "best").exists() and (tmp_path / "run.old-1/best/adapter_config.json").exists()


def test_a_run_begun_with_a_former_default_resumes_with_it(pretrain, tmp_path):
    former = {"optim.weight_decay": 0.1}
    expected = pretrain(former | {"output": tmp_path / "unbroken"}).output
    pretrain(former | {"train.stop_at": 4})
    with pytest.raises(InputError, match=r"optim\.weight_decay was 0\.1 and is now 0\.25"):
        pretrain({"optim.weight_decay": 0.25})
    assert_identical_runs(pretrain().output, expected)


def test_the_output_alone_resumes_a_run(cli, finetune, tmp_path):
    changes = {"optim.lr": 0.01, "seed": 3, "lora.dropout": 0.1, "checkpoint.every": 1, "checkpoint.keep": None}
    expected = finetune(changes | {"output": tmp_path / "unbroken"}).output
    output = finetune(changes | {"train.stop_at": 2}).output
    code, _, err = cli("pretrain", f"output={output}")
    assert code == 2 and "--restart" in err
    with pytest.raises(InputError, match=r"optim\.lr was 0\.01 and is now 0\.5"):
        treadle.train(treadle.Recipe.load("finetune", {"output": output}).replace({"optim.lr": 0.5}))
    code, out, _ = cli("finetune", f"output={output}", "train.device=cpu")
    assert code == 0 and "Keeping the checkpoint's seed, model.path" in out
    assert_identical_runs(output, expected)
    assert checkpoints(output) == [1, 2, 3, 4, 5, 6]


def test_a_checkpoint_never_grants_remote_code(finetune):
    finetune({"model.trust_remote_code": True, "train.stop_at": 1})
    assert "trust_remote_code: false" in (finetune().output / "recipe.yaml").read_text()


def test_a_run_forked_from_a_checkpoint_logs_apart(pretrain, tmp_path):
    first = pretrain({"log.dir": tmp_path / "logs", "log.name": "first", "train.stop_at": 1}).output
    forked = pretrain({"train.resume": first, "train.stop_at": 2, "output": tmp_path / "forked"}).output
    settings = treadle.Recipe.load(forked / "recipe.yaml").log
    assert (settings.dir, settings.name) == (None, None)


def test_another_method_is_refused_with_the_way_on(finetune):
    finetune({"lora": None, "train.stop_at": 1})
    with pytest.raises(InputError, match="had no lora, so to go on, add lora=null"):
        finetune()


def test_damaged_lines_of_metrics_are_passed_over(finetune):
    for changes, steps in (({"train.stop_at": 2}, 2), ({}, 6), ({}, 6)):
        outcome = finetune(changes)
        assert [line["step"] for line in outcome.metrics if line["split"] == "train"] == [*range(1, steps + 1)]
        with (outcome.output / "metrics.jsonl").open("ab") as file:
            file.write(b'\n\xff\n[1]\n{"loss": 1}\n')
