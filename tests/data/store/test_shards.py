"""A store that is tokenised in shards is the one that a single pass writes, whoever writes it and whenever it stops."""

import os
import random
import signal
import sys
from pathlib import Path

import pytest

import treadle
from tests.support import helpers
from treadle.data.sources.readers import text_lines
from treadle.data.store import encoding, shards

SHARD_CHARS = 6000


def words(draws, most):
    return " ".join(draws.choices(helpers.WORDS, k=draws.randrange(most)))


def write_source(folder, kind, seed=0):
    draws = random.Random(seed)
    folder.mkdir()
    for number, rows in enumerate([draws.randrange(1, 150), 0, 150, 2, draws.randrange(150)]):
        if kind == "text":
            (folder / f"{number}.txt").write_text("\n".join(words(draws, 100) for _ in range(rows)))
        elif kind == "documents":
            others = {f"field_{number}": 1, "label": "news"}
            helpers.write_jsonl(folder / f"{number}.jsonl", [{"text": words(draws, 40)} | others for _ in range(rows)])
        else:
            chats = [{"prompt": f"a {words(draws, 20)}", "completion": f"the {words(draws, 20)}"} for _ in range(rows)]
            helpers.write_jsonl(folder / f"{number}.jsonl", chats)
    return folder


def stored(cache):
    (store,) = (cache / "stores").glob("*/store.json")
    return {file.name: file.read_bytes() for file in store.parent.iterdir()}


@pytest.fixture
def recipe_for(pretraining, tiny_model):
    def recipe_for(source, cache):
        changes = {"tokenizer.vocab_size": None, "tokenizer.path": str(tiny_model()), "train.steps": 1}
        return helpers.recipe("pretrain", pretraining, changes | {"data.train": source, "data.cache": cache})

    return recipe_for


@pytest.mark.parametrize("kind", ["text", "documents", "chats"])
@pytest.mark.parametrize("seed", range(2))
def test_shards_of_any_size_give_the_store_of_one_pass(recipe_for, tmp_path, monkeypatch, kind, seed):
    source = write_source(tmp_path / "source", kind, seed)
    treadle.inspect(recipe_for(source, tmp_path / "whole"))
    monkeypatch.setattr(shards, "SHARD_CHARS", random.Random(seed).randrange(2000, 9000))
    treadle.inspect(recipe_for(source, tmp_path / "sharded"))
    assert stored(tmp_path / "sharded") == stored(tmp_path / "whole")
    assert [left.suffix for left in (tmp_path / "sharded/shards").iterdir()] in ([".lock"], [])


def train_as_rank(recipe, rank, port, shards_to_live, diary):
    """Join a job of two ranks. Note each shard that this rank writes, and die in the middle of one."""
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
    publish, left = shards.publish, [shards_to_live]

    def noted_publish(shard):
        left[0] -= 1
        if left[0] < 0:
            os.kill(os.getpid(), signal.SIGKILL)
        publish(shard)
        with diary.open("a") as file:
            file.write(f"{rank} {shard.name}\n")

    shards.SHARD_CHARS, shards.publish = SHARD_CHARS, noted_publish
    sys.exit(not treadle.train(recipe).finished)


@pytest.mark.parametrize("kind", ["documents", pytest.param("text", marks=pytest.mark.exhaustive)])
def test_two_ranks_that_are_killed_and_resumed_give_the_store_of_one_process(recipe_for, tmp_path, kind):
    source, diary = write_source(tmp_path / "source", kind), tmp_path / "diary"
    treadle.inspect(recipe_for(source, tmp_path / "whole"))

    def launch(shards_to_live):
        arguments = recipe_for(source, tmp_path / "sharded"), str(helpers.free_port())
        ranks = [
            helpers.processes.Process(
                target=train_as_rank, args=(arguments[0], rank, arguments[1], shards_to_live, diary), daemon=True
            )
            for rank in range(2)
        ]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join(120)
        return [process.exitcode for process in ranks]

    assert launch(1) == [-signal.SIGKILL] * 2
    assert sorted(line.split()[0] for line in diary.read_text().splitlines()) == ["0", "1"]
    assert not list((tmp_path / "sharded").glob("stores/*/store.json"))
    assert launch(1000) == [0, 0]
    assert stored(tmp_path / "sharded") == stored(tmp_path / "whole")
    written = [line.split()[1] for line in diary.read_text().splitlines()]
    assert len(written) == len(set(written)) > 4


