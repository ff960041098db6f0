"""Digests that tell whether two rows ask the same question, which keeps trained prompts out of held-out data.

They have 64 bits, and depend on no seed, chat template or tokenizer.
"""

import hashlib
import json
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np

from treadle.data.formats.turns import Turn

# The columns of a row's digests.
OPENING = 0  # the turns before the first reply, without the system prompt
PROMPT = 1  # the turns before the last reply, without the system prompt
WITH_SYSTEM = 2  # the same, with the row's own system prompt
WHOLE_ROW = 3
COLUMNS = 4
# If a source has fewer prompts than this, and at least this many rows for each, they are instructions, not questions.
FEW_PROMPTS = 10

Digests = tuple[int, int, int, int]


def of_turns(prompt: Sequence[Turn], rest: Any) -> Digests:
    """Return the digests of a row whose turns before the last reply are `prompt`.

    `rest` is whatever else tells two rows with the same prompt apart.
    """
    said = [
        (turn.role, _normalised(turn.content), [(call.name, call.arguments) for call in turn.calls], *_pictures(turn))
        for turn in prompt
    ]
    asked = [turn for turn in said if turn[0] != "system"]
    first_reply = next((number for number, turn in enumerate(asked) if turn[0] == "assistant"), None)
    opening = asked[:first_reply] if first_reply else asked
    return _digest("prompt", opening), _digest("prompt", asked), _digest("system", said), _digest("row", [said, rest])


def of_chat(turns: Sequence[Turn]) -> Digests:
    """Return the digests of a whole chat, whose prompt is everything before its last reply."""
    last = max((number for number, turn in enumerate(turns) if turn.role == "assistant"), default=len(turns))
    return of_turns(turns[:last], [(_normalised(turn.content), turn.calls, *_pictures(turn)) for turn in turns[last:]])


def of_tokens(ids: np.ndarray, is_target: np.ndarray | None) -> Digests:
    """Return the digests of a pre-tokenised row. If its loss mask shows no prompt, the row is hashed whole."""
    starts = np.flatnonzero(is_target[1:] & ~is_target[:-1]) + 1 if is_target is not None else np.zeros(0, int)
    ends = starts[[0, -1]] if len(starts) and starts[-1] > 1 else (len(ids), len(ids))
    opening, prompt, whole = (ids[:end].astype("<i8").tobytes() for end in (*ends, len(ids)))
    return _digest("prompt", opening), _digest("prompt", prompt), _digest("system", prompt), _digest("row", whole)


def with_columns(digests: Sequence[int], columns: dict[str, Any]) -> tuple[int, ...]:
    """Return a row's digests with the columns that its environment reads, which count as a system prompt does.

    The digests of the prompt alone stay, so that a prompt which an earlier stage trained on is still known.
    """
    if not columns:
        return tuple(digests)
    return *digests[:WITH_SYSTEM], _digest("system", [digests[WITH_SYSTEM], columns]), digests[WHOLE_ROW]


def identifying_column(digests: np.ndarray) -> int:
    """Return the first column of digests in which a source's rows differ enough to identify their questions.

    A column has too few distinct values when the rows open with one of a few fixed instructions or greetings, and what
    each is about comes later.
    """
    openings, prompts, with_system, rows = (len(np.unique(column)) for column in digests.T)

    def are_enough(count: int) -> bool:
        return count >= FEW_PROMPTS or (count > 2 and rows < FEW_PROMPTS * count) or count == rows

    # Where each question is asked under many system prompts, the system prompts hold the documents asked about.
    if are_enough(prompts) and with_system < FEW_PROMPTS * prompts:
        return OPENING if are_enough(openings) and prompts < FEW_PROMPTS * openings else PROMPT
    return WITH_SYSTEM if are_enough(with_system) else WHOLE_ROW


def task_column(digests: np.ndarray) -> int:
    """Return the column that identifies the tasks of an environment, for digests that `with_columns` has made.

    Where the prompts alone tell all tasks apart, they are used, so that any later evaluation knows them again.
    """
    usual, prompts, tasks = (
        identifying_column(digests),
        *(len(np.unique(digests[:, at])) for at in (PROMPT, WITH_SYSTEM)),
    )
    return usual if tasks <= 2 or (prompts == tasks and usual < WITH_SYSTEM) else WITH_SYSTEM


def identities(digests: np.ndarray, column: int) -> np.ndarray:
    """Return an identity for each row. Rows that share one must stay in the same split.

    Even where the source has few openings, a chat shares the identity of the row that asks only its opening question.
    That happens when a long conversation is stored once for each of its replies.
    """
    if column != PROMPT:
        return digests[:, column]
    return np.where(np.isin(digests[:, OPENING], digests[:, PROMPT]), digests[:, OPENING], digests[:, PROMPT])


def trained_digests(digests: np.ndarray, column: int) -> np.ndarray:
    """Return the sorted digests that count as seen once these rows have been trained on."""
    own = digests[:, [OPENING, PROMPT] if column in (OPENING, PROMPT) else [column]].ravel()
    return np.union1d(own, _any_continuation(digests)) if column == OPENING else np.unique(own)


def are_seen(digests: np.ndarray, learnt: np.ndarray) -> np.ndarray:
    """Return for each row of `digests` whether it counts as seen, given the sorted digests in `learnt`."""
    if not len(learnt):
        return np.zeros(len(digests), bool)
    own = np.column_stack([_any_continuation(digests), digests[:, PROMPT:]])
    return (learnt.take(learnt.searchsorted(own), mode="clip") == own).any(1)


def _any_continuation(digests: np.ndarray) -> np.ndarray:
    """Return for each row a digest that stands for all chats with the same opening, however they go on."""
    return ~digests[:, OPENING]


def _pictures(turn: Turn) -> list[str]:
    return [picture.digest for picture in turn.pictures]


def _normalised(text: str) -> str:
    """Return the text without differences that a person would overlook: case, spacing and the form of accents."""
    return " ".join(unicodedata.normalize("NFC", text).casefold().split())


def _digest(kind: str, value: Any) -> int:
    data = value if isinstance(value, bytes) else json.dumps(value, sort_keys=True, default=str).encode()
    return int.from_bytes(hashlib.blake2b(data, digest_size=8, person=kind.encode()).digest(), "little")
