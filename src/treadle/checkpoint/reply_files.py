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
# A row that has an episode is written as the next version of either format.
REPLIES_WITH_EPISODES, ROLLOUTS_WITH_EPISODES = 2, 3


def write_samples(folder: RunFolder, step: int, samples: list[dict[str, str]]) -> None:
    write_text(folder.samples, json.dumps({"format_version": SAMPLES_VERSION, "step": step, "samples": samples}))


def reply_row(prompt: dict[str, str], reply: Any, scores: dict[str, float | None]) -> dict[str, Any]:
    """Return a scored `Reply` in the form in which the files of replies and rollouts store it."""
    episode = {"episode": reply.episode.stored()} if reply.episode else {}
    return {**prompt, "reply": reply.text, "ended": reply.ended, "scores": scores, **episode}


def write_rollouts(folder: RunFolder, step: int, rows: list[dict[str, Any]]) -> None:
    version = ROLLOUTS_WITH_EPISODES if any("episode" in row for row in rows) else ROLLOUTS_VERSION
    lines = (json.dumps({"format_version": version, "step": step} | row) + "\n" for row in rows)
    with writing(file := folder.rollouts_file(step)):
        write_text(file, "".join(lines))


def write_replies(folder: RunFolder, split: str, step: int, rows: list[dict[str, Any]]) -> None:
    version = REPLIES_WITH_EPISODES if any("episode" in row for row in rows) else REPLIES_VERSION
    with writing(file := folder.replies_file(split, step)):
        write_text(file, json.dumps({"format_version": version, "step": step, "rows": rows}, indent=1))


def read_replies(file: Path) -> list[dict[str, Any]]:
    with suppress(ValueError, KeyError, TypeError):
        if (stored := json.loads(file.read_bytes()))["format_version"] in (REPLIES_VERSION, REPLIES_WITH_EPISODES):
            return stored["rows"]
    raise InputError(f"{file} was written by a newer treadle, or is damaged. Upgrade treadle, or delete it.")


def read_rollouts(file: Path) -> list[dict[str, Any]]:
    with suppress(ValueError, KeyError, TypeError):
        rows = list(map(json.loads, file.read_bytes().splitlines() if file.exists() else ()))
        if all(row["format_version"] in (1, ROLLOUTS_VERSION, ROLLOUTS_WITH_EPISODES) for row in rows):
            return rows
    raise InputError(f"{file} was written by a newer treadle, or is damaged. Upgrade treadle, or delete it.")
