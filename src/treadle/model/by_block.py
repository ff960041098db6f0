"""Loading a pretrained model one block at a time, so that no rank ever holds it whole."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import nn
from transformers import GenerationConfig

from treadle.model.config import with_vocabulary
from treadle.model.weights import amended, build_empty, find_blocks, load_pretrained


class BlockLoader:
    """`model` has placeholders for weights until `fill` is called on its parts.

    Each part comes through `from_pretrained` on a copy of the architecture without the other parts. That keeps all
    of transformers' renaming and converting, such as the stacking of experts, and it reads only what is asked for.
    """

    def __init__(
        self, path: str, config: Any, dtype: torch.dtype, trust_remote_code: bool, vocab_size: int | None
    ) -> None:
        self._arguments = path, config, dtype, trust_remote_code
        self._vocab_size = vocab_size
        self.model = model = build_empty(with_vocabulary(config, vocab_size), trust_remote_code)
        self._class = type(model)
        self._names = {module: name for name, module in model.named_modules()}  # before LoRA renames them
        self._blocks = [self._names[block] for block in find_blocks(model)]
        self._ends = [self._names[module] for module in (model.get_input_embeddings(), model.get_output_embeddings())]
        # On the CPU, so that PEFT makes real adapters there, but a single value each.
        placeholders: dict[nn.Parameter, nn.Parameter] = {}
        for module in self._names:
            for name, parameter in list(module.named_parameters(recurse=False)):
                blank = nn.Parameter(torch.zeros((), dtype=dtype).expand(parameter.shape), parameter.requires_grad)
                setattr(module, name, placeholders.setdefault(parameter, blank))

    def fill(self, modules: Sequence[nn.Module]) -> None:
        """`modules` are those of one block, or those outside all blocks, with the outermost last."""
        name = self._names[modules[-1]]
        source = self._load_without([other for other in self._blocks if other != name] + (self._ends if name else []))
        for module in filter(self._names.__contains__, modules):
            twin = source.get_submodule(self._names[module])
            for key, parameter in module.named_parameters(recurse=False):
                parameter.data = getattr(twin, key, parameter).data  # a float model has no `log_scale`
            for key, buffer in twin.named_buffers(recurse=False):
                setattr(module, key, buffer)
        self.model.generation_config = getattr(source, "generation_config", None) or GenerationConfig()

    def _load_without(self, dropped: Collection[str]) -> Any:
        keeps_ends = self._ends[0] not in dropped

        def drop(model: Any) -> None:
            for name in dropped:
                model.set_submodule(name, nn.Identity())
            if not keeps_ends:
                model.all_tied_weights_keys = {}

        return load_pretrained(*self._arguments, self._vocab_size if keeps_ends else None, amended(self._class, drop))
