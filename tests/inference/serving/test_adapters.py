"""Adapters in one server share their base's weights, and each answers as it does alone."""

from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

import treadle
from tests.support import helpers
from tests.support.servers import running_server
from treadle.files import seed_for
from treadle.inference.saved import Saved

KINDS = {
    "plain": {},
    "rows": {"trainable_token_indices": helpers.make_tokenizer().encode("user\nthe red loom")},
    "whole": {"modules_to_save": ["lm_head", "norm"]},
    "biases": {"bias": "all"},
    "dora": {"use_dora": True},
}


def save_adapter(base, folder, **options):
    torch.manual_seed(len(folder.name))
    config = LoraConfig(r=2, target_modules=["q_proj", "up_proj"], **options)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32), config)
    for parameter in (each for each in model.parameters() if each.requires_grad):
        parameter.data = parameter.data + 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return folder


def assert_as_if_alone(places, overrides, tolerance=1e-4):
    """Serve the models together, and return their modules."""
    (name, first), *others = places.items()
    request = {"messages": [{"role": "user", "content": "the red loom"}], "max_tokens": 12, "seed": 2, "logprobs": True}
    with running_server(first, overrides, name=name, adapters=dict(others)) as server, ThreadPoolExecutor() as threads:
        url = f"{server.url}/v1/chat/completions"
        answers = list(threads.map(lambda name: httpx.post(url, json=request | {"model": name}, timeout=60), places))
    firsts = set()
    for (name, place), answer in zip(places.items(), answers, strict=True):
        alone, (choice,) = treadle.load(place, overrides), answer.json()["choices"]
        assert [choice["message"]["content"]] == alone.generate(
            ["the red loom"], max_tokens=12, temperature=1, seed=2
        ), name
        alone.engine.submit(treadle.TokenRequest(alone.encode("the red loom"), 1, 1.0, seed=seed_for(2, 0)))
        firsts.add(logprob := choice["logprobs"]["content"][0]["logprob"])
        assert logprob == pytest.approx(alone.engine.step()[0].tokens[0].logprob, abs=tolerance), name
    assert len(firsts) == len(places)
    return [each.served.wrapped.model for each in server.engine._passes.values()]


@pytest.mark.parametrize(
    ("stored", "override", "kinds", "held"),
    [
        (torch.float32, "train.precision=fp32", ["base", *KINDS], torch.float32),
        (torch.bfloat16, "train.precision=fp32", ["rows", "plain", "whole"], torch.bfloat16),
        (torch.bfloat16, "train.precision=bf16", ["base", "rows", "whole"], torch.bfloat16),
        (torch.bfloat16, "train.int8=true", ["base", "plain", "whole"], torch.float32),  # four int8 to a float
        (torch.float32, "model.load_in_4bit=true", ["plain", "rows"], torch.uint8),
    ],
    ids=["fp32", "narrow", "bf16", "int8", "4bit"],
)
@pytest.mark.sampled(1)
def test_each_adapter_answers_as_it_does_alone_on_one_copy_of_the_base(stored, override, kinds, held, tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_key_value_heads": 4, "tie_word_embeddings": False}
    base = helpers.save_tiny_model("qwen2", tmp_path / "base", **sizes)
    AutoModelForCausalLM.from_pretrained(base).to(stored).save_pretrained(base)
    places = {
        kind: base if kind == "base" else save_adapter(base, tmp_path / kind, **KINDS.get(kind, {})) for kind in kinds
    }
    models = assert_as_if_alone(places, ["train.device=cpu", "train.precision=fp32", override])
    for name in ("self_attn.q_proj", "mlp.down_proj"):
        weights = [model.get_submodule(f"model.layers.1.{name}").weight for model in models]
        assert {(each.data_ptr(), each.dtype) for each in weights} == {(weights[0].data_ptr(), held)}
    assert len({model.model.embed_tokens.weight.data_ptr() for model in models}) == 1 + ("rows" in kinds)


def test_a_run_with_new_tokens_keeps_them_and_its_system_prompt_to_itself(finetune, tiny_model):
    run = finetune({"tokenizer.special_tokens": ["<wool>"], "data.system": "<wool> red", "optim.lr": 0.03}).output
    base, tuned = assert_as_if_alone({"base": tiny_model(), "run": run}, ["train.device=cpu", "train.precision=fp32"])
    assert len(tuned.lm_head.weight) > len(base.lm_head.weight)


def test_an_adapter_of_another_base_is_refused_before_weights_load(tiny_model, tmp_path, monkeypatch):
    other = helpers.save_tiny_model("llama", tmp_path / "other", initializer_range=0.2)
    adapter = save_adapter(other, tmp_path / "adapter")
    monkeypatch.setattr(Saved, "load_with", None)
    for place, message in ((adapter, "The base of the adapter"), (other, "no adapter")):
        with pytest.raises(treadle.InputError, match=message):
            treadle.serve(tiny_model(), adapters=[f"a={place}"], port=0)
