"""The two kinds of row in supervised training: windows of a stream of running text, and packed examples."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from treadle.data.batching.documents import ShuffledDocuments
from treadle.data.store.extras import Extras
from treadle.data.store.token_store import TokenStore
from treadle.errors import InputError
from treadle.types import IGNORE, Row


@dataclass(frozen=True)
class DocumentEnds:
    """Megatron's three options for the end-of-document token. Resets take effect from the token after it."""

    token: int | None = None
    reset_positions: bool = False
    reset_attention: bool = False
    mask_loss: bool = False  # whether to drop the loss at positions whose input is that token

    @property
    def any_enabled(self) -> bool:
        return self.reset_positions or self.reset_attention or self.mask_loss

    def apply(self, row: Row) -> Row:
        is_end = row.input_ids == self.token
        bounds = np.concatenate([[0], np.flatnonzero(is_end[:-1]) + 1, [len(is_end)]])
        lengths = np.diff(bounds)
        return replace(
            row,
            labels=np.where(is_end, IGNORE, row.labels) if self.mask_loss else row.labels,
            position_ids=row.position_ids - bounds[:-1].repeat(lengths) if self.reset_positions else row.position_ids,
            lengths=tuple(lengths.tolist()) if self.reset_attention else row.lengths,
        )


@dataclass(frozen=True)
class Windows:
    """The rows of a stream of running text: windows of `seq_len + 1` tokens, at stride `seq_len`.

    For training, the stream is a `ring`, as in Megatron: each epoch starts where the last epoch's whole windows ended,
    so no tail is lost. For scoring, the stream ends with one shorter window.
    """

    source: str
    tokens: np.ndarray
    seq_len: int
    ring: bool
    ends: DocumentEnds = field(default_factory=DocumentEnds)
    vocab_size: int = 1 << 63
    shuffled: ShuffledDocuments | None = None
    is_left_out: np.ndarray | None = None

    @property
    def longest(self) -> int:
        return self.seq_len

    def __len__(self) -> int:
        whole, rest = divmod(max(len(self.tokens) - 1, 0), self.seq_len)
        return whole + (rest > 0 and not self.ring)

    def without(self, is_left_out: np.ndarray) -> "Windows":
        """Return a copy for scoring, in which the tokens that `is_left_out` marks are not targets.

        The mask starts at the stream's first token, and must cover every window that is read.
        """
        return replace(self, is_left_out=is_left_out)

    def row(self, slot: int, epoch: int = 0) -> Row:
        lap, start = divmod((epoch * len(self) + slot) * self.seq_len, len(self.tokens))
        window = self._read(lap, start, start + self.seq_len + 1)
        if self.ring and len(window) <= self.seq_len:
            window = np.concatenate([window, self._read(lap + 1, 0, self.seq_len + 1 - len(window))])
        # Ids are checked here too, since only a sample of a very large Megatron file is checked before training.
        if len(bad := window[(window < 0) | (window >= self.vocab_size)]):
            raise InputError(
                f"Source {self.source}, window {slot}: token id {bad[0]} is beyond the model's {self.vocab_size} "
                "embeddings. Use the tokenizer that belongs to this model."
            )
        labels = window[1:]
        if self.is_left_out is not None:
            labels = np.where(self.is_left_out[start + 1 : start + len(window)], IGNORE, labels)
        row = Row(self.source, window[:-1], labels, np.arange(len(window) - 1), (len(window) - 1,))
        return self.ends.apply(row) if self.ends.any_enabled else row

    def _read(self, lap: int, start: int, stop: int) -> np.ndarray:
        return (self.shuffled.read(lap, start, stop) if self.shuffled else self.tokens[start:stop]).astype(np.int64)


class Examples:
    """The rows of a source of examples: packed into `seq_len` tokens by the function `pack`, or else one to a row.

    Each example is truncated to `most_tokens`. One that is still longer than `seq_len` has a row to itself.
    """

    def __init__(
        self,
        source: str,
        store: TokenStore,
        examples: np.ndarray,
        seq_len: int,
        pack: Callable[[np.ndarray, int], np.ndarray] | None,
        extras: Extras | None,
        most_tokens: int,
    ) -> None:
        self.source, self._store, self._extras = source, store, extras
        starts = store.offsets[examples]
        lengths = np.minimum(store.offsets[examples + 1] - starts, most_tokens)
        row_numbers = pack(np.minimum(lengths, seq_len), seq_len) if pack else np.arange(len(examples))
        order = np.argsort(row_numbers, kind="stable")
        self._starts, self._lengths = starts[order], lengths[order]
        self._numbers = examples[order] if extras or store.pictures else examples[:0]
        self._bounds = np.concatenate([[0], np.bincount(row_numbers).cumsum()])
        self.longest, self.epoch_tokens = int(lengths.max(initial=0)), int(lengths.sum())

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def examples_in(self, rows: int) -> int:
        """Return how many examples the first `rows` rows hold."""
        return int(self._bounds[rows])

    def row(self, slot: int, epoch: int = 0) -> Row:
        members = slice(self._bounds[slot], self._bounds[slot + 1])
        lengths = self._lengths[members]
        positions = np.concatenate([np.arange(length) for length in lengths])
        indices = self._starts[members].repeat(lengths) + positions
        ids = self._store.tokens[indices].astype(np.int64)
        is_target = positions > 0 if self._store.is_target is None else self._store.is_target[indices]
        # An example's first token is never a target, so the shift can't carry a label across a boundary.
        labels = np.roll(np.where(is_target, ids, IGNORE), -1)
        extras = tuple(self._extras[number] for number in self._numbers[members]) if self._extras else ()
        pictures = self._store.pictures_of(self._numbers[members])
        return Row(self.source, ids, labels, positions, tuple(lengths.tolist()), extras=extras, pictures=pictures)
