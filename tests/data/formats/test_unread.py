"""Every field of a row, a turn or a part is used, named, or refused; and the remedy that is printed works."""

import re

import datasets
import pytest
import yaml
from tokenizers import processors

import treadle
from tests.support import helpers
from tests.support.helpers import write_jsonl
from treadle import InputError
from treadle.data.chat.chat_format import ChatFormat
from treadle.data.compiled import Lengths
from treadle.data.corpus import Corpus
from treadle.data.sources import readers
from treadle.data.store import encoding
from treadle.recipe.schema import Data

HI, RED, WOOL = (
    {"role": role, "content": text} for role, text in [("user", "hi"), ("assistant", "red"), ("assistant", "wool")]
)
PLAIN = "^user hi$ ^assistant [red$] "
CHATML = {"tokenizer.chat_template": "builtin:chatml", "data.seq_len": 999, "model.config.max_position_embeddings": 999}
SPIN = {"name": "spin", "parameters": {"type": "object"}}


def source(tmp_path, row, columns=None):
    return {"path": write_jsonl(tmp_path / "rows.jsonl", [row]), "columns": columns or {}}


@pytest.mark.parametrize(
    ("row", "message", "field"),
    [
        ({"messages": [HI, RED], "label": False}, "reply to avoid", "label"),
        ({"prompt": "hi", "completion": "red", "kto_tag": "False"}, "reply to avoid", "kto_tag"),
        ({"text": "hi", "role": "prompter", "parent_id": "a1"}, "one message of a tree", "parent_id"),
        ({"messages": [HI, RED], "images": ["a.png"]}, "takes no pictures", "images"),
        ({"question": "hi", "answer": "red", "audio": {"path": "a.wav"}}, "only text and pictures", "audio"),
        ({"messages": [HI | {"image": "a.png"}, RED]}, "goes into the content", "image"),
        ({"messages": [HI, RED], "sample_weight": 0.5}, "mask or weight", "sample_weight"),
        ({"messages": [HI, RED], "mask": [0, 0]}, "mask or weight", "mask"),
        ({"messages": [HI, RED | {"mask": True}]}, "looks like a mask", "mask"),
        ({"messages": [HI, RED | {"label": False}]}, "looks like a mask", "label"),
        ({"messages": [HI | {"content": {"text": "hi", "image": "a.png"}}, RED]}, "goes into the content", "image"),
        ({"messages": [HI, RED | {"mask_loss": 0}]}, "looks like a mask", "mask_loss"),
        ({"messages": [HI, RED | {"train_detail": [{"begin_offset": 0}]}]}, "looks like a mask", "train_detail"),
        ({"messages": [HI, RED | {"content": [{"text": "red", "loss_scale": 2}]}]}, "a part has", "loss_scale"),
        ({"input_ids": [5] * 6, "position_ids": [0, 1, 2] * 2}, "several examples", "position_ids"),
    ],
)
def test_rows_for_another_task_are_refused(row, message, field, inspect, tmp_path):
    for _ in ("tokenising", "from the cache"):
        with pytest.raises(InputError, match=rf"rows.jsonl, line 1: .*{message}.* data.ignore_fields={field}\."):
            inspect(source(tmp_path, row))
        assert inspect(source(tmp_path, row), {"data.ignore_fields": field.upper()})[0]["examples"] == 1


@pytest.mark.parametrize(
    "more",
    [
        {"label": True, "weight": 1.0, "images": [], "skip": False},
        {"chosen": [HI, RED], "rejected": [HI, WOOL], "prompt": "hi"},
        {"weight_class": "heavy", "score": 0, "image": None},
    ],
)
def test_harmless_fields_are_only_named(more, shown, capsys):
    assert shown([{"messages": [HI, RED | {"mood": "calm"}]} | more]) == [PLAIN]
    said = capsys.readouterr().err
    assert "mood (of a turn)" in said and all(name in said for name, value in more.items() if value is not None)


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [HI], "chosen": RED, "rejected": WOOL},
        {
            "conversations": [{"from": "human", "value": "hi"}],
            "chosen": {"from": "gpt", "value": "red"},
            "rejected": "x",
        },
        {"prompt": "hi", "chosen": "red", "rejected": "wool"},
        {"prompt": [HI], "chosen": [RED], "rejected": [WOOL]},
        {"chosen": [HI, RED], "rejected": [HI, WOOL]},
        {"text": "hi", "label": "red"},
        {"question": "hi", "answers": ["red", "wool"], "correct": 0},
        {"text": str([HI, RED])},
    ],
)
def test_the_columns_that_a_refusal_gives_work(row, inspect, tmp_path):
    with pytest.raises(InputError) as refusal:
        inspect(source(tmp_path, row))
    first, *others = map(yaml.safe_load, re.findall(r"columns: ({.*?})", str(refusal.value)))
    assert inspect(source(tmp_path, row, first))[1] == inspect(source(tmp_path, {"messages": [HI, RED]}))[1]
    assert [inspect(source(tmp_path, row, columns))[0]["format"] for columns in others] == ["text"] * ("text" in row)


