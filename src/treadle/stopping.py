"""Reasons to pause a run: a step, a time limit or a signal."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from treadle.ranks import Ranks
from treadle.recipe.schema import Train

EXIT_CODES = {signal.SIGUSR1: 0, signal.SIGTERM: 143, signal.SIGINT: 130}


class Pause(NamedTuple):
    reason: str
    exit_code: int


class Stopper:
    def __init__(self, train: Train) -> None:
        self._train = train
        self._launched = time.monotonic()
        self._signal = 0

    @contextmanager
    def catching(self, *signals: signal.Signals) -> Iterator[None]:
        """Note these signals for the end of the step. A second Ctrl-C interrupts at once."""

        def note(number: int, frame: object) -> None:
            if number == self._signal == signal.SIGINT:
                raise KeyboardInterrupt
            self._signal = number

        can_catch = threading.current_thread() is threading.main_thread()
        previous = {number: signal.signal(number, note) for number in signals if can_catch}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def pause_after(self, step: int, ranks: Ranks) -> Pause | None:
        """The same answer on every rank, whichever of them got a signal or has the faster clock."""
        if number := ranks.max(self._signal):
            return Pause(signal.Signals(number).name, EXIT_CODES[signal.Signals(number)])
        if step == self._train.stop_at:
            return Pause("train.stop_at", 0)
        if self._train.max_minutes and ranks.any(time.monotonic() - self._launched > 60 * self._train.max_minutes):
            return Pause("train.max_minutes", 0)
        return None
