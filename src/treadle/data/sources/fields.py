"""Reading a row's fields as people store them: names in any letter case, numbers for text, and JSON inside strings."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

from treadle.errors import InputError
from treadle.pictures.decoding import as_data_url, is_picture

MAX_LITERAL_CHARS = 8 << 20  # Python's parser may need hundreds of bytes for each character
_TURNS = re.compile(r"""\s*\[\s*{\s*(['"])(role|content|from)\1\s*:""", re.IGNORECASE)


def field_name(name: Any) -> str:
    return str(name).strip().lower()


def by_name(fields: dict[Any, Any], place: str) -> dict[str, Any]:
    """Return a row's fields under lower-case names, without those whose value is None."""
    named = {field_name(name): value for name, value in fields.items() if value is not None}
    if len(named) < sum(value is not None for value in fields.values()):
        raise InputError(f"{place}: two fields differ only in letter case ({', '.join(map(str, fields))}). Keep one.")
    return named


def as_text(value: Any, place: str) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float) and value == value:  # NaN is how pandas writes a missing value
        return str(int(value) if value % 1 == 0 and abs(value) < 1e16 else value)
    if not isinstance(value, str):
        raise InputError(f"{place}: expected text, but found {value!r:.60}")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise InputError(f"{place}: the text holds half of a surrogate pair, such as a cut emoji. Fix it.") from None
    return value


def as_json_text(value: Any) -> str:
    """Return the text under which JSON holds a value that it has no type for. For a picture, that is a data URL."""
    return as_data_url(value) if isinstance(value, bytes) and is_picture(value) else str(value)


def is_empty(value: Any) -> bool:
    return value is None or value in ("", "[]", [], {}) or value != value  # NaN is how pandas writes a missing value


def unpacked(value: Any) -> Any:
    """Parse a string that holds a list or an object, in JSON or as pandas writes it to CSV.

    Any other value is returned as it is.
    """
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        for parse in (json.loads, _python_literal):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(value.strip())
    return value


def _python_literal(text: str) -> Any:
    if len(text) > MAX_LITERAL_CHARS:
        raise MemoryError
    # numpy, and so `datasets`, puts a line break between objects, and no comma. A quoted string holds no line break.
    return ast.literal_eval(re.sub(r"}\s*\n\s*{", "}, {", text))


def spells_turns(value: Any) -> bool:
    """Return whether a value is a string that begins like a list of chat turns, in JSON or Python syntax."""
    return isinstance(value, str) and bool(_TURNS.match(value))


def nested(fields: dict[str, Any], path: str, place: str) -> Any:
    """Return the value at a dotted path such as `answers.text` or `replies.0`, or None if there is none.

    A name that is applied to a list selects that field of each item.
    """
    if path in fields:
        return fields[path]
    value: Any = fields
    for name in path.split("."):
        if isinstance(value := unpacked(value), dict):
            value = by_name(value, place).get(name)
        elif not isinstance(value, list):
            return None
        elif name.isdecimal():
            value = value[int(name)] if int(name) < len(value) else None
        else:
            value = [by_name(item, place).get(name) if isinstance(item, dict) else None for item in value]
            value = None if None in value else value
    return value


def as_list(value: Any, what: str, place: str) -> list:
    value = unpacked(value)
    if value in (None, ""):
        return []
    if not isinstance(value, list):
        raise InputError(f"{place}: {what} must be a list, but is {value!r:.60}")
    return value


def as_object(value: Any, what: str, place: str) -> dict:
    value = unpacked(value)
    if not isinstance(value, dict):
        raise InputError(f"{place}: {what} must be an object, but is {value!r:.60}")
    return value
