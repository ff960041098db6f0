"""The head and its loss together, in chunks, so that the logits of a whole batch never exist."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from treadle.model.cpu import kernels
from treadle.model.matmul import accumulate_product, compute_dtype, product

CHUNK_LOGITS = {"cpu": 1 << 24, "cuda": 1 << 28, "mps": 1 << 25}
MIN_CHUNK_ROWS = 128  # with fewer, reading the head's weights costs more than multiplying by them


def chunk_rows(device: str, vocabulary: int, hidden: int, head_trains: bool, training: bool = True) -> int:
    # Each chunk adds to the head's whole gradient, which on a CPU takes as long as multiplying 200 rows.
    fewest = min(2 * hidden, 1024) if head_trains and device == "cpu" else 0
    # Evaluation is not compiled, so on a GPU a logit takes it four times the memory.
    logits = CHUNK_LOGITS[device] // (4 if device == "cuda" and not training else 1)
    return max(MIN_CHUNK_ROWS, fewest, logits // vocabulary)


class Head(nn.Linear):
    """Runs a loss as the head's own forward pass, which is when a sharding backend gathers its weights."""

    def forward(self, input: Tensor, loss: Callable[[Tensor, Tensor, Tensor | None], Any] | None = None) -> Any:
        return loss(input, self.weight, self.bias) if loss else super().forward(input)


class SoftTargets(NamedTuple):
    """A teacher's part in the loss."""

    scores: Callable[[slice], Tensor]  # its final logits for a range of the batch's targets
    weight: float
    temperature: float


def scores_of(logits: Tensor, scale: float, softcap: float | None) -> Tensor:
    scores = logits.float() if scale == 1 else logits.float() * scale
    return torch.tanh(scores / softcap) * softcap if softcap else scores


def divergence_from(teacher: Tensor, scores: Tensor, temperature: float) -> tuple[Tensor, Tensor, Tensor]:
    """τ² KL(teacher ‖ student), summed; the teacher's probabilities; and the student's log-probabilities.

    Two models of one tokenizer can differ in their spare rows, to which the teacher is taken to give nothing.
    """
    width = scores.shape[1]
    if teacher.shape[1] != width:
        teacher = nn.functional.pad(teacher.float(), (0, width - teacher.shape[1]), value=-1e30)
    log_wanted, log_given = (
        (values if temperature == 1 else values / temperature).log_softmax(-1) for values in (teacher.float(), scores)
    )
    wanted = log_wanted.exp()
    return temperature**2 * (wanted * (log_wanted - log_given)).sum(), wanted, log_given


