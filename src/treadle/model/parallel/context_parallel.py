"""Context parallelism: several ranks share a micro-batch, and each computes some of its tokens.

Every example is cut into twice as many pieces as there are ranks. Each rank takes an early piece and the matching late
one (zigzag), so that all have the same work in causal attention. Attention all-gathers the keys and values, which suits
any number of heads. The predictions are joined again, so an objective sees the whole batch and has the same value on
every rank, while its gradient flows only into the rank's own tokens.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from treadle.model.heads.chunked_loss import ChunkLoss
from treadle.model.heads.predictions import ChunkedPredictions
from treadle.model.shared_prefix import Sharing
from treadle.types import Batch, to_device


class Split(NamedTuple):
    """One rank's part of a micro-batch. It is padded at its end, so that every rank has the same number of tokens."""

    group: dist.ProcessGroup
    tokens: Tensor  # [own tokens]: their indices in the batch
    lengths: tuple[int, ...]  # the number of keys that each piece attends to, from the start of its example
    pieces: Sharing  # presents each piece to attention as an example whose prefix was computed elsewhere
    in_order: Tensor  # [the batch's tokens]: like `pieces.source`, indices into all ranks' tokens laid end to end
    targets: Tensor  # [own targets]: their indices among the batch's targets
    target_index: Tensor  # [own targets]: the indices, among this rank's tokens, of those that predict them


def pieces_by_rank(lengths: Sequence[int], ranks: int) -> list[list[tuple[int, int, int]]]:
    """Divide the examples among the ranks, and return each rank's pieces. A piece is three indices into the batch: the
    start of its example, its own start and its stop."""
    pieces: list[list[tuple[int, int, int]]] = [[] for _ in range(ranks)]
    loads = np.zeros(ranks, np.int64)
    for first, length in zip(accumulate(lengths, initial=0), lengths, strict=False):
        cuts = [first + length * number // (2 * ranks) for number in range(2 * ranks + 1)]
        pairs = [[cuts[at : at + 2] for at in (early, 2 * ranks - 1 - early)] for early in range(ranks)]
        sizes = np.array([sum(stop - start for start, stop in pair) for pair in pairs])
        # Remainders would otherwise fall to the same ranks in every example.
        for rank, number in zip(loads.argsort(kind="stable"), (-sizes).argsort(kind="stable"), strict=True):
            pieces[rank] += [(first, start, stop) for start, stop in pairs[number] if stop > start]
            loads[rank] += sizes[number]
    return pieces


def split_of(batch: Batch, group: dist.ProcessGroup) -> Split:
    """Return this rank's part of the batch, for context parallelism within `group`."""
    host, rank, by_rank = batch.on_host or batch, group.rank(), pieces_by_rank(batch.lengths, group.size())
    tokens = [_ranges([(start, stop) for _, start, stop in pieces]) for pieces in by_rank]
    count, in_order = max(map(len, tokens)), np.empty(sum(batch.lengths), np.int64)
    for number, own in enumerate(tokens):
        in_order[own] = number * count + np.arange(len(own))
    filler, pieces = np.arange(len(tokens[rank]), count), by_rank[rank]
    keys = np.append(in_order[_ranges([(first, stop) for first, _, stop in pieces])], rank * count + filler)
    sizes = [(stop - first, start - first) for first, start, stop in pieces] + [(len(filler), 0)] * bool(len(filler))
    lengths, shared = np.array(sizes).T
    kept = np.arange(count) + shared.cumsum().repeat(lengths - shared)
    places = in_order[host.target_index.numpy()]
    targets = np.flatnonzero(places // count == rank)

    def moved(*arrays: np.ndarray) -> list[Tensor]:
        return [to_device(torch.from_numpy(each), batch.input_ids.device) for each in arrays]

    kept_there, source_there, offsets = moved(kept, keys, np.append(0, (lengths - shared).cumsum()).astype(np.int32))
    sharing = Sharing(torch.from_numpy(shared.copy()), kept_there, source_there, offsets, None)
    own_tokens, *rest = moved(np.append(tokens[rank], 0 * filler), in_order, targets, places[targets] % count)
    return Split(group, own_tokens, tuple(lengths.tolist()), sharing, *rest)


def _ranges(bounds: list[tuple[int, int]]) -> np.ndarray:
    return np.concatenate([np.arange(0), *(np.arange(*each) for each in bounds)])


def gathered_keys(values: Tensor, split: Split) -> Tensor:
    """Given this rank's keys or values, return those from all ranks that its pieces attend to."""
    return _Gathered.apply(values, split.pieces.source, split.group, True)


def gathered_tokens(values: Tensor, split: Split) -> Tensor:
    """Given a value for each of this rank's tokens, return one for each token of the batch, for a loss that every rank
    computes alike."""
    return _Gathered.apply(values, split.in_order, split.group, False)


class _Gathered(torch.autograd.Function):
    """An all-gather, followed by a selection of rows.

    With `sums`, each rank uses the rows differently, so the backward pass sums the ranks' gradients. Without it, all
    ranks compute the same loss, and each keeps its own part of the gradient.
    """

    @staticmethod
    def forward(ctx: Any, own: Tensor, rows: Tensor, group: dist.ProcessGroup, sums: bool) -> Tensor:
        everyones = own.new_empty(group.size() * len(own), *own.shape[1:])
        dist.all_gather(list(everyones.chunk(group.size())), own.contiguous(), group)
        ctx.arguments = everyones.shape, rows, group, sums
        return everyones.index_select(0, rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        shape, rows, group, sums = ctx.arguments
        by_rank = grad.new_zeros(shape, dtype=torch.float32).index_add_(0, rows, grad.float())
        if not sums:
            return by_rank.chunk(group.size())[group.rank()].to(grad.dtype), None, None, None
        own = by_rank.new_empty(len(by_rank) // group.size(), *shape[1:])
        dist.reduce_scatter(own, list(by_rank.chunk(group.size())), group=group)
        return own.to(grad.dtype), None, None, None


class _Summed(torch.autograd.Function):
    """An all-reduce whose backward pass leaves the gradient as it is, because every rank computes the same loss."""

    @staticmethod
    def forward(ctx: Any, own: Tensor, group: dist.ProcessGroup) -> Tensor:
        dist.all_reduce(total := own.clone(), group=group)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


@dataclass(frozen=True)
class JoinedPredictions:
    """The predictions of all the ranks that share a batch. Only `targets` and `with_logits` cover this rank alone."""

    own: ChunkedPredictions
    split: Split
    count: int  # the number of targets in the whole batch

    @property
    def targets(self) -> Tensor:
        return self.own.targets

    def cross_entropy(self) -> Tensor:
        return _Summed.apply(self.own.cross_entropy(), self.split.group)

    def logprobs(self) -> Tensor:
        return self._of_all_targets(self.own.logprobs())

    def scores(self) -> Tensor:
        return self._of_all_targets(self.own.scores())

    def _of_all_targets(self, own: Tensor) -> Tensor:
        placed = own.new_zeros(self.count, *own.shape[1:]).index_copy(0, self.split.targets, own)
        return _Summed.apply(placed, self.split.group)

    def at(self, temperature: float) -> "JoinedPredictions":
        return replace(self, own=self.own.at(temperature))

    def summed(self, loss: ChunkLoss) -> Sequence[Tensor]:
        return _Summed.apply(torch.stack(list(self.own.summed(loss))), self.split.group).unbind()

    def with_logits(self, use: Callable) -> Any:
        return self.own.with_logits(use)
