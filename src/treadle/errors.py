"""The errors that end a command with a message and no traceback."""

import errno
import re
from importlib import import_module
from typing import Any

DISK_REMEDIES: dict[int | None, str] = {
    **dict.fromkeys([errno.ENOSPC, errno.EDQUOT, errno.EFBIG], "Free some space, then run the same command again."),
    **dict.fromkeys([errno.EACCES, errno.EPERM, errno.EROFS], "Fix the permissions, or name another place."),
}


class TreadleError(Exception):
    """A failure whose message says all that the user needs."""

    exit_code = 1


class InputError(TreadleError):
    """A recipe, file or command line that can't be used. The message names the cause and the remedy."""

    exit_code = 2


class DivergedError(TreadleError):
    """A loss or gradient is no longer a number. Every rank finds this at the same step."""


class MetricError(TreadleError):
    """A task metric failed. The model is sound, so a run saves a checkpoint before it ends."""


class RetryError(TreadleError):
    """The first step ran out of memory, and the next launch will ask for less."""


def import_extra(module: str, extra: str | None = None) -> Any:
    try:
        return import_module(module)
    except ImportError:
        command = f"pip install '.[{extra or module}]'"
        raise InputError(f"{module} is not installed. In treadle's folder, run: {command}") from None


def is_out_of_memory(error: BaseException) -> bool:
    """On any device: only CUDA's allocator has an error class of its own."""
    is_torch = isinstance(error, RuntimeError) and re.search("out of memory|can't allocate memory", str(error))
    return bool(is_torch) or isinstance(error, MemoryError)


def first_line(error: BaseException) -> str:
    """The part of a library's error that is worth quoting."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def printable(text: str) -> str:
    """Show control characters as escapes, so that data can't steer the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], text)
