"""A run with a score head is the same anywhere, resumes, starts from any base, and ends in a model that others open."""

import json
from functools import partial

import pytest
import torch
from peft import AutoPeftModelForSequenceClassification
from sklearn.metrics import f1_score, r2_score
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import treadle
from tests.methods.heads import plain
from tests.model.architectures import tiny
from tests.support import helpers
from tests.support.helpers import arguments, column
from treadle.distributed.ranks import Ranks
from treadle.errors import InputError
from treadle.evaluation.rewards import Rewards
from treadle.evaluation.task_metrics import Metric, MetricScorer
from treadle.inference.reward_model import RewardModel
from treadle.recipe.schema import Model

exhaustive = pytest.mark.exhaustive
FP32 = ["train.precision=fp32"]
FULL = {"lora": None, "optim.lr": 1e-3}
LAYOUTS = {
    "micro-batch": (1, {"train.micro_batch": 1, "eval.micro_batch": 2}),
    "ddp": (2, {"parallel.backend": "ddp"}),
    "fsdp": (2, {"parallel.backend": "fsdp", "train.micro_batch": 1}),
    "context": (2, {"parallel.context": 2}),
    "deepspeed": (2, {"parallel.zero_stage": 3}),
}


def assert_close(ours, theirs, tolerance=1e-4):
    torch.testing.assert_close(ours, theirs.detach(), atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    ("kind", "changes", "name", "layouts"),
    [
        ("reward", {}, "llama", ["micro-batch"]),
        pytest.param("reward", {}, "llama", ["ddp", "fsdp", "context"], marks=exhaustive),
        pytest.param("single", FULL, "qwen2", ["micro-batch", "ddp", "fsdp"], marks=exhaustive),
        pytest.param("reward", FULL, "bloom", ["fsdp"], marks=exhaustive),
        pytest.param("reward", FULL, "llama", ["deepspeed"], marks=exhaustive),
        pytest.param("multi", {}, "llama", ["deepspeed"], marks=exhaustive),
    ],
    ids=str,
)
def test_the_same_curve_anywhere(kind, changes, name, layouts, train, recipe_for, tiny_model, jobs, tmp_path):
    changes = changes | {"model.path": tiny_model(name)}
    expected = train(kind, changes)
    for layout in layouts:
        ranks, keys = LAYOUTS[layout]
        recipe = recipe_for(kind, changes | keys | {"output": tmp_path / layout})
        output = (jobs[ranks].train if ranks > 1 else treadle.train)(recipe).output
        helpers.assert_same_run(output, expected, 1e-4)
        for figure in ("accuracy", "margin" if kind == "reward" else "macro_f1"):
            for key in (figure, f"{figure}_stderr"):
                assert column(output, key, "valid") == pytest.approx(column(expected, key, "valid"), abs=1e-4)


@pytest.mark.parametrize(("kind", "changes"), [("single", {}), pytest.param("reward", FULL, marks=exhaustive)], ids=str)
def test_it_resumes_bit_for_bit_and_can_end_with_its_best_weights(kind, changes, train, tmp_path):
    changes = changes | {"checkpoint.final": "best", "eval.best": "accuracy"}
    paused = train(kind, changes | {"train.stop_at": 1})
    assert treadle.evaluate(paused, tmp_path / f"{kind}.jsonl", FP32).unseen.metrics["accuracy"] >= 0  # of a checkpoint
    helpers.assert_identical_runs(train(kind, changes), train(kind, changes | {"output": tmp_path / "whole"}))


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("reward", {}),
        ("single", {}),
        pytest.param("multi", FULL, marks=exhaustive),
        pytest.param("number", {"lora.dora": True}, marks=exhaustive),
        pytest.param("reward", {"tokenizer.special_tokens": ["<new>"]}, marks=exhaustive),
    ],
    ids=str,
)
def test_plain_transformers_gives_the_same_scores_padded_or_not(kind, changes, train, rows_of, tmp_path):
    run, rows = train(kind, changes), rows_of[kind]
    ours = plain.predicted(kind, treadle.predict(run, tmp_path / f"{kind}.jsonl", tmp_path / "out.jsonl", FP32))
    export = treadle.export_model(run, "hf", tmp_path / "export")
    model, tokenizer = AutoModelForSequenceClassification.from_pretrained(export), AutoTokenizer.from_pretrained(export)
    for padded in (True, False):
        assert_close(ours, plain.as_predicted(kind, plain.scores(model, tokenizer, rows, padded)))
    assert "pipeline_tag: text-classification" in (export / "README.md").read_text()
    if kind == "single":
        assert model.config.id2label == {0: "other", 1: "Red thread", 2: "wool"}
        assert model.config.problem_type == "single_label_classification"
    if "lora" not in changes:
        options = {"num_labels": model.config.num_labels, "pad_token_id": tokenizer.pad_token_id}
        adapted = AutoPeftModelForSequenceClassification.from_pretrained(run / "final", **options)
        assert_close(ours, plain.as_predicted(kind, plain.scores(adapted, tokenizer, rows)))
    on_file = treadle.evaluate(export, tmp_path / f"{kind}.jsonl", FP32)
    assert treadle.evaluate(run, tmp_path / f"{kind}.jsonl", FP32).loss == pytest.approx(on_file.loss, abs=1e-4)


