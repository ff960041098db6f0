import json
import math
import signal

import pytest
from safetensors.torch import save_file

import treadle
from tests.support import helpers
from tests.support.helpers import write_jsonl

FP32 = ["train.precision=fp32", "train.device=cpu"]
SAMPLED = {"max_tokens": 8, "temperature": 0.9, "top_p": 0.9, "seed": 4}


def read(path):
    return [json.loads(line) for line in path.read_text("utf-8").splitlines()]


@pytest.fixture(scope="module")
def model(tiny_model):
    return treadle.load(tiny_model(), FP32)


def test_rows_come_back_in_order_with_a_greedy_reply(cli, tiny_model, model, chats, pairs, tmp_path):
    code, out, err = cli(
        "predict", tiny_model(), "--data", chats, "--out", tmp_path / "p.jsonl", "--max-tokens", 6, *FP32
    )
    expected = model.generate([pair["question"] for pair in pairs], max_tokens=6)
    assert code == 0 and not out and "48 of 48" in err and "were cut short" in err
    rows = read(tmp_path / "p.jsonl")
    assert f"{sum(not row.pop('prediction_ended') for row in rows)} replies were cut short" in err
    assert rows == [pair | {"prediction": text} for pair, text in zip(pairs, expected, strict=True)]


def turns(*texts):
    return [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)]


def test_every_kind_of_source(tiny_model, model, tmp_path):
    first, later = model.generate(["red wool", turns("a", "loom", "red wool")], max_tokens=6)
    ids, tokenizer = model.encode("red wool"), helpers.make_tokenizer()
    reply = tokenizer.encode("seven<|im_end|>")
    rows = {
        "question.jsonl": ([{"question": "red wool", "id": 7, "note": "\u2028\ud800"}], first),
        "alpaca.jsonl": ([{"instruction": "red wool", "output": ""}], first),
        "dolly.jsonl": ([{"instruction": "red", "context": "wool"}], model.generate(["red\n\nwool"], max_tokens=6)[0]),
        "answered.jsonl": ([{"messages": turns("a", "loom", "red wool", "seven")}], later),
        "open.jsonl": ([{"messages": turns("a", "loom", "red wool")}], later),
        "prompt.jsonl": ([{"prompt": turns("a", "loom", "red wool")}], later),
        "text.jsonl": ([{"text": "red wool"}], first),
        "tokens.jsonl": ([{"input_ids": ids + reply, "labels": [-100] * len(ids) + reply}], first),
        "ids.jsonl": ([{"input_ids": ids}], first),
    }
    for name, (stored, expected) in rows.items():
        out = treadle.predict(
            tiny_model(), write_jsonl(tmp_path / name, stored), tmp_path / f"out-{name}", FP32, max_tokens=6
        )
        assert read(out) == [stored[0] | {"prediction": expected, "prediction_ended": False}], name
    (tmp_path / "sheet.csv").write_bytes("\ufeffPrompt;\r\n\r\nID;Question\r\n1;red wool\r\n;\r\n".encode())
    (tmp_path / "lines.txt").write_bytes(b"red wool\r\n\r\nred wool")
    treadle.tokenize(
        treadle.Recipe.load("finetune", {"model.path": tiny_model(), "data.train": tmp_path / "ids.jsonl"}),
        str(tmp_path / "m"),
    )
    for name, fields in [
        ("sheet.csv", [{"ID": "1", "Question": "red wool"}]),
        ("lines.txt", [{"text": "red wool"}] * 2),
        ("m", [{"input_ids": ids}]),
    ]:
        out = treadle.predict(tiny_model(), tmp_path / name, tmp_path / f"out-{name}.jsonl", FP32, max_tokens=6)
        assert read(out) == [each | {"prediction": first, "prediction_ended": False} for each in fields], name


def test_samples_are_the_same_on_two_ranks_and_in_any_batch(tiny_model, model, chats, pairs, jobs, tmp_path):
    expected = model.generate([pair["question"] for pair in pairs], **SAMPLED)
    alone = treadle.predict(tiny_model(), chats, tmp_path / "one.jsonl", [*FP32, "train.micro_batch=1"], **SAMPLED)
    two = treadle.predict(tiny_model(), chats, tmp_path / "two.jsonl", FP32, nproc=2, **SAMPLED)
    assert [row["prediction"] for row in read(alone)] == expected and two.read_bytes() == alone.read_bytes()


