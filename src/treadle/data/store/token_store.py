"""The token store: a tokenised source's token ids and loss masks, in memory-mapped files."""

import json
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from treadle.data.pictures.stored import PicturesWriter, StoredPictures
from treadle.errors import InputError
from treadle.files import build_once, digest, sha256
from treadle.pictures.decoding import Picture
from treadle.pictures.processor import PictureProcessor

NO_TARGET = 2**31 - 1


@dataclass(frozen=True)
class TokenStore:
    """One tokenised source: all its token ids end to end, with the offset of each document or example."""

    shape: str  # the data format that the reader recognised, such as "text" or "alpaca"
    fingerprint: str  # a digest of the ids and masks, which does not depend on where the source lies
    tokens: np.ndarray
    offsets: Any  # [documents + 1] into `tokens`: an array, or something that is indexed like one
    largest_id: int
    largest_id_place: str
    is_target: np.ndarray | None = None  # [tokens], the loss mask; None for running text
    first_target: np.ndarray | None = None  # [documents], the position of the first target within each
    labels: np.ndarray | None = None  # [documents], for preference data: whether each is chosen or labelled good
    digests: np.ndarray | None = None  # each example's digests, in the columns of prompt_digests.py, flattened
    split_offsets: list[int] | None = None  # the token offsets that bound the splits, for text split by character
    empty: int = 0  # the number of rows whose text was empty
    left_out: int = 0  # the number of turns and pieces of reasoning that the chat template did not write
    silenced: int = 0  # how many of those are reasoning that a switch such as `enable_thinking` would keep
    longest_reference: int = 0  # in a store of prompts, the tokens of the longest reference answer
    unused_fields: Sequence[str] = ()
    objections: Sequence[Sequence[Any]] = ()  # each holds the fields of one `Objection`
    pictures: StoredPictures | None = None  # None if no example has one

    @classmethod
    def open(cls, folder: Path) -> Self:
        try:
            meta = json.loads((folder / "store.json").read_bytes())
            arrays: dict[str, Any] = {
                # A plain view, because slicing a np.memmap is several times slower.
                name: np.asarray(np.memmap(folder / f"{name}.bin", dtype, "r", shape=length))
                for name, (dtype, length) in meta["arrays"].items()
            }
            pictures = StoredPictures.open(folder)
        except (OSError, ValueError):
            raise InputError(f"The token store {folder} is damaged. Delete it, and it will be built again.") from None
        return cls(**meta["facts"], **arrays, pictures=pictures)

    def pictures_of(self, examples: Iterable[int]) -> tuple[tuple[Picture, ...], ...]:
        """Return the pictures of each of these examples, or nothing if the store has none."""
        return tuple(self.pictures[example] for example in examples) if self.pictures else ()


def built_store(
    folder: Path,
    build: Callable[[Path], None],
    files: Sequence[Path],
    is_sound_without_checksums: Callable[[Path], bool] = lambda _: False,
) -> Path:
    """Return the folder of a store that `build_once` keeps in the cache, and that knows its pictures as they are now.

    Only a store can say which pictures its source names. If one has changed since, another store is built beside it.
    """
    folder = build_once(folder, build, is_sound_without_checksums, files)
    while (pictures := StoredPictures.open(folder)) and (state := pictures.changed_state()):
        folder = build_once(folder.with_name(digest(folder.name, state)), build, derived_from=files)
    return folder


def is_intact(folder: Path, checksum: Callable[[Path], str] = sha256) -> bool:
    """Return whether the arrays of the token store in `folder` still hash to its recorded fingerprint."""
    try:
        meta = json.loads((folder / "store.json").read_bytes())
        checksums = [checksum(folder / f"{name}.bin") for name in sorted(meta["arrays"])]
        return digest(checksums, meta["facts"].get("split_offsets")) == meta["facts"]["fingerprint"]
    except (OSError, ValueError, KeyError, TypeError):
        return False


