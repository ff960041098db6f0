"""What treadle derives from data is no more readable than the data."""

import os
import shutil
import stat
import tempfile
from pathlib import Path

import pytest

import treadle
from tests.support import helpers


@pytest.fixture
def open_folder():
    """A folder that everyone can enter, which pytest's own are not."""
    folder, umask = Path(tempfile.mkdtemp(dir="/tmp")), os.umask(0o022)
    folder.chmod(0o755)
    yield folder
    os.umask(umask)
    shutil.rmtree(folder)


def open_to_others(folder):
    """The files with contents that another user could reach and read."""
    for path in folder.iterdir():
        if path.is_dir() and path.stat().st_mode & (stat.S_IXOTH | stat.S_IXGRP):
            yield from open_to_others(path)
        elif path.is_file() and path.stat().st_mode & (stat.S_IROTH | stat.S_IRGRP) and path.stat().st_size:
            yield path


def derive_all(data, folder, finetuning):
    settings = finetuning | {"data.train": data, "data.cache": folder / "cache", "train.steps": 1}
    rl = {"rl.rewards": "contains", "rl.group_size": 2, "rl.max_tokens": 1, "output": folder / "run"}
    run = treadle.train(helpers.recipe("grpo", settings | rl)).output
    treadle.predict(run, data, folder / "out.jsonl", {"data.cache": folder / "cache"}, max_tokens=1)
    treadle.tokenize(helpers.recipe("finetune", settings), folder / "corpus")
    treadle.write_report(run, folder / "report.html")
    treadle.export_model(run, "hf", folder / "export")
    later = {"model.path": run, "data.split": [1, 0, 0], "output": folder / "later"}
    (folder / "open.jsonl").write_text('{"question": "a", "answer": "b"}')
    later |= {"data.train": folder / "open.jsonl", "data.cache": finetuning["output"] + "-cache"}
    treadle.train(helpers.recipe("finetune", settings | later))
    (folder / "open.jsonl").unlink()
    return {path.relative_to(folder).parts[:2] for path in open_to_others(folder)}


@pytest.mark.sampled(1)
@pytest.mark.parametrize("closed", ["file", "folder"])
def test_nothing_that_comes_from_a_private_file_is_open(closed, open_folder, finetuning, pairs):
    (open_folder / "data").mkdir()
    data = helpers.write_jsonl(open_folder / "data/rows.jsonl", pairs)
    (data if closed == "file" else data.parent).chmod(0o700)
    assert derive_all(data, open_folder, finetuning) == set()


def test_what_comes_from_an_open_file_can_be_shared(open_folder, finetuning, pairs):
    found = derive_all(helpers.write_jsonl(open_folder / "rows.jsonl", pairs), open_folder, finetuning)
    assert {
        ("cache", "stores"),
        ("run", "final"),
        ("out.jsonl",),
        ("corpus.bin",),
        ("report.html",),
        ("later", "final"),
        ("export", "config.json"),
    } <= found


def test_with_open_data_the_umask_decides_who_reads_a_run(open_folder, finetune, pairs):
    data = helpers.write_jsonl(open_folder / "rows.jsonl", pairs)
    os.umask(0o027)
    output = finetune({"data.train": data, "train.steps": 1, "output": open_folder / "run"}).output
    assert {file.stat().st_mode & 0o777 for file in output.rglob("*") if file.is_file()} == {0o640}
