"""Bases with a quirk, and what LoRA must train on them."""

import json
import re
import shutil

import pytest
import sentencepiece
import torch
from peft import PeftModel
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

import treadle
from tests.model.architectures import sweep, tiny
from tests.support import helpers
from tests.support.helpers import column
from treadle import InputError

SEVEN = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
FP32 = ["train.precision=fp32"]


@pytest.fixture
def on_rows(tmp_path):
    data = helpers.write_jsonl(tmp_path / "rows.jsonl", [{"input_ids": row} for row in sweep.ROWS])
    return {"data.valid": data, "train.steps": 2}


def assert_one_model(output, base):
    """The adapter in plain PEFT, its checkpoint and its export all score as the run did."""
    loss, data = column(output, split="valid")[-1], output.with_name("rows.jsonl")
    assert loss == sweep.loss_of(
        PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), output / "final")
    )
    assert loss == sweep.loss_of(
        AutoModelForCausalLM.from_pretrained(treadle.export_model(output, "hf", output.with_name("out")))
    )
    assert loss == pytest.approx(treadle.evaluate(max((output / "checkpoints").iterdir()), data, FP32).loss, rel=1e-4)


@pytest.mark.parametrize(
    ("name", "targets", "stacks"),
    [
        ("gpt_oss", ["q_proj", "gate_up_proj"], ["gate_up_proj"]),
        ("gpt_oss", SEVEN, ["down_proj", "gate_up_proj"]),
        ("qwen3_moe", ["q_proj", "gate_up_proj"], ["gate_up_proj"]),
        ("qwen3_moe", SEVEN, ["down_proj", "gate_up_proj"]),
        ("llama4_text", ["down_proj"], ["down_proj"]),
        ("mixtral", ["w2"], ["down_proj"]),
    ],
)
@pytest.mark.sampled(1)
def test_named_experts_are_adapted(name, targets, stacks, finetune, on_rows, tmp_path, capsys):
    base = tiny.save_tiny(name, tmp_path / "base")
    output = finetune(on_rows | {"model.path": base, "lora.targets": targets}).output
    assert sorted(re.findall(r"\d+ of experts\.(\w+)", capsys.readouterr().out)) == stacks
    assert all(tensor.any() for tensor in helpers.weights(output / "final").values())
    assert_one_model(output, base)


@pytest.mark.parametrize(
    ("name", "target", "message"),
    [
        ("gpt_oss", "up_proj", "one matrix with gate_proj"),
        ("llama4_text", "router", "no linear layer"),
        ("mamba", "dt_proj", "never calls"),
    ],
)
def test_a_target_that_would_not_be_adapted_is_refused(name, target, message, finetune, tmp_path):
    with pytest.raises(InputError, match=message):
        finetune({"model.path": tiny.save_tiny(name, tmp_path / "base"), "lora.targets": target})


