"""metrics.jsonl, which forgets what a resumed run is about to do again."""

import json
from contextlib import suppress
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
        # The test split is scored after the last checkpoint, so it is scored again.
        kept = [line for line in read_lines(path) if line["step"] <= resumed_step and line["split"] != "test"]
        with writing(path):
            write_text(path, "".join(json.dumps(line) + "\n" for line in kept if resumed_step))

    def write(self, line: Line) -> None:
        with writing(self._path), self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(line) + "\n")

    def close(self) -> None:
        """Each line is already written."""


def read_lines(path: Path) -> list[Line]:
    """Without any line that a kill tore or an editor damaged."""
    lines = []
    for text in path.read_bytes().splitlines(keepends=True) if path.exists() else ():
        with suppress(ValueError, KeyError, TypeError):
            if isinstance((line := json.loads(text))["step"], int) and line["split"] and text.endswith(b"\n"):
                lines.append(line)
    return lines
