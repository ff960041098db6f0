"""The parts of calibration, each beside a few plain lines."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.model.quantization.test_ternary import random_model
from tests.support import helpers
from treadle.model.loading.ternary_layout import linear_layers, matrix_of
from treadle.model.loading.ternary_weights import ternary_weights
from treadle.model.loading.weights import find_blocks
from treadle.model.quantization.ternary import rounding
from treadle.model.quantization.ternary.block_calls import watching
from treadle.model.quantization.ternary.calibration import input_groups
from treadle.model.quantization.ternary.equalize import equalize


def correlated_inputs(tokens, width):
    return torch.randn(tokens, 8) @ torch.randn(8, width) + 0.3 * torch.randn(tokens, width)


def signs_of(levels):
    return levels.round().clamp(-1, 1)


def test_errors_are_spread_as_optimal_brain_quantisation_does_it():
    torch.manual_seed(0)
    x, levels = correlated_inputs(400, 150).double(), torch.randn(150, 20).double()
    hessian = x.T @ x + 10 * torch.eye(150)
    expected = levels.clone()
    for index in range(149):
        inverse = hessian[index:, index:].inverse()
        error = signs_of(expected[index]) - expected[index]
        expected[index + 1 :] += torch.outer(inverse[1:, 0] / inverse[0, 0], error)
    torch.testing.assert_close(rounding._spreading_errors(levels, hessian), expected)


@pytest.mark.parametrize("by_row", [False, True])
def test_rounding_together_beats_rounding_alone_on_unseen_inputs(by_row):
    torch.manual_seed(0)
    seen, unseen = correlated_inputs(1000, 100).split(500)
    weights = [torch.randn(24, 100) * torch.rand(24, 1).add(0.5), 5 * torch.randn(12, 100)]
    hessian, joined = seen.T @ seen, torch.cat(weights)
    torch.testing.assert_close(rounding.best_weights(joined, hessian, joined @ hessian), joined, atol=1e-3, rtol=0)
    for weight, (levels, scale) in zip(weights, rounding.round_together(weights, hessian, by_row), strict=True):
        assert len(scale) == (len(weight) if by_row else 1)
        together, alone = signs_of(levels) * scale[:, None], torch.mul(*ternary_weights(weight))
        assert (unseen @ (together - weight).T).norm() < 0.5 * (unseen @ (alone - weight).T).norm()


@given(st.integers(0, 1000), st.floats(0.05, 3), st.floats(0, 1), st.booleans())
def test_latent_weights_quantise_to_what_calibration_chose(seed, spread, nearness, by_row):
    torch.manual_seed(seed)
    levels = ((spread * torch.randn(24, 40)).clamp(-1.49, 1.49).mul(64).floor() + 0.5) / 64
    scale = torch.rand(24 if by_row else 1) + 0.01
    latent, log_scale = rounding.as_parameters(rounding.Rounded(levels, scale), nearness)
    actual = torch.mul(*ternary_weights(latent)) * log_scale.exp()[:, None]
    torch.testing.assert_close(actual, signs_of(levels) * scale[:, None], rtol=1e-4, atol=0)


def unevenness(block):
    """How far the sizes of a matrix's columns are apart, at the mean over the block's layers."""
    return torch.stack([matrix_of(layer).norm(dim=0).log().std() for layer in linear_layers(block).values()]).mean()


@pytest.mark.parametrize("by_row", [False, True])
@pytest.mark.parametrize("name", ["llama", "qwen2", "qwen3", "gpt2", "gpt_neox", "gemma2", "phi", "phi3", "cohere"])
@torch.no_grad()
def test_equalising_evens_the_weights_out_and_changes_no_output(name, by_row):
    model = random_model(name).eval()
    ids, block = torch.randint(3, len(helpers.make_tokenizer()), (2, 20)), find_blocks(model)[0]
    for layer in (layers := linear_layers(block)).values():
        matrix_of(layer).mul_(torch.randn(matrix_of(layer).shape[1]).mul(0.7).exp())
    expected, before = model(ids).logits, unevenness(block)

    def run():
        with watching([block]) as seen:
            model(ids[:1, :12].flip(1), use_cache=False)
        return seen[0].output[0]

    equalize(block, input_groups(layers.values(), run), run, model.config, by_row)
    torch.testing.assert_close(model(ids).logits, expected, atol=1e-4, rtol=1e-3)
    # In Phi and Cohere, one norm must serve both attention and the MLP.
    assert unevenness(block) < (0.95 if name in ("phi", "cohere") else 0.85) * before
