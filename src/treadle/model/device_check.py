"""The self-check on the run's device. A small copy of the model runs as the real one will: in the same precision, with
its adapters or ternary layers, and compiled if the run is. Its loss and gradients must match those of its own forward
pass in fp32 on the CPU."""

import copy
import logging
import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from treadle import hardware
from treadle.errors import TreadleError, first_line
from treadle.model.architecture import non_text_parts
from treadle.model.assembly import make_trainee
from treadle.model.heads.predictions import Predictions
from treadle.model.loading.config import context_length
from treadle.model.loading.weights import seeded
from treadle.model.quantization.ternary.choice import choose_layout
from treadle.model.self_check import fast_path, small_copy
from treadle.model.transforms import transforms_for
from treadle.model.wrapper import ModelWithLoss, expert_count
from treadle.recipe import Recipe
from treadle.types import SUPERVISED, Batch, Trainee, Traits

log = logging.getLogger(__name__)

CPU = torch.device("cpu")
RAGGED_LENGTHS = (140, 6, 6, 40)  # The first is longer than FlexAttention's block of 128 tokens.
# `_batch` gives the last example a shared prefix only if it is shorter than the first.
UNSHARED_LENGTHS = (40, 6, 6, 140)
EVEN_LENGTHS = (96, 96)
TERNARY_TOLERANCE = 0.1  # a difference in the last bit can move an activation to the next level
ROUNDING_FACTOR = 4  # the error allowed, as a multiple of the model's own in the same precision on the same device
# The allowance is capped, because the model's own forward pass also uses treadle's LoRA, experts and ternary layers,
# and a fault in those must not count as rounding.
MOST_ROUNDING = 0.4  # as a share of the gradient's norm; correct paths mostly stay under 0.1


class NoReferenceError(TreadleError):
    """The small copy's own forward pass fails, so there is nothing to compare the fast path with."""


def unsupported_reason(
    config: Any, recipe: Recipe, device: torch.device, packed: bool, ragged: bool, traits: Traits = SUPERVISED
) -> str | None:
    """Return why a run can't use these settings on this device, or None if it can.

    Uncompiled fp32 on a CPU is not checked here, because `self_check.fast_path` has already covered it.
    """
    train = recipe.train
    is_compiled = True in (train.compile, train.compile_regions)
    if not is_compiled and (device.type, train.precision) == ("cpu", "fp32"):
        return None
    try:
        return disagreement(config, recipe, device, packed, ragged, traits)
    except NoReferenceError as error:
        log.warning("No self-check was made on %s, as %s.", device.type, error)
        return None


def disagreement(
    config: Any, recipe: Recipe, device: torch.device, packed: bool, ragged: bool, traits: Traits = SUPERVISED
) -> str | None:
    """Describe how the computation that a resolved recipe selects differs from the model's own forward pass, or return
    None if they agree. Raise NoReferenceError if the model's own forward pass fails."""
    train = recipe.train
    dtype, compile, regions = hardware.DTYPES[train.precision], train.compile is True, train.compile_regions is True
    with seeded(0), torch.enable_grad():
        try:
            model = small_model(config, recipe, dtype)
            batches = _batches(config, model.config, device, ragged)
            results = partial(_results, batches=batches, by_target=traits.by_target)
            exact = results(small_trainee(model, recipe, CPU, torch.float32), CPU)
            rounded = results(small_trainee(model, recipe, device, dtype), device)
        except Exception as error:  # any architecture, so any failure
            raise NoReferenceError(f"a small copy's own forward pass fails ({first_line(error):.120})") from None
        try:
            fast = small_trainee(model, recipe, device, dtype, packed, compile, regions, ragged, traits)
            actual = results(fast, device)
        except Exception as error:  # a kernel that this device lacks, or a compiler that does not work here
            return f"it fails ({first_line(error):.120})"
        tolerance = TERNARY_TOLERANCE if recipe.ternary else fast_path.TOLERANCE
        difference = partial(_difference, actual, rounded, exact, tolerance, dtype == torch.float16)
        if (reason := difference(MOST_ROUNDING)) and dtype != torch.float32:
            # If changing the weights' last bit makes even the fp32 gradients jump, the allowance can't be capped.
            for parameter in model.parameters():
                parameter.data *= 1 + torch.finfo(dtype).eps / 2 * torch.randn_like(parameter)
            moved = results(small_trainee(model, recipe, CPU, torch.float32), CPU)
            after, before = (torch.cat(list(each.values())) for each in (moved, exact))
            if ROUNDING_FACTOR * (after - before).norm() > MOST_ROUNDING * before.norm():
                return difference(math.inf)
    return reason


