"""Running one episode's tools and environment away from the thread that generates, within time limits."""

import inspect
import re
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

from treadle.inference.episodes.script import Script, Wait
from treadle.user_calls import Outcome, Worker, on_event_loop, outcome_of, time_limit, too_slow
from treadle.user_code import UserFunction, name_of

# Python, SQLite and asyncio say this to code that needs the main thread, on which TRL runs every plain tool.
NEEDS_MAIN_THREAD = re.compile(
    "only works in main thread|can only be used in that same thread|There is no current event loop in thread"
)


class TimeIsUpError(Exception):
    """A call has given no result in time."""


class WrongThreadError(Exception):
    """A call has failed because it was not made on the main thread."""


class Seat:
    """An instance of an environment, which one episode at a time uses, and usually a worker thread for it.

    The instance is made, reset and called on that thread, so it may hold what belongs to a thread.
    """

    def __init__(self, kind: str | None = None, has_thread: bool = True) -> None:
        """`kind` names the environment. Without a thread, plain calls are made on the caller's."""
        self.kind, self._worker = kind, Worker() if has_thread else None
        self.instance: Any = None
        self.is_spoilt = False  # whether a call that was given up may still be changing the instance

    def close(self) -> None:
        if self._worker:
            self._worker.close()

    def result(self, function: Callable, call: Callable[[], Any], seconds: float | None) -> Script[Outcome]:
        """Make a `call` of a plain or async `function`, and return its outcome. Raise TimeIsUpError after `seconds`."""
        if inspect.iscoroutinefunction(function):
            outcome = outcome_of(call)  # This only makes the coroutine.
        elif self._worker:
            outcome = yield from self.finished(self._worker.start(call), seconds)
            # Many tools catch their errors, and return them as a text or in a dict.
            said = _result_or_error(outcome)
            if isinstance(said, str | dict | BaseException) and NEEDS_MAIN_THREAD.search(str(said)[:300]):
                raise WrongThreadError(name_of(function))
        else:
            with time_limit(seconds, TimeIsUpError):
                outcome = outcome_of(call)
        if inspect.isawaitable(result := _result_or_error(outcome)):
            return (yield from self.finished(on_event_loop(result), seconds))
        return outcome

    def finished(self, future: Future[Outcome], seconds: float | None) -> Script[Outcome]:
        """Wait for a call, and return its outcome. If it takes too long, interrupt it and raise TimeIsUpError."""
        try:
            yield Wait(future, seconds)
        finally:
            if is_late := not future.done():
                self.is_spoilt = True
                if not future.cancel() and self._worker:
                    self._worker.close(interrupt=True)
                    self._worker = Worker()
        if is_late:
            raise TimeIsUpError
        return future.result()

    def required(self, user: UserFunction, call: Callable[[], Any], seconds: float | None) -> Script[Any]:
        """Return the result of a call without which the episode can't go on, or raise TreadleError."""
        try:
            return user.guarded((yield from self.result(user.function, call, seconds)))
        except TimeIsUpError:
            raise too_slow(user, seconds) from None


def run_alone(script: Script[Any]) -> Any:
    """Run a script that needs no reply from the model to its end, and return its result."""
    try:
        while isinstance(waiting := next(script), Wait):
            wait([waiting.future], waiting.seconds)
    except StopIteration as end:
        return end.value


def _result_or_error(outcome: Outcome) -> Any:
    try:
        return outcome()
    except BaseException as error:
        return error
