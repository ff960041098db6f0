"""Choosing the transformers class for a checkpoint, and finding the language model within a multimodal model."""

import copy
import re
from collections.abc import Iterable
from functools import cache
from typing import Any

from torch import nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    PreTrainedModel,
)
from transformers.conversion_mapping import get_checkpoint_conversion_mapping, register_checkpoint_conversion_mapping
from transformers.modeling_layers import GenericForSequenceClassification
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

CLASSIFIER_SUFFIX = "ForSequenceClassification"
SCORE = "score"  # the name of the score head in transformers' sequence classifiers


def has_score_head(config: Any) -> bool:
    """Return whether the configuration is of a reward model or a classifier, whose head gives scores and no tokens."""
    return any(name.endswith(CLASSIFIER_SUFFIX) for name in config.architectures or ())


def as_language_model(config: Any) -> Any:
    """Return a copy of the configuration whose model has the same backbone, and the head that predicts tokens."""
    config = copy.deepcopy(config)
    config.architectures = None if has_score_head(config) else config.architectures
    return config


def output_head(model: Any) -> Any:
    """Return the layer that reads the backbone's hidden states: the score head, or the one that predicts tokens."""
    head = model.get_output_embeddings()
    return getattr(model, SCORE, None) if head is None else head


def is_language_model(config: Any) -> bool:
    """Return whether the configuration is of a model that continues text, with or without images in the prompt."""
    if "text_encoder" in config.sub_configs:  # MusicGen, for one, is listed as causal but generates audio.
        return False
    if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or "AutoModelForCausalLM" in getattr(config, "auto_map", {}):
        return True
    return type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and not getattr(config, "is_encoder_decoder", False)


def auto_class(config: Any) -> Any:
    """Return the transformers auto class that loads this checkpoint.

    If the checkpoint has a vision tower, `AutoModelForCausalLM` may build a class that lacks the tower and names its
    parameters differently.
    """
    if has_score_head(config):
        return auto_classifier(config)
    names_text_class = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.model_type) in (config.architectures or ())
    has_tower = type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and not names_text_class
    return AutoModelForImageTextToText if has_tower else AutoModelForCausalLM


def auto_classifier(config: Any) -> Any:
    """Return the class that loads a checkpoint as a sequence classifier, which is the auto class if that can."""
    has_own = type(config) in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
    return (not has_own and classifier_class(config)) or AutoModelForSequenceClassification


def classifier_class(config: Any) -> Any:
    """Return the class of sequence classifier for a configuration, or None if there is none."""
    if type(config) in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        return MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING[type(config)]
    is_seeing = type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and getattr(config, "vision_config", None)
    return _generic_classifier(MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]) if is_seeing else None


@cache
def _generic_classifier(generator: Any) -> Any:
    """Return a classifier for a vision-language model that has none, built as transformers builds its own."""
    family = next(base for base in generator.__mro__[1:] if issubclass(base, PreTrainedModel))
    name = re.sub(r"(For[A-Z]\w*)?$", CLASSIFIER_SUFFIX, generator.__name__, count=1)

    def from_config(kind: Any, config: Any, trust_remote_code: bool = False, **options: Any) -> Any:
        return kind._from_config(config, **options)

    # Some families store their weights under older names, which transformers maps by the name of the class.
    if renamings := get_checkpoint_conversion_mapping(generator.__name__):
        register_checkpoint_conversion_mapping(name, renamings, overwrite=True)
    members = {"__module__": generator.__module__, "config_class": generator.config_class}
    return type(name, (GenericForSequenceClassification, family), members | {"from_config": classmethod(from_config)})


def config_for_tensors(config: Any, tensor_names: Iterable[str]) -> Any:
    """Return the configuration whose model has the given tensor names. An adapter or checkpoint of a multimodal model
    may have been trained on the text-only class, which names them differently."""
    text_class = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.model_type)
    if (
        text_class
        and not has_score_head(config)
        and config.get_text_config() is not config
        and any(n.startswith("model.layers.") for n in tensor_names)
    ):
        config = copy.deepcopy(config)
        config.architectures = [text_class]
    return config


def language_model(model: Any) -> Any:
    """Return the text-only submodel of a multimodal model, which may lack the head. Any other model is returned as it
    is."""
    if not isinstance(model, PreTrainedModel) or _is_text_only(model):
        return model
    holders = (module for module in _models_in(model) if model.get_input_embeddings() in module.modules())
    return next(filter(_is_text_only, holders), model)


def backbone(model: Any) -> Any:
    """Return the submodule that turns token ids into the hidden states that the output head reads."""
    outer, embeddings = language_model(model).base_model, model.get_input_embeddings()
    if model.get_output_embeddings() not in outer.modules():
        return outer
    return next((inner for inner in _models_in(outer)[1:] if embeddings in inner.modules()), outer)


def text_modules(model: Any) -> dict[str, nn.Module]:
    """Return the modules of the language model and of the output head, by name."""
    parts = language_model(model), output_head(model)
    inside = {module for part in parts if part is not None for module in part.modules()}
    return {name: module for name, module in model.named_modules() if module in inside}


def non_text_parts(model: Any) -> dict[str, nn.Module]:
    """Return the outermost modules that have weights and do not process text, such as vision towers and their
    projectors."""
    text = set(text_modules(model).values())
    apart = {
        name: module
        for name, module in model.named_modules()
        if text.isdisjoint(module.modules()) and next(module.parameters(), None) is not None
    }
    return {name: module for name, module in apart.items() if name.rpartition(".")[0] not in apart}


def towers(model: Any) -> dict[str, nn.Module]:
    """Return the non-text parts that are models of their own, such as a vision encoder. Unlike a projector, a tower is
    never called on a batch of text."""
    return {name: module for name, module in non_text_parts(model).items() if isinstance(module, PreTrainedModel)}


def _is_text_only(model: Any) -> bool:
    return model.config.get_text_config() is model.config


def _models_in(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, PreTrainedModel)]
