"""A run in episodes is the same anywhere, at any lag, and resumes from the middle of an episode."""

import signal

import pytest

import treadle
from tests.support import helpers
from tests.support.helpers import arguments, column, rollouts
from tests.support.servers import wait_until
from treadle.checkpoint.shards import newest_checkpoint
from treadle.distributed.ranks import Ranks
from treadle.inference.sampler import Sampler
from treadle.methods.rl.policy_gradient import PolicyGradient

CODE = {
    "tools": {"rl.tools": "add", "rl.rewards": "turns"},
    "environment": {"rl.environment": "Counter"},
    "game": {"rl.environment": "Game"},
    "agent": {"rl.agent": "agent"},
}


@pytest.fixture
def code(caller, inputs):
    return lambda kind: {key: f"{inputs}/agents.py:{name}" for key, name in CODE[kind].items()}


def assert_same_episodes_and_updates(output, expected):
    assert rollouts(output) == rollouts(expected)
    helpers.assert_same_run(output, expected, 1e-4)
    ours, theirs = (helpers.weights(each / "final") for each in (output, expected))
    assert all((ours[key] - theirs[key]).norm() <= 1e-3 * theirs[key].norm() for key in theirs)


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("kind", "changes", "layout"),
    [
        ("environment", {"rl.updates": 2, "rl.refill": True, "rl.loss": "gspo"}, {"parallel.backend": "fsdp"}),
        ("tools", {"rl.lag": 0}, {"parallel.backend": "ddp"}),
        ("agent", {"rl.lag": 2, "rl.kl": 0.1, "rl.loss": "cispo"}, {"train.micro_batch": 1}),
        ("game", {"rl.updates": 2, "train.global_batch": 1}, {"parallel.zero_stage": 3}),
        ("tools", {"rl.lag": 1}, {"parallel.backend": "ddp"}),
        ("environment", {"rl.lag": 1}, {"parallel.zero_stage": 3}),
    ],
    ids=str,
)
def test_the_same_episodes_and_updates_on_one_rank_and_two(kind, changes, layout, code, play, playing, jobs, inputs):
    common = code(kind) | changes | {"train.steps": 5, "eval.metrics": f"{inputs}/agents.py:turns"}
    expected = play(common).output
    assert max(column(expected, "grad_norm")) > 0.01 and max(column(expected, "episode_turns")) > 1.2
    recipe = helpers.recipe("grpo", playing, common | layout | {"output": expected.with_name("two")})
    output = jobs[2].train(recipe).output
    assert_same_episodes_and_updates(output, expected)
    name = "greedy_turns" if kind == "tools" else "turns"
    assert column(output, name, "valid") == column(expected, name, "valid")


@pytest.mark.sampled(1)
@pytest.mark.parametrize("lag", [0, 1])
def test_a_run_that_is_killed_within_an_episode_ends_as_an_unbroken_one(lag, code, play, playing, cli, tmp_path):
    marker, run = tmp_path / "hang", tmp_path / "run"
    (tmp_path / "hook.py").write_text(
        "import os, pathlib, time\n"
        "def hook(run):\n"
        f"    os.environ['TREADLE_TEST_HANGS_AFTER'] = {str(marker)!r}\n"
        "    if run.step == 3:\n"
        f"        pathlib.Path({str(marker)!r}).touch()\n"
    )
    common = code("tools") | {"rl.lag": lag, "train.steps": 5 + lag, "checkpoint.every": 1}
    process = helpers.start_command("grpo", *arguments(playing | common | {"hooks": f"{tmp_path}/hook.py:hook"}))
    wait_until(marker.with_suffix(".reached").exists)
    process.kill()
    process.join()
    state = newest_checkpoint(run / "checkpoints", Ranks()).state
    assert process.exitcode == -signal.SIGKILL and (step := state["progress"]["step"]) in (2, 3)
    assert list(state["method"].get("pending", {"steps": {}})["steps"]) == [str(step + 1)] * lag

    assert cli("grpo", *arguments(playing | common))[0] == 0

    assert_same_episodes_and_updates(run, play(common | {"output": tmp_path / "unbroken"}).output)


def test_with_a_lag_a_step_is_sampled_by_earlier_weights(code, play, tmp_path):
    """A run that never learns gives the samples of the first weights, and a lag of 2 gives them for longer."""
    common = code("environment") | {"train.steps": 5, "optim.lr": 0.05, "data.split": [1, 0, 0], "lora": None}
    runs = {"still": {"optim.lr": 1e-12}, "fresh": {}, "late": {"rl.lag": 2}}
    still, fresh, late = (
        [rollouts(output, step) for step in range(1, 6)]
        for output in (play(common | own | {"output": tmp_path / name}).output for name, own in runs.items())
    )
    assert [mine == first for mine, first in zip(fresh, still, strict=True)] == [True, False, False, False, False]
    assert [mine == first for mine, first in zip(late, still, strict=True)] == [True, True, True, False, False]


