"""Parsing a reply while it is being written, in time that is linear in its length.

Text that has been passed on can't be taken back. So an end that may yet become a stop string, a special token, a mark
of reasoning or a tool call is held until that is decided. The result is that of `ReplyReader.read`, except that
reasoning ends at its first closing mark, and only if it was opened, and that calls are read only if there are tools.
With tools, white space before the content is always dropped, as it would be if a call followed.
"""

import re
from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from treadle.data.chat.replies import ReplyReader
from treadle.data.formats.turns import Call


class Marks:
    """A set of strings to look for in a text that arrives in pieces."""

    def __init__(self, marks: Iterable[str]) -> None:
        self._sorted = sorted(set(filter(None, marks)))
        self._longest = max(map(len, self._sorted), default=0)
        self.pattern = re.compile("|".join(map(re.escape, reversed(self._sorted))) or "(?!)")  # longer ones first

    def undecided_from(self, text: str) -> int:
        """Return the first position from which the rest of the text is an unfinished mark, or else its length."""
        for start in range(max(0, len(text) - self._longest + 1), len(text)):
            following = bisect_right(self._sorted, rest := text[start:])
            if following < len(self._sorted) and self._sorted[following].startswith(rest):
                return start
        return len(text)

    def partition(self, text: str, is_last: bool) -> tuple[str, str, str]:
        """Split a text at its first mark, as `str.partition` does. If it has none, the third part is undecided."""
        undecided = len(text) if is_last else self.undecided_from(text)
        if (found := self.pattern.search(text)) and found.start() < undecided:
            return text[: found.start()], found[0], text[found.end() :]
        return text[:undecided], "", text[undecided:]


class ReplyMarks:
    """The marks that streams look for in the replies of one chat format."""

    def __init__(self, reader: ReplyReader, added_tokens: Iterable[str], is_chat: bool) -> None:
        opener, closer, answer_opener = (mark.strip() for mark in reader.marks)
        self.reader, self.is_chat, self.has_own_marks = reader, is_chat, "</think>" not in closer
        between = reader.marks.between_messages
        self.hidden = Marks([*filter(reader.hidden.fullmatch, added_tokens), answer_opener])
        self.openers = Marks(["<think>", opener, answer_opener])
        self.answer_opener = answer_opener
        self.reasoning_ends = Marks(["</think>", closer, between])
        self.call_openings = Marks([reader.call_syntax.opening, between] if reader.call_syntax else [])
        self.closers = Marks(reader.closers)


class ReplyStream:
    """A parser that is fed one reply's text, with its special tokens, and returns what is certain so far."""

    def __init__(
        self,
        marks: ReplyMarks,
        stop: Marks,
        *,
        tools: Sequence[Mapping[str, Any]] = (),
        is_reasoning: bool = False,
        may_have_marks: bool = True,
        is_shaped: bool = False,
    ) -> None:
        """Begin a reply. `is_reasoning` says that its prompt has opened a block of reasoning.

        Without `may_have_marks`, the reply is known to begin with its answer. `is_shaped` says that the answer is held
        to a schema or to choices, so that nothing in it is taken for markup.
        """
        self._marks, self._is_reasoning, self._is_shaped = marks, is_reasoning, is_shaped
        self._stops = _Cut(stop), _Cut(stop)  # A stop string counts with the special tokens, and without them.
        self._closer, self._calls = _WithoutCloser(marks), _WithoutCalls(marks, tools)
        self._visible_reasoning, self._visible_content = _Without(marks.hidden), _Without(marks.hidden)
        self._stripped_reasoning = _Stripped()
        self._is_at_start, self._skips_space = marks.is_chat and may_have_marks, marks.has_own_marks or is_shaped
        self._leading_space, self._held = list[str](), ""

    @property
    def has_stopped(self) -> bool:
        """Whether a stop string has ended the reply."""
        return any(cut.is_reached for cut in self._stops)

    @property
    def calls(self) -> tuple[Call, ...]:
        """The reply's tool calls, which are known once it has ended."""
        return self._calls.calls

    def feed(self, text: str, is_last: bool = False) -> tuple[str, str]:
        """Take the next piece of the reply, and return what can now be added to its reasoning and to its content."""
        text = self._stops[0].feed(text, is_last)
        is_last |= self.has_stopped
        reasoning, content = self._split(text if self._is_shaped else self._closer.feed(text, is_last), is_last)
        if self._skips_space:
            content = content.lstrip()
            self._skips_space = not content
        reasoning = self._stripped_reasoning.feed(self._visible_reasoning.feed(reasoning, is_last))
        if not self._is_shaped:
            content = self._visible_content.feed(self._calls.feed(content, is_last), is_last)
        return reasoning, self._stops[1].feed(content, is_last)

    def _split(self, text: str, is_last: bool) -> tuple[str, str]:
        """Divide the next piece between the reasoning and the answer."""
        text, self._held = self._held + text, ""
        if self._is_at_start:
            bare = text.lstrip()
            self._leading_space.append(text[: len(text) - len(bare)])
            before, opener, rest = self._marks.openers.partition(bare, is_last)
            if not (before or opener or is_last):
                self._held = rest
                return "", ""
            self._is_at_start = False
            if before or not opener:
                text = "".join(self._leading_space) + bare
            else:
                text, self._is_reasoning = rest, opener != self._marks.answer_opener
        if not self._is_reasoning:
            return "", text
        reasoning, closer, rest = self._marks.reasoning_ends.partition(text, is_last)
        if not closer:
            self._held = rest
            return reasoning, ""
        self._is_reasoning, self._skips_space = False, True
        return reasoning, rest


