"""A judge's model at an OpenAI-style address, which is asked through the official client.

The client retries lost connections, time-outs, and the statuses 408, 409, 429 and 5xx, and honours `Retry-After`.
"""

import ipaddress
import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from treadle.errors import InputError, MetricError, import_extra, printable
from treadle.evaluation.judge.answerer import Answer
from treadle.evaluation.judge.questions import answer_schema
from treadle.evaluation.judge.settings import JudgeSettings

NO_KEY = "none"  # The client needs some key, and would otherwise send OPENAI_API_KEY to whatever address this is.


class RemoteModel:
    """An `Answerer` that keeps up to `concurrency` requests in flight."""

    special_tokens: Sequence[str] = ()

    def __init__(self, settings: JudgeSettings, file: Path) -> None:
        self._settings, self._file, self._address = settings, file, str(settings.address).rstrip("/")
        self.identity = self._address, settings.model, settings.structured

    def check(self, trial: str, has_answered: bool) -> None:
        """Ask the trial question. For a model that has answered before, it is enough that the address lists it."""
        with self._connected() as client:
            if not (has_answered and self._is_listed(client)):
                self._require_answer(client, trial)

    def answer(self, questions: Sequence[str], trial: str, keep: Callable[[str, Answer], None]) -> None:
        def work(question: str) -> None:
            if (answer := self._ask(client, question)).failure:
                self._require_answer(client, trial)  # If that works, the fault lies with this one question.
            keep(question, answer)

        with self._connected() as client, ThreadPoolExecutor(self._settings.concurrency) as threads:
            try:
                for done in as_completed([threads.submit(work, question) for question in questions]):
                    done.result()
            finally:  # Requests in flight are paid for, so they finish and are kept.
                threads.shutdown(cancel_futures=True)

    @contextmanager
    def _connected(self) -> Iterator[Any]:
        """Yield a client that talks to the judge's address alone, and sends none of the `OPENAI_*` variables."""
        openai, settings, key = import_extra("openai", "judge"), self._settings, self._key or NO_KEY
        ambient = [line.partition(":")[0].strip() for line in os.environ.get("OPENAI_CUSTOM_HEADERS", "").split("\n")]
        headers = dict.fromkeys(filter(None, [*ambient, "OpenAI-Organization", "OpenAI-Project"]), openai.omit)
        headers = {name: value for name, value in headers.items() if name.lower() != "authorization"}
        # `trust_env` lets a proxy take the requests, which would carry those for this machine away from it.
        http = openai.DefaultHttpxClient(follow_redirects=False, trust_env=not _is_loopback(self._address))
        with openai.OpenAI(
            base_url=self._address,
            api_key=key,
            default_headers=headers | {"Authorization": f"Bearer {key}"},
            max_retries=settings.retries,
            timeout=settings.seconds,
            http_client=http,
        ) as client:
            yield client

    @cached_property
    def _key(self) -> str | None:
        if not (name := self._settings.key_variable):
            return None
        if not re.fullmatch(r"[!-~]+", key := os.environ.get(name, "").strip()):
            problem = "holds spaces or characters that no key has" if key else "is not set"
            raise InputError(f"{self._file}: the variable that key_variable names {problem}. Export the key in it.")
        return key

    def _is_listed(self, client: Any) -> bool:
        with suppress(Exception):  # Many servers list no models, or not in OpenAI's form. The trial then decides.
            return any(model.id == self._settings.model for model in client.models.list().data)
        return False

    def _require_answer(self, client: Any, trial: str) -> None:
        if failure := self._ask(client, trial).failure:
            raise self._lasting(failure, "Check the address and its server, and the judge's keys for requests.")

    def _ask(self, client: Any, question: str) -> Answer:
        """Return the answer to a question. Raise MetricError for a failure that every question would meet."""
        openai = import_extra("openai", "judge")
        try:
            body = client.chat.completions.with_raw_response.create(**self._request(question)).content
        except openai.APITimeoutError:
            return Answer(failure=f"every try timed out, with seconds: {self._settings.seconds:g}")
        except openai.APIConnectionError:
            return Answer(failure="the connection failed")
        except openai.APIStatusError as error:
            status, said = error.status_code, self._without_key(error.message)
        else:
            return self._read(body)
        if status == 401:  # The server's words are left out, as they often quote a part of the key.
            name = self._settings.key_variable
            remedy = f"Check the key in {name}." if name else "Export a key, and name its variable in key_variable."
            raise self._lasting("the key was refused (401)", remedy)
        said = printable(" ".join(said.split())[:300]).rstrip(".")
        if status == 404:
            raise self._lasting(said, "Check the model's name, and the address, which usually ends in /v1.")
        return Answer(failure=said)

    def _request(self, question: str) -> dict[str, Any]:
        settings = self._settings
        request = {"model": settings.model, "messages": [{"role": "user", "content": question}]}
        schema = {"name": "verdict", "strict": True, "schema": answer_schema(settings)}
        optional = {
            "max_completion_tokens": settings.max_tokens,
            "temperature": settings.temperature,
            "response_format": {"type": "json_schema", "json_schema": schema} if settings.structured else None,
        }
        return request | {name: value for name, value in optional.items() if value is not None}

    def _read(self, body: bytes) -> Answer:
        with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
            choice = json.loads(body)["choices"][0]
            text = self._without_key(choice["message"].get("content") or "")
            return Answer(text, choice.get("finish_reason") in ("length", "content_filter"))
        return Answer(failure="what came back is no chat completion")

    def _without_key(self, text: str) -> str:
        """Return a server's text without the key. A key of under 8 characters is a placeholder, and is left."""
        return re.sub(re.escape(self._key) if self._key and self._key[7:] else "(?!)", "[the key]", text)

    def _lasting(self, problem: str, remedy: str) -> MetricError:
        return MetricError(f"{self._file}: {self._settings.model} at {self._address} can't judge: {problem}. {remedy}")


def _is_loopback(address: str) -> bool:
    host = urlsplit(address).hostname or ""
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"
