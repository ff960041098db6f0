"""The tokens of an episode, on the chat templates that trl ships, against what transformers renders."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.data.templates import TEMPLATES, TOOLS, tokenizer_for
from tests.support import helpers
from treadle.data.chat.chat_format import ChatFormat
from treadle.data.chat.template import CHATML_TEMPLATE
from treadle.data.formats.shapes import Chat
from treadle.data.formats.turns import Call, Turn
from treadle.data.store.prompts import Prompter
from treadle.errors import InputError
from treadle.inference.episodes.transcript import Transcript
from treadle.inference.sampler import Reply

CALL = Turn("assistant", "", calls=(Call("weigh", {"item": "wool"}, "call00001"),))
RESULT = Turn("tool", "7 kg", extras=(("name", "weigh"), ("tool_call_id", "call00001")))
FAMILIES = [
    "qwen2_5",
    "qwen3",
    "qwen3_5_think",
    "qwen3_6",
    "gptoss",
    "glm4moe",
    "llama3_1",
    "gemma4",
    "nemotron_3_nano",
]


class Playing:
    """A transcript whose replies are written as its template would write them, or else are given as ids."""

    def __init__(self, tokenizer, tools=TOOLS, longest=10**6, **template_args):
        self.tokenizer, self.format = tokenizer, ChatFormat(tokenizer)
        self.transcript = Transcript(Prompter(self.format, 10**6, True), set(self.format.stop_ids(None, True)), longest)
        self.transcript.follow(Chat("row", [Turn("user", "Weigh it.")], tools, template_args))
        self.episode, self.contexts = self.transcript.episode, []

    def reply(self, said):
        prompt, chat = self.transcript.next_prompt(), self.transcript.chat
        if isinstance(ids := said, Turn):
            whole = self.format.example(Chat("row", [*chat.turns, said], chat.tools, chat.template_args))
            ids = self.ids(whole.text[len(self.format.prompt(chat)) :])
            ids = ids[: 1 + next(at for at, token in enumerate(ids) if token in self.format.stop_ids(None, True))]
        parsed = self.format.parse(prompt, ids[:-1], True, chat.tools)
        self.contexts.append((prompt, ids))
        return self.transcript.add(Reply(ids, parsed.text, True, parsed.content, parsed.reasoning, parsed.calls))

    def ids(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def assert_only_the_replies_are_targets(self):
        found = [(each.ids[:at], each.ids[at]) for each in self.episode.segments for at in each.sampled]
        assert found == [(prompt + ids[:at], token) for prompt, ids in self.contexts for at, token in enumerate(ids)]


def without_space(text):
    return "".join(text.split())


@pytest.mark.sampled(8)
@pytest.mark.parametrize("name", TEMPLATES)
def test_each_prompt_is_what_the_template_writes_and_only_replies_are_targets(name):
    """A template that can't write tools plays a game instead."""
    playing = Playing(tokenizer := tokenizer_for(name))
    try:
        playing.format.example(Chat("row", [Turn("user", "Weigh it."), CALL, RESULT, CALL], TOOLS))
        script = [CALL, RESULT, CALL, RESULT]
    except InputError:
        playing, script = Playing(tokenizer, []), []
    script += [Turn("assistant", "It is 7 kg.", "I have it."), Turn("user", "Thanks."), Turn("assistant", "Welcome.")]
    for turn in script:
        if turn.role != "assistant":
            playing.transcript.tell(turn)
            continue
        expected = playing.format.template.apply(playing.transcript.chat, ask_for_reply=True)
        assert [call.arguments for call in playing.reply(turn).calls] == [call.arguments for call in turn.calls]
        assert without_space(tokenizer.decode(playing.contexts[-1][0])) == without_space(expected)
    playing.assert_only_the_replies_are_targets()
    assert playing.episode.failed_calls == 0


@pytest.mark.parametrize("name", FAMILIES)
def test_a_tools_result_extends_the_row_and_the_stop_token_is_not_repeated(name):
    playing = Playing(tokenizer_for(name))
    playing.reply(Turn("assistant", "", "I must weigh it." * playing.format.template.reasons, CALL.calls))
    for _ in range(3):
        playing.transcript.tell(RESULT)
        playing.reply(playing.contexts[0][1])
    (segment,) = playing.episode.segments
    stop = playing.contexts[0][1][-1]
    assert (stop, stop) not in zip(segment.ids, segment.ids[1:], strict=False)
    assert playing.tokenizer.decode(segment.ids).count("7 kg") == 3
    playing.assert_only_the_replies_are_targets()


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "qwen3_6", "gptoss", "glm4moe"])
def test_reasoning_that_a_template_drops_after_a_users_turn_begins_another_row(name):
    playing = Playing(tokenizer_for(name))
    playing.reply(Turn("assistant", "Which one?", "zqFIRST"))
    playing.transcript.tell(Turn("user", "The wool."))
    playing.reply(Turn("assistant", "Heavy.", "zqSECOND"))
    first, second = (playing.tokenizer.decode(each.ids) for each in playing.episode.segments)
    assert "zqFIRST" in first and "zqFIRST" not in second and "Which one?" in second
    playing.assert_only_the_replies_are_targets()


