"""Giving a run's model its sight: the encoder of its pictures, with the cache of a frozen tower's outputs."""

import logging
from collections.abc import Callable

import torch

from treadle.data.store.encoding import cache_of
from treadle.distributed.ranks import Ranks
from treadle.files import digest
from treadle.model.vision import feature_cache
from treadle.model.vision.encoder import Vision
from treadle.model.vision.feature_cache import DiskCache, FeatureCache
from treadle.model.wrapper import ModelWithLoss
from treadle.planning.auto import Plan
from treadle.recipe import Recipe

log = logging.getLogger(__name__)
TRAINED = {
    "none": "The vision tower and the projector are frozen",
    "projector": "The projector trains too, and the vision tower is frozen",
    "all": "The vision tower and the projector train too",
}


def add_vision(wrapped: ModelWithLoss, plan: Plan, ranks: Ranks) -> None:
    """Let the model and its companions take the pictures of the plan's data."""
    processor, recipe = plan.models.processor, plan.recipe
    assert processor
    log.info(
        "%s (model.train_vision). %s prepares the pictures.", TRAINED[recipe.model.train_vision], processor.backend
    )
    is_frozen = recipe.model.train_vision == "none"
    cache = FeatureCache(ranks.together(lambda: _disk_cache(plan, ranks))) if is_frozen else None
    common_passes = _common_passes(recipe, ranks)
    wrapped.vision = Vision(wrapped.model, processor, cache, is_in_every_pass=True, common_passes=common_passes)
    for companion in wrapped.companions.values():
        companion.vision = Vision(companion.model, processor, FeatureCache(), is_in_every_pass=True)


def _common_passes(recipe: Recipe, ranks: Ranks) -> Callable[[int], int]:
    """Return the function that turns a rank's own number of the tower's passes into the number that it must make."""
    trains = recipe.model.train_vision != "none"
    if trains and recipe.parallel.zero_stage == 3:  # It gathers a module's weights each time it is called.
        return lambda own: ranks.max(max(own, int(torch.is_grad_enabled())))
    if trains and recipe.parallel.backend in ("fsdp", "deepspeed"):  # All must reduce the same gradients.
        return lambda own: max(own, int(torch.is_grad_enabled()))
    return lambda own: own


def _disk_cache(plan: Plan, ranks: Ranks) -> DiskCache | None:
    recipe, processor = plan.recipe, plan.models.processor
    if not (recipe.data.image_cache_gib and plan.job and processor and plan.packed[0]):
        return None
    model = plan.job.fingerprints["model.path"], recipe.model.config, processor.key, processor.backend
    # Without LoRA, norms and convolutions are loaded in fp32 whatever the precision.
    arithmetic = recipe.train.device, recipe.train.precision, recipe.train.tf32, bool(recipe.lora), torch.__version__
    key = digest(feature_cache.FORMAT_VERSION, model, arithmetic)
    return DiskCache(
        cache_of(recipe.data) / "features", key, int(recipe.data.image_cache_gib * 2**30), ranks.world_size
    )
