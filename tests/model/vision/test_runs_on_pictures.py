"""Whole runs on pictures: the same on every backend, resumed exactly, and exported for plain transformers."""

import json
import shutil

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForImageTextToText

import treadle
from tests.support import helpers, seeing
from tests.support.helpers import assert_identical_runs, assert_same_run
from tests.support.seeing import FAMILIES, asking
from treadle.files import digest
from treadle.inference.chat import Chat
from treadle.model.vision import feature_cache

FP32 = ["train.precision=fp32"]
LAYOUTS = {
    "ddp": {"parallel.backend": "ddp"},
    "fsdp": {"parallel.backend": "fsdp"},
    "deepspeed2": {"parallel.zero_stage": 2},
    "deepspeed3": {"parallel.zero_stage": 3},
    "context": {"parallel.context": 2},
}
# In the order of the file, every other step gives one rank only rows without pictures, and the ranks' numbers differ.
UNEVEN = {"data.shuffle": False, "data.split_by": "position", "data.pack": False, "train.global_batch": 2}
UNEVEN |= {"train.steps": 6, "optim.lr": 1e-3, "optim.weight_decay": 0.1, "eval.every": 3, "log.samples": 2}
UNEVEN |= {"log.sample_tokens": 3}


def quick_or_not(*values, quick=False):
    return pytest.param(*values, marks=[] if quick else [pytest.mark.exhaustive])


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("name", "train_vision", "lora", "layout"),
    [
        quick_or_not("idefics3", "none", True, "fsdp", quick=True),
        quick_or_not("qwen3_vl", "all", False, "deepspeed3", quick=True),
        quick_or_not("gemma3", "all", True, "fsdp", quick=True),
        quick_or_not("llava", "all", False, "ddp", quick=True),
        quick_or_not("idefics3", "none", False, "deepspeed3"),
        quick_or_not("idefics3", "all", True, "deepspeed3"),
        quick_or_not("idefics3", "projector", False, "deepspeed2"),
        quick_or_not("qwen2_5_vl", "projector", True, "deepspeed3"),
        quick_or_not("qwen2_5_vl", "none", False, "ddp"),
        quick_or_not("qwen3_vl", "projector", False, "fsdp"),
        quick_or_not("qwen3_vl", "all", False, "context"),
        quick_or_not("qwen3_5", "all", False, "fsdp"),
        quick_or_not("gemma3", "all", False, "deepspeed3"),
        quick_or_not("mistral3", "all", False, "deepspeed2"),
        quick_or_not("mistral3", "all", False, "deepspeed3"),
        quick_or_not("llava", "all", False, "fsdp"),
        quick_or_not("llava", "all", False, "deepspeed3"),
    ],
)
def test_the_curve_is_the_same_on_every_backend(name, train_vision, lora, layout, looking, seeing_model, jobs, inputs):
    changes = UNEVEN | {"model.path": seeing_model(name), "model.train_vision": train_vision}
    changes |= {} if lora else {"lora": None}
    if name == "qwen3_5":  # The gradients of its tiny recurrence magnify the rounding of larger updates.
        changes["optim.lr"] = 1e-6
    alone = helpers.recipe("finetune", looking, changes | {"output": "-"})
    expected = treadle.train(alone.replace({"output": str(inputs / digest(alone.to_dict()))})).output
    output = jobs[2].train(helpers.recipe("finetune", looking, changes | LAYOUTS[layout])).output
    assert_same_run(output, expected, 1e-4)
    torch.testing.assert_close(
        helpers.weights(output / "final"), helpers.weights(expected / "final"), atol=2e-3, rtol=0
    )
    assert (output / "samples.json").read_text() == (expected / "samples.json").read_text()


@pytest.mark.sampled(1)
@pytest.mark.parametrize("changes", [{"train.micro_batch": 1}, {"train.recompute": True}, {"train.compile": True}])
@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3"])
def test_the_curve_is_the_same_however_a_step_is_computed(name, changes, look, seeing_model, tmp_path):
    common = {"model.path": seeing_model(name), "model.train_vision": "projector", "train.steps": 3}
    assert_same_run(look(common | changes | {"output": tmp_path / "other"}).output, look(common).output, 1e-4)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("cache", ["kept", "deleted", "off"])
