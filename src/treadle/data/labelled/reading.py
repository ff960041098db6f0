"""Reading a source's rows as texts or chats, each with its label."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from treadle.data.formats.aliases import with_usual_names
from treadle.data.formats.missing_context import prose_fields
from treadle.data.formats.shapes import KNOWN, Chat, Document, Items
from treadle.data.formats.turns import Turn, holds_turns, read_text
from treadle.data.formats.unread import Objection, Unread
from treadle.data.sources.fields import as_text, field_name, nested, unpacked
from treadle.data.sources.readers import Record, text_lines
from treadle.errors import InputError

LABELS = ("label", "labels")
# One of these is the label if the row has none of `LABELS`. Two of them leave a doubt, which the user must settle.
OTHER_LABELS = (
    *("label_text", "label_name", "category", "categories", "class", "classes", "intent", "sentiment", "emotion"),
    *("topic", "topics", "tag", "tags", "target", "rating", "score", "stars"),
)
TEXTS = (
    *("sentence", "review", "review_text", "content", "message", "comment", "comment_text", "body", "tweet"),
    *("document", "description", "ticket", "utterance", "question", "query", "prompt", "instruction", "input"),
)
HEADINGS = ("title", "subject", "headline")
TEXT_PAIRS = (
    *(("text", "text_pair"), ("text_a", "text_b"), ("text1", "text2"), ("sentence1", "sentence2")),
    *(("question1", "question2"), ("premise", "hypothesis"), ("question", "sentence"), ("question", "passage")),
    *(("query", "passage"), ("query", "document"), ("instruction", "input")),
)
_ROW_NAMES = ("id", "idx", "index", "unnamed: 0")
_NAME_THEM = "Name your fields, as in data.train={path: FILE, columns: {text: complaint, label: team}}."

Cell = str | tuple[str, ...]
"""A row's label as it is written: one text, which is empty if the label is missing, or a list of them."""


class Labelled(NamedTuple):
    """A row's text or chat, its label, and all of its fields as they are stored."""

    item: Document | Chat
    cell: Cell
    fields: dict[str, Any]


