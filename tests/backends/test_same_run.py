"""The first promise: the same run on any backend and number of ranks."""

import json
from functools import partial
from itertools import product

import pytest
import torch
from peft import PeftModel
from transformers import AutoConfig, AutoModelForCausalLM

import treadle
from tests.support import helpers
from tests.support.helpers import assert_same_run, column
from treadle.files import digest

LAYOUTS = {
    "ddp": {"parallel.backend": "ddp"},
    "fsdp": {"parallel.backend": "fsdp"},
    "fsdp-offload": {"parallel.offload": True},
    **{f"zero{stage}": {"parallel.zero_stage": stage} for stage in (1, 2, 3)},
    **{f"zero{stage}-offload": {"parallel.zero_stage": stage, "parallel.offload": True} for stage in (1, 2, 3)},
    "hybrid": {"parallel.shard_size": 2},
    "hybrid-offload": {"parallel.shard_size": 2, "parallel.offload": True},
}


def matrix(*axes):
    """Every combination. `make test` runs every other one, as on a chessboard, and `make test-all` the rest too."""
    cells = product(*map(enumerate, axes))
    return [case([value for _, value in cell], sum(index for index, _ in cell) % 2 == 0) for cell in cells]


def diagonal(rows, *axes):
    """Likewise for costly runs. `make test` runs the fewest that show every row, and every combination of the axes."""
    columns = list(product(*axes))
    quick = {(place % len(rows), place % len(columns)) for place in range(max(len(rows), len(columns)))}
    cells = product(enumerate(rows), enumerate(columns))
    return [case([row, *rest], (down, across) in quick) for (down, row), (across, rest) in cells]


def case(values, is_quick):
    parts = [part for value in values for part in (value if isinstance(value, tuple) else [value])]
    return pytest.param(*parts, marks=[] if is_quick else [pytest.mark.exhaustive])


# Five rows divide by no number of ranks here, and one at a time gives the ranks unequal numbers of passes.
TWENTY_STEPS = {
    "train.steps": 20,
    "train.global_batch": 5,
    "train.micro_batch": 1,
    "optim.weight_decay": 0.1,
    "optim.lr": 1e-3,
    "eval.every": 10,
}
FULL = {"lora": None}


@pytest.fixture
def compare(jobs, inputs):
    """Runs a recipe on a layout, and holds it against one process."""

    def run(name, overrides, changes, layout, size, tolerance=1e-4):
        alone = helpers.recipe(name, overrides, changes | {"output": "-", "train.micro_batch": "auto"})
        expected = treadle.train(alone.replace({"output": str(inputs / digest(alone.to_dict()))})).output
        output = jobs[size].train(helpers.recipe(name, overrides, changes | LAYOUTS[layout])).output
        assert_same_run(output, expected, tolerance)
        return output, expected

    return run


def plain_logits(folder):
    if (folder / "adapter_config.json").exists():
        base = json.loads((folder / "adapter_config.json").read_text())["base_model_name_or_path"]
        model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), folder)
    else:
        model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
        assert not any(report.values())
    return model(input_ids=torch.arange(3, 40)[None]).logits


def assert_same_model(output, expected):
    assert helpers.weights(output / "final").keys() == helpers.weights(expected / "final").keys()
    torch.testing.assert_close(plain_logits(output / "final"), plain_logits(expected / "final"), atol=1e-3, rtol=0)


@pytest.mark.parametrize(("layout", "model", "lora"), diagonal(LAYOUTS, ["llama", "qwen3"], [False, True]))
@pytest.mark.sampled(1)
def test_twenty_steps(layout, model, lora, compare, finetuning, tiny_model):
    size = 4 if "hybrid" in layout else 2 + (model == "qwen3")  # whose weights are not tied
    changes = TWENTY_STEPS | {"model.path": tiny_model(model)} | ({} if lora else FULL)
    changes["train.micro_batch"] = 2 if size == 2 else 1  # two passes on the first rank, and one on the last
    assert_same_model(*compare("finetune", finetuning, changes, layout, size))


@pytest.mark.parametrize(
    ("layout", "size"), matrix([("ddp", 2), ("ddp", 3), ("fsdp", 3), ("fsdp", 2), ("fsdp-offload", 2), ("hybrid", 4)])
)
@pytest.mark.sampled(1)
def test_muon_from_scratch(layout, size, compare, pretraining):
    assert_same_model(*compare("pretrain", pretraining, TWENTY_STEPS, layout, size))


