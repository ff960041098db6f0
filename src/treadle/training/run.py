"""One rank's part of a run: resolve the recipe, build the model, and drive the loop."""

import logging
import signal
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

from treadle import user_code
from treadle.checkpoint.metadata import ModelMetadata, has_its_weights
from treadle.checkpoint.run_folder import RunFolder
from treadle.data.batching.batches import Batcher
from treadle.data.sources.locating import Sources
from treadle.distributed import joining
from treadle.distributed.mesh import DATA
from treadle.distributed.process import restoring_process
from treadle.distributed.ranks import Ranks
from treadle.distributed.stopping import STOPPING_SIGNALS, Outcome, Pause, Paused
from treadle.errors import InputError
from treadle.evaluation.task_metrics import Metric, find_metrics
from treadle.hardware import explaining_out_of_memory
from treadle.methods import Running, method_of, with_own_method
from treadle.methods.context.job import Job
from treadle.methods.context.learner import Learner
from treadle.methods.context.run_context import RunContext
from treadle.methods.context.scored_rows import ScoredRows, report_scored_rows, scored_rows
from treadle.metrics import logs
from treadle.metrics.records import read_lines
from treadle.model.wrapper import has_router
from treadle.planning import resume
from treadle.planning.advice import advice_text
from treadle.planning.auto import Plan
from treadle.planning.inputs.opening import locate_data
from treadle.planning.inputs.ternary import with_default_validation
from treadle.planning.resolve import resolve
from treadle.recipe import Recipe
from treadle.recipe.parsing import read_mapping
from treadle.report.best_scores import BestScores
from treadle.training import out_of_memory, outputs
from treadle.training.build import checked_machine, self_checked
from treadle.training.conclusion import report_result
from treadle.training.driver import Training
from treadle.training.hooks.best_model import measure_of
from treadle.training.hooks.saved_weights import restore
from treadle.training.hooks.validation import held_out_tasks, is_out_of_patience
from treadle.training.request import Request
from treadle.training.starting_model import StartingModel
from treadle.training.ternary.own_text import with_own_text
from treadle.types import Progress
from treadle.user_code import UserFunction
from treadle.wording import counted

log = logging.getLogger(__name__)


