"""Users' own data, objectives and hooks."""

import datetime
import os
import re
import runpy
import shlex
import sys
import threading
import warnings
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
from transformers import AutoModelForCausalLM

import treadle
from tests.support import helpers
from tests.support.helpers import arguments, assert_identical_runs, assert_same_run, column
from treadle import InputError, TreadleError
from treadle.distributed.process import restoring_process

PAGE = (Path(__file__).parents[2] / "docs/extending.md").read_text()
BLOCKS = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
NO_FILE = {"data.train": []}


@pytest.fixture
def mine(tmp_path):
    """The file that the page shows."""
    (tmp_path / "mine.py").write_text("\n".join(block for block in BLOCKS if block.startswith("# mine.py")))
    return tmp_path / "mine.py"


@pytest.fixture
def rows(pairs):
    return [pair | {"Trust": number % 3} for number, pair in enumerate(pairs)]


def test_the_pages_examples(mine, cli, tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    script = "\n".join(block for block in BLOCKS if not block.startswith(("# mine.py", "# rejection.py")))
    exec(script.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(tiny_model())), {})
    del sys.modules["mine"]
    (command,) = re.findall(r"^treadle (train .*)", PAGE, re.MULTILINE)
    assert cli(*shlex.split(command))[0] == 0
    assert helpers.curve("runs/again") == helpers.curve("runs/weighted") != helpers.curve("runs/sums")


@pytest.mark.parametrize("kind", [list, datasets.Dataset.from_list, pd.DataFrame], ids=["list", "dataset", "frame"])
@pytest.mark.sampled(1)
def test_rows_in_memory_train_as_their_file_does(kind, finetune, pairs, tmp_path):
    pairs = [pair | {"system": "weave" if number % 2 else None} for number, pair in enumerate(pairs)]
    parts = {"train": pairs[:40], "valid": pairs[40:]}
    files = {f"data.{name}": helpers.write_jsonl(tmp_path / f"{name}_data.jsonl", part) for name, part in parts.items()}
    expected = finetune(files | {"output": tmp_path / "files"}).output
    outcome = finetune(NO_FILE, train_data=kind(parts["train"]), valid_data=kind(parts["valid"]))
    assert_identical_runs(outcome.output, expected)
    assert outcome.metrics == helpers.metrics(outcome.output, None)
    again = treadle.train(treadle.Recipe.load(outcome.output / "recipe.yaml"), restart=True)
    assert_identical_runs(again.output, expected)


def test_other_rows_are_refused_on_resuming_and_leave_no_trace(finetune, pairs):
    output = finetune(NO_FILE | {"train.stop_at": 2}, train_data=pairs).output
    before = helpers.snapshot(output)
    with pytest.raises(InputError, match=r"data\.train no longer"):
        finetune(NO_FILE, train_data=pairs[1:])
    assert helpers.snapshot(output) == before
    odd = [pair | {"when": datetime.date(2020, 1, 1), "vector": np.arange(2)} for pair in pairs]
    assert finetune(NO_FILE, train_data=odd).finished


@pytest.mark.parametrize(
    ("passed", "message"),
    [
        ("chats.jsonl", "must be a list of dicts"),
        ({"train": []}, "Pass one split"),
        (["text"], r"train_data\[0\] is a str"),
        ([{"text": "a"}, {"text": b"b"}], r"train_data\[1\] can't be stored: it holds a bytes"),
        ([], "^train_data is empty"),
        ([{"text": "a"}, {"txet": "b"}], r"^train_data\[1\]: the row has txet"),
    ],
)
def test_bad_rows(passed, message, finetune, tmp_path):
    with pytest.raises(InputError, match=message):
        finetune(NO_FILE, train_data=passed)
    with pytest.raises(InputError, match="Keep one"):
        finetune(train_data=passed)
    assert not (tmp_path / "run").exists()


@pytest.mark.sampled(1)
@pytest.mark.parametrize("name", ["llama", "gemma2", "mixtral", "qwen3_5_text", "bloom"])
def test_cross_entropy_as_an_objective_is_the_usual_run(name, finetune, tiny_model, tmp_path):
    changes = {"model.path": tiny_model(name), "lora": None, "train.steps": 3}
    output = finetune(changes, objective=lambda logprobs, batch: -logprobs).output
    assert_same_run(output, finetune(changes | {"output": tmp_path / "usual"}).output, 1e-4)


