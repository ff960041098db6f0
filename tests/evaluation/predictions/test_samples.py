"""Several scored samples for each row, and the way from them to the next training run."""

import json

import pytest

import treadle
from tests.data.templates import TOOLS, chat, tokenizer_for
from tests.support import helpers
from tests.support.helpers import write_jsonl
from tests.support.parrot import save_parrot

FP32 = ["train.precision=fp32", "train.device=cpu"]


def read(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def length(contents):
    return list(map(len, contents))


def test_samples_are_scored_and_resume_exactly(tiny_model, pairs, tmp_path):
    data, out, asked = write_jsonl(tmp_path / "rows.jsonl", pairs[:6]), tmp_path / "out.jsonl", []
    data.chmod(0o600)

    def size(contents):
        asked.extend(contents)
        return length(contents)

    def predict(out=out, **options):
        return treadle.predict(tiny_model(), data, out, FP32, max_tokens=4, **{"samples": 3, "metrics": size} | options)

    whole, rows = predict().read_bytes(), read(out)
    assert not out.stat().st_mode & 0o077 and [row["answer"] for row in rows] == [pair["answer"] for pair in pairs[:6]]
    for samples in (row["prediction_samples"] for row in rows):
        assert len({each["prediction"] for each in samples}) == 3
        assert all(each["prediction_scores"] == {"size": len(each["prediction"])} for each in samples)
    single = read(predict(tmp_path / "one.jsonl", samples=1, temperature=1))
    assert [row["prediction"] for row in single] == [row["prediction_samples"][0]["prediction"] for row in rows]
    out.write_bytes(b"".join(whole.splitlines(keepends=True)[:5])[:-9])
    asked.clear()
    assert predict().read_bytes() == whole and len(asked) == 2 * 3
    for options, message in [
        ({"samples": 4}, "another model, data or settings"),
        ({"metrics": "contains"}, "another model, data or settings"),
        ({"temperature": 0}, "would be the same"),
        ({"samples": 0}, "--samples must be"),
    ]:
        with pytest.raises(treadle.InputError, match=message):
            predict(**options)
    write_jsonl(data, [pairs[0] | {"prediction_scores": 1}])
    with pytest.raises(treadle.InputError, match="has a prediction_scores already"):
        predict(tmp_path / "new.jsonl")


@pytest.mark.exhaustive
def test_two_ranks_write_the_same_file(tiny_model, chats, jobs, tmp_path):
    options = {"max_tokens": 4, "samples": 3, "metrics": ["contains", lambda contents: list(map(len, contents))]}
    one, two = (treadle.predict(tiny_model(), chats, tmp_path / f"{n}.jsonl", FP32, nproc=n, **options) for n in (1, 2))
    assert one.read_bytes() == two.read_bytes()


def test_the_selected_rows_train_on_the_very_prompts_that_were_answered(tiny_model, finetuning, tmp_path):
    rows = [
        {"instruction": "red", "input": "wool and thread", "output": "the reference"},
        {"messages": chat("a", "loom", "red wool", "the reference")},
        {"question": "seven", "system": "weaves", "answer": "the reference"},
        {"prompt": chat("under", "the")},
        {"prompt": "<|im_start|>user\nthe red loom<|im_end|>\n<|im_start|>assistant\n"},
    ]
    data, settings = write_jsonl(tmp_path / "rows.jsonl", rows), [*FP32, "data.system=a thread"]
    options = {"samples": 8, "metrics": length, "choices": "red,shuttles", "temperature": 50}
    samples = treadle.predict(tiny_model(), data, tmp_path / "samples.jsonl", settings, **options)
    prompts = [
        "system\na thread", "user\nred\n\nwool and thread", "assistant\n",
        "system\na thread", "user\na", "assistant\nloom", "user\nred wool", "assistant\n",
        "system\nweaves", "user\nseven", "assistant\n",
        "system\na thread", "user\nunder", "assistant\nthe",
        "user\nthe red loom", "assistant\n",
    ]  # fmt: skip
    ends = {2, 7, 10, 13, 15}
    wanted = "".join(f"<|im_start|>{turn}" + ("|" if at in ends else "<|im_end|>\n") for at, turn in enumerate(prompts))
    for command, mode in (("finetune", "best"), ("dpo", "pairs")):
        out = treadle.select(samples, tmp_path / f"{mode}.jsonl", **{mode: True}).out
        changes = {"data.train": str(out), "data.split": [100, 0, 0], "output": str(tmp_path / mode), "train.steps": 1}
        recipe = helpers.recipe(command, finetuning, changes)
        examples = [each.get("chosen", each) for each in treadle.inspect(recipe, examples=5)["examples"]]
        assert "".join(text_of(each, False).removesuffix("\n") + "|" for each in examples) in (
            wanted,
            wanted.replace("\n|", "|"),
        )
        assert {text_of(each, True) for each in examples} == {"shuttles<|im_end|>"}
        assert helpers.metrics(treadle.train(recipe).output)[-1]["step"] == 1
    comparison = treadle.compare([tiny_model(), tmp_path / "best"], data, settings, metrics=length, max_tokens=2)
    assert comparison.seen_rows >= 4 and not comparison.scores[0].seen_rows


def text_of(example, is_target):
    pairs = zip(example["input_ids"], example["is_target"], strict=True)
    return helpers.make_tokenizer().decode([token for token, flag in pairs if flag == is_target])


def test_reasoning_tools_and_template_arguments_reach_the_training_data(tmp_path):
    tokenizer, question, name = tokenizer_for("qwen3"), chat("How many?"), TOOLS[0]["function"]["name"]
    says = f'<think>\nLook.\n</think>\n\n<tool_call>\n{{"name": "{name}", "arguments": {{}}}}\n</tool_call><|im_end|>'
    model = save_parrot(tmp_path / "parrot", tokenizer, question, says, tools=TOOLS)
    data = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": question, "tools": TOOLS}])
    settings = [*FP32, "tokenizer.template_args={enable_thinking: true}"]
    samples = treadle.predict(model, data, tmp_path / "samples.jsonl", settings, metrics=lambda ended: ended)
    out = treadle.select(samples, tmp_path / "best.jsonl", best=True).out
    assert read(out)[0]["chat_template_kwargs"] == {"enable_thinking": True}
    recipe = treadle.Recipe.load("finetune", {"model.path": model, "data.train": out, "data.split": [100, 0, 0]})
    text = tokenizer.decode(treadle.inspect(recipe)["examples"][0]["input_ids"])
    prompt = tokenizer.apply_chat_template(question, tools=TOOLS, add_generation_prompt=True, tokenize=False)
    assert text.rstrip() == prompt + says


@pytest.mark.exhaustive
def test_a_judges_scores_are_called_model_labelled_wherever_they_go(cli, tiny_model, pairs, tmp_path):
    model = helpers.save_tiny_model("llama", tmp_path / "judge", max_position_embeddings=2048)
    (file := tmp_path / "kind.yaml").write_text(
        json.dumps({"model": str(model), "rubric": "Is it kind?", "scale": [1, 5]})
    )
    data, out = write_jsonl(tmp_path / "rows.jsonl", pairs[:2]), tmp_path / "samples.jsonl"
    options = "--data", data, "--samples", 2, "--choices", "a,b", "--metric", f"judge:{file}"
    code, _, err = cli("predict", tiny_model(), *options, "--out", out)
    assert code == 0 and read(out)[0]["prediction_model_labelled"] == ["kind"], err
    assert "already has all 2" in cli("predict", tiny_model(), *options, "--out", out)[2]
    assert (
        "by kind (model-labelled)" in cli("select", out, "--best", "--min-score", 0, "--out", tmp_path / "b.jsonl")[1]
    )
    printed = cli("eval", tiny_model(), tiny_model("qwen2"), *options, "--out", tmp_path / "page.html")[1]
    assert "kind (model-labelled)" in printed and "kind (model-labelled)" in (tmp_path / "page.html").read_text()
