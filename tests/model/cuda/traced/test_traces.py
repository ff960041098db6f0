"""Real steps at full size on the null GPU: their devices, types, host syncs and peak memory."""

import pytest

from benchmarks.harness.architectures import decoder
from tests.model.cuda.traced.cases import EAGER, FAMILIES, METHODS, MODELS, PATHS, assert_planned, assert_tuned

pytestmark = pytest.mark.traced


@pytest.mark.parametrize("gib", [80, 24, 16])
@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("model", MODELS)
def test_one_gpu(model, method, path, gib, trace, record_property):
    result = trace(model, METHODS[method] | PATHS[path], gib=gib)
    assert_planned(result, record_property)
    assert_tuned(result)
    assert result["setup"].endswith("compile on" if path == "blocks" else "compile by regions")


@pytest.mark.parametrize(
    ("model", "settings", "options"),
    [
        ("qwen3-0.6b", {"lora": None, "train.global_batch": 128}, {}),
        ("gemma2-2b", {"data.seq_len": 8192} | PATHS["regions"], {"gib": 24}),
        ("gemma2-2b", EAGER, {}),
        ("pythia-1.4b", EAGER, {}),
        ("llama-1b", {"lora": None, "optim.name": "muon"} | EAGER, {"gib": 24}),
        ("llama-1b", {"lora": None, "train.recompute": True} | PATHS["blocks"], {}),
        ("llama-1b", {"lora": None, "ternary.schedule": "constant", "distill.weight": 0.8} | PATHS["regions"], {}),
        ("llama-1b", {"lora": None, "ternary.schedule": "linear", "ternary.head": True} | PATHS["blocks"], {}),
    ],
    ids=["batch-128", "long-rows", "tiles", "uncompiled", "muon", "recompute", "ternary-distilled", "ternary-compiled"],
)
def test_other_settings(model, settings, options, trace, record_property):
    result = trace(model, settings, **options)
    assert_planned(result, record_property)
    assert_tuned(result)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("model", FAMILIES)
def test_this_years_families_take_the_fast_path(model, path, trace, record_property):
    result = trace(FAMILIES[model], PATHS[path] | {"data.pack": True}, ragged=True, steps=3)
    assert "own forward pass" not in result["log"]
    assert_planned(
        result, record_property, within=0.15
    )  # the plan leaves out some of what one block needs for a moment
    step = result["steps"][-1]
    assert result["devices"] == ["cuda:0"] and step["syncs"] == 1
    # The triangular solve of Qwen3.5's recurrence is in fp32, and so is its backward pass.
    assert step["fp32_flops"] <= step["half_flops"] * (1e-3 if model == "qwen3_5" else 0) and step["half_flops"] > 0
    assert len({step["graphs"] for step in result["steps"]}) == 1


@pytest.mark.parametrize(
    ("model", "settings", "options"),
    [
        ("llama-8b", {}, {"gib": 24}),
        ("llama-1b", METHODS["full"], {"drawing": {"temperature": 1, "top_p": 0.9, "top_k": 50}}),
        ("llama-1b", METHODS["full"] | {"parallel.backend": "fsdp"}, {"ranks": 8}),
        ("llama-1b", METHODS["full"] | {"ternary.schedule": "constant"}, {}),
        ("gemma2-2b", {}, {"gib": 16}),
        *((name, {}, {}) for name in FAMILIES),
    ],
    ids=str,
)
def test_replies_during_validation(model, settings, options, trace, record_property):
    judged = {"eval.metrics": "contains", "eval.max_tokens": 8, "data.pack": True}
    result = trace(FAMILIES.get(model, model), EAGER | judged | settings, ragged=True, **options)
    passes = result["passes"]
    record_property("passes", passes)
    assert {each["syncs"] for each in passes if not each["recordings"]} == {1}  # A recording waits for its check.
    assert "ran out of memory" not in result["log"] and "without CUDA graphs" not in result["log"]
    assert (
        any(each["recordings"] for each in passes) and max(each["cache"] for each in passes) <= result["planned_cache"]
    )
    assert all(each["fp32_flops"] <= each["half_flops"] * (0.05 if model == "qwen3_5" else 0) for each in passes)
    assert max(each["sequences"] for each in passes) == 256 // options.get("ranks", 1)


