"""The loopback endpoint through which an agent talks to the model, in the form of OpenAI's chat completions.

Each episode has a key of its own, which says whose request it is. Requests are only passed on here: the episode's
script answers them.
"""

import secrets
import threading
from concurrent.futures import Future
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

from treadle.data.formats.turns import Turn
from treadle.inference.serving import limits
from treadle.inference.serving.completions import (
    END_OF_STREAM,
    as_event,
    as_json,
    listed_calls,
    response_head,
    token_usage,
)
from treadle.inference.serving.limits import ApiError
from treadle.inference.serving.parameters import ChatParameters

ROUTE = "/v1/chat/completions"


class Question(NamedTuple):
    """A request that waits for its answer, which is a body with its media type, or an ApiError."""

    body: bytes
    answer: Future[tuple[bytes, str]]


Inbox = SimpleQueue[Question | None]


class Endpoint(ThreadingHTTPServer):
    """A server that listens from the moment that it is made until `close`."""

    request_queue_size = 4096
    block_on_close = False

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.inboxes = f"http://127.0.0.1:{self.server_address[1]}/v1", dict[str, Inbox]()
        threading.Thread(target=self.serve_forever, args=(0.05,), name="treadle-endpoint", daemon=True).start()

    def open_inbox(self) -> tuple[str, Inbox]:
        """Return a new key, and the queue into which the requests that bear it are put."""
        key = secrets.token_hex(16)
        return key, self.inboxes.setdefault(key, SimpleQueue())

    def close_inbox(self, key: str) -> None:
        inbox = self.inboxes.pop(key)
        with suppress(Empty):
            while True:
                if question := inbox.get_nowait():
                    question.answer.set_exception(ApiError("The episode has ended."))
        inbox.put(None)  # for a reader that is still waiting

    def close(self) -> None:
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    server: Endpoint
    timeout = limits.STALLED_SECONDS
    disable_nagle_algorithm = True

    def do_POST(self) -> None:
        try:
            status, (body, kind) = 200, self._answer()
        except ApiError as error:
            status, body, kind = error.status, as_json(error.body), "application/json"
        with suppress(OSError):  # The agent has stopped waiting.
            self.send_response(status)
            self.send_header("Content-Type", kind)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    do_GET = do_POST

    def _answer(self) -> tuple[bytes, str]:
        length = self.headers.get("Content-Length", "0")
        if not length.isdecimal() or int(length) > limits.MOST_BODY_BYTES:
            raise ApiError(f"The body may have at most {limits.MOST_BODY_BYTES:,} bytes.", status=413)
        body = self.rfile.read(int(length))
        if (inbox := self.server.inboxes.get(self.headers.get("Authorization", "").removeprefix("Bearer "))) is None:
            raise ApiError("The key is not that of an episode that is running. Use the client's own.", status=401)
        if (self.command, self.path) != ("POST", ROUTE):
            raise ApiError(f"An agent's endpoint answers only POST {ROUTE}.", status=404)
        inbox.put(question := Question(body, Future()))
        return question.answer.result()

    def log_message(self, format: str, *args: Any) -> None:
        """Log nothing, as the episode's record has every request."""


def response(parameters: ChatParameters, reply: Turn, has_ended: bool, tokens: tuple[int, int]) -> tuple[bytes, str]:
    """Return a response and its media type. `tokens` counts the prompt and the reply. A stream has one chunk."""
    message: dict[str, Any] = {"role": "assistant", "content": reply.content or (None if reply.calls else "")}
    message |= {"reasoning_content": reply.reasoning} if reply.reasoning else {}
    message |= {"tool_calls": listed_calls(reply.calls, parameters.stream)} if reply.calls else {}
    finish = "length" if not has_ended else "tool_calls" if reply.calls else "stop"
    body = response_head(parameters.model or "treadle", is_chat=True, is_streamed=parameters.stream) | {
        "choices": [{"index": 0, "delta" if parameters.stream else "message": message, "finish_reason": finish}],
        "usage": token_usage(*tokens),
    }
    if parameters.stream:
        return as_event(body) + END_OF_STREAM, "text/event-stream"
    return as_json(body), "application/json"
