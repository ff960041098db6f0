"""Counting the held-out documents that training has too, token for token."""

from collections.abc import Iterator, Sequence

import numpy as np

from treadle.data.store import TokenStore

PROBES = 8  # tokens of a document that make its signature
AT_ONCE = 1 << 18  # documents

Documents = tuple[TokenStore, np.ndarray]
"""A store, and the numbers of some of its documents."""


def count_repeated(held_out: Sequence[Documents], training: Sequence[Documents]) -> int:
    """Only the training documents that share a signature with a held-out one are read whole."""
    signatures = np.concatenate([signature for part in held_out for _, signature in _signed(*part)])
    unseen: dict[int, int] = {}
    for store, numbers in held_out:
        for number in numbers:
            key = _hash(store, number)
            unseen[key] = unseen.get(key, 0) + 1
    repeated = 0
    for store, all_numbers in training:
        for numbers, signature in _signed(store, all_numbers):
            repeated += sum(unseen.pop(_hash(store, number), 0) for number in numbers[np.isin(signature, signatures)])
    return repeated


def _signed(store: TokenStore, all_numbers: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    for first in range(0, len(all_numbers), AT_ONCE):
        numbers = all_numbers[first : first + AT_ONCE]
        starts, lengths = store.offsets[numbers], store.offsets[numbers + 1] - store.offsets[numbers]
        signature = lengths.astype(np.uint64)
        for probe in range(PROBES):
            signature = signature * np.uint64(1_000_003) + store.tokens[starts + lengths * probe // PROBES]
        yield numbers, signature


def _hash(store: TokenStore, number: int) -> int:
    return hash(store.tokens[store.offsets[number] : store.offsets[number + 1]].astype(np.uint32).tobytes())
