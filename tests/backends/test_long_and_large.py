"""Context and expert parallelism, sharded 4-bit weights, tiles and offloading leave the run as it is."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import treadle
from tests.backends.test_same_run import assert_same_model
from tests.model.architectures import tiny
from tests.support import helpers
from tests.support.helpers import assert_same_run, column
from treadle.files import digest
from treadle.model import long_rows
from treadle.model.parallel.context_parallel import pieces_by_rank

LAYOUTS = {
    "context 2": (2, {"parallel.context": 2}),
    "context 3, fsdp": (3, {"parallel.context": 3, "parallel.backend": "fsdp", "train.recompute": True}),
    "context 2 x data 2": (4, {"parallel.context": 2, "parallel.backend": "fsdp", "train.micro_batch": 1}),
    "context 2 x data 2, ddp": (4, {"parallel.context": 2, "train.micro_batch": 1}),
    "experts 2": (2, {"parallel.experts": 2}),
    "experts 2 x data 2": (4, {"parallel.experts": 2, "train.micro_batch": 1, "train.recompute": True}),
    "all, hybrid": (4, {"parallel.experts": 2, "parallel.context": 2, "parallel.shard_size": 2}),
}
TWENTY_STEPS = {"train.steps": 20, "train.global_batch": 3, "optim.weight_decay": 0.1, "optim.lr": 1e-3}
# With seed 0, two experts tie for a token in LoRA's second step, and rounding decides between them.
METHODS = {"full": {"lora": None}, "lora": {"seed": 1}}
QUICK = {("context 2", "lora"), ("context 3, fsdp", "full"), ("experts 2", "lora"), ("experts 2 x data 2", "full")}
EXHAUSTIVE = pytest.mark.exhaustive


@pytest.fixture(scope="session")
def mixture(inputs):
    """With so many experts that some get no token, and a window that is shorter than the examples."""
    changes = {"num_local_experts": 16, "sliding_window": 8, "intermediate_size": 16}
    return helpers.save_tiny_model("mixtral", inputs / "mixture", **changes)


@pytest.fixture
def compare(jobs, inputs):
    def run(name, overrides, changes, layout, tolerance=1e-4):
        alone, (size, own) = helpers.recipe(name, overrides, changes | {"output": "-"}), LAYOUTS.get(layout, layout)
        expected = treadle.train(alone.replace({"output": str(inputs / digest(alone.to_dict()))})).output
        output = jobs[size].train(helpers.recipe(name, overrides, changes | dict(own))).output
        assert_same_run(output, expected, tolerance)
        return output, expected

    return run


@pytest.mark.parametrize(
    ("layout", "method"),
    [pytest.param(a, b, marks=[EXHAUSTIVE] * ((a, b) not in QUICK)) for a in LAYOUTS for b in METHODS],
)
@pytest.mark.sampled(1)
def test_twenty_steps(layout, method, compare, finetuning, mixture):
    """Three rows on four ranks, or on two a row at a time, leave a rank with a batch that has no targets."""
    changes = TWENTY_STEPS | METHODS[method] | {"model.path": mixture}
    output, expected = compare("finetune", finetuning, changes, layout)
    assert column(output, "aux_loss") == pytest.approx(column(expected, "aux_loss"), abs=1e-4)
    assert_same_model(output, expected)


@EXHAUSTIVE
@pytest.mark.parametrize("name", ["qwen3_vl_moe", "longcat_flash", "gpt_oss"])
def test_other_mixtures(name, compare, finetuning, inputs):
    """The first stores its experts transposed, the second has lists of layers in a block, and the third sinks."""
    tiny.save_tiny(name, folder := inputs / f"spread-{name}")
    changes = {"model.path": folder, "lora": None, "train.steps": 2, "optim.lr": 1e-5}
    layout = (2, (("parallel.experts", 2), ("parallel.context", 2)))
    ours, theirs = (helpers.weights(run / "final") for run in compare("finetune", finetuning, changes, layout))
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


def starve_the_second_rank(recipe):
    """Its experts get no token at all."""
    from transformers.models.mixtral.modeling_mixtral import MixtralTopKRouter

    def to_the_first_half(router, hidden, route=MixtralTopKRouter.forward):
        logits, scores, chosen = route(router, hidden)
        return logits, scores, chosen % 8

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(MixtralTopKRouter, "forward", to_the_first_half)
        return treadle.train(recipe).output


@pytest.mark.parametrize("method", ["full", pytest.param("lora", marks=EXHAUSTIVE)])
def test_a_rank_whose_experts_get_no_token(method, finetuning, mixture, jobs, tmp_path):
    changes = TWENTY_STEPS | METHODS[method] | {"model.path": mixture}
    spread = helpers.recipe("finetune", finetuning, changes | {"parallel.experts": 2, "output": tmp_path / "spread"})
    expected = starve_the_second_rank(helpers.recipe("finetune", finetuning, changes))
    assert_same_run(jobs[2].call(starve_the_second_rank, spread)[0], expected, 1e-4)


def test_a_rank_with_none_of_a_rows_targets(compare, finetuning, pairs, tmp_path):
    """The two targets are at the end of a long prompt, in one rank's piece."""
    rows = [{"question": pair["answer"] * 2, "answer": "a"} for pair in pairs]
    changes = {"data.train": helpers.write_jsonl(tmp_path / "short.jsonl", rows), "train.global_batch": 1}
    compare("finetune", finetuning, changes | {"data.seq_len": 200}, "context 3, fsdp")


