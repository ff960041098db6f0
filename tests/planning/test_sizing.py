"""`model.preset=auto`: what it chooses, what it leaves to the user, and that a resumed run keeps its choices."""

import json
import math
import random
import re

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import treadle
from tests.support import helpers
from treadle.planning.sizing import rule
from treadle.recipe.sweep_measure import common_keys, measure_for

ON_H100S = {"nproc": 8, "memory": "80GiB"}


@pytest.fixture
def sized(text, tmp_path):
    return helpers.QUICK | {"data.train": str(text), "output": str(tmp_path / "run")}


@pytest.fixture(scope="module")
def long_text(inputs):
    draw, path = random.Random(0), inputs / "long.txt"
    path.write_text(" ".join(draw.randbytes(3).hex() for _ in range(30_000)))
    return path


def planned(*changes, **options):
    return treadle.plan(helpers.recipe("pretrain", *changes), **options)


def test_a_small_text_gets_a_short_run_that_resumes_without_being_resized(sized, tmp_path, monkeypatch):
    whole = treadle.train(helpers.recipe("pretrain", sized, {"output": tmp_path / "whole"})).output
    assert planned(sized)["epochs"] == pytest.approx(rule.MOST_EPOCHS, rel=0.15)
    treadle.train(helpers.recipe("pretrain", sized, {"train.stop_at": 3}))
    monkeypatch.setattr(rule, "LADDER", rule.LADDER[3:])
    monkeypatch.setattr(rule, "DEFAULT_FLOPS", {"cpu": 1e10})
    monkeypatch.setattr(rule, "SMALL_BATCH_TOKENS", 0)
    helpers.assert_identical_runs(treadle.train(helpers.recipe("pretrain", sized, {"model.config": {}})).output, whole)
    with pytest.raises(treadle.InputError, match="a run keeps its size"):
        treadle.train(helpers.recipe("pretrain", sized, {"train.flops": 1e14}))
    assert treadle.train(helpers.recipe("pretrain", sized, {"train.steps": 30})).step == 30
    again = treadle.train(treadle.Recipe.load(whole / "recipe.yaml", {"output": tmp_path / "again"})).output
    helpers.assert_identical_runs(again, whole)


def test_the_run_spends_its_budget_as_torch_counts_it(sized, long_text):
    recipe = helpers.recipe("pretrain", sized, {"data.train": long_text, "train.flops": 1e10})
    outcome = treadle.train(recipe)
    config, stored = (
        AutoConfig.from_pretrained(outcome.output / "final"),
        treadle.Recipe.load(outcome.output / "recipe.yaml"),
    )
    ids = torch.zeros(stored.train.global_batch, stored.data.seq_len, dtype=torch.long)
    with FlopCounterMode(display=False) as counter:
        AutoModelForCausalLM.from_config(config, attn_implementation="eager")(ids, labels=ids).loss.backward()
    assert 0.95e10 < outcome.step * counter.get_total_flops() <= 1e10


def test_it_says_what_share_it_reads_and_which_budget_reads_it_all(sized, long_text, capsys):
    first = planned(sized, {"data.train": long_text, "train.flops": 1e10})
    share, enough = re.search(r"reads ([\d.]+)% of the data. train.flops=(\S+) would", capsys.readouterr().err).groups()
    assert float(share) == pytest.approx(100 * first["epochs"], rel=0.05)
    assert 1 <= planned(sized, {"data.train": long_text, "train.flops": float(enough)})["epochs"] < 2


def test_stated_keys_win(sized):
    stated = {"model.config": {"hidden_size": 80, "num_key_value_heads": 5}, "data.seq_len": 24, "train.epochs": 2}
    stated |= {"tokenizer.vocab_size": 280, "train.global_batch": 3, "optim.lr": 0.02, "optim.weight_decay": 0}
    plan = planned(sized, stated)
    assert {"width": 80, "vocabulary": 280, "lr": 0.02, "weight_decay": 0}.items() <= plan["sizing"].items()
    assert (plan["seq_len"], plan["global_batch"], plan["epochs"]) == (24, 3, 2)


@pytest.mark.parametrize(
    ("stated", "betas"),
    [({}, (0.9, 0.99)), ({"train.global_batch": 512}, (0.9, 0.95)), ({"optim.betas": [0.9, 0.95]}, (0.9, 0.95))],
)
def test_only_a_small_batch_gets_a_longer_average_of_squared_gradients(sized, stated, betas):
    output = treadle.train(helpers.recipe("pretrain", sized, stated | {"data.seq_len": 40, "train.steps": 1})).output
    assert treadle.Recipe.load(output / "recipe.yaml").optim.betas == betas


@pytest.mark.parametrize("config", [{"model_type": "gpt2", "n_embd": 40}, {"model_type": "mixtral", "hidden_size": 40}])
def test_another_architecture_is_sized_in_its_own_names(sized, config):
    assert planned(sized, {"model.config": config})["sizing"]["width"] == 40


