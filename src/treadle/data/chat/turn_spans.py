"""Finding where each turn lies in a rendered chat, for any chat template, so that the loss can be masked by turn.

Searching for a reply's text would also find it in the question, and rendering growing prefixes fails with templates
that rewrite earlier turns. So the chat is rendered twice, once with a mark such as "zqEND3qz" at the end of each turn.
A reply starts after the previous mark and the generation prompt, and ends with the first closing token after its own
mark.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from treadle.data.chat.template import Template
from treadle.data.formats.shapes import Chat
from treadle.data.formats.turns import PICTURE, Turn
from treadle.errors import InputError

_MARK = re.compile(r"zq(END|WHY|CALL\d+x)(\d+)qz")
_INNER_MARK = re.compile(r"zq(?:WHY|CALL\d+x)\d+qz")
_HIDDEN = re.compile(r"(?:(?:<think>\s*)?</think>\s*)?zqHIDDEN(\d+)qz")  # with any empty block before it
_INLINE_REASONING = re.compile(r".*</think>\s*", re.DOTALL)


class Span(NamedTuple):
    """A range of characters that belongs to one turn of a rendered chat, and whether it is trained on."""

    turn: int
    start: int  # in characters
    stop: int
    trained: bool


@dataclass(frozen=True)
class Rendered:
    """A chat as the template writes it, with the positions of its turns."""

    text: str
    spans: list[Span]  # of two that overlap, the later one counts
    prompt_ends: dict[int, int]  # by the number of a reply's turn, where its generation prompt ends
    left_out: int = 0  # turns and pieces of reasoning that the template does not write
    silenced: int = 0  # pieces of reasoning that are left out because the prompt turns reasoning off


@dataclass(frozen=True)
class _Layout:
    """A rendered chat, with the positions at which the marks were found in a marked copy of it."""

    text: str
    marked: Chat
    ends: dict[int, int]  # where each turn's content ends, for the turns whose content was written
    reasoned: set[int]  # the turns whose reasoning was written
    calls: dict[tuple[int, int], int]  # where each call's name ends, by turn and by its place in the turn


class ChatRenderer:
    """A renderer that applies a chat template and finds the spans of text to train on."""

    def __init__(self, template: Template) -> None:
        self.template = template
        self._openers: dict[tuple[str, str], tuple[str, int]] = {}

    def render(self, chat: Chat, loss_on_all: bool = False, ask_for_reply: bool = False) -> Rendered:
        """Render a chat and find its spans. `ask_for_reply` adds the generation prompt."""
        hidden: dict[int, str] = {}
        layout = self._layout(chat, hidden, ask_for_reply)
        if layout and (hidden := self._stripped_reasoning(chat, layout)):
            layout = self._layout(chat, hidden, ask_for_reply)
        if layout is None:
            if not loss_on_all:
                raise InputError(f"{chat.place}: the chat template alters what turns say. Use data.loss_on=all.")
            if any(turn.trained is False or turn.parts for turn in chat.turns):
                raise InputError(
                    f"{chat.place}: the chat template alters what turns say, so weights can't be honoured."
                )
            return Rendered(self.template.apply(chat, ask_for_reply), [], {})
        self.template.require_tools(chat)
        spans: list[Span] = []
        prompt_ends: dict[int, int] = {}
        left_out, anchor = 0, (-1, 0)
        for number, turn in enumerate(chat.turns):
            is_written = number in layout.ends
            left_out += bool(turn.content.replace(PICTURE, "").strip()) and not is_written
            left_out += (
                bool(turn.reasoning) and number not in layout.reasoned and hidden.get(number, "\0") not in layout.text
            )
            if turn.role == "assistant" and (is_written or turn.calls or number in layout.reasoned):
                trained = loss_on_all or not turn.is_context if turn.trained is None else turn.trained
                prompt_ends |= {number: anchor[1] + self._opener_length(layout, number, anchor)} if number else {}
                places = self._reply(layout, number, turn, prompt_ends.get(number))
                spans += [Span(number, start, stop, trained) for start, stop in places]
            elif is_written and turn.trained is not None:
                end = layout.ends[number]
                spans.append(Span(number, end - len(turn.content.strip()), end, turn.trained))
            parts = _part_spans(turn, layout.text, layout.ends[number], chat.place) if is_written else ()
            spans += [Span(number, *part) for part in parts]
            if is_written and layout.ends[number] > anchor[1]:
                anchor = number, layout.ends[number]
        return Rendered(layout.text, spans, prompt_ends, left_out)

    def _layout(self, chat: Chat, hidden: dict[int, str], ask_for_reply: bool) -> _Layout | None:
        """Render a chat with and without marks, and return their positions, or None if marks change the text.

        `hidden` holds, by turn, reasoning that goes through the template as a placeholder and is put back afterwards.
        """

        def apply(turns: list[Turn]) -> str:
            text = self.template.apply(replace(chat, turns=turns), ask_for_reply)
            return _HIDDEN.sub(lambda found: hidden[int(found[1])], text) if hidden else text

        turns = [_hiding(turn, number) if number in hidden else turn for number, turn in enumerate(chat.turns)]
        text = apply(turns)
        # A template may look at how a question ends, as for /nothink. A mark in its middle then does as well.
        for in_middle in (False, True):
            marked = [_with_marks(turn, number, in_middle) for number, turn in enumerate(turns)]
            pieces = _MARK.split(apply(marked))
            if "".join(pieces[::3]) == text:
                marks: dict[str, dict[int, int]] = defaultdict(dict)
                position = 0
                for before, kind, number in zip(pieces[::3], pieces[1::3], pieces[2::3], strict=False):
                    position += len(before)
                    marks[kind].setdefault(int(number), position)
                calls = {
                    (turn, int(kind[4:-1])): at for kind in marks if kind[0] == "C" for turn, at in marks[kind].items()
                }
                return _Layout(text, replace(chat, turns=marked), marks["END"], set(marks["WHY"]), calls)
        return None

    def _stripped_reasoning(self, chat: Chat, layout: _Layout) -> dict[int, str]:
        """Return, by turn, the reasoning that training needs but that the template strips to save context."""
        stripped = {}
        for number, turn in enumerate(chat.turns):
            if (
                turn.role == "assistant"
                and turn.trained is not False
                and not turn.is_context
                and number not in layout.reasoned
            ):
                if inline := inline_reasoning(turn):
                    stripped[number] = inline if "<think>" in inline else f"<think>\n{inline}"
                elif turn.reasoning and not self.template.has_own_reasoning_format:
                    stripped[number] = f"<think>\n{turn.reasoning.strip()}\n</think>\n\n"
        return stripped

    def _reply(self, layout: _Layout, number: int, turn: Turn, prompt_end: int | None) -> list[tuple[int, int]]:
        """Return the character ranges of the reply in turn `number`, including its tool calls and its closing token."""
        text, own_end = layout.text, layout.ends.get(number, 0)
        later = (layout.ends[other] for other in range(number + 1, len(layout.marked.turns)) if other in layout.ends)
        limit = next(later, len(text))
        content_start = own_end - len(turn.content.strip())
        if any((number, place) not in layout.calls for place in range(len(turn.calls))):
            raise self.template.no_tools(layout.marked)
        start = max(0, content_start) if prompt_end is None else prompt_end
        if own_end and not self.template.generation_prompt and number not in layout.reasoned:
            start = max(start, content_start)
        # Gemma 4 writes what a turn says after the results of its calls.
        apart = [(content_start, own_end)] if own_end > limit else []
        end = max(start, 0 if apart else own_end, layout.calls.get((number, len(turn.calls) - 1), 0))
        closers = self.template.call_closers if turn.calls else self.template.closers
        if found := [(at, at + len(closer)) for closer in closers if (at := text.find(closer, end, limit)) >= 0]:
            end = min(found)[1]
        elif limit == len(text) and (turn.calls or not own_end):
            end = len(text.rstrip())
        return [(start, end), *apart]

    def _opener_length(self, layout: _Layout, number: int, anchor: tuple[int, int]) -> int:
        """Return how many characters after the last mark belong to the generation prompt of turn `number`.

        `anchor` has the number of the turn with that mark, and the mark's position.
        """
        previous = layout.marked.turns[number - 1]

        def shared(opener: str) -> int:
            common = os.path.commonprefix([opener, layout.text[anchor[1] : anchor[1] + len(opener)]])  # noqa: RUF071
            # <think> and <answer> begin alike, but the reply begins with the whole tag.
            return len(common if common == opener else re.sub(r"<[^<>]*$", "", common))

        # Openers are cached by the previous turn's role and ending, or a chat would be rendered once for each turn.
        ending = previous.content.rpartition("qz")[2]
        is_typical = anchor[0] == number - 1 and not ending.strip()
        opener, matched_before = self._openers.get((previous.role, ending), ("", 1)) if is_typical else ("", 1)
        if shared(opener) < matched_before:
            prompt = self.template.apply(replace(layout.marked, turns=layout.marked.turns[:number]), ask_for_reply=True)
            opener = _INNER_MARK.sub("", prompt).rpartition(f"zqEND{anchor[0]}qz")[2]
            if is_typical and "zqEND" not in opener:
                self._openers[previous.role, ending] = opener, shared(opener)
        return shared(opener)


def _part_spans(turn: Turn, text: str, end: int, place: str) -> Iterator[tuple[int, int, bool]]:
    """Yield the start, the stop and the weight of each part of a turn's content that has a weight of its own.

    `end` is where the content ends in `text`, without any trailing space.
    """
    first, last = len(turn.content) - len(turn.content.lstrip()), len(turn.content.rstrip())
    for start, stop, trained in turn.parts:
        if (start := max(start, first)) < (stop := min(stop, last)):
            if text[end - last + start : end - last + stop] != turn.content[start:stop]:
                raise InputError(f"{place}: the chat template alters a part that has a weight. Weigh the whole turn.")
            yield end - last + start, end - last + stop, trained


def inline_reasoning(turn: Turn) -> str:
    """Return the start of a reply's content up to the answer after </think>, or "" if it holds no reasoning."""
    found = _INLINE_REASONING.match(turn.content) if turn.role == "assistant" and "</think>" in turn.content else None
    return found[0] if found and re.sub(r"</?think>|\s", "", found[0]) else ""


