"""The reference model's log-probabilities for preference tuning.

They are computed once, before any update, and saved in the run's folder.
"""

import hashlib
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from dataclasses import replace
from itertools import chain, islice
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file
from torch import nn

from treadle.checkpoint.trained_prompts import name_of
from treadle.data.batching.batches import Batcher
from treadle.distributed.stopping import STOPPING_SIGNALS, Paused
from treadle.errors import InputError, TreadleError
from treadle.files import digest, replacing, writing
from treadle.inference.generation import Generator
from treadle.inference.saved import Saved
from treadle.inference.scorer import MICRO_BATCH_TOKENS
from treadle.methods.context.frozen_models import FrozenModel
from treadle.methods.context.run_context import RunContext
from treadle.methods.method import Running
from treadle.methods.preference.losses import reply_logprobs
from treadle.metrics.display import RowProgress
from treadle.model.loading.config import Models
from treadle.model.quantization.weight_formats import int8_quantizer
from treadle.pictures.processor import require_same_processor
from treadle.recipe import Recipe
from treadle.recipe.schema import Preference
from treadle.types import Row
from treadle.wording import counted

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
ROWS_AT_ONCE = 64  # the rows that each rank scores between checks for a stop signal
SECONDS_BETWEEN_SAVES = 300
DECIDING_KEYS = (  # The saved values are reused only if these keys, the model and the data are all unchanged.
    *("seed", "model.preset", "model.config", "model.load_in_4bit", "ternary", "train.precision"),
    *("tokenizer.special_tokens", "data.seq_len", "data.split", "data.min_valid"),
)


class ReferenceModel(FrozenModel):
    """The model that `preference.reference` names. It is freed before training, so it adds nothing to the plan."""

    def check(self, models: Models, tokenizer: Any, largest_id: int) -> None:
        saved, path = self._saved(), self.folders[0]
        if saved.tokenizer.get_vocab() != tokenizer.get_vocab() or largest_id >= saved.vocab_size:
            raise InputError(f"{self.key}: {path} has another tokenizer than the model. Leave the key out.")
        self._require_context(saved.config, models)
        if models.processor:
            require_same_processor(
                models.processor, self._saved(self.recipe.data.max_pixels).chat_format.processor, path
            )

    def fingerprint(self, cache: Path) -> str:
        return self._saved().fingerprint(cache)

    def _saved(self, max_pixels: int | None = None) -> Saved:
        keys = {"model.trust_remote_code": self.recipe.model.trust_remote_code, "data.max_pixels": max_pixels}
        return Saved.find(self.folders[0], Recipe().replace(keys))


