"""A model's predictions for a batch's targets, in the forms that an objective can ask for."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol, TypeVar

from torch import Tensor, nn

from treadle.model.heads.chunked_loss import ChunkedHead, ChunkLoss, cross_entropy
from treadle.model.heads.scores import in_fp32
from treadle.model.shared_prefix import Repeats

T = TypeVar("T")


class Predictions(Protocol):
    """The interface through which an objective reads losses, log-probabilities or logits from a forward pass."""

    @property
    def targets(self) -> Tensor:
        """The target ids, in the order of the rows of logits. Under context parallelism they are this rank's share."""

    def cross_entropy(self) -> Tensor:
        """Return the cross-entropy summed over the targets. It equals `-logprobs().sum()`, but takes at most three
        quarters as much work in the output head."""

    def logprobs(self) -> Tensor:
        """Return the log-probability of each target."""

    def scores(self) -> Tensor:
        """Return a score head's outputs at each target, as [targets, outputs] in fp32."""

    def at(self, temperature: float) -> "Predictions":
        """Return the predictions with the logits divided by a sampling temperature."""

    def summed(self, loss: ChunkLoss) -> Sequence[Tensor]:
        """Return the terms of a loss that needs the logits of the whole vocabulary, each summed over the targets."""

    def with_logits(self, use: Callable[[Callable[[slice], Tensor]], T]) -> T:
        """Call `use` with a function that returns the logits for a slice of the targets, and return its result. That
        function is valid only during the call, because a sharded head is gathered only then."""


@dataclass(frozen=True)
class ChunkedPredictions:
    """The fast path's predictions. They hold the hidden states, and run the output head in chunks when asked."""

    head: nn.Module
    chunked: ChunkedHead
    hidden: Tensor  # [targets, size]
    targets: Tensor
    repeats: Repeats | None = None

    def cross_entropy(self) -> Tensor:
        return self.summed(cross_entropy(self.targets))[0]

    def logprobs(self) -> Tensor:
        if not self.repeats:
            return self.head(self.hidden, partial(self.chunked.logprobs, self.targets))
        hidden, targets = (each.index_select(0, self.repeats.distinct) for each in (self.hidden, self.targets))
        return self.head(hidden, partial(self.chunked.logprobs, targets)).index_select(0, self.repeats.source)

    def scores(self) -> Tensor:
        return self.head(self.hidden, in_fp32)

    def at(self, temperature: float) -> "ChunkedPredictions":
        scale, cap = self.chunked.scale / temperature, self.chunked.softcap and self.chunked.softcap / temperature
        return replace(self, chunked=replace(self.chunked, scale=scale, softcap=cap))

    def summed(self, loss: ChunkLoss) -> Sequence[Tensor]:
        return self.head(self.hidden, partial(self.chunked.summed, loss))

    def with_logits(self, use: Callable) -> Any:
        return self.head(self.hidden, lambda *operands: use(partial(self.chunked.logits, *operands)))


@dataclass(frozen=True)
class LogitPredictions:
    """Predictions that hold the logits of a model's own forward pass, and use torch's own losses and autograd. The
    self-check takes them as its reference."""

    logits: Tensor  # [targets, vocabulary], in fp32
    targets: Tensor

    def cross_entropy(self) -> Tensor:
        return nn.functional.cross_entropy(self.logits, self.targets, reduction="sum")

    def logprobs(self) -> Tensor:
        return -nn.functional.cross_entropy(self.logits, self.targets, reduction="none")

    def scores(self) -> Tensor:
        return self.logits

    def at(self, temperature: float) -> "LogitPredictions":
        return self if temperature == 1 else replace(self, logits=self.logits / temperature)

    def summed(self, loss: ChunkLoss) -> Sequence[Tensor]:
        return loss.function(self.logits, False, *loss.operands(slice(None)))[0].sum(0).unbind()

    def with_logits(self, use: Callable) -> Any:
        return use(self.logits.__getitem__)
