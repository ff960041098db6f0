"""The same examples, in every container and shape, and as people really save them."""

import csv
import gzip
import io
import json

import datasets
import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

import treadle
from tests.support import helpers
from tests.support.helpers import write_jsonl
from treadle.data.sources import readers

PAIRS = [
    ("What is 6 x 7?", "42"),
    ('Say "red", twice;\nplease', "red, red"),
    ("布とは?", "Ткань.\tnaïve"),
    ("red", "red"),
]


def turns(question, answer, role="role", content="content", names=("user", "assistant")):
    return [{role: names[0], content: question}, {role: names[1], content: answer}]


SHAPES = {
    "question/answer": lambda q, a: {"question": q, "answer": a},
    "Question/ANSWER": lambda q, a: {"Question": q, " ANSWER": a},
    "prompt/completion": lambda q, a: {"prompt": q, "completion": a},
    "conversational prompt": lambda q, a: {"prompt": turns(q, a)[:1], "completion": turns(q, a)[1:]},
    "alpaca": lambda q, a: {"instruction": q, "input": "", "output": a, "text": "a rendering that is not used"},
    "messages": lambda q, a: {"messages": turns(q, a)},
    "Messages": lambda q, a: {"Messages": turns(q, a, "Role", "Content", ("User", "ASSISTANT"))},
    "parts": lambda q, a: {
        "messages": turns(*([{"type": "text", "text": t[:1]}, {"type": "text", "text": t[1:]}] for t in (q, a)))
    },
    "sharegpt": lambda q, a: {"conversations": turns(q, a, "from", "value", ("human", "gpt"))},
}


def table(rows, delimiter=",", **options):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), delimiter=delimiter, lineterminator="\n", **options)
    writer.writeheader()
    writer.writerows({k: v if isinstance(v, str) else json.dumps(v) for k, v in row.items()} for row in rows)
    return text.getvalue()


def lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def from_windows(text):
    return b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode()


def in_a_folder(path, rows):
    path.mkdir()
    (path / "README.md").write_text("About this data")
    write_jsonl(path / "part-10.jsonl", rows[2:])
    (path / "part-2.csv").write_text(table(rows[:2]))


CONTAINERS = {
    "a.jsonl": lambda path, rows: path.write_text(lines(rows)),
    "WINDOWS.JSONL": lambda path, rows: path.write_bytes(from_windows("\n" + lines(rows).replace("\n", "\n \n"))),
    "a.json": lambda path, rows: path.write_bytes(from_windows(json.dumps(rows, indent=2))),
    "lines.json": lambda path, rows: path.write_text(lines(rows)),
    "wrapped.json": lambda path, rows: path.write_text(json.dumps({"version": 1, "data": rows})),
    "a.csv": lambda path, rows: path.write_text(table(rows)),
    "excel.csv": lambda path, rows: path.write_bytes(
        from_windows("sep=;\nMy data, 2026;\n;\n" + table(rows, ";") + ";\n\n")
    ),
    "a.tsv": lambda path, rows: path.write_text(table(rows, "\t")),
    "a.jsonl.gz": lambda path, rows: path.write_bytes(gzip.compress(from_windows(lines(rows)))),
    "a.csv.zst": lambda path, rows: path.write_bytes(pyarrow.compress(table(rows).encode(), "zstd", asbytes=True)),
    "a.parquet": lambda path, rows: pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path),
    "a.arrow": lambda path, rows: pyarrow.feather.write_feather(pyarrow.Table.from_pylist(rows), path),
    "saved": lambda path, rows: datasets.Dataset.from_list(rows).save_to_disk(path, num_shards=2),
    "splits": lambda path, rows: datasets.DatasetDict(
        test=datasets.Dataset.from_list(rows[:1]), train=datasets.Dataset.from_list(rows)
    ).save_to_disk(path),
    "folder": in_a_folder,
}


@pytest.fixture(scope="module")
def expected():
    tokenizer, examples = helpers.make_tokenizer(), []
    for pair in PAIRS:
        ids = tokenizer.apply_chat_template(turns(*pair))["input_ids"]
        prompt = len(tokenizer.apply_chat_template(turns(*pair)[:1], add_generation_prompt=True)["input_ids"])
        examples.append((ids, [prompt <= index < len(ids) - 1 for index in range(len(ids))]))
    return examples


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.sampled(1)
def test_every_shape_in_every_container(container, inspect, expected, tmp_path):
    tokens = [
        {"input_ids": ids, "labels": [i if flag else -100 for i, flag in zip(ids, mask, strict=True)]}
        for ids, mask in expected
    ]
    padded = [{"input_ids": [2, *r["input_ids"], 2, 2], "labels": [-100, *r["labels"], -100, -100]} for r in tokens]
    masked = [row | {"attention_mask": [0] + [1] * (len(row["labels"]) - 3) + [0, 0]} for row in padded]
    versions = {name: [shape(*pair) for pair in PAIRS] for name, shape in SHAPES.items()}
    for number, (name, rows) in enumerate((versions | {"tokens": tokens, "padded": padded, "masked": masked}).items()):
        (tmp_path / str(number)).mkdir()
        CONTAINERS[container](tmp_path / str(number) / container, rows)
        assert inspect(tmp_path / str(number) / container)[1] == expected, name


