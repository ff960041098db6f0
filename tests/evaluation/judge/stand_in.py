"""A stand-in for an OpenAI-style server on loopback, which can be as unreliable as a test likes."""

import json
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

HANG = object()


def reply_in(question):
    return re.search(r"<reply-(\w+)>\n(.*)\n</reply-\1>", question, re.DOTALL)[2]


def completion(text, finish="stop"):
    return {"choices": [{"index": 0, "finish_reason": finish, "message": {"role": "assistant", "content": text}}]}


class StandIn(ThreadingHTTPServer):
    """`behave(reply, tries)` returns the answer's text, a whole body, a status, or HANG. `tries` counts from 1."""

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.address = f"http://127.0.0.1:{self.server_port}/v1"
        self.behave = lambda reply, tries: '{"verdict": 3}'
        self.questions, self.headers, self.closing = [], [], threading.Event()

    @property
    def replies(self):
        """The replies that it was asked about, apart from that of the trial."""
        return [reply for reply in map(reply_in, self.questions) if reply != "Hello."]


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.headers.append(self.headers)
        self._send(200, {"object": "list", "data": [{"id": "wise", "object": "model"}]})

    def do_POST(self):
        (message,) = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"]
        self.server.questions.append(question := message["content"])
        self.server.headers.append(self.headers)
        answer = self.server.behave(reply_in(question), self.server.questions.count(question))
        if answer is HANG:
            self.server.closing.wait(30)
        elif isinstance(answer, int):
            self._send(answer, {"error": {"message": f"No, not with {self.headers['Authorization']}"}})
        else:
            self._send(200, completion(answer) if isinstance(answer, str) else answer)

    def _send(self, status, body):
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        with suppress(ConnectionError):
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(content)))
            self.send_header("Retry-After-Ms", "1")
            self.send_header("Location", f"{self.server.address}/elsewhere")
            self.end_headers()
            self.wfile.write(content)

    def log_message(self, *arguments):
        pass


@contextmanager
def standing_in():
    with StandIn() as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()
            thread.join()
