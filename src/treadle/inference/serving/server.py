"""The HTTP server: its routes, its page, and the two threads in which it runs."""

import asyncio
import base64
import hashlib
import re
import socket
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import resources
from pathlib import Path
from typing import Any

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.responses import HTMLResponse
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from treadle.errors import InputError, TreadleError, first_line
from treadle.inference.engine import Engine
from treadle.inference.generation import Generator
from treadle.inference.serving.access import check_request, unusable_address
from treadle.inference.serving.exchange import Exchange, Service, error_response, read_body
from treadle.inference.serving.limits import ApiError
from treadle.inference.serving.models import Model, load_models
from treadle.inference.serving.new_weights import NewWeights
from treadle.inference.serving.orders import model_named
from treadle.inference.serving.parameters import json_object
from treadle.inference.serving.worker import Worker

PREPARERS = 4  # threads, so that one large prompt or schema does not hold up the others
BACKLOG = 2048
CLOSING_SECONDS = 5  # how long a shutdown waits for clients to read their last bytes


class Server:
    """A server that is listening. It answers while `run` runs."""

    def __init__(
        self, listener: socket.socket, found: Mapping[str, Generator], api_key: str | None, accepts_weights: bool
    ) -> None:
        """Load the models that were `found`, and begin to listen."""
        engine, self.models = load_models(found)
        self._listener, self._api_key, self._worker = listener, api_key, Worker(engine)
        first = next(iter(found.values()))
        self._new_weights = NewWeights(first, self._worker, self.models) if accepts_weights else None
        host, port = listener.getsockname()[:2]
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        try:
            listener.listen(BACKLOG)
        except OSError as error:  # Another server has taken the port while the weights were loading.
            raise unusable_address(host, port, error) from None

    @property
    def engine(self) -> Engine:
        return self._worker.engine

    def run(self) -> None:
        """Answer requests until `stop` is called. The calling thread runs the engine, and another one speaks HTTP."""
        with ThreadPoolExecutor(PREPARERS) as preparers, ThreadPoolExecutor(1) as background:
            config = uvicorn.Config(
                _guarded(_routes(Service(self.models, self._worker, preparers), self._new_weights), self._api_key),
                backlog=BACKLOG,
                lifespan="off",
                ws="none",
                proxy_headers=False,
                log_config=None,
                access_log=False,
                timeout_graceful_shutdown=CLOSING_SECONDS,
            )
            http = uvicorn.Server(config)
            running = background.submit(http.run, [self._listener])
            running.add_done_callback(lambda _: self.stop())
            try:
                self._worker.run()
            finally:
                http.should_exit = True
            running.result()
        if error := self._worker.fatal_error:
            raise TreadleError(
                f"The server has stopped, as neither the new weights nor its first ones would load: "
                f"{first_line(error)}. Start it again."
            ) from error

    def stop(self) -> None:
        """Fail the open requests with a 503, and make `run` return. Any thread or signal handler may call this."""
        self._worker.stop()


def _routes(service: Service, new_weights: NewWeights | None) -> FastAPI:
    app, started = FastAPI(openapi_url=None), int(time.time())
    page = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")

    def card(model: Model) -> dict[str, Any]:
        standard = {"id": model.name, "object": "model", "created": started, "owned_by": "treadle"}
        own = {"max_model_len": model.context, "chats": model.chat is not None}
        return standard | own | ({"accepts_weights": True} if new_weights else {})

    @app.get("/")
    async def show_page() -> Response:
        return HTMLResponse(page, headers={"Content-Security-Policy": _policy(page)})

    @app.get("/health")
    async def health() -> dict[str, Any]:
        return {"status": "ok", "replies": service.replies}

    @app.get("/v1/models")
    async def list_models() -> dict[str, Any]:
        return {"object": "list", "data": list(map(card, service.models.values()))}

    @app.get("/v1/models/{name:path}")
    async def show_model(name: str) -> dict[str, Any]:
        return card(model_named(name, service.models))

    @app.post("/v1/chat/completions")
    async def complete_chat() -> Response:
        return Exchange(service, is_chat=True)

    @app.post("/v1/completions")
    async def complete_text() -> Response:
        return Exchange(service, is_chat=False)

    @app.post("/v1/weights")
    async def take_weights(request: Request) -> dict[str, str]:
        if not new_weights:
            raise ApiError("This server takes no new weights. Start it with --accept-weights and a key.", status=403)
        if not isinstance(path := json_object(await read_body(request)).get("path"), str):
            raise ApiError("Give the folder of a model or an adapter as path.", "path")
        try:
            taking = service.worker.change_weights(partial(new_weights.take, Path(path)))
            return {"version": await asyncio.wrap_future(taking)}
        except InputError as error:
            raise ApiError(str(error), "path") from None
        except Exception as error:
            raise ApiError(f"The weights could not be loaded: {first_line(error)}", status=500) from None

    @app.exception_handler(ApiError)
    async def refuse(request: Request, error: ApiError) -> Response:
        return error_response(error)

    @app.exception_handler(HTTPException)
    async def refuse_route(request: Request, error: HTTPException) -> Response:
        routes = "GET /v1/models, POST /v1/chat/completions and POST /v1/completions"
        return error_response(ApiError(f"{error.detail}. This server answers {routes}.", status=error.status_code))

    return app


def _guarded(app: ASGIApp, api_key: str | None) -> ASGIApp:
    """Return the application behind the check of who is asking."""

    async def guard(scope: Scope, receive: Receive, send: Send) -> None:
        answer = app
        try:
            check_request(scope["method"], scope["path"], Headers(scope=scope), api_key)
        except ApiError as error:
            answer = error_response(error)
        await answer(scope, receive, send)

    return guard


def _policy(page: str) -> str:
    """Return a content security policy that allows the page's own script and style, and requests to this server."""
    own = [
        f"{tag}-src 'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
        for tag, text in re.findall(r"<(script|style)>(.*?)</\1>", page, re.DOTALL)
    ]
    barred = [f"{name} 'none'" for name in ("default-src", "base-uri", "form-action", "frame-ancestors")]
    return "; ".join([*barred, *own, "connect-src 'self'", "img-src data:", "require-trusted-types-for 'script'"])
