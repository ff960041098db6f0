import csv
import io
import json
import random
import socket
from functools import reduce

import jsonschema
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

import treadle
from tests.data.templates import TEMPLATES, tokenizer_for
from tests.export.gguf import tokenizer_kinds
from tests.support import helpers
from treadle.data.chat.chat_format import ChatFormat, ChatSettings
from treadle.data.formats.shapes import Chat
from treadle.data.formats.turns import Turn
from treadle.errors import InputError, TreadleError
from treadle.evaluation.predictions import command as prediction
from treadle.inference.constraints import Constraints, ReplyShape
from treadle.inference.reply_shape import shape_of
from treadle.inference.sampler import Request, Sampling
from treadle.inference.saved import Saved

FP32 = ["train.precision=fp32", "train.device=cpu"]


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def nested(schema, depth):
    return reduce(lambda inner, _: {"items": inner}, range(depth), schema)


WORD = {"type": "string", "maxLength": 4}
TICKET = record(team={"enum": ["billing", "布"]}, urgent={"type": "boolean"})
SCHEMAS = [
    TICKET,
    record(name=WORD, age={"type": "integer", "minimum": -3, "exclusiveMaximum": 120, "multipleOf": 3}),
    {"type": "array", "items": {"type": "number", "minimum": 0.25, "maximum": 2}, "minItems": 1, "maxItems": 2},
    {"type": "array", "prefixItems": [{"type": "string", "format": "date"}, {"const": None}], "items": False},
    {"oneOf": [{"type": "string", "pattern": "^[a-c]{2}-\\d$"}, {"type": "integer"}]},
    {"$defs": {"link": {"anyOf": [{"type": "null"}, record(a={"$ref": "#/$defs/link"})]}}, "$ref": "#/$defs/link"},
    {"type": "object", "patternProperties": {"^[xy]$": WORD}, "additionalProperties": False, "minProperties": 1},
    {"type": "string", "minLength": 2},
]
MARKUP = ["a</think>b", "<think>", '<tool_call>{"name": "f", "arguments": {}}</tool_call>', "<|im_end|></s>", "<5"]
AWKWARD = [*MARKUP, "no", "none", "né 布 😀", "it 's , so .", 'a"\\\n/b']


def prompt_of(chat_format):
    text = chat_format.prompt(Chat("", [Turn("user", "Is <think> a tag?")], []))
    return chat_format.tokenizer.encode(text, add_special_tokens=False)


def constraint_of(chat_format, shape, is_chat=True):
    rules = Constraints(chat_format, is_chat, chat_format.stop_ids(None, is_chat))
    return rules.for_reply(shape, prompt_of(chat_format)), rules.stop_ids


def allowed(constraint):
    return set(np.flatnonzero(np.unpackbits(constraint.allowed(), bitorder="little")).tolist())


def walk(constraint, stop_ids, draw):
    """Choose allowed tokens at random until one ends the reply, and return the others."""
    ids = []
    while (token := draw.choice(sorted(allowed(constraint)))) not in stop_ids:
        constraint.advance(token)
        ids.append(token)
    return ids


def takes(constraint, stop_ids, ids):
    """Return whether these tokens are allowed as a whole reply."""
    for token in ids:
        if token not in allowed(constraint):
            return False
        constraint.advance(token)
    return stop_ids <= allowed(constraint)


@pytest.fixture(scope="module")
def chatml():
    return ChatFormat(helpers.make_tokenizer())


@pytest.fixture
def accepts(chatml):
    def accepts(schema, text):
        return takes(*constraint_of(chatml, shape_of(schema, None)), chatml.tokenizer.encode(text))

    return accepts


@pytest.fixture
def schema_file(tmp_path):
    (path := tmp_path / "ticket.json").write_text(json.dumps(TICKET, ensure_ascii=False), "utf-8-sig")
    return path


