"""The losses of a score head, and its held-out figures with their standard errors."""

import math
import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, logsigmoid

from treadle.data.labelled.labels import Labels
from treadle.evaluation.class_scores import ClassRow, class_table, macro_f1, pseudo_values_of
from treadle.evaluation.comparison.figures import Pooled
from treadle.evaluation.held_out import Score
from treadle.evaluation.task_metrics import standard_error
from treadle.inference.scorer import Scored
from treadle.types import ScoreHead

TIE = 1e-4  # A smaller margin is rounding error, as in the first step, and counts as half right in the accuracy.

ByRow = dict[str, list[float | None]]
"""For each figure, a value for each row, whose mean is the figure. A row that has no part in it has None."""


class Measured(NamedTuple):
    """A model's figures on some rows, each row's part in them, and for a classifier the scores of each class."""

    score: Score
    by_row: ByRow
    classes: list[ClassRow]
    pooled: dict[str, list[Pooled]]  # the rows of the figures that are no means, for comparing a subset of them


def accuracy_of(margins: Tensor) -> Tensor:
    """Return 1 for each margin that favours the right side, 0 for the wrong one, and a half for a tie."""
    return (margins > TIE).float() + (margins.abs() <= TIE) / 2


def pair_terms(rewards: Tensor, margin: float = 0.0, center: float = 0.0) -> dict[str, Tensor]:
    """Return each pair's Bradley-Terry loss, accuracy and margin. Each chosen reward is followed by its rejected."""
    chosen, rejected = rewards[0::2, 0], rewards[1::2, 0]
    losses, lead = -logsigmoid(chosen - rejected - margin), (chosen - rejected).detach()
    losses = losses + center * (chosen + rejected).square() if center else losses
    return {"loss": losses, "accuracy": accuracy_of(lead), "margin": lead}


def label_terms(kind: str, scores: Tensor, targets: Tensor) -> dict[str, Tensor]:
    """Return each row's loss as transformers defines it for this kind of head, and whether its labels are all right."""
    if kind == "number":
        return {"loss": (scores - targets).square().mean(1)}
    if kind == "multi":
        losses = binary_cross_entropy_with_logits(scores, targets, reduction="none").mean(1)
        return {"loss": losses, "accuracy": ((scores > 0) == (targets > 0)).all(1).float()}
    losses = -(scores.log_softmax(1) * targets).sum(1)
    return {"loss": losses, "accuracy": targets.gather(1, scores.argmax(1, keepdim=True))[:, 0]}


def measured(head: ScoreHead, sources: Mapping[str, Scored], margin: float = 0.0, center: float = 0.0) -> Measured:
    """Return the figures of all sources together. `margin` and `center` are those of a reward model's loss."""
    scores, classes = np.concatenate([each.scores for each in sources.values()]), list[ClassRow]()
    pooled: dict[str, list[Pooled]] = {}
    if head.kind == "reward":
        terms = pair_terms(torch.from_numpy(scores), margin, center)
        by_row: ByRow = {name: values.tolist() for name, values in terms.items()}
    else:
        cells = [row["label"] for each in sources.values() for row in each.extras]
        by_row, classes, pooled = _of_labels(head, scores, cells)
    kept = {name: [value for value in values if value is not None] for name, values in by_row.items()}
    means = {name: statistics.fmean(values) if values else None for name, values in kept.items()}
    loss, losses, by_source = means.pop("loss"), iter(by_row["loss"]), {}
    for name, each in sources.items():
        own = [next(losses) for _ in range(len(each.scores) // head.group_size)]
        if known := [value for value in own if value is not None]:
            by_source[name] = statistics.fmean(known)
    errors = {name: standard_error(kept[name]) if np.isfinite(scores).all() else None for name in means}
    score = Score(math.nan if loss is None else loss, None, None, len(scores), by_source, means, errors)
    return Measured(score, by_row, classes, pooled)


def _of_labels(
    head: ScoreHead, scores: np.ndarray, cells: Sequence
) -> tuple[ByRow, list[ClassRow], dict[str, list[Pooled]]]:
    labels = Labels(head)
    targets = labels.targets(cells)
    losses = label_terms(head.kind, torch.from_numpy(scores), torch.from_numpy(targets))["loss"].tolist()
    if head.kind == "number":
        numbers = targets[:, 0].tolist(), scores[:, 0].tolist()
        rows = [Pooled(wanted, given, -loss, _r2_by_row) for wanted, given, loss in zip(*numbers, losses, strict=True)]
        return {"loss": losses, "r2": _r2_by_row(*numbers)}, [], {"r2": rows}
    if head.kind == "single":  # A label that the head lacks has no probability, and so no loss.
        losses = [loss if is_known else None for loss, is_known in zip(losses, targets.sum(1), strict=True)]
    expected, predicted = [set(labels.names(cell)) for cell in cells], [set(labels.predicted(s)) for s in scores]
    right: list[float | None] = [float(wanted == given) for wanted, given in zip(expected, predicted, strict=True)]
    by_row = {"loss": losses, "accuracy": right, "macro_f1": _macro_f1_by_row(expected, predicted)}
    rows = [
        Pooled(wanted, given, wanted == given, _macro_f1_by_row)
        for wanted, given in zip(expected, predicted, strict=True)
    ]
    return by_row, class_table(expected, predicted), {"macro_f1": rows}


def _macro_f1_by_row(expected: list[set[str]], predicted: list[set[str]]) -> list[float | None]:
    rows = list(zip(expected, predicted, strict=True))
    right = Counter(name for wanted, given in rows for name in wanted & given)
    named = Counter(name for wanted, given in rows for name in (*wanted, *given))
    total, without = math.fsum(2 * right[name] / named[name] for name in named), []
    for wanted, given in rows:  # Leaving out a row changes only its own classes.
        rest, classes = total, len(named)
        for name in sorted(wanted | given):
            is_right = name in wanted and name in given
            left = named[name] - 1 - is_right
            rest += (2 * (right[name] - is_right) / left if left else 0) - 2 * right[name] / named[name]
            classes -= not left
        without.append(rest / max(1, classes))
    return pseudo_values_of(macro_f1(expected, predicted), np.array(without))


def _r2_by_row(targets: list[float], predictions: list[float]) -> list[float | None]:
    """Return the rows' parts in R², the share of the variance that is explained. Equal targets leave it undefined."""
    expected, predicted = np.array(targets), np.array(predictions)
    errors, spreads, count = (predicted - expected) ** 2, (expected - expected.mean()) ** 2, len(expected)
    if expected.min() == expected.max():
        return [None] * count
    r2, spread_without = 1 - errors.sum() / spreads.sum(), spreads.sum() - spreads * count / (count - 1)
    is_defined = spread_without > 1e-9 * spreads.sum()
    without = np.where(is_defined, 1 - (errors.sum() - errors) / np.where(is_defined, spread_without, 1), r2)
    return pseudo_values_of(r2, without)
