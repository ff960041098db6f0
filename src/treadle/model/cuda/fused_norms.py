"""Running Llama's RMSNorm as one kernel during generation on a GPU, in any architecture with the same code for it.

Written out, a norm is eight kernels, and norms are then a third or more of the kernels that add a token. Those are so
small that their number decides the time. Training needs none of this, because the compiler fuses its norms.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from treadle.model.cpu.fused_layers import has_same_forward


def fusable_norms(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if has_same_forward(module, LlamaRMSNorm)]


@contextmanager
def fused(norms: list[nn.Module]) -> Iterator[None]:
    """Run these norms through torch's fused kernel during the `with` block, in place of their own `forward`."""
    before = [norm.forward for norm in norms]
    try:
        for norm in norms:
            vars(norm)["forward"] = MethodType(_norm, norm)
        yield
    finally:
        for norm, forward in zip(norms, before, strict=True):
            vars(norm)["forward"] = forward


def _norm(norm: Any, x: Tensor) -> Tensor:
    weight, size = norm.weight, x.shape[-1:]
    with torch.autocast(x.device.type, enabled=False):  # Later versions of torch would cast to fp32 and back.
        if (weight.dtype, weight.shape) == (x.dtype, size):
            return nn.functional.rms_norm(x, size, weight, norm.variance_epsilon)
        return weight * nn.functional.rms_norm(x, size, None, norm.variance_epsilon)
