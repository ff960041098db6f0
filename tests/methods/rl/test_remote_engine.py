"""Training through a second `treadle serve`, and with `make test-vllm` through vLLM."""

import json
import os
import runpy
import signal
import socket
import subprocess
import threading
import time
from contextlib import contextmanager
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

import pytest
import torch
from transformers import AutoModelForCausalLM

import treadle
from tests.methods.rl.test_episodes import assert_same_episodes_and_updates
from tests.support import helpers, pages
from tests.support.servers import running_server, serving
from treadle.inference.engine import Engine
from treadle.inference.engine.remote import RemoteServer
from treadle.inference.serving.new_weights import NewWeights
from treadle.methods.context.rollouts import Rollouts
from treadle.methods.rl.policy_gradient import PolicyGradient

KEY = "s3cret"
ACCEPTING = {"api_key": KEY, "accept_weights": True}
WHOLE = {"lora": None, "optim.lr": 1e-3}


@pytest.fixture(autouse=True)
def key(monkeypatch):
    monkeypatch.setenv("TREADLE_ENGINE_KEY", KEY)


@pytest.fixture
def counting(inputs):
    return {"rl.environment": f"{inputs}/agents.py:Counter", "rl.temperature": 0.8, "train.steps": 4}


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("changes", "ranks"),
    [
        (WHOLE | {"rl.updates": 2}, 1),
        ({"rl.lag": 1, "rl.refill": True}, 1),
        ({"rl.lag": 2, "parallel.backend": "fsdp"}, 2),
        ({"lora.train_also": "lm_head", "rl.lag": 1, "parallel.zero_stage": 3}, 2),
        ({"rl.environment": None, "rl.max_turns": 10, "rl.rewards": "odd"}, 1),
        ({"rl.environment": None, "rl.agent": "agent", "rl.lag": 1}, 1),
    ],
    ids=str,
)
def test_a_second_server_gives_the_inner_engines_updates(
    changes, ranks, counting, play, playing, caller, inputs, rewards, jobs
):
    files = {"rl.rewards": rewards, "rl.agent": inputs / "agents.py"}
    common = counting | changes | {key: f"{file}:{changes[key]}" for key, file in files.items() if key in changes}
    expected = play({key: value for key, value in common.items() if not key.startswith("parallel")}).output
    with running_server(caller, **ACCEPTING) as server:
        common |= {"rl.engine": f"{server.url}/v1", "output": expected.with_name("remote")}
        for stop_at in (2, None):
            recipe = helpers.recipe("grpo", playing, common | {"train.stop_at": stop_at})
            output = jobs[ranks].call(_train_with_key, recipe)[0].output if ranks > 1 else treadle.train(recipe).output
        assert server.engine.computed_tokens > 200
    assert_same_episodes_and_updates(output, expected)
    assert not (output / ".sent-weights").exists() and "127.0.0.1" not in (output / "final/treadle.json").read_text()


def _train_with_key(recipe):
    os.environ["TREADLE_ENGINE_KEY"] = KEY
    return treadle.train(recipe)


def test_with_a_lag_the_server_samples_while_the_gradient_is_computed(counting, play, caller, monkeypatch):
    """Each of the two waits for the other to have begun."""
    is_sampling, is_training, met = threading.Event(), threading.Event(), []

    def own_replies(rollouts, *how, sample=Rollouts.own_replies):
        if threading.current_thread() is not threading.main_thread():
            is_sampling.set()
            met.append(is_training.wait(20))
        return sample(rollouts, *how)

    def loss(objective, model, batch, loss=PolicyGradient.__call__):
        assert is_sampling.wait(20)
        is_training.set()
        return loss(objective, model, batch)

    monkeypatch.setattr(Rollouts, "own_replies", own_replies)
    monkeypatch.setattr(PolicyGradient, "__call__", loss)
    with serving(caller, **ACCEPTING) as url:
        play(counting | {"rl.engine": url, "rl.lag": 1, "train.steps": 2, "data.split": [1, 0, 0]})
    assert met == [True]


