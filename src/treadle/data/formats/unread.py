"""Reporting the fields of a row that treadle does not read.

Their names are collected for the log. A field that may change what should be trained on, such as an image or a loss
mask, also gives an `Objection`, for which the caller may refuse the source.
"""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from itertools import dropwhile, pairwise
from typing import Any, NamedTuple

from treadle.data.sources.fields import is_empty, spells_turns, unpacked
from treadle.data.sources.picture_columns import PICTURE_COLUMN, is_picture_column
from treadle.errors import InputError

MOST_NAMED = 20
_MEDIA = re.compile(
    rf"{PICTURE_COLUMN.pattern}|(audio|video|speech)(s|_?(url|path|file)s?)?|pixel_values|input_features"
)
_MASK = re.compile(r"mask|weight|trainable|^train(ing)?($|_on|_detail)|^loss($|_)|^(ignore|skip)($|_loss)")
_INVERTED_MASK = re.compile(r"masked|ignore|skip")
_ANSWERS = (
    *("label", "labels", "target", "class", "sentiment", "summary", "answer", "completion", "response", "output"),
    *("category", "label_text", "label_name", "intent", "emotion", "translation", "reply"),
)
_REPLY_TO = {"prompt": "completion", "question": "answer", "instruction": "output", "input": "output"}
FLAGS = {"0": False, "false": False, "no": False, "1": True, "true": True, "yes": True}


class Objection(NamedTuple):
    """A warning that a field which is not read may matter. The caller decides by its `level` whether it is fatal."""

    field: str
    level: str  # `turn`, `row`, or `text` for a row of plain text, which is sound pretraining data whatever else it has
    place: str
    message: str
    about_prompt: bool = False  # whether it also applies when the row is only read as a prompt to answer

    def refusal(self) -> InputError:
        return InputError(
            f"{self.place}: {self.message} If it makes no difference, add data.ignore_fields={self.field}."
        )


@dataclass
class Unread:
    """A record of the fields in one source's rows that treadle does not read, and of the objections to them."""

    on_objection: Callable[[Objection], None] = lambda objection: None
    names: set[str] = field(default_factory=set)
    objections: dict[tuple[str, str], Objection] = field(default_factory=dict)  # the first for each field and level

    def record(self, names: Collection[str]) -> None:
        """Record the names of unread fields, until there are `MOST_NAMED`."""
        if len(self.names) < MOST_NAMED:
            self.names.update(names)

    def check_turn(self, fields: dict[str, Any], known: Collection[str], what: str, place: str) -> None:
        """Record the fields of a turn or a content part that are not `known`, and object to those that may matter.

        `what` is "turn" or "part", for messages.
        """
        for name in sorted(fields.keys() - known):
            self.record([f"{name} (of a {what})"])
            if is_empty(value := fields[name]):
                continue
            if is_media(name):
                remedy = 'A picture goes into the content, as a part such as {"type": "image", "image": PATH}.'
                self.object_to(name, "turn", place, f"a {what} has {name}, which is not read there. {remedy}")
            elif name in ("tools", "functions", "function_calls"):
                remedy = "Put definitions in the row's `tools`, and calls in a turn's `tool_calls`."
                self.object_to(name, "turn", place, f"a {what} has {name}, which is not read there. {remedy}")
            elif name in ("context", "documents") and len(str(value).split()) > 2:
                message = f"a {what} has {name}, which the chat would lack. Write it into the content."
                self.object_to(name, "turn", place, message, about_prompt=True)
            elif name == "mask" or (
                (is_mask(name) or _is_negative_label(name, value)) and not _is_neutral(name, value)
            ):
                remedy = "Give the turn, or a part of text, a `weight` of 0 or 1 in its place."
                self.object_to(
                    name, "turn", place, f"a {what} has {name}={value!r:.40}, which looks like a mask. {remedy}"
                )

    def check_row(self, others: dict[str, Any], shape: str, place: str, is_mapped: bool) -> None:
        """Record `others`, a row's fields that are no part of its shape, and object to those that may matter.

        `is_mapped` says that `columns` chose the shape.
        """
        self.record(others)
        level = "text" if shape == "text" else "row"
        for name, value in others.items():
            is_a_class = is_mapped and name == "label" and str(value).isdecimal()
            if not is_empty(value) and not is_a_class and (message := _objection(name, value, shape)):
                self.object_to(name, level, place, message)

    def check_text_row(self, text: str, others: dict[str, Any], place: str) -> None:
        """Object if a row that is read as plain text, though no `columns` say so, seems to hold an answer or a chat."""
        either = "To learn the text alone, give the source columns: {text: text}."
        for name in (name for name in _ANSWERS if not is_empty(others.get(name))):
            columns = _columns_for_reply(others, name) or f"prompt: text, completion: {name}"
            remedy = f"To learn to give it, give the source columns: {{{columns}}}."
            self.object_to(name, "text", place, f"the row has text and {name}. {remedy} {either}")
        if spells_turns(text):
            remedy = "To read them, give the source columns: {messages: text}."
            self.object_to("text", "text", place, f"the text spells the turns of a chat. {remedy} {either}")

    def check_unanswered_chat(self, others: dict[str, Any], turns: str, place: str) -> None:
        """Object if a chat that does not end with a reply belongs to a preference pair or a tree of messages.

        `turns` is the name of the field that holds the chat.
        """
        if message := unsupervised_row_advice(others, turns):
            self.object_to("chosen", "row", place, message)

    def object_to(self, name: str, level: str, place: str, message: str, about_prompt: bool = False) -> None:
        """Record an objection and pass it to `on_objection`, unless the field has one at this level already."""
        if (name, level) not in self.objections:
            self.objections[name, level] = Objection(name, level, place, message, about_prompt)
            self.on_objection(self.objections[name, level])


