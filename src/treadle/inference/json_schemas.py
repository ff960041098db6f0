"""Reading a JSON Schema for replies, and refusing the parts of one that llguidance would skip or misread."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from treadle.errors import InputError, first_line

MAX_BYTES = 1 << 20
MAX_DEPTH = 64  # of objects and arrays in the schema's JSON
MAX_DEFINITIONS = 200  # the different targets of `$ref`
MAX_TOTAL_DEPTH = 1000  # of all those targets together; llguidance would overflow its stack on a much longer chain
MAX_EXACT_NUMBER = 1 << 53  # llguidance holds numbers as doubles

FORMATS = ("date", "time", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "uri", "uuid")
_BY_NAME = {"properties", "patternProperties", "$defs", "definitions"}  # These hold a schema for each name.
_NESTING = {"items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf"}
_NUMERIC = {"const", "enum", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_COUNTS = {"minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"}
_ENFORCED = _BY_NAME | _NESTING | _NUMERIC | _COUNTS | {"type", "required", "pattern", "format", "$ref", "$anchor"}
# These keywords rule out no value, and are dropped. Given an old draft's `$schema`, llguidance skips newer keywords.
_NOTES = {"$schema", "$id", "id", "$comment", "title", "description", "default", "example", "examples", "deprecated"}
_NOTES |= {"readOnly", "writeOnly", "discriminator", "contentMediaType", "contentEncoding"}

# llguidance drops a character that needs a \u escape from a fixed text, such as a `const` or a part of a pattern.
_CONTROL = re.compile(r"[\x00-\x07\x0b\x0e-\x1f\x7f]")
_ESCAPED_CONTROL = re.compile(r"\\[av]|\\(x|u00)(0[0-7bBeEfF]|1.|7[fF])")
_HARMLESS_IN_PATTERNS = re.compile(r"\\[^avxu]|\[(?=\^|[^]]{1,99}-[^]])(\\.|[^]\\])*\]?")  # other escapes; wide classes

# llguidance's own dates include the year 0, and 29 February in every year.
_YEAR = "([0-9]{3}[1-9]|[0-9]{2}[1-9]0|[0-9][1-9]00|[1-9]000)"
_BY_FOUR = "(0[48]|[2468][048]|[13579][26])"
_REAL_DATE = f"^({_YEAR}-(0[13-9]|1|02-[01]|02-2[0-8])|([0-9]{{2}}{_BY_FOUR}|{_BY_FOUR}00)-02-29)"

Pointer = tuple[str, ...]
"""The keys that lead from the top of a schema to one of its parts."""


def read_schema(path: Path) -> Any:
    """Return the JSON in a schema's file."""

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if repeated := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
            raise InputError(f"{path}: the key {repeated[0]!r:.60} appears twice in one object. Remove one.")
        return dict(pairs)

    try:
        with path.open("rb") as file:
            if len(content := file.read(MAX_BYTES + 1)) > MAX_BYTES:
                raise _too_large(str(path))
        return json.loads(content, object_pairs_hook=without_repeats)
    except OSError as error:
        raise InputError(f"Can't read the schema {path!s:.200}: {error.strerror}. Give a JSON file's path.") from None
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: not valid JSON: {error.msg}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, RecursionError):
        raise _too_large(str(path)) from None


def enforceable(schema: Any, place: str) -> dict[str, Any]:
    """Return a copy of a schema for llguidance to compile, or raise InputError for a part that it would let pass."""
    root = _copied(schema, place)
    parts = dict(_parts(root, ()))
    targets = _targets(parts, place)
    for pointer, part in parts.items():
        if isinstance(part, dict) and (objection := _objection(part)):
            raise InputError(f"{place}, at {_written(pointer)}: {objection}")
    if not _has_finite_value(parts, targets):
        raise InputError(f"{place}: no value can satisfy the schema, as a required part is false or has no end.")
    for part in (part for part in parts.values() if isinstance(part, dict)):
        for keyword in part.keys() - _ENFORCED:
            del part[keyword]
        for keyword in part.keys() & _COUNTS:
            if isinstance(part[keyword], float) and part[keyword].is_integer():  # JSON Schema takes 30.0 for 30.
                part[keyword] = int(part[keyword])
        if part.get("format") in ("date", "date-time") and isinstance(part.setdefault("allOf", []), list):
            part["allOf"].append({"pattern": _REAL_DATE})
    return root


def _too_large(place: str) -> InputError:
    return InputError(f"{place}: a schema may be {MAX_BYTES >> 20} MiB, and nest {MAX_DEPTH} deep. Make it smaller.")


def _copied(schema: Any, place: str) -> dict[str, Any]:
    """Return a schema as plain JSON values, after checking its size and depth."""
    if not isinstance(schema, Mapping):
        raise InputError(f'{place}: a schema must be a JSON object, such as {{"type": "object", "properties": ...}}.')
    try:
        text = json.dumps(schema, ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=dict).encode()
        root = json.loads(text)
    except RecursionError:
        raise _too_large(place) from None
    except (TypeError, ValueError) as error:
        raise InputError(f"{place}: the schema holds a value that is not JSON: {first_line(error)}.") from None
    if len(text) > MAX_BYTES or any(depth > MAX_DEPTH for _, depth in _values(root)):
        raise _too_large(place)
    return root


def _values(tree: Any) -> Iterator[tuple[Any, int]]:
    """Yield each value in a tree of JSON, with the number of objects and arrays around it."""
    pending = [(tree, 0)]
    while pending:
        yield (found := pending.pop())
        value, depth = found
        if isinstance(value, dict | list):
            pending += [(child, depth + 1) for child in (value.values() if isinstance(value, dict) else value)]


