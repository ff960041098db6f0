"""Run with `make test-gpu`. Nothing here downloads anything."""

import pytest
import torch

import treadle
from tests.support import helpers, seeing
from tests.support.helpers import DEVICE, TERNARY_TOLERANCE, assert_same_run
from treadle.types import Batch

pytestmark = pytest.mark.gpu
cuda_only = pytest.mark.skipif(DEVICE != "cuda", reason="only a CUDA GPU has this")


@pytest.fixture(autouse=True)
def no_fallback(capsys):
    """A run that fell back from a fast path would pass these tests without taking it."""
    yield
    assert "self-check" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("precision", "tolerance", "compile"),
    [("fp32", 1e-4, False), ("bf16", 0.05, False), ("bf16", 0.05, True), ("fp16", 0.05, False)],
)
@pytest.mark.parametrize(("name", "lora"), [("llama", False), ("mistral", True), ("gemma2", False)])
def test_the_gpu_follows_the_cpu(name, lora, precision, tolerance, compile, finetune, tiny_model, tmp_path):
    common = {"model.path": tiny_model(name)} | ({"lora.alpha": 4} if lora else {"lora": None})  # mild enough for fp16
    expected = finetune(common).output
    on_gpu = {
        "train.device": DEVICE,
        "train.precision": precision,
        "train.compile": compile,
        "output": tmp_path / "gpu",
    }
    finetune(common | on_gpu | {"train.stop_at": 3})
    assert_same_run(finetune(common | on_gpu).output, expected, tolerance)


@pytest.mark.parametrize("changes", [{}, {"parallel.backend": "fsdp"}, {"train.compile": True}])
def test_ternary_and_distilled(changes, ternarize, tmp_path):
    on_gpu = ternarize(changes | {"train.device": DEVICE, "output": tmp_path / "gpu"}).output
    assert_same_run(on_gpu, ternarize().output, TERNARY_TOLERANCE)


@pytest.mark.parametrize("scale", ["matrix", "row"])
def test_calibration_is_as_good_as_on_the_cpu(scale, ternarize, tmp_path):
    """Not equal to it: one weight that is rounded the other way changes all that are rounded after it."""
    frozen, divergences = {"ternary.scale": scale, "optim.lr": 0}, []
    for number, device in enumerate((DEVICE, "cpu")):
        own = {"train.device": device, "output": tmp_path / str(number), "data.cache": tmp_path / f"cache{number}"}
        divergences.append(sum(helpers.column(ternarize(frozen | own).output, "distill_loss")))
    assert divergences[0] == pytest.approx(divergences[1], rel=0.25)


@pytest.mark.parametrize(
    ("changes", "tolerance"),
    [
        ({"parallel.backend": "ddp"}, 1e-4),
        ({"parallel.backend": "fsdp"}, 1e-4),
        ({"parallel.offload": True}, 1e-4),
        ({"train.tf32": True}, 0.02),
    ],
)
def test_muon_from_scratch(changes, tolerance, pretrain, tmp_path):
    on_gpu = pretrain(changes | {"train.device": DEVICE, "output": tmp_path / "gpu"}).output
    assert_same_run(on_gpu, pretrain().output, tolerance)


@cuda_only
def test_nothing_in_a_step_waits_for_the_device(finetune, monkeypatch):
    from treadle.backends.single import Single
    from treadle.training import loop

    def without_syncs(function):
        modes = iter(["default"])  # the first step compiles, which waits

        def strict(*arguments):
            torch.cuda.set_sync_debug_mode(next(modes, "error"))
            try:
                return function(*arguments)
            finally:
                torch.cuda.set_sync_debug_mode("default")

        return strict

    monkeypatch.setattr(loop, "_accumulate", without_syncs(loop._accumulate))
    monkeypatch.setattr(Single, "step", without_syncs(Single.step))
    assert finetune({"train.device": DEVICE, "train.precision": "bf16", "train.cuda_graphs": False}).finished


