"""Finding the fields of a prompt that a row stores under another name, or inside a nested object, and its pictures."""

import os
import re
from pathlib import Path
from typing import Any

from treadle.data.formats.choices import OPTION_LISTS
from treadle.data.formats.prompt_text import PASSAGES, PASSAGES_OF_A_QUESTION, REQUESTS
from treadle.data.formats.template_args import TEMPLATE_ARGS
from treadle.data.formats.turns import holds_turns
from treadle.data.formats.unread import is_picture_column
from treadle.data.sources.fields import by_name, is_empty, nested, unpacked
from treadle.errors import InputError
from treadle.pictures.decoding import DATA_URL, SUFFIXES, is_picture

SHARED_FIELDS = (
    *("system", "system_prompt", "tools", "functions", TEMPLATE_ARGS, "instruction", "context"),
    *(*PASSAGES, *PASSAGES_OF_A_QUESTION, *OPTION_LISTS),
)
"""The fields that apply to a prompt when they stand beside it in a nested object, or in an object around the rows."""
_PROMPTS = (*REQUESTS, "input", "messages", "conversations", "conversation", "contents")
_ALIASES = {"system_message": "system_prompt", "chat_history": "history"}
_NUMBERED = re.compile(r"image_?(\d+)")
_NAMES_NO_ORIGIN = re.compile(r"(image|img)s?")


def with_usual_names(row: dict[str, Any], columns: dict[str, str], place: str) -> dict[str, Any]:
    """Return the row with aliased and nested prompt fields at its top level, under their usual names.

    A field that `columns` names stays as it is.
    """
    row, claimed = dict(row), {path.partition(".")[0] for path in columns.values()}
    for path in (path for name, path in columns.items() if name in _PROMPTS and "." in path and path not in row):
        parent = path.rpartition(".")[0]
        if isinstance(around := unpacked(nested(row, parent, place)), dict):
            beside = {name: value for name, value in by_name(around, place).items() if name in SHARED_FIELDS}
            row = {name: beside[name] for name in beside if f"{parent}.{name}" not in columns.values()} | row
    if "preferred_output" in row and "input" not in claimed:  # OpenAI's pairs keep a whole request there
        request = unpacked(row.get("input"))
        if isinstance(request, dict) and "messages" in (request := by_name(request, place)):
            row = {"prompt": request.pop("messages"), **request, **row}
            del row["input"]
    has_prompt = {*row, *columns} & {*_PROMPTS, "text", "input_ids"}
    is_context_the_prompt = not has_prompt and holds_turns(row.get("context"))  # as in HelpSteer3
    for alias, name in (_ALIASES | ({"context": "prompt"} if is_context_the_prompt else {})).items():
        if alias in row and alias not in claimed and name not in row and name not in columns:
            row[name] = row.pop(alias)
    return row


def picture_columns(names: list[str], row: dict[str, Any], place: str) -> list[str]:
    """Return those of `names` that hold the row's pictures, in their order."""
    filled = [name for name in names if not is_empty(row.get(name))]
    own = list(filter(_NAMES_NO_ORIGIN.fullmatch, filled))
    if own[1:] and row[own[1]] not in (row[own[0]], [row[own[0]]]) and row[own[0]] != [row[own[1]]]:
        raise InputError(
            f"{place}: the row has both {own[0]} and {own[1]}. List all of its pictures in one, or choose with "
            f"columns: {{image: {own[0]}}}."
        )
    if numbered := {int(found[1]): name for name in names if (found := _NUMBERED.fullmatch(name))}:
        return [*own[:1], *(numbered[number] for number in sorted(numbered))]
    # Of several names, the shortest holds the picture, and the others only say where it came from.
    return sorted(filter(is_picture_column, names), key=lambda name: (name not in filled, len(name)))[:1]


def column_of_pictures(row: dict[str, Any], folder: Path | None, place: str) -> str | None:
    """Return the field whose value is a picture, whatever its name. With a `folder`, a path must lead to a file."""

    def holds_picture(name: str, value: Any) -> bool:
        if isinstance(value, list | dict):
            first = value.get("bytes") or value.get("path") if isinstance(value, dict) else next(iter(value), None)
            return holds_picture(name, first)
        if not isinstance(value, str):
            return isinstance(value, bytes) and is_picture(value)
        if value.startswith(("http://", "https://")):  # Data that is only text often links to a thumbnail.
            return name.startswith(("photo", "picture", "image"))
        is_path = value.strip().lower().endswith(SUFFIXES) and "\n" not in value.strip()
        is_there = is_path and (not folder or os.path.isfile(folder / value.strip().replace("\\", "/")))  # noqa: PTH113
        return is_there or value.startswith(("data:image/", DATA_URL))

    found = [name for name, value in row.items() if holds_picture(name, unpacked(value))]
    if found[1:]:
        raise InputError(
            f"{place}: both {found[0]} and {found[1]} hold pictures. Choose with columns: {{image: {found[0]}}}, call "
            "them image_1 and image_2, or name those that the model is not to see in data.ignore_fields."
        )
    return found[0] if found else None
