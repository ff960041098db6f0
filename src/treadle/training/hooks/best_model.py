"""Keeping the best weights so far in `best/`, and choosing between them and the last weights for `final/`."""

import json
import logging
import math
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from treadle.checkpoint.metadata import ModelMetadata
from treadle.checkpoint.shards import Checkpoint
from treadle.evaluation.against_reference import RULES_VERSION
from treadle.evaluation.held_out import Units
from treadle.evaluation.judge import Judge
from treadle.files import digest, free_name, sha256
from treadle.methods import Method
from treadle.methods.context.run_context import RunContext
from treadle.metrics.records import Line, best_model_key
from treadle.recipe import Recipe
from treadle.report.best_scores import FILE, BestScores
from treadle.training.hooks.saved_weights import load_best_weights, restore
from treadle.user_code import FROM_PYTHON, code_digest, judge_file, score_name

log = logging.getLogger(__name__)

FEWEST_UNITS = 30  # With fewer paired examples or passages, no difference counts as significant.
STANDARD_ERRORS = 2.0  # This is for one comparison. More validations need more, or the luckiest would win.
LEAST_RISE = 0.1  # A loss on examples often rises while replies improve, so it must rise by this share to count.


class Validation(NamedTuple):
    """The result of one validation: its line of `metrics.jsonl`, and the score of each example or passage."""

    line: Line
    units: Units


def measure_of(method: Method, rows: str, passed: Mapping[str, Callable]) -> str:
    """Return a digest of every setting and input that affects the scores by which `best/` is chosen.

    `rows` is the digest of the scored rows. `passed` holds the functions that were passed from Python, by the
    placeholder that stands for each in the recipe.
    """
    key, settings = method.recipe.best_measure, method.recipe.eval
    definition = partial(_definition, passed=passed, recipe=method.recipe)
    names = [name for name in settings.metrics if score_name(name).lower() == key.removeprefix("greedy_").lower()]
    if names and (key.startswith("greedy_") or names[0] not in method.code):
        return digest(key, rows, definition(names[0]), settings.metric_rows, settings.max_tokens, settings.stop)
    names = [*method.code, *filter(None, [method.recipe.method])]
    return digest(key, rows, list(map(definition, names)), settings.temperature)


def _definition(name: str, passed: Mapping[str, Callable], recipe: Recipe) -> str | int:
    """Return a value that changes with the named function's code, the named judge, or the built-in metrics' rules."""
    if rubric := judge_file(name):
        return Judge(rubric, recipe).definition
    if name in passed:
        return code_digest(passed[name])
    # Code from Python that was not passed again has no file. The run refuses it when it loads the code.
    return sha256(Path(file)) if (file := name.rpartition(":")[0]) not in ("", FROM_PYTHON) else RULES_VERSION


def is_clearly_worse(last: Validation, best: Validation, key: str, validations: int, of_examples: bool) -> bool:
    """Return whether `last` is worse than `best` in the metric `key` by more than chance, using a paired test.

    `validations` is the number of validations of which `best` was the best. `of_examples` says that the loss is
    measured on examples, and is neither a loss on running text nor a reward.
    """
    ours, theirs = best_model_key(last.line, key), best_model_key(best.line, key)
    needs_rise = key == "loss" and (of_examples or key not in last.units)
    if not ours > theirs or (needs_rise and ours - theirs < LEAST_RISE * abs(theirs)):
        return False
    if key not in last.units:  # on-policy distillation scores other samples each time, so there are no pairs
        return True
    pairs = [(a[0] - b[0], a[1]) for a, b in zip(last.units[key], best.units[key], strict=True) if a and b]
    if len(pairs) < FEWEST_UNITS:
        return False
    gaps, weights = np.array(pairs).T
    gaps, weights = gaps if key == "loss" else -gaps, weights / weights.sum()
    error = math.sqrt(len(gaps) / (len(gaps) - 1) * np.sum((weights * (gaps - gaps @ weights)) ** 2))
    chance = NormalDist().cdf(-STANDARD_ERRORS) / max(1, validations - 1)  # Bonferroni's correction
    return bool(gaps @ weights > -NormalDist().inv_cdf(chance) * error)


