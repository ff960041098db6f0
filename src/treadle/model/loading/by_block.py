"""Loading a pretrained model one block at a time, so that no rank ever holds it whole."""

import mmap
import tempfile
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import GenerationConfig

from treadle import hardware
from treadle.model.architecture import output_head
from treadle.model.loading.config import with_vocabulary
from treadle.model.loading.weights import build_empty, find_blocks, load_pretrained, modules_outside, subclass_with_hook

# A model that takes less than this share of the free host memory in fp32 is loaded whole, which is quicker.
WHOLE_MODEL_SHARE = 0.25


class BlockLoader:
    """A loader whose `model` has placeholders for weights until `fill` is called on each of its blocks.

    Each block is read by `from_pretrained` on a copy of the architecture that lacks the other blocks. That keeps all of
    transformers' renaming and converting, such as the stacking of experts, and reads only the tensors needed.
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
        self._ends = [self._names[module] for module in (model.get_input_embeddings(), output_head(model))]
        # Placeholders are on the CPU, so that PEFT makes real adapters beside them, but each stores only one value.
        placeholders: dict[nn.Parameter, nn.Parameter] = {}
        for module in self._names:
            for name, parameter in list(module.named_parameters(recurse=False)):
                blank = nn.Parameter(torch.zeros((), dtype=dtype).expand(parameter.shape), parameter.requires_grad)
                setattr(module, name, placeholders.setdefault(parameter, blank))

    def fill(self, modules: Sequence[nn.Module]) -> None:
        """Load the weights of `modules`, which are either those of one block or all those outside the blocks. The
        outermost module must come last."""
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

        return load_pretrained(
            *self._arguments, self._vocab_size if keeps_ends else None, subclass_with_hook(self._class, drop)
        )


def is_large(config: Any, trust_remote_code: bool) -> bool:
    """Return whether the model takes so much of the free host memory that it should be loaded block by block."""
    size = 4 * build_empty(config, trust_remote_code).num_parameters()
    return size > WHOLE_MODEL_SHARE * hardware.available_host_memory()


def load_by_block(loader: BlockLoader, put_away: Callable[[list[nn.Module]], None]) -> Any:
    """Load the loader's whole model and return it. `put_away` is called on the modules of each block before the next
    block is read, and finally on the modules outside the blocks."""
    blocks = find_blocks(loader.model)
    for unit in (*blocks, loader.model):
        loader.fill(modules := list(modules_outside(unit, blocks)))
        put_away(modules)
    return loader.model


def keep_on_disk(folder: Path, modules: list[nn.Module]) -> None:
    """Move the modules' weights to a memory-mapped temporary file in `folder`. The file has no name, so it vanishes
    with the weights, and the operating system keeps as much of it in memory as there is room for."""
    parameters = list(dict.fromkeys(each for module in modules for each in module.parameters(recurse=False)))
    if not (sizes := [parameter.numel() for parameter in parameters]):
        return
    with tempfile.TemporaryFile(dir=folder) as file:
        for parameter in parameters:  # On a full disk a write raises, but writing to a mapping would crash.
            file.write(parameter.detach().float().contiguous().numpy().data)
        file.flush()
        stored = torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.float32)
    for parameter, values in zip(parameters, stored.split(sizes), strict=True):
        parameter.data = values.view(parameter.shape)
