"""The most used families through the sweep, and what is particular to this year's."""

import json

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

import treadle
from tests.model.architectures import sweep, tiny
from tests.support import helpers
from treadle import InputError
from treadle.data.batching.batches import collate
from treadle.model import architecture, device_check
from treadle.model.self_check import fast_path
from treadle.model.wrapper import ModelWithLoss
from treadle.types import Row

FAST = ["qwen3_5", "gpt_oss", "llama4", "gemma3", "mistral3"]
OTHERS = ["llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "qwen3_vl", "qwen3_next", "gemma2", "gemma4"]
OTHERS += ["phi3", "deepseek_v3", "glm4_moe", "olmo3", "lfm2"]


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.exhaustive] * (name != "qwen3_5")) for name in FAST + OTHERS]
)
def test_the_sweep_and_its_page(name, tmp_path):
    assert sweep.outcome(name, tmp_path) == sweep.recorded()[name] == sweep.Outcome(sweep.FAST)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("name", FAST)
def test_at_full_size_they_take_the_fast_path(name):
    assert fast_path.unsupported_reason(tiny.published_config(name), 2048, False) is None


@pytest.mark.parametrize("name", [*FAST, "qwen3_next", "lfm2"])
@pytest.mark.sampled(1)
def test_packed_examples_are_as_each_alone(name, tmp_path):
    """With lengths on both sides of the recurrent layers' chunk of 64."""
    model = sweep.opened(name, tiny.save_tiny(name, tmp_path))
    examples = [np.random.default_rng(length).integers(3, 90, length + 1) for length in (64, 5, 131, 70)]
    alone = []
    for ids in map(torch.from_numpy, examples):
        logits = model(input_ids=ids[None, :-1], use_cache=False).logits[0]
        alone.append(-torch.nn.functional.cross_entropy(logits, ids[1:], reduction="none"))
    parameters = list(architecture.language_model(model).parameters())
    expected = torch.autograd.grad(torch.cat(alone).sum(), parameters)
    wrapped = ModelWithLoss(model, True, torch.float32)

    def packed():
        rows = [Row("", ids[:-1], ids[1:], np.arange(len(ids) - 1), (len(ids) - 1,)) for ids in examples]
        return wrapped(collate(rows), lambda predictions: {"all": predictions.logprobs()})["all"]

    torch.testing.assert_close(before := packed(), torch.cat(alone), atol=2e-4, rtol=0)
    for actual, wanted in zip(torch.autograd.grad(before.sum(), parameters), expected, strict=True):
        assert (actual - wanted).norm() <= 1e-3 * wanted.norm()
    examples[0] = examples[0][::-1].copy()
    torch.testing.assert_close(packed()[64:], before[64:], atol=1e-5, rtol=0)


def test_the_argument_by_which_deepseek_v32_chooses_keys_turns_the_fast_path_off():
    assert "takes indices" in fast_path.unsupported_reason(tiny.published_config("deepseek_v32"), 2048, False)


def test_so_does_a_kind_of_layer_that_the_small_copy_lacks():
    config = tiny.published_config("llama4_text")
    config.moe_layers = [config.num_hidden_layers - 1]
    assert "lacks its Llama4" in fast_path.unsupported_reason(config, 2048, False)


def test_a_model_that_sees_ahead_is_refused():
    config = tiny.published_config("roberta")
    config.is_decoder = False
    with pytest.raises(InputError, match=r"not causal.*is_decoder=true"):
        fast_path.unsupported_reason(config, 64, False)


@pytest.fixture(scope="module")
def with_tower(tmp_path_factory):
    folder = tiny.save_tiny("qwen3_5", tmp_path_factory.mktemp("qwen3_5"))
    (folder / "preprocessor_config.json").write_text('{"patch_size": 16}')
    return folder


@pytest.mark.parametrize(
    "layout", [{"parallel.backend": "fsdp"}, {"parallel.zero_stage": 3}], ids=["fsdp", "deepspeed"]
)
@pytest.mark.exhaustive
def test_a_tower_and_its_processor_are_carried_along_when_sharded(
    layout, with_tower, jobs, finetune, finetuning, tmp_path
):
    changes = {"model.path": with_tower, "lora": None, "train.steps": 2, "optim.lr": 1e-3, "optim.weight_decay": 0.5}
    expected = finetune(changes).output
    output = (
        jobs[2].train(helpers.recipe("finetune", finetuning, changes | layout | {"output": tmp_path / "two"})).output
    )
    helpers.assert_same_run(output, expected, 1e-4)
    tower = {name: tensor for name, tensor in helpers.weights(with_tower).items() if "visual" in name}
    for folder in (
        output / "final",
        treadle.export_model(output / "checkpoints/step-00000002", "hf", tmp_path / "out"),
    ):
        assert tower and all(helpers.weights(folder)[name].equal(tensor) for name, tensor in tower.items())
        assert json.loads((folder / "config.json").read_text())["architectures"] == ["Qwen3_5ForConditionalGeneration"]
        assert (folder / "preprocessor_config.json").read_text() == '{"patch_size": 16}'


def test_a_tower_gets_no_adapter(finetune, tmp_path):
    changes = {"model.path": tiny.save_tiny("gemma3", tmp_path / "base"), "lora.targets": "q_proj", "train.steps": 1}
    assert all("language_model" in name for name in helpers.weights(finetune(changes).output / "final"))


def test_what_was_trained_without_the_tower_still_opens_and_resumes(with_tower, finetune, tmp_path, monkeypatch):
    changes = {"model.path": with_tower, "train.steps": 2}
    with monkeypatch.context() as patch:  # as the first release did
        patch.setattr(architecture, "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING", {})
        expected = finetune(changes | {"output": tmp_path / "whole"}).output
        finetune(changes | {"train.stop_at": 1})
    helpers.assert_identical_runs(finetune(changes).output, expected)

    settings = LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    (theirs := get_peft_model(AutoModelForCausalLM.from_pretrained(with_tower), settings)).save_pretrained(
        tmp_path / "peft"
    )
    data = helpers.write_jsonl(tmp_path / "rows.jsonl", [{"input_ids": row} for row in sweep.ROWS])
    assert treadle.evaluate(tmp_path / "peft", data, ["train.precision=fp32"]).loss == sweep.loss_of(theirs)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", [*FAST, *OTHERS, "gpt_neo", "mamba", "gemma3n_text", "deepseek_v32"])
def test_at_full_size_they_pass_the_self_check_in_bf16(name):
    """The last four magnify rounding."""
    packed = sweep.recorded()[name].verdict == sweep.FAST
    recipe = treadle.Recipe.load("finetune", {"train.precision": "bf16"})
    assert device_check.disagreement(tiny.published_config(name), recipe, torch.device("cpu"), packed, True) is None
