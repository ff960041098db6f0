"""Checkpoints that belong to no backend: safetensors and JSON, keyed by parameter name.

Each rank writes the ranges that it holds to one file. `manifest.json` lists every file's checksum and every range.
"""

import json
import logging
import math
import re
import shutil
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from treadle.errors import InputError, TreadleError
from treadle.files import digest, discard, draft_of, new_draft, publish, sha256, sync, writing
from treadle.ranks import Ranks
from treadle.types import Shard

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
MANIFEST = "manifest.json"


class DamagedError(InputError):
    """A checkpoint's files are not what its manifest says."""


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    state: dict[str, Any]
    tensors: dict[str, dict[str, Any]]  # name: {"shape", "ranges": [[file, start, stop], ...]}

    def read_into(self, shards: Mapping[str, Shard]) -> None:
        """Fill each shard from whichever files overlap it."""
        for name, shard in shards.items():
            if name not in self.tensors or tuple(self.tensors[name]["shape"]) != shard.shape:
                raise InputError(f"{self.path} has no {name} of shape {list(shard.shape)}: it is another model's.")
            for file, start, stop in self.tensors[name]["ranges"]:
                first, last = max(start, shard.start), min(stop, shard.start + len(shard.values))
                if first < last:
                    # Opened for each range, so that mapped pages do not pile up.
                    with safe_open(self.path / file, "pt") as stored:
                        values = stored.get_tensor(name).view(-1)[first - start : last - start]
                        shard.values[first - shard.start : last - shard.start] = values

    def weights(self) -> dict[str, Tensor]:
        """All that trains, whole, without the optimizer's state."""
        shapes = {name: tuple(entry["shape"]) for name, entry in self.tensors.items() if ":" not in name}
        shards = {name: Shard(torch.empty(math.prod(shape)), 0, shape) for name, shape in shapes.items()}
        self.read_into(shards)
        return {name: shard.values.view(shard.shape) for name, shard in shards.items()}


def open_checkpoint(path: Path, ranks: Ranks) -> Checkpoint:
    """Verify a checkpoint, with its files shared out among the ranks."""

    def verify() -> None:
        for name, checksum in sorted(_manifest(path)["files"].items())[ranks.rank :: ranks.size]:
            if not (path / name).is_file() or sha256(path / name) != checksum:
                raise DamagedError(f"The checkpoint {path} is damaged: {name} is missing, truncated or altered.")

    ranks.each(verify)
    manifest = _manifest(path)
    return Checkpoint(path, manifest["state"], manifest["tensors"])


def newest_checkpoint(folder: Path, ranks: Ranks) -> Checkpoint | None:
    """The newest whole checkpoint in a run's `checkpoints` folder."""
    paths = ranks.lead(lambda: list_checkpoints(folder))
    for path in reversed(paths):
        try:
            return open_checkpoint(path, ranks)
        except DamagedError as error:
            log.warning("%s Trying the one before.", error)
    if paths:
        raise InputError(f"Every checkpoint in {folder} is damaged. Restore one, or begin again with --restart.")
    return None


def is_checkpoint(folder: Path) -> bool:
    return any(folder.glob("rank-*.safetensors"))


def list_checkpoints(folder: Path) -> list[Path]:
    return sorted((path for path in folder.glob("step-*") if re.fullmatch(r"step-\d+", path.name)), key=_step)


