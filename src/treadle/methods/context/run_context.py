"""Everything that a method is given when its run starts."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from treadle.checkpoint.run_folder import RunFolder
from treadle.data.batching.batches import Batcher
from treadle.data.chat.tokenizer import token_bytes
from treadle.distributed.ranks import Ranks
from treadle.distributed.stopping import Stopper
from treadle.evaluation.held_out import Score, UnitScores, score
from treadle.hardware import explaining_out_of_memory
from treadle.inference.sampler import Sampler
from treadle.methods.context.job import Job
from treadle.methods.context.learner import Learner
from treadle.methods.context.rollouts import Rollouts, live_sampler
from treadle.methods.context.scored_rows import ScoredRows
from treadle.recipe import Recipe
from treadle.types import Batch, Objective, Progress


@dataclass(frozen=True)
class RunContext:
    """One rank's view of a run. Sampling, batching and scoring involve all ranks, so each must make the same calls."""

    job: Job
    recipe: Recipe  # with every `auto` resolved
    scored: Mapping[str, ScoredRows]  # the rows to score, for each held-out split that has data
    folder: RunFolder
    progress: Progress
    state: dict[str, Any]  # the method's own, which checkpoints keep as JSON; it must be the same on every rank
    stopper: Stopper
    ranks: Ranks
    device: torch.device
    plain_batcher: Batcher  # This batcher never shares prefixes between examples, and so suits any model.
    build_model: Callable[["RunContext"], Learner]
    save_weights: Callable[["RunContext", Path], None]  # writes the current model or adapter to a folder, on all ranks

    @cached_property
    def learner(self) -> Learner:
        """The model that is trained. It is built when first needed, so a method can use the memory before that."""
        return self.build_model(self)

    @cached_property
    def batcher(self) -> Batcher:
        """Divides rows into this rank's micro-batches, and shares common prefixes if the model supports that."""
        return replace(self.plain_batcher, shares_prefixes=self.learner.wrapped.shares_prefix_on(self.device))

    @cached_property
    def sampler(self) -> Sampler:
        return live_sampler(self.job, self.learner.served)

    @cached_property
    def rollouts(self) -> Rollouts:
        """Samples replies from the current weights, as the method's `traits.sampling` says."""
        return Rollouts(self.job, self.sampler, self.learner)

    @cached_property
    def eval_batcher(self) -> Batcher:
        """The batcher for validation. It uses any `eval.micro_batch`, unless the model takes one example at a time."""
        size, takes_many = self.recipe.eval.micro_batch, all(each.packed for each in self.learner.wrapped.members)
        return replace(self.batcher, micro_rows=size) if size and takes_many else self.batcher

    def score(
        self, objective: Objective, batches: Mapping[str, Iterable[Batch]], units: UnitScores | None = None
    ) -> Score:
        """Return the objective's loss on held-out batches, which are given by source."""
        has_own_size = self.eval_batcher is not self.batcher
        with explaining_out_of_memory(lambda: "Lower eval.micro_batch.") if has_own_size else nullcontext():
            return score(
                self.learner.backend.model, objective, batches, self._token_bytes, self.device, self.ranks, units
            )

    @cached_property
    def _token_bytes(self) -> np.ndarray:
        return token_bytes(self.job.tokenizer)
