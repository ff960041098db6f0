"""A recipe's inputs, found and opened: the model's configuration, the tokenizer and the data. No weights are loaded."""

import datetime
import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download

from treadle.checkpoint.run_folder import is_run
from treadle.checkpoint.shards import is_checkpoint
from treadle.data.bpe import trained_tokenizer
from treadle.data.corpus import SPLITS, Corpus
from treadle.data.sources import BUILT_IN, is_hub_id, locate
from treadle.data.tokenizer import load_tokenizer, read_template
from treadle.errors import InputError, first_line
from treadle.model.config import context_length, preset_config, row_length, stored_config
from treadle.model.ternary.layout import TernaryLayout
from treadle.model.weights import variant_of
from treadle.objectives.distillation import check_teacher
from treadle.recipe import Recipe

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Blueprint:
    """The models of a run, as far as their configurations tell."""

    recipe: Recipe
    config: Any
    teacher_config: Any
    seq_len: int
    grown_vocab_size: int | None  # the embeddings needed, if the tokenizer has tokens that are new to the model


@dataclass(frozen=True)
class Inputs(Blueprint):
    tokenizer: Any
    corpus: Corpus


def with_absolute_paths(recipe: Recipe) -> Recipe:
    """So that the stored recipe and an adapter's base are found from anywhere. Fails fast on missing inputs."""
    if not recipe.data.train:
        raise InputError("No training data. Add data.train=FILE.")
    changes: dict[str, Any] = {"output": str(Path(recipe.output).absolute())}
    for split in SPLITS:
        sources = getattr(recipe.data, split)
        locate(sources, split)
        changes[f"data.{split}"] = [
            source.model_dump()
            | ({} if is_hub_id(source.path) or source.path == BUILT_IN else {"path": str(Path(source.path).absolute())})
            for source in sources
        ]
    return with_absolute_model_paths(recipe.replace(changes))


def with_absolute_model_paths(recipe: Recipe, with_weights: bool = True) -> Recipe:
    """All but the data. A hub model goes to `model.cache` now, if that is set."""
    if not recipe.model.path and not recipe.model.preset:
        raise InputError("No model. Add model.path=FOLDER_OR_HUB_ID, or model.preset=tiny to train from scratch.")
    paths = {
        "model.path": recipe.model.path and trainable_folder(recipe.model.path),
        "tokenizer.path": recipe.tokenizer.path,
        "tokenizer.chat_template": recipe.tokenizer.chat_template,
        "train.resume": recipe.train.resume,
        "parallel.deepspeed_config": recipe.parallel.deepspeed_config,
    }
    if recipe.model.cache and (path := paths["model.path"]) and not Path(path).exists():
        paths["model.path"] = _downloaded(path, recipe.model.cache, with_weights)
    if recipe.distill:
        teacher = recipe.distill.teacher
        paths["distill.teacher"] = trainable_folder(teacher, "distill.teacher") if teacher else paths["model.path"]
    return recipe.replace(
        {key: str(Path(path).absolute()) if Path(path).exists() else path for key, path in paths.items() if path}
    )


def _downloaded(name: str, cache: str, with_weights: bool) -> str:
    kinds = ["*.json", "*.txt", "*.model", "*.jinja", "*.py", *["model*.safetensors"] * with_weights]
    try:
        return str(snapshot_download(name, cache_dir=cache, allow_patterns=kinds))
    except Exception as error:  # not found, no network, no room, and more
        raise InputError(f"Can't open the model {name}, as a folder or a hub id: {first_line(error)}") from None


def blueprint_of(recipe: Recipe, tokenizer: Any = None) -> Blueprint:
    """Without a tokenizer, a preset keeps the vocabulary that the recipe gives it."""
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
    teacher_config = None
    if recipe.distill and (teacher := recipe.distill.teacher):
        teacher_config = stored_config(teacher, model.config if teacher == model.path else {}, model.trust_remote_code)
    return Blueprint(recipe, config, teacher_config, row_length(recipe, config), None)


