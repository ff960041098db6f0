"""Task metrics, on their own and in `treadle eval`."""

import json
import re

import numpy as np
import pytest

import treadle
from tests.support.helpers import write_jsonl
from treadle.data.chat.replies import ReplyReader
from treadle.evaluation.built_in import BUILT_IN

FP32 = ["train.precision=fp32", "train.device=cpu"]
MINE = """
def length(completions, **columns):
    print(completions)
    return [len(text) for text in completions]

def raises(id, **columns):
    return [1 / (each - 3) for each in id]

def nan(id):
    return [float("nan") if each == 3 else 1 for each in id]

def words(id):
    return ["1" if each == 3 else 1 for each in id]

def short(completions):
    return [1.0]

def unknown(completions, level):
    return level
"""


@pytest.mark.parametrize(
    ("name", "reply", "reference", "score"),
    [
        ("exact_match", " red  wool\n", "red wool", 1),
        ("exact_match", "<think>blue?</think>\nred", "red", 1),
        ("exact_match", "Red", "red", 0),
        ("contains", "It is red wool.", "red wool", 1),
        ("contains", "red", "red wool", 0),
        ("contains", "", "red", 0),
        ("final_number", "So 48+24 makes 72.", "48/2 = <<48/2=24>>24\n#### 72", 1),
        ("final_number", "72, or rather 73", "72", 0),
        ("final_number", "It costs $1,200.00.", "1200", 1),
        ("final_number", "Either 1,2", "2", 1),
        ("final_number", "He has -$5", "-5", 1),
        ("final_number", "10-5", "-5", 0),
        ("final_number", "\N{MINUS SIGN}3", "-3", 1),
        ("final_number", r"\boxed{\frac{3}{4}}", "0.75", 1),
        ("final_number", r"\frac{-1}{2}", "-0.5", 1),
        ("final_number", r"\frac{1.5}{3}", "0.5", 1),
        ("final_number", r"-\$1,\!200", "-1200", 1),
        ("final_number", r"9\,500 \text{ m}^2", "9500", 1),
        ("final_number", "1200,5", "5", 0),
        ("final_number", "1/4", "3/4", 0),
        ("final_number", "about .5", "0.50", 1),
        ("final_number", "12345678901234567891", "12345678901234567890", 0),
        ("final_number", "9" * 5000 + "e999999999", "1", 0),
        ("final_number", "none", "0", 0),
        ("json_match", 'Here:\n```json\n{"b": [1.0], "a": null}\n```', '{"a": null, "b": [1]}', 1),
        ("json_match", '{"a": true}', '{"a": 1}', 0),
        ("json_match", '{"outer": {"a": 1}', '{"a": 1}', 0),
        ("json_match", "[2, 1]", "[1, 2]", 0),
        ("json_match", "null", "null", 1),
        ("json_match", "[" * 100_000, "[]", 0),
    ],
    ids=lambda value: str(value)[:20],
)
def test_the_built_in_ones(name, reply, reference, score):
    assert BUILT_IN[name].objection(reference) is None
    content = ReplyReader(hidden=re.compile("</s>")).read(reply).content
    assert BUILT_IN[name].agrees(content, reference) == score


@pytest.fixture
def mine(tmp_path):
    (tmp_path / "mine.py").write_text(MINE)
    return tmp_path / "mine.py"


def test_the_command_gives_means_and_standard_errors(cli, tiny_model, pairs, mine, tmp_path):
    replies = treadle.load(tiny_model(), FP32).generate([pair["question"] for pair in pairs[:10]], max_tokens=5)
    rows = [
        pair | ({"answer": reply} if number < 3 else {})
        for number, (pair, reply) in enumerate(zip(pairs, replies, strict=False))
    ]
    command = "eval", tiny_model(), "--data", write_jsonl(tmp_path / "rows.jsonl", rows), *FP32
    judged = *command, "--metric", "exact_match", "--metric", f"{mine}:length", "--max-tokens", 5
    found, lengths = json.loads(cli(*judged, "--json")[1]), np.array([len(reply) for reply in replies])
    assert found.pop("metrics") == pytest.approx({"exact_match": 0.3, "length": lengths.mean()})
    errors = {"exact_match": (0.3 * 0.7 / 9) ** 0.5, "length": lengths.std(ddof=1) / 10**0.5}
    assert found.pop("standard_errors") == pytest.approx(errors)
    assert (found.pop("reply_tokens"), found.pop("truncated_share")) == (5, 1)
    assert found == json.loads(cli(*command, "--json")[1])
    assert "exact_match      0.3000 ± 0.1528" in cli(*judged)[1]


def test_a_metric_is_called_as_trl_calls_a_reward(tiny_model, tmp_path):
    calls, chat = [], [{"role": "user", "content": "wool"}]

    async def seen(prompts, completions, completion_ids, Level, **others):
        calls.append((prompts, completions, completion_ids, Level, others["references"]))
        return [None, 2.5]

    rows = [{"prompt": "wool", "answer": 12, "Level": 1}, {"prompt": chat}]
    score = treadle.evaluate(tiny_model(), write_jsonl(tmp_path / "rows.jsonl", rows), FP32, metrics=seen, max_tokens=3)
    ((prompts, (text, turns), ids, levels, references),) = calls
    assert (prompts, levels, references) == (["wool", chat], [1, None], ["12", ""])
    assert turns == [{"role": "assistant", "content": text}] and ids[0] == ids[1] and len(ids[0]) == 3
    assert (score.metrics, score.standard_errors, score.target_tokens) == ({"seen": 2.5}, {"seen": None}, 0)


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("metric", "code", "messages"),
    [
        ("MINE:raises", 1, ["rows.jsonl, line 4: The metric raises failed", 'mine.py", line 7', "ZeroDivisionError"]),
        ("MINE:nan", 1, ["rows.jsonl, line 4", "gave nan"]),
        ("MINE:words", 1, ["rows.jsonl, line 4", "gave '1'"]),
        ("MINE:short", 1, ["rows.jsonl, line 1, or one of the 5", "for each reply"]),
        ("MINE:unknown", 2, ["takes level, which no row has"]),
        ("final_number", 2, ["rows.jsonl, line 5: final_number has nothing to compare with", "has no number"]),
        ("exact_match", 2, ["rows.jsonl, line 6", "has no reply"]),
        ("json_match", 2, ["rows.jsonl, line 5", "has no JSON"]),
        ("accuracy", 2, ["no metric accuracy", "exact_match"]),
    ],
)
def test_a_failure_names_its_row(metric, code, messages, cli, tiny_model, mine, tmp_path):
    rows = [{"question": "red", "answer": answer, "id": id} for id, answer in enumerate([1, 2, 3, 4, "five", ""])]
    data, metric = write_jsonl(tmp_path / "rows.jsonl", rows), metric.replace("MINE", str(mine))
    found, _, err = cli("eval", tiny_model(), "--data", data, "--metric", metric, "--max-tokens", 2)
    assert found == code and all(message in err for message in messages), err


@pytest.mark.parametrize(
    "words",
    [
        [],
        ["--data=x", "--tasks=y"],
        ["--data=x", "--limit=0"],
        ["--data=x", "--max-tokens=3"],
        ["--tasks=y", "--metric=z"],
    ],
)
def test_no_flag_is_ignored(words, cli, tiny_model):
    code, _, err = cli("eval", tiny_model(), *words)
    assert code == 2 and "--" in err