@pytest.mark.parametrize("kind", CODE)
@pytest.mark.sampled(2)
def test_the_targets_are_exactly_the_sampled_tokens_in_the_context_that_they_had(kind, code, play, monkeypatch):
    sampled, trained = [], []

    def take(sampler, own, *rest, take=Sampler.take):
        if reply := take(sampler, own, *rest):
            sampled.extend((*own.request.prompt, *reply.ids[:at]) for at in range(1, len(reply.ids) + 1))
        return reply

    def loss(objective, model, batch, loss=PolicyGradient.__call__):
        for at, target in zip(batch.target_index.tolist(), batch.target_ids.tolist(), strict=True):
            trained.append((*batch.input_ids[at - batch.position_ids[at] : at + 1].tolist(), target))
        return loss(objective, model, batch)

    monkeypatch.setattr(Sampler, "take", take)
    monkeypatch.setattr(PolicyGradient, "__call__", loss)
    output = play(code(kind) | {"rl.kl": 0.1, "data.split": [1, 0, 0], "train.steps": 2}).output
    assert sorted(trained) == sorted(sampled) and len(sampled) == column(output, "tokens")[-1]
    assert max(row["episode"]["turns"] for row in rollouts(output)) > 2


def test_a_turn_computes_only_its_new_tokens_and_the_cache_does_not_pile_up(code, play, caller, monkeypatch):
    ended, reused, slots = set(), [], []

    def take(sampler, own, delta, *rest, take=Sampler.take):
        prompt = own.request.prompt
        if not own.ids and (earlier := [len(ids) for ids in ended if tuple(prompt[: len(ids)]) == ids]):
            reused.append(delta.cached_tokens >= max(earlier) - 1)
        if reply := take(sampler, own, delta, *rest):
            ended.add((*prompt, *reply.ids))
            slots.append(sampler.engine._scheduler.slots / max(map(len, ended)))
        return reply

    monkeypatch.setattr(Sampler, "take", take)
    rows = helpers.write_jsonl(caller.with_name("long-games.jsonl"), [{"target": 12}, {"target": 13}, {"target": 14}])
    play(
        code("game")
        | {"data.train": rows, "data.split": [1, 0, 0], "train.steps": 1, "rl.max_turns": 14, "rl.max_tokens": 30}
    )
    assert len(reused) > 30 and all(reused) and slots[-1] < 4 * 12


def test_refilling_replaces_whole_groups_and_leaves_the_reported_reward_alone(code, play, tmp_path):
    def one_in_eight(completion_ids):
        return [float(sum(ids) % 8 == 0) for ids in completion_ids]

    common = {"rl.tools": code("tools")["rl.tools"], "train.steps": 1, "train.global_batch": 8}
    plain = play(common, rewards=one_in_eight).output
    refilled = play(common | {"rl.refill": True, "output": tmp_path / "refilled"}, rewards=one_in_eight).output
    (before,), (after,) = helpers.metrics(plain), helpers.metrics(refilled)
    rows = rollouts(refilled)
    assert rows[:32] == rollouts(plain) and (after["reward"], after["no_signal_share"]) == (
        before["reward"],
        before["no_signal_share"],
    )
    groups = [rows[first : first + 4] for first in range(0, len(rows), 4)]
    useful = [group for group in groups if len({row["scores"]["reward"] for row in group}) > 1]
    assert (
        len(useful) == 8 * (1 - before["no_signal_share"]) + after["refilled_groups"] <= 8 and after["refilled_groups"]
    )
    assert any(sum(row["scores"]["reward"] for row in group) == 1 for group in useful)
    assert all(row["advantage"] for group in useful for row in group)


def test_episodes_that_are_cut_off_count_in_the_reward_and_may_be_left_out_of_training(code, play, tmp_path):
    common = code("environment") | {"rl.max_turns": 2, "train.steps": 1, "train.global_batch": 6}
    scored, dropped = play(common).output, play(common | {"rl.cut_off": "drop", "output": tmp_path / "drop"}).output
    assert {row["episode"]["cut_by"] for row in rollouts(scored)} == {None, "max_turns", "max_tokens"}
    assert any(row["advantage"] for row in rollouts(scored) if not row["ended"])
    assert {row["ended"] for row in rollouts(dropped) if row["advantage"]} == {True}
    assert column(scored, "reward") == column(dropped, "reward")


