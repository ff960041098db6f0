"""Reading preference data: pairs of a chosen and a rejected reply, as for DPO, or labelled replies, as for KTO."""

import os
import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

from treadle.data.formats import rated
from treadle.data.formats.aliases import with_usual_names
from treadle.data.formats.prompt_text import Fields
from treadle.data.formats.rated import SIDES, VOTE_FIELDS
from treadle.data.formats.shapes import KNOWN, Chat, Items
from treadle.data.formats.turn_masks import with_plain_weights
from treadle.data.formats.turns import Turn, holds_turns, is_turn
from treadle.data.formats.unread import as_flag
from treadle.data.sources.fields import field_name, nested, unpacked
from treadle.data.sources.readers import Record
from treadle.errors import InputError

PAIRS, LABELLED = "pairs", "labelled"
LABELS = ("label", "kto_tag")
PROMPTS = ("prompt", "question", "instruction", "input", "conversations", "conversation", "messages")
BESIDE_A_PROMPT = ("context", "history")
BESIDE_A_CHAT = ("system", "system_prompt", "tools")

_SKIPPED = [Turn("user", "skipped")]
_SPEAKER = re.compile(r"(?:^\s*|\n\n)(Human|Assistant):")  # as in hh-rlhf


class Preferences(Items):
    """An iterable over a source of preferences, as chats in which only what follows the prompt is a target.

    A pair gives two chats, the chosen one first. A labelled reply gives one.
    """

    _has_verdicts = True

    def __post_init__(self) -> None:
        self._renamed = {field_name(name): field_name(column) for name, column in self.source.columns.items()}
        if unknown := self._renamed.keys() - {*KNOWN, *SIDES, *LABELS, *VOTE_FIELDS}:
            raise InputError(
                f"columns of {self.source}: treadle has no field {min(unknown)}. "
                "Map its fields to yours, as in {prompt: question, chosen: better, rejected: worse}."
            )
        self.source = replace(self.source, columns={})  # `_named` applies them instead
        super().__post_init__()
        self._mapped = self._renamed.keys()
        self._names_of_pairs: set[str] = set()  # the field names of the last row that `rated.as_pair` converted
        self._first_places: dict[bool, str] = {}  # the first pair with a prompt field (True), and without (False)
        self.labels = bytearray()  # for each chat so far, whether it is chosen or labelled good

    def __iter__(self) -> Iterator[Chat]:
        for record in self._records():
            self.fields, row = record.fields, self._named(record)
            names = {*row, *map(field_name, record.fields)}
            row = self._with_sides(row, names, record.place) if self.version > 2 else row
            is_pair = set(SIDES) <= {*row, *names} or (self.shape == PAIRS and row.keys() & SIDES)
            shape = PAIRS if is_pair else LABELLED
            chats = self._pair(row, record.place) if shape == PAIRS else [self._labelled(row, record.place)]
            if shape != (self.shape or shape):
                raise InputError(f"{record.place}: the file mixes pairs with labelled replies. Is a field missing?")
            self.shape = shape
            for chat, label in chats:
                self.labels.append(label)
                yield chat if chat.turns == _SKIPPED else self._with_pictures(chat, record)
        if not self.labels:
            raise InputError(f"{self.source} is empty. Point to a file with rows in it.")

    def _recognises(self, names: Collection[str]) -> bool:
        known = set(map(field_name, names))
        known |= {name for name, column in self._renamed.items() if column.partition(".")[0] in known}
        return set(SIDES) <= known or self._are_labelled(known) or (self.version > 2 and rated.compares_replies(known))

    def _are_labelled(self, names: set[str]) -> bool:
        return bool(names & set(LABELS) and super()._recognises(names))

    def _named(self, record: Record) -> dict[str, Any]:
        row = self._without_pictures(record)
        row = with_usual_names(row, self._renamed, record.place) if self.version > 2 else row
        mapped = {name: nested(row, column, record.place) for name, column in self._renamed.items()}
        if lacking := [
            self._renamed[name]
            for name, value in mapped.items()
            if value is None and not (self.shape and name in (*SIDES, *VOTE_FIELDS))
        ]:
            raise InputError(f"{record.place}: the row has no {lacking[0]}. Check the source's `columns`.")
        used = {part for column in self._renamed.values() for part in (column, column.partition(".")[0])}
        row = {name: value for name, value in row.items() if name not in used} | mapped
        both = row.get("output")  # as LLaMA-Factory once stored a pair
        if "chosen" not in row and isinstance(both, list) and [type(each) for each in both] == [str, str]:
            row |= dict(zip(SIDES, row.pop("output"), strict=True))
        return row

    def _with_sides(self, row: dict[str, Any], names: set[str], place: str) -> dict[str, Any]:
        """Return the row with `chosen` and `rejected` fields, if it compares replies in another way, such as by a vote.

        `names` are the row's field names, including those of empty fields.
        """
        if names.issuperset(SIDES):
            chosen, rejected = (self._renamed.get(side, side) for side in SIDES)
            if vote := rated.vote_beside(chosen, rejected, row):
                remedy = f"Leave chosen and rejected out of the source's columns, so that {vote} decides."
                message = f"{vote} says which reply is better, but the columns always choose {chosen}. {remedy}"
                self.unread.object_to(vote, "row", place, message)
            return row
        if self._are_labelled(names):
            return row
        if pair := rated.as_pair(row, names, place):
            self._names_of_pairs = names
        elif names <= self._names_of_pairs:  # Parquet does not name the fields that a row leaves empty
            pair = rated.as_pair(row, self._names_of_pairs, place)
        return pair or row

    def _labelled(self, row: dict[str, Any], place: str) -> tuple[Chat, bool]:
        if not (name := next((name for name in LABELS if name in row), None)):
            raise InputError(
                f"{place}: the row has {', '.join(row)}, but needs chosen and rejected, or a reply and a label. "
                "Name your fields, as in data.train={path: FILE, columns: {chosen: better, rejected: worse}}. "
                "For two replies and a vote, they are {response_a: left, response_b: right, winner: vote}."
            )
        if (label := as_flag(value := row.pop(name))) is None:
            raise InputError(f"{place}: {name} is {value!r:.40}. It must be true or false, or 1 or 0.")
        chat = self._interpret(row, place)[1]
        if not isinstance(chat, Chat) or chat.turns[-1].role != "assistant":
            raise InputError(f"{place}: the row has a {name}, but ends with no reply. Give it prompt and completion.")
        return _trained_from_turn(chat, len(chat.turns) - 1), label

    def _pair(self, row: dict[str, Any], place: str) -> list[tuple[Chat, bool]]:
        if any(_is_missing(row.get(side)) for side in SIDES):
            return _nothing_to_compare(place)
        row = with_plain_weights(row) if self.version > 2 else row
        name = self._prompt_field(row, place)
        # Text that is JSON may be a reply, unless the rest of the row is written so too.
        are_turns = all(holds_turns(row[side]) for side in SIDES) or bool(name and holds_turns(row[name]))
        sides = [self._turns(row[side], side, are_turns, place) for side in SIDES]
        others = {key: row[key] for key in row if key not in (*SIDES, *BESIDE_A_CHAT)}
        own = {name, *self._mapped, *({"input", *BESIDE_A_PROMPT} - self._ignored if name else ())}
        fields = self._fields({key: others[key] for key in others if key in own}, others, place)
        template_args = self._template_args(fields)
        if name:
            self._note_prompt(place, is_stated=True)
            sides = self._after_prompt(sides, fields, name)
        elif len(starts := {side[0].role == "assistant" for side in sides}) > 1:
            raise InputError(f"{place}: only one of chosen and rejected begins with the prompt. Give it both.")
        elif starts == {True}:
            self._require_no_other_prompt(row, {key: others[key] for key in others if key not in fields.used}, place)
            self._note_prompt(place, is_stated=False)
            prompt = _split_off_common_start(sides, place)
            sides = [prompt + side for side in sides]
        used = {*PROMPTS, *fields.used, *(BESIDE_A_PROMPT if name else ())}
        unused = {key: others[key] for key in others if key not in used}
        self.unread.check_row(unused, PAIRS, place, is_mapped=True)
        sides = [self._with_system([replace(turn, is_context=False) for turn in side], row, place) for side in sides]
        first = next((at for at, (a, b) in enumerate(zip(*sides, strict=False)) if a != b), None)
        if first is None or any(side[first].role != "assistant" for side in sides):
            return _nothing_to_compare(place)
        self._check_prompt(sides[0], fields, name if name in fields.used else "chosen")
        chats = (Chat(place, side, self._tools(row, place), template_args) for side in sides)
        return [(_trained_from_turn(chat, first), not number) for number, chat in enumerate(chats)]

    def _note_prompt(self, place: str, is_stated: bool) -> None:
        """Record whether a pair has a field for its prompt, and raise InputError if one lacks a prompt that it needs.

        Two replies may begin alike by chance, so their common prefix is taken as the prompt only if no row states one.
        """
        self._first_places.setdefault(is_stated, place)
        is_lacking = len(self._first_places) > 1 or (self._names_of_pairs and not is_stated)
        if is_lacking and self.version > 2:
            raise InputError(
                f"{self._first_places[False]}: the row has two replies and no prompt. Fill it in, remove the row, or "
                "name the prompt's field, as in data.train={path: FILE, columns: {prompt: query}}."
            )

    def _after_prompt(self, sides: list[list[Turn]], fields: Fields, name: str) -> list[list[Turn]]:
        """Return the chosen and the rejected side as whole chats. `name` is the field that holds the prompt."""
        written = fields.own[name]
        prompt = (transcript := _transcript(written)) or self._prompt(fields, name)
        prompt = prompt[:-1] if prompt[-1] == Turn("assistant", "") else prompt
        is_partial = prompt[-1].role == "assistant" and all(side[0].role == "assistant" for side in sides)
        if is_partial and name == "prompt" and not any(_is_whole_reply(prompt[-1], side[0]) for side in sides):
            space = written[len(written.rstrip()) :] if transcript else ""
            return [[*prompt[:-1], replace(prompt[-1], content=prompt[-1].content + space), *side] for side in sides]
        if transcript:  # after "Assistant:" comes a space
            sides = [[replace(turn, content=turn.content.strip()) for turn in side] for side in sides]
        chats = [_as_whole_chat(prompt, side, f"{fields.place}: {name}") for side in sides]
        if prompt[-1] not in chats[0]:  # the sides are whole chats, which have taken the prompt's place
            fields.used.clear()
        return chats

    def _prompt_field(self, row: dict[str, Any], place: str) -> str | None:
        """Return the name of the field that holds a pair's prompt, or None if there is none.

        A field that `columns` names comes first. Next comes a chat that waits for a reply, since it says more than a
        text.
        """

        def waits(name: str) -> bool:
            return holds_turns(row[name]) and self._listed_turns(row[name], name, place)[-1].role != "assistant"

        present = [name for name in PROMPTS if not _is_missing(row.get(name))]
        present = [name for name in present if name not in self._ignored] or present
        if mapped := [name for name in present if name in self._renamed]:
            return mapped[0]
        return next((name for name in present if present[1:] and waits(name)), present[0] if present else None)

    def _require_no_other_prompt(self, row: dict[str, Any], others: dict[str, Any], place: str) -> None:
        if empty := [name for name in PROMPTS if name in row]:
            raise InputError(f"{place}: {empty[0]} is empty. Fill it in, or remove the row.")
        for name in (name for name, value in others.items() if isinstance(value, str | list) and value):
            remedy = f"If it is, give the source columns: {{prompt: {name}}}."
            self.unread.object_to(name, "row", place, f"the row has no prompt, unless {name} is one. {remedy}")

    def _turns(self, value: Any, name: str, are_turns: bool, place: str) -> list[Turn]:
        if are_turns or not isinstance(value, str):
            if holds_turns(value):
                return self._listed_turns(value, name, place)
            if is_turn(unpacked(value)):
                return self._listed_turns([unpacked(value)], name, place)
        return _transcript(value) or self._reply({"prompt": "", name: value}, ("prompt", name), name, place)


