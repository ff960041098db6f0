"""What a run writes beside its metrics: its recipe and rows, its models, and its report."""

import logging
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from treadle.checkpoint.metadata import ModelMetadata
from treadle.checkpoint.run_folder import RunFolder
from treadle.checkpoint.shards import list_checkpoints
from treadle.data.encoding import cache_of
from treadle.errors import TreadleError, first_line
from treadle.export.card import shareable
from treadle.export.folder import ModelWriter, companion_files
from treadle.files import replacing, sha256, write_text, writing
from treadle.inference.sampler import Sampler
from treadle.inference.served import Served
from treadle.model.weights import weights_fingerprint
from treadle.model.wrapper import ModelWithLoss
from treadle.planning.auto import Plan
from treadle.planning.job import Job
from treadle.recipe import Recipe
from treadle.report import write_report
from treadle.report.runs import write_samples
from treadle.training.samples import make_samples

log = logging.getLogger(__name__)


def stored_recipe(plan: Plan, folder: RunFolder, rows: dict[str, Path]) -> Recipe:
    """The resolved recipe, but with the backend as it was asked for, since `auto` follows the launch."""
    places = {key: _place_of(file, folder) for key, file in rows.items()}
    return plan.recipe.replace({"parallel.backend": plan.asked.parallel.backend} | places)


def open_folder(folder: RunFolder, recipe: Recipe, rows: dict[str, Path], restart: bool) -> None:
    with writing(folder.path):
        # With no checkpoint to compare with, a `best/` is this run's only if the recipe is the same to the letter.
        is_same = folder.recipe.exists() and folder.recipe.read_text("utf-8") == recipe.to_yaml()
        if restart or (folder.best.exists() and not list_checkpoints(folder.checkpoints) and not is_same):
            folder.set_aside()
        if recipe.train.accept_changes:
            folder.set_diverged_aside()
        folder.reopen()
        for file in rows.values():
            with replacing(_place_of(file, folder)) as draft:
                shutil.copyfile(file, draft)
        write_text(folder.recipe, recipe.to_yaml())


def _place_of(rows: Path, folder: RunFolder) -> Path:
    return folder.rows / sha256(rows)[:12] / rows.name


def model_writer(wrapped: ModelWithLoss, job: Job, plan: Plan, stored: Recipe) -> ModelWriter:
    template, parallel = job.corpus.template, plan.recipe.parallel
    stop_tokens = template.stop_tokens if template else []
    model, base, changes = wrapped.model, stored.model.path, dict[str, Any]()
    if stored.lora:
        untied = {"tie_word_embeddings": False} if job.models.is_untied else {}
        changes = {"config": stored.model.config | untied, "vocab_size": job.models.grown_vocab_size}
        changes["base_fingerprint"] = weights_fingerprint(str(base), cache_of(stored.data))
    metadata = ModelMetadata(seq_len=job.models.seq_len, chat=job.corpus.has_chats, recipe=shareable(stored), **changes)
    shards = (parallel.shard_size or plan.machine.ranks) if parallel.shards_weights else 1
    adapter_config = model.peft_config["default"] if stored.lora else None
    shard_bytes = 4 * plan.footprint.parameters // shards
    return ModelWriter(
        model,
        job.tokenizer,
        adapter_config,
        stop_tokens,
        metadata,
        shard_bytes,
        frozen=wrapped.frozen,
        files=companion_files(base, job.tokenizer),
    )


def samples(job: Job, served: Served, sampler: Callable[[], Sampler], folder: RunFolder, step: int) -> None:
    # A rank that left the sampler by any other error would leave those that share its weights waiting.
    with _optional("samples", Exception if served.sharded is None else TreadleError):
        made = make_samples(job, sampler())
        if served.ranks.is_main:
            write_samples(folder, step, made)


def report(folder: RunFolder) -> None:
    with _optional("report"):
        log.info("The report is %s", write_report(folder.path))


@contextmanager
def _optional(name: str, failures: type[Exception] = Exception) -> Iterator[None]:
    """The model is saved by now, so no failure here may fail the run."""
    try:
        yield
    except failures as error:
        log.warning("No %s could be written: %s", name, first_line(error))
