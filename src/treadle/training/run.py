"""One rank's part of a run: resolve the recipe, build the model, and drive the loop."""

import logging
import signal
from collections.abc import Callable
from contextlib import ExitStack, closing, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import torch

from treadle import user_code
from treadle.checkpoint.metadata import ModelMetadata, has_its_weights
from treadle.checkpoint.run_folder import RECIPE, RunFolder
from treadle.checkpoint.shards import Checkpoint, CheckpointWriter
from treadle.data.batches import Batcher
from treadle.data.sources import Sources
from treadle.data.tokenizer import token_bytes
from treadle.distributed import joining
from treadle.distributed.mesh import DATA
from treadle.distributed.process import restoring_process
from treadle.distributed.ranks import Ranks
from treadle.distributed.stopping import Outcome, Pause, Stopper
from treadle.errors import DivergedError, InputError, MetricError
from treadle.evaluation.held_out import Score, score
from treadle.evaluation.task_metrics import Metric, find_metrics
from treadle.files import write_text
from treadle.hardware import explaining_out_of_memory
from treadle.inference.sampler import Sampler
from treadle.metrics import logs
from treadle.metrics.display import Display
from treadle.metrics.gauges import Gauges
from treadle.metrics.records import Line, MetricsFile, Sink, read_lines
from treadle.metrics.trackers import start_trackers
from treadle.model.wrapper import has_router
from treadle.objectives.custom import Custom
from treadle.objectives.distillation import Distillation
from treadle.objectives.next_token import NextToken
from treadle.objectives.preference import Kto, Pairwise
from treadle.optim import learning_rate
from treadle.planning import resume
from treadle.planning.advice import advice_text
from treadle.planning.auto import Plan
from treadle.planning.inputs import locate_data
from treadle.planning.job import Job
from treadle.planning.resolve import resolve
from treadle.recipe import Recipe
from treadle.training import out_of_memory, outputs
from treadle.training.build import Learner, build, checked_machine, self_checked
from treadle.training.hooks import LogSteps, RequireLearning, SaveCheckpoints
from treadle.training.launch import Request
from treadle.training.loop import train_steps
from treadle.training.reference import Reference
from treadle.training.samples import live_sampler
from treadle.training.user_hooks import Run
from treadle.training.validation import (
    Task,
    Validate,
    changed_measure,
    compare_with_best,
    held_out_tasks,
    is_out_of_patience,
)
from treadle.types import Objective, Progress
from treadle.user_code import UserFunction

log = logging.getLogger(__name__)


def run_rank(request: Request) -> Outcome:
    """Every rank goes through the same steps."""
    asked, restart, stopper = request.recipe, request.restart, request.stopper
    with ExitStack() as stack:
        enter = stack.enter_context
        enter(restoring_process())
        enter(stopper.catching(signal.SIGUSR1))
        ranks, device = enter(joining.joined(asked.train.device, asked.parallel.needs_group, asked.parallel.shard_size))
        enter(logs.console(speak=ranks.is_main, info_on_stdout=True))
        rank_log = enter(logs.rank_log(ranks.rank))

        folder = RunFolder(Path(asked.output).absolute())
        ranks.on_main(lambda: enter(folder.claim()))
        ranks.each(folder.require_visible)
        if checkpoint := resume.starting_point(asked, folder, restart, ranks):
            asked = resume.inherit(asked, checkpoint)
        sources = ranks.together(partial(locate_data, asked))
        folder.protect_inputs(_inputs(asked, sources), restart)
        loss, hooks, metrics = ranks.together(partial(_user_functions, request, asked, enter(user_code.loader())))
        plan = ranks.together(partial(resolve, asked, sources, checked_machine(asked, ranks, device), checkpoint))
        job, progress = plan.job, Progress(**checkpoint.state["progress"]) if checkpoint else Progress()
        assert job
        folder.protect_inputs(_inputs(plan.recipe, {}), restart)  # again, now that an adapter's base is known
        _require_same_inputs(job, ranks)
        before = Recipe.from_dict(checkpoint.state["recipe"]).eval if checkpoint else asked.eval
        if (changed := changed_measure(before, asked.eval)) and progress.step < job.steps:
            log.info("%s has changed, so best/ is chosen among the validations from here on.", changed)
            progress.best_loss, progress.stale_validations = None, 0
        if (
            (progress.step == job.steps or is_out_of_patience(progress, asked.eval))
            and progress.step == ModelMetadata.read(folder.final).step
            and has_its_weights(folder.final)
            and not restart
        ):
            key = "train.steps" if progress.step == job.steps else "eval.patience"
            log.info("The run is finished: its model is %s. Raise %s to extend it.", folder.final, key)
            if changed or len(asked.eval.metrics) > len(before.metrics):
                log.warning("A finished run is not validated again. `treadle eval` judges its models.")
            return _outcome(folder, progress, None, ranks)

        job.report()
        if not checkpoint:
            ranks.on_main(job.corpus.report_held_out)
        tasks = ranks.together(partial(held_out_tasks, job, metrics))
        plan = ranks.together(partial(out_of_memory.after_retries, self_checked(plan, ranks, device), folder))
        enter(explaining_out_of_memory(partial(advice_text, plan)))
        learner, reference = _built_with_reference(job, plan, folder, progress.step, ranks, device)
        if checkpoint and checkpoint.tensors:
            read_into, counters = checkpoint.read_into, checkpoint.state["counters"]
            learner.backend.restore(lambda shards: ranks.together(partial(read_into, shards)), counters)
            log.info("Resuming after step %d, from %s", progress.step, checkpoint.path)
        stored = outputs.stored_recipe(plan, folder, request.rows)
        training = Training(job, plan, stored, learner, _objective(plan, loss, reference), tasks, folder, ranks)
        scorers = training.scorers()

        # Nothing in the output has changed up to here, so a refused run leaves no trace.
        ranks.on_main(partial(outputs.open_folder, folder, stored, request.rows, restart))
        if reference:
            ranks.on_main(reference.save)
        rank_log.start(folder.log_file(ranks.rank))
        if not ranks.on_main(folder.best.exists):  # as after `train.resume` into a new output
            progress.best_loss, progress.stale_validations = None, 0
        enter(stopper.catching(signal.SIGTERM, signal.SIGINT, signal.SIGHUP))
        enter(out_of_memory.retrying(plan, folder, progress, stopper))
        pause = training.run(progress, checkpoint, scorers, hooks, stopper)
        if not pause and asked.log.samples:
            outputs.samples(job, training.sampler, folder, progress.step)
        if not pause or not pause.exit_code:  # a signal to stop leaves no time
            ranks.on_main(partial(outputs.report, folder))
        _conclude(folder, progress, pause)
        outcome = _outcome(folder, progress, pause, ranks)
        if not pause:
            ranks.on_main(partial(compare_with_best, folder, outcome.metrics, asked.eval))
        return outcome


