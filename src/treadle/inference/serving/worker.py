"""The loop that owns the engine, and the queues through which the handlers of requests talk to it."""

import asyncio
import logging
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from queue import SimpleQueue

from treadle.errors import is_out_of_memory
from treadle.inference.engine import Engine
from treadle.inference.engine.requests import Delta, TokenRequest
from treadle.inference.serving.limits import ApiError

log = logging.getLogger(__name__)

STOPPING = "The server is shutting down."

News = tuple[int, Delta] | ApiError
"""A delta with the index of its choice, or the failure of a whole job."""


class Job:
    """The replies that one handler is waiting for. It is made in the event loop."""

    def __init__(self, requests: Sequence[TokenRequest]) -> None:
        self.requests, self.loop = requests, asyncio.get_running_loop()
        self.news: asyncio.Queue[News] = asyncio.Queue()
        self.numbers: list[int] = []  # the engine's, which only its thread uses


class Worker:
    """Steps the engine in the thread that calls `run`. Any thread may call the other methods."""

    def __init__(self, engine: Engine) -> None:
        self._engine: Engine | None = engine  # None while other weights load, or if none would
        self._is_stopping = False
        self.fatal_error: Exception | None = None  # why not even the first weights would load again
        self._inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._owners: dict[int, tuple[Job, int]] = {}  # the job and the choice of each request in the engine

    @property
    def engine(self) -> Engine:
        if self._engine is None:
            raise RuntimeError("The server has no weights.")
        return self._engine

    def set_engine(self, engine: Engine | None) -> None:
        """Use another engine, or with None let go of the present one. Only a `change` of weights may call this."""
        self._engine = engine

    def submit(self, job: Job) -> None:
        """Queue a job's requests, whose deltas then arrive in its `news`."""
        self._inbox.put(partial(self._submit, job))
        if self._is_stopping:
            raise ApiError(STOPPING, status=503)

    def cancel(self, job: Job, choice: int | None = None) -> None:
        """Stop one of a job's replies, or all of them."""
        self._inbox.put(partial(self._cancel, job, choice))

    def change_weights(self, change: Callable[[], str]) -> Future[str]:
        """Fail every open request, and then call `change` on the engine's thread. Return its result."""

        def run() -> None:
            self._fail_all("The server was given new weights.", 503)
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(change())
                except Exception as error:
                    future.set_exception(error)
                    if self._engine is None:
                        self._is_stopping, self.fatal_error = True, error

        future: Future[str] = Future()
        self._inbox.put(run)
        return future

    def stop(self) -> None:
        """Make `run` return after its current step. A signal handler may call this."""
        self._is_stopping = True
        self._inbox.put(lambda: None)

    def run(self) -> None:
        """Step the engine until `stop` is called. A step that fails takes only the open requests with it."""
        while not self._is_stopping:
            try:
                self._turn()
            except Exception as error:
                log.error("A step failed, and its requests with it: %s: %s", type(error).__name__, error)
                cause = "ran out of memory" if is_out_of_memory(error) else "failed"
                self._fail_all(f"Generation {cause}. The server's log has the error.", 500)
        self._read_inbox()
        self._fail_all(STOPPING, 503)

    def _turn(self) -> None:
        """Take in what the handlers have sent, waiting for it if there is no work, and then run one step."""
        if self.engine.is_idle:
            self._inbox.get()()
        self._read_inbox()
        if self._is_stopping or self.engine.is_idle:
            return
        news: list[tuple[Job, News]] = []
        for delta in self.engine.step():
            job, choice = self._owners.pop(delta.request) if delta.finish else self._owners[delta.request]
            news.append((job, (choice, delta)))
        _deliver(news)

    def _read_inbox(self) -> None:
        for _ in range(self._inbox.qsize()):
            self._inbox.get()()

    def _submit(self, job: Job) -> None:
        try:
            for choice, request in enumerate(job.requests):
                job.numbers.append(number := self.engine.submit(request))
                self._owners[number] = job, choice
        except Exception as error:  # Only this job is at fault.
            _deliver([(job, ApiError(f"The engine refused the request: {error}", status=500))])

    def _cancel(self, job: Job, choice: int | None) -> None:
        for number in job.numbers if choice is None else job.numbers[choice : choice + 1]:
            if self._owners.pop(number, None):
                self.engine.cancel(number)

    def _fail_all(self, message: str, status: int) -> None:
        jobs, self._owners = {job for job, _ in self._owners.values()}, {}
        if self._engine:
            self._engine.reset()
        _deliver([(job, ApiError(message, status=status)) for job in jobs])


def _deliver(news: Sequence[tuple[Job, News]]) -> None:
    """Hand news to the handlers, waking their event loop once for all of it."""
    if news:
        with suppress(RuntimeError):  # The loop has closed, so nobody is waiting.
            news[0][0].loop.call_soon_threadsafe(_enqueue, news)


def _enqueue(news: Iterable[tuple[Job, News]]) -> None:
    for job, item in news:
        job.news.put_nowait(item)
