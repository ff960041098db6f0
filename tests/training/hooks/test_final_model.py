"""`final/` is the model that the user wants, and `best/` is never lost or mislabelled."""

import math
import random
import re

import numpy as np
import pytest
import torch

import treadle
from tests.support import helpers
from tests.support.helpers import column, weights
from treadle.checkpoint.metadata import ModelMetadata
from treadle.training.hooks.best_model import Validation, is_clearly_worse

FP32 = ["train.precision=fp32"]


def step_of(folder):
    return ModelMetadata.read(folder).step


def assert_same_weights(folder, other):
    torch.testing.assert_close(weights(folder), weights(other), rtol=0, atol=0)


@pytest.fixture
def overfitting(pretraining, tmp_path):
    """Overrides for a run that learns its few lines by heart."""
    for seed, (name, count) in enumerate({"train": 3, "valid": 25, "test": 5}.items()):
        draw = random.Random(seed)
        (tmp_path / f"{name}.txt").write_text(
            "".join("".join(draw.choices("abcdefgh ", k=40)) + ".\n" for _ in range(count))
        )
    data = {f"data.{name}": tmp_path / f"{name}.txt" for name in ("train", "valid", "test")}
    rate = {"optim.name": "adamw", "optim.lr": 0.005, "optim.schedule": "constant", "optim.warmup_steps": 0}
    return pretraining | data | rate | {"train.steps": 60, "eval.every": 10, "train.global_batch": 3}


def test_a_run_that_overfits_hands_over_its_best_weights(overfitting, tmp_path, capsys):
    run = treadle.train(helpers.recipe("pretrain", overfitting)).output
    losses = column(run, split="valid")
    best = column(run, "step", "valid")[np.argmin(losses)]
    assert losses[-1] > min(losses) + 0.2 and step_of(run / "final") == best < 60
    assert f"final/ holds the weights of step {best}" in capsys.readouterr().out
    assert_same_weights(run / "final", run / "best")
    assert_same_weights(treadle.export_model(run, "hf", tmp_path / "export"), run / "best")
    on_test = treadle.evaluate(run / "best", tmp_path / "test.txt", FP32).loss
    assert column(run, split="test") == pytest.approx([on_test], abs=1e-4)
    treadle.train(helpers.recipe("pretrain", overfitting))
    assert "The run is finished" in capsys.readouterr().out

    treadle.train(helpers.recipe("pretrain", overfitting, {"checkpoint.final": "last"}))
    assert treadle.evaluate(run, tmp_path / "valid.txt", FP32).loss == pytest.approx(losses[-1], abs=1e-4)


@pytest.mark.exhaustive
def test_extending_goes_on_from_the_last_weights_on_any_backend(overfitting, jobs, tmp_path):
    sharded = overfitting | {"parallel.backend": "fsdp"}
    run = jobs[2].train(helpers.recipe("pretrain", sharded)).output
    assert step_of(run / "final") < 60
    assert_same_weights(run / "final", run / "best")
    last = column(run)[-5:]
    treadle.train(helpers.recipe("pretrain", overfitting, {"train.steps": 61}))
    assert column(run)[-1] < 2 * max(last) < column(run)[step_of(run / "final")]


def test_the_best_adapter_is_handed_over_on_request(finetune, tmp_path):
    scores = iter([0, 3, 1, 1])

    def falling(completions):
        return [next(scores)] * len(completions)

    judged = {"eval.every": 1, "eval.max_tokens": 1, "train.steps": 3}
    run = finetune(judged | {"checkpoint.final": "best"}, metrics=[falling]).output
    assert step_of(run / "final") == 1
    assert_same_weights(run / "final", run / "best")


def validation(key, scores):
    return Validation({key: np.mean(scores)}, {key: [(score, 1.0) for score in scores]})


def share_that_hands_over_an_earlier_model(chances, prompts=32):
    """Of many imagined RL runs. `chances` has the true chance of a reward at each validation."""
    draw, chosen = np.random.default_rng(0), 0
    for _ in range(400):
        validations = [validation("reward", draw.binomial(8, chance, prompts) / 8) for chance in chances]
        best = max(validations, key=lambda each: each.line["reward"])
        chosen += is_clearly_worse(validations[-1], best, "reward", len(validations), of_examples=False)
    return chosen / 400


@pytest.mark.parametrize("validations", [2, 5, 40])
def test_a_lucky_look_at_a_flat_noisy_score_seldom_wins(validations):
    assert share_that_hands_over_an_earlier_model([0.5] * validations) < 0.05


def test_a_real_collapse_is_noticed():
    assert share_that_hands_over_an_earlier_model([0.3, 0.5, 0.6, 0.6, 0.3]) > 0.99


