"""Sampling from a sharded model that runs through its own forward pass, before anything else has run it."""

import pytest

import treadle
from tests.support import helpers
from tests.support.helpers import column, rollouts

LAYOUTS = [
    pytest.param({"parallel.backend": "fsdp"}, id="fsdp"),
    pytest.param({"parallel.zero_stage": 3}, id="zero-3", marks=pytest.mark.exhaustive),
]


@pytest.mark.exhaustive
@pytest.mark.parametrize("layout", LAYOUTS)
def test_rl_matches_a_single_process(layout, grpo, rewarding, tiny_model, jobs, tmp_path):
    settings = {"model.path": tiny_model("bloom"), "train.steps": 2, "rl.group_size": 3, "rl.kl": 0.1}
    expected = grpo(settings).output
    output = (
        jobs[2].train(helpers.recipe("grpo", rewarding, settings | layout | {"output": tmp_path / "sharded"})).output
    )
    assert min(column(expected, "grad_norm")) > 0.01 and rollouts(output) == rollouts(expected)
    helpers.assert_same_run(output, expected, 1e-4)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_task_metrics_at_step_0_match_a_single_process(layout, finetuning, rewards, tiny_model, jobs, tmp_path):
    settings = {"model.path": tiny_model("bloom"), "train.steps": 1, "lora": None, "eval.at_start": True}
    settings |= {"eval.metrics": f"{rewards}:odd", "eval.max_tokens": 4}
    expected = treadle.train(helpers.recipe("finetune", finetuning, settings)).output
    sharded = helpers.recipe("finetune", finetuning, settings | layout | {"output": tmp_path / "sharded"})
    output = jobs[2].train(sharded).output
    assert column(output, "step", "valid") == [0, 1]
    assert column(output, "odd", "valid") == pytest.approx(column(expected, "odd", "valid"))
    helpers.assert_same_run(output, expected, 1e-4)
