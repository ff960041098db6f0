"""Copying a model without copying its weights, so that several adapters can run on one base."""

import copy
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn


@contextmanager
def sharing_copy(base: nn.Module, stored_names: Collection[str]) -> Iterator[Any]:
    """Yield a copy of `base` on which to put an adapter. Afterwards, its unchanged parameters are those of `base`.

    `stored_names` are the names of the adapter's tensors. Loading them writes in place, so the modules that they name
    get weights of their own. Within the block, any other parameter may be given new data, but must not be written to.
    """
    stored = [f".{name}" for name in stored_names if ".lora_" not in name]
    written = {
        parameter
        for name, module in base.named_modules()
        if any(f".{name}." in each for each in stored)
        for parameter in module.parameters(recurse=False)
    }
    copies: dict[int, Any] = {}
    originals: dict[Tensor, nn.Parameter] = {}
    for parameter in base.parameters():
        if state := getattr(parameter, "quant_state", None):  # No adapter changes a 4-bit weight.
            copies |= {id(parameter): parameter, id(state): state}
        else:
            data = parameter.data.clone() if parameter in written else parameter.data
            copies[id(parameter)] = stand_in = nn.Parameter(data, requires_grad=False)
            originals[stand_in] = parameter
    yield (model := copy.deepcopy(base, copies))
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if parameter in originals and _is_same(parameter, originals[parameter]):
                setattr(module, name, originals[parameter])


def _is_same(first: Tensor, second: Tensor) -> bool:
    is_alike = (first.shape, first.dtype) == (second.shape, second.dtype)
    return is_alike and (first.data_ptr() == second.data_ptr() or first.equal(second))
