"""Episodes outside training: `eval`, `predict`, `select`, the report, and which rows are held out."""

import json
import shutil
from itertools import pairwise
from statistics import fmean

import pytest
from playwright.sync_api import sync_playwright

import treadle
from tests.support import helpers
from tests.support.helpers import rollouts

SCRIPT = "</div><script>window.ran=1</script><img src=x onerror='window.ran=1'>"


def lines(file):
    return [json.loads(line) for line in file.read_bytes().splitlines()]


def test_eval_gives_the_score_of_predicts_episodes_on_any_number_of_ranks(cli, caller, inputs, jobs, tmp_path):
    options = ["--data", inputs / "tasks.jsonl", "--environment", f"{inputs}/agents.py:Counter", "--samples", 3]
    options += ["--max-tokens", 5, "--max-turns", 3, "--metric", f"{inputs}/agents.py:turns", "train.precision=fp32"]
    one = tmp_path / "one.jsonl"
    code, out, _ = cli("eval", caller, *options, "--json")
    assert code == 0 and cli("predict", caller, *options, "--out", one)[0] == 0
    samples, score = [each for row in lines(one) for each in row["prediction_samples"]], json.loads(out)
    for name in ("environment", "turns"):
        assert score["metrics"][name] == pytest.approx(fmean(each["prediction_scores"][name] for each in samples))
    assert score["episode_calls"] == pytest.approx(fmean(each["prediction_episode"]["calls"] for each in samples))

    (two := tmp_path / "two.jsonl").write_bytes(b"".join(one.read_bytes().splitlines(keepends=True)[:5]))
    shutil.copy(tmp_path / ".one.jsonl.treadle", tmp_path / ".two.jsonl.treadle")
    assert jobs[2].call(helpers.run_command, list(map(str, ["predict", caller, *options, "--out", two])), {}) == [0, 0]
    assert lines(two) == lines(one)
    assert (
        "another model, data or settings" in cli("predict", caller, *options, "--out", one, "rl.tool_characters=200")[2]
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--max-turns", 2], "rl.max_turns is for episodes"),
        (["--tools", "agents.py:add"], "Nothing would score these episodes"),
        (["--tools", "agents.py:add", "--stop", "a"], "keep a reply from calling tools"),
        (["--tools", "agents.py:absent"], "has no absent"),
        (["--agent", "agents.py:agent", "rl.tool_seconds=3"], "rl.tool_seconds has no effect"),
    ],
)
def test_options_that_would_have_no_effect_are_refused(options, message, cli, caller, inputs, monkeypatch):
    monkeypatch.chdir(inputs)
    code, _, err = cli("eval", caller, "--data", "tasks.jsonl", *options)
    assert code == 2 and message in err


def test_a_row_that_is_a_whole_trace_is_played_from_its_question(caller, inputs, tmp_path):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "add", "arguments": {"number": 1}}}]}
    turns = [
        {"role": "user", "content": "Go."},
        call,
        {"role": "tool", "content": "6"},
        {"role": "assistant", "content": "6"},
    ]
    data = helpers.write_jsonl(tmp_path / "trace.jsonl", [{"messages": turns}])
    treadle.evaluate(
        caller, data, tools=f"{inputs}/agents.py:add", metrics="contains", max_tokens=3, out=tmp_path / "out.jsonl"
    )
    assert lines(tmp_path / "out.jsonl")[0]["prediction_episode"]["opening"]["prompt"] == turns[:1]


