"""A run that can't learn stops, a fast path that disagrees is turned off, and too large a first step shrinks."""

import json
import signal
from functools import partial

import pytest
import torch

import treadle
from tests.support import helpers
from tests.support.helpers import arguments, assert_same_run, column
from treadle.backends.single import Single
from treadle.errors import DivergedError, RetryError
from treadle.model import device_check
from treadle.model.attention import packed as attention
from treadle.model.heads import chunked_loss as head
from treadle.model.lora import adapters as lora
from treadle.model.wrapper import ModelWithLoss
from treadle.types import Batch


@pytest.fixture
def quick_compiler(monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))


@pytest.mark.parametrize(("steps", "stopped"), [(6, 3), (2, 2)])
def test_gradients_that_are_exactly_zero_stop_the_run(steps, stopped, cli, finetuning, tmp_path, monkeypatch):
    monkeypatch.setattr(Single, "backward", lambda self, loss: (0 * loss).backward())
    code, _, err = cli("finetune", *arguments(finetuning), f"train.steps={steps}")
    assert code == 1 and f"Stopped at step {stopped}" in err and "exactly zero" in err and "lora.targets" in err
    assert not (tmp_path / "run/final").exists()


def test_a_model_that_only_imitates_itself_is_told_so(finetune):
    with pytest.raises(DivergedError, match="its own teacher"):
        finetune({"distill.weight": 1, "lora": None, "optim.lr": 0})


@pytest.mark.parametrize(("steps", "stopped"), [(100, 25), (4, 4)])
def test_overflow_without_end_stops_the_run(steps, stopped, finetune, tmp_path, monkeypatch):
    monkeypatch.setattr(Single, "backward", lambda self, loss: (torch.inf * loss).backward())
    with pytest.raises(DivergedError, match=f"step {stopped}: {stopped} steps overflowed.*train.precision=bf16"):
        finetune({"train.precision": "fp16", "train.steps": steps})
    assert not (tmp_path / "run/final").exists()


@pytest.mark.exhaustive
def test_a_compiler_that_loses_gradients_is_turned_off(finetune, quick_compiler, tmp_path, monkeypatch, capsys):
    expected, forward = finetune({"output": tmp_path / "eager"}).output, lora._FusedLinear.forward

    def lossy(layer, x):
        y = forward(layer, x)
        return y.detach() + 0 * y if torch.compiler.is_compiling() else y

    monkeypatch.setattr(lora._FusedLinear, "forward", lossy)
    output = finetune({"train.compile": True}).output
    out, err = capsys.readouterr()
    assert err.count("self-check") == 1 and "Compiling blocks is turned off" in err and "gets no gradient" in err
    assert out.count("compile off") == 2
    helpers.assert_identical_runs(output, expected)


def test_a_compiler_that_fails_is_turned_off(finetune, monkeypatch, capsys):
    def broken(graph, inputs):
        raise RuntimeError("Python.h is missing")

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=broken))
    assert finetune({"train.compile_regions": True}).finished
    assert "Compiling regions is turned off: in the self-check on cpu, it fails" in capsys.readouterr().err


def test_a_kernel_that_is_wrong_in_one_precision_is_turned_off(finetune, chats, tmp_path, monkeypatch, capsys):
    def careless(module, query, key, value, *rest, **options):
        query = query if value.dtype == torch.float32 else -query
        return attention.packed_attention(module, query, key, value, *rest, **options)

    monkeypatch.setitem(attention.AttentionInterface._global_mapping, attention.NAME, careless)
    expected = finetune({"output": tmp_path / "fp32"}).output
    assert "self-check" not in capsys.readouterr().err
    assert_same_run(finetune({"train.precision": "bf16"}).output, expected, 0.05)
    treadle.evaluate(expected, chats, ["train.precision=bf16"])
    assert capsys.readouterr().err.count("The fast path is turned off: in the self-check on cpu, it changes the") == 2


