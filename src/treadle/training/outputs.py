"""What a run writes besides its metrics: its recipe, any rows passed from Python, its models, samples and report."""

import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import filterfalse
from pathlib import Path
from typing import Any

from treadle.checkpoint import trained_prompts
from treadle.checkpoint.metadata import ModelMetadata
from treadle.checkpoint.reply_files import write_samples
from treadle.checkpoint.run_folder import RunFolder
from treadle.checkpoint.shards import list_checkpoints
from treadle.data.labelled.trained_fields import fields_read
from treadle.data.sources.locating import is_built_in
from treadle.data.store.encoding import cache_of
from treadle.errors import TreadleError, first_line
from treadle.export.folder import ModelWriter, companion_files
from treadle.export.publishable import publishable, stages_of
from treadle.files import replacing, sha256, write_text, writing
from treadle.methods.context.run_context import RunContext
from treadle.model.loading.adapter_files import permission_files
from treadle.model.loading.weights import weights_fingerprint
from treadle.planning.auto import Plan
from treadle.planning.inputs.opening import starting_metadata, with_hub_ids
from treadle.privacy import Readers
from treadle.recipe import Recipe
from treadle.report import write_report
from treadle.training.request import Request
from treadle.training.samples import make_samples

log = logging.getLogger(__name__)


def stored_recipe(plan: Plan, folder: RunFolder, rows: dict[str, Path]) -> Recipe:
    """Return the resolved recipe as the run's folder stores it.

    The backend and `train.cuda_graphs` stay as they were asked for, so that each launch resolves `auto` anew.
    """
    places = {key: _stored_path(file, folder) for key, file in rows.items()}
    as_asked = {"parallel.backend": plan.asked.parallel.backend, "train.cuda_graphs": plan.asked.train.cuda_graphs}
    has_pictures = plan.job and plan.job.corpus.pictures
    return with_hub_ids(plan.recipe).replace(as_asked | places | ({} if has_pictures else {"data.image_root": None}))


def open_folder(run: RunContext, recipe: Recipe, request: Request) -> None:
    """Prepare the run's folder for training: set any old run aside, and write the recipe and what resuming needs."""
    folder, job = run.folder, run.job
    sources = [*filterfalse(is_built_in, job.corpus.files), *permission_files(starting_metadata(job.recipe)[0])]
    with writing(folder.path):
        if Readers.of(sources).restrict(folder.path):
            log.info("Not everyone can read this run's inputs, so %s is now closed to those who can't.", folder.path)
        # With no checkpoint to compare with, a `best/` is this run's only if the recipe is the same to the letter.
        is_same = folder.recipe.exists() and folder.recipe.read_text("utf-8") == recipe.to_yaml()
        if request.restart or (folder.best.exists() and not list_checkpoints(folder.checkpoints) and not is_same):
            folder.set_aside()
        if recipe.train.accept_changes:
            folder.set_diverged_aside()
        folder.reopen()
        for file in request.rows.values():
            with replacing(_stored_path(file, folder)) as draft:
                shutil.copyfile(file, draft)
        write_text(folder.recipe, recipe.to_yaml())
        if job.own_text:
            job.own_text.write(folder)
        for digests in (job.corpus.learnt_before, job.corpus.division.learnt):
            trained_prompts.keep(digests, folder, cache_of(recipe.data), sources)


def _stored_path(rows: Path, folder: RunFolder) -> Path:
    return folder.rows / sha256(rows)[:12] / rows.name


def model_writer(run: RunContext, plan: Plan, stored: Recipe) -> ModelWriter:
    """Return the writer that saves the model to `best/` and `final/`, with its tokenizer and metadata."""
    job, wrapped, base, parallel = run.job, run.learner.wrapped, run.recipe.model.path, run.recipe.parallel
    start, changes = starting_metadata(run.recipe)[1], dict[str, Any]()
    head, processor = job.traits.head, job.corpus.chat_format.processor
    if stored.lora:
        untied = {"tie_word_embeddings": False} if job.models.is_untied else {}
        changes = {"config": stored.model.config | untied, "vocab_size": job.models.grown_vocab_size}
        changes["base_fingerprint"] = weights_fingerprint(str(base), cache_of(stored.data))
    metadata = ModelMetadata(
        seq_len=job.models.seq_len,
        chat=job.corpus.has_chats if head else start.chat or job.corpus.has_chats,
        head=head._asdict() | fields_read(stored.data) if head else None,
        recipe=publishable(stored.to_dict()),
        chat_format=job.corpus.chat_format.settings.to_dict(),
        earlier_stages=stages_of(start),
        training_set=trained_prompts.name_of(job.corpus.division.learnt),
        **changes,
    )
    shards = (parallel.shard_size or plan.machine.ranks) if parallel.shards_weights else 1
    return ModelWriter(
        wrapped.model,
        job.corpus.chat_format,
        wrapped.model.peft_config["default"] if stored.lora else None,
        metadata,
        4 * plan.footprint.parameters // shards,  # the bytes of one rank's part of the weights, in fp32
        frozen=wrapped.frozen,
        files=companion_files(base, job.tokenizer) | (processor.files() if processor else {}),
    )


def save_weights(plan: Plan, run: RunContext, folder: Path) -> None:
    """Write the current model or adapter to a folder for a server to load. A whole model has the compute type."""
    writer = model_writer(run, plan, with_hub_ids(plan.recipe))
    writer = writer if writer.adapter_config else replace(writer, dtype=plan.dtype)
    writer.save(folder, run.progress.step, run.learner.backend.full_tensor, run.ranks)


def samples(run: RunContext) -> None:
    """Generate the report's sample replies and write them to the run's folder. A failure is only a warning."""
    # A rank that left the sampler by any other error would leave those that share its weights waiting.
    with _optional("samples", Exception if run.learner.served.sharded is None else TreadleError):
        made = make_samples(run)
        if run.ranks.is_main:
            write_samples(run.folder, ModelMetadata.read(run.folder.final).step or 0, made)


def report(folder: RunFolder) -> None:
    """Write the run's HTML report. A failure is only a warning."""
    with _optional("report"):
        log.info("The report is %s", write_report(folder.path))


@contextmanager
def _optional(name: str, failures: type[Exception] = Exception) -> Iterator[None]:
    """Turn a failure to write `name` into a warning. The model is saved by now, so the run must not fail."""
    try:
        yield
    except failures as error:
        log.warning("No %s could be written: %s", name, first_line(error))
