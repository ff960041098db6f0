"""The engine's tokens and log-probabilities against transformers and the trainer, however its requests come and go."""

import threading

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

import treadle
from tests.inference.test_sampler import FP32, cramped, prompts  # noqa: F401
from tests.support import helpers
from treadle import TokenRequest
from treadle.model.decoding import native
from treadle.types import Batch

KINDS = ["llama", "qwen3", "gemma2", "qwen3_5_text", "bloom"]  # native, through modules, recurrent, and `generate`


def drain(engine):
    """Return the deltas of each request."""
    found = {}
    while not engine.is_idle:
        for delta in engine.step():
            found.setdefault(delta.request, []).append(delta)
    return found


def answers(engine, requests):
    numbers = [engine.submit(request) for request in requests]
    found = drain(engine)
    return [[token for delta in found[number] for token in delta.tokens] for number in numbers]


def ids_of(tokens):
    return [token.id for token in tokens]


def mixed_requests(count=3, **options):
    kinds = [{}, {"temperature": 1.0}, {"temperature": 0.7, "top_p": 0.8}, {"temperature": 1.3, "top_k": 5}]
    return [
        TokenRequest(prompt, 5 + number, seed=number, **kinds[number % 4], **options)
        for number, prompt in enumerate(prompts(count))
    ]


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", KINDS)
@pytest.mark.usefixtures("cramped")
@torch.no_grad()
def test_log_probabilities_are_those_of_transformers_and_of_the_trainer(name, tiny_model):
    model = treadle.load(tiny_model(name), FP32)
    assert bool(model.engine.longest_cached) == (name != "bloom"), "also when it is loaded without gradients"
    theirs = AutoModelForCausalLM.from_pretrained(tiny_model(name), attn_implementation="eager")
    requests = mixed_requests(alternatives=3, scores_prompt=True) + mixed_requests(alternatives=3)
    numbers = [model.engine.submit(request) for request in requests]
    found = drain(model.engine)
    for number, request in zip(numbers, requests, strict=True):
        reply = [token for delta in found[number] for token in delta.tokens]
        tokens, ids = [*found[number][0].prompt, *reply], torch.tensor(request.prompt + ids_of(reply))
        assert len(tokens) == request.max_tokens + (len(request.prompt) - 1) * request.scores_prompt
        expected = theirs(ids[None, :-1]).logits[0].log_softmax(-1)[-len(tokens) :]
        places, length = torch.arange(len(ids) - 1), (len(ids) - 1,)
        batch = Batch(ids[:-1], places, places, ids[1:], length, length)
        trainers = model.served.wrapped(batch, lambda predictions: {"own": predictions.logprobs()})["own"]
        actual = torch.tensor([token.logprob for token in tokens])
        torch.testing.assert_close(actual, expected.gather(1, ids[-len(tokens) :, None])[:, 0], atol=1e-4, rtol=0)
        torch.testing.assert_close(actual, trainers[-len(tokens) :], atol=1e-4, rtol=0)
        others = torch.tensor([token.alternatives for token in tokens])
        assert others[..., 0].long().equal(expected.topk(3).indices)
        torch.testing.assert_close(others[..., 1], expected.topk(3).values, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.sampled(3)
def test_a_reply_is_the_same_alone_among_others_and_with_a_warm_cache(name, tiny_model):
    engine, requests = treadle.load(tiny_model(name), FP32).engine, mixed_requests()
    together, warm, alone = answers(engine, requests), answers(engine, requests), []
    for request in requests:
        engine.reset()
        alone += answers(engine, [request])
    assert list(map(ids_of, together)) == list(map(ids_of, warm)) == list(map(ids_of, alone))
    assert name not in ("llama", "qwen3") or together == warm == alone, "the native decoder repeats every bit"


@pytest.mark.parametrize("name", ["llama", "gemma2", "qwen3_5_text"])
def test_a_later_turn_pays_only_for_its_new_tokens(name, tiny_model):
    engine, history = treadle.load(tiny_model(name), FP32).engine, list(range(10, 50))
    for turn in range(5):
        before, number = engine.computed_tokens, engine.submit(request := TokenRequest(history, 6, 1.0, seed=turn))
        deltas = drain(engine)[number]
        assert engine.computed_tokens - before == (4 if turn else 40) + 5
        assert deltas[0].cached_tokens == (len(history) - 4 if turn else 0)
        history = history + [delta.tokens[0].id for delta in deltas] + [7, 8, 9]
    engine.reset()
    assert ids_of(answers(engine, [request])[0]) == history[-9:-3]


@pytest.mark.parametrize("name", ["llama", "qwen3_5_text", "bloom"])
@pytest.mark.usefixtures("cramped")
def test_a_cancelled_request_frees_its_place_and_changes_no_other(name, tiny_model):
    engine, threads = treadle.load(tiny_model(name), [*FP32, "eval.micro_batch=2"]).engine, threading.active_count()
    request = TokenRequest(list(range(10, 70)), 8, 1.0, seed=1)
    expected = ids_of(answers(engine, [request])[0])
    for steps in (0, 1, 5):
        engine.reset()
        endless = [engine.submit(TokenRequest(request.prompt, 150)) for _ in range(3)]
        wanted = engine.submit(request)
        assert all(delta.request in endless for _ in range(steps) for delta in engine.step())
        for number in endless * 2:
            engine.cancel(number)
        found = drain(engine)
        assert list(found) == [wanted] and [delta.tokens[0].id for delta in found[wanted]] == expected
    assert threading.active_count() == threads


def test_why_a_reply_ends(tiny_model):
    engine, prompt = treadle.load(tiny_model(), FP32).engine, [5, 6, 7]
    first = answers(engine, [TokenRequest(prompt, 1)])[0][0].id
    cases = [
        (TokenRequest(prompt, 9, stop_ids={first}), 1, "stop"),
        (TokenRequest(prompt, 9), 9, "length"),
        (TokenRequest(prompt, 0), 0, "length"),
        (TokenRequest(prompt, 0, scores_prompt=True, stop_ids={first}), 0, "length"),
        (TokenRequest([5] * 254, 9), 2, "length"),
        (TokenRequest([5] * 300, 9), 0, "length"),
    ]
    numbers = [engine.submit(request) for request, *_ in cases]
    found = drain(engine)
    for number, (request, count, finish) in zip(numbers, cases, strict=True):
        assert [delta.finish for delta in found[number]] == [*[None] * (count - 1), finish]
        assert sum(len(delta.tokens) for delta in found[number]) == count
        assert len(found[number][0].prompt) == 2 * request.scores_prompt
    for bad in ({"prompt": []}, {"prompt": [9999]}, {"prompt": [1], "adapter": "x"}, {"prompt": [1], "top_p": 0}):
        with pytest.raises(treadle.InputError):
            engine.submit(TokenRequest(**bad))


class Only:
    """A constraint that allows the given tokens, and gives up after `patience` of them."""

    def __init__(self, tokens, patience=99):
        self.bits, self.patience = np.packbits(np.isin(np.arange(64), tokens), bitorder="little"), patience

    def allowed(self):
        if not self.patience:
            raise treadle.TreadleError("too hard")
        return self.bits

    def advance(self, token):
        self.patience -= 1


@pytest.mark.parametrize("name", ["llama", "bloom"])
def test_a_constraint_holds_its_own_reply_and_fails_alone(name, tiny_model):
    engine, free = treadle.load(tiny_model(name), FP32).engine, TokenRequest([5, 6], 20, 1.0)
    expected = ids_of(answers(engine, [free])[0])
    held, failing = (TokenRequest([5, 6], 20, 1.0, 0.99, constraint=Only([9, 40], patience)) for patience in (99, 3))
    numbers = [engine.submit(request) for request in (free, held, failing)]
    free, held, failing = map(drain(engine).get, numbers)
    assert [delta.tokens[0].id for delta in free] == expected and {delta.tokens[0].id for delta in held} == {9, 40}
    assert [delta.error for delta in failing] == [None, None, None, "too hard"] and failing[-1].finish == "error"


def test_an_interrupted_step_leaves_a_sound_engine(tiny_model, monkeypatch):
    engine, requests = treadle.load(tiny_model(), FP32).engine, mixed_requests()
    expected = answers(engine, requests)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(engine, "_append", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        answers(engine, requests)
    assert engine.is_idle and answers(engine, requests) == expected


WIDE = {"hidden_size": 64, "intermediate_size": 128}


def native_and_not(folder, overrides, monkeypatch):
    """Return a model, and the log-probabilities of one prompt from the native decoder and from the model's modules."""
    model, request = treadle.load(folder, overrides), TokenRequest(list(range(10, 24)), 0, scores_prompt=True)
    runs, run = [], native.Blocks.run
    monkeypatch.setattr(native.Blocks, "run", lambda *how: runs.append(1) or run(*how))
    number = model.engine.submit(request)
    ours = torch.tensor([token.logprob for token in drain(model.engine)[number][0].prompt])
    assert len(runs) == 2, "once in its self-check, and once for the prompt"
    with monkeypatch.context() as patch:
        patch.setattr(native.kernels, "library", lambda: None)
        engine = treadle.load(folder, overrides).engine
        number = engine.submit(request)
        return model, ours, torch.tensor([token.logprob for token in drain(engine)[number][0].prompt])


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("name", "stored"), [("llama", torch.bfloat16), ("qwen2", torch.float16), ("mistral", torch.bfloat16)]
)
def test_weights_stay_in_16_bits_on_a_cpu_and_change_no_result(name, stored, finetune, tmp_path, monkeypatch):
    folder = helpers.save_tiny_model(name, tmp_path / "model")
    AutoModelForCausalLM.from_pretrained(folder, dtype=stored).save_pretrained(folder)
    for path in [folder, *[finetune({"model.path": folder, "train.steps": 2}).output] * (name == "llama")]:
        model, ours, expected = native_and_not(path, FP32, monkeypatch)
        torch.testing.assert_close(ours, expected, atol=1e-4, rtol=0)
        assert model.served.wrapped.model.model.layers[0].mlp.up_proj.weight.dtype is stored


def test_an_architecture_that_reads_its_weights_itself_keeps_them_in_fp32(tmp_path, monkeypatch):
    from transformers.models.llama.modeling_llama import LlamaMLP

    folder = helpers.save_tiny_model("llama", tmp_path)
    AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).save_pretrained(folder)
    monkeypatch.setattr(
        LlamaMLP, "forward", lambda mlp, x: mlp.down_proj(mlp.up_proj(x).to(mlp.up_proj.weight.dtype).float())
    )
    assert {each.dtype for each in treadle.load(folder, FP32).served.wrapped.parameters()} == {torch.float32}


