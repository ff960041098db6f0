"""Scores are of a reply as a person would read it: its answer apart from its reasoning, and its calls as calls."""

import json

import pytest

import treadle
from tests.data.templates import TOOLS, chat, tokenizer_for
from tests.support import helpers
from tests.support.helpers import write_jsonl
from tests.support.parrot import save_parrot

FP32 = ["train.precision=fp32"]
QUESTION = chat("How many threads?")
ANALYSIS = "<|channel|>analysis<|message|>Count 8 threads.<|end|><|start|>assistant"


@pytest.fixture
def parrot(tmp_path):
    def save(template, says, **template_args):
        tokenizer = tokenizer_for(template)
        tokenizer.add_tokens([token for token in tokenizer.get_added_vocab() if "|" in token], special_tokens=True)
        return save_parrot(tmp_path / "parrot", tokenizer, QUESTION, says, **template_args)

    return save


@pytest.fixture
def rows(tmp_path):
    return lambda *rows: write_jsonl(tmp_path / "rows.jsonl", [{"prompt": QUESTION} | row for row in rows])


def predicted(model, data, **options):
    out = treadle.predict(model, data, data.with_name("out.jsonl"), FP32, overwrite=True, **options)
    (row,) = map(json.loads, out.read_text().splitlines())
    return {name: value for name, value in row.items() if name.startswith("prediction")}


def test_reasoning_that_never_ends_is_no_answer(parrot, rows):
    model, data = parrot("qwen3_5_think", "Is it 7? No.\n</think>\n\n9<|im_end|>"), rows({"answer": "7"})
    score = treadle.evaluate(model, data, FP32, metrics=["final_number", "contains"], max_tokens=8)
    assert (score.metrics["final_number"], score.metrics["contains"], score.truncated_share) == (0, 0, 1)
    cut = {"prediction": "", "prediction_ended": False, "prediction_reasoning": "Is it 7?"}
    assert predicted(model, data, max_tokens=8) == cut
    whole = {"prediction": "9", "prediction_ended": True, "prediction_reasoning": "Is it 7? No."}
    assert predicted(model, data) == whole


@pytest.mark.parametrize("analysis", ["", ANALYSIS], ids=["answer alone", "after its analysis"])
def test_gpt_oss_reaches_its_answer_here_and_in_the_export(analysis, parrot, rows, tmp_path):
    model = parrot("gptoss", f"{analysis}<|channel|>final<|message|>7<|return|>")
    score = treadle.evaluate(model, rows({"answer": "7"}), FP32, metrics="exact_match")
    assert (score.metrics["exact_match"], score.truncated_share) == (1, 0)
    out = treadle.export_model(model, "hf", tmp_path / "export")
    stops = json.loads((out / "generation_config.json").read_text())["eos_token_id"]
    stops = treadle.load(out).saved.tokenizer.convert_ids_to_tokens(stops)
    assert "<|return|>" in stops and "<|call|>" in stops and "<|end|>" not in stops


def test_any_of_several_answers_is_right(parrot, rows):
    data = rows({"ground_truth": ["seven", "7"]}, {"ground_truth": ["eight", "8"]})
    score = treadle.evaluate(parrot("qwen2_5", "7<|im_end|>"), data, FP32, metrics=["exact_match", "contains"])
    assert (score.metrics["exact_match"], score.metrics["contains"]) == (0.5, 0.5)


def calls(*items):
    return [{"type": "function", "function": {"name": "weigh", "arguments": {"item": item}}} for item in items]


