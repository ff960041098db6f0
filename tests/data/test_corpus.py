"""Caching, blending, splitting, new tokens, and what `inspect` shows."""

import json
import os
import signal
from collections import Counter

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import AutoPeftModelForCausalLM
from tokenizers import processors
from transformers import AutoModelForCausalLM, AutoTokenizer

import treadle
from tests.data.templates import corpus_of
from tests.support import helpers
from tests.support.helpers import arguments, column, write_jsonl
from treadle.data.batching.order import Blend
from treadle.data.store import encoding
from treadle.data.store import token_store as store
from treadle.recipe.schema import Data


def first_ids(recipe):
    return treadle.inspect(recipe, examples=1)["examples"][0]["input_ids"]


def test_the_cache_follows_file_tokenizer_and_template_and_spares_a_second_read(finetuning, tmp_path, monkeypatch):
    data = write_jsonl(tmp_path / "data.jsonl", [{"question": "a", "answer": "red"}])
    (tmp_path / "template").write_text(helpers.CHATML)
    recipe = helpers.recipe(
        "finetune", finetuning, {"data.train": data, "tokenizer.chat_template": tmp_path / "template"}
    )
    seen = [first_ids(recipe)]
    with monkeypatch.context() as patch:
        patch.setattr("treadle.files.sha256", None)
        patch.setattr(encoding, "Items", None)
        assert first_ids(recipe) == seen[0]

    before = data.stat()
    data.write_text(data.read_text().replace("red", "and"))
    os.utime(data, ns=(before.st_atime_ns, before.st_mtime_ns))  # same size, same modification time
    seen.append(first_ids(recipe))
    (tmp_path / "template").write_text("!" + helpers.CHATML)
    seen.append(first_ids(recipe))
    seen.append(first_ids(recipe.replace({"tokenizer.special_tokens": "nd"})))
    assert len(set(map(tuple, seen))) == 4


def compile_and_die(recipe):
    store.StoreWriter.finish = lambda *arguments, **options: os.kill(os.getpid(), signal.SIGKILL)
    treadle.inspect(recipe)


def test_a_killed_compile_and_concurrent_ones_leave_one_whole_store(finetuning, tmp_path):
    recipe = helpers.recipe("finetune", finetuning, {"data.cache": tmp_path / "cache"})
    for targets in ([compile_and_die], [treadle.inspect] * 3):
        workers = [helpers.processes.Process(target=target, args=(recipe,)) for target in targets]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()
    assert [worker.exitcode for worker in workers] == [0, 0, 0]
    assert sum(path.is_dir() for path in (tmp_path / "cache/stores").iterdir()) == 1
    assert treadle.inspect(recipe, examples=99) == treadle.inspect(helpers.recipe("finetune", finetuning), examples=99)


@settings(max_examples=25)
@given(st.lists(st.integers(1, 30), min_size=3, max_size=30), st.booleans(), st.booleans(), st.integers(0, 9))
def test_no_example_is_lost_repeated_or_leaked(tmp_path_factory, lengths, pack, shuffle, seed):
    rows = [{"input_ids": [10 + number] * (length + 1)} for number, length in enumerate(lengths)]
    path = write_jsonl(tmp_path_factory.mktemp("rows") / "rows.jsonl", rows)
    data = Data(train=path, split=(6, 2, 2), split_by="position", shuffle=shuffle)
    corpus = corpus_of(data, helpers.make_tokenizer(), 32)
    training = corpus.blend(corpus.training_rows(pack), seed)

    def examples(dataset, epoch=0):
        found = []
        for row in map(dataset.row, range(epoch * len(dataset), (epoch + 1) * len(dataset))):
            for ids, labels in zip(
                *(torch.tensor(a).split(row.lengths) for a in (row.input_ids, row.labels)), strict=True
            ):
                assert labels.tolist() == [*ids[1:].tolist(), -100]
                found.append({"input_ids": ids.tolist()})
        return sorted(found, key=str) if shuffle else found

    held_out = [example for split in ("valid", "test") for example in examples(corpus.held_out(split, pack)["rows"])]
    assert examples(training) + held_out == examples(training, 1) + held_out == rows


def test_a_tiny_weight_still_gets_its_share():
    blend = Blend([None, None], [0.001, 0.999])
    assert [blend.counts(rows) for rows in (1000, 10**15)] == [[1, 999], [10**12, 999 * 10**12]]


def test_a_blend_reports_each_source_and_inspect_shows_its_steps(cli, finetuning, text, chats, tiny_model):
    sources = [{"path": text, "weight": 1, "name": "prose"}, {"path": chats, "weight": 3}]
    settings = arguments(finetuning | {"data.train": sources, "train.global_batch": 8, "optim.lr": 0})
    code, out, _ = cli("finetune", *settings)
    assert code == 0 and " of prose, " in out and " of chats" in out
    assert helpers.metrics(finetuning["output"], "valid")[0]["sources"].keys() == {"prose", "chats"}

    rows = json.loads(cli("inspect", "finetune", *settings, "--step", 5, "--json")[1])["rows"]
    assert Counter(row["source"] for row in rows) == {"prose": 2, "chats": 6}
    model = AutoModelForCausalLM.from_pretrained(tiny_model())
    inputs = ({name: torch.tensor([row[name]]) for name in ("input_ids", "position_ids")} for row in rows)
    logits = torch.cat([model(**row, use_cache=False).logits[0] for row in inputs])
    loss = torch.nn.functional.cross_entropy(logits, torch.tensor([label for row in rows for label in row["labels"]]))
    assert column(finetuning["output"])[4] == pytest.approx(loss.item(), abs=1e-5)


