"""Finding and opening a recipe's inputs: the model's configuration, the tokenizer and the data, but no weights."""

import datetime
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from treadle.checkpoint import trained_prompts
from treadle.checkpoint.metadata import ModelMetadata
from treadle.checkpoint.run_folder import RunFolder
from treadle.checkpoint.shards import Checkpoint
from treadle.data.bpe import trained_tokenizer
from treadle.data.chat.chat_format import ChatFormat, ChatSettings, check_template_args
from treadle.data.chat.tokenizer import load_tokenizer, read_template, with_pad_token, with_plain_template
from treadle.data.compiled import Lengths
from treadle.data.corpus import Corpus
from treadle.data.formats.earlier_versions import FORMAT_VERSION
from treadle.data.held_out import SPLITS
from treadle.data.kinds import WithColumns
from treadle.data.sources.locating import Sources, is_hub_id, locate_all
from treadle.data.store.encoding import cache_of
from treadle.data.store.prompts import default_reply_tokens
from treadle.errors import InputError
from treadle.methods import method_of, resolve_method
from treadle.methods.context.job import Job
from treadle.model.loading.adapter_files import (
    adapter_base,
    adapter_head,
    base_folder,
    lora_settings,
    model_file,
    stored_metadata,
)
from treadle.model.loading.config import Companion, Models, context_length, preset_config, row_length, stored_config
from treadle.model.loading.locating import absolute_if_local, local_model
from treadle.model.loading.score_head import head_in_files, head_of, no_vocabulary, with_score_head
from treadle.model.loading.snapshots import origin_of
from treadle.model.loading.ternary_layout import TernaryLayout
from treadle.model.loading.weights import variant_of
from treadle.pictures.processor import PictureProcessor
from treadle.planning.inputs.pictures import with_pictures
from treadle.planning.inputs.ternary import has_training_text
from treadle.recipe import Recipe
from treadle.recipe.parsing import leaves
from treadle.recipe.schema import OWN_CODE_KEYS
from treadle.types import ScoreHead
from treadle.user_code import absolute_reference, absolute_score

log = logging.getLogger(__name__)

MODEL_KEYS = ("model.path", "tokenizer.path", "lora.start_from")


def locate_data(recipe: Recipe) -> Sources:
    require_training_text(recipe)
    return locate_all(recipe.data)


def require_training_text(recipe: Recipe) -> None:
    if not has_training_text(recipe):
        raise InputError("No training data. Add data.train=FILE.")


def with_absolute_paths(recipe: Recipe, is_resumed: bool) -> Recipe:
    """Return the recipe with absolute paths, and with its method's defaults.

    The stored recipe and an adapter's base can then be found from any directory. Each hub id of a model becomes the
    local folder of one commit.
    """
    if not recipe.model.path and not recipe.model.preset:
        raise InputError("No model. Add model.path=FOLDER_OR_HUB_ID, or a model.preset to train from scratch.")
    if recipe.model.path:
        recipe = _with_adapter_unfolded(recipe, local_model(recipe, recipe.model.path), is_resumed)
    paths = {
        "model.path": recipe.model.path,
        "lora.start_from": recipe.lora.start_from if recipe.lora else None,
        "tokenizer.path": recipe.tokenizer.path and local_model(recipe, recipe.tokenizer.path, "tokenizer.path"),
        "tokenizer.chat_template": recipe.tokenizer.chat_template,
        "train.resume": recipe.train.resume,
        "data.image_root": recipe.data.image_root,
        "parallel.deepspeed_config": recipe.parallel.deepspeed_config,
    }
    changes: dict[str, Any] = {key: absolute_if_local(path) for key, path in paths.items() if path}
    changes["output"] = Path(recipe.output).absolute()
    changes |= {key: absolute_reference(code, key) for key in OWN_CODE_KEYS if (code := getattr(recipe, key))}
    changes["hooks"] = [absolute_reference(hook, "hooks") for hook in recipe.hooks]
    changes["eval.metrics"] = [
        absolute_score(name, "eval.metrics") if ":" in name else name for name in recipe.eval.metrics
    ]
    for split in (*SPLITS, "seen"):
        changes[f"data.{split}"] = [
            source.model_dump()
            | (
                {}
                if is_hub_id(source.path) or source.path.startswith("builtin:")
                else {"path": Path(source.path).absolute()}
            )
            for source in getattr(recipe.data, split)
        ]
    recipe = resolve_method(recipe.replace(changes))
    folders = [*paths.values(), *(folder for each in method_of(recipe).frozen_models() for folder in each.folders)]
    origins = filter(None, (origin_of(folder) for folder in folders if folder))
    return recipe.replace({"model.revisions": {origin.hub_id: origin.commit for origin in origins}})


