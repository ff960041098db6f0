"""Parsing tool calls out of a reply, in the syntax in which the chat template writes them.

No model family is listed here. A few made-up calls, with placeholders that begin with "zq", are rendered by the
template, and the text around their names, keys and values gives the grammar. Arguments come as JSON, or as keys and
values between delimiters, as in XML or Python.
"""

import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from treadle.data.formats.turns import Call
from treadle.data.sources.fields import unpacked

_ID, _NUMBER = "call00001", "73519"
_TEXTS = {"zqkeya": "zqvaluea", "zqkeyb": "zqvalueb"}
_NUMBERS = dict.fromkeys(_TEXTS, int(_NUMBER))
_NAME = r"[\w.:/-]{1,256}"
_JSON = json.JSONDecoder(strict=False)
MOST_VALUE_ENDS = 1000  # how many ends are tried for one argument, so that time stays linear in a reply's length

Write = Callable[[Sequence[Call]], str | None]
"""A function that renders calls as a reply without its stop token, or returns None if the template refuses them."""

ReadCall = Callable[[str, int, Mapping[str, set[str]]], tuple[Call, int]]
"""A function that parses the call at a position in a text, and returns it with the position at which it ends.
The mapping names each tool's parameters of type string. A malformed call raises ValueError."""


@dataclass(frozen=True)
class CallSyntax:
    """The grammar in which one chat template writes tool calls."""

    start: re.Pattern  # what comes before the first call
    separator: re.Pattern  # between two calls
    end: re.Pattern  # after the last call
    read_call: ReadCall
    opening: str = ""  # text with which every match of `start` begins; empty if a call can only be a whole reply

    def split(self, text: str, tools: Sequence[Mapping[str, Any]] = ()) -> tuple[str, tuple[Call, ...]]:
        """Return a reply's text without its tool calls, and the calls. If any is malformed, the whole reply is text."""
        calls, others, rest, strings = [], [], text, _string_parameters(tools)
        try:
            while found := self.start.search(rest):
                others.append(rest[: found.start()])
                while found:
                    call, position = self.read_call(rest, found.end(), strings)
                    calls.append(call)
                    found = self.separator.match(rest, position)
                rest = rest[_matched(self.end, rest, position).end() :]
        except (ValueError, RecursionError):
            return text, ()
        return ("".join([*others, rest]).strip(), tuple(calls)) if calls else (text, ())


def learn_call_syntax(write: Write) -> CallSyntax | None:
    """Infer the syntax of tool calls from how `write` renders a few.

    Return None if it writes no calls, or writes them in a way that is not understood.
    """
    probe = Call("zqname", _TEXTS, _ID)
    if not (one := write([probe])) or "zqname" not in one or "zqvalueb" not in one:
        return None
    for learn in (_as_json_object, _as_name_and_json, _as_name_and_pairs):
        if learnt := learn(one, write):
            first, last, read_call = learnt
            break
    else:
        return None
    before, after = one[:first], one[last:]
    two = write([probe, probe]) or ""
    has_two = two.count("zqvalueb") == 2 and two.startswith(one[:last])
    between = two[last : len(two) - len(one) + first] if has_two else after + before
    # A call that has no mark before it is the whole reply, as in Llama 3.
    start = _loosely(before) if before.strip() else r"\A\s*(?=\{\s*\"name\")" if one[first] == "{" else None
    if not start:
        return None
    separator = _loosely(between) + r"(?=[\w{])"
    opening = re.split(rf"\s|zqname|{_ID}|\d", before.strip())[0]
    return CallSyntax(re.compile(start), re.compile(separator), re.compile(_loosely(after)), read_call, opening)


Learnt = tuple[int, int, ReadCall] | None
"""Where a probe's call starts and stops in the rendered text, and a parser for such calls; None if the form differs."""