def test_numbers_mixed_content_columns_and_globs(inspect, expected, tmp_path):
    mixed = [SHAPES[name](*pair) for name, pair in zip(["messages", "parts", "messages", "parts"], PAIRS, strict=True)]
    assert inspect(write_jsonl(tmp_path / "mixed.jsonl", mixed))[1] == expected
    for number in (42, 42.0):
        rows = [{"Problem": PAIRS[0][0], "solution": number, "answer": "unused"}]
        write_jsonl(tmp_path / "named-1.jsonl", rows)
        source = {"path": str(tmp_path / "named-*.jsonl"), "columns": {"question": "problem", "answer": "solution"}}
        assert inspect(source)[1] == expected[:1]


def test_system_history_and_turn_flags(shown):
    history = {"system": "a", "history": [["red", "wool"]], "instruction": "the", "input": "loom", "output": "seven"}
    flagged = [
        turn | {"weight": weight} if turn["role"] == "assistant" else turn
        for weight in (0, 1.0)
        for turn in turns("a", "red")
    ]
    assert shown(
        [history, {"messages": flagged}, {"prompt": turns("a", "red") + turns("the", "")[:1], "completion": "wool"}]
    ) == [
        "^system a$ ^user red$ ^assistant [wool$] ^user the  loom$ ^assistant [seven$] ",
        "^user a$ ^assistant red$ ^user a$ ^assistant [red$] ",
        "^user a$ ^assistant red$ ^user the$ ^assistant [wool$] ",
    ]
    assert shown([{"messages": flagged}], {"data.loss_on": "all"}) == [
        "^[user a$ ^assistant ]red$[ ^user a$ ^assistant red$ ]"
    ]


def test_tool_calls_render_alike_however_they_are_stored(inspect, tmp_path):
    from tests.data.templates import FOLDER

    template = {
        "tokenizer.chat_template": FOLDER / "qwen2_5.jinja",
        "model.config.max_position_embeddings": 2048,
        "data.seq_len": 2048,
    }
    tools = [{"name": "weigh", "description": "Weighs."}]
    arguments = [{"item": "wool"}, {"grams": 3}]

    def openai(given):
        call = {
            "role": "assistant",
            "content": None,
            "tool_calls": [{"type": "function", "function": {"name": "weigh", "arguments": given}}],
        }
        messages = [turns("a", "")[0], call, {"role": "tool", "content": "3"}, turns("", "red")[1]]
        return {"tools": [{"type": "function", "function": tools[0]}], "messages": messages}

    def sharegpt(given):
        said = {
            "human": "a",
            "function_call": json.dumps({"name": "weigh", "arguments": given}),
            "observation": "3",
            "gpt": "red",
        }
        return {
            "tools": json.dumps(tools),
            "conversations": [{"from": role, "value": text} for role, text in said.items()],
        }

    tokenizer = helpers.make_tokenizer((FOLDER / "qwen2_5.jinja").read_text())
    examples = inspect(write_jsonl(tmp_path / "objects.jsonl", map(openai, arguments)), template)[1]
    assert [ids for ids, _ in examples] == [
        tokenizer.apply_chat_template(row["messages"], row["tools"])["input_ids"] for row in map(openai, arguments)
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(list(map(openai, arguments))), tmp_path / "structs.parquet")
    write_jsonl(tmp_path / "mixed.jsonl", [openai(json.dumps(arguments[0], indent=1)), openai(arguments[1])])
    write_jsonl(tmp_path / "sharegpt.jsonl", map(sharegpt, arguments))
    for name in ("structs.parquet", "mixed.jsonl", "sharegpt.jsonl"):
        assert inspect(tmp_path / name, template)[1] == examples, name


