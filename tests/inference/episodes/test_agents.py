"""Agents that talk to the model through the real OpenAI client."""

import asyncio
import runpy

import openai
import pytest

import treadle

HELLO = [{"role": "user", "content": "Hello."}]


def test_an_agent_gets_the_replies_that_the_same_tools_would(episodes, inputs):
    code = runpy.run_path(str(inputs / "agents.py"))
    rows = [{"prompt": "Go.", "target": 2, "tools": [code["TOOL"]]}]

    class Adding(code["Counter"]):
        add, get_reward = code["Counter"].add, code["Counter"].get_reward

        def reset(self, target):
            super().reset(target)

    by_agent, by_tools = (
        episodes(rows=rows, agent=code["agent"], samples=40),
        episodes(rows=rows, environment=Adding, samples=40),
    )
    sound = [pair for pair in zip(by_agent, by_tools, strict=True) if not pair[1]["errors"] and not pair[1]["cut_by"]]
    assert max(theirs["turns"] for _, theirs in sound) > 1
    for mine, theirs in sound:
        assert mine["messages"] == [{k: v for k, v in each.items() if k != "name"} for each in theirs["messages"]]
        assert mine["is_one_chat"] and mine["scores"]["agent"] == theirs["scores"]["environment"]


def test_streams_stop_strings_and_a_restarted_chat(episodes):
    async def agent(row, client):
        chunks = await client.chat.completions.create(model="gpt", messages=HELLO, stream=True, stop="a", temperature=0)
        said = "".join([chunk.choices[0].delta.content or "" async for chunk in chunks])
        short = await client.chat.completions.create(
            model="gpt", messages=[{"role": "user", "content": "Bye."}], max_tokens=1
        )
        return float("a" not in said and short.usage.completion_tokens == 1)

    played = episodes(agent=agent)
    assert {(each["scores"]["agent"], each["turns"], each["is_one_chat"]) for each in played} == {(1, 2, False)}
    assert len({each["messages"][0]["content"] for each in played}) > 1


def test_an_agent_that_fails_at_the_limit_of_turns_gets_0(episodes):
    async def agent(row, client):
        while True:
            await client.chat.completions.create(model="any", messages=HELLO)

    assert {(each["turns"], each["cut_by"], each["scores"]["agent"]) for each in episodes(agent=agent, samples=2)} == {
        (3, "max_turns", 0)
    }


def test_the_endpoint_takes_only_the_key_of_a_running_episode(episodes):
    async def agent(row, client):
        assert client.base_url.host == "127.0.0.1"
        with pytest.raises(openai.AuthenticationError):
            await client.with_options(api_key="guess").chat.completions.create(model="any", messages=HELLO)
        await client.chat.completions.create(model="any", messages=HELLO)

    assert [each["turns"] for each in episodes(agent=agent, samples=2)] == [1, 1]


async def shaped(row, client):
    await client.chat.completions.create(model="any", messages=HELLO, response_format={"type": "json_object"})


async def stuck(row, client):
    await asyncio.sleep(30)


async def stubborn(row, client):
    while True:
        await asyncio.gather(client.chat.completions.create(model="any", messages=HELLO, n=2), return_exceptions=True)


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("agent", "message"),
    [(shaped, "response_format is not supported"), (stuck, "no result in 2 s"), (stubborn, "refused 100 times")],
)
def test_an_agent_that_cannot_finish_names_its_row(agent, message, episodes):
    with pytest.raises(treadle.TreadleError, match=f"(?s)line 1: The agent {agent.__name__}.*{message}"):
        episodes(["rl.reward_seconds=2"] * (agent is stuck), agent=agent, samples=2)
