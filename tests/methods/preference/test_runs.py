"""A preference run is the same anywhere, resumes, and ends in a model."""

import json

import pytest

import treadle
from tests.support import helpers
from tests.support.helpers import arguments, column

LAYOUTS = {
    "micro-batch": (1, {"train.micro_batch": 1}),
    "ddp": (2, {"parallel.backend": "ddp"}),
    "fsdp": (2, {"parallel.backend": "fsdp", "train.micro_batch": 1}),
    "deepspeed": (2, {"parallel.zero_stage": 3}),
}
FAST = {"optim.lr": 0.01, "optim.warmup_steps": 0, "eval.every": 2}


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"preference.loss": "kto", "lora": None, "optim.lr": 1e-3},
        *(
            pytest.param(changes, marks=pytest.mark.exhaustive)
            for changes in [
                {"lora": None, "optim.lr": 1e-3},
                *({"preference.loss": name} for name in ("kto", "ipo", "simpo", "orpo")),
            ]
        ),
    ],
    ids=str,
)
@pytest.mark.parametrize("layouts", [("micro-batch", "ddp", "fsdp"), ("deepspeed",)], ids="-".join)
@pytest.mark.sampled(1)
def test_the_same_curve_anywhere(changes, layouts, tune, tuning, jobs, tmp_path):
    expected = tune(FAST | changes).output
    for name in layouts:
        ranks, layout = LAYOUTS[name]
        recipe = helpers.recipe("dpo", tuning, FAST | changes | layout | {"output": tmp_path / name})
        output = (jobs[ranks].train if ranks > 1 else treadle.train)(recipe).output
        helpers.assert_same_run(output, expected, 1e-4 * (10 if changes.get("preference.loss") == "ipo" else 1))
        assert column(output, "accuracy", None) == pytest.approx(column(expected, "accuracy", None))


def test_a_rank_without_a_pair_keeps_step_off_the_fast_path(tune, tuning, tiny_model, jobs, tmp_path):
    changes = FAST | {"model.path": tiny_model("bloom"), "train.steps": 2}
    recipe = helpers.recipe("dpo", tuning, changes | {"parallel.backend": "fsdp", "output": tmp_path / "fsdp"})
    helpers.assert_same_run(jobs[2].train(recipe).output, tune(changes).output, 1e-4)


@pytest.mark.parametrize("loss", ["dpo", "kto"])
@pytest.mark.sampled(1)
def test_it_resumes_bit_for_bit_after_a_kill(loss, cli, tuning, tmp_path):
    settings = tuning | FAST | {"preference.loss": loss, "train.steps": 16, "checkpoint.every": 2, "eval.every": 8}
    process = helpers.start_command("dpo", *arguments(settings))
    helpers.wait_for_steps(tmp_path / "run", 8, process.is_alive)
    process.kill()
    process.join()
    code, out, _ = cli("dpo", *arguments(settings))
    assert code == 0 and "Resuming after" in out and "Computing the reference" not in out
    assert "Computing the reference" in cli("dpo", *arguments(settings | {"output": tmp_path / "whole"}))[1]
    helpers.assert_identical_runs(tmp_path / "run", tmp_path / "whole")


@pytest.mark.parametrize("name", ["micro-batch", "fsdp", "deepspeed"])
@pytest.mark.sampled(1)
def test_a_lost_or_short_reference_is_computed_from_the_start_again(name, tuning, jobs, tmp_path):
    ranks, layout = LAYOUTS[name]
    common = layout | FAST | {"lora": None, "optim.lr": 1e-3, "optim.schedule": "constant", "train.steps": 6}

    def train(changes):
        return (jobs[ranks].train if ranks > 1 else treadle.train)(
            helpers.recipe("dpo", tuning, common | changes)
        ).output

    train({"train.steps": 2})
    (train({"train.stop_at": 4}) / "reference.safetensors").write_bytes(b"damaged")
    helpers.assert_same_run(train({}), train({"output": tmp_path / "whole"}), 1e-4)


def test_the_commands(cli, tuning, preferred, tmp_path):
    tokenizer = helpers.make_tokenizer()
    (pair,) = json.loads(cli("inspect", "dpo", *arguments(tuning), "--examples", 1, "--json")[1])["examples"]
    for side in ("chosen", "rejected"):
        targets = [
            token
            for token, is_target in zip(pair[side]["input_ids"], pair[side]["is_target"], strict=True)
            if is_target
        ]
        assert tokenizer.decode(targets) == preferred[0][side] + "<|im_end|>"
    assert "example 1, rejected" in cli("inspect", "dpo", *arguments(tuning))[1]
    assert json.loads(cli("plan", "dpo", *arguments(tuning), "--json")[1])["global_batch"] == 3
    judged = {"eval.best": "margin", "eval.metrics": "contains", "eval.max_tokens": 2, "log.samples": 1}
    code, out, _ = cli("dpo", *arguments(tuning | FAST | judged))
    assert code == 0 and "valid  accuracy 0.500  margin" in out and "accuracy: 0.5000 before training" in out
    rows = json.loads((tmp_path / "run/replies/valid-00000004.json").read_text())["rows"]
    assert len(rows) >= 3
    assert {(row["prompt"], row["reference"]) for row in rows} <= {(row["prompt"], row["chosen"]) for row in preferred}
    assert "Preference accuracy" in (tmp_path / "run/report.html").read_text()
    export = treadle.export_model(tmp_path / "run", "hf", tmp_path / "export")
    assert "on preferences with the dpo loss" in (export / "README.md").read_text()
    assert "preference.beta was 0.1" in cli("dpo", *arguments(tuning | FAST), "preference.beta=0.2")[2]


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("llama", {"model.load_in_4bit": True}),
        ("bloom", {}),
        ("mixtral", {"preference.loss": "kto"}),
        ("qwen3_5_text", {}),
    ],
    ids=str,
)
def test_it_learns(name, changes, tune, tiny_model):
    assert (
        column(tune(FAST | changes | {"model.path": tiny_model(name), "train.steps": 8}).output, "margin", "valid")[-1]
        > 0.02
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"preference.loss": "orpo", "preference.reference": "x"}, "no part in the orpo loss"),
        ({"preference.desirable_weight": 2}, "no part in the dpo loss"),
        ({"data.pack": True}, "Remove data.pack"),
        ({"distill.weight": 0.5}, "distill=null"),
        ({"data.train": "builtin:python-help"}, "holds no preferences"),
    ],
)
def test_what_has_no_meaning_is_refused(changes, message, tune):
    with pytest.raises(treadle.InputError, match=message):
        tune(changes)