def test_a_weighted_loss_matches_a_plain_reference(mine, finetune, rows, tiny_model):
    changes = NO_FILE | {"lora": None, "train.steps": 1, "train.global_batch": 8, "data.pack": False}
    changes |= {"objective": f"{mine}:weighted", "eval.at_start": True}
    start, step, _ = finetune(changes, train_data=rows[:8], valid_data=rows[:8]).metrics
    model, tokenizer, losses = AutoModelForCausalLM.from_pretrained(tiny_model()), helpers.make_tokenizer(), []
    for row in rows[:8]:
        prompt = f"<|im_start|>user\n{row['question']}<|im_end|>\n<|im_start|>assistant\n"
        ids, first = torch.tensor(tokenizer.encode(f"{prompt}{row['answer']}<|im_end|>")), len(tokenizer.encode(prompt))
        logits = model(ids[None]).logits[0, first - 1 : -1]
        losses.append(torch.nn.functional.cross_entropy(logits, ids[first:], reduction="none"))
    loss = torch.cat([each * row["Trust"] for each, row in zip(losses, rows, strict=False)]).mean()
    norm = torch.nn.utils.get_total_norm(torch.autograd.grad(loss, model.parameters()))
    plain = torch.cat(losses).mean()
    actual = start["loss"], step["loss"], step["grad_norm"], step["cross_entropy"], start["perplexity"]
    assert actual == pytest.approx([each.item() for each in (loss, loss, norm, plain, plain.exp())], rel=1e-4)


@pytest.mark.parametrize(
    "layout",
    [
        {"parallel.backend": "fsdp"},
        pytest.param({"parallel.backend": "ddp"}, marks=pytest.mark.exhaustive),
        {"parallel.zero_stage": 3},
    ],
    ids=["fsdp", "ddp", "deepspeed"],
)
@pytest.mark.sampled(1)
def test_an_objective_and_hooks_give_one_run_anywhere_and_resume(layout, mine, jobs, finetuning, rows, tmp_path):
    changes = {"data.train": helpers.write_jsonl(tmp_path / "rows.jsonl", rows), "lora": None, "train.steps": 40}
    changes |= {"objective": f"{mine}:weighted", "hooks": [f"{mine}:stop_early", f"{mine}:show_a_sample"]}
    changes |= {"eval.every": 1, "optim.lr": 0.02, "data.pack": False, "train.global_batch": 3}

    def recipe(name, more):
        return helpers.recipe("finetune", finetuning, changes | more | {"output": tmp_path / name})

    alone = treadle.train(recipe("alone", {}))
    assert not alone.finished and 3 < alone.step < 40
    whole = jobs[2].train(recipe("whole", layout | {"train.micro_batch": 1}))
    assert whole.step == alone.step
    assert_same_run(whole.output, alone.output, 1e-3)
    for stop in (alone.step - 1, None):  # the hook's memory of earlier losses must come back
        resumed = jobs[2].train(recipe("resumed", layout | {"train.micro_batch": 1, "train.stop_at": stop}))
    assert helpers.curve(resumed.output) == helpers.curve(whole.output)
    helpers.assert_identical_checkpoints(resumed.output, whole.output)


def note_logits(run):
    run.log({"logit": run.model(torch.arange(3, 20)[None]).logits[0, -1, 5]})


def train_and_note_logits(recipe):
    return treadle.train(recipe, hooks=note_logits)


@pytest.mark.parametrize(
    ("changes", "tolerance"),
    [({}, 1e-4), ({"parallel.backend": "fsdp"}, 1e-4), ({"train.precision": "bf16", "train.recompute": True}, 0.05)],
)
@pytest.mark.sampled(1)
def test_a_hook_sees_the_trained_model_and_changes_nothing(changes, tolerance, jobs, finetuning, tmp_path):
    changes |= {"lora": None, "train.steps": 3, "model.config.attention_dropout": 0.1}
    hooked = jobs[2].call(train_and_note_logits, helpers.recipe("finetune", finetuning, changes))[0]
    logits = AutoModelForCausalLM.from_pretrained(hooked.output / "final")(torch.arange(3, 20)[None]).logits
    assert column(hooked.output, "logit")[-1] == pytest.approx(logits[0, -1, 5].item(), abs=tolerance)
    plain = jobs[2].train(helpers.recipe("finetune", finetuning, changes | {"output": tmp_path / "plain"}))
    helpers.assert_identical_checkpoints(hooked.output, plain.output)