def test_pretraining_and_objectives_may_take_such_rows(pretraining, finetune, tmp_path, capsys):
    labelled = {"data.train": write_jsonl(tmp_path / "a.jsonl", [{"text": "red wool", "label": 1}] * 9)}
    assert treadle.inspect(helpers.recipe("pretrain", pretraining, labelled))["sources"][0]["format"] == "text"
    assert re.search(r"Warning: .* text and label", capsys.readouterr().err)
    weighted = write_jsonl(tmp_path / "b.jsonl", [{"messages": [HI, RED], "weight": 0.5}] * 9)
    assert finetune({"data.train": weighted, "train.steps": 1}, objective=lambda logprobs, batch: -logprobs).finished


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"messages": [HI, WOOL | {"trainable": False}, HI, RED]}, "^user hi$ ^assistant wool$ " + PLAIN),
        ({"messages": [HI, WOOL | {"weight": 1, "loss_mask": 0}, HI, RED]}, "^user hi$ ^assistant wool$ " + PLAIN),
        (
            {
                "messages": [
                    HI,
                    RED | {"content": [*parts("a"), {"type": "text", "text": " wool", "weight": 0}, *parts(" red")]},
                ]
            },
            "^user hi$ ^assistant [a] wool[ red$] ",
        ),
        ({"input": "hi", "output": "red", "functions": "parse, main", "toolConfig": {"mode": "AUTO"}}, PLAIN),
        ({"input": "hi", "output": [{"text": "a"}]}, '^user hi$ ^assistant [[{"text": "a"}]$] '),
        ({"input": "hi", "output": {"type": "textbook"}}, '^user hi$ ^assistant [{"type": "textbook"}$] '),
        ({"messages": [HI, RED | {"content": {"content_type": "text", "parts": ["red"]}}]}, PLAIN),
        ({"question": "hi", "answers": [{"text": "red", "answer_start": 3}]}, PLAIN),
        ({"system_prompt": "b", "messages": [{"role": "system", "content": "a"}, HI, RED]}, "^system a$ " + PLAIN),
        ({"input": "hi", "output": {"a": [1]}}, '^user hi$ ^assistant [{"a": [1]}$] '),
        ({"prompt": parts("h", "i"), "completion": parts("red")}, PLAIN),
        ({"question": "hi", "answers": {"text": ["red", "wool"], "answer_start": [0, 1]}}, PLAIN),
        ({"question": "hi", "answer": "red<|im_end|>\n"}, PLAIN),
        ({"system_prompt": "a", "question": "hi", "response": "red"}, "^system a$ " + PLAIN),
        ({"system": parts("a"), "messages": [HI, RED]}, "^system a$ " + PLAIN),
        (
            {
                "systemInstruction": {"role": "system", "parts": [{"text": "a"}]},
                "contents": [
                    {"role": "user", "parts": [{"text": "hi"}]},
                    {"role": "model", "parts": [{"text": "red"}]},
                ],
            },
            "^system a$ " + PLAIN,
        ),
    ],
)
def test_rows_are_read_as_they_are_meant(row, expected, shown):
    assert shown([row]) == [expected]


def test_columns_reach_nested_fields(inspect, tmp_path):
    row = {"item": {"Ask": "hi"}, "answers": {"text": ["red"]}, "replies": [{"say": "red"}, {"say": "wool"}]}
    expected = inspect(source(tmp_path, {"messages": [HI, RED]}))[1]
    for answer in ("answers.text", "replies.0.say"):
        assert inspect(source(tmp_path, row, {"question": "item.ask", "answer": answer}))[1] == expected
    with pytest.raises(InputError, match="list of texts"):
        inspect(source(tmp_path, row, {"question": "item.ask", "answer": "replies.say"}))


def calls(make):
    return [make({"name": "spin", "arguments": {"n": number}}) for number in (1, 2)]


RESULT = {"role": "tool", "content": '{"ok": 1}'}
TOOL_CHATS = {
    "functions": {
        "functions": [SPIN],
        "messages": [HI, *calls(lambda call: {"role": "assistant", "function_call": call}), RESULT, RED],
    },
    "sharegpt": {
        "tools": [SPIN],
        "conversations": [HI, *calls(lambda call: {"from": "function_call", "value": call}), RESULT, RED],
    },
    "gemini": {
        "tools": [{"functionDeclarations": [SPIN]}],
        "contents": [
            HI,
            {
                "role": "model",
                "parts": calls(lambda call: {"functionCall": {"name": "spin", "args": call["arguments"]}}),
            },
            {"role": "user", "parts": [{"functionResponse": {"name": "spin", "response": {"ok": 1}}}]},
            RED,
        ],
    },
    "anthropic": {
        "tools": [{"name": "spin", "input_schema": SPIN["parameters"]}],
        "messages": [
            HI,
            {
                "role": "assistant",
                "content": calls(lambda call: {"type": "tool_use", "name": "spin", "input": call["arguments"]}),
            },
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": parts('{"ok": 1}')}]},
            RED,
        ],
    },
    "bedrock": {
        "toolConfig": {"tools": [{"toolSpec": {"name": "spin", "inputSchema": {"json": SPIN["parameters"]}}}]},
        "messages": [
            HI,
            {
                "role": "assistant",
                "content": calls(lambda call: {"toolUse": {"name": "spin", "input": call["arguments"]}}),
            },
            {"role": "user", "content": [{"toolResult": {"toolUseId": "a", "content": [{"json": {"ok": 1}}]}}]},
            RED,
        ],
    },
}


