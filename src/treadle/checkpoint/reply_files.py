"""Writing and reading the text that a model generates during a run: samples, replies to held-out rows, rollouts."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from treadle.checkpoint.run_folder import RunFolder
from treadle.errors import InputError
from treadle.files import write_text, writing

SAMPLES_VERSION = 1
REPLIES_VERSION = 1
ROLLOUTS_VERSION = 2  # Version 2 added the whole prompt, and the reply as a parsed message.


def write_samples(folder: RunFolder, step: int, samples: list[dict[str, str]]) -> None:
    write_text(folder.samples, json.dumps({"format_version": SAMPLES_VERSION, "step": step, "samples": samples}))


def reply_row(prompt: dict[str, str], text: str, ended: bool, scores: dict[str, float | None]) -> dict[str, Any]:
    """Return a scored reply in the form in which the files of replies and rollouts store it."""
    return {**prompt, "reply": text, "ended": ended, "scores": scores}


def write_rollouts(folder: RunFolder, step: int, rows: list[dict[str, Any]]) -> None:
    lines = (json.dumps({"format_version": ROLLOUTS_VERSION, "step": step} | row) + "\n" for row in rows)
    with writing(file := folder.rollouts_file(step)):
        write_text(file, "".join(lines))


def write_replies(folder: RunFolder, split: str, step: int, rows: list[dict[str, Any]]) -> None:
    with writing(file := folder.replies_file(split, step)):
        write_text(file, json.dumps({"format_version": REPLIES_VERSION, "step": step, "rows": rows}, indent=1))


def read_replies(file: Path) -> list[dict[str, Any]]:
    with suppress(ValueError, KeyError, TypeError):
        if (stored := json.loads(file.read_bytes()))["format_version"] == REPLIES_VERSION:
            return stored["rows"]
    raise InputError(f"{file} was written by a newer treadle, or is damaged. Upgrade treadle, or delete it.")


def read_rollouts(file: Path) -> list[dict[str, Any]]:
    with suppress(ValueError, KeyError, TypeError):
        rows = list(map(json.loads, file.read_bytes().splitlines() if file.exists() else ()))
        if all(row["format_version"] in (1, ROLLOUTS_VERSION) for row in rows):
            return rows
    raise InputError(f"{file} was written by a newer treadle, or is damaged. Upgrade treadle, or delete it.")
