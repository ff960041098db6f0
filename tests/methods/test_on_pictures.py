"""Each method and each command on rows with pictures, against plain transformers."""

import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModel, AutoModelForImageTextToText

import treadle
from tests.support import helpers, seeing
from tests.support.helpers import assert_identical_runs, assert_same_run, column
from tests.support.seeing import asking, saying

WHOLE = {"data.split": [1, 0, 0], "data.shuffle": False}
FP32 = ["train.precision=fp32"]


@pytest.fixture
def rows(album, tmp_path):
    """Writes a row for each of 12 pictures, and returns the keys that name the file."""

    def write(fields_of):
        listed = [{"image": str(album / f"{number}.png")} | fields_of(number) for number in range(12)]
        return {"data.train": helpers.write_jsonl(tmp_path / "rows.jsonl", listed)}

    return write


def pair(number):
    return {"prompt": "the loom", "chosen": "red wool", "rejected": "seven shuttles"}


def odd(completion_ids):
    return [sum(token % 2 for token in ids) / len(ids) for ids in completion_ids]


def read(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


@pytest.mark.sampled(1)
@pytest.mark.parametrize("name", ["idefics3", "qwen3_vl", "gemma3"])
def test_dpo(name, look, rows, seeing_model, album, tmp_path, encoded):
    changes = (
        rows(pair) | WHOLE | {"model.path": seeing_model(name), "data.cache": tmp_path / "cache", "train.steps": 8}
    )
    output = look(changes, "dpo").output
    assert len(encoded) == 12  # for the reference and two epochs, of both replies
    plain, processor = (
        AutoModelForImageTextToText.from_pretrained(seeing_model(name)),
        seeing.plain_processor(seeing_model(name)),
    )
    with torch.no_grad():
        chats = (
            [asking("the loom", album / f"{n}.png"), saying(pair(n)[side])]
            for n in range(12)
            for side in ("chosen", "rejected")
        )
        expected = torch.stack([seeing.plain_reply_logprobs(plain, processor, chat).sum() for chat in chats])
    stored = load_file(output / "reference.safetensors")["logprobs"]
    torch.testing.assert_close(stored[~stored.isnan()], expected, atol=1e-3, rtol=0)
    assert column(output)[0] == pytest.approx(0.6931, abs=1e-4) and column(output)[-1] < 0.6


def test_kto_and_a_reference_of_its_own(look, rows, seeing_model, tmp_path):
    changes = rows(lambda n: {"prompt": "the loom", "completion": "red " * (1 + n), "label": n % 2 == 0})
    changes |= {"preference.loss": "kto", "data.max_pixels": 100}
    named = look(changes | {"preference.reference": seeing_model(), "output": tmp_path / "named"}, "dpo").output
    assert_same_run(named, look(changes, "dpo").output, 1e-4)


@pytest.mark.sampled(1)
@pytest.mark.parametrize(("name", "changes"), [("qwen3_vl", {"rl.lag": 1}), ("gemma3", {"model.train_vision": "all"})])
def test_grpo_trains_on_what_it_sampled_and_resumes(name, changes, look, rows, seeing_model, tmp_path, encoded):
    common = rows(lambda n: {"prompt": "the loom"}) | changes | {"model.path": seeing_model(name), "rl.max_tokens": 5}
    common |= {
        "rl.group_size": 4,
        "train.steps": 4,
        "rl.updates": 2,
        "optim.lr": 1e-6,
        "data.cache": tmp_path / "cache",
    }
    expected = look(common | {"output": tmp_path / "whole"}, "grpo", rewards=odd).output
    assert len(encoded) == len(set(encoded)) or "model.train_vision" in changes
    # The ratios would be far from 1 if training and sampling saw a picture differently.
    assert max(column(expected, "clipped_share")) == 0 < min(column(expected, "grad_norm"))
    look(common | {"train.stop_at": 2}, "grpo", rewards=odd)
    assert_identical_runs(look(common, "grpo", rewards=odd).output, expected)
    assert (expected / "report.html").read_text().count('<img src="data:image/jpeg') >= 3


@pytest.mark.exhaustive
@pytest.mark.parametrize("layout", [{"parallel.backend": "fsdp"}, {"parallel.zero_stage": 3}])
@pytest.mark.parametrize("train_vision", ["none", "all"])
def test_grpo_on_sharded_weights(train_vision, layout, looking, album, seeing_model, jobs, tmp_path):
    (tmp_path / "odd.py").write_text("def odd(completion_ids):\n    return [ids[0] % 2 for ids in completion_ids]\n")
    common = {"model.path": seeing_model("qwen3_vl"), "model.train_vision": train_vision, "rl.max_tokens": 4}
    common |= {"rl.rewards": f"{tmp_path}/odd.py:odd", "rl.group_size": 4, "train.steps": 3, "optim.lr": 1e-4}
    expected = treadle.train(helpers.recipe("grpo", looking, common | {"output": tmp_path / "alone"})).output
    output = jobs[2].train(helpers.recipe("grpo", looking, common | layout)).output
    assert helpers.rollouts(output) == helpers.rollouts(expected)
    assert_same_run(output, expected, 1e-4)


@torch.no_grad()
def plain_scores(export, chats):
    """The backbone comes from plain transformers, also where that has no classifier for the family."""
    backbone, processor = AutoModel.from_pretrained(export), seeing.plain_processor(export)
    hidden = [backbone(**seeing.plain_inputs(processor, chat)).last_hidden_state[0, -1] for chat in chats]
    return torch.stack(hidden) @ helpers.weights(export)["score.weight"].T


@pytest.mark.sampled(1)
@pytest.mark.parametrize("lora", [True, False])
@pytest.mark.parametrize("name", seeing.FAMILIES)
def test_classify_on_a_folder_for_each_label(name, lora, look, seeing_model, tmp_path):
    for number in range(12):
        (folder := tmp_path / "photos" / ["cat", "dog"][number % 2]).mkdir(parents=True, exist_ok=True)
        seeing.picture(number).save(folder / f"{number}.PNG")
    changes = {"model.path": seeing_model(name), "data.train": tmp_path / "photos", "train.steps": 2}
    run = look(changes | ({} if lora else {"lora": None}), "classify").output
    found = read(treadle.predict(run, tmp_path / "photos", tmp_path / "out.jsonl", FP32))
    chats = [[{"role": "user", "content": [{"type": "image", "image": row["image"]}]}] for row in found]
    expected = plain_scores(treadle.export_model(run, "hf", tmp_path / "export"), chats).softmax(1)
    ours = torch.tensor([[row["prediction_probabilities"][label] for label in ("cat", "dog")] for row in found])
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=0)
    assert len(found) == 12 and ours.std(0).min() > 1e-3
    accuracy = sum(row["prediction"] == row["label"] for row in found) / 12
    scores = treadle.evaluate(tmp_path / "export", tmp_path / "photos", FP32)
    assert scores.metrics["accuracy"] == pytest.approx(accuracy)


