"""The sampler against transformers, against itself at other batch sizes, and against the model's distribution."""

import json
import random
from collections import Counter

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TopKLogitsWarper, TopPLogitsWarper

import treadle
from tests.model.architectures import sweep, tiny
from tests.support import helpers
from treadle.inference import engine
from treadle.inference.engine import scheduler
from treadle.inference.engine.draws import Draw, next_tokens
from treadle.inference.engine.requests import TokenRequest
from treadle.inference.sampler import Request, Sampling
from treadle.model.attention import kv_cache
from treadle.model.cpu import kernels
from treadle.model.decoding import native

FP32 = ["train.precision=fp32", "train.device=cpu"]
THIS_YEARS = ["qwen3_5", "gpt_oss", "llama4", "gemma3", "mistral3", "deepseek_v3", "lfm2"]
OTHERS = ["qwen3_next", "qwen3_vl", "gemma4", "glm4_moe", "olmo3", "mamba"]


def prompts(count, seed=0):
    """With a start that all share, and some that are alike to the end."""
    draw = random.Random(seed)
    start = draw.choices(range(3, 300), k=6)
    different = [start + draw.choices(range(3, 300), k=draw.choice([1, 3, 9, 20, 70])) for _ in range(count)]
    return [*different, different[0], different[-1], [7]]


def their_greedy_replies(model, prompts, max_tokens, stops):
    options = {"max_new_tokens": max_tokens, "do_sample": False, "eos_token_id": sorted(stops), "pad_token_id": 0}
    inputs = (torch.tensor([ids]) for ids in prompts)
    return [model.generate(x, attention_mask=x >= 0, **options)[0, x.shape[1] :].tolist() for x in inputs]


def replies(sampler, prompts, sampling):
    return [reply.ids for reply in sampler.sample(map(Request, prompts, range(len(prompts))), sampling)]


@pytest.fixture
def cramped(monkeypatch):
    """Prompts take several passes, and replies outgrow their places."""
    monkeypatch.setitem(engine.PROMPT_TOKENS, "cpu", 24)
    monkeypatch.setattr(scheduler, "FIRST_ROOM", 4)
    monkeypatch.setattr(kv_cache, "MOST_SCORES", 2000)


@pytest.mark.parametrize("name", [*helpers.ARCHITECTURES, *helpers.LESS_TESTED])
@pytest.mark.sampled(1)
def test_greedy_replies_are_those_of_transformers(name, tiny_model, cramped, capsys):
    sampler = treadle.load(tiny_model(name), [*FP32, "eval.micro_batch=3"]).sampler
    # In transformers 5.17, SDPA leaves out Gemma 2's soft cap.
    model = AutoModelForCausalLM.from_pretrained(tiny_model(name), attn_implementation="eager")
    assert replies(sampler, prompts(4), Sampling(14)) == their_greedy_replies(model, prompts(4), 14, sampler.stop_ids)
    warnings = capsys.readouterr().err
    assert "one example at a time" in warnings if name == "bloom" else "Warning" not in warnings


@pytest.mark.parametrize("name", [*THIS_YEARS, *(pytest.param(name, marks=pytest.mark.exhaustive) for name in OTHERS)])
@pytest.mark.sampled(1)
def test_so_are_those_of_this_years_families(name, tmp_path, cramped, capsys):
    sampler = treadle.load(folder := tiny.save_tiny(name, tmp_path), [*FP32, "eval.micro_batch=4"]).sampler
    assert ("one example at a time" if name == "mamba" else "") in (warnings := capsys.readouterr().err)
    assert "KV cache" not in warnings
    expected = their_greedy_replies(sweep.opened(name, folder), prompts(3), 10, sampler.stop_ids)
    assert replies(sampler, prompts(3), Sampling(10)) == expected


@pytest.mark.parametrize("name", ["gemma2", "mistral"])
def test_and_without_the_cpu_kernels_as_on_other_devices(name, tiny_model, cramped, monkeypatch):
    expected = replies(treadle.load(tiny_model(name), FP32).sampler, prompts(4), Sampling(14))
    monkeypatch.setattr(kernels, "library", lambda: None)
    monkeypatch.setattr(
        kv_cache.KvCache, "new_pool", lambda self, like: like.new_full((self.slots + 1, *like.shape[1:]), torch.nan)
    )
    assert replies(treadle.load(tiny_model(name), FP32).sampler, prompts(4), Sampling(14)) == expected


