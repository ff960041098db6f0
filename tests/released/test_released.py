"""What commit 32d3825 wrote still opens and resumes, and what was written against it still runs."""

import inspect
import json
import shutil
from functools import reduce
from pathlib import Path

import pytest
import typer.main

import treadle
from tests.support import helpers
from tests.support.helpers import column
from treadle.cli import app
from treadle.recipe.schema import known_keys

RELEASED = Path(__file__).with_name("32d3825")
EXPECTED, INTERFACE = (json.loads((RELEASED / name).read_text()) for name in ("expected.json", "interface.json"))
WRITTEN_IN = "/tmp/fixtures"
FP32 = ["train.precision=fp32"]


@pytest.fixture
def released(tmp_path, monkeypatch):
    """A copy, as the working folder. Checkpoints are left exactly as they were written."""
    folder = shutil.copytree(RELEASED, tmp_path / "released")
    for file in [*folder.glob("*/recipe.yaml"), folder / "adapter-final/adapter_config.json"]:
        file.write_text(file.read_text().replace(WRITTEN_IN, str(folder)))
    monkeypatch.chdir(folder)
    return folder


def tolerance(name):
    return helpers.TERNARY_TOLERANCE if "ternary" in name else 1e-4


def assert_ends_as_it_did(name):
    expected = EXPECTED[name]
    assert "Resuming after step 3" in Path(name, "train-rank0.log").read_text()
    for split in ("train", "valid"):
        assert column(name, split=split) == pytest.approx(expected[split], abs=tolerance(name))
    loss = treadle.evaluate(name, expected["overrides"]["data.train"], FP32).loss
    assert loss == pytest.approx(expected["final"], abs=tolerance(name))


@pytest.mark.parametrize("name", EXPECTED)
def test_the_same_command_resumes_to_the_same_losses(name, released):
    treadle.train(treadle.Recipe.load(EXPECTED[name]["recipe"], EXPECTED[name]["overrides"] | {"output": name}))
    assert_ends_as_it_did(name)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("name", EXPECTED)
def test_the_stored_recipe_resumes_on_two_ranks(name, released, jobs):
    changes = {"parallel.backend": "ddp", "data.cache": released / "cache"}
    jobs[2].train(treadle.Recipe.load(f"{name}/recipe.yaml", changes))
    assert_ends_as_it_did(name)


@pytest.mark.parametrize(
    ("folder", "moment"),
    [
        *((name, "paused") for name in ("single", "two-ranks", "ternary")),
        *((name, "final") for name in ("adapter-final", "ternary-final")),
    ],
)
def test_stored_models_score_and_export_as_they_did(folder, moment, released):
    expected = EXPECTED[folder.removesuffix("-final")]
    for form in (folder, treadle.export_model(folder, "hf", "exported")):
        loss = treadle.evaluate(form, expected["overrides"]["data.train"], FP32).loss
        assert loss == pytest.approx(expected[moment], abs=2e-3 if "ternary" in folder else 1e-4)


@pytest.mark.parametrize("name", ["single", "adapter"])
def test_token_stores_are_used_as_they_are(name, released, capsys):
    stores = helpers.snapshot(released / "cache/stores")
    treadle.train(treadle.Recipe.load(f"{name}/recipe.yaml"))
    assert "Tokenising" not in capsys.readouterr().out and helpers.snapshot(released / "cache/stores") == stores


def test_the_report_of_a_stored_run_has_its_samples(released):
    assert treadle.write_report("adapter").read_text().count('class="sample"') == 1


def default_of(parameter):
    if parameter.default is parameter.empty:
        return None
    return "callable" if callable(parameter.default) else repr(parameter.default)


@pytest.mark.parametrize(("place", "parameters"), INTERFACE["python"].items(), ids=INTERFACE["python"])
def test_public_names_keep_their_signatures(place, parameters):
    found = reduce(getattr, place.partition(":")[2].split("."), treadle)
    if parameters is None:
        return
    now = [[each.name, each.kind.name, default_of(each)] for each in inspect.signature(found).parameters.values()]
    positional = [each for each in parameters if each[1] != "KEYWORD_ONLY"]
    assert now[: len(positional)] == positional and all(each in now for each in parameters)
    assert all(default is not None for *_, default in (each for each in now if each not in parameters))


def test_commands_keep_their_flags_and_recipes_their_keys():
    commands = typer.main.get_command(app).commands
    for name, flags in INTERFACE["commands"].items():
        assert set(flags) <= {flag for parameter in commands[name].params for flag in parameter.opts}, name
    assert set(INTERFACE["keys"]) <= set(known_keys())
