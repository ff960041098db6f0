"""Building the model that a backend trains: loading or initialising it, wrapping it and applying its transforms."""

import logging
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cache, partial
from typing import Any

import torch
from torch import nn

from treadle.hardware import DTYPES
from treadle.model.architecture import output_head
from treadle.model.experts import is_experts
from treadle.model.loading.by_block import BlockLoader
from treadle.model.loading.config import Models, with_vocabulary
from treadle.model.loading.induction_head import wire_induction_head
from treadle.model.loading.score_head import draw_head
from treadle.model.loading.ternary_layout import TernaryLayout
from treadle.model.loading.weights import (
    build_empty,
    cast,
    find_blocks,
    has_new_head,
    initialize,
    load_pretrained,
    modules_outside,
)
from treadle.model.parallel.expert_parallel import keep_own_experts
from treadle.model.quantization.four_bit import load_in_four_bits
from treadle.model.quantization.ternary.choice import choose_layout
from treadle.model.self_check import fast_path, with_pictures
from treadle.model.transform import Transform
from treadle.model.transforms import Matmuls, transforms_for
from treadle.model.vision.encoder import Vision
from treadle.model.vision.feature_cache import FeatureCache
from treadle.model.wrapper import ModelWithLoss
from treadle.pictures.processor import PictureProcessor
from treadle.recipe import Recipe
from treadle.types import SUPERVISED, Trainee, Traits

log = logging.getLogger(__name__)

META = torch.device("meta")


def takes_packed(
    config: Any,
    seq_len: int,
    trust_remote_code: bool,
    head_is_adapted: bool = False,
    processor: PictureProcessor | None = None,
) -> bool:
    """Return whether the model can take the fast path with packed examples, and warn with the reason if it can't.

    With a `processor`, the examples may have pictures.
    """
    reason = (
        "lora.targets includes its output head"
        if head_is_adapted
        else fast_path.unsupported_reason(config, seq_len, trust_remote_code)
    )
    if processor and not reason:
        reason = with_pictures.unsupported_reason(config, processor, trust_remote_code)
    if reason:
        log.warning("Using %s's own forward pass, one example at a time: %s.", config.model_type, reason)
    return not reason


def with_loss(model: Any, packed: bool, device: torch.device, dtype: torch.dtype) -> ModelWithLoss:
    """Wrap a model for scoring or generation, without the transforms that only training needs."""
    Matmuls(device).apply(wrapped := ModelWithLoss(model, packed, dtype))
    return wrapped


def add_vision(wrapped: ModelWithLoss, processor: PictureProcessor, config: Any, trust_remote_code: bool) -> None:
    """Let a saved model take pictures. Their self-check waits for the first one, as most prompts may have none."""

    @cache
    def is_packed() -> bool:
        with torch.autocast("cpu", enabled=False):  # The check needs fp32, and this is called within a forward pass.
            reason = with_pictures.unsupported_reason(config, processor, trust_remote_code)
        if reason:
            log.warning("Pictures take %s's own forward pass, one prompt at a time: %s.", config.model_type, reason)
        return not reason

    wrapped.vision = Vision(wrapped.model, processor, FeatureCache(), is_packed=is_packed)


def build_model(
    recipe: Recipe,
    models: Models,
    device: torch.device = META,
    traits: Traits = SUPERVISED,
    packed: Sequence[bool] = (),
    ragged: bool = True,
    layout: TernaryLayout | None = None,
) -> tuple[ModelWithLoss, list[Transform]]:
    """Return the wrapped model with its companions, and the transforms that were applied to it.

    `packed` says, for the model and then for each companion, whether it takes the fast path. On the meta device no
    weights are read, and the result gives the shapes that planning needs.
    """
    dtype, trust = DTYPES.get(recipe.train.precision, torch.float32), recipe.model.trust_remote_code
    is_packed = iter(packed)

    def load(path: str | None, config: Any, is_frozen: bool, size: int | None, in_4bit: bool) -> ModelWithLoss:
        held = dtype if is_frozen else torch.float32
        loader: Callable | None = None
        if device == META or not path:
            model = build_empty(with_vocabulary(config, size), trust)
            loader = partial(initialize, model, recipe.seed)
        elif in_4bit and not recipe.parallel.shards_weights:
            model = load_in_four_bits(path, config, held, trust, size, device)
        else:  # An int8 model loads by block too, so that its float weights are never all held.
            by_block = recipe.parallel.shards_weights or (recipe.train.int8 and is_frozen)
            model, loader = _pretrained(path, config, held, trust, size, by_block=by_block)
        member = ModelWithLoss(model, next(is_packed, False), dtype)
        member.loaders, member.even_rows = [loader] if loader else [], not ragged
        if not path and recipe.model.induction_head:
            member.loaders.append(partial(wire_induction_head, model))
        if device != META and path and has_new_head(path, config):
            draw = partial(draw_head, output_head(model), recipe.seed)
            if loader:
                member.loaders.append(draw)
            else:
                draw([output_head(model)])
        return member

    wrapped = load(
        recipe.model.path, models.config, bool(recipe.lora), models.grown_vocab_size, recipe.model.load_in_4bit
    )
    for name, (path, config) in models.companions.items():
        wrapped.companions[name] = load(path, config, True, None, False).requires_grad_(False)
    if device == META and recipe.ternary:
        choose_layout(models.config, recipe.ternary, "fp32", trust).add_parameters(wrapped.model)
    transforms = transforms_for(recipe, traits, device, layout, ragged, models)
    with META if device == META else nullcontext():
        for transform in transforms:
            transform.apply(wrapped)
    return wrapped, transforms


def _pretrained(
    path: str, config: Any, dtype: torch.dtype, trust_remote_code: bool, vocab_size: int | None, *, by_block: bool
) -> tuple[Any, Callable | None]:
    """Return a pretrained model, and with `by_block` the function that has yet to load each block's weights."""
    if not by_block:
        return load_pretrained(path, config, dtype, trust_remote_code, vocab_size), None
    loader = BlockLoader(path, config, dtype, trust_remote_code, vocab_size)
    return loader.model, loader.fill


def make_trainee(wrapped: ModelWithLoss, together: Callable = lambda work: work()) -> Trainee:
    """Return the `Trainee` through which a backend loads, shards and trains the wrapped model.

    Weights are read inside `together`, so that the other ranks wait for one with slow storage and do not time out.
    """
    model, blocks = wrapped.model, {member: find_blocks(member.model) for member in wrapped.members}

    def materialize(unit: nn.Module) -> None:
        for member, own_blocks in blocks.items():
            if unit is wrapped or unit in own_blocks:
                modules = list(modules_outside(member.model if unit is wrapped else unit, own_blocks))
                for loader in member.loaders:
                    together(partial(loader, modules))
                cast(modules, wrapped.compute_dtype)

    all_blocks = [block for own_blocks in blocks.values() for block in own_blocks]
    is_all_text = model.config.get_text_config() is model.config  # a vision tower gets no gradient

    def spread_experts(unit: nn.Module, group: Any) -> list[nn.Module]:
        """Keep only this rank's share of a block's experts, and return the modules that were divided. A teacher's
        experts are divided too, if the size of the group divides their number."""
        mixtures: list[Any] = list(filter(is_experts, unit.modules())) if unit in all_blocks else []
        for experts in (mixtures := [each for each in mixtures if not each.num_experts % group.size()]):
            keep_own_experts(experts, group)
        return mixtures

    uses_all = wrapped.packed and is_all_text
    return Trainee(
        wrapped.train(), all_blocks, materialize, lambda: dict(model.named_parameters()), uses_all, spread_experts
    )
