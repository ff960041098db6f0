"""Builds the parts from a recipe and starts the loop."""

import logging
import math
import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import replace
from fractions import Fraction
from functools import partial
from pathlib import Path

from treadle.backends.deepspeed_config import DeepSpeedFile
from treadle.checkpoint import run_folder
from treadle.checkpoint.metadata import ModelMetadata
from treadle.checkpoint.shards import Checkpoint, CheckpointWriter, list_checkpoints, newest_checkpoint, open_checkpoint
from treadle.data.corpus import SPLITS
from treadle.data.sources import locate
from treadle.data.tokenizer import token_bytes
from treadle.distributed import joining
from treadle.distributed.ranks import Ranks
from treadle.distributed.stopping import Outcome, Pause, Stopper
from treadle.errors import DivergedError, InputError, first_line
from treadle.evaluation.held_out import Score, score
from treadle.files import write_text, writing
from treadle.hardware import explaining_out_of_memory
from treadle.metrics import logs
from treadle.metrics.display import Display
from treadle.metrics.gauges import Gauges
from treadle.metrics.records import MetricsFile, Sink
from treadle.metrics.trackers import start_trackers
from treadle.optim import learning_rate
from treadle.planning import resume
from treadle.planning.auto import Workload
from treadle.planning.inputs import prepare, with_absolute_paths
from treadle.planning.job import Job, settle, with_global_batch
from treadle.recipe import Recipe
from treadle.report import write_report
from treadle.report.runs import write_samples
from treadle.training import out_of_memory
from treadle.training.build import check_machine, fit_here
from treadle.training.hooks import LogSteps, RequireLearning, SaveCheckpoints, Validate
from treadle.training.loop import train_steps
from treadle.training.parts import Parts, build_parts, fingerprints
from treadle.training.samples import make_samples
from treadle.types import Hook, Progress

log = logging.getLogger(__name__)


def run_rank(recipe: Recipe, restart: bool, stopper: Stopper) -> Outcome:
    """This process's part of a run. Every rank goes through the same steps."""
    with ExitStack() as stack:
        stack.enter_context(stopper.catching(signal.SIGUSR1))
        ranks, device = stack.enter_context(joining.joined(recipe.train.device, recipe.parallel.needs_group))
        stack.enter_context(logs.console(speak=ranks.is_main, info_on_stdout=True))
        rank_log = stack.enter_context(logs.rank_log(ranks.rank))

        recipe = ranks.together(partial(with_absolute_paths, recipe))
        check_machine(recipe, ranks, device)
        output = Path(recipe.output)
        run_folder.protect_inputs(output, _inputs(recipe), restart)
        ranks.on_main(lambda: stack.enter_context(run_folder.claim(output)))
        ranks.each(partial(run_folder.require_visible, output))
        checkpoint = _starting_point(recipe, restart, ranks)
        deepspeed_file = DeepSpeedFile.read(recipe.parallel.deepspeed_config)
        recipe = deepspeed_file.apply(recipe, ranks.world_size, resuming=bool(checkpoint))
        recipe = with_global_batch(recipe, ranks.world_size, resuming=bool(checkpoint))
        job, run_state = ranks.together(partial(_settle, recipe, checkpoint))
        _require_same_inputs(run_state["fingerprints"], ranks)
        progress = Progress(**checkpoint.state["progress"]) if checkpoint else Progress()
        if progress.step == job.steps == ModelMetadata.read(output / "final").step and not restart:
            log.info("The run is finished: its model is %s. Raise train.steps to extend it.", output / "final")
            return Outcome(output, progress.step, finished=True)

        job.report()
        plan = fit_here(job, Workload.of(job), ranks, device)
        plan = ranks.together(partial(out_of_memory.after_retries, plan, output))
        stack.enter_context(explaining_out_of_memory(plan.advice_text))
        parts = build_parts(job, plan, ranks, device, deepspeed_file)
        if checkpoint:
            read_into, counters = checkpoint.read_into, checkpoint.state["counters"]
            parts.backend.restore(lambda shards: ranks.together(partial(read_into, shards)), counters)
            log.info("Resuming after step %d, from %s", progress.step, checkpoint.path)
        scorers = _scorers(job, parts, ranks)

        # Nothing in the output has changed up to here, so a refused run leaves no trace.
        ranks.on_main(partial(_open_output, output, parts.recipe, restart))
        rank_log.start(output)
        if not ranks.on_main((output / "best").exists):  # as after `train.resume` into a new output
            progress.best_loss = None
        stack.enter_context(stopper.catching(signal.SIGTERM, signal.SIGINT))
        stack.enter_context(out_of_memory.retrying(plan, output, progress, stopper))
        pause = _run(job, parts, scorers, progress, run_state | {"recipe": parts.recipe.to_dict()}, stopper, ranks)
        if not pause or not pause.exit_code:  # a signal to stop leaves no time
            ranks.on_main(partial(_report, job, parts, progress.step, finished=not pause))
        _conclude(output, progress, pause)
        return Outcome(output, progress.step, finished=not pause, exit_code=pause.exit_code if pause else 0)


