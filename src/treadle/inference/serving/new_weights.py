"""Taking new weights from a run that trains through this server, as `treadle serve --accept-weights` does."""

import gc
import secrets
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import load_file

from treadle.errors import InputError
from treadle.inference.generation import Generator
from treadle.inference.serving.models import Model, load_models
from treadle.inference.serving.worker import Worker
from treadle.model.loading.adapter_files import CONFIG, WEIGHTS, adapter_keys, stored_metadata
from treadle.recipe.parsing import read_mapping


class NewWeights:
    """Replaces the weights of a server's only model. Its methods must run on the worker's thread."""

    def __init__(self, first: Generator, worker: Worker, models: dict[str, Model]) -> None:
        """`first` is the model that the server began with, and `models` is changed in place."""
        self._first, self._worker, self._models = first, worker, models
        self._adapter: tuple | None = None  # describes the adapter that is loaded, if a run sent one

    def take(self, folder: Path) -> str:
        """Load the model or adapter in a folder, and return a name for this version of the weights."""
        if not folder.is_absolute() or not folder.is_dir():
            raise InputError(f"The server sees no folder {folder}. Put the run's output on storage that both share.")
        adapter = _description(folder)
        if not (adapter and adapter == self._adapter and self._overwrite_adapter(folder)):
            found = self._first.for_other_weights(folder)
            try:
                self._load(found)
            except Exception:
                self._load(self._first)
                raise
            self._adapter = adapter
        ((name, model),) = self._models.items()
        self._models[name] = replace(model, version=(version := secrets.token_hex(8)))
        return version

    def _overwrite_adapter(self, folder: Path) -> bool:
        """Copy an adapter's matrices over the loaded ones, which keeps any CUDA graphs. Return whether it could."""
        model, stored = self._worker.engine.served.wrapped.model, load_file(folder / WEIGHTS)
        key_of = adapter_keys(model)
        own = {key_of(name): each for name, each in model.named_parameters() if ".lora_" in name}
        if {key: each.shape for key, each in own.items()} != {key: each.shape for key, each in stored.items()}:
            return False  # It holds whole modules or rows of the embeddings too, which loading merges.
        with torch.no_grad():
            for key, parameter in own.items():
                parameter.copy_(stored[key])
        self._worker.engine.after_new_weights()
        return True

    def _load(self, generator: Generator) -> None:
        self._adapter = None
        self._worker.set_engine(None)  # The new weights need the memory of the old.
        gc.collect()
        torch.cuda.empty_cache()
        engine, models = load_models({next(iter(self._models)): generator}, will_change=True)
        self._worker.set_engine(engine)
        self._models.update(models)


def _description(folder: Path) -> tuple | None:
    """Return all that two versions of an adapter must have in common, or None if the folder holds a whole model."""
    if not (folder / CONFIG).is_file() or not (folder / WEIGHTS).is_file():
        return None
    metadata = stored_metadata(str(folder))
    return (
        read_mapping(folder / CONFIG),
        metadata.base_fingerprint,
        metadata.config,
        metadata.vocab_size,
        metadata.chat_format,
    )
