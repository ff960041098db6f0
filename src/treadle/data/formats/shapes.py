"""Reading a source's rows as documents, chats or token ids.

A row's format, such as Alpaca, ShareGPT or prompt/completion, is called its shape, and is recognised from the names of
its fields.
"""

import json
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from treadle.data.formats import rated
from treadle.data.formats.aliases import SHARED_FIELDS, with_usual_names
from treadle.data.formats.choices import KEY_FIELDS, Numbering, Options, numbering_of
from treadle.data.formats.earlier_versions import FORMAT_VERSION, prompt_before_version_3, row_in_version_1
from treadle.data.formats.missing_context import caption_field, lacking_in_chat, lacking_in_document, lacking_in_text
from treadle.data.formats.prompt_text import REQUESTS, Fields, read_prompt
from treadle.data.formats.reasoning import reasoning_beside
from treadle.data.formats.template_args import TEMPLATE_ARGS, read_template_args
from treadle.data.formats.turn_masks import with_plain_weights
from treadle.data.formats.turns import (
    PICTURE_TAG,
    Turn,
    holds_turns,
    is_part,
    is_turn,
    read_listed_turns,
    read_text,
    read_tools,
    read_turns,
)
from treadle.data.formats.unread import Unread, unread_media, unsupervised_row_advice
from treadle.data.sources.fields import as_list, as_text, by_name, field_name, is_empty, nested, unpacked
from treadle.data.sources.locating import Located
from treadle.data.sources.picture_columns import NO_PICTURES, PictureColumns, RowPictures, is_picture_column
from treadle.data.sources.readers import Record, records
from treadle.errors import InputError
from treadle.types import IGNORE

_SYSTEM = ("system", "system_prompt", "systeminstruction", "system_instruction")
_TOOLS = ("tools", "functions", "toolconfig")
CHAT_FIELDS = (*_SYSTEM, *_TOOLS)
_MASKS = ("assistant_masks", "completion_mask", "loss_mask")
SHAPES = [  # each shape's name, required fields and optional fields; the first that fits is taken
    ("tokens", ("input_ids",), ("labels", "attention_mask", *_MASKS)),
    ("messages", ("messages",), CHAT_FIELDS),
    ("sharegpt", ("conversations",), CHAT_FIELDS),
    ("sharegpt", ("conversation",), CHAT_FIELDS),
    ("alpaca", ("instruction", "output"), ("input", "history", *CHAT_FIELDS)),
    ("alpaca", ("instruction", "response"), ("input", "context", "history", *CHAT_FIELDS)),
    ("prompt/completion", ("prompt", "completion"), CHAT_FIELDS),
    ("prompt/completion", ("prompt", "response"), CHAT_FIELDS),
    ("question/answer", ("question", "answer"), ("context", *CHAT_FIELDS)),
    ("text", ("text",), ()),
    ("messages", ("contents",), CHAT_FIELDS),
    ("question/answer", ("question", "answers"), ("context", *CHAT_FIELDS)),
    ("question/answer", ("question", "response"), ("context", *CHAT_FIELDS)),
    ("input/output", ("input", "output"), CHAT_FIELDS),
]
NEEDED = {name for _, needed, _ in SHAPES for name in needed}
_IN_ANY_CHAT = {"passage", "choices", "reasoning", TEMPLATE_ARGS}
KNOWN = NEEDED | {name for _, _, optional in SHAPES for name in optional} | _IN_ANY_CHAT
_ASKING = {*(needed[0] for _, needed, _ in SHAPES), "chosen"} - {"text"}
_FOR_DPO = "the row compares replies. `treadle dpo` learns from the better and the worse."


@dataclass(frozen=True)
class Document:
    """A row of plain text. `place` names its file and line, for messages."""

    place: str
    text: str


