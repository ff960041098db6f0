"""Fitting a job to this machine: the model on its backend, and the choices that `auto` leaves."""

import logging
from dataclasses import dataclass
from typing import Any

import torch

from treadle import hardware
from treadle.backends.single import Single
from treadle.data.batches import Batcher
from treadle.data.corpus import cache_of
from treadle.data.rows import Windows
from treadle.errors import InputError
from treadle.export.folder import ModelWriter, Notes
from treadle.model.assembly import make_scorer, make_trainee
from treadle.model.scorer import NextToken, has_router
from treadle.model.sizing import Footprint
from treadle.model.weights import base_fingerprint, build_empty, hidden_matrices, load_pretrained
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


def fingerprints(job: Job) -> dict[str, str]:
    """The contents of a run's inputs, by the key that names each."""
    prints = job.corpus.fingerprints()
    if path := job.recipe.model.path:
        prints["model.path"] = base_fingerprint(path, cache_of(job.recipe.data))
    return prints


def build_parts(job: Job, ranks: Ranks) -> Parts:
    recipe = job.recipe
    device = hardware.choose_device(recipe.train.device, ranks.local_rank)
    if recipe.train.compile is True and not hardware.can_compile(device):
        raise InputError("train.compile=true needs a C++ compiler and a CPU or CUDA device. Use train.compile=false.")
    precision = hardware.best_precision(device) if recipe.train.precision == "auto" else recipe.train.precision
    dtype = hardware.DTYPES[precision]
    model, adapter_config = _model(job, dtype)
    scorer = make_scorer(model, job.seq_len, device, dtype, recipe.model.trust_remote_code)
    footprint = Footprint.of(model)
    recipe, micro_tokens = _choose(job, footprint, device, precision, scorer.packed, ranks)
    train = recipe.train

    ragged = not all(isinstance(rows, Windows) for rows in job.sources)
    trainee = make_trainee(scorer, recipe.seed, bool(train.compile), bool(train.recompute), ragged)
    muon_dtype = torch.bfloat16 if precision != "fp32" and hardware.has_bf16(device) else torch.float32
    optimizers = optimizer_factory(recipe.optim, trainee.named_parameters(), hidden_matrices(model), muon_dtype)
    backend = Single(trainee, optimizers, recipe, device)

    hardware.keep_freed_memory(device)  # only now, so that what loading needed has been given back

    micro_rows = train.micro_batch if scorer.packed and train.micro_batch != "auto" else None
    batcher = Batcher(job.global_batch, micro_rows, micro_tokens, ranks, backend.data_rank, backend.data_size)
    objective = NextToken(job.config)
    _report(recipe, job, footprint, batcher)
    if has_router(job.config) and not objective.router_weight:
        log.info("The router's aux_loss is logged but not minimised; model.config.output_router_logits=true adds it.")
    stop_tokens = job.corpus.stop_tokens
    notes = Notes(seq_len=job.seq_len, chat=stop_tokens is not None, config=recipe.model.config if recipe.lora else {})
    return Parts(
        recipe, backend, objective, batcher, ModelWriter(model, job.tokenizer, adapter_config, stop_tokens or [], notes)
    )


def _model(job: Job, dtype: torch.dtype) -> tuple[Any, Any]:
    """The transformers model, and PEFT's configuration if it has adapters."""
    recipe = job.recipe
    if not recipe.model.path:
        return build_empty(job.config), None
    load_dtype = dtype if recipe.lora else torch.float32
    model = load_pretrained(recipe.model.path, job.config, load_dtype, recipe.model.trust_remote_code)
    if not recipe.lora:
        return model, None
    from treadle.model.lora import add_adapters  # PEFT takes seconds to import

    return model, add_adapters(model, recipe.lora, recipe.seed, recipe.model.path)


def _choose(
    job: Job, footprint: Footprint, device: torch.device, precision: str, packed: bool, ranks: Ranks
) -> tuple[Recipe, int]:
    """The recipe with its `auto` values chosen, and the tokens in one forward pass."""
    train, dtype = job.recipe.train, hardware.DTYPES[precision]
    memory = min(ranks.gather(hardware.memory_bytes(device, ranks.local_size)))
    recompute, compile = train.recompute, train.compile
    if recompute == "auto":
        needed = (
            max(rows.longest for rows in job.sources)
            if train.micro_batch == "auto"
            else train.micro_batch * job.seq_len
        )
        recompute = footprint.tokens_that_fit(memory, dtype, recompute=False) < needed
    if compile == "auto":
        # By the whole run's length, not what is left, so that a resumed run rounds the same way.
        tokens = job.total_rows * len(job.dataset.row(0).input_ids) // ranks.size
        compile = packed and hardware.can_compile(device) and footprint.repays_compiling(device, tokens)
    choices = {"device": device.type, "precision": precision, "recompute": recompute, "compile": compile}
    recipe = job.recipe.replace({f"train.{key}": value for key, value in choices.items()})
    return recipe, footprint.micro_tokens(device, memory, dtype, recompute) if packed else 1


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
    log.info("Running on %s in %s; micro-batch %s; %s", train.device, train.precision, micro, "; ".join(switches))