def sample_to_different_lengths(recipe):
    def sample(run):
        run.model.generate(torch.arange(3, 9)[None], max_new_tokens=2 + 3 * run.is_main, do_sample=True)

    return treadle.train(recipe, hooks=sample).finished


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    "layout", [{"parallel.backend": "fsdp"}, {"parallel.zero_stage": 3}], ids=["fsdp", "deepspeed"]
)
def test_replies_may_end_at_different_times_on_sharded_ranks(layout, jobs, finetuning):
    recipe = helpers.recipe("finetune", finetuning, layout | {"train.steps": 2})
    assert jobs[2].call(sample_to_different_lengths, recipe) == [True, True]


def test_what_a_hook_logs_joins_that_steps_line_and_the_trackers(finetune):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    hook = [lambda run: run.step == 3 and run.log({"mine": torch.tensor(1.5), "undefined": float("nan")})]
    output = finetune({"log.every": 4, "log.to": "tensorboard"}, hooks=hook).output
    assert [(line["step"], line.get("mine")) for line in helpers.metrics(output)] == [(3, 1.5), (4, None), (6, None)]
    assert helpers.metrics(output)[0]["undefined"] is None
    (event,) = EventAccumulator(str(output / "tensorboard")).Reload().Scalars("train/mine")
    assert (event.step, event.value) == (3, 1.5)


def test_closures_reach_new_processes_and_one_rank_can_stop_all(finetune):
    last = 2
    outcome = finetune(nproc=2, hooks=[lambda run: run.step == last and not run.is_main and run.stop()])
    assert (outcome.step, outcome.finished, [line["step"] for line in outcome.metrics]) == (2, False, [0, 1, 2])
    lock = threading.Lock()
    with pytest.raises(InputError, match=r"can't be sent to 2 processes.*FILE\.py:name"):
        finetune(nproc=2, hooks=[lambda run: lock])


FAULTY = """import torch.distributed as dist
def helper():
    return 1 / (dist.get_rank() - 1)
def objective(logprobs, batch):
    return logprobs * helper()
def hook(run):
    helper()
"""


