"""The reference's log-probabilities for preference tuning: computed once, before any update, and kept with the run."""

import hashlib
import logging
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import replace
from itertools import islice
from operator import attrgetter

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file
from torch import nn

from treadle.checkpoint.run_folder import RunFolder
from treadle.data.batches import Batcher
from treadle.distributed.ranks import Ranks
from treadle.errors import TreadleError
from treadle.evaluation.held_out import MICRO_BATCH_TOKENS
from treadle.files import digest, replacing, writing
from treadle.inference.generation import Generator
from treadle.inference.saved import Saved
from treadle.metrics.display import Tally
from treadle.model.assembly import int8_quantizer
from treadle.objectives.preference import reply_logprobs
from treadle.planning.auto import Plan
from treadle.planning.job import Job
from treadle.recipe import Recipe
from treadle.types import Row

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
ROWS_AT_ONCE = 64  # on a rank
DECIDING_KEYS = (  # beside the contents of the model and the data
    *("seed", "model.preset", "model.config", "model.load_in_4bit", "ternary", "train.precision"),
    *("tokenizer.special_tokens", "data.seq_len", "data.split", "data.min_valid"),
)


class Reference:
    def __init__(self, job: Job, plan: Plan, folder: RunFolder, step: int, ranks: Ranks) -> None:
        """`step` is the last that is already taken."""
        self._job, self._plan, self._file, self._step, self._ranks = job, plan, folder.reference, step, ranks
        assert plan.recipe.preference
        self._settings = plan.recipe.preference
        settings = [attrgetter(key)(plan.recipe) for key in DECIDING_KEYS]
        settings += ["from the fork"] if self._settings.common_start_cancels else []
        settings += ["int8"] if plan.recipe.train.int8 else []
        key = digest(job.fingerprints, job.corpus.are_pairs, settings)
        self._facts = {"format_version": str(FORMAT_VERSION), "key": key}
        self.values = ranks.on_main(self._stored)  # by example number; NaN where it is not known
        self._has_news = False

    def compute_with_other(self, path: str, batcher: Batcher) -> None:
        """Each rank loads it whole, and lets it go before the run's own model is built."""
        if next(self._missing(), None):
            recipe = self._plan.recipe
            changes = {"model.trust_remote_code": recipe.model.trust_remote_code}
            settings = Recipe().replace(
                changes | {"train.device": recipe.train.device, "train.precision": recipe.train.precision}
            )
            opened = Generator(
                Saved.find(path, settings), settings, seq_len=self._job.models.seq_len, ranks=self._ranks
            )
            served = self._ranks.together(lambda: opened.served)
            if recipe.train.int8:
                if not recipe.lora or recipe.lora.start_from or recipe.model.load_in_4bit:
                    log.warning(
                        "train.int8 rounds the reference otherwise than the model, so margins start with noise."
                    )
                model = served.wrapped.requires_grad_(False)
                int8_quantizer(model, recipe.model.trust_remote_code, served.device)(list(model.modules()))
            self.compute(served.wrapped, served.device, batcher)

    def compute(self, model: nn.Module, device: torch.device, batcher: Batcher) -> None:
        """What the rest of the run needs and is not known yet. `model` must be as the run first found it."""
        if not (total := sum(1 for _ in self._missing())):
            return
        log.info("Computing the reference's log-probabilities of %s rows.", f"{total:,}")
        if device.type == "cpu" and batcher.micro_tokens > 1:  # its budget is for activations, and none are kept
            batcher = replace(batcher, micro_tokens=max(batcher.micro_tokens, MICRO_BATCH_TOKENS["cpu"]))
        missing, size, was_training = self._missing(), ROWS_AT_ONCE * batcher.data_size, model.training
        model.eval()
        with (
            torch.no_grad(),
            torch.compiler.set_stance("force_eager"),
            closing(Tally(0, total, self._ranks.is_main)) as tally,
        ):
            while rows := list(islice(missing, size)):
                found: dict[int, float] = {}
                for batch in batcher.divide(rows[batcher.data_rank :: batcher.data_size]):
                    logprobs = reply_logprobs(model, batch.to(device), self._settings).tolist()
                    found |= (
                        {} if batch.is_dummy else {e["number"]: v for e, v in zip(batch.extras, logprobs, strict=True)}
                    )
                for part in self._ranks.gather(found):
                    if not np.isfinite(list(part.values())).all():
                        raise TreadleError(
                            "The reference's log-probabilities are not finite. Try a wider train.precision."
                        )
                    self.values[list(part)] = list(part.values())
                tally.add(0, len(rows))
        model.train(was_training)
        self._has_news = True

    def save(self) -> None:
        if self._has_news or not self._file.exists():
            with writing(self._file), replacing(self._file) as draft:
                save_file({"logprobs": self.values}, draft, self._facts | {"checksum": _checksum(self.values)})
                draft.chmod(self._file.parent.stat().st_mode & 0o666)  # as in `files.publish`

    def _stored(self) -> np.ndarray:
        with suppress(OSError, SafetensorError), safe_open(self._file, "np") as file:
            if file.metadata() == self._facts | {"checksum": _checksum(values := file.get_tensor("logprobs"))}:
                return values
        return np.full(self._job.corpus.example_numbers, np.nan, np.float32)

    def _missing(self) -> Iterator[Row]:
        seen = ~np.isnan(self.values)
        for row in self._needed():
            if not seen[number := row.extras[0]["number"]]:
                seen[number] = True
                yield row

    def _needed(self) -> Iterator[Row]:
        job = self._job
        rows = range(self._step * job.global_batch, job.total_rows)
        if len(rows) < len(job.dataset):
            yield from map(job.dataset.row, rows)
        else:  # each once, however many epochs there are
            yield from (source.row(slot) for source in job.sources for slot in range(len(source)))
        for split in ("valid", "test"):
            for source, count in job.scored(split).values():
                yield from map(source.row, range(count))


def _checksum(values: np.ndarray) -> str:
    return hashlib.sha256(values.tobytes()).hexdigest()