METHODS = {
    "ternary-distilled": {"ternary.norm": "all", "ternary.head": True, "train.recompute": True},
    "ternary-conv1d": {"model.path": "gpt2", "distill": None},
    "distilled": {"ternary": None, "distill.teacher": "qwen3"},
}


@pytest.mark.parametrize(
    ("method", "layout", "size"), diagonal(METHODS, [("fsdp", 3), ("ddp", 2), ("zero3", 2), ("zero2", 3)])
)
@pytest.mark.sampled(1)
def test_ternary_and_distilled(method, layout, size, compare, ternarizing, tiny_model):
    changes = METHODS[method]
    is_float = "ternary" in changes
    schedule = {} if is_float else {"ternary.schedule": "linear", "ternary.warmup_steps": 4}
    changes = {key: tiny_model(value) if key.endswith(("path", "teacher")) else value for key, value in changes.items()}
    changes |= TWENTY_STEPS | schedule | {"optim.name": "adamw", "train.steps": 10, "eval.at_start": True}
    runs = compare("ternarize", ternarizing, changes, layout, size, 1e-4 if is_float else helpers.TERNARY_TOLERANCE)
    # Before any update, only activations can round differently. A scale for each shard would move this by over 1e-3.
    first_losses = [column(run, split="valid")[0] for run in runs]
    assert first_losses[0] == pytest.approx(first_losses[1], abs=3e-4)


@pytest.mark.parametrize(
    ("scale", "layout", "size"),
    matrix(["matrix", "row"], [("fsdp", 3), ("zero3", 2), ("ddp", 2), ("zero2-offload", 3)]),
)
@pytest.mark.exhaustive
def test_from_a_calibrated_start(scale, layout, size, jobs, ternarizing, tmp_path):
    """Each run has a cache of its own, so each calibrates."""
    changes = TWENTY_STEPS | {"ternary.scale": scale, "optim.name": "adamw", "optim.lr": 3e-4, "train.steps": 10}
    alone = {"output": tmp_path / "alone", "data.cache": tmp_path / "first", "train.micro_batch": "auto"}
    expected = treadle.train(helpers.recipe("ternarize", ternarizing, changes | alone)).output
    changes |= LAYOUTS[layout] | {"data.cache": tmp_path / "second"}
    jobs[size].train(helpers.recipe("ternarize", ternarizing, changes | {"train.stop_at": 4}))
    output = jobs[size].train(helpers.recipe("ternarize", ternarizing, changes)).output
    assert_same_run(output, expected, helpers.TERNARY_TOLERANCE)
    assert column(output, split="valid")[0] == pytest.approx(column(expected, split="valid")[0], abs=3e-4)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("layout", ["ddp", "fsdp", "zero3", "zero1-offload"])
def test_embeddings_train_at_their_own_rate(layout, compare, finetuning, tiny_model):
    """Adam's first step moves a weight by the rate."""
    changes = FULL | {"model.path": tiny_model("qwen2"), "optim.embedding_lr_scale": 0.25, "train.steps": 1}
    changes |= {"optim.name": "adamw", "optim.lr": 1e-2, "optim.weight_decay": 0, "optim.warmup_steps": 0}
    before = helpers.weights(tiny_model("qwen2"))
    for run in compare("finetune", finetuning, changes, layout, 2):
        moved = {name: float((new - before[name]).abs().max()) for name, new in helpers.weights(run / "final").items()}
        names = "model.embed_tokens.weight", "lm_head.weight", "model.layers.0.mlp.up_proj.weight", "model.norm.weight"
        assert [moved[name] for name in names] == pytest.approx([2.5e-3, 2.5e-3, 1e-2, 1e-2], rel=1e-2)


@pytest.mark.parametrize("layout", ["fsdp", "zero3"])
@pytest.mark.exhaustive
def test_ternary_in_half_precision_resumes_exactly_within_its_schedule(layout, jobs, ternarizing, tmp_path):
    changes = LAYOUTS[layout] | {"optim.name": "adamw", "train.precision": "bf16", "train.steps": 4}
    changes |= {"ternary.schedule": "linear", "ternary.warmup_steps": 3, "ternary.norm": "all", "ternary.head": True}
    for leg in ({"output": tmp_path / "whole"}, {"train.stop_at": 1}, {}):
        jobs[2].train(helpers.recipe("ternarize", ternarizing, changes | leg))
    helpers.assert_identical_runs(tmp_path / "run", tmp_path / "whole")
    helpers.assert_identical_checkpoints(tmp_path / "run", tmp_path / "whole")


