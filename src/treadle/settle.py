"""Settling what a recipe leaves open, from its model's configuration and its data. No weights are loaded."""

import datetime
import logging
import math
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

from treadle.checkpoint import is_checkpoint
from treadle.data.corpus import Corpus, trained_tokenizer
from treadle.data.order import Blend
from treadle.data.rows import Examples, Windows
from treadle.data.sources import locate
from treadle.data.tokenizer import load_tokenizer, read_template
from treadle.errors import InputError
from treadle.model.config import context_length, preset_config, stored_config
from treadle.recipe import Recipe
from treadle.run_folder import is_run

log = logging.getLogger(__name__)

DEFAULT_SEQ_LEN = 2048
WANTED_STEPS = 100
FEW_STEPS = 20
LARGEST_DERIVED_BATCH = 16


@dataclass(frozen=True)
class Job:
    """What is trained on what, for how long. It is the same on any machine."""

    recipe: Recipe
    config: Any
    tokenizer: Any
    corpus: Corpus
    sources: list[Windows | Examples]
    dataset: Blend
    seq_len: int
    global_batch: int
    total_rows: int

    @property
    def steps(self) -> int:
        return math.ceil(self.total_rows / self.global_batch)

    def report(self) -> None:
        self.corpus.report()
        counts = self.dataset.counts(self.total_rows)
        epochs = [f"{count / len(rows):.3g} of {rows.source}" for count, rows in zip(counts, self.sources, strict=True)]
        row = f"up to {self.seq_len:,} tokens" if self.recipe.data.pack else "one example"
        log.info(
            "Length: %s steps of %d rows, each %s; epochs: %s",
            f"{self.steps:,}",
            self.global_batch,
            row,
            ", ".join(epochs),
        )
        if (self.recipe.optim.warmup_steps or 0) > self.steps:
            log.warning("optim.warmup_steps is longer than the run, which will never reach optim.lr.")
        if not self.recipe.data.pack and any(isinstance(rows, Windows) for rows in self.sources):
            log.warning("data.pack=false applies to examples; running text is still cut into windows.")
        if self.steps < FEW_STEPS:
            log.warning("Only %d steps: the model will change little. Raise train.epochs or train.steps.", self.steps)


def with_absolute_paths(recipe: Recipe) -> Recipe:
    """So that the stored recipe and an adapter's base are found from anywhere. Fails fast on missing inputs."""
    if not recipe.data.train:
        raise InputError("No training data. Add data.train=FILE.")
    if not recipe.model.path and not recipe.model.preset:
        raise InputError("No model. Add model.path=FOLDER_OR_HUB_ID, or model.preset=tiny to train from scratch.")
    changes: dict[str, Any] = {"output": str(Path(recipe.output).absolute())}
    for split in ("train", "valid", "test"):
        sources = getattr(recipe.data, split)
        locate(sources)
        changes[f"data.{split}"] = [s.model_dump() | {"path": str(Path(s.path).absolute())} for s in sources]
    paths = {
        "model.path": recipe.model.path and _trainable_folder(recipe.model.path),
        "tokenizer.path": recipe.tokenizer.path,
        "tokenizer.chat_template": recipe.tokenizer.chat_template,
        "train.resume": recipe.train.resume,
        "parallel.deepspeed_config": recipe.parallel.deepspeed_config,
    }
    changes |= {key: str(Path(path).absolute()) for key, path in paths.items() if path and Path(path).exists()}
    return recipe.replace(changes)


def settle(recipe: Recipe, stored_tokenizer: Path | None = None) -> Job:
    """A resumed run passes its checkpoint as `stored_tokenizer`, so that a trained BPE is not trained again."""
    model = recipe.model
    if model.preset:
        config = preset_config(model.preset, model.config, {})
        if not recipe.tokenizer.path and not recipe.tokenizer.vocab_size:
            recipe = recipe.replace({"tokenizer.vocab_size": config.vocab_size})
        tokenizer = _tokenizer(recipe, stored_tokenizer)
        fitted = {
            "vocab_size": len(tokenizer),
            "max_position_embeddings": recipe.data.seq_len or context_length(config),
        }
        fitted |= {key: getattr(tokenizer, key) for key in ("bos_token_id", "eos_token_id")}
        config = preset_config(model.preset, model.config, fitted)
    else:
        config = stored_config(str(model.path), model.config, model.trust_remote_code)
        tokenizer = _tokenizer(recipe, stored_tokenizer)
    seq_len = row_length(recipe, config)
    if "strftime_now" in str(tokenizer.chat_template) and not recipe.tokenizer.date:
        recipe = recipe.replace({"tokenizer.date": datetime.date.today()})
    corpus = Corpus(recipe.data, tokenizer, seq_len, config.get_text_config().vocab_size, recipe.tokenizer.date)

    train = recipe.train
    epochs = Fraction(str(train.epochs or 1))
    pack = recipe.data.pack is not False
    sources = corpus.training_rows(pack)
    has_examples = all(isinstance(rows, Examples) for rows in sources)
    # Passes are packed either way, so one example to a row costs no speed.
    if (
        recipe.data.pack == "auto"
        and has_examples
        and not train.global_batch
        and sum(map(len, sources)) * epochs < WANTED_STEPS
    ):
        pack = False
        sources = corpus.training_rows(pack)
    dataset = corpus.blend(sources, recipe.seed)
    rows = math.ceil(len(dataset) * epochs)
    global_batch = train.global_batch or min(
        LARGEST_DERIVED_BATCH, 1 << max(0, (rows // WANTED_STEPS).bit_length() - 1)
    )
    total_rows = train.steps * global_batch if train.steps else rows
    warmup = math.ceil(Fraction(str(recipe.optim.warmup_ratio or 0)) * math.ceil(total_rows / global_batch))
    recipe = recipe.replace(
        {
            "data.seq_len": seq_len,
            "data.pack": pack,
            "train.global_batch": global_batch,
            "train.epochs": None if train.steps else float(epochs),
            "optim.warmup_steps": recipe.optim.warmup_steps or warmup,
        }
    )
    return Job(recipe, config, tokenizer, corpus, sources, dataset, seq_len, global_batch, total_rows)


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


def _tokenizer(recipe: Recipe, stored: Path | None) -> Any:
    if path := recipe.tokenizer.path or recipe.model.path or stored:
        tokenizer = load_tokenizer(path, recipe.model.trust_remote_code)
    else:
        assert recipe.tokenizer.vocab_size
        tokenizer = trained_tokenizer(recipe.data, recipe.tokenizer.vocab_size, recipe.seed)
    if recipe.tokenizer.chat_template:
        tokenizer.chat_template = read_template(recipe.tokenizer.chat_template)
    return tokenizer


def _trainable_folder(path: str) -> str:
    folder = Path(path)
    if is_run(folder):
        folder /= "final"
        if not folder.is_dir():
            raise InputError(f"model.path: the run {path} has no final/ yet. Finish it, or use its best/.")
        log.info("Starting from %s", folder)
    if is_checkpoint(folder):
        raise InputError(f"model.path: {path} is a checkpoint. To go on from it, use train.resume.")
    if (folder / "adapter_config.json").exists():
        raise InputError(f"model.path: {folder} is a LoRA adapter. To train it further, raise its run's train.steps.")
    return str(folder) if folder.exists() else path
