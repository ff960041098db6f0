"""Fitting a job to this machine: the model on its backend, and the choices that `auto` leaves."""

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
from treadle.data.batches import Batcher
from treadle.data.corpus import cache_of
from treadle.data.rows import Windows
from treadle.errors import InputError
from treadle.export.folder import ModelWriter, Notes
from treadle.model.assembly import make_scorer, make_trainee
from treadle.model.by_block import BlockLoader
from treadle.export.formats import report_exports
from treadle.model.distill import Distillation
from treadle.model.ternary import Quantizer
from treadle.model.ternary_choice import choose_layout
from treadle.model.scorer import NextToken, has_router
from treadle.model.sizing import Footprint, Residence
from treadle.model.weights import (
    base_fingerprint,
    build_empty,
    embedding_parameters,
    hidden_matrices,
    initialize,
    load_pretrained,
    variant_of,
)
from treadle.optim import optimizer_factory
from treadle.ranks import Ranks
from treadle.recipe import Recipe
from treadle.settle import Job
from treadle.types import Backend, Objective

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Parts:
    recipe: Recipe  # fully resolved
    backend: Backend
    objective: Objective
    batcher: Batcher
    writer: ModelWriter
    quantizer: Quantizer | None


def fingerprints(job: Job) -> dict[str, str]:
    """The contents of a run's inputs, by the key that names each."""
    prints = job.corpus.fingerprints()
    if path := job.recipe.model.path:
        prints["model.path"] = base_fingerprint(path, cache_of(job.recipe.data), variant_of(path, job.config))
    if job.recipe.distill:
        prints["distill.teacher"] = base_fingerprint(str(job.recipe.distill.teacher), cache_of(job.recipe.data))
    return prints


def check_layout(recipe: Recipe, ranks: Ranks, device: torch.device) -> None:
    """Refuse what this machine or this number of ranks can't do, before any data is read."""
    parallel = recipe.parallel
    if parallel.backend == "single" and ranks.size > 1:
        raise InputError(f"The single backend can't use {ranks.size} processes. Choose ddp, fsdp or deepspeed.")
    if parallel.shard_size and ranks.size % parallel.shard_size:
        raise InputError(f"parallel.shard_size={parallel.shard_size} must divide the {ranks.size} processes.")
    if recipe.train.compile is True and not hardware.can_compile(device):
        raise InputError("train.compile=true needs a C++ compiler and a CPU or CUDA device. Use train.compile=false.")
    if parallel.implied_backend == "deepspeed":
        import_deepspeed(device)