def test_the_arguments_of_the_flash_kernel(tiny_model, cramped, monkeypatch):
    """Against a stand-in that does what FlashAttention's source says of them."""

    def flash(q, k, v, offsets, starts, most_q, most_k, dropout, causal, debug, *, scale, seqused_k, **window):
        assert offsets.dtype == starts.dtype == seqused_k.dtype == torch.int32 and causal
        assert len(offsets) == len(starts) == len(seqused_k) + 1 and (most_q, most_k) == (
            offsets.diff().max(),
            seqused_k.max(),
        )
        outputs = []
        for queries, start, length in zip(q.split(offsets.diff().tolist()), starts, seqused_k.tolist(), strict=False):
            behind = torch.arange(length - len(queries), length)[:, None] - torch.arange(length)
            visible = (behind >= 0) & (behind <= window.get("window_size_left", length))
            heads = (each.transpose(0, 1) for each in (queries, k[start : start + length], v[start : start + length]))
            outputs.append(
                torch.nn.functional.scaled_dot_product_attention(*heads, visible, scale=scale, enable_gqa=True)
            )
        return [torch.cat(outputs, 1).transpose(0, 1)]

    sampler = treadle.load(tiny_model("mistral"), FP32).sampler
    monkeypatch.setattr(native, "BACKBONES", ())
    expected = replies(sampler, prompts(4), Sampling(14))
    sampler.engine.reset()
    monkeypatch.setattr(kv_cache.CacheStep, "_takes_flash", lambda *_: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", flash)
    assert replies(sampler, prompts(4), Sampling(14)) == expected


def test_a_cache_that_fails_its_self_check_gives_way_to_generate(tiny_model, monkeypatch, capsys):
    expected = replies(treadle.load(tiny_model("mistral"), FP32).sampler, prompts(2), Sampling(14, 0.9, 0.8))
    monkeypatch.setattr(kv_cache, "_earliest", lambda positions, scoring: positions * 0)  # forgets the window
    assert replies(treadle.load(tiny_model("mistral"), FP32).sampler, prompts(2), Sampling(14, 0.9, 0.8)) == expected
    assert "the KV cache changes the logits" in capsys.readouterr().err


def test_a_long_prompt_does_not_rescale_the_positions_of_a_short_one(tmp_path):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [8.0] * 4}
    limit = {"original_max_position_embeddings": 48}
    folder = helpers.save_tiny_model("phi3", tmp_path, rope_parameters=rope | limit, **limit)
    sampler, some = treadle.load(folder, FP32).sampler, [list(range(3, 23)), list(range(3, 70)), list(range(9, 19))]
    expected = their_greedy_replies(AutoModelForCausalLM.from_pretrained(folder), some, 8, sampler.stop_ids)
    assert replies(sampler, some, Sampling(8)) == expected


@helpers.needs_shared
@pytest.mark.exhaustive
def test_greedy_replies_of_a_real_model():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    rows = (helpers.SHARED / "gsm8k-train-2000.jsonl").read_text().splitlines()[:5]
    texts = [*(json.loads(row)["question"] for row in rows), "What is the capital of France?"]
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
        AutoTokenizer.from_pretrained(name),
    )
    chats = [[{"role": "user", "content": text}] for text in texts]
    ids = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    expected = their_greedy_replies(model, ids, 64, [tokenizer.eos_token_id])
    assert min(map(len, expected)) < 64
    assert treadle.load(name, FP32).generate(texts, max_tokens=64) == tokenizer.batch_decode(
        expected, skip_special_tokens=True
    )


@pytest.mark.sampled(1)
@pytest.mark.parametrize("name", ["llama", "qwen3_5_text", "mixtral"])
def test_seeded_samples_do_not_depend_on_the_batch(name, tiny_model):
    sampler, sampling, found = treadle.load(tiny_model(name), FP32).sampler, Sampling(12, 0.9, 0.95), []
    for sampler.engine.batch in (1, 2, 5, 32):
        sampler.engine.reset()
        found.append(replies(sampler, prompts(6), sampling))
    assert all(each == found[0] for each in found) and found[0][0] != found[0][6], "prompts 0 and 6 are the same"
    assert next(sampler.sample([Request(prompts(6)[3], 3)], sampling)).ids == found[0][3]


@pytest.mark.parametrize("name", ["llama", "qwen3_5_text"])
def test_what_prompts_share_is_computed_once(name, tiny_model):
    sampler, start = treadle.load(tiny_model(name), FP32).sampler, list(range(10, 50))
    groups = [[*start, *range(first, first + 10)] for first in (100, 200) for _ in range(8)]
    found = replies(sampler, groups, Sampling(5, 1.0))
    assert sampler.engine.computed_tokens == 40 + 2 * 9 + sum(map(len, found))


