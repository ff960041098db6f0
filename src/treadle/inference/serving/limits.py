"""The server's limits, which docs/serving.md lists, and the error with which it refuses a request."""

from typing import Any

MOST_BODY_BYTES = 4 << 20
MOST_BODY_BYTES_WITH_PICTURES = 32 << 20  # for a chat with a model that takes them
MOST_PICTURES = 64
MOST_NESTING = 64
MOST_MESSAGES = 2048
MOST_TOOLS = 512
MOST_SAMPLES = 128  # the greatest `n`
MOST_REPLIES = 512  # in one request: its prompts times `n`
MOST_STOP_STRINGS = 64
MOST_STOP_CHARACTERS = 256
MOST_ALTERNATIVES = 20
MOST_LOGPROBS = 4_000_000  # that one request may ask for, alternatives included
MOST_SCHEMA_CHARACTERS = 100_000
MOST_QUEUED = 1024  # the replies of all open requests, whether they are running or waiting
STALLED_SECONDS = 60  # how long a client may take to send its body, or to make room for more of a stream
RETRY_SECONDS = 1

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ApiError(Exception):
    """A failed request, with its HTTP status and the parameter that is at fault."""

    def __init__(self, message: str, param: str | None = None, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.param, self.status, self.code = param, status, code

    @property
    def body(self) -> dict[str, Any]:
        """The error in OpenAI's form."""
        kind = "server_error" if self.status >= 500 else _ERROR_TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    @property
    def headers(self) -> dict[str, str]:
        return {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": str(RETRY_SECONDS)}}.get(self.status, {})