def test_a_tool_that_first_needs_the_main_thread_in_the_background_gets_it(play, caller, inputs, tmp_path):
    class Timed(runpy.run_path(str(inputs / "agents.py"))["Counter"]):
        def reset(self, target, prompt):
            if prompt == "Task 4.":
                signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))
            return super().reset(target)

    common = {"rl.lag": 1, "data.split": [1, 0, 0], "data.shuffle": False}
    with serving(caller, **ACCEPTING) as url:
        output = play(common | {"rl.engine": url}, environment=Timed).output
    assert_same_episodes_and_updates(output, play(common | {"output": tmp_path / "inner"}, environment=Timed).output)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("fault", ["weights", "prefix cache"])
def test_a_stale_server_stops_the_run_which_resumes_once_it_is_mended(
    fault, counting, play, caller, monkeypatch, tmp_path
):
    def keep_the_cache(engine):
        engine._passes[None].end_round(engine._base)

    def keep_the_weights(new_weights, folder):
        return True

    expected = play(counting | {"output": tmp_path / "inner"}).output
    with serving(caller, **ACCEPTING) as url:
        with (
            monkeypatch.context() as patch,
            pytest.raises(treadle.TreadleError, match=r"(?s)it is stale.*Step 1 is saved"),
        ):
            if fault == "weights":
                patch.setattr(NewWeights, "_overwrite_adapter", keep_the_weights)
            else:
                patch.setattr(Engine, "after_new_weights", keep_the_cache)
                patch.setattr("treadle.inference.serving.worker.Worker._fail_all", lambda *_: None)
            play(counting | {"rl.engine": url})
        assert_same_episodes_and_updates(play(counting | {"rl.engine": url}).output, expected)


def test_a_server_that_ignores_the_temperature_is_caught(grpo, tiny_model, monkeypatch):
    def raw_logprobs(server, path, body, *rest, ask=RemoteServer._ask):
        return ask(server, path, body and {name: body[name] for name in body if name != "for_training"}, *rest)

    monkeypatch.setattr(RemoteServer, "_ask", raw_logprobs)
    with (
        serving(tiny_model(), **ACCEPTING) as url,
        pytest.raises(treadle.TreadleError, match="samples from something else"),
    ):
        grpo({"rl.engine": url, "rl.temperature": 0.4})


@pytest.mark.parametrize("settings", [{"temperature": 0.6}, {"temperature": 1.4, "top_k": 5}], ids=str)
def test_drawn_log_probabilities_are_those_at_the_temperature(settings, tiny_model):
    engine, prompt = treadle.load(tiny_model(), ["train.precision=fp32"]).engine, [5, 6, 7]
    engine.submit(treadle.TokenRequest(prompt, 8, **settings))
    tokens = [token for _ in range(8) for delta in engine.step() for token in delta.tokens]
    ids = [token.id for token in tokens]
    logits = AutoModelForCausalLM.from_pretrained(tiny_model())(torch.tensor([prompt + ids])).logits[0, 2:-1]
    logits = logits.masked_fill(logits < logits.topk(settings.get("top_k", logits.shape[1])).values[:, -1:], -torch.inf)
    expected = (logits / settings["temperature"]).log_softmax(-1)[range(8), ids]
    assert [token.drawn_logprob for token in tokens] == pytest.approx(expected.tolist(), abs=1e-4)


def post(url, body, key=KEY):
    request = Request(url, json.dumps(body).encode(), {"Authorization": f"Bearer {key}"})
    try:
        return 200, json.load(build_opener(ProxyHandler({})).open(request))
    except HTTPError as error:
        return error.code, json.load(error)["error"]["message"]


