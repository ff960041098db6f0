"""A new model that starts with an induction head copies from its context, in transformers' own code."""

import pytest
import torch
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM

import treadle
from tests.support import helpers

RUN_LENGTH = 20


def planned(text, changes):
    return treadle.plan(helpers.recipe("pretrain", helpers.QUICK, {"data.train": text} | changes))["sizing"]


def gain_on_repeated_tokens(folder):
    """Return by how many nats a random run of tokens is easier to predict the second time."""
    model = AutoModelForCausalLM.from_pretrained(folder)
    run = torch.randint(model.config.vocab_size, (32, RUN_LENGTH), generator=torch.Generator().manual_seed(0))
    ids = run.repeat(1, 2)
    with torch.no_grad():
        losses = cross_entropy(model(ids).logits[:, :-1].mT, ids[:, 1:], reduction="none")
    return float(losses[:, : RUN_LENGTH - 1].mean() - losses[:, RUN_LENGTH:].mean())


@pytest.mark.sampled(1)
@pytest.mark.parametrize(("width", "head"), [(32, 32), (48, 24), (192, 64)])
def test_an_untrained_model_predicts_what_it_has_just_seen(text, tmp_path, width, head):
    keys = {"data.train": text, "model.config": {"hidden_size": width, "head_dim": head}}
    keys |= {"train.steps": 1, "optim.lr": 1e-9}
    wired, plain = (
        treadle.train(helpers.recipe("pretrain", helpers.QUICK, keys | more | {"output": tmp_path / name})).output
        for name, more in [("wired", {}), ("plain", {"model.induction_head": False})]
    )
    assert gain_on_repeated_tokens(wired / "final") > 0.5
    assert abs(gain_on_repeated_tokens(plain / "final")) < 0.05


@pytest.mark.parametrize(
    "changes",
    [
        {"model.config.model_type": "llama"},
        {"model.config.tie_word_embeddings": True},
        {"model.config.num_hidden_layers": 1},
        {"ternary": {}},
    ],
)
def test_a_model_that_cannot_hold_one_goes_without_and_is_refused_if_it_asks(text, changes):
    assert not planned(text, changes)["induction_head"]
    with pytest.raises(treadle.InputError, match=r"model\.induction_head"):
        planned(text, changes | {"model.induction_head": True})


@pytest.mark.parametrize("config", [{"hidden_size": 512}, {"initializer_range": 0.01}])
def test_a_wide_model_or_one_with_stated_initial_weights_has_one_only_on_request(text, config):
    assert not planned(text, {"model.config": config})["induction_head"]
    assert planned(text, {"model.config": config, "model.induction_head": True})["induction_head"]


@pytest.mark.exhaustive
def test_sharded_ranks_make_the_same_run(text, tmp_path, jobs):
    keys = {"data.train": text, "train.steps": 3}
    alone = treadle.train(helpers.recipe("pretrain", helpers.QUICK, keys | {"output": tmp_path / "alone"})).output
    sharded = helpers.recipe("pretrain", helpers.QUICK, keys | {"output": tmp_path / "two", "parallel.backend": "fsdp"})
    assert treadle.Recipe.load(alone / "recipe.yaml").model.induction_head
    helpers.assert_same_run(jobs[2].train(sharded).output, alone, 1e-4)
