"""The transforms that are applied to a loaded model before a backend takes it, and their order."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from treadle.model import long_rows
from treadle.model.architecture import text_modules, towers
from treadle.model.attention.packed import has_sinks
from treadle.model.cpu import matmul
from treadle.model.cuda.regions import compile_regions
from treadle.model.experts import autocast_experts
from treadle.model.loading.config import Models
from treadle.model.loading.ternary_layout import TernaryLayout
from treadle.model.loading.weights import find_blocks
from treadle.model.quantization.weight_formats import Float8, Int8, ShardedFourBit, TernaryLayers
from treadle.model.self_check.fast_path import can_skip_in_last_block
from treadle.model.transform import Transform
from treadle.model.unused_tokens import skip_in_last_block
from treadle.model.vision.parts import frozen_parts, unregister, vision_parts
from treadle.model.wrapper import ModelWithLoss
from treadle.recipe import Recipe
from treadle.types import Traits

_NOISE_ATTRIBUTES = re.compile("dropout|layerdrop|jitter")


def transforms_for(
    recipe: Recipe,
    traits: Traits,
    device: torch.device,
    layout: TernaryLayout | None,
    ragged: bool,
    models: Models | None = None,
) -> list[Transform]:
    """Return the transforms that a recipe calls for, in the order in which they must be applied.

    `ragged` says that the number of tokens varies from one micro-batch to the next.
    """
    train, ternary = recipe.train, recipe.ternary
    transforms: list[Transform] = []
    if recipe.lora and models:
        from treadle.model.lora.adapters import Adapters  # PEFT takes seconds to import

        transforms.append(Adapters(recipe.lora, recipe.seed, str(recipe.model.path), models, recipe.model.train_vision))
    is_meta = device.type == "meta"
    if models:
        train_vision = recipe.model.train_vision if models.processor else None
        transforms.append(Towers(not recipe.lora and not is_meta, device, train_vision))
    if is_meta:  # The later transforms change how the model runs, not what parameters it has.
        return transforms
    transforms.append(Matmuls(device))
    if ternary and layout:
        warmup = ternary.warmup_steps if ternary.schedule == "linear" else 0
        transforms.append(TernaryLayers(layout, recipe.parallel.shards_weights, warmup or 0))
    if train.fp8:
        transforms.append(Float8(device))
    transforms.append(ReachAllExperts())
    if not traits.dropout:
        transforms.append(NoDropout())
    if True in (train.compile, train.compile_regions):
        # A GPU shares prefixes only in batches where that pays, and a compiled block would need a graph for each case.
        shares = device.type == "cpu" or train.compile is not True or traits.has_groups
        ragged |= recipe.parallel.experts > 1  # the tokens that a rank's experts get vary with the routing
        transforms.append(Compile(whole_blocks=train.compile is True, ragged=ragged, shares_prefixes=shares))
    if train.tile_mlp is True:
        transforms.append(TiledMlp())
    if ragged and train.compile is not True:  # Compiled blocks share one graph, so the last can't differ.
        transforms.append(SkipUnusedTokens(recipe.model.trust_remote_code))
    if train.recompute is True:
        transforms.append(Recompute(offloads=train.offload_activations is True))
    if recipe.model.load_in_4bit and recipe.parallel.shards_weights:
        transforms.append(ShardedFourBit(str(recipe.model.path), device))
    return [*transforms, Int8(recipe, device)] if train.int8 else transforms


@dataclass(frozen=True)
class Towers(Transform):
    """A transform that freezes all but the language model and any vision parts that train, and puts the rest aside.

    A tower that the run never calls loses its weights. A frozen one that encodes pictures goes to the device whole.
    """

    keeps_frozen: bool  # whether to keep an exact copy of each frozen weight on the host, for saving whole models
    device: torch.device
    train_vision: str | None  # the value of `model.train_vision`, or None if the data has no pictures

    def apply(self, wrapped: ModelWithLoss) -> None:
        self._apply_to(wrapped, self.train_vision, wrapped.frozen if self.keeps_frozen else None)
        for companion in wrapped.companions.values():
            self._apply_to(companion, "none" if self.train_vision else None, kept=None)

    def _apply_to(self, member: ModelWithLoss, train_vision: str | None, kept: dict | None) -> None:
        """Freeze one model now, and put its parts aside as their weights are loaded. `kept` gets the frozen ones."""
        model = member.model
        seeing = _modules_of(vision_parts(model)) if train_vision else set()  # the modules that pictures pass through
        apart = frozen_parts(model, train_vision) if train_vision else {}  # the frozen parts among those
        idle = _modules_of(towers(model)) - seeing  # the modules that are never called
        _freeze_all_but(model, set(text_modules(model).values()) | (seeing - _modules_of(apart)))
        names = {module: name for name, module in model.named_modules()}
        steps = [partial(_set_aside, names, idle, _modules_of(apart), kept), partial(self._keep_apart, model, apart)]
        if self.device.type != "meta" and (member.loaders or apart):
            member.loaders += steps
            return
        for step in steps:  # No weights are still to be loaded.
            step(list(names))

    def _keep_apart(self, model: nn.Module, parts: dict[str, nn.Module], modules: list[nn.Module]) -> None:
        """Hide the `parts` from the backend and move them to the device, once `modules` include the model's root."""
        if model in modules:
            for name, part in parts.items():
                unregister(model, name)
                part.to(self.device)