class StoreWriter(ExitStack):
    """A writer that appends to a token store's files, so that memory use does not grow with the source."""

    def __init__(self, folder: Path, version: int) -> None:
        super().__init__()
        self._folder, self._version = folder, version
        self._dtypes = {"offsets": "<i8", "is_target": "?", "first_target": "<i4", "labels": "?", "digests": "<u8"}
        self._files: dict[str, Any] = {}
        self._largest = (-1, "")
        self.length, self._examples = 0, 0
        self._pictures = self.enter_context(PicturesWriter(folder))
        self._write("offsets", [0])

    def start(self, vocabulary_size: int) -> None:
        """Choose the integer type of the token ids. This must be called before any are appended."""
        self._dtypes["tokens"] = "<u2" if vocabulary_size <= 1 << 16 else "<u4"

    def append(self, ids: list[int] | np.ndarray, place: str, ends_document: bool) -> None:
        if len(ids):
            largest = int(self._write("tokens", ids).max())
            if largest > self._largest[0]:
                self._largest = largest, place
            self.length += len(ids)
        if ends_document:
            self._write("offsets", [self.length])
            self._examples += 1

    def append_example(self, ids: list[int] | np.ndarray, is_target: np.ndarray, place: str) -> None:
        self.append(ids, place, ends_document=True)
        is_target[:1] = False  # nothing comes before it to predict it from
        self._write("is_target", is_target)
        self._write("first_target", [is_target.argmax() if is_target.any() else NO_TARGET])

    def append_prompt(self, ids: list[int], place: str, is_usable: bool) -> None:
        """Append a prompt. Its first target is the token that a model will write after it."""
        self.append(ids, place, ends_document=True)
        self._write("is_target", np.zeros(len(ids), bool))
        self._write("first_target", [len(ids) if is_usable else NO_TARGET])

    def append_pictures(self, pictures: Sequence[Picture], ids: list[int], processor: PictureProcessor | None) -> None:
        """Record the pictures, if any, of the example with these `ids`, which must be the last that was appended."""
        if pictures and processor:
            self._pictures.append(self._examples - 1, pictures, processor.end_of_pictures(ids))

    def append_digests(self, digests: Sequence[int]) -> None:
        if self._version > 2:
            self._write("digests", digests)

    def write_labels(self, labels: Sequence[int]) -> None:
        self._write("labels", list(labels))

    def extend(self, shard: Path) -> dict[str, Any]:
        """Append the whole of a shard, which has no pictures, and return the counts that were stored with it."""
        meta = json.loads((shard / "store.json").read_bytes())
        facts, start = meta["facts"], self.length
        for name, (dtype, length) in meta["arrays"].items():
            self._dtypes[name], values = dtype, np.fromfile(shard / f"{name}.bin", dtype)
            self._write(name, values[1:] + start if name == "offsets" else values)
            self.length += length * (name == "tokens")
        if facts["largest_id"] > self._largest[0]:
            self._largest = facts["largest_id"], facts["largest_id_place"]
        return facts["counts"]

    def finish(self, shape: str, **more_facts: Any) -> None:
        """Close the arrays and write `store.json`. `more_facts` are further fields of `TokenStore`."""
        arrays = {
            name: (self._dtypes[name], f.tell() // np.dtype(self._dtypes[name]).itemsize)
            for name, f in self._files.items()
        }
        self._pictures.finish()
        self.close()
        facts = {
            "shape": shape,
            "fingerprint": digest(
                [sha256(self._folder / f"{name}.bin") for name in sorted(arrays)], more_facts.get("split_offsets")
            ),
            "largest_id": self._largest[0],
            "largest_id_place": self._largest[1],
            **more_facts,
        }
        meta = {"format_version": self._version, "arrays": arrays, "facts": facts}
        (self._folder / "store.json").write_text(json.dumps(meta))

    def _write(self, name: str, values: Any) -> np.ndarray:
        if name not in self._files:
            self._files[name] = self.enter_context((self._folder / f"{name}.bin").open("wb"))
        array = np.asarray(values, self._dtypes[name])
        self._files[name].write(array.data)
        return array