def test_a_reward_model_sees_the_pictures_in_rl_too(look, rows, album, tmp_path):
    model = look(rows(pair) | {"output": tmp_path / "reward", "train.steps": 3}, "reward").output
    export = treadle.export_model(model, "hf", tmp_path / "export")
    (first, *_) = read(treadle.predict(model, tmp_path / "rows.jsonl", tmp_path / "out.jsonl", FP32))
    expected = plain_scores(export, [[asking("the loom", album / "0.png"), saying(pair(0)["chosen"])]])
    assert first["prediction_chosen"] == pytest.approx(expected.item(), abs=1e-4)
    changes = rows(lambda n: {"prompt": "the loom"}) | {"rl.rewards": str(model), "rl.max_tokens": 2, "train.steps": 1}
    samples = helpers.rollouts(look(changes | {"rl.group_size": 2}, "grpo").output)
    samples = [each for each in samples if each["reply"].strip() and "\ufffd" not in each["reply"]]
    expected = plain_scores(export, [[*each["prompt_row"]["prompt"], saying(each["reply"])] for each in samples])
    assert [each["scores"]["reward"] for each in samples] == pytest.approx(expected[:, 0].tolist(), abs=1e-4)


def test_a_teacher_sees_the_pictures(look, seeing_model):
    output = look({"distill.teacher": seeing_model(), "train.steps": 3}).output
    first, *later = column(output, "distill_loss")
    assert first == pytest.approx(0, abs=1e-5) and min(later) > 1e-4


def test_what_would_not_see_the_pictures_is_refused(look, rows, tiny_model, tmp_path):
    (judge := tmp_path / "judge.yaml").write_text(f"model: {tiny_model()}\nrubric: Is it right?\nscale: [1, 5]\n")
    prompts = rows(lambda n: {"prompt": "the loom", "answer": "red"})
    with pytest.raises(treadle.InputError, match="line 1: the row has a picture, which judge would not see"):
        look(prompts | WHOLE | {"rl.rewards": f"judge:{judge}"}, "grpo")
    with pytest.raises(treadle.InputError, match=r"Leave out rl\.engine"):
        look(prompts | {"rl.rewards": "exact_match", "rl.engine": "http://127.0.0.1:9"}, "grpo")

    def find(word: str) -> str:
        """Find a word.

        Args:
            word: The word.
        """
        return word

    with pytest.raises(treadle.InputError, match="episodes with tools take only text"):
        look(prompts | {"rl.rewards": "exact_match"}, "grpo", tools=[find])