def _freeze_all_but(model: nn.Module, trained: set[nn.Module]) -> None:
    own = {parameter for module in trained for parameter in module.parameters(recurse=False)}
    for parameter in set(model.parameters()) - own:
        parameter.requires_grad = False


def _modules_of(parts: dict[str, nn.Module]) -> set[nn.Module]:
    return {module for part in parts.values() for module in part.modules()}


def _set_aside(names: dict, idle: set, apart: set, kept: dict | None, modules: list[nn.Module]) -> None:
    """Copy the frozen parameters of `modules` into `kept`, and remove the parameters of the modules that are `idle`.

    The buffers of the modules that are to be kept `apart` are copied too, as the model will no longer list them.
    """
    for module in modules:
        for key, parameter in list(module.named_parameters(recurse=False)):
            if kept is not None and not parameter.requires_grad:
                is_shared = module in idle or module in apart  # Nothing will write to these.
                kept[f"{names[module]}.{key}".lstrip(".")] = parameter.detach().to("cpu", copy=not is_shared)
            if module in idle:
                setattr(module, key, None)
        if kept is not None and module in apart:
            for key, buffer in module.named_buffers(recurse=False):
                if key not in module._non_persistent_buffers_set:
                    kept[f"{names[module]}.{key}"] = buffer.cpu()


@dataclass(frozen=True)
class Matmuls(Transform):
    """A transform that runs experts in the run's precision, and fp32 linear layers in the CPU's fastest library."""

    device: torch.device

    def apply(self, wrapped: ModelWithLoss) -> None:
        autocast_experts(wrapped)
        if self.device.type == "cpu" and wrapped.compute_dtype == torch.float32:
            matmul.use_fastest_linears(wrapped)


class NoDropout(Transform):
    """A transform that turns off the model's own dropout and router noise, but not `lora.dropout`.

    Dropout would swamp the small differences from a reference model, and would make the model that trains differ from
    the one that sampled.
    """

    def apply(self, wrapped: ModelWithLoss) -> None:
        for name, module in wrapped.model.named_modules():
            if isinstance(module, nn.Dropout) and "lora_dropout" not in name:
                module.p = 0.0
            rates = [
                key for key, value in vars(module).items() if isinstance(value, float) and _NOISE_ATTRIBUTES.search(key)
            ]
            vars(module).update(dict.fromkeys(rates, 0.0))


