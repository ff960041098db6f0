"""Reading a model's transformers configuration from a preset or a path, and applying the recipe's changes to it."""

import copy
import difflib
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from transformers import AutoConfig

from treadle.errors import InputError
from treadle.model.architecture import is_language_model
from treadle.model.loading.presets import PRESETS
from treadle.model.loading.snapshots import is_under_runs, unreachable
from treadle.model.loading.ternary_layout import TernaryLayout
from treadle.model.loading.weights import is_mxfp4
from treadle.pictures.processor import PictureProcessor
from treadle.recipe import Recipe

log = logging.getLogger(__name__)

DEFAULT_SEQ_LEN = 2048


class Companion(NamedTuple):
    """A frozen model, such as a teacher, that runs beside the trained one in each forward pass."""

    path: str
    config: Any


@dataclass(frozen=True)
class Models:
    """The configurations of a run's model and its companions, and what planning has found out about them."""

    config: Any
    companions: Mapping[str, Companion]  # by the name under which an objective asks for their predictions
    seq_len: int  # the length of a row, in tokens
    longest_example: int = 0  # in tokens, including any sampled reply; it may be longer than a row
    grown_vocab_size: int | None = None  # the embeddings needed, if the tokenizer has tokens that are new to the model
    token_ids: tuple[int, ...] = ()  # the ids of `lora.train_tokens`
    adapted_stacks: tuple[str, ...] | None = None  # PEFT's `target_parameters`, if a stored adapter is trained further
    is_untied: bool = False  # whether the configuration ties the head, but the files hold a separate one
    processor: PictureProcessor | None = None  # set if the run's data has pictures

    @property
    def longest_sequence(self) -> int:
        return max(self.seq_len, self.longest_example)


def preset_config(preset: str, changes: Mapping[str, Any], defaults: Mapping[str, Any]) -> Any:
    """Return a preset's configuration. `defaults` override the preset's values, and the user's `changes` override
    both."""
    values = PRESETS[preset] | {"model_type": changes.get("model_type", PRESETS[preset]["model_type"])}
    try:
        blank = AutoConfig.for_model(values["model_type"])
    except ValueError:
        raise InputError(f"model.config.model_type: transformers has no {values['model_type']!r}.") from None
    # Built afresh, so that sizes which follow from others, such as head_dim, follow the changes too.
    values = {blank.attribute_map.get(key, key): value for key, value in (values | dict(defaults)).items()}
    return _changed(blank, values, changes)


def any_config(path: str, trust_remote_code: bool) -> Any:
    """Return the configuration in a model folder or hub repository, whether or not it is a causal language model."""
    if Path(path).exists() and not (Path(path) / "config.json").is_file():
        raise InputError(f"{path} is not a model folder: it has no config.json.")
    if not Path(path).exists() and (path.startswith((".", "/")) or path.count("/") > 1 or is_under_runs(path)):
        raise InputError(f"{path}: no such model folder. Relative paths start from {Path.cwd()}.")
    try:
        return AutoConfig.from_pretrained(path, trust_remote_code=trust_remote_code)
    except Exception as error:  # transformers raises a dozen kinds for a model that it can't find or read
        if "trust_remote_code" in str(error):
            raise InputError(
                f"{path} needs its own code to be run. If you trust it, add model.trust_remote_code=true."
            ) from None
        raise unreachable(path, error) from None


def stored_config(path: str, changes: Mapping[str, Any], trust_remote_code: bool) -> Any:
    """Return a causal language model's configuration, with the user's `changes` applied. Raise InputError for another
    kind of model, or for quantised weights other than MXFP4 and treadle's own ternary ones."""
    config = any_config(path, trust_remote_code)
    if not is_language_model(config):
        raise InputError(f"{path} is a {config.model_type} model, which is not a causal language model.")
    if layout := TernaryLayout.of(config):  # treadle runs its own ternary models on latent weights
        vars(config).pop("quantization_config", None)
        set_tied(config, layout.tied)
    elif is_mxfp4(getattr(config, "quantization_config", None)):
        log.info("The MXFP4 weights of %s are widened as they are loaded.", path)
        del config.quantization_config
    elif getattr(config, "quantization_config", None):
        raise InputError(f"{path} holds quantised weights. Use the model that it was made from.")
    return _changed(config, config.to_dict(), changes) if changes else config


def is_tied(config: Any) -> bool:
    return any(getattr(each, "tie_word_embeddings", False) for each in (config, config.get_text_config()))


def set_tied(config: Any, tied: bool) -> None:
    config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = tied


def with_vocabulary(config: Any, size: int | None) -> Any:
    """Return a copy of the configuration, with `size` as its vocabulary size if that is given."""
    config = copy.deepcopy(config)
    config.get_text_config().vocab_size = size or config.get_text_config().vocab_size
    return config


def context_length(config: Any) -> int | None:
    length = getattr(config.get_text_config(), "max_position_embeddings", None)
    return length if length and length > 0 else None


def row_length(recipe: Recipe, config: Any) -> int:
    """Return the number of tokens in a row: `data.seq_len` or its default, limited by the model's context length."""
    context, asked = context_length(config), recipe.data.seq_len
    if recipe.model.preset and context and not asked:
        return context
    if not context or (asked or DEFAULT_SEQ_LEN) <= context:
        return asked or DEFAULT_SEQ_LEN
    if asked and "data.seq_len" in recipe.stated_keys():
        raise InputError(f"data.seq_len={asked} is longer than the model's context of {context} tokens. Lower it.")
    log.info("Rows are %s tokens, the model's context.", f"{context:,}")
    return context


def _changed(config: Any, values: dict[str, Any], changes: Mapping[str, Any]) -> Any:
    """Return a configuration built from `values` and the user's `changes`, whose keys `config` must already have."""
    known = config.to_dict()
    for name, value in changes.items():
        key = config.attribute_map.get(name, name)
        if key not in known:
            nearest = difflib.get_close_matches(name, [*known, *config.attribute_map], 1, 0)[0]
            raise InputError(f"Unknown key model.config.{name} for {config.model_type}. Did you mean {nearest}?")
        before = values.get(key, known[key])
        values[key] = before | value if isinstance(before, dict) and isinstance(value, dict) else value
    try:
        config = type(config).from_dict(values)
    except Exception as error:  # each architecture validates in its own way
        raise InputError(f"model.config does not make a valid model: {' '.join(str(error).split())}") from None
    heads, shared = (getattr(config, key, None) for key in ("num_attention_heads", "num_key_value_heads"))
    if isinstance(heads, int) and isinstance(shared, int) and (shared < 1 or heads % shared):
        raise InputError(f"model.config: num_key_value_heads ({shared}) must divide num_attention_heads ({heads}).")
    return config
