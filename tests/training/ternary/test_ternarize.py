"""Ternary and distilled runs, from the recipe to the forms in which they are saved."""

import json
import re
import subprocess
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM

import treadle
from tests.support import helpers
from tests.support.helpers import column
from treadle.model.quantization.ternary import layers as ternary

EVERYTHING = {"ternary.norm": "all", "ternary.head": True}
UNCALIBRATED = {"ternary.calibration_tokens": 0}


def test_the_schedule_is_logged_and_validation_is_always_fully_quantised(ternarize, tmp_path):
    frozen = UNCALIBRATED | {"optim.lr": 0, "eval.every": 1, "eval.at_start": True}
    ramp = ternarize(frozen | {"ternary.schedule": "linear", "ternary.warmup_steps": 4}).output
    flat = ternarize(frozen | {"ternary.schedule": "constant", "output": tmp_path / "flat"}).output
    assert column(ramp, "lambda") == [0.25, 0.5, 0.75, 1, 1, 1] and column(flat, "lambda") == [1] * 6
    assert (
        set(column(ramp, split="valid")) == set(column(flat, split="valid"))
        and len(set(column(flat, split="valid"))) == 1
    )
    assert [ours == theirs for ours, theirs in zip(column(ramp), column(flat), strict=True)] == [False] * 3 + [True] * 3
    assert column(ramp, "distill_loss")[0] < column(flat, "distill_loss")[0]


@pytest.mark.parametrize("way", ["_prepared", "_coded"])
def test_weights_are_quantised_once_a_step(way, ternarize, monkeypatch):
    calls, real = [], getattr(ternary, way)
    monkeypatch.setattr(ternary, "prefers_lookups", lambda device: way == "_coded")
    monkeypatch.setattr(ternary, way, lambda *all: calls.append(1) or real(*all))
    passes = {"train.steps": 3, "train.micro_batch": 1, "train.recompute": True, "data.split": [1, 0, 0]}
    ternarize(UNCALIBRATED | passes)
    closing_score = way == "_prepared"  # beside the float model's; lookups are only for training
    assert len(calls) == (3 + closing_score) * 14


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.exhaustive
def test_resuming_within_the_schedule_is_exact(precision, ternarize, tmp_path):
    changes = EVERYTHING | {
        "ternary.calibration_tokens": 0,
        "ternary.schedule": "linear",
        "train.steps": 16,
        "eval.every": 3,
        "train.precision": precision,
    }
    for leg in ({"output": tmp_path / "whole"}, {"train.stop_at": 2}, {}):
        ternarize(changes | leg)
    assert column(tmp_path / "run", "lambda")[1:4] == [0.5, 0.75, 1]
    helpers.assert_identical_runs(tmp_path / "run", tmp_path / "whole")
    assert ternarize(changes | {"train.steps": 24}).step == 24  # which keeps the derived warm-up


@pytest.mark.exhaustive
def test_from_scratch_and_compiled(pretrain, tmp_path):
    # Few steps: once rounding has moved one weight of so small a model, the two runs drift apart.
    changes = EVERYTHING | {"ternary.warmup_steps": 3, "train.steps": 4}
    eager = pretrain(changes).output
    assert column(eager)[-1] < column(eager)[0] - 0.2
    compiled = pretrain(changes | {"train.compile": True, "train.recompute": True, "output": tmp_path / "compiled"})
    helpers.assert_same_run(compiled.output, eager, helpers.TERNARY_TOLERANCE)


def test_any_recipe_can_distil(finetune, pretrain, tiny_model, tmp_path):
    teacher = {"distill.teacher": tiny_model("qwen3"), "distill.weight": 1, "train.steps": 12, "optim.lr": 1e-2}
    scratch = {"tokenizer.vocab_size": None, "tokenizer.path": tiny_model(), "output": tmp_path / "scratch"}
    for output in (finetune(teacher).output, pretrain(teacher | scratch).output):
        divergences = column(output, "distill_loss")
        assert sum(divergences[-3:]) < sum(divergences[:3])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"ternary.schedule": "linear", "ternary.warmup_steps": 12}, "would end at λ = 0.5"),
        ({"lora.r": 4}, "lora=null"),
        ({"model.preset": "tiny", "model.path": None}, "distill.teacher, or distill=null"),
        ({"distill.teacher": "./nowhere"}, "no such model folder"),
        ({"tokenizer.special_tokens": "<new>"}, "lacks 1 of the student's tokens"),
    ],
)
def test_refusals(changes, message, ternarize, tmp_path):
    with pytest.raises(treadle.InputError, match=message):
        ternarize(changes)
    assert not (tmp_path / "run").exists()