def test_reasoning_in_a_field_or_inline_is_trained_on(shown, tmp_path):
    (tmp_path / "strips.jinja").write_text(helpers.CHATML.replace("m.content", "m.content.split('</think>')[-1]"))
    inline = turns("a", "<think>\nwool\n</think>\n\nred")
    field = [inline[0], {"role": "assistant", "content": "red", "reasoning_content": "wool"}]
    for changes in ({}, {"tokenizer.chat_template": tmp_path / "strips.jinja"}):
        assert (
            shown([{"messages": inline}, {"messages": field}], changes)
            == ["^user a$ ^assistant [<think> wool </think>  red$] "] * 2
        )


def test_a_template_that_reads_the_end_of_a_question_or_has_no_generation_prompt(shown, tmp_path):
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}"
    template += "{{ '!' if m.content.endswith('loom') }}<|im_end|>{% endfor %}"
    (tmp_path / "odd.jinja").write_text(template)
    rows = [{"question": question, "answer": "red"} for question in ("the loom", "wool")]
    assert shown(rows, {"tokenizer.chat_template": tmp_path / "odd.jinja"}) == [
        "user: the loom!$[assistant: red$]",
        "user: wool$[assistant: red$]",
    ]


def test_long_and_empty_examples_are_counted(inspect, tmp_path):
    long = " ".join(["wool"] * 40)
    rows = [{"question": q, "answer": a} for q, a in [(long, "red"), ("a", long), ("a", ""), ("a", "red")]]
    source, examples = inspect(write_jsonl(tmp_path / "long.jsonl", rows), {"data.seq_len": 20})
    assert (source["examples"], source["truncated"], source["skipped"]) == (2, 1, 2)
    assert (source["tokens"], source["target_tokens"]) == (
        sum(len(ids) for ids, _ in examples),
        sum(sum(m) for _, m in examples),
    )
    assert len(examples[0][0]) == 20 and helpers.make_tokenizer().decode(examples[0][0][-1]) == " wool"  # no false EOS


def test_rows_of_text_are_documents_or_examples(inspect, tmp_path):
    path = write_jsonl(tmp_path / "texts.jsonl", [{"text": "the loom"}, {"text": "", "id": 2}, {"text": "red wool"}])
    tokenizer = helpers.make_tokenizer()
    ids = [tokenizer.encode(f"{text}<|im_end|>") for text in ("the loom", "red wool")]
    for pack in (True, False):
        source, examples = inspect(path, {"data.pack": pack})
        assert source["skipped"] == 1 and [example[0] for example in examples] == ids and examples[1][1][0] == pack


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", lines([{"messages": turns("a", "b", names=("user", "robot"))}]), "line 1: unknown role 'robot'"),
        (
            "a.jsonl",
            lines([{"question": "a", "answer": "b"}, {"question": "a", "answer": None}]),
            "line 2: answer is missing",
        ),
        ("a.jsonl", lines([{"messages": [{"role": "user"}]}]), "line 1: each turn needs a role and content"),
        ("a.jsonl", lines([{"messages": turns([{"type": "image"}], "b")}]), "line 1: the chat has a picture"),
        (
            "a.jsonl",
            lines([{"messages": [turn | {"weight": 0.5} for turn in turns("a", "b")]}]),
            "line 1: a turn has weight=0.5",
        ),
        (
            "a.jsonl",
            lines([{"tools": [{"name": "f"}], "messages": turns("a", "b")}]),
            "line 1: the chat template leaves out its tools",
        ),
        ("a.jsonl", lines([{"input_ids": [5, 6, 7], "labels": [6, 7, -100]}]), "line 1: labels differ from input_ids"),
        (
            "a.jsonl",
            lines([{"input_ids": [5, 6]}, {"input_ids": [5, 70_000]}]),
            "line 2 (source a): token id 70000 is beyond",
        ),
        ("a.json", '[{"text": "a"}, {"text": "b"', "row 2: broken JSON"),
        ("a.json", '[{"text": "a"},', "row 2: broken JSON"),
        ("a.csv", 'question,answer\n"a\nb",c\nd\n', "line 4: the row has question,"),
        ("a.csv", "question,answer\na,b,c\n", "line 2: 3 cells under 2 names"),
        ("a.csv", 'question,answer\na,"b\nc,d\n', "line 2: unexpected end of data"),
        ("a.csv", "problem;solution\na;b\n", "line 2: the row has problem, solution"),
        ("a.csv", "question,answer\na,b".encode("utf-16"), "is not UTF-8 text, at byte 0"),
        ("a.txt.gz", gzip.compress(b"a" * 30_000 + b"\xe9 "), "is not UTF-8 text, at byte 30000"),
        ("a.jsonl.gz", gzip.compress(b'{"text": "a"}\n' * 99)[:-12], "Truncated"),
        ("a.parquet", b"PAR1", "row 1: not readable as parquet"),
    ],
    ids=lambda value: value if isinstance(value, str) and ": " in value and "{" not in value else "",
)
def test_bad_rows_exit_2_naming_file_and_row(name, content, cause, cli, finetuning, tmp_path):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    code, out, err = cli(
        "inspect", "finetune", *helpers.arguments(finetuning | {"data.train": tmp_path / name}), "--json"
    )
    assert (code, out) == (2, "") and cause in err and str(tmp_path / name) in err