def prepare(recipe: Recipe, stored_tokenizer: Path | None = None) -> Inputs:
    """A resumed run passes its checkpoint as `stored_tokenizer`, so that a trained BPE is not trained again."""
    model = recipe.model
    blueprint = blueprint_of(recipe)  # first, so that a fault in it is found before a tokenizer is trained
    recipe, tokenizer = open_tokenizer(recipe, stored_tokenizer)
    blueprint = blueprint_of(recipe, tokenizer) if model.preset else replace(blueprint, recipe=recipe)
    seq_len, embeddings = blueprint.seq_len, blueprint.config.get_text_config().vocab_size
    if recipe.distill and (teacher := recipe.distill.teacher):
        check_teacher(
            teacher, blueprint.teacher_config, load_tokenizer(teacher, model.trust_remote_code), tokenizer, seq_len
        )
    # Embeddings can grow for added tokens. Any other id past them means the wrong tokenizer.
    can_grow = model.path and set(range(embeddings, len(tokenizer))) <= set(tokenizer.get_added_vocab().values())
    limit = max(embeddings, len(tokenizer)) if can_grow else embeddings
    corpus = Corpus(recipe.data, tokenizer, seq_len, limit, recipe.tokenizer.date)
    is_beyond = any(source.store.largest_id >= embeddings for source in corpus.sources)
    if can_grow and (is_beyond or _has_new_tokens(recipe, tokenizer)):
        blueprint = replace(blueprint, grown_vocab_size=limit)
    largest = max(source.store.largest_id for source in corpus.sources)
    if recipe.distill and largest >= blueprint.teacher_config.get_text_config().vocab_size:
        raise InputError(
            f"distill.teacher: {recipe.distill.teacher} has no embedding for token id {largest}, which the data holds. "
            "Fine-tune it on the new tokens first, or set distill=null."
        )
    return Inputs(**vars(blueprint), tokenizer=tokenizer, corpus=corpus)


def _check_ternary_base(recipe: Recipe, config: Any) -> None:
    if not (layout := TernaryLayout.of(config)):
        return
    path, settings = str(recipe.model.path), recipe.ternary
    if not variant_of(path, config):
        raise InputError(f"model.path: {path} is a packed export, which can't be trained. Use its run's final/.")
    if not settings or (settings.norm, settings.head) != (layout.norm, layout.head):
        raise InputError(
            f"model.path: {path} is ternary, and must train as it was made. Add ternary.norm={layout.norm} "
            f"ternary.head={str(layout.head).lower()} ternary.schedule=constant{' lora=null' * bool(recipe.lora)}."
        )


def open_tokenizer(recipe: Recipe, stored: Path | None = None) -> tuple[Recipe, Any]:
    """The tokenizer, and the recipe with what that settles."""
    settings, model = recipe.tokenizer, recipe.model
    if not settings.path and model.preset and not settings.vocab_size:
        recipe = recipe.replace({"tokenizer.vocab_size": preset_config(model.preset, model.config, {}).vocab_size})
    if path := settings.path or model.path or stored:
        tokenizer = load_tokenizer(path, model.trust_remote_code)
    elif recipe.tokenizer.vocab_size:
        tokenizer = trained_tokenizer(recipe.data, recipe.tokenizer.vocab_size, recipe.seed)
    else:
        raise InputError("No tokenizer. Set tokenizer.path or model.path.")
    tokenizer.add_tokens(settings.special_tokens, special_tokens=True)
    if settings.chat_template:
        tokenizer.chat_template = read_template(settings.chat_template)
    if "strftime_now" in str(tokenizer.chat_template) and not settings.date:
        recipe = recipe.replace({"tokenizer.date": datetime.date.today()})
    return recipe, tokenizer


def _has_new_tokens(recipe: Recipe, tokenizer: Any) -> bool:
    """New tokens may land in spare rows of the embeddings, which were never trained."""
    path = recipe.model.path
    if not path or not (recipe.tokenizer.path or recipe.tokenizer.special_tokens):
        return False
    try:
        return bool(
            tokenizer.get_added_vocab().keys() - load_tokenizer(path, recipe.model.trust_remote_code).get_vocab().keys()
        )
    except InputError:  # the model came without a tokenizer
        return bool(recipe.tokenizer.special_tokens)


def trainable_folder(path: str, key: str = "model.path") -> str:
    folder = Path(path)
    if is_run(folder):
        folder /= "final"
        if not folder.is_dir():
            raise InputError(f"{key}: the run {path} has no final/ yet. Finish it, or use its best/.")
        log.info("%s is %s", key, folder)
    if is_checkpoint(folder):
        raise InputError(
            f"{key}: {path} is a checkpoint. Make a model of it with `treadle export`, or use train.resume."
        )
    if (folder / "adapter_config.json").exists():
        raise InputError(
            f"{key}: {folder} is a LoRA adapter. Merge it with `treadle export`, or raise its run's train.steps."
        )
    return str(folder) if folder.exists() else path
