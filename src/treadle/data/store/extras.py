"""A source's other columns, which are not tokenised but are kept on disk for objectives and rewards to read."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from treadle.data.formats.shapes import Document, Items
from treadle.data.sources.fields import as_json_text
from treadle.data.sources.locating import Located
from treadle.data.store.encoding import Encoder
from treadle.errors import InputError
from treadle.files import build_once, content_hash, digest

FORMAT_VERSION = 1


class Extras:
    """The other columns of a source on disk, as one JSON object for each example of its token store."""

    def __init__(self, folder: Path, fingerprint: str) -> None:
        self.fingerprint = fingerprint
        try:
            self._ends = np.memmap(folder / "ends.bin", "<i8", "r")
            self._lines = np.memmap(folder / "rows.jsonl", np.uint8, "r", shape=int(self._ends[-1]))
        except (OSError, ValueError):
            raise InputError(f"The cache folder {folder} is damaged. Delete it, and it will be built again.") from None

    def __getitem__(self, example: int) -> dict[str, Any]:
        return json.loads(self._lines[self._ends[example - 1] if example else 0 : self._ends[example]].tobytes())


def other_columns(source: Located, encoder: Encoder) -> Extras:
    """Return the columns of a source that its shape does not read, writing them to the cache if need be."""
    version, ignored = encoder.chat_format.version, encoder.data.ignore_fields

    def write(folder: Path) -> None:
        items = Items(source, version=version, ignored=ignored, takes_pictures=bool(encoder.pictures.processor))
        with writing_extras(folder, sort_keys=True) as add:
            for item in items:
                if not isinstance(item, Document) or item.text:  # the token store leaves out empty text
                    add(items.other_columns)

    key = digest(FORMAT_VERSION, encoder.content_key(source), *([version, sorted(ignored)] if version > 2 else []))
    folder = build_once(encoder.cache / "extras" / key, write, derived_from=source.files)
    return Extras(folder, content_hash(folder / "rows.jsonl", encoder.cache))


@contextmanager
def writing_extras(folder: Path, sort_keys: bool = False) -> Iterator[Callable[[dict[str, Any]], None]]:
    """Open the files of an `Extras` in `folder`, and yield a function that appends one example's columns."""
    with (folder / "rows.jsonl").open("wb") as lines, (folder / "ends.bin").open("wb") as ends:

        def add(values: dict[str, Any]) -> None:
            lines.write(json.dumps(values, default=as_json_text, sort_keys=sort_keys).encode() + b"\n")
            ends.write(lines.tell().to_bytes(8, "little"))

        yield add
