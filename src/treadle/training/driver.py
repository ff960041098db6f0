"""Drives the training loop, and validates, logs, calls hooks and saves checkpoints between its steps."""

import logging
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from treadle.checkpoint.run_folder import RECIPE
from treadle.checkpoint.shards import Checkpoint, CheckpointWriter
from treadle.distributed.stopping import Pause
from treadle.errors import DivergedError, MetricError
from treadle.export.folder import ModelWriter
from treadle.files import digest, write_text
from treadle.methods import Running
from treadle.methods.context.run_context import RunContext
from treadle.metrics.display import Display
from treadle.metrics.gauges import Gauges
from treadle.metrics.records import Line, MetricsFile, Sink
from treadle.metrics.trackers import start_trackers
from treadle.planning import resume
from treadle.planning.auto import Plan
from treadle.recipe import Recipe
from treadle.training import outputs
from treadle.training.hooks.best_model import BestModel
from treadle.training.hooks.each_step import LogSteps, RequireLearning, SaveCheckpoints
from treadle.training.hooks.saved_weights import load_best_weights
from treadle.training.hooks.user_hooks import Run
from treadle.training.hooks.validation import Task, Validate, is_out_of_patience
from treadle.training.loop import train_steps
from treadle.training.ternary.against_float import AgainstFloat
from treadle.user_code import UserFunction
from treadle.wording import counted

log = logging.getLogger(__name__)


@dataclass
class Training:
    """A run that is ready for its first step. `train` runs it until it ends or pauses."""

    running: Running
    plan: Plan
    stored: Recipe  # the recipe as the run's folder stores it
    tasks: dict[str, Task]
    measure: str  # a digest of every setting and input that affects the scores by which `best/` is chosen
    against_float: AgainstFloat | None

    @property
    def run(self) -> RunContext:
        return self.running.run

    def train(self, resumed: Checkpoint | None, hooks: list[UserFunction]) -> Pause | None:
        """Train to the end and write `final/`, or save a checkpoint and return the reason for pausing."""
        run, recipe = self.run, self.stored
        job, ranks, progress = run.job, run.ranks, run.progress
        state = resume.checkpoint_state(job, recipe, resumed)
        best = BestModel(run, self.measure, digest(recipe.optim.model_dump(), job.steps), self._save_best)
        validate = Validate(self.running, self.tasks, best)
        for_hooks = Run(run, self.plan.flops_per_token, state.get("hooks", {}))
        gives_up = partial(is_out_of_patience, progress, recipe.eval)
        writer = CheckpointWriter(run.folder.checkpoints, recipe.checkpoint.keep, ranks, self._describe_checkpoint)
        checkpoints, require_learning = SaveCheckpoints(run, writer, state), RequireLearning(run)

        def validate_and_call_hooks(line: Line, is_due: bool, check: Callable[[], None] = lambda: None) -> None:
            """Validate if due and call the hooks. The train `line` is written if it `is_due` or a hook adds to it."""
            valid, logged = None, Line()
            try:
                check()
                progress.owed_line = {"line": line, "is_due": is_due}
                valid = validate()
                progress.owed_line = None
                if hooks and line:
                    logged, state["hooks"] = for_hooks._call(hooks, line, valid)
            finally:  # The user most wants to see the step that ends the run.
                is_wanted = is_due or ((logged or gives_up()) and line.get("loss") is not None)
                metrics.write(line | logged if is_wanted else None, valid)

        with ExitStack() as stack:
            metrics = self._open_metrics(stack)
            run.learner.after_update(progress.step)
            if "valid" in run.scored:
                best.review(validate.validation, resumed)
            if recipe.eval.at_start and not progress.step:
                metrics.write(validate.validate_for_best() if self.plan.calibration_tokens else validate.line("valid"))
            if progress.owes_validation:
                validate_and_call_hooks(**progress.owed_line or {"line": {}, "is_due": False})
                if progress.step < job.steps and (pause := run.stopper.pause_after(progress.step, ranks)):
                    checkpoints.save()
                    return pause
            try:
                for step in train_steps(self.running, last_step=progress.step if gives_up() else job.steps):
                    of_transforms = run.learner.after_update(progress.step)
                    step.metrics.update(of_transforms if step.metrics else {})
                    line = metrics.line(step, always=bool(hooks or recipe.eval.patience))
                    validate_and_call_hooks(line, metrics.is_due(step), partial(require_learning, step))
                    checkpoints()
                    if progress.step < job.steps and gives_up():
                        validations = counted(progress.stale_validations, "validation")
                        log.info("Stopping early: %s has not improved in %s.", recipe.best_measure, validations)
                        break
                    if progress.step < job.steps and (pause := run.stopper.pause_after(progress.step, ranks)):
                        checkpoints.save()
                        return pause
            except MetricError as error:
                checkpoints.save()
                raise MetricError(
                    f"{error}\nStep {progress.step} is saved. Fix it, and the same command resumes."
                ) from error
            except DivergedError:
                writer.commit_pending(wait=True, prune=False)  # It may be bad too, so keep the one before.
                ranks.on_main(partial(run.folder.note_divergence, progress.step))
                raise
            checkpoints.save()
            self._finish(validate, metrics)
        return None

    def _finish(self, validate: Validate, metrics: LogSteps) -> None:
        """Load the best weights if they are chosen over the last, score the test split, and write `final/`.

        The last checkpoint still holds the last step's weights.
        """
        last_step = self.run.progress.step
        step = validate.best.final_step(validate.latest) if "valid" in self.run.scored else last_step
        if step != last_step:
            load_best_weights(self.run)
        metrics.write(validate.line("test"))
        figures = self.against_float.figures() if self.against_float else []
        metadata = replace(self._model_writer.metadata, last_step=last_step, against_float=figures)
        self._save(self.run.folder.final, step, metadata=metadata)

    @cached_property
    def _model_writer(self) -> ModelWriter:
        return outputs.model_writer(self.run, self.plan, self.stored)

    def _save(self, folder: Path, step: int, **changes: Any) -> None:
        """Write the current weights to `folder`, with these changes to the fields of the run's `ModelWriter`."""
        replace(self._model_writer, **changes).save(folder, step, self.run.learner.backend.full_tensor, self.run.ranks)

    def _save_best(self, step: int, files: Mapping[str, bytes]) -> None:
        self._save(self.run.folder.best, step, files={**self._model_writer.files, **files})

    def _describe_checkpoint(self, checkpoint: Path, step: int) -> None:
        self._model_writer.describe_checkpoint(checkpoint, step)
        write_text(checkpoint / RECIPE, self.stored.to_yaml())

    def _open_metrics(self, stack: ExitStack) -> LogSteps:
        run, progress, step = self.run, self.run.progress, self.run.progress.step
        sinks: list[Sink] = []
        display = Display(step, run.job.steps, run.job.traits.headline) if run.ranks.is_main else None
        if display:
            has_line = progress.owed_line and progress.owed_line["line"]
            written_again = ["valid"] * progress.owes_validation + ["train"] * bool(has_line)
            sinks = [stack.enter_context(closing(display)), MetricsFile(run.folder.metrics, step, written_again)]
            sinks += [stack.enter_context(closing(tracker)) for tracker in start_trackers(self.stored, step)]
        return LogSteps(run, sinks, display, Gauges(run.device, self.plan.dtype, self.plan.flops_per_token, run.ranks))
