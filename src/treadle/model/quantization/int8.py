"""Frozen weights that are held and multiplied in int8, in both the forward and the backward pass.

A matrix is stored as diag(lengths) · H · diag(steps) · Q · H, where Q has 7-bit integers and H is a block-wise Hadamard
rotation. H spreads out the outliers of an activation or its gradient, which would otherwise set the quantisation step.
Each token has its own scale and the sums are exact, so neither the micro-batch nor the device changes a product.
"""

import time
from collections import Counter
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor

from treadle.hardware import has_int8, integer_product
from treadle.model.cpu import kernels
from treadle.model.cpu.few_rows import LowRank, Matrix
from treadle.model.cpu.matmul import compute_dtype
from treadle.model.cpu.matmul import product as float_product
from treadle.model.loading.ternary_layout import matrix_of
from treadle.model.loading.weights import kind_of
from treadle.model.quantization.quantizable import quantizable_linears, warn_of_bypassed

BLOCK = 64
WEIGHT_LEVELS = 63  # AVX2 adds two products in 16 bits, which 8-bit weights would overflow
SMALLEST_RANGE = 1e-30
FEWEST_CUDA_ROWS = 17
MOST_ERROR = 0.05  # the relative error allowed in a product, which is three times what rounding gives
TIMINGS = 5
FEW_ROWS = 32  # On a CPU, no more tokens than this do not repay packing the weights.


def int8_layers(model: nn.Module, idle: Collection[str]) -> tuple[list[nn.Module], Counter[str]]:
    """Return the layers that can be held in int8, and counts of those that can't, as `quantizable_linears` does. `idle`
    holds the kinds of layer that the model never calls, though it may read their weights."""
    kinds = {module: kind_of(name).replace(".base_layer", "") for name, module in model.named_modules()}

    def objection(layer: Any) -> str | None:
        return "it trains" if layer.weight.requires_grad else "it is never called" if kinds[layer] in idle else None

    return quantizable_linears(model, "train.int8", BLOCK, objection)


def quantizer(model: nn.Module, idle: Collection[str], dtype: torch.dtype, device: torch.device) -> Callable:
    """Return a function that quantises the frozen layers among a block's modules as they are loaded."""
    layers, bypassed = int8_layers(model, idle)
    warn_of_bypassed("train.int8", bypassed)

    def quantize(modules: list[nn.Module]) -> None:
        for layer in filter(set(layers).__contains__, modules):
            _quantize(layer, dtype, device)

    return quantize


def is_fast(device: torch.device) -> bool:
    """Return whether this device has a fast int8 matmul, either torch's or treadle's own."""
    return has_int8(device) or (device.type == "cpu" and kernels.has_int8_product())


def product_error(device: torch.device) -> float:
    """Return the relative error of the int8 product on this device, for the worse of the forward and backward
    passes."""
    weight, x = torch.randn(2, 256, 256, generator=torch.Generator().manual_seed(0))
    held, pairs = quantized(weight.to(device)), ((False, x @ weight.T), (True, x @ weight))
    errors = [(product(x.to(device), *held, backward).cpu() - exact).norm() / exact.norm() for backward, exact in pairs]
    return float(torch.stack(errors).max())


def speedup(device: torch.device, dtype: torch.dtype) -> float:
    """Measure how many times faster a frozen layer's forward and backward passes are in int8 than in `dtype`."""
    tokens, width = (512, 1024) if device.type == "cpu" else (4096, 4096)
    generator = torch.Generator().manual_seed(0)
    x, weight = (torch.randn(rows, width, generator=generator).to(device, dtype) for rows in (tokens, width))
    held = quantized(weight)

    def seconds(both_passes: Callable[[], Tensor]) -> float:
        started = time.perf_counter()
        both_passes()[0, 0].item()  # This waits for the device.
        return time.perf_counter() - started

    in_float, in_int8 = [], []
    for _ in range(TIMINGS):  # They take turns, so that other work on the machine slows both alike.
        in_float.append(seconds(lambda: float_product(float_product(x, weight), weight.T)))
        in_int8.append(seconds(lambda: product(product(x, *held), *held, backward=True)))
    return min(in_float) / min(in_int8)


