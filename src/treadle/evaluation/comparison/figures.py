"""A model's figures for each row: each metric's mean over the row's samples, pass@k and majority vote.

Samples of one row are not independent of each other, so every standard error is taken over rows.
"""

import statistics
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any, NamedTuple

from treadle.evaluation.class_scores import ClassRow, LabelPair, LabelScore, WrittenLabels
from treadle.evaluation.comparison.estimates import pass_at, reported_ks
from treadle.evaluation.comparison.votes import winners
from treadle.evaluation.predictions.rows import Sample
from treadle.evaluation.task_metrics import Metric, standard_error


class Pooled(NamedTuple):
    """A row's part in a figure of a score head that is no mean over rows, and so depends on which rows are taken."""

    expected: Any
    predicted: Any
    merit: float  # how good this row's prediction is by itself
    pseudo_values: Callable[[list, list], list]  # of the figure, given all that is expected and all that is predicted


Value = float | list[LabelPair] | Pooled
"""A row's part in a figure: a number, or for the macro-F1 of written labels those of each of its samples."""


class RowFigures(NamedTuple):
    """What is kept of a row once its samples have been scored."""

    values: dict[str, Value]  # by figure, without those of a metric that skipped the row
    graded: frozenset[str]  # the metrics that gave a score other than 0 or 1, and so have no pass@k
    is_seen: bool  # whether the model was trained on the row's prompt
    reply_tokens: float  # the mean over its samples
    truncated_share: float


def row_figures(metrics: Sequence[Metric], samples: Sequence[Sample], is_seen: bool) -> RowFigures:
    values: dict[str, Value] = {}
    graded = set()
    for metric in metrics:
        name = metric.name
        if not (scored := [sample for sample in samples if sample.scores[name] is not None]):
            continue
        values[name] = _value(scored, name)
        if samples[1:]:
            voted = winners(metric, scored)
            # Macro-F1 needs one label for each row, so there the first answer wins a tie.
            values[f"{name}/majority"] = _value(voted[:1] if isinstance(values[name], list) else voted, name)
            scores = [sample.scores[name] for sample in scored]
            if isinstance(values[name], list) or not set(scores) <= {0, 1}:
                graded.add(name)
            for k in reported_ks(len(samples)) if name not in graded else ():
                if k <= len(scores):
                    values[f"{name}/pass@{k}"] = pass_at(k, len(scores), scores.count(1))
    tokens = statistics.fmean(len(reply.ids) for reply, _ in samples)
    return RowFigures(values, frozenset(graded), is_seen, tokens, statistics.fmean(not r.ended for r, _ in samples))


def figure_names(metrics: Sequence[str], samples: int, rows: Sequence[RowFigures]) -> list[str]:
    """Return the names of the figures to report, such as `math`, `math/majority` and `math/pass@4`."""
    graded, names = {name for row in rows for name in row.graded}, []
    for name in metrics:
        ks = () if name in graded else reported_ks(samples)
        names += [name, f"{name}/majority", *(f"{name}/pass@{k}" for k in ks)] if samples > 1 else [name]
    return names


def as_numbers(values: Sequence[Value]) -> list[float]:
    """Return a number for each row, such that their mean is the figure and their spread gives its standard error.

    Macro-F1 is no mean over rows, so a row then stands for the mean of its samples' jackknife pseudo-values.
    """
    if pooled := [value for value in values if isinstance(value, Pooled)]:
        found = pooled[0].pseudo_values([row.expected for row in pooled], [row.predicted for row in pooled])
        return [value or 0.0 for value in found]  # R² has no value if the targets are all equal.
    if not (labels := labels_in(values)):
        return [value for value in values if not isinstance(value, list | Pooled)]
    pseudo_values = iter(labels.pseudo_values())
    return [statistics.fmean(islice(pseudo_values, len(value))) for value in values if isinstance(value, list)]


def labels_in(values: Sequence[Value]) -> WrittenLabels | None:
    """Return the labels of all samples together, or None if the values are numbers."""
    pairs = [pair for value in values if isinstance(value, list) for pair in value]
    return WrittenLabels(pairs) if pairs else None


def share_right(value: Value) -> float:
    """Return a row's own score, which for macro-F1 is the share of its samples that have the right label."""
    if isinstance(value, Pooled):
        return value.merit
    return statistics.fmean(wanted == given for wanted, given in value) if isinstance(value, list) else value


def summary(names: Sequence[str], rows: Sequence[RowFigures]) -> dict[str, Any]:
    """Return the fields of a `Score` that sum these rows up."""
    means, errors, classes = dict[str, float | None](), dict[str, float | None](), list[ClassRow]()
    for name in names:
        values = [row.values[name] for row in rows if name in row.values]
        labels = labels_in(values)
        if labels and len(labels.pairs) == len(values):  # with one sample a row, exactly as in a run's validation
            means[name], errors[name] = labels.macro_f1(), labels.standard_error()
        else:
            numbers = as_numbers(values)
            means[name], errors[name] = statistics.fmean(numbers) if numbers else None, standard_error(numbers)
        classes = classes or (labels.table() if labels else [])
    return {
        "metrics": means,
        "standard_errors": errors,
        "classes": classes,
        "reply_tokens": statistics.fmean(row.reply_tokens for row in rows),
        "truncated_share": statistics.fmean(row.truncated_share for row in rows),
    }


def _value(samples: Sequence[Sample], name: str) -> Value:
    scores: list[Any] = [sample.scores[name] for sample in samples]
    return [score.labels for score in scores] if isinstance(scores[0], LabelScore) else statistics.fmean(scores)
