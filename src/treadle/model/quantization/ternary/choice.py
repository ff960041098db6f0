"""Deciding which layers of a model can be ternary, and reporting those that stay in float."""

import logging
import re
from collections import defaultdict
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from treadle.errors import InputError
from treadle.model.architecture import text_modules
from treadle.model.loading.ternary_layout import TernaryLayout, linear_layers
from treadle.model.loading.weights import build_empty, hidden_matrices, is_mamba_mixer, kind_of, matching
from treadle.model.self_check import fast_path
from treadle.recipe.schema import Ternary

log = logging.getLogger(__name__)

KEYS_AND_QUERIES = ("k_proj", "q_proj", "qkv_proj", "query_key_value", "c_attn", "Wqkv")  # The last four hold both.
TERNARY_BITS, KEPT_BITS, FLOAT_BITS = 2.06, 8.5, 16  # for a weight in GGUF's TQ2_0, Q8_0 and F16
MOST_GROWTH = 0.15  # `ternary.keep_float=auto` makes a GGUF file no larger than by this share.


def choose_layout(
    config: Any, settings: Ternary, precision: str, trust_remote_code: bool, report: bool = False
) -> TernaryLayout:
    """Decide which layers become ternary, from the configuration alone. With `report`, log those that stay float."""
    model = build_empty(config, trust_remote_code)
    head, layers = model.get_output_embeddings(), linear_layers(model)
    idle = fast_path.uncalled_linear_kinds(config, trust_remote_code)
    idle |= {kind_of(name) for name in layers.keys() - text_modules(model).keys()}
    reasons = {name: _unsupported_reason(model, name, idle) for name, layer in layers.items() if layer is not head}
    if all(reasons.values()):
        example = next((f": {name} {reason}" for name, reason in reasons.items()), "")
        raise InputError(f"No layer of this {config.model_type} model can be ternary{example}. Use ternary=null.")
    if settings.head and type(head) is not nn.Linear:
        raise InputError("ternary.head=true needs a head that is a plain linear layer. Use ternary.head=false.")
    spared = _spared_layers(config, settings, [name for name, reason in reasons.items() if not reason])
    kept = [
        name
        for name, layer in layers.items()
        if (not settings.head if layer is head else reasons[name] or name in spared)
    ]
    if report:
        _report_float_layers(model, reasons, spared)
    tied = head.weight is model.get_input_embeddings().weight
    has_scales = settings.scale == "row" or settings.calibration_tokens or has_trained_scales(config)
    return TernaryLayout(
        settings.norm, settings.head, kept, precision, tied, scale=settings.scale if has_scales else None
    )


def _report_float_layers(model: Any, reasons: dict[str, str | None], spared: set[str]) -> None:
    """Log the matrices that can't be ternary, by their reasons, and then the `spared` layers, which could be."""
    layers = linear_layers(model)
    kinds = defaultdict(set)
    for name, reason in reasons.items():
        if reason:
            kinds[reason].add(kind_of(name))
    for name in hidden_matrices(model):
        if name.removesuffix(".weight") not in layers:
            kinds["is not a linear layer"].add(kind_of(name))
    for reason in sorted(kinds):
        log.warning("Left in float, as each %s: %s.", reason, ", ".join(sorted(kinds[reason])))
    if spared:
        sizes = {name: layers[name].weight.numel() for name, reason in reasons.items() if not reason}
        share = sum(sizes[name] for name in spared) / sum(sizes.values())
        log.info(
            "Kept in float, and in 8 bits in GGUF: %s. They are %.0f%% of the blocks' weights, which then average %.1f "
            "bits. ternary.keep_float=[] makes them ternary too.",
            *(", ".join(sorted({_last_name(name) for name in spared})), 100 * share),
            TERNARY_BITS + share * (KEPT_BITS - TERNARY_BITS),
        )


def sensitive_layers(config: Any, trust_remote_code: bool) -> list[str]:
    """Return the last names of the layers that `ternary.keep_float=auto` keeps in a pretrained model.

    Attention's softmax magnifies errors in the queries and keys. Keys come first, as they are often the smaller.
    """
    model = build_empty(config, trust_remote_code)
    of_text = text_modules(model)
    layers = {name: layer for name, layer in linear_layers(model).items() if name in of_text}
    if stored := TernaryLayout.of(config):
        found = {kind: set(matching(layers, kind)) for kind in KEYS_AND_QUERIES}
        return [kind for kind, names in found.items() if names and names.issubset(stored.float_layers)]
    ternary = sum(each.weight.numel() for each in layers.values() if each is not model.get_output_embeddings())
    room = MOST_GROWTH * (TERNARY_BITS * ternary + FLOAT_BITS * (model.num_parameters() - ternary))
    chosen = []
    for kind in KEYS_AND_QUERIES:
        growth = (KEPT_BITS - TERNARY_BITS) * sum(layers[name].weight.numel() for name in matching(layers, kind))
        if 0 < growth <= room:
            room -= growth
            chosen.append(kind)
    return chosen


def _spared_layers(config: Any, settings: Ternary, possible: list[str]) -> set[str]:
    """Return those of the `possible` layers that `ternary.keep_float` names, or that a ternary model has in float."""
    spared: set[str] = set()
    for target in settings.keep_float:
        if not (found := matching(possible, target)):
            names = ", ".join(dict.fromkeys(map(_last_name, possible)))
            raise InputError(f"ternary.keep_float: no layer that could be ternary is named {target}. They are {names}.")
        spared.update(found)
    if stored := TernaryLayout.of(config):
        if lost := spared.difference(stored.float_layers):
            raise InputError(f"ternary.keep_float: {min(lost)} is ternary already. Leave the key out.")
        return set(possible).intersection(stored.float_layers)
    if len(spared) == len(possible):
        raise InputError("ternary.keep_float leaves no layer to be ternary. Name fewer, or use ternary=null.")
    return spared


def _last_name(layer: str) -> str:
    return layer.rpartition(".")[2]


def has_trained_scales(config: Any) -> bool:
    """Return whether the configuration is of a ternary model whose scales are parameters."""
    return bool((layout := TernaryLayout.of(config)) and layout.scale)


def _unsupported_reason(model: nn.Module, name: str, idle: set[str]) -> str | None:
    parent, _, own_name = name.rpartition(".")
    if type(model.get_submodule(name)) not in (nn.Linear, Conv1D):
        return "has a forward pass of its own"
    if kind_of(name) in idle or (is_mamba_mixer(model.get_submodule(parent)) and own_name != "in_proj"):
        return "is not run as a layer on text"
    if re.search(r"\.(gate|router|shared_expert_gate)(\.|$)", name):
        return "routes tokens to experts"
    return None