def test_calls_are_compared_as_calls_and_users_metrics_get_them(parrot, rows):
    written = [f"<tool_call>\n{json.dumps(call['function'])}\n</tool_call>" for call in calls("wool", "silk")]
    model, seen = parrot("qwen2_5", "\n".join(written) + "<|im_end|>", tools=TOOLS), []

    def note(completions, tool_calls):
        seen.extend(zip(completions, tool_calls, strict=True))
        return [0] * len(completions)

    def wanting(*items):
        return {"completion": [{"role": "assistant", "tool_calls": calls(*items)}], "tools": TOOLS}

    for wanted, right in [(["silk", "wool"], 1), (["silk"], 0), (["wool", "flax"], 0)]:
        score = treadle.evaluate(model, rows(wanting(*wanted)), FP32, metrics=["json_match", "tool_calls", note])
        assert (score.metrics["json_match"], score.metrics["tool_calls"]) == (right, right), wanted
    ((message,), made) = seen[0]
    assert message["tool_calls"] == made == calls("wool", "silk")
    assert predicted(model, rows(wanting("wool")))["prediction_tool_calls"] == calls("wool", "silk")


def test_making_no_call_is_right_only_in_a_reply_that_ends(parrot, rows):
    model, data = parrot("qwen2_5", "Let me see now<|im_end|>"), rows({"completion": "No need."})
    scores = [treadle.evaluate(model, data, FP32, metrics="tool_calls", max_tokens=most) for most in (2, 40)]
    assert [score.metrics["tool_calls"] for score in scores] == [0, 1]


@pytest.mark.parametrize(
    ("row", "metrics", "message"),
    [
        ({"text": "Fine wool", "label": "good"}, (), "columns: {prompt: text, completion: label}"),
        ({"text": "Fine wool", "label": "good"}, "exact_match", r"its fields \(text, label\)"),
        ({"prompt": "Dye?", "chosen": "a", "rejected": "b"}, (), "columns: {completion: chosen}"),
        ({"prompt": "Dye?", "chosen": "a", "rejected": "b"}, "exact_match", "columns: {completion: chosen}"),
    ],
)
def test_eval_says_how_to_name_a_reply_that_it_cannot_find(row, metrics, message, parrot, tmp_path):
    with pytest.raises(treadle.InputError, match=message):
        treadle.evaluate(parrot("qwen2_5", "7<|im_end|>"), write_jsonl(tmp_path / "a.jsonl", [row]), metrics=metrics)


def test_earlier_calls_reach_users_metrics_in_the_prompts(parrot, tmp_path):
    turns = [*QUESTION, {"role": "assistant", "tool_calls": calls("wool")}, {"role": "tool", "content": "2"}]
    data, seen = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": turns, "tools": TOOLS}]), []

    def note(prompts):
        seen.extend(prompts)
        return [0]

    treadle.evaluate(parrot("qwen2_5", "7<|im_end|>"), data, FP32, metrics=note, max_tokens=1)
    assert seen[0][1]["tool_calls"] == calls("wool")


@pytest.mark.exhaustive
def test_the_default_length_rises_to_fit_the_references(parrot, rows, tmp_path):
    reference = "warp and weft. " * 19 + "Done."  # 290 tokens, as each byte is one
    model, data = parrot("qwen2_5", reference + "<|im_end|>"), rows({"answer": reference})
    score = treadle.evaluate(model, data, FP32, metrics="exact_match")
    assert (score.metrics["exact_match"], score.truncated_share) == (1, 0)
    assert predicted(model, data) == {"prediction": reference, "prediction_ended": True}

    settings = {"model.path": model, "data.train": data, "data.valid": data, "train.steps": 1, "optim.lr": 1e-9}
    settings |= helpers.QUICK | {"output": tmp_path / "run", "eval.at_start": False}
    rl = treadle.train(treadle.Recipe.load("grpo", settings | {"rl.rewards": "exact_match", "rl.group_size": 2}))
    assert helpers.column(rl.output, "reward") == [1]
    data = write_jsonl(tmp_path / "sft.jsonl", [{"messages": chat(QUESTION[0]["content"], reference)}])
    settings |= {"data.train": data, "data.valid": data, "eval.metrics": "exact_match", "output": tmp_path / "sft"}
    assert treadle.train(treadle.Recipe.load("finetune", settings)).metrics[-1]["exact_match"] == 1


def test_short_references_leave_the_usual_length(parrot, rows):
    model = parrot("qwen2_5", "x" * 300 + "<|im_end|>")
    assert predicted(model, rows({"answer": "7"})) == {"prediction": "x" * 256, "prediction_ended": False}