class LabelledItems(Items):
    """A reader of a source whose rows are all texts or all chats. The first row decides which fields are read."""

    _has_verdicts = True

    def __post_init__(self) -> None:
        self._renamed = {field_name(name): field_name(column) for name, column in self.source.columns.items()}
        if unknown := self._renamed.keys() - {*KNOWN, "text_pair", "label"}:
            raise InputError(f"columns of {self.source}: treadle has no field {min(unknown)}. {_NAME_THEM}")
        self.source = replace(self.source, columns={})  # `_named` applies them instead
        super().__post_init__()
        self._mapped, self._mapped_columns = self._renamed.keys(), self._renamed.values()
        self.unread = Unread(self._refuse)

    def labelled(self, needs_labels: bool = True, of_chats: bool = False) -> Iterator[Labelled]:
        """Yield each row. With `of_chats`, a field called `answer` is a reply, and never the label of a question."""
        self._needs_labels = needs_labels
        if self.source.container in ("text", "megatron"):
            yield from self._lines()
            return
        label, texts, has_pictures = None, None, False
        for record in self._records():
            row, pictures = self._named(record), self._pictures(record)
            if texts is None:
                names = self._names_in([*record.fields, *row])
                if has_pictures := bool(pictures.columns):  # Each row is then a chat, as pictures must be.
                    names = [name for name in names if name in row or not self._names_pictures([name])]
                    names = [name for name in names if name not in pictures.columns]
                label = self._label_field(names, of_chats, record.place)
                texts = self._text_fields([name for name in names if name != label], row, record.place, has_pictures)
            if texts and not has_pictures and pictures.listed:
                raise InputError(
                    f"{record.place}: the row has a picture, and the first row has no field for one. Give the first "
                    f"row an empty {pictures.columns[0]}, or begin with a row that has a picture."
                )
            cell = as_cell(row.pop(label or "", ""), record.place)
            item = self._text(row, texts, record.place) if texts else self._whole_chat(row, record.place)
            if has_pictures and isinstance(item, Document):
                item = Chat(item.place, [Turn("user", item.text)], [])
            self.shape = "chats" if isinstance(item, Chat) else "text"
            yield Labelled(self._with_pictures(item, record) if isinstance(item, Chat) else item, cell, record.fields)
        if texts is None:
            raise InputError(f"{self.source} is empty. Point to a file with rows in it.")

    def _lines(self) -> Iterator[Labelled]:
        """Yield each line of a text file that is not blank, as a text without a label."""
        if self._needs_labels or self.source.container != "text":
            raise InputError(f"{self.source} has no rows with labels. Give a table or JSON lines with text and label.")
        for file in self.source.files:
            for number, line in enumerate(text_lines(file), 1):
                if text := line.strip():
                    yield Labelled(Document(f"{file}, line {number}", text), "", {"text": line.rstrip("\r\n")})

    def _refuse(self, objection: Objection) -> None:
        if objection.field not in self._ignored:
            raise objection.refusal()

    def _recognises(self, names: Collection[str]) -> float:
        known = set(self._names_in(names))
        has_input = bool(
            known & {"text", *TEXTS, *HEADINGS, *(first for first, _ in TEXT_PAIRS)} or self._is_chat(known)
        )
        has_input |= self._names_pictures(known)
        has_label = bool(known & {*LABELS, *OTHER_LABELS, "answer"}) and len(known) > 1
        return (has_input + has_label) / 2

    def _names_in(self, stored: Collection[str]) -> list[str]:
        """Return a row's field names once `columns` and `data.ignore_fields` are applied. Empty fields count too."""
        names = list(dict.fromkeys(filter(None, map(field_name, stored))))
        mapped = {name: path for name, path in self._renamed.items() if {path, path.partition(".")[0]} & {*names}}
        return [*mapped, *(name for name in names if name not in (*mapped, *mapped.values(), *self._ignored))]

    def _named(self, record: Record) -> dict[str, Any]:
        row = with_usual_names(self._without_pictures(record), self._renamed, record.place)
        mapped = {name: nested(row, column, record.place) for name, column in self._renamed.items()}
        used = {part for column in self._renamed.values() for part in (column, column.partition(".")[0])}
        others = {name: value for name, value in row.items() if name not in (*used, *mapped)}
        return others | {name: value for name, value in mapped.items() if value is not None}

    def _label_field(self, names: list[str], of_chats: bool, place: str) -> str | None:
        for name, column in self._renamed.items():
            if name not in names and (self._needs_labels or name != "label"):
                raise InputError(f"{place}: the row has no {column}. Check the source's `columns`.")
        found = [name for name in LABELS if name in names][:1] or [name for name in OTHER_LABELS if name in names]
        found = found or ["answer"] * ("answer" in names and "answer" not in self._renamed and not of_chats)
        if self._needs_labels and found[1:]:
            remedy = f"Say which, as in data.train={{path: FILE, columns: {{label: {found[0]}}}}}."
            raise InputError(f"{place}: either {found[0]} or {found[1]} could be the label. {remedy}")
        if self._needs_labels and not found:
            pairs = " `treadle reward` learns from chosen and rejected." * ("chosen" in names)
            raise InputError(f"{place}: the row has {', '.join(names)}, and no label. {_NAME_THEM}{pairs}")
        return found[0] if found else None

    def _is_chat(self, names: Collection[str]) -> bool:
        shape = self._shape_of(set(names) - {"text", "input_ids"})
        return bool(shape) and "text" not in self._renamed

    def _text_fields(self, names: list[str], row: dict[str, Any], place: str, has_pictures: bool) -> tuple[str, ...]:
        """Return the fields that together are a row's text, or none if the row is a chat."""
        if "text" in self._renamed:
            return ("text", "text_pair") if "text_pair" in names else ("text",)
        if self._is_chat(names) or holds_turns(row.get("prompt")):
            return ()
        headings = [name for name in HEADINGS if name in names]
        if pair := next((pair for pair in TEXT_PAIRS if set(pair) <= set(names)), None):
            return (*headings, *pair)
        found = ["text"] if "text" in names else [name for name in TEXTS if name in names]
        if not found and has_pictures:
            if others := prose_fields({name: row.get(name) for name in names if name not in (*headings, "caption")}):
                remedy = f"Give the source columns: {{text: {others[0]}}}, or add data.ignore_fields={others[0]}."
                raise InputError(f"{place}: {others[0]} may or may not be meant to go with the picture. {remedy}")
            # A row may lack all of these, so that its pictures are all that is read.
            return tuple(name for name in (*HEADINGS, "text", *TEXTS, "caption") if name not in self._ignored)
        if not found:  # A row's only other field must be its text.
            found = [
                name for name in names if name not in (*_ROW_NAMES, *headings) and not name.endswith(("_id", " id"))
            ]
        if len(found) > 1 or not (found or headings):
            raise InputError(f"{place}: the row has {', '.join(names)}, and which is the text is unclear. {_NAME_THEM}")
        return (*headings, *found)

    def _text(self, row: dict[str, Any], names: tuple[str, ...], place: str) -> Document:
        """Return the row's text fields joined by blank lines, without the white space around each."""
        self.unread.check_row({key: row[key] for key in row if key not in names}, "text", place, is_mapped=True)
        values = [row[name] for name in names if name in row and row[name] == row[name]]  # pandas writes NaN for none
        if any(map(holds_turns, values)):
            remedy = f"To read them, give the source columns: {{messages: {names[-1]}}}."
            raise InputError(f"{place}: the text spells the turns of a chat. {remedy}")
        parts = (read_text(value, place, self.unread).strip() for value in values)
        return Document(place, "\n\n".join(filter(None, parts)))

    def _whole_chat(self, row: dict[str, Any], place: str) -> Chat:
        self.unread.record(row.keys() & {"text", "input_ids"})
        row = {name: value for name, value in row.items() if name not in ("text", "input_ids")}
        if not self._is_chat(row) and holds_turns(row.get("prompt")):
            row["messages"] = row.pop("prompt")
        self.fields = row
        chat = self._interpret(row, place)[1]
        assert isinstance(chat, Chat)
        return as_scored(chat)


def as_scored(chat: Chat) -> Chat:
    """Return the chat with all but its last reply marked as context, which is how a side of a pair is tokenised."""
    *before, last = chat.turns
    if last.role != "assistant" or (before and before[-1].role == "assistant"):
        return chat
    before = [replace(turn, is_context=True, trained=None, parts=()) for turn in before]
    return replace(chat, turns=[*before, replace(last, is_context=False)])


def as_cell(value: Any, place: str) -> Cell:
    """Return a stored label as text with single spaces, or a stored list of labels as a tuple of such texts."""
    if isinstance(listed := unpacked(value), list):
        return tuple(filter(None, (_one_label(each, place) for each in listed)))
    return _one_label(value, place)


def _one_label(value: Any, place: str) -> str:
    if value is None or value != value:  # NaN is how pandas writes a missing value
        return ""
    if not isinstance(value, str | int | float):
        raise InputError(f"{place}: a label must be a text, a number or a list of them, but is {value!r:.60}")
    return " ".join(as_text(value, place).split())