WIDE = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 64, "max_position_embeddings": 512}


@pytest.mark.parametrize("ragged", [False, True], ids=["rows", "examples"])
@pytest.mark.parametrize(
    ("name", "changes", "compile"),
    [
        ("qwen3", {}, False),
        ("gemma2", {"sliding_window": 160}, False),
        ("gemma2", {"sliding_window": 160}, True),
        ("mixtral", {"num_experts_per_tok": 4}, False),
    ],
)
def test_the_tuned_path_at_sizes_that_its_kernels_take(name, changes, compile, ragged, finetune, text, tmp_path):
    """SDPA and varlen with grouped heads, FlexAttention over several blocks, and grouped matmuls."""
    model = helpers.save_tiny_model(name, tmp_path / "model", **WIDE | changes, initializer_range=0.05)
    common = {"model.path": model, "lora": None, "data.seq_len": 300, "train.steps": 3, "optim.lr": 1e-4}
    common |= {"data.pack": True} if ragged else {"data.train": text, "data.valid": text}
    on_gpu = {"train.device": DEVICE, "train.precision": "bf16", "train.compile": compile, "output": tmp_path / "gpu"}
    assert_same_run(finetune(common | on_gpu).output, finetune(common).output, 0.05)


@cuda_only
@pytest.mark.parametrize("compile", [False, True])
def test_graphs_give_the_curve_of_plain_launches(compile, finetune, tmp_path):
    model = helpers.save_tiny_model("qwen3", tmp_path / "model", **WIDE, initializer_range=0.05)
    common = {"model.path": model, "train.device": DEVICE, "train.precision": "bf16", "train.compile": compile}
    common |= {"train.steps": 12, "optim.lr": 1e-3}
    runs = (finetune(common | {"train.cuda_graphs": on, "output": tmp_path / str(on)}).output for on in (True, False))
    assert_same_run(*runs, 0.03)


@cuda_only
@pytest.mark.parametrize("has_window", [False, True])
@pytest.mark.parametrize(
    ("dtype", "sizes"), [(torch.float16, (128, 128)), (torch.float32, (64, 128)), (torch.float16, (512, 512))], ids=str
)
def test_the_memory_efficient_kernel(dtype, sizes, has_window):
    from treadle.model.attention import efficient
    from treadle.model.attention import packed as attention

    assert efficient.is_sound(torch.device("cuda"), dtype, sizes, has_window, attention._by_example)


@cuda_only
def test_fsdp_gathers_int8_weights_unchanged(finetune, tmp_path):
    """The run compares each block's frozen weights with their checksums, and stops if one differs."""
    model = helpers.save_tiny_model("qwen3", tmp_path / "model", **WIDE)
    changes = {"model.path": model, "train.device": DEVICE, "train.precision": "bf16", "train.int8": True}
    sharded = finetune(changes | {"parallel.backend": "fsdp", "output": tmp_path / "sharded"}).output
    assert_same_run(sharded, finetune(changes).output, 0.05)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("name", ["llama", "mistral", "gemma2", "qwen3_5_text"])
def test_the_sampler(name, precision, tiny_model, pairs):
    """Rounding may change a token in bf16, and with it the rest of that reply."""
    prompts, settings = (
        [pair["question"] for pair in pairs],
        {"max_tokens": 4, "temperature": 1, "top_p": 0.95, "seed": 0},
    )
    expected = treadle.load(tiny_model(name), ["train.device=cpu", "train.precision=fp32"]).generate(
        prompts, **settings
    )
    model = treadle.load(
        tiny_model(name), [f"train.device={DEVICE}", f"train.precision={precision}", "eval.micro_batch=20"]
    )
    same = sum(map(str.__eq__, model.generate(prompts, **settings), expected))
    assert same >= len(prompts) * (1 if precision == "fp32" else 0.5)


