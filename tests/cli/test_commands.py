import json
import math
import os
import pty
import shutil
import subprocess
import sys

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoModelForCausalLM, AutoTokenizer

import treadle
from tests.support import helpers
from tests.support.helpers import arguments, column
from treadle.inference.saved import Saved


def test_help_imports_no_torch():
    code = "import sys; from treadle.cli import main\ntry: main(['--help'])\nfinally: assert 'torch' not in sys.modules"
    assert "pretrain" in subprocess.check_output([sys.executable, "-c", code], text=True)


def test_recipes(cli, tmp_path):
    assert [line.split()[0] for line in cli("recipes")[1].splitlines()] == [
        "classify",
        "continue-pretraining",
        "dpo",
        "finetune",
        "gpt-300m",
        "grpo",
        "lora-megatron",
        "lora-pretokenized",
        "pretrain",
        "pretrain-preset",
        "reward",
        "ternarize",
        "ternary-r1-8b",
    ]
    (tmp_path / "finetune.yaml").write_text(cli("recipes", "finetune")[1])
    assert treadle.Recipe.load(tmp_path / "finetune.yaml").to_dict() == treadle.Recipe.load("finetune").to_dict()
    assert cli("recipes", "nothing")[0] == 2


def test_a_run_folder(cli, pretraining, tmp_path):
    changes = {"log.to": "tensorboard", "log.every": 5, "eval.every": 6, "data.split": [80, 10, 10]}
    code, out, _ = cli("pretrain", *arguments(pretraining | changes))
    output = tmp_path / "run"
    assert code == 0 and "tokens/s" in out and " left" in out and "\x1b" not in out
    assert {path.name for path in output.glob("[!.]*")} == {
        "recipe.yaml",
        "metrics.jsonl",
        "train-rank0.log",
        "tensorboard",
        "report.html",
        "checkpoints",
        "best",
        "final",
    }
    lines = helpers.metrics(output, None)
    assert [(line["step"], line["split"]) for line in lines] == [
        (5, "train"),
        (6, "valid"),
        (10, "train"),
        (12, "train"),
        (12, "valid"),
        (12, "test"),
    ]
    assert lines[0].keys() == {
        "step",
        "split",
        "loss",
        "lr",
        "grad_norm",
        "tokens",
        "tokens_per_s",
        "seconds",
        "mfu",
        "peak_memory_bytes",
    }
    assert lines[0]["mfu"] > 0 and lines[0]["peak_memory_bytes"] > 100 << 20
    assert lines[0]["tokens"] == 5 * 5 * 32
    assert lines[1]["sources"] == {"text": lines[1]["loss"]}
    assert lines[1]["perplexity"] == pytest.approx(math.exp(lines[1]["loss"]))
    events = EventAccumulator(str(output / "tensorboard")).Reload().Scalars("train/loss")
    assert [event.value for event in events] == pytest.approx(column(output))
    assert "rank 0 INFO Length: 12 steps" in (output / "train-rank0.log").read_text()


@pytest.mark.exhaustive
def test_a_terminal_gets_a_live_bar(pretraining):
    reader, terminal = pty.openpty()
    command = [sys.executable, "-m", "treadle", "pretrain", *arguments(pretraining)]
    process = subprocess.Popen(command, stdout=terminal, env=os.environ | {"TERM": "xterm", "COLUMNS": "120"})
    os.close(terminal)
    shown = b""
    while b"Finished" not in shown:
        shown += os.read(reader, 4096)
    assert process.wait() == 0
    assert "━" in shown.decode() and b"12/12" in shown and b"tokens/s" in shown


def test_best_holds_the_lowest_validation_loss(pretrain, tmp_path):
    text = tmp_path / "unlike.txt"  # so that training makes its loss worse
    text.write_text("the#red#wool#" * 20)
    output = pretrain({"eval.every": 1, "data.valid": text}).output
    losses = column(output, split="valid")
    assert min(losses) < losses[-1]
    assert treadle.evaluate(output / "best", text, ["train.precision=fp32"]).loss == pytest.approx(
        min(losses), abs=1e-5
    )


def test_eval_agrees_with_plain_transformers(cli, pretrain, text):
    output = pretrain().output
    model, tokenizer = (kind.from_pretrained(output / "final") for kind in (AutoModelForCausalLM, AutoTokenizer))
    ids = torch.tensor([*tokenizer.encode(text.read_text()), tokenizer.eos_token_id])
    windows = [ids[None, start : start + 33] for start in range(0, len(ids) - 1, 32)]
    nats = sum(model(window, labels=window).loss.item() * (window.numel() - 1) for window in windows)
    predicted_bytes = text.stat().st_size - len(tokenizer.decode(ids[:1]).encode())
    expected = {
        "loss": nats / (len(ids) - 1),
        "perplexity": math.exp(nats / (len(ids) - 1)),
        "bits_per_byte": nats / math.log(2) / predicted_bytes,
        "target_tokens": len(ids) - 1,
    }
    for name in (output, output / "final", output / "checkpoints/step-00000012"):
        code, out, _ = cli("eval", name, "--data", text, "--json", "train.precision=fp32")
        assert (code, json.loads(out)) == (0, pytest.approx(expected, rel=1e-5))


