"""A step's rows, sliced by rank and grouped into forward passes."""

import heapq
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np
import torch

from treadle.distributed.ranks import Ranks
from treadle.types import IGNORE, Batch, Dataset, Row

_DUMMY = Row("", np.zeros(8, np.int64), np.full(8, IGNORE), np.arange(8), (8,))


@dataclass(frozen=True)
class Batcher:
    """How rows become micro-batches. Nothing here can change a step's result."""

    global_batch: int
    micro_rows: int | None  # rows in a forward pass; None goes by `micro_tokens`
    micro_tokens: int  # a longer example goes alone, so 1 means one example at a time
    ranks: Ranks
    data_rank: int = 0
    data_size: int = 1

    def step(self, dataset: Dataset, total_rows: int, step: int) -> list[Batch]:
        indices = step_indices(step, self.global_batch, total_rows)
        rows = [dataset.row(index) for index in indices[self.data_rank :: self.data_size]]
        if self.micro_rows:
            groups = [rows[start : start + self.micro_rows] for start in range(0, len(rows), self.micro_rows)]
        else:
            groups = _balanced([example for row in rows for example in _examples(row)], self.micro_tokens)
        # Sharded weights are gathered in every forward pass, so all ranks must make as many.
        dummies = self.ranks.max(len(groups)) - len(groups)
        return [replace(collate([_DUMMY]), is_dummy=True)] * dummies + [collate(group) for group in groups]

    def first_rows(self, dataset: Dataset, rows: int) -> Iterator[Batch]:
        for step in range(1, math.ceil(rows / self.global_batch) + 1):
            yield from self.step(dataset, rows, step)


def step_indices(step: int, global_batch: int, total_rows: int) -> range:
    return range((step - 1) * global_batch, min(step * global_batch, total_rows))


def collate(rows: Sequence[Row]) -> Batch:
    labels = np.concatenate([row.labels for row in rows])
    lengths = tuple(length for row in rows for length in row.lengths)
    target_index = np.flatnonzero(labels != IGNORE)
    return Batch(
        input_ids=torch.from_numpy(np.concatenate([row.input_ids for row in rows])),
        position_ids=torch.from_numpy(np.concatenate([row.position_ids for row in rows])),
        target_index=torch.from_numpy(target_index),
        target_ids=torch.from_numpy(labels[target_index]),
        lengths=lengths,
        target_counts=tuple(np.diff(target_index.searchsorted([0, *accumulate(lengths)])).tolist()),
    )


def _examples(row: Row) -> Iterator[Row]:
    for stop, length in zip(accumulate(row.lengths), row.lengths, strict=True):
        span = slice(stop - length, stop)
        yield Row(row.source, row.input_ids[span], row.labels[span], row.position_ids[span], (length,))


def _balanced(examples: list[Row], budget: int) -> list[list[Row]]:
    """About the fewest groups that fit the budget, of even size, since a small last pass would be a slow one."""
    examples = sorted(examples, key=lambda example: -example.lengths[0])
    count = math.ceil(sum(min(example.lengths[0], budget) for example in examples) / budget)
    while True:
        groups: list[list[Row]] = [[] for _ in range(min(count, len(examples)))]
        loads = [(0, number) for number in range(len(groups))]
        for example in examples:
            load, number = loads[0]
            heapq.heapreplace(loads, (load + example.lengths[0], number))
            groups[number].append(example)
        if all(load <= budget or len(groups[number]) == 1 for load, number in loads):
            return groups
        count += 1 + count // 16
