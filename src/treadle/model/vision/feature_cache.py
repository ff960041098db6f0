"""The cache of a frozen vision tower's outputs, in memory and on disk. Both parts are of bounded size."""

import logging
import os
import shutil
from collections import OrderedDict, deque
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from treadle.files import replacing

log = logging.getLogger(__name__)
FORMAT_VERSION = 1
MEMORY_BYTES = 64 << 20  # for the pictures of the last few steps, which a pair or a group of samples asks for again
MOST_UNWRITTEN = 256  # pictures from a GPU, beyond which training waits for the disk
FREE_DISK_SHARE = 0.5  # The cache takes no more of what is free, so that checkpoints still have room.


class DiskCache:
    """A folder with one file for each picture, which the ranks of a run and later runs of the same tower share.

    The folders of other towers give way first. After that, a full cache keeps what it has: every epoch reads each
    picture once, so replacing the oldest would only ever discard one that is still to come.
    """

    def __init__(self, root: Path, key: str, most_bytes: int, writers: int) -> None:
        """`writers` is the number of processes among which the room is divided."""
        self._folder, self._writers = root / key, writers
        self._room = 0
        self._others: list[tuple[Path, int]] = []  # the folders of other towers with their sizes, the newest first
        self._is_full = False
        with suppress(OSError):  # A cache that can't be written costs only time.
            root.mkdir(0o700, parents=True, exist_ok=True)  # The outputs reveal much of their pictures.
            self._folder.mkdir(exist_ok=True)
            os.utime(self._folder)
            folders = sorted(root.iterdir(), key=lambda folder: -folder.stat().st_mtime)
            sizes = {folder: _size_of(folder) for folder in folders}
            self._others = [(folder, size) for folder, size in sizes.items() if folder != self._folder]
            free = int(FREE_DISK_SHARE * shutil.disk_usage(root).free)
            self._room = min(free, most_bytes - sum(sizes.values())) // writers

    def get(self, digest: str) -> Tensor | None:
        try:
            return load((self._folder / digest).read_bytes())["features"]
        except (OSError, SafetensorError, KeyError):
            return None

    def put(self, digest: str, features: Tensor) -> None:
        if self._is_full:
            return
        contents = save({"features": features.contiguous()})
        while len(contents) > self._room and self._others:
            folder, size = self._others.pop()
            shutil.rmtree(folder, ignore_errors=True)
            self._room += size // self._writers
        self._room -= len(contents)
        if self._room < 0 or not self._write(self._folder / digest, contents):
            self._is_full = True
            log.info("The cache of the tower's outputs is full. data.image_cache_gib sets its size.")

    def _write(self, file: Path, contents: bytes) -> bool:
        if not file.parent.is_dir():  # It has been deleted, and would come back open to other users.
            return False
        try:
            with replacing(file) as draft:
                draft.write_bytes(contents)
        except OSError:
            return False
        return True


class FeatureCache:
    """The most recent pictures' features on the model's device, in front of any cache on disk."""

    def __init__(self, disk: DiskCache | None = None) -> None:
        self._disk, self._recent, self._bytes = disk, OrderedDict[str, Tensor](), 0
        self._copying: deque[tuple[str, Tensor, torch.cuda.Event]] = deque()  # on their way from a GPU to the host
        self._writer, self._writing = ThreadPoolExecutor(1), deque[Future[None]]()

    def get(self, digest: str) -> Tensor | None:
        self._write_copied()
        if digest in self._recent:
            self._recent.move_to_end(digest)
            return self._recent[digest]
        return self._disk.get(digest) if self._disk else None

    def put(self, digest: str, features: Tensor) -> None:
        if self._disk and features.is_cuda:
            self._copying.append((digest, features.to("cpu", non_blocking=True), copied := torch.cuda.Event()))
            copied.record()
        elif self._disk:
            self._disk.put(digest, features)
        self._recent[digest] = features
        self._bytes += features.nbytes
        while self._bytes > MEMORY_BYTES and len(self._recent) > 1:
            self._bytes -= self._recent.popitem(last=False)[1].nbytes

    def close(self) -> None:
        """Wait for the files that are being written, and leave the disk alone from now on."""
        self._disk = None
        self._writer.shutdown()

    def _write_copied(self) -> None:
        """Have a thread write the features that have reached the host, so that a GPU is not kept waiting."""
        while self._disk and self._copying and self._copying[0][2].query():
            self._writing.append(self._writer.submit(self._disk.put, *self._copying.popleft()[:2]))
        while self._writing and (self._writing[0].done() or len(self._writing) > MOST_UNWRITTEN):
            self._writing.popleft().result()


def _size_of(folder: Path) -> int:
    size = 0
    with suppress(OSError), os.scandir(folder) as entries:  # Another run may be deleting it.
        for entry in entries:
            with suppress(FileNotFoundError):
                size += entry.stat().st_size
    return size
