"""Task metrics in a run, the best model, early stopping, and what is held out."""

import json
import re
from functools import partial

import pytest

import treadle
from tests.support import helpers
from tests.support.helpers import arguments, column, write_jsonl
from treadle.checkpoint.metadata import ModelMetadata

MINE = """
from pathlib import Path

def checksum(completion_ids, **columns):
    return [sum(ids) for ids in completion_ids]

def scripted(completions):
    '''Whatever is in the file for this validation, which is told by the lines so far.'''
    run = Path(__file__).with_name("run")
    script = Path(__file__).with_name("script").read_text().split()
    return [float(script[(run / "metrics.jsonl").read_text().count('"valid"')])] * len(completions)
"""
BACKENDS = {
    "ddp": {"parallel.backend": "ddp"},
    "fsdp": {"parallel.backend": "fsdp"},
    "deepspeed-2": {"parallel.zero_stage": 2},
    "deepspeed-3": {"parallel.zero_stage": 3},
}


@pytest.fixture
def mine(tmp_path):
    (tmp_path / "mine.py").write_text(MINE)
    return tmp_path / "mine.py"


@pytest.fixture
def judged(mine):
    return {"eval.metrics": ["contains", f"{mine}:checksum"], "eval.max_tokens": 6, "eval.every": 2, "train.steps": 4}


def replies(output, step, field="reply"):
    return [row[field] for row in json.loads((output / f"replies/valid-{step:08d}.json").read_text())["rows"]]


@pytest.mark.parametrize(
    ("name", "changes", "backend"),
    [
        ("llama", {"lora.dropout": 0.1}, None),
        ("llama", {"lora": None, "ternary": {}}, None),
        ("llama", {"lora.dropout": 0.1}, "ddp"),
        ("llama", {}, "fsdp"),
        ("llama", {"lora": None}, "deepspeed-3"),
        ("bloom", {}, "fsdp"),
        *(
            pytest.param(*case, marks=pytest.mark.exhaustive)
            for case in [
                ("llama", {"train.precision": "bf16", "train.recompute": True, "lora": None}, None),
                ("llama", {"model.load_in_4bit": True}, None),
                ("llama", {"train.compile": True}, None),
                ("llama", {}, "deepspeed-2"),
                ("llama", {"lora": None, "ternary": {}}, "fsdp"),
                ("qwen3_5_text", {"lora": None}, "fsdp"),
                ("mixtral", {}, "deepspeed-3"),
                ("bloom", {}, "deepspeed-3"),
            ]
        ),
    ],
    ids=str,
)
@pytest.mark.sampled(1)
def test_judging_leaves_the_run_as_it_was(
    name, changes, backend, finetuning, judged, tiny_model, jobs, pairs, tmp_path
):
    common = changes | BACKENDS.get(backend, {}) | {"model.path": tiny_model(name), "train.steps": 4}
    train = jobs[2].train if backend else treadle.train
    plain = train(
        helpers.recipe("finetune", finetuning, common | {"eval.at_start": False, "output": tmp_path / "plain"})
    )
    output = train(
        helpers.recipe("finetune", finetuning, common | judged | {"log.samples": 1, "log.sample_tokens": 3})
    ).output
    assert [column(output, key) for key in ("loss", "grad_norm")] == [
        column(plain.output, key) for key in ("loss", "grad_norm")
    ]
    helpers.assert_identical_checkpoints(output, plain.output)
    assert column(output, "step", "valid") == [0, 2, 4] and (output / "samples.json").exists()
    if not {"ternary", "train.precision", "model.load_in_4bit"} & changes.keys():  # which round otherwise once saved
        questions = replies(output, 0, "prompt")
        assert len(questions) >= 6 and set(questions) <= {pair["question"] for pair in pairs}
        for step, model in ((0, tiny_model(name)), (4, output)):
            assert replies(output, step) == treadle.load(model, ["train.precision=fp32"]).generate(
                questions, max_tokens=6
            )


