"""LoRA training. PEFT creates the adapters, and a fused layer of treadle's runs them in fewer passes over memory."""

import difflib
import re
import warnings
from dataclasses import dataclass
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from peft.tuners import lora
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from treadle.errors import InputError, first_line
from treadle.model.architecture import SCORE, has_score_head, text_modules
from treadle.model.cpu.few_rows import LowRank, Matrix
from treadle.model.cpu.matmul import compute_dtype, product, takes_few_rows_kernel
from treadle.model.loading.adapter_files import adapter_loader
from treadle.model.loading.config import Models
from treadle.model.loading.snapshots import origin_of
from treadle.model.loading.weights import embedding_parameters, matching, seeded
from treadle.model.lora.targets import adapted_kinds, peft_targets, unadaptable_modules
from treadle.model.lora.token_rows import read_rows, train_rows
from treadle.model.quantization import int8
from treadle.model.quantization.four_bit import preload_bitsandbytes
from treadle.model.transform import Transform
from treadle.model.vision.parts import projectors, vision_parts
from treadle.model.wrapper import ModelWithLoss
from treadle.recipe.schema import Lora

ADAPTER = "default"


@dataclass(frozen=True)
class Adapters(Transform):
    """A transform that adds LoRA adapters, and loads their weights if `lora.start_from` names a stored adapter."""

    settings: Lora
    seed: int
    base_path: str
    models: Models
    train_vision: str = "none"

    def apply(self, wrapped: ModelWithLoss) -> None:
        model = wrapped.model
        config = add_adapters(
            model, self.settings, self.seed, self.base_path, self.models.adapted_stacks, self.train_vision
        )
        for parameter in embedding_parameters(model) if self.models.grown_vocab_size else ():
            parameter.requires_grad = True
        if self.models.token_ids:
            config.trainable_token_indices = train_rows(model, list(self.models.token_ids)) or None
        if wrapped.loaders:
            wrapped.loaders += [read_rows, _measure_magnitudes] if self.settings.dora else [read_rows]
        if self.settings.start_from:
            wrapped.loaders.append(adapter_loader(model, self.settings.start_from))


def _measure_magnitudes(modules: list[nn.Module]) -> None:
    """Set DoRA's magnitudes to the norms of the base weights. When weights load block by block, PEFT has initialised
    the magnitudes from placeholders."""
    for layer in modules:
        if isinstance(layer, lora.LoraLayer) and ADAPTER in layer.lora_magnitude_vector:
            weight = layer.get_base_layer().weight.detach()
            is_transposed = isinstance(layer.get_base_layer(), Conv1D | nn.Embedding)
            layer.lora_magnitude_vector[ADAPTER].weight.data = weight.norm(dim=0 if is_transposed else 1)


def add_adapters(
    model: Any,
    settings: Lora,
    seed: int,
    base_path: str,
    stacks: tuple[str, ...] | None = None,
    train_vision: str = "none",
) -> Any:
    """Freeze the model and add LoRA adapters in place. Return the `LoraConfig` with which PEFT can load the result.

    `stacks` are PEFT's `target_parameters`, to override what `lora.targets` implies. A projector that
    `train_vision` includes trains in full, and a tower gets adapters.
    """
    with_tower = train_vision == "all"
    targets, barred = peft_targets(model, settings.targets, with_tower), unadaptable_modules(model, with_tower)
    targets |= {} if stacks is None else {"target_parameters": list(stacks) or None}
    is_scorer = has_score_head(model.config)
    whole = _trained_whole(model, [*settings.train_also, SCORE] if is_scorer else settings.train_also)
    whole |= projectors(model) if train_vision != "none" else {}
    preload_bitsandbytes()
    config = LoraConfig(
        r=settings.r,
        lora_alpha=int(settings.alpha) if settings.alpha % 1 == 0 else settings.alpha,
        lora_dropout=settings.dropout,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
        use_dora=settings.dora,
        use_rslora=settings.rslora,
        exclude_modules=_exclusion_pattern([*whole, *barred]),
        task_type=None if is_scorer else "CAUSAL_LM",  # For a classifier, PEFT would train a copy of the head.
        **targets,
    )
    try:
        with seeded(seed), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*(fan_in_fan_out|exclude_modules)")
            config = get_peft_model(model, config).peft_config[ADAPTER]
    except (ValueError, NotImplementedError) as error:
        remedy = "Use lora.dropout=0, or" if "lora_dropout" in str(error) else "Try to"
        raise InputError(
            f"PEFT can't adapt this model: {first_line(error)} {remedy} name other lora.targets."
        ) from None
    if with_tower and not any(map(adapted_kinds, vision_parts(model).values())):
        raise InputError(
            "model.train_vision=all, and lora.targets names no layer of the tower. Add one, or leave it out."
        )
    use_own_layers(model)
    # PEFT would train copies of these modules. Training them in place saves memory, and works when loading by block.
    for module in whole.values():
        module.requires_grad_(True)
    config.exclude_modules, config.modules_to_save = _exclusion_pattern(barred), list(whole) or None
    config.base_model_name_or_path, config.revision = (origin_of(base_path) or (base_path, None))[:2]
    config.inference_mode = True
    if is_scorer:
        config.task_type, config.target_modules = "SEQ_CLS", set(config.target_modules or ()) - {SCORE}
    return config


