"""Reading a source's rows as prompts for a model to answer, each with its reference answer if the row has one."""

import json
import logging
import math
from collections import Counter
from collections.abc import Collection, Container, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from treadle.data.chat.chat_format import ChatFormat
from treadle.data.chat.messages import as_message
from treadle.data.chat.picture_tokens import pictures_of
from treadle.data.chat.prompt_rows import as_prompt_row
from treadle.data.formats.episode_rows import EnvironmentItems, columns_read
from treadle.data.formats.preferences import Preferences
from treadle.data.formats.shapes import Chat, Document, Items, Tokens
from treadle.data.formats.turns import Call, Turn, is_turn
from treadle.data.formats.unread import Objection, Unread, is_media, unread_media
from treadle.data.pictures.reader import PictureReader, has_pictures
from treadle.data.sources.fields import as_text, by_name, field_name, nested, unpacked
from treadle.data.sources.locating import Located
from treadle.data.sources.readers import text_lines
from treadle.data.store import prompt_digests
from treadle.data.store.megatron import read_megatron
from treadle.errors import InputError
from treadle.pictures.decoding import Picture
from treadle.wording import counted

log = logging.getLogger(__name__)

# The columns that hold the reference answer of a row that has no reply. The last is where verl and DAPO keep it.
ANSWER_COLUMNS = ("answer", "solution", "ground_truth", "reference", "target", "reward_model.ground_truth")
USUAL_REPLY_TOKENS = 256
REPLY_SLACK = 1.25  # a right reply may be this much longer than its reference


@dataclass(frozen=True)
class Prompt:
    """One row of a source, read as a prompt.

    A store of prompts keeps the fields as JSON, so they hold only JSON values.
    """

    place: str
    ids: list[int]
    text: str  # the plain text of the prompt, or of its last turn
    reference: str = ""
    is_plain_text: bool = False
    has_reply: bool = False  # whether training could learn from the row
    turns: list[dict[str, Any]] | None = None  # the prompt's messages, if the row stores a list of turns
    fields: dict[str, Any] = field(default_factory=dict)  # the row as it is stored
    is_templated: bool = False
    tools: list[dict[str, Any]] = field(default_factory=list)
    alternatives: list[str] = field(default_factory=list)  # if the reference lists several right answers
    reference_calls: list[dict[str, Any]] = field(default_factory=list)  # each with a name and arguments
    reference_tokens: int = 0  # how many tokens a model needs to write the reference, with any reasoning
    digests: tuple[int, ...] = ()
    as_row: dict[str, Any] | None = None  # the whole prompt as the fields of a row, if it is a chat
    pictures: tuple[Picture, ...] = ()

    @property
    def summary(self) -> dict[str, Any]:
        """The fields that identify this prompt in files of generated replies."""
        pictures = {"pictures": self.pictures} if self.pictures else {}
        return {"place": self.place, "prompt": self.text, "reference": self.reference, **pictures}


def default_reply_tokens(longest_reference: int) -> int:
    """Return the default limit on a reply's tokens, raised if need be so that the longest reference fits."""
    return max(USUAL_REPLY_TOKENS, 64 * math.ceil(REPLY_SLACK * longest_reference / 64))