def run_rank(request: Request) -> Outcome:
    """Take one rank through a whole run. Every rank goes through the same steps."""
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

        # Find the run's inputs, and resolve its recipe to a plan.
        folder = RunFolder(Path(asked.output).absolute())
        ranks.on_main(lambda: enter(folder.claim()))
        ranks.each(folder.require_visible)
        find = enter(user_code.loader(request.passed))
        asked = ranks.together(partial(with_own_method, asked, find))
        if checkpoint := resume.starting_point(asked, folder, restart, ranks):
            asked = resume.inherit(asked, checkpoint)
        asked = asked.replace(ranks.together(partial(method_of(asked).resolve_from_code, find)))
        asked = with_default_validation(asked)
        sources = ranks.together(partial(locate_data, asked))
        folder.protect_inputs(_inputs(asked, sources), restart)
        hooks, metrics = ranks.together(partial(_hooks_and_metrics, request, asked, find))
        plan = ranks.together(partial(resolve, asked, sources, checked_machine(asked, ranks, device), checkpoint))
        job, method, saved = plan.job, method_of(plan.recipe), checkpoint.state if checkpoint else {}
        assert job
        folder.protect_inputs(_inputs(plan.recipe, {}), restart)  # Check again, now that an adapter's base is known.
        _require_same_inputs(job, ranks)
        progress = Progress(**saved.get("progress", {}))
        scored = ranks.together(lambda: {name: rows for name in ("valid", "test") if (rows := scored_rows(job, name))})
        passed = {reference: code for (_, reference), code in request.passed.items()}
        measure = measure_of(method, scored["valid"].digest if "valid" in scored else "", passed)
        if checkpoint and not restart and ranks.on_main(partial(_is_finished, folder, job, progress, measure)):
            return _outcome(folder, progress, None, ranks)

        # Check all that can be checked without weights.
        _report_data(job, scored, is_new=not checkpoint)
        stack.callback(method.unload)
        ranks.together(partial(method.load, job, find, device, plan.dtype, ranks))
        tasks = ranks.together(partial(held_out_tasks, job, metrics, method))
        plan = ranks.together(partial(out_of_memory.after_retries, self_checked(plan, ranks, device), folder))

        # Build the model as it was before step 1, start the method, and then restore any checkpoint.
        plan = with_own_text(plan, checkpoint, ranks)
        assert plan.job
        enter(explaining_out_of_memory(partial(advice_text, plan)))
        restored = checkpoint if checkpoint and checkpoint.tensors else None
        model = StartingModel(plan, needs_start=not restored or job.traits.needs_start)
        state, batcher = saved.get("method", {}), _batcher(job, plan, ranks)
        build, save = partial(_built_until_exit, model, stack), partial(outputs.save_weights, plan)
        run = RunContext(
            plan.job, plan.recipe, scored, folder, progress, state, stopper, ranks, device, batcher, build, save
        )
        try:
            running = method.start(run)
        except Paused as paused:
            log.info("Paused by %s, in the reference's pass. The same command resumes it.", paused.pause.reason)
            reason, exit_code = paused.pause
            return Outcome(folder.path, progress.step, False, exit_code, [], reason, stopper.signal_received(ranks))
        learner = run.learner  # This builds the model if the method has not, and so may still refuse the run.
        if graphs := learner.wrapped.graphs:
            stack.callback(graphs.turn_off)  # which frees their memory
        _report_router(running)
        if restored:
            restore(run, restored)
            log.info("Resuming after step %d, from %s", progress.step, restored.path)
        stored = outputs.stored_recipe(plan, folder, request.rows)

        # Train. Nothing in the output has changed up to here, so a refused run leaves no trace.
        ranks.on_main(partial(outputs.open_folder, run, stored, request))
        ranks.on_main(running.save_files)
        rank_log.start(folder.log_file(ranks.rank))
        enter(stopper.catching(*STOPPING_SIGNALS))
        enter(out_of_memory.retrying(plan, run))
        pause = Training(running, plan, stored, tasks, measure, model.against_float).train(checkpoint, hooks)
        return _conclude(running, pause)


def _built_until_exit(model: StartingModel, stack: ExitStack, run: RunContext) -> Learner:
    """Build the model, and have the end of the run wait for what its cache of pictures is still writing."""
    learner = model.build(run)
    if (vision := learner.wrapped.vision) and vision.cache:
        stack.callback(vision.cache.close)
    return learner


def _batcher(job: Job, plan: Plan, ranks: Ranks) -> Batcher:
    mesh = ranks.mesh
    return Batcher(job.global_batch, plan.micro_rows, plan.micro_tokens, ranks, mesh.index(DATA), mesh.size(DATA))


def _report_data(job: Job, scored: dict[str, ScoredRows], is_new: bool) -> None:
    job.report()
    if is_new:
        job.corpus.report_held_out()
    for split, rows in scored.items():
        report_scored_rows(rows, split)


def _report_router(running: Running) -> None:
    """Tell the user if a mixture of experts will train without its router's auxiliary loss."""
    if not has_router(running.run.job.models.config):
        return
    if (weight := getattr(running.objective, "router_weight", None)) is None:
        log.info("This method leaves out the router's aux_loss.")
    elif not weight:
        log.info("The router's aux_loss is logged but not minimised; model.config.output_router_logits=true adds it.")