def with_hub_ids(recipe: Recipe) -> Recipe:
    """Return the recipe with hub ids in place of their local folders, for storing. `model.revisions` pins them."""
    values = dict(leaves(recipe.to_dict()))
    keys = *MODEL_KEYS, *(each.key for each in method_of(recipe).frozen_models())
    paths = {key: path for key in keys if isinstance(path := values.get(key), str)}
    return recipe.replace({key: origin.hub_id for key, path in paths.items() if (origin := origin_of(path))})


def _with_adapter_unfolded(recipe: Recipe, path: str, is_resumed: bool) -> Recipe:
    """Return the recipe with an adapter in `model.path` replaced by its base, and moved to `lora.start_from`.

    An adapter that goes on training also supplies its `lora` settings, tokenizer and changes to the configuration.
    """
    base = base_folder(path, recipe.model.revisions, recipe.model.cache)
    if base and not recipe.lora:
        raise InputError(f"model.path: {path} is a LoRA adapter. To train it in full, merge it with `treadle export`.")
    if base and Path(base).is_absolute() and not Path(base).exists():
        raise InputError(
            f"The adapter's base is no longer at {base}. Use model.path=ITS_NEW_PLACE lora.start_from={path}"
        )
    changes: dict[str, Any] = {"model.path": base or path}
    if not recipe.lora or not (adapter := path if base else recipe.lora.start_from):
        return recipe.replace(changes)
    metadata = stored_metadata(adapter := local_model(recipe, adapter, "lora.start_from"))
    if not adapter_base(adapter):
        raise InputError(f"lora.start_from: {adapter} is no adapter: it has no adapter_config.json.")
    stored = metadata.recipe or {"lora": lora_settings(adapter)}
    for name, theirs in Recipe.from_dict({"lora": stored["lora"]}).to_dict()["lora"].items():
        is_stated, ours = f"lora.{name}" in recipe.stated_keys(), getattr(recipe.lora, name)
        if is_stated and ours not in (theirs, "auto") and name not in ("dropout", "start_from"):
            raise InputError(f"lora.{name} is {ours}, but the adapter {adapter} has {theirs}. Leave it out.")
        changes[f"lora.{name}"] = ours if is_stated and ours != "auto" else theirs
    if not recipe.tokenizer.path and model_file(adapter, "tokenizer_config.json"):
        changes["tokenizer.path"] = adapter
    if not recipe.sets("model.load_in_4bit") and not is_resumed and stored.get("model", {}).get("load_in_4bit"):
        changes["model.load_in_4bit"] = True  # the base on which it learnt
    if not recipe.sets("model.train_vision") and (train_vision := stored.get("model", {}).get("train_vision")):
        changes["model.train_vision"] = train_vision
    log.info("The adapter %s goes on training, on %s.", adapter, base or path)
    return recipe.replace(changes | {"lora.start_from": adapter, "model.config": metadata.config | recipe.model.config})


