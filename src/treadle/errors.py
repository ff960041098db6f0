"""The errors that end a command with a message and no traceback."""


class TreadleError(Exception):
    """A failure whose message says all that the user needs."""

    exit_code = 1


class InputError(TreadleError):
    """A recipe, file or command line that can't be used. The message names the cause and the remedy."""

    exit_code = 2


class DivergedError(TreadleError):
    """A loss or gradient is no longer a number. Every rank finds this at the same step."""


def first_line(error: BaseException) -> str:
    """The part of a library's error that is worth quoting."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