@pytest.mark.parametrize(
    ("loss", "settings", "options"),
    [
        ("dpo", PATHS["regions"], {"gib": 24}),
        ("dpo", PATHS["blocks"], {"gib": 24, "build": True}),
        ("orpo", METHODS["full"] | PATHS["regions"], {}),
        ("kto", METHODS["full"] | PATHS["regions"] | {"parallel.backend": "fsdp"}, {"ranks": 8}),
    ],
    ids=str,
)
def test_preferences(loss, settings, options, trace, record_property):
    """The plan counts a pair's prompt twice, so it is an upper bound. KTO waits for its baseline."""
    result = trace("llama-1b", settings | {"preference.loss": loss}, ragged=True, steps=3, **options)
    planned, step = sum(result["planned"].values()) - result["planned"]["runtime"], result["steps"][-1]
    record_property("planned and traced", (planned, result["peak"]))
    assert result["peak"] <= planned and "ran out of memory" not in result["log"] and "self-check" not in result["log"]
    assert (step["syncs"], step["fp32_flops"]) == (1 + (loss == "kto"), 0)


@pytest.mark.parametrize(
    "settings", [{"reward.center": 0.01}, METHODS["full"] | {"classify.kind": "single"}], ids=["reward", "classify"]
)
def test_score_heads(settings, trace, record_property):
    """The only work in fp32 is the head's. Rows vary in length, so the plan, for the longest, is an upper bound."""
    settings = PATHS["regions"] | {"log.samples": 0, "train.global_batch": 64} | settings
    result = trace("llama-1b", settings, ragged=True, steps=3, gib=40)
    planned, step = sum(result["planned"].values()) - result["planned"]["runtime"], result["steps"][-1]
    record_property("planned and traced", (planned, result["peak"]))
    assert 0.8 * planned <= result["peak"] <= planned
    assert "ran out of memory" not in result["log"] and "self-check" not in result["log"]
    assert step["syncs"] == 1 and step["fp32_flops"] < 1e-6 * step["half_flops"]


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        (PATHS["regions"] | {"rl.temperature": 0.7}, {"gib": 24}),
        (PATHS["blocks"] | {"rl.kl": 0.1}, {"gib": 24, "build": True}),
        (METHODS["full"] | PATHS["regions"] | {"rl.kl": 0.1, "parallel.backend": "fsdp"}, {"ranks": 8}),
        (METHODS["full"] | PATHS["regions"] | {"ternary.schedule": "constant", "distill.on_policy": True}, {}),
    ],
    ids=str,
)
def test_runs_on_their_own_replies(settings, options, trace, record_property, tmp_path):
    """A step waits for the device in each pass of the sampler and at its end, and with KL to move weights."""
    (tmp_path / "mine.py").write_text("turns = lambda prompts: [number % 2 for number in range(len(prompts))]")
    is_rl = "distill.on_policy" not in settings
    own = {"rl.rewards": f"{tmp_path}/mine.py:turns", "rl.max_tokens": 4} if is_rl else {"distill.max_tokens": 4}
    result = trace("llama-1b", settings | own, ragged=True, steps=3, **options)
    planned, step = sum(result["planned"].values()) - result["planned"]["runtime"], result["steps"][-1]
    record_property("planned and traced", (planned, result["peak"]))
    assert result["peak"] <= planned and "ran out of memory" not in result["log"] and "self-check" not in result["log"]
    assert step["fp32_flops"] == 0 and step["half_flops"] > 0 and step["graphs"] == result["steps"][-2]["graphs"]
    assert {each["syncs"] for each in result["passes"] if not each["recordings"]} == {1}
    assert "rl.kl" in settings or step["syncs"] == 1 + step["passes"]


