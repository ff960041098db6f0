"""An engine in another process, reached over HTTP: a `treadle serve --accept-weights`, or vLLM.

Requests go to the stated address alone. They follow no redirect and take no proxy.
"""

import http.client
import json
import math
import os
import re
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from treadle.errors import InputError, MetricError, printable
from treadle.inference.engine.requests import Delta, Token, TokenRequest
from treadle.inference.served import Served
from treadle.model.loading.config import context_length

KEY_VARIABLE = "TREADLE_ENGINE_KEY"
REQUESTS_AT_ONCE = 256  # for each rank
REPLY_SECONDS = 3600  # the longest wait for one reply, or for weights to load
CONTACT_SECONDS = 20
CONNECTION_TRIES = 3
POLL_SECONDS = 0.005  # `step` waits this long for a reply, so that its caller can attend to tools in between.
_VLLM_NEEDS = "vLLM needs --enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, or without LoRA VLLM_SERVER_DEV_MODE=1."


class Weights(NamedTuple):
    """The names by which requests ask a server for the weights that were last sent to it."""

    model: str
    version: str | None = None  # treadle's server refuses a request that names any other version


@dataclass(frozen=True)
class RemoteServer:
    """A server that samples for a run, and takes its weights."""

    address: str
    model: str = ""  # the name of its base model
    is_vllm: bool = False

    @classmethod
    def at(cls, address: str) -> "RemoteServer":
        """Contact a server, and raise InputError unless it can sample for training."""
        if not re.fullmatch(r"[!-~]*", os.environ.get(KEY_VARIABLE, "").strip()):
            raise InputError(f"{KEY_VARIABLE} holds spaces or characters that no key has. Export the key in it.")
        server = cls(address.rstrip("/").removesuffix("/v1"))
        try:
            listed = json.loads(server._ask("/v1/models", None, CONTACT_SECONDS))["data"]
            base = next(each for each in listed if not each.get("parent"))
            name, owner = str(base["id"]), base["owned_by"]
        except MetricError as error:
            raise InputError(str(error)) from None
        except (ValueError, LookupError, TypeError, AttributeError, StopIteration):
            owner = None
        if owner not in ("treadle", "vllm"):
            raise InputError(f"rl.engine: {address} is neither `treadle serve` nor vLLM. Check the address.")
        if owner == "treadle" and not base.get("accepts_weights"):
            raise InputError(f"rl.engine: {address} takes no new weights. Start it with --accept-weights and a key.")
        return replace(server, model=name, is_vllm=owner == "vllm")

    def take_weights(self, folder: Path, is_adapter: bool, earlier: Weights | None) -> Weights:
        """Have the server load the model or adapter in `folder`, which must have a name that it has not seen before."""
        if not self.is_vllm:
            return Weights(self.model, json.loads(self._ask("/v1/weights", {"path": str(folder)}))["version"])
        if not is_adapter:
            self._ask("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}})
            self._ask("/reset_prefix_cache", {})  # Without this, long prompts would still use the old weights.
            return Weights(self.model)
        self._ask("/v1/load_lora_adapter", {"lora_name": folder.name, "lora_path": str(folder)})
        self.forget(earlier)
        return Weights(folder.name)

    def forget(self, weights: Weights | None) -> None:
        """Unload an adapter from vLLM, which would otherwise keep every version."""
        if weights and weights.model != self.model:
            self._ask("/v1/unload_lora_adapter", {"lora_name": weights.model}, CONTACT_SECONDS)

    def complete(self, request: TokenRequest, weights: Weights) -> tuple[Token, ...]:
        """Return the tokens of a whole reply. Each has only its `drawn_logprob`, as a server reports just one kind."""
        body = {"model": weights.model, "prompt": request.prompt, "max_tokens": request.max_tokens}
        body |= {"temperature": request.temperature, "seed": request.seed, "logprobs": 0, "return_token_ids": True}
        # Every setting is stated, or vLLM would take the model's own generation config for it.
        body |= {"top_p": request.top_p, "top_k": request.top_k, "min_p": 0, "repetition_penalty": 1}
        body |= {"ignore_eos": True, "stop_token_ids": sorted(request.stop_ids)}
        answer = self._ask("/v1/completions", body | ({"for_training": weights.version} if weights.version else {}))
        with suppress(ValueError, LookupError, TypeError):
            choice = json.loads(answer)["choices"][0]
            pairs = zip(choice["token_ids"], choice["logprobs"]["token_logprobs"], strict=True)
            if tokens := tuple(Token(int(token), math.nan, drawn_logprob=float(logprob)) for token, logprob in pairs):
                return tokens
        raise self._failure("a reply lacks its token ids or their log-probabilities", "Upgrade the server.")

    def _ask(self, path: str, body: dict[str, Any] | None, seconds: float = REPLY_SECONDS) -> bytes:
        """Return the body of the server's answer. A full queue is waited for, and a lost connection is tried again."""
        deadline, failures = time.monotonic() + seconds, 0
        while True:
            try:
                status, answer = self._exchange(path, body, seconds)
            except (OSError, http.client.HTTPException) as error:
                if (failures := failures + 1) == CONNECTION_TRIES or isinstance(error, TimeoutError):
                    raise self._failure(f"the connection failed ({error})", "Check that its server runs.") from None
            else:
                if status == 200:
                    return answer
                if status != 429 or time.monotonic() > deadline:
                    raise self._refusal(path, status, answer)
            time.sleep(0.5)

    def _exchange(self, path: str, body: dict[str, Any] | None, seconds: float) -> tuple[int, bytes]:
        """Send one request, which is a GET if it has no body, and return the status and the body of its answer."""
        url, key = urlsplit(self.address), os.environ.get(KEY_VARIABLE, "").strip()
        kind = http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
        with closing(kind(url.netloc, timeout=seconds)) as connection:
            method, text = ("GET", None) if body is None else ("POST", json.dumps(body))
            connection.request(method, url.path + path, text, headers)
            response = connection.getresponse()
            return response.status, response.read()

    def _refusal(self, path: str, status: int, answer: bytes) -> MetricError:
        if status == 401:
            return self._failure("the key is missing or wrong", f"Export the server's key in {KEY_VARIABLE}.")
        said = answer.decode(errors="replace")
        with suppress(ValueError, LookupError, TypeError):
            said = str(json.loads(said)["error"]["message"])
        said = printable(" ".join(said.split())[:400]).rstrip(".")
        return self._failure(f"{path} gave the status {status}: {said}", _VLLM_NEEDS * self.is_vllm)

    def _failure(self, problem: str, remedy: str) -> MetricError:
        return MetricError(f"rl.engine={self.address}: {problem}. {remedy}".strip())


class RemoteEngine:
    """Takes requests as `Engine` does, and has a server answer them. Each reply comes whole, in one delta."""

    def __init__(self, server: RemoteServer, weights: Weights, served: Served) -> None:
        """`served` is the local copy of the model, which is never run here."""
        self._server, self._weights, self.served = server, weights, replace(served, sharded=None)
        self.batch, self.spare_tokens, self.context = REQUESTS_AT_ONCE, 0, context_length(served.wrapped.model.config)
        self._numbers, self._waiting, self._open = count(), deque[tuple[int, TokenRequest]](), set[int]()
        self._arrived: SimpleQueue[Delta] = SimpleQueue()

    @contextmanager
    def round(self) -> Iterator[None]:
        """Do nothing, as the server has its weights already."""
        yield

    def submit(self, request: TokenRequest) -> int:
        """Queue a request, and return the number by which its delta names it."""
        self._waiting.append((number := next(self._numbers), request))
        return number

    def cancel(self, request: int) -> None:
        """Forget a request. If it has been sent, the server still finishes it."""
        if request in self._open:
            self._open.remove(request)
        else:
            self._waiting = deque(each for each in self._waiting if each[0] != request)

    def step(self) -> list[Delta]:
        """Send the requests for which there is room, and return the replies that have arrived, which may be none."""
        while self._waiting and len(self._open) < self.batch:
            number, request = self._waiting.popleft()
            self._open.add(number)
            threading.Thread(target=self._fetch, args=(number, request), daemon=True).start()
        arrived = []
        with suppress(Empty):
            arrived.append(self._arrived.get(timeout=POLL_SECONDS))
            arrived += [self._arrived.get() for _ in range(self._arrived.qsize())]
        deltas = [delta for delta in arrived if delta.request in self._open]  # The others were cancelled.
        self._open -= {delta.request for delta in deltas}
        return deltas

    def _fetch(self, number: int, request: TokenRequest) -> None:
        try:
            tokens = self._server.complete(request, self._weights) if request.max_tokens else ()
            delta = Delta(number, tokens, "stop" if tokens and tokens[-1].id in request.stop_ids else "length")
        except Exception as error:  # Otherwise the thread would end, and its reply be waited for without end.
            delta = Delta(number, finish="error", error=str(error))
        self._arrived.put(delta)
