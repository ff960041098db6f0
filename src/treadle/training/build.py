"""A model on its backend: load or init ► ternary or LoRA ► fast path ► wrap."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from treadle import hardware
from treadle.backends.ddp import Ddp
from treadle.backends.deepspeed import DeepSpeed, import_deepspeed
from treadle.backends.deepspeed_config import DeepSpeedFile
from treadle.backends.fsdp import Fsdp
from treadle.backends.single import Single
from treadle.distributed.ranks import Ranks
from treadle.errors import InputError, TreadleError, import_extra
from treadle.model import device_check
from treadle.model.assembly import Fill, make_trainee, with_loss
from treadle.model.by_block import BlockLoader
from treadle.model.four_bit import load_in_four_bits, preload_bitsandbytes
from treadle.model.ternary.layers import Quantizer
from treadle.model.ternary.layout import TernaryLayout
from treadle.model.weights import build_empty, embedding_parameters, hidden_matrices, initialize, load_pretrained
from treadle.optim import optimizer_factory
from treadle.planning.auto import Machine, Plan, Workload, check_layout, fit, gibibytes
from treadle.planning.inputs import Blueprint
from treadle.recipe import Recipe
from treadle.types import Backend

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Placed:
    backend: Backend
    model: Any  # the transformers model inside it
    adapter_config: Any | None
    quantizer: Quantizer | None


def check_machine(recipe: Recipe, ranks: Ranks, device: torch.device) -> None:
    """Refuse what this machine or this number of ranks can't do, before any data is read."""
    check_layout(recipe, ranks.world_size)
    for key in ("compile", "compile_regions"):
        if getattr(recipe.train, key) is True and not hardware.can_compile(device):
            raise InputError(f"train.{key}=true needs a C++ compiler and a CPU or CUDA device. Use train.{key}=false.")
    if recipe.train.tf32 and device.type != "cuda":
        log.warning("train.tf32 has no effect on %s.", device.type)
    if recipe.parallel.implied_backend == "deepspeed":
        import_deepspeed(device)
    if recipe.model.load_in_4bit:
        preload_bitsandbytes()
        import_extra("bitsandbytes", "qlora")
    for tracker in {"wandb", "mlflow"} & set(recipe.log.to):
        import_extra(tracker)


def fit_here(blueprint: Blueprint, workload: Workload, ranks: Ranks, device: torch.device) -> Plan:
    """Settle what `auto` means, the same on every rank, and say so."""
    memory = min(ranks.gather(hardware.memory_bytes(device, ranks.local_size)))
    abilities = map(all, zip(*ranks.gather(Machine.abilities(device)), strict=True))
    machine = Machine(device.type, memory, ranks.world_size, *abilities)
    result = _self_checked(fit(blueprint.recipe, blueprint, machine, workload), ranks, device)
    recipe, footprint = result.recipe, result.footprint
    counts = f"{footprint.parameters:,} parameters, {footprint.trainable:,} trainable"
    name = recipe.model.path or ("from scratch" if recipe.model.config else recipe.model.preset)
    log.info("Model: %s (%s), %s", name, blueprint.config.model_type, counts)
    log.info("Running on %s", result.summary())
    if not result.fits:
        sizes = gibibytes(result.peak_memory), gibibytes(memory)
        log.warning("A rank needs about %s, and has %s. %s", *sizes, result.advice_text())
    return result


def _self_checked(plan: Plan, ranks: Ranks, device: torch.device) -> Plan:
    """The fastest path, from the planned one down, that gives the model's own results on every rank's device."""
    while reason := next(filter(None, ranks.gather(_unsupported_reason(plan, device))), None):
        if not (slower := plan.slower()):
            raise TreadleError(
                f"Even the plainest path fails the self-check on {device.type} in {plan.recipe.train.precision}: "
                f"{reason}. Run `treadle doctor`, and try another train.precision or version of torch."
            )
        name, plan = slower
        log.warning("%s is turned off: in the self-check on %s, %s.", name, device.type, reason)
    return plan