def is_media(name: str) -> bool:
    return bool(_MEDIA.fullmatch(name))


def unread_media(name: str) -> str:
    """Return the message for a row whose field `name` holds media that the model can't be given."""
    if is_picture_column(name):
        return f"the row has {name}, and this model takes no pictures. Choose a vision-language model."
    return f"the row has {name}, but treadle takes only text and pictures. Remove such rows."


def is_mask(name: str) -> bool:
    return bool(_MASK.search(name))


def is_inverted_mask(name: str) -> bool:
    """Return whether a mask's name says that a 1 keeps something out of training."""
    return bool(_INVERTED_MASK.search(name))


def unsupervised_row_advice(fields: dict[str, Any], prompt: str | None = None) -> str | None:
    """Return an explanation and a remedy if a row is a preference pair or a node of a message tree, and else None.

    Supervised training can't take either as it is. `prompt` names the field that holds the prompt, if that is known.
    """
    if "parent_id" in fields:
        return _objection("parent_id", None, "text")
    if not {"chosen", "rejected"} <= fields.keys():
        return None
    chosen = unpacked(fields["chosen"])
    if isinstance(chosen, list) and len(chosen) > 1:
        columns = "messages: chosen"
    else:
        mapped_whole = f"prompt: {prompt}, completion: chosen" if prompt else None
        columns = mapped_whole or _columns_for_reply(fields, "chosen") or "text: chosen"
    return (
        "the row is a preference pair, with its last reply only in chosen and rejected. "
        f"`treadle dpo` learns from both. To use the chosen one as the reply, give the source columns: {{{columns}}}."
    )


def _columns_for_reply(fields: Collection[str], reply: str) -> str | None:
    """Return the `columns` entry that makes the field `reply` the reply to the row's prompt, or None if it has none.

    The entry names no prompt, so that all of the prompt's fields are still read.
    """
    return next((f"{name}: {reply}" for prompt, name in _REPLY_TO.items() if prompt in fields), None)


def _objection(name: str, value: Any, shape: str) -> str | None:
    """Return the message of the objection to an unread field of a row, or None if the field is harmless."""
    if name == "parent_id":
        return "the row is one message of a tree, by parent_id. Join each thread into a row of `messages`."
    if is_media(name):
        return unread_media(name)
    if shape != "text" and _is_negative_label(name, value):
        return (
            f"the row has {name}={value}, which marks a reply to avoid, as for KTO. Keep only the rows to learn from, "
            "or use `treadle dpo preference.loss=kto`."
        )
    if (
        name == "position_ids"
        and isinstance(ids := unpacked(value), list)
        and any(pair == (0, 1) for pair in pairwise(dropwhile(lambda each: each != 2, ids)))
    ):
        return "its position_ids restart, as for several examples. Give each a row; treadle packs them."
    if is_mask(name) and _holds_numbers(value) and not _is_neutral(name, value):
        remedy = "Remove the rows to leave out, or weigh them with an `objective` of your own."
        return f"the row has {name}={value!r:.40}, which looks like a mask or weight. {remedy}"
    return None


def _is_negative_label(name: str, value: Any) -> bool:
    """Return whether a field is a KTO-style label that marks the reply as bad."""
    return name in ("label", "kto_tag") and as_flag(value) is False


def as_flag(value: Any) -> bool | None:
    """Return the truth value of 0, 1, true, false, yes or no, in any spelling, or None for any other value."""
    return FLAGS.get(str(value).strip().lower().removesuffix(".0")) if isinstance(value, str | int | float) else None


def _values(value: Any) -> list:
    return values if isinstance(values := unpacked(value), list) else [value]


def _holds_numbers(value: Any) -> bool:
    return all(as_flag(each) is not None or re.fullmatch(r"[-+.\de]+", str(each)) for each in _values(value)[:8])


def _is_neutral(name: str, value: Any) -> bool:
    """Return whether a mask or weight keeps everything in training, so that ignoring it changes nothing."""
    return all(as_flag(each) is (not is_inverted_mask(name)) for each in _values(value))