def test_a_failing_environment_names_its_row_and_the_run_resumes_once_it_is_mended(play, inputs, tmp_path):
    code = (inputs / "agents.py").read_text()
    (file := tmp_path / "mine.py").write_text(code)
    common = {"rl.environment": f"{file}:Counter", "rl.lag": 1, "train.steps": 5, "data.shuffle": False}
    common |= {"data.split": [1, 0, 0]}
    expected = play(common | {"output": tmp_path / "unbroken"}).output
    file.write_text(
        code.replace("self.total, self.target = 0", "assert row['prompt'] != 'Task 10.'; self.total, self.target = 0")
    )
    with pytest.raises(treadle.TreadleError, match=r"(?s)line 11: The environment's reset failed.*Step 2 is saved"):
        play(common)
    file.write_text(code)
    with pytest.raises(treadle.InputError, match=r"rl\.environment"):
        play({key: value for key, value in common.items() if key != "rl.environment"})
    assert_same_episodes_and_updates(play(common).output, expected)


def test_a_step_in_which_no_episode_has_room_makes_no_update(play, tmp_path, capsys):
    class Wordy:
        def reset(self, words):
            return "wool " * words

        def get_reward(self):
            return 0

    rows = helpers.write_jsonl(tmp_path / "rows.jsonl", [{"words": 2000}, {"words": 1}])
    changes = {"data.train": rows, "data.split": [1, 0, 0], "data.shuffle": False, "train.global_batch": 1}
    assert list(map(bool, column(play(changes, environment=Wordy).output, "episode_turns"))) == [False, True, False]
    assert "line 1: the opening fills" in capsys.readouterr().err


def test_an_agent_that_forgets_to_return_its_reward_stops_the_run(play):
    async def agent(row, client):
        await client.chat.completions.create(model="any", messages=[{"role": "user", "content": "Hello."}])

    with pytest.raises(treadle.TreadleError, match="The agent gave None as the reward of every episode of step 1"):
        play(agent=agent)


def test_nothing_of_this_machine_is_published_with_the_model_which_remembers_its_episodes(code, play, cli, inputs):
    final = play(code("tools") | code("environment") | {"rl.tools": [], "train.steps": 1}).output / "final"
    published = "".join(file.read_text() for file in (final / "README.md", final / "treadle.json"))
    assert "Counter" in published and str(inputs) not in published
    assert (
        "To play them here too, add --environment"
        in cli(
            "predict", final, "--data", inputs / "tasks.jsonl", "--out", final.with_name("out.jsonl"), "--max-tokens", 1
        )[2]
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rl.rewards": "contains"}, "rl.max_turns has no effect without"),
        ({"rl.agent": "agent", "rl.tools": "add"}, "an agent calls its own tools"),
        ({"rl.agent": "add"}, "must be an async function"),
        ({"rl.tools": "turns", "rl.rewards": "turns"}, "turns can't be described to the model"),
        ({"rl.tools": "add"}, "No reward"),
        ({"rl.environment": "add"}, "If it is a tool, name it in rl.tools"),
        ({"rl.environment": "Counter", "rl.clip_high": 0.1}, "rl.clip_high has no effect without rl.updates"),
        ({"rl.tools": "add", "rl.environment": "Counter"}, "two tools are called add"),
        ({"rl.environment": "TOOL"}, "must be a class"),
        ({"rl.environment": "Counter", "rl.loss": "cispo", "rl.clip_low": 0.1}, "no lower limit"),
        ({"rl.environment": "Counter", "rl.engine": "http://me:key@127.0.0.1"}, "no name or password"),
    ],
    ids=str,
)
def test_mistakes_are_refused_before_weights_load(changes, message, play, inputs, monkeypatch):
    monkeypatch.setattr("treadle.training.starting_model.build", None)
    names = ("agent", "add", "turns", "Counter", "TOOL")
    with pytest.raises(treadle.InputError, match=message):
        play({key: f"{inputs}/agents.py:{value}" if value in names else value for key, value in changes.items()})


@pytest.mark.parametrize("name", ["smollm2", "lfm2"], ids=["no tools", "tools without calls"])
def test_a_template_that_cannot_write_an_episode_is_refused(name, code, play):
    from tests.data.templates import FOLDER

    with pytest.raises(treadle.InputError, match=r"leaves out its tools.*builtin:chatml"):
        play(code("tools") | {"tokenizer.chat_template": FOLDER / f"{name}.jinja"})