GAME = """
from itertools import count
class Game:
    numbers = count()
    def reset(self):
        self.left, self.reward = 3, next(self.numbers) % 2
    def step(self, message):
        self.left -= 1
        return "布" * 40, self.reward, not self.left
"""
# Every token of the null GPU is <s>, so under this template a reply ends and its episode goes on.
ENDS_IN_TOKEN_0 = "{% for m in messages %}{{ m.role }}:{{ m.content }}<s>{% endfor %}"
ENDS_IN_TOKEN_0 += "{{ 'assistant:' * add_generation_prompt }}"


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ({"rl.updates": 2, "rl.loss": "gspo", "rl.lag": 1}, {"gib": 24}),
        (METHODS["full"] | {"rl.updates": 2, "rl.loss": "cispo", "parallel.backend": "fsdp"}, {"ranks": 8}),
        ({"rl.engine": "http://127.0.0.1:1", "rl.lag": 1}, {"gib": 24}),
    ],
    ids=str,
)
def test_episodes(settings, options, trace, record_property, tmp_path):
    """Several updates still wait for the device once. A run with a server also waits to save and check its weights."""
    (tmp_path / "mine.py").write_text(GAME)
    (tmp_path / "chat.jinja").write_text(ENDS_IN_TOKEN_0)
    own = {"rl.environment": f"{tmp_path}/mine.py:Game", "tokenizer.chat_template": f"{tmp_path}/chat.jinja"}
    own |= {"rl.episode_tokens": 256, "train.global_batch": 8, "log.every": 1}
    result = trace("llama-1b", PATHS["regions"] | own | settings, ragged=True, steps=3, **options)
    planned, step = sum(result["planned"].values()) - result["planned"]["runtime"], result["steps"][-1]
    record_property("planned and traced", (planned, result["peak"], step["syncs"]))
    assert result["peak"] <= planned and "ran out of memory" not in result["log"] and "self-check" not in result["log"]
    assert "turns 3.00" in result["log"]
    assert step["fp32_flops"] == 0 and step["half_flops"] > 0 and step["graphs"] == result["steps"][-2]["graphs"]
    assert {each["syncs"] for each in result["passes"] if not each["recordings"]} == {1}
    assert step["passes"] == 0 if "rl.engine" in settings else step["syncs"] == 1 + step["passes"]


def test_rows_of_untrained_tokens(trace, record_property):
    result = trace("llama-8b", PATHS["regions"] | {"lora.train_tokens": "<|im_end|>"}, gib=40)
    assert_planned(result, record_property)
    assert_tuned(result)


def test_a_users_objective_and_hook(trace, record_property, tmp_path):
    (tmp_path / "mine.py").write_text(
        "loss = lambda p, batch: -p * p.detach().exp()\nhook = lambda run: run.log({'a': 1})"
    )
    code = {"objective": f"{tmp_path}/mine.py:loss", "hooks": f"{tmp_path}/mine.py:hook"}
    result = trace("llama-1b", METHODS["full"] | PATHS["regions"] | code, gib=24)
    assert_planned(result, record_property)
    assert_tuned(result)


def test_dora_and_whole_modules(trace, record_property):
    result = trace("qwen3-0.6b", PATHS["regions"] | {"lora.dora": True, "lora.train_also": "lm_head"}, gib=24)
    assert_planned(result, record_property)
    assert_tuned(result)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("model", ["qwen3-0.6b", "gemma2-2b", "olmoe-7b"])
def test_packed_examples_compile_once(model, path, trace, record_property):
    result = trace(model, PATHS[path] | {"data.pack": True}, ragged=True, steps=4)
    assert_planned(result, record_property)
    assert_tuned(result)
    assert len({step["graphs"] for step in result["steps"]}) == 1


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(
    ("model", "method", "backend", "gib"),
    [
        ("llama-1b", "full", "ddp", 80),
        ("llama-8b", "full", "fsdp", 80),
        ("llama-8b", "full", "fsdp", 32),
        ("llama-8b", "lora", "fsdp", 16),
        ("gemma2-2b", "full", "fsdp", 24),
        ("olmoe-7b", "full", "fsdp", 80),
    ],
)
def test_eight_gpus(model, method, backend, gib, path, trace, record_property):
    settings = METHODS[method] | PATHS[path] | {"train.global_batch": 64, "parallel.backend": backend}
    # DDP times its first ten passes, and waits for the device to do so.
    result = trace(model, settings, gib=gib, ranks=8, steps=12 if backend == "ddp" else 2)
    assert_planned(result, record_property)
    assert_tuned(result)


