"""Validation during a run: the held-out loss, task metrics on generated replies, and early stopping."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial

from treadle.checkpoint.reply_files import reply_row, write_replies
from treadle.data.store.encoding import cache_of
from treadle.data.store.prompt_store import prompt_of
from treadle.data.store.prompts import Prompt
from treadle.errors import DivergedError, InputError
from treadle.evaluation.held_out import as_units
from treadle.evaluation.task_metrics import Metric, MetricScorer, MetricScores
from treadle.inference.sampler import Sampling
from treadle.methods import Method, Running
from treadle.methods.context.job import Job
from treadle.methods.context.run_context import RunContext
from treadle.metrics.records import Line
from treadle.model.loading.config import context_length
from treadle.recipe.schema import Eval
from treadle.training.hooks.best_model import BestModel, Validation
from treadle.types import Progress

log = logging.getLogger(__name__)

LOSS_FIELDS = ("loss", "perplexity", "bits_per_byte", "target_tokens", "sources")


@dataclass(frozen=True)
class Task:
    """The prompts of one held-out split, and the metrics that judge the model's replies to them."""

    prompts: list[Prompt]
    scorer: MetricScorer

    def verdict(self, running: Running, split: str, step: int) -> MetricScores:
        """Generate a reply to each prompt, judge the replies, and write them with their scores to the run's folder."""
        run, rows = running.run, list[dict]()
        judged = running.judged(
            self.prompts, self.scorer, Sampling(run.recipe.eval.max_tokens, stop=tuple(run.recipe.eval.stop))
        )
        verdict = self.scorer.summed(
            judged, lambda prompt, reply, scores: rows.append(reply_row(prompt.summary, reply, scores))
        )
        run.ranks.on_main(partial(write_replies, run.folder, split, step, rows))
        return verdict


def held_out_tasks(job: Job, metrics: Sequence[Metric], method: Method) -> dict[str, Task]:
    """Return the `Task` of each held-out split that `eval.metrics` can judge.

    This also checks the `eval` settings against the data, before any weights are loaded.
    """
    settings, tasks, parts = job.recipe.eval, {}, job.corpus.parts
    metrics = [
        replace(each, name=f"greedy_{each.name}") if each.name in method.score_names else each for each in metrics
    ]
    names, own = [metric.name for metric in metrics], [*method.traits.headline, *method.score_names]
    if taken := set(names) & {*own, *(["no_signal_share"] if method.score_names else [])}:
        raise InputError(f"eval.metrics: the name {min(taken)} is taken by this run's method. Rename that metric.")
    if job.recipe.best_measure not in ("loss", *own, *names):
        raise InputError(
            f"eval.best={settings.best} is not among eval.metrics ({', '.join(names + own) or 'there are none'}). "
            "Name that metric there, or use eval.best=loss."
        )
    if (metrics or settings.patience or job.recipe.checkpoint.final == "best") and not parts["valid"]:
        key = "eval.metrics" if metrics else "eval.patience" if settings.patience else "checkpoint.final=best"
        raise InputError(f"{key} needs validation data. Set data.valid, or give data.split a second share.")
    if settings.patience and not settings.every:
        raise InputError("eval.patience counts validations, and there is only the last. Set eval.every.")
    for key in ("eval.max_tokens", "eval.stop", "eval.metric_rows") if not metrics else ():
        if getattr(settings, name := key.removeprefix("eval.")) != Eval.model_fields[name].default:
            log.warning("%s has no effect without eval.metrics.", key)
    for split in ("valid", "test") if metrics else ():
        if prompts := _prompts(job, split):
            has_environments = bool(job.recipe.episodes and job.recipe.episodes.environment)
            scorer = MetricScorer(metrics, has_environments=has_environments)
            scorer.survey(prompts, context_length(job.models.config))
            tasks[split] = Task(prompts, scorer)
    if metrics and "valid" not in tasks:
        raise InputError(
            "eval.metrics judge replies, and the validation data is plain text or has none to prefer. Set data.valid."
        )
    return tasks