def use_own_layers(model: nn.Module) -> None:
    """Replace PEFT's layers with the faster ones of this module, wherever they are plain LoRA."""
    module: Any
    for module in model.modules():
        if type(module) is lora.Linear and type(module.base_layer) in (nn.Linear, Conv1D):
            is_plain = not module.lora_variant and module.lora_B[ADAPTER].bias is None
            module.__class__ = _FusedLinear if is_plain else lora.Linear
        elif type(module) is lora.ParamWrapper:
            module.__class__ = _AdaptedParameter


def _exclusion_pattern(names: list[str]) -> str | None:
    """Return a regular expression for PEFT's `exclude_modules` that matches these modules and everything in them.

    It also matches whole blocks, because a tower's linear layer may be named by a number, as a block is.
    """
    return "|".join([*(rf"{re.escape(name)}(\..*)?" for name in names), r".*\.layers\.\d+"]) if names else None


def _trained_whole(model: nn.Module, wanted: list[str]) -> dict[str, nn.Module]:
    """Return the modules that `lora.train_also` names, and those whose weights are tied to theirs."""
    modules = {name: module for name, module in text_modules(model).items() if name and list(module.parameters())}
    for name in wanted:
        if not matching(modules, name):
            nearest = difflib.get_close_matches(name, {other.rpartition(".")[2] for other in modules}, 1, 0)[0]
            raise InputError(f"lora.train_also: the model has no {name}. Did you mean {nearest}?")
    whole = {name: module for name, module in modules.items() if f".{name}".endswith(tuple(f".{w}" for w in wanted))}
    trained = {parameter for module in whole.values() for parameter in module.parameters()}
    if not all(parameter.is_floating_point() for parameter in trained):
        raise InputError("lora.train_also names a layer that model.load_in_4bit has quantised. Remove it.")
    whole |= {name: module for name, module in modules.items() if trained & set(module.parameters(recurse=False))}
    return {name: module for name, module in whole.items() if name.rpartition(".")[0] not in whole}


def _adds_base_last(x: Tensor) -> bool:
    """Return whether to compute the low-rank term first and add the base product to it.

    On a GPU, the large matmul can read the low-rank term while it multiplies. In the other order, the thin matmul would
    spend its time reading the whole result again.
    """
    return x.is_cuda


def _base_last(x: Tensor, weight: Tensor, low: Tensor, b: Tensor, bias: Tensor | None, scale: float) -> Tensor:
    if bias is None:
        return (low @ b.T).addmm_(x, weight.T, beta=scale)
    return torch.addmm(bias, low, b.T, alpha=scale).addmm_(x, weight.T)


# This is a custom operator because the compiler would turn the in-place sum into one that copies.
_opaque_base_last = torch.library.custom_op("treadle::sum_of_products", _base_last, mutates_args=())
_opaque_base_last.register_fake(lambda x, weight, *rest: x.new_empty(x.shape[0], weight.shape[0]))


def _sum_of_products(*operands: Any) -> Tensor:
    """Return x Wᵀ + scale · low bᵀ + bias, given the arguments of `_base_last`."""
    return (_opaque_base_last if torch.compiler.is_compiling() else _base_last)(*operands)


