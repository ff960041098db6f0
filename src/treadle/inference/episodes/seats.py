"""Running one episode's tools and environment away from the thread that generates, within time limits."""

import inspect
import re
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

from treadle.errors import MetricError, TreadleError
from treadle.inference.episodes.script import Script, Wait
from treadle.user_calls import Outcome, Worker, on_event_loop, outcome_of, time_limit
from treadle.user_code import UserFunction, name_of

# Python and SQLite say this to code that needs the main thread, on which TRL runs every plain tool.
_NEEDS_MAIN_THREAD = re.compile("only works in main thread|created in a thread can only be used in that same thread")


class TimeIsUpError(Exception):
    """A call has given no result in time."""


class Seat:
    """A worker thread with an instance of an environment, which one episode at a time uses.

    The instance is made, reset and called on that thread, so it may hold what belongs to a thread.
    """

    def __init__(self, kind: str | None, on_main_thread: set[str]) -> None:
        """`kind` names the environment. All seats share `on_main_thread`, the names of functions that need it."""
        self.kind, self._on_main_thread, self._worker = kind, on_main_thread, Worker()
        self.instance: Any = None
        self.is_spoilt = False  # whether a call that was given up may still be changing the instance

    def start(self, call: Callable[[], Any]) -> Future[Outcome]:
        return self._worker.start(call)

    def close(self) -> None:
        self._worker.close()

    def result(self, function: Callable, call: Callable[[], Any], seconds: float | None) -> Script[Outcome]:
        """Make a `call` of a plain or async `function`, and return its outcome. Raise TimeIsUpError after `seconds`."""
        name = getattr(function, "__qualname__", name_of(function))
        if inspect.iscoroutinefunction(function):
            outcome = outcome_of(call)  # This only makes the coroutine.
        else:
            needs_main_thread = name in self._on_main_thread
            if not needs_main_thread:
                outcome = yield from self.finished(self.start(call), seconds)
            if needs_main_thread or _asks_for_main_thread(outcome):
                self._on_main_thread.add(name)
                with time_limit(seconds, TimeIsUpError):
                    outcome = outcome_of(call)
                if _asks_for_main_thread(outcome):
                    raise MetricError(f"{name} works only on another thread: {_text_of(outcome)}")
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
                if not future.cancel():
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


def too_slow(user: UserFunction, seconds: float | None) -> TreadleError:
    return user.error(f"gave no result in {seconds:g} s. If it needs longer, raise rl.reward_seconds.")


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


def _text_of(outcome: Outcome) -> str:
    """Return the start of a call's error, or of a result that is text, as many tools return their errors so."""
    return str(result)[:300] if isinstance(result := _result_or_error(outcome), str | BaseException) else ""


def _asks_for_main_thread(outcome: Outcome) -> bool:
    return bool(_NEEDS_MAIN_THREAD.search(_text_of(outcome)))