@pytest.mark.sampled(1)
@pytest.mark.parametrize(("factor", "reason"), [(-1, "changes the grad"), (0, "no gradient"), (torch.nan, "NaN")])
def test_a_fault_that_every_path_shares_stops_the_run(factor, reason, finetune, tmp_path, monkeypatch):
    backward = lora._Adapted.backward

    def faulty(ctx, grad):
        return backward(ctx, grad if grad.dtype == torch.float32 else factor * grad)

    monkeypatch.setattr(lora._Adapted, "backward", staticmethod(faulty))
    with pytest.raises(treadle.TreadleError, match=f"Even the plainest path fails.*in bf16.*{reason}"):
        finetune({"train.precision": "bf16"})
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("method", [{"lora": None}, {}, {"lora": None, "ternary.norm": "all"}], ids=str)
@pytest.mark.parametrize("name", sorted(helpers.ARCHITECTURES.keys() - {"bloom"}))
@pytest.mark.sampled(1)
def test_rounding_alone_turns_nothing_off(name, method):
    from treadle.model.device_check import disagreement

    for precision in ("fp32", "bf16", "fp16"):
        recipe = treadle.Recipe.load("finetune", method | {"train.precision": precision})
        assert disagreement(helpers.tiny_config(name), recipe, torch.device("cpu"), True, precision != "fp16") is None


def test_the_self_check_takes_the_path_of_a_users_objective(finetune, monkeypatch, capsys):
    backward = head._Logprobs.backward
    finetune({"train.precision": "bf16", "train.stop_at": 1}, objective=lambda logprobs, batch: -logprobs)
    assert "self-check" not in capsys.readouterr().err
    monkeypatch.setattr(head._Logprobs, "backward", staticmethod(lambda ctx, grad: backward(ctx, grad.flip(0))))
    finetune({"train.precision": "bf16", "train.stop_at": 2}, objective=lambda logprobs, batch: -logprobs)
    assert "The fast path is turned off" in capsys.readouterr().err


def train_with_room_for(tokens, recipe, rank=None, restart=False):
    """A pass of more tokens runs out of memory, unless blocks are recomputed."""
    forward = ModelWithLoss.forward

    def cramped(scorer, batch, *rest):
        recomputes = "forward" in vars(scorer.model.base_model.layers[0])
        is_here = rank is None or torch.distributed.get_rank() == rank
        if is_here and scorer.training and len(batch.input_ids) > tokens and not recomputes:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return forward(scorer, batch, *rest)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ModelWithLoss, "forward", cramped)
        return treadle.train(recipe, restart=restart or tokens == 0)


@pytest.mark.parametrize(
    ("room", "changes", "setting"),
    [
        (70, {}, "micro-batch one example; recompute off"),
        (130, {"train.global_batch": 16}, "micro-batch up to 128 tokens; recompute off"),
        (0, {}, "micro-batch one example; recompute on"),
        (70, {"train.micro_batch": 5}, "micro-batch 5 rows; recompute on"),
    ],
)
@pytest.mark.sampled(1)
def test_a_first_step_that_is_too_large_is_tried_again(room, changes, setting, pretrain, pretraining, tmp_path, capsys):
    expected = pretrain(changes | {"output": tmp_path / "roomy"}).output
    train_with_room_for(room, helpers.recipe("pretrain", pretraining, changes | {"train.stop_at": 4}))
    assert f"ran out of memory, so the run goes on with {setting}." in capsys.readouterr().err
    assert not list(tmp_path.glob("run.old*"))
    output = train_with_room_for(room or 1, helpers.recipe("pretrain", pretraining, changes)).output
    assert capsys.readouterr().err.count("ran out of memory") == 1  # a resumed run does not try again what failed
    assert_same_run(output, expected, 1e-4)


def test_what_the_user_set_is_not_changed(pretraining, tmp_path):
    recipe = helpers.recipe("pretrain", pretraining, {"train.micro_batch": 5, "train.recompute": False})
    with pytest.raises(treadle.TreadleError, match=r"Out of memory\. To need less"):
        train_with_room_for(70, recipe)
    assert not (tmp_path / "run/out-of-memory.json").exists()


def fail_with_no_memory(*arguments):
    raise torch.OutOfMemoryError("CUDA out of memory.")


