"""Bad requests, crowds, clients that leave, failing steps, keys, and the command's start and end."""

import asyncio
import json
import os
import signal
import socket
import sys
import threading
from contextlib import contextmanager, suppress

import httpx
import pytest

import treadle
from tests.support import helpers
from tests.support.servers import running_server, serving, wait_until
from treadle.inference.saved import Saved
from treadle.inference.serving import limits
from treadle.inference.serving.access import check_access

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
ASK = {"messages": [{"role": "user", "content": "red"}], "max_tokens": 3}
LONG = ASK | {"max_tokens": 200, "ignore_eos": True}
PICTURE = {"type": "image_url", "image_url": {"url": "data:,"}}
TOOL = {"type": "function", "function": {"name": "f"}}


@contextmanager
def held_steps(server, monkeypatch):
    """Each step waits for a permit, until the block ends."""
    permits, step = threading.Semaphore(0), server.engine.step
    with monkeypatch.context() as patch:
        patch.setattr(server.engine, "step", lambda: permits.acquire() and step())
        try:
            yield permits
        finally:
            permits.release(10_000)


@contextmanager
def raw_request(server, body):
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.settimeout(60)
        connection.connect(("127.0.0.1", httpx.URL(server.url).port))
        text = json.dumps(body)
        connection.sendall(
            f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(text)}\r\n\r\n{text}".encode()
        )
        yield connection