def count_process_groups():
    return len(torch.distributed.distributed_c10d._world.pg_map)


def test_runs_in_one_job_leave_no_process_groups_behind(finetuning, mixture, jobs, tmp_path):
    counts, changes = [], {"model.path": mixture, "parallel.experts": 2, "parallel.context": 2, "train.steps": 1}
    for run in "first", "second":
        jobs[2].train(helpers.recipe("finetune", finetuning, changes | {"output": tmp_path / run}))
        counts.append(jobs[2].call(count_process_groups))
    assert counts[0] == counts[1]


@pytest.mark.exhaustive
def test_one_run_moves_through_every_layout(finetune, finetuning, mixture, jobs, tmp_path):
    changes = TWENTY_STEPS | {"lora": None, "model.path": mixture, "optim.name": "muon", "train.steps": 14}
    for number, (size, layout) in enumerate([(1, {}), *(LAYOUTS[name] for name in LAYOUTS if "ddp" not in name)], 1):
        recipe = helpers.recipe("finetune", finetuning, changes | layout | {"train.stop_at": 2 * number - 1})
        assert (jobs[size].train if size > 1 else treadle.train)(recipe).step == 2 * number - 1
    output, expected = finetune(changes).output, finetune(changes | {"output": tmp_path / "whole"}).output
    assert_same_run(output, expected, 1e-4)
    assert_same_model(output, expected)


@EXHAUSTIVE
@pytest.mark.parametrize("model", ["llama", "gpt2", "gemma2"])
@pytest.mark.parametrize("more", [{}, {"data.reset_attention_mask": True, "data.reset_position_ids": True}], ids=len)
def test_streams_on_other_models(model, more, compare, finetuning, tiny_model, text):
    changes = {"model.path": tiny_model(model), "data.train": text, "data.seq_len": 31, "lora": None}
    compare("finetune", finetuning, changes | more, "context 3, fsdp")


@pytest.mark.parametrize(
    ("method", "layout"),
    [
        ("distillation", "context 2"),
        ("grpo", "all, hybrid"),
        *(pytest.param(name, "context 2", marks=EXHAUSTIVE) for name in ("ternary", "dpo", "kto", "own", "on-policy")),
        pytest.param("distillation", "all, hybrid", marks=EXHAUSTIVE),
        pytest.param("compiled", "context 2", marks=EXHAUSTIVE),
    ],
)
@pytest.mark.exhaustive
def test_every_objective(method, layout, compare, any_tuning, pairs, mixture, tiny_model, tmp_path):
    rows = [{"prompt": pair["question"], "chosen": pair["answer"], "rejected": "no"} for pair in pairs]
    preferred = {"data.train": helpers.write_jsonl(tmp_path / "pairs.jsonl", rows)}
    (mine := tmp_path / "mine.py").write_text(
        "odd = lambda completion_ids: [ids[0] % 2 for ids in completion_ids]\n"
        "rising = lambda logprobs, batch: -logprobs * (1 + batch.position_ids[batch.target_index] / 9)"
    )
    teacher = mixture if "all" in layout else tiny_model("qwen2")
    name, changes = {
        "distillation": ("finetune", {"distill.teacher": teacher}),
        "on-policy": ("finetune", {"distill": {"teacher": teacher, "on_policy": True, "max_tokens": 4}}),
        "ternary": ("ternarize", {}),
        "dpo": ("dpo", preferred),
        "kto": ("dpo", preferred | {"preference.loss": "kto"}),
        "own": ("finetune", {"objective": f"{mine}:rising"}),
        "grpo": ("grpo", {"rl.rewards": f"{mine}:odd", "rl.max_tokens": 3, "rl.kl": 0.1, "rl.temperature": 0.8}),
        "compiled": ("finetune", {"train.compile": True}),
    }[method]
    changes |= {"train.steps": 3, "optim.lr": 1e-3} | ({"model.path": mixture} if "all" in layout else {})
    compare(name, any_tuning, changes, layout, helpers.TERNARY_TOLERANCE if method == "ternary" else 1e-4)


