"""Atomic writes of files and folders that survive a kill at any moment, cached file hashes, and cache entries."""

import hashlib
import itertools
import json
import logging
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock
from safetensors import SafetensorError

from treadle.errors import TreadleError, first_line
from treadle.privacy import Readers

log = logging.getLogger(__name__)

CHECKSUMS = "checksums.json"  # holds the SHA-256 of each file in a cache entry
RUN_LOCK = ".treadle.lock"  # its presence also marks a folder as a run folder


def default_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "treadle"


def cache_folder(stated: str | None) -> Path:
    """Return the folder that a recipe states in `data.cache`, or else the default one."""
    return Path(stated) if stated else default_cache()


def digest(*values: object) -> str:
    """Return a stable hash of the values, as 32 hexadecimal digits, for use in cache keys."""
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()[:32]


def seed_for(*values: object) -> int:
    """Return a random seed that depends on the given values and on nothing else."""
    return int(digest(*values)[:15], 16)


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def identity(path: Path) -> tuple:
    """Return a file's real path, size and change times, which differ whenever its contents have changed."""
    stat = path.stat()
    return path.resolve(), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def content_hash(path: Path, cache: Path) -> str:
    """Return a file's SHA-256, which is cached under the file's path, size and change times."""
    memo = cache / "hashes" / digest(identity(path))
    with suppress(OSError):
        if re.fullmatch(b"[0-9a-f]{64}", remembered := memo.read_bytes()):
            return remembered.decode()
    checksum = sha256(path)
    # An fsync would cost more than hashing a small file. A half-written entry fails the check above.
    with writing(memo.parent):
        memo.parent.mkdir(parents=True, exist_ok=True)
        memo.write_text(checksum)
        Readers.of([path]).restrict(memo)
    return checksum


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a failure to write `path`, such as a full or read-only disk, into a TreadleError with advice."""
    try:
        yield
    except Exception as error:
        # tokenizers raises a bare Exception.
        if not isinstance(error, OSError | SafetensorError) and "(os error " not in str(error):
            raise
        raise TreadleError(
            f"Could not write {path}: {first_line(error)}. What was saved before is untouched; "
            "free some space or fix the permissions, then run the same command again."
        ) from error


def sync(path: Path) -> None:
    """Flush a file or folder to the disk with fsync."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to, which atomically replaces `path` if the block ends without an error."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}.draft")
    try:
        yield draft
        sync(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Write a UTF-8 file atomically."""
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8")


def free_name(path: Path) -> Path:
    """Return the first `<path>.old-N` that does not exist, to which `path` can be moved aside."""
    names = (path.with_name(f"{path.name}.old-{number}") for number in itertools.count(1))
    return next(name for name in names if not name.exists())


def draft_of(folder: Path) -> Path:
    """Return the hidden path at which a folder is written before `publish` gives it its real name."""
    return folder.with_name(f".{folder.name}.draft")


def new_draft(folder: Path) -> None:
    """Create an empty draft of a folder, deleting any draft that was left behind."""
    shutil.rmtree(draft_of(folder), ignore_errors=True)
    draft_of(folder).mkdir(parents=True)


def publish(folder: Path) -> None:
    """Replace a folder with its draft. If the process is killed meanwhile, `recover` finds the old or the new one."""
    draft, previous = draft_of(folder), _previous(folder)
    for path in [*(path for path in draft.rglob("*") if not path.is_symlink()), draft]:
        if path.suffix == ".safetensors":  # safetensors 0.8 writes with mode 600, but the umask should decide
            path.chmod(draft.stat().st_mode & 0o666)
        sync(path)
    if folder.exists():
        folder.rename(previous)
    draft.rename(folder)
    sync(folder.parent)
    if previous.exists():
        discard(previous)


def discard(folder: Path) -> None:
    """Delete a folder without ever leaving half of it under its own name."""
    shutil.rmtree(folder.rename(draft_of(folder)))


def recover(parent: Path) -> None:
    """Clear up what a kill during `publish` or `discard` left in `parent`. The caller must hold the folder's lock."""
    for draft in parent.glob(".*.draft"):
        if draft.is_dir():
            shutil.rmtree(draft)
        else:
            draft.unlink()
    for previous in parent.glob(".*.previous"):
        recover_folder(previous.with_name(previous.stem[1:]))


def recover_folder(folder: Path) -> None:
    """Recover one folder after a kill during `publish`, without touching its neighbours, which may be the user's."""
    shutil.rmtree(draft_of(previous := _previous(folder)), ignore_errors=True)
    if previous.exists() and folder.exists():
        discard(previous)
    elif previous.exists():
        previous.rename(folder)


def _previous(folder: Path) -> Path:
    """Return the hidden path at which `publish` keeps a folder's old version until the new one is in place."""
    return folder.with_name(f".{folder.name}.previous")


def build_once(
    folder: Path,
    build: Callable[[Path], None],
    is_sound_without_checksums: Callable[[Path], bool] = lambda _: False,
    derived_from: Sequence[Path] = (),
) -> Path:
    """Return the cache entry `folder`, after calling `build` to fill it if it is missing or damaged.

    The folder has the form `<cache>/<kind>/<key>`. One process per file system builds it, and the others wait for its
    lock. Nobody can read the entry who can't read the files that it is `derived_from`.
    """
    readers = Readers.of(derived_from)

    def restrict() -> None:
        for path in (folder, *folder.iterdir()):
            readers.restrict(path)

    def is_sound() -> bool:
        try:
            if not (folder / CHECKSUMS).exists():  # the first release wrote entries without checksums
                return is_sound_without_checksums(folder)
            listed = json.loads((folder / CHECKSUMS).read_bytes())
            return all(content_hash(folder / name, folder.parents[1]) == listed[name] for name in listed)
        except (OSError, ValueError, KeyError, TypeError):
            return False

    if not is_sound():
        with writing(folder):
            folder.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(folder.with_suffix(".lock")):
                if not is_sound():
                    if (folder / CHECKSUMS).exists():
                        log.warning("%s is damaged, and is built again.", folder)
                    new_draft(folder)
                    try:
                        readers.restrict(draft := draft_of(folder))
                        build(draft)
                        checksums = {file.name: sha256(file) for file in draft.iterdir() if file.is_file()}
                        (draft / CHECKSUMS).write_text(json.dumps(checksums))
                        publish(folder)
                    finally:
                        shutil.rmtree(draft_of(folder), ignore_errors=True)
                    restrict()
                    is_sound()  # caches the hashes under the files' final names and modes
    restrict()  # also for an entry that was built before its data became private
    return folder
