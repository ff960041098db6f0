"""Whether a ternary run starts by calibrating, and the memory and arithmetic that this takes."""

import logging
from typing import Any, NamedTuple

from treadle.errors import InputError
from treadle.model.ternary import block_calls
from treadle.model.ternary.choice import has_trained_scales
from treadle.model.ternary.layout import TernaryLayout
from treadle.planning.memory import HOST_RUNTIME_BYTES, RUNTIME_BYTES, Footprint
from treadle.recipe import Recipe

log = logging.getLogger(__name__)

USUAL_TOKENS = 16_384
TOKENS_FOR_A_CHANNEL = 16  # of the hidden size, where that gives more
FORWARD_PASSES = 14  # or work of their size
RATE, EMBEDDING_LR_SCALE = 3e-4, 0.1  # with AdamW. The rates that a start from rounding needs would undo calibration


def with_calibration(recipe: Recipe, config: Any, is_resumed: bool) -> Recipe:
    """With `ternary.calibration_tokens` as a number, and the keys that follow from it."""
    if not (settings := recipe.ternary):
        return recipe
    tokens, warms_up = settings.calibration_tokens, bool(settings.warmup_steps and settings.schedule == "linear")
    if tokens and (reason := _unsupported_reason(recipe, config, warms_up)):
        if tokens != "auto":
            raise InputError(f"This run can't calibrate, as {reason}. Set ternary.calibration_tokens=0.")
        log.info("There is no calibration, as %s.", reason)
        tokens = 0
    elif tokens == "auto":
        width = getattr(config.get_text_config(), "hidden_size", 0)
        tokens = max(USUAL_TOKENS, TOKENS_FOR_A_CHANNEL * width)
    changes: dict[str, Any] = {"ternary.calibration_tokens": tokens}
    if tokens or has_trained_scales(config):  # its latent weights are no float model to blend with
        changes["ternary.warmup_steps"] = settings.warmup_steps or 0
    if tokens and "eval.at_start" not in recipe.stated_keys():
        changes["eval.at_start"] = True
    if tokens and not is_resumed:
        changes |= _optimizer_defaults(recipe)
    return recipe.replace(changes)


def _optimizer_defaults(recipe: Recipe) -> dict[str, Any]:
    defaults: dict[str, Any] = {"optim.embedding_lr_scale": EMBEDDING_LR_SCALE}
    if recipe.optim.name == "adamw" or not recipe.sets("optim.name"):
        defaults |= {"optim.name": "adamw", "optim.lr": RATE}
    return {key: value for key, value in defaults.items() if not recipe.sets(key)}


class CalibrationMemory(NamedTuple):
    """Bytes at the peak, on the first rank. The model that will train is not loaded until they are free again."""

    device: int
    host: int


def calibration_memory(model: Footprint, tokens: int, device: str) -> CalibrationMemory:
    if not tokens:
        return CalibrationMemory(0, 0)
    block, linears = 4 * model.in_blocks / model.layers, 4 * model.in_linears / model.layers
    hessian, matrix = 4 * model.widest_input**2, 4 * model.widest_input * model.hidden
    starting = 4 * (model.parameters - model.in_blocks - model.head * (not model.is_tied)) + block
    rounding = 2 * block + 1.25 * linears + max(4 * hessian + 4 * matrix, 16 * matrix)
    reconstructing = block + 4.25 * linears + 2 * matrix  # gradients, Adam's moments, and the quantised copies
    working = max(starting, rounding, reconstructing)
    # The float and the quantised model's hidden states, before and after a block.
    on_host = max(4 * 4 * tokens * model.hidden + block, 4 * (model.parameters - model.in_blocks) + block)
    if device == "cpu":
        return CalibrationMemory(*[int(RUNTIME_BYTES[device] + working + on_host)] * 2)
    return CalibrationMemory(int(RUNTIME_BYTES[device] + working), int(HOST_RUNTIME_BYTES + on_host))


def calibration_flops(model: Footprint, tokens: int) -> float:
    """In fp32. The passes are those that gather moments, carry the hidden states on, and reconstruct."""
    return 2 * (model.in_blocks - model.idle_experts) * tokens * FORWARD_PASSES


def _unsupported_reason(recipe: Recipe, config: Any, warms_up: bool) -> str | None:
    if not recipe.model.path:
        return "the model starts from scratch"
    if TernaryLayout.of(config):
        return "the model is ternary already"
    if warms_up:
        return "ternary.warmup_steps asks for a start from the float weights"
    reason = block_calls.unsupported_reason(config, recipe.model.trust_remote_code)
    return reason and f"in a {config.model_type} model, {reason}"
