"""Finding text that a row holds but that its prompt would lack, although the reply may depend on it."""

import re
from collections.abc import Collection, Iterator
from typing import Any

from treadle.data.formats.prompt_text import PARTS, PASSAGES, PASSAGES_OF_A_QUESTION, REQUESTS, Fields
from treadle.data.formats.template_args import TEMPLATE_ARGS
from treadle.data.formats.turns import Turn, holds_turns
from treadle.data.sources.fields import is_empty, unpacked
from treadle.errors import InputError

PHRASE, SENTENCE = 3, 8  # in words. Less than a phrase is a tag, and less than a sentence may be a title
_PERHAPS_NEEDED = (*PASSAGES_OF_A_QUESTION, "document", "documents", "table", "schema")
_CHECKED = {*PARTS, *_PERHAPS_NEEDED, "history", "text"}
_UNSPACED_WORD = re.compile("[\u0e00-\u0e7f\u3040-\u30ff\u4e00-\u9fff]{2}")  # in Thai, Japanese or Chinese
_CAPTIONS = ("text", "caption")
_REPLIES = ("completion", "response", "answer", "output")
_NO_PROSE = re.compile(r"labels?|(.*[_ ])?(id|name|path|url|date|time)")


def lacking_in_chat(fields: Fields, name: str, turns: list[Turn], prefers_prompt: bool) -> Iterator[tuple[str, str]]:
    """Yield the name of each field whose text the chat lacks, with a message. `name` is the prompt's own field.

    With `prefers_prompt`, a question beside a prompt of turns is taken to be there for the rewards, and passes.
    """
    row = {key: value for key, value in fields.all.items() if key not in fields.used}
    if not row.keys() & _CHECKED and not fields.options:
        return
    is_whole_chat = name not in PARTS
    is_listed = is_whole_chat or holds_turns(fields.own.get(name)) or holds_turns(fields.all.get("prompt"))
    chat = "\n".join(turn.content for turn in turns)
    lacking = list(_lacking(row, ("context", *PASSAGES, "history"), chat, PHRASE))
    if not is_whole_chat and not (is_listed and prefers_prompt):
        lacking += _lacking(row, ("instruction", "question"), chat, 1)
        lacking += _lacking(row, ("input",), chat, PHRASE)
    has_reply = turns[-1].role == "assistant" and bool(turns[-1].content)
    # Beside a prompt that has no reply, a story or a text may be the reference.
    if name not in fields.mapped and (has_reply or not (is_listed or name == "prompt")):
        lacking += _lacking(row, _PERHAPS_NEEDED, chat, SENTENCE)
        # A `text` that repeats the question is the example written out, and any other may be what it asks about.
        if not is_listed and "text" in row and not _shows(str(row["text"]), str(fields.own[name])):
            lacking += _lacking(row, ("text",), chat, PHRASE if name == "question" else SENTENCE)
    for key in lacking:
        can_map = not is_listed and key in (*_PERHAPS_NEEDED, "text") and isinstance(row[key], str)
        remedy = f"give the source columns: {{passage: {key}}}" if can_map else "write it into the prompt"
        yield key, f"the row has {key}, which its prompt would lack. If the reply depends on it, {remedy}."
    if (options := fields.options) and any(turn.content == f"\n\n{options.listing}" for turn in turns):
        yield name, f"the row has options, but its {name} is empty. Fill it in, or remove the row."
    if options and not options.occur_in(chat):
        remedy = "Store them as a list of texts beside a question in plain text, or write them into the prompt."
        names = ", ".join(options.fields)
        yield options.fields[0], f"the row has options in {names}, which its prompt would lack. {remedy}"


def lacking_in_text(fields: Fields, text: str) -> Iterator[tuple[str, str]]:
    """Yield the name of each field that a row of text would lose if it were sent as a prompt, with a message."""
    lacking = list(_lacking(fields.others, ("system", "system_prompt", "context", *PASSAGES), text, PHRASE))
    lacking += fields.options.fields[:1] if fields.options and not fields.options.occur_in(text) else ()
    lacking += (name for name in (TEMPLATE_ARGS, "tools") if not is_empty(fields.others.get(name)))
    for name in lacking:
        yield name, f"the row has {name}, which is not read beside text. Give the source columns: {{prompt: text}}."


def lacking_in_document(fields: Fields, text: str) -> Iterator[tuple[str, str]]:
    """Yield the name of each field that may be a prompt to which the row's text is the reply, with a message."""
    for name in _lacking(fields.others, REQUESTS, text, 1):
        remedy = f"If the text is its reply, give the source columns: {{prompt: {name}, completion: text}}."
        either = "To learn the text alone, give the source columns: {text: text}."
        yield name, f"the row has text and {name}. {remedy} {either}"


def _lacking(row: dict[str, Any], names: Collection[str], chat: str, fewest_words: int) -> Iterator[str]:
    """Yield each of `names` whose field has at least `fewest_words` words and does not show in the text `chat`."""
    for name in (name for name in names if name in row and str(row[name]) not in chat):
        texts = list(_texts_within(unpacked(row[name])))
        words = sum(len(text.split()) + len(_UNSPACED_WORD.findall(text)) for text in texts)
        if words >= fewest_words and not _shows(chat, max(texts, key=len)):
            yield name


def _shows(whole: str, part: str) -> bool:
    """Return whether `whole` contains the start of `part`. A chat that was made from a field may have cut it short."""
    return " ".join(part.split())[:60] in " ".join(whole.split())


def _texts_within(value: Any) -> Iterator[str]:
    waiting = [value]
    while waiting:
        if isinstance(value := waiting.pop(), str):
            yield value
        elif isinstance(value, list | tuple | dict):
            waiting += value.values() if isinstance(value, dict) else value


def prose_fields(row: dict[str, Any]) -> list[str]:
    """Return the names of the fields that hold words or turns, and so may be meant for the model."""

    def is_prose(value: Any) -> bool:
        return any(" " in text or text.endswith("?") for text in map(str.strip, _texts_within(value)))

    return [name for name, value in row.items() if not _NO_PROSE.fullmatch(name) and is_prose(unpacked(value))]


def caption_field(row: dict[str, Any], place: str, is_first: bool) -> str | None:
    """Return the field that is the reply to a row's pictures alone, if it has one.

    Raise InputError if the row may hold a question under a name that treadle does not know.
    """
    reply = next((name for name in (*_REPLIES, *_CAPTIONS) if name in row), None)
    if reply in _CAPTIONS:
        questions: list[str] = [name for name in ("query", "problem") if name in row]
        if is_first and ("question_id" in row or str(row[reply]).strip().endswith("?")):
            raise InputError(
                f"{place}: {reply} could be the picture's question or its caption. Say which, with the source's "
                f"columns: {{prompt: {reply}}} or {{completion: {reply}}}."
            )
    else:
        questions = [name for name in (*_CAPTIONS, "query", "problem") if name in row] + prose_fields(row)
    if question := next((name for name in questions if name != reply), None):
        answer = reply or next((name for name in ("solution", "label") if name in row), "REPLY")
        raise InputError(
            f"{place}: the row has a picture and {question}, which the model would not be given. If that is the "
            f"question, give the source columns: {{prompt: {question}, completion: {answer}}}. If it makes no "
            f"difference, add data.ignore_fields={question}."
        )
    return reply
