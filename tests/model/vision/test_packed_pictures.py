"""Packed examples with pictures, against plain transformers on each example alone."""

import pytest
import torch
from transformers import AutoModelForImageTextToText

import treadle
from tests.support import helpers, seeing
from tests.support.seeing import FAMILIES, asking, saying
from treadle.data.batching.batches import collate
from treadle.distributed.ranks import Ranks
from treadle.model.loading.snapshots import local_folder
from treadle.model.self_check import with_pictures
from treadle.planning.auto import Machine
from treadle.planning.inputs.opening import locate_data
from treadle.planning.resolve import resolve
from treadle.training.build import build

CPU = torch.device("cpu")
FP32, BF16 = ["train.precision=fp32"], ["train.precision=bf16"]
CHATS = [
    [asking("the loom", "0.png"), saying("red wool")],
    [asking("the loom", "3.png"), saying("red wool")],  # Only its picture differs from the first's.
    [asking("the loom", "0.png"), saying("seven shuttles")],  # It shares the first's prompt.
    [asking("a thread"), saying("weaves")],
    [asking("wool and", "1.png", "2.png"), saying("under the loom")],
]


def learner_and_batch(model, chats, album, tmp_path, **changes):
    data = helpers.write_jsonl(tmp_path / "rows.jsonl", [{"messages": chat} for chat in chats])
    keys = {"model.path": model, "data.train": data, "data.image_root": album, "data.split": [1, 0, 0], "lora": None}
    recipe = helpers.recipe("finetune", helpers.QUICK | keys | {"data.shuffle": False, "data.pack": False}, changes)
    plan = resolve(recipe, locate_data(recipe), Machine("cpu", 1 << 34, 1, *Machine.abilities(CPU)))
    wrapped = build(plan, Ranks(), CPU).wrapped.eval()
    return wrapped, collate([plan.job.dataset.row(number) for number in range(len(chats))])


def logprobs(wrapped, batch):
    return wrapped(batch, lambda predictions: {"": predictions.logprobs()})[""]


def assert_as_in_transformers(folder, chats, album, tmp_path, is_packed=True, processor=None, **changes):
    wrapped, batch = learner_and_batch(folder, chats, album, tmp_path, **changes)
    assert wrapped.packed == is_packed
    plain = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    processor = processor or seeing.plain_processor(folder)
    expected = torch.cat([seeing.plain_reply_logprobs(plain, processor, chat, album) for chat in chats])
    torch.testing.assert_close(actual := logprobs(wrapped, batch), expected, atol=1e-4, rtol=1e-4)
    actual.mean().backward(), expected.mean().backward()
    trained = {name: each for name, each in wrapped.model.named_parameters() if each.requires_grad}
    ours, theirs = (
        torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in parameters])
        for parameters in (trained.values(), map(plain.get_parameter, trained))
    )
    assert (ours - theirs).norm() < 1e-4 * theirs.norm()
    return set(trained), dict(plain.named_parameters()).keys()


@pytest.mark.sampled(1)
@pytest.mark.parametrize("name", FAMILIES)
def test_losses_and_gradients_are_those_of_each_example_alone(name, seeing_model, album, tmp_path):
    trained, every = assert_as_in_transformers(
        seeing_model(name), CHATS, album, tmp_path, **{"model.train_vision": "all"}
    )
    assert trained == every


@pytest.mark.sampled(2)
@pytest.mark.parametrize("train_vision", ["none", "projector"])
@pytest.mark.parametrize("name", FAMILIES)
def test_only_the_parts_that_were_asked_for_train(name, train_vision, seeing_model, album, tmp_path):
    changes = {"model.train_vision": train_vision}
    trained, every = assert_as_in_transformers(seeing_model(name), CHATS, album, tmp_path, **changes)
    text = {name for name in every if any(word in name for word in ("language_model", "text_model", "lm_head"))}
    projector = {name for name in every if any(word in name for word in ("projector", "connector", "merger"))}
    assert projector and trained == text | (projector if train_vision == "projector" else set())