def test_rows_that_differ_only_in_their_picture_are_split_and_answered_apart(look, rows, seeing_model, tmp_path):
    changes = rows(lambda n: {"question": "the loom", "answer": "red"}) | {"data.split": [2, 1, 0]}
    run = look(
        changes | {"eval.metrics": "exact_match", "eval.max_tokens": 3, "log.samples": 1, "train.steps": 1}
    ).output
    assert treadle.evaluate(run, tmp_path / "rows.jsonl").seen_rows == 8
    assert (run / "report.html").read_text().count('<img src="data:image/jpeg') == 4 + 1
    found = read(treadle.predict(seeing_model(), tmp_path / "rows.jsonl", tmp_path / "out.jsonl", FP32, max_tokens=6))
    plain, processor = (
        AutoModelForImageTextToText.from_pretrained(seeing_model()),
        seeing.plain_processor(seeing_model()),
    )
    expected = [seeing.plain_reply(plain, processor, [asking("the loom", row["image"])]) for row in found]
    assert [row["prediction"] for row in found] == expected and len(set(expected)) > 3


def test_selected_replies_keep_their_pictures(look, seeing_model, tmp_path):
    import pyarrow
    import pyarrow.parquet

    cells = [
        {"question": "the loom", "image": {"bytes": seeing.png(seeing.picture(n)), "path": None}} for n in range(6)
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(cells), data := tmp_path / "rows.parquet")
    scored = treadle.predict(seeing_model(), data, tmp_path / "scored.jsonl", samples=2, max_tokens=3, metrics=odd)
    rows = read(scored)
    for sample in (sample for row in rows for sample in row["prediction_samples"]):
        sample.update(prediction="red", prediction_ended=True)
    treadle.select(helpers.write_jsonl(scored, rows), tmp_path / "best.jsonl", best=True, min_score=0)

    def digests(source):
        recipe = helpers.recipe("grpo", {"model.path": seeing_model(), "data.train": source})
        return [each["pictures"][0]["digest"] for each in treadle.inspect(recipe, examples=6)["examples"]]

    again = helpers.write_jsonl(tmp_path / "again.jsonl", [{key: row[key] for key in cells[0]} for row in rows])
    assert digests(tmp_path / "best.jsonl") == digests(again) == digests(data) and len(set(digests(data))) == 6


def test_generate_and_chat(cli, seeing_model, album, monkeypatch):
    import io

    plain, processor = (
        AutoModelForImageTextToText.from_pretrained(seeing_model()),
        seeing.plain_processor(seeing_model()),
    )
    files, options = [album / "1.png", album / "2.png"], ["--temperature", 0, "--max-tokens", 6]
    expected = seeing.plain_reply(plain, processor, [asking("wool", *files)])
    code, out, _ = cli(
        "generate", seeing_model(), "--prompt", "wool", "--image", files[0], "--image", files[1], *options
    )
    assert (code, out.strip()) == (0, treadle.errors.printable(expected).strip())
    monkeypatch.setattr("sys.stdin", io.StringIO(f"/image none.png\n/image {files[1]}\nwool\nand\n"))
    code, said, err = cli("chat", seeing_model(), "--image", files[0], *options)
    assert code == 0 and said.startswith(out) and "none.png does not exist" in err


def test_inspect_and_plan(cli, looking, album):
    code, out, _ = cli("inspect", "finetune", *helpers.arguments(looking))
    assert code == 0 and out.count("<image>") < 8 and f"{album}/0.png: 40 by 24 pixels, in 20 tokens" in out
    found = treadle.inspect(recipe := helpers.recipe("finetune", looking), step=1)
    assert found["sources"][0]["pictures"] == 24 and any("pictures" in row for row in found["rows"])
    frozen, trained = (treadle.plan(recipe.replace({"model.train_vision": each})) for each in ("none", "all"))
    tower = sum(
        each.numel()
        for name, each in helpers.weights(looking["model.path"]).items()
        if "vision" in name or "connector" in name
    )
    assert frozen["memory_bytes_by_part"]["vision tower"] == 4 * tower
    assert trained["memory_bytes_by_part"]["pictures"] > 0 and "vision tower" not in trained["memory_bytes_by_part"]
