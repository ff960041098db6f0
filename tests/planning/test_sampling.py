"""The memory that `plan` counts for sampling, against a real engine's cache."""

import pytest
import torch
from transformers import AutoConfig

import treadle
from benchmarks.harness.architectures import ARCHITECTURES
from tests.inference.engine.test_engine import answers
from tests.inference.test_sampler import FP32
from tests.support import helpers
from treadle.planning import auto
from treadle.planning.memory.formulas import Footprint
from treadle.planning.resolve import resolve

GIB = 1 << 30
RL = {"rl.rewards": "contains", "rl.max_tokens": 12, "rl.group_size": 4, "data.split": [100, 0, 0]}


@pytest.mark.parametrize("name", ["llama", "gpt2", "gpt_neox", "gemma2", "mixtral", "qwen3_5_text", "qwen3"])
@pytest.mark.sampled(3)
def test_a_token_and_a_sequence_take_what_they_do_in_the_engine(name, tiny_model):
    model = treadle.load(tiny_model(name), ["train.precision=bf16"])
    answers(model.engine, [treadle.TokenRequest([5, 6], 2)])
    sizes, cache = Footprint.of(model.served.wrapped.model), model.engine._cache
    assert cache.slot_bytes == 2 * sizes.cached_by_token > 0
    assert cache.row_bytes == 2 * sizes.cached_inputs + 4 * sizes.cached_states


def test_the_planned_cache_holds_a_round_of_the_longest_replies(finetuning, tiny_model):
    planned = treadle.plan(helpers.recipe("grpo", finetuning, RL))["sampling"]
    assert planned["replies_at_once"] == 3 * 4 and not planned["is_resident"]
    engine, prompt = treadle.load(tiny_model(), FP32).engine, planned["longest_sequence"] - 12
    answers(engine, [treadle.TokenRequest([3 + number] * prompt, 12) for number in range(3 * 4)])
    written = engine._scheduler.slots * engine._cache.slot_bytes
    assert written <= planned["cache_bytes"] < 1.25 * written


def test_task_metrics_are_counted_and_shown(cli, finetuning):
    assert treadle.plan(helpers.recipe("finetune", finetuning))["sampling"] is None
    judged = finetuning | {"eval.metrics": "contains", "eval.metric_rows": 5}
    code, out, _ = cli("plan", "finetune", *helpers.arguments(judged))
    assert code == 0 and "Sampling    5 at once" in out and "freed during steps" in out


@pytest.fixture
def on_a_gpu(tmp_path):
    AutoConfig.for_model(**ARCHITECTURES["qwen3-0.6b"]).save_pretrained(tmp_path / "model")
    common = RL | {"model.path": tmp_path / "model", "data.seq_len": 1024, "train.global_batch": 16, "train.steps": 9}

    def plan(gib, changes=(), ranks=1):
        machine = auto.Machine("cuda", gib * GIB, ranks, True, True)
        return resolve(helpers.recipe("grpo", common, changes), None, machine, with_weights=False)

    return plan


def test_the_cache_is_kept_if_it_fits_beside_a_step_and_is_given_up_first(on_a_gpu):
    plan = on_a_gpu(80, {"train.micro_batch": 4})
    by_hand = 64 * 1024 * 28 * 2 * 8 * 128 * torch.bfloat16.itemsize
    assert plan.keeps_cache and by_hand < plan.resident_bytes < 1.2 * by_hand < 2 * plan.memory_by_part["sampling"]
    smaller = plan.smaller()
    assert not smaller.resident_bytes and smaller.recipe == plan.recipe and smaller.summary() != plan.summary()
    assert plan.peak_memory > smaller.peak_memory + 0.5 * by_hand and not smaller.smaller().keeps_cache


@pytest.mark.parametrize("gib", [8, 24, 80])
@pytest.mark.sampled(1)
def test_sampling_changes_no_auto_setting(gib, on_a_gpu, monkeypatch):
    plan = on_a_gpu(gib)
    assert plan.fits and plan.sampling_memory.cache > GIB
    monkeypatch.setattr(auto, "largest_round", lambda *_: None)
    without = on_a_gpu(gib)
    assert (plan.recipe, plan.micro_tokens) == (without.recipe, without.micro_tokens)
    assert plan.keeps_cache or plan.peak_memory < without.peak_memory + plan.sampling_memory.total


@pytest.mark.exhaustive
def test_fsdp_counts_its_gathered_weights_and_keeps_nothing(on_a_gpu):
    plan = on_a_gpu(80, {"lora": None, "parallel.backend": "fsdp", "train.micro_batch": 1}, ranks=8)
    needed = plan.sampling_memory
    assert needed.size.replies == 8 and needed.weights == 2 * plan.footprint.parameters and not plan.resident_bytes
