"""metrics.jsonl, which forgets what a resumed run is about to do again."""

import json
from pathlib import Path
from typing import Any, Protocol

from treadle.files import write_text, writing

Line = dict[str, Any]


class Sink(Protocol):
    def write(self, line: Line) -> None: ...

    def close(self) -> None: ...


class MetricsFile:
    def __init__(self, path: Path, resumed_step: int) -> None:
        self._path = path
        lines = path.read_text(encoding="utf-8").splitlines(keepends=True) if path.exists() and resumed_step else []
        with writing(path):
            write_text(path, "".join(line for line in lines if _stands(line, resumed_step)))

    def write(self, line: Line) -> None:
        with writing(self._path), self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(line) + "\n")

    def close(self) -> None:
        """Each line is already written."""


def read_lines(path: Path) -> list[Line]:
    """Of a file that a launch has just written. There are none if the user has deleted it."""
    lines = path.read_text(encoding="utf-8").splitlines(keepends=True) if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]


def _stands(text: str, resumed_step: int) -> bool:
    """Whether a resumed run keeps this line: not if a kill tore it, and not a test score, which is made again."""
    try:
        line = json.loads(text)
    except ValueError:
        return False
    return text.endswith("\n") and line["step"] <= resumed_step and line["split"] != "test"
