"""The interface of a training method. docs/extending.md shows how to write one."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch

from treadle.data.compiled import CompiledSource
from treadle.data.corpus import Corpus
from treadle.data.kinds import Prompts, WithColumns
from treadle.data.store.prompts import Prompt
from treadle.distributed.ranks import Ranks
from treadle.errors import InputError
from treadle.evaluation.held_out import Score, Units, UnitScores
from treadle.evaluation.task_metrics import Judged, MetricScorer
from treadle.inference.sampler import Request, Sampling
from treadle.methods.context.frozen_models import FrozenModel
from treadle.methods.context.job import Job
from treadle.methods.context.rollouts import shared_replies
from treadle.methods.context.run_context import RunContext
from treadle.methods.own_objective import OwnObjective
from treadle.model.next_token import NextToken
from treadle.recipe import Recipe
from treadle.types import SUPERVISED, Batch, Objective, StepBatches, Traits
from treadle.wording import counted

log = logging.getLogger(__name__)


class Running:
    """A method while it runs, which supplies the objective, each step's batches and the held-out score.

    This base class trains on the data's rows as they are. Subclass it to train on anything else.
    """

    def __init__(self, run: RunContext, objective: Objective | Callable | None = None) -> None:
        """Set the objective, which may be a function of (logprobs, batch). The default is next-token cross-entropy."""
        self.run, config = run, run.job.models.config
        self.objective: Any = objective or NextToken(config)
        if not hasattr(self.objective, "denominator"):
            self.objective = OwnObjective(config, self.objective)
        if run.job.traits.sampling and (type(self).batches is Running.batches or type(self).score is Running.score):
            raise InputError("A method that samples must start a Running that defines both batches and score.")
        self._prefetched: dict[int, list[Batch]] = {}

    def batches(self, step: int) -> StepBatches:
        """Return this rank's part of a step. Every rank calls this when the step is due, so it may use the model."""
        return StepBatches(self._prefetched.pop(step) if step in self._prefetched else self._from_the_data(step))

    def prefetch(self, step: int) -> None:
        """Prepare a step's batches early. The device is still busy with the previous step, whose hooks have not run."""
        self._prefetched = {} if self.run.job.traits.sampling else {step: self._from_the_data(step)}

    def before_update(self, step: int) -> None:
        """Finish whatever needs the weights as they were when the step began. Every rank calls this once a step."""

    def judged(self, prompts: Sequence[Prompt], scorer: MetricScorer, sampling: Sampling) -> list[Judged]:
        """Return the model's reply to each held-out prompt with its task metrics' scores, on every rank.

        The ranks share the generation. Only the first rank judges, so a metric sees the same calls with any number of
        ranks.
        """
        requests = [Request(prompt.ids, tools=tuple(prompt.tools), pictures=prompt.pictures) for prompt in prompts]
        answered = list(zip(prompts, shared_replies(self.run.sampler, requests, sampling), strict=True))
        scores = self.run.ranks.on_main(lambda: [scores for *_, scores in scorer.scored(answered)])
        return [(*pair, own) for pair, own in zip(answered, scores, strict=True)]

    def score(self, split: str, step: int) -> tuple[Score, Units]:
        """Return the score of a held-out split, and each example's part of it, by which two steps are compared."""
        scored, batcher = self.run.scored[split], self.run.eval_batcher
        batches = {name: batcher.first_rows(rows, count) for name, (rows, count) in scored.sources.items()}
        units = UnitScores(scored.passage_tokens)
        return self.run.score(self.objective, batches, units), units.gathered(self.run.ranks)

    def save_files(self) -> None:
        """Write any files of the method's own. The first rank calls this before training, once the folder is ready."""

    def conclude(self) -> None:
        """Log what the user should know when the run ends or pauses."""
        if steps := self.run.progress.empty_steps:
            log.warning("%s had no targets, and made no update.", counted(steps, "step"))

    def _from_the_data(self, step: int) -> list[Batch]:
        return self.run.batcher.step(self.run.job.dataset, self.run.job.total_rows, step)


class Method:
    """A way to train: what it reads, which other models it needs, and what it minimises.

    A method is made from a recipe, and is made again whenever the recipe changes, so making one must be cheap.
    """

    traits: Traits = SUPERVISED
    max_tokens_key: str | None = None  # the recipe's key for the longest reply, whose default rises to fit the data
    code: Sequence[str] = ()  # the user's functions that decide the validation loss, as the recipe names them
    score_names: Sequence[str] = ()  # what validation reports beside the headline; `load` may set this
    zero_gradient_advice: str | None = None  # what to tell the user if the run stops because every gradient is zero

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe

    def resolve(self) -> dict[str, Any]:
        """Return the values that the method gives to dotted keys of the recipe, or raise `InputError` to refuse it."""
        return {}

    def resolve_from_code(self, find: Callable[[str, str], Any]) -> dict[str, Any]:
        """Return the values of dotted keys that follow from the user's code, which only a training command loads."""
        return {}

    def examples(self) -> type[CompiledSource]:
        """Return the class that reads the data, which decides whether rows are examples, pairs or prompts."""
        if self.traits.sampling:
            return Prompts
        return WithColumns if self.traits.by_target else CompiledSource

    def resolve_from_data(self, corpus: Corpus) -> dict[str, Any]:
        """Return the values of dotted keys that follow from the data, such as a classifier's labels."""
        return {}

    def frozen_models(self) -> Sequence[FrozenModel]:
        """Return the other models that the method needs, such as a teacher or a reward model."""
        return ()

    def not_inherited(self) -> Sequence[str]:
        """Return the keys that a resumed run must not take from its checkpoint, such as those that name code."""
        return ()

    def as_compared(self) -> dict[str, Any]:
        """Return the values to compare on resuming in place of those of some keys, so that the keys may differ.

        The paths of frozen models may always differ, and need not be listed.
        """
        return {}

    def load(
        self, job: Job, find: Callable[[str, str], Any], device: torch.device, dtype: torch.dtype, ranks: Ranks
    ) -> None:
        """Load and check the user's code, before any of the model's weights are read.

        `find(reference, key)` returns the function that a key of the recipe names.
        """

    def unload(self) -> None:
        """Stop any threads or servers that the method started. This is called however the run ends."""

    def start(self, run: RunContext) -> Running:
        """Return the object that supplies the steps. Any checkpoint is restored only after this call.

        The model is therefore as it was before step 1. A resumed ternary run repeats its calibration for this only if
        `traits.needs_start` is set.
        """
        return Running(run)