def models_of(recipe: Recipe, tokenizer: Any = None) -> Models:
    """Return the configurations of the model and of any teacher.

    A preset's vocabulary is fitted to `tokenizer`. Without one, it has the size that the recipe gives it.
    """
    model = recipe.model
    if model.preset:
        preset = preset_config(model.preset, model.config, {})
        size = recipe.tokenizer.vocab_size or preset.vocab_size
        fitted = {"vocab_size": size, "max_position_embeddings": recipe.data.seq_len or context_length(preset)}
        if tokenizer is not None:
            keeps_size = recipe.tokenizer.keep_size and recipe.tokenizer.vocab_size
            fitted["vocab_size"] = max(len(tokenizer), size if keeps_size else 0)
            fitted |= {key: getattr(tokenizer, key) for key in ("bos_token_id", "eos_token_id")}
        config = preset_config(model.preset, model.config, fitted)
    else:
        config = stored_config(str(model.path), model.config, model.trust_remote_code)
        _check_ternary_base(recipe, config)
    paths = {each.companion: each.folders[0] for each in method_of(recipe).frozen_models() if each.companion}
    companions = {
        name: Companion(path, stored_config(path, model.config if path == model.path else {}, model.trust_remote_code))
        for name, path in paths.items()
    }
    for path, theirs in companions.values():
        if their_head := head_of(vars(theirs)):
            raise no_vocabulary(path, their_head)
    if head := method_of(recipe).traits.head:
        config = with_score_head(config, head)
    elif stored := _starting_head(recipe, head_of(vars(config))):
        raise no_vocabulary(starting_metadata(recipe)[0], stored)
    return Models(config, companions, row_length(recipe, config))


def _starting_head(recipe: Recipe, of_model: ScoreHead | None) -> ScoreHead | None:
    """Return the score head of the adapter that the run starts from, or else that of its model."""
    adapter = recipe.lora and recipe.lora.start_from
    return (adapter_head(adapter) if adapter else None) or of_model


def open_inputs(recipe: Recipe, sources: Sources, checkpoint: Checkpoint | None = None) -> Job:
    """Open the model's configuration, the tokenizer and the data, and check that they suit each other.

    A resumed run takes a trained BPE tokenizer from its checkpoint, and reads its data by the rules that it began with.
    """
    model = recipe.model
    models = models_of(recipe)  # first, so that a fault in it is found before a tokenizer is trained
    recipe, tokenizer = open_tokenizer(recipe, sources, checkpoint.path if checkpoint else None)
    tokenizer = with_pad_token(tokenizer) if method_of(recipe).traits.head else tokenizer
    models = models_of(recipe, tokenizer) if model.preset else models
    embeddings = models.config.get_text_config().vocab_size
    # Embeddings can grow for added tokens. Any other id past them means the wrong tokenizer.
    can_grow = model.path and set(range(embeddings, len(tokenizer))) <= set(tokenizer.get_added_vocab().values())
    limit = max(embeddings, len(tokenizer)) if can_grow else embeddings
    version = checkpoint.state.get("token_store", 1) if checkpoint else FORMAT_VERSION
    folders = starting_metadata(recipe)[0], model.path
    processor = PictureProcessor.find(
        folders, models.config, tokenizer, recipe.data.max_pixels, model.trust_remote_code
    )
    chat_format = inherited_chat_format(recipe, tokenizer, version, processor)
    corpus = _corpus_of(recipe, sources, chat_format, models, limit, checkpoint)
    models = with_pictures(models, recipe, corpus)
    recipe = recipe if checkpoint else _with_reply_length(recipe, corpus)
    recipe = recipe.replace(method_of(recipe).resolve_from_data(corpus))
    method = method_of(recipe)
    if head := method.traits.head:
        models = replace(models, config=with_score_head(models.config, head))
        if model.path and not checkpoint and _starting_head(recipe, head_in_files(model.path)) not in (None, head):
            log.warning("The model's own score head has other outputs than this run needs, so a new one replaces it.")
    longest = min(corpus.longest_example + method.traits.added_tokens, corpus.lengths.example)
    models = replace(models, longest_example=longest)
    largest = max(source.store.largest_id for source in corpus.sources)
    if can_grow and (largest >= embeddings or _has_new_tokens(recipe, tokenizer)):
        models = replace(models, grown_vocab_size=limit)
    if method.traits.sampling:  # The model may write any token.
        largest = (models.grown_vocab_size or embeddings) - 1
    for frozen in (frozen_models := method.frozen_models()):
        frozen.check(models, tokenizer, largest)
    return Job(recipe, models, tokenizer, corpus, method.traits, frozen_models)


