"""Reading and writing Megatron's indexed data sets (.bin and .idx files). They are read in place, without a copy."""

import hashlib
import json
import logging
import struct
import zlib
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from treadle.data.store.token_store import TokenStore
from treadle.errors import InputError
from treadle.files import build_once, digest, identity, replacing, writing

log = logging.getLogger(__name__)

SCAN_VERSION = 1
MAGIC = b"MMIDIDX\0\0"
HEADER = struct.Struct("<9sQBQQ")  # magic, version, type, sequences, documents + 1
DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
SCANNED_BYTES = 1 << 30  # of a larger .bin, only a sample of blocks is checked
SAMPLED_BLOCKS = 128
SCAN_BLOCK_BYTES = 1 << 20
INDEX_BLOCK = 1 << 17
LONGEST_SEQUENCE = 2**31 - 1


@dataclass(frozen=True)
class _Offsets:
    """The token offset of each sequence, computed on demand since a large corpus's index takes gigabytes."""

    pointers: np.ndarray
    itemsize: int
    total: int

    def __len__(self) -> int:
        return len(self.pointers) + 1

    def __getitem__(self, sequences: Any) -> np.ndarray:
        at_end = np.asarray(sequences) == len(self.pointers)
        return np.where(at_end, self.total, self.pointers[np.where(at_end, 0, sequences)] // self.itemsize)


def read_megatron(idx: Path, bin: Path, cache: Path) -> TokenStore:
    """Open a Megatron data set as a token store. The files are checked once, and the result is kept in `cache`."""
    try:
        dtype, count = _header(idx)
        lengths = np.memmap(idx, "<i4", "r", HEADER.size, count)
        pointers = np.memmap(idx, "<i8", "r", HEADER.size + 4 * count, count)
        needed, size = int(pointers[-1]) + int(lengths[-1]) * dtype.itemsize, bin.stat().st_size
        if needed > size:
            row = _sequence_at(pointers, size)
            raise InputError(
                f"{bin} is truncated in sequence {row}: it has {size:,} bytes, "
                f"and {idx.name} needs {needed:,}. Copy it again."
            )
        if needed < size:
            log.warning(
                "%s has %s bytes that %s does not list. Are the two a pair?", bin, f"{size - needed:,}", idx.name
            )
        if needed <= 0:
            raise InputError(f"{bin} is empty. Point to files with tokens in them.")
        offsets = _Offsets(pointers, dtype.itemsize, needed // dtype.itemsize)
        tokens = np.asarray(np.memmap(bin, dtype, "r", shape=offsets.total))
        key = digest(SCAN_VERSION, identity(idx), identity(bin))
    except OSError as error:
        raise InputError(f"Can't read {error.filename}: {error.strerror}. A prefix needs both .idx and .bin.") from None

    def scan(folder: Path) -> None:
        facts = _scan(bin, dtype, offsets, _check_index(idx, count, dtype.itemsize))
        (folder / "facts.json").write_text(json.dumps(facts))

    facts = json.loads((build_once(cache / "megatron" / key, scan) / "facts.json").read_bytes())
    return TokenStore("megatron", tokens=tokens, offsets=offsets, **facts)


def write_megatron(prefix: str, stores: Sequence[TokenStore], vocab_size: int) -> None:
    """Write token stores as the Megatron files `prefix`.bin and `prefix`.idx.

    Each document becomes one sequence, unless it is too long for the format's 32-bit lengths.
    """
    code = 8 if vocab_size < 65_500 else 4
    dtype = np.dtype(DTYPES[code])
    sizes = np.concatenate([np.diff(store.offsets[np.arange(len(store.offsets))]) for store in stores])
    documents = np.unique(np.concatenate([[0], sizes.cumsum()]))
    too_long = np.flatnonzero(np.diff(documents) > LONGEST_SEQUENCE)
    cuts = [np.arange(documents[number], documents[number + 1], LONGEST_SEQUENCE) for number in too_long]
    starts = np.unique(np.concatenate([documents, *cuts]))
    boundaries = starts.searchsorted(documents)
    index = [np.diff(starts).astype("<i4"), (starts[:-1] * dtype.itemsize).astype("<i8"), boundaries.astype("<i8")]
    header = HEADER.pack(MAGIC, 1, code, len(starts) - 1, len(boundaries))
    blocks = (
        store.tokens[at : at + INDEX_BLOCK].astype(dtype)
        for store in stores
        for at in range(0, len(store.tokens), INDEX_BLOCK)
    )
    # The index is written last, so that a prefix which has an index is complete.
    for suffix, parts in ((".bin", blocks), (".idx", [header, *index])):
        path = Path(prefix + suffix)
        with writing(path), replacing(path) as draft, draft.open("wb") as file:
            file.writelines(parts)  # type: ignore[arg-type]


def _sequence_at(pointers: Any, byte: int) -> int:
    return max(0, bisect_right(pointers, byte) - 1)  # numpy's search would copy the index, which is not aligned


def _header(idx: Path) -> tuple[np.dtype, int]:
    with idx.open("rb") as file:
        header = file.read(HEADER.size)
    if len(header) < HEADER.size or not header.startswith(MAGIC):
        raise InputError(f"{idx} is not a Megatron index: its magic number is {header[:9]!r}, not {MAGIC!r}.")
    _, version, code, count, documents = HEADER.unpack(header)
    if version != 1 or code not in DTYPES:
        raise InputError(f"{idx} has version {version} and type {code}. treadle reads version 1 with integer tokens.")
    if HEADER.size + 12 * count + 8 * documents > idx.stat().st_size:
        raise InputError(
            f"{idx} claims {count:,} sequences and {documents:,} boundaries, more than it holds. Copy it again."
        )
    if not count:
        raise InputError(f"{idx} is empty. Point to files with tokens in them.")
    return np.dtype(DTYPES[code]), count


def _check_index(idx: Path, count: int, itemsize: int) -> int:
    """Check that each sequence begins where the one before ends, and return a checksum of their lengths.

    The check is needed because windows are cut straight from the .bin.
    """
    position = checksum = 0
    for first in range(0, count, INDEX_BLOCK):
        size = min(INDEX_BLOCK, count - first)
        lengths = np.fromfile(idx, "<i4", size, offset=HEADER.size + 4 * first)
        sizes = np.multiply(lengths, itemsize, dtype=np.int64)
        pointers = np.fromfile(idx, "<i8", size, offset=HEADER.size + 4 * count + 8 * first)
        ends = position + sizes.cumsum()
        if len(wrong := np.flatnonzero((sizes < 0) | (pointers != ends - sizes))):
            raise InputError(
                f"{idx}, sequence {first + wrong[0]}: its offset and the lengths disagree. Write it again."
            )
        position, checksum = int(ends[-1]), zlib.crc32(lengths.data, checksum)
    return checksum


def _scan(bin: Path, dtype: np.dtype, offsets: _Offsets, index_checksum: int) -> dict[str, Any]:
    """Return the fingerprint and the largest token id of a .bin, as fields of `TokenStore`. Refuse negative ids."""

    def place(position: int) -> str:
        return f"{bin}, sequence {_sequence_at(offsets.pointers, position * dtype.itemsize)}"

    checksum, largest = hashlib.sha256(), (-1, 0)
    for start, block in _blocks(bin, dtype, offsets.total):
        checksum.update(block.data)
        if block.min() < 0:
            raise InputError(
                f"{place(start + int(block.argmin()))}: {block.min()} is no token id. Was the type too narrow?"
            )
        if block.max() > largest[0]:
            largest = int(block.max()), start + int(block.argmax())
    return {
        "fingerprint": digest(index_checksum, checksum.hexdigest()),
        "largest_id": largest[0],
        "largest_id_place": place(largest[1]),
    }


def _blocks(bin: Path, dtype: np.dtype, total: int) -> Iterator[tuple[int, np.ndarray]]:
    """Yield the blocks of a .bin with their token offsets, or evenly spaced ones if the file is very large."""
    size = SCAN_BLOCK_BYTES // dtype.itemsize
    blocks = -(-total // size)
    is_large = total * dtype.itemsize > SCANNED_BYTES
    for number in np.linspace(0, blocks - 1, SAMPLED_BLOCKS, dtype=int) if is_large else range(blocks):
        start = int(number) * size
        yield start, np.fromfile(bin, dtype, min(size, total - start), offset=start * dtype.itemsize)