@pytest.mark.parametrize("config", [{"hidden_size": "wide"}, {"num_hidden_layers": 0}, {"hiden_size": 64}])
def test_a_bad_size_is_refused_by_its_key(sized, config):
    with pytest.raises(treadle.InputError, match=f"model.config.{next(iter(config))}"):
        planned(sized, {"model.config": config})


def test_rows_are_long_enough_for_the_examples(sized, pairs, tmp_path):
    rows = [*pairs, {"question": "the", "answer": "red wool " * 200}]
    recipe = helpers.recipe("pretrain", sized, {"data.train": helpers.write_jsonl(tmp_path / "long.jsonl", rows)})
    (source,) = treadle.inspect(recipe)["sources"]
    assert (source["examples"], source["truncated"], source["skipped"]) == (len(rows), 0, 0)


@pytest.mark.parametrize("pack", ["auto", False])
def test_a_few_examples_are_trained_on_as_often_as_running_text(sized, chats, pack):
    assert planned(sized, {"data.train": chats, "data.pack": pack})["epochs"] == pytest.approx(
        rule.MOST_EPOCHS, rel=0.25
    )


def test_a_plan_without_the_data_has_the_stated_tokenizers_vocabulary(tiny_model):
    size = len(AutoTokenizer.from_pretrained(tiny_model()))
    assert planned({"tokenizer.path": str(tiny_model())})["sizing"]["vocabulary"] == size


def test_a_sweep_that_may_change_the_vocabulary_ranks_by_bits_per_byte():
    recipe, axes = treadle.Recipe.load("pretrain"), ["model.config.hidden_size"]
    assert (measure_for(recipe, axes).key, common_keys([recipe], axes)) == ("bits_per_byte", {"eval.batches": None})
    assert measure_for(recipe, ["optim.lr"]).key == "loss"


def test_a_method_that_reads_pairs_is_refused_a_sized_model(sized):
    with pytest.raises(treadle.InputError, match="name a preset"):
        planned(sized, {"reward": {}})


def test_the_choice_depends_on_the_device_only_through_the_default_budget(sized, long_text):
    keys = "sizing", "steps", "global_batch", "seq_len"
    stated = {"data.train": long_text, "train.flops": 1e11}
    here, there = planned(sized, stated), planned(sized, stated | {"train.device": "cuda"}, **ON_H100S)
    assert [here[key] for key in keys] == [there[key] for key in keys]
    assert planned({"train.device": "cuda"}, **ON_H100S)["sizing"]["flops"] > 100 * planned(sized)["sizing"]["flops"]


def test_ten_billion_tokens_get_about_what_nanochat_publishes():
    """Its d20 has 20 blocks of width 1,280, 65,536 tokens and 561M parameters, in steps of 256 rows of 2,048."""
    plan = planned({"train.flops": 3.7e19, "train.device": "cuda"}, **ON_H100S)
    assert {"width": 1280, "depth": 20, "vocabulary": 65_536}.items() <= plan["sizing"].items()
    assert (plan["global_batch"], plan["seq_len"], plan["fits"]) == (256, 2048, True)
    assert (plan["tokens"], plan["parameters"]) == (pytest.approx(1e10, rel=0.01), pytest.approx(561e6, rel=0.1))


@pytest.mark.parametrize("seed", range(3))
def test_a_larger_budget_never_gives_a_smaller_model(seed):
    draw = random.Random(seed)
    for _ in range(30):
        flops, tokens = 10 ** draw.uniform(9, 25), 10 ** draw.uniform(2, 13)
        shape = rule.best_shape(flops, tokens, {})
        assert shape.row * 8 < tokens and not shape.width % shape.head_size
        assert rule.best_shape(3 * flops, tokens, {}).width >= shape.width
        assert rule.best_shape(3 * flops, math.inf, {}).parameters >= rule.best_shape(flops, math.inf, {}).parameters


def test_a_named_preset_keeps_its_recipe_and_takes_no_budget():
    recipe = treadle.Recipe.load("pretrain", ["model.preset=TINY"])
    assert (recipe.train.steps, recipe.optim.lr, recipe.optim.weight_decay) == (1100, 5e-3, 0.5)
    with pytest.raises(treadle.InputError, match="sizes a new model"):
        treadle.Recipe.load("pretrain", ["model.preset=gpt-124m", "train.flops=1e18"])


def test_tokenize_trains_the_tokenizer_that_the_run_would(sized, long_text, tmp_path):
    treadle.tokenize(helpers.recipe("pretrain", sized, {"data.train": long_text}), tmp_path / "ids")
    vocabulary = json.loads((tmp_path / "ids.tokenizer/tokenizer.json").read_text())["model"]["vocab"]
    assert len(vocabulary) == planned(sized, {"data.train": long_text})["sizing"]["vocabulary"] == 512