@pytest.mark.sampled(1)
@pytest.mark.parametrize(("key", "line"), [("objective=faulty.py:objective", 5), ("hooks=faulty.py:hook", 7)])
def test_an_error_on_one_rank_names_its_line_and_ends_all(key, line, cli, finetuning, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("faulty.py").write_text(FAULTY)
    code, _, err = cli("finetune", *arguments(finetuning), key, "--nproc", 2, "--backend", "fsdp")
    assert code == 1 and "ZeroDivisionError" in err and "src/treadle" not in err
    assert f'faulty.py", line {line}' in err and 'faulty.py", line 3' in err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"objective": lambda logprobs, batch: -logprobs.mean()}, r"test_extending.py, line \d+\) must return one"),
        ({"objective": lambda logprobs, batch: logprobs.detach()}, "no gradient"),
        ({"objective": lambda logprobs: logprobs}, r"takes \(logprobs, batch\)"),
        ({"objective": lambda logprobs, batch: batch.per_target("trust")}, "has no trust; its other columns are: none"),
        ({"hooks": ["mine.py:hook"]}, r"must be a function that takes \(run\)"),
        ({"hooks": [lambda run: run.log({"loss": 1})]}, "can't take the name 'loss'"),
        ({"hooks": [lambda run: run.state.update(by_step={1: 0.5})]}, "would come back changed"),
        ({"hooks": [lambda run: run.state.update(best=torch.ones(1))]}, "what a checkpoint can't hold"),
    ],
)
def test_functions_that_break_the_contract(options, message, finetune):
    with pytest.raises(TreadleError, match=message):
        finetune(**options)


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ("mine.py", "expected FILE.py:name"),
        ("owner/repo/mine.py:weighted", "no such file"),
        ("mine.py:weigthed", "It defines: weighted, stop_early"),
        ("broken.py:weighted", r'(?s)broken.py", line 2.*SyntaxError'),
        ("<python>:weighted", "was passed from Python"),
    ],
)
def test_bad_references(reference, message, mine, finetune, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("broken.py").write_text("\ndef weighted(:\n")
    with pytest.raises(InputError, match=message):
        finetune({"objective": reference})


def test_only_a_training_command_that_names_code_runs_it(cli, finetuning, chats, tmp_path):
    code, mark, run = tmp_path / "code.py", tmp_path / "ran", tmp_path / "run"
    (tmp_path / "neighbour.py").write_text("SIGN = -1")
    lines = "import neighbour", f"open({str(mark)!r}, 'a').write('x')", "loss = lambda p, b: neighbour.SIGN * p"
    code.write_text("\n".join([*lines, "hook = id"]))
    words = *arguments(finetuning), f"objective={code}:loss", f"hooks={code}:hook"
    assert cli("finetune", *words, "train.stop_at=2")[0] == 0 and mark.read_text() == "x"
    for command in (
        *(["plan", run / "recipe.yaml"], ["inspect", run / "recipe.yaml"], ["eval", run, "--data", chats]),
        *(["report", run], ["export", run, "--format", "hf", "--out", tmp_path / "merged"]),
    ):
        assert cli(*command)[0] == 0
    status, _, err = cli("finetune", f"output={run}")
    assert status == 2 and "objective was loss and is now None" in err and "only if the command names them" in err
    assert mark.read_text() == "x"


def test_a_changed_column_is_refused_on_resuming(mine, finetune, rows):
    weighted = runpy.run_path(mine)["weighted"]
    finetune(NO_FILE | {"train.stop_at": 1}, train_data=rows, objective=weighted)
    with pytest.raises(InputError, match=r"data\.train no longer"):
        finetune(NO_FILE, train_data=[row | {"Trust": 1} for row in rows], objective=weighted)


@pytest.mark.parametrize("pack", [True, False])
def test_each_example_comes_with_its_own_columns(pack, finetune, tmp_path):
    rows = [{"text": ""}] if not pack else []
    for number in range(30):
        text = "red " * number + "wool"
        rows.append(({"question": "a", "answer": text} if pack else {"text": text}) | {"reds": number})
    tokenizer, seen = helpers.make_tokenizer(), []

    def objective(logprobs, batch):
        for ids, extras in zip(batch.input_ids.split(batch.lengths), batch.extras, strict=True):
            seen.append(tokenizer.decode(ids).count("red") == extras["reds"])
        return -logprobs

    finetune(NO_FILE | {"data.pack": pack}, train_data=rows, objective=objective)
    assert len(seen) > 15 and all(seen)


def process_state():
    compiler = {name: getattr(torch._dynamo.config, name) for name in ("recompile_limit", "optimize_ddp")}
    return torch.get_rng_state().tolist(), torch.get_num_threads(), compiler, list(warnings.filters)


def test_the_api_leaves_the_process_as_it_found_it(finetune, finetuning, mine, chats, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    for name in ("RANK", "WORLD_SIZE", "DS_ACCELERATOR"):
        monkeypatch.delenv(name, raising=False)
    changes = {"parallel.zero_stage": 1, "train.compile_regions": True, "hooks": f"{mine}:stop_early", "log.samples": 1}
    before = process_state()
    output = finetune(changes | {"log.sample_tokens": 2}).output
    treadle.plan(helpers.recipe("finetune", finetuning))
    treadle.evaluate(output, chats)
    treadle.generate(output, "wool", max_tokens=2, seed=1)
    assert str(mine.parent) not in sys.path
    assert process_state() == before and not {"RANK", "WORLD_SIZE", "DS_ACCELERATOR"} & os.environ.keys()


@pytest.mark.parametrize("before", ["highest", "high"])
def test_tf32_is_put_back(before):
    with restoring_process():
        torch.set_float32_matmul_precision(before)
        with restoring_process():
            torch.backends.cuda.matmul.allow_tf32 = before == "highest"  # as a run on CUDA sets it
        assert (torch.get_float32_matmul_precision(), torch.backends.cuda.matmul.allow_tf32) == (
            before,
            before == "high",
        )


def test_a_seeded_chat_draws_one_stream_of_its_own(tiny_model):
    seeded, plain = (treadle.Chat(tiny_model(), max_tokens=6, seed=seed) for seed in (5, None))
    replies = [seeded.say(text) for text in ("red", "wool")]
    torch.manual_seed(5)
    assert [plain.say(text) for text in ("red", "wool")] == replies


@pytest.mark.exhaustive
def test_progress_in_a_real_notebook_kernel(pretraining):
    from jupyter_client.manager import start_new_kernel

    manager, client = start_new_kernel()
    messages = []
    try:
        code = f"import treadle; treadle.train(treadle.Recipe.load('pretrain', {pretraining!r}))"
        reply = client.execute_interactive(code, output_hook=messages.append, timeout=300)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    bars = [message for message in messages if "display_data" in message["msg_type"]]
    assert reply["content"]["status"] == "ok" and [bar["msg_type"] for bar in bars].count("display_data") == 1
    assert bars[-1]["content"]["data"]["text/html"].startswith('<progress value="12" max="12">')
    printed = "".join(message["content"].get("text", "") for message in messages)
    assert "valid  loss" in printed and "train  loss" not in printed
