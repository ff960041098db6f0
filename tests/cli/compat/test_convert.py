import json
import math
import shutil

import pytest
import yaml

import treadle
from tests.support import helpers
from treadle import Recipe
from treadle.cli.compat import axolotl, llama_factory
from treadle.cli.compat import convert as converter
from treadle.recipe.parsing import leaves
from treadle.recipe.schema import known_keys

AXOLOTL = {"base_model": "mill/loom", "learning_rate": 2e-4, "datasets": [{"path": "a.jsonl", "type": "chat_template"}]}
FACTORY = {"model_name_or_path": "mill/loom", "dataset": "sums"}
INFO = {
    "sums": {"file_name": "sums.jsonl", "columns": {"prompt": "question", "response": "answer"}},
    "talk": {
        "hf_hub_url": "mill/talk",
        "subset": "en",
        "formatting": "sharegpt",
        "columns": {"messages": "turns", "system": "persona"},
        "tags": {"role_tag": "role", "content_tag": "content", "user_tag": "user"},
    },
    "pairs": {"file_name": "pairs.json", "ranking": True},
    "photos": {"file_name": "photos.json", "formatting": "sharegpt", "columns": {"images": "files"}},
    "play": {"file_name": "play.json", "formatting": "sharegpt", "tags": {"user_tag": "romeo"}},
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    (tmp_path / "data/dataset_info.json").write_text(json.dumps(INFO))
    return tmp_path


@pytest.fixture
def run(cli, folder):
    def convert(config, *flags):
        (folder / "theirs.yml").write_text(config if isinstance(config, str) else yaml.safe_dump(config))
        return cli("convert", "theirs.yml", *flags)

    return convert


@pytest.fixture
def convert(run, folder):
    """The dotted keys of the recipe as it loads, and the notes."""

    def loaded(config, *flags):
        code, recipe, notes = run(config, *flags)
        assert code == 0, notes
        (folder / "ours.yaml").write_text(recipe)
        return dict(leaves(Recipe.load("ours.yaml").to_dict())), notes

    return loaded


def under(heading, notes):
    lines = notes.splitlines()
    start = next(number for number, line in enumerate(lines) if heading in line and line[0] != " ") + 1
    stop = next((number for number in range(start, len(lines)) if lines[number][0] != " "), None)
    return "\n".join(lines[start:stop])


def sources(found):
    return [{key: value for key, value in source.items() if value} for source in found]


def test_every_target_is_a_recipe_key():
    targets = {alias.target for table in (axolotl.KEYS, llama_factory.KEYS) for alias in table.values()}
    assert {".".join(key.split(".")[:2]) for key in targets if key and key[0] != "@"} <= set(known_keys())


A_LORA = AXOLOTL | {"adapter": "lora"}
CASES = [
    (AXOLOTL, {"lora": None, "seed": 42, "data.seq_len": 512, "data.pack": False, "data.split": [100, 0, 0]}),
    (AXOLOTL, {"optim.betas": [0.9, 0.999], "optim.warmup_ratio": 0.03, "train.epochs": 1, "train.global_batch": 1}),
    (FACTORY, {"lora.r": 8, "lora.alpha": 16, "optim.lr": 5e-5, "optim.schedule": "linear", "train.epochs": 3}),
    (FACTORY, {"train.global_batch": 8, "data.pack": False, "checkpoint.keep": None, "optim.warmup_ratio": None}),
    (
        FACTORY | {"lora_rank": 32, "lora_target": "q_proj, v_proj"},
        {"lora.alpha": 64, "lora.targets": ["q_proj", "v_proj"]},
    ),
    (FACTORY | {"lora_target": "all", "use_dora": True}, {"lora.targets": [], "lora.dora": True}),
    (FACTORY | {"additional_target": "lm_head"}, {"lora.train_also": ["lm_head"]}),
    (FACTORY | {"finetuning_type": "full", "lora_rank": 4}, {"lora": None}),
    (FACTORY | {"adapter_name_or_path": "saves/one"}, {"model.path": "saves/one"}),
    (FACTORY | {"quantization_bit": 4}, {"model.load_in_4bit": True}),
    (FACTORY | {"max_steps": -1, "num_train_epochs": 2.5}, {"train.steps": None, "train.epochs": 2.5}),
    (FACTORY | {"max_steps": 7, "num_train_epochs": 2}, {"train.steps": 7, "train.epochs": None}),
    (FACTORY | {"warmup_steps": 0.1, "fp16": True}, {"optim.warmup_ratio": 0.1, "train.precision": "fp16"}),
    (FACTORY | {"warmup_steps": 9, "lr_scheduler_type": "constant"}, {"optim.warmup_steps": None}),
    (
        FACTORY | {"lr_scheduler_type": "cosine_with_min_lr", "lr_scheduler_kwargs": {"min_lr_rate": 0.1}},
        {"optim.min_lr": 5e-6},
    ),
    (FACTORY | {"stage": "pt", "val_size": 0.07}, {"data.pack": True, "data.split": [93, 7, 0], "eval.batches": None}),
    (FACTORY | {"deepspeed": "z3.json"}, {"parallel.backend": "deepspeed", "parallel.deepspeed_config": "z3.json"}),
    (FACTORY | {"report_to": "mlflow", "run_name": "one"}, {"log.to": ["mlflow"], "log.name": "one"}),
    (FACTORY | {"report_to": "none", "eval_strategy": "no", "eval_steps": 5}, {"log.to": [], "eval.every": 0}),
    (FACTORY | {"add_special_tokens": "<a>,<b>"}, {"tokenizer.special_tokens": ["<a>", "<b>"]}),
    (A_LORA | {"lora_target_linear": True, "lora_target_modules": ["q_proj"]}, {"lora.targets": []}),
    (
        A_LORA | {"peft_use_rslora": True, "lora_modules_to_save": ["lm_head"]},
        {"lora.rslora": True, "lora.train_also": ["lm_head"]},
    ),
    (A_LORA | {"lora_model_dir": "out/one"}, {"model.path": "out/one"}),
    (AXOLOTL | {"adapter": "qlora", "fsdp": ["full_shard"]}, {"model.load_in_4bit": True, "parallel.backend": "fsdp"}),
    (AXOLOTL | {"fsdp_config": {"fsdp_offload_params": True}}, {"parallel.backend": "fsdp", "parallel.offload": True}),
    (
        AXOLOTL | {"bf16": "auto", "fp16": False, "train_on_inputs": True},
        {"train.precision": "auto", "data.loss_on": "all"},
    ),
    (AXOLOTL | {"batch_size": 12, "micro_batch_size": 3}, {"train.global_batch": 12}),
    (AXOLOTL | {"wandb_project": "p", "wandb_name": "n"}, {"log.to": ["wandb"], "log.project": "p", "log.name": "n"}),
    (AXOLOTL | {"mlflow_experiment_name": "p"}, {"log.to": ["mlflow"], "log.project": "p"}),
    (
        AXOLOTL | {"special_tokens": {"pad_token": "<p>", "eos_token": "<e>"}, "tokens": ["<t>"]},
        {"tokenizer.special_tokens": ["<e>", "<t>"]},
    ),
    (AXOLOTL | {"model_config": {"rope_parameters": {"factor": 2}}}, {"model.config.rope_parameters": {"factor": 2}}),
    (AXOLOTL | {"datasets": [{"path": "book.txt", "type": "completion"}]}, {"data.pack": True}),
]


@pytest.mark.parametrize("config, expected", CASES)
def test_keys_and_defaults(config, expected, convert):
    found, _ = convert(config)
    assert {key: found[key] for key in expected} == expected


def test_the_global_batch_counts_the_ranks_that_read_data(convert):
    config = AXOLOTL | {"micro_batch_size": 2, "gradient_accumulation_steps": 3}
    found, notes = convert(config, "--nproc", 4)
    assert found["train.global_batch"] == 24 and "ranks 4" in under("Assumed", notes)
    assert convert(config | {"context_parallel_size": 2}, "--nproc", 4)[0]["train.global_batch"] == 12


def test_axolotls_data_sets(convert):
    declared = [
        {"path": "mill/talk", "name": "en", "split": "train[:5%]", "type": "chat_template", "field_messages": "turns"},
        {"path": "json", "data_files": ["a.jsonl", "b.jsonl"], "split": "train", "type": "completion", "field": "body"},
    ]
    held_out = [{"path": "c.csv", "split": "train", "type": {"field_instruction": "q", "field_output": "a"}}]
    found, notes = convert(AXOLOTL | {"datasets": declared, "test_datasets": held_out})
    assert sources(found["data.train"]) == [
        {"path": "mill/talk", "subset": "en", "split": "train", "columns": {"messages": "turns"}},
        *({"path": path, "columns": {"text": "body"}} for path in ("a.jsonl", "b.jsonl")),
    ]
    assert sources(found["data.valid"]) == [{"path": "c.csv", "columns": {"instruction": "q", "output": "a"}}]
    assert "datasets[0].split" in under("will differ", notes)


def test_two_slices_of_one_split_do_not_validate_on_training_rows(convert):
    train, test = ([{"path": "mill/sums", "type": "alpaca", "split": f"train[{cut}]"}] for cut in (":90%", "90%:"))
    found, notes = convert(AXOLOTL | {"datasets": train, "test_datasets": test})
    assert not found["data.valid"] and found["data.split"][1] and "test_datasets" in under("will differ", notes)


def test_llama_factorys_data_sets(convert):
    found, _ = convert(
        FACTORY | {"dataset": "sums, talk", "mix_strategy": "interleave_over", "interleave_probs": ".3,.7"}
    )
    talk = {
        "path": "mill/talk",
        "subset": "en",
        "split": "train",
        "columns": {"messages": "turns", "system": "persona"},
    }
    assert sources(found["data.train"]) == [
        {"path": "data/sums.jsonl", "weight": 0.3, "columns": {"instruction": "question", "output": "answer"}},
        talk | {"weight": 0.7},
    ]


def test_keys_without_an_equal_are_named_by_kind_and_without_their_values(convert):
    found, notes = convert(
        AXOLOTL
        | {"neftune_noise_alpha": 5, "load_in_8bit": False, "flash_attention": True, "lora_r": 4, "wandb_name": None}
        | {"lerning_rate": {"deep": [{"deeper": 1}]}, "comet_api_key": "secret", "trust_remote_code": True}
        | {"fsdp_config": {"state_dict_type": "FULL"}, "datasets": [{"path": "a.jsonl", "colour": "red"}]}
    )
    expected = {
        "will differ": ["neftune_noise_alpha"],
        "unknown": ["lerning_rate (deep (deeper))", "datasets[0].colour"],
        "speed": ["flash_attention", "comet_api_key", "fsdp_config.state_dict_type", "model.trust_remote_code=true"],
        "switched off": ["load_in_8bit", "lora_r", "wandb_name"],
    }
    assert all(key in under(heading, notes) for heading, keys in expected.items() for key in keys), notes
    assert "secret" not in notes and not found["model.trust_remote_code"]


@pytest.mark.parametrize("base, table", [(AXOLOTL, axolotl.KEYS), (FACTORY, llama_factory.KEYS)])
def test_no_value_of_any_key_crashes(base, table, folder):
    for key in {alias.target: key for key, alias in table.items()}.values():
        for value in (True, 0, -0.5, "word", ["word", 1], {"key": [1]}):
            (file := folder / "theirs.json").write_text(json.dumps(base | {key: value}))
            try:
                converter.convert(file)
            except treadle.InputError as error:
                assert "theirs.json" in str(error)


@pytest.mark.parametrize("text", ["1e3", "no", "null", "a: b # c", "one\nmodel: {trust_remote_code: true}", "布\x1b"])
def test_text_stays_text(text, convert):
    found, _ = convert(json.dumps(FACTORY | {"default_system": text, "run_name": text}))
    assert found["data.system"] == found["log.name"] == text


@pytest.mark.parametrize(
    "config, message",
    [
        (AXOLOTL | {"lr_scheduler": "one_cycle", "rl": "dpo"}, "because of rl"),
        (AXOLOTL | {"processor_type": "AutoProcessor"}, "only runs on text"),
        (AXOLOTL | {"model_type": "AutoModelForSequenceClassification"}, "causal language models"),
        (AXOLOTL | {"plugins": ["mine.DistilPlugin"]}, "mine.DistilPlugin"),
        (AXOLOTL | {"optimizer": "lion_8bit"}, "AdamW and Muon"),
        (AXOLOTL | {"datasets": [{"path": "a.jsonl", "type": "input_output"}]}, "datasets[0].type"),
        (AXOLOTL | {"datasets": [{"path": "a.jsonl", "type": "chat_template", "message_field_role": "who"}]}, "role"),
        (AXOLOTL | {"micro_batch_size": 1.5}, "micro_batch_size is 1.5"),
        (AXOLOTL | {"load_in_4bit": True}, "needs LoRA"),
        (A_LORA | {"lora_target_modules": r".*\.(q|v)_proj"}, "no pattern"),
        *((FACTORY | {"stage": stage}, f"it is {stage}") for stage in ("dpo", "kto", "ppo", "rm")),
        (FACTORY | {"finetuning_type": "freeze"}, "it is freeze"),
        (FACTORY | {"adapter_name_or_path": "a,b"}, "treadle export"),
        (FACTORY | {"dataset": "pairs"}, "ranking"),
        (FACTORY | {"dataset": "photos"}, "columns.images"),
        (FACTORY | {"dataset": "play"}, "rename romeo"),
        (FACTORY | {"dataset": "sum"}, "Did you mean sums?"),
        (FACTORY | {"dataset_dir": "elsewhere"}, "elsewhere/dataset_info.json"),
        ({"model": {"path": "mill/loom"}}, "needs no converting"),
        ("base_model: [", "not valid YAML"),
    ],
)
def test_what_treadle_cannot_run_is_refused(config, message, run):
    code, recipe, error = run(config)
    assert (code, recipe) == (2, "") and "theirs.yml" in error and message in error


@pytest.mark.parametrize(
    "config",
    [
        """
        base_model: MODEL
        datasets:
          - path: data/sums.jsonl
            type: {field_instruction: question, field_output: answer}
        adapter: lora
        lora_target_linear: yes
        sequence_len: 96
        sample_packing: true
        val_set_size: 0.1
        micro_batch_size: 2
        learning_rate: 3e-3
        max_steps: 3
        """,
        """
        model_name_or_path: MODEL
        finetuning_type: full
        dataset: sums
        eval_dataset: sums
        cutoff_len: 96
        per_device_train_batch_size: 2
        max_steps: 3
        """,
    ],
    ids=["axolotl", "llama-factory"],
)
def test_a_converted_config_trains(config, convert, tiny_model, chats):
    shutil.copy(chats, "data/sums.jsonl")
    convert(config.replace("MODEL", str(tiny_model())))
    outcome = treadle.train(Recipe.load("ours.yaml", helpers.QUICK))
    assert outcome.finished and helpers.column(outcome.output, "step") == [1, 2, 3]
    assert math.isfinite(helpers.column(outcome.output, split="valid")[-1])
