"""`treadle serve`, which puts a saved model and its adapters behind OpenAI's HTTP API."""

import logging
import signal
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from treadle import hardware
from treadle.distributed.process import restoring_process
from treadle.errors import InputError, import_extra
from treadle.inference.saved import Location
from treadle.inference.serving.access import bound_socket, check_access
from treadle.inference.serving.models import find_models
from treadle.metrics import logs
from treadle.recipe.parsing import Overrides

if TYPE_CHECKING:
    from treadle.inference.serving.server import Server

log = logging.getLogger(__name__)


def serve(
    model: Location,
    overrides: Overrides | None = None,
    *,
    adapters: Sequence[str] | Mapping[str, Location] = (),
    host: str = "127.0.0.1",
    port: int = 8000,
    api_key: str | None = None,
    name: str | None = None,
    raw: bool = False,
    accept_weights: bool = False,
) -> None:
    """Serve a model over HTTP until Ctrl-C or SIGTERM.

    `adapters` are more adapters of the same base, as a mapping from names to paths or as a list of "NAME=PATH". Any
    `host` but loopback needs an `api_key`. Clients know the model by `name`, which by default is `model` as given.
    With `accept_weights`, a run that has the key may replace the weights, as `rl.engine` does.
    """
    with ExitStack() as stack:
        stack.enter_context(logs.console())
        stack.enter_context(restoring_process())
        server = stack.enter_context(
            open_server(
                model,
                overrides,
                adapters=adapters,
                host=host,
                port=port,
                api_key=api_key,
                name=name,
                raw=raw,
                accept_weights=accept_weights,
            )
        )
        hardware.tune_allocator(server.engine.served.device)
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                stack.callback(signal.signal, number, signal.signal(number, lambda *_: server.stop()))
        log.info("Serving %s at %s/v1. To chat, open %s/", ", ".join(server.models), server.url, server.url)
        server.run()


@contextmanager
def open_server(
    model: Location,
    overrides: Overrides | None = None,
    *,
    adapters: Sequence[str] | Mapping[str, Location] = (),
    host: str = "127.0.0.1",
    port: int = 8000,
    api_key: str | None = None,
    name: str | None = None,
    raw: bool = False,
    accept_weights: bool = False,
) -> Iterator["Server"]:
    """Check the arguments of `serve`, take the port, load the models, and yield a server that is ready to run."""
    check_access(host, port, api_key)
    if accept_weights and api_key is None:
        raise InputError("--accept-weights needs a key, as it lets a client replace the model. Set TREADLE_API_KEY.")
    if accept_weights and adapters:
        raise InputError("--accept-weights replaces a server's only model. Leave out --adapter.")
    for module in ("fastapi", "uvicorn"):
        import_extra(module, "serve")
    from treadle.inference.serving.server import Server

    with bound_socket(host, port) as listener:
        yield Server(listener, find_models(model, overrides, adapters, name, raw), api_key, accept_weights)