@pytest.mark.parametrize(("layout", "size"), [("zero3", 3), ("fsdp", 1), ("zero2", 1)])
@pytest.mark.sampled(1)
def test_from_scratch_without_clipping(layout, size, compare, pretraining):
    compare("pretrain", pretraining, {"optim.name": "adamw", "optim.clip": None, "train.steps": 5}, layout, size)


@pytest.mark.parametrize(
    ("layout", "model", "lora"),
    diagonal(
        ["fsdp", "zero3", "ddp"],
        [
            ("gpt2", True),
            ("gpt_neox", False),
            ("mixtral", False),
            ("mixtral", True),
            ("qwen3_5_text", False),
            ("bloom", False),
        ],
    ),
)
@pytest.mark.sampled(1)
def test_other_architectures_with_recompute(model, lora, layout, compare, finetuning, tiny_model):
    changes = {"model.path": tiny_model(model), "train.steps": 3, "train.recompute": True} | ({} if lora else FULL)
    assert_same_model(*compare("finetune", finetuning, changes, layout, 2))


def skip_where_deepspeed_has_no_fp16():
    if not torch.ops.mkldnn._is_mkldnn_fp16_supported():
        pytest.skip("DeepSpeed has no fp16 on this CPU")


@pytest.mark.parametrize(
    ("layout", "precision", "lora"),
    matrix(["ddp", "fsdp", "zero1", "zero2", "zero2-offload", "zero3"], ["bf16", "fp16"], [False, True]),
)
@pytest.mark.sampled(1)
def test_half_precision_trains_and_resumes(layout, precision, lora, jobs, compare, finetuning, tmp_path):
    if "zero" in layout and precision == "fp16":
        skip_where_deepspeed_has_no_fp16()
    changes = {"train.precision": precision, "train.steps": 4, "optim.lr": 1e-3} | ({"lora.alpha": 4} if lora else FULL)
    changes["data.pack"] = True  # the gradient of three short examples is steep enough to overflow in sharded fp16
    for leg in ({"output": tmp_path / "whole"}, {"train.stop_at": 2}):
        jobs[2].train(helpers.recipe("finetune", finetuning, changes | LAYOUTS[layout] | leg))
    output, _ = compare("finetune", finetuning, changes, layout, 2, tolerance=0.05)
    helpers.assert_identical_runs(output, tmp_path / "whole")
    helpers.assert_identical_checkpoints(output, tmp_path / "whole")


@pytest.mark.parametrize("layout", matrix(["zero3", "zero1", "zero2", "zero2-offload"]))
def test_deepspeed_skips_the_steps_that_overflow_under_ddp(layout, jobs, finetuning, tmp_path):
    skip_where_deepspeed_has_no_fp16()
    model = helpers.save_tiny_model("llama", tmp_path / "steep", initializer_range=1.0)
    changes = {"model.path": model, "train.precision": "fp16", "train.steps": 12}
    recipes = (
        helpers.recipe("finetune", finetuning, changes | LAYOUTS[name] | {"output": tmp_path / name})
        for name in (layout, "ddp")
    )
    actual, expected = (column(jobs[2].train(recipe).output, "grad_norm") for recipe in recipes)
    assert expected[0] is None and expected[-1] is not None
    assert [norm is None for norm in actual] == [norm is None for norm in expected]


def train_where_deepspeed_has_no_fp16(recipe):
    import deepspeed

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(deepspeed.get_accelerator(), "is_fp16_supported", lambda: False)
        treadle.train(recipe)


def test_deepspeed_without_fp16_says_so(jobs, finetuning):
    recipe = helpers.recipe("finetune", finetuning, LAYOUTS["zero1"] | {"train.precision": "fp16"})
    with pytest.raises(treadle.InputError, match="DeepSpeed has no fp16"):
        jobs[1].call(train_where_deepspeed_has_no_fp16, recipe)


