"""One rank's part of a run: resolve the recipe, build the model, and drive the loop."""

import logging
import signal
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch

from treadle import user_code
from treadle.checkpoint.metadata import ModelMetadata, has_its_weights
from treadle.checkpoint.run_folder import RunFolder
from treadle.data.sources import Sources
from treadle.distributed import joining
from treadle.distributed.process import restoring_process
from treadle.distributed.ranks import Ranks
from treadle.distributed.stopping import Outcome, Pause
from treadle.errors import InputError
from treadle.evaluation.task_metrics import Metric, find_metrics
from treadle.hardware import explaining_out_of_memory
from treadle.inference.reward_model import reward_models
from treadle.metrics import logs
from treadle.metrics.records import read_lines
from treadle.planning import resume
from treadle.planning.advice import advice_text
from treadle.planning.auto import Plan
from treadle.planning.inputs import locate_data
from treadle.planning.job import Job
from treadle.planning.resolve import resolve
from treadle.recipe import Recipe
from treadle.training import out_of_memory, outputs
from treadle.training.build import Learner, build, checked_machine, self_checked
from treadle.training.calibrated_start import Start, calibrated_start
from treadle.training.driver import Training, make_batcher
from treadle.training.launch import Request
from treadle.training.objective import find_rewards, make_objective
from treadle.training.reference import Reference
from treadle.training.rewarded import Rewarded
from treadle.training.validation import (
    changed_measure,
    compare_with_best,
    held_out_tasks,
    is_out_of_patience,
)
from treadle.types import Progress
from treadle.user_code import UserFunction

log = logging.getLogger(__name__)


def run_rank(request: Request) -> Outcome:
    """Every rank goes through the same steps."""
    asked, restart, stopper = request.recipe, request.restart, request.stopper
    with ExitStack() as stack:
        enter = stack.enter_context
        enter(restoring_process())
        enter(stopper.catching(signal.SIGUSR1))
        ranks, device = enter(
            joining.joined(asked.train.device, asked.parallel.needs_group, *asked.parallel.group_sizes)
        )
        enter(logs.console(speak=ranks.is_main, info_on_stdout=True))
        rank_log = enter(logs.rank_log(ranks.rank))

        folder = RunFolder(Path(asked.output).absolute())
        ranks.on_main(lambda: enter(folder.claim()))
        ranks.each(folder.require_visible)
        if checkpoint := resume.starting_point(asked, folder, restart, ranks):
            asked = resume.inherit(asked, checkpoint)
        sources = ranks.together(partial(locate_data, asked))
        folder.protect_inputs(_inputs(asked, sources), restart)
        load = enter(user_code.loader())
        loss, hooks, metrics = ranks.together(partial(_user_functions, request, asked, load))
        plan = ranks.together(partial(resolve, asked, sources, checked_machine(asked, ranks, device), checkpoint))
        job, progress = plan.job, Progress(**checkpoint.state["progress"]) if checkpoint else Progress()
        assert job
        folder.protect_inputs(_inputs(plan.recipe, {}), restart)  # again, now that an adapter's base is known
        _require_same_inputs(job, ranks)
        before = Recipe.from_dict(checkpoint.state["recipe"]).eval if checkpoint else asked.eval
        changed = changed_measure(before, asked.eval) or (checkpoint and _changed_rows(job, checkpoint.state["rows"]))
        if changed and progress.step < job.steps:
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
        rewards = ranks.together(partial(find_rewards, plan, request.rewards, load, device, ranks))
        tasks = ranks.together(partial(held_out_tasks, job, metrics, rewards.names if rewards else []))
        plan = ranks.together(partial(out_of_memory.after_retries, self_checked(plan, ranks, device), folder))
        enter(explaining_out_of_memory(partial(advice_text, plan)))
        # The reference of preferences and RL is the model as it started, so a resumed run needs that too.
        needs_start = not (checkpoint and checkpoint.tensors) or plan.recipe.preference or plan.recipe.rl
        start = calibrated_start(job, plan, ranks, device) if needs_start else None
        learner, reference = _built_with_reference(job, plan, start, folder, progress.step, ranks, device)
        objective = make_objective(plan, loss, reference, learner, progress)
        if checkpoint and checkpoint.tensors:
            read_into, counters = checkpoint.read_into, checkpoint.state["counters"]
            learner.backend.restore(lambda shards: ranks.together(partial(read_into, shards)), counters)
            log.info("Resuming after step %d, from %s", progress.step, checkpoint.path)
        stored = outputs.stored_recipe(plan, folder, request.rows)
        training = Training(job, plan, stored, learner, objective, rewards, tasks, folder, ranks)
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
            outputs.samples(job, learner.served, lambda: training.sampler, folder, progress.step)
        if not pause or not pause.exit_code:  # a signal to stop leaves no time
            ranks.on_main(partial(outputs.report, folder))
        _conclude(folder, progress, pause, training)
        outcome = _outcome(folder, progress, pause, ranks)
        if not pause:
            ranks.on_main(partial(compare_with_best, folder, outcome.metrics, asked))
        return outcome


def _changed_rows(job: Job, total_rows: int) -> str | None:
    """With `eval.batches=auto`, a run that is extended from `total_rows` may score more."""
    before, now = ([count for _, count in job.scored("valid", rows).values()] for rows in (total_rows, None))
    return None if before == now else "eval.batches"


def _inputs(recipe: Recipe, sources: Sources) -> list[str | Path]:
    files = [file for located in sources.values() for source in located for file in source.files]
    optional = (recipe.distill, "teacher"), (recipe.lora, "start_from"), (recipe.preference, "reference")
    rewards = recipe.rl.rewards if recipe.rl else []
    models = [recipe.model.path, *(getattr(section, key, None) for section, key in optional), *reward_models(rewards)]
    functions = recipe.objective or "", *recipe.hooks, *recipe.eval.metrics, *rewards
    code = (reference.rpartition(":")[0] for reference in functions)
    return [*files, *filter(None, (*code, *models, recipe.tokenizer.path, recipe.tokenizer.chat_template))]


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


def _built_with_reference(
    job: Job, plan: Plan, start: Start | None, folder: RunFolder, step: int, ranks: Ranks, device: torch.device
) -> tuple[Learner, Reference | None]:
    """Until a checkpoint is restored, the model is as the run first found it, and so is its own reference."""
    if not (settings := plan.recipe.preference) or not settings.has_reference:
        return build(plan, ranks, device, start), None
    reference, batcher = Reference(job, plan, folder, step, ranks), make_batcher(job, plan, ranks)
    if settings.reference:
        reference.compute_with_other(settings.reference, batcher)
    learner = build(plan, ranks, device, start)
    reference.compute(learner.backend.model, device, batcher)
    return learner, reference


def _require_same_inputs(job: Job, ranks: Ranks) -> None:
    gathered = ranks.each(lambda: job.fingerprints)
    for rank, theirs in enumerate(gathered):
        if differing := [key for key in theirs if theirs[key] != gathered[0][key]]:
            raise InputError(f"{differing[0]} has other contents on rank {rank} than on rank 0. Copy it again.")


def _conclude(folder: RunFolder, progress: Progress, pause: Pause | None, training: Training) -> None:
    if isinstance(training.source, Rewarded):
        training.source.conclude(progress)
    elif progress.empty_steps:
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
