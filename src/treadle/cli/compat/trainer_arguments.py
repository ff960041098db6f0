"""Converting transformers' TrainingArguments, which both axolotl and LLaMA-Factory accept, to recipe keys."""

import re
from pathlib import Path
from typing import Any

from treadle.cli.compat.aliases import NO_EFFECT, SCHEDULE, Alias, boolean, choice
from treadle.cli.compat.conversion import (
    Kind,
    Settings,
    comma_separated,
    count,
    differs,
    each,
    handled,
    is_off,
    mapping,
    number,
    refused,
    text,
)

NO_PREFERENCES = "this converts supervised fine-tuning and pretraining, not preference tuning, reward models or RL"
TEXT_ONLY = refused("only runs on text are converted; `treadle finetune` finds the pictures in the data by itself")
OTHER_LOSS = refused("treadle has no such loss built in; remove the key, and give your own as the recipe's `objective`")
OTHER_METHOD = refused("treadle has no such method; it trains in full, or with LoRA or QLoRA")
OWN_TEMPLATE = "chats are written with the tokenizer's own template; for another, set tokenizer.chat_template=FILE"
ALL_ROWS = "give each source in data.train its own `rows`, or set train.steps"
NO_STREAMING = "treadle downloads and tokenises all of the data before it starts; a source's `rows` limits that"


def strategy(value: Any) -> str:
    """Parse an `eval_strategy` or `save_strategy`."""
    return "no" if is_off(value) else choice(steps="steps", epoch="epoch", best="best")(value)


def boolean_or_auto(value: Any) -> bool | str:
    return "auto" if str(value).lower() == "auto" else boolean(value)


def schedule(value: Any) -> str:
    """Check the name of a learning-rate scheduler, and return it as transformers spells it.

    It is not yet mapped to `optim.schedule`, which would lose the difference between `constant` and
    `constant_with_warmup`.
    """
    name = "cosine" if value == "cosine_with_min_lr" else text(value).lower()
    SCHEDULE(name)
    return name


KEYS: dict[str, Alias] = {
    "output_dir": Alias("output", text),
    "seed": Alias("seed", number),
    "max_steps": Alias("@steps", number),
    "gradient_accumulation_steps": Alias("@accumulation", count),
    "learning_rate": Alias("optim.lr", number),
    "weight_decay": Alias("optim.weight_decay", number),
    "adam_beta1": Alias("@beta1", number),
    "adam_beta2": Alias("@beta2", number),
    "adam_epsilon": Alias("optim.eps", number),
    "max_grad_norm": Alias("optim.clip", number),
    "warmup_steps": Alias("@warmup_steps", number),
    "warmup_ratio": Alias("@warmup_ratio", number),
    "lr_scheduler_kwargs": Alias("@schedule_options", mapping),
    "bf16": Alias("@bf16", boolean_or_auto),
    "fp16": Alias("@fp16", boolean_or_auto),
    "tf32": Alias("train.tf32", lambda value: boolean_or_auto(value) is True),
    "torch_compile": Alias("train.compile", boolean_or_auto),
    "gradient_checkpointing": Alias("train.recompute", lambda value: not is_off(value)),
    "deepspeed": Alias("@deepspeed", lambda value: value if isinstance(value, dict) else text(value)),
    "fsdp": Alias("@fsdp", lambda value: "" if is_off(value) else str(value).lower()),
    "fsdp_config": Alias("@fsdp_config"),
    "eval_steps": Alias("@eval_steps", number),
    **each("eval_strategy evaluation_strategy", Alias("@eval_strategy", strategy)),
    "eval_on_start": Alias("eval.at_start", boolean),
    "save_steps": Alias("@save_steps", number),
    "save_strategy": Alias("@save_strategy", strategy),
    "save_total_limit": Alias("checkpoint.keep", lambda value: number(value) or None),
    "logging_steps": Alias("@log_steps", number),
    "logging_dir": Alias("log.dir", text),
    "run_name": Alias("log.name", text),
    "report_to": Alias("@trackers", lambda value: [] if is_off(value) else comma_separated(value)),
    "trust_remote_code": handled("a file can't grant this; if needed, add model.trust_remote_code=true to the command"),
    "resume_from_checkpoint": differs("treadle resumes only its own checkpoints; set model.path to start from theirs"),
    "neftune_noise_alpha": differs("no noise is added to the embeddings"),
    "label_smoothing_factor": differs("the loss is plain cross-entropy"),
    "group_by_length": differs("rows are shuffled, not grouped by length"),
    "dataloader_drop_last": differs("no rows are dropped"),
    "optim_args": differs("the optimizer takes only the keys of `optim`"),
    "loraplus_*": differs("both of LoRA's matrices train at optim.lr"),
    "fp8": differs("matmuls run at train.precision, unless you add train.fp8=true"),
    "early_stopping_*": differs("set eval.patience, which counts validations without a new best"),
    "streaming": differs(NO_STREAMING),
    **each("hub_* push_to_hub", handled("upload the finished model with `treadle export --push REPO`")),
    **each(
        "load_best_model_at_end metric_for_best_model greater_is_better",
        handled("best/ keeps the model of least validation loss, or as eval.best says"),
    ),
    **each("use_swanlab use_comet use_trackio", handled("log.to takes tensorboard, wandb and mlflow")),
    **each(
        """auto_find_batch_size accelerator_config dataloader_* ddp_* fsdp_* fp8_* torch_compile_* ray_* swanlab_*
        gradient_checkpointing_kwargs torch_empty_cache_steps low_cpu_mem_usage device_map local_rank debug
        remove_unused_columns overwrite_output_dir save_only_model save_safetensors logging_* full_determinism
        include_tokens_per_second include_num_input_tokens_seen resources_per_worker disable_tqdm"""
    ),
}
SCHEDULE_KEYS = {"min_lr": Alias("optim.min_lr", number), "min_lr_rate": Alias("@min_lr_ratio", number)}
FSDP_KEYS = {
    **each("offload_params fsdp_offload_params", Alias("parallel.offload", boolean)),
    **each("activation_checkpointing fsdp_activation_checkpointing", Alias("train.recompute", boolean)),
    "*": NO_EFFECT,
}