def test_it_resumes_after_a_kill(cli, tiny_model, pairs, tmp_path):
    data, out = write_jsonl(tmp_path / "rows.jsonl", pairs * 2), tmp_path / "metrics.jsonl"
    command = "predict", tiny_model(), "--data", data, "--max-tokens", 12, "--temperature", 1, *FP32
    process = helpers.start_command(*command, "--out", out, "train.micro_batch=1")
    helpers.wait_for_steps(tmp_path, 3, process.is_alive)
    process.kill()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    out.write_bytes(out.read_bytes()[:-5])
    done = out.read_bytes().count(b"\n")
    assert f"Resuming after row {done}." in cli(*command, "--out", out)[2] and 0 < done < 96
    cli(*command, "--out", tmp_path / "whole.jsonl")
    assert out.read_bytes() == (tmp_path / "whole.jsonl").read_bytes()
    assert "already has all 96" in cli(*command, "--out", out)[2]


def test_nothing_is_lost(cli, tiny_model, pairs, tmp_path):
    data, out = write_jsonl(tmp_path / "rows.jsonl", pairs[:3]), tmp_path / "out.jsonl"

    def predict(*more, model="llama", data=data, out=out):
        return cli("predict", tiny_model(model), "--data", data, "--out", out, "--max-tokens", 2, *more)[::2]

    assert predict()[0] == 0
    mine = write_jsonl(tmp_path / "mine.jsonl", pairs[:1])
    before = helpers.snapshot(tmp_path)
    for (code, err), message in [
        (predict("--temperature", 1), "--overwrite"),
        (predict("train.precision=fp16"), "--overwrite"),
        (predict("--raw"), "--raw is for rows of plain text"),
        (predict(data=tmp_path, out=tmp_path / "new.jsonl"), "part of --data"),
        (predict(model="qwen2"), "--overwrite"),
        (predict(data=mine), "--overwrite"),
        (predict(out=mine), "--overwrite"),
        (predict("--overwrite", out=data), "part of --data"),
        (predict(data=out, out=tmp_path / "new.jsonl"), "out.jsonl, line 1: the row has a prediction"),
        (predict(out=tmp_path / "new.csv"), "new.jsonl"),
        (predict("--top-p", 0), "--top-p"),
        (predict("optim.lr=1"), "has no effect"),
    ]:
        assert code == 2 and message in err
    assert helpers.snapshot(tmp_path) == before
    out.write_text("".join(out.read_text().splitlines(keepends=True)[1:]))
    assert "line 1 has been changed" in predict()[1]
    assert predict("--overwrite")[0] == 0 and helpers.snapshot(tmp_path) == before


def test_a_missing_number_is_written_as_null(tiny_model, tmp_path):
    data = write_jsonl(tmp_path / "rows.jsonl", [{"question": "red", "score": float("nan")}])
    assert read(treadle.predict(tiny_model(), data, tmp_path / "out.jsonl", max_tokens=1))[0]["score"] is None


def test_a_prompt_that_fills_the_context_is_named_and_kept(cli, tiny_model, tmp_path):
    data = write_jsonl(tmp_path / "rows.jsonl", [{"question": "red"}, {"question": "布 " * 900}, {"question": "red"}])
    code, _, err = cli("predict", tiny_model(), "--data", data, "--out", tmp_path / "out.jsonl", "--max-tokens", 2)
    assert (
        code == 0
        and "Some prompts fill" in err
        and "1 row, of which the first is" in err
        and "rows.jsonl, line 2" in err
    )
    assert [row["prediction"] is None for row in read(tmp_path / "out.jsonl")] == [False, True, False]


def test_old_predictions_stay_until_there_are_new_ones(cli, tiny_model, pairs, tmp_path):
    data, out = write_jsonl(tmp_path / "rows.jsonl", pairs[:3]), tmp_path / "out.jsonl"
    before = treadle.predict(tiny_model(), data, out, max_tokens=2).read_bytes()
    broken = helpers.save_tiny_model("llama", tmp_path / "broken")
    save_file({name: each * math.nan for name, each in helpers.weights(broken).items()}, broken / "model.safetensors")
    command = "--data", data, "--out", out, "--max-tokens", 2
    code, _, err = cli("predict", broken, *command, "--overwrite")
    assert code == 1 and "not finite" in err and out.read_bytes() == before
    assert "already has all 3" in cli("predict", tiny_model(), *command)[2]
    assert cli("predict", tiny_model("qwen2"), *command, "--overwrite")[0] == 0
    assert len(read(out)) == 3 and out.read_bytes() != before


def test_predictions_on_a_4_bit_base_are_not_taken_for_those_on_the_float_one(finetune, pairs, tmp_path):
    run = finetune({"model.load_in_4bit": True, "train.steps": 1}).output
    files = write_jsonl(tmp_path / "rows.jsonl", pairs[:1]), tmp_path / "out.jsonl"
    treadle.predict(run, *files, max_tokens=1)
    with pytest.raises(treadle.InputError, match="was made with another model, data or settings"):
        treadle.predict(run, *files, ["model.load_in_4bit=false"], max_tokens=1)
