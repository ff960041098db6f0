"""The output head fused with its loss and computed in chunks of targets, so that a whole batch's logits never exist."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from treadle.model.cpu import kernels
from treadle.model.cpu.matmul import accumulate_product, compute_dtype, product, widened

CHUNK_LOGITS = {"cpu": 1 << 24, "cuda": 1 << 28, "mps": 1 << 25}
MIN_CHUNK_ROWS = 128  # with fewer, reading the head's weights costs more than multiplying by them


def chunk_rows(device: str, vocabulary: int, hidden: int, head_trains: bool, training: bool = True) -> int:
    """Return the most targets whose logits are computed in one chunk."""
    # Each chunk adds to the head's whole gradient, which on a CPU takes as long as multiplying 200 rows.
    fewest = min(2 * hidden, 1024) if head_trains and device == "cpu" else 0
    # Evaluation is not compiled, so on a GPU it needs four times the memory for each logit.
    logits = CHUNK_LOGITS[device] // (4 if device == "cuda" and not training else 1)
    return max(MIN_CHUNK_ROWS, fewest, logits // vocabulary)


class Head(nn.Linear):
    """An output head that can run a loss inside its forward pass, which is when a sharding backend gathers its
    weights."""

    def forward(self, input: Tensor, loss: Callable[[Tensor, Tensor, Tensor | None], Any] | None = None) -> Any:
        rows: Any = getattr(self, "token_adapter", None)  # the trained rows of `lora.train_tokens`
        weight = rows(self.weight) if rows else self.weight
        if loss:
            return loss(input, weight, self.bias)
        return nn.functional.linear(input, widened(weight, input), self.bias)


class ChunkLoss(NamedTuple):
    """A loss that computes its own gradient while a chunk's logits are in memory, so they need not be recomputed."""

    function: Callable[..., tuple[Tensor, Any]]  # with a signature like that of `cross_entropy_chunk`
    operands: Callable[[slice], tuple]  # the function's last arguments, for a range of the batch's targets
    terms: int = 1  # the number of values per target: the first is the loss, and the others are only reported
    kernel: Callable[..., tuple[Tensor, Any]] | None = None  # a CPU kernel for it, which takes raw logits and a scale


def cross_entropy_chunk(logits: Tensor, with_gradient: bool, targets: Tensor) -> tuple[Tensor, Any]:
    """Return each target's loss as [rows, 1] and, if asked, the gradient of their sum with respect to the fp32
    logits."""
    logprobs = logits.log_softmax(-1)
    chosen = logprobs.gather(1, targets[:, None])
    if not with_gradient:
        return -chosen, None
    if torch.compiler.is_compiling():  # a scatter would end the fusion, and put the chunk in memory in fp32
        is_target = torch.arange(logits.shape[1], device=logits.device) == targets[:, None]
        return -chosen, torch.where(is_target, chosen.expm1(), logprobs.exp())
    return -chosen, logprobs.exp_().scatter_(1, targets[:, None], chosen.expm1())


def cross_entropy(targets: Tensor) -> ChunkLoss:
    return ChunkLoss(cross_entropy_chunk, lambda rows: (targets[rows],), kernel=kernels.cross_entropy)


def final_logits(raw: Tensor, scale: float, softcap: float | None) -> Tensor:
    """Return the head's raw output in fp32, after the architecture's logit scale and soft cap."""
    logits = raw.float() if scale == 1 else raw.float() * scale
    return torch.tanh(logits / softcap) * softcap if softcap else logits


def chunk_loss(
    function: Callable,
    raw: Tensor,
    padding: int,
    scale: float,
    softcap: float | None,
    with_gradient: bool,
    *operands: Any,
) -> tuple[Tensor, Any]:
    """Apply a `ChunkLoss`'s function to raw logits, and return its values and its gradient with respect to the raw
    logits. The last `padding` columns of `raw` belong to no token."""
    logits = final_logits(raw[:, :-padding] if padding else raw, scale, softcap)
    values, gradient = function(logits, with_gradient, *operands)
    if not with_gradient:
        return values, None
    if softcap:
        gradient *= 1 - (logits / softcap).square()
    gradient = (gradient if scale == 1 else gradient * scale).to(raw.dtype)
    return values, nn.functional.pad(gradient, (0, padding)) if padding else gradient


def vocabulary_padding(vocabulary: int, device: str) -> int:
    """Return how many rows of zeros are added to the head's weight for its matmuls.

    cuBLAS's fast kernels need each row of logits to begin at a multiple of 16 bytes. The model itself keeps its size,
    so the padding takes no probability and is never sampled.
    """
    return -vocabulary % 64 if device == "cuda" and vocabulary % 8 else 0


def _padded(tensor: Tensor, rows: int, dtype: torch.dtype) -> Tensor:
    if not rows:
        return tensor.to(dtype)
    result = tensor.new_empty(len(tensor) + rows, *tensor.shape[1:], dtype=dtype)
    result[:-rows], result[-rows:] = tensor, 0
    return result