@dataclass(frozen=True)
class Chat:
    """A row that is read as a conversation. `place` names its file and line, for messages."""

    place: str
    turns: list[Turn]
    tools: list[dict[str, Any]]
    template_args: dict[str, Any] = field(default_factory=dict)  # the row's `chat_template_kwargs`
    answers: tuple[str, ...] = ()  # the right answers, if the row lists several or gives an option's position
    # Those of the row's own columns as they are stored, until they are opened. None if it has no such column.
    listed_pictures: tuple[Any, ...] | None = None
    folder: Path = Path()  # that of the row's file, at which relative paths start


@dataclass(frozen=True)
class Tokens:
    """A pre-tokenised row. `place` names its file and line, for messages."""

    place: str
    ids: np.ndarray
    is_target: np.ndarray | None  # the loss mask, or None if the row has neither labels nor a mask
    may_be_padded: bool  # whether the row had no attention mask to show its padding


class _Match(NamedTuple):
    """A row, and the shape that it fits."""

    shape: str
    needed: tuple[str, ...]
    columns: dict[str, str]  # from the names of the shape's fields to the row's
    fields: Fields
    unclaimed: dict[str, Any]  # the fields that neither the shape nor `columns` reach


@dataclass
class Items:
    """An iterable over a source's rows, which must be all documents, all chats or all token ids.

    The attributes `shape` and `unread` are filled in as the rows are read.
    """

    source: Located
    unread: Unread = field(default_factory=Unread)
    version: int = FORMAT_VERSION  # the format version of the token store
    needs_answers: bool = True  # If this is false, a missing answer is read as empty.
    prefers_prompt: bool = False  # whether `prompt` is the prompt whatever else a row has, unless `columns` are given
    ignored: Collection[str] = ()  # the value of `data.ignore_fields`
    takes_pictures: bool = False  # whether the model does; if not, a column of pictures is an unread field

    _has_verdicts = False  # whether the rows rate their replies, so that their reasoning could be a judge's

    def __post_init__(self) -> None:
        """Check the source's `columns`, and prepare to read its rows."""
        self._columns = {field_name(name): field_name(column) for name, column in self.source.columns.items()}
        if unknown := self._columns.keys() - KNOWN:
            raise InputError(
                f"columns of {self.source}: treadle has no field {min(unknown)}. "
                f"Map its fields ({', '.join(sorted(KNOWN))}) to yours, as in {{question: problem, answer: solution}}."
            )
        # Naming a shape's fields chooses it over any other that the row also fits.
        self._shapes = [shape for shape in SHAPES if self._columns.keys() <= _fields_of(shape)]
        if not self._shapes:
            raise InputError(f"columns of {self.source}: {' and '.join(self._columns)} are not fields of one shape.")
        if self.source.picture_column and not self.takes_pictures:
            raise InputError(f"columns of {self.source}: {unread_media('image')}")
        self._unseen_columns = set(self._columns.values())
        self.prefers_prompt &= not self._columns
        self._mapped: Collection[str] = self._columns.keys()
        self._ignored = set(map(field_name, self.ignored)) if self.version > 2 else set()
        self._mapped_columns: Collection[str] = self._columns.values()
        self.shape = ""
        self.has_listed_prompt = False  # whether the last row's prompt was a list of turns
        self.other_columns: dict[str, Any] = {}  # the last row's fields that are no part of its shape
        self.fields: dict[str, Any] = {}  # all of the last row's fields, as they are stored

    def __iter__(self) -> Iterator[Document | Chat | Tokens]:
        return self._items(self._records())

    def in_files(self, files: Sequence[Path]) -> Iterator[Document | Chat | Tokens]:
        """Yield the rows in some of the source's files, which must be of the same kind as the source's first row."""
        return islice(self._items(chain(islice(self._records(), 1), self._records(files))), 1, None)

    def _items(self, rows: Iterable[Record]) -> Iterator[Document | Chat | Tokens]:
        kind = None
        for record in rows:
            self.fields = record.fields
            shape, item = self._interpret(self._named(record), record.place)
            kind, self.shape = kind or type(item), self.shape or shape
            if type(item) is not kind:
                raise InputError(f"{item.place}: a {shape} row among {self.shape} rows. Is a field missing?")
            if not isinstance(item, Chat) and (pictures := self._pictures(record)).listed:
                raise InputError(
                    f"{item.place}: a {shape} row can't hold the picture beside it. Name its question or its caption, "
                    "as in columns: {prompt: question} or {completion: caption}, or add "
                    f"data.ignore_fields={pictures.columns[0]}."
                )
            yield self._with_pictures(item, record) if isinstance(item, Chat) else item
        if kind is None:
            raise InputError(f"{self.source} is empty. Point to a file with rows in it.")
        if self._unseen_columns:
            raise InputError(f"No row of {self.source} has {min(self._unseen_columns)}. Check its `columns`.")

    def _records(self, files: Sequence[Path] = ()) -> Iterator[Record]:
        """Yield the rows of the source, or of some of its files. Blank ones are left out, but count towards `rows`."""
        inherited = SHARED_FIELDS if self.version > 2 else ()
        limit, count = self.source.rows, 0
        for file in files or self.source.files:
            left = limit - count if limit else None
            if left == 0:
                return
            for record in records(file, self._recognises, inherited, checks_quotes=self.version > 2, most_rows=left):
                count += 1
                if not all(value in (None, "") for value in record.fields.values()):
                    yield record._replace(file=file)

    @cached_property
    def _picture_columns(self) -> PictureColumns:
        return PictureColumns(self.source.picture_column, self._ignored, taken={*KNOWN, *self._mapped_columns})

    def _pictures(self, record: Record) -> RowPictures:
        return self._picture_columns.of(record, is_first=not self.shape) if self.takes_pictures else NO_PICTURES

    def _with_pictures(self, chat: Chat, record: Record) -> Chat:
        if not self.takes_pictures:
            return chat
        questions = [turn.content for turn in chat.turns if turn.role == "user"]
        has_tag = any(text.startswith(PICTURE_TAG) or text.endswith(f"\n{PICTURE_TAG}") for text in questions)
        pictures = self._pictures(record)
        listed = pictures.listed if has_tag or pictures.columns else None
        return replace(chat, listed_pictures=listed, folder=record.file.parent)

    def _without_pictures(self, record: Record) -> dict[str, Any]:
        """Return the row's fields by their normalised names, without those that hold or describe its pictures."""
        row = by_name(record.fields, record.place)
        if not (columns := self._pictures(record).columns):
            return row
        self.unread.record([name for name in row if is_picture_column(name) and name not in columns])
        return {name: value for name, value in row.items() if name not in columns and not is_picture_column(name)}

    def _named(self, record: Record) -> dict[str, Any]:
        """Return a row's fields under the normalised names by which its shape is recognised."""
        row = self._without_pictures(record)
        row = with_usual_names(row, self._columns, record.place) if self.version > 2 else row
        asks = {*row, *self._columns} & _ASKING or "text" in self._columns
        if asks or not (pictures := self._pictures(record).listed):
            return row
        # The pictures are the whole prompt, and any text beside them is the reply, as a caption is.
        read = {name: value for name, value in row.items() if name not in self._ignored}
        reply = None if self._columns else caption_field(read, record.place, is_first=not self.shape)
        if self.needs_answers and not (reply or self._columns):
            return row
        named = {"completion" if name == reply else name: value for name, value in row.items()}
        return {"prompt": PICTURE_TAG * len(pictures)} | named

    def _recognises(self, names: Collection[str]) -> float:
        """Return the fraction of its required fields that the best shape finds among `names`, or 0 if none fits."""
        tops = set(map(field_name, names))
        known = tops | {path for path in self._columns.values() if path.partition(".")[0] in tops}
        if shape := self._shape_of(known):
            return self._fraction_present(shape[1], known)
        return 0.5 * self._names_pictures(tops)

    def _names_pictures(self, names: Collection[str]) -> bool:
        return self.takes_pictures and self._picture_columns.are_among(names)

    def _shape_of(self, names: Collection[str]) -> tuple | None:
        """Return the entry of `SHAPES` that fits these field names, or None.

        Without `needs_answers`, a shape also fits if only its prompt is there.
        """
        shapes = self._shapes
        if self.prefers_prompt and "prompt" in names:
            shapes = [shape for shape in shapes if shape[1][0] == "prompt"]
        elif self.version > 2 and not (self.needs_answers or self._columns) and {*REQUESTS, "input"} & {*names}:
            shapes = [shape for shape in shapes if shape[0] != "text"]  # a question is a likelier prompt than `text`
        whole = next((shape for shape in shapes if self._fraction_present(shape[1], names) == 1), None)
        if whole or self.needs_answers:
            return whole
        prompts = [shape for shape in shapes if self._fraction_present(shape[1][:1], names)]
        return max(prompts, key=lambda shape: sum(name in names for name in shape[2]), default=None)

    def _fraction_present(self, fields: tuple[str, ...], names: Collection[str]) -> float:
        return sum(self._columns.get(name, name) in names for name in fields) / len(fields)

    def _match(self, row: dict[str, Any], place: str) -> _Match:
        claimed = self._columns.values()
        if self.version != 2:
            row = row_in_version_1(row, claimed) if self.version == 1 else with_plain_weights(row)
        reached = {path: value for path in claimed if (value := nested(row, path, place)) is not None}
        present = row | reached
        if not (found := self._shape_of(present.keys() - self._ignored) or self._shape_of(present)):
            raise InputError(f"{place}: {self._why_no_shape(row)}")
        shape, needed, optional = found
        optional = [name for name in optional if name not in self._ignored & {"input", "context", "history"}]
        columns = {name: name for name in (*needed, *optional) if name not in claimed} | self._columns
        self._unseen_columns -= present.keys()
        own = {name: present[column] for name, column in columns.items() if column in present}
        unclaimed = {
            name: value
            for name, value in row.items()
            if name not in columns.values() and not any(path.startswith(f"{name}.") for path in reached)
        }
        return _Match(shape, needed, columns, self._fields(own, unclaimed, place), unclaimed)

    def _fields(self, own: dict[str, Any], others: dict[str, Any], place: str) -> Fields:
        return Fields(place, own, {name: others[name] for name in others if name not in self._ignored}, self._mapped)

    def _why_no_shape(self, row: dict[str, Any]) -> str:
        if not self._columns and (task := unsupervised_row_advice(row)):
            return task
        if "label" in row and self._names_pictures(list(map(field_name, self.fields))):
            return "the row has a picture and its label. Use `treadle classify`, or give the picture a caption."
        if empty := [name for name in map(field_name, self.fields) if name in NEEDED and name not in row]:
            return f"{empty[0]} is missing. Fill it in, or remove the row."
        wanted = (" and ".join(self._columns.get(name, name) for name in needed) for _, needed, _ in self._shapes)
        return (
            f"the row has {', '.join(row)}, but needs one of: {'; '.join(wanted)}. Fill in what is missing, or "
            "name your fields, as in data.train={path: FILE, columns: {question: problem, answer: solution}}.\n"
            "`predict` and `eval` take the same value, in quotes, after --data."
            + (" If it compares replies, use `treadle dpo`." if rated.compares_replies(row) else "")
        )

    def _interpret(self, row: dict[str, Any], place: str) -> tuple[str, Document | Chat | Tokens]:
        match = self._match(row, place)
        self.other_columns = {name: value for name, value in row.items() if name not in match.columns.values()}
        if match.shape == "tokens":
            item: Document | Chat | Tokens = _tokens(match.fields.own, place)
        else:
            item = self._document(match.fields) if match.shape == "text" else self._chat(match)
        unused = {name: value for name, value in match.unclaimed.items() if name not in match.fields.used}
        self.unread.check_row(unused, match.shape, place, is_mapped=bool(self._columns))
        return match.shape, item

    def _document(self, fields: Fields) -> Document:
        text = read_text(fields.own["text"], fields.place, self.unread)
        if not self._columns:
            self.unread.check_text_row(text, self.other_columns, fields.place)
        if not self._columns and self.version > 2:
            for name, message in (lacking_in_document if self.needs_answers else lacking_in_text)(fields, text):
                self.unread.object_to(name, "text", fields.place, message, about_prompt=True)
        return Document(fields.place, text)

    def _chat(self, match: _Match) -> Chat:
        fields, place, (name, *reply_names) = match.fields, match.fields.place, match.needed
        self.has_listed_prompt = not reply_names or holds_turns(fields.own[name])
        turns = self._prompt(fields, name) if reply_names else self._listed_turns(fields.own[name], name, place)
        answers = self._right_answers(match, turns) if self.version > 2 else ()
        for reply in reply_names:
            own = fields.own
            if answers and reply in own:  # several right answers are no reply to train on
                own = own | {reply: "" if isinstance(own[reply], list) else answers[0]}
            turns += self._reply(own, (name, reply), match.columns[reply], place)
        if turns[-1].role != "assistant":
            self.unread.check_unanswered_chat(self.other_columns, match.columns[name], place)
        if self.version > 2:
            turns = self._with_reasoning(turns, fields, belongs_to_reply=bool(reply_names) and not self._has_verdicts)
            if rated.are_rated(fields.own.get("answers")):
                self.unread.object_to(match.columns["answers"], "row", place, _FOR_DPO)
        turns = self._with_system(turns, fields.own, place)
        self._check_prompt(turns, fields, name)
        return Chat(place, turns, self._tools(fields.own, place), self._template_args(fields), answers)

    def _right_answers(self, match: _Match, prompt: list[Turn]) -> tuple[str, ...]:
        """Return the right answers of a row that lists several, or the label of the option whose position it gives.

        Other rows give (). If the prompt lists options, and the answer names none of them or is a number that could
        count from either 0 or 1, this records an `Objection` in `unread`: a warning for which the caller may refuse the
        source.
        """
        fields, name = match.fields, _answer_field(match)
        answer, column = fields.all.get(name), match.columns.get(name, name)
        if isinstance(answer, list) and not self.needs_answers and (name in ("answer", "answers", *self._mapped)):
            are_options = name == "answers" and any(key in fields.others for key in KEY_FIELDS)
            if all(isinstance(each, str) for each in answer) and not are_options and column != "answers.text":
                return tuple(as_text(each, fields.place) for each in answer) or ("",)
        if column in self._ignored or not (options := fields.options):
            return ()
        is_listed = options.listing in prompt[-1].content
        if (number := options.number_in(str(answer))) is None:
            if self._names_no_option(answer, options) and is_listed:
                message = f"the answer is {answer!r:.40}, but the row has no such option. Correct or remove the row."
                self.unread.object_to(column, "row", fields.place, message, about_prompt=True)
            return ()
        if self._numbering is None and is_listed:
            message = (
                f"the answer is {number}, and the source's rows do not show whether that counts the options from 0, "
                "counts them from 1 or is an option itself. Write each answer as its option's letter, from A."
            )
            self.unread.object_to(column, "row", fields.place, message, about_prompt=True)
        # A prompt that shows the options in its own way asks for the answer as it is stored.
        if self._numbering in (None, Numbering.TEXTS) or not is_listed:
            return ()
        return ("" if number < 0 else (options.labels or options.texts)[number - self._numbering.value],)

    def _names_no_option(self, answer: Any, options: Options) -> bool:
        """Return whether an answer should name one of the options, but does not.

        An answer longer than one letter may explain its choice, so it passes unless the source's other answers are
        positions among the options.
        """
        if is_empty(answer) or not options.excludes(text := str(answer).strip()):
            return False
        return (len(text) == 1 and text.isalpha()) or self._numbering in (Numbering.FROM_0, Numbering.FROM_1)

    @cached_property
    def _numbering(self) -> Numbering | None:
        """The meaning of this source's numeric answers to multiple-choice rows.

        Finding it takes a pass over the source.
        """
        matches = (self._match(self._named(record), record.place) for record in self._records())
        return numbering_of(
            (options, str(match.fields.all.get(_answer_field(match))))
            for match in matches
            if (options := match.fields.options)
        )

    def _with_reasoning(self, turns: list[Turn], fields: Fields, belongs_to_reply: bool) -> list[Turn]:
        """Return the turns with the row's reasoning field attached to the last reply.

        Beside a whole chat or a rating, such a field could hold a judge's reasoning. So unless `belongs_to_reply` is
        set or `columns` names the field, it is left out and an `Objection` is recorded in `unread`.
        """
        *before, reply = turns
        if reply.role != "assistant" or not (reply.content or reply.calls):
            return turns
        if not (found := reasoning_beside(fields, turns)):
            return turns
        name, reasoning = found
        if belongs_to_reply or name in self._mapped:
            fields.used.add(name)
            return [*before, replace(reply, reasoning=reasoning)]
        remedy = f"If the model should write it before its last reply, give the source columns: {{reasoning: {name}}}."
        self.unread.object_to(name, "row", fields.place, f"the row has {name}, which no reply holds. {remedy}")
        return turns

    def _check_prompt(self, turns: list[Turn], fields: Fields, name: str) -> None:
        """Object to text that the reply may depend on and that the chat lacks. `name` is the prompt's own field."""
        if self.version > 2:
            for key, message in lacking_in_chat(fields, name, turns, self.prefers_prompt):
                self.unread.object_to(self._columns.get(key, key), "row", fields.place, message, about_prompt=True)

    def _template_args(self, fields: Fields) -> dict[str, Any]:
        if self.version < 3:
            return {}
        fields.used.add(TEMPLATE_ARGS)
        return read_template_args(fields.all.get(TEMPLATE_ARGS), fields.place)

    def _with_system(self, turns: list[Turn], fields: dict[str, Any], place: str) -> list[Turn]:
        for name in _SYSTEM:
            if (system := read_text(fields.get(name, ""), place, self.unread)) and turns[0].role != "system":
                turns = [Turn("system", system), *turns]
            elif system and turns[0].content != system:
                if name == "system":
                    raise InputError(f"{place}: the system field and the first turn give two system prompts. Keep one.")
                self.unread.record([f"{name} (where there is another system prompt)"])
        return turns

    def _tools(self, fields: dict[str, Any], place: str) -> list[dict[str, Any]]:
        tools: list[dict[str, Any]] = []
        for name in (name for name in _TOOLS if name in fields):
            value = unpacked(fields[name])
            listed = value.get("tools") if isinstance(value, dict) else value  # as in Bedrock's toolConfig
            if name == "tools" or (
                isinstance(listed, list) and all(isinstance(unpacked(each), dict) for each in listed)
            ):
                tools += [tool for tool in read_tools(value, place) if tool not in tools]
            else:
                self.unread.record([name])
        return tools

    def _listed_turns(self, value: Any, name: str, place: str) -> list[Turn]:
        return read_listed_turns(value, name, place, self.unread, joins_calls=self.version > 1)

    def _prompt(self, fields: Fields, name: str) -> list[Turn]:
        if self.version < 3:
            return prompt_before_version_3(fields.own, name, fields.place, self.unread, self.version)
        return read_prompt(fields, name, self.unread)

    def _reply(self, fields: dict[str, Any], names: tuple[str, str], column: str, place: str) -> list[Turn]:
        """Read a row's reply as turns.

        `names` are the shape's prompt and reply fields, and `column` is the reply's own name.
        """
        reply = fields.get(names[1], "")
        if (answers := _squad_answers(reply, column)) is not None:
            self.unread.record([f"{column} (all but the first)"] * (len(set(map(str, answers))) > 1))
            self.unread.record([f"{column} (where there is none, so that the reply is empty)"] * (not answers))
            reply = answers[0] if answers else ""
        if holds_turns(fields[names[0]]) and is_turn(unpacked(reply)):
            reply = [unpacked(reply)]
        # Text that is JSON may be an answer, unless the prompt is written so too.
        is_json = isinstance(reply, str) and '"' in reply.partition(":")[0] and not holds_turns(fields[names[0]])
        if holds_turns(reply) and not is_json:
            return self._listed_turns(reply, names[1], place)
        if isinstance(reply, list) and all(isinstance(each, str) for each in reply):
            raise InputError(
                f"{place}: {column} is a list of texts, {reply!r:.40}. To train on the first, give the source "
                f"columns: {{{names[1]}: {column}.0}}. To train on the list, store it as JSON text."
            )
        if isinstance(reply, list | dict):
            parts = reply if isinstance(reply, list) else [reply]
            if not all(is_part(part) and "type" in part for part in parts):
                reply = json.dumps(reply, ensure_ascii=False)
        return read_turns([{"role": "assistant", "content": reply}], place, self.unread)


