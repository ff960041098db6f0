"""Tools and environments as users write them, and all that can go wrong with a call."""

import asyncio
import signal
import sqlite3
import threading
import time
from itertools import count

import pytest

import treadle
from tests.support.servers import wait_until
from treadle.inference.episodes import columns, tools


def described(function):
    function.__name__, function.__annotations__ = "add", {"number": int}
    function.__doc__ = "Add.\n\nArgs:\n    number: It."
    return function


def answers(played):
    """The answers to calls, by the call's name and number, each with whether it counts as an error."""
    found = {}
    for episode in played:
        asked = {call["id"]: call["function"] for each in episode["messages"] for call in each.get("tool_calls", ())}
        for at, message in enumerate(episode["messages"]):
            if message["role"] != "assistant":
                call = asked.get(message.get("tool_call_id"), {"name": "malformed", "arguments": {}})
                found.setdefault(call["arguments"].get("number", call["name"]), set()).add(
                    (message["content"], at in episode["errors"])
                )
        assert episode["failed_calls"] == len(episode["errors"])
    return found


def test_each_kind_of_failure_is_answered_and_counted(episodes):
    @described
    def add(number):
        return ["x" * 150, "fine"][number - 1] if number else exit("no zero")

    assert answers(episodes(["rl.tool_characters=100"], tools=add, samples=24)) == {
        0: {("{'error': 'no zero'}", True)},
        1: {("x" * 100 + "\n[50 more characters were cut off.]", True)},
        2: {("fine", False)},
        "exec": {("{'error': 'Tool exec not found.'}", True)},
        "malformed": {("{'error': 'The tool call is malformed, and was not run.'}", True)},
    }


@pytest.mark.sampled(1)
@pytest.mark.parametrize("kind", ["busy", "asleep", "async"])
def test_a_tool_that_hangs_is_given_up_and_interrupted(kind, episodes):
    running, released = set(), threading.Event()

    def plain(number):
        running.add(me := threading.get_ident())
        try:
            while number == 1 and not released.wait(0 if kind == "busy" else 30):
                time.sleep(0.001)
        finally:
            running.discard(me)
        return number

    async def waiting(number):
        running.add(me := asyncio.current_task())
        try:
            return await asyncio.sleep(30 * (number == 1), number)
        finally:
            running.discard(me)

    found = answers(
        episodes(["rl.tool_seconds=1"], tools=described(waiting if kind == "async" else plain), max_turns=1)
    )
    assert found[1] == {("{'error': 'The tool gave no result in 1 seconds.'}", True)} and found[2] == {("2", False)}
    if kind == "asleep":
        released.set()
    wait_until(lambda: not running)


def test_a_slow_tool_holds_up_no_other_episode(episodes):
    """The first call returns only once every other episode has ended."""
    calls, ended = count(), threading.Semaphore(0)

    class Waiting:
        def reset(self):
            pass

        @described
        def add(self, number):
            return next(calls) or all(ended.acquire(timeout=20) for _ in range(11))

        def get_reward(self):
            ended.release()

    played = episodes(environment=Waiting)
    assert [each["content"] for episode in played for each in episode["messages"]].count("True") == 1
    assert sum(episode["turns"] == 3 for episode in played) > 1


def test_a_replys_async_calls_run_together_and_their_number_is_limited(episodes, monkeypatch):
    monkeypatch.setattr(tools, "MOST_CALLS", 2)
    running = {}

    class Together:
        def reset(self):
            running[self] = [0, 0]

        @described
        async def add(self, number):
            running[self][0] += 1
            await asyncio.sleep(0.2)
            running[self] = [running[self][0] - 1, max(running[self])]

    found = answers(episodes(environment=Together, max_turns=1, samples=40))
    assert max(most for _, most in running.values()) == 2
    assert ("{'error': 'A reply may make at most 2 calls.'}", True) in found[1] | found[2]


@pytest.mark.sampled(1)
@pytest.mark.parametrize("needs", ["database", "signal", "loop"])
def test_an_environment_that_needs_the_main_thread_plays_as_if_it_always_had_it(needs, episodes):
    database = sqlite3.connect(":memory:")
    asyncio.set_event_loop(loop := asyncio.new_event_loop())
    uses = {
        "database": lambda: database.execute("SELECT 1"),
        "signal": lambda: signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM)),
        "loop": lambda: asyncio.get_event_loop().run_until_complete(asyncio.sleep(0)),
    }

    class Counting:
        def reset(self):
            self.calls = 0

        @described
        def add(self, number):
            self.calls += 1
            try:
                uses[needs]()
            except Exception as error:
                return {"error": str(error)}
            return self.calls

    played = episodes(environment=Counting)
    assert played == episodes(["rl.tool_threads=false"], environment=Counting)
    assert min(text for number in range(3) for text, _ in answers(played)[number]) == "1"
    loop.close()
    asyncio.set_event_loop(None)


