"""A run's folder: whose it is, who is using it, and setting an old one aside."""

import errno
import fcntl
import itertools
import logging
import os
import socket
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from treadle.errors import InputError
from treadle.files import RUN_LOCK, recover

log = logging.getLogger(__name__)

PRODUCTS = (
    *("checkpoints", "best", "final", "metrics.jsonl", "tensorboard", "wandb"),
    *("report.html", "samples.json", "out-of-memory.json"),
)
HARMLESS = {"lost+found", ".DS_Store"}


@contextmanager
def claim(folder: Path) -> Iterator[None]:
    """Hold the folder for this run. The lock is the operating system's, so it dies with the process."""
    created = not folder.exists()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        strangers = sorted({path.name for path in folder.iterdir()} - HARMLESS)
        if strangers and not is_run(folder):
            raise InputError(
                f"The output folder {folder} holds files that are not treadle's ({', '.join(strangers[:3])}). "
                "Set output to a new or empty folder."
            )
        lock = (folder / RUN_LOCK).open("a+")
    except OSError as error:
        raise InputError(f"Can't use {folder} as the output folder: {error.strerror}. Set output elsewhere.") from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno not in (errno.EAGAIN, errno.EACCES):
                raise InputError(f"Can't lock {folder}: {error.strerror}. Use a file system with flock.") from None
            raise InputError(
                f"The output folder {folder} is in use by another run ({(folder / RUN_LOCK).read_text()}). "
                "Wait for it, stop it, or set another output."
            ) from None
        lock.truncate(0)
        lock.write(f"process {os.getpid()} on {socket.gethostname()}")
        lock.flush()
        recover(folder)
        recover(folder / "checkpoints")
        try:
            yield
        finally:
            if {path.name for path in folder.iterdir()} - HARMLESS == {RUN_LOCK}:  # refused before it began
                (folder / RUN_LOCK).unlink()
                if created:
                    folder.rmdir()


def require_visible(folder: Path) -> None:
    """Called on every rank once the first has claimed the folder. NFS can take a minute to show a new name."""
    deadline = time.monotonic() + 60
    while not (folder / RUN_LOCK).exists():
        if time.monotonic() > deadline:
            raise InputError(
                f"{socket.gethostname()} does not see {folder}. Put output on a file system that all nodes share."
            )
        time.sleep(1)


def is_run(folder: Path) -> bool:
    # `cp run/* copy/` leaves the hidden lock behind.
    return (folder / RUN_LOCK).exists() or all((folder / name).exists() for name in ("recipe.yaml", "train-rank0.log"))


def protect_inputs(folder: Path, inputs: Iterable[str | Path], restart: bool) -> None:
    """Refuse a run that would replace or move one of its own inputs."""
    folder = folder.resolve()
    at_risk = [folder] if restart else [folder / name for name in PRODUCTS]
    for path in map(Path, inputs):
        if path.exists() and (path.resolve() == folder or any(map(path.resolve().is_relative_to, at_risk))):
            raise InputError(f"{path} is an input of this run, and inside its output {folder}. Set another output.")


def set_aside(folder: Path) -> None:
    """Move the run to the first free `<folder>.old-N`. What ran out of memory holds for the new run too."""
    contents = [path for path in folder.iterdir() if path.name not in {RUN_LOCK, "out-of-memory.json", *HARMLESS}]
    if contents:
        names = (folder.with_name(f"{folder.name}.old-{number}") for number in itertools.count(1))
        aside = next(name for name in names if not name.exists())
        aside.mkdir()
        (aside / RUN_LOCK).touch()
        # Checkpoints go last: after a kill half way, the old run can still be resumed.
        for path in sorted(contents, key=lambda path: path.name == "checkpoints"):
            path.rename(aside / path.name)
        log.info("Moved the old run to %s", aside)