def _fields_of(shape: tuple) -> set[str]:
    name, needed, optional = shape
    return {*needed, *optional, *(() if name in ("tokens", "text") else _IN_ANY_CHAT)}


def _answer_field(match: _Match) -> str:
    """Return the name of the field that holds the reply, or `answer` for a prompt that has no reply."""
    return next((name for name in match.needed[1:] if name in match.fields.own), "answer")


def _squad_answers(value: Any, column: str) -> list | None:
    """Return the texts of SQuAD-style answers, which are all right, or None if the value is something else.

    They are stored as `{"text": [...]}` or `[{"text": ...}]`. A plain list of several texts does not count, since it
    may hold wrong choices.
    """
    if column not in ("answers", "answers.text"):
        return None
    if isinstance(value := unpacked(value), dict) and isinstance(value.get("text"), list):
        return value["text"]
    if not isinstance(value, list):
        return None
    if all(isinstance(each, dict) and {"text", "answer_start"} <= each.keys() for each in value):
        return [each["text"] for each in value]
    return value if column == "answers.text" or (len(value) == 1 and isinstance(value[0], str)) else None


def _tokens(fields: dict[str, Any], place: str) -> Tokens:
    """Read a pre-tokenised row, dropping the padding that its attention mask shows and combining its loss masks."""
    arrays = {name: _integers(value, name, place) for name, value in fields.items() if value != ""}
    ids = arrays.get("input_ids", np.zeros(0, np.int64))
    for name, array in arrays.items():
        if len(array) != len(ids):
            raise InputError(f"{place}: {name} has {len(array)} values for {len(ids)} input_ids. They must match.")
    if arrays.get("attention_mask", ids[:0]).max(initial=0) > 1:
        raise InputError(f"{place}: attention_mask numbers several examples. Give each a row; treadle packs them.")
    real = arrays["attention_mask"] != 0 if "attention_mask" in arrays else np.ones(len(ids), bool)
    if len(inside := np.flatnonzero(real)):  # Only the ends are padding: a mask of `ids != pad` also hides each EOS.
        real[inside[0] : inside[-1]] = True
    if len(bad := ids[real & ((ids < 0) | (ids >= 2**31))]):
        raise InputError(f"{place}: input_ids holds {bad[0]}, which is no token id.")
    masks = [arrays[name] != 0 for name in _MASKS if name in arrays]
    if "labels" in arrays:
        masks.append(arrays["labels"] != IGNORE)
        if (arrays["labels"] != ids)[real & masks[-1]].any():
            raise InputError(f"{place}: labels differ from input_ids. They must be unshifted, with -100 to mask.")
    is_target = np.logical_and.reduce(masks)[real] if masks else None
    return Tokens(place, ids[real], is_target, may_be_padded="attention_mask" not in arrays)


def _integers(value: Any, name: str, place: str) -> np.ndarray:
    values = as_list(value, name, place)
    with suppress(ValueError):
        array = np.array(values)
        if array.ndim == 1 and (array.dtype.kind in "iub" or not values):
            return array.astype(np.int64)
    raise InputError(f"{place}: {name} must be a flat list of whole numbers, but is {values!r:.60}")