@dataclass(frozen=True)
class BestModel:
    """Keeps the weights with the best validation score in `best/`. Every rank must make the same calls.

    The scores are stored inside `best/`, so that they and the weights are written together.
    """

    run: RunContext
    measure: str  # as `measure_of` gives it
    schedule: str  # a digest of the optimizer's settings and the run's length, which may change on resuming
    save: Callable[[int, Mapping[str, bytes]], None]  # writes the current weights to `best/`, with more files

    def offer(self, validation: Validation) -> None:
        """Save the current weights as `best/` if their validation is the best so far."""
        progress, score = self.run.progress, best_model_key(validation.line, self.run.recipe.best_measure)
        progress.validations += 1
        if score < (math.inf if progress.best_loss is None else progress.best_loss):
            progress.best_loss, progress.stale_validations = score, 0
            self._keep(progress.step, validation)
        else:
            progress.stale_validations += 1

    def review(self, validate: Callable[[int], Validation], resumed: Checkpoint | None) -> None:
        """At the start of a launch, make sure that `best/` belongs to this run and is scored as the run now scores.

        A `best/` from a step that will not be repeated exactly is moved aside, and one that was scored differently is
        scored again. The model takes the weights of `best/` for that, and those of `resumed` again afterwards.
        """
        run, progress, best = self.run, self.run.progress, self.run.folder.best
        step, scores = run.ranks.on_main(lambda: ModelMetadata.read(best).step), self.scores
        is_scored_alike = scores is not None and scores.measure == self.measure
        is_ahead = step is not None and (step > progress.step or not progress.step)
        if step is not None and is_ahead and not (scores and is_scored_alike and scores.schedule == self.schedule):
            aside = run.ranks.on_main(lambda: best.rename(free_name(best)))
            log.info("best/ was of step %d, which this run will not repeat as it was. It is now %s.", step, aside)
            step = None
        if step is None:
            progress.best_loss, progress.stale_validations = None, 0
        elif not is_scored_alike:
            assert resumed
            load_best_weights(run)
            self._keep(step, validation := validate(step))
            restore(run, resumed)
            run.learner.after_update(progress.step)
            score = best_model_key(validation.line, run.recipe.best_measure)
            if scores or not math.isclose(score, progress.best_loss or 0, abs_tol=1e-3):
                log.info("What validation measures has changed, so best/ was scored again, and comparisons start anew.")
                progress.stale_validations, progress.measure_changed = 0, True
            progress.best_loss = score if math.isfinite(score) else None

    def final_step(self, last: Callable[[], Validation]) -> int:
        """Return the step whose weights `final/` should hold: the best one or the last."""
        run, progress = self.run, self.run.progress
        choice, scores = run.recipe.checkpoint.final, self.scores
        if choice == "last" or not scores or scores.step == progress.step:
            return progress.step
        best, key = Validation(scores.line, scores.units), run.recipe.best_measure
        of_examples = not run.job.traits.scores_by_reward and not run.scored["valid"].passage_tokens
        is_chosen = choice == "best" or is_clearly_worse(last(), best, key, progress.validations, of_examples)
        return scores.step if is_chosen else progress.step

    @property
    def scores(self) -> BestScores | None:
        return self.run.ranks.on_main(lambda: BestScores.read(self.run.folder.best))

    def _keep(self, step: int, validation: Validation) -> None:
        units = {name: values for name, values in validation.units.items() if name == self.run.recipe.best_measure}
        scores = BestScores(step, self.measure, self.run.scored["valid"].digest, self.schedule, validation.line, units)
        self.save(step, {FILE: json.dumps(asdict(scores)).encode()})