@dataclass(frozen=True)
class Training:
    """The loop, with all that happens between its steps."""

    job: Job
    plan: Plan
    stored: Recipe
    learner: Learner
    objective: Objective
    tasks: dict[str, Task]
    folder: RunFolder
    ranks: Ranks

    @cached_property
    def batcher(self) -> Batcher:
        return _batcher(self.job, self.plan, self.ranks)

    @cached_property
    def sampler(self) -> Sampler:
        return live_sampler(self.job, self.learner.served)

    def scorers(self) -> dict[str, Callable[[], Score]]:
        """By split, for those that have data."""
        job, backend, settings = self.job, self.learner.backend, self.stored.eval
        sizes, has_own_size = token_bytes(job.tokenizer), settings.micro_batch and self.plan.takes_many
        batcher = replace(self.batcher, micro_rows=settings.micro_batch) if has_own_size else self.batcher

        def score_split(sources: dict) -> Score:
            batches = {name: batcher.first_rows(rows, count) for name, (rows, count) in sources.items()}
            with explaining_out_of_memory(lambda: "Lower eval.micro_batch.") if has_own_size else nullcontext():
                return score(backend.model, self.objective, batches, sizes, backend.device, self.ranks)

        scorers: dict[str, Callable[[], Score]] = {}
        for split in ("valid", "test"):
            if sources := job.scored(split):
                rows, limit = sum(len(each) for each, _ in sources.values()), sum(each for _, each in sources.values())
                if limit < rows:
                    log.info("Scoring the first %d of %d %s rows; eval.batches=null scores all.", limit, rows, split)
                scorers[split] = partial(score_split, sources)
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
        validate = Validate(scorers, self.tasks, lambda: self.sampler, recipe.eval, folder, save_best, job.steps)
        gives_up = partial(is_out_of_patience, progress, recipe.eval)
        writer = CheckpointWriter(folder.checkpoints, recipe.checkpoint.keep, ranks, describe)
        checkpoints = SaveCheckpoints(writer, backend, ranks, recipe.checkpoint, state)
        require_learning = RequireLearning(recipe, backend, job.steps)
        batches_of = partial(self.batcher.step, job.dataset, job.total_rows)
        lr_of = partial(learning_rate, recipe.optim, job.steps)
        with ExitStack() as stack:
            metrics = self._open_metrics(stack, progress)
            self._after_update(progress.step)
            if recipe.eval.at_start and not progress.step:
                metrics.write(validate.line("valid", 0))
            if progress.owes_validation:
                metrics.write(validate(progress))
                if progress.step == recipe.train.stop_at and progress.step < job.steps:
                    checkpoints.save(progress, wait=True)
                    return Pause("train.stop_at", 0)
            last_step = progress.step if gives_up() else job.steps
            try:
                for step in train_steps(
                    batches_of, lr_of, self.objective, backend, ranks, progress, last_step=last_step, seed=recipe.seed
                ):
                    of_transforms = self._after_update(progress.step)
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

    def _after_update(self, step: int) -> dict[str, float]:
        return {name: value for each in self.learner.transforms for name, value in each.after_update(step).items()}

    def _open_metrics(self, stack: ExitStack, progress: Progress) -> LogSteps:
        sinks: list[Sink] = []
        step = progress.step
        display = Display(step, self.job.steps) if self.ranks.is_main else None
        if display:
            sinks = [
                stack.enter_context(closing(display)),
                MetricsFile(self.folder.metrics, step, progress.owes_validation),
            ]
            sinks += [stack.enter_context(closing(tracker)) for tracker in start_trackers(self.stored, step)]
        gauges = Gauges(self.learner.backend.device, self.plan.dtype, self.plan.flops_per_token, self.ranks)
        return LogSteps(sinks, display, self.stored.log.every, self.job.steps, gauges)


