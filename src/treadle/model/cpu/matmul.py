"""Matrix products through the fastest library that this CPU has."""

from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor
from transformers.pytorch_utils import Conv1D

from treadle.hardware import onednn_product, prefers_onednn
from treadle.model.cpu import kernels
from treadle.model.cpu.few_rows import FLOAT_DTYPES, Matrix

ONEDNN = prefers_onednn(torch.device("cpu"))
FEW_ROWS = 128 if ONEDNN else 384  # treadle's kernel beats MKL up to about 512 rows, and oneDNN up to fewer
SMALL_MATRIX = 1 << 16  # with fewer weights, a matrix stays in the cache and the call costs more than the product
# This many multiplications take a tenth of the millisecond that oneDNN needs to prepare a new shape.
SMALL_PRODUCT = 1 << 22


def uses_onednn(x: Tensor) -> bool:
    return ONEDNN and x.is_cpu and x.dtype == torch.float32 and x.numel() > 0


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Multiply x [m, k] by the transpose of weight [n, k] with the fastest library. This is for use outside
    autograd. The weight may be held in a narrower type than `x`."""
    if takes_few_rows_kernel(x, weight):
        return Matrix(weight, bias).product(x)
    weight = weight.to(x.dtype)
    if not uses_onednn(x):
        return nn.functional.linear(x, weight, bias)
    if torch.compiler.is_compiling():
        return _opaque_onednn(x, weight, bias)
    is_small = x.numel() * len(weight) < SMALL_PRODUCT
    return (nn.functional.linear if is_small else onednn_product)(x, weight, bias)


def takes_few_rows_kernel(x: Tensor, weight: Tensor) -> bool:
    """Return whether this product suits treadle's fp32 CPU kernel for few rows and a large matrix, as in decoding."""
    if torch.compiler.is_compiling() or not (x.is_cpu and x.dtype is torch.float32 and weight.dtype in FLOAT_DTYPES):
        return False
    if isinstance(x, FakeTensor):  # as in a plan's trace
        return False
    suits = 0 < x.numel() <= FEW_ROWS * x.shape[-1] and weight.numel() >= SMALL_MATRIX and weight.is_contiguous()
    return suits and not torch.is_autocast_enabled("cpu") and kernels.library() is not None


def accumulate_product(total: Tensor, left: Tensor, right: Tensor, overwrite: bool) -> None:
    """Add left [m, k] times right [k, n] to the fp32 `total`, or with `overwrite` replace it. No intermediate result is
    held in fp16, where it could overflow."""
    beta = 0 if overwrite else 1
    if left.dtype == torch.float32 and not uses_onednn(left):
        total.addmm_(left, right, beta=beta)
    elif _cublas_sums_in_fp32(left):  # with no temporary
        torch.addmm(total, left, right, out_dtype=torch.float32, beta=beta, out=total)
    elif left.dtype == torch.float16:
        total.addmm_(left.float(), right.float(), beta=beta)
    else:
        (total.copy_ if overwrite else total.add_)(product(left, right.T))


def _cublas_sums_in_fp32(x: Tensor) -> bool:
    """Return whether cuBLAS can write this tensor's product in fp32. For bf16, torch's `out_dtype` needs Ampere or
    later."""
    if not x.is_cuda or torch.version.hip:
        return False
    return x.dtype == torch.float16 or torch.cuda.get_device_capability(x.device) >= (8, 0)


# torch 2.13's compiler fails on oneDNN's operator unless the weight is a constant.
_opaque_onednn = torch.library.custom_op("treadle::onednn_linear", onednn_product, mutates_args=())
_opaque_onednn.register_fake(lambda x, weight, bias: x.new_empty(x.shape[0], weight.shape[0]))


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    """Return an autocast context without the weight cache. Each weight is read once per pass, so the cache would only
    keep copies that activation checkpointing is meant to free."""
    return torch.autocast(device.type, dtype, enabled=dtype != torch.float32, cache_enabled=False)


def compute_dtype(x: Tensor) -> torch.dtype:
    """Return the dtype that autocast would give `x` in a matmul. Custom autograd functions must cast to it
    themselves."""
    return torch.get_autocast_dtype(x.device.type) if torch.is_autocast_enabled(x.device.type) else x.dtype


def plain_linears(root: nn.Module) -> set[Any]:
    """Return the ordinary linear layers under `root`, without subclasses that compute something else and without LoRA's
    own A and B."""
    return {module for name, module in root.named_modules() if is_plain_linear(module) and "lora_" not in name}


def is_plain_linear(module: nn.Module) -> bool:
    return type(module) in (nn.Linear, Conv1D, _FastestLinear, _FastestConv1D)


def use_fastest_linears(model: nn.Module) -> None:
    """Run fp32 linear layers through `product`. Only their class changes, so names and weights stay as they are."""
    for module in model.modules():
        if type(module) is nn.Linear:
            module.__class__ = _FastestLinear
        elif type(module) is Conv1D:
            module.__class__ = _FastestConv1D


class _Product(torch.autograd.Function):
    """A linear layer through `product`, with the backward pass that oneDNN's operator lacks."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return product(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        for_x, for_weight, for_bias = ctx.needs_input_grad
        return (
            product(grad, weight.T) if for_x else None,
            product(grad.T, x.T) if for_weight else None,
            grad.sum(0) if for_bias else None,
        )


def widened(weight: Tensor, x: Tensor) -> Tensor:
    """Return the weight, which may be held in 16 bits, as fp32 if `x` is multiplied in fp32."""
    return weight.float() if compute_dtype(x) is torch.float32 else weight


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if torch.is_grad_enabled() and not ONEDNN:
        return nn.functional.linear(x, widened(weight, x), bias)
    if not torch.is_grad_enabled() and takes_few_rows_kernel(x, weight):
        return Matrix(weight, bias).product(x)
    multiply = _Product.apply if torch.is_grad_enabled() else product
    return multiply(x.reshape(-1, x.shape[-1]), weight, bias).view(*x.shape[:-1], len(weight))


class _FastestLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return _linear(input, self.weight, self.bias)


class _FastestConv1D(Conv1D):
    def forward(self, x: Tensor) -> Tensor:
        return _linear(x, self.weight.T, self.bias)
