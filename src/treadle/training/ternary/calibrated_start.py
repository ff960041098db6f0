"""Calibration (post-training quantisation), which finds the weights that a ternary run starts from.

The first rank calibrates, before any backend is involved. It caches each block's result, so neither a killed run nor
another run on the same inputs repeats a finished block.
"""

import json
import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from itertools import accumulate
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load, load_file, save_file

from treadle import hardware
from treadle.data.batching.batches import collate
from treadle.data.store.encoding import cache_of
from treadle.distributed.ranks import Ranks
from treadle.errors import TreadleError
from treadle.files import build_once, digest, seed_for
from treadle.methods.context.job import Job
from treadle.model.loading.by_block import BlockLoader
from treadle.model.loading.weights import build_empty, find_blocks
from treadle.model.quantization.ternary.block_by_block import BlockByBlock
from treadle.model.quantization.ternary.calibration import parameters_of
from treadle.model.quantization.ternary.choice import choose_layout
from treadle.planning.auto import Plan
from treadle.types import IGNORE, Batch, Row, Shard
from treadle.wording import ProgressTimer

log = logging.getLogger(__name__)

FORMAT_VERSION = 2  # Raise this if the cached files, or the algorithm that makes them, change.
TENSORS, NOTES = "block.safetensors", "notes.json"
BATCH_TOKENS = 256  # Longer examples are cut into pieces of this length.
PROBE_TOKENS = 32
SPARE_PIECES = 4  # So many times more tokens are read than used, so that the pieces come from several long rows.


@dataclass(frozen=True)
class CalibratedWeights:
    """The cached result of calibration, which `write_into` copies into each rank's shards."""

    folders: dict[str, Path]  # by the block's name, on the first rank's file system
    ranks: Ranks

    def write_into(self, shards: dict[str, Shard]) -> None:
        for block, folder in self.folders.items():
            stored = load(self.ranks.from_main((folder / TENSORS).read_bytes))
            for name, tensor in parameters_of(stored).items():
                if shard := shards.get(f"{block}.{name}"):
                    shard.values.copy_(tensor.flatten()[shard.start : shard.start + len(shard.values)])


def calibrated_start(job: Job, plan: Plan, ranks: Ranks, device: torch.device) -> CalibratedWeights | None:
    """Calibrate the model, or find the result in the cache. Return None if the run does not calibrate."""
    recipe = plan.recipe
    if not plan.calibration_tokens:
        return None
    if not (recipe.eval.at_start and job.corpus.parts["valid"]):
        log.warning(
            "With no validation at the start, nothing will tell if training ends worse than calibration. That needs "
            "eval.at_start=true, and data.valid or a second share in data.split."
        )
    return CalibratedWeights(ranks.on_main(partial(_calibrate, job, plan, device)), ranks)


def sample(job: Job, tokens: int, packed: bool) -> list[Batch]:
    """Return batches with a seeded sample of up to `tokens` tokens of the training data and the model's own text.

    Examples are cut into pieces that each start at position 0, and no piece is taken twice.
    """
    draws, pieces, count = np.random.default_rng(seed_for(job.recipe.seed, "calibration")), list[np.ndarray](), 0
    own = job.own_text.tokens[: round(job.own_share * tokens)] if job.own_text else np.zeros(0, int)
    rows, tokens = job.data_rows, tokens - len(own)
    for index in draws.choice(len(rows), min(len(rows), SPARE_PIECES * tokens), replace=False):
        row = rows.row(int(index))
        for example in np.split(row.input_ids, list(accumulate(row.lengths))[:-1]):
            pieces += np.split(example, range(BATCH_TOKENS, len(example), BATCH_TOKENS))
        if (count := count + len(row.input_ids)) >= SPARE_PIECES * tokens:
            break
    batches: list[list[np.ndarray]] = []
    for number in draws.permutation(len(pieces)):
        if not len(piece := pieces[number][:tokens]):
            break
        if not (packed and batches and sum(map(len, batches[-1])) + len(piece) <= BATCH_TOKENS):
            batches.append([])
        batches[-1].append(piece)
        tokens -= len(piece)
    length = min(BATCH_TOKENS, job.models.seq_len)
    batches += [[own[start : start + length].astype(np.int64)] for start in range(0, len(own), length)]
    return list(map(_batch_of, batches))


def _batch_of(pieces: list[np.ndarray]) -> Batch:
    return collate([Row("", ids, np.full(len(ids), IGNORE), np.arange(len(ids)), (len(ids),)) for ids in pieces])


