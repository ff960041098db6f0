"""What keeps a ternary model general: the float model's own text, and the layers that stay in float."""

import json
import shutil

import gguf
import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import treadle
from benchmarks.harness.architectures import ARCHITECTURES
from tests.support import helpers
from tests.support.helpers import column
from treadle.data.sources import locating
from treadle.files import digest
from treadle.methods import Running
from treadle.methods.context.job import OWN_TEXT
from treadle.model.quantization.ternary.choice import choose_layout, sensitive_layers
from treadle.recipe.schema import Ternary
from treadle.training import outputs
from treadle.training.ternary import calibrated_start, own_text

KEPT = ["k_proj", "q_proj"]


@pytest.fixture(autouse=True)
def with_own_text(ternarizing, tmp_path):
    del ternarizing["ternary.own_text"]
    ternarizing |= {"data.cache": str(tmp_path / "cache"), "ternary.calibration_tokens": 400}


@pytest.fixture
def trained_rows(monkeypatch):
    """The rows of a run's steps, in order."""
    rows, start = [], Running.__init__

    def noting(self, run, objective):
        rows[:] = map(run.job.dataset.row, range(run.job.total_rows))
        start(self, run, objective)

    monkeypatch.setattr(Running, "__init__", noting)
    return rows


def own_tokens(rows):
    return np.concatenate([row.input_ids for row in rows if row.source == OWN_TEXT])


def test_half_of_the_text_is_the_float_models_in_calibration_and_training(ternarize, trained_rows, monkeypatch):
    samples, sample = [], calibrated_start.sample
    monkeypatch.setattr(calibrated_start, "sample", lambda *all: samples.append(sample(*all)) or samples[-1])
    output = ternarize({"train.steps": 10, "train.global_batch": 4}).output
    own = own_tokens(trained_rows)
    assert len(trained_rows) == 40 and len(set(own)) > 50
    assert len(own) / sum(len(row.input_ids) for row in trained_rows) == pytest.approx(0.5, abs=0.03)
    calibrated_on = torch.cat([batch.input_ids for batch in samples[0]]).numpy()
    assert len(calibrated_on) == 400 and np.array_equal(calibrated_on[200:], own[:200])
    assert "text that the float model wrote (50%)" in (output / "final/README.md").read_text()


@pytest.mark.exhaustive
def test_without_data_it_writes_all_the_text_and_samples_from_itself(ternarizing, pretrain, trained_rows, tmp_path):
    """Samples at temperature 1 surprise their model as much as its entropy says, which plain transformers checks."""
    base = pretrain({"train.steps": 60, "output": tmp_path / "base"}).output / "final"
    keys = {key: value for key, value in ternarizing.items() if key not in ("data.train", "data.split", "data.seq_len")}
    recipe = helpers.recipe("ternarize", keys, {"model.path": base, "train.steps": 20, "train.global_batch": 4})
    assert treadle.plan(recipe)["epochs_by_source"] == {OWN_TEXT: 1}
    output = treadle.train(recipe).output
    assert {row.source for row in trained_rows} == {OWN_TEXT} and column(output, "step", "valid") == [0, 20]
    model, ids, excess = AutoModelForCausalLM.from_pretrained(base), torch.tensor(own_tokens(trained_rows)), []
    for sample in ids.tensor_split(torch.nonzero(ids == model.config.eos_token_id)[:, 0]):
        if len(sample) > 2:
            logprobs = model(sample[None, :-1]).logits[0, 1:].detach().log_softmax(-1)
            excess += (logprobs.gather(1, sample[2:, None])[:, 0] - (logprobs.exp() * logprobs).sum(1)).tolist()
    assert len(excess) > 2000 and abs(np.mean(excess)) < 0.15
    assert treadle.train(recipe).step == 20


@pytest.mark.exhaustive
def test_a_chat_model_writes_chats_too_and_a_base_model_does_not(ternarize, ternarizing, trained_rows, tmp_path):
    base = shutil.copytree(ternarizing["model.path"], tmp_path / "base")
    tokenizer = AutoTokenizer.from_pretrained(base)
    for name, template in {"chat": helpers.CHATML, "plain": None}.items():
        (base / "chat_template.jinja").unlink(missing_ok=True)
        tokenizer.chat_template = template
        tokenizer.save_pretrained(base)
        ternarize({"model.path": base, "output": tmp_path / name, "ternary.own_text": 1, "train.steps": 20})
        text = tokenizer.decode(own_tokens(trained_rows))
        assert (text.count("<|im_end|>\n<|im_start|>assistant\n") > 2) == bool(template)