def test_a_changed_teacher_or_setting_is_refused_on_resuming(ternarize, tiny_model):
    ternarize({"train.stop_at": 1})
    for key, value in {"distill.teacher": tiny_model("qwen3"), "distill.weight": 0.1, "ternary.head": True}.items():
        with pytest.raises(treadle.InputError, match=f"Can't resume.*{key}"):
            ternarize({key: value})


def test_layers_left_in_float_are_named_and_so_are_the_exports(ternarize, tiny_model, tmp_path, capsys):
    ternarize({"model.path": tiny_model("mixtral"), "train.steps": 1})
    out, err = capsys.readouterr()
    assert "model.layers.*.mlp.experts.gate_up_proj" in err and "allow: hf\n" in out and "No export to gguf" in err
    ternarize({"output": tmp_path / "llama", "train.steps": 1})
    out, err = capsys.readouterr()
    assert "allow: hf and gguf" in out and "Left in float" not in err
    assert re.search(r"ternary\.scale=row would give .*, and cost the export to hf", out)


PLAIN_TRANSFORMERS = """
import json, sys
sys.modules["treadle"] = None
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
text, losses = open(sys.argv[1]).read(), []
for folder in sys.argv[2:]:
    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), (folder, report)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    ids = torch.tensor([tokenizer.encode(text) + [tokenizer.eos_token_id]])
    losses.append(model(ids, labels=ids).loss.item())
print(json.dumps(losses))
"""


@pytest.mark.exhaustive
def test_every_saved_form_has_the_loss_that_was_measured(ternarize, tiny_model, tmp_path, monkeypatch):
    valid = tmp_path / "valid.txt"
    valid.write_text("the loom weaves a red thread and wool under seven shuttles.")
    cases = [
        ("llama", {}),
        ("llama", UNCALIBRATED),
        ("llama", EVERYTHING),
        ("phi", EVERYTHING),
        ("qwen3", {"train.precision": "bf16"}),
        ("gpt_neox", {"ternary.head": True}),
        ("mixtral", {"ternary.norm": "all", "model.config.output_router_logits": False}),
    ]
    folders, expected = [], []
    for number, (name, changes) in enumerate(cases):
        base = helpers.save_tiny_model(name, tmp_path / f"base{number}", vocab_size=320)
        run = ternarize(changes | {"model.path": base, "data.valid": valid, "output": tmp_path / f"run{number}"}).output
        packed = treadle.export_model(run, "hf", tmp_path / f"packed{number}")
        measured, lowest = column(run, split="valid")[-1], min(column(run, split="valid"))
        for form in (run, run / "best", run / "checkpoints/step-00000006", packed):
            loss = treadle.evaluate(form, valid, ["train.precision=fp32"]).loss
            wanted = lowest if form.name == "best" else measured  # the best may be the calibrated start
            assert loss == pytest.approx(wanted, rel=5e-3 if name == "qwen3" else 2e-4), form
        assert len({treadle.generate(form, "the", temperature=0, max_tokens=4) for form in (run, packed)}) == 1
        folders += [packed, run / "final"]
        expected += [measured] * 2
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    printed = subprocess.check_output([sys.executable, "-c", PLAIN_TRANSFORMERS, valid, *folders], text=True)
    assert json.loads(printed) == pytest.approx(expected, rel=5e-3)

    floats, packed = helpers.weights(tmp_path / "base0"), helpers.weights(tmp_path / "packed0")
    matrices = [name for name in floats if name.endswith("_proj.weight")]
    assert len(matrices) == 14 and all(8 * packed[name].nbytes == 2 * floats[name].numel() for name in matrices)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.exhaustive