@dataclass
class Prompter:
    """A reader that turns texts, chats and rows of sources into prompts, tokenised as they are in training."""

    chat_format: ChatFormat
    vocab_size: int
    is_chat: bool  # whether plain text is a user's message, and not something to continue
    ignored: Collection[str] = ()  # the value of `data.ignore_fields`
    of_preferences: bool = False  # whether sources are read as preference data
    of_rollouts: bool = False  # whether `prompt` and `answer` take precedence over other fields, as in TRL's GRPO
    unread: set[str] = field(default_factory=set)  # the fields seen so far that are in no prompt or reference
    of_episodes: bool = False  # whether the model goes on to make the tool calls, so that no prompt ends with any
    environment_reads: Collection[str] | None = None  # the columns that an environment or agent reads, if there is one
    pictures: PictureReader = field(default_factory=lambda: PictureReader(None))

    @property
    def tokenizer(self) -> Any:
        return self.chat_format.tokenizer

    def of_text(self, text: str, place: str) -> list[int]:
        """Return the token ids of a text prompt, which goes through the chat template if `is_chat` is set."""
        if self.is_chat:
            return self.of_chat(Chat(place, [Turn("user", text)], []))
        tokenizer = self.tokenizer
        start = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
        has_start = bool(tokenizer.bos_token) and text.startswith(tokenizer.bos_token)
        return self._checked(tokenizer.encode(as_text(text, place), add_special_tokens=not has_start) or [start], place)

    def of_chat(self, chat: Chat) -> list[int]:
        """Return the token ids of a chat, ending with the generation prompt."""
        return self.of_rendered(self.chat_format.prompt(chat), chat.place)

    def of_rendered(self, text: str, place: str) -> list[int]:
        """Return the token ids of a text that has been through the chat template."""
        return self._checked(self._ids_of(text, place), place)

    def read(
        self, source: Located, cache: Path, wanted: Container[int] | None = None, to_judge: bool = False
    ) -> Iterator[Prompt]:
        """Yield a prompt for each row of the source, or only for the rows whose numbers are in `wanted`.

        If a chat goes on after its last reply, the whole chat is the prompt. With `to_judge`, the prompt stops before
        that reply instead, and the reply is the reference.
        """
        unread, references = Unread(self._refuse_if_fatal), set[str]()
        rows = (row for at, row in enumerate(self._rows(source, cache, unread)) if wanted is None or at in wanted)
        for item, fields, is_listed in self.pictures.ahead(rows, lambda row: row[0]):
            if isinstance(item, Document):
                prompt = self._from_text(item)
            else:
                prompt = (
                    self._from_chat(item, is_listed, to_judge) if isinstance(item, Chat) else self._from_tokens(item)
                )
            column, stated = _answer_column(fields, item.place)
            if isinstance(item, Chat) and item.answers:
                stated = list(item.answers) if item.answers[1:] else item.answers[0]
            if stated != "" and ((self.of_rollouts and not source.columns) or not prompt.reference):
                prompt = self._with_reference(prompt, stated)
                references.add(column.partition(".")[0])
            prompt = replace(prompt, alternatives=prompt.alternatives or _squad_alternatives(fields, prompt))
            if self.environment_reads is not None:
                prompt = _for_environment(prompt, fields, self.environment_reads)
            self.unread |= unread.names - references
            is_templated = isinstance(item, Chat) or (prompt.is_plain_text and self.is_chat)
            yield replace(prompt, fields=fields, is_templated=is_templated)

    def report_unread(self) -> None:
        if self.unread:
            log.info("These fields are in no prompt: %s.", ", ".join(sorted(self.unread)))

    def _refuse_if_fatal(self, objection: Objection) -> None:
        """Raise InputError if an objection means that the row's prompt would lack something.

        A run that began on a token store before version 3 keeps its prompts, so only media such as images are refused
        there.
        """
        if (name := objection.field) in map(field_name, self.ignored):
            return
        if is_media(name):
            raise objection._replace(message=unread_media(name)).refusal()
        if objection.about_prompt and self.chat_format.version > 2:
            raise objection.refusal()

    def _from_text(self, row: Document) -> Prompt:
        digests = prompt_digests.of_chat([Turn("user", row.text)])
        ids, chat = self.of_text(row.text, row.place), Chat(row.place, [Turn("user", row.text)], [])
        as_row = as_prompt_row(chat, self.chat_format) if self.is_chat else None
        return Prompt(row.place, ids, row.text, is_plain_text=True, digests=digests, as_row=as_row)

    def _from_chat(self, chat: Chat, is_listed: bool, to_judge: bool) -> Prompt:
        if self.of_episodes and has_pictures(chat):
            raise InputError(f"{chat.place}: the row has a picture, and episodes with tools take only text. Remove it.")
        chat = self.pictures.opened(chat)
        last = max((number for number, turn in enumerate(chat.turns) if turn.role == "assistant"), default=None)
        is_reply = last is not None and (to_judge or last == len(chat.turns) - 1) and not chat.turns[last].is_context
        turns, reply = (chat.turns[:last], chat.turns[last or 0]) if is_reply else (chat.turns, Turn("assistant", ""))
        while self.of_episodes and is_reply and turns and (turns[-1].calls or turns[-1].role == "tool"):
            turns = turns[:-1]  # The row is a whole trace, whose calls would give the answer away.
        if self.chat_format.version < 3 and self._was_taken_as_templated(turns, is_listed):
            ids = self.of_rendered(turns[0].content, chat.place)
        else:
            ids = self.of_chat(replace(chat, turns=turns))
        reader = self.chat_format.reader(is_chat=True)
        calls = self.chat_format.as_read_back(reply.calls, chat.tools) if reply.calls else ()
        written = [_as_named(call) for call in reply.calls]
        reference = json.dumps(written if written[1:] else written[0], ensure_ascii=False) if calls else reply.content
        said = self.chat_format.written_calls(reply.calls) if calls else ""
        digests = prompt_digests.of_chat(chat.turns) if is_reply else prompt_digests.of_turns(turns, None)
        if self.of_episodes and is_reply:  # Two traces of one task are the same prompt.
            digests = prompt_digests.of_turns(turns, digests[prompt_digests.WHOLE_ROW])
        return Prompt(
            chat.place,
            ids,
            turns[-1].text if turns else "",
            reader.hidden.sub("", reference),
            has_reply=bool(reference),
            turns=[as_message(turn) for turn in turns] if is_listed else None,
            tools=chat.tools,
            reference_calls=list(map(_as_named, calls or reader.read(reply.content, tools=chat.tools).calls)),
            reference_tokens=len(
                self._ids_of(f"{reply.reasoning}{reply.content}{said or reference * bool(calls)}", chat.place)
            ),
            digests=digests,
            as_row=as_prompt_row(replace(chat, turns=turns), self.chat_format),
            pictures=pictures_of(turns),
        )

    def _was_taken_as_templated(self, turns: list[Turn], is_listed: bool) -> bool:
        """Return whether stores of prompts before version 3 took this text as templated, and so left it alone."""
        if not self.of_rollouts or is_listed or len(turns) != 1:
            return False
        start, tokens = self.tokenizer.bos_token or "", self.chat_format.template.tokens
        return turns[0].content.removeprefix(start).startswith(tuple(token for token in tokens if token != start))

    def _from_tokens(self, row: Tokens) -> Prompt:
        """Return the prompt of a pre-tokenised row. Its last run of targets is the reference reply."""
        start = stop = len(row.ids)
        if row.is_target is not None and row.is_target.any():
            stop = int(np.flatnonzero(row.is_target)[-1]) + 1
            start = int(np.flatnonzero(~row.is_target[:stop]).max(initial=-1)) + 1 or stop
        ids, reply = self._checked(row.ids[:start].tolist(), row.place), row.ids[start:stop].tolist()
        reference = self.chat_format.reader(self.is_chat).read(self.tokenizer.decode(reply))
        return Prompt(
            row.place,
            ids,
            self.tokenizer.decode(ids, skip_special_tokens=True),
            reference.text,
            has_reply=True,
            reference_calls=list(map(_as_named, reference.calls)),
            reference_tokens=len(reply),
            digests=prompt_digests.of_tokens(row.ids, row.is_target),
        )

    def _with_reference(self, prompt: Prompt, stated: Any) -> Prompt:
        """Return the prompt with `stated`, the value of an answer column, as its reference."""
        hidden, listed = self.chat_format.reader(is_chat=False).hidden, unpacked(stated)
        is_list = isinstance(listed, list) and all(isinstance(each, str | int | float) for each in listed)
        # Text such as "[1, 2]" may be one answer, so text is read as a list only if all its items are strings.
        is_list &= listed is stated or (is_list and all(isinstance(each, str) for each in listed))
        alternatives = [hidden.sub("", as_text(each, prompt.place)) for each in listed] if is_list else []
        reference = _as_reference(stated, prompt.place)
        if reference == prompt.reference:
            return replace(prompt, alternatives=alternatives)
        tokens = max(prompt.reference_tokens, len(self._ids_of(reference, prompt.place)))
        return replace(
            prompt,
            reference=hidden.sub("", reference),
            alternatives=alternatives,
            reference_calls=[],
            reference_tokens=tokens,
        )

    def _ids_of(self, text: str, place: str) -> list[int]:
        return self.tokenizer.encode(as_text(text, place), add_special_tokens=False)

    def _checked(self, ids: list[int], place: str) -> list[int]:
        if not ids:
            raise InputError(f"{place}: the prompt has no tokens. Remove the row.")
        if max(ids) >= self.vocab_size:
            raise InputError(f"{place}: token id {max(ids)} is beyond the model's embeddings. Check tokenizer.path.")
        return ids

    def _rows(
        self, source: Located, cache: Path, unread: Unread
    ) -> Iterator[tuple[Document | Chat | Tokens, dict[str, Any], bool]]:
        """Yield each row as an item, with its stored fields and whether it is stored as a list of turns.

        In a text file, each line that is not blank is a row. In Megatron files, each document is one.
        """
        if source.container == "text":
            for file in source.files:
                for number, line in enumerate(text_lines(file), 1):
                    if line.strip():
                        yield Document(f"{file}, line {number}", text := line.rstrip("\r\n")), {"text": text}, False
        elif source.container == "megatron":
            store = read_megatron(source.files[0], source.files[1], cache)
            for number in range(len(store.offsets) - 1):
                start, stop = store.offsets[np.array([number, number + 1])]
                ids, place = store.tokens[start:stop].astype(np.int64), f"{source.files[0]}, document {number}"
                yield Tokens(place, ids, None, False), {"input_ids": ids.tolist()}, False
        else:
            items = self._items(source, unread)
            for item in items:
                values = map(unpacked, items.fields.values())
                has_turns = any(isinstance(value, list) and value and is_turn(value[0]) for value in values)
                yield item, items.fields, items.has_listed_prompt if self.of_rollouts else has_turns

    def _items(self, source: Located, unread: Unread) -> Items:
        """Return the reader of a source of rows: as preferences, as an environment's tasks, or as plain prompts."""
        version, takes_pictures = self.chat_format.version, bool(self.pictures.processor)
        if self.of_preferences:
            return Preferences(source, unread, version, ignored=self.ignored, takes_pictures=takes_pictures)
        reader = (
            partial(Items, takes_pictures=takes_pictures)
            if self.environment_reads is None
            else partial(EnvironmentItems, reads=self.environment_reads)
        )
        return reader(
            source, unread, version, needs_answers=False, prefers_prompt=self.of_rollouts, ignored=self.ignored
        )


