"""`ternarize` from a calibrated start."""

import os
import signal
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

import treadle
from tests.support import helpers
from tests.support.helpers import column
from treadle.model.quantization.ternary.calibration import BlockCalibration

FROZEN = {"optim.lr": 0, "train.steps": 1, "eval.at_start": True}


@pytest.fixture(autouse=True)
def own_cache(ternarizing, tmp_path):
    ternarizing["data.cache"] = str(tmp_path / "cache")


def altered(tmp_path, change):
    folder = helpers.save_tiny_model("llama", tmp_path / "base")
    change(tensors := load_file(folder / "model.safetensors"))
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize(
    "name",
    [
        name if name in ("llama", "gpt2", "mixtral") else pytest.param(name, marks=pytest.mark.exhaustive)
        for name in helpers.ARCHITECTURES | helpers.LESS_TESTED
    ],
)
@pytest.mark.sampled(1)
def test_it_starts_far_nearer_to_the_float_model_than_rounding_alone(name, ternarize, tmp_path):
    common = FROZEN | {"model.path": helpers.save_tiny_model(name, tmp_path / "base"), "ternary.schedule": "constant"}
    kinds = {"ternary.calibration_tokens": 0}, {}, {"ternary.scale": "row"}
    runs = [ternarize(common | kind | {"output": tmp_path / str(number)}).output for number, kind in enumerate(kinds)]
    alone, by_matrix, by_row = (column(run, "distill_loss")[0] for run in runs)
    assert max(by_matrix, by_row) < 0.6 * alone


@pytest.mark.exhaustive
def test_the_optimizer_follows_the_start_unless_it_is_stated(ternarizing, tmp_path):
    del ternarizing["optim.lr"]

    def settled(changes):
        changes |= {"train.steps": 4, "output": tmp_path / str(len(changes)) / str(list(changes.values()))}
        run = treadle.train(helpers.recipe("ternarize", ternarizing, changes | {"train.stop_at": 1})).output
        assert treadle.train(helpers.recipe("ternarize", ternarizing, changes)).step == 4
        recipe = treadle.Recipe.load(run / "recipe.yaml")
        return recipe.optim.name, recipe.optim.lr, recipe.optim.embedding_lr_scale, recipe.ternary.warmup_steps

    assert settled({}) == ("adamw", 6.7e-5, 0.1, 0)
    assert settled({"optim.name": "muon", "optim.lr": 1e-4, "optim.embedding_lr_scale": 1}) == ("muon", 1e-4, 1, 0)
    assert settled({"ternary.calibration_tokens": 0}) == ("muon", 1e-3, None, 1)
    assert settled({"ternary.warmup_steps": 2}) == ("muon", 1e-3, None, 2)
    assert settled({"ternary.schedule": "linear"}) == ("muon", 1e-3, None, 1)


def test_a_calibrated_model_trains_on_as_gently(ternarize, ternarizing, tmp_path):
    del ternarizing["optim.lr"]
    first = ternarize({"ternary.calibration_tokens": 256, "train.steps": 1}).output
    changes = {"model.path": first, "distill.teacher": ternarizing["model.path"], "output": tmp_path / "second"}
    second = ternarize(changes | {"train.steps": 1}).output
    assert column(second, "lr") == column(first, "lr") and column(second, "step", "valid") == [0, 1]


def train_until_second_block(recipe):
    def hook(event, details):
        if event == "os.rename" and "calibration" in str(details[1]) and str(details[1]).endswith("-1"):
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)
    treadle.train(recipe)


@pytest.mark.exhaustive
def test_a_kill_or_a_pause_repeats_no_finished_block_and_leaves_no_trace(ternarize, ternarizing, tmp_path, monkeypatch):
    whole = ternarize({"output": tmp_path / "whole", "data.cache": tmp_path / "other"}).output
    process = helpers.processes.Process(
        target=train_until_second_block, args=(helpers.recipe("ternarize", ternarizing),)
    )
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    blocks, real = [], BlockCalibration.run
    monkeypatch.setattr(BlockCalibration, "run", lambda *all: blocks.append(1) or real(*all))
    ternarize({"train.stop_at": 3})
    assert len(blocks) == 1
    helpers.assert_identical_runs(ternarize({"data.cache": tmp_path / "empty"}).output, whole)
    assert len(blocks) == 1