@pytest.fixture
def no_weights(monkeypatch):
    monkeypatch.setattr(Saved, "load", lambda *arguments: pytest.fail("The weights were loaded."))


@pytest.mark.exhaustive
def test_a_thousand_replies_of_a_random_model_validate_or_are_marked_as_cut_off(tmp_path):
    """The model's head is wider than its tokenizer, and it has a second stop token."""
    model = treadle.load(helpers.save_tiny_model("llama", tmp_path, vocab_size=400, eos_token_id=[2, 0]), FP32)
    requests, endings = [Request(model.encode("wool"), seed) for seed in range(125)], []
    for schema in SCHEMAS:
        replies = list(model.sampler.sample(requests, Sampling(64, 1.0, shape=shape_of(schema, None))))
        for reply in replies:
            assert reply.ended == (reply.ids[-1] in (0, 2)) and (reply.ended or len(reply.ids) == 64)
            assert all(2 < token < 319 for token in reply.ids[:-1])
            if reply.ended:
                jsonschema.validate(json.loads(reply.content), schema, format_checker=jsonschema.FormatChecker())
        assert len({reply.content for reply in replies if reply.ended}) > 10, schema
        endings += [reply.ids[-1] if reply.ended else None for reply in replies]
    assert len(endings) == 1000 and set(endings) == {0, 2, None} and endings.count(None) < 300


def test_white_space_is_bounded_and_allows_the_usual_layouts(accepts):
    schema, value = record(a={"type": "array"}, b=record(c=WORD)), {"a": [1, [2, {}]], "b": {"c": "x"}}
    for layout in ({}, {"indent": 4}, {"indent": "\t"}, {"separators": (",", ":")}):
        assert accepts(schema, json.dumps(value, **layout))
    for text in ("[  1]", "[\n\n1]", "[1,\n" + " " * 33 + "1]", "    [1]", "[1] ", "[1]\n"):
        assert not accepts({"type": "array"}, text), text


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"properties": {"a": {"type": "integer"}}}, '{"b": "x"}', '{"\\u0061": "x"}'),
        ({"$schema": "http://json-schema.org/draft-04/schema#", "const": 1}, "1", "2"),
        ({"type": "string", "pattern": "^[^\\x00-\\x1f]$"}, '"a"', '""'),
        ({"type": "string", "maxLength": 1.0}, '"a"', '"ab"'),
        ({"type": "string", "format": "date"}, '"2024-02-29"', '"2023-02-29"'),
        ({"type": "string", "format": "date-time"}, '"2000-02-29T10:00:00Z"', '"1900-02-29T10:00:00Z"'),
        (record(title=WORD, uniqueItems={"const": {"$ref": 1}}), '{"title":"","uniqueItems":{"$ref":1}}', "{}"),
        ({"type": "array", "items": {"$ref": "#"}, "uniqueItems": False, "x-note": 1}, "[[], []]", "[1]"),
        ({"$defs": {"a/b c": {"$anchor": "n", "const": 1}}, "$ref": "#/$defs/a~1b%20c"}, "1", "2"),
        ({"$defs": {"a": {"$anchor": "n", "const": 1}}, "$ref": "#n"}, "1", "2"),
    ],
)
def test_the_corners_of_a_schema_are_enforced(accepts, schema, good, bad):
    assert accepts(schema, good) and not accepts(schema, bad)


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        (record(tags={"type": "array", "uniqueItems": True}), "#/properties/tags: the keyword 'uniqueItems'"),
        ({"$schema": "http://json-schema.org/draft-07/schema#", "dependentRequired": {}}, "dependentRequired"),
        ({"requierd": ["a"]}, "requierd"),
        ({"x-guidance": {"lenient": True}}, "x-guidance"),
        ({"type": "integer", "format": "int32"}, "format 'int32'"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf.*Use anyOf"),
        ({"type": "object", "minProperties": 2}, "minProperties"),
        ({"enum": [2**53 + 1]}, "enum can't be enforced exactly"),
        ({"type": "string", "pattern": "(?=a)"}, "look-around"),
        ({"type": "integer", "minimum": 3, "maximum": 2}, "Unsatisfiable"),
        ({"$ref": "#"}, "no value can satisfy"),
        (record(a={"type": "array", "minItems": 1, "items": {"$ref": "#"}}), "no value can satisfy"),
        ({"$ref": "#/default", "default": {"requierd": []}}, "not to a part of this schema"),
        ({"const": ["a\x01"]}, "control character"),
        ({"pattern": "^[a-z]\\x01$"}, "control character"),
        ({"$defs": {str(n): nested({"$ref": f"#/$defs/{(n + 1) % 200}"}, 20) for n in range(200)}}, "add up to 1,000"),
        ({"type": "strng"}, "strng"),
        ({"maximum": float("nan")}, "not JSON"),
        ([TICKET], "must be a JSON object"),
        (nested({}, 66), "nest 64 deep"),
        ({"description": "a" * 2**20}, "1 MiB"),
    ],
)
def test_a_schema_that_would_not_hold_is_refused(schema, message):
    with pytest.raises(InputError, match=f"^mine.*{message}"):
        ReplyShape.of_schema(schema, "mine")


