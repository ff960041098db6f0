"""The head and its cross-entropy together, in chunks, so that the logits of a whole batch never exist."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from treadle.model.matmul import compute_dtype, product, uses_onednn

CHUNK_LOGITS = {"cpu": 1 << 24, "cuda": 1 << 28, "mps": 1 << 25}
MIN_CHUNK_ROWS = 128  # with fewer, reading the head's weights costs more than multiplying by them


class Head(nn.Linear):
    """Runs a loss as the head's own forward pass, which is when a sharding backend gathers its weights."""

    def forward(self, input: Tensor, loss: Callable[[Tensor, Tensor, Tensor | None], Tensor] | None = None) -> Tensor:
        return loss(input, self.weight, self.bias) if loss else super().forward(input)


def chunk_loss(
    logits: Tensor, targets: Tensor, scale: float, softcap: float | None, with_gradient: bool
) -> tuple[Tensor, Tensor | None]:
    """The summed cross-entropy, and its gradient with respect to the raw logits."""
    scores = logits.float() if scale == 1 else logits.float() * scale
    if softcap:
        squashed = torch.tanh(scores / softcap)
        scores = squashed * softcap
    log_probabilities = scores.log_softmax(-1)
    chosen = log_probabilities.gather(1, targets[:, None])
    if not with_gradient:
        return -chosen.sum(), None
    gradient = log_probabilities.exp_().scatter_(1, targets[:, None], chosen.expm1())
    if softcap:
        gradient *= 1 - squashed.square()
    return -chosen.sum(), (gradient if scale == 1 else gradient * scale).to(logits.dtype)


@dataclass
class CrossEntropy:
    scale: float
    softcap: float | None
    chunk: Callable[..., tuple[Tensor, Any]] = chunk_loss  # replaced by its compiled form

    @classmethod
    def of(cls, config: Any) -> "CrossEntropy":
        """What the usual keys say happens to the logits. The self-check catches a model that does otherwise."""
        scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        return cls(scale, getattr(config, "final_logit_softcapping", None))

    def __call__(self, targets: Tensor, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return _HeadLoss.apply(hidden, weight, bias, targets, self, torch.is_grad_enabled())


class _HeadLoss(torch.autograd.Function):
    """Finds each chunk's gradient while its logits are at hand, which spares computing them again."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Any, targets: Tensor, loss: CrossEntropy, training: bool
    ) -> Tensor:
        needed = [training and flag for flag in ctx.needs_input_grad[:3]]
        grads: list[Any] = [
            torch.zeros_like(tensor, dtype=torch.float32) if flag else None
            for tensor, flag in zip((hidden, weight, bias), needed, strict=True)
        ]
        ctx.grads = grad_hidden, grad_weight, grad_bias = grads
        dtype = compute_dtype(hidden)
        hidden, weight, bias = hidden.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
        total = hidden.new_zeros((), dtype=torch.float32)
        most = max(MIN_CHUNK_ROWS, CHUNK_LOGITS[hidden.device.type] // len(weight))
        chunks = -(-len(hidden) // most)
        for number in range(chunks):
            rows = slice(len(hidden) * number // chunks, len(hidden) * (number + 1) // chunks)
            value, grad = loss.chunk(
                product(hidden[rows], weight, bias), targets[rows], loss.scale, loss.softcap, any(needed)
            )
            total += value
            if grad_hidden is not None:
                grad_hidden[rows] = product(grad, weight.T)
            if grad_weight is not None and dtype == torch.float32 and not uses_onednn(grad):
                grad_weight.addmm_(grad.T, hidden[rows])
            elif grad_weight is not None:
                grad_weight += product(grad.T, hidden[rows].T)
            if grad_bias is not None:
                grad_bias += grad.sum(0, dtype=torch.float32)
        return total

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        grads, ctx.grads = ctx.grads, None  # released, so that autograd can keep them without a copy
        return *(None if grad is None else grad.mul_(upstream) for grad in grads), None, None, None
