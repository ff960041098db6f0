import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import typer

from treadle.cli import app
from treadle.recipe.schema import known_keys

COMMANDS = typer.main.get_command(app).commands
WITH_KEYS = [name for name, command in COMMANDS.items() if {"overrides", "words"} & {p.name for p in command.params}]


def named_keys(help):
    return re.search(r"Common keys:\s(.*?)\.\s", help, re.DOTALL)[1].replace(",", " ").split()


@pytest.mark.parametrize("command", WITH_KEYS)
def test_help_names_keys_that_exist(command, cli):
    keys = named_keys(re.sub(r"\x1b\[[\d;]*m", "", cli(command, "--help")[1]))
    assert len(keys) >= 3 and set(keys) <= set(known_keys())


@pytest.mark.parametrize(
    "command, flags",
    [("eval", ["--data", "x"]), ("generate", ["--prompt", "x"]), ("chat", []), ("export", ["--format=hf", "--out=x"])],
)
def test_a_command_that_takes_few_keys_takes_those_it_names(command, flags, cli, tmp_path):
    for key in named_keys(COMMANDS[command].epilog):
        assert "has no effect" not in cli(command, tmp_path, *flags, f"{key}=null")[2]


def test_version(cli):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert cli("--version") == (0, f"treadle {project['version']}\n", "")


def test_help_version_and_convert_import_no_torch(tmp_path):
    (tmp_path / "a.yml").write_text("{base_model: a/b, learning_rate: 1e-4, datasets: [c/d]}")
    lines = [["--version"], ["convert", "a.yml"], *([name, "--help"] for name in COMMANDS)]
    code = (
        f"import sys; from treadle.cli import main\nfor line in {lines}:\n"
        "    try: main(line)\n    except SystemExit as exit: assert not exit.code\n"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True, capture_output=True)
