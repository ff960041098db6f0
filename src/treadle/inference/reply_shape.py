"""The shape that a reply must have, a JSON Schema or a list of choices, as a grammar for llguidance."""

import csv
import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from treadle.errors import InputError, import_extra
from treadle.inference.json_schemas import MAX_BYTES, enforceable, read_schema

MAX_CHOICES = 10_000

Schema = str | os.PathLike | Mapping[str, Any]
"""A JSON Schema, or the path of a file that holds one."""

_JSON_OPTIONS = {
    "whitespace_pattern": r"\x20|\n[\x20\t]{0,32}",  # between two parts of the JSON: a space, or an indented new line
    # With \u escapes, a reply could spell a listed key in another way, and so give it a value of any type.
    "json_allowed_escapes": 'nrbtf\\"',
}
# Forcing would tokenise fixed text such as "</think>" into special tokens. LEAD is for the space that many tokenizers
# put before a first word, and for the empty line after reasoning. It is no part of the answer.
_START = '%llguidance {"no_forcing": true}\nstart: LEAD? answer\nLEAD: /[ \\n]{1,2}/\n'


@dataclass(frozen=True)
class ReplyShape:
    """What a reply must look like. A shape is checked when it is made, which needs no tokenizer."""

    grammar: str = field(repr=False)  # in llguidance's dialect of Lark
    place: str = field(compare=False)  # names the shape in error messages

    def __post_init__(self) -> None:
        _, problems = import_extra("llguidance").LLMatcher.validate_grammar_with_warnings(self.grammar)
        if problems:
            raise self.refusal(problems[0])

    @classmethod
    def of_schema(cls, schema: Mapping[str, Any], place: str) -> "ReplyShape":
        """Return the shape of the JSON values that satisfy a schema."""
        text = json.dumps(enforceable(schema, place) | {"x-guidance": _JSON_OPTIONS})
        return cls(f"{_START}answer: %json {text}\n", place)

    @classmethod
    def of_choices(cls, choices: Sequence[str], place: str) -> "ReplyShape":
        """Return the shape of a reply that is exactly one of some texts."""
        if isinstance(choices, str) or not isinstance(choices, Sequence) or not 0 < len(choices) <= MAX_CHOICES:
            raise InputError(f"{place} must be a list of 1 to {MAX_CHOICES:,} texts.")
        for choice in choices:
            if not isinstance(choice, str) or not choice or choice != choice.strip():
                raise InputError(f"{place}: {choice!r:.60} can't be a choice. Give a text with no space at either end.")
            if choice.encode(errors="replace").decode() != choice:
                raise InputError(f"{place}: {choice!r:.60} is not UTF-8 text. Check the terminal's encoding.")
        if sum(len(choice.encode()) for choice in choices) > MAX_BYTES:
            raise InputError(f"{place}: the choices are over {MAX_BYTES >> 20} MiB in all. Shorten them.")
        literals = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in sorted(set(choices)))
        literals = literals.replace("\x7f", r"\u007f")  # Lark takes no raw control character.
        return cls(f"{_START}answer: CHOICE\nCHOICE: {literals}\n", place)

    def refusal(self, problem: str) -> InputError:
        """Return the error for a problem that llguidance has found in the grammar."""
        reason = re.split(r"\n\s*\d+ \|", problem)[0]  # It goes on to quote the grammar.
        reason = " ".join(re.sub(r"^at \d+\(\d+\): |failed to compile JSON schema: ", "", reason).split())
        if "coerce_one_of" in reason:
            reason = "oneOf needs options that plainly exclude each other. Use anyOf"
        return InputError(f"{self.place} can't be enforced: {reason[:300].rstrip('.')}.")


def shape_of(schema: Schema | None, choices: str | Iterable[str] | None) -> ReplyShape | None:
    """Return the shape that a command's `--schema` or `--choices` asks for, or None if it has neither.

    Choices in one string are separated by commas, and one that holds a comma stands in double quotes.
    """
    if schema is not None and choices is not None:
        raise InputError("Give either --schema or --choices, and not both.")
    if isinstance(schema, str | os.PathLike):
        return ReplyShape.of_schema(read_schema(path := Path(schema).expanduser()), str(path))
    if schema is not None:
        return ReplyShape.of_schema(schema, "The schema")
    if isinstance(choices, str):
        return ReplyShape.of_choices(_split(choices), "--choices")
    if choices is not None:
        return ReplyShape.of_choices(list(choices) if isinstance(choices, Iterable) else choices, "choices")
    return None


def _split(choices: str) -> list[str]:
    try:
        return [choice.strip() for choice in next(csv.reader([choices], skipinitialspace=True, strict=True))]
    except csv.Error:
        raise InputError("""--choices takes one line of texts with commas between: '"Paris, Texas",Rome'.""") from None