def _require_same_inputs(prints: dict[str, str], ranks: Ranks) -> None:
    gathered = ranks.gather(prints)
    for rank, theirs in enumerate(gathered):
        if differing := [key for key in theirs if theirs[key] != gathered[0][key]]:
            raise InputError(f"{differing[0]} has other contents on rank {rank} than on rank 0. Copy it again.")


def _inputs(recipe: Recipe) -> list[str | Path]:
    files = [file for split in SPLITS for source in locate(getattr(recipe.data, split), split) for file in source.files]
    teacher = recipe.distill.teacher if recipe.distill else None
    return [*files, *filter(None, (recipe.model.path, teacher, recipe.tokenizer.path, recipe.tokenizer.chat_template))]


def _starting_point(recipe: Recipe, restart: bool, ranks: Ranks) -> Checkpoint | None:
    output = Path(recipe.output)
    if not restart:
        if checkpoint := newest_checkpoint(output / "checkpoints", ranks):
            if recipe.train.resume:
                log.warning(
                    "train.resume has no effect, as %s has a checkpoint. To go back, set another output.", output
                )
            return checkpoint
        if ranks.on_main((output / "final").exists):
            raise InputError(f"{output} holds a finished run with no checkpoint. Add --restart, or set another output.")
    if not recipe.train.resume:
        return None
    run_folder.protect_inputs(output, [recipe.train.resume], restart)
    path = Path(recipe.train.resume)
    return newest_checkpoint(path / "checkpoints", ranks) or open_checkpoint(path, ranks)


def _settle(recipe: Recipe, checkpoint: Checkpoint | None) -> tuple[Job, dict]:
    """The job, and what its checkpoints must hold to be matched with a later launch."""
    requested = {"data.seq_len": recipe.data.seq_len, "optim.warmup_ratio": recipe.optim.warmup_ratio}
    job = settle(prepare(resume.inherit(recipe, checkpoint), checkpoint.path) if checkpoint else prepare(recipe))
    prints = fingerprints(job)
    state = {"steps": job.steps, "rows": job.total_rows, "fingerprints": prints, "requested": requested}
    if checkpoint:
        resume.check_inputs(prints, checkpoint)
        resume.check_length(job.recipe, job.steps, checkpoint)
        state["requested"] = checkpoint.state["requested"]
    return job, state


def _scorers(job: Job, parts: Parts, ranks: Ranks) -> dict[str, Callable[[], Score]]:
    sizes, batcher = token_bytes(job.tokenizer), parts.batcher
    if has_own_size := job.recipe.eval.micro_batch and parts.plan.takes_many:
        batcher = replace(batcher, micro_rows=job.recipe.eval.micro_batch)

    def score_split(sources: dict, share: Fraction) -> Score:
        batches = {name: batcher.first_rows(rows, math.ceil(len(rows) * share)) for name, rows in sources.items()}
        with explaining_out_of_memory(lambda: "Lower eval.micro_batch.") if has_own_size else nullcontext():
            return score(parts.backend.model, parts.objective, batches, sizes, parts.backend.device, ranks)

    scorers: dict[str, Callable[[], Score]] = {}
    for split in ("valid", "test"):
        if sources := job.corpus.held_out(split, bool(job.recipe.data.pack)):
            rows = sum(map(len, sources.values()))
            limit = min(rows, (job.recipe.eval.batches or rows) * job.global_batch)
            if limit < rows:
                log.info("Scoring the first %d of %d %s rows; eval.batches=null scores all.", limit, rows, split)
            scorers[split] = partial(score_split, sources, Fraction(limit, rows))
    return scorers


