"""One request for a completion, from its body's first byte to its response's last, or until its client leaves."""

import asyncio
import logging
from collections.abc import Mapping
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import dataclass

from fastapi import Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from treadle.inference.serving import limits
from treadle.inference.serving.completions import Completion, as_event, as_json
from treadle.inference.serving.limits import ApiError
from treadle.inference.serving.models import Model
from treadle.inference.serving.orders import Order, make_order, model_named
from treadle.inference.serving.parameters import read_parameters
from treadle.inference.serving.worker import Job, Worker

log = logging.getLogger(__name__)

DELTAS_AT_ONCE = 256  # A handler with more to catch up on lets the others have a turn.
_STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-store")]


@dataclass
class Service:
    """What the requests of one server share."""

    models: Mapping[str, Model]
    worker: Worker
    preparers: Executor  # the threads that parse, tokenise and compile grammars
    replies: int = 0  # the places in the queue that are taken


def error_response(error: ApiError) -> Response:
    return Response(as_json(error.body), error.status, error.headers, "application/json")


class Exchange(Response):
    """A response that reads its own request, so that one scope holds the request's places and frees them."""

    def __init__(self, service: Service, is_chat: bool) -> None:
        super().__init__()
        self._service, self._is_chat = service, is_chat
        self._places, self._has_begun = 0, False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            self._hold(1)
            models = self._service.models.values()
            sees = self._is_chat and any(each.text.prompter.pictures.processor for each in models)
            most = limits.MOST_BODY_BYTES_WITH_PICTURES if sees else limits.MOST_BODY_BYTES
            await self._answer_while_connected(await read_body(Request(scope, receive), most), scope, receive, send)
        except (ClientDisconnect, TimeoutError):
            pass
        except Exception as error:
            if not isinstance(error, ApiError):
                log.error("A request failed: %s: %s", type(error).__name__, error)
                error = ApiError("The request failed. The server's log has the error.", status=500)
            with suppress(TimeoutError):
                if self._has_begun:
                    await self._send_events(send, as_event(error.body), is_last=True)
                else:
                    await error_response(error)(scope, receive, send)
        finally:
            self._hold(0)

    def _hold(self, places: int) -> None:
        """Hold this many places in the queue, or raise ApiError if it has no room."""
        total = self._service.replies - self._places + places
        if places > self._places and total > limits.MOST_QUEUED:
            message = f"The server's queue of {limits.MOST_QUEUED} replies is full. Try again soon."
            raise ApiError(message, status=429, code="queue_full")
        self._service.replies, self._places = total, places

    async def _answer_while_connected(self, body: bytes, scope: Scope, receive: Receive, send: Send) -> None:
        answer = asyncio.ensure_future(self._answer(body, scope, receive, send))
        departure = asyncio.ensure_future(receive())  # After the body, the only message is that the client has gone.
        try:
            await asyncio.wait([answer, departure], return_when=asyncio.FIRST_COMPLETED)
            if answer.done():
                answer.result()
        finally:
            answer.cancel()
            departure.cancel()

    async def _answer(self, body: bytes, scope: Scope, receive: Receive, send: Send) -> None:
        service, loop = self._service, asyncio.get_running_loop()
        parameters = await loop.run_in_executor(service.preparers, read_parameters, body, self._is_chat)
        model = model_named(parameters.model, service.models)
        self._hold(parameters.reply_count)
        order = await loop.run_in_executor(service.preparers, make_order, parameters, model)
        completion, job = Completion(order), Job(order.requests)
        try:
            service.worker.submit(job)
            await self._follow(job, order, completion, send)
        finally:
            service.worker.cancel(job)
        if not parameters.stream:
            whole = await asyncio.to_thread(completion.whole)
            await Response(whole, media_type="application/json")(scope, receive, send)

    async def _follow(self, job: Job, order: Order, completion: Completion, send: Send) -> None:
        """Pass a job's deltas to its completion until that is complete, and stream them if that was asked for."""
        while not completion.is_complete:
            news = [await job.news.get()]
            news += [job.news.get_nowait() for _ in range(min(job.news.qsize(), DELTAS_AT_ONCE))]
            for item in news:
                if isinstance(item, ApiError):
                    raise item
                if completion.take(*item) and not item[1].finish:  # A stop string has ended it.
                    self._service.worker.cancel(job, item[0])
            if order.parameters.stream:
                events = await asyncio.to_thread(completion.events) if order.echoes else completion.events()
                await self._send_events(send, events, completion.is_complete)
            await asyncio.sleep(0)

    async def _send_events(self, send: Send, events: bytes, is_last: bool) -> None:
        async with asyncio.timeout(limits.STALLED_SECONDS):
            if not self._has_begun:
                self._has_begun = True
                await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
            await send({"type": "http.response.body", "body": events, "more_body": not is_last})


async def read_body(request: Request, most_bytes: int = limits.MOST_BODY_BYTES) -> bytes:
    too_large = f"The body may have at most {most_bytes:,} bytes."
    if int(request.headers.get("content-length", 0)) > most_bytes:
        raise ApiError(too_large, status=413)
    body = bytearray()
    try:
        async with asyncio.timeout(limits.STALLED_SECONDS):
            async for chunk in request.stream():
                body += chunk
                if len(body) > most_bytes:
                    raise ApiError(too_large, status=413)
    except TimeoutError:
        raise ApiError(f"The body did not arrive within {limits.STALLED_SECONDS} seconds.", status=408) from None
    return bytes(body)
