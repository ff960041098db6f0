"""The base of the rows that each hold one group of examples, which a loss needs together, and so are never packed."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from treadle.data.store.token_store import TokenStore


@dataclass(frozen=True)
class GroupRows(ABC):
    """Rows that each hold one group of a store's examples, such as a preference pair."""

    source: str
    store: TokenStore
    firsts: np.ndarray  # the index in the store of each row's first example

    def __len__(self) -> int:
        return len(self.firsts)

    @property
    def longest(self) -> int:
        return int(self._row_lengths.max())

    @property
    def epoch_tokens(self) -> int:
        return int(self._row_lengths.sum())

    @property
    @abstractmethod
    def _row_lengths(self) -> np.ndarray:
        """The number of tokens in each row."""