def _inputs(recipe: Recipe, sources: Sources) -> list[str | Path]:
    files = [file for located in sources.values() for source in located for file in source.files]
    models: tuple = (
        recipe.model.path,
        getattr(recipe.distill, "teacher", None),
        getattr(recipe.lora, "start_from", None),
    )
    models = (*models, getattr(recipe.preference, "reference", None))
    code = (reference.rpartition(":")[0] for reference in filter(None, (recipe.objective, *recipe.hooks)))
    metrics = (reference.rpartition(":")[0] for reference in recipe.eval.metrics if ":" in reference)
    return [*files, *code, *metrics, *filter(None, (*models, recipe.tokenizer.path, recipe.tokenizer.chat_template))]


def _user_functions(
    request: Request, recipe: Recipe, load: Callable
) -> tuple[UserFunction | None, list[UserFunction], list[Metric]]:
    objective = request.objective
    if recipe.objective and objective is None:
        objective = load(recipe.objective, "objective")
    loss = UserFunction.of("objective", objective, "logprobs", "batch") if recipe.objective else None
    hooks = [*(load(reference, "hooks") for reference in recipe.hooks), *request.hooks]
    metrics = find_metrics([request.metrics.get(name, name) for name in recipe.eval.metrics], load, "eval.metrics")
    return loss, [UserFunction.of("hook", hook, "run") for hook in hooks], metrics


def _batcher(job: Job, plan: Plan, ranks: Ranks) -> Batcher:
    place = ranks.mesh.index(DATA), ranks.mesh.size(DATA)
    return Batcher(job.global_batch, plan.micro_rows, plan.micro_tokens, ranks, *place)


def _built_with_reference(
    job: Job, plan: Plan, folder: RunFolder, step: int, ranks: Ranks, device: torch.device
) -> tuple[Learner, Reference | None]:
    """Until a checkpoint is restored, the model is as the run first found it, and so is its own reference."""
    if not (settings := plan.recipe.preference) or not settings.has_reference:
        return build(plan, ranks, device), None
    reference, batcher = Reference(job, plan, folder, step, ranks), _batcher(job, plan, ranks)
    if settings.reference:
        reference.compute_with_other(settings.reference, batcher)
    learner = build(plan, ranks, device)
    reference.compute(learner.backend.model, device, batcher)
    with learner.backend.gathered():  # on leaving, FSDP drops what a forward pass kept, which a restore would miss
        return learner, reference


def _objective(plan: Plan, loss: UserFunction | None, reference: Reference | None) -> Objective:
    config, distill = plan.models.config, plan.recipe.distill
    if settings := plan.recipe.preference:
        if has_router(config):
            log.info("Preference tuning leaves out the router's aux_loss.")
        return (Kto if settings.loss == "kto" else Pairwise)(settings, reference.values if reference else np.zeros(0))
    objective = Custom(config, loss) if loss else Distillation(config, distill) if distill else NextToken(config)
    if has_router(config) and not objective.router_weight:
        log.info("The router's aux_loss is logged but not minimised; model.config.output_router_logits=true adds it.")
    return objective


def _require_same_inputs(job: Job, ranks: Ranks) -> None:
    gathered = ranks.each(lambda: job.fingerprints)
    for rank, theirs in enumerate(gathered):
        if differing := [key for key in theirs if theirs[key] != gathered[0][key]]:
            raise InputError(f"{differing[0]} has other contents on rank {rank} than on rank 0. Copy it again.")


def _conclude(folder: RunFolder, progress: Progress, pause: Pause | None) -> None:
    if progress.empty_steps:
        log.warning("%d steps had no targets and were skipped.", progress.empty_steps)
    if progress.overflow_steps:
        log.warning("%d steps overflowed in fp16 and were skipped.", progress.overflow_steps)
    if pause:
        log.info("Paused after step %d by %s. The same command resumes.", progress.step, pause.reason)
    else:
        log.info(
            "Finished %s tokens in %.0f s. The model is %s", f"{progress.tokens:,}", progress.seconds, folder.final
        )


def _outcome(folder: RunFolder, progress: Progress, pause: Pause | None, ranks: Ranks) -> Outcome:
    lines = ranks.on_main(partial(read_lines, folder.metrics))
    reason, exit_code = pause or ("", 0)
    return Outcome(folder.path, progress.step, not pause, exit_code, lines, reason)
