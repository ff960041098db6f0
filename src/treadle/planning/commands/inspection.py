"""`treadle inspect`, which shows what a recipe will train on, and `treadle tokenize`, which writes Megatron files."""

import logging
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from treadle.data.batching.batches import step_indices
from treadle.data.compiled import CompiledSource
from treadle.data.corpus import Corpus
from treadle.data.sources.locating import locate
from treadle.data.sources.splits import WHOLE
from treadle.data.store.encoding import Encoder
from treadle.data.store.megatron import write_megatron
from treadle.errors import InputError
from treadle.files import writing
from treadle.methods.context.job import OWN_TEXT, Job
from treadle.metrics import logs
from treadle.model.loading.locating import model_folder
from treadle.planning.inputs.opening import inherited_chat_format, locate_data, open_tokenizer
from treadle.planning.inputs.ternary import with_default_validation
from treadle.planning.resolve import resolve_job
from treadle.planning.sizing.keys import budget_of, with_vocabulary
from treadle.privacy import Readers
from treadle.recipe import Recipe
from treadle.types import Row

log = logging.getLogger(__name__)


def inspect(recipe: Recipe, *, examples: int = 3, step: int | None = None) -> dict[str, Any]:
    """Return a summary of each data source, and the first examples as they are tokenised. No weights are loaded.

    With `step`, the result also has that step's rows, exactly as they are trained on.
    """
    return inspect_with_format(recipe, examples, step)[0]


def inspect_with_format(recipe: Recipe, examples: int, step: int | None) -> tuple[dict[str, Any], Any]:
    """Return the result of `inspect`, and the chat format that decodes its token ids."""
    if examples < 0:
        raise InputError("--examples can't be negative.")
    with logs.console():
        recipe = with_default_validation(recipe)
        job = resolve_job(recipe, locate_data(recipe))
        job.report_data(counts=False)
        sources = job.corpus.sources
        found = {
            "sources": [_summary(source, job.reply_tokens, bool(job.corpus.pictures)) for source in sources],
            "held_out": _held_out(job.corpus),
            "examples": list(islice(chain.from_iterable(map(_examples, sources)), examples)),
        }
        if step is not None:
            found["rows"] = _rows_of_step(job, step)
        return found, job.corpus.chat_format


def tokenize(recipe: Recipe, prefix: str | Path) -> None:
    """Write all of `data.train`, unsplit and uncut, to PREFIX.bin and PREFIX.idx."""
    with logs.console():
        is_new = recipe.tokenizer.special_tokens or not (recipe.tokenizer.path or recipe.model.path)
        written = [f"{prefix}.{suffix}" for suffix in ("bin", "idx", *["tokenizer"] * bool(is_new))]
        if taken := [name for name in written if Path(name).exists()]:
            raise InputError(f"{' and '.join(taken)}: that already exists. Move it away, or choose another --out.")
        if not recipe.data.train:
            raise InputError("No data. Add data.train=FILE.")
        sources = locate(recipe.data.train, "train")
        recipe = recipe.replace({"model.path": recipe.model.path and model_folder(recipe.model.path)})
        recipe, tokenizer = open_tokenizer(with_vocabulary(recipe, sources, budget_of(recipe)), {"train": sources})
        encoder = Encoder(inherited_chat_format(recipe, tokenizer), recipe.data, ("turn", "row"))
        stores = [encoder.store(source, WHOLE) for source in sources]
        if recipe.data.loss_on != "all" and any(store.is_target is not None for store in stores):
            log.warning("Megatron files hold no masks: training on these will put the loss on prompts too.")
        if recipe.data.valid or recipe.data.test or any(source.weight for source in recipe.data.train):
            log.warning("Only data.train is written, and without weights. Tokenize other sources one by one.")
        with writing(Path(prefix)):
            Path(prefix).parent.mkdir(parents=True, exist_ok=True)
            if is_new:
                tokenizer.save_pretrained(f"{prefix}.tokenizer")
                log.info("These ids need tokenizer.path=%s.tokenizer", prefix)
        write_megatron(str(prefix), stores, max(len(tokenizer), *(store.largest_id + 1 for store in stores)))
        for path in written:
            Readers.of(file for source in sources for file in source.files).restrict(Path(path))
        documents, tokens = sum(len(store.offsets) - 1 for store in stores), sum(len(store.tokens) for store in stores)
        log.info("Wrote %s documents, %s tokens, to %s.bin and .idx", f"{documents:,}", f"{tokens:,}", prefix)