def test_resuming_is_exact(cache, look, tmp_path, encoded):
    common = {"train.steps": 8, "eval.every": 4, "train.global_batch": 6}
    expected = look(common | {"data.cache": tmp_path / "first", "output": tmp_path / "whole"}).output
    assert len(encoded) == len(set(encoded)) == 10  # over two epochs
    common |= {"data.cache": tmp_path / "cache"} | ({"data.image_cache_gib": 0} if cache == "off" else {})
    encoded.clear()
    look(common | {"train.stop_at": 4})
    if cache == "deleted":
        shutil.rmtree(tmp_path / "cache")
    assert_identical_runs(look(common).output, expected)
    assert (len(encoded) == 10) == (cache == "kept")
    assert (tmp_path / "cache/features").exists() == (cache != "off")


def test_the_cache_stays_within_its_size_and_changes_nothing(look, tmp_path, encoded, monkeypatch):
    monkeypatch.setattr(feature_cache, "MEMORY_BYTES", 0)
    common = {"train.steps": 8, "train.global_batch": 6, "data.cache": tmp_path / "cache"}
    expected = look(common | {"output": tmp_path / "roomy"}).output
    assert len(encoded) == 10
    sizes = [file.stat().st_size for file in (tmp_path / "cache/features").glob("*/*")]
    most = sum(sizes) // 2
    small = common | {"data.image_cache_gib": most / 2**30, "data.max_pixels": 10**6}  # which makes it another tower's
    assert_identical_runs(look(small).output, expected)
    files = list((tmp_path / "cache/features").glob("*/*"))
    assert 0 < sum(file.stat().st_size for file in files) <= most and len(encoded) > 20
    assert (tmp_path / "cache/features").stat().st_mode & 0o077 == 0
    files[0].write_bytes(files[0].read_bytes()[:-9])
    assert_identical_runs(look(small | {"output": tmp_path / "damaged"}).output, expected)


def test_a_changed_picture_is_refused_on_resuming_and_a_moved_one_is_not(look, album, tmp_path):
    own = shutil.copytree(album, tmp_path / "album")
    expected = look({"output": tmp_path / "whole"}).output
    look({"data.train": own / "rows.jsonl", "train.stop_at": 2})
    seeing.picture(99).save(own / "0.png")
    with pytest.raises(treadle.InputError, match=r"a picture of data\.train no longer has the same contents"):
        look({"data.train": own / "rows.jsonl"})
    seeing.picture(0).save(own / "0.png", compress_level=0)
    assert_identical_runs(look({"data.train": own.rename(tmp_path / "moved") / "rows.jsonl"}).output, expected)


def test_a_picture_that_changes_during_a_run_stops_it(look, album, tmp_path):
    own = shutil.copytree(album, tmp_path / "album")

    def spoil(run):
        for file in own.glob("*.png"):
            seeing.picture(99).save(file)

    with pytest.raises(treadle.InputError, match=r"\d+\.png has changed since it was first read"):
        look({"data.train": own / "rows.jsonl", "data.cache": tmp_path / "cache"}, hooks=spoil)


