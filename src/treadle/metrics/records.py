"""Writing and reading metrics.jsonl, which has a line for each logged training step and each evaluation."""

import json
import math
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

from treadle.files import write_text, writing

Line = dict[str, Any]


class Sink(Protocol):
    """A destination for lines of metrics, such as metrics.jsonl, the terminal or an experiment tracker."""

    def write(self, line: Line) -> None: ...

    def close(self) -> None: ...


class MetricsFile:
    """A run's metrics.jsonl, to which lines are appended."""

    def __init__(self, path: Path, resumed_step: int, written_again: Collection[str]) -> None:
        """Drop the lines that a run which resumes after `resumed_step` is about to write again.

        `written_again` names the splits whose lines for `resumed_step` itself will be written again too.
        """
        self._path = path
        # The test split is scored after the last checkpoint, so it is scored again.
        kept = [line for line in read_lines(path) if line["step"] <= resumed_step and line["split"] != "test"]
        kept = [line for line in kept if line["step"] != resumed_step or line["split"] not in written_again]
        with writing(path):
            write_text(path, "".join(json.dumps(line) + "\n" for line in kept if resumed_step))

    def write(self, line: Line) -> None:
        with writing(self._path), self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(line) + "\n")

    def close(self) -> None:
        """Do nothing, because the file is closed after each line."""


def best_model_key(line: Line, key: str) -> float:
    """Return the value that `eval.best` minimises: a loss as it is, or any other metric negated.

    A line that has no number under `key` gives infinity.
    """
    if not isinstance(value := line.get(key), int | float):
        return math.inf
    return value if key in ("loss", "perplexity", "bits_per_byte") else -value


def comparable_validations(lines: list[Line]) -> list[Line]:
    """Return the validation lines that were written since the last change to what validation measures."""
    valid = [line for line in lines if line["split"] == "valid"]
    return valid[max((number for number, line in enumerate(valid) if line.get("measure_changed")), default=0) :]


def task_metrics(line: Line) -> list[str]:
    """Return the names of the task metrics in a line, which are the fields that have a standard error."""
    return [name for name in line if f"{name}_stderr" in line]


def format_with_stderr(line: Line, key: str) -> str:
    """Format a line's metric with its standard error, if it has one, as in "0.5000 ± 0.0100"."""
    value, error = line.get(key), line.get(f"{key}_stderr")
    if not isinstance(value, int | float):
        return "not scored"
    text = f"{value:.4f}" + (f" ± {error:.4f}" if isinstance(error, int | float) else "")
    if (unreadable := line.get(f"{key}_unreadable")) is None:  # Only a judge has this field.
        return text
    return f"{text} (model-labelled, {unreadable:,.0f} unreadable)" if unreadable else f"{text} (model-labelled)"


def read_lines(path: Path) -> list[Line]:
    """Return the lines of a metrics.jsonl, skipping any that a kill left incomplete or an editor damaged."""
    lines = []
    for text in path.read_bytes().splitlines(keepends=True) if path.exists() else ():
        with suppress(ValueError, KeyError, TypeError):
            if isinstance((line := json.loads(text))["step"], int) and line["split"] and text.endswith(b"\n"):
                lines.append(line)
    return lines