@given(st.lists(st.integers(1, 300), min_size=1, max_size=12), st.integers(2, 8))
def test_pieces_cover_a_batch_once_and_evenly(lengths, ranks):
    by_rank = pieces_by_rank(lengths, ranks)
    tokens = [[token for _, start, stop in pieces for token in range(start, stop)] for pieces in by_rank]
    assert sorted(token for own in tokens for token in own) == list(range(sum(lengths)))
    assert max(map(len, tokens)) - min(map(len, tokens)) <= 2
    work = [sum(sum(range(start - first + 1, stop - first + 1)) for first, start, stop in own) for own in by_rank]
    assert max(work) - min(work) <= 2 * sum(lengths)  # a token or two of each example


@pytest.mark.parametrize(
    ("model", "precision"),
    [
        ("qwen2", "fp32"),
        *(pytest.param(*each, marks=EXHAUSTIVE) for each in [("gpt2", "fp32"), ("llama", "bf16"), ("mixtral", "fp32")]),
    ],
)
def test_four_bit_weights_under_fsdp(model, precision, compare, finetuning, tmp_path, inputs):
    wide = {"n_embd": 64} if model == "gpt2" else {"hidden_size": 64, "intermediate_size": 128}
    changes = {"model.path": helpers.save_tiny_model(model, inputs / f"wide-{model}", **wide), "lora.alpha": 4}
    changes |= {"model.load_in_4bit": True, "train.precision": precision}
    compare(
        "finetune", finetuning, changes, (3, (("parallel.backend", "fsdp"),)), 1e-4 if precision == "fp32" else 0.05
    )


@pytest.mark.parametrize("method", METHODS)
def test_tiles_and_offloading(method, finetune, monkeypatch, tmp_path):
    from transformers.models.llama.modeling_llama import LlamaMLP

    expected, widths, offloaded = finetune(METHODS[method]).output, [], []
    monkeypatch.setattr(long_rows, "TILE_TOKENS", 17)

    class Hooks(torch.autograd.graph.saved_tensors_hooks):
        def __init__(self, pack, unpack):
            super().__init__(pack, lambda kept: offloaded.append(kept[1]) or unpack(kept))

    def tiled(model, tokens, tile=long_rows.tile_mlps):
        for mlp in filter(lambda module: isinstance(module, LlamaMLP), model.modules()):
            mlp.up_proj.register_forward_pre_hook(lambda _, inputs: widths.append(inputs[0].shape[-2]))
        tile(model, tokens)

    monkeypatch.setattr(long_rows, "tile_mlps", tiled)
    monkeypatch.setattr(torch.autograd.graph, "saved_tensors_hooks", Hooks)
    changes = {"train.tile_mlp": True, "train.offload_activations": True, "output": tmp_path / "long"}
    assert_same_run(finetune(METHODS[method] | changes).output, expected, 1e-4)
    assert 8 < max(widths) <= 17 and sum(offloaded) == 2 * 6  # each block's input, in each step


@pytest.mark.parametrize(
    ("model", "ranks", "changes", "message"),
    [
        ("llama", 8, {"parallel.context": 3}, "Use parallel.context=4, or --nproc 9"),
        ("llama", 1, {"parallel.context": 2}, "Use parallel.context=1, or --nproc 2"),
        ("llama", 8, {"parallel.context": 4, "parallel.shard_size": 2}, "Use parallel.context=2"),
        ("llama", 8, {"parallel.shard_size": 3}, "Use parallel.shard_size=4"),
        ("llama", 2, {"parallel.context": 2, "parallel.zero_stage": 3}, "--backend ddp"),
        ("mixtral", 2, {"parallel.experts": 2, "parallel.backend": "ddp"}, "--backend fsdp"),
        ("mixtral", 6, {"parallel.experts": 3}, "the model's 4 experts. Use parallel.experts=2"),
        ("llama", 2, {"parallel.experts": 2}, "no stacked experts"),
        ("qwen3_5_text", 2, {"parallel.context": 2}, "mix or count tokens.*parallel.context=1"),
        ("bloom", 2, {"parallel.context": 2}, "off the fast path"),
        ("mixtral", 1, {"train.tile_mlp": True}, "no dense MLP"),
        ("llama", 1, {"train.offload_activations": True, "train.recompute": False}, "train.recompute=true"),
    ],
)
def test_a_layout_that_cannot_work_is_refused(model, ranks, changes, message, finetuning, tiny_model, monkeypatch):
    monkeypatch.setattr("treadle.model.assembly._pretrained", None)
    with pytest.raises(treadle.InputError, match=message):
        treadle.plan(helpers.recipe("finetune", finetuning, changes | {"model.path": tiny_model(model)}), nproc=ranks)


def test_training_refuses_it_too(finetuning, jobs, tmp_path):
    with pytest.raises(treadle.InputError, match=r"Use parallel\.context=2"):
        jobs[2].train(helpers.recipe("finetune", finetuning, {"parallel.context": 3}))
    assert not (tmp_path / "run").exists()