@dataclass
class ChunkedHead:
    """The computation from hidden states to logits and losses, in chunks of targets. The `hidden`, `weight` and `bias`
    that its methods take are supplied by a `Head`."""

    scale: float
    softcap: float | None
    chunk: Callable[..., tuple[Tensor, Any]] = chunk_loss  # `Compile` replaces this with its compiled form
    most_rows: int | None = None  # the most targets in a chunk; by default, what suits the device

    @classmethod
    def of(cls, config: Any) -> "ChunkedHead":
        """Build a head with the logit scale and soft cap that the configuration's usual keys give. The self-check
        catches a model that treats its logits in some other way."""
        scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        return cls(scale, getattr(config, "final_logit_softcapping", None))

    def summed(self, loss: ChunkLoss, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Sequence[Tensor]:
        """Return each of the loss's terms, summed over the targets. Only the first sum has a gradient."""
        total, others = _HeadLoss.apply(hidden, weight, bias, self, loss, torch.is_grad_enabled())
        return total, *others

    def logprobs(self, targets: Tensor, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return _Logprobs.apply(hidden, weight, bias, self, cross_entropy(targets), torch.is_grad_enabled())

    def logits(self, hidden: Tensor, weight: Tensor, bias: Tensor | None, rows: slice) -> Tensor:
        dtype = compute_dtype(hidden)
        raw = product(hidden[rows].to(dtype), weight, None if bias is None else bias.to(dtype))
        return raw if self.scale == 1 and not self.softcap else final_logits(raw, self.scale, self.softcap)

    def by_chunks(
        self,
        loss: ChunkLoss,
        tensors: Sequence[Any],
        dtype: torch.dtype,
        training: bool,
        needed: Sequence[bool] = (False, False, False),
        factors: Tensor | None = None,
    ) -> tuple[Tensor, list[Any]]:
        """Return the loss's terms for each target, and its gradients with respect to `tensors`.

        `tensors` are the hidden states, the weight and the bias, and a gradient is None unless it is `needed`.
        `factors` weight the targets in the gradients.
        """
        allocate = torch.empty_like if len(tensors[0]) else torch.zeros_like  # the first chunk overwrites them
        vocabulary = len(tensors[1])
        padding = vocabulary_padding(vocabulary, tensors[0].device.type)
        hidden, weight = tensors[0].to(dtype), _padded(tensors[1], padding, dtype)
        bias = None if tensors[2] is None else _padded(tensors[2], padding, dtype)
        held: list[Any] = [hidden, weight, bias]
        grads: list[Any] = [
            allocate(tensor, dtype=torch.float32) if flag else None for tensor, flag in zip(held, needed, strict=True)
        ]
        grad_hidden, grad_weight, grad_bias = grads
        values = hidden.new_empty(len(hidden), loss.terms, dtype=torch.float32)
        most_rows = self.most_rows or chunk_rows(hidden.device.type, len(weight), weight.shape[1], needed[1], training)
        chunks = -(-len(hidden) // most_rows)
        for number in range(chunks):
            rows = slice(len(hidden) * number // chunks, len(hidden) * (number + 1) // chunks)
            operands = loss.operands(rows)
            values[rows], grad = self._of_chunk(
                loss, product(hidden[rows], weight, bias), padding, any(needed), operands
            )
            if factors is not None:
                grad *= factors[rows, None]
            if grad_hidden is not None:
                grad_hidden[rows] = product(grad, weight.T)
            if grad_weight is not None:
                accumulate_product(grad_weight, grad.T, hidden[rows], overwrite=not number)
            if grad_bias is not None:
                (grad_bias.add_ if number else grad_bias.copy_)(grad.sum(0, dtype=torch.float32))
            del grad, operands  # Otherwise they would stay in memory beside the next chunk's.
        return values, [
            grad_hidden,
            *(each if each is None else each[:vocabulary] for each in grads[1:]),
        ] if padding else grads

    def _of_chunk(
        self, loss: ChunkLoss, raw: Tensor, padding: int, with_gradient: bool, operands: tuple
    ) -> tuple[Tensor, Any]:
        matrices = [raw, *(each for each in operands if isinstance(each, Tensor) and each.ndim == 2)]
        is_plain = not (self.softcap or padding) and all(matrix.shape == raw.shape for matrix in matrices)
        if loss.kernel and is_plain and kernels.can_take(*matrices):
            return loss.kernel(raw, self.scale, with_gradient, *operands)
        return self.chunk(loss.function, raw, padding, self.scale, self.softcap, with_gradient, *operands)


class _HeadLoss(torch.autograd.Function):
    """A loss summed over the targets, whose gradients are computed during the forward pass."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Any, head: ChunkedHead, loss: ChunkLoss, training: bool
    ) -> tuple[Tensor, Tensor]:
        needed = [training and flag for flag in ctx.needs_input_grad[:3]]
        values, ctx.grads = head.by_chunks(loss, (hidden, weight, bias), compute_dtype(hidden), training, needed)
        ctx.mark_non_differentiable(others := values[:, 1:].sum(0))
        return values[:, 0].sum(), others

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, unused: Tensor) -> tuple[Tensor | None, ...]:
        grads, ctx.grads = ctx.grads, None  # released, so that autograd can keep them without a copy
        return *(None if grad is None else grad.mul_(upstream) for grad in grads), None, None, None


class _Logprobs(torch.autograd.Function):
    """The log-probability of each target, whose weight in the loss is known only in the backward pass.

    The gradient of a hidden state can be computed early and weighted later. The head's gradient is a sum over targets,
    so if the head trains, the backward pass computes the logits again.
    """

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Any, head: ChunkedHead, loss: ChunkLoss, training: bool
    ) -> Tensor:
        ctx.head, ctx.loss, ctx.dtype = head, loss, compute_dtype(hidden)
        ctx.is_early = training and tuple(ctx.needs_input_grad[:3]) == (True, False, False)
        values, grads = head.by_chunks(loss, (hidden, weight, bias), ctx.dtype, training, (ctx.is_early, False, False))
        ctx.save_for_backward(*grads[:1] if ctx.is_early else (hidden, weight, bias))
        return -values[:, 0]

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.is_early:
            return ctx.saved_tensors[0] * -upstream[:, None], None, None, None, None, None
        _, grads = ctx.head.by_chunks(ctx.loss, ctx.saved_tensors, ctx.dtype, True, ctx.needs_input_grad[:3], -upstream)
        return *grads, None, None, None
