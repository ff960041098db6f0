"""A source's rows as prompts for a model to answer, each with the reply that it should give, if the row has one."""

import datetime
import json
import logging
import re
from collections import Counter
from collections.abc import Collection, Container, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from treadle.data.fields import as_text, by_name, field_name, unpacked
from treadle.data.megatron import read_megatron
from treadle.data.preferences import Preferences
from treadle.data.readers import text_lines
from treadle.data.shapes import Chat, Document, Items, Tokens
from treadle.data.sources import Located
from treadle.data.template import Template, template_of
from treadle.data.tokenizer import hidden_tokens
from treadle.data.turns import Turn, is_turn
from treadle.data.unread import Objection, Unread, is_media
from treadle.errors import InputError

log = logging.getLogger(__name__)

ANSWER_COLUMNS = ("answer", "solution", "ground_truth", "reference", "target")  # of a row that has no reply


@dataclass(frozen=True)
class Prompt:
    place: str
    ids: list[int]
    text: str  # the last thing that the model is told
    reference: str = ""
    is_plain_text: bool = False
    has_reply: bool = False  # whether training could learn from the row
    turns: list[dict[str, str]] | None = None  # if the row is stored as a list of them
    fields: dict[str, Any] = field(default_factory=dict)  # the row as it is stored
    is_templated: bool = False

    @property
    def summary(self) -> dict[str, str]:
        """For the files that keep replies."""
        return {"place": self.place, "prompt": self.text, "reference": self.reference}


@dataclass
class Prompter:
    """Writes prompts as training writes them."""

    tokenizer: Any
    vocab_size: int
    is_chat: bool  # whether plain text is a user's message, and not something to continue
    system: str | None = None
    date: datetime.date | None = None
    ignored: Collection[str] = ()  # as `data.ignore_fields`
    special_tokens: Collection[str] = ()  # as `tokenizer.special_tokens`
    of_preferences: bool = False  # whether sources are read as those of preference tuning
    of_rollouts: bool = False  # whether they are read as TRL's GRPO would, with the `prompt` and `answer` fields first
    unread: set[str] = field(default_factory=set)  # the fields so far that are in no prompt

    @cached_property
    def template(self) -> Template:
        return template_of(self.tokenizer, self.date)

    @cached_property
    def hidden(self) -> dict[int, str]:
        return hidden_tokens(self.tokenizer, self.special_tokens)

    @cached_property
    def _hidden_text(self) -> re.Pattern:
        return re.compile("|".join(map(re.escape, sorted(self.hidden.values(), key=len, reverse=True))) or "(?!)")

    def of_text(self, text: str, place: str) -> list[int]:
        if self.is_chat:
            return self.of_chat(Chat(place, [Turn("user", text)], []))
        tokenizer = self.tokenizer
        start = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
        has_start = bool(tokenizer.bos_token) and text.startswith(tokenizer.bos_token)
        return self._checked(tokenizer.encode(as_text(text, place), add_special_tokens=not has_start) or [start], place)

    def of_chat(self, chat: Chat) -> list[int]:
        if self.system and not any(turn.role == "system" for turn in chat.turns[:1]):
            chat = replace(chat, turns=[Turn("system", self.system), *chat.turns])
        if not chat.turns:
            raise InputError(f"{chat.place}: nothing comes before the reply. Give the row a question, or remove it.")
        text = as_text(self.template.apply(self.template.without_own_marks(chat), ask_for_reply=True), chat.place)
        return self._checked(self.tokenizer.encode(text, add_special_tokens=False), chat.place)

    def read(
        self, source: Located, cache: Path, wanted: Container[int] | None = None, to_judge: bool = False
    ) -> Iterator[Prompt]:
        """The rows whose numbers are `wanted`, or all. A chat that goes on after its last reply is answered at its
        end, or `to_judge` at that reply."""
        unread = Unread(self._heed, self.unread)
        for number, (item, fields, is_listed) in enumerate(
            _rows(source, cache, unread, self.of_preferences, self.of_rollouts)
        ):
            if wanted is not None and number not in wanted:
                continue
            if isinstance(item, Document):
                prompt = Prompt(item.place, self.of_text(item.text, item.place), item.text, is_plain_text=True)
            else:
                prompt = (
                    self._from_chat(item, is_listed, to_judge) if isinstance(item, Chat) else self._from_tokens(item)
                )
            stated = _answer_column(fields, item.place) if self.of_rollouts and not source.columns else ""
            reference = self._hidden_text.sub("", stated or prompt.reference or _answer_column(fields, item.place))
            is_templated = isinstance(item, Chat) or (prompt.is_plain_text and self.is_chat)
            yield replace(prompt, fields=fields, reference=reference, is_templated=is_templated)

    def report_unread(self) -> None:
        if self.unread:
            log.info("These fields are in no prompt: %s.", ", ".join(sorted(self.unread)))

    def _heed(self, objection: Objection) -> None:
        if is_media(name := objection.field) and name not in map(field_name, self.ignored):
            raise InputError(
                f"{objection.place}: the row has {name}, and treadle prompts with text alone. "
                f"If it makes no difference, add data.ignore_fields={name}."
            )

    def _from_chat(self, chat: Chat, is_listed: bool, to_judge: bool) -> Prompt:
        last = max((number for number, turn in enumerate(chat.turns) if turn.role == "assistant"), default=None)
        is_reply = last is not None and (to_judge or last == len(chat.turns) - 1) and not chat.turns[last].is_context
        turns, reply = (chat.turns[:last], chat.turns[last or 0]) if is_reply else (chat.turns, Turn("assistant", ""))
        if self.of_rollouts and not is_listed and len(turns) == 1 and self._is_templated(turns[0].content):
            ids = self._checked(self.tokenizer.encode(turns[0].content, add_special_tokens=False), chat.place)
        else:
            ids = self.of_chat(replace(chat, turns=turns))
        calls = [{"name": call.name, "arguments": call.arguments} for call in reply.calls]
        reference = json.dumps(calls if calls[1:] else calls[0], ensure_ascii=False) if calls else reply.content
        listed = [{"role": turn.role, "content": turn.content} for turn in turns] if is_listed else None
        return Prompt(chat.place, ids, turns[-1].content if turns else "", reference, False, bool(reference), listed)

    def _is_templated(self, text: str) -> bool:
        """Whether it begins as the chat template's own text does."""
        start = self.tokenizer.bos_token or ""
        return text.removeprefix(start).startswith(tuple(token for token in self.template.tokens if token != start))

    def _from_tokens(self, row: Tokens) -> Prompt:
        """The reply is the last run of targets."""
        start = stop = len(row.ids)
        if row.is_target is not None and row.is_target.any():
            stop = int(np.flatnonzero(row.is_target)[-1]) + 1
            start = int(np.flatnonzero(~row.is_target[:stop]).max(initial=-1)) + 1 or stop
        ids, reply = self._checked(row.ids[:start].tolist(), row.place), row.ids[start:stop].tolist()
        text, reference = self.tokenizer.decode(ids, skip_special_tokens=True), self.tokenizer.decode(reply)
        return Prompt(row.place, ids, text, reference, has_reply=True)

    def _checked(self, ids: list[int], place: str) -> list[int]:
        if not ids:
            raise InputError(f"{place}: the prompt has no tokens. Remove the row.")
        if max(ids) >= self.vocab_size:
            raise InputError(f"{place}: token id {max(ids)} is beyond the model's embeddings. Check tokenizer.path.")
        return ids