def test_int8_weights_on_request(tmp_path, finetune, monkeypatch):
    folder = helpers.save_tiny_model("llama", tmp_path / "model", **WIDE, num_key_value_heads=4)
    adapter = finetune({"model.path": folder, "train.steps": 2}).output
    model, ours, expected = native_and_not(adapter, [*FP32, "train.int8=true"], monkeypatch)
    exact = native_and_not(adapter, FP32, monkeypatch)[1]
    assert 1e-3 < (ours - exact).abs().max() < 0.15 and (ours - expected).abs().max() < 0.05
    assert model.served.wrapped.model.model.layers[0].mlp.up_proj.weight.nbytes == 64 * 128


@pytest.mark.sampled(1)
@pytest.mark.parametrize("changes", [{}, {"ternary.norm": "all", "ternary.head": True}], ids=str)
def test_ternary_weights_stay_in_two_bits_on_a_cpu(changes, ternarize, monkeypatch):
    run = ternarize({"train.steps": 2} | changes).output
    _, ours, expected = native_and_not(run, ["train.precision=bf16", "train.device=cpu"], monkeypatch)
    torch.testing.assert_close(ours, expected, atol=0.1, rtol=0)
    model, ours, expected = native_and_not(run, FP32, monkeypatch)
    torch.testing.assert_close(ours, expected, atol=helpers.TERNARY_TOLERANCE, rtol=0)
    assert model.served.wrapped.model.model.layers[0].mlp.up_proj.weight.nbytes == 48 * 64 // 4


def test_the_native_decoder_in_bf16(tiny_model, monkeypatch):
    _, ours, expected = native_and_not(tiny_model("qwen3"), ["train.precision=bf16", "train.device=cpu"], monkeypatch)
    torch.testing.assert_close(ours, expected, atol=0.1, rtol=0)


def test_a_model_that_the_native_decoder_gets_wrong_runs_through_its_modules(tiny_model):
    model, request = treadle.load(tiny_model(), FP32), TokenRequest([5, 6, 7], 1, scores_prompt=True)
    inner = model.served.wrapped.model
    inner.model.layers[0].mlp.register_forward_hook(lambda module, inputs, output: 3 * output)
    (token,) = answers(model.engine, [request])[0]
    with model.served.transformers_model():
        expected = inner(torch.tensor([request.prompt])).logits[0, -1].log_softmax(-1)[token.id]
    assert token.logprob == pytest.approx(float(expected), abs=1e-4)
