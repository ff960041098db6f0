"""The order of the training rows: shuffled epochs, and sources blended by weight.

The n-th row is computed directly from n, so a resumed run replays nothing, and no state grows with the corpus.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any, Protocol

from treadle.files import seed_for
from treadle.types import Dataset, Row

_MASK_64 = (1 << 64) - 1


class Rows(Protocol):
    def __len__(self) -> int: ...

    def row(self, slot: int, epoch: int = 0) -> Row: ...


@dataclass
class Epochs:
    """The rows of one source, repeated in epochs that are each shuffled anew. Without a seed, none is shuffled."""

    rows: Rows
    seed: int | None

    def __len__(self) -> int:
        return len(self.rows)

    def row(self, index: int) -> Row:
        epoch, slot = divmod(index, len(self))
        if self.seed is not None:
            slot = permute(slot, len(self), _epoch_key(self.seed, epoch))
        return self.rows.row(slot, epoch)


class Blend:
    """Several sources, interleaved by weight.

    Each node of a balanced binary tree deals rows to its two halves in exact shares. So after any number of rows, a
    source's count differs from its share by at most half a row for each level of the tree.
    """

    def __init__(self, datasets: Sequence[Dataset], weights: Sequence[float | Fraction]) -> None:
        self.sources = datasets
        self._cumulative = [Fraction(0), *accumulate(Fraction(str(weight)) for weight in weights)]

    def __len__(self) -> int:
        return sum(map(len, self.sources))

    def row(self, index: int) -> Row:
        low, high = 0, len(self.sources)
        while high - low > 1:
            middle = (low + high) // 2
            before = self._dealt_left(index, low, high)
            if self._dealt_left(index + 1, low, high) > before:
                index, high = before, middle
            else:
                index, low = index - before, middle
        return self.sources[low].row(index)

    def beside(self, other: Dataset, share: float) -> "Blend":
        """Return the blend in which `other` has this share of the rows, and these sources divide the rest as before."""
        weights = [later - earlier for earlier, later in pairwise(self._cumulative)]
        exact = Fraction(str(share))
        return Blend([*self.sources, other], [*weights, self._cumulative[-1] * exact / (1 - exact)])

    def counts(self, rows: int) -> list[int]:
        """Return how many of the first `rows` rows come from each source."""
        return self._counts(rows, 0, len(self.sources))

    def _counts(self, rows: int, low: int, high: int) -> list[int]:
        if high - low == 1:
            return [rows]
        left, middle = self._dealt_left(rows, low, high), (low + high) // 2
        return self._counts(left, low, middle) + self._counts(rows - left, middle, high)

    def _dealt_left(self, rows: int, low: int, high: int) -> int:
        """Return how many of the first `rows` rows of the sources from `low` to `high` go to the left half."""
        first, middle, last = (self._cumulative[place] for place in (low, (low + high) // 2, high))
        return int(rows * (middle - first) / (last - first) + Fraction(1, 2))


def permute(index: int, size: int, key: int) -> int:
    """Return where `index` goes in the permutation of range(size) that `key` selects.

    The permutation is a Feistel network, applied again until its result falls in range.
    """
    half = max(3, ((size - 1).bit_length() + 1) // 2)
    mask = (1 << half) - 1
    while True:
        left, right = index >> half, index & mask
        for round_number in range(6):
            left, right = right, left ^ (mix(key + (right << 3) + round_number) & mask)
        index = left << half | right
        if index < size:
            return index


@lru_cache(maxsize=1024)
def _epoch_key(seed: int, epoch: int) -> int:
    return seed_for(seed, epoch)


def mix(value: Any) -> Any:
    """Hash an integer, or an array of uint64, with the finaliser of SplitMix64."""
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 & _MASK_64
    value = (value ^ value >> 27) * 0x94D049BB133111EB & _MASK_64
    return value ^ value >> 31
