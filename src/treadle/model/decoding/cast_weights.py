"""Casting the weights that train to the compute type once for a round of sampling, and not again for every token."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from treadle.model.experts import STACKS, is_experts
from treadle.model.heads.chunked_loss import Head


class CastWeights:
    """Copies of a model's fp32 matrices in the compute type. They keep their addresses until they are freed."""

    def __init__(self, model: nn.Module, dtype: torch.dtype) -> None:
        self._model, self._dtype = model, dtype
        self._copies: dict[tuple[nn.Module, str], nn.Parameter] = {}

    @property
    def nbytes(self) -> int:
        return sum(copy.nbytes for copy in self._copies.values())

    def free(self) -> None:
        self._copies = {}

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """Bring the copies up to date, and let them stand in for the weights during the `with` block."""
        originals = {(module, name): module.get_parameter(name) for module, name in self._places()}
        if originals.keys() != self._copies.keys():
            blanks = (torch.empty_like(each, dtype=self._dtype) for each in originals.values())
            self._copies = {place: nn.Parameter(blank, False) for place, blank in zip(originals, blanks, strict=True)}
        if originals:
            torch._foreach_copy_(list(self._copies.values()), [each.detach() for each in originals.values()])
        try:
            _put(self._copies)
            yield
        finally:
            _put(originals)

    def _places(self) -> Iterator[tuple[nn.Module, str]]:
        """Yield each weight that autocast would cast, as its module and its name. Some routers stay in fp32."""
        for path, module in self._model.named_modules() if self._dtype != torch.float32 else ():
            is_linear = type(module) in (nn.Linear, Conv1D, Head) and not {"gate", "router"} & set(path.split("."))
            names = ("weight",) if is_linear else STACKS if is_experts(module) else ()
            for name, parameter in module.named_parameters(recurse=False):
                if name in names and parameter.dtype is torch.float32:
                    yield module, name


def _put(parameters: dict[tuple[nn.Module, str], nn.Parameter]) -> None:
    for (module, name), parameter in parameters.items():
        module._parameters[name] = parameter