@pytest.mark.parametrize(
    "changes", [{"seed": 1}, {"ternary.scale": "row"}, {"ternary.calibration_tokens": 300}, {"model.path": "qwen2"}]
)
@pytest.mark.sampled(1)
def test_other_inputs_do_not_share_a_calibration(changes, ternarize, tiny_model, tmp_path, capsys):
    common = FROZEN | {"ternary.calibration_tokens": 256}
    ternarize(common)
    capsys.readouterr()
    ternarize(common | {"output": tmp_path / "same", "train.global_batch": 2})
    assert "Starting from the calibration" in capsys.readouterr().out
    changes = {key: tiny_model(value) if key == "model.path" else value for key, value in changes.items()}
    ternarize(common | changes | {"output": tmp_path / "other"})
    assert "Calibrating 2 blocks" in capsys.readouterr().out


def test_too_little_text_is_said_and_gives_no_nan(ternarize, chats, tmp_path, capsys):
    (text := tmp_path / "short.jsonl").write_text('{"question": "the loom", "answer": "weaves"}')
    run = ternarize({"data.train": text, "data.valid": chats, "data.split": [1, 0, 0], "train.global_batch": 1}).output
    warnings = capsys.readouterr().err
    assert "of the 16,384 asked for" in warnings and "too few to calibrate layers with 48 inputs" in warnings
    assert torch.tensor(column(run) + column(run, split="valid")).isfinite().all()


@pytest.mark.sampled(1)
@pytest.mark.parametrize("scale", ["matrix", "row"])
def test_layers_with_degenerate_inputs_or_weights_give_no_nan(scale, ternarize, tmp_path, capsys):
    def change(tensors):
        tensors["model.layers.0.mlp.up_proj.weight"].zero_()
        tensors["model.layers.1.input_layernorm.weight"][1:] = 0
        tensors["model.layers.1.mlp.gate_proj.weight"][::2] = 0

    run = ternarize({"model.path": altered(tmp_path, change), "ternary.scale": scale}).output
    assert "such as model.layers.0.mlp.down_proj, got no input but zeros" in capsys.readouterr().err
    assert all(tensor.isfinite().all() for tensor in helpers.weights(run / "final", "latent").values())


def test_a_float_model_that_gives_nan_is_named(ternarize, tmp_path):
    base = altered(tmp_path, lambda tensors: tensors["model.layers.1.mlp.up_proj.weight"].fill_(3e38))
    with pytest.raises(treadle.InputError, match="float model gives NaN or infinity in block 1"):
        ternarize({"model.path": base})


def test_a_run_that_ends_worse_than_its_start_says_so_and_keeps_the_start(ternarize, chats, tmp_path, capsys):
    run = ternarize({"optim.lr": 3, "data.valid": chats, "data.split": [1, 0, 0], "train.steps": 2}).output
    start, end = column(run, split="valid")
    assert end > start and "final/ holds the weights of step 0" in capsys.readouterr().out
    for model in (run / "best", run):
        assert treadle.evaluate(model, chats, ["train.precision=fp32"]).loss == pytest.approx(start, rel=1e-3)
    ternarize(FROZEN | {"data.split": [1, 0, 0], "output": tmp_path / "blind"})
    assert "nothing will tell if training ends worse" in capsys.readouterr().err


def test_asking_for_calibration_where_there_can_be_none_is_refused(ternarize, pretrain):
    with pytest.raises(treadle.InputError, match="can't calibrate, as the model starts from scratch"):
        pretrain({"ternary.calibration_tokens": 512})
    with pytest.raises(treadle.InputError, match=r"can't calibrate, as ternary\.warmup_steps"):
        ternarize({"ternary.calibration_tokens": 512, "ternary.warmup_steps": 2})


def test_plan_includes_it(ternarizing, cli):
    assert "on 16,384 tokens" in cli("plan", "ternarize", *helpers.arguments(ternarizing))[1]
    without = ternarizing | {"ternary.calibration_tokens": 0}
    assert treadle.plan(helpers.recipe("ternarize", without))["calibration"] is None