@pytest.mark.parametrize("layout", ["fsdp", "zero3"])
@pytest.mark.parametrize("rows", [1, 5])
@pytest.mark.sampled(1)
def test_fewer_rows_than_ranks(rows, layout, compare, finetuning, pairs, tmp_path):
    valid = helpers.write_jsonl(tmp_path / "valid.jsonl", pairs[:rows])
    changes = {
        "data.valid": valid,
        "data.pack": False,
        "train.global_batch": rows,
        "train.steps": 2,
        "eval.at_start": True,
    }
    compare("finetune", finetuning, changes, layout, 2)


@pytest.mark.parametrize("lora", matrix([False, True]))
def test_one_run_through_every_backend(lora, jobs, finetune, finetuning, tmp_path):
    changes = TWENTY_STEPS | ({} if lora else FULL)
    expected = finetune(changes | {"output": tmp_path / "whole"}).output
    finetune(changes | {"train.stop_at": 2})
    tour = [
        ("fsdp", 2),
        ("zero3", 2),
        ("ddp", 3),
        ("zero2", 2),
        ("hybrid", 4),
        ("zero1-offload", 3),
        ("zero3-offload", 3),
    ]
    for number, (layout, size) in enumerate(tour, 2):
        leg = changes | LAYOUTS[layout] | {"train.stop_at": 2 * number}
        assert jobs[size].train(helpers.recipe("finetune", finetuning, leg)).step == 2 * number
    output = finetune(changes).output
    assert_same_run(output, expected, 1e-4)
    assert_same_model(output, expected)


@pytest.mark.parametrize("layout", ["ddp", "fsdp", "zero2", "zero3"])
@pytest.mark.sampled(1)
def test_resuming_on_one_topology_is_exact(layout, jobs, finetuning, tmp_path):
    changes = FULL | LAYOUTS[layout] | {"model.config.attention_dropout": 0.1, "checkpoint.every": 2}
    for leg in ({"output": tmp_path / "whole"}, {"train.stop_at": 3}, {}):
        jobs[3].train(helpers.recipe("finetune", finetuning, changes | leg))
    helpers.assert_identical_runs(tmp_path / "run", tmp_path / "whole")


@pytest.mark.parametrize("layout", ["fsdp", "zero2", "zero3"])
@pytest.mark.sampled(1)
def test_divergence_stops_every_rank(layout, jobs, finetuning):
    with pytest.raises(treadle.TreadleError, match="Stopped at step"):
        jobs[2].train(helpers.recipe("finetune", finetuning, FULL | LAYOUTS[layout] | {"optim.lr": 1e20}))


def test_ranks_agree_to_pass_over_a_truncated_checkpoint(jobs, finetune, finetuning, tmp_path):
    recipe = helpers.recipe("finetune", finetuning, LAYOUTS["fsdp"] | {"checkpoint.every": 2, "train.stop_at": 4})
    output = jobs[2].train(recipe).output
    (output / "checkpoints/step-00000004/rank-00001.safetensors").write_bytes(b"cut")
    jobs[2].train(recipe.replace({"train.stop_at": None}))
    log = (output / "train-rank1.log").read_text()
    assert "step-00000004 is damaged" in log and "Resuming after step 2" in log
    assert column(output) == pytest.approx(column(finetune({"output": tmp_path / "whole"}).output), abs=1e-4)
    assert treadle.evaluate(output / "checkpoints/step-00000006", finetuning["data.train"]).loss == pytest.approx(
        treadle.evaluate(output, finetuning["data.train"]).loss
    )


def train_compiled(recipe, backend):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "compile", partial(torch.compile, backend=backend))
        return treadle.train(recipe).output


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("layout", "backend"),
    [case(["fsdp", "aot_eager"], True), case(["fsdp", "inductor"], False), case(["zero3", "inductor"], False)],
)
def test_compiled_blocks(layout, backend, jobs, pretraining, tmp_path):
    changes = {"optim.name": "adamw", "train.steps": 3, "train.global_batch": 10, "train.micro_batch": 5}
    expected = treadle.train(helpers.recipe("pretrain", pretraining, changes | {"output": tmp_path / "eager"})).output
    compiled = changes | LAYOUTS[layout] | {"train.compile": True, "train.recompute": True}
    output = jobs[2].call(train_compiled, helpers.recipe("pretrain", pretraining, compiled), backend)[0]
    assert "compile on" in (output / "train-rank0.log").read_text()
    assert_same_run(output, expected, 1e-4)