def test_eval_opens_every_form_of_an_adapter(cli, finetune, chats):
    output = finetune({"data.valid": chats}).output
    expected = column(output, split="valid")[-1]
    assert treadle.evaluate(output, chats, ["train.precision=fp32"]).loss == pytest.approx(expected, abs=1e-5)
    shutil.rmtree(output / "final")
    _, out, err = cli("eval", output, "--data", chats, "--json", "train.precision=fp32")
    assert "step-00000006" in err and json.loads(out)["loss"] == pytest.approx(expected, abs=1e-5)


def test_a_tuned_model_answers_and_stops_though_pad_is_eos(cli, finetune, tmp_path):
    rows = [{"question": "red", "answer": "seven shuttles"}, {"question": "wool", "answer": "the loom"}]
    data = helpers.write_jsonl(tmp_path / "two.jsonl", rows)
    changes = {"data.train": data, "data.split": [1, 0, 0], "lora": None, "train.steps": 60, "optim.lr": 0.02}
    output = finetune(changes).output
    for row in rows:
        assert cli("generate", output, "--prompt", row["question"], "--temperature", 0)[1] == row["answer"] + "\n"
    assert cli("generate", output, "--prompt", "red", "--temperature", 0, "--raw")[1] != "seven shuttles\n"


def test_generate_continues_plain_text_past_the_context(pretrain):
    output = pretrain().output
    model, tokenizer = (kind.from_pretrained(output / "final") for kind in (AutoModelForCausalLM, AutoTokenizer))
    ids = model.generate(**tokenizer("the loom", return_tensors="pt"), max_new_tokens=20, do_sample=False)[0]
    written = treadle.generate(output, "the loom", max_tokens=80, temperature=0, overrides=["train.precision=fp32"])
    assert f"the loom{written}".startswith(tokenizer.decode(ids)) and len(written) >= 80
    samples = [treadle.generate(output, "the", max_tokens=20, seed=seed) for seed in (1, 1, 2)]
    assert samples[0] == samples[1] != samples[2]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("absent.txt", None, "absent.txt: no such file"),
        ("empty.txt", b"", "empty.txt is empty"),
        ("blank.txt", b" \r\n\r\n", "blank.txt is empty"),
        ("empty.jsonl", b"\n", "empty.jsonl is empty"),
        ("short.txt", b"To be, or not to be", "short.txt is shorter than one row"),
        ("broken.jsonl", b'{"text": "a"}\n\n{"text": \n', "broken.jsonl, line 3: broken JSON"),
        ("deep.jsonl", b"[" * 100_000, "deep.jsonl, line 1: the JSON nests"),
        ("fields.jsonl", b'{"question": "a"}', "fields.jsonl, line 1: the row has question"),
        ("half.jsonl", b'{"text": "\\ud83d"}', "half.jsonl, line 1: the text holds half"),
        ("latin.txt", b"a" * 20_000 + b"caf\xe9 ", "latin.txt is not UTF-8 text, at byte 20003"),
        ("sheet.xlsx", b"PK", "can't read .xlsx"),
    ],
    ids=lambda value: value if isinstance(value, str) and " " not in value else "",
)
def test_bad_data_exits_2_and_leaves_nothing(name, content, cause, cli, pretraining, tmp_path):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    code, _, err = cli("pretrain", *arguments(pretraining | {"data.train": tmp_path / name}))
    assert code == 2 and cause in err
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("optim.lrr=1", "Unknown key optim.lrr. Did you mean optim.lr?"),
        ("model.config.hiden_size=8", "Did you mean hidden_size?"),
        ("model.config.num_hidden_layers=3", "model.layers.2"),
        ("model.config.num_key_value_heads=3", "must divide num_attention_heads"),
        ("model.path=/no/such/model", "no such model folder"),
        ("data.seq_len=512", "longer than the model's context of 256"),
        ("data.seq_len=4", "All 48 examples"),
        ("lora.targets=[q_proj,v_prj]", "the model has no v_prj"),
        ("train.resume=/no/such/step", "not a whole checkpoint"),
    ],
)
def test_bad_settings_exit_2_and_leave_nothing(override, cause, cli, finetuning, tmp_path):
    code, _, err = cli("finetune", *arguments(finetuning), override)
    assert code == 2 and cause in err
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("flags", [[], ["--restart"]])
def test_a_folder_of_other_files_is_left_alone(flags, cli, pretraining, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/recipe.yaml").write_text("mine")
    code, _, err = cli("pretrain", *arguments(pretraining), *flags)
    assert code == 2 and "not treadle's (recipe.yaml)" in err
    assert [(path.name, path.read_text()) for path in (tmp_path / "run").iterdir()] == [("recipe.yaml", "mine")]


def test_a_run_never_replaces_its_own_base(finetune):
    output = finetune({"lora": None}).output
    with pytest.raises(treadle.InputError, match="is an input of this run"):
        finetune({"model.path": output}, restart=True)


def test_pickled_weights_and_remote_code_are_not_run(cli, tiny_model, text, tmp_path):
    folder = shutil.copytree(tiny_model(), tmp_path / "model")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    assert "never unpickles" in cli("eval", folder, "--data", text)[2]
    (folder / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (folder / "config.json").write_text(
        json.dumps({"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config"}})
    )
    code, _, err = cli("eval", folder, "--data", text)
    assert code == 2 and "model.trust_remote_code=true" in err and not (tmp_path / "ran").exists()


def test_a_small_data_set_gets_enough_steps(cli, finetuning):
    settings = {
        key: value
        for key, value in finetuning.items()
        if key not in ("data.seq_len", "train.steps", "train.global_batch")
    }
    code, out, _ = cli("finetune", *arguments(settings), "train.stop_at=1")
    assert code == 0 and "Rows are 256 tokens" in out and "123 steps" in out


@pytest.mark.exhaustive
def test_a_real_model_learns(finetune, tmp_path):
    rows = [
        {"question": f"What is {n} plus {n}?", "answer": f"{n} + {n} = {2 * n}\n#### {2 * n}"} for n in range(2, 10)
    ]
    changes = {
        "model.path": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "data.train": helpers.write_jsonl(tmp_path / "sums.jsonl", rows),
        "eval.at_start": True,
        "train.steps": 3,
        "train.global_batch": 1,
        "optim.lr": 1e-3,
    }
    before, after = column(finetune(changes).output, split="valid")
    assert after < 0.7 * before


def test_an_adapter_on_tied_embeddings_is_scored_as_it_was_trained(finetune, chats):
    output = finetune({"data.valid": chats, "lora.targets": ["embed_tokens", "q_proj"], "optim.lr": 0.03}).output
    loss = treadle.evaluate(output, chats, ["train.precision=fp32"]).loss
    assert loss == pytest.approx(column(output, split="valid")[-1], abs=1e-4)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("jamba", {"num_experts": 1, "num_experts_per_tok": 1, "attn_layer_period": 2, "attn_layer_offset": 1}),
        ("mamba", {}),
    ],
)
def test_default_lora_on_state_space_models(name, changes, finetune, tmp_path, monkeypatch):
    monkeypatch.setitem(helpers.ARCHITECTURES, name, helpers.ARCHITECTURES["mistral"] | changes)
    model = helpers.save_tiny_model(name, tmp_path / name)
    assert "aux_loss" not in helpers.metrics(finetune({"model.path": model, "train.steps": 1}).output)[0]


