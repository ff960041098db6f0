"""Each of the five scripts' command lines, on tiny stand-ins."""

import json

import numpy as np
import pytest
import torch
import yaml
from datasets import Dataset

from tests.support import helpers
from tests.support.helpers import column

TINY_GPT = "--tiny --d_model 32 --n_layers 2 --n_heads 2 --batch_size 2 --learning_rate 1e-3 --max_steps 4"


@pytest.fixture
def command(jobs, tmp_path):
    """Runs a command line on one or two ranks, and returns the recipe that it stored."""

    def run(ranks, line, variables=()):
        words = ["train", *line.split(), f"output={tmp_path}/run", "log.every=1", "log.samples=0", "train.device=cpu"]
        assert jobs[ranks].call(helpers.run_command, words, dict(variables)) == [0] * ranks
        assert column(tmp_path / "run", "step") == [1, 2, 3, 4] and (tmp_path / "run/final").is_dir()
        return yaml.safe_load((tmp_path / "run/recipe.yaml").read_text())

    return run


def deepspeed_file(folder, stage, **more):
    """As such files are written for transformers' Trainer."""
    automatic = ["train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"]
    content = dict.fromkeys(automatic, "auto") | {"bf16": {"enabled": "auto"}, "zero_optimization": {"stage": stage}}
    (folder / "ds.json").write_text(json.dumps(content | more))
    return folder / "ds.json"


@pytest.mark.parametrize(("ranks", "has_data"), [(1, False), (2, True)])
def test_gpt_300m(ranks, has_data, command, text):
    stored = command(ranks, f"gpt-300m {TINY_GPT} {f'--data {text} data.seq_len=16' * has_data} eval.batches=1")
    assert stored["train"]["global_batch"] == 2 * ranks


def test_gpt_300m_does_not_replace_a_missing_file(cli, tmp_path):
    code, _, err = cli("train", "gpt-300m", "--tiny", "--data", "absent.txt", f"output={tmp_path}/run")
    assert code == 2 and "absent.txt: no such file" in err


@pytest.mark.parametrize("ranks", [1, 2])
def test_lora_pretokenized(ranks, command, tiny_model, tmp_path):
    rows = [list(range(5, 15 + length)) for length in range(10)]
    columns = {"input_ids": rows, "labels": [[-100] * 4 + row[4:] for row in rows]}
    Dataset.from_dict(columns | {"attention_mask": [[1] * len(row) for row in rows]}).save_to_disk(tmp_path / "rows")
    variables = {"MODEL_PATH": str(tiny_model()), "MAX_STEPS": "9", "TENSORBOARD_LOGDIR": str(tmp_path / "logs")}
    variables |= {"DEEPSPEED_CONFIG": str(deepspeed_file(tmp_path, 3))} if ranks == 2 else {}
    stored = command(ranks, f"lora-pretokenized --dataset {tmp_path}/rows --max-steps 4 --save-steps 1", variables)
    assert (stored["train"]["global_batch"], stored["parallel"]["zero_stage"]) == (ranks, 3 if ranks == 2 else None)
    assert len(list(tmp_path.glob("run/checkpoints/*"))) == 4 and any(tmp_path.glob("logs/*"))


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.sampled(1)
def test_ternary_r1_8b(ranks, command, tiny_model, pairs, tmp_path):
    turns = [[("user", pair["question"]), ("assistant", f"<think>red</think>{pair['answer']}")] for pair in pairs]
    rows = [{"conversations": [{"from": role, "value": value} for role, value in chat]} for chat in turns]
    data = helpers.write_jsonl(tmp_path / "thoughts.jsonl", rows)
    file = deepspeed_file(tmp_path, 3, save_only_model=True, save_steps=1000)
    flags = f"--lambda_schedule true --lambda_warmup 2 --should_rms true --deepspeed {file}"
    stored = command(ranks, f"ternary-r1-8b {flags} model.path={tiny_model()} data.train={data} train.steps=4")
    assert stored["train"]["global_batch"] == 4 * ranks and column(tmp_path / "run", "lambda") == [0.5, 1, 1, 1]
    assert "save_only_model, save_steps" in (tmp_path / "run/train-rank0.log").read_text()
    assert helpers.weights(tmp_path / "run/final", "latent")["lm_head.rms_norm.weight"].shape == (32,)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("ranks", [1, 2])
def test_lora_megatron(ranks, command, tiny_model, tmp_path):
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    draw = np.random.default_rng(0)
    for name in ("songs", "speech"):
        builder = IndexedDatasetBuilder(str(tmp_path / f"{name}.bin"), np.int32)
        for _ in range(40):
            builder.add_item(torch.tensor([*draw.integers(3, 300, draw.integers(5, 30)), 2]))
            builder.end_document()
        builder.finalize(str(tmp_path / f"{name}.idx"))
    line = f"""lora-megatron --model-name-or-path {tiny_model()} --data-path 0.7 {tmp_path}/songs 0.3 {tmp_path}/speech
        --seq-length 32 --split 80,10,10 --train-iters 2 --num-train-epochs 2 --global-batch-size 4 --enable-shuffle
        --eod-mask-loss --reset-position-ids --gradient-checkpointing --eval-steps 2 --num-workers 8 --report-to none"""
    stored = command(ranks, line + f" --bf16 --deepspeed {deepspeed_file(tmp_path, 2)}" * (ranks == 2))
    assert stored["parallel"]["zero_stage"] == (2 if ranks == 2 else None)
    assert column(tmp_path / "run", "tokens")[-1] == 4 * 4 * 32
    assert column(tmp_path / "run", "step", "valid") == [2, 4] and column(tmp_path / "run", "step", "test") == [4]


@pytest.fixture
def launcher_file(tmp_path):
    sizes = {"vocab_size": 280, "n_positions": 32, "n_embd": 32, "n_layer": 2, "n_head": 4, "n_kv_head": 2}
    model = sizes | {"activation": "swiglu", "norm_type": "rmsnorm", "sliding_window": 8, "flash_attention": True}
    training = {"mixed_precision": "bf16", "batch_size": 4, "micro_batch_size": 1}
    (tmp_path / "job.yaml").write_text(yaml.safe_dump({"model_config_dict": model, "training": training}))
    return tmp_path / "job.yaml"


@pytest.mark.parametrize(("ranks", "backend"), [(1, "fsdp"), (2, "fsdp"), (2, "deepspeed"), (2, "ddp")])
@pytest.mark.sampled(1)
def test_the_cluster_launcher(ranks, backend, command, launcher_file, text, tmp_path):
    flag = f"--backend {backend}" * (backend != "fsdp")
    stored = command(ranks, f"--config {launcher_file} {flag} data.train={text} train.steps=4")
    assert (stored["parallel"]["backend"], stored["parallel"]["offload"]) == (backend, backend == "deepspeed")
    config = json.loads((tmp_path / "run/final/config.json").read_text())
    assert (config["vocab_size"], config["num_key_value_heads"], config["sliding_window"]) == (280, 2, 8)


def test_with_no_data_the_launcher_builds_the_model_and_says_what_is_missing(cli, launcher_file, tmp_path):
    code, out, _ = cli("train", "--config", launcher_file, f"output={tmp_path}/run")
    assert code == 0 and all(text in out for text in ("with fsdp", "wrapped", "data.dataset_path", "optim.total_steps"))
    assert not (tmp_path / "run").exists()