def test_a_chat_that_ends_with_the_pad_token_is_scored_before_it(train, rows_of, tmp_path):
    (template := tmp_path / "chat.jinja").write_text(helpers.CHATML.replace("<|im_end|>\n", "<|im_end|>"))
    final = train("reward", FULL | {"tokenizer.chat_template": template}) / "final"
    model, tokenizer = AutoModelForSequenceClassification.from_pretrained(final), AutoTokenizer.from_pretrained(final)
    assert plain.texts_of(rows_of["reward"], tokenizer)[0].endswith(tokenizer.pad_token)
    ours = plain.predicted("reward", treadle.predict(final, tmp_path / "reward.jsonl", tmp_path / "out.jsonl", FP32))
    assert_close(ours, plain.scores(model, tokenizer, rows_of["reward"]).view(-1, 2))


@pytest.mark.parametrize("changes", [{}, pytest.param({"model.load_in_4bit": True}, marks=exhaustive)], ids=str)
def test_a_reward_run_gives_rl_the_rewards_of_its_training(changes, train, finetuning, rows_of, tmp_path):
    rows = [row | {"system": "Weave."} for row in rows_of["reward"][:8]]
    valid = helpers.write_jsonl(tmp_path / "valid.jsonl", [row | {"prompt": row["prompt"] + "?"} for row in rows])
    run = train("reward", changes | {"data.valid": valid, "data.truncate": False, "checkpoint.final": "last"})
    reward = RewardModel(str(run), Model(), torch.device("cpu"), torch.float32)
    chosen, rejected = (
        torch.tensor(reward([row["prompt"] + "?" for row in rows], [row[side] for row in rows], ["Weave."] * 8))
        for side in ("chosen", "rejected")
    )
    assert float((chosen - rejected).mean()) == pytest.approx(column(run, "margin", "valid")[-1], abs=1e-4)
    assert reward(["wool " * 300], ["red"]) == [None]
    summed = Rewards(
        MetricScorer([Metric("run", reward, "reward"), Metric("own", len, "reward")]), [1, 1], None, Ranks()
    )
    assert summed.total({"run": None, "own": 1.0}) is None and summed.total({"run": 2.0, "own": None}) == 2
    keys = {"rl.rewards": run, "rl.max_tokens": 3, "rl.group_size": 2, "train.steps": 1, "output": tmp_path / "rl"}
    assert column(treadle.train(helpers.recipe("grpo", finetuning, keys)).output, "run")[0]
    questions = helpers.write_jsonl(tmp_path / "questions.jsonl", [{"prompt": "wool?"}])
    out = treadle.predict(
        finetuning["model.path"], questions, tmp_path / "out.jsonl", FP32, max_tokens=3, metrics=[str(run)]
    )
    row = json.loads(out.read_text())
    assert row["prediction_scores"] == {"run": pytest.approx(reward(["wool?"], [row["prediction"]])[0], abs=1e-4)}


