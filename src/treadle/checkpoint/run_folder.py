"""A run's output folder: the paths in it, the lock that guards it, and moving an old run out of the way."""

import errno
import fcntl
import logging
import os
import socket
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from treadle.errors import InputError
from treadle.files import RUN_LOCK, free_name, recover, writing

log = logging.getLogger(__name__)

RECIPE = "recipe.yaml"  # Each checkpoint has a file of this name too.
DIVERGED = "diverged-at-"  # the prefix of an empty file that marks a checkpoint as diverged
HARMLESS = {"lost+found", ".DS_Store"}  # A folder that holds only these counts as empty.


class RunFolder:
    """The paths of everything that a run writes in its output folder."""

    def __init__(self, path: Path) -> None:
        self.path, self._lock, self.recipe = path, path / RUN_LOCK, path / RECIPE
        self.checkpoints, self.best, self.final = path / "checkpoints", path / "best", path / "final"
        self.metrics, self.report, self.samples = path / "metrics.jsonl", path / "report.html", path / "samples.json"
        self.comparison, self.replies = path / "comparison.html", path / "replies"
        self.reference, self.rollouts_folder = path / "reference.safetensors", path / "rollouts"
        self.trained_prompts, self.own_text = path / "trained-prompts", path / "own-text.safetensors"
        self.sent_weights = path / ".sent-weights"  # for a server to load; they are deleted once it has newer ones
        self.trackers = {name: path / name for name in ("tensorboard", "wandb", "mlflow")}
        # These stay in place when a run restarts. Rows are stored by checksum, so the old run still finds its own.
        self.rows, self.out_of_memory = path / "data", path / "out-of-memory.json"
        self.partial_reference = path / "reference-so-far.safetensors"

    def log_file(self, rank: int) -> Path:
        return self.path / f"train-rank{rank}.log"

    def replies_file(self, split: str, step: int) -> Path:
        return self.replies / f"{split}-{step:08d}.json"

    def rollouts_file(self, step: int) -> Path:
        return self.rollouts_folder / f"step-{step:08d}.jsonl"

    @property
    def is_run(self) -> bool:
        """Whether the folder holds a treadle run."""
        # A copy made with `cp run/* copy/` lacks the hidden lock file.
        return self._lock.exists() or (self.recipe.exists() and self.log_file(0).exists())

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Create and lock the folder for this run, or raise InputError if it is in use or holds other files.

        The lock is the operating system's, so it is released when the process dies.
        """
        folder = self.path
        created = [each for each in (folder, *folder.parents) if not each.exists()]
        try:
            folder.mkdir(parents=True, exist_ok=True)
            if (existing := sorted(self._names())) and not self.is_run:
                raise InputError(
                    f"The output folder {folder} holds files that are not treadle's ({', '.join(existing[:3])}). "
                    "Set output to a new or empty folder."
                )
            lock = self._lock.open("ab", buffering=0)
        except OSError as error:
            raise InputError(
                f"Can't use {folder} as the output folder: {error.strerror}. Set another output."
            ) from None
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                if error.errno not in (errno.EAGAIN, errno.EACCES):
                    raise InputError(f"Can't lock {folder}: {error.strerror}. Use a file system with flock.") from None
                raise InputError(
                    f"The output folder {folder} is in use by another run ({self._lock.read_text()}). "
                    "Wait for it, stop it, or set another output."
                ) from None
            try:
                with writing(folder):
                    lock.truncate(0)
                    lock.write(f"process {os.getpid()} on {socket.gethostname()}".encode())
                    recover(folder)
                    recover(self.checkpoints)
                yield
            finally:
                if self._names() == {RUN_LOCK}:  # The run was refused before it wrote anything.
                    self._lock.unlink()
                    with suppress(OSError):  # another run may have moved into a parent
                        for each in created:
                            each.rmdir()

    def require_visible(self) -> None:
        """Raise InputError if this node can't see the folder. Every rank calls this once rank 0 has claimed it.

        It waits for up to a minute, because NFS can take that long to show a new file.
        """
        deadline = time.monotonic() + 60
        while not self._lock.exists():
            if time.monotonic() > deadline:
                raise InputError(
                    f"{socket.gethostname()} does not see {self.path}. Put output on storage that all nodes share."
                )
            time.sleep(1)

    def protect_inputs(self, inputs: Iterable[str | Path], restart: bool) -> None:
        """Raise InputError if the run would replace or move one of its own inputs."""
        folder = self.path.resolve()
        products = [
            self.checkpoints,
            self.best,
            self.final,
            *self.trackers.values(),
            self.metrics,
            self.report,
            self.samples,
            self.replies,
            self.rollouts_folder,
            self.out_of_memory,
            self.trained_prompts,
        ]
        at_risk = [folder] if restart else [folder / product.name for product in products]
        for path in (Path(each).resolve() for each in inputs):
            is_at_risk = path == folder or any(map(path.is_relative_to, at_risk))
            if is_at_risk and path.exists() and not path.is_relative_to(folder / self.rows.name):
                raise InputError(f"{path} is an input of this run, and inside its output {folder}. Set another output.")

    def set_aside(self) -> None:
        """Move the old run to the first free `<folder>.old-N`, so that a new run can start in the folder.

        If the folder is a mount point, or its parent is read-only, the old run goes to `run.old-N` inside it.
        """
        real = self.path.resolve()
        older = {path.name for path in real.glob("run.old-*")}
        if contents := self._names() - {
            RUN_LOCK,
            self.rows.name,
            self.out_of_memory.name,
            self.partial_reference.name,
            *older,
        }:
            stays_inside = real.is_mount() or not os.access(real.parent, os.W_OK)
            (aside := free_name(real / "run" if stays_inside else real)).mkdir()
            (aside / RUN_LOCK).touch()
            # Checkpoints go last: after a kill half way, the old run can still be resumed.
            for name in sorted(contents, key=lambda name: name == self.checkpoints.name):
                (self.path / name).rename(aside / name)
            log.info("Moved the old run to %s", aside)

    def note_divergence(self, step: int) -> None:
        """Mark this step's checkpoint, if there is one, as having weights that give no finite loss.

        No change of learning rate can rescue such weights, so the run must resume from an earlier checkpoint.
        """
        if (self.checkpoints / f"step-{step:08d}").is_dir():
            with suppress(OSError):
                (self.checkpoints / f"{DIVERGED}step-{step:08d}").touch()

    def diverged(self) -> list[Path]:
        """Return the paths of the checkpoints that are marked as diverged."""
        return [note.with_name(note.name.removeprefix(DIVERGED)) for note in self.checkpoints.glob(f"{DIVERGED}*")]

    def set_diverged_aside(self) -> None:
        """Rename the checkpoints that are marked as diverged, so that the run does not resume from them."""
        for checkpoint in self.diverged():
            if checkpoint.is_dir():
                aside = checkpoint.rename(free_name(checkpoint))
                log.warning(
                    "The run diverged on the weights of %s, so it goes back before that checkpoint, which is now %s.",
                    checkpoint.name,
                    aside,
                )
            checkpoint.with_name(DIVERGED + checkpoint.name).unlink()

    def reopen(self) -> None:
        """Rename `final/` to `final.old-N` when a finished run trains on, since only a finished run has a `final/`."""
        if self.final.exists():
            log.info("The model that the run ended with before is now %s", self.final.rename(free_name(self.final)))

    def _names(self) -> set[str]:
        return {path.name for path in self.path.iterdir()} - HARMLESS
