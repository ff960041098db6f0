"""Finding the columns in which a source's rows hold their pictures."""

import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from treadle.data.sources.fields import by_name, field_name, is_empty, unpacked
from treadle.data.sources.readers import Record
from treadle.errors import InputError
from treadle.pictures.decoding import DATA_URL, SUFFIXES, is_picture

PICTURE_COLUMN = re.compile(r"(image|img)(s|_?(url|path|file)s?)?")
_NUMBERED = re.compile(r"image_?(\d+)")
_NAMES_NO_ORIGIN = re.compile(r"(image|img)s?")
_NEVER_PICTURES = ("label", "caption", "chosen", "rejected")


class RowPictures(NamedTuple):
    """The columns in which a row keeps its pictures, and the pictures as they are stored there, both in order."""

    columns: tuple[str, ...] = ()
    listed: tuple[Any, ...] = ()


NO_PICTURES = RowPictures()


class PictureColumns:
    """A finder of a source's pictures: in the column that the user names, or else by name, or else by value."""

    def __init__(self, stated: str, ignored: Collection[str], taken: Collection[str]) -> None:
        """`stated` is the column that the source gives for `image`, if any. Those in `taken` have other meanings."""
        self._stated, self._ignored, self._taken = field_name(stated), ignored, {*taken, *_NEVER_PICTURES}
        self._found: str | None = None  # a column that is known to hold pictures only by its values
        self._last_record: Record | None = None
        self._last_pictures = NO_PICTURES

    def of(self, record: Record, is_first: bool) -> RowPictures:
        """Return a row's pictures. Asking about the same row again costs nothing."""
        if record is not self._last_record:
            row = by_name(record.fields, record.place)
            columns = self._columns(record, row, is_first)
            cells = (unpacked(row.get(column)) for column in columns)
            listed = (each for cell in cells for each in (cell if isinstance(cell, list) else [cell]))
            self._last_pictures = RowPictures(tuple(columns), tuple(each for each in listed if not is_empty(each)))
            self._last_record = record
        return self._last_pictures

    def are_among(self, names: Collection[str]) -> bool:
        """Return whether any of these field names shows by itself that it holds pictures."""
        return any(is_picture_column(name) or name == (self._stated or "file_name") for name in names)

    def _columns(self, record: Record, row: dict[str, Any], is_first: bool) -> list[str]:
        names = [name for name in map(field_name, record.fields) if name not in self._ignored]
        if self._stated:
            if is_first and self._stated not in names:
                raise InputError(f"{record.place}: the row has no {self._stated}. Check the source's `columns`.")
            return [self._stated]
        if record.file.name.lower().startswith("metadata.") and (listed := {"file_name", "file_names"} & {*names}):
            return sorted(listed)  # as in the image folders of `datasets`
        if named := _known_by_name(names, row, record.place):
            return named
        if not self._found:
            # After the first row, a text that merely ends like a file's name is not enough.
            folder = None if is_first else record.file.parent
            others = {name: row.get(name) for name in names if name not in self._taken}
            self._found = _known_by_value(others, folder, record.place)
        return [name for name in names if name == self._found]


def is_picture_column(name: str) -> bool:
    return bool(PICTURE_COLUMN.fullmatch(name))


def _known_by_name(names: list[str], row: dict[str, Any], place: str) -> list[str]:
    """Return those of `names` that are the usual ones for a row's pictures, in the pictures' order."""
    filled = [name for name in names if not is_empty(row.get(name))]
    own = list(filter(_NAMES_NO_ORIGIN.fullmatch, filled))
    if own[1:] and row[own[1]] not in (row[own[0]], [row[own[0]]]) and row[own[0]] != [row[own[1]]]:
        raise InputError(
            f"{place}: the row has both {own[0]} and {own[1]}. List all of its pictures in one, or choose with "
            f"columns: {{image: {own[0]}}}."
        )
    if numbered := {int(found[1]): name for name in names if (found := _NUMBERED.fullmatch(name))}:
        return [*own[:1], *(numbered[number] for number in sorted(numbered))]
    # Of several names, the shortest holds the picture, and the others only say where it came from.
    return sorted(filter(is_picture_column, names), key=lambda name: (name not in filled, len(name)))[:1]


def _known_by_value(row: dict[str, Any], folder: Path | None, place: str) -> str | None:
    """Return the field whose value is a picture, whatever its name. With a `folder`, a path must lead to a file."""

    def holds_picture(name: str, value: Any) -> bool:
        if isinstance(value, list | dict):
            first = value.get("bytes") or value.get("path") if isinstance(value, dict) else next(iter(value), None)
            return holds_picture(name, first)
        if not isinstance(value, str):
            return isinstance(value, bytes) and is_picture(value)
        if value.startswith(("http://", "https://")):  # Data that is only text often links to a thumbnail.
            return name.startswith(("photo", "picture", "image"))
        is_path = value.strip().lower().endswith(SUFFIXES) and "\n" not in value.strip()
        is_there = is_path and (not folder or os.path.isfile(folder / value.strip().replace("\\", "/")))  # noqa: PTH113
        return is_there or value.startswith(("data:image/", DATA_URL))

    found = [name for name, value in row.items() if holds_picture(name, unpacked(value))]
    if found[1:]:
        raise InputError(
            f"{place}: both {found[0]} and {found[1]} hold pictures. Choose with columns: {{image: {found[0]}}}, call "
            "them image_1 and image_2, or name those that the model is not to see in data.ignore_fields."
        )
    return found[0] if found else None
