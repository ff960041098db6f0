"""Graphs of decoding, as far as a CPU can show them: a record of a pass's operators is replayed on its tensors."""

import random
from dataclasses import replace

import pytest
import torch

import treadle
from tests.inference.engine.test_engine import answers, ids_of
from tests.inference.test_sampler import FP32
from tests.model.cuda.test_graphs import Tape, taped  # noqa: F401
from treadle import Engine, TokenRequest
from treadle.inference.engine import graphs, scheduler
from treadle.model.attention import kv_cache

pytestmark = pytest.mark.usefixtures("taped", "small_shapes")


@pytest.fixture
def small_shapes(monkeypatch):
    monkeypatch.setattr(graphs, "SHORTEST_BOUND", 16)
    monkeypatch.setattr(graphs, "EAGER_PASSES", 1)
    monkeypatch.setattr(scheduler, "FIRST_ROOM", 8)


def requests(count=7):
    draw, kinds = random.Random(0), [{}, {"temperature": 1.0}, {"temperature": 0.7, "top_p": 0.8}]
    prompts = [draw.choices(range(3, 300), k=draw.randint(1, 12)) for _ in range(count)]
    return [TokenRequest(prompt, 28 - 4 * seed, seed=seed, **kinds[seed % 3]) for seed, prompt in enumerate(prompts)]


def assert_same(actual, expected, tolerance=1e-4):
    assert list(map(ids_of, actual)) == list(map(ids_of, expected))
    for ours, theirs in zip(actual, expected, strict=True):
        assert [each.logprob for each in ours] == pytest.approx([each.logprob for each in theirs], abs=tolerance)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("name", ["qwen3", "gemma2", "qwen3_5_text"])
def test_a_replay_gives_eager_values_as_lengths_batch_and_weights_change(name, tiny_model, monkeypatch):
    served = replace(treadle.load(tiny_model(name), FP32).served, is_training=True)
    eager, replayed = Engine(served, True), Engine(replace(served, records_graphs=True, resident_bytes=1 << 20), True)
    recorded, record = [], graphs.DecodingGraphs._checked_graph
    monkeypatch.setattr(graphs.DecodingGraphs, "_checked_graph", lambda *how: recorded.append(1) or record(*how))
    for _ in range(3):
        recorded.clear()
        before = Tape.replays
        with eager.round(), replayed.round():
            assert_same(answers(replayed, requests()), answers(eager, requests()))
        assert Tape.replays - before > 20
        for parameter in served.wrapped.parameters():
            parameter += 0.02 * torch.randn_like(parameter)
    assert not recorded and replayed.version == 3, "the graphs outlive a change of the weights' values"
    for parameter in served.wrapped.parameters():
        parameter.data = parameter * 1.1
    with eager.round(), replayed.round():
        assert_same(answers(replayed, requests()), answers(eager, requests()))
    assert recorded and replayed._passes[None]._graphs.is_on


@pytest.mark.parametrize("name", ["llama", "qwen3_5_text"])
def test_replies_that_outgrow_their_ranges_stay_within_the_memory_that_was_set_aside(name, tiny_model):
    served = replace(treadle.load(tiny_model(name), FP32).served, is_training=True)
    many = [TokenRequest([3 + seed] * 4, 16, 1.0, seed=seed) for seed in range(6)]
    expected = answers(eager := Engine(served, True), many)
    shapes = eager._cache
    planned = int(scheduler.SLACK * 6 * 20) * shapes.slot_bytes + (6 + scheduler.KEPT_STATES) * shapes.row_bytes
    engine = Engine(replace(served, records_graphs=True, resident_bytes=planned), True)
    with engine.round():
        assert_same(answers(engine, many), expected)
    assert engine._cache.nbytes == planned and engine._passes[None]._graphs._graphs


def test_weights_are_cast_once_for_a_round(tiny_model):
    served = replace(treadle.load(tiny_model(), FP32).served, is_training=True)
    wrapped, request = served.wrapped, [TokenRequest([5, 6, 7], 9)]
    wrapped.compute_dtype, layer = torch.bfloat16, wrapped.model.model.layers[0].mlp.up_proj
    for module in wrapped.modules():
        module.__class__ = torch.nn.Linear if type(module).__name__ == "_FastestLinear" else type(module)
    engine = Engine(replace(served, records_graphs=True, resident_bytes=1 << 20), True)
    for _ in range(2):
        expected = answers(Engine(replace(served, is_training=False), True), request)
        with engine.round():
            assert layer.weight.dtype is torch.bfloat16
            assert_same(answers(engine, request), expected, 0.02)
        assert layer.weight.dtype is torch.float32
        layer.weight *= -3


@pytest.mark.parametrize("name", ["llama", "qwen3_5_text"])
def test_a_number_that_the_recording_has_fixed_turns_graphs_off(name, tiny_model, monkeypatch):
    served = treadle.load(tiny_model(name), FP32).served
    expected = answers(Engine(served, True), requests(3))

    def on_the_host(step, cache, layout, longest, begin=kv_cache.PaddedStep.__init__):
        begin(step, cache, torch.tensor(layout.tolist()), longest)

    monkeypatch.setattr(kv_cache.PaddedStep, "__init__", on_the_host)
    warnings = []
    monkeypatch.setattr(graphs.log, "warning", lambda message, reason: warnings.append(reason))
    assert_same(answers(Engine(replace(served, records_graphs=True), True), requests(3)), expected)
    assert warnings == ["a replay gives other values"]
