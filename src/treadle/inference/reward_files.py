"""Opening a reward model, which is saved whole or as a PEFT adapter."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from treadle.checkpoint.metadata import has_its_weights
from treadle.checkpoint.run_folder import RunFolder
from treadle.data.chat.tokenizer import load_tokenizer
from treadle.errors import InputError, first_line
from treadle.files import content_hash, digest
from treadle.model.architecture import auto_classifier
from treadle.model.loading import adapter_files
from treadle.model.loading.adapter_files import adapter_names, adapter_weights, base_folder, model_file
from treadle.model.loading.config import any_config
from treadle.model.loading.locating import model_folder
from treadle.model.loading.snapshots import local_folder, public_name, with_weights
from treadle.model.loading.weights import base_fingerprint, weight_file_names
from treadle.model.quantization.four_bit import preload_bitsandbytes
from treadle.recipe.schema import Model


@dataclass(frozen=True)
class RewardFiles:
    """The files of a reward model, from which its config, tokenizer and weights are read."""

    path: str  # This is a local folder, even for a model from the Hub.
    base: str | None  # The model that an adapter goes on. It is None if the folder holds a whole model.
    trust_remote_code: bool

    @classmethod
    def find(cls, name: str, settings: Model) -> "RewardFiles":
        """Locate the reward model that `name`, a folder, a run or a Hub id, refers to.

        Only those keys of `settings` are used that apply to all of a run's models: `revisions`, `cache` and
        `trust_remote_code`.
        """
        run = RunFolder(Path(name))
        folder = str(run.final) if run.is_run and has_its_weights(run.final) else model_folder(name, "rl.rewards")
        path = local_folder(folder, settings.revisions, settings.cache)
        is_whole = any(model_file(path, file) for file in weight_file_names(None))
        if is_whole or not (base := base_folder(path, settings.revisions, settings.cache)):
            return cls(path, None, settings.trust_remote_code)
        if Path(base).is_absolute() and not Path(base).exists():
            raise InputError(
                f"rl.rewards: the base of the adapter {path} is no longer at {base}. "
                f"Set base_model_name_or_path in its {adapter_files.CONFIG}."
            )
        return cls(path, base, settings.trust_remote_code)

    def config(self) -> Any:
        """Return the model's config, or raise InputError if the model is not a classifier with one label."""
        config = any_config(self.base or self.path, self.trust_remote_code)
        # An adapter's base is often a language model, and the adapter brings the head: a matrix with one row.
        if any(
            len(shape) == 2 and shape[0] == 1 for name, shape in self._adapter_shapes().items() if ".lora_" not in name
        ):
            config.num_labels = 1
        if config.num_labels != 1:
            raise InputError(
                f"rl.rewards: {public_name(self.path)} is no reward model. Name a sequence classifier with one label, "
                "as `treadle reward` and TRL's RewardTrainer save."
            )
        return config

    def tokenizer(self) -> Any:
        has_own = model_file(self.path, "tokenizer_config.json")
        return load_tokenizer(self.base if self.base and not has_own else self.path, self.trust_remote_code)

    def parameters(self) -> int:
        """Return the number of parameters, an adapter's included, without loading the weights."""
        config = self.config()
        with torch.device("meta"):
            model = auto_classifier(config).from_config(config, trust_remote_code=self.trust_remote_code)
        return model.num_parameters() + sum(map(math.prod, self._adapter_shapes().values()))

    def fingerprint(self, cache: Path) -> str:
        """Return a digest of the weights. For an adapter, it covers the adapter's config and its base model too."""
        if not self.base:
            return base_fingerprint(self.path, cache)
        files = adapter_weights(self.path), model_file(self.path, adapter_files.CONFIG)
        return digest(base_fingerprint(self.base, cache), [content_hash(file, cache) for file in files if file])

    def load(self, config: Any, dtype: torch.dtype) -> Any:
        """Load the reward model. An adapter stays unmerged, as rounding to a low precision would lose much of it."""
        shapes = self._adapter_shapes()
        try:
            model, report = auto_classifier(config).from_pretrained(
                with_weights(self.base or self.path),
                config=config,
                dtype=dtype,
                use_safetensors=True,
                trust_remote_code=self.trust_remote_code,
                output_loading_info=True,
            )
            missing = set(report["missing_keys"]) - shapes.keys()
            if self.base:
                _fit_embeddings(model, shapes)
                model, missing_in_adapter = self._attach_adapter(model)
                missing |= missing_in_adapter
        except Exception as error:  # transformers and PEFT raise many kinds of error for unreadable weights
            raise InputError(f"rl.rewards: can't load the reward model {self.path}: {first_line(error)}") from None
        if missing:
            raise InputError(f"rl.rewards: {self.path} has no weights for {min(missing)}. Name a trained reward model.")
        return model

    def _attach_adapter(self, model: Any) -> tuple[Any, set[str]]:
        """Return the model with the adapter attached, and the names of the LoRA tensors that its file lacks."""
        preload_bitsandbytes()
        from peft import PeftConfig, get_peft_model

        adapted = get_peft_model(model, PeftConfig.from_pretrained(self.path))
        report = adapted.load_adapter(self.path, "default", torch_device="cpu")
        if unexpected := [key for key in report.unexpected_keys if ".lora_" in key]:
            raise ValueError(f"its base, {self.base}, has no place for {unexpected[0]}.")
        return adapted, {key for key in report.missing_keys if ".lora_" in key}

    def _adapter_shapes(self) -> dict[str, list[int]]:
        """Return the shapes of an adapter's tensors, by their names in the model. A full model gives an empty dict."""
        if not self.base:
            return {}
        names = adapter_names(self.path)  # This refuses a file that is missing or damaged.
        with safe_open(adapter_weights(self.path), "pt") as stored:
            return {name: stored.get_slice(key).get_shape() for name, key in zip(names, stored.keys(), strict=True)}


def _fit_embeddings(model: Any, adapter_shapes: dict[str, list[int]]) -> None:
    """Resize the model's embeddings to match those of an adapter that was trained with new tokens."""
    embeddings = model.get_input_embeddings()
    place = next(name for name, module in model.named_modules() if module is embeddings)
    for name, shape in adapter_shapes.items():
        if name.startswith(f"{place}.") and name.endswith(".weight"):
            with torch.random.fork_rng(devices=[]):
                model.resize_token_embeddings(shape[0], mean_resizing=False)