def _prompts(job: Job, split: str) -> list[Prompt]:
    """Return the prompts of a split that are judged, taking about `eval.metric_rows` from its sources in proportion."""
    examples = []
    for part in job.corpus.parts[split]:
        if part.compiled.store.first_target is None:
            log.warning("eval.metrics leave out %s, which is plain text.", part.compiled.source.name)
        else:  # A rejected reply is no reference, so only the good ones are used.
            numbers, labels = part.examples, part.compiled.store.labels
            examples.append((part, numbers if labels is None else numbers[labels[numbers]]))
    total = sum(len(numbers) for _, numbers in examples)
    share = Fraction(min(total, job.recipe.eval.metric_rows or total), total or 1)
    prompts: list[Prompt] = []
    for part, numbers in examples:
        count = math.ceil(len(numbers) * share)
        if job.traits.sampling:
            prompts += map(prompt_of, map(part.rows(False, False).row, range(count)))
        else:
            wanted = set(numbers[:count].tolist())
            prompts += job.prompter.read(part.compiled.source, cache_of(job.recipe.data), wanted, to_judge=True)
    if len(prompts) < total:
        log.info(
            "Judging the first %d of %d %s examples; eval.metric_rows=null judges all.", len(prompts), total, split
        )
    return prompts


@dataclass
class Validate:
    """Validates the model when that is due, and keeps the best weights. Every rank must make the same calls."""

    running: Running
    tasks: Mapping[str, Task]
    best: BestModel
    _latest: Validation | None = None  # this launch's last validation of the weights that it is training

    @property
    def run(self) -> RunContext:
        return self.running.run

    def __call__(self) -> Line | None:
        """Validate the model if that is due after this step, and return the line of metrics."""
        progress, every = self.run.progress, self.run.job.validation_interval
        is_due = progress.step == self.run.job.steps or (every and progress.step % every == 0)
        if not (is_due or progress.owes_validation):
            return None
        progress.owes_validation = True
        line = self.validate_for_best()
        progress.owes_validation = False
        return line

    def validate_for_best(self) -> Line | None:
        """Validate the model, save it as `best/` if it is the best so far, and return the line of metrics."""
        if "valid" not in self.run.scored:
            return None
        progress = self.run.progress
        self._latest = self.validation(progress.step)
        self.best.offer(self._latest)
        is_first_of_its_kind, progress.measure_changed = progress.measure_changed, False
        return self._latest.line | ({"measure_changed": True} if is_first_of_its_kind else {})

    def latest(self) -> Validation:
        """Return the validation of the current weights. It is run only if necessary."""
        step = self.run.progress.step
        return self._latest if self._latest and self._latest.line["step"] == step else self.validation(step)

    def line(self, split: str) -> Line | None:
        """Return a split's line of metrics without affecting `best/`, or None if the split has no data."""
        return self.validation(self.run.progress.step, split).line if split in self.run.scored else None

    def validation(self, step: int, split: str = "valid") -> Validation:
        score, units = self.running.score(split, step)
        if not math.isfinite(score.loss):
            raise DivergedError(f"Stopped at step {step}: the {split} loss is {score.loss}. Checkpoints are untouched.")
        line = {"step": step, "split": split} | score.metrics | {name: getattr(score, name) for name in LOSS_FIELDS}
        if task := self.tasks.get(split):
            verdict = task.verdict(self.running, split, step)
            line |= {name: value for name, value in verdict.fields().items() if name not in line}  # RL's lengths stay
            units = units | {name: as_units(scores) for name, scores in verdict.by_row.items()}
        line |= {"is_training_score": True} if self.run.scored[split].is_training_score else {}
        return Validation(line, units)


def is_out_of_patience(progress: Progress, settings: Eval) -> bool:
    return settings.patience is not None and progress.stale_validations >= settings.patience