def combine(settings: Settings, ranks: int) -> None:
    """Convert the keys that depend on each other. Call this after filling in the other trainer's defaults."""
    settings.fill_in({"seed": 42})
    _length(settings)
    _batch(settings, ranks)
    _optimizer(settings)
    _schedule(settings)
    _precision(settings)
    _sharding(settings)
    _intervals(settings)
    _trackers(settings)


def hold_out(settings: Settings) -> None:
    """Set `data.split` from the config's validation size. Neither trainer holds out any data unless it is asked to."""
    values = settings.values
    size = 0 if "data.valid" in values else settings.take("@held_out", 0)
    if size >= 1:
        settings.note(Kind.DIFFERS, "@held_out", "data.split takes shares, not a count of rows, so 2% are held out")
        size = 0.02
    elif size:
        reason = "the last rows of each source are held out, not random ones; if a file is sorted, set data.valid"
        settings.note(Kind.DIFFERS, "@held_out", reason)
    settings.fill_in({"data.split": [number(round(100 * share, 10)) for share in (1 - size, size, 0)]})
    if size or "data.valid" in values:
        settings.fill_in({"eval.batches": None})


def continue_adapter(settings: Settings, adapter: str) -> None:
    """Set the recipe to go on training an adapter, which supplies its own base model, rank and target layers."""
    settings.note(Kind.ASSUMED, "model.path", "left out, as the base that the adapter itself names")
    settings.drop("lora.*")
    settings.values |= {"model.path": adapter, "lora": {}}


def _length(settings: Settings) -> None:
    if (steps := settings.take("@steps", -1)) > 0:
        settings.drop("@epochs")
        settings.values["train.steps"] = steps
    else:
        settings.values["train.epochs"] = settings.take("@epochs")