def _is_missing(value: Any) -> bool:
    return value is None or value in ("", []) or value != value  # NaN is how pandas writes a missing value


def _nothing_to_compare(place: str) -> list[tuple[Chat, bool]]:
    """Return a stand-in pair of chats without targets, which is later counted as skipped."""
    return [(Chat(place, _SKIPPED, []), label) for label in (True, False)]


def _as_whole_chat(prompt: list[Turn], side: list[Turn], where: str) -> list[Turn]:
    """Return one side of a pair as a whole chat. It may be one already, with a prompt field that repeats part of it."""
    said = [(turn.role, turn.content.strip()) for turn in side]
    has_question = any(turn.role == "user" for turn in side)
    if side[0].role in ("system", "user") and has_question:
        is_repeated = all((turn.role, turn.content.strip()) in said for turn in prompt if turn.role != "system")
        if is_repeated or prompt[-1].role == "user":
            return [turn for turn in prompt[:1] if turn.role == "system" != side[0].role] + side
    if prompt[-1].role == "assistant" == side[0].role:
        raise InputError(f"{where} ends with a reply, where chosen and rejected would go. Remove that turn.")
    return [side[0], *prompt, *side[1:]] if side[0].role == "system" else prompt + side


def _is_whole_reply(last: Turn, reply: Turn) -> bool:
    """Return whether `last`, the assistant's turn that ends a prompt, is a finished reply and not a prefill.

    It is finished if it calls tools, or if `reply`, which should go on from it, repeats it instead.
    """
    said = last.content.strip()
    return bool(last.calls) or reply.content.strip() == said or (len(said) > 8 and reply.content.startswith(said))