def test_qwen3_drops_its_empty_reasoning_after_a_tools_result():
    playing = Playing(tokenizer_for("qwen3"), enable_thinking=False)
    playing.reply(CALL)
    playing.transcript.tell(RESULT)
    playing.reply(Turn("assistant", "7 kg."))
    assert [playing.tokenizer.decode(each.ids).count("<think>") for each in playing.episode.segments] == [1, 1]
    playing.assert_only_the_replies_are_targets()


@given(
    st.lists(
        st.tuples(st.sampled_from(["", " ", "\n "]), st.integers(1, 9), st.text(max_size=12)), min_size=1, max_size=4
    )
)
def test_ids_that_rendering_again_would_change_are_kept(turns):
    """The model lays out its JSON and spells its words in its own way, and a tool returns any text."""
    playing = Playing(helpers.make_tokenizer(CHATML_TEMPLATE))
    for space, piece, result in turns:
        text = f'<tool_call>{space}{{"name":{space}"weigh","arguments":{{"item":"the loom weaves"}}}}</tool_call>'
        pieces = [playing.ids(text[at : at + piece]) for at in range(0, len(text), piece)]
        assert playing.reply([token for ids in pieces for token in ids] + [2]).calls
        playing.transcript.tell(Turn("tool", result))
    playing.reply([2])
    assert len(playing.episode.segments) == 1
    playing.assert_only_the_replies_are_targets()


@pytest.mark.parametrize("name", FAMILIES)
def test_a_result_that_spells_the_templates_tokens_stays_text(name):
    def control_tokens(result):
        playing = Playing(tokenizer_for(name))
        playing.reply(CALL)
        playing.transcript.tell(Turn("tool", result, extras=RESULT.extras))
        return [token for token in playing.transcript.next_prompt() if token in playing.tokenizer.added_tokens_decoder]

    template = ChatFormat(tokenizer_for(name)).template
    assert control_tokens("7 \ud800 " + "".join([*template.tokens, *template.stop_tokens, "</s>"])) == control_tokens(
        "7"
    )


@pytest.mark.parametrize("name", FAMILIES)
def test_a_result_that_overflows_the_context_ends_the_episode_at_its_last_reply(name):
    playing = Playing(tokenizer_for(name), longest=3000)
    playing.reply(CALL)
    playing.transcript.tell(Turn("tool", "x" * 3000, extras=RESULT.extras))
    assert playing.transcript.next_prompt() is None and playing.episode.cut_by == "episode_tokens"
    assert [each.ids for each in playing.episode.segments] == [[*playing.contexts[0][0], *playing.contexts[0][1]]]
    assert not playing.transcript.as_reply().ended


@pytest.mark.parametrize("name", FAMILIES)
def test_a_call_that_breaks_off_is_malformed_and_a_plain_answer_is_not(name):
    (sound := Playing(tokenizer_for(name))).reply(CALL)
    ids, playing = sound.contexts[0][1], Playing(sound.tokenizer)
    text = sound.tokenizer.decode(ids)
    assert not playing.reply(playing.ids(text[: text.index("wool")]) + ids[-1:]).calls
    assert playing.transcript.has_malformed_call and (playing.episode.calls, playing.episode.failed_calls) == (1, 1)
    playing.transcript.tell(Turn("user", "Again."))
    playing.reply(Turn("assistant", "It is heavy."))
    assert not playing.transcript.has_malformed_call


def test_a_call_with_half_of_a_surrogate_pair_is_malformed():
    playing = Playing(tokenizer_for("qwen2_5"))
    call = '<tool_call>\n{"name": "weigh", "arguments": {"item": "\\ud83d"}}\n</tool_call><|im_end|>'
    assert not playing.reply(playing.ids(call)).calls and playing.transcript.has_malformed_call
    playing.transcript.tell(Turn("user", "Again."))
    assert playing.transcript.next_prompt()


def test_two_calls_that_llama_3s_template_refuses_cut_the_episode_off():
    playing = Playing(tokenizer_for("llama3_1"))
    call = '{"name": "weigh", "parameters": {"item": "wool"}}'
    assert len(playing.reply(playing.ids(f"{call}{call}<|eot_id|>")).calls) == 2
    playing.transcript.tell(RESULT)
    assert playing.transcript.next_prompt() is None and playing.episode.cut_by == "template"