@pytest.fixture
def elsewhere(monkeypatch, tmp_path):
    """A function that makes the float model write other text from now on, and returns the keys for an empty cache."""

    def move():
        group = own_text.OwnTextWriter.group
        monkeypatch.setattr(own_text.OwnTextWriter, "group", lambda *all: group(*all)[::-1])
        return {"data.cache": tmp_path / "elsewhere"}

    return move


@pytest.mark.exhaustive
def test_a_run_keeps_its_text_when_it_is_resumed_extended_or_branched_elsewhere(
    ternarize, elsewhere, trained_rows, tmp_path
):
    whole = ternarize({"output": tmp_path / "whole"}).output
    text = own_tokens(trained_rows)
    paused = ternarize({"train.stop_at": 3}).output
    moved = elsewhere()
    branch = moved | {"output": tmp_path / "branch"}
    ternarize(branch | {"train.resume": paused, "train.stop_at": 4})
    helpers.assert_identical_runs(ternarize(moved).output, whole)
    shutil.rmtree(paused)
    ternarize(branch | {"train.steps": 100, "train.stop_at": 5})
    longer = own_tokens(trained_rows)
    assert len(longer) > 4 * len(text) and np.array_equal(longer[: len(text)], text)
    assert not np.array_equal(longer[-len(text) :], text)


def test_text_that_a_run_has_lost_is_written_again_and_must_be_the_same(ternarize, elsewhere, tmp_path):
    output = ternarize({"train.stop_at": 2}).output
    kept = (file := output / "own-text.safetensors").read_bytes()
    file.write_bytes(kept[:-100])
    ternarize({"train.stop_at": 3, "data.cache": tmp_path / "empty"})
    assert file.read_bytes() == kept
    file.unlink()
    with pytest.raises(treadle.InputError, match=r"writes other text\. Copy the run's own-text\.safetensors"):
        ternarize(elsewhere())


def test_a_run_from_before_the_text_was_kept_resumes(ternarize):
    output = ternarize({"train.stop_at": 2}).output
    kept = (file := output / "own-text.safetensors").read_bytes()
    file.unlink()
    (manifest,) = output.glob("checkpoints/*/manifest.json")
    stored = json.loads(manifest.read_text())
    del stored["state"]["own_text"], stored["checksum"]
    manifest.write_text(json.dumps(stored | {"checksum": digest(stored)}))
    assert ternarize({"train.stop_at": 3}).step == 3 and file.read_bytes() == kept


@pytest.mark.exhaustive
def test_the_text_is_the_same_on_two_ranks_and_after_a_pause(ternarize, ternarizing, jobs, tmp_path, monkeypatch):
    monkeypatch.setattr(own_text, "GROUP_SAMPLES", 2)
    whole = ternarize({"output": tmp_path / "whole"}).output
    ternarize({"train.stop_at": 3})
    helpers.assert_identical_runs(ternarize({"data.cache": tmp_path / "empty"}).output, whole)
    recipe = helpers.recipe("ternarize", ternarizing, {"output": tmp_path / "two", "data.cache": tmp_path / "shared"})
    jobs[2].call(train_in_small_groups, recipe)

    def written(cache):
        return {file.parent.name: file.read_bytes() for file in (tmp_path / cache).glob("own-text/*/tokens.bin")}

    assert len(written("cache")) > 1 and written("shared") == written("cache")
    assert column(tmp_path / "two", "loss") == pytest.approx(column(whole, "loss"), abs=helpers.TERNARY_TOLERANCE)


def train_in_small_groups(recipe):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(own_text, "GROUP_SAMPLES", 2)
        treadle.train(recipe)