@pytest.mark.parametrize("form", TOOL_CHATS)
def test_tools_in_each_services_form_and_the_template_that_is_offered(form, shown):
    with pytest.raises(InputError, match=r"tokenizer\.chat_template=builtin:chatml"):
        shown([TOOL_CHATS[form]])
    call = '<tool_call> {{"name": "spin", "arguments": {{"n": {}}}}} </tool_call>'.format
    tools = '<tools> {"type": "function", "function": {"name": "spin", "parameters": {"type": "object"}}} </tools>'
    expected = f'^system {tools}$ ^user hi$ ^assistant [{call(1)} {call(2)}$] ^tool {{"ok": 1}}$ ^assistant [red$] '
    assert shown([TOOL_CHATS[form]], CHATML) == [expected]


def test_turns_in_a_csv_that_datasets_wrote(inspect, tmp_path):
    rows = [{"prompt": [HI, WOOL, HI], "completion": [RED]}]
    datasets.Dataset.from_list(rows).to_csv(tmp_path / "rows.csv")
    (tmp_path / "numpy.csv").write_text(f'prompt,completion\n"[{HI}\n {WOOL}\n {HI}]","[{RED}]"\n')
    assert (
        inspect(tmp_path / "rows.csv")[1] == inspect(tmp_path / "numpy.csv")[1] == inspect(source(tmp_path, rows[0]))[1]
    )
    (tmp_path / "numpy.csv").write_text(f"prompt,completion\n\"[{HI}\n {{'role': array([1])}}]\",red\n")
    with pytest.raises(InputError, match="line 2: prompt must be a list"):
        inspect(tmp_path / "numpy.csv")


def test_text_that_has_its_bos_and_eos_gets_no_second(inspect, tmp_path):
    tokenizer = helpers.make_tokenizer()
    tokenizer.bos_token = "<s>"
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    rows = write_jsonl(
        tmp_path / "a.jsonl", [{"text": text} for text in ("red", "<s>red<|im_end|>", "<s>red<|im_end|>\n")]
    )
    found = [ids for ids, _ in inspect(rows, {"tokenizer.path": tmp_path / "tokenizer"})[1]]
    assert found == [[0, *tokenizer.encode("red", add_special_tokens=False), 2]] * 3


def test_the_limit_of_a_chat(inspect, tmp_path, monkeypatch):
    monkeypatch.setattr(encoding, "MAX_CHAT_BYTES", 102)
    monkeypatch.setattr(encoding, "GROUP_CHARS", 8)  # so that offsets are found as for a long chat
    ids, is_target = inspect(source(tmp_path, {"question": "hi", "answer": "ü" * 50}))[1][0]
    assert (
        helpers.make_tokenizer().decode([i for i, flag in zip(ids, is_target, strict=True) if flag])
        == "ü" * 50 + "<|im_end|>"
    )
    with pytest.raises(InputError, match=r"line 1: the chat has .* Shorten"):
        inspect(source(tmp_path, {"question": "hi", "answer": "ü" * 51}))


def test_a_header_is_sought_in_a_bounded_part_of_a_table(tmp_path, monkeypatch):
    monkeypatch.setattr(readers, "HEADER_CHARS", 30)
    (tmp_path / "long.csv").write_text("text\n" + ("red wool " * 20 + "\n") * 5)
    assert [
        len(row.fields["text"]) for row in readers.records(tmp_path / "long.csv", lambda names: "text" in names)
    ] == [180] * 5


def test_a_class_of_zero_beside_mapped_columns_is_no_verdict(inspect, tmp_path):
    row, columns = {"text": "hi", "label": 0, "label_text": "red"}, {"prompt": "text", "completion": "label_text"}
    assert inspect(source(tmp_path, row, columns))[0]["examples"] == 1


def test_a_store_of_version_1_is_built_again_as_it_was(tmp_path):
    def ids(row, version):
        data = Data(train=write_jsonl(tmp_path / "rows.jsonl", [row]), split=(1, 0, 0))
        store = Corpus(data, ChatFormat(helpers.make_tokenizer(), version=version), Lengths(99), 999).sources[0].store
        return store.tokens.tolist(), None if store.is_target is None else store.is_target.tolist()

    marked = RED | {"trainable": False, "content": [{"type": "text", "text": "red", "weight": 0}]}
    assert ids({"system_prompt": "a", "functions": [SPIN], "messages": [HI, marked]}, 1) == ids(
        {"messages": [HI, RED]}, 2
    )
    assert ids({"text": "red<|im_end|>"}, 1)[0] == [*ids({"text": "red"}, 2)[0], 2]