def surveyed(prompts: Iterable[Prompt], context: int | None, fate: str) -> Iterator[Prompt]:
    """The same prompts, and then a warning of those that are empty, or too long to answer and meet that `fate`."""
    counts, firsts = Counter[str](), dict[str, str]()
    for prompt in prompts:
        is_long = context and len(prompt.ids) >= context
        if fault := f"fill the model's context, and {fate}" if is_long else "" if prompt.text.strip() else "are empty":
            counts[fault] += 1
            firsts.setdefault(fault, prompt.place)
        yield prompt
    for fault, count in counts.items():
        log.warning("%d prompts %s. The first: %s.", count, fault, firsts[fault])


def _rows(
    source: Located, cache: Path, unread: Unread, of_preferences: bool, of_rollouts: bool
) -> Iterator[tuple[Document | Chat | Tokens, dict[str, Any], bool]]:
    """Each with its fields, and whether it is stored as turns. Of plain text, each line that is not blank; of
    Megatron files, each document."""
    if source.container == "text":
        for file in source.files:
            for number, line in enumerate(text_lines(file), 1):
                if line.strip():
                    yield Document(f"{file}, line {number}", text := line.rstrip("\r\n")), {"text": text}, False
    elif source.container == "megatron":
        store = read_megatron(source.files[0], source.files[1], cache)
        for number in range(len(store.offsets) - 1):
            start, stop = store.offsets[np.array([number, number + 1])]
            ids = store.tokens[start:stop].astype(np.int64)
            yield Tokens(f"{source.files[0]}, document {number}", ids, None, False), {"input_ids": ids.tolist()}, False
    else:
        items = (
            Preferences(source, unread=unread)
            if of_preferences
            else Items(source, unread=unread, needs_answers=False, prefers_prompt=of_rollouts)
        )
        for item in items:
            values = map(unpacked, items.fields.values())
            has_turns = any(isinstance(value, list) and value and is_turn(value[0]) for value in values)
            yield item, items.fields, items.has_listed_prompt if of_rollouts else has_turns


def _answer_column(fields: dict[str, Any], place: str) -> str:
    row = by_name(fields, place)
    value = next((row[name] for name in ANSWER_COLUMNS if row.get(name, "") != ""), "")
    if isinstance(value, str | int | float):
        return as_text(value, place) if value == value else ""
    return json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, list | dict) else str(value)