def test_a_step_with_no_targets_is_skipped_and_counted(finetune, tmp_path, capsys):
    (tmp_path / "ends.txt").write_text("<|im_end|>" * 4 + "the loom weaves a red thread")
    changes = {
        "data.train": tmp_path / "ends.txt",
        "data.eod_mask_loss": True,
        "data.shuffle": False,
        "data.split": [1, 0, 0],
    }
    output = finetune(changes | {"data.seq_len": 4, "train.global_batch": 1, "train.steps": 2}).output
    assert [(line["step"], line["empty_steps"]) for line in helpers.metrics(output)] == [(2, 1)]
    assert "1 step had no targets" in capsys.readouterr().err


def test_inspect_keeps_data_from_steering_the_terminal(cli, finetuning, tmp_path):
    data = write_jsonl(tmp_path / "[bold].jsonl", [{"question": "[red]a\x1b[2J", "answer": "wool", "id": 1}])
    code, out, err = cli("inspect", "finetune", *arguments(finetuning | {"data.train": data}))
    assert code == 0 and "[red]a\\x1b[2J<|im_end|>" in out and "⟦wool<|im_end|>⟧" in out and "[bold], example 1" in out
    assert "these fields are not used: id" in err


def test_a_base_model_gets_the_default_template_with_one_bos(finetune, finetuning, tmp_path):
    base = helpers.save_tiny_model("llama", tmp_path / "base")
    tokenizer = helpers.make_tokenizer(template=None)
    tokenizer.bos_token = "<s>"
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    (base / "chat_template.jinja").unlink()
    tokenizer.save_pretrained(base)
    ids = first_ids(helpers.recipe("finetune", finetuning, {"model.path": base}))
    assert tokenizer.decode(ids).startswith("<s>User:\n") and ids.count(0) == 1
    saved = AutoTokenizer.from_pretrained(finetune({"model.path": base}).output / "final")
    assert (
        saved.apply_chat_template([{"role": "user", "content": "a"}], tokenize=False, add_generation_prompt=True)
        == "<s>User:\na\nAssistant:\n"
    )


@pytest.mark.sampled(1)
@pytest.mark.parametrize("name", ["llama", "qwen3"], ids=["tied", "untied"])
def test_new_tokens_train_and_are_saved_under_lora(name, finetune, tiny_model, tmp_path):
    data = write_jsonl(
        tmp_path / "new.jsonl", [{"question": "red", "answer": "<yes>"}, {"question": "wool", "answer": "<no>"}]
    )
    changes = {
        "model.path": tiny_model(name),
        "tokenizer.special_tokens": ["<yes>", "<no>"],
        "data.train": data,
        "data.valid": data,
    }
    output = finetune(changes | {"train.steps": 50, "optim.lr": 0.02, "lora.alpha": 4}).output
    _, loss = column(output, split="valid")
    assert loss < 0.25  # two equal rows could not get below ln(2) / 2
    for form in (output, output / "checkpoints/step-00000050"):
        assert treadle.evaluate(form, data, ["train.precision=fp32"]).loss == pytest.approx(loss, abs=1e-4)
    model, tokenizer = (kind.from_pretrained(output / "final") for kind in (AutoPeftModelForCausalLM, AutoTokenizer))
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": "wool"}], add_generation_prompt=True, return_tensors="pt"
    )
    assert tokenizer.decode(model(**prompt).logits[0, -1].argmax()) == "<no>"


def test_a_larger_tokenizer_is_an_error_naming_source_row_and_id(finetune, tmp_path):
    model = helpers.save_tiny_model("llama", tmp_path / "small", vocab_size=280)
    with pytest.raises(treadle.InputError, match=r"chats.jsonl, line \d+ \(source chats\): token id 3\d\d is beyond"):
        finetune({"model.path": model})


@helpers.needs_shared
def test_gsm8k_packs_tightly_and_only_its_answers_are_targets():
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    path = helpers.SHARED / "gsm8k-train-2000.jsonl"
    (packed,) = corpus_of(Data(train=path, split=(1, 0, 0)), tokenizer, 2048).training_rows(pack=True)
    rows = [packed.row(slot) for slot in range(len(packed))]
    assert sum(len(row.input_ids) for row in rows) >= 0.98 * 2048 * len(rows)
    targets = "".join(tokenizer.decode(row.labels[row.labels >= 0].tolist()) for row in rows)
    answers = [json.loads(line)["answer"] for line in path.read_text(encoding="utf-8").splitlines()]
    assert sorted(targets.split("<|im_end|>")[:-1]) == sorted(answers)


@pytest.mark.parametrize("has_checksums", [True, False])
@pytest.mark.parametrize("damage", [lambda file: file.write_bytes(bytes(file.stat().st_size)), os.unlink])
def test_a_damaged_token_store_is_built_again(damage, has_checksums, finetuning, tmp_path):
    recipe = helpers.recipe("finetune", finetuning, {"data.cache": tmp_path / "cache"})
    expected = first_ids(recipe)
    (store,) = tmp_path.glob("cache/stores/*/")
    if not has_checksums:
        (store / "checksums.json").unlink()
    damage(store / "tokens.bin")
    assert first_ids(recipe) == expected