def _is_finished(folder: RunFolder, job: Job, progress: Progress, measure: str) -> bool:
    """Return whether `final/` already holds what this launch would end with, and if so, tell the user."""
    final, scores, recipe = ModelMetadata.read(folder.final), BestScores.read(folder.best), job.recipe
    is_measured_anew = scores is not None and scores.measure != measure
    has_ended = progress.step == job.steps or (is_out_of_patience(progress, recipe.eval) and not is_measured_anew)
    if not has_ended or progress.step != (final.last_step or final.step) or not has_its_weights(folder.final):
        return False
    before = Recipe.from_dict(read_mapping(folder.recipe)) if folder.recipe.exists() else recipe
    if before.checkpoint.final != recipe.checkpoint.final:
        return False
    key = "train.steps" if progress.step == job.steps else "eval.patience"
    log.info("The run is finished: its model is %s. Raise %s to extend it.", folder.final, key)
    if is_measured_anew or len(recipe.eval.metrics) > len(before.eval.metrics):
        log.warning("A finished run is not validated again. `treadle eval` judges its models.")
    return True


def _inputs(recipe: Recipe, sources: Sources) -> list[str | Path]:
    """Return the paths of the data, code, models and tokenizer that the run reads, and so must not overwrite."""
    files = [file for located in sources.values() for source in located for file in source.files]
    method = method_of(recipe)
    frozen = (name for each in method.frozen_models() for name in each.names)
    models = recipe.model.path, recipe.lora.start_from if recipe.lora else None, *frozen
    functions = recipe.method or "", *recipe.hooks, *recipe.eval.metrics, *method.code
    code = map(user_code.file_of, functions)
    return [*files, *filter(None, (*code, *models, recipe.tokenizer.path, recipe.tokenizer.chat_template))]


def _hooks_and_metrics(request: Request, recipe: Recipe, find: Callable) -> tuple[list[UserFunction], list[Metric]]:
    if recipe.objective:  # A mistyped name should not wait until the data is tokenised.
        find(recipe.objective, "objective")
    hooks = [*(find(reference, "hooks") for reference in recipe.hooks), *request.hooks]
    metrics = find_metrics(recipe.eval.metrics, find, "eval.metrics", recipe=recipe)
    return [UserFunction.of("hook", hook, "run") for hook in hooks], metrics


def _require_same_inputs(job: Job, ranks: Ranks) -> None:
    gathered = ranks.each(lambda: job.fingerprints)
    for rank, theirs in enumerate(gathered):
        if differing := [key for key in theirs if theirs[key] != gathered[0][key]]:
            raise InputError(f"{differing[0]} has other contents on rank {rank} than on rank 0. Copy it again.")


def _conclude(running: Running, pause: Pause | None) -> Outcome:
    """Write the samples and the report of a run that has ended or paused, and say how it went."""
    run = running.run
    folder, progress, ranks = run.folder, run.progress, run.ranks
    if not pause and run.recipe.log.samples:
        outputs.samples(run)
    if not pause or not pause.exit_code:  # A signal to stop leaves no time for the report.
        ranks.on_main(partial(outputs.report, folder))
    running.conclude()
    if progress.overflow_steps:
        log.warning("%s overflowed in fp16, and made no update.", counted(progress.overflow_steps, "step"))
    if pause:
        log.info("Paused after step %d by %s. The same command resumes.", progress.step, pause.reason)
    else:
        log.info(
            "Finished %s tokens in %.0f s. The model is %s", f"{progress.tokens:,}", progress.seconds, folder.final
        )
    outcome = _outcome(folder, progress, pause, ranks)
    if not pause:
        ranks.on_main(partial(report_result, run, outcome.metrics))
    return replace(outcome, signal=run.stopper.signal_received(ranks))


def _outcome(folder: RunFolder, progress: Progress, pause: Pause | None, ranks: Ranks) -> Outcome:
    lines = ranks.on_main(partial(read_lines, folder.metrics))
    reason, exit_code = pause or ("", 0)
    return Outcome(folder.path, progress.step, not pause, exit_code, lines, reason)