def build_parts(job: Job, ranks: Ranks, device: torch.device, deepspeed_file: DeepSpeedFile) -> Parts:
    recipe = job.recipe
    precision = hardware.choose_precision(recipe.train.precision, device, job.config)
    dtype = hardware.DTYPES[precision]
    memory = min(ranks.gather(hardware.memory_bytes(device, ranks.local_size)))
    recipe = recipe.replace({"train.device": device.type, "train.precision": precision})
    recipe = recipe.replace(_layout(job, ranks, memory, dtype, deepspeed_file))
    parallel = recipe.parallel
    is_sharded = parallel.backend == "fsdp" or parallel.zero_stage == 3
    shards = (parallel.shard_size or ranks.size) if is_sharded else 1

    trust, layout = recipe.model.trust_remote_code, None
    if recipe.ternary:
        layout = choose_layout(job.config, recipe.ternary, precision, trust)
        report_exports(job.config, job.tokenizer, layout, trust)

    hardware.tune_allocator(device, frugal=True)  # so that what loading needs is given back
    model, fill, adapter_config = ranks.together(partial(_model, job, dtype, is_sharded))
    scorer = make_scorer(model, job.seq_len, device, dtype, trust)
    quantizer = fill_teacher = None
    if layout and recipe.ternary:
        warmup = recipe.ternary.warmup_steps if recipe.ternary.schedule == "linear" else 0
        quantizer = Quantizer(model, layout, dtype, is_sharded, warmup or 0)
    if recipe.distill:
        source = str(recipe.distill.teacher), job.teacher_config, dtype, trust, None
        teacher, fill_teacher = ranks.together(partial(_pretrained, source, is_sharded))
        scorer.teacher = make_scorer(teacher.requires_grad_(False), job.seq_len, device, dtype, trust)
    footprint = Footprint.of(model, Residence.of(parallel, ranks.size, device))
    recipe = recipe.replace(_switches(job, footprint, device, memory, dtype, scorer.takes_many, ranks))
    train = recipe.train
    ragged = recipe.data.reset_attention_mask or not all(isinstance(rows, Windows) for rows in job.sources)
    fill, fill_teacher = (each and partial(_fill_together, ranks, each) for each in (fill, fill_teacher))
    trainee = make_trainee(scorer, fill, bool(train.compile), bool(train.recompute), ragged, fill_teacher)
    muon_dtype = torch.bfloat16 if precision != "fp32" and hardware.has_bf16(device) else torch.float32
    optimizers = optimizer_factory(recipe.optim, trainee.named_parameters(), hidden_matrices(model), muon_dtype)
    backend: Backend
    if parallel.backend == "deepspeed":
        backend = DeepSpeed(trainee, optimizers, recipe, device, deepspeed_file.config(recipe, footprint.hidden))
    else:
        backend = {"single": Single, "ddp": Ddp, "fsdp": Fsdp}[parallel.backend](trainee, optimizers, recipe, device)
    hardware.tune_allocator(device, frugal=is_sharded)

    micro_rows = train.micro_batch if scorer.takes_many and train.micro_batch != "auto" else None
    micro_tokens = footprint.micro_tokens(device, memory, dtype, bool(train.recompute)) if scorer.takes_many else 1
    batcher = Batcher(job.global_batch, micro_rows, micro_tokens, ranks, backend.data_rank, backend.data_size)
    objective = Distillation(job.config, recipe.distill) if recipe.distill else NextToken(job.config)
    _report(recipe, job, footprint, batcher)
    if has_router(job.config) and not objective.router_weight:
        log.info("The router's aux_loss is logged but not minimised; model.config.output_router_logits=true adds it.")
    template = job.corpus.template
    stop_tokens = [*template.closers, *template.call_closers] if template else []
    base_changes: dict = {"config": recipe.model.config, "vocab_size": job.grown_vocab_size} if recipe.lora else {}
    notes = Notes(seq_len=job.seq_len, chat=job.corpus.has_chats, **base_changes)
    writer = ModelWriter(model, job.tokenizer, adapter_config, stop_tokens, notes, 4 * footprint.parameters // shards)
    # The backend is stored as it was asked for, since `auto` follows the launch.
    recipe = recipe.replace({"parallel.backend": job.recipe.parallel.backend})
    return Parts(recipe, backend, objective, batcher, writer, quantizer)


def _fill_together(ranks: Ranks, fill: Callable, modules: list) -> None:
    """So that a rank with slow storage keeps the others in a wait that does not time out."""
    ranks.together(partial(fill, modules))


def _layout(job: Job, ranks: Ranks, memory: int, dtype: torch.dtype, deepspeed_file: DeepSpeedFile) -> dict[str, Any]:
    recipe, backend = job.recipe, job.recipe.parallel.implied_backend
    if backend == "deepspeed":
        stage = recipe.parallel.zero_stage or (1 if deepspeed_file.path else 3)
        return {"parallel.backend": backend, "parallel.zero_stage": stage}
    if backend == "auto" and ranks.size > 1:
        whole = Footprint.of(build_empty(job.config, recipe.model.trust_remote_code).requires_grad_(not recipe.lora))
        backend = "ddp" if whole.state_bytes(dtype) < memory / 2 else "fsdp"
    return {"parallel.backend": "single" if backend == "auto" else backend}


def _model(job: Job, dtype: torch.dtype, by_block: bool) -> tuple[Any, Callable | None, Any]:
    """The transformers model, what gives it weights if it has none yet, and PEFT's configuration for any adapters."""
    recipe = job.recipe
    if not recipe.model.path:
        model = build_empty(job.config)
        return model, partial(initialize, model, recipe.seed), None
    source = (
        recipe.model.path,
        job.config,
        dtype if recipe.lora else torch.float32,
        recipe.model.trust_remote_code,
        job.grown_vocab_size,
    )
    model, fill = _pretrained(source, by_block)
    if not recipe.lora:
        return model, fill, None
    from treadle.model.lora import add_adapters  # PEFT takes seconds to import

    adapter_config = add_adapters(model, recipe.lora, recipe.seed, recipe.model.path)
    if job.grown_vocab_size:
        log.info("The tokenizer has new tokens, so the embeddings and head train too, and are saved with the adapter.")
        for parameter in embedding_parameters(model):
            parameter.requires_grad = True
    return model, fill, adapter_config


def _pretrained(source: tuple, by_block: bool) -> tuple[Any, Callable | None]:
    loader = BlockLoader(*source) if by_block else None
    return (loader.model, loader.fill) if loader else (load_pretrained(*source), None)


def _switches(
    job: Job, footprint: Footprint, device: torch.device, memory: int, dtype: torch.dtype, packed: bool, ranks: Ranks
) -> dict[str, Any]:
    train = job.recipe.train
    recompute, compile = train.recompute, train.compile
    if recompute == "auto":
        longest = max(rows.longest for rows in job.sources)
        needed = (
            longest
            if train.micro_batch == "auto"
            else train.micro_batch * (job.seq_len if job.recipe.data.pack else longest)
        )
        recompute = footprint.tokens_that_fit(memory, dtype, recompute=False) < needed
    if compile == "auto":
        # By the whole run's length, not what is left, so that a resumed run rounds the same way.
        tokens = job.total_rows * len(job.dataset.row(0).input_ids) // ranks.size
        compile = (
            packed and all(ranks.gather(hardware.can_compile(device))) and footprint.repays_compiling(device, tokens)
        )
    return {"train.recompute": recompute, "train.compile": compile}


def _report(recipe: Recipe, job: Job, footprint: Footprint, batcher: Batcher) -> None:
    train = recipe.train
    name = recipe.model.preset or recipe.model.path
    counts = f"{footprint.parameters:,} parameters, {footprint.trainable:,} trainable"
    log.info("Model: %s (%s), %s", name, job.config.model_type, counts)
    if batcher.micro_rows:
        micro = f"{batcher.micro_rows} rows"
    else:
        micro = f"up to {batcher.micro_tokens:,} tokens" if batcher.micro_tokens > 1 else "one example"
    switches = (f"{name} {'on' if getattr(train, name) else 'off'}" for name in ("recompute", "compile"))
    parallel = recipe.parallel
    backend = f"ZeRO-{parallel.zero_stage}" if parallel.zero_stage else parallel.backend
    place = train.device if backend == "single" else f"{batcher.ranks.size} {train.device} ranks with {backend}"
    log.info("Running on %s in %s; micro-batch %s; %s", place, train.precision, micro, "; ".join(switches))