def replies_of(model, count):
    """Returns each of `count` requests with its tokens. They end one by one, and draw in every way."""
    drawings = [{}, {"temperature": 1.0}, {"temperature": 0.8, "top_p": 0.9}]
    requests = [
        treadle.TokenRequest([3 + seed] * (2 + seed), 16 + 2 * seed, seed=seed, **drawings[seed % 3])
        for seed in range(count)
    ]
    replies = {model.engine.submit(request): (request, []) for request in requests}
    while not model.engine.is_idle:
        for delta in model.engine.step():
            replies[delta.request][1].extend(delta.tokens)
    return list(replies.values())


@cuda_only
@pytest.mark.parametrize("name", ["qwen3", "gemma2", "qwen3_5_text"])
def test_replayed_decoding_gives_the_replies_of_plain_launches(name, tiny_model):
    """In fp32, since in bf16 a padded batch rounds otherwise. The next test covers bf16 and the flash kernel."""
    settings = ["train.device=cuda", "train.precision=fp32"]
    replayed, plain = (
        treadle.load(tiny_model(name), [*settings, f"train.cuda_graphs={on}"]) for on in ("auto", "false")
    )
    for (_, ours), (_, theirs) in zip(replies_of(replayed, 20), replies_of(plain, 20), strict=True):
        assert [token.id for token in ours] == [token.id for token in theirs]
        assert [token.logprob for token in ours] == pytest.approx([token.logprob for token in theirs], abs=1e-4)
    assert len(replayed.engine._passes[None]._graphs._graphs) >= 4


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 0.05)])
@pytest.mark.parametrize("name", ["qwen3", "mistral"])
@torch.no_grad()
def test_the_engines_log_probabilities_are_the_trainers(name, precision, tolerance, tmp_path):
    folder = helpers.save_tiny_model(name, tmp_path / "model", **WIDE, initializer_range=0.05)
    model = treadle.load(folder, [f"train.device={DEVICE}", f"train.precision={precision}"])
    for request, tokens in replies_of(model, 6):
        ids = torch.tensor(request.prompt + [token.id for token in tokens])
        positions, count = torch.arange(len(ids) - 1), len(tokens)
        batch = Batch(ids[:-1], positions, positions[-count:], ids[-count:], (len(positions),), (count,))
        trainers = model.served.wrapped(batch.to(model.device), lambda predictions: {"": predictions.logprobs()})[""]
        assert [token.logprob for token in tokens] == pytest.approx(trainers.tolist(), abs=tolerance)
    assert DEVICE != "cuda" or model.engine._passes[None]._graphs._graphs


@pytest.mark.parametrize(
    ("loss", "precision", "tolerance"), [("dpo", "fp32", 1e-4), ("dpo", "bf16", 0.05), ("kto", "bf16", 0.05)]
)
def test_preferences(loss, precision, tolerance, finetuning, pairs, tiny_model, tmp_path):
    """With a sliding window, over prompts that are shared."""
    rows = [{"prompt": pair["question"], "chosen": pair["answer"], "rejected": "no"} for pair in pairs]
    common = {"model.path": tiny_model("mistral"), "data.train": helpers.write_jsonl(tmp_path / "pairs.jsonl", rows)}
    common |= {"preference.loss": loss, "lora.alpha": 4}
    on_gpu = {"train.device": DEVICE, "train.precision": precision, "output": tmp_path / "gpu"}
    runs = (treadle.train(helpers.recipe("dpo", finetuning, common | changes)).output for changes in (on_gpu, {}))
    assert_same_run(*runs, tolerance)


