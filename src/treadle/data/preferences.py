"""Rows of preferences: pairs of a chosen and a rejected reply, or single replies with a label."""

import os
import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import chain
from typing import Any

from treadle.data.fields import by_name, field_name, nested, unpacked
from treadle.data.readers import Record, records
from treadle.data.shapes import KNOWN, Chat, Items, holds_turns
from treadle.data.sources import Located
from treadle.data.turns import Turn, is_turn
from treadle.data.unread import Unread, as_flag
from treadle.errors import InputError

PAIRS, LABELLED = "pairs", "labelled"
SIDES = ("chosen", "rejected")
LABELS = ("label", "kto_tag")
PROMPTS = ("prompt", "question", "instruction", "input", "conversations", "conversation", "messages")
BESIDE_A_PROMPT = ("input", "context", "history", "system", "system_prompt", "tools")

_SPEAKER = re.compile(r"(?:^\s*|\n\n)(Human|Assistant):")  # as in hh-rlhf


class Preferences(Items):
    """A pair comes as two chats, the chosen one first. In each, only what follows the prompt is a target."""

    def __init__(self, source: Located, system: str | None = None, unread: Unread | None = None) -> None:
        super().__init__(replace(source, columns={}), system, unread)
        self._renamed = {field_name(name): field_name(column) for name, column in source.columns.items()}
        if unknown := self._renamed.keys() - {*KNOWN, *SIDES, *LABELS}:
            raise InputError(
                f"columns of {source}: treadle has no field {min(unknown)}. "
                "Map its fields to yours, as in {prompt: question, chosen: better, rejected: worse}."
            )
        self.labels = bytearray()  # of the chats so far: whether each is one to prefer

    def __iter__(self) -> Iterator[Chat]:
        for record in chain.from_iterable(records(file, self._recognises) for file in self._source.files):
            if all(value in (None, "") for value in record.fields.values()):  # a blank row
                continue
            self.fields, row = record.fields, self._with_own_names(record)
            shape = PAIRS if set(SIDES) <= row.keys() else LABELLED
            chats = self._pair(row, record.place) if shape == PAIRS else [self._labelled(row, record.place)]
            if shape != (self.shape or shape):
                raise InputError(f"{record.place}: the file mixes pairs with labelled replies. Is a field missing?")
            self.shape = shape
            for chat, label in chats:
                self.labels.append(label)
                yield chat
        if not self.labels:
            raise InputError(f"{self._source} is empty. Point to a file with rows in it.")

    def _recognises(self, names: Collection[str]) -> bool:
        known = set(map(field_name, names))
        known |= {name for name, column in self._renamed.items() if column.partition(".")[0] in known}
        return set(SIDES) <= known or bool(known & set(LABELS) and super()._recognises(known))

    def _with_own_names(self, record: Record) -> dict[str, Any]:
        row = by_name(record.fields, record.place)
        mapped = {name: nested(row, column, record.place) for name, column in self._renamed.items()}
        if lacking := [self._renamed[name] for name, value in mapped.items() if value is None]:
            raise InputError(f"{record.place}: the row has no {lacking[0]}. Check the source's `columns`.")
        row = {name: value for name, value in row.items() if name not in self._renamed.values()} | mapped
        both = row.get("output")  # as LLaMA-Factory once stored a pair
        if "chosen" not in row and isinstance(both, list) and [type(each) for each in both] == [str, str]:
            row |= dict(zip(SIDES, row.pop("output"), strict=True))
        return row

    def _labelled(self, row: dict[str, Any], place: str) -> tuple[Chat, bool]:
        if not (name := next((name for name in LABELS if name in row), None)):
            raise InputError(
                f"{place}: the row has {', '.join(row)}, but needs chosen and rejected, or a reply and a label. "
                "Name your fields, as in data.train={path: FILE, columns: {chosen: better, rejected: worse}}."
            )
        if (label := as_flag(value := row.pop(name))) is None:
            raise InputError(f"{place}: {name} is {value!r:.40}. It must be true or false, or 1 or 0.")
        chat = self._interpret(Record(place, row))[1]
        if not isinstance(chat, Chat) or chat.turns[-1].role != "assistant":
            raise InputError(f"{place}: the row has a {name}, but ends with no reply. Give it prompt and completion.")
        return _from_turn(chat, len(chat.turns) - 1), label

    def _pair(self, row: dict[str, Any], place: str) -> list[tuple[Chat, bool]]:
        name = next((name for name in PROMPTS if row.get(name, "") != ""), None)
        sides = [self._turns(row[side], side, place) for side in SIDES]
        if (is_whole := sides[0][0].role != "assistant") != (sides[1][0].role != "assistant"):
            raise InputError(
                f"{place}: only one of chosen and rejected begins with the prompt. Give it both, or neither."
            )
        if not is_whole:
            prompt = self._prompt_turns(row, name, place) if name else _split_off_common_start(sides, place)
            sides = [prompt + side for side in sides]
        read = {*SIDES, *BESIDE_A_PROMPT, *([] if is_whole else [name])}
        self.unread.beside({key: row[key] for key in row if key not in read}, PAIRS, place, is_mapped=True)
        sides = [self._with_system([replace(turn, is_context=False) for turn in side], row, place) for side in sides]
        shared = next((at for at, (a, b) in enumerate(zip(*sides, strict=False)) if a != b), min(map(len, sides)) - 1)
        tools = self._tools(row, place)
        return [(_from_turn(Chat(place, side, tools), shared), not number) for number, side in enumerate(sides)]

    def _prompt_turns(self, row: dict[str, Any], name: str, place: str) -> list[Turn]:
        turns = _transcript(row[name]) or self._prompt(row, name, place)
        if turns[-1].role == "assistant" and (turns[-1].content or turns[-1].calls):
            raise InputError(
                f"{place}: {name} ends with a reply, where chosen and rejected would go. Remove that turn."
            )
        return turns[:-1] if turns[-1].role == "assistant" else turns

    def _turns(self, value: Any, name: str, place: str) -> list[Turn]:
        if holds_turns(value):
            return self._listed_turns(value, name, place)
        if is_turn(unpacked(value)):
            return self._listed_turns([unpacked(value)], name, place)
        return _transcript(value) or self._reply({"prompt": "", name: value}, ("prompt", name), name, place)


def _transcript(value: Any) -> list[Turn]:
    if not isinstance(value, str) or not value.lstrip().startswith("Human:") or "\n\nAssistant:" not in value:
        return []
    parts = _SPEAKER.split(value)
    roles = ("user" if speaker == "Human" else "assistant" for speaker in parts[1::2])
    return [Turn(role, text.strip()) for role, text in zip(roles, parts[2::2], strict=True)]


def _split_off_common_start(sides: list[list[Turn]], place: str) -> list[Turn]:
    """The whole words with which both texts begin are the user's message."""
    common = os.path.commonprefix([side[0].content for side in sides])  # noqa: RUF071
    words = re.match(r".*\s", common, re.DOTALL)
    if not words or not words[0].strip():
        raise InputError(
            f"{place}: the row has no prompt, and chosen and rejected begin differently. Add one, or name its field, "
            "as in data.train={path: FILE, columns: {prompt: query}}."
        )
    for side in sides:
        side[0] = replace(side[0], content=side[0].content[words.end() :])
    return [Turn("user", words[0].rstrip())]


def _from_turn(chat: Chat, first: int) -> Chat:
    """The chat with no targets before that turn."""
    before = [replace(turn, is_context=True, trained=None, parts=()) for turn in chat.turns[:first]]
    return replace(chat, turns=before + chat.turns[first:])
