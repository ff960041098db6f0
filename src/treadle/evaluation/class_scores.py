"""Precision, recall and F1 by class, and their macro average, for the labels that a model predicts or writes."""

import re
import statistics
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from treadle.data.store.prompts import Prompt
from treadle.evaluation.answers.scripts import composed
from treadle.inference.sampler import Reply

MACRO_F1 = "macro_f1"
RESAMPLES = 1000
_WRAPPED = re.compile(r"""(\*\*|[*`"'])(.+?)\.?\1""")

LabelPair = tuple[str, str | None]
"""A row's expected label, and its predicted label or None."""


class ClassRow(NamedTuple):
    """The scores of one class. `support` is the number of rows that are expected to have it."""

    name: str
    precision: float
    recall: float
    f1: float
    support: int


def class_table(expected: Sequence[Collection[str]], predicted: Sequence[Collection[str]]) -> list[ClassRow]:
    """Return the scores of each class that is expected or predicted, in order of name, given each row's labels.

    A ratio with nothing to divide by is 0, as with scikit-learn's `zero_division=0`.
    """
    support, chosen, right = Counter[str](), Counter[str](), Counter[str]()
    for wanted, given in zip(map(set, expected), map(set, predicted), strict=True):
        support.update(wanted)
        chosen.update(given)
        right.update(wanted & given)
    return [
        ClassRow(
            name,
            right[name] / (chosen[name] or 1),
            right[name] / (support[name] or 1),
            2 * right[name] / (chosen[name] + support[name]),
            support[name],
        )
        for name in sorted(support.keys() | chosen.keys())
    ]


def macro_f1(expected: Sequence[Collection[str]], predicted: Sequence[Collection[str]]) -> float:
    """Return the mean F1 of the classes in `class_table`, or 0 if there are none."""
    return statistics.fmean([row.f1 for row in class_table(expected, predicted)] or [0.0])


def pseudo_values_of(figure: float, without_each_row: np.ndarray) -> list:
    """Return the jackknife's pseudo-values of a figure that is no mean, shifted so that their mean is the figure.

    Their standard error is the figure's, and two validations of the same rows can be compared by them, row by row.
    """
    return (figure + (len(without_each_row) - 1) * (without_each_row.mean() - without_each_row)).tolist()


def written_labels(prompt: Prompt, reply: Reply) -> LabelPair:
    """Return the row's reference label and the label that its reply writes, which is None if the reply is empty.

    Letter case, spacing, a final full stop, and quotes or emphasis around the label make no difference.
    """
    reference = prompt.alternatives[0] if prompt.alternatives else prompt.reference.rpartition("</think>")[2]
    return _normalised(reference), _normalised(reply.content) or None


def _normalised(label: str) -> str:
    label = " ".join(composed(label.casefold()).split())
    label = label.removesuffix(".").removesuffix("。").rstrip() or label
    return wrapped[2].strip() or label if (wrapped := _WRAPPED.fullmatch(label)) else label


class LabelScore(float):
    """A row's score under `macro_f1`: 1 for the right label and 0 for any other.

    Macro-F1 is no mean of such scores, so each one keeps its labels, from which any set of rows can be scored.
    """

    labels: LabelPair

    @classmethod
    def of(cls, prompt: Prompt, reply: Reply) -> "LabelScore":
        expected, predicted = written_labels(prompt, reply)
        score = cls(expected == predicted)
        score.labels = expected, predicted
        return score


class WrittenLabels:
    """The labels that a model wrote for some rows. The classes are the labels that the rows expect.

    A written label that is no class counts as no prediction, so it lowers its row's recall and adds no class.
    """

    def __init__(self, pairs: Sequence[LabelPair]) -> None:
        numbers = {name: number for number, name in enumerate(sorted({expected for expected, _ in pairs}))}
        self.pairs = [(expected, predicted if predicted in numbers else None) for expected, predicted in pairs]
        coded = [(numbers[expected], numbers.get(predicted or "", len(numbers))) for expected, predicted in self.pairs]
        # Rows with the same two labels share a cell of the confusion matrix. Its last column is for no prediction.
        cells, self._cell_of_row, self._counts = np.unique(
            np.array(coded, int).reshape(-1, 2), axis=0, return_inverse=True, return_counts=True
        )
        self._expected, self._predicted, self._columns = cells[:, 0], cells[:, 1], len(numbers) + 1

    def table(self) -> list[ClassRow]:
        return class_table([[each] for each, _ in self.pairs], [[each] if each else [] for _, each in self.pairs])

    def macro_f1(self) -> float:
        return self._macro_f1(self._counts)

    def standard_error(self) -> float | None:
        """Return the standard error of macro-F1 by a seeded bootstrap of the rows, or None for a single row."""
        if (rows := len(self.pairs)) < 2:
            return None
        draw = np.random.default_rng(0)
        return statistics.stdev(self._macro_f1(draw.multinomial(rows, self._counts / rows)) for _ in range(RESAMPLES))

    def pseudo_values(self) -> list[float]:
        """Return each row's jackknife pseudo-value, shifted so that their mean is the macro-F1.

        A paired test on these values is a test of macro-F1, where one on the rows' ones and zeros would test accuracy.
        """
        cells = np.arange(len(self._counts))
        without = np.array([self._macro_f1(self._counts - (cells == cell)) for cell in cells])
        return pseudo_values_of(self.macro_f1(), without[self._cell_of_row.reshape(-1)])

    def _macro_f1(self, counts: np.ndarray) -> float:
        """Return the macro-F1 of a set of rows that has this many in each cell."""
        support = np.bincount(self._expected, counts, self._columns)
        chosen = np.bincount(self._predicted, counts, self._columns)
        right = np.bincount(self._expected, counts * (self._expected == self._predicted), self._columns)
        is_class = support > 0
        return float(np.mean(2 * right[is_class] / (support + chosen)[is_class])) if is_class.any() else 0.0
