import json
import subprocess
import sys

import pytest
import torch
import yaml
from gguf import GGUFReader
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

import treadle
from tests.support import helpers
from tests.support.helpers import column

IDS = torch.arange(5, 45)[None]


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("name", "stored", "changes"),
    [
        ("llama", torch.bfloat16, {}),
        ("llama", torch.float32, {"lora.targets": ["embed_tokens", "lm_head", "q_proj"]}),
        ("gpt2", torch.float32, {}),
        ("llama", torch.float32, {"model.load_in_4bit": True}),
    ],
)
def test_a_merged_export_gives_the_adapter_models_logits(name, stored, changes, finetune, tiny_model, tmp_path):
    base = tmp_path / "base"
    AutoModelForCausalLM.from_pretrained(tiny_model(name), dtype=stored).save_pretrained(base)
    helpers.make_tokenizer().save_pretrained(base)
    output = finetune({"model.path": base} | changes).output
    merged = AutoModelForCausalLM.from_pretrained(treadle.export_model(output, "hf", tmp_path / "merged"))
    plain = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    before = plain(IDS).logits
    expected = PeftModel.from_pretrained(plain, output / "final")(IDS).logits
    torch.testing.assert_close(merged(IDS).logits, expected, rtol=1e-4, atol=1e-4)
    assert (expected - before).abs().max() > 0.05
    assert AutoTokenizer.from_pretrained(tmp_path / "merged").chat_template == helpers.CHATML
    assert merged.generation_config.eos_token_id == 2


def test_gguf_holds_the_merged_weights(finetune, tmp_path):
    output = finetune().output
    merged = helpers.weights(treadle.export_model(output, "hf", tmp_path / "merged"))
    file = GGUFReader(treadle.export_model(output, "gguf", tmp_path / "merged.gguf", dtype="f32"))
    (written,) = (tensor.data for tensor in file.tensors if tensor.name == "blk.1.ffn_up.weight")
    assert (written == merged["model.layers.1.mlp.up_proj.weight"].numpy()).all()


def test_the_card_records_base_data_and_recipe_without_local_paths(finetune, inputs, tmp_path):
    output = finetune().output
    for folder, method in (
        (output / "final", "LoRA\n"),
        (treadle.export_model(output, "hf", tmp_path / "m"), "merged"),
    ):
        card = (folder / "README.md").read_text()
        assert "Base: `./llama`" in card and "Data: `./chats.jsonl`" in card and method in card
        assert yaml.safe_load(card.split("```yaml")[1].strip("`\n"))["optim"]["lr"] == 3e-3
        assert str(inputs) not in card + json.dumps(json.loads((folder / "treadle.json").read_text()))


def test_qlora_learns_with_an_evaluation_before_the_first_step(finetune, jobs, finetuning, tmp_path):
    changes = {"model.load_in_4bit": True, "train.steps": 20, "optim.lr": 0.01}
    evaluated = finetune(changes | {"eval.at_start": True}).output
    before, after = column(evaluated, split="valid")
    assert after < before - 0.5
    on_two = jobs[2].train(helpers.recipe("finetune", finetuning, changes | {"output": tmp_path / "ddp"})).output
    assert column(on_two) == pytest.approx(column(evaluated), abs=1e-3)
    floats = finetune({"output": tmp_path / "float", "train.steps": 1}).output
    assert 1e-4 < abs(column(floats)[0] - column(evaluated)[0]) < 0.2


def test_deepspeed_refuses_four_bits(finetune):
    with pytest.raises(treadle.InputError, match="use --backend fsdp"):
        finetune({"model.load_in_4bit": True, "parallel.backend": "deepspeed"})


def test_overwriting_replaces_only_what_an_export_wrote(tiny_model, tmp_path):
    (tmp_path / "target").mkdir()
    (tmp_path / "link").symlink_to("target")
    (tmp_path / "other.gguf").write_bytes(b"GGUF of another program")
    for _ in range(2):
        treadle.export_model(tiny_model(), "hf", tmp_path / "link", overwrite=True)
        treadle.export_model(tiny_model(), "gguf", tmp_path / "no-suffix", overwrite=True)
    assert (tmp_path / "link").is_symlink() and (tmp_path / "target/config.json").exists()
    (tmp_path / "target/notes.txt").touch()
    for format, out, cause in (("hf", "target", "holds notes"), ("gguf", "other.gguf", "not an earlier export")):
        with pytest.raises(treadle.InputError, match=cause):
            treadle.export_model(tiny_model(), format, tmp_path / out, overwrite=True)


@pytest.mark.parametrize("format", ["hf", "gguf"])
def test_a_tokenizer_beyond_the_embeddings_is_refused(format, tmp_path):
    with pytest.raises(treadle.InputError, match="300 embeddings"):
        treadle.export_model(helpers.save_tiny_model("llama", tmp_path / "m", vocab_size=300), format, tmp_path / "out")


def test_a_trained_tokenizer_reopens_as_it_was_whatever_the_architecture(pretrain, text):
    qwen = {"model.config.model_type": "qwen2", "model.config.num_key_value_heads": 4, "data.valid": text}
    output = pretrain(qwen | {"train.steps": 2}).output
    assert treadle.evaluate(output, text, ["train.precision=fp32"]).loss == pytest.approx(
        column(output, split="valid")[0]
    )


@pytest.mark.exhaustive
def test_lora_asks_the_hub_for_no_code(finetuning):
    code = "import kernels, os; kernels.get_kernel = lambda *_, **__: os._exit(9); from treadle.cli import main; main()"
    subprocess.run([sys.executable, "-c", code, "plan", "finetune", *helpers.arguments(finetuning)], check=True)