def _unsupported_reason(plan: Plan, device: torch.device) -> str | None:
    recipe, blueprint, ragged = plan.recipe, plan.blueprint, plan.workload.ragged
    reason = device_check.unsupported_reason(blueprint.config, recipe, device, plan.packed[0], ragged)
    if reason or not recipe.distill or blueprint.teacher_config.model_type == blueprint.config.model_type:
        return reason
    plain = recipe.replace({"lora": None, "ternary": None, "model.load_in_4bit": False})
    return device_check.unsupported_reason(blueprint.teacher_config, plain, device, plan.packed[1], ragged)


def place(plan: Plan, layout: TernaryLayout | None, ranks: Ranks, device: torch.device, file: DeepSpeedFile) -> Placed:
    recipe, blueprint, dtype = plan.recipe, plan.blueprint, plan.dtype
    train, trust, is_sharded = recipe.train, recipe.model.trust_remote_code, recipe.parallel.shards_weights
    if device.type == "cuda":
        torch.backends.cuda.matmul.allow_tf32 = train.tf32
    hardware.tune_allocator(device, frugal=True)  # so that what loading needs is given back
    model, fill, adapter_config = ranks.together(partial(_model, recipe, blueprint, dtype, device))
    scorer = with_loss(model, plan.packed[0], device, dtype)
    quantizer = fill_teacher = None
    if layout and recipe.ternary:
        warmup = recipe.ternary.warmup_steps if recipe.ternary.schedule == "linear" else 0
        quantizer = Quantizer(model, layout, dtype, is_sharded, warmup or 0)
    if recipe.distill:
        source = str(recipe.distill.teacher), blueprint.teacher_config, dtype, trust, None
        teacher, fill_teacher = ranks.together(partial(_pretrained, source, is_sharded))
        scorer.teacher = with_loss(teacher.requires_grad_(False), plan.packed[1], device, dtype)
    fill, fill_teacher = (each and partial(_fill_together, ranks, each) for each in (fill, fill_teacher))
    compile, recompute, ragged = bool(train.compile), bool(train.recompute), plan.workload.ragged
    trainee = make_trainee(scorer, fill, compile, recompute, ragged, fill_teacher, bool(train.compile_regions))
    muon_dtype = torch.bfloat16 if train.precision != "fp32" and plan.machine.has_bf16 else torch.float32
    optimizers = optimizer_factory(recipe.optim, trainee.named_parameters(), hidden_matrices(model), muon_dtype)
    backend: Backend
    if recipe.parallel.backend == "deepspeed":
        backend = DeepSpeed(trainee, optimizers, recipe, device, file.config(recipe, plan.footprint.hidden))
    else:
        kind = {"single": Single, "ddp": Ddp, "fsdp": Fsdp}[recipe.parallel.backend]
        backend = kind(trainee, optimizers, recipe, device)
    hardware.tune_allocator(device, frugal=is_sharded)
    return Placed(backend, model, adapter_config, quantizer)


def _model(recipe: Recipe, blueprint: Blueprint, dtype: torch.dtype, device: torch.device) -> tuple[Any, Any, Any]:
    """The transformers model, what gives it weights if it has none yet, and PEFT's configuration for any adapters."""
    if not recipe.model.path:
        model = build_empty(blueprint.config)
        return model, partial(initialize, model, recipe.seed), None
    source = (
        recipe.model.path,
        blueprint.config,
        dtype if recipe.lora else torch.float32,
        recipe.model.trust_remote_code,
        blueprint.grown_vocab_size,
    )
    if recipe.model.load_in_4bit:
        model, fill = load_in_four_bits(*source, device), None
    else:
        model, fill = _pretrained(source, recipe.parallel.shards_weights)
    if not recipe.lora:
        return model, fill, None
    from treadle.model.lora import add_adapters  # PEFT takes seconds to import

    adapter_config = add_adapters(model, recipe.lora, recipe.seed, recipe.model.path)
    if blueprint.grown_vocab_size:
        log.info("The tokenizer has new tokens, so the embeddings and head train too, and are saved with the adapter.")
        for parameter in embedding_parameters(model):
            parameter.requires_grad = True
    return model, fill, adapter_config


def _pretrained(source: tuple, by_block: bool) -> tuple[Any, Fill | None]:
    loader = BlockLoader(*source) if by_block else None
    return (loader.model, loader.fill) if loader else (load_pretrained(*source), None)


def _fill_together(ranks: Ranks, fill: Callable, modules: list) -> None:
    """So that a rank with slow storage keeps the others in a wait that does not time out."""
    ranks.together(partial(fill, modules))
