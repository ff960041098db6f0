"""Decoding at full size on the null GPU: its launches and syncs, how long its graphs last, and its planned memory."""

import pytest

from tests.model.cuda.traced.cases import EAGER, FAMILIES, MODELS

pytestmark = pytest.mark.traced

SIZES = [1, 40, 256]
SHALLOW = MODELS["qwen3-0.6b"] | {"num_hidden_layers": 4}


@pytest.fixture
def rl(tmp_path):
    (tmp_path / "mine.py").write_text("turns = lambda prompts: [number % 2 for number in range(len(prompts))]")
    return EAGER | {"rl.rewards": f"{tmp_path}/mine.py:turns", "rl.max_tokens": 12, "train.global_batch": 4}


def assert_replayed(steps):
    assert len(steps) == 3 * len(SIZES)
    for step in steps:
        assert step["launches"] < 30 and step["syncs"] == 1 and step["tokens"] == step["replies"], step


def test_a_saved_adapter_decodes_in_a_few_launches(trace, record_property):
    steps = trace("qwen3-0.6b", {}, is_saved=True, replies=SIZES)["decoding"]
    record_property("steps", steps)
    assert_replayed(steps)


def test_a_run_decodes_in_a_few_launches_and_its_graphs_outlive_its_steps(trace, rl, record_property):
    result = trace("qwen3-0.6b", rl, ragged=True, steps=2, replies=SIZES)
    record_property("steps", result["decoding"])
    assert_replayed(result["decoding"])
    first, last = result["steps"]
    assert "KV cache kept" in result["setup"] and "without CUDA graphs" not in result["log"]
    assert first["recordings"] and not last["recordings"] and last["syncs"] == 1 + last["passes"]


def test_graphs_can_be_turned_off(trace):
    steps = trace(SHALLOW, {"train.cuda_graphs": False}, is_saved=True, replies=[1])["decoding"]
    assert all(step["launches"] > 100 and step["syncs"] == 1 for step in steps)


def test_a_norm_is_one_kernel(trace):
    """A block of Qwen3 has four norms. With LoRA it launches about 70 kernels if they are written out."""
    models = (SHALLOW | {"num_hidden_layers": layers} for layers in (1, 2))
    one, two = (trace(each, {"train.cuda_graphs": False}, is_saved=True, replies=[1])["decoding"] for each in models)
    assert two[0]["launches"] - one[0]["launches"] < 50


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        (SHALLOW, {"lora": None}),
        (SHALLOW, {"train.int8": True}),
        (SHALLOW, {"lora.dora": True}),
        (MODELS["olmoe-7b"] | {"num_hidden_layers": 2}, {}),
        (FAMILIES["qwen3_5"], {}),
    ],
    ids=["full", "int8", "dora", "experts", "recurrent"],
)
def test_other_runs_keep_their_graphs_too(model, settings, trace, rl):
    result = trace(model, rl | settings, ragged=True)
    first, last = result["steps"]
    assert first["recordings"] and not last["recordings"] and result["passes"][-1]["launches"] < 30
    assert result["peak"] <= sum(result["planned"].values()) - result["planned"]["runtime"]


def test_fsdp_gathers_once_for_a_round(trace, rl):
    settings = rl | {"lora": None, "parallel.backend": "fsdp", "train.global_batch": 8}
    short, long = (trace(SHALLOW, settings | {"rl.max_tokens": count}, ragged=True, ranks=8) for count in (2, 12))
    assert long["steps"][-1]["passes"] >= short["steps"][-1]["passes"] + 10
    assert long["steps"][-1]["gathers"] == short["steps"][-1]["gathers"] > 0
    assert not any(each["gathers"] for each in long["passes"]) and long["passes"][-1]["launches"] < 30


def test_a_model_that_waits_for_the_device_falls_back_once_and_calmly(trace, rl):
    dynamic = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}
    result = trace(SHALLOW | dynamic, rl, ragged=True)
    assert result["log"].count("without CUDA graphs, as this model waits") == 1 and "self-check" not in result["log"]
    assert result["passes"][-1]["launches"] > 100


@pytest.mark.parametrize("is_kept", [True, False])
def test_the_plan_counts_the_cache(is_kept, trace, rl, record_property):
    """The cache is most of the memory here. With graphs off, the engine sizes it for the real prompts, without knowing
    of the plan. They are on average half as long as the longest, which the plan assumes."""
    settings = rl | {"rl.max_tokens": 2, "train.global_batch": 32, "train.micro_batch": 2, "data.seq_len": 256}
    settings |= {"data.truncate": True} | ({} if is_kept else {"train.cuda_graphs": False})
    result = trace(SHALLOW | {"num_key_value_heads": 16, "num_hidden_layers": 8}, settings, ragged=True, steps=1)
    planned, cache = result["planned"], max(each["cache"] for each in result["passes"])
    record_property("planned and traced", (planned, result["planned_cache"], result["peak"], cache))
    assert ("KV cache kept" in result["setup"]) == is_kept and planned["sampling"] > planned["weights"]
    assert cache == pytest.approx(result["planned_cache"] * (1 if is_kept else 0.5), rel=0.01 if is_kept else 0.15)
    rest = sum(planned.values()) - planned["runtime"] - result["planned_cache"]
    assert 0.4 * rest < result["peak"] - cache <= 1.05 * rest  # The peak leaves out the graphs' pool.


def test_a_first_step_that_runs_out_of_memory_gives_up_the_cache_first(trace, rl):
    settings = rl | {"rl.max_tokens": 2, "train.global_batch": 8}
    roomy = trace(SHALLOW, settings, ragged=True, steps=1)
    room = (roomy["peak"] - roomy["planned_cache"] / 4) / 2**30 + 1.5
    cramped = trace(SHALLOW, settings, ragged=True, steps=1, capacity_gib=room)
    assert "KV cache kept" in roomy["setup"] and "KV cache freed" in cramped["log"]
    assert cramped["setup"] == roomy["setup"].replace("; KV cache kept", "")