def test_the_figures_are_those_of_eval_and_of_two_ranks(finetune, finetuning, judged, jobs, pairs, tmp_path):
    unseen = [pair | {"question": f"{pair['question']}?"} for pair in pairs[:5]]
    data = {"data.test": write_jsonl(tmp_path / "test.jsonl", unseen), "eval.metric_rows": 5}
    output = finetune(judged | data).output
    two = jobs[2].train(helpers.recipe("finetune", finetuning, judged | data | {"output": tmp_path / "two"})).output
    assert column(two, "checksum", "valid") == column(output, "checksum", "valid") and len(replies(output, 4)) == 5
    score = treadle.evaluate(
        output, data["data.test"], ["train.precision=fp32"], metrics=judged["eval.metrics"], max_tokens=6
    )
    (line,) = helpers.metrics(output, "test")
    assert (line["checksum"], line["checksum_stderr"]) == (score.metrics["checksum"], score.standard_errors["checksum"])


@pytest.fixture
def scripted(cli, finetuning, mine, tmp_path):
    """A run of 8 steps whose validations score as the script says, from step 0."""

    def run(script, *more):
        (tmp_path / "script").write_text(script)
        settings = {"eval.metrics": f"{mine}:scripted", "eval.best": "scripted", "eval.max_tokens": 1, "eval.every": 1}
        code, out, err = cli("finetune", *arguments(finetuning | settings | {"train.steps": 8}), *more)
        return code, out + err

    return run


@pytest.mark.sampled(1)
@pytest.mark.parametrize("pause", [None, 3])
def test_a_metric_chooses_the_best_and_ends_the_run(pause, scripted, tmp_path):
    run, output = partial(scripted, "0 1 5 5 2 9 1 1 1"), tmp_path / "run"
    if pause:
        assert "Paused" in run("eval.patience=2", f"train.stop_at={pause}")[1]
    code, said = run(*[] if pause else ["eval.patience=2"])
    assert code == 0 and "Stopping early" in said and "0.0000 ± 0.0000 before training, and 2.0000" in said
    assert re.search(rf"not clearly worse: scripted was 5.0000.* at step 2.*{output / 'best'}", said)
    assert [ModelMetadata.read(output / name).step for name in ("best", "final")] == [2, 4]
    assert "Raise eval.patience" in run()[1] and column(output, "step", "valid") == [0, 1, 2, 3, 4]
    (output / "final").rename(tmp_path / "lost")  # as a kill before it was written leaves the run
    assert run()[0] == 0 and ModelMetadata.read(output / "final").step == 4
    assert run("eval.patience=3")[0] == 0
    assert [ModelMetadata.read(output / name).step for name in ("best", "final")] == [5, 8]


def test_scores_of_another_measure_are_not_compared(scripted, tmp_path):
    scripted("0 9 9 1 2 3 4 5 6", "train.stop_at=2")
    assert "best/ was scored again" in scripted("0 9 9 1 2 3 4 5 6", "eval.max_tokens=2", "eval.patience=2")[1]
    assert ModelMetadata.read(tmp_path / "run/best").step == 8


def test_tokens_that_a_user_adds_are_part_of_a_reply(finetune, tmp_path):
    data = write_jsonl(tmp_path / "rows.jsonl", [{"question": "red", "answer": "<a>wool<s></a>"}] * 4)
    settings = {"data.train": data, "data.valid": data, "tokenizer.special_tokens": ["<a>", "</a>"], "lora": None}
    outcome = finetune(
        settings | {"eval.metrics": "exact_match", "eval.max_tokens": 9, "train.steps": 40, "optim.lr": 0.02}
    )
    assert outcome.metrics[-1]["exact_match"] == 1
    assert treadle.load(outcome.output).generate(["red"], max_tokens=9) == ["<a>wool</a>"]


def test_a_metric_that_fails_loses_nothing(scripted, tmp_path):
    code, said = scripted("0 1 2 oops")
    assert (
        code == 1
        and re.search(r"chats.jsonl, line \d+: The metric scripted failed", said)
        and "Step 3 is saved" in said
    )
    code, said = scripted("9 1 2 7 3 3 3 3 3")
    assert code == 0 and "Resuming after step 3" in said
    assert column(tmp_path / "run", "scripted", "valid") == [0, 1, 2, 7, 3, 3, 3, 3, 3]
    assert ModelMetadata.read(tmp_path / "run/best").step == 3