class CheckpointWriter:
    """Saves in the background when host memory has room for a copy of the state, and else in place."""

    def __init__(self, folder: Path, keep: int | None, ranks: Ranks, describe: Callable[[Path, int], None]) -> None:
        """`describe` writes the files that go beside the tensors: recipe, configuration and tokenizer."""
        self._folder, self._keep, self._ranks, self._describe = folder, keep, ranks, describe
        self._pending: tuple[Path, dict[str, Any], Future] | None = None

    def save(self, step: int, shards: Mapping[str, Shard], state: dict[str, Any], wait: bool) -> None:
        self.settle(wait=True)
        path = self._folder / f"step-{step:08d}"
        self._ranks.lead(lambda: self._begin(path))
        mine = {name: shard for name, shard in shards.items() if shard.saved_here and len(shard.values)}
        size = sum(shard.values.nbytes for shard in mine.values())
        wait = self._ranks.any(wait or 4 * size * self._ranks.local_size > psutil.virtual_memory().available)
        tensors = {name: shard.values.to("cpu", copy=not wait) for name, shard in mine.items()}
        ranges = {name: (shard.shape, shard.start, shard.start + len(shard.values)) for name, shard in mine.items()}
        thread = ThreadPoolExecutor(1)
        self._pending = path, state, thread.submit(self._write, path, tensors, ranges)
        thread.shutdown(wait=False)
        if wait:
            self.settle(wait)

    def settle(self, wait: bool, prune: bool = True) -> None:
        """Publish the checkpoint in flight, if every rank has synced its file or `wait` says to wait for that."""
        if self._pending is None:
            return
        path, state, written = self._pending
        if not wait and self._ranks.any(not written.done()):
            return
        self._pending = None
        try:
            parts = self._ranks.each(written.result)
            self._ranks.lead(lambda: self._commit(path, state, parts, prune))
        except TreadleError:
            shutil.rmtree(draft_of(path), ignore_errors=True)  # on a full disk, this gives the space back
            raise

    def _begin(self, path: Path) -> None:
        with writing(path):
            new_draft(path)

    def _write(self, path: Path, tensors: dict[str, Tensor], ranges: dict[str, tuple]) -> tuple[str, str, dict]:
        file = draft_of(path) / f"rank-{self._ranks.rank:05d}.safetensors"
        for name, (shape, start, stop) in ranges.items():
            if stop - start == math.prod(shape):
                tensors[name] = tensors[name].view(shape)
        with writing(path):
            save_file(tensors, file)
            sync(file)
            return file.name, sha256(file), ranges

    def _commit(self, path: Path, state: dict[str, Any], parts: list[tuple[str, str, dict]], prune: bool) -> None:
        draft = draft_of(path)
        files = {file: checksum for file, checksum, _ in parts}
        tensors: dict[str, dict[str, Any]] = {}
        for file, _, ranges in parts:
            for name, (shape, start, stop) in ranges.items():
                tensors.setdefault(name, {"shape": shape, "ranges": []})["ranges"].append([file, start, stop])
        with writing(path):
            self._describe(draft, _step(path))
            files |= {file.name: sha256(file) for file in draft.iterdir() if file.is_file() and file.name not in files}
            manifest = {"format_version": FORMAT_VERSION, "state": state, "files": files, "tensors": tensors}
            (draft / MANIFEST).write_text(json.dumps(manifest | {"checksum": digest(manifest)}))
            publish(path)
            # Any later ones are damaged, or this run would have resumed from them. They are replaced in their turn.
            whole = [other for other in list_checkpoints(self._folder) if _step(other) <= _step(path)]
            for old in whole[: -self._keep] if self._keep and prune else []:
                discard(old)
        log.debug("Saved %s", path)


def _step(path: Path) -> int:
    return int(path.name.removeprefix("step-"))


def _manifest(path: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((path / MANIFEST).read_bytes())
        version = manifest["format_version"]
    except (OSError, ValueError, KeyError, TypeError):
        raise DamagedError(f"{path} is not a whole checkpoint: its {MANIFEST} is missing or unreadable.") from None
    if version != FORMAT_VERSION:
        raise InputError(f"{path} has checkpoint format {version}, newer than this treadle reads. Upgrade treadle.")
    if manifest.pop("checksum", None) != digest(manifest):
        raise DamagedError(f"The checkpoint {path} is damaged: {MANIFEST} was altered.")
    return manifest