def test_a_folder_source_leaves_out_hidden_copies_and_runs(finetune, chats, tmp_path, capsys):
    for folder in ("data", "data/.ipynb_checkpoints"):
        (tmp_path / folder).mkdir()
        shutil.copy(chats, tmp_path / folder)
    inside = {"data.train": tmp_path / "data", "output": tmp_path / "data/run"}
    finetune(inside | {"train.stop_at": 1})
    assert finetune(inside).finished and capsys.readouterr().out.count(": 48 examples") == 2


def test_escape_codes_in_data_never_reach_the_terminal(cli, finetuning, tiny_model, tmp_path, monkeypatch):
    for row in ({"question": "a", "answer": "b", "\x1b[2J": 1}, {"\x1b[2J": 1}):
        data = helpers.write_jsonl(tmp_path / "data.jsonl", [row])
        err = cli("inspect", "finetune", *arguments(finetuning | {"data.train": data}))[2]
        assert "\x1b" not in err and r"\x1b[2j" in err
    monkeypatch.setattr("treadle.inference.chat.generate", lambda *_, **__: "\x1b[2J")
    assert cli("generate", tiny_model(), "--prompt", "a")[1] == "\\x1b[2J\n"


@pytest.mark.parametrize(("layers", "problem"), [(3, "has no weights for"), (1, "has no place for")])
def test_a_checkpoint_is_not_opened_as_another_model(layers, problem, pretrain, text):
    checkpoint = pretrain({"train.steps": 1}).output / "checkpoints/step-00000001"
    with pytest.raises(treadle.InputError, match=problem):
        treadle.evaluate(checkpoint, text, {"model.config.num_hidden_layers": layers})


def test_a_model_from_the_hub_brings_its_metadata(pretrain, text, tmp_path, monkeypatch):
    final, repository = pretrain({"train.steps": 1}).output / "final", tmp_path / "hub/models--someone--plays"
    shutil.copytree(final, repository / "snapshots" / ("a" * 40))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("a" * 40)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    assert Saved.find("someone/plays", treadle.Recipe()).metadata == Saved.find(final, treadle.Recipe()).metadata
    assert treadle.evaluate("someone/plays", text) == treadle.evaluate(final, text)