def test_a_large_model_is_saved_in_several_files(finetune, tiny_model, tmp_path, monkeypatch):
    changes = FULL | {"model.path": tiny_model("mixtral"), "train.steps": 1}
    expected = finetune(changes).output
    monkeypatch.setattr("treadle.export.weight_files.FILE_BYTES", (1, 1))
    output = finetune(changes | {"output": tmp_path / "several"}).output
    assert len(list(output.glob("final/model-*.safetensors"))) > 2
    assert_same_model(output, expected)


def count_gradient_reductions(recipe):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        treadle.train(recipe)
    return sum(event.name() == "gloo:all_reduce" and sum(event.shapes()[0]) > 1000 for event in helpers.events(profile))


def test_ddp_reduces_once_a_step(jobs, finetuning):
    recipe = helpers.recipe("finetune", finetuning, {"train.steps": 3, "train.global_batch": 8, "train.micro_batch": 1})
    assert jobs[2].call(count_gradient_reductions, recipe) == [3, 3]


def train_with_a_list_of_experts(recipe):
    """Remote code often keeps experts in a list, and skips those with no token. Here a pass uses one of two."""
    from transformers.models.llama import modeling_llama

    dense = modeling_llama.LlamaMLP

    class Experts(torch.nn.Module):
        def __init__(self, config):
            super().__init__()
            self.experts = torch.nn.ModuleList([dense(config), dense(config)])

        def forward(self, x):
            return self.experts[int(x[0, 0, 0] > 0)](x)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(modeling_llama, "LlamaMLP", Experts)
        return treadle.train(recipe).output


@pytest.mark.sampled(1)
@pytest.mark.parametrize("layout", ["ddp", "fsdp", "zero2", "zero3"])
def test_ranks_that_use_different_experts(layout, jobs, pretraining, tmp_path):
    changes = {
        "optim.name": "adamw",
        "train.steps": 4,
        "train.global_batch": 2,
        "train.micro_batch": 1,
        "data.split": [1, 0, 0],
    }
    expected = train_with_a_list_of_experts(
        helpers.recipe("pretrain", pretraining, changes | {"output": tmp_path / "alone"})
    )
    output = jobs[2].call(
        train_with_a_list_of_experts, helpers.recipe("pretrain", pretraining, changes | LAYOUTS[layout])
    )[0]
    assert_same_run(output, expected, 1e-4)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("layout", ["fsdp", "zero3"])
def test_new_tokens_under_lora(layout, compare, finetuning):
    output, expected = compare("finetune", finetuning, {"tokenizer.special_tokens": " red thread"}, layout, 2)
    torch.testing.assert_close(
        helpers.weights(output / "final"), helpers.weights(expected / "final"), atol=1e-3, rtol=0
    )


@pytest.mark.parametrize("layout", ["fsdp", "zero1", "zero2", "zero3"])
@pytest.mark.sampled(1)
def test_half_precision_starts_from_exact_weights(layout, jobs, finetuning, tiny_model):
    changes = FULL | LAYOUTS[layout] | {"train.precision": "bf16", "optim.lr": 0, "train.steps": 1}
    output = jobs[3].train(helpers.recipe("finetune", finetuning, changes)).output
    torch.testing.assert_close(helpers.weights(output / "final"), helpers.weights(tiny_model()), rtol=0, atol=0)


@pytest.mark.parametrize(("layout", "lora"), matrix(["ddp", "fsdp", "zero3"], [False, True]))
@pytest.mark.sampled(1)
def test_a_vision_tower_that_gets_no_gradient(layout, lora, compare, finetuning, inputs):
    text = helpers.tiny_config("qwen3").to_dict() | {"model_type": "gemma3_text", "rope_parameters": None}
    vision = {
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "image_size": 32,
    }
    if not (inputs / "gemma3").exists():
        config = AutoConfig.for_model("gemma3", text_config=text, vision_config=vision, mm_tokens_per_image=4)
        AutoModelForCausalLM.from_config(config).save_pretrained(inputs / "gemma3")
        helpers.make_tokenizer().save_pretrained(inputs / "gemma3")
    compare(
        "finetune", finetuning, {"model.path": inputs / "gemma3", "train.steps": 3} | ({} if lora else FULL), layout, 2
    )
