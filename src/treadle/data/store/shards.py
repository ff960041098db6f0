"""Tokenising a large source in shards, which outlast a kill, and which all processes that share the cache divide.

A shard is a small token store. Its bounds follow from the source alone, and the shards are joined in order, so the
store is the same whoever wrote them. Processes agree through file locks, which end with the process that holds them.
"""

import json
import logging
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from filelock import FileLock, Timeout

from treadle.data.store.token_store import StoreWriter, is_intact
from treadle.errors import InputError
from treadle.files import discard, draft_of, new_draft, publish, write_text, writing
from treadle.privacy import Readers
from treadle.wording import ProgressTimer

log = logging.getLogger(__name__)

T = TypeVar("T")
SHARD_CHARS = 16 << 20  # a few seconds of work on one core


class Reading(NamedTuple):
    """One pass over a section of a source."""

    items: Iterator[Any]
    facts: Callable[[], dict[str, Any]]  # fields of `TokenStore` that are known once all the items have been read


Section = Callable[[], Reading]
"""A part of a source that can be read without reading what comes before it, such as some of its files."""


def in_shards(items: Iterable[T], size_of: Callable[[T], int]) -> Iterator[Iterator[T]]:
    """Divide items into runs whose sizes add up to about `SHARD_CHARS`. A run may be passed over without being read."""
    total = 0

    def shard_of(item: T) -> int:
        nonlocal total
        start, total = total, total + size_of(item)
        return start // SHARD_CHARS

    return (shard for _, shard in groupby(items, shard_of))


@dataclass
class Shards:
    """The shards of one token store, in a folder of the cache that lasts until that store is built.

    Making this object reads nothing. `fill` and `join` must be called within `in_use`.
    """

    folder: Path
    files: Sequence[Path]  # Nobody can read the shards who can't read these.
    find_sections: Callable[[], Sequence[Section]]
    size_of: Callable[[Any], int]  # an item's length in characters
    write: Callable[[Iterator[Any], StoreWriter], dict[str, Any]]  # tokenises items, and returns counts of them
    version: int
    _progress: ProgressTimer = field(default_factory=ProgressTimer)

    @cached_property
    def sections(self) -> Sequence[Section]:
        return self.find_sections()

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Make the folder, and hold a lock in it which shows that this process is at work there.

        If the source is refused, the last process to leave deletes the shards, since a corrected source has others.
        """
        presence = FileLock(self.folder / f"process-{uuid.uuid4().hex}.lock")
        with writing(self.folder), self._whole_folder():
            self.folder.mkdir(exist_ok=True)
            Readers.of(self.files).restrict(self.folder)
            presence.acquire()
        try:
            yield
        except InputError as error:
            presence.release()
            if not isinstance(error.__context__, OSError):  # A file that could not be read may be read next time.
                self._remove_unless_in_use()
            raise
        finally:
            presence.release()

    def fill(self, is_built: Callable[[], bool] = lambda: False) -> None:
        """Write the missing shards, along with any other processes. Return when all exist, or the store `is_built`."""
        with writing(self.folder):
            if done := len(self._written()):
                log.info("%s shards are tokenised already.", f"{done:,}")
            # A process first takes the sections that no other is reading, and then helps with what is left.
            for number in range(len(self.sections)):
                with self._claim(f"section-{number}") as is_ours:
                    if is_ours:
                        self._fill_section(number, is_built)
            for number in range(len(self.sections)):
                while busy := self._fill_section(number, is_built):
                    for name in busy:  # Its writer will either finish it or die.
                        with self._claim(name, waits=True):
                            pass

    def join(self, writer: StoreWriter) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
        """Append all shards to a store. Return the facts of each section, and the counts of each shard."""
        for shard in self._written():
            if not is_intact(shard):
                log.warning("%s is damaged, and is tokenised again.", shard)
                discard(shard)
        self.fill()
        summaries = [json.loads(self._summary(number).read_bytes()) for number in range(len(self.sections))]
        names = [name for summary in summaries for name in summary["shards"]]
        return [summary["facts"] for summary in summaries], [writer.extend(self.folder / name) for name in names]

    def remove(self) -> None:
        """Delete the shards. The store must have been built."""
        if self.folder.exists():
            with writing(self.folder), self._whole_folder():
                shutil.rmtree(self.folder, ignore_errors=True)

    def _remove_unless_in_use(self) -> None:
        with writing(self.folder), self._whole_folder():
            for presence in self.folder.glob("process-*.lock"):
                with self._claim(presence.stem) as has_left:
                    if not has_left:
                        return
            shutil.rmtree(self.folder, ignore_errors=True)

    def _fill_section(self, number: int, is_built: Callable[[], bool]) -> list[str]:
        """Write those of a section's shards that are free, and return the names of those that others are writing."""
        with self._whole_folder():
            summary = self._summary(number)
            known = json.loads(summary.read_bytes())["shards"] if summary.exists() else None
            if is_built() or (known is not None and not self._missing(known)):
                return []
        reading, names = self.sections[number](), list[str]()
        for items in in_shards(reading.items, self.size_of):
            names.append(name := f"{number}-{len(names)}")
            with self._claim(name) as is_ours:
                # In this order, as the shards are deleted only after the store is built.
                is_wanted = is_ours and not (self.folder / name).exists()
                if is_built():
                    return []
                if is_wanted:
                    self._write_shard(items, self.folder / name)
        with self._whole_folder():
            if is_built():
                return []
            write_text(summary, json.dumps({"shards": names, "facts": reading.facts()}))
            return self._missing(names)

    def _write_shard(self, items: Iterator[Any], shard: Path) -> None:
        new_draft(shard)
        with StoreWriter(draft_of(shard), self.version) as writer:
            writer.finish("shard", counts=self.write(items, writer))
        publish(shard)
        if self._progress.is_due():
            log.info("%s shards of about %d MB are tokenised.", f"{len(self._written()):,}", SHARD_CHARS >> 20)

    def _written(self) -> list[Path]:
        return [path for path in self.folder.glob("[0-9]*") if not path.suffix]

    def _missing(self, names: list[str]) -> list[str]:
        return [name for name in names if not (self.folder / name).exists()]

    def _summary(self, number: int) -> Path:
        return self.folder / f"section-{number}.json"

    def _whole_folder(self) -> FileLock:
        """Return the lock that keeps the folder from being deleted."""
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        return FileLock(self.folder.with_suffix(".lock"))

    @contextmanager
    def _claim(self, name: str, waits: bool = False) -> Iterator[bool]:
        """Take a lock, and yield whether that succeeded. Unless it `waits`, it fails if another process has it."""
        lock = FileLock(self.folder / f"{name}.lock", timeout=-1 if waits else 0)
        try:
            lock.acquire()
        except (Timeout, FileNotFoundError):  # The folder is gone once the store is built.
            yield False
            return
        try:
            yield True
        finally:
            lock.release()
