"""Sharing a step's rows among data-parallel ranks, and dividing each rank's share into micro-batches."""

import heapq
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

import numpy as np
import torch

from treadle.distributed.ranks import Ranks
from treadle.types import IGNORE, Batch, Dataset, Row

SHARED_TOKEN_SIZE = 0.25  # the relative memory of a shared prefix's token, whose keys and values are still copied
_DUMMY = Row("", np.zeros(8, np.int64), np.full(8, IGNORE), np.arange(8), (8,))


@dataclass(frozen=True)
class Batcher:
    """The settings by which rows are divided into micro-batches. None of that division changes a step's result."""

    global_batch: int
    micro_rows: int | None  # the rows in a micro-batch; if None, `micro_tokens` decides
    micro_tokens: int  # the token budget of a micro-batch; a longer group goes alone, so 1 means one group at a time
    ranks: Ranks
    data_rank: int = 0
    data_size: int = 1
    shares_prefixes: bool = False  # whether the model computes a group's common prefix only once

    def step(self, dataset: Dataset, total_rows: int, step: int) -> list[Batch]:
        """Return this rank's micro-batches for a step. Steps count from 1."""
        indices = step_indices(step, self.global_batch, total_rows)
        return self.divide([dataset.row(index) for index in indices[self.data_rank :: self.data_size]])

    def divide(self, rows: list[Row]) -> list[Batch]:
        """Divide this rank's rows into micro-batches, adding dummies so that all ranks have equally many."""
        if self.micro_rows:
            micro_batches = [rows[start : start + self.micro_rows] for start in range(0, len(rows), self.micro_rows)]
        else:
            micro_batches = _balanced([group for row in rows for group in _groups(row)], self._size, self.micro_tokens)
        # Sharded weights are gathered in every forward pass, so all ranks must make the same number of passes.
        dummies = self.ranks.max(len(micro_batches)) - len(micro_batches)
        return [replace(collate([_DUMMY]), is_dummy=True)] * dummies + list(map(collate, micro_batches))

    def deal(self, groups: list[list[Row]]) -> list[Batch]:
        """Share out groups of examples, which every rank passes in full, and return this rank's micro-batches.

        The examples of a group do not depend on each other, and stay together only to share a prefix. So a group that
        is too large for one micro-batch is divided.
        """
        if self.micro_rows:  # Here it counts examples.
            examples = [example for group in groups for example in group]
            start, stop = (len(examples) * (self.data_rank + end) // self.data_size for end in (0, 1))
            return self.divide(examples[start:stop])
        pieces: list[Row] = []
        for group in filter(None, groups):
            piece: list[Row] = []
            for example in group:
                if piece and self._size(_joined([*piece, example])) > self.micro_tokens:
                    pieces.append(_joined(piece))
                    piece = []
                piece.append(example)
            pieces.append(_joined(piece))
        return self.divide(sorted(pieces, key=self._size, reverse=True)[self.data_rank :: self.data_size])

    def first_rows(self, dataset: Dataset, rows: int) -> Iterator[Batch]:
        """Yield this rank's micro-batches of the first `rows` rows of a data set."""
        for step in range(1, math.ceil(rows / self.global_batch) + 1):
            yield from self.step(dataset, rows, step)

    def _size(self, group: Row) -> int:
        """Return the memory that a group takes, in tokens. A shared prefix counts for less after its first copy."""
        if not self.shares_prefixes or len(group.lengths) == 1:
            return len(group.input_ids)
        starts = np.array([0, *accumulate(group.lengths[:-1])])
        heads = group.input_ids[starts[:, None] + np.arange(min(group.lengths) - 1)]
        shared = int((heads == heads[0]).all(0).cumprod().sum()) * (len(starts) - 1)
        return len(group.input_ids) - int(shared * (1 - SHARED_TOKEN_SIZE))


def step_indices(step: int, global_batch: int, total_rows: int) -> range:
    """Return the indices of the rows in a step's global batch. Steps count from 1."""
    return range((step - 1) * global_batch, min(step * global_batch, total_rows))


def collate(rows: Sequence[Row]) -> Batch:
    """Join rows end to end, without padding, into one micro-batch."""
    whole = _concatenated(rows)
    target_index = np.flatnonzero(whole.labels != IGNORE)
    return Batch(
        input_ids=torch.from_numpy(whole.input_ids),
        position_ids=torch.from_numpy(whole.position_ids),
        target_index=torch.from_numpy(target_index),
        target_ids=torch.from_numpy(whole.labels[target_index]),
        lengths=whole.lengths,
        target_counts=tuple(np.diff(target_index.searchsorted([0, *accumulate(whole.lengths)])).tolist()),
        group_sizes=whole.group_sizes,
        extras=whole.extras,
        fields={name: torch.from_numpy(values[target_index]) for name, values in whole.fields.items()},
        pictures=whole.pictures,
    )


def select_examples(batch: Batch, which: slice) -> Batch:
    """Return a batch of the examples that `which` selects. `batch` must be on the host.

    Each example becomes a group of its own.
    """
    return collate(_examples(batch)[which])


def mask_common_prefix(batch: Batch) -> Batch:
    """Return a batch of pairs without the targets before each pair's first difference. It must be on the host."""
    examples = _examples(batch)
    for first, second in zip(examples[0::2], examples[1::2], strict=True):
        most = min(first.lengths + second.lengths)
        is_same = (first.input_ids[:most] == second.input_ids[:most]) & (first.labels[:most] == second.labels[:most])
        common = int(is_same.cumprod().sum())
        first.labels[:common] = second.labels[:common] = IGNORE
    return replace(collate(examples), group_sizes=batch.group_sizes)


def _examples(batch: Batch) -> list[Row]:
    """Split a batch on the host into one row for each example."""

    def by_token(by_target: torch.Tensor) -> np.ndarray:
        return by_target.new_full(batch.input_ids.shape, IGNORE).index_copy(0, batch.target_index, by_target).numpy()

    ids, labels, positions = batch.input_ids.numpy(), by_token(batch.target_ids), batch.position_ids.numpy()
    fields = {name: by_token(values) for name, values in batch.fields.items()}
    whole = Row("", ids, labels, positions, batch.lengths, extras=batch.extras, fields=fields, pictures=batch.pictures)
    return list(_groups(whole))


def _groups(row: Row) -> Iterator[Row]:
    """Split a row into one row for each of its groups."""
    offsets = [0, *accumulate(row.lengths)]
    for first, stop in pairwise([0, *accumulate(row.groups)]):
        span = slice(offsets[first], offsets[stop])
        arrays = row.input_ids[span], row.labels[span], row.position_ids[span]
        fields = {name: values[span] for name, values in row.fields.items()}
        own = slice(first, stop)
        yield Row(row.source, *arrays, row.lengths[own], (stop - first,), row.extras[own], fields, row.pictures[own])


def _concatenated(rows: Sequence[Row]) -> Row:
    """Lay the rows end to end as one row, in which each group stays a group."""
    pictures = tuple(pictures for row in rows for pictures in row.pictures or [()] * len(row.lengths))
    return Row(
        rows[0].source,
        input_ids=np.concatenate([row.input_ids for row in rows]),
        labels=np.concatenate([row.labels for row in rows]),
        position_ids=np.concatenate([row.position_ids for row in rows]),
        lengths=tuple(length for row in rows for length in row.lengths),
        group_sizes=tuple(size for row in rows for size in row.groups),
        extras=tuple(extras for row in rows for extras in row.extras or [{}] * len(row.lengths)),
        fields={name: np.concatenate([row.fields[name] for row in rows]) for name in rows[0].fields},
        pictures=pictures if any(pictures) else (),
    )


def _joined(examples: list[Row]) -> Row:
    """Join the examples into one group."""
    return replace(_concatenated(examples), group_sizes=(len(examples),))


def _balanced(groups: list[Row], size_of: Callable[[Row], int], budget: int) -> list[list[Row]]:
    """Divide groups among about the fewest micro-batches that fit the token budget.

    The micro-batches are of even size, since a small last one would be slow.
    """
    sized = sorted(((size_of(group), group) for group in groups), key=lambda pair: -pair[0])
    count = math.ceil(sum(min(size, budget) for size, _ in sized) / budget)
    while True:
        micro_batches: list[list[Row]] = [[] for _ in range(min(count, len(groups)))]
        loads = [(0, number) for number in range(len(micro_batches))]
        for size, group in sized:
            load, number = loads[0]
            heapq.heapreplace(loads, (load + size, number))
            micro_batches[number].append(group)
        if all(load <= budget or len(micro_batches[number]) == 1 for load, number in loads):
            return micro_batches
        count += 1 + count // 16
