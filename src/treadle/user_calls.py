"""Calling a user's function, which may be async, with a time limit: on this thread, or on a worker."""

import asyncio
import ctypes
import inspect
import os
import signal
import threading
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import cache, partial
from queue import SimpleQueue
from typing import Any

from treadle.errors import TreadleError
from treadle.user_code import UserFunction

SIGNAL = signal.SIGVTALRM  # not SIGALRM, with which answer checkers such as math-verify time themselves

Outcome = Callable[[], Any]
"""A finished call, as a function that returns its result or raises its error."""


class _TimeIsUp(BaseException):
    """Interrupts a user's function at its time limit. As a BaseException, it gets past `except Exception`."""


def started(user: UserFunction, keywords: dict[str, Any], seconds: float | None) -> Callable[[], Any]:
    """Start a call of a user's function, and return a function that waits for the result.

    A plain function runs to its end here. An async function runs on a background event loop.
    """
    with time_limit(seconds, partial(too_slow, user, seconds)):
        result = user.guarded(lambda: user.function(**keywords))
    if not inspect.isawaitable(result):
        return lambda: result
    future = on_event_loop(result)

    def wait() -> Any:
        try:
            outcome = future.result(seconds)
        except TimeoutError:
            raise too_slow(user, seconds) from None
        finally:
            future.cancel()
        return user.guarded(outcome)

    return wait


def on_event_loop(awaitable: Awaitable) -> Future[Outcome]:
    """Start to await a user's awaitable in the background. Cancelling the future cancels that."""
    return asyncio.run_coroutine_threadsafe(_captured(awaitable), _event_loop(os.getpid()))


def outcome_of(call: Callable[[], Any]) -> Outcome:
    """Make a call now, and keep its result or its error for later. Only Ctrl-C gets through."""
    try:
        result = call()
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        return partial(_raise, error)
    return lambda: result


class Worker:
    """A thread that makes plain calls in turn. It never keeps the process alive, even if a call hangs."""

    def __init__(self) -> None:
        self._calls: SimpleQueue[tuple[Callable[[], Any], Future[Outcome]] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._work, name="treadle-worker", daemon=True)
        self._thread.start()

    def start(self, call: Callable[[], Any]) -> Future[Outcome]:
        future: Future[Outcome] = Future()
        future.set_running_or_notify_cancel()
        self._calls.put((call, future))
        return future

    def close(self, interrupt: bool = False) -> None:
        """End the thread after its calls. With `interrupt`, the current one is ended as soon as it runs Python code."""
        if interrupt:
            ctypes.pythonapi.PyThreadState_SetAsyncExc(
                ctypes.c_ulong(self._thread.ident or 0), ctypes.py_object(_TimeIsUp)
            )
        self._calls.put(None)

    def _work(self) -> None:
        with suppress(_TimeIsUp):
            for call, future in iter(self._calls.get, None):
                future.set_result(outcome_of(call))


async def _captured(awaitable: Awaitable) -> Outcome:
    """Await a result, and return a function that returns the result or raises the awaitable's error.

    Errors must not be raised inside the event loop. A SystemExit would end the loop, and the function's own
    TimeoutError or CancelledError would be mistaken for the time limit.
    """
    try:
        result = await awaitable
    except BaseException as error:
        return partial(_raise, error)
    return lambda: result


def _raise(error: BaseException) -> None:
    raise error


@cache
def _event_loop(process_id: int) -> asyncio.AbstractEventLoop:
    """Return the background event loop of the process with this id, starting it on first use.

    A process keeps one loop for its whole life, because the clients and semaphores that a user's functions hold on to
    are bound to the first loop that uses them.
    """
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="treadle-async", daemon=True).start()
    return loop


@contextmanager
def time_limit(seconds: float | None, error: Callable[[], Exception]) -> Iterator[None]:
    """Interrupt the block and raise `error()` if it takes longer than `seconds`.

    The interruption is a signal, so that the user's function can stay on the main thread and use signals itself. On any
    other thread there is no limit.
    """
    if seconds is None or threading.current_thread() is not threading.main_thread():
        yield
        return
    thread, done, expired = threading.get_ident(), threading.Event(), threading.Event()

    def watch() -> None:
        # The signal is repeated, because a bare `except` in the user's function may swallow the interruption.
        while not done.wait(min(seconds, 0.1 if expired.is_set() else threading.TIMEOUT_MAX)):
            expired.set()
            signal.pthread_kill(thread, SIGNAL)

    def interrupt(number: int, frame: Any) -> None:
        if not done.is_set():
            raise _TimeIsUp

    before, watcher = signal.signal(SIGNAL, interrupt), threading.Thread(target=watch, daemon=True)
    try:
        try:
            watcher.start()
            yield
        finally:
            done.set()
    except (_TimeIsUp, TreadleError):
        done.set()
        if not expired.is_set():
            raise
    finally:
        watcher.join()
        signal.signal(SIGNAL, before)
    if expired.is_set():
        raise error()


def too_slow(user: UserFunction, seconds: float | None) -> Exception:
    """Return the error for a call of the user's function that ran past its time limit."""
    return user.error(f"gave no result in {seconds:g} s. If it needs longer, raise rl.reward_seconds.")
