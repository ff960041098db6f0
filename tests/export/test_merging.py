import json
import math

import pytest
import torch
from gguf import GGUFReader
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

import treadle
from tests.support import helpers
from treadle.inference.saved import Saved

EMBEDDINGS, HEAD = "model.embed_tokens.weight", "lm_head.weight"
pytestmark = pytest.mark.filterwarnings("ignore:.*tie_word_embeddings:UserWarning")


@pytest.fixture
def adapter(tiny_model, tmp_path):
    """Saves a PEFT adapter with random weights."""

    def save(name, base=None, **settings):
        torch.manual_seed(len(list(tmp_path.iterdir())))
        model = get_peft_model(AutoModelForCausalLM.from_pretrained(base or tiny_model()), LoraConfig(**settings))
        for parameter in (each for each in model.parameters() if each.requires_grad):
            parameter.data += 0.1 * torch.randn_like(parameter)
        model.save_pretrained(tmp_path / name, save_embedding_layers=False)
        return tmp_path / name

    return save


def updates(folder, base):
    """An adapter's change to each of the base's tensors, from the files alone."""
    config, found = json.loads((folder / "adapter_config.json").read_text()), {}
    scale = config["lora_alpha"] / (math.sqrt(config["r"]) if config["use_rslora"] else config["r"])
    tensors = {key.removeprefix("base_model.model."): value.double() for key, value in helpers.weights(folder).items()}
    for key, value in tensors.items():
        if key.endswith(".lora_A.weight"):
            found[key.replace(".lora_A", "")] = scale * tensors[key.replace("lora_A", "lora_B")] @ value
        elif key.endswith(".trainable_tokens_delta"):
            module, ids = key.partition(".token_adapter")[0], config["trainable_token_indices"]
            ids = ids[module] if isinstance(ids, dict) else ids
            for name in (EMBEDDINGS, HEAD) if base[HEAD] is base[EMBEDDINGS] else [f"{module}.weight"]:
                found[name] = torch.zeros_like(base[name]).index_copy(0, torch.tensor(ids), value - base[name][ids])
        elif ".lora_B" not in key:
            found[key] = value - base[key]
    return found


def assert_is_weighted_sum(export, base, adapters, weights):
    base = {name: tensor.double() for name, tensor in helpers.weights(base).items()}
    base.setdefault(HEAD, base[EMBEDDINGS])
    expected = dict(base)
    for folder, weight in zip(adapters, weights, strict=True):
        for name, update in updates(folder, base).items():
            expected[name] = expected[name] + weight * update
    loaded = {name: each.double() for name, each in AutoModelForCausalLM.from_pretrained(export).state_dict().items()}
    torch.testing.assert_close(loaded, expected, rtol=0, atol=2e-6)
    assert all(loaded[name].equal(base[name]) for name in base if expected[name] is base[name])
    assert max((expected[name] - base[name]).abs().max() for name in base) > 1e-3


@pytest.mark.parametrize(("name", "in_blocks"), [("llama", False), ("qwen2", True)])
def test_the_export_is_the_base_plus_the_weighted_updates(name, in_blocks, adapter, tiny_model, tmp_path, monkeypatch):
    base, weights = tiny_model(name), [0.7, -1.5, 0.25]
    monkeypatch.setattr("treadle.inference.saved.is_large", lambda *_: in_blocks)
    adapters = [
        adapter("a", base, r=2, lora_alpha=6, target_modules=["q_proj", "up_proj"], trainable_token_indices=[1, 2]),
        adapter("b", base, r=5, use_rslora=True, target_modules=["q_proj", "lm_head"], modules_to_save=["model.norm"]),
        adapter("c", base, target_modules=".*v_proj", modules_to_save=["model.norm"], trainable_token_indices=[2, 7]),
    ]
    export = treadle.export_model(adapters, "hf", tmp_path / "merged", weights=weights)
    assert_is_weighted_sum(export, base, adapters, weights)


def test_adapters_share_equally_by_default_and_one_can_be_scaled(adapter, tiny_model, tmp_path):
    a, b = adapter("a"), adapter("b", r=3)
    assert_is_weighted_sum(treadle.export_model([a, b], "hf", tmp_path / "mean"), tiny_model(), [a, b], [0.5, 0.5])
    assert_is_weighted_sum(treadle.export_model(a, "hf", tmp_path / "twice", weights=[2]), tiny_model(), [a], [2])
    file = GGUFReader(treadle.export_model([a, b], "gguf", tmp_path / "mean.gguf", dtype="f32"))
    (written,) = (tensor.data for tensor in file.tensors if tensor.name == "blk.1.attn_v.weight")
    assert (written == helpers.weights(tmp_path / "mean")["model.layers.1.self_attn.v_proj.weight"].numpy()).all()


def test_merged_runs_keep_their_history_their_seen_prompts_and_their_privacy(finetune, tiny_model, pairs, tmp_path):
    runs = []
    for number, name in enumerate(["first", "second"]):
        data = helpers.write_jsonl(tmp_path / f"{name}.jsonl", pairs[8 * number :][:8])
        changes = {"output": tmp_path / name, "data.train": data, "data.split": [100, 0, 0], "lora.r": 2 + number}
        runs.append(finetune(changes | {"lora.train_also": ["embed_tokens"] * number, "train.steps": 3}).output)
    export = treadle.export_model(runs, "hf", tmp_path / "merged", weights=[0.7, 0.3])
    assert_is_weighted_sum(export, tiny_model(), [run / "final" for run in runs], [0.7, 0.3])
    card, metadata = (export / "README.md").read_text(), (export / "treadle.json").read_text()
    assert "`./second/final`: weight 0.3" in card and "`./first.jsonl`" in card and "`./llama`" in card
    assert [each["weight"] for each in json.loads(metadata)["merged"]["adapters"]] == [0.7, 0.3]
    assert str(tmp_path.parent) not in card + metadata
    rows = [*pairs[:16], {"question": "Never seen?", "answer": "No."}]
    assert treadle.evaluate(export, helpers.write_jsonl(tmp_path / "all.jsonl", rows)).seen_rows == 16


def test_the_export_is_private_if_a_later_adapter_is(adapter, tmp_path):
    a, b = adapter("a"), adapter("b")
    assert treadle.export_model([a, b], "hf", tmp_path / "open").stat().st_mode & 0o77
    (b / "treadle.json").write_text('{"format_version": 3}')
    (b / "treadle.json").chmod(0o600)
    assert not treadle.export_model([a, b], "hf", tmp_path / "closed").stat().st_mode & 0o77


def test_what_cannot_be_merged_is_refused_before_weights_load(adapter, tiny_model, tmp_path, monkeypatch):
    a, other_chats = adapter("a"), adapter("chats")
    helpers.make_tokenizer("Hi! " + helpers.CHATML).save_pretrained(other_chats)
    cases = [
        (adapter("dora", use_dora=True), None, "is a DoRA adapter"),
        (adapter("qwen", tiny_model("qwen2")), None, "The base of the adapter .* on its own"),
        (other_chats, None, "differ in their chat template"),
        (tiny_model(), None, "is a whole model"),
        (a, [1], "1 value for 2 adapters"),
        (a, [1, math.nan], "finite numbers"),
    ]
    monkeypatch.setattr(Saved, "weights", lambda *_: pytest.fail("The weights were loaded."))
    for other, weights, message in cases:
        with pytest.raises(treadle.InputError, match=message):
            treadle.export_model([a, other], "hf", tmp_path / "merged", weights=weights)
    assert not (tmp_path / "merged").exists()
