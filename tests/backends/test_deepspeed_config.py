import json

import pytest
import torch

import treadle
from tests.support import helpers
from treadle import InputError, Recipe
from treadle.backends.deepspeed import import_deepspeed
from treadle.backends.deepspeed_config import DeepSpeedFile

AS_TRAINER_USERS_WRITE_IT = {
    "bf16": {"enabled": "auto"},
    "fp16": {"enabled": "auto"},
    "optimizer": {"type": "AdamW", "params": {"lr": "auto", "betas": "auto", "eps": "auto", "weight_decay": 0.05}},
    "zero_optimization": {
        "stage": 3,
        "offload_optimizer": {"device": "cpu"},
        "overlap_comm": True,
        "zero_hpz_partition_size": 2,
        "reduce_bucket_size": "auto",
        "stage3_gather_16bit_weights_on_model_save": True,
    },
    "gradient_accumulation_steps": 2,
    "train_micro_batch_size_per_gpu": 1,
    "train_batch_size": "auto",
    "gradient_clipping": 0.5,
    "save_only_model": True,
    "save_steps": 10,
}


def applied(tmp_path, content, *overrides):
    (tmp_path / "ds.yaml").write_text(content)
    recipe = Recipe.load("finetune", [f"parallel.deepspeed_config={tmp_path / 'ds.yaml'}", *overrides])
    return DeepSpeedFile.read(recipe.parallel.deepspeed_config).apply(recipe, world_size=4, resuming=False)


def as_deepspeed_reads_it(config):
    parsed = import_deepspeed(torch.device("cpu")).DeepSpeedConfig(config)
    return parsed.bfloat16_config.enabled, parsed.float16_config.enabled, bool(parsed.float16_config.loss_scale)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_deepspeed_accepts_each_precision_with_a_static_scale(precision, jobs):
    """On any CPU, where training in fp16 needs one that has it."""
    recipe = Recipe.load("finetune", [f"train.precision={precision}", "parallel.zero_stage=3"])
    read = jobs[1].call(as_deepspeed_reads_it, DeepSpeedFile().config(recipe, hidden_size=64))
    assert read == [(precision == "bf16", precision == "fp16", True)]


@pytest.mark.exhaustive
def test_a_users_file_trains_and_resumes_on_more_ranks(jobs, finetune, finetuning, tmp_path):
    same = {"optim.weight_decay": 0.05, "optim.clip": 0.5, "train.global_batch": 4}
    expected = finetune(same | {"output": tmp_path / "whole"}).output
    (tmp_path / "ds.json").write_text(
        json.dumps(AS_TRAINER_USERS_WRITE_IT, indent="\t"), encoding="utf-8-sig", newline="\r\n"
    )
    changes = {"parallel.deepspeed_config": tmp_path / "ds.json", "train.global_batch": None, "train.stop_at": 3}
    output = jobs[2].train(helpers.recipe("finetune", finetuning, changes)).output
    warnings = [line for line in (output / "train-rank0.log").read_text().splitlines() if "ds.json" in line]
    assert len(warnings) == 1 and warnings[0].endswith("zero_hpz_partition_size, save_only_model, save_steps.")
    jobs[3].train(helpers.recipe("finetune", finetuning, changes))
    helpers.assert_same_run(output, expected, 1e-4)


@pytest.mark.exhaustive
def test_round_robin_gradients_does_not_scramble_what_is_saved(jobs, finetune, finetuning, tmp_path):
    (tmp_path / "ds.yaml").write_text("zero_optimization: {stage: 2, round_robin_gradients: true, cpu_offload: true}")
    output = (
        jobs[2]
        .train(
            helpers.recipe(
                "finetune", finetuning, {"parallel.deepspeed_config": tmp_path / "ds.yaml", "train.stop_at": 3}
            )
        )
        .output
    )
    assert Recipe.load(output / "recipe.yaml").parallel.offload
    treadle.train(Recipe.load(output / "recipe.yaml", ["parallel.backend=single"]))
    helpers.assert_same_run(output, finetune({"output": tmp_path / "whole"}).output, 1e-4)


def test_the_file_overrides_bundled_defaults_and_may_agree_with_the_user(tmp_path):
    content = """
    optimizer: {type: Adam, params: {lr: 1e-5}}
    scheduler: {type: WarmupDecayLR, params: {total_num_steps: 50, warmup_num_steps: 5, warmup_max_lr: 1e-5}}
    bf16: {enabled: true}
    train_batch_size: 24
    gradient_accumulation_steps: 3
    """
    recipe = applied(tmp_path, content, "train.global_batch=24")
    assert (recipe.optim.lr, recipe.optim.schedule, recipe.optim.warmup_steps) == (1e-5, "linear", 5)
    assert (recipe.train.steps, recipe.train.epochs, recipe.train.micro_batch, recipe.train.precision) == (
        50,
        None,
        2,
        "bf16",
    )


@pytest.mark.parametrize(
    ("content", "override", "cause"),
    [
        ("gradient_clipping: 0.5", "optim.clip=1", "gradient_clipping=0.5, which contradicts optim.clip=1.0"),
        ("zero_optimization: {stage: 2}", "parallel.zero_stage=3", "stage=2, which contradicts parallel.zero_stage=3"),
        ("fp16: {enabled: true}", "train.precision=bf16", "fp16.enabled=True, which contradicts train.precision=bf16"),
        ("bf16: {enabled: 'false'}", "train.precision=bf16", "bf16.enabled=False, which contradicts train.precision"),
        ("scheduler: {params: {total_num_steps: 9}}", "train.epochs=2", "contradicts train.epochs=2"),
        (
            "{train_batch_size: 8, train_micro_batch_size_per_gpu: 2, gradient_accumulation_steps: 2}",
            "seed=0",
            "contradicts its train_batch_size",
        ),
        ("train_batch_size: many", "seed=0", "train_batch_size: train.global_batch='many'"),
        ("optimizer: {type: Muon}", "seed=0", "asks for the Muon optimizer"),
        ("zero_optimization: {offload_param: {device: nvme}}", "seed=0", "NVMe"),
    ],
)
def test_a_contradiction_names_both_sides(content, override, cause, tmp_path):
    with pytest.raises(InputError) as error:
        applied(tmp_path, content, override)
    assert cause in str(error.value) and "ds.yaml" in str(error.value)