class ReachAllExperts(Transform):
    """A transform that gives every expert a gradient, of zero if no token was routed to it. Otherwise ranks would try
    to reduce different sets of gradients."""

    def apply(self, wrapped: ModelWithLoss) -> None:
        for block in find_blocks(wrapped.model):
            if any(isinstance(module, nn.ModuleList) for module in block.modules()):
                block.forward = partial(_reaching_all_parameters, block, block.forward)


def _reaching_all_parameters(block: nn.Module, forward: Callable, *arguments: Any, **options: Any) -> Any:
    """Run a block, and add to its output a zero that depends on each of its trainable parameters."""
    # The zero is made first so that its backward pass comes last: ZeRO-2 needs one order of gradients on all ranks.
    # Under expert parallelism the experts are left out, as they always get a token and are not gathered yet.
    modules = (module for module in block.modules() if not hasattr(module, "own_experts"))
    zero = 0 * sum(each.flatten()[0] for module in modules for each in module.parameters(False) if each.requires_grad)
    output = forward(*arguments, **options)
    return (output[0] + zero, *output[1:]) if isinstance(output, tuple) else output + zero


@dataclass(frozen=True)
class Compile(Transform):
    """A transform that applies `torch.compile` to the loss, and to either whole blocks or their memory-bound regions.
    All blocks share one graph."""

    whole_blocks: bool
    ragged: bool
    shares_prefixes: bool = True

    def apply(self, wrapped: ModelWithLoss) -> None:
        import torch._dynamo

        torch._dynamo.reset()  # graphs of an earlier run in this process would count against the limit
        torch._dynamo.config.recompile_limit = 64
        torch._dynamo.config.optimize_ddp = False  # it would cut each block's graph at DDP's buckets, and keep more
        torch._dynamo.config.specialize_float = True  # caps and scales are constants, and FlexAttention takes no others
        # Never `dynamic=None`: it would use a static graph for the first step after each resume, and round differently.
        compiler = partial(torch.compile, dynamic=self.ragged)
        for member in wrapped.members:
            member.shares_prefix = self.ragged and self.shares_prefixes  # sharing would change the number of tokens
            for block in find_blocks(member.model) if self.whole_blocks else ():
                block.forward = compiler(block.forward)
            if not self.whole_blocks:
                compile_regions(member.model, compiler)
        wrapped.chunked_head.chunk = torch.compile(wrapped.chunked_head.chunk, dynamic=True)
        config = wrapped.model.config.get_text_config()
        if getattr(config, "attn_logit_softcapping", None) or has_sinks(wrapped.model):
            wrapped.flex_windows = tuple({0, getattr(config, "sliding_window", None) or 0})


@dataclass(frozen=True)
class SkipUnusedTokens(Transform):
    """A transform that skips the computation on which no target depends, as `unused_tokens` describes."""

    trust_remote_code: bool = False

    def apply(self, wrapped: ModelWithLoss) -> None:
        for member in wrapped.members:
            if member.packed and not member.even_rows:
                member.skips_unused_tokens = True
                if can_skip_in_last_block(member.model.config, self.trust_remote_code):
                    skip_in_last_block(member.model)


class TiledMlp(Transform):
    """A transform that runs each dense MLP in tiles of tokens, to save memory on long sequences."""

    def apply(self, wrapped: ModelWithLoss) -> None:
        for member in wrapped.members:
            long_rows.tile_mlps(member.model, long_rows.TILE_TOKENS)


@dataclass(frozen=True)
class Recompute(Transform):
    """A transform that turns on activation (gradient) checkpointing, and with `offloads` keeps the blocks' inputs on
    the host. It wraps a block's compiled forward pass, and runs inside the hooks by which backends gather weights."""

    offloads: bool = False

    def apply(self, wrapped: ModelWithLoss) -> None:
        wrapped.recomputes = True
        for block in find_blocks(wrapped.model):
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)
            if self.offloads:
                block.forward = partial(long_rows.with_input_on_host, block.forward)
