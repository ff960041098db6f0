"""What real clients get from the server, compared with `treadle.load` and with transformers."""

import json

import jsonschema
import openai
import pytest
import torch
from tokenizers import Tokenizer, decoders, models, normalizers
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

import treadle
from tests.support import helpers
from tests.support.parrot import save_parrot
from tests.support.servers import serving
from treadle.data.chat.template import CHATML_TEMPLATE
from treadle.inference.serving.spelling import Spelling

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # as the client calls text completions

CHAT = [{"role": "user", "content": "the red loom"}]
TOOLS = [{"type": "function", "function": {"name": "dye", "parameters": {"type": "object"}}}]


@pytest.fixture(scope="module")
def logprobs_of(tiny_model):
    model = AutoModelForCausalLM.from_pretrained(tiny_model()).requires_grad_(False)
    return lambda ids: model(torch.tensor([ids])).logits[0].log_softmax(-1)


@pytest.mark.parametrize("stop", [None, ["e", "ol"]])
def test_seeded_choices_are_those_of_generate_whether_streamed_or_not(client, local, stop):
    settings = {"max_tokens": 60, "seed": 5, "top_p": 0.9, "stop": stop}
    expected = local.generate([CHAT] * 8, temperature=1.0, top_k=200, **settings)
    request = {"model": "tiny", "messages": CHAT, "n": 8, "extra_body": {"top_k": 200}, **settings}
    whole = client.chat.completions.create(**request)
    assert [choice.message.content for choice in whole.choices] == expected and len(set(expected)) > 4
    *chunks, last = client.chat.completions.create(**request, stream=True, stream_options={"include_usage": True})
    for index, choice in enumerate(whole.choices):
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == index]
        assert "".join(each.delta.content or "" for each in own) == expected[index]
        assert [each.finish_reason for each in own] == [None] * (len(own) - 1) + [choice.finish_reason]
    assert last.usage.completion_tokens == whole.usage.completion_tokens
    assert last.usage.prompt_tokens == len(local.encode(CHAT)) and last.usage.prompt_tokens_details.cached_tokens


def test_a_chats_log_probabilities_are_transformers_own(client, local, logprobs_of):
    extra = {"return_token_ids": True, "ignore_eos": True}
    reply = client.chat.completions.create(
        model="tiny", messages=CHAT, max_completion_tokens=30, seed=1, logprobs=True, top_logprobs=3, extra_body=extra
    )
    prompt, ids, entries = reply.prompt_token_ids, reply.choices[0].token_ids, reply.choices[0].logprobs.content
    assert prompt == local.encode(CHAT) and len(ids) == 30
    for entry, token, row in zip(entries, ids, logprobs_of(prompt + ids)[len(prompt) - 1 : -1], strict=True):
        found = [entry.logprob, *(each.logprob for each in entry.top_logprobs)]
        assert found == pytest.approx([row[token].item(), *row.topk(3).values.tolist()], abs=1e-4)
    spelt = bytes(byte for entry in entries for byte in entry.bytes)
    assert spelt.decode(errors="replace") == local.saved.tokenizer.decode(ids)


@pytest.mark.parametrize("stream", [False, True])
def test_echo_scores_a_prompt_without_generating(client, local, logprobs_of, stream):
    text = "the naïve loom weaves wool"
    ids = local.saved.tokenizer.encode(text)
    for prompt in (text, [text], ids, [ids]):
        reply = client.completions.create(
            model="tiny", prompt=prompt, max_tokens=0, echo=True, logprobs=1, stream=stream
        )
        (choice,) = (list(reply)[-1] if stream else reply).choices
        scores, expected = choice.logprobs, logprobs_of(ids)[range(len(ids) - 1), ids[1:]].tolist()
        assert choice.text == text and scores.token_logprobs == pytest.approx([None, *expected], abs=1e-4)
        assert all(text.startswith(*pair) for pair in zip(scores.tokens, scores.text_offset, strict=True))


def test_text_completions_are_those_of_a_raw_model(client, tiny_model):
    raw = treadle.load(tiny_model(), ["train.device=cpu", "train.precision=fp32"], raw=True)
    reply = client.completions.create(model="tiny", prompt=["the", "red wool"], n=2, seed=3)
    expected = raw.generate(["the", "the", "red wool", "red wool"], seed=3, temperature=1.0, max_tokens=16)
    assert [choice.text for choice in reply.choices] == expected


def test_an_unstated_length_is_the_rest_of_the_context(client):
    reply = client.chat.completions.create(model="tiny", messages=CHAT, extra_body={"ignore_eos": True})
    assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (256, "length")


def test_replies_are_held_to_a_schema_or_to_choices(client, local):
    schema = {
        "type": "object",
        "properties": {"a": {"type": "boolean"}},
        "required": ["a"],
        "additionalProperties": False,
    }
    form = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema, "strict": True}}
    request = {"model": "tiny", "messages": CHAT, "n": 4, "seed": 0}
    for shape in ({"response_format": form}, {"structured_outputs": {"json": schema}}):
        for choice in client.chat.completions.create(**request, extra_body=shape).choices:
            jsonschema.validate(json.loads(choice.message.content), schema)
    for choices in (["red", "布"], ["<think>", "a<s>"]):
        reply = client.chat.completions.create(**request, extra_body={"structured_outputs": {"choice": choices}})
        expected = local.generate([CHAT] * 4, temperature=1.0, seed=0, choices=choices)
        assert [choice.message.content for choice in reply.choices] == expected and set(expected) <= set(choices)
    reply = client.chat.completions.create(**request, response_format={"type": "json_object"}, max_tokens=4)
    assert all(choice.message.content.lstrip().startswith("{") for choice in reply.choices)


