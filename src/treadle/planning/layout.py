"""Checks of a run's parallel layout, made before any weights are loaded. An error suggests the nearest that works."""

import logging
from typing import Any

from treadle.errors import InputError
from treadle.methods import method_of
from treadle.model.experts import is_experts
from treadle.model.long_rows import dense_mlps
from treadle.model.quantization.fp8 import fp8_layers
from treadle.model.vision.parts import attends_both_ways
from treadle.model.wrapper import ModelWithLoss
from treadle.recipe import Recipe

log = logging.getLogger(__name__)


def check_layout(recipe: Recipe, ranks: int) -> None:
    """Raise `InputError` unless the backend and the sizes of the parallel groups suit the number of ranks."""
    parallel = recipe.parallel
    if parallel.backend == "single" and ranks > 1:
        raise InputError(f"The single backend can't use {ranks} processes. Choose ddp, fsdp or deepspeed.")
    if parallel.shard_size and ranks % parallel.shard_size:
        raise InputError(
            f"parallel.shard_size={parallel.shard_size} must divide the {ranks} processes. "
            f"Use parallel.shard_size={_nearest_divisor(parallel.shard_size, ranks)}."
        )
    for key in ("context", "experts"):
        if (group := parallel.shard_size or ranks) % (size := getattr(parallel, key)):
            whole = f"parallel.shard_size={group}" if parallel.shard_size else f"the number of processes, {ranks}"
            more = "" if parallel.shard_size else f", or --nproc {max(1, round(ranks / size)) * size}"
            raise InputError(
                f"parallel.{key}={size} must divide {whole}. Use parallel.{key}={_nearest_divisor(size, group)}{more}."
            )


def check_model(recipe: Recipe, models: list[Any], packed: tuple[bool, ...], ranks: int) -> None:
    """Raise `InputError` unless the models support the recipe's fp8, tiled MLPs, and expert and context parallelism.

    `models` are on the meta device, with the trained one first. The check changes them, so they can't be used again.
    """
    parallel, model, name = recipe.parallel, models[0], models[0].config.model_type
    if recipe.train.fp8:
        fp8_layers(model)
    if recipe.train.tile_mlp is True and not dense_mlps(model):
        raise InputError(f"train.tile_mlp: {name} has no dense MLP to run in tiles. Use train.tile_mlp=false.")
    if parallel.experts > 1:
        counts = [module.num_experts for module in model.modules() if is_experts(module)]
        if not counts:
            raise InputError(f"parallel.experts: {name} has no stacked experts to spread. Use parallel.experts=1.")
        if any(count % parallel.experts for count in counts):
            nearest = _nearest_divisor(parallel.experts, *counts, parallel.shard_size or ranks)
            raise InputError(
                f"parallel.experts={parallel.experts} must divide the model's {counts[0]} experts. "
                f"Use parallel.experts={nearest}."
            )
    for each, is_packed in zip(models, packed, strict=True) if parallel.context > 1 else ():
        if not is_packed or ModelWithLoss(each, True, each.dtype).needs_whole_examples:
            why = "has layers other than attention that mix or count tokens" if is_packed else "is off the fast path"
            raise InputError(
                f"parallel.context: {each.config.model_type} {why}, so a row can't be divided. Use parallel.context=1; "
                "train.offload_activations and train.tile_mlp make room for a long row on one device."
            )


def check_vision(recipe: Recipe, model: Any, is_packed: bool, ranks: int) -> None:
    """Raise `InputError` unless the recipe's layout can give pictures to the model."""
    name, parallel = model.config.model_type, recipe.parallel
    if parallel.context > 1 and attends_both_ways(model):
        raise InputError(f"parallel.context: a picture's tokens see each other in {name}. Use parallel.context=1.")
    if recipe.model.train_vision != "none" and not is_packed and ranks > 1 and parallel.implied_backend != "ddp":
        raise InputError(
            f"{name} is off the fast path, so its vision parts can train on several ranks only with "
            "parallel.backend=ddp. Add that, or use model.train_vision=none."
        )


def warn_of_idle_ranks(recipe: Recipe, ranks: int, step_rows: int | None) -> None:
    """Warn if a step has fewer rows than ranks. A method that samples gets no warning."""
    context = recipe.parallel.context
    if step_rows and (idle := ranks - step_rows * context) > 0 and not method_of(recipe).traits.sampling:
        can_share = recipe.parallel.backend != "deepspeed"
        log.warning(
            "%d of the %d ranks have no rows, as a step has %d. Raise train.global_batch to %d%s.",
            *(idle, ranks, step_rows, ranks // context, ", or share rows with parallel.context" if can_share else ""),
        )


def _nearest_divisor(wanted: int, *totals: int) -> int:
    divisors = (size for size in range(1, min(totals) + 1) if not any(total % size for total in totals))
    return min(divisors, key=lambda size: (abs(size - wanted), -size))