def inherited_chat_format(
    recipe: Recipe, tokenizer: Any, version: int = FORMAT_VERSION, processor: PictureProcessor | None = None
) -> ChatFormat:
    """Return the chat format of the model that the run starts from, overridden by the recipe's keys."""
    inherited = ChatSettings.stored_in(starting_metadata(recipe)[1]) if version > 2 else ChatSettings()
    known = tokenizer.get_added_vocab()
    inherited = replace(inherited, special_tokens=[token for token in inherited.special_tokens if token in known])
    check_template_args(tokenizer, recipe.tokenizer.template_args)
    return ChatFormat(tokenizer, inherited.under(recipe), version, processor)


def starting_metadata(recipe: Recipe) -> tuple[str, ModelMetadata]:
    """Return the folder of the model or adapter that the run starts from, and treadle's metadata of it."""
    path = (recipe.lora and recipe.lora.start_from) or recipe.model.path
    return (path, stored_metadata(path)) if path else ("", ModelMetadata())


def _corpus_of(
    recipe: Recipe,
    sources: Sources,
    chat_format: ChatFormat,
    models: Models,
    vocab_size: int,
    checkpoint: Checkpoint | None,
) -> Corpus:
    data = recipe.data
    truncates = bool(data.seq_len) if data.truncate == "auto" else data.truncate
    corpus = Corpus(
        data,
        chat_format,
        Lengths(models.seq_len, context_length(models.config), truncates),
        vocab_size,
        sources,
        kind=method_of(recipe).examples(),
        fatal_checks=() if checkpoint else fatal_field_checks(recipe),
        learnt_before=_learnt_before(recipe, checkpoint),
    )
    if any(source.store.silenced for source in corpus.sources) and (reasoning := chat_format.with_reasoning_on()):
        switch = chat_format.template.thinking_switch
        log.info(
            "The replies hold reasoning, so the chat template gets %s=true, now and wherever the model runs.", switch
        )
        return _corpus_of(recipe, sources, reasoning, models, vocab_size, checkpoint)
    if "data.split_by" in recipe.stated_keys() and data.split_by == "prompt" and not corpus.has_examples:
        raise InputError("data.split_by=prompt is for examples, and the data is running text. Leave it out.")
    return corpus


def _learnt_before(recipe: Recipe, checkpoint: Checkpoint | None) -> np.ndarray:
    """Return the digests of the prompts that earlier stages trained on.

    They decide the split of the data, so a resumed run uses those of its first launch.
    """
    path, metadata = starting_metadata(recipe)
    if not checkpoint:
        return trained_prompts.find(path, metadata.training_set, cache_of(recipe.data))
    name = checkpoint.state.get("learnt_before")
    found = trained_prompts.find(str(checkpoint.path), name, cache_of(recipe.data))
    if name and not len(found):
        raise InputError(
            f"Can't resume from {checkpoint.path}: its rows were split by what earlier stages trained on, which its "
            f"run's folder keeps in {RunFolder(Path()).trained_prompts.name}/. Copy that folder too."
        )
    return found


def _with_reply_length(recipe: Recipe, corpus: Corpus) -> Recipe:
    """Return the recipe with each `max_tokens` that the user left unset raised to fit the data's reference replies."""
    changes, method = {}, method_of(recipe)
    if method.traits.sampling and method.max_tokens_key:
        longest = max(source.store.longest_reference for source in corpus.sources)
        changes[method.max_tokens_key] = default_reply_tokens(longest)
    if recipe.eval.metrics:
        held_out = [part for split in SPLITS[1:] for part in corpus.parts[split] if not part.is_stream]
        changes["eval.max_tokens"] = default_reply_tokens(max((part.longest_reply for part in held_out), default=0))
    changes = {key: size for key, size in changes.items() if size > default_reply_tokens(0) and not recipe.sets(key)}
    for key, size in changes.items():
        log.info("%s is %s, so that a reply can be as long as the references.", key, f"{size:,}")
    return recipe.replace(changes)


