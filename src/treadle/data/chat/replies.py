"""Parsing a generated reply into its reasoning, its content and its tool calls."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from treadle.data.chat.call_syntax import CallSyntax
from treadle.data.chat.template import THINK_TAGS, ReasoningMarks
from treadle.data.formats.turns import Call


class ParsedReply(NamedTuple):
    text: str  # the whole reply without special tokens, with any reasoning before a </think>
    content: str  # the answer alone; empty if the reasoning never ended
    reasoning: str = ""
    calls: tuple[Call, ...] = ()


@dataclass(frozen=True)
class ReplyReader:
    """A parser for the replies of one chat format."""

    hidden: re.Pattern  # the special tokens that are no part of any text
    marks: ReasoningMarks = THINK_TAGS
    call_syntax: CallSyntax | None = None
    closers: Collection[str] = ()  # plain text with which the template ends a reply

    def read(
        self, written: str, prompt_end: str = "", tools: Sequence[Mapping[str, Any]] = (), stop: Collection[str] = ()
    ) -> ParsedReply:
        """Parse a reply, cutting it at the first of the `stop` strings.

        `written` is the decoded reply, with its special tokens. `prompt_end` is the text just before it, which may have
        opened a block of reasoning.
        """
        for closer in self.closers:
            written = written.rstrip().removesuffix(closer) if written.rstrip().endswith(closer) else written
        written = self._with_think_tags(_before_any(written, stop))
        text = _before_any(self._visible(written), stop)
        reasoning, content = _split_reasoning(written, self._is_reasoning(prompt_end))
        content, calls = self.call_syntax.split(content, tools) if self.call_syntax else (content, ())
        content = content.removesuffix(self.marks.between_messages) if calls else content
        return ParsedReply(text, _before_any(self._visible(content), stop), self._visible(reasoning).strip(), calls)

    def begins_call(self, written: str, prompt_end: str = "") -> bool:
        """Return whether a reply has the mark that opens a tool call, outside its reasoning."""
        _, answer = _split_reasoning(self._with_think_tags(written), self._is_reasoning(prompt_end))
        return bool(self.call_syntax and self.call_syntax.start.search(answer))

    def so_far(self, written: str) -> str:
        """Return the visible text of a reply being streamed, holding back an end that may become a reasoning mark."""
        for mark in self._custom_marks:
            size = next((size for size in range(len(mark) - 1, 0, -1) if written.endswith(mark[:size])), 0)
            written = written[: len(written) - size]
        return self._visible(self._with_think_tags(written))

    @property
    def _custom_marks(self) -> list[str]:
        """The template's marks around reasoning, or an empty list if it uses <think> tags."""
        return [] if "</think>" in self.marks.closer else [mark.strip() for mark in self.marks if mark.strip()]

    def _with_think_tags(self, text: str) -> str:
        """Return the text with the template's own marks of reasoning replaced by <think> tags."""
        if not self._custom_marks:
            return text
        opener, closer, answer_opener = (mark.strip() for mark in self.marks)
        text = text.lstrip().replace(opener, THINK_TAGS.opener).replace(closer, THINK_TAGS.closer)
        if (between := self.marks.between_messages) and "<think>" in text and "</think>" not in text:
            text = text.replace(between, THINK_TAGS.closer, 1)  # a tool call follows the reasoning
        return text.replace(answer_opener, "").lstrip() if answer_opener else text

    def _is_reasoning(self, prompt_end: str) -> bool:
        """Return whether the prompt has opened a block of reasoning for the reply to go on with."""
        prompt_end = self._with_think_tags(prompt_end)
        _, tag, after = prompt_end.rpartition("<think>")
        return bool(tag) and "</think>" not in after

    def _visible(self, text: str) -> str:
        return self.hidden.sub("", text)


def _split_reasoning(text: str, is_reasoning: bool) -> tuple[str, str]:
    """Return a reply's reasoning, and the text after it. `is_reasoning` says that the prompt opened the block."""
    reasoning, closer, rest = text.rpartition("</think>")
    if not closer and (is_reasoning or text.lstrip().startswith("<think>")):
        reasoning, rest = text, ""
    elif not closer:
        return "", text
    return reasoning.lstrip().removeprefix("<think>"), rest.lstrip()


def _before_any(text: str, stop: Collection[str]) -> str:
    return text[: min((text.index(each) for each in stop if each in text), default=len(text))]
