"""Storing digests of the prompts that a model was trained on, so that later evaluations can leave those prompts out.

The digests cover all of the model's training stages. A digest lets anyone check whether a guessed prompt was in the
data, so they stay in the run's folder and in the cache. A model's folder holds only the name under which to look for
them. That name is itself a hash of the digests, so an export has a random alias in its place.
"""

import hashlib
import re
import secrets
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from treadle.checkpoint.run_folder import RunFolder
from treadle.files import build_once, default_cache, replacing, write_text, writing

FORMAT_VERSION = 1
CACHED = "digests.safetensors"
ALIAS = re.compile("alias-[0-9a-f]{32}")


def name_of(digests: np.ndarray) -> str | None:
    """Return the name under which a set of prompt digests is stored, which is their hash, or None if it is empty."""
    return hashlib.sha256(digests.tobytes()).hexdigest()[:32] if len(digests) else None


def keep(digests: np.ndarray, run: RunFolder, cache: Path, derived_from: Sequence[Path]) -> None:
    """Store the prompt digests in the run's folder and in the cache.

    The copy in the cache serves a model that has left its run's folder, as an export has.
    """
    if name := name_of(digests):
        _write(digests, run.trained_prompts / f"{name}.safetensors")
        keep_in_cache(digests, cache, derived_from)


def keep_in_cache(digests: np.ndarray, cache: Path, derived_from: Sequence[Path]) -> None:
    """Store the prompt digests in the cache alone, as for a model that no single run made."""
    if name := name_of(digests):
        build_once(cache / "prompts" / name, lambda folder: _write(digests, folder / CACHED), derived_from=derived_from)


def alias_of(name: str | None) -> str | None:
    """Return a random alias for the name of a set of digests, which only this user's cache can resolve."""
    if not name or ALIAS.fullmatch(name):
        return name
    file = default_cache() / "prompts" / f"alias-{secrets.token_hex(16)}"
    with writing(file):
        write_text(file, name)
    return file.name


def find(model: str, name: str | None, cache: Path) -> np.ndarray:
    """Return the sorted prompt digests that are stored under `name`, in the model's run folder or in the cache.

    The result is empty if they are not found, as for a model that was trained on another machine.
    """
    if not name:
        return np.zeros(0, np.uint64)
    if ALIAS.fullmatch(name):
        with suppress(OSError):
            name = (default_cache() / "prompts" / name).read_text()
    in_runs = [RunFolder(run).trained_prompts / f"{name}.safetensors" for run in Path(model).absolute().parents[:2]]
    for file in [*in_runs, *(each / "prompts" / name / CACHED for each in (cache, default_cache()))]:
        with suppress(OSError, SafetensorError), safe_open(file, "np") as stored:
            if name_of(digests := stored.get_tensor("digests")) == name:
                return digests
    return np.zeros(0, np.uint64)


def _write(digests: np.ndarray, file: Path) -> None:
    with writing(file), replacing(file) as draft:
        save_file({"digests": digests}, draft, {"format_version": str(FORMAT_VERSION)})
        # The file takes its folder's permissions, as in `files.publish`.
        draft.chmod(file.parent.stat().st_mode & 0o666)