def edited(folder, change):
    change(tensors := helpers.weights(folder))
    save_file(
        {name: tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors", {"format": "pt"}
    )
    return folder


def with_untrained_stop(name, folder):
    def forget(tensors):
        for key in tensors.keys() & {"model.embed_tokens.weight", "lm_head.weight"}:
            tensors[key][2] = 0

    return edited(helpers.save_tiny_model(name, folder), forget)


@pytest.mark.parametrize("name", ["qwen3", "llama", "gemma2"])
@pytest.mark.sampled(1)
def test_an_untrained_stop_token_is_learnt(name, finetune, on_rows, tmp_path):
    base = with_untrained_stop(name, tmp_path / "base")
    data = helpers.write_jsonl(tmp_path / "red.jsonl", [{"question": "a", "answer": "red"}] * 3)
    changes = on_rows | {"model.path": base, "data.train": data, "train.steps": 25, "optim.lr": 2e-2, "lora.alpha": 4}
    finetune(changes | {"train.stop_at": 2})
    output = finetune(changes).output
    assert treadle.generate(output, "a", temperature=0, max_tokens=9) == "red"
    assert all(tensor.numel() < 300 for tensor in helpers.weights(output / "final").values())
    assert_one_model(output, base)


def test_so_are_the_tokens_of_a_template_at_which_the_base_does_not_stop(finetune, tiny_model, tmp_path):
    for base, tokens in [
        (helpers.save_tiny_model("qwen3", tmp_path / "base", eos_token_id=0), ["<|im_start|>", "<|im_end|>"]),
        (tiny_model(), []),
    ]:
        output = finetune({"model.path": base, "train.steps": 1}, restart=True).output
        assert treadle.Recipe.load(output / "recipe.yaml").lora.train_tokens == tokens


@pytest.mark.parametrize(
    "layout", [{"parallel.backend": "fsdp"}, {"parallel.zero_stage": 3}], ids=["fsdp", "deepspeed"]
)
@pytest.mark.sampled(1)
def test_rows_train_alike_when_sharded(layout, jobs, finetune, finetuning, tmp_path):
    changes = {"lora.train_tokens": ["<|im_end|>", "<|im_start|>"], "train.steps": 3}
    sharded = helpers.recipe("finetune", finetuning, changes | layout | {"output": tmp_path / "two"})
    helpers.assert_same_run(jobs[2].train(sharded).output, finetune(changes).output, 1e-4)


def test_an_adapted_head_still_learns_new_tokens(finetune, tiny_model):
    changes = {"model.path": tiny_model("qwen3"), "lora.targets": "lm_head", "tokenizer.special_tokens": "<new>"}
    stored = helpers.weights(finetune(changes).output / "final")["base_model.model.lm_head.base_layer.weight"]
    assert not torch.allclose(stored[-1], helpers.weights(tiny_model("qwen3"))["lm_head.weight"].mean(0), atol=1e-4)


def test_a_tied_model_whose_stored_head_differs(jobs, finetuning, on_rows, tmp_path):
    base = helpers.save_tiny_model("llama", tmp_path / "base")
    edited(base, lambda tensors: tensors.update({"lm_head.weight": tensors["model.embed_tokens.weight"].flip(0)}))
    changes = on_rows | {"model.path": base, "lora": None, "eval.at_start": True, "parallel.backend": "fsdp"}
    output = jobs[2].train(helpers.recipe("finetune", finetuning, changes)).output
    first, last = column(output, split="valid")
    assert [first, last] == [
        sweep.loss_of(AutoModelForCausalLM.from_pretrained(each)) for each in (base, output / "final")
    ]
    assert treadle.evaluate(output / "checkpoints/step-00000002", on_rows["data.valid"], FP32).loss == pytest.approx(
        last
    )


@pytest.mark.parametrize("changes", [{"lora.train_tokens": "<|im_end|>"}, {"tokenizer.special_tokens": "<new>"}])
def test_an_adapter_on_such_a_model(changes, finetune, on_rows, tmp_path):
    base = helpers.save_tiny_model("llama", tmp_path / "base")
    edited(base, lambda tensors: tensors.update({"lm_head.weight": tensors["model.embed_tokens.weight"].flip(0)}))
    finetune(on_rows | changes | {"model.path": base, "train.stop_at": 1})
    output = finetune(on_rows | changes | {"model.path": base}).output
    assert treadle.evaluate(output, on_rows["data.valid"], FP32).loss == pytest.approx(
        column(output, split="valid")[-1], rel=1e-4
    )


def test_a_run_that_began_without_its_named_experts_goes_on_so(finetune, tmp_path, monkeypatch):
    changes = {"model.path": tiny.save_tiny("gpt_oss", tmp_path / "base"), "lora.targets": ["q_proj", "gate_up_proj"]}
    changes |= {"lora.dropout": 0.05, "train.steps": 2}
    with monkeypatch.context() as patch:  # as the first release did
        patch.setattr("treadle.model.lora.adapters.peft_targets", lambda _, targets, *__: {"target_modules": targets})
        finetune(changes | {"train.stop_at": 1})
    assert all("q_proj" in name for name in helpers.weights(finetune(changes).output / "final"))


def test_a_tokenizer_that_is_only_a_sentencepiece_model(finetune, text, tmp_path):
    base = helpers.save_tiny_model("llama", tmp_path / "base")
    for name in ("tokenizer.json", "chat_template.jinja"):
        (base / name).unlink()
    (base / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "LlamaTokenizer"}))
    options = {
        "vocab_size": 310,
        "model_type": "bpe",
        "byte_fallback": True,
        "normalization_rule_name": "identity",
        "minloglevel": 2,
    }
    sentencepiece.SentencePieceTrainer.train(input=text, model_prefix=base / "tokenizer", **options)
    out = treadle.export_model(finetune({"model.path": base, "train.steps": 1}).output, "hf", tmp_path / "out")
    assert (out / "tokenizer.model").read_bytes() == (base / "tokenizer.model").read_bytes()
    expected = sentencepiece.SentencePieceProcessor(str(out / "tokenizer.model")).encode("red wool 布")
    assert treadle.data.chat.tokenizer.load_tokenizer(out).encode("red wool 布", add_special_tokens=False) == expected


