"""The rows of preference tuning. Each row is one group of two examples that share their prompt."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from treadle.data.batching.groups import GroupRows
from treadle.data.batching.order import mix
from treadle.data.store.token_store import TokenStore
from treadle.types import IGNORE, Row


def usable_pairs(store: TokenStore, seq_len: int) -> np.ndarray:
    """Return the index of the chosen example of each pair that has two different replies when cut to `seq_len`."""
    assert store.first_target is not None
    lengths = np.minimum(np.diff(store.offsets), seq_len).reshape(-1, 2)
    is_usable = np.maximum(store.first_target[0::2], store.first_target[1::2]) < seq_len
    for pair in np.flatnonzero(is_usable & (lengths[:, 0] == lengths[:, 1])):
        chosen, rejected = (store.tokens[start : start + lengths[pair, 0]] for start in store.offsets[2 * pair :][:2])
        is_usable[pair] = (chosen != rejected).any()
    return 2 * np.flatnonzero(is_usable)


@dataclass(frozen=True)
class Comparisons(GroupRows):
    """Rows that each hold two replies to compare.

    In a pair, they are the chosen and the rejected reply. For KTO, they are a labelled reply and a mismatched one,
    taken from another prompt, from which the KL baseline is estimated. Each example's extras give its `label`, and a
    `number` that is unique within the run.
    """

    seq_len: int
    are_pairs: bool
    first_number: int

    @cached_property
    def _row_lengths(self) -> np.ndarray:
        starts, targets = self.store.offsets, self.store.first_target
        assert targets is not None
        others = self._others(np.arange(len(self)))
        lengths = [starts[each + 1] - starts[each] for each in (self.firsts, others)]
        lengths[1] += 0 if self.are_pairs else targets[self.firsts] - targets[others]
        return np.minimum(lengths, self.seq_len).sum(0)

    def row(self, slot: int, epoch: int = 0) -> Row:
        labels, targets = self.store.labels, self.store.first_target
        assert labels is not None and targets is not None
        first, other = int(self.firsts[slot]), int(self._others(slot))
        examples = [self._example(first), self._example(other)]
        if not self.are_pairs:
            ids, is_target = (
                np.concatenate([own[: targets[first]], theirs[targets[other] :]])
                for own, theirs in zip(*examples, strict=True)
            )
            examples[1] = ids, is_target
        lengths = tuple(min(len(ids), self.seq_len) for ids, _ in examples)
        ids, is_target = (
            np.concatenate([each[: self.seq_len] for each in both]) for both in zip(*examples, strict=True)
        )
        # An example's first token is never a target, so the shift can't carry a label across the boundary.
        shifted = np.roll(np.where(is_target, ids := ids.astype(np.int64), IGNORE), -1)
        number = self.first_number + 2 * first
        extras = {"number": number, "label": bool(labels[first])}, {"number": number + 1, "label": False}
        positions, pictures = np.concatenate([np.arange(n) for n in lengths]), self.store.pictures_of([first, first])
        return Row(self.source, ids, shifted, positions, lengths, (2,), extras, pictures=pictures)

    def _others(self, slots: np.ndarray | int) -> np.ndarray:
        """Return the index in the store of the example that gives each row its second reply."""
        return self.firsts[slots] + 1 if self.are_pairs else self._partners[slots]

    @cached_property
    def _partners(self) -> np.ndarray:
        """The example that gives each KTO row its mismatched reply, which is the next one in a scrambled order.

        A fixed offset would not do, since some files repeat their prompts at a fixed distance.
        """
        order, partners = np.argsort(mix(np.arange(1, len(self) + 1, dtype=np.uint64))), np.empty_like(self.firsts)
        partners[order] = self.firsts[np.roll(order, -1)]
        return partners

    def _example(self, number: int) -> tuple[np.ndarray, np.ndarray]:
        """Return an example's token ids and its loss mask."""
        assert self.store.is_target is not None
        span = slice(self.store.offsets[number], self.store.offsets[number + 1])
        return self.store.tokens[span], self.store.is_target[span]
