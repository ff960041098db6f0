"""A recipe's inputs, found and opened: the model's configuration, the tokenizer and the data. No weights are loaded."""

import datetime
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from treadle.checkpoint import is_checkpoint
from treadle.data.bpe import trained_tokenizer
from treadle.data.corpus import SPLITS, Corpus
from treadle.data.sources import is_hub_id, locate
from treadle.data.tokenizer import load_tokenizer, read_template
from treadle.errors import InputError
from treadle.model.config import context_length, preset_config, stored_config
from treadle.model.distill import check_teacher
from treadle.model.ternary_layout import TernaryLayout
from treadle.model.weights import variant_of
from treadle.recipe import Recipe
from treadle.run_folder import is_run

log = logging.getLogger(__name__)

DEFAULT_SEQ_LEN = 2048


@dataclass(frozen=True)
class Inputs:
    recipe: Recipe
    config: Any
    tokenizer: Any
    corpus: Corpus
    seq_len: int
    grown_vocab_size: int | None  # the embeddings needed, if the tokenizer has tokens that are new to the model
    teacher_config: Any


def with_absolute_paths(recipe: Recipe) -> Recipe:
    """So that the stored recipe and an adapter's base are found from anywhere. Fails fast on missing inputs."""
    if not recipe.data.train:
        raise InputError("No training data. Add data.train=FILE.")
    if not recipe.model.path and not recipe.model.preset:
        raise InputError("No model. Add model.path=FOLDER_OR_HUB_ID, or model.preset=tiny to train from scratch.")
    changes: dict[str, Any] = {"output": str(Path(recipe.output).absolute())}
    for split in SPLITS:
        sources = getattr(recipe.data, split)
        locate(sources, split)
        changes[f"data.{split}"] = [
            source.model_dump() | ({} if is_hub_id(source.path) else {"path": str(Path(source.path).absolute())})
            for source in sources
        ]
    paths = {
        "model.path": recipe.model.path and trainable_folder(recipe.model.path),
        "tokenizer.path": recipe.tokenizer.path,
        "tokenizer.chat_template": recipe.tokenizer.chat_template,
        "train.resume": recipe.train.resume,
        "parallel.deepspeed_config": recipe.parallel.deepspeed_config,
    }
    if recipe.distill:
        teacher = recipe.distill.teacher
        paths["distill.teacher"] = trainable_folder(teacher, "distill.teacher") if teacher else paths["model.path"]
    changes |= {key: str(Path(path).absolute()) if Path(path).exists() else path for key, path in paths.items() if path}
    return recipe.replace(changes)


def prepare(recipe: Recipe, stored_tokenizer: Path | None = None) -> Inputs:
    """A resumed run passes its checkpoint as `stored_tokenizer`, so that a trained BPE is not trained again."""
    model = recipe.model
    if model.preset:
        context = context_length(preset_config(model.preset, model.config, {}))
        recipe, tokenizer = open_tokenizer(recipe, stored_tokenizer)
        fitted = {"vocab_size": len(tokenizer), "max_position_embeddings": recipe.data.seq_len or context}
        fitted |= {key: getattr(tokenizer, key) for key in ("bos_token_id", "eos_token_id")}
        config = preset_config(model.preset, model.config, fitted)
    else:
        config = stored_config(str(model.path), model.config, model.trust_remote_code)
        _check_ternary_base(recipe, config)
        recipe, tokenizer = open_tokenizer(recipe)
    seq_len, embeddings = row_length(recipe, config), config.get_text_config().vocab_size
    teacher_config = None
    if recipe.distill and (teacher := recipe.distill.teacher):
        teacher_config = stored_config(teacher, model.config if teacher == model.path else {}, model.trust_remote_code)
        check_teacher(teacher, teacher_config, load_tokenizer(teacher, model.trust_remote_code), tokenizer, seq_len)
    # Embeddings can grow for added tokens. Any other id past them means the wrong tokenizer.
    can_grow = model.path and set(range(embeddings, len(tokenizer))) <= set(tokenizer.get_added_vocab().values())
    limit = max(embeddings, len(tokenizer)) if can_grow else embeddings
    corpus = Corpus(recipe.data, tokenizer, seq_len, limit, recipe.tokenizer.date)
    grows = any(source.store.largest_id >= embeddings for source in corpus.sources) or _has_new_tokens(
        recipe, tokenizer
    )
    return Inputs(recipe, config, tokenizer, corpus, seq_len, limit if can_grow and grows else None, teacher_config)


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


def row_length(recipe: Recipe, config: Any) -> int:
    context, asked = context_length(config), recipe.data.seq_len
    if recipe.model.preset and context and not asked:
        return context
    if not context or (asked or DEFAULT_SEQ_LEN) <= context:
        return asked or DEFAULT_SEQ_LEN
    if asked and "data.seq_len" in recipe.stated_keys():
        raise InputError(f"data.seq_len={asked} is longer than the model's context of {context} tokens. Lower it.")
    log.info("Rows are %s tokens, the model's context.", f"{context:,}")
    return context


def trainable_folder(path: str, key: str = "model.path") -> str:
    folder = Path(path)
    if is_run(folder):
        folder /= "final"
        if not folder.is_dir():
            raise InputError(f"{key}: the run {path} has no final/ yet. Finish it, or use its best/.")
        log.info("%s is %s", key, folder)
    if is_checkpoint(folder):
        raise InputError(f"{key}: {path} is a checkpoint. Make a model of it with `treadle export`, or use train.resume.")
    if (folder / "adapter_config.json").exists():
        raise InputError(f"{key}: {folder} is a LoRA adapter. Merge it with `treadle export`, or raise its run's train.steps.")
    return str(folder) if folder.exists() else path
