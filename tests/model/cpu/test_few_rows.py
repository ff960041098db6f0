"""The kernels of generation against products in fp64, for each type in which weights are held."""

import pytest
import torch
from torch import nn

from treadle.model.cpu import kernels
from treadle.model.cpu.few_rows import Matrix
from treadle.model.decoding.compact_weights import PackedTernary
from treadle.model.quantization import int8
from treadle.model.quantization.ternary.layers import make_ternary

pytestmark = pytest.mark.usefixtures("build")

SHAPES = [(1, 300, 257), (9, 77, 1001), (37, 513, 130), (128, 64, 1025), (200, 1024, 66)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_float_weights(shape, dtype):
    rows, inputs, outputs = shape
    torch.manual_seed(0)
    x, weight = torch.randn(rows, inputs + 3)[:, 3:], torch.randn(outputs, inputs).to(dtype)
    weight[0, :9] = 3e-6  # fp16 holds this as a subnormal number.
    product = Matrix(weight).product(x)
    torch.testing.assert_close(product, (x.double() @ weight.double().T).float(), atol=2e-4, rtol=0)
    assert Matrix(weight.float()).product(x[-1:]).equal(product[-1:]) and Matrix(weight).product(x[:2]).equal(
        product[:2]
    )
    for rank in (1, 6, 16):
        down, up, bias = torch.randn(rank, inputs) / 9, torch.randn(outputs, rank), torch.randn(outputs)
        expected = x.double() @ (weight + 0.5 * up @ down).double().T + bias
        adapted = Matrix(weight, bias, (down, up, 0.5))
        torch.testing.assert_close(adapted.product(x), expected.float(), atol=3e-4, rtol=0)
        assert adapted.product(x[-1:]).equal(adapted.product(x)[-1:])


@pytest.mark.parametrize("rows", [1, 2, 7, 40])
def test_int8_weights_give_the_product_of_training(rows, monkeypatch):
    torch.manual_seed(0)
    x, held = torch.randn(rows, 192), int8.quantized(torch.randn(128, 192))
    down, up, bias = torch.randn(4, 192), torch.randn(128, 4), torch.randn(128)
    product, adapted = int8.as_matrix(*held).product(x), int8.as_matrix(*held, bias, (down, up, 0.5)).product(x)
    assert product.equal(kernels.int8_product(x, *held, False))
    monkeypatch.setattr(kernels, "library", lambda: None)
    torch.testing.assert_close(adapted, int8.product(x, *held) + bias + 0.5 * x @ down.T @ up.T, atol=0.03, rtol=0)


@pytest.mark.parametrize("has_norm", [False, True])
@pytest.mark.parametrize("shape", SHAPES[:3], ids=str)
@torch.no_grad()
def test_packed_ternary_weights_give_the_product_of_training(shape, has_norm):
    rows, inputs, outputs = shape
    torch.manual_seed(0)
    x, layer = torch.randn(rows, inputs), nn.Linear(inputs, outputs)
    layer.log_scale = nn.Parameter(torch.randn(outputs) / 4)
    if has_norm:
        layer.rms_norm = nn.RMSNorm(inputs, 1e-8)
        layer.rms_norm.weight.uniform_(0.5, 2)
    packed = PackedTernary(layer, torch.float32)
    make_ternary(layer)
    torch.testing.assert_close(packed(x), layer(x), atol=1e-5, rtol=0)
    assert packed.weight.nbytes < layer.weight.nbytes / 9
