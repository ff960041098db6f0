"""Data sets on a Hub on loopback, read by the real `datasets`: only what is asked for is fetched."""

import json
import random

import datasets
import huggingface_hub
import pyarrow
import pyarrow.parquet
import pytest

import treadle
from tests.support import dataset_hub, helpers
from treadle.data.formats.shapes import Items
from treadle.data.sources import hub
from treadle.data.sources.locating import locate
from treadle.recipe.schema import Source


@pytest.fixture
def repository(tmp_path):
    (folder := tmp_path / "repository").mkdir()
    (folder / "README.md").write_text("A corpus.")
    return folder


@pytest.fixture
def fetched(repository, tmp_path, monkeypatch):
    """The bytes that are fetched of each file of `repository`, while the libraries take it for the Hub."""
    with dataset_hub.serving(repository) as (address, counts):
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        for name, value in {"ENDPOINT": address, "HUGGINGFACE_CO_URL_TEMPLATE": template}.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        settings = {"HF_ENDPOINT": address, "HF_DATASETS_CACHE": tmp_path / "datasets", "HF_HUB_OFFLINE": False}
        for name, value in (settings | {"USE_PARQUET_EXPORT": False, "HF_UPDATE_DOWNLOAD_COUNTS": False}).items():
            monkeypatch.setattr(datasets.config, name, value)  # The last two would call other hosts.
        hub._whole.cache_clear()
        yield counts


def publish(repository, name, count, chars=20):
    """Write a file of random texts, and return them."""
    draws, file = random.Random(name), repository / name
    texts = [draws.randbytes(chars // 2).hex() for _ in range(count)]
    file.parent.mkdir(exist_ok=True)
    if file.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.table({"text": texts}), file, row_group_size=100)
    else:
        file.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return texts


def read(role="train", **keys):
    return [item.text for item in Items(*locate([Source(path=dataset_hub.NAME, **keys)], role))]


@pytest.mark.parametrize("suffix", ["parquet", "jsonl"])
def test_a_split_or_a_slice_fetches_no_other_files_and_then_works_offline(repository, fetched, monkeypatch, suffix):
    names = [f"data/{stem}.{suffix}" for stem in ("train-0", "train-1", "train-2", "validation-0", "test-0")]
    first, second, third, valid, _ = (publish(repository, name, 300) for name in names)
    assert read("valid") == valid
    assert list(fetched) == [names[3]]
    fetched.clear()
    assert read(rows=400) == first + second[:100]
    assert sorted(fetched) == names[:2]
    assert read() == first + second + third
    assert sorted(fetched) == names[:3]
    fetched.clear()
    for is_offline in (False, True):
        monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", is_offline)
        assert (read("valid"), read(rows=400)) == (valid, first + second[:100])
    assert not fetched
    with pytest.raises(treadle.InputError, match="loading it as a hub data set failed"):
        read(rows=7)


def test_a_slice_fetches_only_the_start_of_a_large_file(repository, fetched):
    texts = publish(repository, "train.parquet", 4000, chars=10_000)
    assert read(rows=10) == texts[:10]
    assert fetched["train.parquet"] < (repository / "train.parquet").stat().st_size / 3


def test_a_subset_is_read_with_the_settings_of_its_card(repository, fetched):
    for split in ("train", "test"):
        (repository / f"{split}.csv").write_text(f"id|text\n1|{split}, one\n2|{split}, two\n")
    files = [{"split": split, "path": f"{split}.csv"} for split in ("train", "test")]
    configs = [{"config_name": "piped", "sep": "|", "data_files": files}, {"config_name": "other", "data_files": "x"}]
    (repository / "README.md").write_text(f"---\n{json.dumps({'configs': configs})}\n---\n")
    assert read(subset="piped", split="test") == ["test, one", "test, two"]
    assert list(fetched) == ["test.csv"]
    assert read(subset="piped", rows=1) == ["train, one"]
    with pytest.raises(treadle.InputError, match="Choose one of train, test"):
        read(subset="piped", split="tset")


def test_a_data_set_of_one_split_is_kept_where_datasets_keeps_it(repository, fetched):
    texts = publish(repository, "train.jsonl", 5)
    assert read() == texts
    fetched.clear()
    assert (read(rows=2), list(datasets.load_dataset(dataset_hub.NAME)["train"]["text"])) == (texts[:2], texts)
    assert not fetched


def test_a_slice_has_the_same_rows_whatever_is_cached(repository, fetched):
    helpers.write_jsonl(repository / "train.jsonl", [{"text": text} for text in ("a", "", "b", "", "c", "d")])
    assert (read(rows=4), read(), read(rows=4)) == (["a", "b"], list("abcd"), ["a", "b"])


def test_rows_limits_a_local_source_and_is_refused_for_plain_text(repository, pretraining):
    texts = publish(repository, "a.jsonl", 30) + publish(repository, "b.jsonl", 30)
    for rows in (35, 36, 1000):
        recipe = helpers.recipe("pretrain", pretraining, {"data.train": {"path": str(repository), "rows": rows}})
        assert treadle.inspect(recipe)["sources"][0]["examples"] == len(texts[:rows])
    with pytest.raises(treadle.InputError, match="is not made of rows"):
        locate([Source(path=pretraining["data.train"], rows=3)], "train")