@pytest.mark.parametrize(
    ("examples", "rise", "of_examples", "is_worse"),
    [(30, 0.05, False, True), (29, 0.5, False, False), (30, 0.05, True, False), (30, 0.15, True, True)],
)
def test_a_loss_needs_thirty_examples_and_on_examples_a_rise_of_a_tenth(examples, rise, of_examples, is_worse):
    best = np.linspace(0.5, 1.5, examples)
    last = best + rise + np.resize([0.01, -0.01], examples)
    assert is_clearly_worse(validation("loss", last), validation("loss", best), "loss", 5, of_examples) == is_worse


def test_best_is_scored_again_when_the_measure_changes(finetune, tmp_path, capsys):
    (file := tmp_path / "mine.py").write_text("def steady(completions): return [5] * len(completions)")
    settings = {"eval.every": 1, "eval.max_tokens": 1, "eval.metrics": f"{file}:steady", "eval.patience": 3}
    run = finetune(settings | {"train.stop_at": 3}).output
    kept = weights(run / "best")
    file.write_text("def steady(completions): return [1] * len(completions)")
    outcome = finetune(settings | {"train.stop_at": 5})
    assert "best/ was scored again, and comparisons start anew" in capsys.readouterr().out
    assert (outcome.step, outcome.finished, step_of(run / "best")) == (5, False, 1)
    torch.testing.assert_close(weights(run / "best"), kept, rtol=0, atol=0)
    unbroken = finetune({"output": tmp_path / "unbroken", "train.stop_at": 5}).output
    assert column(run) == column(unbroken)


def test_another_measure_does_not_replace_best_with_a_worse_model(finetune):
    scores = iter([0, 9, 1, 9, 2, 3])  # the fourth is of best/, which is scored again

    def falling(completions):
        return [next(scores)] * len(completions)

    settings = {"eval.every": 1, "eval.max_tokens": 1, "train.steps": 4}
    run = finetune(settings | {"eval.best": "loss", "train.stop_at": 2}, metrics=[falling]).output
    kept = weights(run / "best")
    finetune(settings | {"eval.best": "falling"}, metrics=[falling])
    torch.testing.assert_close(weights(run / "best"), kept, rtol=0, atol=0)
    assert column(run, "falling", "valid") == [0, 9, 1, 2, 3]


def test_an_edited_reward_starts_the_comparisons_again(finetuning, tmp_path):
    def run(offset, changes):
        (file := tmp_path / "mine.py").write_text(
            f"def paid(trainer_state, completions): return [{offset} + trainer_state.global_step] * len(completions)"
        )
        settings = {"rl.rewards": f"{file}:paid", "rl.group_size": 2, "rl.max_tokens": 1, "eval.every": 1}
        return treadle.train(helpers.recipe("grpo", finetuning, settings | {"eval.patience": 2} | changes))

    run(100, {"train.stop_at": 2})
    outcome = run(0, {})
    assert outcome.step == step_of(outcome.output / "best") == 6


def test_a_best_of_abandoned_steps_is_set_aside(finetune, tmp_path):
    def fail(run):
        if run.step == 4:
            raise RuntimeError("as if killed")

    settings = {"eval.every": 1, "checkpoint.every": 2, "optim.lr": 0.01}
    with pytest.raises(treadle.TreadleError, match="as if killed"):
        finetune(settings, hooks=[fail])
    assert step_of(tmp_path / "run/best") == 4
    kept = weights(tmp_path / "run/best")
    run = finetune(settings | {"optim.lr": 1e-4, "train.accept_changes": ["optim.lr"]}).output
    torch.testing.assert_close(weights(run / "best.old-1"), kept, rtol=0, atol=0)
    losses = dict(zip(column(run, "step", "valid"), column(run, split="valid"), strict=True))
    assert step_of(run / "best") == min(losses, key=losses.get)


def test_ternarize_ends_with_the_float_models_score_beside_its_own(ternarize, tiny_model, pairs, tmp_path, capsys):
    valid = helpers.write_jsonl(tmp_path / "valid.jsonl", [pair | {"question": "new"} for pair in pairs[:5]])
    run = ternarize({"data.valid": valid, "train.steps": 2, "ternary.calibration_tokens": 256}).output
    said, card = capsys.readouterr().out, (run / "final/README.md").read_text()
    before, after = (math.exp(treadle.evaluate(model, valid, FP32).loss) for model in (tiny_model(), run))
    shown = re.search(r"Held-out data: a perplexity of ([\d.]+) in float and ([\d.]+) ternary", said)
    assert [float(shown[1]), float(shown[2])] == pytest.approx([before, after], rel=2e-3)
    assert f"| Held-out data | {shown[1]} | {shown[2]} |" in card
    assert all("Python code" in text and "Python's manual" in text for text in (said, card))


def test_the_text_that_ternarize_trains_on_is_not_shown_as_another_kind(ternarize, capsys):
    ternarize({"data.train": "builtin:python-help", "train.steps": 1, "ternary.calibration_tokens": 0, "eval.rows": 2})
    said = capsys.readouterr().out
    assert "Python code" in said and "Python's manual" not in said
