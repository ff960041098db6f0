"""A method from outside the package: the rejection-sampling fine-tuning that docs/extending.md shows."""

import re
import runpy
import shlex
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import treadle
from tests.support import helpers
from tests.support.helpers import assert_identical_runs, assert_same_run, column
from treadle import InputError, TreadleError
from treadle.methods import Method, RolloutSettings, Running, StepBatches, Traits, example
from treadle.methods.context.frozen_models import FrozenModel

PAGE = (Path(__file__).parents[2] / "docs/extending.md").read_text()
(SOURCE,) = re.findall(r"```python\n(# rejection\.py\n.*?)```", PAGE, re.DOTALL)


@pytest.fixture
def own(tmp_path):
    (file := tmp_path / "rejection.py").write_text(SOURCE)
    return {"method": f"{file}:RejectionSampling", "eval.every": 2}


@pytest.fixture
def rejection_sampling(own):
    return runpy.run_path(own["method"].partition(":")[0])["RejectionSampling"]


@pytest.mark.exhaustive
def test_it_resumes_exactly_and_matches_on_two_fsdp_ranks(own, finetune, finetuning, jobs, tmp_path):
    assert len(SOURCE.splitlines()) < 80
    whole = finetune(own | {"output": tmp_path / "whole"}).output
    kept = column(whole, "kept")
    assert any(kept) and min(kept) < 3  # The bar, which only `run.state` remembers, rejects some samples.

    for step in range(1, 6):
        assert not finetune(own | {"train.stop_at": step}).finished
    assert_identical_runs(finetune(own).output, whole)

    sharded = own | {"output": tmp_path / "sharded", "parallel.backend": "fsdp"}
    output = jobs[2].train(helpers.recipe("finetune", finetuning, sharded)).output
    assert_same_run(output, whole, 1e-4)
    assert column(output, "kept") == kept
    assert "RejectionSampling" in (whole / "final/README.md").read_text()
    assert str(tmp_path) not in (whole / "final/treadle.json").read_text()


def test_the_pages_command_trains_as_the_class_does_from_python(
    own, rejection_sampling, cli, pairs, tiny_model, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    helpers.write_jsonl(tmp_path / "questions.jsonl", pairs)
    (command,) = re.findall(r"^treadle finetune (.*method=.*)", PAGE, re.MULTILINE)
    keys = [*shlex.split(command), f"model.path={tiny_model()}", "train.steps=2", "log.to=[]"]
    assert cli("finetune", *keys[1:])[0] == 0
    recipe = treadle.Recipe.load("finetune", [*keys[1:], "output=passed"]).replace({"method": None})
    assert helpers.curve(treadle.train(recipe, method=rejection_sampling).output) == helpers.curve("runs/finetune")


def test_a_checkpoint_never_supplies_the_code_and_plan_never_runs_it(own, finetune, finetuning):
    finetune(own | {"train.stop_at": 1})
    with pytest.raises(InputError, match="method was RejectionSampling and is now None"):
        finetune()
    Path(own["method"].partition(":")[0]).write_text("raise SystemExit('ran')")
    for command in (treadle.plan, treadle.inspect):
        with pytest.raises(InputError, match="only a training command runs"):
            command(helpers.recipe("finetune", finetuning, own))


class Unfinished(Method):
    traits = Traits(RolloutSettings(2, 4))


@pytest.mark.parametrize(
    ("method", "changes", "message"),
    [
        (len, {}, "derives from treadle.methods.Method"),
        (Unfinished, {}, "defines both batches and score"),
        (Unfinished, {"data.pack": True}, "Remove data.pack"),
        (Method, {"eval.temperature": 0.5}, "methods that sample"),
        (Method, {"preference.beta": 0.2}, "add method=null, or preference=null"),
    ],
)
def test_what_can_not_work_is_refused(method, changes, message, finetune):
    with pytest.raises(InputError, match=message):
        finetune(changes, method=method)


def test_fields_by_token_reach_the_objective_and_an_empty_step_makes_no_update(finetune, tiny_model):
    samples = []

    class Weighted(Running):
        def batches(self, step):
            groups = self.run.rollouts.of_step(step) if step == 2 else []
            samples.extend(sample for group in groups for sample in group)
            rows = [[example(p, reply, place=range(len(reply.ids))) for p, reply in group] for group in groups]
            return StepBatches(self.run.batcher.deal(rows), metrics={"groups": len(groups)})

        def score(self, split, step):
            return treadle.Score(0.0, None, None, 0, {}), {}

    class ByPlace(Method):
        traits = Traits(RolloutSettings(2, 5), by_target=True)

        def start(self, run):
            return Weighted(run, lambda logprobs, batch: -logprobs * batch.per_target("place"))

    output = finetune({"train.steps": 3, "train.micro_batch": 4}, method=ByPlace).output
    model, total = AutoModelForCausalLM.from_pretrained(tiny_model()), 0.0
    for prompt, reply in samples:
        logprobs = model(torch.tensor([prompt.ids + reply.ids])).logits[0, len(prompt.ids) - 1 :].log_softmax(-1)
        total -= sum(place * logprobs[place, token].item() for place, token in enumerate(reply.ids))
    assert column(output) == pytest.approx([0, total / sum(len(reply.ids) for _, reply in samples), 0], abs=1e-4)
    assert column(output, "groups") == [0, 3, 0]


def weighted(logprobs, batch):
    return -logprobs * batch.per_target("weight")


def test_a_methods_objective_reads_the_datas_columns(finetune, pairs, tmp_path):
    class Weighted(Method):
        traits = Traits(by_target=True)

        def start(self, run):
            return Running(run, weighted)

    rows = [pair | {"weight": 1 + number % 3} for number, pair in enumerate(pairs)]
    keys = {"data.train": [], "train.steps": 2}
    own = finetune(keys | {"output": tmp_path / "own"}, train_data=rows, method=Weighted).output
    assert helpers.curve(own) == helpers.curve(finetune(keys, train_data=rows, objective=weighted).output)


def test_state_that_json_can_not_hold_ends_the_run_at_once(finetune):
    steps = []

    class Forgetful(Running):
        def batches(self, step):
            steps.append(step)
            self.run.state["seen"] = {step}
            return super().batches(step)

    class Own(Method):
        def start(self, run):
            return Forgetful(run)

    with pytest.raises(TreadleError, match="what a checkpoint can't hold"):
        finetune(method=Own)
    assert steps == [1]


def test_a_method_with_a_frozen_model_and_keys_that_may_change_resumes(finetune, tiny_model):
    class Flexible(Method):
        def as_compared(self):
            return {"optim.clip": None}

        def frozen_models(self):
            return [FrozenModel(self.recipe, "judge", [str(tiny_model("qwen2"))])]

    finetune({"train.stop_at": 1}, method=Flexible)
    assert finetune({"optim.clip": 2, "train.stop_at": 2}, method=Flexible).step == 2
