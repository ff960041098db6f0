"""However a reply is cut into pieces, the stream reads it as the parser of whole replies does."""

import re
from contextlib import suppress
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.data.templates import TEMPLATES, tokenizer_for
from treadle.data.chat.call_syntax import learn_call_syntax
from treadle.data.chat.chat_format import ChatFormat
from treadle.data.chat.replies import ReplyReader
from treadle.data.chat.reply_stream import Marks, ReplyMarks, ReplyStream
from treadle.data.chat.template import ReasoningMarks
from treadle.data.formats.shapes import Chat
from treadle.data.formats.turns import Call, Turn
from treadle.errors import InputError

SPECIAL = ["<s>", "<|end|>", "<|start|>", "<|channel|>", "<|message|>"]
PLAIN = ReplyReader(re.compile("|".join(map(re.escape, SPECIAL))))
TOOLS = [{"type": "function", "function": {"name": "f"}}]
BETWEEN = "<|end|><|start|>assistant"
FINAL = "<|channel|>final<|message|>"
CHANNELS = ReasoningMarks("<|channel|>analysis<|message|>", BETWEEN + FINAL, FINAL)
CALLS = {
    "tags": '<tool_call>\n{{"name": "{}", "arguments": {}}}\n</tool_call>',
    "bare": '{{"name": "{}", "parameters": {}}}',
    "channels": " to=functions.{}<|channel|>commentary json<|message|>{}",
}

texts = st.lists(st.sampled_from(["a", "b", " ", "\n", "布", "<", "<s>", "<t", "END", "{"]), max_size=12).map("".join)
sizes = st.integers(1, 9)


def writer(form):
    return lambda calls: "\n".join(form.format(c.name, str(c.arguments).replace("'", '"')) for c in calls)


def streamed(reader, text, size, stop=(), is_chat=True, **options):
    stream, pieces = ReplyStream(ReplyMarks(reader, [*SPECIAL, "</s>"], is_chat), Marks(stop), **options), []
    for start in range(0, len(text) + 1, size):
        pieces.append(stream.feed(text[start : start + size], is_last=start + size > len(text)))
        if stream.has_stopped:
            break
    reasoning, content = map("".join, zip(*pieces, strict=True))
    return content, reasoning, stream.calls


@given(texts, sizes, st.sampled_from(["ab", "b ", "<s>", "\n\n", "aab"]))
def test_a_stop_string_ends_the_text_and_none_of_it_is_shown(text, size, stop):
    assert streamed(PLAIN, text, size, [stop], is_chat=False)[0] == PLAIN.read(text, stop=[stop]).text


@given(texts, texts, sizes, st.sampled_from(["{1}", " <think>{0}</think>{1}", "<think>{0}", "{0}</think>{1}"]))
def test_reasoning_is_told_from_the_answer(reasoning, answer, size, form):
    reader, is_open = replace(PLAIN, closers=["END"]), form.startswith("{0}")
    text = form.format(reasoning, answer)
    assert streamed(reader, text, size, is_reasoning=is_open) == reader.read(text, "<think>" * is_open)[1:]


@given(texts, texts, sizes, st.booleans())
def test_a_templates_own_marks_of_reasoning_are_read(reasoning, answer, size, reasons):
    reader = replace(PLAIN, marks=CHANNELS)
    text = (CHANNELS.opener + reasoning + CHANNELS.closer if reasons else FINAL) + answer
    assert streamed(reader, text, size) == reader.read(text)[1:]


@given(texts, texts, sizes, st.integers(0, 2), st.integers(0, 3))
def test_tool_calls_are_held_back_and_broken_ones_are_text(before, after, size, count, cut):
    reader = replace(PLAIN, call_syntax=learn_call_syntax(writer(CALLS["tags"])))
    calls = writer(CALLS["tags"])([Call("f", {"x": 1})] * count)
    text = (before + calls[: len(calls) - cut] + after).lstrip()
    assert streamed(reader, text, size, tools=TOOLS) == reader.read(text, tools=TOOLS)[1:]


@pytest.mark.parametrize("size", [1, 4])
@pytest.mark.parametrize(("name", "before"), [("bare", " "), ("channels", f"{CHANNELS.opener}Hm{BETWEEN}")])
def test_calls_without_tags_are_held_back(name, before, size):
    reader = replace(PLAIN, call_syntax=learn_call_syntax(writer(CALLS[name])))
    reader = replace(reader, marks=CHANNELS) if name == "channels" else reader
    text = before + writer(CALLS[name])([call := Call("f", {"x": 1})])
    assert streamed(reader, text, size, tools=TOOLS) == ("", "Hm" * (name == "channels"), (call,))


def test_text_is_passed_on_as_soon_as_it_is_certain():
    stream = ReplyStream(ReplyMarks(PLAIN, SPECIAL, True), Marks(["END"]))
    pieces = ["<thi", "nk>a", "</", "think> b", "E", "x"]
    assert list(map(stream.feed, pieces)) == [("", ""), ("a", ""), ("", ""), ("", "b"), ("", ""), ("", "Ex")]


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.sampled(4)
def test_replies_as_real_templates_write_them_are_read_alike(name):
    chat_format, call = ChatFormat(tokenizer_for(name)), Call("f", {"x": 1}, "call00001")
    reader, compared = chat_format.reader(True), 0
    for said, reasoning, calls in [("Red.", "", ()), ("Red.", "Hm.", ()), ("", "Hm.", (call,)), ("So.", "", (call,))]:
        with suppress(InputError):  # Some templates take no calls.
            example = chat_format.example(Chat("", [Turn("user", "Hi"), Turn("assistant", said, reasoning, calls)], []))
            start, stop = example.spans[0].start, example.spans[0].stop
            prompt, text = example.text[:start], example.text[start:stop]
            for token in (*chat_format.template.stop_tokens, "</s>"):
                text = text.partition(token)[0]
            is_open = bool(reader.read("a", prompt).reasoning)
            if calls and 0 < text.find("f") < text.find("<think>"):
                continue  # A stream can't take back a call that turns out to have come before the reasoning.
            tools, (_, content, *others) = TOOLS if calls else (), reader.read(text, prompt, TOOLS)
            expected = (content.lstrip() if tools else content, *others)
            assert streamed(reader, text, 1, tools=tools, is_reasoning=is_open) == expected
            compared += 1
    assert compared
