"""Calling a user's function that may be async, or may never return."""

import asyncio
import inspect
import os
import signal
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

from treadle.errors import TreadleError
from treadle.user_code import UserFunction

SIGNAL = signal.SIGVTALRM  # not SIGALRM, with which answer checkers such as math-verify time themselves


class _Overdue(BaseException):
    """No Exception, so that it passes the function's own handlers."""


def started(user: UserFunction, keywords: dict[str, Any], seconds: float | None) -> Callable[[], Any]:
    """Call the function. Returns what waits for its result, which a plain function already has."""
    with _time_limit(user, seconds):
        result = user.guarded(lambda: user.function(**keywords))
    if not inspect.isawaitable(result):
        return lambda: result
    future = asyncio.run_coroutine_threadsafe(_outcome(result), _event_loop(os.getpid()))

    def wait() -> Any:
        try:
            outcome = future.result(seconds)
        except TimeoutError:
            raise _overdue(user, seconds) from None
        finally:
            future.cancel()
        return user.guarded(outcome)

    return wait


async def _outcome(awaitable: Awaitable) -> Callable[[], Any]:
    """What returns its result or raises its error. In the loop, a SystemExit would end that, and its own TimeoutError
    or CancelledError would pass for ours."""
    try:
        result = await awaitable
    except BaseException as error:
        return partial(_raise, error)
    return lambda: result


def _raise(error: BaseException) -> None:
    raise error


@cache
def _event_loop(process_id: int) -> asyncio.AbstractEventLoop:
    """One for the life of the process, as the clients and semaphores that functions keep are bound to the first."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="treadle-async", daemon=True).start()
    return loop


@contextmanager
def _time_limit(user: UserFunction, seconds: float | None) -> Iterator[None]:
    """By a signal, so that the function stays on the main thread, where it can use signals itself."""
    if seconds is None or threading.current_thread() is not threading.main_thread():
        yield
        return
    thread, done, expired = threading.get_ident(), threading.Event(), threading.Event()

    def watch() -> None:
        while not done.wait(min(seconds, 0.1 if expired.is_set() else threading.TIMEOUT_MAX)):  # a bare except eats one
            expired.set()
            signal.pthread_kill(thread, SIGNAL)

    def interrupt(number: int, frame: Any) -> None:
        if not done.is_set():
            raise _Overdue

    before, watcher = signal.signal(SIGNAL, interrupt), threading.Thread(target=watch, daemon=True)
    try:
        try:
            watcher.start()
            yield
        finally:
            done.set()
    except (_Overdue, TreadleError):
        done.set()
        if not expired.is_set():
            raise
    finally:
        watcher.join()
        signal.signal(SIGNAL, before)
    if expired.is_set():
        raise _overdue(user, seconds)


def _overdue(user: UserFunction, seconds: float | None) -> Exception:
    return user.error(f"gave no result in {seconds:g} s. If it needs longer, raise rl.reward_seconds.")