@pytest.mark.sampled(1)
@pytest.mark.parametrize(("train_vision", "lora"), [("all", True), ("projector", True), ("none", False)])
@pytest.mark.parametrize("name", FAMILIES)
@torch.no_grad()
def test_exports_open_in_plain_transformers(name, train_vision, lora, look, seeing_model, album, tmp_path):
    changes = {"model.path": seeing_model(name), "model.train_vision": train_vision, "train.steps": 2}
    with torch.enable_grad():
        run = look(changes | ({} if lora else {"lora": None})).output
    export = treadle.export_model(run, "hf", tmp_path / "export")
    before, after = helpers.weights(seeing_model(name)), helpers.weights(export)
    changed = [key for key in before if not before[key].equal(after[key])]
    is_projector = lambda key: any(word in key for word in ("projector", "connector", "merger"))  # noqa: E731
    assert any(map(is_projector, changed)) == (train_vision != "none")
    assert any("vis" in key and not is_projector(key) for key in changed) == (train_vision == "all")
    opened = [
        AutoModelForImageTextToText.from_pretrained(each)
        for each in (export, seeing_model(name) if lora else run / "final")
    ]
    opened[1] = PeftModel.from_pretrained(opened[1], run / "final") if lora else opened[1]
    chats = [json.loads(line)["messages"] for line in (album / "rows.jsonl").read_text().splitlines()]
    loss, processor = treadle.evaluate(run, album / "rows.jsonl", FP32).loss, seeing.plain_processor(export)
    for model in opened:
        logprobs = torch.cat([seeing.plain_reply_logprobs(model, processor, chat, album) for chat in chats])
        assert loss == pytest.approx(-logprobs.mean().item(), abs=1e-4)
    prompt = [asking("the loom", album / "1.png")]
    (reply,) = treadle.load(run, FP32).generate([prompt], max_tokens=6)
    assert reply == seeing.plain_reply(opened[0], processor, prompt)


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("name", "pixels", "tokens"), [("idefics3", 100, 1), ("qwen3_vl", 400, 3), ("mistral3", 300, 4)]
)
def test_max_pixels_is_saved_with_the_model_and_inherited(name, pixels, tokens, look, seeing_model, album, tmp_path):
    first = look({"model.path": seeing_model(name), "data.max_pixels": pixels, "train.steps": 1}).output
    second = look({"model.path": first, "output": tmp_path / "second", "train.steps": 1}).output
    prompt = [asking("the loom", album / "0.png")]
    ids, (picture,) = treadle.load(second).tokenised(prompt)
    assert picture.tokens == tokens < treadle.load(seeing_model(name)).tokenised(prompt).pictures[0].tokens
    processor = seeing.plain_processor(treadle.export_model(second, "hf", tmp_path / "export"))
    assert seeing.plain_inputs(processor, prompt, ask_for_reply=True)["input_ids"].tolist() == [ids]


def test_an_adapter_goes_on_training_its_vision_parts(look, tmp_path):
    first = look({"model.train_vision": "all", "eval.every": 6, "checkpoint.final": "last"}).output
    second = look({"model.path": first, "output": tmp_path / "second", "optim.lr": 0, "train.steps": 1}).output
    torch.testing.assert_close(helpers.weights(second / "final"), helpers.weights(first / "final"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.path": "gemma3", "data.max_pixels": 100}, "fewer than 576"),
        ({"model.path": "text", "data.train": "chats", "data.max_pixels": 100}, "is for a model that takes pictures"),
        ({"model.path": "text"}, "line 1: the chat has a picture, but this model takes no pictures"),
        ({"data.train": "chats", "model.train_vision": "all"}, "has no pictures"),
        ({"model.path": "qwen3_vl", "model.train_vision": "all", "lora.targets": "q_proj"}, "no layer of the tower"),
        ({"ternary": {}, "lora": None}, "on text alone"),
        ({"distill.teacher": "text"}, "does not take them as the model does"),
    ],
)
def test_refusals(changes, message, look, seeing_model, tiny_model, chats):
    places = {"text": tiny_model(), "chats": chats} | {name: seeing_model(name) for name in ("gemma3", "qwen3_vl")}
    with pytest.raises(treadle.InputError, match=message):
        look({key: places.get(value, value) if isinstance(value, str) else value for key, value in changes.items()})


def test_settings_for_pictures_without_any(look, chats, tmp_path, capsys):
    run = look({"data.train": chats, "data.image_root": tmp_path, "data.fetch_images": False, "train.steps": 1}).output
    assert "data.image_root has no effect" in (said := capsys.readouterr().err) and "fetch_images" not in said
    assert "image_root: null" in (run / "recipe.yaml").read_text()


def test_qlora_leaves_the_vision_parts_in_float(look, tmp_path):
    common = {"train.steps": 2, "data.cache": tmp_path / "cache"}
    assert look(common | {"model.load_in_4bit": True, "output": tmp_path / "four"}).finished
    expected = look(common | {"data.image_cache_gib": 0, "output": tmp_path / "uncached"}).output
    assert_identical_runs(look(common).output, expected)
    assert look(common | {"model.load_in_4bit": True, "model.train_vision": "all", "output": tmp_path / "all"}).finished


def test_a_chat_keeps_a_picture_whose_file_has_gone(seeing_model, album, tmp_path):
    kept, lost = (Chat(seeing_model(), temperature=0, max_tokens=4) for _ in range(2))
    assert kept.say("wool", images=[album / "1.png"]) == lost.say(
        "wool", images=[shutil.copy(album / "1.png", tmp_path)]
    )
    (tmp_path / "1.png").unlink()
    assert kept.say("and") == lost.say("and")