LONG = {"max_position_embeddings": 131_072}
LLAMA_70B = decoder("llama", 128_256, 8192, 28_672, 80, 64, 8)
QWEN3_30B = decoder("qwen3_moe", 151_936, 2048, 6144, 48, 32, 4, head_dim=128, moe_intermediate_size=768)
QWEN3_30B |= {"num_experts": 128, "num_experts_per_tok": 8}
R1 = {"parallel.backend": "fsdp", "data.pack": True, "train.accumulation": None}
LARGE = {  # as in docs/scaling.md
    "ternary": ("llama-8b", R1 | {"data.seq_len": 12_288}, {"ranks": 8, "recipe": "ternary-r1-8b"}),
    "ternary-long": (
        "llama-8b",
        R1 | {"data.seq_len": 131_072, "train.global_batch": 2, "parallel.context": 8},
        {"ranks": 8, "recipe": "ternary-r1-8b"},
    ),
    "lora-long": ("llama-8b", {"data.seq_len": 131_072, "train.global_batch": 1}, {}),
    "lora-long-tiled": (
        "llama-8b",
        {"data.seq_len": 131_072, "train.global_batch": 1, "train.offload_activations": False},
        {},
    ),
    "qlora-70b": (LLAMA_70B, {"model.load_in_4bit": True, "train.global_batch": 4}, {"ranks": 4, "gib": 24}),
    "mixture": (QWEN3_30B, {"lora": None, "parallel.experts": 8, "train.global_batch": 32}, {"ranks": 16}),
}


@pytest.mark.parametrize("name", LARGE)
def test_long_rows_and_large_models(name, trace, record_property):
    model, settings, options = LARGE[name]
    result = trace((MODELS[model] if isinstance(model, str) else model) | LONG, settings, **options)
    assert_planned(result, record_property)
    assert result["fits"] and result["steps"][-1]["fp32_flops"] == 0
    # Experts wait for their counts, and the 70B model's device is so full that the allocator empties its cache.
    assert name in ("mixture", "qlora-70b") or result["steps"][-1]["syncs"] == 1


@pytest.mark.parametrize(("model", "scale"), [("llama-8b", "matrix"), ("llama-1b", "row"), ("pythia-1.4b", "matrix")])
def test_calibration(model, scale, trace, record_property):
    """Two blocks show the peak of any number, as each leaves the device before the next comes."""
    settings = EAGER | {"ternary.scale": scale, "ternary.calibration_tokens": 2048, "train.global_batch": 8}
    settings |= {"ternary.own_text": 0}  # The next test traces that.
    result = trace(MODELS[model] | {"num_hidden_layers": 2}, settings, ranks=8, recipe="ternarize")
    found = result["calibration"]
    record_property("calibration", found)
    assert found["planned"] == pytest.approx(found["peak"], rel=0.1) and found["left_over"] < 1 << 28
    assert result["fits"] and "ran out of memory" not in result["log"]


def test_the_float_model_writes_its_own_text_and_then_leaves_the_device(trace, record_property):
    settings = PATHS["regions"] | {"ternary.calibration_tokens": 0, "ternary.schedule": "constant"}
    result = trace("llama-1b", settings | {"train.steps": 3, "train.global_batch": 4}, recipe="ternarize")
    assert_planned(result, record_property)
    assert_tuned(result)
    passes = result["passes"]
    assert any(each["recordings"] for each in passes) and not any(each["fp32_flops"] for each in passes)
    assert {each["syncs"] for each in passes if not each["recordings"]} == {1}


