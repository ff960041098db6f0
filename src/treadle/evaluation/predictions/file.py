"""The output file of `treadle predict`, which grows a row at a time and can be resumed.

A hidden sidecar file beside it holds a key: a digest of the model, data and settings that the predictions are for.
"""

import fcntl
import json
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, BinaryIO

from treadle.data.store.prompts import Prompt
from treadle.errors import InputError
from treadle.evaluation.predictions.rows import CONTENT, SAMPLES_VERSION, Sample, json_line, reply_fields, sample_fields
from treadle.files import sync, write_text, writing
from treadle.privacy import Readers
from treadle.wording import counted

log = logging.getLogger(__name__)

# The version is stored in the sidecar file. Rows of version 1 have only the field `prediction`, with all of the reply's
# text. A file with one unscored reply for each row has version 2, and any other has `SAMPLES_VERSION`.
PLAIN_VERSION = 2


class PredictionsFile:
    """A locked JSONL file to which predictions are appended.

    Predictions that overwrite earlier ones go to a hidden file, which replaces the old file once it is complete.
    """

    def __init__(self, path: Path, readers: Readers, is_plain: bool = True) -> None:
        """`is_plain` says that each row has one reply and no scores."""
        self._path = self._written = path
        self._new_version = PLAIN_VERSION if is_plain else SAMPLES_VERSION
        self._readers, self._open_files = readers, ExitStack()
        self._file: BinaryIO | None = None
        self._version: int | None = None

    def was_begun_for(self, key: str) -> bool:
        """Return whether the file was begun for the model, data and settings that `key` stands for."""
        return self._path.exists() and bool(_stored_version(self._path, key))

    def resume(self, key: str, read: Callable[[], Iterator[Prompt]], total: int, overwrite: bool) -> int:
        """Open the file, and return how many of its `total` rows it has already. If that is all, it is finished too."""
        if (done := self._open(key, read, overwrite)) == total:
            self.finish()
            log.info("%s already has all %s.", self._path, counted(total, "prediction"))
        elif done:
            log.info("Resuming after row %s.", f"{done:,}")
        return done

    def _open(self, key: str, read: Callable[[], Iterator[Prompt]], overwrite: bool) -> int:
        """Open and lock the file for appending, and return the number of complete rows that it has already."""
        path = self._path
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = self._locked(path)
            if overwrite and self._file.tell():
                self._written = path.with_name(f".{path.name}.new")
                self._file = self._locked(self._written)
            if not self._file.tell() or (overwrite and not _stored_version(self._written, key)):
                self._file.truncate(0)
                write_text(_sidecar_of(self._written), _sidecar_text(self._new_version, key))
            self._version = _stored_version(self._written, key)
            if not self._version:
                raise InputError(
                    f"{path} was made with another model, data or settings. Set another --out, or add --overwrite."
                )
            self._readers.restrict(self._written)
            self._readers.restrict(_sidecar_of(self._written))
            return self._count_complete_rows(self._file, read(), overwrite)

    def write(self, prompt: Prompt, samples: Sequence[Sample], judges: Sequence[str] = ()) -> None:
        """Append a row. `judges` names the metrics whose scores a model gave."""
        reply = samples[0].reply
        if self._version == 1:  # A resumed file keeps the format that it was begun in.
            added: dict[str, Any] = {CONTENT: reply.text if reply.ids else None}
        else:
            added = reply_fields(reply) if self._version == PLAIN_VERSION else sample_fields(prompt, samples, judges)
        self.append(prompt.fields | added)

    def append(self, row: dict[str, Any]) -> None:
        """Append a row's own fields, followed by those of its prediction."""
        assert self._file
        with writing(self._path):
            self._file.write(json_line(row))
            self._file.flush()

    def finish(self) -> None:
        """Move the new predictions into the place of those that they overwrite, if there are any."""
        if self._written != self._path:
            with writing(self._path):
                sync(self._written)
                # Delete the old sidecar first, so that a kill never leaves it beside the new predictions.
                _sidecar_of(self._path).unlink(missing_ok=True)
                self._written.replace(self._path.resolve())
                _sidecar_of(self._written).replace(_sidecar_of(self._path))

    def close(self) -> None:
        with suppress(OSError):  # A failed write has been reported already.
            self._open_files.close()

    def _locked(self, path: Path) -> BinaryIO:
        file = self._open_files.enter_context(path.open("a+b"))
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"Another predict is writing {self._path}. Wait for it, or set another --out.") from None
        return file

    def _count_complete_rows(self, file: BinaryIO, prompts: Iterator[Prompt], overwrite: bool) -> int:
        """Count the complete lines that match their prompts, and cut the file off at the first that does not.

        Without `overwrite`, a complete line that does not match raises InputError instead.
        """
        file.seek(0)
        done = end = 0
        for line, prompt in zip(file, prompts, strict=False):
            is_whole = line.endswith(b"\n")  # A line without an end was cut off by a kill.
            if not (is_whole and _belongs_to(line, prompt)):
                if is_whole and not overwrite:
                    raise InputError(
                        f"{self._path}, line {done + 1} has been changed. Set another --out, or add --overwrite."
                    )
                file.truncate(end)
                break
            done, end = done + 1, end + len(line)
        return done


def _sidecar_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.treadle")


def _sidecar_text(version: int, key: str) -> str:
    return json.dumps({"format_version": version, "key": key})


def _stored_version(path: Path, key: str) -> int | None:
    """Return the format version of the file's rows, or None if the file was not begun for `key`."""
    note = _sidecar_of(path).read_bytes() if _sidecar_of(path).exists() else None
    versions = 1, PLAIN_VERSION, SAMPLES_VERSION
    return next((version for version in versions if note == _sidecar_text(version, key).encode()), None)


def _belongs_to(line: bytes, prompt: Prompt) -> bool:
    """Return whether a stored line begins with the fields of this prompt's row."""
    return line.startswith(json_line(prompt.fields | {CONTENT: 0}).removesuffix(b'": 0}\n'))
