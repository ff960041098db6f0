import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support import helpers
from treadle.data.batching.batches import collate
from treadle.hardware import precision_for
from treadle.model.assembly import takes_packed, with_loss
from treadle.model.attention import packed as attention
from treadle.model.heads import chunked_loss as head
from treadle.model.loading.config import preset_config
from treadle.model.loading.weights import build_empty
from treadle.model.lora.adapters import add_adapters
from treadle.model.self_check import fast_path
from treadle.recipe.schema import Lora
from treadle.types import Row


@pytest.mark.parametrize("name", helpers.ARCHITECTURES)
def test_a_packed_example_does_not_see_the_one_before(name):
    config = helpers.tiny_config(name)
    model = AutoModelForCausalLM.from_config(config)
    scorer = with_loss(model, takes_packed(config, 32, False), torch.device("cpu"), torch.float32)

    def loss_of_second(first):
        ids, labels = np.r_[first, 20:32], np.r_[[-100] * len(first), 21:33]
        return scorer(collate([Row("", ids, labels, np.r_[: len(first), :12], (len(first), 12))]))["loss"].item()

    assert loss_of_second(range(3, 10)) == pytest.approx(loss_of_second(range(50, 65)), rel=1e-6)


@pytest.mark.sampled(5)
@pytest.mark.parametrize(
    "name",
    [
        "llama",
        "qwen2",
        "qwen3",
        "qwen3_moe",
        "gpt2",
        "gpt_neox",
        "gemma2",
        "gemma3_text",
        "mistral",
        "mixtral",
        "phi3",
        "olmo2",
        "granite",
        "opt",
    ],
)
def test_full_size_architectures_take_the_fast_path(name):
    assert fast_path.unsupported_reason(AutoConfig.for_model(name), 2048, False) is None


@pytest.mark.parametrize("name", ["mamba", "bloom", "minimax", "bamba"])
def test_what_packing_would_break_does_not(name):
    assert "packing examples changes" in fast_path.unsupported_reason(AutoConfig.for_model(name), 2048, False)


@pytest.mark.parametrize(("name", "forgotten"), [("mistral", "sliding_window"), ("gemma2", "softcap")])
def test_the_check_notices_what_a_few_real_tokens_would_not(name, forgotten, monkeypatch):
    def careless(*tensors, **options):
        return attention.packed_attention(*tensors, **options | {forgotten: None})

    monkeypatch.setitem(attention.AttentionInterface._global_mapping, attention.NAME, careless)
    assert "packing examples changes" in fast_path.unsupported_reason(AutoConfig.for_model(name), 2048, False)


@pytest.mark.parametrize(("scale", "softcap"), [(1, None), (0.5, 3.0)])
def test_the_chunked_loss_is_cross_entropy(scale, softcap, monkeypatch):
    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", 1)
    torch.manual_seed(0)
    hidden, weight, bias = tensors = [torch.randn(shape, requires_grad=True) for shape in [(300, 8), (50, 8), (50,)]]
    targets = torch.randint(50, (300,))
    logits = (hidden @ weight.T + bias) * scale
    expected = torch.nn.functional.cross_entropy(softcap * torch.tanh(logits / softcap) if softcap else logits, targets)
    actual = head.ChunkedHead(scale, softcap).summed(head.cross_entropy(targets), *tensors)[0] / 300
    torch.testing.assert_close(
        [actual, *torch.autograd.grad(actual, tensors)], [expected, *torch.autograd.grad(expected, tensors)]
    )


@pytest.mark.parametrize(("scale", "softcap"), [(1, None), (0.5, None), (0.5, 3.0)])
def test_chunked_log_probabilities_take_any_weights(scale, softcap):
    torch.manual_seed(0)
    hidden, weight, bias = tensors = [torch.randn(shape, requires_grad=True) for shape in [(70, 8), (50, 8), (50,)]]
    targets, factors, logits = torch.randint(50, (70,)), torch.randn(70), (hidden @ weight.T + bias) * scale
    expected = (softcap * torch.tanh(logits / softcap) if softcap else logits).log_softmax(-1)[range(70), targets]
    actual = head.ChunkedHead(scale, softcap, most_rows=16).logprobs(targets, *tensors)
    results = ([each, *torch.autograd.grad(each, tensors, factors)] for each in (actual, expected))
    torch.testing.assert_close(*results)


def test_lora_dropout_matches_peft():
    from peft.tuners.lora import Linear

    model = AutoModelForCausalLM.from_config(helpers.tiny_config("llama"))
    add_adapters(model, Lora(r=4, dropout=0.3), 0, "")
    layer = model.train().model.layers[0].mlp.up_proj
    torch.nn.init.normal_(layer.lora_B.default.weight)
    x = torch.randn(1, 9, 32, requires_grad=True)
    results = []
    for forward in (type(layer).forward, Linear.forward):
        torch.manual_seed(0)
        y = forward(layer, x)
        results.append(
            [y, *torch.autograd.grad(y.square().mean(), [x, layer.lora_A.default.weight, layer.lora_B.default.weight])]
        )
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("window", [0, 4])
def test_the_gpu_kernel_accepts_our_call(window):
    """On the meta device, which checks arguments and shapes but computes nothing."""
    q, k, v = (
        torch.empty(12, heads, 16, device="meta", dtype=torch.bfloat16, requires_grad=True) for heads in (4, 2, 2)
    )
    bounds = attention.Boundaries(torch.tensor([5, 7]), torch.empty(3, dtype=torch.int32, device="meta"), 8)
    output = attention._varlen_attention(q, k, v, bounds, 0.25, window)
    assert output.shape == q.shape and torch.autograd.grad(output.sum(), k)[0].shape == k.shape


@pytest.mark.parametrize(
    ("preset", "millions"), [("tiny", 1), ("gpt-124m", 124), ("gpt-300m", 298), ("llama-1b", 1236), ("llama-8b", 8030)]
)
def test_presets_have_their_size(preset, millions):
    assert round(build_empty(preset_config(preset, {}, {})).num_parameters() / 1e6) == millions


def test_a_preset_starts_as_transformers_would_start_it(pretrain):
    sizes = {"n_embd": 128, "n_layer": 2, "n_head": 2}
    output = pretrain({"model.preset": "gpt-124m", "model.config": sizes, "optim.lr": 0, "train.steps": 1}).output
    ours = AutoModelForCausalLM.from_pretrained(output / "final")
    theirs = AutoModelForCausalLM.from_config(ours.config)
    for (name, mine), other in zip(ours.named_parameters(), theirs.parameters(), strict=True):
        assert mine.square().mean().item() == pytest.approx(other.square().mean().item(), rel=0.15), name
    assert not ours.transformer.h[0].mlp.c_fc.weight.equal(ours.transformer.h[1].mlp.c_fc.weight)


@pytest.mark.parametrize("stored", ["float16", "float32"])
def test_auto_keeps_pythia_out_of_bf16(stored):
    pythia, llama = (AutoConfig.for_model(name, dtype=stored) for name in ("gpt_neox", "llama"))
    assert [precision_for("auto", device, True, pythia) for device in ("cpu", "cuda")] == ["fp32", "fp16"]
    assert precision_for("auto", "cpu", True, llama) == precision_for("bf16", "cpu", True, pythia) == "bf16"


def test_building_a_model_leaves_the_stored_precision_in_its_config():
    config = helpers.tiny_config("gpt_neox")
    config.dtype = torch.float16
    build_empty(config)
    assert config.dtype == torch.float16