@pytest.mark.parametrize("changes", [{}, pytest.param(FULL, marks=exhaustive)], ids=str)
def test_a_head_goes_on_from_an_earlier_one_of_its_kind_and_replaces_any_other(changes, train, finetune, tmp_path):
    tuned = finetune(changes | {"output": tmp_path / "tuned", "train.steps": 1}).output
    first = train("reward", changes | {"model.path": tuned, "checkpoint.final": "last"})
    still = changes | {"model.path": first, "optim.lr": 0, "train.steps": 1}
    again, number = (train(kind, still | {"output": tmp_path / kind}) for kind in ("reward", "number"))
    before, same, other = (helpers.weights(run / "final") for run in (first, again, number))
    torch.testing.assert_close(same, before, rtol=0, atol=0)
    assert [name for name in before if not before[name].equal(other[name])] == [n for n in before if "score" in n]


def test_the_commands(cli, recipe_for, train, rows_of, tiny_model, tmp_path):
    run, data, out = train("single"), tmp_path / "single.jsonl", tmp_path / "out.jsonl"
    keys = arguments({"model.path": tiny_model(), "data.train": data})
    (example,) = json.loads(cli("inspect", "classify", *keys, "--examples", 1, "--json")[1])["examples"]
    assert example["label"] == rows_of["single"][0]["label"] and example["is_target"][-2:] == [False, True]
    plan = json.loads(cli("plan", "classify", *keys, "lora=null", "--json")[1])
    assert (
        plan["parameters"]
        == AutoModelForSequenceClassification.from_pretrained(tiny_model(), num_labels=3).num_parameters()
    )
    assert "macro_f1, with its standard error" in (run / "report.html").read_text()

    score = json.loads(cli("eval", run, *FP32, "--data", data, "--json")[1])["unseen"]
    last = helpers.metrics(run, "valid")[-1]
    assert score["metrics"] == pytest.approx({name: last[name] for name in ("accuracy", "macro_f1")})
    assert "unclear" in cli("eval", run, run / "best", "--data", data)[1]

    assert cli("predict", run, *FP32, "--data", data, "--out", out)[0] == 0
    whole = plain.predicted("single", out)
    out.write_bytes(out.read_bytes()[:2000])
    assert "Resuming after row" in cli("predict", run, *FP32, "--data", data, "--out", out)[2]
    assert_close(plain.predicted("single", out), whole)

    chats = helpers.write_jsonl(tmp_path / "chats.jsonl", [{"prompt": "a", "completion": "b"}])
    for words, remedy in [
        (("generate", run, "--prompt", "wool"), "`treadle predict` and `treadle eval` run a classifier"),
        (("finetune", f"model.path={run}", f"data.train={chats}", f"output={tmp_path}/x"), "Name a language model"),
        (("export", run, "--format", "gguf", "--out", tmp_path / "a.gguf"), "--format hf works"),
        (("export", run, "--out", tmp_path / "a.gguf"), "--format hf works"),
        (("predict", run, "--data", data, "--out", tmp_path / "b.jsonl", "--samples", 2), "options for replies"),
        (("predict", run, "--data", chats, "--out", tmp_path / "b.jsonl"), "was trained on plain texts"),
        (("eval", run, "--data", data, "--metric", "contains"), "writes none"),
    ]:
        code, _, error = cli(*words)
        assert code == 2 and remedy in error, error


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("reward", {"model.path": "cohere"}, "no sequence classifier for cohere"),
        ("reward", {"eval.metrics": "contains"}, "eval.metrics is for replies"),
        ("reward", {"data.train": [{"prompt": "a", "completion": "b", "label": True}]}, "`treadle classify`"),
        ("single", {"classify.labels": "wool,other"}, r"line \d+: 'red thread' is not among classify.labels"),
        ("single", {"data.valid": [{"text": "a", "label": 0}]}, "nor any other label there"),
        ("single", {"data.valid": [{"prompt": "a", "completion": "b", "label": "wool"}]}, "plain texts and the other"),
    ],
    ids=str,
)
def test_what_a_head_cannot_do_is_refused_before_training(kind, changes, message, train, tiny_model, tmp_path):
    ((key, value),) = changes.items()
    value = helpers.write_jsonl(tmp_path / "other.jsonl", value) if isinstance(value, list) else value
    with pytest.raises(InputError, match=message):
        train(kind, {key: tiny_model(value) if key == "model.path" else value})
    assert not (tmp_path / "run/recipe.yaml").exists()


