"""The loop, with all that happens between its steps."""

import logging
from collections.abc import Callable
from contextlib import ExitStack, closing, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

from treadle.checkpoint.run_folder import RECIPE, RunFolder
from treadle.checkpoint.shards import Checkpoint, CheckpointWriter
from treadle.data.batches import Batcher, StoredBatches
from treadle.data.tokenizer import token_bytes
from treadle.distributed.mesh import DATA
from treadle.distributed.ranks import Ranks
from treadle.distributed.stopping import Pause, Stopper
from treadle.errors import DivergedError, MetricError
from treadle.evaluation.held_out import Score, score
from treadle.evaluation.rewards import Rewards
from treadle.files import write_text
from treadle.hardware import explaining_out_of_memory
from treadle.inference.sampler import Sampler
from treadle.metrics.display import Display
from treadle.metrics.gauges import Gauges
from treadle.metrics.records import Line, MetricsFile, Sink, leading_fields
from treadle.metrics.trackers import start_trackers
from treadle.optim import learning_rate
from treadle.planning import resume
from treadle.planning.auto import Plan
from treadle.planning.job import Job
from treadle.recipe import Recipe
from treadle.training import outputs
from treadle.training.build import Learner
from treadle.training.hooks import LogSteps, RequireLearning, SaveCheckpoints
from treadle.training.loop import train_steps
from treadle.training.rewarded import Rewarded
from treadle.training.rollouts import OwnReplies, Rollouts
from treadle.training.samples import live_sampler
from treadle.training.user_hooks import Run
from treadle.training.validation import (
    Task,
    Validate,
    is_out_of_patience,
)
from treadle.types import Objective, Progress
from treadle.user_code import UserFunction

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Training:
    job: Job
    plan: Plan
    stored: Recipe
    learner: Learner
    objective: Objective
    rewards: Rewards | None
    tasks: dict[str, Task]
    folder: RunFolder
    ranks: Ranks

    @cached_property
    def batcher(self) -> Batcher:
        shares = self.learner.wrapped.shares_prefix_on(self.learner.backend.device)
        return replace(make_batcher(self.job, self.plan, self.ranks), shares_prefixes=shares)

    @cached_property
    def source(self) -> StoredBatches | Rewarded | OwnReplies:
        job, settings = self.job, self.stored.rl
        if not self.stored.rollouts:
            return StoredBatches(self.batcher, job.dataset, job.total_rows)
        rollouts = Rollouts(job, self.sampler, self.learner)
        if settings and self.rewards:
            return Rewarded(rollouts, self.batcher, self.rewards, settings, self.folder)
        return OwnReplies(rollouts, self.batcher)

    @cached_property
    def sampler(self) -> Sampler:
        return live_sampler(self.job, self.learner.served)

    def scorers(self) -> dict[str, Callable[[int], Score]]:
        """By split, for those that have data. Each takes the step."""
        job, backend, settings = self.job, self.learner.backend, self.stored.eval
        sizes, has_own_size = token_bytes(job.tokenizer), settings.micro_batch and self.plan.takes_many
        batcher = replace(self.batcher, micro_rows=settings.micro_batch) if has_own_size else self.batcher

        def score_batches(batches: dict) -> Score:
            with explaining_out_of_memory(lambda: "Lower eval.micro_batch.") if has_own_size else nullcontext():
                return score(backend.model, self.objective, batches, sizes, backend.device, self.ranks)

        def score_split(split: str, sources: dict, step: int) -> Score:
            if isinstance(self.source, Rewarded):
                return self.source.score(split, step)
            if isinstance(self.source, OwnReplies):
                return self.source.score(split, score_batches)
            return score_batches({name: batcher.first_rows(rows, count) for name, (rows, count) in sources.items()})

        scorers: dict[str, Callable[[int], Score]] = {}
        for split in ("valid", "test"):
            if sources := job.scored(split):
                rows, limit = sum(len(each) for each, _ in sources.values()), sum(each for _, each in sources.values())
                if limit < rows:
                    log.info("Scoring the first %d of %d %s rows; eval.batches=null scores all.", limit, rows, split)
                scorers[split] = partial(score_split, split, sources)
        return scorers

    def run(
        self, progress: Progress, resumed: Checkpoint | None, scorers: dict, hooks: list[UserFunction], stopper: Stopper
    ) -> Pause | None:
        job, recipe, folder, ranks, backend = self.job, self.stored, self.folder, self.ranks, self.learner.backend
        models = outputs.model_writer(self.learner.wrapped, job, self.plan, recipe)

        def describe(checkpoint: Path, step: int) -> None:
            models.describe_checkpoint(checkpoint, step)
            write_text(checkpoint / RECIPE, recipe.to_yaml())

        def export(path: Path, step: int) -> None:
            models.save(path, step, backend.full_tensor, ranks)

        state = resume.checkpoint_state(job, recipe, resumed)
        run = Run(self.learner, job.tokenizer, self.plan.flops_per_token, ranks, stopper, state.get("hooks", {}))
        save_best = partial(export, folder.best)
        when = job.steps, job.validation_interval
        validate = Validate(scorers, self.tasks, lambda: self.sampler, recipe.eval, folder, save_best, *when)
        gives_up = partial(is_out_of_patience, progress, recipe.eval)
        writer = CheckpointWriter(folder.checkpoints, recipe.checkpoint.keep, ranks, describe)
        checkpoints = SaveCheckpoints(writer, backend, ranks, recipe.checkpoint, state)
        require_learning = RequireLearning(recipe, backend, job.steps)
        lr_of = partial(learning_rate, recipe.optim, job.steps)
        with ExitStack() as stack:
            metrics = self._open_metrics(stack, progress)
            self.learner.after_update(progress.step)
            if recipe.eval.at_start and not progress.step:
                metrics.write(
                    validate.competing(progress) if self.plan.calibration_tokens else validate.line("valid", 0)
                )
            if progress.owes_validation:
                metrics.write(validate(progress))
                if progress.step == recipe.train.stop_at and progress.step < job.steps:
                    checkpoints.save(progress, wait=True)
                    return Pause("train.stop_at", 0)
            last_step = progress.step if gives_up() else job.steps
            try:
                for step in train_steps(
                    self.source, lr_of, self.objective, backend, ranks, progress, last_step=last_step, seed=recipe.seed
                ):
                    of_transforms = self.learner.after_update(progress.step)
                    step.metrics.update(of_transforms if step.metrics else {})
                    line, valid = metrics.line(progress, step, always=bool(hooks or recipe.eval.patience)), None
                    logged: Line = {}
                    try:
                        require_learning(progress, step)
                        valid = validate(progress)
                        if hooks:
                            logged, state["hooks"] = run._call(hooks, line, valid)
                    finally:  # a step that ends the run is the one that the user wants to see
                        is_wanted = metrics.is_due(progress, step) or ((logged or gives_up()) and step.metrics)
                        metrics.write(line | logged if is_wanted else None, valid)
                    checkpoints(progress)
                    if progress.step < job.steps and gives_up():
                        log.info(
                            "Stopping early: %s has not improved in %d validations.",
                            recipe.eval.best,
                            recipe.eval.patience,
                        )
                        break
                    if progress.step < job.steps and (pause := stopper.pause_after(progress.step, ranks)):
                        checkpoints.save(progress, wait=True)
                        return pause
            except MetricError as error:
                checkpoints.save(progress, wait=True)
                raise MetricError(
                    f"{error}\nStep {progress.step} is saved. Fix it, and the same command resumes."
                ) from error
            except DivergedError:
                writer.commit_pending(wait=True, prune=False)  # its weights gave this loss, so the one before stays too
                ranks.on_main(partial(folder.note_divergence, progress.step))
                raise
            checkpoints.save(progress, wait=True)
            metrics.write(validate.line("test", progress.step))
            export(folder.final, progress.step)
        return None

    def _open_metrics(self, stack: ExitStack, progress: Progress) -> LogSteps:
        sinks: list[Sink] = []
        step = progress.step
        display = Display(step, self.job.steps, leading_fields(self.stored.to_dict())) if self.ranks.is_main else None
        if display:
            sinks = [
                stack.enter_context(closing(display)),
                MetricsFile(self.folder.metrics, step, progress.owes_validation),
            ]
            sinks += [stack.enter_context(closing(tracker)) for tracker in start_trackers(self.stored, step)]
        gauges = Gauges(self.learner.backend.device, self.plan.dtype, self.plan.flops_per_token, self.ranks)
        return LogSteps(sinks, display, self.stored.log.every, self.job.steps, gauges)


def make_batcher(job: Job, plan: Plan, ranks: Ranks) -> Batcher:
    place = ranks.mesh.index(DATA), ranks.mesh.size(DATA)
    return Batcher(job.global_batch, plan.micro_rows, plan.micro_tokens, ranks, *place)