def test_select_makes_traces_that_teach_the_good_calls_alone(play, playing, inputs, tmp_path):
    def total(completions):
        return [sum(int(each["content"]) for each in turns if each["content"].isdecimal()) for turns in completions]

    run = play({"rl.tools": f"{inputs}/agents.py:add", "rl.group_size": 16, "rl.max_tokens": 8}, rewards=total).output
    treadle.select(run, best := tmp_path / "best.jsonl", best=True)
    treadle.select(run, pairs := tmp_path / "pairs.jsonl", pairs=True)

    def has_a_sound_reply(episode):
        messages, errors = episode["messages"], set(episode["errors"])
        starts = [at for at, each in enumerate(messages) if each["role"] == "assistant"]
        sound = [messages[at] for at, stop in pairwise([*starts, len(messages)]) if errors.isdisjoint(range(at, stop))]
        return any(each["content"] or "tool_calls" in each for each in sound)

    usable = [each for each in rollouts(run) if each["ended"] and has_a_sound_reply(each["episode"])]
    assert len(lines(best)) > 3
    for row in lines(best):
        own = [each for each in usable if each["prompt"] == row["prompt"][0]["content"]]
        assert total([row["completion"]]) == [max(each["scores"]["reward"] for each in own)] and row["tools"]
    plain = {key: value for key, value in playing.items() if not key.startswith("rl.")} | {"output": tmp_path / "next"}
    shown = treadle.inspect(helpers.recipe("finetune", plain, {"data.train": best}), examples=9)
    tokenizer = treadle.load(playing["model.path"]).saved.tokenizer
    seen, learnt = (
        "".join(
            tokenizer.decode(
                [
                    id
                    for id, is_target in zip(each["input_ids"], each["is_target"], strict=True)
                    if is_target or not only_targets
                ]
            )
            for each in shown["examples"]
        )
        for only_targets in (False, True)
    )
    assert (
        "error" in seen
        and '"number": 1' in learnt
        and not any(text in learnt for text in ("error", "exec", '"number": 0'))
    )
    assert treadle.train(helpers.recipe("dpo", plain, {"data.train": pairs, "train.steps": 1})).finished


@pytest.mark.exhaustive
def test_the_report_shows_episodes_turn_by_turn_as_text(play):
    def add(number: int):
        """Add.

        Args:
            number: It.
        """
        return SCRIPT if 1 / number else ""

    run = play(tools=add, rewards=lambda completions: list(map(len, completions))).output
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto((run / "report.html").as_uri())
        episodes = [row["episode"] for row in rollouts(run, 3)]
        assert page.locator(".rollouts .episode li").count() == sum(len(each["messages"]) for each in episodes)
        assert page.locator(".rollouts .episode .failed").count() == sum(len(each["errors"]) for each in episodes) > 0
        text = page.inner_text("body")
        assert SCRIPT in text and 'add({"number": 1})' in text and page.evaluate("window.ran") is None
        assert all(f"{title} in an episode" in text for title in ("Turns", "Tool calls", "Failed calls"))


def as_trace(task, copy):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "add", "arguments": {"number": copy}}}]}
    turns = [{"role": "user", "content": task["prompt"]}, call, {"role": "tool", "content": "1"}]
    return {"messages": [*turns, {"role": "assistant", "content": "Done."}], "target": task["target"]}


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("wordings", "targets", "as_row", "changes"),
    [
        (12, 1, as_trace, {}),
        (12, 4, lambda task, copy: task | {"note": copy}, {}),
        (1, 4, lambda task, copy: task | {"id": copy}, {"rl.columns": "*"}),
        (12, 4, lambda task, copy: task | {"level": 1}, {"rl.columns": ["target", "level"]}),
    ],
    ids=["traces", "unread column", "few tasks", "stated columns"],
)
def test_a_rows_identity_is_its_prompt_with_the_columns_that_are_read(
    wordings, targets, as_row, changes, play, inputs, tmp_path
):
    """Each task is there many times, and twelve wordings are enough to pass for the questions themselves."""
    tasks = [
        {"prompt": f"Task {wording}.", "target": target} for wording in range(wordings) for target in range(targets)
    ]
    copies = 96 // len(tasks)
    data = helpers.write_jsonl(
        tmp_path / "rows.jsonl", [as_row(task, copy) for task in tasks for copy in range(copies)]
    )
    environment, trained = f"{inputs}/agents.py:Counter", tmp_path / "run"
    changes = changes | {"data.train": data, "rl.environment": environment, "rl.group_size": 2, "rl.max_turns": 1}
    play(changes | {"train.steps": 1, "train.global_batch": 96, "rl.max_tokens": 1, "data.split": [75, 25, 0]})

    def task_of(row):
        return row["episode"]["opening"]["prompt"][0]["content"]

    held_out = {task_of(row) for row in json.loads((trained / "replies/valid-00000000.json").read_text())["rows"]}
    in_training = set(map(task_of, rollouts(trained)))
    assert not held_out & in_training and len(held_out | in_training) == len(tasks)
    shared_wordings = {task.partition(".")[0] for task in held_out} & {task.partition(".")[0] for task in in_training}
    assert bool(shared_wordings) == (targets > 1)
    score = treadle.evaluate(trained, data, environment=environment, max_turns=1, max_tokens=1)
    assert score.seen_rows == copies * len(in_training)