def test_reasoning_and_calls_come_apart_after_earlier_calls_and_results(tmp_path):
    tokenizer = helpers.make_tokenizer("{{ mood }}" + CHATML_TEMPLATE)

    def chat(role, content, arguments):
        call = {"id": "c1", "type": "function", "function": {"name": "dye", "arguments": arguments}}
        called = {"role": "assistant", "content": "", "tool_calls": [call]}
        return [
            {"role": role, "content": content},
            *CHAT,
            called,
            {"role": "tool", "content": "ok", "tool_call_id": "c1"},
        ]

    says = (
        '<think>\nHm 😀\n</think>\n\nOnce more.\n<tool_call>\n{"name": "dye", "arguments": {"c": "布"}}\n</tool_call>'
    )
    save_parrot(tmp_path, tokenizer, chat("system", "Dye.", {"c": 1}), f"{says}<|im_end|>", tools=TOOLS, mood="calm")
    messages = chat("developer", [{"type": "text", "text": "Dye."}], '{"c": 1}')
    request = {"model": "m", "messages": messages, "tools": TOOLS, "temperature": 0, "max_tokens": 200}
    request["extra_body"] = {"chat_template_kwargs": {"mood": "calm"}}
    with serving(tmp_path, name="m") as url, openai.OpenAI(base_url=f"{url}/v1", api_key="none") as client:
        with client.chat.completions.stream(**request) as stream:
            streamed = stream.until_done().current_completion_snapshot
        for reply in (client.chat.completions.create(**request), streamed):
            message = reply.choices[0].message
            assert (message.content, message.reasoning_content, message.reasoning) == ("Once more.", "Hm 😀", "Hm 😀")
            ((name, arguments),) = [(each.function.name, each.function.arguments) for each in message.tool_calls]
            assert (name, json.loads(arguments), reply.choices[0].finish_reason) == ("dye", {"c": "布"}, "tool_calls")
        assert not client.chat.completions.create(**request, tool_choice="none").choices[0].message.tool_calls


def test_tokens_of_a_sentencepiece_vocabulary_keep_their_spaces_and_bytes():
    vocabulary = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "▁a"]
    backend = Tokenizer(models.BPE({each: i for i, each in enumerate(vocabulary)}, [("▁", "a")], byte_fallback=True))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    spelling = Spelling(tokenizer := PreTrainedTokenizerFast(tokenizer_object=backend))
    assert b"".join(map(spelling.bytes_of, tokenizer.encode("a 布 aa"))).decode() == " a 布 aa"


def test_models_are_listed_and_an_unknown_one_is_not_found(client):
    assert [model.id for model in client.models.list()] == ["tiny"] == [client.models.retrieve("tiny").id]
    with pytest.raises(openai.NotFoundError, match="has tiny"):
        client.chat.completions.create(model="other", messages=CHAT)


@pytest.mark.exhaustive
def test_the_evaluation_harness_works_unchanged(server, local, tiny_model, logprobs_of, tmp_path):
    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager

    rows = [{"q": "the red", "options": ["loom", "naïve wool"]}, {"q": "seven", "options": ["thread", "布"]}]
    data = {"data_files": {"test": str(helpers.write_jsonl(tmp_path / "rows.jsonl", rows))}, "cache_dir": str(tmp_path)}
    task = {"dataset_path": "json", "dataset_kwargs": data, "test_split": "test", "doc_to_text": "q"}
    tasks = {
        "pick": {"output_type": "multiple_choice", "doc_to_choice": "options", "doc_to_target": 0},
        "say": {"doc_to_target": "q", "generation_kwargs": {"until": ["."], "max_gen_toks": 8}},
    }
    for name, own in tasks.items():
        metric = {"metric": "acc" if name == "pick" else "exact_match", "aggregation": "mean", "higher_is_better": True}
        (tmp_path / f"{name}.yaml").write_text(json.dumps(task | own | {"task": name, "metric_list": [metric]}))
    manager = TaskManager(include_path=tmp_path, include_defaults=False)

    def samples(kind, path, name, arguments, **options):
        arguments |= {"model": "tiny", "base_url": f"{server.url}/v1/{path}"}
        results = simple_evaluate(kind, arguments, [name], task_manager=manager, bootstrap_iters=0, **options)
        return [sample["filtered_resps"] for sample in results["samples"][name]]

    tokenizer = AutoTokenizer.from_pretrained(tiny_model())
    arguments = {"tokenizer": str(tiny_model()), "tokenizer_backend": "huggingface", "batch_size": 3}
    for row, scores in zip(rows, samples("local-completions", "completions", "pick", arguments), strict=True):
        for option, (score, _) in zip(row["options"], scores, strict=True):
            start, ids = len(tokenizer.encode(row["q"])), tokenizer.encode(f"{row['q']} {option}")
            assert score == pytest.approx(
                logprobs_of(ids)[range(start - 1, len(ids) - 1), ids[start:]].sum().item(), abs=1e-4
            )
    said = samples("local-chat-completions", "chat/completions", "say", {}, apply_chat_template=True)
    assert [each[0] for each in said] == local.generate([row["q"] for row in rows], max_tokens=8, stop=".")