def _rows_of_step(job: Job, step: int) -> list[dict[str, Any]]:
    """Return the rows that a step trains on, without those of a float model's own text, which is not written yet."""
    if not 1 <= step <= job.steps:
        raise InputError(f"--step is {step}, but the run has steps 1 to {job.steps}.")
    if job.own_share:
        log.info("The rows that the float model will write, %.0f%% of all, are left out.", 100 * job.own_share)
    rows = map(job.dataset.row, step_indices(step, job.global_batch, job.total_rows))
    return [_as_shown(row) for row in rows if row.source != OWN_TEXT]


def _as_shown(row: Row) -> dict[str, Any]:
    arrays = {name: getattr(row, name).tolist() for name in ("input_ids", "labels", "position_ids")}
    pictures = {"pictures": [[each._asdict() for each in own] for own in row.pictures]} if row.pictures else {}
    return {"source": row.source, **arrays, "lengths": list(row.lengths), **pictures}


def _held_out(corpus: Corpus) -> dict[str, dict[str, Any]]:
    """Return, for each held-out split of examples, how many it has and how many of its rows also occur in training."""
    try:
        division = corpus.division
    except InputError as error:  # too few rows to split are still worth a look
        log.warning("%s", error)
        return {}
    corpus.report_held_out()
    counts = {split: sum(len(p.examples) for p in division.parts[split] if not p.is_stream) for split in division.seen}
    return {
        split: {"examples": count, "seen": division.seen[split], "is_training_score": split in division.all_seen}
        for split, count in counts.items()
        if count
    }


def _summary(source: CompiledSource, reply_tokens: int, with_pictures: bool) -> dict[str, Any]:
    """Return the counts of a source's usable examples and tokens, before it is split."""
    store, count = source.store, source.documents
    tokens, targets = len(store.tokens), len(store.tokens) - 1
    if source.usable is None and source.ends.mask_loss:
        targets -= count - 1  # what follows the end of each document
    if source.usable is not None:
        examples = np.add.outer(source.usable, range(source.examples_in_a_row)).ravel()
        count, starts = len(source.usable), store.offsets[examples]
        stops = np.minimum(store.offsets[examples + 1], starts + source.lengths.example)
        tokens = int((stops - starts).sum())
        if source.is_scored:
            targets = len(examples)
        elif (mask := store.is_target) is None:
            targets = tokens - count
        else:
            targets = sum(int(np.count_nonzero(mask[a:b])) for a, b in zip(starts, stops, strict=True))
    return {
        "name": source.source.name,
        "format": store.shape,
        "examples": count,
        "tokens": tokens,
        "target_tokens": targets,
        "truncated": source.truncated(reply_tokens),
        "skipped": source.skipped,
    } | (_picture_counts(source) if with_pictures else {})


def _picture_counts(source: CompiledSource) -> dict[str, int]:
    pictures = source.store.pictures
    counts = (pictures.count, pictures.tokens) if pictures else (0, 0)
    return {"pictures": counts[0] // source.examples_in_a_row, "picture_tokens": counts[1]}


def _examples(source: CompiledSource) -> Iterator[dict[str, Any]]:
    for number in range(source.documents) if source.usable is None else source.usable:
        yield {"source": source.source.name} | source.shown(number)