def _batch(settings: Settings, ranks: int) -> None:
    micro, accumulation = settings.values["train.micro_batch"], settings.take("@accumulation", 1)
    # Ranks that share a row or a layer see the same data.
    sharing = settings.take("@context_ranks", 1) * settings.take("@tensor_ranks", 1)
    readers = max(1, ranks // sharing)
    settings.values["train.global_batch"] = rows = micro * accumulation * readers
    product = f"micro-batch {micro} x accumulation {accumulation} x data-parallel ranks {readers}"
    settings.notes.add(Kind.ASSUMED, f"train.global_batch={rows}", f"{product}; --nproc gives the config's ranks")
    for target in ("@context_ranks", "@tensor_ranks"):
        if sharing > 1 and settings.states(target):
            settings.note(Kind.HANDLED, target, "counted for the batch; parallel.context shares rows between ranks")


def _optimizer(settings: Settings) -> None:
    name = settings.take("@optimizer", "adamw").lower()
    if name == "muon":
        settings.values["optim.name"] = "muon"
    elif not re.fullmatch(r"(paged_)?adamw(_(torch|fused|hf|apex|bnb|xla|npu|32bit|8bit|4bit|fp8))*", name):
        raise settings.refusal("@optimizer", f"treadle has AdamW and Muon, not {name}; choose adamw_torch or muon")
    elif name.endswith(("8bit", "4bit", "fp8")):
        settings.note(Kind.DIFFERS, "@optimizer", "AdamW's state is fp32, not quantised, and takes more memory")
    settings.values["optim.betas"] = [settings.take("@beta1", 0.9), settings.take("@beta2", 0.999)]


def _schedule(settings: Settings) -> None:
    values, name = settings.values, settings.take("@schedule")
    values["optim.schedule"] = SCHEDULE(name)
    if options := settings.take("@schedule_options"):
        values |= Settings(options, SCHEDULE_KEYS, settings.notes, settings.key("@schedule_options")).values
    if ratio := settings.take("@min_lr_ratio"):
        values["optim.min_lr"] = float(f"{ratio * values['optim.lr']:.12g}")
    if name == "constant":  # transformers' constant schedule has no warm-up
        return
    if steps := settings.take("@warmup_steps"):
        values["optim.warmup_ratio" if steps < 1 else "optim.warmup_steps"] = steps
    elif ratio := settings.take("@warmup_ratio"):
        values["optim.warmup_ratio"] = ratio


def _precision(settings: Settings) -> None:
    bf16, fp16 = settings.take("@bf16"), settings.take("@fp16")
    if bf16 is True:
        settings.values["train.precision"] = "bf16"
    elif bf16 != "auto" and fp16:
        settings.values["train.precision"] = "fp16"
    elif bf16 is False:
        settings.values["train.precision"] = "fp32"
    if bf16 and fp16:
        settings.note(Kind.IDLE, "@fp16")


def _sharding(settings: Settings) -> None:
    values = settings.values
    asked = [target for target in ("@deepspeed", "@fsdp", "@fsdp_config") if values.get(target)]
    if not asked:
        return
    if values.get("model.load_in_4bit") and ("@deepspeed" in asked or values.get("lora.dora")):
        reason = "treadle shards 4-bit weights only under FSDP, and without DoRA; check with `treadle plan`"
        for target in asked:
            settings.leave_out(Kind.DIFFERS, target, reason)
    elif "@deepspeed" in asked:
        _deepspeed(settings)
    else:
        _fsdp(settings)


def _deepspeed(settings: Settings) -> None:
    config = settings.take("@deepspeed")
    if isinstance(config, dict):
        raise settings.refusal("@deepspeed", "treadle reads DeepSpeed's settings from a file; save them, and name it")
    settings.values |= {"parallel.backend": "deepspeed", "parallel.deepspeed_config": config}
    if not Path(config).expanduser().is_file():
        settings.note(Kind.ASSUMED, "@deepspeed", "its file is not here, but will be where you train")


def _fsdp(settings: Settings) -> None:
    values = settings.values
    values["parallel.backend"] = "fsdp"
    if "offload" in settings.take("@fsdp", ""):
        values["parallel.offload"] = True
    if size := settings.take("@shard_size"):
        values["parallel.shard_size"] = size
    if isinstance(values.get("@fsdp_config"), dict):
        found = Settings(settings.take("@fsdp_config"), FSDP_KEYS, settings.notes, "fsdp_config").finish()
        values |= {key: True for key, is_on in found.items() if is_on}
    elif "@fsdp_config" in values:
        settings.leave_out(Kind.HANDLED, "@fsdp_config")


def _intervals(settings: Settings) -> None:
    for name, key in (("eval", "eval.every"), ("save", "checkpoint.every"), ("log", "log.every")):
        steps, when = f"@{name}_steps", f"@{name}_strategy"
        advice = f"set {key}, which counts steps"
        chosen = settings.take(when, "steps")
        if chosen == "no":
            settings.values[key] = 0 if name == "eval" else None
        elif chosen != "steps":
            settings.note(Kind.HANDLED, when, advice)
        elif (every := settings.take(steps, 0)) >= 1:
            settings.values[key] = every
        elif settings.states(steps):  # a value below 1 is a share of the run, whose length depends on the data
            settings.note(Kind.HANDLED, steps, advice)


def _trackers(settings: Settings) -> None:
    if (asked := settings.take("@trackers")) is not None:
        names = [name.lower() for name in asked if not is_off(name)]
        names = ["tensorboard", "wandb"] if "all" in names else names
        settings.values["log.to"] = known = [name for name in ("tensorboard", "wandb", "mlflow") if name in names]
        if set(names) - set(known):
            settings.note(Kind.HANDLED, "@trackers", "log.to takes tensorboard, wandb and mlflow")
