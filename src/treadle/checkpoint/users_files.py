"""Files that a user has added to a folder of treadle's, or edited there. treadle deletes only what it wrote."""

import logging
import os
import shutil
from collections.abc import Mapping
from pathlib import Path

from treadle.checkpoint.metadata import METADATA
from treadle.files import free_name, sha256

log = logging.getLogger(__name__)

Written = Mapping[str, str | None]
"""The files that treadle wrote into a folder, each with its checksum if that is known and quick to check."""


def record(folder: Path, with_weights: bool) -> dict[str, str | None]:
    unchecked = (METADATA,) if with_weights else (METADATA, ".safetensors")
    return {path.name: None if path.name.endswith(unchecked) else sha256(path) for path in sorted(folder.iterdir())}


def like(folder: Path, successor: Path) -> dict[str, None]:
    """For a folder with no record: the weights, and the names that its successor has too."""
    return dict.fromkeys(path.name for path in [*successor.iterdir(), *folder.glob("*.safetensors")])


def users_files(folder: Path, written: Written) -> list[Path]:
    def is_ours(path: Path) -> bool:
        if path.name not in written or not path.is_file():
            return False
        return written[path.name] is None or written[path.name] == sha256(path)

    return [path for path in sorted(folder.iterdir()) if not is_ours(path)]


def carry_over(files: list[Path], draft: Path) -> None:
    """Put them into the folder's next version. An edited model card stays in force; other edits lie beside the new."""
    for file in files:
        target = draft / file.name
        if target.exists() and file.name == "README.md":
            target.unlink()
        elif target.exists():
            target = draft / free_name(file).name
            log.warning("%s was edited, and is written anew. The edited one is now %s.", file, target.name)
        if file.is_dir() and not file.is_symlink():
            shutil.copytree(file, target, symlinks=True, copy_function=_link_or_copy)
        else:
            _link_or_copy(file, target)


def move_aside(files: list[Path], folder: Path) -> None:
    if files:
        (aside := free_name(folder)).mkdir()
        for file in files:
            file.rename(aside / file.name)
        log.warning("%s is deleted. What treadle did not write there is now in %s.", folder, aside)


def _link_or_copy(source: str | Path, target: str | Path) -> None:
    try:
        os.link(source, target, follow_symlinks=False)
    except OSError:  # a file system without hard links
        shutil.copy2(source, target, follow_symlinks=False)
