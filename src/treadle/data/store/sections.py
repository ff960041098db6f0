"""Reading a source for its token store, either whole or in sections that several processes can read at once."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from treadle.data.formats.shapes import Chat, Document, Items, Tokens
from treadle.data.formats.unread import Unread
from treadle.data.sources.locating import Located
from treadle.data.sources.passages import Passage, split_passages
from treadle.data.sources.splits import Shares
from treadle.data.store import shards
from treadle.data.store.shards import Reading, Section

ITEM_CHARS = 100  # An encoding costs as much as this many characters, however short its item is.


def is_large(source: Located) -> bool:
    """Return whether a source's files are larger than one shard."""
    return sum(map(_file_size, source.files)) > shards.SHARD_CHARS


def shard_bounds() -> tuple[int, int]:
    """Return the constants that decide where shards end. Shards that were cut in different ways must never be mixed."""
    return shards.SHARD_CHARS, ITEM_CHARS


def read_text(source: Located, shares: Shares) -> Reading:
    return Reading(split_passages(source, shares), lambda: {"shape": "text"})


def read_rows(items: Items, files: Sequence[Path] | None = None) -> Reading:
    """Read a source's rows, or only those in some of its files."""
    return Reading(items.in_files(files) if files else iter(items), lambda: _facts(items.shape, items.unread))


def sections_of(source: Located, shares: Shares, new_items: Callable[[], Items]) -> list[Section]:
    """Divide a source into sections. Only rows of text, without a limit on their number, make more than one.

    How a chat is read may depend on the other rows, and plain text is split by its position in the whole.
    """
    if source.container == "text":
        return [partial(read_text, source, shares)]

    def read(files: Sequence[Path] | None = None) -> Reading:
        return read_rows(new_items(), files)

    if len(source.files) > 1 and not source.rows and isinstance(next(iter(new_items())), Document):
        return [partial(read, list(files)) for files in shards.in_shards(source.files, _file_size)]
    return [read]


def size_of(item: Passage | Document | Chat | Tokens) -> int:
    """Return the size by which an item fills a shard."""
    if isinstance(item, Chat):
        return ITEM_CHARS + sum(len(turn.content) + len(turn.reasoning) for turn in item.turns)
    return ITEM_CHARS + (len(item.ids) if isinstance(item, Tokens) else len(item.text))


def joined_facts(of_sections: list[dict[str, Any]], of_shards: list[dict[str, Any]]) -> dict[str, Any]:
    """Return the facts of a whole store, from those of its sections and the counts of its shards."""
    facts, unread = of_sections[0], Unread()
    if "objections" in facts:
        for each in of_sections:
            unread.record(each["unused_fields"])
            for fields in each["objections"]:
                unread.object_to(*fields)
        facts = _facts(facts["shape"], unread)
    names = dict.fromkeys(name for counts in of_shards for name in counts)
    return facts | {name: np.sum([counts.get(name, 0) for counts in of_shards], 0).tolist() for name in names}


def _facts(shape: str, unread: Unread) -> dict[str, Any]:
    return {"shape": shape, "unused_fields": sorted(unread.names), "objections": list(unread.objections.values())}


def _file_size(file: Path) -> int:
    return file.stat().st_size