@pytest.mark.exhaustive
def test_smolvlm(album, tmp_path):
    one_tile = {"longest_edge": 256}
    folder = local_folder(seeing.SMOLVLM)
    processor = seeing.plain_processor(folder)
    processor.image_processor.do_image_splitting, processor.image_seq_len = False, 16
    processor.image_processor.size.longest_edge, processor.image_processor.max_image_size = 256, one_tile
    changes = {"model.train_vision": "all", "data.max_pixels": 256**2}
    assert_as_in_transformers(folder, CHATS[1:], album, tmp_path, processor=processor, **changes)


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3"])
@torch.no_grad()
def test_a_changed_picture_changes_only_its_own_example(name, seeing_model, album, tmp_path):
    changed = [CHATS[0], [asking("the loom", "6.png"), CHATS[1][1]], *CHATS[2:]]
    (wrapped, batch), (_, other) = (learner_and_batch(seeing_model(name), c, album, tmp_path) for c in (CHATS, changed))
    assert batch.input_ids.equal(other.input_ids)
    differences = (logprobs(wrapped, batch) - logprobs(wrapped, other)).abs().split(batch.target_counts)
    assert [bool(each.max() > 1e-3) for each in differences] == [False, True, False, False, False]
    assert max(each.max() for each in differences[:1] + differences[2:]) < 1e-5


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("qwen3_vl", ("treadle.model.vision.encoder.Vision._axes_of", lambda *_: None)),
        ("gemma3", ("treadle.model.vision.encoder.attends_both_ways", lambda model: False)),
    ],
)
def test_a_family_that_fails_the_self_check_runs_its_own_forward_pass(
    name, fault, seeing_model, album, tmp_path, monkeypatch
):
    monkeypatch.setattr(*fault)
    assert_as_in_transformers(seeing_model(name), CHATS, album, tmp_path, is_packed=False)
    plain, processor = (
        AutoModelForImageTextToText.from_pretrained(seeing_model(name)),
        seeing.plain_processor(seeing_model(name)),
    )
    prompts = [[asking("the loom", album / "0.png")], [asking("a thread")]]
    model = treadle.load(seeing_model(name), FP32)
    assert model.generate(prompts, max_tokens=6) == [seeing.plain_reply(plain, processor, each) for each in prompts]
    assert model.served.wrapped.packs(with_pictures=False) and not model.served.wrapped.packs(with_pictures=True)


def test_the_self_check_notices_pictures_that_share_a_prefix(seeing_model, monkeypatch):
    from treadle.model import shared_prefix, wrapper

    saved = treadle.load(seeing_model()).saved
    assert with_pictures.unsupported_reason(saved.config, saved.chat_format.processor, False) is None
    monkeypatch.setattr(wrapper, "sharing_of", lambda batch, rows: shared_prefix.sharing_of(batch))
    assert "changes its loss" in with_pictures.unsupported_reason(saved.config, saved.chat_format.processor, False)


def replies(model, prompts):
    """Returns each prompt's greedy tokens, with how many of its own were found in the cache."""
    requests = (treadle.TokenRequest(ids, 8, pictures=pictures) for ids, pictures in map(model.tokenised, prompts))
    found = {model.engine.submit(request): [[], 0] for request in requests}
    while not model.engine.is_idle:
        for delta in model.engine.step():
            found[delta.request] = [[*found[delta.request][0], *delta.tokens], delta.cached_tokens]
    return list(found.values())


@pytest.mark.sampled(1)
@pytest.mark.parametrize("name", FAMILIES)
def test_replies_are_those_of_transformers(name, seeing_model, album, monkeypatch):
    """In chunks that would divide a picture, and again from the prefix cache."""
    monkeypatch.setitem(treadle.inference.engine.PROMPT_TOKENS, "cpu", 7)
    plain, processor = (
        AutoModelForImageTextToText.from_pretrained(seeing_model(name)),
        seeing.plain_processor(seeing_model(name)),
    )
    later = [asking("wool", album / "1.png"), saying("red"), asking("and", album / "2.png", album / "0.png")]
    prompts = [[asking("the loom", album / f"{number}.png")] for number in (0, 3, 0)] + [later, [asking("a thread")]]
    model = treadle.load(seeing_model(name), FP32)
    model.engine.spare_tokens = 1000
    first, again = replies(model, prompts), replies(model, prompts[::-1])[::-1]
    for prompt, *found in zip(prompts, first, again, strict=True):
        inputs = seeing.plain_inputs(processor, prompt, ask_for_reply=True)
        options = {"max_new_tokens": 8, "do_sample": False, "eos_token_id": -1}
        output = plain.generate(**inputs, **options, output_logits=True, return_dict_in_generate=True)
        expected = torch.cat(output.logits).log_softmax(-1).max(-1)
        for tokens, _ in found:
            assert [token.id for token in tokens] == expected.indices.tolist()
            assert [token.logprob for token in tokens] == pytest.approx(expected.values.tolist(), abs=1e-4)
    assert abs(first[0][0][0].logprob - first[1][0][0].logprob) > 1e-3
    assert all(cached > 10 for _, cached in again[:4]) or name == "qwen3_5"
    assert model.served.wrapped.packs(with_pictures=True) and model.served.wrapped.vision.tower_passes == 4


@pytest.mark.sampled(1)
@pytest.mark.parametrize("name", FAMILIES)
def test_in_bf16_a_saved_model_takes_the_fast_path_and_its_own_agrees(name, seeing_model, album, monkeypatch, caplog):
    def first_logprob():
        ((tokens, _),) = replies(treadle.load(seeing_model(name), BF16), [[asking("the loom", album / "0.png")]])
        return tokens[0].logprob

    plain, processor = (
        AutoModelForImageTextToText.from_pretrained(seeing_model(name)),
        seeing.plain_processor(seeing_model(name)),
    )
    inputs = seeing.plain_inputs(processor, [asking("the loom", album / "0.png")], ask_for_reply=True)
    expected = plain(**inputs).logits[0, -1].log_softmax(-1).max().item()
    assert first_logprob() == pytest.approx(expected, abs=0.1)
    assert "own forward pass" not in caplog.text
    monkeypatch.setattr(with_pictures, "unsupported_reason", lambda *_: "a test says so")
    assert first_logprob() == pytest.approx(expected, abs=0.1)
    assert "own forward pass" in caplog.text
