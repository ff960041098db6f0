"""What commit cfd0416 wrote still opens, and resumes with its own split, lengths and tokens."""

import json
import shutil
from pathlib import Path

import pytest

import treadle
from tests.support import helpers
from tests.support.helpers import column

RELEASED = Path(__file__).with_name("cfd0416")
EXPECTED = json.loads((RELEASED / "expected.json").read_text())
WRITTEN_IN = "/tmp/fixtures"
FP32 = ["train.precision=fp32"]


@pytest.fixture
def released(tmp_path, monkeypatch):
    """A copy, as the working folder. Checkpoints are left exactly as they were written."""
    folder = shutil.copytree(RELEASED, tmp_path / "released")
    for file in [*folder.glob("*/recipe.yaml"), *folder.glob("*/best/adapter_config.json")]:
        file.write_text(file.read_text().replace(WRITTEN_IN, str(folder)))
    monkeypatch.chdir(folder)
    return folder


def assert_ends_as_it_did(name, output=None):
    expected, output, tolerance = EXPECTED[name], output or name, 0.02 if name == "ternary" else 1e-4
    for split in ("train", "valid"):
        assert column(output, split=split) == pytest.approx(expected[split], abs=tolerance)
    assert column(output, "grad_norm") == pytest.approx(expected["grad_norm"], rel=5 * tolerance)
    assert column(output, "tokens") == expected["tokens"]


@pytest.mark.parametrize("name", EXPECTED)
def test_the_same_command_resumes_to_the_same_losses(name, released, capsys):
    stores = helpers.snapshot(released / "cache/stores")
    treadle.train(treadle.Recipe.load(EXPECTED[name]["recipe"], EXPECTED[name]["overrides"] | {"output": name}))
    said = capsys.readouterr().out
    assert "Resuming after step 3" in said and "has changed" not in said
    assert helpers.snapshot(released / "cache/stores") == stores
    assert_ends_as_it_did(name)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("name", EXPECTED)
def test_the_stored_recipe_resumes_on_two_ranks_without_its_cache(name, released, jobs):
    shutil.rmtree(released / "cache")
    jobs[2].train(treadle.Recipe.load(f"{name}/recipe.yaml", {"data.cache": released / "cache"}))
    assert "Resuming after step 3" in Path(name, "train-rank0.log").read_text()
    assert_ends_as_it_did(name)


def test_a_stored_recipe_keeps_its_split_its_cuts_and_its_last_weights(released):
    recipe = treadle.Recipe.load("sft/recipe.yaml")
    assert (recipe.data.split_by, recipe.data.truncate, recipe.checkpoint.final) == ("position", True, "last")


def test_predictions_resume_and_agree(released):
    lines = Path("predictions.jsonl").read_text().splitlines(keepends=True)
    Path("predictions.jsonl").write_text("".join(lines[:2]))
    out = treadle.predict("sft-final", "questions.jsonl", "predictions.jsonl", FP32, max_tokens=5)
    assert out.read_text() == "".join(lines)


def test_a_model_brings_its_system_prompt_and_its_tokens(released):
    model = treadle.load("sft-final")
    assert model.saved.tokenizer.decode(model.encode("wool")).startswith("<|im_start|>system\na loom<|im_end|>")
    found = treadle.inspect(treadle.Recipe.load("grpo", {"model.path": "sft-final", "data.train": "questions.jsonl"}))
    assert found["examples"][0]["reference"] == "<answer>and loom naïve</answer>"