def _as_json_object(one: str, write: Write) -> Learnt:
    """Try to read the rendered call `one` as a single JSON object, such as {"name": ..., "arguments": ...}."""
    for brace in reversed([found.start() for found in re.finditer("{", one[: one.rindex("zqname")])]):
        with suppress(ValueError, StopIteration):
            fields, stop = _JSON.raw_decode(one, brace)
            name_key = next(key for key, value in fields.items() if value == "zqname")
            arguments_key = next(key for key, value in fields.items() if unpacked(value) == _TEXTS)
            break
    else:
        return None

    def read(text: str, position: int, strings: Mapping[str, set[str]]) -> tuple[Call, int]:
        fields, end = _JSON.raw_decode(text, position)
        if not isinstance(fields, dict) or (arguments_key not in fields and len(fields) > 1):
            raise ValueError("no call")
        return _call(fields.get(name_key), unpacked(fields.get(arguments_key, {}))), end

    return brace, stop, read


def _as_name_and_json(one: str, write: Write) -> Learnt:
    """Try to read the rendered call `one` as a name followed by a JSON object of arguments."""
    start, brace = one.index("zqname"), one.rfind("{", 0, one.index("zqkeya"))
    with suppress(ValueError):
        arguments, stop = _JSON.raw_decode(one, max(start, brace))
        head = re.compile(f"({_NAME}?){_loosely(one[start + len('zqname') : brace])}(?=\\{{)")

        def read(text: str, position: int, strings: Mapping[str, set[str]]) -> tuple[Call, int]:
            found = _matched(head, text, position)
            arguments, end = _JSON.raw_decode(text, found.end())
            return _call(found[1], arguments), end

        return (start, stop, read) if arguments == _TEXTS else None
    return None


def _as_name_and_pairs(one: str, write: Write) -> Learnt:
    """Try to read the rendered call `one` as a name followed by keys and values, as in XML or Python."""
    numbers, bare = (write([Call("zqname", arguments, _ID)]) or "" for arguments in (_NUMBERS, {}))
    start = one.rfind("zqname", 0, one.find("zqkeya"))  # some templates write the name in a header too
    numbers, bare = numbers[start:], bare[start:]
    of_texts = re.search("zqname(.*?)zqkeya(.*?)zqvaluea(.*?)zqkeyb.*?zqvalueb(.*)", one[start:], re.DOTALL)
    of_numbers = re.search(f"zqname(.*?)zqkeya(.*?){_NUMBER}(.*?)zqkeyb.*?{_NUMBER}(.*)", numbers, re.DOTALL)
    if not of_texts or not of_numbers:
        return None
    # The text that ends every call, even one without arguments, is left for `CallSyntax` to match.
    after = _common_end(of_texts[4], of_numbers[4], bare.partition("zqname")[2])
    after = re.sub(r"\A[^<\s]*>", "", after)
    marks = [_ValueMarks(found[2], found[3], found[4].removesuffix(after), after) for found in (of_texts, of_numbers)]
    reader = _Pairs(of_texts[1], bare.partition("zqname")[2].removesuffix(after), *marks)
    return start, len(one) - len(after), reader.read


@dataclass(frozen=True)
class _ValueMarks:
    """The delimiters that a template writes around one kind of argument: a string, or any other value."""

    before: str  # from the key to the value
    before_next_key: str
    before_end: str  # from the last value to the end of the call
    end_of_call: str


