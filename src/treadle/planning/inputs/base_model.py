"""Settings that follow from the base model's stored weights, and from any checkpoint or adapter that is continued."""

import copy
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from treadle.checkpoint.shards import Checkpoint
from treadle.data.store.encoding import cache_of
from treadle.errors import InputError
from treadle.methods.context.job import Job
from treadle.model.architecture import config_for_tensors
from treadle.model.loading.adapter_files import adapted_stacks, adapter_names, model_file, require_own_base
from treadle.model.loading.config import Models, is_tied, preset_config, set_tied
from treadle.model.loading.snapshots import origin_of
from treadle.model.loading.stored_embeddings import has_head, stores_untied_head, untrained_rows
from treadle.model.loading.ternary_layout import TernaryLayout
from treadle.model.wrapper import has_router
from treadle.recipe import Recipe
from treadle.recipe.parsing import read_mapping

log = logging.getLogger(__name__)

USUAL_ROUTER_WEIGHT = 0.001  # the weight of the router's auxiliary loss in Mixtral and in Qwen's MoE models


def as_stored(recipe: Recipe, models: Models, checkpoint: Checkpoint | None, with_weights: bool) -> Models:
    """Return the models with their configurations corrected to match the stored weights, such as an untied head.

    Unless `with_weights` is set, weights are read only if they need no download.
    """
    if not (path := recipe.model.path):
        return models
    config, companions, trust = models.config, dict(models.companions), recipe.model.trust_remote_code
    if recipe.lora and (adapter := recipe.lora.start_from):
        config = config_for_tensors(config, adapter_names(adapter))
        if _can_read(path, with_weights):
            require_own_base(adapter, path, cache_of(recipe.data))
    if _can_read(path, with_weights):
        config = _untied_if_stored_apart(path, config, trust)
    for name, each in companions.items():
        if _can_read(each.path, with_weights):
            companions[name] = each._replace(config=_untied_if_stored_apart(each.path, each.config, trust))
    is_untied = is_tied(models.config) and not is_tied(config)
    if checkpoint:
        config = config_for_tensors(config, checkpoint.tensors)
        if is_untied and (not recipe.lora or models.grown_vocab_size) and checkpoint.tensors:
            # The first release tied the head to the embeddings under sharding, and when it added tokens.
            is_untied = has_head(config, [name.replace(".base_layer", "") for name in checkpoint.tensors], trust)
            set_tied(config, not is_untied)
    continued_adapter = recipe.lora and (str(checkpoint.path) if checkpoint else recipe.lora.start_from)
    stacks = adapted_stacks(continued_adapter) if continued_adapter else None
    return replace(models, config=config, companions=companions, adapted_stacks=stacks, is_untied=is_untied)


def with_router_loss(recipe: Recipe) -> Recipe:
    """Turn on the router's auxiliary loss for a mixture of experts that trains from scratch.

    Without that loss, a few experts would take all the tokens.
    """
    if not recipe.model.preset or "output_router_logits" in recipe.model.config:
        return recipe
    if not has_router(config := preset_config(recipe.model.preset, recipe.model.config, {})):
        return recipe
    changes: dict[str, Any] = {"model.config.output_router_logits": True}
    if not config.get_text_config().router_aux_loss_coef and "router_aux_loss_coef" not in recipe.model.config:
        changes["model.config.router_aux_loss_coef"] = USUAL_ROUTER_WEIGHT
    return recipe.replace(changes)


def with_trained_tokens(job: Job, is_new: bool, with_weights: bool) -> Job:
    """Resolve `lora.train_tokens`, the tokens whose embeddings train beside the adapter.

    A resumed run or a continued adapter keeps the tokens that it had.
    """
    if not (settings := job.recipe.lora):
        return job
    tokens, vocabulary = settings.train_tokens, job.tokenizer.get_vocab() if settings.train_tokens else {}
    if tokens == "auto":
        has_choice = is_new and not settings.start_from and not job.models.grown_vocab_size
        if tokens := _unlearnt_tokens(job, with_weights) if has_choice else []:
            message = "The base has not learnt %s, so %s rows of the embeddings and head train."
            log.info(message, ", ".join(tokens), "their" if tokens[1:] else "its")
    size = job.models.grown_vocab_size or job.models.config.get_text_config().vocab_size
    if unknown := [token for token in tokens if vocabulary.get(token, size) >= size]:
        raise InputError(
            f"lora.train_tokens: {unknown[0]} is no token of the model. tokenizer.special_tokens adds one."
        )
    models = replace(job.models, token_ids=tuple(sorted({vocabulary[token] for token in tokens})))
    return replace(job, recipe=job.recipe.replace({"lora.train_tokens": tokens}), models=models)


def _unlearnt_tokens(job: Job, with_weights: bool) -> list[str]:
    """Return the chat template's tokens that the base model has not learnt.

    If the base does not stop at the end of a turn, these are all but its start and stop tokens. Otherwise they are the
    tokens whose embeddings look untrained.
    """
    if not (template := job.corpus.template):
        return []
    path, config, added = str(job.recipe.model.path), job.models.config, job.tokenizer.get_added_vocab()
    used = {token: added[token] for token in template.tokens if added[token] < config.get_text_config().vocab_size}
    stops, closers = _stop_ids(path, config), {added[token] for token in template.closers if token in added}
    if stops and closers and not stops & closers:
        return [token for token, index in used.items() if index not in stops and token != job.tokenizer.bos_token]
    if not _can_read(path, with_weights):
        return []
    trust = job.recipe.model.trust_remote_code
    untrained = untrained_rows(path, config, trust, list(used.values()), sorted(added.values()))
    return [token for token, index in used.items() if index in untrained]


def _stop_ids(path: str, config: Any) -> set[int]:
    file = model_file(path, "generation_config.json")
    stated = [getattr(each, "eos_token_id", None) for each in (config, config.get_text_config())]
    stated.append(read_mapping(file).get("eos_token_id") if file else None)
    return {index for ids in stated for index in (ids if isinstance(ids, list) else [ids]) if index is not None}


def _can_read(path: str, with_weights: bool) -> bool:
    """Return whether the model's weights are on disk, or will be downloaded anyway."""
    return any(Path(path).glob("model*.safetensors")) or (with_weights and origin_of(path) is not None)


def _untied_if_stored_apart(path: str, config: Any, trust_remote_code: bool) -> Any:
    """Return the configuration with tying turned off, if it says that the head is tied but the files hold another."""
    if is_tied(config) and not TernaryLayout.of(config) and stores_untied_head(path, config, trust_remote_code):
        log.warning(
            "%s says tie_word_embeddings, but has a head of its own. As in transformers, that is used. To put an "
            "adapter with token rows on it in PEFT, load it with tie_word_embeddings=False.",
            path,
        )
        set_tied(config := copy.deepcopy(config), False)
    return config