@exhaustive
def test_two_ranks_predict_what_one_does(train, jobs, tmp_path):
    run, data = train("multi"), tmp_path / "multi.jsonl"
    both = jobs[2].call(treadle.predict, run, data, tmp_path / "two.jsonl", FP32)[0]
    alone = treadle.predict(run, data, tmp_path / "one.jsonl", FP32)
    assert_close(plain.predicted("multi", both), plain.predicted("multi", alone))


def test_a_hook_can_call_the_classifier(recipe_for):
    shapes = []
    recipe = recipe_for("single", {"train.steps": 1})
    treadle.train(recipe, hooks=lambda run: shapes.append(run.model(torch.tensor([[5, 6]])).logits.shape))
    assert shapes == [(1, 3)]


@exhaustive
@pytest.mark.parametrize("changes", [{}, FULL], ids=str)
def test_a_model_with_a_vision_tower_takes_a_head(changes, train, rows_of, tmp_path):
    run = train("single", changes | {"model.path": tiny.save_tiny("qwen3_5", tmp_path / "base"), "train.steps": 1})
    export = treadle.export_model(run, "hf", tmp_path / "export")
    model, tokenizer = AutoModelForSequenceClassification.from_pretrained(export), AutoTokenizer.from_pretrained(export)
    ours = plain.predicted("single", treadle.predict(run, tmp_path / "single.jsonl", tmp_path / "out.jsonl", FP32))
    assert_close(ours, plain.scores(model, tokenizer, rows_of["single"]).softmax(1))


def test_a_classifier_reads_new_rows_by_the_fields_that_it_was_trained_on(train, rows_of, tmp_path):
    rows = [{"subject": "wool", "complaint": row["text"], "team": row["label"]} for row in rows_of["single"]]
    source = {"path": helpers.write_jsonl(tmp_path / "tickets.jsonl", rows)}
    run = train("single", {"data.train": source | {"columns": {"text": "complaint", "label": "team"}}})
    new = helpers.write_jsonl(
        tmp_path / "new.jsonl", [{"subject": "red", "complaint": row["complaint"]} for row in rows]
    )
    found, expected = (
        plain.predicted("single", treadle.predict(run, data, data.with_name(f"of-{data.name}"), FP32))
        for data in (new, tmp_path / "single.jsonl")
    )
    assert_close(found, expected)
    assert (
        treadle.evaluate(run, source["path"], FP32).loss == treadle.evaluate(run, tmp_path / "single.jsonl", FP32).loss
    )


@pytest.mark.parametrize("kind", ["single", pytest.param("number", marks=exhaustive)])
def test_two_classifiers_are_compared_on_their_unseen_rows_alone(kind, train, rows_of, tmp_path):
    rows, name = rows_of[kind], "macro_f1" if kind == "single" else "r2"
    few = helpers.write_jsonl(tmp_path / "few.jsonl", rows[:20])
    unseen = [row for row in rows if row["text"] not in {each["text"] for each in rows[:20]}]
    common = {"data.train": few, "data.split": [100, 0, 0], "train.steps": 7}
    runs = [train(kind, common | {"seed": seed, "output": tmp_path / str(seed)}) for seed in (0, 1)]
    data, expected = helpers.write_jsonl(tmp_path / "unseen.jsonl", unseen), [row["label"] for row in unseen]
    first, second = (
        [json.loads(line)["prediction"] for line in treadle.predict(run, data, run / "out.jsonl", FP32).open()]
        for run in runs
    )
    (found,) = (
        each for each in treadle.compare(runs, tmp_path / f"{kind}.jsonl", FP32).differences if each.metric == name
    )
    figure = partial(f1_score, average="macro") if kind == "single" else r2_score
    assert first != second and found.rows == len(unseen)
    assert found.difference == pytest.approx(figure(expected, second) - figure(expected, first), abs=1e-4)
    if kind == "single":
        assert found.better == sum(b == label != a for a, b, label in zip(first, second, expected, strict=True))