def test_a_damaged_shard_is_tokenised_again(recipe_for, tmp_path, monkeypatch):
    source = write_source(tmp_path / "source", "documents")
    treadle.inspect(recipe_for(source, tmp_path / "whole"))
    monkeypatch.setattr(shards, "SHARD_CHARS", SHARD_CHARS)
    with monkeypatch.context() as patch:
        patch.setattr(shards.Shards, "join", lambda *_: sys.exit())
        with pytest.raises(SystemExit):
            treadle.inspect(recipe_for(source, tmp_path / "sharded"))
    (tokens,) = Path(tmp_path).glob("sharded/shards/*/0-0/tokens.bin")
    tokens.write_bytes(tokens.read_bytes()[::-1])
    treadle.inspect(recipe_for(source, tmp_path / "sharded"))
    assert stored(tmp_path / "sharded") == stored(tmp_path / "whole")


def test_a_file_of_chats_among_files_of_text_is_refused(recipe_for, tmp_path, monkeypatch):
    source = write_source(tmp_path / "source", "documents")
    helpers.write_jsonl(source / "3.jsonl", [{"prompt": "the", "completion": "loom"}])
    monkeypatch.setattr(shards, "SHARD_CHARS", SHARD_CHARS)
    with pytest.raises(treadle.InputError, match=r"3.jsonl, line 1: a prompt/completion row among text rows"):
        treadle.inspect(recipe_for(source, tmp_path / "sharded"))


def test_a_built_store_is_opened_without_reading_its_source(recipe_for, tmp_path, monkeypatch):
    recipe = recipe_for(write_source(tmp_path / "source", "documents"), tmp_path / "sharded")
    monkeypatch.setattr(shards, "SHARD_CHARS", SHARD_CHARS)
    first = treadle.inspect(recipe)
    monkeypatch.setattr(encoding, "sections_of", lambda *_: pytest.fail("The source was read."))
    assert treadle.inspect(recipe) == first


@pytest.mark.parametrize(("last_line", "message"), [("{broken", "broken JSON"), ("", "Every row of .* is empty")])
def test_a_refused_source_leaves_no_shards(recipe_for, tmp_path, monkeypatch, last_line, message):
    source = helpers.write_jsonl(tmp_path / "rows.jsonl", [{"text": "the loom" if last_line else "", "id": 1}] * 400)
    source.write_text(source.read_text() + last_line)
    monkeypatch.setattr(shards, "SHARD_CHARS", SHARD_CHARS)
    with pytest.raises(treadle.InputError, match=message):
        treadle.inspect(recipe_for(source, tmp_path / "sharded"))
    assert [left.suffix for left in (tmp_path / "sharded/shards").iterdir()] in ([".lock"], [])


def test_shards_outlast_a_refusal_while_another_process_uses_them_and_a_failure_to_read(tmp_path):
    ours, theirs = (shards.Shards(tmp_path / "shards/key", [], list, len, dict, 3) for _ in range(2))
    with theirs.in_use(), pytest.raises(treadle.InputError), ours.in_use():
        raise treadle.InputError("refused")
    assert ours.folder.exists()
    with pytest.raises(treadle.InputError, match="Can't read"), ours.in_use():
        list(text_lines(tmp_path / "gone.txt"))
    assert ours.folder.exists()
    with pytest.raises(treadle.InputError), ours.in_use():
        raise treadle.InputError("refused")
    assert not ours.folder.exists()