class _Cut:
    """A filter that passes on the text before the first stop string."""

    def __init__(self, stop: Marks) -> None:
        self._stop, self._held, self.is_reached = stop, "", False

    def feed(self, text: str, is_last: bool) -> str:
        text = self._held + text
        if found := self._stop.pattern.search(text):
            self.is_reached = True
            return text[: found.start()]
        text, _, self._held = self._stop.partition(text, is_last)
        return text


class _Without:
    """A filter that removes marks."""

    def __init__(self, marks: Marks) -> None:
        self._marks, self._held = marks, ""

    def feed(self, text: str, is_last: bool) -> str:
        kept, has_more = [], True
        self._held += text
        while has_more:
            before, mark, self._held = self._marks.partition(self._held, is_last)
            kept.append(before)
            has_more = bool(mark)
        return "".join(kept)


class _Stripped:
    """A filter that removes white space from the start of a text, and holds any that may be at its end."""

    def __init__(self) -> None:
        self.has_begun, self.space = False, list[str]()

    def feed(self, text: str) -> str:
        text = text if self.has_begun else text.lstrip()
        if not (body := text.rstrip()):
            self.space.append(text)
            return ""
        before, self.space, self.has_begun = "".join(self.space), [text[len(body) :]], True
        return before + body


class _WithoutCloser:
    """A filter that removes the plain text with which some templates end a reply."""

    def __init__(self, marks: ReplyMarks) -> None:
        self._marks, self._held = marks, ""

    def feed(self, text: str, is_last: bool) -> str:
        text = self._held + text
        bare = text.rstrip()
        ends = [len(bare) - len(closer) for closer in self._marks.reader.closers if bare.endswith(closer)]
        end = min([*ends, len(text) if is_last else self._marks.closers.undecided_from(text)])
        self._held = text[end:]
        return text[:end]


class _WithoutCalls:
    """A filter that holds all text from where a tool call may begin, and parses it when the reply ends."""

    def __init__(self, marks: ReplyMarks, tools: Sequence[Mapping[str, Any]]) -> None:
        self._marks, self._tools, self._syntax = marks, tools, marks.reader.call_syntax if tools else None
        self._stripped, self._undecided, self._held = _Stripped(), "", list[str]()
        self.calls: tuple[Call, ...] = ()

    def feed(self, text: str, is_last: bool) -> str:
        if not self._syntax:
            return text
        shown, is_first = "", not self._stripped.has_begun
        if self._held or (is_first and not self._syntax.opening and text.lstrip().startswith("{")):
            self._held.append(text)
        else:
            before, opening, rest = self._marks.call_openings.partition(self._undecided + text, is_last)
            self._held, self._undecided = ([opening, rest], "") if opening else ([], rest)
            shown = self._stripped.feed(before)
        if not is_last:
            return shown
        earlier = "." * self._stripped.has_begun  # This stands for the text that has been passed on.
        rest, self.calls = self._syntax.split("".join([earlier, *self._stripped.space, *self._held]), self._tools)
        rest = rest.removesuffix(self._marks.reader.marks.between_messages) if self.calls else rest
        return shown + rest.removeprefix(earlier)
