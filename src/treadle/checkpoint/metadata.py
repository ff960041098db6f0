"""`treadle.json`, the metadata that treadle stores beside the weights in a checkpoint or a model folder."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from treadle.errors import InputError
from treadle.files import write_text

METADATA = "treadle.json"
BUFFERS = "buffers.safetensors"
NEWEST_VERSION, NEWEST_FIELDS = 4, ("head", "merged")


@dataclass(frozen=True)
class ModelMetadata:
    """The contents of `treadle.json`: facts about a model that its Hugging Face files do not record."""

    format_version: int = 3
    step: int | None = None  # the training step after which these weights were saved
    seq_len: int | None = None
    chat: bool | None = None  # false if it was trained on plain text alone
    config: dict[str, Any] = field(default_factory=dict)  # overrides for the config of an adapter's base model
    vocab_size: int | None = None  # set if an adapter has embeddings for new tokens
    exported: bool = False  # whether `treadle export` wrote the folder, and so may replace it
    files: list[str] = field(default_factory=list)  # the files that the export wrote; any others are the user's
    recipe: dict[str, Any] | None = None  # the part of the recipe that may be published
    base_fingerprint: str | None = None  # a digest of the base weights that an adapter was trained on
    # These are the checksums of the files that treadle wrote. Weights that a run saved are listed without one.
    checksums: dict[str, str | None] = field(default_factory=dict)
    # Format version 3 added the fields below.
    chat_format: dict[str, Any] = field(default_factory=dict)  # the fields of `ChatSettings`
    last_step: int | None = None  # the step at which the run ended; set only in its `final/`
    earlier_stages: list[dict[str, Any]] = field(default_factory=list)  # each with its recipe and step, oldest first
    training_set: str | None = None  # the name under which `trained_prompts` stores the digests of its prompts
    against_float: list[dict[str, Any]] = field(default_factory=list)  # a ternary model's perplexities, by text
    # Format version 4 added these fields, and is written only for a model that has one of them.
    head: dict[str, Any] | None = None  # a score head's `kind` and `labels`, and the fields that its data had
    merged: dict[str, Any] | None = None  # for an export of several adapters: their base, names, weights and steps

    @classmethod
    def read(cls, folder: Path) -> "ModelMetadata":
        """Return a folder's metadata in the current format, or the defaults if the folder has no `treadle.json`."""
        if not (folder / METADATA).is_file():
            return cls()
        try:
            values = json.loads((folder / METADATA).read_bytes())
            if values["format_version"] not in (1, 2, cls.format_version, NEWEST_VERSION):
                raise InputError(f"{folder} was written by a newer treadle. Upgrade treadle.")
            # Those versions stored the whole recipe, and no chat format of its own.
            if values["format_version"] < 3 and (recipe := values.get("recipe")):
                tokens = {key: recipe["tokenizer"].get(key) for key in ("special_tokens", "date")}
                values["chat_format"] = {"system": recipe["data"].get("system"), **tokens}
            return cls(**values | {"format_version": cls.format_version})
        except (ValueError, KeyError, TypeError):
            raise InputError(f"{folder / METADATA} is damaged. Restore it, or delete it.") from None

    def chats_with(self, tokenizer: Any) -> bool:
        """Return whether the model answers chat messages with this tokenizer, rather than only continuing text."""
        return bool(tokenizer.chat_template) and self.chat is not False

    def write(self, folder: Path) -> None:
        values = {name: value for name, value in asdict(self).items() if value or name not in NEWEST_FIELDS}
        values |= {"format_version": NEWEST_VERSION} if values.keys() & NEWEST_FIELDS else {}
        write_text(folder / METADATA, json.dumps(values, indent=2))


def has_its_weights(folder: Path) -> bool:
    """Return whether a folder has safetensors weights, including every such file that its metadata lists."""
    recorded = [folder / name for name in ModelMetadata.read(folder).checksums if name.endswith(".safetensors")]
    return all(map(Path.is_file, recorded)) and any(folder.glob("*.safetensors"))
