"""Resolving the `ternary` keys that are left to `auto`, and the defaults that follow from them."""

import logging
from typing import Any

from treadle.data.compiled import CompiledSource
from treadle.data.sources.locating import BUILT_IN
from treadle.errors import InputError
from treadle.methods import method_of
from treadle.model.loading.ternary_layout import TernaryLayout
from treadle.model.quantization.ternary import block_calls
from treadle.model.quantization.ternary.choice import has_trained_scales, sensitive_layers
from treadle.recipe import Recipe

log = logging.getLogger(__name__)

USUAL_TOKENS = 16_384
TOKENS_FOR_A_CHANNEL = 16  # A wide model gets this many tokens for each unit of its hidden size, if that is more.
# These are AdamW's defaults after calibration. A higher rate undoes what calibration has kept of text that the run does
# not see, and the sooner the more blocks the model has.
RATE_TIMES_BLOCKS, HIGHEST_RATE, EMBEDDING_LR_SCALE = 2e-3, 6.7e-5, 0.1
USUAL_OWN_SHARE = 0.5


def has_training_text(recipe: Recipe) -> bool:
    """Return whether the run has `data.train`, or else a float model that writes its text and data to validate on."""
    return bool(recipe.data.train or (recipe.ternary and recipe.ternary.own_text and recipe.data.valid))


def with_default_validation(recipe: Recipe) -> Recipe:
    """Return the recipe with Python's manual to validate on, if it has only the float model's own text.

    A command calls this before it locates the data. Raise `InputError` if the recipe's share of own text needs data.
    """
    if recipe.data.train or not recipe.ternary or not recipe.ternary.own_text:
        return recipe
    if recipe.ternary.own_text not in ("auto", 1):
        raise InputError(f"ternary.own_text={recipe.ternary.own_text} needs other text. Add data.train=FILE, or set 1.")
    defaults = {"data.valid": BUILT_IN, "eval.batches": "auto"}
    return recipe.replace({key: value for key, value in defaults.items() if not recipe.sets(key)})


def with_ternary_defaults(recipe: Recipe, config: Any, is_resumed: bool) -> Recipe:
    """Return the recipe with no `auto` left in its `ternary` section."""
    if not (settings := recipe.ternary):
        return recipe
    changes: dict[str, Any] = {"ternary.own_text": _own_share(recipe, config, settings.own_text)}
    if settings.keep_float == "auto":
        trust = recipe.model.trust_remote_code
        changes["ternary.keep_float"] = sensitive_layers(config, trust) if recipe.model.path else []
    return _with_calibration(recipe.replace(changes), config, is_resumed)


def _own_share(recipe: Recipe, config: Any, asked: float | str) -> float:
    reason = _why_no_float_model(recipe, config)
    if method_of(recipe).examples() is not CompiledSource:
        reason = reason or "this method does not train on plain text"
    if asked == "auto":
        usual = USUAL_OWN_SHARE if recipe.data.train else 1
        return 0 if reason else usual
    if asked and reason:
        raise InputError(f"No float model can write text for this run, as {reason}. Set ternary.own_text=0.")
    return float(asked)


def _why_no_float_model(recipe: Recipe, config: Any) -> str | None:
    if not recipe.model.path:
        return "the model starts from scratch"
    return "the model is ternary already" if TernaryLayout.of(config) else None


def _with_calibration(recipe: Recipe, config: Any, is_resumed: bool) -> Recipe:
    """Return the recipe with a number in `ternary.calibration_tokens`, and with the defaults that follow from it."""
    settings = recipe.ternary
    assert settings
    tokens, warms_up = settings.calibration_tokens, settings.schedule == "linear"
    if not settings.warmup_steps:  # `linear` is the default, and so counts only if it is stated
        warms_up &= settings.warmup_steps is None and "ternary.schedule" in recipe.stated_keys() and tokens == "auto"
    if tokens and (reason := _why_no_calibration(recipe, config, warms_up)):
        if tokens != "auto":
            raise InputError(f"This run can't calibrate, as {reason}. Set ternary.calibration_tokens=0.")
        log.info("There is no calibration, as %s.", reason)
        tokens = 0
    elif tokens == "auto":
        width = getattr(config.get_text_config(), "hidden_size", 0)
        tokens = max(USUAL_TOKENS, TOKENS_FOR_A_CHANNEL * width)
    changes: dict[str, Any] = {"ternary.calibration_tokens": tokens}
    if not (tokens or has_trained_scales(config)):
        return recipe.replace(changes)
    changes["ternary.warmup_steps"] = settings.warmup_steps or 0  # There is no float model left to blend with.
    if "eval.at_start" not in recipe.stated_keys():
        changes["eval.at_start"] = True
    if not is_resumed:
        changes |= _optimizer_defaults(recipe, getattr(config.get_text_config(), "num_hidden_layers", 1))
    return recipe.replace(changes)


def _optimizer_defaults(recipe: Recipe, blocks: int) -> dict[str, Any]:
    defaults: dict[str, Any] = {"optim.embedding_lr_scale": EMBEDDING_LR_SCALE}
    if recipe.optim.name == "adamw" or not recipe.sets("optim.name"):
        rate = min(HIGHEST_RATE, float(f"{RATE_TIMES_BLOCKS / blocks:.2g}"))
        defaults |= {"optim.name": "adamw", "optim.lr": max(rate, recipe.optim.min_lr)}
    if defaults := {key: value for key, value in defaults.items() if not recipe.sets(key)}:
        log.info("For calibrated weights: %s", " ".join(f"{key}={value}" for key, value in defaults.items()))
    return defaults


def _why_no_calibration(recipe: Recipe, config: Any, warms_up: bool) -> str | None:
    if reason := _why_no_float_model(recipe, config):
        return reason
    if warms_up:
        return "ternary.warmup_steps or ternary.schedule asks for a start from the float weights"
    reason = block_calls.unsupported_reason(config, recipe.model.trust_remote_code)
    return reason and f"in a {config.model_type} model, {reason}"
