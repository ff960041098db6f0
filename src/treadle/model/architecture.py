"""Which class a checkpoint is, and where its language model lies within it."""

import copy
from collections.abc import Iterable
from typing import Any

from torch import nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedModel,
)
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES


def is_language_model(config: Any) -> bool:
    """Whether it continues text, with or without images before it."""
    if "text_encoder" in config.sub_configs:  # as MusicGen, which is listed as causal and makes sound
        return False
    if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or "AutoModelForCausalLM" in getattr(config, "auto_map", {}):
        return True
    return type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and not getattr(config, "is_encoder_decoder", False)


def auto_class(config: Any) -> Any:
    """For a checkpoint with a vision tower, `AutoModelForCausalLM` may give a class without one, and other names."""
    names_text_class = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.model_type) in (config.architectures or ())
    has_tower = type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and not names_text_class
    return AutoModelForImageTextToText if has_tower else AutoModelForCausalLM


def as_trained(config: Any, tensor_names: Iterable[str]) -> Any:
    """The configuration under which these tensors have a place: they may be of the class without the tower."""
    text_class = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.model_type)
    if (
        text_class
        and config.get_text_config() is not config
        and any(n.startswith("model.layers.") for n in tensor_names)
    ):
        config = copy.deepcopy(config)
        config.architectures = [text_class]
    return config


def language_model(model: Any) -> Any:
    """The part of a multimodal model that text passes through, perhaps without the head. Any other model is its own."""
    if not isinstance(model, PreTrainedModel) or _is_text_only(model):
        return model
    holders = (module for module in _models_in(model) if model.get_input_embeddings() in module.modules())
    return next(filter(_is_text_only, holders), model)


def backbone(model: Any) -> Any:
    """What turns token ids into the hidden states that the head reads."""
    outer, embeddings = language_model(model).base_model, model.get_input_embeddings()
    if model.get_output_embeddings() not in outer.modules():
        return outer
    return next((inner for inner in _models_in(outer)[1:] if embeddings in inner.modules()), outer)


def text_modules(model: Any) -> dict[str, nn.Module]:
    """The language model's modules and the head's, by name."""
    parts = language_model(model), model.get_output_embeddings()
    inside = {module for part in parts if part is not None for module in part.modules()}
    return {name: module for name, module in model.named_modules() if module in inside}


def other_parts(model: Any) -> dict[str, nn.Module]:
    """The largest modules that have weights and nothing to do with text: towers, and the projectors behind them."""
    text = set(text_modules(model).values())
    apart = {
        name: module
        for name, module in model.named_modules()
        if text.isdisjoint(module.modules()) and next(module.parameters(), None) is not None
    }
    return {name: module for name, module in apart.items() if name.rpartition(".")[0] not in apart}


def towers(model: Any) -> dict[str, nn.Module]:
    """The other parts that are models of their own. Unlike a projector, none is ever called for text."""
    return {name: module for name, module in other_parts(model).items() if isinstance(module, PreTrainedModel)}


def _is_text_only(model: Any) -> bool:
    return model.config.get_text_config() is model.config


def _models_in(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, PreTrainedModel)]
