"""Containers: a file as text, or as rows of fields."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TextIO, cast

from treadle.errors import InputError

CONTAINERS = {".txt": "text", ".text": "text", ".md": "text", ".jsonl": "jsonl", ".ndjson": "jsonl"}
MAX_ROW_CHARS = 256 << 20
BLOCK_CHARS = 1 << 20


class Record(NamedTuple):
    place: str  # for messages, such as "chats.jsonl, line 7"
    fields: dict[str, Any]


def container_of(path: Path) -> str:
    suffix = path.suffix.lower() or ".txt"
    if suffix not in CONTAINERS:
        raise InputError(f"{path}: can't read {suffix} files. treadle reads {', '.join(CONTAINERS)}.")
    return CONTAINERS[suffix]


def text_blocks(path: Path) -> Iterator[str]:
    with _open_text(path) as file:
        while block := file.read(BLOCK_CHARS):
            yield block


def records(path: Path) -> Iterator[Record]:
    with _open_text(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARS), ""), 1):
            place = f"{path}, line {number}"
            if len(line) == MAX_ROW_CHARS:
                raise InputError(f"{place}: the row is over {MAX_ROW_CHARS >> 20} Mi characters. Divide it.")
            if not line.isspace():
                yield Record(place, _json_object(line, place))


def _json_object(text: str, place: str) -> dict[str, Any]:
    try:
        fields = json.loads(text, strict=False)
    except json.JSONDecodeError as error:
        raise InputError(
            f"{place}: broken JSON at character {error.pos + 1} ({error.msg}). Each line must be one whole object."
        ) from None
    except (RecursionError, ValueError):
        raise InputError(f"{place}: the JSON nests hundreds deep or holds an enormous number. Fix the row.") from None
    if not isinstance(fields, dict):
        raise InputError(f'{place}: expected an object such as {{"text": ...}}, but found {text.strip()[:40]}')
    return fields


@contextmanager
def _open_text(path: Path) -> Iterator[TextIO]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            try:
                yield file
            except UnicodeDecodeError as error:
                position = cast(BinaryIO, file.buffer).tell() - len(error.object) + error.start
                raise InputError(f"{path} is not UTF-8 text, at byte {position}. Save it as UTF-8.") from None
    except OSError as error:
        raise InputError(f"Can't read {path}: {error.strerror}.") from None