def test_pretraining_on_ten_billion_tokens(trace, record_property):
    result = trace("llama-1b", {"train.flops": 3.7e19, "log.samples": 0}, ranks=8, steps=12, recipe="pretrain")
    assert result["rows"] * result["seq_len"] == pytest.approx(1e10, rel=0.01) and result["parameters"] > 5e8
    assert_planned(result, record_property)
    assert_tuned(result)
    assert result["setup"].startswith("8 cuda ranks with ddp") and result["setup"].endswith("compile on")


@pytest.mark.parametrize("method", METHODS)
def test_float8(method, trace, record_property):
    """Packed examples give any number of tokens, and torch checks each product's sizes as it would for a real GPU."""
    result = trace("llama-1b", METHODS[method] | {"train.fp8": True, "data.pack": True}, ragged=True, steps=3)
    assert_planned(result, record_property)
    assert_tuned(result)
    assert "and fp8" in result["setup"] and "leaves in float" not in result["log"]
    assert result["steps"][-1]["fp8_flops"] > 0.25 * result["steps"][-1]["half_flops"]


@pytest.mark.parametrize(("path", "ranks"), [("regions", 1), ("blocks", 1), ("regions", 8)])
def test_int8(path, ranks, trace, record_property):
    settings = METHODS["lora"] | PATHS[path] | {"train.int8": True, "data.pack": True}
    result = trace(
        "llama-1b",
        settings | {"parallel.backend": "fsdp" if ranks > 1 else "single"},
        ranks=ranks,
        ragged=True,
        steps=3,
    )
    assert_planned(result, record_property)
    assert "and int8" in result["setup"] and "leaves in float" not in result["log"]
    assert result["steps"][-1]["int8_flops"] > result["steps"][-1]["half_flops"]


def test_eight_gpus_that_are_nearly_full(trace, record_property):
    """So full that the allocator must empty its cache, which waits for the device."""
    result = trace("llama-8b", {"lora": None, "train.global_batch": 16} | PATHS["regions"], gib=24, ranks=8)
    assert result["fits"]
    assert_planned(result, record_property)


@pytest.mark.parametrize("backend", ["ddp", "fsdp"])
def test_muons_work_a_rank_falls_with_the_ranks(backend, trace):
    def muon_flops(ranks):
        settings = EAGER | {
            "lora": None,
            "train.global_batch": ranks,
            "parallel.backend": backend if ranks > 1 else "auto",
        }
        muon, adamw = (
            trace("llama-1b", settings | {"optim.name": name}, ranks=ranks, steps=12) for name in ("muon", "adamw")
        )
        assert_tuned(muon)
        return muon["steps"][-1]["half_flops"] - adamw["steps"][-1]["half_flops"]

    assert muon_flops(8) == pytest.approx(muon_flops(1) / 8, rel=0.1)


def test_a_first_step_on_a_device_with_less_room_than_it_seemed(trace):
    halved, recomputed = (trace("llama-1b", PATHS["regions"], capacity_gib=room) for room in (16, 6))
    assert "goes on with micro-batch up to 8,192 tokens; recompute off" in halved["log"]
    assert "goes on with micro-batch up to 2,048 tokens; recompute on" in recomputed["log"]


@pytest.mark.parametrize(("precision", "sm", "syncs"), [("fp16", 75, 2), ("fp16", 90, 2), ("fp32", 90, 1)])
def test_other_precisions_and_older_gpus(precision, sm, syncs, trace, record_property):
    result = trace("gemma3-1b", PATHS["regions"] | {"train.precision": precision}, sm=sm, gib=16)
    assert_planned(result, record_property)
    assert result["steps"][-1]["syncs"] == syncs


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ("gpt_oss", PATHS["regions"]),
        ("gemma2-2b", PATHS["regions"]),
        ("llama-1b", PATHS["blocks"]),
        ("olmoe-7b", PATHS["regions"] | {"lora": None}),
    ],
)
def test_triton_builds_every_kernel_and_the_self_check_runs(model, settings, trace):
    result = trace(
        (MODELS | FAMILIES)[model] | {"num_hidden_layers": 2},
        settings | {"data.pack": True},
        ragged=True,
        build=True,
        steps=3,
    )
    assert "self-check" not in result["log"]
    assert_tuned(result)
