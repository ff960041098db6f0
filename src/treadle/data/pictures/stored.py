"""The record of a token store's pictures. It holds where each is and what it showed, and none of its pixels."""

import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from treadle.pictures.decoding import Picture
from treadle.privacy import Readers

FORMAT_VERSION = 1
SUMMARY, LINES, INDEX = "pictures.json", "pictures.jsonl", "pictures.bin"


class StoredPictures:
    """The pictures of a store's examples, in memory-mapped files."""

    def __init__(self, folder: Path) -> None:
        summary = json.loads((folder / SUMMARY).read_bytes())
        self.fingerprint: str = summary["fingerprint"]  # of the pixels, so it does not depend on where the files lie
        self.count: int = summary["count"]
        self.tokens: int = summary["tokens"]
        self.largest = Picture(*summary["largest"])
        self.most_private = [Path(file) for file in summary["most_private"]]  # a file for each set of readers
        self._files_state: str = summary["files_state"]
        # For each example with pictures: its number, the end of its line, and the token at which its last picture ends.
        self._examples, self._line_ends, self._token_ends = np.memmap(folder / INDEX, "<i8", "r").reshape(-1, 3).T
        self._folder, self._lines = folder, np.memmap(folder / LINES, np.uint8, "r")

    @classmethod
    def open(cls, folder: Path) -> "StoredPictures | None":
        return cls(folder) if (folder / SUMMARY).exists() else None

    def __getitem__(self, example: int) -> tuple[Picture, ...]:
        at = int(self._examples.searchsorted(example))
        if at == len(self._examples) or self._examples[at] != example:
            return ()
        return _parsed(self._lines[self._line_ends[at - 1] if at else 0 : self._line_ends[at]].tobytes())

    def cut_at(self, length: int) -> np.ndarray:
        """Return the numbers of the examples whose first `length` tokens do not hold all of their pictures."""
        return self._examples[self._token_ends > length]

    def changed_state(self) -> str | None:
        """Return a digest of the files' sizes and times if any has changed since the store was built, or else None."""
        state = _files_state(self._folder)
        return None if state == self._files_state else state


class PicturesWriter(ExitStack):
    """A writer that appends to the record of a store's pictures, so that memory use does not grow with their number."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder, self._pixels, self._state = folder, hashlib.sha256(), hashlib.sha256()
        self._count = self._tokens = 0
        self._largest: Picture | None = None
        self._by_readers: dict[Readers, str] = {}

    def append(self, example: int, pictures: Sequence[Picture], token_end: int) -> None:
        if not self._count:  # A store without pictures has none of these files.
            self._lines, self._index = (self.enter_context((self._folder / name).open("wb")) for name in (LINES, INDEX))
        self._lines.write(json.dumps(pictures).encode() + b"\n")
        self._index.write(np.array([example, self._lines.tell(), token_end], "<i8").tobytes())
        self._pixels.update(repr((example, [each.digest for each in pictures])).encode())
        for picture in pictures:
            self._count, self._tokens = self._count + 1, self._tokens + picture.tokens
            self._largest = max(self._largest or picture, picture, key=lambda each: each.tokens)
            self._state.update(_file_state(picture))
            self._by_readers.setdefault(Readers.of([Path(picture.source)]), picture.source)

    def finish(self) -> None:
        self.close()
        if self._largest:
            summary = {
                "format_version": FORMAT_VERSION,
                "fingerprint": self._pixels.hexdigest(),
                "count": self._count,
                "tokens": self._tokens,
                "largest": self._largest,
                "most_private": list(self._by_readers.values()),
                "files_state": self._state.hexdigest(),
            }
            (self._folder / SUMMARY).write_text(json.dumps(summary))


def _parsed(line: bytes) -> tuple[Picture, ...]:
    return tuple(Picture(*fields) for fields in json.loads(line))


def _all_pictures(folder: Path) -> Iterator[Picture]:
    with (folder / LINES).open("rb") as lines:
        for line in lines:
            yield from _parsed(line)


def _files_state(folder: Path) -> str:
    state = hashlib.sha256()
    for picture in _all_pictures(folder):
        state.update(_file_state(picture))
    return state.hexdigest()


def _file_state(picture: Picture) -> bytes:
    try:
        status = os.stat(picture.source)  # noqa: PTH116  (A Path for each of a million files would double the time.)
    except OSError:
        return b"missing"
    return repr((status.st_size, status.st_mtime_ns, status.st_ctime_ns)).encode()