def _parts(schema: Any, pointer: Pointer) -> Iterator[tuple[Pointer, Any]]:
    """Yield every schema within a schema, and then the schema itself."""
    for keyword, value in schema.items() if isinstance(schema, dict) else ():
        if keyword in _BY_NAME and isinstance(value, dict):
            for name, child in value.items():
                yield from _parts(child, (*pointer, keyword, name))
        elif keyword in _NESTING and isinstance(value, list):
            for number, child in enumerate(value):
                yield from _parts(child, (*pointer, keyword, str(number)))
        elif keyword in _NESTING:
            yield from _parts(value, (*pointer, keyword))
    yield pointer, schema


def _written(pointer: Pointer) -> str:
    return "/".join(["#", *pointer])[:200]


def _objection(part: dict[str, Any]) -> str | None:
    """Return the reason why one schema's own keywords can't be enforced, or None if they can."""
    for keyword, value in part.items():
        is_note = keyword in _NOTES or (keyword.startswith("x-") and keyword != "x-guidance")
        is_off = keyword in ("uniqueItems", "nullable") and value is False
        if keyword not in _ENFORCED and not is_note and not is_off:
            return f"the keyword {keyword!r:.60} can't be enforced. Check its spelling, or remove it."
        numbers = (each for each, _ in _values(value) if isinstance(each, int | float))
        if keyword in _NUMERIC and any(abs(each) > MAX_EXACT_NUMBER for each in numbers):
            return f"{keyword} can't be enforced exactly beyond ±{MAX_EXACT_NUMBER:,}. Use a smaller number."
        if keyword in ("const", "enum", "pattern") and _has_control_character(keyword, value):
            return f"{keyword} can't be enforced with a control character in it. Remove that character."
    if "format" in part and part["format"] not in FORMATS:
        return f"the format {part['format']!r:.60} can't be enforced. Use a pattern, or one of {', '.join(FORMATS)}."
    least = part.get("minProperties")
    if isinstance(least, int | float) and least > len(_required(part)) + 1:
        return "minProperties can't be enforced, as a reply could repeat a key. List the keys under required."
    return None


def _has_control_character(keyword: str, value: Any) -> bool:
    texts = [each for each, _ in _values(value) if isinstance(each, str)]
    if keyword == "pattern":
        return any(
            _CONTROL.search(text) or _ESCAPED_CONTROL.search(_HARMLESS_IN_PATTERNS.sub("", text)) for text in texts
        )
    return any(map(_CONTROL.search, texts))


def _required(part: dict[str, Any]) -> set[str]:
    return set(map(str, names)) if isinstance(names := part.get("required"), list) else set()


def _targets(parts: dict[Pointer, Any], place: str) -> dict[Pointer, Pointer]:
    """Return the part to which each `$ref` leads, by the pointer of the part that holds it."""
    objects = {pointer: part for pointer, part in parts.items() if isinstance(part, dict)}
    anchors = {f"#{part['$anchor']}": pointer for pointer, part in objects.items() if "$anchor" in part}
    # A part with an address of its own is another document, in which "#" means that part.
    documents = {pointer for pointer, part in objects.items() if pointer and str(part.get("$id", "#"))[:1] != "#"}
    targets = {}
    for pointer, reference in ((pointer, str(part["$ref"])) for pointer, part in objects.items() if "$ref" in part):
        start, *keys = unquote(reference).split("/")
        path = tuple(key.replace("~1", "/").replace("~0", "~") for key in keys)
        target = path if start == "#" else anchors.get(reference)
        if target is None or target not in parts or any(pointer[: n + 1] in documents for n in range(len(pointer))):
            raise InputError(
                f"{place}, at {_written(pointer)}: the $ref {reference!r:.100} is not to a part of this schema, and "
                'nothing is fetched. Put its target under $defs, with no $id, and refer to it as "#/$defs/NAME".'
            )
        targets[pointer] = target
    depths = (max(depth for _, depth in _values(parts[target])) for target in set(targets.values()))
    if len(set(targets.values())) > MAX_DEFINITIONS or sum(depths) > MAX_TOTAL_DEPTH:
        raise InputError(
            f"{place}: $ref may lead to {MAX_DEFINITIONS} different parts, whose depths add up to "
            f"{MAX_TOTAL_DEPTH:,}. Use fewer."
        )
    return targets


def _has_finite_value(parts: dict[Pointer, Any], targets: dict[Pointer, Pointer]) -> bool:
    """Return whether a value of the schema can come to an end. llguidance accepts one that must contain itself."""
    endless = dict(parts)  # the parts that are not yet known to have a finite value

    def can_end(pointer: Pointer, part: Any) -> bool:
        if not isinstance(part, dict):
            return part is not False

        def options(keyword: str) -> list[bool]:
            count = len(part[keyword]) if isinstance(part.get(keyword), list) else 0
            return [(*pointer, keyword, str(number)) not in endless for number in range(count)]

        if targets.get(pointer) in endless or not all(options("allOf")):
            return False
        if not all(any(options(keyword) or [True]) for keyword in ("anyOf", "oneOf")):
            return False
        if part.get("type") == "object":
            return not any((*pointer, "properties", name) in endless for name in _required(part))
        if part.get("type") == "array" and part.get("minItems"):
            return (options("prefixItems") or [(*pointer, "items") not in endless])[0]
        return True

    while () in endless:
        before = len(endless)
        for pointer, part in list(endless.items()):
            if can_end(pointer, part):
                del endless[pointer]
        if len(endless) == before:
            return False
    return True