def _difference(
    actual: dict, rounded: dict, exact: dict[str, Tensor], tolerance: float, is_fp16: bool, most_rounding: float
) -> str | None:
    """Describe how `actual` differs from `exact` by more than the error of `rounded` explains, or return None.

    No loss scaling is used here, so in fp16 even a correct pass can underflow or overflow, which is excused.
    """
    for name, value in exact.items():
        if value.any() and not actual[name].any() and (rounded[name].any() or not is_fp16):
            return f"{name} gets no gradient"
    for what, names in {"loss": ["loss"], "gradients": [name for name in exact if name != "loss"]}.items():
        ours, theirs, expected = (torch.cat([each[name] for name in names]) for each in (actual, rounded, exact))
        if is_fp16 and not theirs.isfinite().all():
            continue
        # A single number can be rounded well by luck, so the loss may be off by a hundredth in any case.
        floor = max(tolerance, 0.01) if what == "loss" else tolerance
        rounding, error = ((values - expected).norm() / expected.norm() for values in (theirs, ours))
        if not error <= floor + min(most_rounding, ROUNDING_FACTOR * rounding):
            return f"it changes the {what} by {error:.1%}" if error.isfinite() else f"it gives NaN for the {what}"
    return None


def small_model(config: Any, recipe: Recipe, dtype: torch.dtype) -> Any:
    """Return a small random copy of the architecture, with LoRA adapters if the recipe has them."""
    small = small_copy.shrunken(config)
    text = small.get_text_config()
    if experts := expert_count(text):
        text.num_experts_per_tok = experts  # Otherwise rounding could route a token to another expert.
    model = small_copy.random_model(small, recipe.model.trust_remote_code)
    with torch.no_grad():
        if recipe.lora:
            from treadle.model.lora.adapters import add_adapters  # PEFT takes seconds to import

            add_adapters(model, recipe.lora.model_copy(update={"targets": [], "train_also": []}), 0, "")
            for name, parameter in model.named_parameters():
                if "lora_B" in name:  # at zero, it would leave A with no gradient
                    parameter.normal_(std=0.1 / recipe.lora.alpha * recipe.lora.r**0.5)
        for part in non_text_parts(model).values():
            part.requires_grad_(False)
        for parameter in model.parameters():  # so that every precision starts from the same weights
            parameter.copy_(parameter.to(dtype))
    return model


def small_trainee(
    model: Any,
    recipe: Recipe,
    device: torch.device,
    dtype: torch.dtype,
    packed: bool = False,
    compile: bool = False,
    regions: bool = False,
    ragged: bool = True,
    traits: Traits = SUPERVISED,
) -> Trainee:
    """Return a copy of the small model on `device`, wrapped and transformed as in a real run."""
    wrapped = ModelWithLoss(model := copy.deepcopy(model), packed, dtype)
    wrapped.even_rows, wrapped.chunked_head.most_rows = not ragged, 64  # so that the loss takes several chunks
    trust = recipe.model.trust_remote_code
    layout = choose_layout(model.config, recipe.ternary, "fp32", trust) if recipe.ternary else None
    path = Recipe(ternary=recipe.ternary).replace({"train.compile": compile, "train.compile_regions": regions})
    for transform in transforms_for(path, traits, device, layout, ragged):
        transform.apply(wrapped)
    trainee = make_trainee(wrapped)
    for unit in (*trainee.blocks, wrapped):
        trainee.materialize(unit)
    wrapped.to(device).eval()  # without dropout
    return trainee


def _batches(config: Any, small_config: Any, device: torch.device, ragged: bool) -> list[Batch]:
    """Return one batch of each kind for which the run would use different kernels. A CPU needs only one."""
    context, window = context_length(config), getattr(small_config.get_text_config(), "sliding_window", None)
    batches = [_batch(RAGGED_LENGTHS if ragged else EVEN_LENGTHS, context)]
    if device.type == "cuda" and ragged:
        batches.append(_batch(UNSHARED_LENGTHS, context))
    elif device.type == "cuda" and window:  # The real rows may be shorter than the real window.
        batches.append(_batch((window,) * (sum(EVEN_LENGTHS) // window), context))
    return batches


def _batch(lengths: tuple[int, ...], context: int | None) -> Batch:
    lengths = tuple(min(length, context or length) for length in lengths)
    ids, targets = torch.randint(1, small_copy.VOCABULARY, (2, sum(lengths)))
    positions = torch.cat([torch.arange(length) for length in lengths])
    if lengths[-1] < lengths[0]:  # a shared prefix
        ids[-lengths[-1] :][: lengths[-1] // 2] = ids[: lengths[-1] // 2]
    return Batch(ids, positions, torch.arange(len(ids)), targets, lengths, lengths)


def _results(trainee: Trainee, device: torch.device, batches: list[Batch], by_target: bool) -> dict[str, Tensor]:
    """Return the loss and every trainable parameter's gradient, flattened and on the CPU.

    With `by_target`, the loss weights each target's log-probability, as preference, RL and custom objectives do.
    """

    def weighted(predictions: Predictions) -> dict[str, Tensor]:
        return {"loss": -(predictions.logprobs() * torch.linspace(0, 2, len(predictions.targets), device=device)).sum()}

    losses = []
    for batch in batches:
        losses.append(trainee.module(batch.to(device), *[weighted] if by_target else [])["loss"])
        losses[-1].backward()
    loss = torch.stack(losses)
    trainable = {name: parameter for name, parameter in trainee.named_parameters().items() if parameter.requires_grad}
    gradients = {name: torch.zeros_like(each) if each.grad is None else each.grad for name, each in trainable.items()}
    return {name: value.detach().flatten().cpu() for name, value in ({"loss": loss} | gradients).items()}