def replies(http):
    return http.get("/health").json()["replies"]


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"colour": "red"}, "colour"),
        ({"frequency_penalty": 0.5}, "frequency_penalty"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": 1e39}, "temperature"),
        ({"n": 129}, "n"),
        ({"n": True}, "n"),
        ({"max_completion_tokens": 4}, "max_tokens"),
        ({"stop": ["a"] * 65}, "stop"),
        ({"stop": ""}, "stop.0"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": [{"type": "web_search"}]}, "tools"),
        ({"tools": [TOOL]}, "messages"),  # This template would leave them out.
        ({"chat_template_kwargs": {"mood": 1}}, "chat_template_kwargs"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "cat", "content": "a"}]}, "messages"),
        ({"messages": [{"role": "user", "content": [PICTURE]}]}, "messages"),
        ({"messages": [{"role": "user", "content": "a", "images": ["a"]}]}, "messages"),
        ({"messages": [{"role": "user", "content": "\ud83d"}]}, "messages"),
        ({"messages": [{"role": "user", "content": "red " * 300}]}, "messages"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        ({"structured_outputs": {"json": {"type": "wool"}}}, "structured_outputs"),
        ({"structured_outputs": {"choice": ["a" * 100_001]}}, "structured_outputs"),
        ({"structured_outputs": {"regex": "a"}}, "structured_outputs.regex"),
        ({"response_format": {"type": "json_object"}, "stop": "}"}, "stop"),
        ({"prompt": [10**6]}, "prompt"),
        ({"prompt": [[]]}, "prompt"),
        ({"prompt": ["a"] * 5, "n": 128}, "n"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_what_is_not_honoured_is_refused_by_name(http, change, name):
    path, body = (TEXT, change) if "prompt" in change else (CHAT, ASK | change)
    response = http.post(path, content=json.dumps(body))
    error = response.json()["error"]
    assert (response.status_code, error["param"], error["type"]) == (400, name, "invalid_request_error")


def test_neutral_values_are_accepted(http):
    neutral = {"frequency_penalty": 0.0, "user": "me", "logit_bias": {}, "stop": None, "audio": None, "top_k": -1}
    assert http.post(CHAT, json=ASK | neutral).status_code == 200


def test_broken_and_oversized_bodies_are_refused(http):
    for body in (b"", b"[]", b"{", b"\xff{", b'{"n": NaN}', b"[" * 100_000, b'{"a":' * 70 + b"1" + b"}" * 70):
        response = http.post(CHAT, content=body)
        assert response.status_code == 400 and "JSON" in response.json()["error"]["message"]
    large = b" " * (limits.MOST_BODY_BYTES + 1)
    assert [http.post(CHAT, content=body).status_code for body in (large, iter([large]))] == [413, 413]
    assert "/v1/completions" in http.get("/v1/embeddings").json()["error"]["message"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_place(server, http, monkeypatch, stream):
    monkeypatch.setattr(limits, "MOST_QUEUED", 2)
    before = server.engine.computed_tokens
    with held_steps(server, monkeypatch):
        with raw_request(server, LONG | {"n": 2, "stream": stream}):
            wait_until(lambda: not server.engine.is_idle)
            refusal = http.post(CHAT, json=ASK)
            assert (refusal.status_code, refusal.headers["retry-after"]) == (429, "1")
        wait_until(lambda: not replies(http))
    assert http.post(CHAT, json=ASK).status_code == 200
    assert server.engine.is_idle and server.engine.computed_tokens - before < 100


def test_a_client_that_stops_reading_is_dropped(server, http, monkeypatch):
    monkeypatch.setattr(limits, "STALLED_SECONDS", 0.3)
    with raw_request(server, LONG | {"n": 64, "stream": True, "logprobs": True, "top_logprobs": 20}) as connection:
        received = connection.recv(100)
        wait_until(lambda: not replies(http))
        received += connection.makefile("rb").read()
    assert received.startswith(b"HTTP/1.1 200") and b"[DONE]" not in received


def test_a_failed_step_fails_its_requests_and_the_server_goes_on(server, http, monkeypatch):
    expected = http.post(CHAT, json=ASK | {"seed": 1}).json()["choices"]
    with held_steps(server, monkeypatch) as permits:
        permits.release()
        with http.stream("POST", CHAT, json=LONG | {"stream": True}) as stream, monkeypatch.context() as patch:
            patch.setattr(server.engine, "_step", lambda: 1 / 0)
            permits.release(2)
            assert "server_error" in stream.read().decode().split("\n\n")[-2]
            assert http.post(CHAT, json=ASK).status_code == 500
    assert http.post(CHAT, json=ASK | {"seed": 1}).json()["choices"] == expected


def test_a_crowd_gets_right_replies_or_a_429_while_a_third_leave_and_others_send_rubbish(
    server, http, local, monkeypatch
):
    monkeypatch.setattr(limits, "MOST_QUEUED", 120)
    expected = [local.generate([word], max_tokens=24, temperature=1.0, seed=7)[0] for word in helpers.WORDS]

    async def ask(client, number):
        place = number % len(expected)
        body = {"messages": [{"role": "user", "content": helpers.WORDS[place]}], "max_tokens": 24, "seed": 7}
        body |= LONG if number % 3 == 0 else {}
        async with client.stream("POST", CHAT, json=body | {"stream": number % 3 < 2}) as response:
            if response.status_code == 429:
                return json.loads(await response.aread())["error"]["code"]
            if number % 3 == 0:
                return "left" if await anext(response.aiter_bytes()) else "nothing"
            text = (await response.aread()).decode()
        if number % 3 == 1:
            deltas = [json.loads(event[6:])["choices"][0]["delta"] for event in text.split("\n\n")[:-2]]
            return "right" if "".join(each.get("content", "") for each in deltas) == expected[place] else text
        return "right" if json.loads(text)["choices"][0]["message"]["content"] == expected[place] else text

    async def crowd():
        unlimited = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        async with httpx.AsyncClient(base_url=server.url, timeout=120, limits=unlimited) as client:
            with held_steps(server, monkeypatch):
                tasks = [asyncio.create_task(ask(client, number)) for number in range(200)]
                while sum(task.done() for task in tasks) < 80:
                    await asyncio.sleep(0.01)
            for body in (b"{", b" " * (limits.MOST_BODY_BYTES + 1)) * 3:
                assert (await client.post(CHAT, content=body)).status_code in (400, 413, 429)
            return await asyncio.gather(*tasks)

    wait_until(lambda: not replies(http))
    outcomes = asyncio.run(asyncio.wait_for(crowd(), 120))
    assert set(outcomes) == {"right", "left", "queue_full"} and outcomes.count("queue_full") == 80
    wait_until(lambda: not replies(http) and server.engine.is_idle)


def test_without_a_key_other_sites_are_refused(server, http):
    for headers in ({"Host": "site.example"}, {"Origin": "null"}, {"Sec-Fetch-Site": "cross-site"}):
        assert http.post(CHAT, json=ASK, headers=headers).status_code == 403
    assert http.get("/v1/models", headers={"Host": "localhost.site.example:80"}).status_code == 403
    assert http.post(CHAT, json=ASK, headers={"Origin": server.url}).status_code == 200


def test_a_key_is_needed_once_it_is_set_and_is_never_logged(tiny_model, caplog):
    caplog.set_level("DEBUG", "uvicorn")
    with serving(tiny_model(), api_key="s3cret", raw=True) as url, httpx.Client(base_url=url) as http:
        keys = ["Bearer", "Bearer s3cre", "Basic s3cret", "Bearer s3cret"]
        statuses = [http.post(TEXT, json={"prompt": "a"}, headers={"Authorization": key}).status_code for key in keys]
        assert statuses == [401, 401, 401, 200]
        assert [http.get(path).status_code for path in ("/", "/health", "/v1/models")] == [200, 200, 401]
        assert "Use /v1/completions" in http.post(CHAT, json=ASK, headers={"Authorization": keys[-1]}).text
    assert "s3cret" not in caplog.text


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "site.example"])
def test_any_address_but_loopback_needs_a_key(host):
    with pytest.raises(treadle.InputError, match="--api-key"):
        check_access(host, 8000, None)
    check_access(host, 8000, "key")


def test_bad_arguments_are_refused_before_weights_load(server, tiny_model, cli, monkeypatch):
    monkeypatch.setattr(Saved, "load_with", None)
    for arguments, message in [
        (["--port", httpx.URL(server.url).port], "another --port"),
        (["--port", 70000], "from 0 to 65535"),
        (["--port", 0, "--api-key", "a b"], "no spaces"),
        (["--port", 0, "--adapter", "a"], "NAME=PATH"),
        (["--port", 0, "--name", "a", "--adapter", "a=b"], "name of its own"),
        (["--port", 0, "optim.lr=1"], "no effect"),
    ]:
        code, _, error = cli("serve", tiny_model(), *arguments)
        assert code == 2 and message in error
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    with pytest.raises(treadle.InputError, match="uvicorn is not installed"):
        treadle.serve(tiny_model(), port=0)


def test_a_chat_without_a_limit_stays_in_the_batch_and_within_the_limit_on_log_probabilities(tmp_path, monkeypatch):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [8.0] * 4}
    limit = {"original_max_position_embeddings": 48}
    folder = helpers.save_tiny_model("phi3", tmp_path, rope_parameters=rope | limit, **limit)
    monkeypatch.setattr(limits, "MOST_LOGPROBS", 30)
    with serving(folder, name="tiny") as url:
        body = {"model": "tiny", "messages": [{"role": "user", "content": "wool"}], "ignore_eos": True}
        plain, scored = (
            httpx.post(f"{url}/v1/chat/completions", json=body | more, timeout=60).json()["usage"]
            for more in ({}, {"logprobs": True, "top_logprobs": 2})
        )
    assert plain["total_tokens"] == 48 and scored["completion_tokens"] == 10


def test_stopping_tells_open_requests(tiny_model, monkeypatch):
    with running_server(tiny_model()) as server, raw_request(server, LONG) as connection:
        monkeypatch.setattr(server.engine, "step", lambda: server.stop() or [])
        assert connection.recv(100).startswith(b"HTTP/1.1 503")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.exhaustive
def test_a_signal_ends_the_command_cleanly(tiny_model, number):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def is_up():
        assert process.is_alive()
        with suppress(httpx.ConnectError):
            return httpx.get(f"http://127.0.0.1:{port}/health", timeout=60).is_success

    process = helpers.start_command("serve", tiny_model(), "--port", port, "train.device=cpu")
    try:
        wait_until(is_up)
        os.kill(process.pid, number)
        process.join(60)
        assert process.exitcode == 0
    finally:
        process.kill()