def _calibrate(job: Job, plan: Plan, device: torch.device) -> dict[str, Path]:
    """Calibrate each block that is not cached yet, and return the cache folder of every block by its name."""
    recipe, models, trust = plan.recipe, plan.models, plan.recipe.model.trust_remote_code
    assert recipe.ternary
    layout = choose_layout(models.config, recipe.ternary, "fp32", trust)
    batches = sample(job, asked := plan.calibration_tokens, plan.packed[0])
    tokens, inputs = sum(batch.tokens for batch in batches), plan.footprint.widest_input
    if tokens < asked:
        log.warning(
            "The training data has %s tokens to calibrate on, of the %s asked for.", f"{tokens:,}", f"{asked:,}"
        )
    if tokens < inputs:
        log.warning(
            "%s tokens are too few to calibrate layers with %s inputs well. Give more data or raise "
            "ternary.calibration_tokens.",
            *(f"{tokens:,}", f"{inputs:,}"),
        )
    text = [(batch.input_ids.tolist(), batch.lengths) for batch in batches]
    model = job.fingerprints["model.path"], recipe.model.config, models.grown_vocab_size
    key = digest(FORMAT_VERSION, model, layout, recipe.seed, text)
    empty = build_empty(models.config, trust)
    names = [name for name, module in empty.named_modules() if module in find_blocks(empty)]
    folders = [cache_of(recipe.data) / "calibration" / f"{key}-{number}" for number in range(len(names))]
    started, progress = time.monotonic(), ProgressTimer()

    @cache
    def walk() -> BlockByBlock:
        log.info("Calibrating %d blocks on %s tokens.", len(folders), f"{tokens:,}")
        loader = BlockLoader(str(recipe.model.path), models.config, torch.float32, trust, models.grown_vocab_size)
        probe = _batch_of([max(batches, key=lambda batch: batch.tokens).input_ids[:PROBE_TOKENS].numpy()])
        return BlockByBlock(loader, layout, [probe, *batches], plan.packed[0], device)

    def build(number: int, draft: Path) -> None:
        while walk().done < number:
            walk().advance(lambda _: load_file(folders[walk().done] / TENSORS))
        walk().advance(partial(_find_and_store, draft, names[number], seed_for(recipe.seed, "calibration", number)))
        if progress.is_due() and number + 1 < len(folders):
            log.info("Calibrated %d of %d blocks in %.0f s.", number + 1, len(folders), time.monotonic() - started)

    with _all_cores(), hardware.explaining_out_of_memory(lambda: "Lower ternary.calibration_tokens, or set it to 0."):
        hardware.tune_allocator(device)
        for number, folder in enumerate(folders):
            build_once(folder, partial(build, number), derived_from=job.corpus.files)
    if walk.cache_info().currsize:
        log.info("Calibration took %.0f s, and is kept in %s.", time.monotonic() - started, folders[0].parent)
    else:
        log.info("Starting from the calibration that %s holds for these inputs.", folders[0].parent)
    walk.cache_clear()
    if silent := [name for folder in folders for name in json.loads((folder / NOTES).read_bytes())["silent"]]:
        log.warning(
            "%d layers, such as %s, got no input but zeros in calibration, so each of their weights is rounded alone.",
            *(len(silent), silent[0]),
        )
    return dict(zip(names, folders, strict=True))


def _find_and_store(folder: Path, block: str, seed: int, find: Callable) -> dict[str, torch.Tensor]:
    """Calibrate one block by calling `find`, and save the result in `folder`."""
    remedy = "Set ternary.calibration_tokens=0 to start without it."
    try:
        tensors, silent = find(seed)
    except torch.linalg.LinAlgError:
        raise TreadleError(f"Calibration failed in {block}, as a layer's inputs overflow. {remedy}") from None
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise TreadleError(f"Calibration diverged in {block}. {remedy}")
    save_file(tensors, folder / TENSORS)
    notes = {"format_version": FORMAT_VERSION, "silent": [f"{block}.{name}" for name in silent]}
    (folder / NOTES).write_text(json.dumps(notes))
    return dict(tensors)


@contextmanager
def _all_cores() -> Iterator[None]:
    """Use all cores while the other ranks wait, unless OMP_NUM_THREADS is set.

    The number of threads affects rounding, so it must not depend on the number of ranks.
    """
    before = torch.get_num_threads()
    torch.set_num_threads(before if "OMP_NUM_THREADS" in os.environ else hardware.cores())
    try:
        yield
    finally:
        torch.set_num_threads(before)