def test_who_may_send_weights(grpo, tiny_model, monkeypatch, tmp_path):
    model, weights = tiny_model(), {"path": str(tiny_model("qwen2"))}
    with pytest.raises(treadle.InputError, match="needs a key"), serving(model, accept_weights=True):
        pass
    with serving(model, api_key=KEY) as url:
        assert post(f"{url}/v1/weights", weights)[0] == 403
        with pytest.raises(treadle.InputError, match="Start it with --accept-weights"):
            grpo({"rl.engine": url})
    with serving(model, **ACCEPTING) as url:
        assert post(f"{url}/v1/weights", weights, "guess")[0] == 401
        assert [post(f"{url}/v1/weights", {"path": str(path)})[0] for path in (tmp_path, "org/model")] == [400, 400]
        first, second = (post(f"{url}/v1/weights", weights)[1]["version"] for _ in range(2))
        asked = ({"prompt": [5], "seed": 0, "for_training": version} for version in (first, second))
        assert [post(f"{url}/v1/completions", each)[0] for each in asked] == [409, 200]
        monkeypatch.delenv("TREADLE_ENGINE_KEY")
        with pytest.raises(treadle.InputError, match="TREADLE_ENGINE_KEY"):
            grpo({"rl.engine": url})


def test_a_server_with_another_base_is_refused(grpo, tiny_model):
    with serving(tiny_model("qwen2"), **ACCEPTING) as url, pytest.raises(treadle.TreadleError, match="other weights"):
        grpo({"rl.engine": url})


@contextmanager
def vllm(model, log, *options):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [pages.ROOT / ".peers/vllm/bin/python", "-m", "vllm.entrypoints.openai.api_server", "--model", model]
    command += ["--host", "127.0.0.1", "--port", port, "--enforce-eager", "--dtype", "float32", *options]
    command += ["--logprobs-mode", "processed_logprobs", "--generation-config", "vllm", "--api-key", KEY]
    variables = {
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_NO_USAGE_STATS": "1",
        "HF_HUB_OFFLINE": "1",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    variables |= {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    variables |= {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "TORCH_COMPILE_DISABLE": "1"}
    with log.open("w") as file:
        process = subprocess.Popen(
            list(map(str, command)), env=os.environ | variables, stdout=file, stderr=file, start_new_session=True
        )
    try:
        deadline = time.monotonic() + 600
        while "Application startup complete" not in log.read_text():
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()[-4000:]
            time.sleep(0.5)
        yield f"http://127.0.0.1:{port}"
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@pytest.mark.vllm
@pytest.mark.parametrize("changes", [WHOLE, {"lora.r": 8}], ids=["whole", "adapter"])
def test_vllm(changes, counting, play, tmp_path, monkeypatch):
    """vLLM draws its own random numbers. So the run that it is compared with is handed its episodes."""
    from tests.support.callers import save_caller

    model = save_caller(tmp_path / "model", hidden_size=128, intermediate_size=256, num_attention_heads=2)
    common, drawn = counting | changes | {"model.path": model, "data.split": [1, 0, 0]}, []

    def recorded(rollouts, *how, sample=Rollouts.own_replies):
        drawn.append(sample(rollouts, *how))
        return drawn[-1]

    def without_the_reset(server, path, *rest, ask=RemoteServer._ask):
        return b"" if path == "/reset_prefix_cache" else ask(server, path, *rest)

    with vllm(model, tmp_path / "log", *["--enable-lora"] * ("lora.r" in changes)) as url:
        with monkeypatch.context() as patch:
            patch.setattr(Rollouts, "own_replies", recorded)
            output = play(common | {"rl.engine": url}).output
        lagging = play(common | {"rl.engine": url, "rl.lag": 1, "output": tmp_path / "lagging"}).output
        assert helpers.column(lagging, "clipped_share")[0] == 0 and max(helpers.column(lagging, "episode_turns")) > 1
        if changes is WHOLE:
            RemoteServer.at(url)._ask("/reset_prefix_cache", {})
            monkeypatch.setattr(RemoteServer, "_ask", without_the_reset)
            with pytest.raises(treadle.TreadleError, match=r"(?s)it is stale.*Step 1 is saved"):
                play(common | {"rl.engine": url, "output": tmp_path / "stale"})
    monkeypatch.setattr(Rollouts, "own_replies", lambda *_: drawn.pop(0))
    assert_same_episodes_and_updates(output, play(common | {"output": tmp_path / "inner"}).output)