def test_layers_that_stay_float_do_so_in_every_saved_form(ternarize, ternarizing, tmp_path):
    first = ternarize({"ternary.keep_float": KEPT}).output
    changes = {"model.path": first, "distill.teacher": ternarizing["model.path"], "output": tmp_path / "second"}
    second = ternarize(changes | {"ternary.keep_float": "auto", "ternary.calibration_tokens": 0, "optim.lr": 0}).output
    assert column(second, "loss", "valid")[0] == pytest.approx(column(first, "loss", "valid")[-1], abs=1e-3)
    settings = treadle.Recipe.load(second / "recipe.yaml").ternary
    assert (settings.own_text, settings.keep_float) == (0, KEPT)
    plain = AutoModelForCausalLM.from_pretrained(second / "final")
    kinds = {name: layer.weight.dtype for name, layer in plain.model.layers[1].self_attn.named_children()}
    assert kinds == dict.fromkeys(KEPT, torch.float32) | dict.fromkeys(["v_proj", "o_proj"], torch.uint8)
    stored = gguf.GGUFReader(treadle.export_model(second, "gguf", tmp_path / "model.gguf")).tensors
    types = {each.name: each.tensor_type.name for each in stored}
    assert [types[f"blk.0.attn_{name}.weight"] for name in "qkv"] == ["Q8_0", "Q8_0", "Q4_0"]
    assert types["token_embd.weight"] == "F16"
    with pytest.raises(treadle.InputError, match="is ternary already"):
        ternarize(changes | {"ternary.keep_float": "v_proj", "ternary.calibration_tokens": 0, "output": tmp_path / "x"})


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (ARCHITECTURES["llama-1b"], KEPT),
        (
            {"model_type": "gpt_neox", "hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 6},
            ["query_key_value"],
        ),
        ({"model_type": "mistral"}, ["k_proj"]),  # Its queries would add a fifth.
        ({"model_type": "llama"}, []),  # Llama 2 7B, whose keys are as large as its queries
    ],
)
def test_queries_and_keys_stay_float_as_far_as_the_size_allows(config, expected):
    assert sensitive_layers(AutoConfig.for_model(**config), False) == expected


def test_a_ternary_model_keeps_only_what_it_has_in_float(seeing_model):
    """The tower's layers have the same names, and are always float."""
    config = AutoConfig.from_pretrained(seeing_model())
    for kept in ([], ["k_proj"]):
        choose_layout(AutoConfig.from_pretrained(seeing_model()), Ternary(keep_float=kept), "fp32", False).store_in(
            config
        )
        assert sensitive_layers(config, False) == kept


def test_the_writer_takes_the_runs_tokenizer_and_system_prompt(ternarize, ternarizing, trained_rows, tmp_path):
    tokenizer = ternarizing["model.path"]
    bare = shutil.copytree(tokenizer, tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer*", "*.jinja"))
    changes = {"model.path": bare, "tokenizer.path": tokenizer, "distill": None, "data.system": "seven shuttles"}
    ternarize(changes | {"tokenizer.chat_template": "builtin:chatml", "ternary.own_text": 1})
    assert "system\nseven shuttles" in AutoTokenizer.from_pretrained(tokenizer).decode(own_tokens(trained_rows))


def test_without_data_the_manual_is_named_and_a_private_cache_leaves_the_run_open(
    ternarizing, tmp_path, monkeypatch, capsys
):
    (tmp_path / "home").mkdir(0o700)
    monkeypatch.setattr(locating, "default_cache", lambda: tmp_path / "home")
    monkeypatch.setattr(outputs, "permission_files", lambda _: [])  # The model lies in pytest's private folder.
    keys = {key: value for key, value in ternarizing.items() if key not in ("data.train", "data.split")}
    output = treadle.train(helpers.recipe("ternarize", keys, {"train.steps": 1, "ternary.keep_float": "q_proj"})).output
    said = capsys.readouterr().out
    assert "Python's manual: a perplexity" in said and "Held-out data" not in said
    assert said.count("Kept in float") == 1
    assert "Not everyone can read" not in said and output.stat().st_mode == output.joinpath("final").stat().st_mode


def test_a_plan_with_nothing_to_train_or_validate_on_is_made_without_data(ternarizing):
    plan = treadle.plan(helpers.recipe("ternarize", ternarizing, {"data.train": [], "data.valid": []}))
    assert plan["epochs_by_source"] is None


def test_the_plan_says_if_the_float_model_is_too_large_to_write(ternarizing):
    large = {"model.config": {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 40}}
    for share in (0, 0.5):
        recipe = helpers.recipe("ternarize", ternarizing, large | {"ternary.own_text": share, "train.compile": False})
        plan = treadle.plan(recipe, nproc=64, memory="8GiB")
        assert (
            any("ternary.own_text=0" in line for line in plan["advice"]) == bool(share) == bool(plan["own_text_tokens"])
        )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"ternary.keep_float": "query"}, "is named query. They are q_proj, k_proj"),
        ({"ternary.own_text": 0.5, "data.train": []}, "needs other text"),
        ({"ternary.own_text": 0, "data.train": []}, "No training data"),
        ({"ternary.own_text": 1, "data.train": [], "data.valid": []}, "No training data"),
        ({"ternary.own_text": 0.5, "distill.on_policy": True}, "does not train on plain text"),
    ],
)
def test_what_cannot_be_done_is_refused(ternarize, changes, message):
    with pytest.raises(treadle.InputError, match=message):
        ternarize(changes)