def quantized(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Quantise a matrix. Return the integers Q as [out, in], and the lengths and steps stacked as [2, out]."""
    weight = weight.float()
    lengths = weight.norm(dim=1, keepdim=True)
    rotated = _rotated(_rotated((weight / lengths.clamp(min=SMALLEST_RANGE)).T).T)
    steps = rotated.abs().amax(1, keepdim=True).clamp(min=SMALLEST_RANGE) / WEIGHT_LEVELS
    return (rotated / steps).round().to(torch.int8).contiguous(), torch.stack([lengths[:, 0], steps[:, 0]])


def product(x: Tensor, stored: Tensor, scales: Tensor, backward: bool = False) -> Tensor:
    """Multiply x [tokens, in] by the quantised matrix's transpose or, with `backward`, x [tokens, out] by the
    matrix."""
    if x.is_cpu and x.dtype in kernels.DTYPES and _has_kernels():
        return (_opaque_kernels if torch.compiler.is_compiling() else _by_kernels)(x, stored, scales, backward)
    weight, (lengths, steps) = stored.view(torch.int8), scales
    with torch.autocast(x.device.type, enabled=False):
        rotated = _rotated(x * lengths) * steps if backward else _rotated(x.float())
        level_size = rotated.abs().amax(1, keepdim=True).clamp(min=SMALLEST_RANGE) / 127
        levels = (rotated / level_size).round().to(torch.int8)
        if x.is_cuda and len(x) < FEWEST_CUDA_ROWS:
            levels = nn.functional.pad(levels, (0, 0, 0, FEWEST_CUDA_ROWS - len(x)))
        # cuBLAS has its fast int8 kernels only for a second matrix that is laid out by columns.
        sums = integer_product(levels, (weight.T.contiguous() if backward else weight).T)[: len(x)] * level_size
        return (_rotated(sums) if backward else _rotated(sums * steps) * lengths).to(x.dtype)


@torch.compiler.assume_constant_result
def _has_kernels() -> bool:
    return kernels.library() is not None


def _by_kernels(x: Tensor, stored: Tensor, scales: Tensor, backward: bool) -> Tensor:
    if len(x) <= FEW_ROWS and not backward and not isinstance(x, FakeTensor):
        return as_matrix(stored, scales).product(x).to(x.dtype)
    return kernels.int8_product(x, stored.view(torch.int8), scales, backward)


def as_matrix(stored: Tensor, scales: Tensor, bias: Tensor | None = None, lora: LowRank | None = None) -> Matrix:
    """Return a quantised matrix in the form that the CPU's kernels for generation take."""
    lengths, steps = scales
    return Matrix(stored.view(torch.int8), bias, lora, scales=(steps, lengths))


_opaque_kernels = torch.library.custom_op("treadle::int8_product", _by_kernels, mutates_args=())
_opaque_kernels.register_fake(
    lambda x, stored, scales, backward: x.new_empty(
        x.shape[0], stored.shape[1] * stored.dtype.itemsize if backward else stored.shape[0]
    )
)


def _rotated(x: Tensor) -> Tensor:
    """Apply the block-wise Hadamard rotation along the last dimension. The rotation is its own inverse."""
    index = torch.arange(BLOCK, device=x.device)
    common = index[:, None] & index
    for shift in (4, 2, 1):  # This leaves the parity of the bits in the lowest one.
        common = common ^ (common >> shift)
    return (x.reshape(-1, BLOCK) @ ((1 - 2 * (common & 1)) / BLOCK**0.5).to(x.dtype)).view(x.shape)


def _quantize(layer: Any, dtype: torch.dtype, device: torch.device) -> None:
    """Convert a linear layer to int8 in place. So that no backend casts them, the bytes are viewed as the compute dtype
    and the scales are not registered as a buffer. The scales stay unsharded on every rank."""
    stored, layer.int8_scales = quantized(matrix_of(layer).detach().to(device))
    layer.__class__, layer.weight = Int8Linear, nn.Parameter(stored.view(dtype), requires_grad=False)
    layer.out_features, layer.in_features = stored.shape


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, stored: Tensor, scales: Tensor) -> Tensor:
        ctx.save_for_backward(stored, scales)
        return product(x, stored, scales)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        stored, scales = ctx.saved_tensors
        return product(grad, stored, scales, backward=True), None, None


class Int8Linear(nn.Linear):
    int8_scales: Tensor

    def forward(self, input: Tensor) -> Tensor:
        flat = input.reshape(-1, input.shape[-1]).to(compute_dtype(input))
        result = _Product.apply(flat, self.weight, self.int8_scales).view(*input.shape[:-1], self.out_features)
        return result if self.bias is None else result + self.bias.to(result.dtype)
