"""Reading and checking a judge's file, which holds its rubric, its verdicts and its model."""

import difflib
import re
from pathlib import Path
from typing import Annotated, Any, Self
from urllib.parse import urlsplit

from pydantic import BeforeValidator, Field, StrictInt, ValidationError, model_validator

from treadle.errors import InputError
from treadle.recipe.parsing import read_mapping
from treadle.recipe.schema import Section, Text

MOST_VERDICTS = 101
MOST_CONCURRENT = 64
OF_REQUESTS = ("key_variable", "concurrency", "retries", "seconds")  # These keys change no verdict.
_OTHER_NAMES = {
    "rubric": "prompt instructions criteria system",
    "verdicts": "choices labels scores",
    "address": "url base_url api_base endpoint host",
    "seconds": "timeout",
    "retries": "max_retries",
    "key_variable": "api_key_env key_env",
}


def _named_as_text(verdicts: Any) -> Any:
    """Return the verdicts with text for names, since YAML reads a name such as `true` as another type."""
    if not isinstance(verdicts, dict):
        return verdicts
    return {str(name).lower() if isinstance(name, bool) else name: score for name, score in verdicts.items()}


class JudgeSettings(Section):
    """The keys of a judge's file. docs/judges.md describes each."""

    rubric: Text
    model: Text
    scale: tuple[StrictInt, StrictInt] | None = None
    verdicts: Annotated[dict[str, float] | None, BeforeValidator(_named_as_text)] = None
    reference: bool = False
    explain: bool = False
    max_tokens: Annotated[int, Field(ge=1, le=1 << 20)] = 1024
    temperature: Annotated[float, Field(ge=0)] | None = 0.0
    address: Text | None = None
    key_variable: Text | None = None
    structured: bool = True
    concurrency: Annotated[int, Field(ge=1, le=MOST_CONCURRENT)] = 8
    retries: Annotated[int, Field(ge=0, le=100)] = 5
    seconds: Annotated[float, Field(gt=0, le=86_400)] = 120

    @property
    def scores(self) -> dict[str, float]:
        """The score of each verdict, by its name. On a scale, a verdict's name is its number."""
        if self.scale:
            return {str(number): float(number) for number in range(self.scale[0], self.scale[1] + 1)}
        return self.verdicts or {}

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.rubric.strip():
            raise ValueError("the rubric is blank; say what a good reply is")
        if (self.scale is None) == (self.verdicts is None):
            raise ValueError("give either a scale, such as [1, 5], or verdicts, such as {yes: 1, no: 0}")
        if self.scale and not 0 < self.scale[1] - self.scale[0] < MOST_VERDICTS:
            raise ValueError(f"scale must be [lowest, highest], with 2 to {MOST_VERDICTS} whole numbers in all")
        if self.verdicts is not None:
            names = {name.casefold() for name in self.verdicts if name and name == name.strip() and name.isprintable()}
            if not 2 <= len(names) == len(self.verdicts) <= MOST_VERDICTS:
                raise ValueError(f"verdicts needs 2 to {MOST_VERDICTS} names of one line that differ in more than case")
        if self.address:
            _check_address(self.address)
        elif unused := sorted(self.model_fields_set & {*OF_REQUESTS, "structured"}):
            raise ValueError(f"{unused[0]} is for a judge at an address; add the address, or remove {unused[0]}")
        if self.key_variable and not re.fullmatch(r"[A-Z_][A-Z0-9_]*", self.key_variable):
            raise ValueError("key_variable must be the name of an environment variable, in capitals, and not the key")
        return self


def _check_address(address: str) -> None:
    try:
        parts = urlsplit(address)
        is_url = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_url = False
    if not is_url or not address.isprintable() or " " in address:
        raise ValueError("address must be a URL, such as http://127.0.0.1:8000/v1")
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise ValueError("address may hold no user, password or query; name the key's variable in key_variable")


def read_settings(file: Path) -> JudgeSettings:
    """Return the settings in a judge's file. No error quotes a value, as it might be a key in the wrong place."""
    try:
        values = read_mapping(file)
    except InputError as error:
        problem = str(error).partition(" `treadle recipes")[0]  # That advice is for recipes.
        raise InputError(f"{problem} A judge's file has a rubric, a model, and a scale or verdicts.") from None
    for key in values:
        if key not in JudgeSettings.model_fields:
            raise InputError(f"{file}: unknown key {key!s:.30}. {_hint(str(key).lower())}")
    try:
        return JudgeSettings.model_validate(values)
    except ValidationError as error:
        problems = (
            ": ".join([*map(str, each["loc"][:1]), each["msg"].removeprefix("Value error, ")])
            for each in error.errors()
        )
        raise InputError(f"{file}: {'. '.join(dict.fromkeys(problems))}.") from None


def _hint(key: str) -> str:
    if key in ("key", "api_key", "api-key", "apikey", "token"):
        return "Keep the key out of the file: put it in an environment variable, and name that in key_variable."
    known = list(JudgeSettings.model_fields)
    meant = [ours for ours, theirs in _OTHER_NAMES.items() if key in theirs.split()]
    meant += difflib.get_close_matches(key, known, 1, 0.7)
    return f"Did you mean {meant[0]}?" if meant else f"A judge's keys are {', '.join(known)}."