def _hiding(turn: Turn, number: int) -> Turn:
    """Return the turn with a placeholder for its reasoning, so that the template can't strip it."""
    return replace(turn, content=f"zqHIDDEN{number}qz{turn.content[len(inline_reasoning(turn)) :]}", reasoning="")


def _with_marks(turn: Turn, number: int, in_middle: bool) -> Turn:
    """Return the turn with marks in its content, its reasoning and the names of its tool calls."""

    def marked(text: str, kind: str) -> str:
        """Put the mark before any trailing space, which a template may trim, and never in empty text.

        It also goes before any pictures at the end, where it would be a new part of the content.
        """
        end = len(text.replace(PICTURE, " ").rstrip() if turn.pictures else text.rstrip())
        at = end // 2 if in_middle and turn.role != "assistant" else end
        return f"{text[:at]}zq{kind}{number}qz{text[at:]}" if end else text

    inline = inline_reasoning(turn)
    thought, tag, space = inline.rpartition("</think>")
    content = marked(thought, "WHY") + tag + space + marked(turn.content[len(inline) :], "END")
    calls = tuple(replace(call, name=marked(call.name, f"CALL{place}x")) for place, call in enumerate(turn.calls))
    return replace(turn, content=content, reasoning=marked(turn.reasoning, "WHY"), calls=calls)