TEXTS = st.text(
    st.characters(exclude_categories=["Cs"], exclude_characters="\r\ufeff") | st.sampled_from(list('",;\t\n[]{}')),
    min_size=1,
)


@given(
    st.lists(st.fixed_dictionaries({"question": TEXTS.filter(str.strip), "answer": TEXTS}), min_size=1, max_size=4),
    st.sampled_from(",;\t"),
    st.integers(1, 30),
)
def test_tables_and_json_read_back(tmp_path_factory, rows, delimiter, block):
    folder = tmp_path_factory.getbasetemp()
    # A cell with line breaks and separators can be told from stray quotes only if every cell is quoted.
    is_ambiguous = any("\n" in "".join(row.values()) and delimiter in "".join(row.values()) for row in rows)
    quoting = csv.QUOTE_ALL if is_ambiguous else csv.QUOTE_MINIMAL
    (folder / "any.csv").write_bytes(from_windows(table(rows, delimiter, quoting=quoting)))
    (folder / "any.json").write_text(json.dumps(rows, indent=block % 3 or None))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(readers, "BLOCK_CHARS", block)
        for name in ("any.csv", "any.json"):
            assert [record.fields for record in readers.records(folder / name, lambda names: "answer" in names)] == rows


def test_mixed_types_that_datasets_stores_as_json(inspect, expected, tmp_path):
    mixed = [SHAPES[name](*pair) for name, pair in zip(["messages", "parts", "messages", "parts"], PAIRS, strict=True)]
    numbers = [{"question": question, "answer": 42 if answer == "42" else answer} for question, answer in PAIRS]
    for name, rows in {"mixed": mixed, "numbers": numbers}.items():
        dataset = datasets.Dataset.from_json(
            str(write_jsonl(tmp_path / f"{name}.jsonl", rows)), cache_dir=str(tmp_path)
        )
        dataset.save_to_disk(tmp_path / name)
        dataset.to_parquet(tmp_path / f"{name}.parquet")
        assert inspect(tmp_path / name)[1] == inspect(tmp_path / f"{name}.parquet")[1] == expected


def test_a_folder_of_splits_keeps_its_test_rows_out(inspect, expected, tmp_path):
    (tmp_path / "set").mkdir()
    for name, pair in zip(["train-00000", "train-00001", "test", "validation"], PAIRS, strict=True):
        write_jsonl(tmp_path / f"set/{name}.jsonl", [SHAPES["messages"](*pair)])
    assert inspect(tmp_path / "set", {"data.valid": tmp_path / "set"})[1] == [*expected[:2], expected[3]]


def test_tables_with_spaces_or_with_data_that_looks_like_a_header(inspect, expected, tmp_path):
    (tmp_path / "spaced.csv").write_text("question, answer\nred, red\n")
    assert inspect(tmp_path / "spaced.csv")[1] == expected[3:]
    (tmp_path / "kinds.csv").write_text("id,type,body\n1,code,a\n2,text,b\n3,code,c\n")
    with pytest.raises(treadle.InputError, match="line 2: the row has id, type, body"):
        inspect(tmp_path / "kinds.csv")


def test_a_mapped_column_is_read_once_and_must_exist(inspect, expected, tmp_path):
    path = str(write_jsonl(tmp_path / "io.jsonl", [{"input": "red", "output": "red"}]))
    assert inspect({"path": path, "columns": {"instruction": "input"}})[1] == expected[3:]
    with pytest.raises(treadle.InputError, match="has sys_prompt"):
        inspect({"path": path, "columns": {"instruction": "input", "system": "sys_prompt"}})


def test_json_in_answers_and_results_stays_as_written(shown):
    people = '[{"name": "Ann", "role": "weaver"}]'
    listing = [{"role": "tool", "content": ["a", "b"]}, turns("", "red")[1]]
    assert shown([{"question": "a", "answer": people}, {"messages": listing}]) == [
        f"^user a$ ^assistant [{people}$] ",
        '^tool ["a", "b"]$ ^assistant [red$] ',
    ]
    assert shown([SHAPES["conversational prompt"]("a", "red")], {"data.loss_on": "all"}) == [
        "^[user a$ ^assistant red$ ]"
    ]