class Reference(Running):
    """Runs preference tuning with a reference model, whose log-probability of each example is kept in `values`."""

    def __init__(self, run: RunContext, preference: Preference) -> None:
        super().__init__(run)
        job, recipe = run.job, run.recipe
        self._settings, self._saved_at = preference, time.monotonic()
        settings = [attrgetter(key)(recipe) for key in DECIDING_KEYS]
        settings += ["from the fork"] if self._settings.shared_prefix_cancels else []
        settings += ["int8"] if recipe.train.int8 else []
        if job.corpus.chat_format.version > 2:  # KTO's partners depend on the split
            data = recipe.data
            settings += [data.split_by, data.truncate, name_of(job.corpus.learnt_before), job.corpus.division.seen]
        key = digest(job.fingerprints, preference.loss != "kto", settings)
        self._metadata = {"format_version": str(FORMAT_VERSION), "key": key}
        self.values = run.ranks.on_main(self._stored)  # by example number; NaN where it is not known
        self._has_unsaved_values = run.folder.partial_reference.exists()

    def compute_with_model_at(self, path: str) -> None:
        """Compute the missing values with the reference model at `path`.

        Each rank loads that model whole, and frees it before the run's own model is built.
        """
        if next(self._all_missing(), None):
            recipe = self.run.recipe
            keys = "model.trust_remote_code", "train.device", "train.precision", "data.max_pixels"
            settings = Recipe().replace({key: attrgetter(key)(recipe) for key in keys})
            opened = Generator(
                Saved.find(path, settings), settings, seq_len=self.run.job.models.longest_sequence, ranks=self.run.ranks
            )
            served = self.run.ranks.together(lambda: opened.served)
            if recipe.train.int8:
                if not recipe.lora or recipe.lora.start_from or recipe.model.load_in_4bit:
                    log.warning(
                        "train.int8 rounds the reference otherwise than the model, so margins start with noise."
                    )
                model = served.wrapped.requires_grad_(False)
                int8_quantizer(model, recipe.model.trust_remote_code, served.device)(list(model.modules()))
            self.compute(served.wrapped)

    def compute(
        self, model: nn.Module, as_in_training: Callable[[], AbstractContextManager[object]] = nullcontext
    ) -> None:
        """Compute the log-probabilities that the rest of the run needs and that are not known yet.

        `model` must have its starting weights. Inside the context `as_in_training`, it must compute what the first step
        will, which differs from eval mode while ternary layers warm up.
        """
        if not (total := sum(1 for _ in self._all_missing())):
            return
        log.info("Computing the reference's log-probabilities of %s.", counted(total, "row"))
        batcher = self.run.plain_batcher
        if self.run.device.type == "cpu" and batcher.micro_tokens > 1:
            # No activations are kept, so batches can be larger.
            batcher = replace(batcher, micro_tokens=max(batcher.micro_tokens, MICRO_BATCH_TOKENS["cpu"]))
        was_training, self._has_unsaved_values = model.training, True
        model.eval()
        with (
            torch.no_grad(),
            torch.compiler.set_stance("force_eager"),
            self.run.stopper.catching(*STOPPING_SIGNALS),
            closing(RowProgress(0, total, self.run.ranks.is_main)) as tally,
        ):
            for needed, state in ((self._training_rows(), as_in_training), (self._held_out_rows(), nullcontext)):
                missing = self._missing(needed)
                with state():
                    while rows := list(islice(missing, ROWS_AT_ONCE * batcher.data_size)):
                        self._fill(rows, model, batcher)
                        tally.add(0, len(rows))
                        self._keep_progress()
        model.train(was_training)

    def save_files(self) -> None:
        if self._has_unsaved_values or not self.run.folder.reference.exists():
            self._write(self.run.folder.reference)
        self.run.folder.partial_reference.unlink(missing_ok=True)

    def _fill(self, rows: list[Row], model: nn.Module, batcher: Batcher) -> None:
        found: dict[int, float] = {}
        for batch in batcher.divide(rows[batcher.data_rank :: batcher.data_size]):
            logprobs = reply_logprobs(model, batch.to(self.run.device), self._settings).tolist()
            found |= {} if batch.is_dummy else {e["number"]: v for e, v in zip(batch.extras, logprobs, strict=True)}
        for part in self.run.ranks.gather(found):
            if not np.isfinite(list(part.values())).all():
                raise TreadleError("The reference's log-probabilities are not finite. Try a wider train.precision.")
            self.values[list(part)] = list(part.values())

    def _keep_progress(self) -> None:
        """Save the values so far at intervals and before a pause, so that a signal or a kill does not lose them."""
        pause = self.run.stopper.pause_after(None, self.run.ranks)
        if pause or self.run.ranks.any(time.monotonic() - self._saved_at > SECONDS_BETWEEN_SAVES):
            self.run.ranks.on_main(lambda: self._write(self.run.folder.partial_reference))
            self._saved_at = time.monotonic()
        if pause:
            raise Paused(pause)

    def _write(self, file: Path) -> None:
        with writing(file), replacing(file) as draft:
            save_file({"logprobs": self.values}, draft, self._metadata | {"checksum": _checksum(self.values)})
            draft.chmod(file.parent.stat().st_mode & 0o666)  # as in `files.publish`

    def _stored(self) -> np.ndarray:
        """Return the values that an earlier launch saved for the same inputs, or else NaN for every example."""
        # The first file began as a copy of the second.
        for path in (self.run.folder.partial_reference, self.run.folder.reference):
            with suppress(OSError, SafetensorError), safe_open(path, "np") as file:
                if file.metadata() == self._metadata | {"checksum": _checksum(values := file.get_tensor("logprobs"))}:
                    return values
        return np.full(self.run.job.corpus.example_numbers, np.nan, np.float32)

    def _missing(self, needed: Iterator[Row]) -> Iterator[Row]:
        """Yield those of the rows whose values are not known yet, each only once."""
        seen = ~np.isnan(self.values)
        for row in needed:
            if not seen[number := row.extras[0]["number"]]:
                seen[number] = True
                yield row

    def _all_missing(self) -> Iterator[Row]:
        return self._missing(chain(self._training_rows(), self._held_out_rows()))

    def _training_rows(self) -> Iterator[Row]:
        job = self.run.job
        rows = range(self.run.progress.step * job.global_batch, job.total_rows)
        if len(rows) < len(job.dataset):
            return map(job.dataset.row, rows)
        # With an epoch or more to go, every row is needed, and each only once.
        return (source.row(slot) for source in job.sources for slot in range(len(source)))

    def _held_out_rows(self) -> Iterator[Row]:
        for split in ("valid", "test"):
            for source, count in self.run.job.scored(split).values():
                yield from map(source.row, range(count))


def _checksum(values: np.ndarray) -> str:
    return hashlib.sha256(values.tobytes()).hexdigest()
