"""Shapes: what a row's fields mean, recognised from their names."""

from dataclasses import dataclass
from typing import Any

from treadle.data.readers import Record
from treadle.errors import InputError

ROLES = ("system", "user", "assistant")


@dataclass(frozen=True)
class Document:
    place: str
    shape: str
    text: str


@dataclass(frozen=True)
class Chat:
    place: str
    shape: str
    messages: list[dict[str, Any]]


def interpret(record: Record) -> Document | Chat:
    place = record.place
    fields = _by_lower_case(record.fields)
    if "messages" in fields:
        if not isinstance(fields["messages"], list) or not fields["messages"]:
            raise InputError(f"{place}: messages must be a list of turns, each with a role and content.")
        return Chat(place, "messages", [_message(turn, place) for turn in fields["messages"]])
    if "question" in fields and "answer" in fields:
        turns = {"user": fields["question"], "assistant": fields["answer"]}
        return Chat(place, "question/answer", [{"role": role, "content": _text(turns[role], place)} for role in turns])
    if "text" in fields:
        return Document(place, "text", _text(fields["text"], place))
    raise InputError(
        f"{place}: the row has {', '.join(fields) or 'no fields'}, but needs messages, question and answer, or text."
    )


def _by_lower_case(fields: dict[str, Any]) -> dict[str, Any]:
    return {name.strip().lower(): value for name, value in fields.items() if value is not None}


def _message(turn: Any, place: str) -> dict[str, Any]:
    fields = _by_lower_case(turn) if isinstance(turn, dict) else {}
    if "role" not in fields or "content" not in fields:
        raise InputError(f"{place}: each turn needs a role and content, but one is {turn!r:.60}")
    role = str(fields["role"]).strip().lower()
    if role not in ROLES:
        raise InputError(f"{place}: unknown role {fields['role']!r}. Use one of {', '.join(ROLES)}.")
    return {"role": role, "content": _text(fields["content"], place)}


def _text(value: Any, place: str) -> str:
    if not isinstance(value, str | int | float):
        raise InputError(f"{place}: expected text, but found {value!r:.60}")
    text = str(value)
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError(f"{place}: the text holds half of a surrogate pair, such as a cut emoji. Fix it.") from None
    return text