def test_a_metric_that_reads_an_environments_database_is_told_the_remedy(episodes):
    class Stored:
        def reset(self):
            self.database = sqlite3.connect(":memory:")

    def one(environments):
        return [each.database.execute("SELECT 1").fetchone()[0] for each in environments]

    with pytest.raises(treadle.TreadleError, match=r"Set rl\.tool_threads=false"):
        episodes(environment=Stored, metrics=one)
    assert episodes(["rl.tool_threads=false"], environment=Stored, metrics=one)[0]["scores"] == {"one": 1}


def test_trls_environments_are_chosen_by_row_pooled_and_given_to_metrics(episodes):
    made = []

    class Adding:
        def __init__(self):
            self.database = sqlite3.connect(":memory:")
            made.append(self)

        def reset(self, target, **row):
            assert row == {"prompt": "Go.", "context": "a secret that the model must find"}
            self.total = 0
            return f" Reach {target}."

        @described
        def add(self, number):
            (self.total,) = self.database.execute("SELECT ? + ?", [self.total, number]).fetchone()
            return self.total

        def get_reward(self):
            return self.total

    class Echo:
        total = None

        def reset(self, **row):
            return [{"type": "text", "text": " Echo."}]

        def step(self, message: str):
            """Echo.

            Args:
                message: It.
            """

    def total(environments):
        return [each.total for each in environments]

    rows = [
        {"prompt": "Go.", "environment": "adding", "Target": n, "context": "a secret that the model must find"}
        for n in range(5)
    ]
    rows.append({"prompt": "Go.", "environment": "echo"})
    played = episodes(["eval.micro_batch=4"], rows, 4, environment={"adding": Adding, "echo": Echo}, metrics=total)
    assert len(made) == 4 and all(each["scores"]["total"] == each["scores"]["environment"] for each in played)
    assert len({each["scores"]["total"] for each in played}) > 3
    openings = [(each["opening"]["prompt"], each["opening"]["tools"][0]["function"]["name"]) for each in played]
    assert openings[4] == ([{"role": "user", "content": "Go. Reach 1."}], "add")
    assert openings[-1] == ([{"role": "user", "content": "Go. Echo."}], "step")


def test_an_environment_that_answers_in_messages_says_when_it_is_done(episodes, inputs):
    played = episodes(
        rows=[{"target": 2}, {"target": 9}], environment=f"{inputs}/agents.py:Game", max_tokens=40, samples=3
    )
    assert [(each["turns"], each["cut_by"]) for each in played] == [(2, None)] * 3 + [(3, "max_turns")] * 3
    assert "<tool_call>" in str([reply["content"] for each in played for reply in each["messages"]])
    for each in played:
        assert each["opening"] == {"prompt": [{"role": "user", "content": "Speak."}]} and not each["calls"]
        assert each["scores"]["environment"] == sum(len(reply["content"]) % 2 for reply in each["messages"][::2])


@pytest.mark.parametrize(
    ("result", "message"),
    [("Again.", "must return"), ((None, 0, False), "gave no message"), (("a", float("nan"), True), "finite number")],
)
def test_a_wrong_result_of_step_names_the_row(result, message, episodes):
    class Broken:
        def reset(self):
            pass

        def step(self, message):
            return result

    with pytest.raises(treadle.TreadleError, match=f"rows.jsonl, line 1: The environment's step .*{message}"):
        episodes(environment=Broken)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "Go."}, "reset takes target, and the row has prompt"),
        ({"prompt": "Go.", "target": 1, "tools": [{"name": "wipe"}]}, "lists the tool wipe"),
        (
            {"prompt": [{"role": "user", "content": "Go."}, {"role": "assistant", "content": "I"}], "target": 1},
            "start of a reply",
        ),
    ],
)
def test_a_row_that_cannot_begin_an_episode_is_refused(row, message, episodes, inputs):
    with pytest.raises(treadle.InputError, match=f"line 1: .*{message}"):
        episodes(rows=[row], environment=f"{inputs}/agents.py:Counter")


def test_tools_that_leave_no_room_are_refused(episodes, inputs):
    with pytest.raises(treadle.InputError, match=r"Raise rl\.episode_tokens"):
        episodes(["rl.episode_tokens=20"], tools=f"{inputs}/agents.py:add")


def test_the_columns_that_code_reads():
    class Named:
        def reset(self, seed, level=1, **row):
            self.words = row["words"], row.get("hint")

    class PassedOn:
        def reset(self, seed, **row):
            print(**row)

    async def agent(task, client):
        return task["question"] == task.get("answer")

    assert columns.of_environment({"a": Named}) == ["environment", "hint", "level", "seed", "words"]
    assert columns.of_environment(PassedOn) == ["*", "seed"] and columns.of_environment(lambda: Named()) == ["*"]
    assert columns.of_agent(agent) == ["answer", "question"]
