"""A real OpenEnv server on loopback, reached through a class of the kind that TRL's users write."""

import socket
import sys
import threading

import pytest
import uvicorn

from tests.support import helpers, pages
from tests.support.servers import wait_until


@pytest.mark.exhaustive
def test_an_openenv_environment_trains(play, monkeypatch):
    monkeypatch.setattr("sys.path", [*sys.path, str(pages.ROOT / ".openenv")])
    from openenv.core import Action, Environment, GenericEnvClient, Observation, State, create_fastapi_app

    class Add(Action):
        number: int

    class Total(Observation):
        total: int

    class Summing(Environment):
        SUPPORTS_CONCURRENT_SESSIONS = True
        state = State()

        def reset(self, seed=None, episode_id=None, **options):
            self.total = 0
            return Total(total=0)

        def step(self, action, timeout_s=None, **options):
            self.total += action.number
            return Total(total=self.total, reward=float(self.total >= 3))

    class Client:
        def __init__(self):
            clients.append(client := GenericEnvClient(base_url=f"http://127.0.0.1:{listener.getsockname()[1]}").sync())
            self.client = client.connect()

        def reset(self, **row):
            self.reward = 0.0
            return f" You have {self.client.reset().observation['total']}."

        def add(self, number: int) -> str:
            """Add.

            Args:
                number: It.
            """
            result = self.client.step({"number": number})
            self.reward = result.reward
            return str(result.observation["total"])

    def reached(environments, **columns):
        return [each.reward for each in environments]

    clients, app = [], create_fastapi_app(Summing, Add, Total, max_concurrent_envs=32)
    server = uvicorn.Server(uvicorn.Config(app, log_level="error", ws="websockets-sansio"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        try:
            wait_until(lambda: server.started)
            changes = {"train.steps": 20, "rl.group_size": 8, "train.global_batch": 4, "lora": None, "optim.lr": 0.01}
            output = play(changes, environment=Client, rewards=reached).output
        finally:
            for client in clients:
                client.close()
            server.should_exit = True
            thread.join()
    before, after = helpers.column(output, "reward", "valid")
    assert after > before + 0.4 and len(clients) == 32
