"""Writing rows that are passed from Python as JSON lines, so that they are read and cached like any other source."""

import json
import re
from collections.abc import Mapping, Sized
from pathlib import Path
from typing import Any

from PIL import Image

from treadle.errors import InputError
from treadle.files import writing
from treadle.pictures.decoding import as_data_url, is_picture


def write_rows(rows: Any, path: Path) -> Path:
    """Write a list of dicts, a `datasets.Dataset` or a pandas DataFrame to `path` as JSON lines.

    Error messages call the rows by the stem of that path.
    """
    if hasattr(rows, "notna") and hasattr(rows, "columns"):
        rows = rows.astype(object).where(rows.notna(), None).to_dict("records")
    if isinstance(rows, str | Mapping) or not isinstance(rows, Sized):
        raise InputError(
            f"{path.stem} must be a list of dicts, a datasets.Dataset or a DataFrame, not a {type(rows).__name__}. "
            "Pass one split, or name a file in the recipe."
        )
    with writing(path), path.open("w", encoding="utf-8") as file:
        for number, row in enumerate(rows):  # type: ignore[arg-type, var-annotated]
            if not isinstance(row, Mapping):
                raise InputError(
                    f'{path.stem}[{number}] is a {type(row).__name__}, not a dict such as {{"text": ...}}.'
                )
            try:
                file.write(json.dumps(dict(row), default=_as_json_value) + "\n")
            except (TypeError, ValueError, RecursionError) as error:
                raise InputError(f"{path.stem}[{number}] can't be stored: {error}. Drop that column.") from None
    return path


def in_terms_of_rows(message: str, folder: str) -> str:
    """Reword a message about the files that `write_rows` wrote into `folder`, so that it names the Python rows.

    Line 1 of train_data.jsonl becomes `train_data[0]`, and so on.
    """
    place = rf"{re.escape(folder)}/(\w+)\.jsonl(?:, line (\d+))?"
    message = re.sub(place, lambda found: f"{found[1]}[{int(found[2]) - 1}]" if found[2] else found[1], message)
    return message.replace("_data is empty. Point to a file with rows in it.", "_data is empty. Pass some rows.")


def _as_json_value(value: Any) -> Any:
    """Convert an array, a tensor, a date or a picture to a value that JSON can hold."""
    if isinstance(value, Image.Image) or (isinstance(value, bytes) and is_picture(value)):
        return as_data_url(value)
    if isinstance(value, Path):
        return str(value)
    for method in ("tolist", "isoformat"):
        if hasattr(value, method):
            return getattr(value, method)()
    raise TypeError(f"it holds a {type(value).__name__}")