@pytest.mark.parametrize(
    ("name", "train_vision", "precision", "tolerance"),
    [
        ("idefics3", "none", "bf16", 0.05),
        ("qwen3_vl", "none", "fp32", 1e-3),
        ("qwen3_vl", "all", "bf16", 0.05),
        ("gemma3", "projector", "fp32", 1e-3),
        ("gemma3", "none", "bf16", 0.05),
    ],
)
def test_pictures(name, train_vision, precision, tolerance, look, seeing_model, tmp_path):
    """Packed, with each family's positions and masks, and resumed with what the cache holds."""
    common = {"model.path": seeing_model(name), "model.train_vision": train_vision, "data.pack": True}
    common |= {"lora.alpha": 4, "optim.lr": 3e-4}
    on_gpu = {"train.device": DEVICE, "train.precision": precision, "output": tmp_path / "gpu"}
    look(common | on_gpu | {"train.stop_at": 3})
    assert_same_run(look(common | on_gpu).output, look(common).output, tolerance)


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3"])
def test_replies_to_pictures(name, seeing_model, album):
    """Replayed decoding takes each sequence's shifted positions."""
    prompts = [[seeing.asking("the loom", album / f"{number}.png")] for number in range(3)] + [[seeing.asking("wool")]]
    found, expected = (
        treadle.load(seeing_model(name), [f"train.device={device}", "train.precision=fp32"]).generate(
            prompts, max_tokens=12
        )
        for device in (DEVICE, "cpu")
    )
    assert found == expected and len(set(found)) > 1


@pytest.mark.parametrize(("method", "precision", "tolerance"), [("reward", "fp32", 1e-4), ("classify", "bf16", 0.05)])
def test_score_heads(method, precision, tolerance, finetuning, pairs, tmp_path):
    """The run is that of a CPU, and its saved model gives the same loss again on the GPU."""
    rows = [{"prompt": pair["question"], "chosen": pair["answer"], "rejected": "no"} for pair in pairs]
    rows = rows if method == "reward" else [{"text": row["chosen"], "label": len(row["chosen"]) % 3} for row in rows]
    common = {"data.train": helpers.write_jsonl(tmp_path / "rows.jsonl", rows), "lora.alpha": 4}
    on_gpu = {"train.device": DEVICE, "train.precision": precision}
    runs = [
        treadle.train(helpers.recipe(method, finetuning, common | changes)).output
        for changes in (on_gpu | {"output": tmp_path / "gpu"}, {})
    ]
    assert_same_run(*runs, tolerance)
    score = treadle.evaluate(runs[0], common["data.train"], on_gpu).unseen
    assert score.loss == pytest.approx(helpers.column(runs[0], split="valid")[-1], abs=tolerance)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_rl(precision, finetuning, tiny_model, tmp_path):
    """In bf16 rounding changes some samples, so there it must only learn."""

    def odd(completion_ids):
        return [sum(token % 2 for token in ids) / len(ids) for ids in completion_ids]

    def train(changes):
        common = {"model.path": tiny_model("mistral"), "rl.max_tokens": 5, "rl.kl": 0.001, "rl.temperature": 0.9}
        return treadle.train(helpers.recipe("grpo", finetuning, common | changes), rewards=odd).output

    on_gpu = {"train.device": DEVICE, "train.precision": precision, "output": tmp_path / "gpu"}
    if precision == "fp32":
        assert_same_run(train(on_gpu), train({}), 1e-3)
    else:
        output = train(
            on_gpu | {"train.steps": 25, "rl.group_size": 32, "optim.lr": 0.02, "lora.train_also": "lm_head"}
        )
        first, last = helpers.column(output, "reward", "valid")
        assert last > first + 0.1


@pytest.mark.parametrize("loss", ["clip", "gspo"])
def test_episodes_with_a_lag_and_several_updates(loss, play, inputs, tmp_path):
    common = {"rl.environment": f"{inputs}/agents.py:Counter", "rl.lag": 1, "rl.updates": 2, "rl.loss": loss}
    common |= {"rl.temperature": 0.9}
    on_gpu, expected = play(common | {"train.device": DEVICE, "output": tmp_path / "gpu"}).output, play(common).output
    assert helpers.rollouts(on_gpu) == helpers.rollouts(expected)
    assert_same_run(on_gpu, expected, 1e-3)


