"""Resolving `lora.targets` to the linear layers and stacked experts that PEFT adapts."""

import difflib
from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn

from treadle.errors import InputError
from treadle.model.architecture import SCORE, backbone, non_text_parts, text_modules
from treadle.model.loading.adapter_files import unreadable_layers
from treadle.model.loading.ternary_layout import linear_layers, widths
from treadle.model.loading.weights import is_mamba_mixer, kind_of, matching
from treadle.model.vision.parts import projectors, vision_towers

ALL = "all-linear"
FUSED = {"gate_up_proj": [{"gate_proj", "up_proj"}, {"w1", "w3"}], "down_proj": [{"w2"}]}
"""For each stacked weight of a mixture of experts, the names of the separate layers that transformers fuses into it."""


def names_targets(targets: list[str]) -> bool:
    """Return whether `targets` names particular layers, as opposed to all linear layers."""
    return targets not in ([], [ALL])


def peft_targets(model: Any, targets: list[str], with_tower: bool = False) -> dict[str, Any]:
    """Return `LoraConfig`'s `target_modules` and `target_parameters`. Raise InputError for a target that matches
    nothing, which PEFT would silently ignore."""
    if not names_targets(targets):
        if not any(map(is_mamba_mixer, model.modules())):
            return {"target_modules": ALL}
        # PEFT refuses to adapt a Mamba mixer's `out_proj`.
        names = {name.rpartition(".")[2] for name in linear_layers(backbone(model))} - {"out_proj"}
        return {"target_modules": sorted(filter(str.isidentifier, names))}
    barred = [*unadaptable_modules(model, with_tower), SCORE]  # A score head trains in full.
    modules = {name: module for name, module in _reachable(model, with_tower).items() if name not in barred}
    stacks = [
        f"{name}.{key}"
        for name, module in modules.items()
        for key, parameter in module.named_parameters(recurse=False)
        if parameter.ndim == 3 and "experts" in name
    ]
    parameters = set()
    for target in targets:
        place, dot, last = target.rpartition(".")
        groups = [(fused, apart) for fused, each in FUSED.items() for apart in each if last in apart]
        fused, apart = groups[0] if groups else (last, {last})
        missing = sorted(name for name in (place + dot + other for other in apart) if name not in targets)
        own, joined = matching(stacks, target), matching(stacks, place + dot + fused)
        parameters |= {target} if own else {place + dot + fused} if joined and not missing else set()
        if own or (joined and not missing) or matching(modules, target):
            continue
        if joined:
            raise InputError(f"lora.targets: the experts' {target} is one matrix with {missing[0]}. Name both.")
        if matching(dict(model.named_modules()), target):
            raise InputError(f"lora.targets: {target} is no linear layer of the language model that PEFT can adapt.")
        known = {name.rpartition(".")[2] for name in stacks}
        known |= {name.rpartition(".")[2] for name in linear_layers(model) if name in modules}
        nearest = difflib.get_close_matches(target, sorted(known), len(known), 0)
        raise InputError(f"lora.targets: the model has no {target}. Its linear layers are {', '.join(nearest)}.")
    return {"target_modules": targets, "target_parameters": sorted(parameters) or None}


def unadaptable_modules(model: Any, with_tower: bool = False) -> list[str]:
    """Return the names of the modules that must get no adapter: the parts that do not process text, linear layers that
    do more than multiply (such as Llama 4's router), and layers whose adapters PEFT could not load again.

    `with_tower` lets a vision tower have adapters, but not its projector.
    """
    verdicts: dict[type, bool] = {}
    for layer in linear_layers(model).values():
        if type(layer) not in verdicts:
            verdicts[type(layer)] = _is_plain(layer)
    odd = [name for name, layer in linear_layers(model).items() if not verdicts[type(layer)]]
    reachable = _reachable(model, with_tower)
    apart = [
        *(name for name in non_text_parts(model) if name not in reachable),
        *(projectors(model) if with_tower else ()),
    ]
    return [*dict.fromkeys(apart), *odd, *sorted(reachable.keys() & unreadable_layers(model))]


def _reachable(model: Any, with_tower: bool) -> dict[str, nn.Module]:
    """Return the modules of the language model by name, and on request those of the vision tower."""
    parts = vision_towers(model) if with_tower else {}
    return text_modules(model) | {
        key: each for name, part in parts.items() for key, each in part.named_modules(prefix=name)
    }


def adapted_kinds(model: nn.Module) -> Counter[str]:
    """Count the layers that have an adapter, by the last two parts of their names, such as `self_attn.q_proj`."""
    kinds: Counter[str] = Counter()
    for name, module in model.named_modules():
        if hasattr(module, "lora_A"):
            whole = ".".join(filter(None, [name.replace(".base_layer", ""), getattr(module, "parameter_name", None)]))
            kinds[".".join(kind_of(whole).replace(".*", "").split(".")[-2:])] += 1
    return kinds


def _is_plain(layer: Any) -> bool:
    """Return whether a linear layer of transformers returns one tensor of the usual shape. Other layers are assumed
    to."""
    if type(layer) is nn.Linear or not type(layer).__module__.startswith("transformers"):
        return True
    inputs, outputs = widths(layer)
    blanks = {name: torch.empty(each.shape, device="meta") for name, each in layer.named_parameters()}
    try:
        result = torch.func.functional_call(layer, blanks, torch.empty(2, inputs, device="meta"))
    except Exception:  # any architecture, so any failure
        return False
    return isinstance(result, Tensor) and result.shape == (2, outputs)