class _Pairs:
    """A parser for tool calls that are written as a name followed by keys and values between delimiters."""

    def __init__(self, after_name: str, after_bare_name: str, text: _ValueMarks, other: _ValueMarks) -> None:
        self._is_typed = text.before != other.before  # if not, only the tool's schema tells "7" from 7
        self._quote = text.before.removeprefix(other.before) if text.before.startswith(other.before) else ""
        self._first_line_break = text.before.endswith("\n")
        assignments = f"(?:(?P<text>{_loosely(text.before.rstrip(), False)})|{_loosely(other.before.rstrip(), False)})"
        self._key = re.compile(f"(?P<key>{_NAME}?){assignments}")
        self._name = re.compile(f"({_NAME}?){_loosely(after_name)}(?={_NAME}?{_loosely(other.before[:1], False)})")
        self._bare_name = re.compile(f"({_NAME}){_loosely(after_bare_name)}")
        following = f"(?={_NAME}?(?:{_loosely(text.before, False)}|{_loosely(other.before, False)}))"
        self._ends = {
            is_text: re.compile(
                f"(?P<more>{_loosely(marks.before_next_key.lstrip())}{following})|"
                f"{_loosely(marks.before_end.lstrip())}(?={_loosely(marks.end_of_call[:1])})"
            )
            for is_text, marks in ((True, text), (False, other))
        }

    def read(self, text: str, position: int, strings: Mapping[str, set[str]]) -> tuple[Call, int]:
        if not (found := self._name.match(text, position)):
            found = _matched(self._bare_name, text, position)
            return _call(found[1], {}), found.end()
        name, arguments, has_more = found[1], {}, True
        while has_more:
            key = _matched(self._key, text, found.end())
            is_text = key["text"] is not None
            for _, found in zip(range(MOST_VALUE_ENDS), self._ends[is_text].finditer(text, key.end()), strict=False):
                with suppress(ValueError):
                    written = text[key.end() : found.start()]
                    arguments[key["key"]] = self._value(written, is_text, key["key"] in strings.get(name, ()))
                    break
            else:
                raise ValueError("an argument has no end")
            has_more = found["more"] is not None
        return _call(name, arguments), found.end()

    def _value(self, written: str, is_text: bool, is_string_parameter: bool) -> Any:
        if self._is_typed and not is_text:
            return self._structured(written)
        if self._is_typed:
            if self._quote in ("'", '"') and (len(written) - len(written.rstrip("\\"))) % 2:
                raise ValueError("that quote is escaped")
            unescaped = unpacked(f"[{self._quote}{written}{self._quote}]") if self._quote in ("'", '"') else None
            return unescaped[0] if isinstance(unescaped, list) and len(unescaped) == 1 else written
        written = written.removeprefix("\n").removesuffix("\n") if self._first_line_break else written
        with suppress(ValueError):
            return written if is_string_parameter else self._structured(written)
        return written

    def _structured(self, written: str) -> Any:
        """Parse a number, list or object written in JSON, in Python, or with the template's quotes and bare keys."""
        if len(self._quote) > 1:
            pieces = written.split(self._quote)
            pieces[::2] = [re.sub(r"(?<=[{,])\s*([\w.-]+):", r'"\1":', piece) for piece in pieces[::2]]
            pieces[1::2] = map(json.dumps, pieces[1::2])
            written = "".join(pieces)
        if not isinstance(values := unpacked(f"[{written}]"), list) or len(values) != 1:
            raise ValueError("no value")
        json.dumps(values, default=_refuse)
        return values[0]


def _refuse(value: Any) -> None:
    raise ValueError("JSON has no such value")


def _loosely(literal: str, trailing: bool = True) -> str:
    """Return a pattern that matches a template's text with any white space, tool name, call id and counter.

    With `trailing`, the pattern also consumes white space after the text.
    """
    pattern = r"\s*".join(map(re.escape, literal.split()))
    pattern = re.sub(r"(?<![\w.])\d+(?!\w)", r"\\d+", pattern.replace(_ID, r"[\w-]*")).replace("zqname", _NAME)
    return (r"\s*" if literal[:1].isspace() else "") + pattern + (r"\s*" if trailing else "")


def _matched(pattern: re.Pattern, text: str, position: int) -> re.Match:
    if not (found := pattern.match(text, position) or pattern.match(text, len(text) - len(text[position:].lstrip()))):
        raise ValueError("the call is malformed")
    return found


def _call(name: Any, arguments: Any) -> Call:
    if not isinstance(name, str) or not isinstance(arguments, dict):
        raise ValueError("a call needs a name and an object of arguments")
    return Call(name, arguments)


def _common_end(*texts: str) -> str:
    return os.path.commonprefix([text[::-1] for text in texts])[::-1]  # noqa: RUF071


def _string_parameters(tools: Sequence[Mapping[str, Any]]) -> dict[str, set[str]]:
    """Return the names of the parameters of type string, for each tool."""
    strings = {}
    for tool in tools:
        with suppress(AttributeError, KeyError, TypeError):  # a tool's schema may be anything
            properties = tool["function"]["parameters"]["properties"]
            strings[tool["function"]["name"]] = {
                key for key, of in properties.items() if "string" in of.get("type", "")
            }
    return strings
