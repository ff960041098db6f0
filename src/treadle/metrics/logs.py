"""treadle's messages, on the console and in each rank's log file."""

import logging
import os
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from logging.handlers import MemoryHandler
from pathlib import Path
from typing import Any

import transformers

from treadle.errors import TreadleError, printable

log = logging.getLogger("treadle")


class Unfailing:
    """A stream that never raises, as a closed pipe or terminal must not end a run before it is saved."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        encoding = getattr(self._stream, "encoding", None) or "utf-8"
        self._attempt(self._stream.write, text.encode(encoding, "backslashreplace").decode(encoding))
        return len(text)

    def flush(self) -> None:
        self._attempt(self._stream.flush)

    def _attempt(self, action: Callable, *arguments: str) -> None:
        try:
            action(*arguments)
        except (OSError, ValueError):
            # What is still buffered goes nowhere too, or Python's last flush would change the exit code.
            with suppress(OSError, ValueError), Path(os.devnull).open("wb") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())


class _Console(logging.Handler):
    """Prints messages. It looks the stream up each time, because a live display replaces it."""

    def __init__(self, info_on_stdout: bool) -> None:
        super().__init__(logging.INFO)
        self._info_on_stdout = info_on_stdout

    def emit(self, record: logging.LogRecord) -> None:
        is_warning = record.levelno >= logging.WARNING
        stream = sys.stdout if self._info_on_stdout and not is_warning else sys.stderr
        print(printable("Warning: " * is_warning + record.getMessage()), file=Unfailing(stream), flush=True)


@contextmanager
def console(speak: bool = True, info_on_stdout: bool = False) -> Iterator[None]:
    """Show treadle's messages, in place of transformers' load reports and bars, which they cover."""
    library = transformers.utils.logging
    verbosity, had_bars = library.get_verbosity(), library.is_progress_bar_enabled()
    library.set_verbosity_error()
    library.disable_progress_bar()
    level, propagate = log.level, log.propagate
    log.setLevel(logging.DEBUG)
    log.propagate = False
    try:
        with _attached(_Console(info_on_stdout) if speak else logging.NullHandler()):
            yield
    finally:
        log.setLevel(level)
        log.propagate = propagate
        library.set_verbosity(verbosity)
        if had_bars:
            library.enable_progress_bar()


class RankLog(MemoryHandler):
    """Holds messages until `start`, so that a run which is refused writes nothing."""

    def __init__(self, rank: int) -> None:
        super().__init__(capacity=1)
        self._rank = rank

    def start(self, path: Path) -> None:
        file = logging.FileHandler(path, encoding="utf-8")
        origin = f"{socket.gethostname()} rank {self._rank}"
        file.setFormatter(logging.Formatter(f"%(asctime)s {origin} %(levelname)s %(message)s"))
        self.setTarget(file)
        self.flush()


@contextmanager
def rank_log(rank: int) -> Iterator[RankLog]:
    handler = RankLog(rank)
    with _attached(handler):
        try:
            yield handler
        except Exception as error:
            log.debug("Failed: %s", error, exc_info=not isinstance(error, TreadleError))
            raise
        finally:
            if handler.target:
                handler.target.close()


@contextmanager
def _attached(handler: logging.Handler) -> Iterator[None]:
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)
