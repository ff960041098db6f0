"""Ranking each prompt's distinct replies by score, in a temporary database, so that memory does not grow with them."""

import hashlib
import json
import math
import sqlite3
from collections import deque
from collections.abc import Iterator
from itertools import groupby
from typing import Any, NamedTuple

_TABLES = """
    PRAGMA journal_mode = OFF;
    CREATE TABLE prompts (number INTEGER PRIMARY KEY, digest UNIQUE, fields);
    CREATE TABLE samples (prompt, digest, message, score);
"""
# With `min`, SQLite takes the other bare columns from the row that has that minimum.
_DISTINCT_REPLIES = """
    CREATE TABLE replies AS
    SELECT prompt, message, significant(avg(score)) AS score, min(rowid) AS first FROM samples GROUP BY prompt, digest
"""


class Ranked(NamedTuple):
    """A distinct reply, as a list of turns in JSON, with the mean score of its copies."""

    messages: str
    score: float


class Extremes(NamedTuple):
    """A prompt's highest and lowest replies."""

    prompt: str  # its fields, in JSON
    best: list[Ranked]  # the highest first
    worst: list[Ranked]  # the lowest first
    replies: int  # the number of its distinct replies


def significant(score: float) -> float:
    """Round a score to 12 digits, so that the error in a sum of rewards does not break a tie."""
    return float(f"{score:.12g}")


class Ranking:
    """Collects samples in any order, and gives them back by prompt."""

    def __init__(self) -> None:
        self._database = sqlite3.connect("")  # in a private temporary file, of which only a few megabytes are in memory
        self._database.executescript(_TABLES)
        self._database.create_function("significant", 1, significant)
        self._last_prompt, self._last_number = "", 0
        self.lowest, self.highest = math.inf, -math.inf  # of all scores

    def add(self, prompt: str, messages: list[dict[str, Any]], score: float) -> None:
        if prompt != self._last_prompt:
            execute, key = self._database.execute, _digest(prompt)
            execute("INSERT OR IGNORE INTO prompts VALUES (NULL, ?, ?)", (key, prompt))
            (self._last_number,) = execute("SELECT number FROM prompts WHERE digest = ?", (key,)).fetchone()
            self._last_prompt = prompt
        row = self._last_number, _digest("".join(map(_identity, messages))), json.dumps(messages), score
        self._database.execute("INSERT INTO samples VALUES (?, ?, ?, ?)", row)
        self.lowest, self.highest = min(self.lowest, score), max(self.highest, score)

    def extremes(self, count: int) -> Iterator[Extremes]:
        """Yield each prompt in the order of its first sample, with up to `count` replies from each end.

        Of two replies with one score, the earlier ranks higher, so that neither length nor wording is favoured.
        """
        execute = self._database.execute
        execute(_DISTINCT_REPLIES)
        ranked = execute("SELECT prompt, message, score FROM replies ORDER BY prompt, score DESC, first")
        for number, replies in groupby(ranked, lambda row: row[0]):
            best, worst, total = list[Ranked](), deque[Ranked](maxlen=count), 0
            for _, message, score in replies:
                total += 1
                worst.appendleft(Ranked(message, score))
                if total <= count:
                    best.append(worst[0])
            (prompt,) = execute("SELECT fields FROM prompts WHERE number = ?", (number,)).fetchone()
            yield Extremes(prompt, best, list(worst), total)

    def close(self) -> None:
        self._database.close()


def _identity(message: dict[str, Any]) -> str:
    """Return what makes a reply distinct. The space around its text, and the ids of its tool calls, do not."""
    texts = [str(message.get(name) or "").strip() for name in ("content", "reasoning_content")]
    calls = [call.get("function", call) if isinstance(call, dict) else call for call in message.get("tool_calls") or ()]
    return repr((texts, calls and json.dumps(calls, sort_keys=True)))


def _digest(text: str) -> bytes:
    return hashlib.blake2b(text.encode(), digest_size=16).digest()
