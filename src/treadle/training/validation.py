"""Validation during a run: held-out loss and task metrics, the best model, and when to give up."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from fractions import Fraction
from functools import partial

from treadle.checkpoint.metadata import ModelMetadata
from treadle.checkpoint.run_folder import RunFolder
from treadle.data.encoding import cache_of
from treadle.data.prompt_store import prompt_of
from treadle.data.prompts import Prompt
from treadle.errors import DivergedError, InputError
from treadle.evaluation.held_out import Score
from treadle.evaluation.task_metrics import Judge, Metric, Verdict
from treadle.inference.draws import Sampling
from treadle.inference.sampler import Reply, Request, Sampler
from treadle.metrics.records import Line, badness, leading_fields, task_metrics, with_error
from treadle.model.config import context_length
from treadle.planning.job import Job
from treadle.recipe import Recipe
from treadle.recipe.schema import Eval
from treadle.report.runs import reply_row, write_replies
from treadle.training.samples import shared_replies
from treadle.types import Progress

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Task:
    """The held-out rows of one split that the model answers."""

    prompts: list[Prompt]
    judge: Judge

    def verdict(self, sampler: Sampler, settings: Eval, keep: Callable[[list[dict]], None]) -> Verdict:
        """Ranks share the replying. The first judges, so a metric sees the same calls on any number of them."""
        ranks, sampling = sampler.served.ranks, Sampling(settings.max_tokens, stop=tuple(settings.stop))
        replies = shared_replies(sampler, [Request(prompt.ids) for prompt in self.prompts], sampling)
        answered = list(zip(self.prompts, replies, strict=True))
        rows: list[dict] = []

        def add(prompt: Prompt, reply: Reply, scores: dict) -> None:
            rows.append(reply_row(prompt.summary, reply.text, reply.ended, scores))

        verdict = ranks.on_main(partial(self.judge.verdict, answered, add))
        ranks.on_main(partial(keep, rows))
        return verdict


def held_out_tasks(job: Job, metrics: Sequence[Metric], rewards: Sequence[str] = ()) -> dict[str, Task]:
    """By split. What the settings need of the data is checked here, before any weight is loaded."""
    settings, tasks, parts = job.recipe.eval, {}, job.corpus.parts
    metrics = [replace(each, name=f"greedy_{each.name}") if each.name in rewards else each for each in metrics]
    names, own = [metric.name for metric in metrics], [*leading_fields(job.recipe.to_dict()), *rewards]
    if taken := set(names) & {*own, *(["no_signal_share"] if rewards else [])}:
        method = "RL" if rewards else "preference tuning"
        raise InputError(f"eval.metrics: in {method}, the name {min(taken)} is taken. Rename that metric.")
    if settings.best not in ("loss", *own, *names):
        raise InputError(
            f"eval.best={settings.best} is not among eval.metrics ({', '.join(names + own) or 'there are none'}). "
            "Name that metric there, or use eval.best=loss."
        )
    if (metrics or settings.patience) and not parts["valid"]:
        key = "eval.metrics" if metrics else "eval.patience"
        raise InputError(f"{key} needs validation data. Set data.valid, or give data.split a second share.")
    if settings.patience and not settings.every:
        raise InputError("eval.patience counts validations, and there is only the last. Set eval.every.")
    for key in ("eval.max_tokens", "eval.stop", "eval.metric_rows") if not metrics else ():
        if getattr(settings, name := key.removeprefix("eval.")) != Eval.model_fields[name].default:
            log.warning("%s has no effect without eval.metrics.", key)
    for split in ("valid", "test") if metrics else ():
        if prompts := _prompts(job, split):
            (judge := Judge(metrics)).survey(prompts, context_length(job.models.config))
            tasks[split] = Task(prompts, judge)
    if metrics and "valid" not in tasks:
        raise InputError(
            "eval.metrics judge replies, and the validation data is plain text or has none to prefer. Set data.valid."
        )
    return tasks


def _prompts(job: Job, split: str) -> list[Prompt]:
    examples = []
    for part in job.corpus.parts[split]:
        if part.compiled.store.first_target is None:
            log.warning("eval.metrics leave out %s, which is plain text.", part.compiled.source.name)
        else:  # a reply to avoid is nothing to compare with
            numbers, labels = part.examples, part.compiled.store.labels
            examples.append((part, numbers if labels is None else numbers[labels[numbers]]))
    total = sum(len(numbers) for _, numbers in examples)
    share = Fraction(min(total, job.recipe.eval.metric_rows or total), total or 1)
    prompts: list[Prompt] = []
    for part, numbers in examples:
        count = math.ceil(len(numbers) * share)
        if job.recipe.rollouts:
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
    scorers: Mapping[str, Callable[[int], Score]]  # by split, for those that have data
    tasks: Mapping[str, Task]
    sampler: Callable[[], Sampler]
    settings: Eval
    folder: RunFolder
    save_best: Callable[[int], None]
    last_step: int
    every: int | None

    def __call__(self, progress: Progress) -> Line | None:
        is_due = progress.step == self.last_step or (self.every and progress.step % self.every == 0)
        if not (is_due or progress.owes_validation):
            return None
        progress.owes_validation = True
        line = self.competing(progress)
        progress.owes_validation = False
        return line

    def competing(self, progress: Progress) -> Line | None:
        """Validate, and keep the model as `best/` if it is."""
        line = self.line("valid", progress.step)
        if line and badness(line, self.settings.best) < (
            math.inf if progress.best_loss is None else progress.best_loss
        ):
            progress.best_loss, progress.stale_validations = badness(line, self.settings.best), 0
            self.save_best(progress.step)
        elif line:
            progress.stale_validations += 1
        return line

    def line(self, split: str, step: int) -> Line | None:
        if split not in self.scorers:
            return None
        score = asdict(self.scorers[split](step))
        if not math.isfinite(loss := score["loss"]):
            raise DivergedError(f"Stopped at step {step}: the {split} loss is {loss}. Checkpoints are untouched.")
        del score["standard_errors"]
        line = {"step": step, "split": split} | score.pop("metrics") | score
        if task := self.tasks.get(split):
            verdict = task.verdict(self.sampler(), self.settings, partial(write_replies, self.folder, split, step))
            line |= {name: value for name, value in verdict.fields().items() if name not in line}  # as RL's own lengths
        return line


def changed_measure(before: Eval, now: Eval) -> str | None:
    """A key by which the scores that choose `best/` no longer compare with the earlier ones."""
    keys = "best", "batches", *(() if now.best == "loss" else ("metric_rows", "max_tokens", "stop"))
    return next((f"eval.{key}" for key in keys if getattr(before, key) != getattr(now, key)), None)


def is_out_of_patience(progress: Progress, settings: Eval) -> bool:
    return settings.patience is not None and progress.stale_validations >= settings.patience


def compare_with_best(folder: RunFolder, lines: list[Line], recipe: Recipe) -> None:
    """Say what training did for the task, and whether `final/` is the model to use."""
    valid, key = {line["step"]: line for line in lines if line["split"] == "valid"}, recipe.eval.best
    if not valid:
        return
    last, start, best = valid[max(valid)], valid.get(0), valid.get(ModelMetadata.read(folder.best).step)
    for name in dict.fromkeys([*leading_fields(recipe.to_dict())[:1], *task_metrics(last)]):
        if start and name in start:
            log.info("%s: %s before training, and %s after.", name, with_error(start, name), with_error(last, name))
    if not folder.best.exists():
        log.warning("There is no best/, as no validation gave %s a score.", key)
    if best and badness(best, key) < badness(last, key):
        log.warning(
            "The best model is not the last: %s was %s at step %d, and ended at %s. To use it, name %s in place of the "
            "run's folder.",
            *(key, with_error(best, key), best["step"], with_error(last, key), folder.best),
        )
    if start and best and start.get(key) is not None and badness(start, key) < badness(best, key):
        log.warning("No validation was as good as the start, where %s was %s.", key, with_error(start, key))
