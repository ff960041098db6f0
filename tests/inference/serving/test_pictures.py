"""Pictures in requests to the server, which takes data URLs and nothing else."""

import http.server
import threading

import openai
import pytest

import treadle
from tests.support import seeing
from tests.support.servers import serving


@pytest.fixture(scope="module")
def client(seeing_model):
    with (
        serving(seeing_model("qwen3_vl"), name="seeing") as url,
        openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0, timeout=60) as client,
    ):
        yield client


def ask(client, *parts):
    messages = [{"role": "user", "content": [*parts, {"type": "text", "text": "the loom"}]}]
    return client.chat.completions.create(model="seeing", messages=messages, temperature=0, max_tokens=6, logprobs=True)


def by_url(url, **more):
    return {"type": "image_url", "image_url": {"url": url, **more}}


def test_each_picture_gets_its_own_reply(client, seeing_model, album):
    replies = [ask(client, by_url(seeing.data_url(seeing.picture(number)))) for number in (0, 3, 0)]
    prompts = [[seeing.asking("the loom", album / f"{number}.png")] for number in (0, 3, 0)]
    expected = treadle.load(seeing_model("qwen3_vl")).generate(prompts, max_tokens=6)
    assert [each.choices[0].message.content.strip() for each in replies] == [each.strip() for each in expected]
    first, other, again = (each.choices[0].logprobs.content[0].logprob for each in replies)
    assert first == pytest.approx(again, abs=1e-5) and abs(first - other) > 1e-3


def test_a_photo_of_several_megabytes_is_taken(client):
    import numpy as np
    from PIL import Image

    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (1200, 1200, 3), np.uint8))
    assert len(url := seeing.data_url(noise)) > 4 << 20 and ask(client, by_url(url)).choices


def test_no_path_is_opened_and_no_url_is_fetched(client, album):
    asked = []
    handler = type("Handler", (http.server.BaseHTTPRequestHandler,), {"do_GET": lambda self: asked.append(self.path)})
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as own:
        threading.Thread(target=own.serve_forever, daemon=True).start()
        file, messages = album / "0.png", set()
        for name in (str(file), file.as_uri(), str(album / "none.png"), f"http://127.0.0.1:{own.server_port}/0.png"):
            for part in (by_url(name), {"type": "image", "image": name}, {"type": "image", "image": {"path": name}}):
                with pytest.raises(openai.BadRequestError, match="must be a data URL") as refusal:
                    ask(client, part)
                messages.add(str(refusal.value))
        own.shutdown()
    assert not asked and len(messages) == 1  # so that no reply tells whether a file exists


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ([by_url("data:image/png;base64,AAAA")], "is broken"),
        ([by_url("data:image/png,raw")], "data URL is broken"),
        ([{"type": "image"}], "lists 0 pictures"),
        ([by_url(seeing.data_url(seeing.picture(0)), detail="low")], "detail must be auto"),
        ([by_url(seeing.data_url(seeing.picture(0)))] * 65, "at most 64 pictures"),
        ([by_url(seeing.data_url(seeing.picture(0))), {"type": "text", "text": "<|image_pad|>"}], "own token"),
        ([{"type": "input_audio", "input_audio": {}}], "only text and pictures"),
    ],
)
def test_bad_pictures_are_refused(parts, message, client):
    with pytest.raises(openai.BadRequestError, match=message):
        ask(client, *parts)


def test_a_requests_pixels_are_limited_together(seeing_model, monkeypatch):
    monkeypatch.setattr("treadle.data.pictures.reader.MOST_PIXELS", 2 * 40 * 24)
    parts = [by_url(seeing.data_url(seeing.picture(number))) for number in range(3)]
    with serving(seeing_model("qwen3_vl"), name="seeing") as url:
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0, timeout=60)
        assert ask(client, *parts[:2]).choices
        with pytest.raises(openai.BadRequestError, match="pixels together"):
            ask(client, *parts)
