"""Finding the vision tower and the projector of a model, and keeping frozen ones away from the backend."""

import inspect
import re
from typing import Any

from torch import nn

from treadle.model.architecture import non_text_parts, towers

_NOT_FOR_SEEING = re.compile("audio|vqmodel|generation_")  # Janus also has parts that draw pictures.


def vision_parts(model: Any) -> dict[str, nn.Module]:
    """Return the outermost modules through which a picture passes before it reaches the language model."""
    return {name: part for name, part in non_text_parts(model).items() if not _NOT_FOR_SEEING.search(name)}


def vision_towers(model: Any) -> dict[str, nn.Module]:
    """Return the vision parts that are models of their own, which leaves out a projector beside them."""
    parts = vision_parts(model)
    return {name: tower for name, tower in towers(model).items() if name in parts}


def projectors(model: Any) -> dict[str, nn.Module]:
    """Return the modules that map the tower's outputs to the language model's width. Qwen's are within its tower."""
    encoders = vision_towers(model)
    found = {name: part for name, part in vision_parts(model).items() if name not in encoders}
    for name, tower in encoders.items():
        for key, child in tower.named_children():
            if "merger" in key and isinstance(child, nn.ModuleList):
                found |= {f"{name}.{key}.{number}": each for number, each in enumerate(child)}
            elif "merger" in key:
                found[f"{name}.{key}"] = child
    return found


def frozen_parts(model: Any, train_vision: str) -> dict[str, nn.Module]:
    """Return the outermost vision modules that do not train under this value of `model.train_vision`."""
    if train_vision != "projector":
        return {} if train_vision == "all" else vision_parts(model)
    trained, frozen = projectors(model), dict[str, nn.Module]()
    for name, part in vision_parts(model).items():
        if any(other.startswith(f"{name}.") for other in trained):
            frozen |= {f"{name}.{key}": child for key, child in part.named_children() if "merger" not in key}
        elif name not in trained:
            frozen[name] = part
    return frozen


def only_in_windows(text_config: Any) -> bool:
    """Return whether a picture's tokens see each other only in the layers with a sliding window, as in Gemma 4."""
    return getattr(text_config, "use_bidirectional_attention", None) == "vision"


def attends_both_ways(model: Any) -> bool:
    """Return whether the tokens of a picture see each other, as in Gemma 3, and not only those before them."""
    takes_types = "token_type_ids" in inspect.signature(model.base_model.forward).parameters
    return takes_types or only_in_windows(model.config.get_text_config())


def finds_pictures_by_markers(model: Any) -> bool:
    """Return whether a picture's positions depend on the tokens that the chat template writes around it."""
    positions = getattr(model.base_model, "get_rope_index", None) or getattr(model, "get_rope_index", None)
    return positions is not None and "mm_token_type_ids" not in inspect.signature(positions).parameters


def unregister(model: nn.Module, name: str) -> None:
    """Make a submodule a plain attribute of its parent, in eval mode.

    The model's own code can still call it, but no backend sees it. So it is never sharded, and a rank may run it or
    not, whatever the other ranks do.
    """
    place, _, key = name.rpartition(".")
    parent = model.get_submodule(place)
    vars(parent)[key] = parent.get_submodule(key).eval()
    del parent._modules[key]
