"""The CPU kernels, against torch and transformers."""

from functools import cache

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from tests.support import helpers
from treadle.methods.distillation.losses import distillation_chunk
from treadle.model.attention import packed as attention
from treadle.model.cpu import kernels
from treadle.model.heads import chunked_loss as head
from treadle.model.loading import ternary_weights as quantize
from treadle.model.loading.weights import load_pretrained
from treadle.model.wrapper import ModelWithLoss

BUILD = kernels.library.__wrapped__
DTYPES = st.sampled_from(kernels.DTYPES)


def assert_matches(function, reference, shapes, dtype, size=1):
    torch.manual_seed(0)
    inputs = [(size * torch.randn(shape)).to(dtype).requires_grad_() for shape in shapes]
    exact = [tensor.detach().double().requires_grad_() for tensor in inputs]
    actual, expected = function(*inputs), reference(*exact)
    grad = torch.randn_like(actual)
    ours = [actual, *torch.autograd.grad(actual, inputs, grad)]
    theirs = [expected, *torch.autograd.grad(expected, exact, grad.double())]
    tolerance = 2e-5 if dtype == torch.float32 else 2e-2
    for mine, other in zip(ours, theirs, strict=True):
        torch.testing.assert_close(mine.double(), other, rtol=0, atol=tolerance * (1 + other.abs().max().item()))


def check_attention(lengths, heads, size, window, dtype):
    example = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    visible = (example == example[:, None]).tril().triu(1 - (window or len(example)))

    def packed(*tensors):
        bounds = attention.boundaries(tuple(lengths), torch.device("cpu"))
        return attention.packed_attention(None, *tensors, None, treadle_boundaries=bounds, sliding_window=window)[0]

    def masked(*tensors):
        return functional.scaled_dot_product_attention(*tensors, visible, enable_gqa=True).transpose(1, 2)

    assert_matches(packed, masked, [(1, count, len(example), size) for count in (*heads, heads[1])], dtype)


@given(
    st.lists(st.integers(1, 150), min_size=1, max_size=3),
    st.sampled_from([(1, 1), (3, 3), (4, 2), (3, 1)]),
    st.sampled_from([1, 4, 20, 32, 80]),
    st.none() | st.integers(1, 140),
    DTYPES,
)
def test_attention(build, lengths, heads, size, window, dtype):
    check_attention(lengths, heads, size, window, dtype)


@given(st.integers(1, 70), st.integers(1, 70), DTYPES, st.sampled_from([1, 50]))
def test_norm_and_swiglu(build, rows, width, dtype, size):
    assert_matches(
        lambda x, gain: kernels.RmsNorm.apply(x, gain, 0.01, dtype),
        lambda x, gain: functional.rms_norm(x, [width], gain, 0.01),
        [(rows, width), (width,)],
        dtype,
        size,
    )
    assert_matches(kernels.SwiGlu.apply, lambda gate, up: functional.silu(gate) * up, [(rows, width)] * 2, dtype, size)


@given(st.integers(1, 3000), DTYPES, st.sampled_from([0.5, 1, 40]), st.sampled_from([None, 1, 2.5]))
def test_cross_entropy(build, width, dtype, scale, temperature):
    torch.manual_seed(0)
    (logits, teacher), targets = torch.randn(2, 5, width).to(dtype), torch.randint(width, (5,))
    function, soft = (
        (distillation_chunk, (teacher, 0.7, temperature)) if temperature else (head.cross_entropy_chunk, ())
    )
    value, gradient = head.chunk_loss(function, logits, 0, scale, None, True, targets, *soft)
    actual = kernels.cross_entropy(logits.clone(), scale, True, targets, *soft)
    torch.testing.assert_close(actual[0], value, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(actual[1], gradient, rtol=1e-4 if dtype == torch.float32 else 1e-2, atol=1e-5 * scale)


@given(st.integers(1, 9), st.integers(1, 70), DTYPES, st.sampled_from([0, 1e-3, 1]), st.sampled_from([0, 0.25, 1]))
def test_quantisers(build, rows, width, dtype, size, strength):
    torch.manual_seed(0)
    x = (size * torch.randn(width, rows)).to(dtype).T
    levels_per_unit = 127 / x.float().abs().amax(-1, keepdim=True).clamp(min=1e-5)
    levels, level_size = quantize.int8_activations(x)
    assert levels.equal((x * levels_per_unit).round().to(torch.int8)) and level_size.equal(1 / levels_per_unit)
    for whole in (levels, levels.int() * 1000):
        assert kernels.scale_rows(whole, level_size, dtype).equal((whole * level_size).to(dtype))
    scale = quantize.scale_of(x)
    torch.testing.assert_close(scale, x.float().abs().mean().clamp(min=1e-5), rtol=1e-6, atol=0)
    expected = (x.float() / scale).round().clamp(-1, 1)
    blended, signs = kernels.to_ternary(x, float(scale), strength, strength == 1)
    torch.testing.assert_close(blended, x.float().lerp(expected * scale, strength).to(dtype))
    assert strength < 1 or signs.equal(expected.to(torch.int8))


@pytest.mark.parametrize("dtype", kernels.DTYPES)
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_what_is_not_a_number_is_not_hidden(dtype, bad):
    x = torch.ones(3, 40, dtype=dtype)
    x[1, 7] = bad
    results = [
        kernels.RmsNorm.apply(x, x[0], 0.01, dtype),
        kernels.SwiGlu.apply(x, torch.ones_like(x)),
        kernels.to_levels(x, 1e-5)[1],
        kernels.absolute_mean(x),
        kernels.attention(
            torch.ones_like(x)[:, None],
            x[:, None],
            torch.ones_like(x)[:, None],
            torch.tensor([3]),
            1,
            0,
            torch.tensor([0]),
        )[0],
        *kernels.cross_entropy(x.clone(), 1, True, torch.tensor([0, 0, 0])),
    ]
    assert not any(result.isfinite().all() for result in results)


def test_without_a_compiler_a_run_says_so_and_is_the_same(finetune, tmp_path, monkeypatch, capsys):
    expected = finetune().output
    monkeypatch.setattr(kernels, "COMMAND", ("no-such-compiler",))
    monkeypatch.setattr(kernels, "library", cache(BUILD))
    helpers.assert_same_run(finetune({"output": tmp_path / "plain"}).output, expected, 1e-4)
    assert capsys.readouterr().out.count("slower CPU kernels") == 1
    check_attention([40, 40, 7], (4, 2), 8, 9, torch.bfloat16)


@pytest.mark.parametrize(("name", "fused"), [("llama", 7), ("qwen3", 11), ("mistral", 7), ("gemma2", 0), ("gpt2", 0)])
def test_only_llamas_own_norm_and_mlp_are_replaced(name, fused, tiny_model):
    loaded = load_pretrained(str(tiny_model(name)), helpers.tiny_config(name), torch.float32, False)
    model = ModelWithLoss(loaded, True, torch.float32).train()
    assert sum("forward" in vars(module) for module in model.modules()) == fused
