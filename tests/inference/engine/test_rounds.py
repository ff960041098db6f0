"""Rounds of sampling in a training run: how often FSDP gathers, and what the cache keeps when the weights change."""

from dataclasses import replace

import pytest
import torch
from torch.distributed.fsdp._fully_shard import _fsdp_param_group

import treadle
import treadle.methods
from tests.inference.engine.test_engine import answers, drain
from tests.inference.engine.test_graphs import assert_same
from tests.inference.test_sampler import FP32
from tests.support import helpers
from treadle import Engine, TokenRequest
from treadle.inference import served
from treadle.inference.sampler import Request, Sampler, Sampling

UNITS = 3  # that FSDP gathers in a tiny model: two blocks, and what lies outside them


def rounds_of(recipe, gathered_share=served.GATHERED_SHARE):
    """Trains, and returns the replies of each of this rank's rounds with the number of gathers that it made."""
    gathers, rounds, gather, sample = [], [], _fsdp_param_group.foreach_all_gather, Sampler.sample

    def counted(*arguments):
        gathers.clear()
        replies = list(sample(*arguments))
        rounds.append(([reply.ids for reply in replies], len(gathers)))
        return iter(replies)

    def odd(completion_ids):
        return [sum(token % 2 for token in ids) for ids in completion_ids]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_fsdp_param_group, "foreach_all_gather", lambda *how: gathers.append(1) or gather(*how))
        patch.setattr(Sampler, "sample", counted)
        patch.setattr(served, "GATHERED_SHARE", gathered_share)
        treadle.train(recipe, **({"rewards": odd} if recipe.rl else {}))
    return rounds


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("method", "fits"),
    [("grpo", True), ("grpo", False), pytest.param("distill", True, marks=pytest.mark.exhaustive)],
)
def test_fsdp_samples_as_one_process_does_and_gathers_once_if_that_fits(
    method, fits, finetuning, tiny_model, jobs, tmp_path
):
    """A teacher's blocks are not gathered, as they do not sample."""
    changes = {"train.steps": 2, "train.global_batch": 2, "data.split": [100, 0, 0], "eval.at_start": False}
    changes |= {"lora": None, "optim.lr": 0.01}
    if method == "grpo":
        changes |= {"rl.max_tokens": 5, "rl.group_size": 3}
    else:
        changes |= {"distill": {"teacher": tiny_model("qwen2"), "on_policy": True, "max_tokens": 5}}
    name, sharded = "grpo" if method == "grpo" else "finetune", {"parallel.backend": "fsdp", "output": tmp_path / "two"}
    alone = rounds_of(helpers.recipe(name, finetuning, changes))
    by_rank = jobs[2].call(rounds_of, helpers.recipe(name, finetuning, changes | sharded), 0.5 * fits)
    assert len(alone) == 2
    for (expected, _), (first, gathers), (second, _) in zip(alone, *by_rank, strict=True):
        assert first + second == expected
        assert gathers == UNITS if fits else gathers >= 5 * (UNITS - 1)


@pytest.mark.parametrize("resident_bytes", [0, 1 << 20])
def test_the_cache_is_dropped_when_the_weights_change(resident_bytes, tiny_model):
    saved = treadle.load(tiny_model(), FP32).served
    engine = Engine(replace(saved, is_training=True, resident_bytes=resident_bytes), True)
    request = TokenRequest(list(range(5, 45)), 4)

    def cached_tokens():
        number = engine.submit(request)
        return drain(engine)[number][0].cached_tokens

    for _ in range(2):
        with engine.round():
            assert cached_tokens() == 0 and cached_tokens() == len(request.prompt) - 1
            assert_same(answers(engine, [request]), answers(Engine(saved, True), [request]))
        assert 0 < engine._cache.nbytes <= resident_bytes if resident_bytes else engine._cache.nbytes == 0
        for parameter in saved.wrapped.parameters():
            parameter += 0.1 * torch.randn_like(parameter)


def two_rounds_of_which_one_rank_misses_the_first(recipe):
    """The weights fit for the first round only. Returns the replies of the second."""
    found = []

    class Twice(treadle.methods.Method):
        def start(self, run):
            requests = [Request([5, 6, 7])]
            list(run.sampler.sample(requests[: run.ranks.rank], Sampling(3)))
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(served, "GATHERED_SHARE", 0)
                found.extend(reply.ids for reply in run.sampler.sample(requests, Sampling(3)))
            return super().start(run)

    treadle.train(recipe, method=Twice)
    return found


def test_ranks_stay_in_step_when_the_weights_stop_fitting(finetuning, jobs):
    recipe = helpers.recipe("finetune", finetuning, {"train.steps": 1, "parallel.backend": "fsdp"})
    first, second = jobs[2].call(two_rounds_of_which_one_rank_misses_the_first, recipe)
    assert first == second and len(first[0]) == 3
