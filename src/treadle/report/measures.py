"""Labelling each run's scores, so that a table or a chart puts only comparable scores side by side."""

from collections.abc import Sequence
from string import ascii_uppercase
from typing import NamedTuple

from treadle.metrics.records import task_metrics
from treadle.recipe.descriptions import judge_names, loss_label, metric_label
from treadle.report.runs import Run


class Labels(NamedTuple):
    """The labels for one run's scores. Two runs' scores are comparable if their labels are the same."""

    loss: str | None  # the suffix of the word "loss"; None in RL, whose loss is not informative
    rows: str  # the suffix of any held-out score's name, which says which rows were scored
    metrics: dict[str, str]  # each task metric's label, by its field in metrics.jsonl


def labels_of(runs: Sequence[Run]) -> list[Labels]:
    """Return each run's labels. If runs were scored on different held-out rows, each set of rows gets a letter."""
    sets_of_rows = list(dict.fromkeys(run.rows for run in runs if run.rows))
    return [_labels(run, sets_of_rows) for run in runs]


def _labels(run: Run, sets_of_rows: list[str]) -> Labels:
    valid, rows = run.lines["valid"], ""
    if run.rows and sets_of_rows[1:]:
        number = sets_of_rows.index(run.rows)
        rows = f", rows {ascii_uppercase[number] if number < len(ascii_uppercase) else number + 1}"
    rows += ", a training score" if valid and valid[-1].get("is_training_score") else ""
    names = dict.fromkeys(name for line in valid for name in task_metrics(line))
    metrics, judges = {name: metric_label(run.keys, name) for name in names}, judge_names(run.keys)
    for name in (name for name in names if name.removeprefix("greedy_").removeprefix("rewards/") in judges):
        metrics[name] += ", model-labelled"
    return Labels(loss_label(run.keys), rows, {name: label + rows for name, label in metrics.items()})