def test_a_server_samples_from_the_weights_that_it_was_sent(finetune, tiny_model):
    """The second adapter is copied over the first, under the graphs that were recorded for that."""
    from treadle.inference.serving.models import find_models, load_models
    from treadle.inference.serving.new_weights import NewWeights
    from treadle.inference.serving.worker import Worker

    def logprobs(engine):
        engine.submit(treadle.TokenRequest(list(range(3, 40)), 16, temperature=0.8))
        return [token.drawn_logprob for _ in range(16) for delta in engine.step() for token in delta.tokens]

    found = find_models(tiny_model(), [f"train.device={DEVICE}", "train.precision=fp32"], (), "base", False)
    engine, models = load_models(found)
    new_weights, engines = NewWeights(found["base"], worker := Worker(engine), models), []
    for steps in (3, 6):
        final = (
            finetune({"train.steps": steps, "optim.schedule": "constant", "checkpoint.final": "last"}).output / "final"
        )
        new_weights.take(final)
        expected = logprobs(treadle.load(final, ["train.device=cpu", "train.precision=fp32"]).engine)
        assert logprobs(worker.engine) == pytest.approx(expected, abs=1e-3)
        engines.append(worker.engine)
    assert engines[0] is engines[1]


def test_on_policy_distillation(finetune, tiny_model, tmp_path):
    common = {"distill": {"teacher": tiny_model("qwen2"), "on_policy": True, "max_tokens": 5}}
    assert_same_run(
        finetune(common | {"train.device": DEVICE, "output": tmp_path / "gpu"}).output, finetune(common).output, 1e-3
    )


def test_int8(finetune, tmp_path):
    model = helpers.save_tiny_model("llama", tmp_path / "model", **WIDE, initializer_range=0.05)
    common = {"model.path": model, "train.int8": True, "lora.alpha": 4, "log.samples": 1}
    on_gpu = finetune(common | {"train.device": DEVICE, "output": tmp_path / "gpu"}).output
    assert_same_run(on_gpu, finetune(common).output, 0.02)


def test_qlora(finetune, tmp_path):
    pytest.importorskip("bitsandbytes", reason="`make gpu-wheels` can leave it out")
    model = helpers.save_tiny_model("llama", tmp_path / "model", **WIDE, initializer_range=0.05)
    common = {"model.path": model, "model.load_in_4bit": True, "lora.alpha": 4}
    on_gpu = finetune(common | {"train.device": DEVICE, "train.precision": "bf16", "output": tmp_path / "gpu"}).output
    assert_same_run(on_gpu, finetune(common).output, 0.05)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("backend", ["ddp", "fsdp"])
def test_muon_on_two_gpus(backend, pretrain, pretraining, tmp_path):
    changes = {"train.device": "cuda", "parallel.backend": backend, "output": tmp_path / "gpu"}
    on_gpus = treadle.train(helpers.recipe("pretrain", pretraining, changes), nproc=2).output
    assert_same_run(on_gpus, pretrain().output, 1e-4)


@cuda_only
def test_a_first_step_that_is_too_large_is_tried_again(finetune, text, tmp_path):
    model = helpers.save_tiny_model("llama", tmp_path / "model", **WIDE, num_hidden_layers=24)
    common = {"model.path": model, "data.train": text, "data.valid": text, "data.seq_len": 512, "lora": None}
    common |= {"train.device": DEVICE, "train.global_batch": 64, "train.steps": 2, "train.compile_regions": False}
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction((2 << 30) / torch.cuda.get_device_properties(0).total_memory)
    try:
        output = finetune(common).output
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "ran out of memory" in (output / "train-rank0.log").read_text()
    assert_same_run(output, finetune(common | {"output": tmp_path / "roomy"}).output, 1e-4)
