"""Rewards: functions as they are written for TRL, reward models, and every way in which one can fail."""

import asyncio
import signal
import time

import pytest
import torch
from transformers import AutoModelForSequenceClassification

import treadle
from tests.support import helpers
from tests.support.helpers import arguments, column, rollouts

FAULTS = {
    "raise ValueError('a cause')": "ValueError: a cause",
    "raise SystemExit": "SystemExit",
    "scores[0] = float('nan')": "gave nan",
    "raise asyncio.CancelledError": "CancelledError",
    "scores.pop()": "a number or None for each reply",
    "{sleep}(60)": "gave no result in 1 s",
}
FAULTY = """
import asyncio, time
{kind} mine(completion_ids, question, trainer_state, **columns):
    scores = [ids[0] % 3 for ids in completion_ids]
    if trainer_state.global_step == 1 and {question!r} in question:
        {fault}
    return scores
"""


@pytest.mark.parametrize("kind", ["def", "async def"])
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.sampled(2)
def test_a_failure_is_named_with_its_row_after_a_checkpoint(fault, kind, cli, rewarding, pairs, tmp_path):
    def run(fault, output="run"):
        fault = fault.format(sleep="time.sleep" if kind == "def" else "await asyncio.sleep")
        (tmp_path / "mine.py").write_text(FAULTY.format(kind=kind, question=pairs[4]["question"], fault=fault))
        changes = {"rl.rewards": f"{tmp_path}/mine.py:mine", "rl.reward_seconds": 1, "data.shuffle": False}
        return cli("grpo", *arguments(rewarding | changes | {"output": tmp_path / output, "data.split": [1, 0, 0]}))

    code, _, err = run(fault)
    assert code == 1 and "chats.jsonl, line 5: The reward mine" in err and FAULTS[fault] in err, err
    assert "Step 1 is saved" in err and "asyncio/" not in err
    assert "Resuming after step 1" in run("pass")[1]
    if "nan" in fault:
        run("pass", "whole")
        assert helpers.curve(tmp_path / "run") == helpers.curve(tmp_path / "whole")


def test_a_failure_on_one_rank_ends_all_with_a_checkpoint(rewarding, jobs, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import os\nmine = lambda prompts: [1 / (1 - int(os.environ['RANK']))] * len(prompts)"
    )
    changes = {
        "rl.rewards": f"{tmp_path}/mine.py:mine",
        "rl.group_size": 40,
        "rl.max_tokens": 1,
        "eval.at_start": False,
    }
    with pytest.raises(treadle.TreadleError, match=r"(?s)line \d+: The reward.*ZeroDivisionError.*Step 0 is saved"):
        jobs[2].train(helpers.recipe("grpo", rewarding, changes))


def test_a_hang_is_ended_through_a_bare_except(grpo):
    def stubborn(completions):
        for _ in completions:
            try:  # noqa: SIM105
                time.sleep(60)
            except:  # noqa: E722
                pass
        return [0] * len(completions)

    changes = {"rl.rewards": [], "rl.reward_seconds": 0.1, "rl.group_size": 2, "eval.at_start": False}
    with pytest.raises(treadle.TreadleError, match=r"stubborn .* gave no result"):
        grpo(changes, rewards=stubborn)


def test_functions_written_for_trl_run_unchanged(grpo, tmp_path):
    from trl.rewards import get_soft_overlong_punishment, think_format_reward

    turns = [{"role": "system", "content": "the loom"}, {"role": "user", "content": "<b>wool</b>"}]
    rows = [{"prompt": turns, "Level": number % 2 or None, "tests": {"b": [number], "a": 1}} for number in range(3)]
    first, second, seen = asyncio.Event(), asyncio.Event(), []

    def reward(prompts, completions, completion_ids, **kwargs):
        signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))  # as math-verify does; only the main thread can
        seen.append((prompts[0], completions[0][0]["role"], kwargs["tests"][0], kwargs["trainer_state"].max_steps))
        kwargs["log_metric"]("calls", len(seen))
        kwargs["log_extra"]("length", list(map(len, completion_ids)))
        return [level and 0.5 for level in kwargs["Level"]]

    async def waits(completions, **kwargs):
        first.set()
        await second.wait()  # so the two overlap, and on one loop in every step
        second.clear()
        return torch.ones(len(completions))

    class Answers:
        async def __call__(self, completions, **kwargs):
            await first.wait()
            first.clear()
            second.set()
            return [None] * len(completions)

    functions = [reward, waits, Answers(), think_format_reward, get_soft_overlong_punishment(6, 2)]
    changes = {"rl.rewards": [], "data.train": [], "data.split": [1, 0, 0], "data.shuffle": False}
    output = grpo(changes | {"rl.reward_seconds": 20}, train_data=rows, rewards=functions).output
    assert seen == [(turns, "assistant", {"b": [0], "a": 1}, 3)] * 3 and column(output, "calls") == [1, 2, 3]
    line, samples = helpers.metrics(output)[0], rollouts(output, 1)
    assert (line["rewards/reward"], line["waits"], line["Answers"], line["think_format_reward"]) == (0.5, 1, None, 0)
    for row in samples:
        assert row["scores"]["reward"] == 1 + 0.5 * (row["group"] == 1) - 0.5 * (row["logged"]["length"] == 5)
    assert "<b>wool" not in (page := (output / "report.html").read_text()) and "&lt;b&gt;wool" in page