def test_row_scales_train_and_are_saved_and_only_gguf_holds_them(precision, ternarize, chats, tmp_path, capsys):
    changes = {"ternary.scale": "row", "data.valid": chats, "train.precision": precision}
    run, start = ternarize(changes).output, ternarize(changes | {"optim.lr": 0, "output": tmp_path / "start"}).output
    assert "allow: gguf\n" in capsys.readouterr().out
    scales = [
        helpers.weights(each / "final", "latent")["model.layers.1.mlp.up_proj.log_scale"] for each in (run, start)
    ]
    assert scales[0].shape == (48,) and (scales[0] != scales[1]).all()
    for form in (run, run / "checkpoints/step-00000006"):
        loss = treadle.evaluate(form, chats, ["train.precision=fp32"]).loss
        assert loss == pytest.approx(column(run, split="valid")[-1], rel=2e-4 if precision == "fp32" else 5e-3)
    with pytest.raises(treadle.InputError, match="one scale a matrix"):
        treadle.export_model(run, "hf", tmp_path / "packed")
    with pytest.raises(OSError, match=r"no file named model\.safetensors"):
        AutoModelForCausalLM.from_pretrained(run / "final")


def test_what_transformers_can_not_run_does_not_open_there(ternarize, tiny_model, chats, tmp_path):
    run = ternarize({"model.path": tiny_model("gpt2"), "data.valid": chats}).output
    with pytest.raises(OSError, match=r"no file named model\.safetensors"):
        AutoModelForCausalLM.from_pretrained(run / "final")
    with pytest.raises(treadle.InputError, match="Conv1D"):
        treadle.export_model(run, "hf", tmp_path / "packed")
    loss = treadle.evaluate(run, chats, ["train.precision=fp32"]).loss
    assert loss == pytest.approx(column(run, split="valid")[-1], rel=1e-3)


@pytest.mark.parametrize("backend", ["single", "fsdp"])
@pytest.mark.sampled(1)
def test_a_ternary_model_trains_on_from_its_latent_weights(backend, ternarize, finetune, tmp_path, monkeypatch):
    monkeypatch.setattr("treadle.export.weight_files.FILE_BYTES", (1, 1))
    base = helpers.save_tiny_model("llama", tmp_path / "base", vocab_size=320)
    first = ternarize(EVERYTHING | {"model.path": base}).output
    again = {"model.path": first, "output": tmp_path / "again", "optim.lr": 0, "parallel.backend": backend}
    with pytest.raises(treadle.InputError, match=r"Add ternary\.norm=all ternary\.head=true .* lora=null"):
        finetune(again)
    with pytest.raises(treadle.InputError, match=r"is ternary\. Name a float model"):
        ternarize(EVERYTHING | again)
    with pytest.raises(treadle.InputError, match="packed export"):
        ternarize(EVERYTHING | again | {"model.path": treadle.export_model(first, "hf", tmp_path / "packed")})
    second = ternarize(EVERYTHING | again | {"distill": None}).output
    torch.testing.assert_close(helpers.weights(second / "final"), helpers.weights(first / "final"), rtol=0, atol=0)


def test_no_export_in_which_transformers_would_overflow(ternarize, tmp_path):
    with pytest.raises(treadle.InputError, match="overflows in f16"):
        treadle.export_model(ternarize({"train.steps": 1}).output, "hf", tmp_path / "half", dtype="f16")


def test_a_teacher_without_embeddings_for_new_tokens_is_refused(ternarize, tmp_path):
    base, tokenizer = helpers.save_tiny_model("llama", tmp_path / "base"), helpers.make_tokenizer()
    tokenizer.add_tokens(["red thread"], special_tokens=True)
    tokenizer.save_pretrained(base)
    data = helpers.write_jsonl(tmp_path / "rows.jsonl", [{"question": "a", "answer": "red thread"}] * 9)
    with pytest.raises(treadle.InputError, match="has no embedding for token id"):
        ternarize({"model.path": base, "data.train": data})