def chunk_loss(
    logits: Tensor,
    targets: Tensor,
    scale: float,
    softcap: float | None,
    with_gradient: bool,
    soft: tuple[Tensor, float, float] | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The summed cross-entropy, and its gradient with respect to the raw logits.

    With a teacher's scores, weight and temperature: that and the summed divergence, and the gradient of their mix.
    """
    scores = scores_of(logits, scale, softcap)
    log_probabilities = scores.log_softmax(-1)
    chosen = log_probabilities.gather(1, targets[:, None])
    value = -chosen.sum()
    if soft:
        teacher, weight, temperature = soft
        divergence, wanted, log_given = divergence_from(teacher, scores, temperature)
        value = torch.stack([value, divergence])
    if not with_gradient:
        return value, None
    if torch.compiler.is_compiling():  # a scatter would end the fusion, and put the chunk in memory in fp32
        is_target = torch.arange(logits.shape[1], device=logits.device) == targets[:, None]
        gradient = torch.where(is_target, chosen.expm1(), log_probabilities.exp())
    else:
        gradient = log_probabilities.exp_().scatter_(1, targets[:, None], chosen.expm1())
    if soft:
        gradient = gradient.mul_(1 - weight).add_(log_given.exp_().sub_(wanted), alpha=weight * temperature)
    if softcap:
        gradient *= 1 - (scores / softcap).square()
    return value, (gradient if scale == 1 else gradient * scale).to(logits.dtype)


@dataclass
class CrossEntropy:
    scale: float
    softcap: float | None
    chunk: Callable[..., tuple[Tensor, Any]] = chunk_loss  # replaced by its compiled form
    most_rows: int | None = None  # in a chunk; by default, what suits the device

    @classmethod
    def of(cls, config: Any) -> "CrossEntropy":
        """What the usual keys say happens to the logits. The self-check catches a model that does otherwise."""
        scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        return cls(scale, getattr(config, "final_logit_softcapping", None))

    def __call__(
        self, targets: Tensor, hidden: Tensor, weight: Tensor, bias: Tensor | None, soft: SoftTargets | None = None
    ) -> Any:
        """The summed loss. With `soft`, the mixed loss and its two terms, of which only the first has a gradient."""
        mixed, terms = _HeadLoss.apply(hidden, weight, bias, targets, self, soft, torch.is_grad_enabled())
        return (mixed, *terms) if soft else mixed

    def of_chunk(
        self, logits: Tensor, targets: Tensor, with_gradient: bool, soft: tuple[Tensor, float, float] | None
    ) -> tuple[Tensor, Any]:
        teacher = soft[0] if soft else logits
        if not self.softcap and teacher.shape == logits.shape and kernels.can_take(logits, teacher):
            return kernels.cross_entropy(logits, targets, self.scale, with_gradient, soft)
        return self.chunk(logits, targets, self.scale, self.softcap, with_gradient, soft)

    def scores(self, hidden: Tensor, weight: Tensor, bias: Tensor | None, rows: slice) -> Tensor:
        """What a teacher gives for one chunk."""
        dtype = compute_dtype(hidden)
        logits = product(hidden[rows].to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype))
        return logits if self.scale == 1 and not self.softcap else scores_of(logits, self.scale, self.softcap)


class _HeadLoss(torch.autograd.Function):
    """Finds each chunk's gradient while its logits are at hand, which spares computing them again."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Any,
        targets: Tensor,
        loss: CrossEntropy,
        soft: SoftTargets | None,
        training: bool,
    ) -> tuple[Tensor, Tensor]:
        needed = [training and flag for flag in ctx.needs_input_grad[:3]]
        allocate = torch.empty_like if len(hidden) else torch.zeros_like  # the first chunk overwrites them
        grads: list[Any] = [
            allocate(tensor, dtype=torch.float32) if flag else None
            for tensor, flag in zip((hidden, weight, bias), needed, strict=True)
        ]
        ctx.grads = grad_hidden, grad_weight, grad_bias = grads
        dtype = compute_dtype(hidden)
        hidden, weight, bias = hidden.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
        terms = hidden.new_zeros(2 if soft else 1, dtype=torch.float32)
        most_rows = loss.most_rows or chunk_rows(hidden.device.type, len(weight), weight.shape[1], needed[1], training)
        chunks = -(-len(hidden) // most_rows)
        for number in range(chunks):
            rows = slice(len(hidden) * number // chunks, len(hidden) * (number + 1) // chunks)
            teaching = (soft.scores(rows), soft.weight, soft.temperature) if soft else None
            value, grad = loss.of_chunk(product(hidden[rows], weight, bias), targets[rows], any(needed), teaching)
            terms += value
            if grad_hidden is not None:
                grad_hidden[rows] = product(grad, weight.T)
            if grad_weight is not None:
                accumulate_product(grad_weight, grad.T, hidden[rows], overwrite=not number)
            if grad_bias is not None:
                (grad_bias.add_ if number else grad_bias.copy_)(grad.sum(0, dtype=torch.float32))
            del grad, teaching  # or they would live on beside the next chunk's
        ctx.mark_non_differentiable(terms)
        return terms[0].lerp(terms[1], soft.weight) if soft else terms.sum(), terms

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, unused: Tensor) -> tuple[Tensor | None, ...]:
        grads, ctx.grads = ctx.grads, None  # released, so that autograd can keep them without a copy
        return *(None if grad is None else grad.mul_(upstream) for grad in grads), None, None, None, None
