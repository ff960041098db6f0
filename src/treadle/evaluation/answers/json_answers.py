"""Finding the JSON value in a text, and comparing two such values."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from decimal import Decimal
from itertools import islice
from typing import Any

from treadle.evaluation.answers.scripts import composed

MOST_JSON_STARTS = 100  # the most brackets that are tried in a reply, so that time stays linear in its length

_JSON = json.JSONDecoder(parse_int=Decimal, parse_float=Decimal)  # Decimal keeps every digit.
_FENCE = re.compile(r"```(?P<language>\w*)[ \t\r]*\n(?P<code>.*?)(?:```[ \t\r]*$|\Z)", re.DOTALL | re.MULTILINE)
_FOOTNOTE_OR_CHECKBOX = re.compile(r"\[(?:\d+| )\]")


def find_json(text: str) -> list | None:
    """Find the JSON value in a text, and return it in a list of one, or None if there is no such value.

    The whole text is tried first, then each code fence, and then the first object or list in the text. A footnote such
    as [1] counts only if there is nothing else. The value is wrapped in a list because it may itself be null.
    """
    fenced = [fence["code"] for fence in _FENCE.finditer(text) if fence["language"].lower() in ("", "json")]
    for whole in [text, *fenced]:
        with suppress(ValueError, RecursionError, ArithmeticError):
            return [_JSON.decode(whole)]
    found = list(_objects_and_lists(text))
    others = [value for start, value in found if not _FOOTNOTE_OR_CHECKBOX.match(text, start)]
    return others[:1] or [value for _, value in found[:1]] or None


def _objects_and_lists(text: str) -> Iterator[tuple[int, Any]]:
    """Yield each top-level JSON object or list in the text, after the position at which it starts."""
    position = 0
    for bracket in islice(re.finditer(r"[{\[]", text), MOST_JSON_STARTS):
        if bracket.start() >= position:  # Skip nested brackets, or part of a value would pass for the whole.
            try:
                value, position = _JSON.raw_decode(text, bracket.start())
                yield bracket.start(), value
            except json.JSONDecodeError as error:
                position = error.pos
            except (RecursionError, ArithmeticError):
                return


def same_json(a: Any, b: Any) -> bool:
    """Return whether two parsed JSON values are equal. Key order is ignored, 1 equals 1.0, and true is not 1."""
    pairs = [(a, b)]
    while pairs:
        a, b = map(_comparable, pairs.pop())
        if isinstance(a, dict) and isinstance(b, dict) and a.keys() == b.keys():
            pairs += [(a[key], b[key]) for key in a]
        elif isinstance(a, list) and isinstance(b, list) and len(a) == len(b):
            pairs += zip(a, b, strict=True)
        elif isinstance(a, dict | list) or isinstance(a, bool) != isinstance(b, bool) or a != b:
            return False
    return True


def _comparable(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {_comparable(key): each for key, each in value.items()}
    if isinstance(value, float):
        return Decimal(str(value)) if value == value else ("NaN",)  # As a float, NaN differs from itself.
    return composed(value) if isinstance(value, str) else value
