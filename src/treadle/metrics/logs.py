"""treadle's messages, on the console and in each rank's log file."""

import logging
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from logging.handlers import MemoryHandler
from pathlib import Path

import transformers

from treadle.errors import TreadleError

log = logging.getLogger("treadle")


class _Console(logging.Handler):
    """Prints messages. It looks the stream up each time, because a live display replaces it."""

    def __init__(self, info_on_stdout: bool) -> None:
        super().__init__(logging.INFO)
        self._info_on_stdout = info_on_stdout

    def emit(self, record: logging.LogRecord) -> None:
        is_warning = record.levelno >= logging.WARNING
        stream = sys.stdout if self._info_on_stdout and not is_warning else sys.stderr
        print("Warning: " * is_warning + record.getMessage(), file=stream, flush=True)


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