def _transcript(value: Any) -> list[Turn]:
    """Return the turns of a text in hh-rlhf's "Human: ... Assistant: ..." form, or [] for any other value."""
    if not isinstance(value, str) or not value.lstrip().startswith("Human:") or "\n\nAssistant:" not in value:
        return []
    parts = _SPEAKER.split(value)
    roles = ("user" if speaker == "Human" else "assistant" for speaker in parts[1::2])
    return [Turn(role, text.strip()) for role, text in zip(roles, parts[2::2], strict=True)]


def _split_off_common_start(sides: list[list[Turn]], place: str) -> list[Turn]:
    """Remove the whole words with which both sides begin, and return them as the user's turn."""
    common = os.path.commonprefix([side[0].content for side in sides])  # noqa: RUF071
    words = re.match(r".*\s", common, re.DOTALL)
    if not words or not words[0].strip():
        raise InputError(
            f"{place}: the row has no prompt, and chosen and rejected begin with no word in common. Add one, "
            "or name its field, as in data.train={path: FILE, columns: {prompt: query}}."
        )
    for side in sides:
        side[0] = replace(side[0], content=side[0].content[words.end() :])
    return [Turn("user", words[0].rstrip())]


def _trained_from_turn(chat: Chat, first: int) -> Chat:
    """Return the chat with no targets before turn number `first`."""
    before = [replace(turn, is_context=True, trained=None, parts=()) for turn in chat.turns[:first]]
    return replace(chat, turns=before + chat.turns[first:])