def test_a_remote_reference_is_refused_and_never_fetched():
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"http://127.0.0.1:{server.getsockname()[1]}/schema.json"
        with pytest.raises(InputError, match="nothing is fetched"):
            shape_of(record(a={"$ref": address}), None)
        assert shape_of({"$schema": address, "$id": address, **TICKET}, None) == shape_of(TICKET, None)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_a_schema_file_gives_the_same_shape_or_names_its_fault(schema_file):
    assert shape_of(schema_file, None) == shape_of(TICKET, None)
    faults = {b"": "line 1", b'{"type": 1,\n}': "line 2", b'{"a": 1, "a": 2}': "twice", b'"\xe9"': "UTF-8"}
    for content, message in (faults | {b"[" * 10**5: "64 deep", b" " * 2**21: "1 MiB"}).items():
        schema_file.write_bytes(content)
        with pytest.raises(InputError, match=f"ticket.json.*{message}"):
            shape_of(schema_file, None)


@given(st.lists(st.text('ab ,"\\é', min_size=1).map(str.strip).filter(bool), min_size=1, max_size=4))
def test_choices_in_one_string_are_read_as_a_line_of_csv(choices):
    csv.writer(line := io.StringIO(), lineterminator="").writerow(choices)
    assert shape_of(None, line.getvalue()) == shape_of(None, choices)


@pytest.mark.parametrize("choices", ["", "a,,b", '"a,b', [], [1], [" a"], ["\ud800"], ["a"] * 10_001, 5])
def test_bad_choices_are_refused(choices):
    with pytest.raises(InputError, match="choices"):
        shape_of(None, choices)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("kind", ["llama_3", "llama_2", "gemma", "phi_3"])
def test_the_content_is_exactly_the_constrained_text_with_each_kind_of_tokenizer(kind, text):
    tokenizer, draw = getattr(tokenizer_kinds, f"{kind}_tokenizer")(text.read_text()), random.Random(0)
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    chat_format = ChatFormat(tokenizer)
    for shape, read in ((shape_of(None, AWKWARD), str), (shape_of({"enum": AWKWARD}, None), json.loads)):
        found = set()
        for number in range(400):
            constraint, stop_ids = constraint_of(chat_format, shape, is_chat=bool(number % 2))
            parsed = constraint.parse(ids := walk(constraint, stop_ids, draw))
            assert parsed == (parsed.content, parsed.content, "", ()) and not {*ids} & {*tokenizer.all_special_ids}
            assert tokenizer.decode(ids, clean_up_tokenization_spaces=False).strip() == parsed.content
            found.add(read(parsed.content))
        assert found == set(AWKWARD)
    word = helpers.WORDS[0]  # SentencePiece writes it with a space before it.
    assert takes(*constraint_of(chat_format, shape_of(None, [word])), tokenizer.encode(word, add_special_tokens=False))