def fatal_field_checks(recipe: Recipe) -> tuple[str, ...]:
    """Return the levels at which a field of the data that would go unread makes the run refuse its source.

    A user's objective is given a row's other fields, and pretraining or making a model ternary can use any text.
    """
    if method_of(recipe).examples() is WithColumns:
        return ("turn",)
    return ("turn", "row", "text") if recipe.model.path and not recipe.ternary else ("turn", "row")


def _check_ternary_base(recipe: Recipe, config: Any) -> None:
    """Raise `InputError` if the model is already ternary, and can't be trained further with the recipe's settings."""
    if not (layout := TernaryLayout.of(config)):
        return
    path, settings = str(recipe.model.path), recipe.ternary
    if method_of(recipe).traits.head:
        raise InputError(f"model.path: {path} is ternary, and a score head needs a float model. Name its original.")
    if not variant_of(path, config):
        raise InputError(f"model.path: {path} is a packed export, which can't be trained. Use its run's final/.")
    scale = layout.scale or "matrix"
    if not settings or (settings.norm, settings.head, settings.scale) != (layout.norm, layout.head, scale):
        others = f" ternary.scale={scale}" + (" lora=null" if recipe.lora else "")
        raise InputError(
            f"model.path: {path} is ternary, and must train as it was made. Add ternary.norm={layout.norm} "
            f"ternary.head={str(layout.head).lower()} ternary.schedule=constant{others}."
        )


def open_tokenizer(recipe: Recipe, sources: Sources, stored: Path | None = None) -> tuple[Recipe, Any]:
    """Load or train the tokenizer. Return the recipe with the keys that follow from it, and the tokenizer."""
    settings, model = recipe.tokenizer, recipe.model
    if not settings.path and model.preset and not settings.vocab_size:
        recipe = recipe.replace({"tokenizer.vocab_size": preset_config(model.preset, model.config, {}).vocab_size})
    if path := settings.path or model.path or stored:
        tokenizer = load_tokenizer(path, model.trust_remote_code)
        if path == (start := starting_metadata(recipe))[0]:
            tokenizer = with_plain_template(tokenizer, start[1])
        elif path == stored:
            tokenizer = with_plain_template(tokenizer, ModelMetadata.read(Path(path)))
    elif recipe.tokenizer.vocab_size:
        tokenizer = trained_tokenizer(recipe.data, recipe.tokenizer.vocab_size, recipe.seed, sources["train"])
    else:
        raise InputError("No tokenizer. Set tokenizer.path or model.path.")
    tokenizer.add_tokens(settings.special_tokens, special_tokens=True)
    if settings.chat_template:
        tokenizer.chat_template = read_template(settings.chat_template)
    if "strftime_now" in str(tokenizer.chat_template) and not settings.date:
        inherited = ChatSettings.stored_in(starting_metadata(recipe)[1]).date
        recipe = recipe.replace({"tokenizer.date": inherited or datetime.date.today()})
    return recipe, tokenizer


def _has_new_tokens(recipe: Recipe, tokenizer: Any) -> bool:
    """Return whether the tokenizer has tokens that the model's own lacks. Their ids may be of spare, untrained rows."""
    path = recipe.model.path
    if not path or not (recipe.tokenizer.path or recipe.tokenizer.special_tokens):
        return False
    try:
        return bool(
            tokenizer.get_added_vocab().keys() - load_tokenizer(path, recipe.model.trust_remote_code).get_vocab().keys()
        )
    except InputError:  # the model came without a tokenizer
        return bool(recipe.tokenizer.special_tokens)