def test_a_rewards_file_can_use_a_pool_of_processes(grpo, tmp_path):
    (tmp_path / "pooled.py").write_text(
        "from concurrent.futures import ProcessPoolExecutor\n"
        "def size(ids): return len(ids)\n"
        "def sizes(completion_ids, log_metric, trainer_state):\n"
        "    log_metric('share', trainer_state.global_step / trainer_state.max_steps)\n"
        "    with ProcessPoolExecutor(1) as pool: return list(pool.map(size, completion_ids))"
    )
    changes = {"rl.rewards": [], "train.steps": 1, "eval.metrics": f"{tmp_path}/pooled.py:sizes", "eval.max_tokens": 2}
    output = grpo(changes, rewards=["contains", f"{tmp_path}/pooled.py:sizes"]).output
    assert column(output, "sizes") == column(output, "reply_tokens") and column(output, "greedy_sizes", "valid") == [
        2,
        2,
    ]


QUESTION = [{"role": "system", "content": "the loom"}, {"role": "user", "content": "wool?"}]
TEMPLATED = "<|im_start|>user\nwool?<|im_end|>\n<|im_start|>assistant\n"


@pytest.mark.parametrize(
    ("row", "prompt", "is_listed"),
    [
        ({"question": "red?", "prompt": QUESTION}, "<|im_start|>system\nthe loom<|im_end|>\n" + TEMPLATED, True),
        ({"prompt": "wool?", "messages": [*QUESTION, {"role": "assistant", "content": "5"}]}, TEMPLATED, False),
        ({"prompt": "wool?", "completion": "5", "text": "red"}, TEMPLATED, False),
        ({"prompt": TEMPLATED + "the"}, TEMPLATED + "the", False),
    ],
)
def test_rows_as_they_are_made_for_trl(row, prompt, is_listed, grpo, rewarding):
    def kinds(completions, references):
        assert set(references) == {"4"}
        return [isinstance(each, list) for each in completions]

    changes = {"rl.rewards": [], "data.train": [], "data.split": [1, 0, 0], "train.steps": 1}
    output = grpo(changes, train_data=[row | {"answer": 4}], rewards=kinds).output
    assert (column(output, "kinds"), rollouts(output)[0]["place"]) == ([is_listed], "train_data.jsonl, line 1")
    (example,) = treadle.inspect(treadle.Recipe.load(output / "recipe.yaml"))["examples"]
    assert helpers.make_tokenizer().decode(example["input_ids"]) == prompt


@pytest.mark.sampled(1)
@pytest.mark.parametrize("pad", [None, 0])
def test_a_reward_model(pad, grpo, rewarding, tiny_model, tmp_path):
    config = helpers.tiny_config("qwen2", num_labels=1, pad_token_id=pad, max_position_embeddings=32)
    (judge := AutoModelForSequenceClassification.from_config(config).eval()).save_pretrained(tmp_path / "judge")
    (tokenizer := helpers.make_tokenizer()).save_pretrained(tmp_path / "judge")
    changes, found = {"rl.rewards": str(tmp_path / "judge")}, set()
    for row in rollouts(grpo(changes).output):
        ids = tokenizer(row["prompt"] + row["reply"], return_tensors="pt")["input_ids"]  # joined, as TRL does
        found.add(fits := ids.shape[1] <= 32)
        assert row["scores"]["judge"] == (pytest.approx(judge(ids).logits.item(), abs=1e-5) if fits else None)
    assert True in found
    parts = treadle.plan(helpers.recipe("grpo", rewarding, changes))["memory_bytes_by_part"]
    assert parts["reward models"] == 4 * judge.num_parameters()
    AutoModelForSequenceClassification.from_config(config).save_pretrained(tmp_path / "judge")
    with pytest.raises(treadle.InputError, match=r"rl\.rewards no longer has the same contents"):
        grpo(changes | {"train.steps": 4})
    with pytest.raises(treadle.InputError, match="is no reward model"):
        grpo({"rl.rewards": str(tiny_model())}, restart=True)