@pytest.mark.sampled(15)
@pytest.mark.parametrize("name", TEMPLATES)
def test_a_reply_may_reason_as_its_template_writes_it_and_must_then_answer(name):
    tokenizer, shape = tokenizer_for(name), shape_of(None, choices := ["yes", MARKUP[0], *MARKUP[2:]])
    chat_format = ChatFormat(tokenizer).with_reasoning_on() or ChatFormat(tokenizer)
    template, marks = chat_format.template, chat_format.template.reasoning_marks
    constraint, stop_ids = constraint_of(chat_format, shape)
    is_open = template.opens_reasoning(template.generation_prompt)
    thought = ("" if is_open else marks.opener) + "Hm {" + marks.closer
    ids = tokenizer.encode(thought if template.reasons else marks.answer_opener, add_special_tokens=False)
    for count, token in enumerate(ids):
        assert token in allowed(constraint) and not stop_ids & allowed(constraint)
        constraint.advance(token)
        streamed = constraint.so_far(ids[: count + 1])
    assert tokenizer.encode("H")[-1] not in allowed(constraint)
    parsed = constraint.parse(ids + walk(constraint, stop_ids, random.Random(name)))
    assert parsed.content in choices and parsed.reasoning == ("Hm {" if template.reasons else "")
    assert parsed.text.endswith(parsed.content) and not parsed.calls and (not ids or parsed.text.startswith(streamed))
    at_once = tokenizer.encode(marks.answer_opener + "yes", add_special_tokens=False)
    assert takes(*constraint_of(chat_format, shape), at_once) != is_open


def test_reasoning_is_not_allowed_where_the_prompt_has_closed_it():
    tokenizer, shape = tokenizer_for("qwen3"), shape_of(None, "yes")
    for is_on in (True, False):
        chat_format = ChatFormat(tokenizer, ChatSettings(template_args={"enable_thinking": is_on}))
        assert takes(*constraint_of(chat_format, shape), tokenizer.encode("<think>Hm</think>\n\nyes")) == is_on


def test_tags_that_are_spelt_in_several_tokens_are_told_from_a_choice():
    chat_format = ChatFormat(helpers.make_tokenizer(helpers.CHATML + "{# </think> #}"))
    for text, reasoning in (("<5", ""), ("<think>Hm</think>\n<5", "Hm")):
        constraint, stop_ids = constraint_of(chat_format, shape_of(None, ["<5"]))
        assert takes(constraint, stop_ids, ids := chat_format.tokenizer.encode(text))
        assert constraint.parse(ids) == (text, "<5", reasoning, ())


def test_a_choice_may_hold_control_characters(chatml):
    assert takes(*constraint_of(chatml, shape_of(None, ["a\x01\x7f"])), chatml.tokenizer.encode("a\x01\x7f"))


def test_a_matcher_that_reaches_its_limits_fails_its_own_reply(chatml):
    ambiguous = {"anyOf": [record(a={"const": 1}, **{f"k{number}": WORD}) for number in range(3000)]}
    with pytest.raises(TreadleError, match="could not be held"):
        takes(*constraint_of(chatml, shape_of(ambiguous, None)), chatml.tokenizer.encode('{"a":1,"k1":""}'))


def test_a_tokenizer_without_bytes_is_refused_before_the_weights_load(tmp_path, no_weights):
    backend = Tokenizer(models.WordPiece({"[UNK]": 0, "a": 1, "</s>": 2}, unk_token="[UNK]"))
    backend.decoder = decoders.WordPiece()
    helpers.tiny_config("llama").save_pretrained(tmp_path)
    (tmp_path / "model.safetensors").touch()
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>").save_pretrained(tmp_path)
    with pytest.raises(InputError, match="byte-level or has byte fallback"):
        treadle.generate(tmp_path, "a", choices=["a"])


