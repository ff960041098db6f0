"""What a server does with weights that will not load. tests/methods/rl/ sends it sound ones."""

import httpx
import pytest

from tests.support.servers import running_server, wait_until
from treadle.errors import TreadleError
from treadle.inference.serving import new_weights


def test_a_server_goes_back_to_its_first_weights_and_stops_if_those_fail_too(tiny_model, monkeypatch):
    failures, load_models = [], new_weights.load_models

    def failing(*arguments, **options):
        if failures:
            raise failures.pop()
        return load_models(*arguments, **options)

    monkeypatch.setattr(new_weights, "load_models", failing)
    weights, prompt = {"path": str(tiny_model("qwen2"))}, {"prompt": [5, 6], "temperature": 0, "max_tokens": 4}
    with (
        pytest.raises(TreadleError, match="neither the new weights nor its first ones would load: no room"),
        running_server(tiny_model(), api_key="key", accept_weights=True) as server,
        httpx.Client(base_url=server.url, headers={"Authorization": "Bearer key"}, timeout=60) as http,
    ):
        before = http.post("/v1/completions", json=prompt).json()["choices"]
        failures.append(RuntimeError("no room"))
        refusal = http.post("/v1/weights", json=weights)
        assert refusal.status_code == 500 and "no room" in refusal.text
        assert http.post("/v1/completions", json=prompt).json()["choices"] == before
        failures += [RuntimeError("no room")] * 2
        assert http.post("/v1/weights", json=weights).status_code == 500
        wait_until(lambda: server._worker._is_stopping)
