"""Paired differences between models that answered the same rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from treadle.evaluation.comparison.estimates import paired_interval
from treadle.evaluation.comparison.figures import RowFigures, as_numbers, share_right
from treadle.evaluation.held_out import Score

FEWEST_DIFFERING_ROWS = 6  # Five rows all favour the same one of two equal models more than 5% of the time.


@dataclass(frozen=True)
class Difference:
    """How far a model's figure lies above the baseline's, on the rows that both have a score for."""

    model: str
    baseline: str
    metric: str  # a metric's name, or that of a figure such as `math/pass@4`
    rows: int
    better: int  # the number of rows on which the model scores higher than the baseline
    worse: int
    difference: float | None = None  # None if there is no such row
    standard_error: float | None = None
    low: float | None = None  # the ends of the 95% confidence interval
    high: float | None = None

    @property
    def verdict(self) -> str:
        """Whether the model is `better` or `worse` by more than chance would explain, or else `unclear`."""
        if self.low is None or self.high is None or self.better + self.worse < FEWEST_DIFFERING_ROWS:
            return "unclear"
        return "better" if self.low > 0 else "worse" if self.high < 0 else "unclear"


@dataclass(frozen=True)
class Comparison:
    """The scores of several models on the same data, and how each differs from the first."""

    models: list[str]
    scores: list[Score]
    differences: list[Difference]
    seen_rows: int  # the number of rows that any of the models was trained on, which the differences leave out
    is_training_score: bool  # whether that is every row, so that none is left out
    report: Path | None = None  # the page that shows the rows on which the models differ


def compared_rows(rows_by_model: Sequence[Sequence[RowFigures]]) -> tuple[list[int], int]:
    """Return the numbers of the rows to compare, and how many rows any of the models was trained on.

    Those rows are left out, unless there are no others.
    """
    is_seen = [any(row.is_seen for row in same) for same in zip(*rows_by_model, strict=True)]
    unseen = [number for number, seen in enumerate(is_seen) if not seen]
    return unseen or list(range(len(is_seen))), sum(is_seen)


def difference_of(
    model: str, baseline: str, metric: str, rows: Sequence[RowFigures], baseline_rows: Sequence[RowFigures]
) -> Difference:
    pairs = [
        (row.values[metric], other.values[metric])
        for row, other in zip(rows, baseline_rows, strict=True)
        if metric in row.values and metric in other.values
    ]
    gains = [share_right(value) - share_right(other) for value, other in pairs]
    counts = len(pairs), sum(gain > 0 for gain in gains), sum(gain < 0 for gain in gains)
    interval = paired_interval(*(as_numbers(side) for side in zip(*pairs, strict=True))) if pairs else ()
    return Difference(model, baseline, metric, *counts, *interval)
