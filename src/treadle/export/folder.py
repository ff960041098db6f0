"""Hugging Face model folders and PEFT adapter folders, written a few tensors at a time."""

import copy
import json
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor
from transformers import GenerationConfig
from transformers.core_model_loading import revert_weight_conversion
from transformers.dynamic_module_utils import custom_object_save

from treadle.errors import InputError
from treadle.files import draft_of, new_draft, publish, write_text, writing
from treadle.model.weights import find_blocks
from treadle.ranks import Ranks

NOTES = "treadle.json"
BUFFERS = "buffers.safetensors"
FILE_BYTES = 256 << 20, 2 << 30  # the least and the most


@dataclass(frozen=True)
class Notes:
    """What treadle knows of a model that its other files don't say."""

    format_version: int = 1
    step: int | None = None
    seq_len: int | None = None
    chat: bool | None = None  # false if it was trained on plain text alone
    config: dict[str, Any] = field(default_factory=dict)  # changes to an adapter's base
    vocab_size: int | None = None  # of an adapter that brings embeddings for new tokens

    @classmethod
    def read(cls, folder: Path) -> "Notes":
        if not (folder / NOTES).is_file():
            return cls()
        try:
            values = json.loads((folder / NOTES).read_bytes())
            if values["format_version"] != cls.format_version:
                raise InputError(f"{folder} was written by a newer treadle. Upgrade treadle.")
            return cls(**values)
        except (ValueError, KeyError, TypeError):
            raise InputError(f"{folder / NOTES} is damaged. Restore it, or delete it.") from None


@dataclass(frozen=True)
class ModelWriter:
    model: Any
    tokenizer: Any
    adapter_config: Any | None
    stop_tokens: list[str]
    notes: Notes
    shard_bytes: int  # what one rank holds of the weights; a file is gathered in memory, so it is kept near that

    def describe(self, folder: Path, step: int) -> None:
        """Everything but the weights."""
        if self.adapter_config:
            self.adapter_config.save_pretrained(str(folder))
        else:
            config = copy.deepcopy(self.model.config)
            config.architectures, config.dtype = [type(self.model).__name__.removeprefix("FSDP")], "float32"
            if self.model.is_remote_code():
                custom_object_save(self.model, folder, config=config)
            config.save_pretrained(folder)
        # Not `save_pretrained`, which refuses harmless settings that published models have.
        self._generation_config().to_json_file(folder / "generation_config.json")
        self.tokenizer.save_pretrained(folder)
        write_text(folder / NOTES, json.dumps(asdict(self.notes) | {"step": step}, indent=2))

    def describe_checkpoint(self, folder: Path, step: int) -> None:
        self.describe(folder, step)
        if not self.adapter_config and (buffers := self._buffers()):
            save_file(buffers, folder / BUFFERS)

    def save(self, folder: Path, step: int, whole: Callable[[str], Tensor], ranks: Ranks) -> None:
        """Every rank calls this, since `whole` may be a collective. Only rank 0 keeps what it returns."""

        def write() -> None:
            with writing(folder):
                new_draft(folder)
                self.describe(draft_of(folder), step)
                (self._write_adapter if self.adapter_config else self._write_model)(draft_of(folder), groups)
                publish(folder)

        groups = ({name: whole(name) for name in names} for names in self._names_by_block())

        def take_part() -> None:
            try:
                if ranks.leads:
                    write()
            finally:
                for _ in groups:  # even after a failure, or the others would wait
                    pass

        ranks.each(take_part)

    def _names_by_block(self) -> list[list[str]]:
        """A block stays in one file, as transformers may need all of it to restore the published layout."""
        block_of = {p: number for number, block in enumerate(find_blocks(self.model)) for p in block.parameters()}
        groups: dict[int | str, list[str]] = {}
        for name, parameter in self.model.named_parameters():
            if parameter.requires_grad or not self.adapter_config:
                groups.setdefault(block_of.get(parameter, name), []).append(name)
        return list(groups.values())

    def _write_adapter(self, folder: Path, groups: Iterator[dict[str, Tensor]]) -> None:
        tensors = {adapter_key(name): tensor for group in groups for name, tensor in group.items()}
        save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})

    def _write_model(self, folder: Path, groups: Iterator[dict[str, Tensor]]) -> None:
        files: list[list[str]] = []
        total_bytes = 0
        for tensors in _merged(self._buffers(), groups, min(max(self.shard_bytes, FILE_BYTES[0]), FILE_BYTES[1])):
            tensors = {name: t.contiguous() for name, t in revert_weight_conversion(self.model, tensors).items()}
            save_file(tensors, folder / f"{len(files) + 1}.part", {"format": "pt"})
            files.append(list(tensors))
            total_bytes += sum(tensor.nbytes for tensor in tensors.values())
            tensors.clear()
        weight_map: dict[str, str] = {}
        for number, names in enumerate(files, 1):
            file = f"model-{number:05d}-of-{len(files):05d}.safetensors" if len(files) > 1 else "model.safetensors"
            (folder / f"{number}.part").rename(folder / file)
            weight_map |= dict.fromkeys(names, file)
        if len(files) > 1:
            index = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
            write_text(folder / "model.safetensors.index.json", json.dumps(index, indent=2))

    def _buffers(self) -> dict[str, Tensor]:
        return {
            f"{prefix}.{name}".lstrip("."): buffer.detach().to("cpu", copy=True)
            for prefix, module in self.model.named_modules()
            for name, buffer in module.named_buffers(recurse=False)
            if name not in module._non_persistent_buffers_set
        }

    def _generation_config(self) -> Any:
        config = copy.deepcopy(getattr(self.model, "generation_config", None)) or GenerationConfig()
        known = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
        ids = [*map(self.tokenizer.get_added_vocab().get, self.stop_tokens), self.tokenizer.eos_token_id, *known]
        stops = [index for index in dict.fromkeys(ids) if index is not None]
        config.eos_token_id = stops[0] if len(stops) == 1 else stops or None
        config._from_model_config = False
        return config


def adapter_key(name: str) -> str:
    """The name under which PEFT stores a parameter."""
    return "base_model.model." + name.replace(".default", "")


def _merged(
    tensors: dict[str, Tensor], groups: Iterator[dict[str, Tensor]], file_bytes: int
) -> Iterator[dict[str, Tensor]]:
    """One file's tensors at a time."""
    for group in groups:
        tensors |= group
        if sum(tensor.nbytes for tensor in tensors.values()) >= file_bytes:
            yield tensors
            tensors.clear()
    if tensors:
        yield tensors
