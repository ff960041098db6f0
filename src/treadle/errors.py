"""The errors that end a command with a message and no traceback."""

from importlib import import_module
from typing import Any


class TreadleError(Exception):
    """A failure whose message says all that the user needs."""

    exit_code = 1


class InputError(TreadleError):
    """A recipe, file or command line that can't be used. The message names the cause and the remedy."""

    exit_code = 2


class DivergedError(TreadleError):
    """A loss or gradient is no longer a number. Every rank finds this at the same step."""


def import_extra(module: str, extra: str | None = None) -> Any:
    try:
        return import_module(module)
    except ImportError:
        command = f"pip install '.[{extra or module}]'"
        raise InputError(f"{module} is not installed. In treadle's folder, run: {command}") from None


def first_line(error: BaseException) -> str:
    """The part of a library's error that is worth quoting."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
