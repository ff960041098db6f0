"""Keeping a judge's verdicts on disk, in an SQLite file that several processes can share and a kill can't damage."""

import os
import sqlite3
import threading
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from treadle.errors import MetricError
from treadle.files import digest

FORMAT_VERSION = 1
LOCK_SECONDS = 600


class VerdictCache:
    """The verdicts of one judge, by a digest of the question. None stands for an answer that could not be read.

    No text of the data is stored. A digest still lets anyone test a guess, so only the owner can open the folder.
    """

    def __init__(self, cache: Path, judge: str) -> None:
        """`judge` is a digest of everything but the question that decides a verdict."""
        self.folder = cache / "verdicts" / digest(FORMAT_VERSION, os.getuid(), judge)
        self._lock = threading.Lock()

    def find(self, questions: Iterable[str]) -> dict[str, str | None]:
        """Return the stored verdicts of those questions that have one."""
        with self._opened() as database:
            return {question: row[0] for question in questions if (row := _stored(database, question))}

    def keep(self, question: str, verdict: str | None) -> str | None:
        """Store a verdict and return it. If another rank has stored one meanwhile, that one stands and is returned."""
        with self._opened() as database:
            database.execute("INSERT OR IGNORE INTO verdicts VALUES (?, ?)", (digest(question), verdict))
            return _stored(database, question)[0]

    def forget_unreadable(self, questions: Iterable[str]) -> None:
        with self._opened() as database:
            keys = [(digest(question),) for question in questions]
            database.executemany("DELETE FROM verdicts WHERE question = ? AND verdict IS NULL", keys)

    @contextmanager
    def _opened(self) -> Iterator[sqlite3.Connection]:
        """Yield the database within a transaction."""
        try:
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            file = self.folder / "verdicts.sqlite"
            with self._lock, closing(sqlite3.connect(file, LOCK_SECONDS)) as database, database:
                database.execute(
                    "CREATE TABLE IF NOT EXISTS verdicts (question TEXT PRIMARY KEY, verdict TEXT) WITHOUT ROWID"
                )
                yield database
        except (OSError, sqlite3.Error) as error:
            raise MetricError(
                f"Can't use the judge's verdicts in {self.folder}: {error}. Free some space, set another data.cache, "
                "or delete that folder if it is damaged."
            ) from None


def _stored(database: sqlite3.Connection, question: str) -> Any:
    """Return the row that holds a question's verdict, or None if there is no such row."""
    return database.execute("SELECT verdict FROM verdicts WHERE question = ?", (digest(question),)).fetchone()