def test_what_no_smaller_step_can_mend_is_not_remembered(pretrain, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(treadle.TreadleError, match=r"memory\. Lower eval\.micro_batch"):
        patch.setattr(Batch, "to", fail_with_no_memory)
        pretrain({"eval.at_start": True, "eval.micro_batch": 9})
    monkeypatch.setattr(Single, "backward", fail_with_no_memory)
    with pytest.raises(treadle.TreadleError, match=r"Out of memory\. To need less"):
        pretrain()
    assert not (tmp_path / "run/out-of-memory.json").exists()


def test_a_run_that_was_told_to_stop_is_not_tried_again(pretrain, monkeypatch):
    monkeypatch.setattr(Single, "backward", lambda *_: signal.raise_signal(signal.SIGTERM) or fail_with_no_memory())
    with pytest.raises(treadle.TreadleError, match="The first step ran out of memory"):
        pretrain()


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.exhaustive
def test_under_a_launcher_the_next_start_asks_for_less(restart, jobs, pretrain, pretraining, tmp_path):
    changes = {"train.global_batch": 4, "parallel.backend": "fsdp"}
    recipe = helpers.recipe("pretrain", pretraining, changes)
    with pytest.raises(RetryError, match="The same command goes on with micro-batch one example"):
        jobs[2].call(train_with_room_for, 40, recipe, 1, restart)
    output = jobs[2].call(train_with_room_for, 40, recipe, 1, restart)[0].output
    assert_same_run(output, pretrain({"train.global_batch": 4, "output": tmp_path / "roomy"}).output, 1e-4)


@pytest.mark.exhaustive
def test_compiled_regions_change_nothing_and_resume_exactly(finetune, quick_compiler, tmp_path, capsys):
    changes = {"train.compile_regions": True, "train.recompute": True}
    for leg in ({"output": tmp_path / "whole"}, {"train.stop_at": 2}, {}):
        finetune(changes | leg)
    assert capsys.readouterr().out.count("compile by regions") == 3
    helpers.assert_identical_runs(tmp_path / "run", tmp_path / "whole")
    assert_same_run(tmp_path / "run", finetune({"output": tmp_path / "eager"}).output, 1e-4)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "changes",
    [{"parallel.backend": "fsdp"}, {"parallel.zero_stage": 3}, {"model.load_in_4bit": True}],
    ids=["fsdp", "deepspeed", "qlora"],
)
def test_compiled_regions_on_two_ranks(changes, jobs, finetuning, tmp_path):
    eager, compiled = (
        jobs[2].train(helpers.recipe("finetune", finetuning, changes | more)).output
        for more in ({"output": tmp_path / "eager"}, {"train.compile_regions": True})
    )
    assert "compile by regions" in (compiled / "train-rank0.log").read_text()
    assert_same_run(compiled, eager, 1e-4)
    assert column(compiled)[-1] != column(compiled)[0]


@pytest.mark.exhaustive
def test_doctor(cli, quick_compiler):
    code, out, _ = cli("doctor", "--device", "cpu", "--json")
    found = json.loads(out)
    checks = {check["name"]: check for check in found["checks"]}
    assert code == 0 and found["passed"] and found["versions"]["torch"] == torch.__version__
    assert {"Matmul", "LoRA", "Ternary layers", "4-bit layers", "Compiled blocks"} < checks.keys()
    assert "over 2 ranks with gloo" in checks["All-reduce"]["detail"]


def test_doctor_checks_the_model_that_it_is_given(cli, tiny_model, monkeypatch):
    def noting(config, *how, check=device_check.disagreement):
        checked.add(config.model_type)
        return check(config, *how)

    checked = set()
    monkeypatch.setattr(device_check, "disagreement", noting)
    code, out, _ = cli("doctor", tiny_model("qwen2"), "--device", "cpu", "--no-compile", "--nproc", 1)
    assert (code, checked) == (0, {"qwen2"}) and "Packed examples" in out
    code, _, err = cli("doctor", tiny_model("qwen2"), "train.device=cuda")
    assert code == 2 and "--device" in err


def test_doctor_names_what_is_wrong_and_goes_on(cli, monkeypatch):
    def careless(*tensors, **options):
        return attention.packed_attention(*tensors, **options | {"sliding_window": None})

    monkeypatch.setitem(attention.AttentionInterface._global_mapping, attention.NAME, careless)
    code, out, _ = cli("doctor", "--device", "cpu", "--no-compile", "--nproc", 1)
    failed = [line for line in out.splitlines() if line.startswith("FAILED")]
    assert code == 1 and len(failed) == 1 and "Soft caps and windows" in failed[0] and "All-reduce" in out
    assert cli("doctor", "--device", "tpu")[0] == cli("doctor", "--nproc", 0)[0] == 2