def test_a_checkpoint_supplies_no_metric_of_its_own(cli, finetune, judged, mine):
    output = finetune(judged | {"train.stop_at": 2}).output
    mine.write_text("raise SystemExit")
    code, _, err = cli("finetune", f"output={output}")
    last = helpers.metrics(output, "valid")[-1]
    assert code == 0 and "only if the command names them" in err and "contains" in last and "checksum" not in last


def test_a_metric_from_python(finetune):
    def brief(completions):
        return [len(text) < 5 for text in completions]

    outcome = finetune({"train.steps": 1, "eval.max_tokens": 2, "eval.best": "brief"}, metrics=[brief])
    assert 0 <= outcome.metrics[-1]["brief"] <= 1
    with pytest.raises(treadle.InputError, match="passed from Python"):
        treadle.train(treadle.Recipe.load(outcome.output / "recipe.yaml"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"eval.metrics": "final_number", "data.split_by": "position"},
            "chats.jsonl, line 42: final_number has nothing to compare with",
        ),
        ({"eval.best": "contains"}, "not among eval.metrics"),
        ({"eval.metrics": "contains", "data.split": [1, 0, 0]}, "needs validation data"),
        ({"eval.patience": 2}, "Set eval.every"),
        ({"eval.metrics": "contains", "data.valid": "builtin:python-help"}, "plain text"),
    ],
)
def test_what_can_not_be_judged_is_refused_at_once(changes, message, finetune, tmp_path):
    with pytest.raises(treadle.InputError, match=message):
        finetune(changes)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("rows", "changes", "held_out"),
    [(100, {}, 20), (1000, {}, 100), (6000, {}, 120), (100, {"data.split": [98, 2, 0]}, 2), (4, {}, 1)],
)
@pytest.mark.sampled(2)
def test_a_small_file_holds_out_more(rows, changes, held_out, tiny_model, tmp_path, capsys):
    data = write_jsonl(tmp_path / "rows.jsonl", [{"question": str(number), "answer": "red"} for number in range(rows)])
    settings = {"model.path": tiny_model(), "data.train": data, "train.steps": 1, "output": tmp_path / "run"}
    outcome = treadle.train(treadle.Recipe.load("finetune", helpers.QUICK | settings).replace(changes))
    said = "".join(capsys.readouterr())
    assert re.search(
        f"only {held_out} examples?, too few" if held_out < 30 else f"by prompt: {held_out} examples", said
    )
    tokens = len(helpers.make_tokenizer().encode("red<|im_end|>"))
    assert (outcome.metrics[0]["step"], outcome.metrics[0]["target_tokens"]) == (0, held_out * tokens)
    assert "are trained on" not in said


def test_a_run_that_was_stored_keeps_its_split(cli, finetune, finetuning):
    """A recipe of an earlier release has no `min_valid`, which reads as 0."""
    del finetuning["data.split"]
    output = finetune({"data.min_valid": 0, "train.stop_at": 2}).output
    assert cli("finetune", *arguments(finetuning))[0] == 0
    first, last = column(output, "target_tokens", "valid")
    assert first == last < 40


def test_held_out_rows_that_are_trained_on_are_counted(finetune, pairs, tmp_path, capsys):
    valid = [pairs[3], pairs[3], pairs[40] | {"question": "new"}, pairs[5] | {"answer": "another"}]
    finetune({"data.valid": write_jsonl(tmp_path / "valid.jsonl", valid), "train.steps": 1})
    assert "The valid scores leave out 3 examples" in capsys.readouterr().out


def test_hooks_see_the_step_whose_metric_failed(finetune):
    seen, failures = [], [3]

    def flaky(completions):
        if len(seen) + 1 in failures:
            raise ValueError(failures.pop())
        return [0] * len(completions)

    settings = {"eval.every": 1, "eval.max_tokens": 1, "train.steps": 4}
    options = {"metrics": [flaky], "hooks": [lambda run: seen.append((run.step, run.metrics["loss"], bool(run.valid)))]}
    with pytest.raises(treadle.TreadleError, match="flaky failed"):
        finetune(settings, **options)
    losses = column(finetune(settings, **options).output)
    assert seen == [(step, loss, True) for step, loss in enumerate(losses, 1)] and len(losses) == 4