def test_generate_and_chat_keep_to_the_shape_and_say_when_it_is_cut_off(cli, tiny_model, schema_file, monkeypatch):
    command = ("generate", tiny_model(), "--prompt", "wool", "--schema", schema_file, "--seed", 0)
    code, out, err = cli(*command)
    jsonschema.validate(json.loads(out), TICKET)
    assert code == 0 and "cut off" not in err and "cut off at --max-tokens 3" in cli(*command, "--max-tokens", 3)[2]
    monkeypatch.setattr("sys.stdin", io.StringIO("wool\nloom\n"))
    code, out, _ = cli("chat", tiny_model(), "--choices", '"red, blue", green')
    assert code == 0 and len(out.splitlines()) == 2 and set(out.splitlines()) <= {"red, blue", "green"}
    replies = treadle.load(tiny_model(), FP32).generate(["a"] * 40, temperature=1, seed=0, choices=MARKUP)
    assert set(replies) == set(MARKUP)


def test_a_chat_keeps_its_constraint_when_the_context_slides(tmp_path):
    model = helpers.save_tiny_model("llama", tmp_path, max_position_embeddings=32)
    choices = [f"{start} 布 " + "0123456789" * 8 for start in "ab"]
    chat, pieces = treadle.Chat(model, choices=choices, seed=0, overrides=FP32), []
    assert chat.say("wool", pieces.append) == "".join(pieces) == chat.turns[-1]["content"]
    assert "".join(pieces) in choices and chat.ended


def test_predict_resumes_only_with_the_same_shape(cli, tiny_model, chats, schema_file, tmp_path):
    command = ("predict", tiny_model(), "--data", chats, "--out", out := tmp_path / "p.jsonl", *FP32)
    assert cli(*command, "--schema", schema_file)[0] == 0
    whole = out.read_bytes()
    for row in map(json.loads, whole.splitlines()):
        jsonschema.validate(json.loads(row["prediction"]), TICKET)
    out.write_bytes(whole[: len(whole) // 2])
    for other in ((), ("--choices", "a,b")):
        assert "another model, data or settings" in cli(*command, *other)[2]
    assert "Resuming" in cli(*command, "--schema", schema_file)[2] and out.read_bytes() == whole


def test_the_key_of_predictions_without_a_shape_holds_nothing_new(tiny_model, chats, tmp_path, monkeypatch):
    hashed, digest = [], prediction.digest
    monkeypatch.setattr(prediction, "digest", lambda *values: hashed.append(values) or digest(*values))
    treadle.predict(tiny_model(), chats, tmp_path / "p.jsonl", FP32, max_tokens=1)
    assert len(hashed[-1]) == 7
    assert hashed[-1][2] == {"max_tokens": 1, "temperature": 0.0, "top_p": 1.0, "top_k": 0, "stop": ()}


def test_eval_scores_constrained_replies(cli, tiny_model, tmp_path):
    rows = [{"question": f"wool {number}", "answer": answer} for number, answer in enumerate(["red"] * 3 + ["blue"])]
    data = helpers.write_jsonl(tmp_path / "rows.jsonl", rows)
    code, out, _ = cli("eval", tiny_model(), "--data", data, "--metric", "exact_match", "--choices", "red", "--json")
    assert code == 0 and '"exact_match": 0.75' in out


def test_options_that_do_not_go_together_are_refused(cli, tiny_model, chats, schema_file, tmp_path, no_weights):
    for (command, *options), message in {
        ("generate", "--prompt", "a", "--schema", schema_file): "not both",
        ("predict", "--data", chats, "--out", tmp_path / "p.jsonl", "--stop", "b"): "--stop could end",
        ("eval", "--data", chats): "Add --metric",
        ("eval", "--tasks", "a"): "are for --data",
    }.items():
        code, _, err = cli(command, tiny_model(), *options, "--choices", "a,b")
        assert code == 2 and message in err