class _Adapted(torch.autograd.Function):
    """A fused LoRA layer, x Wᵀ + scale · (dropped Aᵀ) Bᵀ, that adds the low-rank terms inside the matmuls.

    `dropped` is x after dropout, or None without dropout. If `int8_scales` is given, W is in int8.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        dropped: Tensor | None,
        weight: Tensor,
        int8_scales: Tensor | None,
        bias: Tensor | None,
        a: Tensor,
        b: Tensor,
        scale: float,
    ) -> Tensor:
        ctx.scale, ctx.has_dropout = scale, dropped is not None
        dropped = x if dropped is None else dropped
        low = dropped @ a.T
        ctx.save_for_backward(dropped, low, weight, int8_scales, a, b)
        if int8_scales is None and _adds_base_last(x):
            return _sum_of_products(x, weight, low, b, bias, scale)
        # torch 2.11's compiler gives zero gradients where a Function returns what it changed in place (issue 180642).
        add_product = Tensor.addmm if torch.compiler.is_compiling() else Tensor.addmm_
        if int8_scales is None:
            return add_product(product(x, weight, bias), low, b.T, alpha=scale)
        result = int8.product(x, weight, int8_scales)
        return add_product(result if bias is None else result + bias, low, b.T, alpha=scale)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        dropped, low, weight, int8_scales, a, b = ctx.saved_tensors
        grad_low = (grad @ b).mul_(ctx.scale)
        grad_x = grad_dropped = None
        if ctx.needs_input_grad[0] and int8_scales is None and not ctx.has_dropout and _adds_base_last(grad):
            grad_x = _sum_of_products(grad, weight.T, grad_low, a.T, None, 1.0)
        elif ctx.needs_input_grad[0]:
            grad_x = product(grad, weight.T) if int8_scales is None else int8.product(grad, weight, int8_scales, True)
            if ctx.has_dropout:
                grad_dropped = grad_low @ a
            else:
                grad_x.addmm_(grad_low, a)
        return grad_x, grad_dropped, None, None, None, grad_low.T @ dropped, (grad.T @ low).mul_(ctx.scale), None


class _AdaptedParameter(lora.ParamWrapper):
    """LoRA on a bare parameter, such as stacked experts or a router's weight. PEFT 0.22's own layer gives the module a
    new class in every forward pass, which would make `torch.compile` recompile each time."""

    def forward(self, *arguments: Any, **options: Any) -> Any:
        if hasattr(self.get_base_layer(), "own_experts"):  # Such experts' weights are gathered only in their own call.
            adapters = options.pop("adapters", {}) | {self.parameter_name: self.get_delta_factors(ADAPTER)}
            return self.base_layer(*arguments, **options, adapters=adapters)
        if self.num_experts > 1:
            left, right, scale = self.get_delta_factors(ADAPTER)
            adapted = torch.baddbmm(self.get_param(), left, right, alpha=scale)
        else:
            adapted = self.get_param() + self.get_delta_weight(ADAPTER)
        name, inner = self.parameter_name, self.base_layer
        while hasattr(inner, "base_layer"):  # the wrapper of another parameter of the same module
            name, inner = f"base_layer.{name}", inner.base_layer
        return torch.func.functional_call(self.base_layer, {name: adapted}, arguments, options, tie_weights=False)


class _FusedLinear(lora.Linear):
    """A PEFT linear layer whose forward pass uses `_Adapted` where it can."""

    @property
    def low_rank(self) -> LowRank:
        return self.lora_A[ADAPTER].weight, self.lora_B[ADAPTER].weight, self.scaling[ADAPTER]

    def forward(self, x: Tensor) -> Tensor:
        base = self.base_layer
        if base.weight.requires_grad:  # a head with new tokens; the fused pass gives its weight no gradient
            return super().forward(x)
        if hasattr(type(base), "has_own_product"):  # a float8 or sharded 4-bit layer
            low = self.lora_A[ADAPTER](self.lora_dropout[ADAPTER](x))
            return base(x) + self.lora_B[ADAPTER](low * self.scaling[ADAPTER])
        weight = base.weight.T if isinstance(base, Conv1D) else base.weight
        a, b, scale = self.low_rank
        int8_scales, is_sampling = getattr(base, "int8_scales", None), not self.training and not torch.is_grad_enabled()
        if is_sampling and int8_scales is None and takes_few_rows_kernel(x, weight):
            return Matrix(weight, base.bias, (a, b, scale)).product(x)
        dropout, dtype = self.lora_dropout[ADAPTER], compute_dtype(x)
        flat = x.reshape(-1, x.shape[-1]).to(dtype)
        result = _Adapted.apply(
            flat,
            dropout(flat) if self.training and isinstance(dropout, nn.Dropout) else None,
            weight.to(dtype) if int8_scales is None else weight,
            int8_scales,
            None if base.bias is None else base.bias.to(dtype),
            a.to(dtype),
            b.to(dtype),
            scale,
        )
        return result.view(*x.shape[:-1], len(weight))