def _open_output(output: Path, recipe: Recipe, restart: bool) -> None:
    with writing(output):
        stored = output / "recipe.yaml"
        # With no checkpoint to compare with, a `best/` is this run's only if the recipe is the same to the letter.
        orphaned = (output / "best").exists() and not list_checkpoints(output / "checkpoints")
        if restart or (orphaned and not (stored.exists() and stored.read_text("utf-8") == recipe.to_yaml())):
            run_folder.set_aside(output)
        write_text(stored, recipe.to_yaml())


def _run(
    job: Job, parts: Parts, scorers: dict, progress: Progress, run_state: dict, stopper: Stopper, ranks: Ranks
) -> Pause | None:
    recipe, backend, output = parts.recipe, parts.backend, Path(parts.recipe.output)

    def describe(folder: Path, step: int) -> None:
        parts.writer.describe_checkpoint(folder, step)
        write_text(folder / "recipe.yaml", recipe.to_yaml())

    def export(name: str, step: int) -> None:
        parts.writer.save(output / name, step, backend.full_tensor, ranks)

    with ExitStack() as stack:
        sinks: list[Sink] = []
        display = Display(progress.step, job.steps) if ranks.is_main else None
        if display:
            sinks = [stack.enter_context(closing(display)), MetricsFile(output / "metrics.jsonl", progress.step)]
            sinks += [stack.enter_context(closing(tracker)) for tracker in start_trackers(recipe, progress.step)]
        every = math.ceil(job.steps / 5) if recipe.eval.every == "auto" else recipe.eval.every
        validate = Validate(scorers, sinks, partial(export, "best"), every, job.steps)
        writer = CheckpointWriter(output / "checkpoints", recipe.checkpoint.keep, ranks, describe)
        checkpoints = SaveCheckpoints(writer, backend, ranks, recipe.checkpoint, run_state)
        gauges = Gauges(backend.device, parts.plan.dtype, parts.plan.flops_per_token, ranks)
        log_steps = LogSteps(sinks, display, recipe.log.every, job.steps, gauges)
        hooks: list[Hook] = [log_steps, RequireLearning(recipe, backend, job.steps), validate, checkpoints]

        if parts.quantizer:  # first, since the other hooks must see the step's new weights
            hooks.insert(0, parts.quantizer)
            parts.quantizer.begin(progress.step + 1)

        if recipe.eval.at_start and not progress.step:
            validate.record("valid", 0)
        batches_of = partial(parts.batcher.step, job.dataset, job.total_rows)
        lr_of = partial(learning_rate, recipe.optim, job.steps)
        try:
            for step in train_steps(
                batches_of, lr_of, parts.objective, backend, ranks, progress, last_step=job.steps, seed=recipe.seed
            ):
                for hook in hooks:
                    hook(progress, step)
                if progress.step < job.steps and (pause := stopper.pause_after(progress.step, ranks)):
                    checkpoints.save(progress, wait=True)
                    return pause
        except DivergedError:
            writer.commit_pending(wait=True, prune=False)  # its weights gave this loss, so the one before must stay too
            raise
        checkpoints.save(progress, wait=True)
        validate.record("test", progress.step)
        export("final", progress.step)
    return None


def _report(job: Job, parts: Parts, step: int, finished: bool) -> None:
    output = Path(parts.recipe.output)
    with _optional("samples"):
        if finished and parts.recipe.log.samples:
            write_samples(output, step, make_samples(job, parts.recipe, parts.plan.footprint.parameters))
    with _optional("report"):
        log.info("The report is %s", write_report(output))


@contextmanager
def _optional(name: str) -> Iterator[None]:
    """The model is saved by now, so no failure here may fail the run."""
    try:
        yield
    except Exception as error:
        log.warning("No %s could be written: %s", name, first_line(error))


def _conclude(output: Path, progress: Progress, pause: Pause | None) -> None:
    if progress.empty_steps:
        log.warning("%d steps had no targets and were skipped.", progress.empty_steps)
    if progress.overflow_steps:
        log.warning("%d steps overflowed in fp16 and were skipped.", progress.overflow_steps)
    if pause:
        log.info("Paused after step %d by %s. The same command resumes.", progress.step, pause.reason)
    else:
        log.info(
            "Finished %s tokens in %.0f s. The model is %s", f"{progress.tokens:,}", progress.seconds, output / "final"
        )
