"""Helpers for messages: their wording, and how often a long task logs its progress."""

import time


def counted(count: int, noun: str, plural: str | None = None) -> str:
    """Return a number with its noun in the singular or plural, such as "1 step" or "1,200 steps"."""
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


class ProgressTimer:
    """A timer that spaces out the lines in which a long task logs its progress. A quick task logs none."""

    def __init__(self, seconds: float = 30) -> None:
        self._seconds, self._logged_at = seconds, time.monotonic()

    def is_due(self) -> bool:
        """Return whether it is time for another line, and if so begin to wait for the next."""
        if (now := time.monotonic()) - self._logged_at <= self._seconds:
            return False
        self._logged_at = now
        return True
