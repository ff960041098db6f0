"""What `finetune` derives so that a run learns sooner, and spends its time on training."""

import pytest

import treadle
from tests.support import helpers
from tests.support.helpers import column


@pytest.fixture
def rate(finetuning, tmp_path):
    del finetuning["optim.lr"]
    finetuning["optim.schedule"], finetuning["optim.warmup_steps"] = "constant", 0

    def rate(width, changes=(), restart=True):
        model = tmp_path / str(width)
        if not model.exists():
            helpers.save_tiny_model("llama", model, hidden_size=width, head_dim=8, num_hidden_layers=1)
        values = {"model.path": model, "train.steps": 1} | dict(changes)
        return column(treadle.train(helpers.recipe("finetune", finetuning, values), restart=restart).output, "lr")[-1]

    return rate


def test_loras_rate_follows_the_width_where_that_is_known(rate):
    assert [rate(width) for width in (256, 576, 2048, 4096)] == [2e-4, 9.2e-4, 3.4e-4, 2e-4]
    assert rate(576, {"optim.lr": 1e-4}) == 1e-4 and rate(576, {"lora.alpha": 128}) == 2e-4
    assert rate(576, {"optim.lr": 1e-4, "lora.lr_by_width": True}) == 4.6e-4


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ({}, {}, 9.2e-4),
        (*[{"lora.lr_by_width": True}] * 2, 9.2e-4),
        ({"optim.lr": 2e-4}, {}, 2e-4),
        (*[{"optim.lr": 1e-4, "lora.lr_by_width": True}] * 2, 4.6e-4),
    ],
)
def test_a_resumed_run_keeps_its_rate(first, second, expected, rate):
    rate(576, first | {"train.steps": 2, "train.stop_at": 1})
    assert rate(576, second | {"train.steps": 2}, restart=False) == expected


def test_validation_is_in_proportion_to_the_run(finetuning, tmp_path, capsys):
    rows = [{"question": f"{number} " + "wool " * 40, "answer": "red " * 20} for number in range(200)]
    finetuning |= {"data.train": helpers.write_jsonl(tmp_path / "rows.jsonl", rows), "data.split": [50, 50, 0]}
    finetuning |= {"data.pack": False, "train.global_batch": 8, "eval.every": "auto", "eval.at_start": True}

    def scored(changes):
        output = treadle.train(helpers.recipe("finetune", finetuning, changes)).output
        return column(output, "step", "valid"), column(output, "target_tokens", "valid")[-1]

    steps, few = scored({"train.steps": 2})
    assert steps == [0, 2] and "eval.batches=null scores all" in capsys.readouterr().out
    steps, whole = scored({"train.steps": 100})
    assert steps == [0, 2, 50, 100] and "best/ was scored again" in capsys.readouterr().out
    assert 0.2 < few / whole < 0.35
    assert scored({"train.steps": 2, "eval.batches": 100, "output": tmp_path / "stated"})[1] == whole


def test_a_sweep_over_alpha_holds_the_rate(rate, finetuning, tmp_path):
    expected = rate(576)
    common = finetuning | {"model.path": tmp_path / "576", "train.steps": 1, "output": tmp_path / "grid"}
    trials = treadle.sweep("finetune", {"lora.alpha": [16, 32]}, common).trials
    assert [column(trial.output, "lr") for trial in trials] == [[expected]] * 2
