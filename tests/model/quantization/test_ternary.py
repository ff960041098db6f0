"""The ternary layer and the distillation loss, each beside a few plain lines."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional
from transformers import AutoModelForCausalLM
from transformers.integrations.bitnet import pack_weights
from transformers.pytorch_utils import Conv1D

from tests.support import helpers
from treadle.methods.distillation.losses import Distillation
from treadle.model.cpu import kernels
from treadle.model.heads import chunked_loss as head
from treadle.model.loading import ternary_weights as quantize
from treadle.model.quantization.ternary import layers as ternary
from treadle.model.quantization.ternary.choice import choose_layout
from treadle.model.self_check import fast_path
from treadle.model.wrapper import ModelWithLoss
from treadle.recipe.schema import Distill, Ternary


def reference_layer(x, weight, bias, gain, strength):
    if gain is not None:
        x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-8) * gain
    a = 127 / x.abs().amax(-1, keepdim=True).clamp(min=1e-5)
    s = weight.abs().mean().clamp(min=1e-5)
    x = x + strength * ((x * a).round().clamp(-128, 127) / a - x).detach()
    weight = weight + strength * ((weight / s).round().clamp(-1, 1) * s - weight).detach()
    return functional.linear(x, weight, bias)


def random_model(name, seed=0, **changes):
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(helpers.tiny_config(name, **changes))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.05 * torch.randn_like(parameter)
    return model


def converted(name, strength, dtype=torch.float32, sharded=False, **settings):
    model = random_model(name)
    layout = choose_layout(model.config, Ternary(**settings), "fp32", False)
    quantizer = ternary.Quantizer(model, layout, dtype, sharded, warmup=2)
    quantizer.begin(int(2 * strength))
    with torch.autocast("cpu", dtype, dtype != torch.float32):
        model(torch.ones(1, 2, dtype=torch.long))
    return model, layout, quantizer


@pytest.mark.parametrize("strength", [0, 0.5, 1])
@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("way", ["float", "int8", "lookup"])
@pytest.mark.parametrize(("name", "norm"), [("llama", "none"), ("phi", "all"), ("gpt2", "none"), ("gpt2", "all")])
@pytest.mark.sampled(13)
def test_outputs_and_gradients_match_the_reference(name, norm, way, sharded, strength, monkeypatch):
    monkeypatch.setattr(ternary, "has_int8", lambda device: way == "int8")
    monkeypatch.setattr(ternary, "prefers_lookups", lambda device: way == "lookup")
    model, layout, _ = converted(name, strength, sharded=sharded, norm=norm, head=True)
    assert model.get_output_embeddings() in layout.layers(model).values()
    for layer in layout.layers(model).values():
        weight = layer.weight.T if isinstance(layer, Conv1D) else layer.weight
        gain = layer.rms_norm.weight if norm == "all" else None
        x = torch.randn(2, 5, weight.shape[1])
        x[0, 0] *= 0 if gain is None else 1
        inputs, upstream = [x.requires_grad_(), *layer.parameters()], torch.randn(2, 5, len(weight))
        actual, expected = layer(x), reference_layer(x, weight, layer.bias, gain, strength)
        torch.testing.assert_close(actual, expected)
        torch.testing.assert_close(*(torch.autograd.grad(y, inputs, upstream) for y in (actual, expected)))


@pytest.mark.sampled(12)
@pytest.mark.parametrize("strength", [0.5, 1])
@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("way", ["float", "int8", "lookup"])
@pytest.mark.parametrize(("name", "scale"), [("phi", "matrix"), ("llama", "row"), ("gpt2", "row")])
def test_trained_scales_match_the_reference(name, scale, way, sharded, strength, monkeypatch):
    monkeypatch.setattr(ternary, "has_int8", lambda device: way == "int8")
    monkeypatch.setattr(ternary, "prefers_lookups", lambda device: way == "lookup")
    model, layout, _ = converted(name, strength, sharded=sharded, scale=scale, calibration_tokens=1)
    for layer in layout.layers(model).values():
        weight = layer.weight.T if isinstance(layer, Conv1D) else layer.weight
        assert layer.log_scale.data.normal_(0, 0.3).shape == (len(weight) if scale == "row" else 1,)
        x = torch.randn(2, 5, weight.shape[1], requires_grad=True)
        inputs, upstream = [x, *layer.parameters()], torch.randn(2, 5, len(weight))
        expected = reference_layer(x, weight, None, None, strength) * layer.log_scale.exp()
        results = layer(x), expected if layer.bias is None else expected + layer.bias
        torch.testing.assert_close(*results)
        torch.testing.assert_close(*(torch.autograd.grad(y, inputs, upstream) for y in results))


@pytest.mark.parametrize("strength", [0.5, 1])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_near_the_reference(dtype, strength):
    model, _, _ = converted("llama", strength, dtype)
    layer, x = model.model.layers[0].mlp.up_proj, torch.randn(9, 32, requires_grad=True)
    with torch.autocast("cpu", dtype):
        actual = layer(x)
    rounded = layer.weight + (layer.weight.to(dtype) - layer.weight).detach()
    results = (actual.float(), reference_layer(x, rounded, None, None, strength))
    for ours, theirs in zip(
        *([y, *torch.autograd.grad(y.square().sum(), [x, layer.weight])] for y in results), strict=True
    ):
        assert (ours - theirs).norm() < 0.01 * theirs.norm()


@pytest.mark.parametrize("sharded", [False, True])
def test_the_backward_pass_keeps_int8_activations_and_no_copy_of_a_sharded_weight(sharded, monkeypatch):
    monkeypatch.setattr(ternary, "prefers_lookups", lambda device: False)
    layer = converted("llama", 1, sharded=sharded)[0].model.layers[0].mlp.up_proj
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        layer(torch.randn(7, 32, requires_grad=True))
    assert [tensor.dtype for tensor in saved if tensor.shape == (7, 32)] == [torch.int8]
    assert [tensor is layer.weight for tensor in saved if tensor.shape == (48, 32)] == [sharded]
    assert (layer.prepared is None) == sharded


@given(st.integers(0, 70), st.integers(1, 600), st.integers(1, 80), st.booleans())
def test_looking_up_is_multiplying_and_exact_for_int8(rows, inputs, outputs, extreme):
    torch.manual_seed(rows)
    levels, signs = torch.randint(-128, 128, (rows, inputs)), torch.randint(-1, 2, (outputs, inputs)).float()
    if extreme:  # the largest sums, which are the first to overflow
        levels, signs = (-128 + 255 * (levels[:, :1] > 0)).repeat(1, inputs), signs[:, :1].repeat(1, inputs)
    (forward, backward), grad, factors = kernels.to_codes(signs, 1), torch.randn(rows, outputs), torch.rand(rows, 1)
    assert torch.equal(kernels.look_up(levels.to(torch.int8), forward, factors), levels.float() @ signs.T * factors)
    torch.testing.assert_close(kernels.look_up(grad, backward, torch.tensor(0.25)), grad @ signs / 4)


def test_only_training_looks_products_up(monkeypatch):
    monkeypatch.setattr(ternary, "prefers_lookups", lambda device: True)
    model, ids = converted("llama", 1)[0], torch.ones(1, 2, dtype=torch.long)
    for training in (False, True):
        model.train(training)(ids)
        assert isinstance(model.model.layers[0].mlp.up_proj.prepared, ternary.Coded) == training


def test_an_input_that_changes_in_place_is_quantised_again():
    layer, x = converted("llama", 1)[0].model.layers[0].mlp.up_proj, torch.randn(3, 32)
    first = layer(x)
    torch.testing.assert_close(layer(x.neg_()), -first)


@given(st.integers(1, 6), st.integers(1, 9), st.integers(0, 1000))
def test_packing_is_that_of_transformers_and_loses_nothing(quarter, width, seed):
    weight = torch.randn(4 * quarter, width, generator=torch.Generator().manual_seed(seed)) * (seed % 7)
    signs, scale = quantize.ternary_weights(weight)
    assert torch.equal(quantize.pack(signs), pack_weights(signs.to(torch.int8)))
    again, same_scale = quantize.ternary_weights(
        quantize.canonical_latent(quantize.unpack(quantize.pack(signs)), scale)
    )
    assert torch.equal(again, signs) and same_scale.item() == pytest.approx(scale.item(), rel=1e-5)


@pytest.mark.parametrize("packed", [(True, True), (True, False), (False, True)], ids=str)
@pytest.mark.parametrize(
    ("student", "teacher", "spare_rows"), [("llama", "cohere", 0), ("gemma2", "phi", 5), ("phi", "gemma2", -5)]
)
def test_distillation_matches_the_reference(student, teacher, spare_rows, packed, monkeypatch):
    monkeypatch.setattr(head, "MIN_CHUNK_ROWS", 5)
    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", 1)
    options = {"attn_implementation": "eager"}
    pupil = random_model(student, vocab_size=110, **options)
    master = random_model(teacher, 1, vocab_size=110 + spare_rows, **options).requires_grad_(False)
    batch = fast_path._batch()

    def logits(model):
        parts = zip(batch.input_ids.split(batch.lengths), batch.position_ids.split(batch.lengths), strict=True)
        outputs = [
            model(ids[None], position_ids=at[None], attention_mask=torch.ones_like(ids)[None]) for ids, at in parts
        ]
        return torch.cat([output.logits[0] for output in outputs])[batch.target_index]

    given_logits, wanted = logits(pupil), (logits(master)[:, :110] / 2).softmax(-1)
    divergence = 4 * functional.kl_div(
        (given_logits / 2).log_softmax(-1)[:, : wanted.shape[1]], wanted, reduction="sum"
    )
    cross_entropy = functional.cross_entropy(given_logits, batch.target_ids, reduction="sum")
    expected = 0.3 * cross_entropy + 0.7 * divergence

    scorer = ModelWithLoss(copy.deepcopy(pupil), packed[0], torch.float32)
    scorer.companions["teacher"] = ModelWithLoss(master, packed[1], torch.float32)
    actual = Distillation(pupil.config, Distill(weight=0.7, temperature=2))(scorer.train(), batch)
    assert not master.training
    torch.testing.assert_close(actual.metrics, {"loss": cross_entropy, "distill_loss": divergence})
    torch.testing.assert_close(actual.total, expected)
    gradients = (
        torch.autograd.grad(actual.total, scorer.model.parameters()),
        torch.autograd.grad(expected, pupil.parameters()),
    )
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)
