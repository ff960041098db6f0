import httpx
import openai
import pytest

import treadle
from tests.support.servers import running_server


@pytest.fixture(scope="module")
def server(tiny_model):
    with running_server(tiny_model(), name="tiny") as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0, timeout=60) as client:
        yield client


@pytest.fixture(scope="module")
def http(server):
    with httpx.Client(base_url=server.url, timeout=60) as http:
        yield http


@pytest.fixture(scope="module")
def local(tiny_model):
    """The served model, loaded without a server."""
    return treadle.load(tiny_model(), ["train.device=cpu", "train.precision=fp32"])
