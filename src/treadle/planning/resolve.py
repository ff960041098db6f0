"""Resolving the user's recipe into a plan, which `train`, `plan`, `inspect` and the dry run all do in the same way."""

import logging
import math
from dataclasses import replace

from treadle.backends.deepspeed_config import DeepSpeedFile
from treadle.checkpoint.shards import Checkpoint
from treadle.data.sources.locating import Sources
from treadle.errors import InputError
from treadle.methods.context.job import Job
from treadle.planning import resume
from treadle.planning.auto import Machine, Plan, Workload, choose_auto
from treadle.planning.inputs.base_model import as_stored, with_router_loss, with_trained_tokens
from treadle.planning.inputs.lora_rate import with_lora_rate
from treadle.planning.inputs.opening import models_of, open_inputs, require_training_text, with_absolute_paths
from treadle.planning.inputs.ternary import with_ternary_defaults
from treadle.planning.sizing.keys import with_sizes
from treadle.recipe import Recipe

log = logging.getLogger(__name__)


def resolve(
    recipe: Recipe,
    sources: Sources | None,
    machine: Machine,
    checkpoint: Checkpoint | None = None,
    with_weights: bool = True,
) -> Plan:
    """Return the plan of a recipe on a machine. Without `sources`, the plan assumes that every row is full.

    `with_weights` says that the model's weights will be loaded later, so they may be downloaded now.
    """
    if sources is None:
        recipe = _reconciled(recipe, None, machine, checkpoint)
        models = as_stored(recipe, models_of(recipe), checkpoint, with_weights)
        recipe = with_ternary_defaults(recipe, models.config, bool(checkpoint))
        return choose_auto(recipe, models, None, machine, Workload.without_data(recipe, models.seq_len))
    job = resolve_job(recipe, sources, machine, checkpoint, with_weights)
    return choose_auto(job.recipe, job.models, job, machine, Workload.of(job))


def resolve_job(
    recipe: Recipe,
    sources: Sources,
    machine: Machine | None = None,
    checkpoint: Checkpoint | None = None,
    with_weights: bool = False,
) -> Job:
    """Resolve what a recipe trains on which data and for how long, which is all that `inspect` needs."""
    recipe = _reconciled(recipe, sources, machine, checkpoint)
    job = open_inputs(recipe, sources, checkpoint)
    job = replace(job, models=as_stored(recipe, job.models, checkpoint, with_weights))
    job = replace(job, recipe=with_ternary_defaults(job.recipe, job.models.config, bool(checkpoint)))
    require_training_text(job.recipe)  # Check again, now that `ternary.own_text=auto` may have become 0.
    job = with_trained_tokens(job, not checkpoint, with_weights)
    if checkpoint:
        resume.check_inputs(job.fingerprints, checkpoint)
        resume.check_length(job, checkpoint)
    return job


def _reconciled(
    recipe: Recipe, sources: Sources | None, machine: Machine | None, checkpoint: Checkpoint | None
) -> Recipe:
    """Return the recipe with the values that follow from any adapter, DeepSpeed file, budget and checkpoint."""
    ranks = machine.ranks if machine else 1
    recipe = with_absolute_paths(recipe, bool(checkpoint))
    recipe = DeepSpeedFile.read(recipe.parallel.deepspeed_config).apply(recipe, ranks, resuming=bool(checkpoint))
    recipe = with_global_batch(recipe, ranks, resuming=bool(checkpoint))
    recipe = with_sizes(recipe, sources, machine.device if machine else None, checkpoint)
    recipe = with_lora_rate(recipe, bool(checkpoint))
    return resume.reconcile(recipe, checkpoint) if checkpoint else with_router_loss(recipe)


def with_global_batch(recipe: Recipe, ranks: int, resuming: bool) -> Recipe:
    """Turn `train.accumulation` into a global batch size. A resumed run keeps its size, and the accumulation adapts."""
    train, stated = recipe.train, recipe.stated_keys()
    if not (count := train.accumulation):
        return recipe
    changes: dict[str, int | None] = {"train.accumulation": None}
    micro = 1 if train.micro_batch == "auto" else train.micro_batch
    if not resuming and not train.global_batch:
        changes |= {"train.global_batch": micro * count * ranks, "train.micro_batch": micro}
    elif not resuming and train.global_batch and "train.accumulation" in stated:
        if train.micro_batch == "auto":
            changes["train.micro_batch"] = math.ceil(train.global_batch / (count * ranks))
        elif train.global_batch != micro * count * ranks and "train.micro_batch" not in stated:
            log.warning("An accumulation of %d has no effect: it follows from the global batch.", count)
        elif train.global_batch != micro * count * ranks:
            raise InputError(
                f"The global batch is {train.global_batch}, but a micro-batch of {micro}, accumulation of {count} and "
                f"{ranks} processes make {micro * count * ranks}. Leave out the accumulation, and it is derived."
            )
    return recipe.replace(changes)