@pytest.mark.sampled(1)
@pytest.mark.parametrize("changes", [{}, {"lora": None}, {"lora": None, "parallel.backend": "fsdp"}], ids=str)
def test_gpt_oss_as_it_is_published(changes, jobs, finetuning, on_rows, tmp_path):
    """Its experts are in MXFP4: blocks of 32 four-bit values, with a power of two for each."""
    wide = tiny.save_tiny("gpt_oss", tmp_path / "wide")
    packed, stored = shutil.copytree(wide, tmp_path / "packed"), {}
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6]).repeat(2) * torch.tensor([1, -1]).repeat_interleave(8)

    def widened(tensors):
        for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
            codes = torch.randint(16, tensors[name].mT.shape).unflatten(-1, (-1, 32))
            powers = torch.randint(-6, -3, codes.shape[:-1])
            tensors[name] = (values[codes] * 2.0 ** powers[..., None]).flatten(-2).mT.contiguous()
            stored[f"{name}_blocks"], stored[f"{name}_scales"] = (
                (codes[..., ::2] | codes[..., 1::2] << 4).byte(),
                (powers + 127).byte(),
            )
        stored.update({name: tensor for name, tensor in tensors.items() if f"{name}_blocks" not in stored})

    edited(wide, widened)
    save_file(stored, packed / "model.safetensors", {"format": "pt"})
    config = json.loads((packed / "config.json").read_text()) | {"quantization_config": {"quant_method": "mxfp4"}}
    (packed / "config.json").write_text(json.dumps(config))
    settings = on_rows | changes | {"model.path": packed, "eval.at_start": True}
    output = jobs[1].train(helpers.recipe("finetune", finetuning, settings)).output
    out = treadle.export_model(output, "hf", tmp_path / "out")
    assert column(output, split="valid") == [sweep.loss_of(sweep.opened("gpt_oss", each)) for each in (wide, out)]


def test_four_bits_on_a_mixture_gives_the_sizes(finetune, tiny_model, capsys):
    finetune({"model.path": tiny_model("mixtral"), "model.load_in_4bit": True, "train.steps": 1})
    kept, quantised = re.search(
        r"in float: .*experts.*take ([\d.]+) MB.* takes ([\d.]+) MB", capsys.readouterr().err
    ).groups()
    assert float(kept) == pytest.approx(2 * (4 * 3 * 32 * 48 + 4 * 32) * 4 / 1e6, abs=1e-3) and float(quantised) < 0.01


def test_an_adapter_knows_its_base(finetune, chats, tmp_path):
    base = helpers.save_tiny_model("llama", tmp_path / "base")
    output = finetune({"model.path": base, "train.steps": 1}).output
    loss, moved = treadle.evaluate(output, chats).loss, base.rename(tmp_path / "moved")
    with pytest.raises(InputError, match=r"no longer at .* model\.path="):
        treadle.evaluate(output, chats)
    assert treadle.evaluate(output, chats, {"model.path": moved}).loss == loss
    assert finetune(
        {"model.path": moved, "lora.start_from": output, "train.steps": 1, "output": tmp_path / "more"}
    ).finished

    edited(shutil.copytree(moved, base), lambda tensors: tensors["model.norm.weight"].mul_(2))
    with pytest.raises(InputError, match="trained on other weights"):
        treadle.export_model(output, "hf", tmp_path / "out")
    with pytest.raises(InputError, match="trained on other weights"):
        finetune({"model.path": output, "output": tmp_path / "again"})


@helpers.needs_shared
@pytest.mark.exhaustive
def test_continued_pretraining_lowers_the_validation_loss(tmp_path):
    (text := tmp_path / "plays.txt").write_text((helpers.SHARED / "tinyshakespeare.txt").read_text()[:8000])
    changes = {
        "model.path": "HuggingFaceTB/SmolLM2-135M",
        "data.train": text,
        "data.split": [8, 2, 0],
        "data.seq_len": 128,
    }
    output = treadle.train(
        helpers.recipe("pretrain", helpers.QUICK | changes | {"eval.at_start": True, "output": tmp_path / "run"})
    ).output
    before, after = column(output, split="valid")
    assert after < before