def surveyed(prompts: Iterable[Prompt], context: int | None, consequence: str) -> Iterator[Prompt]:
    """Yield the prompts unchanged, and then warn of any that are empty or that fill the model's context.

    `consequence` ends the warning about long prompts, as in "get a null prediction".
    """
    counts, firsts = Counter[str](), dict[str, str]()
    for prompt in prompts:
        fault = "" if prompt.text.strip() else "are empty"
        if context and len(prompt.ids) >= context:
            fault = f"fill the model's context, and {consequence}"
        if fault:
            counts[fault] += 1
            firsts.setdefault(fault, prompt.place)
        yield prompt
    for fault, count in counts.items():
        log.warning("Some prompts %s: %s, of which the first is %s.", fault, counted(count, "row"), firsts[fault])


def _for_environment(prompt: Prompt, fields: dict[str, Any], names: Collection[str]) -> Prompt:
    """Return the prompt with the columns of these `names` in its identity. If it has no text, the row stands for it."""
    text = prompt.text if prompt.text.strip() else json.dumps(fields, ensure_ascii=False, default=str)
    return replace(prompt, text=text, digests=prompt_digests.with_columns(prompt.digests, columns_read(fields, names)))


def _as_named(call: Call) -> dict[str, Any]:
    return {"name": call.name, "arguments": call.arguments}


def _answer_column(fields: dict[str, Any], place: str) -> tuple[str, Any]:
    """Return the name and value of the first of `ANSWER_COLUMNS` that the row fills in, or two empty strings."""
    row = by_name(fields, place)
    found = ((name, nested(row, name, place)) for name in ANSWER_COLUMNS)
    return next(((name, value) for name, value in found if value not in (None, "") and value == value), ("", ""))


def _as_reference(value: Any, place: str) -> str:
    if isinstance(value, str | int | float):
        return as_text(value, place)
    return json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, list | dict) else str(value)


def _squad_alternatives(fields: dict[str, Any], prompt: Prompt) -> list[str]:
    """Return all the SQuAD-style `answers` of a row if its reference is one of several, and else an empty list."""
    answers = nested(by_name(fields, prompt.place), "answers.text", prompt.place)
    is_listed = isinstance(answers, list) and answers[1:] and prompt.reference in answers
    return [as_text(each, prompt.place) for each in answers] if is_listed else []
