"""The rows of a model with a score head. Each is one group of examples, whose only targets are their last tokens."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from treadle.data.batching.groups import GroupRows
from treadle.data.store.extras import Extras
from treadle.pictures.decoding import Picture
from treadle.types import IGNORE, Row


def up_to_scored_token(ids: np.ndarray, pad_id: int | None) -> np.ndarray:
    """Return an example's ids up to the token that is scored, which as in transformers is the last that is no padding.

    This matters where the pad token is also the one that ends a turn.
    """
    return ids[: np.flatnonzero(ids != pad_id).max(initial=0) + 1]


def scored_row(
    source: str,
    examples: Sequence[np.ndarray],
    pad_id: int | None,
    extras: Sequence[Mapping],
    pictures: Sequence[tuple[Picture, ...]] = (),
) -> Row:
    """Return one group of examples as a row, in which the scored token of each is its one target."""
    examples = [up_to_scored_token(ids, pad_id) for ids in examples]
    lengths, ids = tuple(map(len, examples)), np.concatenate(examples).astype(np.int64)
    labels = np.full(len(ids), IGNORE)
    labels[np.cumsum(lengths) - 1] = 0  # A score head reads only where the targets are, and not their ids.
    positions = np.concatenate([np.arange(length) for length in lengths])
    return Row(source, ids, labels, positions, lengths, (len(lengths),), tuple(extras), pictures=tuple(pictures))


@dataclass(frozen=True)
class ScoredExamples(GroupRows):
    """Rows that each hold a labelled example, or a chosen and a rejected one. Extras give each example's `number`."""

    group_size: int
    most_tokens: int  # the length at which an example is cut
    pad_id: int | None
    extras: Extras | None

    @cached_property
    def _row_lengths(self) -> np.ndarray:
        numbers = np.add.outer(self.firsts, range(self.group_size))
        return np.minimum(self.store.offsets[numbers + 1] - self.store.offsets[numbers], self.most_tokens).sum(1)

    def row(self, slot: int, epoch: int = 0) -> Row:
        tokens, offsets = self.store.tokens, self.store.offsets
        numbers = range(int(self.firsts[slot]), int(self.firsts[slot]) + self.group_size)
        examples = [tokens[offsets[number] : offsets[number + 1]][: self.most_tokens] for number in numbers]
        extras: list[dict[str, Any]] = [{"number": n} | (self.extras[n] if self.extras else {}) for n in numbers]
        return scored_row(self.source, examples, self.pad_id, extras, self.store.pictures_of(numbers))
