"""Finding the files that a source names."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from treadle.data.readers import CONTAINERS, container_of
from treadle.errors import InputError
from treadle.files import RUN_LOCK
from treadle.recipe.schema import Source


@dataclass(frozen=True)
class Located:
    name: str
    weight: float | None
    files: tuple[Path, ...]

    @property
    def is_plain_text(self) -> bool:
        return container_of(self.files[0]) == "text"

    def __str__(self) -> str:
        more = len(self.files) - 1
        return str(self.files[0]) + (f" (and {more} more)" if more else "")


def locate(sources: Sequence[Source]) -> list[Located]:
    located: dict[str, Located] = {}
    for source in sources:
        if source.name in located:
            raise InputError(f"Two sources are named {source.name}. Give each its own name.")
        stem = source.name or Path(source.path).stem or source.path
        names = (stem if number == 1 else f"{stem}-{number}" for number in range(1, len(sources) + 1))
        name = next(name for name in names if name not in located)
        located[name] = Located(name, source.weight, _files(source.path))
    return list(located.values())


def _files(pattern: str) -> tuple[Path, ...]:
    path = Path(pattern)
    if path.is_dir():
        files = [file for file in _walk(path) if file.suffix.lower() in CONTAINERS]
        if not files:
            raise InputError(f"The folder {path} holds no data files ({', '.join(CONTAINERS)}).")
    else:
        matches = [path] if path.exists() else map(Path, glob.glob(pattern, recursive=True))  # noqa: PTH207
        files = [file for file in matches if file.is_file()]
        if not files:
            raise InputError(f"{pattern}: no such file. Relative paths start from {Path.cwd()}.")
    if len({container_of(file) == "text" for file in files}) > 1:
        raise InputError(f"{pattern} mixes plain text with files of rows. Select one kind with a glob.")
    return tuple(sorted(files, key=_natural_order))


def _walk(folder: Path) -> Iterator[Path]:
    """Hidden folders hold editors' copies, and a run's folder holds its own metrics."""
    for root, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if name[0] != "." and not (Path(root, name) / RUN_LOCK).exists()]
        yield from (Path(root, name) for name in names if name[0] != ".")


def _natural_order(path: Path) -> list[str | int]:
    """part-2 comes before part-10."""
    return [int(part) if place % 2 else part for place, part in enumerate(re.split(r"([0-9]+)", str(path)))]
