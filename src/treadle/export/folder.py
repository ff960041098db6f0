"""Writing Hugging Face model folders and PEFT adapter folders, a few tensors at a time."""

import copy
import hashlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import GenerationConfig
from transformers.dynamic_module_utils import custom_object_save

from treadle.checkpoint import users_files
from treadle.checkpoint.metadata import BUFFERS, ModelMetadata
from treadle.data.chat.chat_format import ChatFormat
from treadle.distributed.ranks import Ranks
from treadle.export import bitnet
from treadle.export.card import CARD, model_card
from treadle.export.older_readers import add_older_names
from treadle.export.weight_files import WeightFiles, narrowed
from treadle.files import draft_of, new_draft, publish, write_text, writing
from treadle.model.architecture import has_score_head
from treadle.model.loading.adapter_files import WEIGHTS, adapter_tensors, model_file
from treadle.model.loading.ternary_layout import TernaryLayout
from treadle.model.loading.weights import LATENT, find_blocks

PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
TOKENIZER_FILES = ("tokenizer.model", "tekken.json")


@dataclass(frozen=True)
class ModelWriter:
    """Saves a model or an adapter as a folder that transformers or PEFT can load, even if it is sharded."""

    model: Any
    chat_format: ChatFormat
    adapter_config: Any | None
    metadata: ModelMetadata
    # This is the size of one rank's share of the weights. A file is gathered in memory, so its size is kept near that.
    shard_bytes: int
    dtype: torch.dtype = torch.float32
    with_latent: bool = True  # whether to write a ternary model's latent weights too, so that training can go on
    frozen: Mapping[str, Tensor] = field(default_factory=dict)  # weights that do not train, such as a vision tower's
    files: Mapping[str, bytes] = field(default_factory=dict)  # files that are copied from the base model

    def describe(self, folder: Path, step: int | None) -> None:
        """Write everything but the weights: the config, generation config, tokenizer and treadle's metadata."""
        config, is_scorer = None, has_score_head(self.model.config)
        if self.adapter_config:
            self.adapter_config.save_pretrained(str(folder))
        else:
            config = copy.deepcopy(self.model.config)
            config.architectures, config.dtype = [type(self.model).__name__.removeprefix("FSDP")], self.dtype
            if is_scorer:  # transformers scores the last token that is not padding, as training did.
                config.pad_token_id = config.get_text_config().pad_token_id = self.chat_format.tokenizer.pad_token_id
            if (layout := TernaryLayout.of(config)) and not bitnet.unsupported_reason(self.model, layout):
                bitnet.describe(config, layout)
            if self.model.is_remote_code():
                custom_object_save(self.model, folder, config=config)
            config.save_pretrained(folder)
        if not is_scorer:
            # `save_pretrained` is avoided here, because it refuses harmless settings that published models have.
            self._generation_config().to_json_file(folder / "generation_config.json")
        for name, contents in self.files.items():
            (folder / name).write_bytes(contents)
        with self.chat_format.portable_tokenizer() as tokenizer:
            tokenizer.save_pretrained(folder)
        add_older_names(folder, config)
        replace(self.metadata, step=step).write(folder)

    def describe_checkpoint(self, folder: Path, step: int) -> None:
        """Write what a checkpoint needs beside its shards: the files of `describe`, buffers and frozen weights."""
        self.describe(folder, step)
        if not self.adapter_config and (buffers := self._buffers()):
            save_file(buffers, folder / BUFFERS)

    def save(self, folder: Path, step: int | None, full_tensor: Callable[[str], Tensor], ranks: Ranks) -> None:
        """Write the whole folder, replacing any earlier one atomically but keeping the user's files in it.

        `full_tensor` returns a parameter by its name. It may be a collective operation, so every rank must call `save`,
        although only rank 0 keeps the tensors and writes them.
        """
        metadata = replace(self.metadata, step=step)

        def write() -> None:
            with writing(folder):
                new_draft(folder)
                draft = draft_of(folder)
                self.describe(draft, step)
                if metadata.recipe:
                    write_text(draft / CARD, model_card(metadata, bool(self.adapter_config)))
                (self._write_adapter if self.adapter_config else self._write_model)(draft, groups)
                checksums = users_files.record(draft, with_weights=metadata.exported)
                files = list(checksums) if metadata.exported else []
                replace(metadata, files=files, checksums=checksums).write(draft)
                if folder.exists():
                    users_files.carry_over(added_or_edited(folder, draft), draft)
                publish(folder)

        groups = ({name: full_tensor(name) for name in names} for names in self._names_by_block())

        def take_part() -> None:
            try:
                if ranks.is_main:
                    write()
            finally:
                for _ in groups:  # Gather the rest even after a failure, or the other ranks would wait forever.
                    pass

        ranks.each(take_part)

    def _names_by_block(self) -> list[list[str]]:
        """Return the names of the parameters to save, grouped by transformer block.

        transformers may need all of a block's tensors at once to convert them back to their published layout.
        """
        block_of = {p: number for number, block in enumerate(find_blocks(self.model)) for p in block.parameters()}
        groups: dict[int | str, list[str]] = {}
        for name, parameter in self.model.named_parameters():
            if parameter.requires_grad or not (self.adapter_config or name in self.frozen):
                groups.setdefault(block_of.get(parameter, name.rpartition(".")[0]), []).append(name)
        return list(groups.values())

    def _write_adapter(self, folder: Path, groups: Iterator[dict[str, Tensor]]) -> None:
        tensors = {name: tensor for group in groups for name, tensor in group.items()}
        whole_modules = getattr(self.adapter_config, "modules_to_save", None)
        save_file(adapter_tensors(self.model, tensors, whole_modules), folder / WEIGHTS, {"format": "pt"})

    def _write_model(self, folder: Path, groups: Iterator[dict[str, Tensor]]) -> None:
        forms = [
            (WeightFiles(self.model, folder, self.shard_bytes, name), form) for name, form in self._forms().items()
        ]
        for group in chain([self._buffers()], groups):
            for files, form in forms:
                files.add(form(group))
        for files, _ in forms:
            files.close()

    def _forms(self) -> dict[str | None, Callable[[dict[str, Tensor]], dict[str, Tensor]]]:
        """Return a function that converts the tensors for each variant of the weights that is to be written.

        The keys are transformers' variant names. The variant None is the one that `from_pretrained` opens by default.
        """
        layout = TernaryLayout.of(self.model.config)
        if not layout:
            return {None: self._narrowed}
        forms: dict[str | None, Callable] = {LATENT: self._narrowed} if self.with_latent else {}
        if not bitnet.unsupported_reason(self.model, layout):
            pack = bitnet.packer(self.model, layout)
            forms[None] = lambda tensors: self._narrowed(pack(tensors))
        return forms

    def _narrowed(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return {
            name: narrowed(name, tensor, self.dtype) if tensor.dtype == torch.float32 else tensor
            for name, tensor in tensors.items()
        }

    def _buffers(self) -> dict[str, Tensor]:
        """Return the tensors that no backend shards: the persistent buffers, and the frozen weights."""
        return dict(self.frozen) | {
            f"{prefix}.{name}".lstrip("."): buffer.detach().to("cpu", copy=True)
            for prefix, module in self.model.named_modules()
            for name, buffer in module.named_buffers(recurse=False)
            if name not in module._non_persistent_buffers_set
        }

    def _generation_config(self) -> Any:
        config = copy.deepcopy(getattr(self.model, "generation_config", None)) or GenerationConfig()
        stops = self.chat_format.stop_ids(self.model, self.metadata.chats_with(self.chat_format.tokenizer))
        config.eos_token_id = stops[0] if len(stops) == 1 else stops or None
        config._from_model_config = False
        return config


def companion_files(base: str | None, tokenizer: Any) -> dict[str, bytes]:
    """Return the files that other programs expect beside a model but that transformers would not write.

    These are a processor's settings, and the tokenizer in its original format, such as `tokenizer.model`.
    """
    places = dict.fromkeys(PROCESSOR_FILES, base) | dict.fromkeys(TOKENIZER_FILES, tokenizer.name_or_path)
    return {name: file.read_bytes() for name, path in places.items() if path and (file := model_file(path, name))}


def added_or_edited(folder: Path, successor: Path) -> list[Path]:
    """Return the files in a model folder that the user has added or edited.

    If the folder has no record of what treadle wrote, that is guessed from `successor`, the folder that replaces it.
    """
    metadata = ModelMetadata.read(folder)
    written = dict(metadata.checksums or dict.fromkeys(metadata.files) or users_files.guess_written(folder, successor))
    # Format version 1 has no checksums, but its model card can be rebuilt from the metadata.
    if not metadata.checksums and metadata.recipe:
        card = model_card(metadata, (folder / WEIGHTS).exists())
        written[CARD] = hashlib.sha256(card.encode()).hexdigest()
    return users_files.users_files(folder, written)