def test_requests_are_read_only_as_there_is_room(tiny_model):
    sampler, read = treadle.load(tiny_model(), [*FP32, "eval.micro_batch=4"]).sampler, []
    endless = (read.append(number) or Request([5, 6, 7], number) for number in range(10**9))
    for done, _ in zip(range(60), sampler.sample(endless, Sampling(3, 1.0)), strict=False):
        assert len(read) <= done + 3 * 4


def chi_square_excess(counts, probabilities):
    """In standard deviations, with rare outcomes pooled."""
    assert not counts[probabilities == 0].any()
    expected = probabilities * counts.sum()
    is_common = expected >= 10
    seen, wanted = (np.append(each[is_common], each[~is_common].sum()) for each in (counts, expected))
    degrees = (wanted > 0).sum() - 1
    return (((seen - wanted)[wanted > 0] ** 2 / wanted[wanted > 0]).sum() - degrees) / (2 * degrees) ** 0.5


def their_distribution(logits, temperature, top_p, top_k=0):
    logits = TopKLogitsWarper(top_k)(None, logits / temperature) if top_k else logits / temperature
    return TopPLogitsWarper(top_p)(None, logits).softmax(-1).double().numpy()


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("temperature", "top_p", "top_k"), [(1, 1, 0), (0.6, 0.9, 0), (3, 0.8, 0), (1.5, 0.9, 40), (2, 1, 700)]
)
def test_draws_follow_the_distribution(temperature, top_p, top_k):
    logits = 2 * torch.randn(1, 1500, generator=torch.Generator().manual_seed(0))
    request = TokenRequest([0], 1, temperature, top_p, top_k)
    tokens = next_tokens(
        logits.expand(6000, -1), [Draw(request, np.random.default_rng(seed)) for seed in range(6000)], {}
    )
    counts = np.bincount([token.id for token in tokens.values()], minlength=1500)
    assert chi_square_excess(counts, their_distribution(logits, temperature, top_p, top_k)[0]) < 4
    assert chi_square_excess(counts, their_distribution(logits, temperature * 1.3, 1)[0]) > 6, "the test has power"


def test_samples_of_two_tokens_follow_the_model(tiny_model):
    """Jointly, which fails if a sample's draws are not independent."""
    model, prompt, settings = AutoModelForCausalLM.from_pretrained(tiny_model()), [9, 40, 41, 42, 43], (0.2, 0.7)
    with torch.no_grad():
        logits = model(torch.tensor([[*prompt, token] for token in range(model.config.vocab_size)])).logits
    joint = their_distribution(logits[:1, -2], *settings).T * their_distribution(logits[:, -1], *settings)
    sampler = treadle.load(tiny_model(), [*FP32, "eval.micro_batch=128"]).sampler
    sampler.stop_ids, counts = set(), np.zeros_like(joint)
    for pair, count in Counter(map(tuple, replies(sampler, [prompt] * 3000, Sampling(2, *settings)))).items():
        counts[pair] = count
    assert (3000 * joint >= 10).sum() > 20 and chi_square_excess(counts.ravel(), joint.ravel()) < 4


@pytest.mark.parametrize("name", ["llama", "bloom"])
def test_a_reply_ends_before_a_stop_string(name, tiny_model):
    model, settings = treadle.load(tiny_model(name), FP32), {"max_tokens": 60, "temperature": 1, "seed": 1}
    (whole,) = model.generate(["wool"], **settings)
    stop = next(part for at in range(10, len(whole)) if (part := whole[at : at + 3]).isascii())
    before = model.engine.computed_tokens
    assert model.generate(["wool"], stop=["never", stop], **settings) == [whole[: whole.index(stop)]]
    assert model.engine.computed_tokens - before < before


def test_texts_and_chats_and_what_is_neither(tiny_model):
    model = treadle.load(tiny_model(), overrides=FP32)
    text, chat = model.generate(["wool", [{"role": "user", "content": "wool"}]], max_tokens=6)
    assert text == chat == treadle.generate(tiny_model(), "wool", max_tokens=6, temperature=0, overrides=FP32)
    assert model.generate([]) == []
    for bad, message in [
        ("wool", "a list"),
        ([{"role": "user"}], "a list"),
        (["a", 3], "Prompt 1"),
        (["布" * 999], "context"),
    ]:
        with pytest.raises(treadle.InputError, match=message):
            model.generate(bad)
    model.served.wrapped.model.model.norm.weight.fill_(torch.nan)
    for temperature in (0, 1):
        with pytest.raises(treadle.TreadleError, match="not finite"):
            model.generate(["wool"], temperature=temperature, top_p=0.5)
