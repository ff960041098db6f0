"""What a classifier's labels mean: which kind of head they call for, and which of its outputs each row wants."""

import logging
import math
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from treadle.data.labelled.reading import Cell
from treadle.errors import InputError
from treadle.types import ScoreHead
from treadle.wording import counted

log = logging.getLogger(__name__)

MOST_LABELS = 10_000
MOST_NUMBERED_CLASSES = 20  # More whole numbers than this may as well be amounts.
LARGE_NUMBER = 100  # A head needs many steps to reach a larger target.
NUMBER_HEAD = ScoreHead("number", ("value",))
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE | re.ASCII)
_WITH_COMMA = re.compile(r"[-+]?\d+(,\d+)?")
_SEPARATOR = re.compile(r"[,;|]")
_UNNAMED = "LABEL_"


class Use(NamedTuple):
    """How many rows have a label, and the place of the first."""

    rows: int
    place: str


Uses = Mapping[Cell, Use]


def number_in(cell: Cell) -> float | None:
    """Return the finite number that a cell spells, or None."""
    return float(cell) if isinstance(cell, str) and _NUMBER.fullmatch(cell) and math.isfinite(float(cell)) else None


def label_key(name: str) -> str:
    """Return what all spellings of one label have in common. `Billing.` is `billing`, and `1.0` is `1`."""
    name = re.sub(r"^([-+]?\d+)\.0+$", r"\1", " ".join(name.split()))
    return unicodedata.normalize("NFKC", name.removesuffix(".") or name).casefold()


def head_for(uses: Uses, kind: str, labels: Sequence[str] | None) -> ScoreHead:
    """Return the head that the training rows' labels call for. `kind` and `labels` are what the recipe states."""
    kind = _kind_of(uses, labels) if kind == "auto" else kind
    if kind == "number":
        return NUMBER_HEAD
    names = tuple(labels or _labels_in(uses, kind))
    if len(names) < 2:
        raise InputError(
            f"The training rows have {f'only the label {names[0]!r:.40}' if names else 'no labels'}, and a classifier "
            "needs two or more. Add rows, or name the label's field, as in {path: FILE, columns: {label: team}}."
        )
    if len(names) > MOST_LABELS:
        raise InputError(
            f"The training rows have {len(names):,} different labels, and the limit is {MOST_LABELS:,}. Check which "
            "field is the label, or add classify.kind=number."
        )
    return ScoreHead(kind, names)


def _kind_of(uses: Uses, labels: Sequence[str] | None) -> str:
    """Return `single`, `multi` or `number`, or raise InputError if the labels could well be either of two kinds."""
    if any(isinstance(cell, tuple) and len(cell) != 1 for cell in uses):
        return "multi"
    texts = {cell: use for cell, use in uses.items() if isinstance(cell, str) and cell}
    if labels:
        known = set(map(label_key, labels))
        return "multi" if any(_SEPARATOR.search(cell) and label_key(cell) not in known for cell in texts) else "single"
    numbers = {cell: number for cell in texts if (number := number_in(cell)) is not None}
    if 2 * sum(texts[cell].rows for cell in numbers) > sum(use.rows for use in texts.values()):
        if any(number % 1 for number in numbers.values()):
            return "number"
        if (count := len(set(numbers.values()))) > MOST_NUMBERED_CLASSES:
            raise InputError(
                f"The labels are {count:,} different whole numbers, which could be classes or amounts. "
                "Add classify.kind=single, or classify.kind=number."
            )
    if all(map(_WITH_COMMA.fullmatch, texts)) and (cell := next((each for each in texts if "," in each), None)):
        raise InputError(
            f"{texts[cell].place}: the label {cell} could be one number or several labels. Write a number with a "
            "decimal point, or add classify.kind=multi."
        )
    parts = [set(map(label_key, _split(cell))) for cell in {label_key(cell) for cell in texts}]
    cells_with = Counter(part for each in parts for part in each)
    is_combination = (len(each) > 1 and all(cells_with[part] > 1 for part in each) for each in parts)
    return "multi" if any(is_combination) else "single"


def _labels_in(uses: Uses, kind: str) -> list[str]:
    """Return the labels in order, each in its most common spelling."""
    sizes = {len(cell) if _is_indicators(cell) else 0 for cell in uses}
    if kind == "multi" and len(sizes) == 1 and (size := sizes.pop()):
        return [f"{_UNNAMED}{number}" for number in range(size)]
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    for cell, use in uses.items():
        for name in _split(cell) if kind == "multi" else filter(None, [cell] if isinstance(cell, str) else cell):
            spellings[label_key(name)][name] += use.rows
    names = [min(counts, key=lambda name: (-counts[name], name)) for counts in spellings.values()]
    return sorted(
        names, key=lambda name: (math.inf if (number := number_in(name)) is None else number, label_key(name))
    )


def _split(cell: Cell) -> list[str]:
    return list(cell) if isinstance(cell, tuple) else [name.strip() for name in _SEPARATOR.split(cell) if name.strip()]


def _is_indicators(cell: Cell) -> bool:
    """Return whether a cell could be a list with a 0 or a 1 for each label."""
    return isinstance(cell, tuple) and len(cell) > 1 and set(map(label_key, cell)) <= {"0", "1"}


class Labels:
    """A map from the labels that rows have to the outputs of a head."""

    def __init__(self, head: ScoreHead) -> None:
        self.head, self._numbers = head, {name: number for number, name in enumerate(head.labels)}
        unnamed = {name.removeprefix(_UNNAMED): name for name in head.labels if name.startswith(_UNNAMED)}
        self._by_key = unnamed | {label_key(name): name for name in head.labels}

    def names(self, cell: Cell | list[str]) -> list[str]:
        """Return a row's labels in the head's spelling. A label that the head lacks is returned as its key."""
        cell, labels = cell if isinstance(cell, str) else tuple(cell), self.head.labels
        if self.head.kind == "multi" and _is_indicators(cell) and len(cell) == len(labels) and labels[0] != "0":
            return [name for name, value in zip(labels, cell, strict=True) if label_key(value) == "1"]
        is_whole = isinstance(cell, str) and cell and (self.head.kind != "multi" or label_key(cell) in self._by_key)
        keys = map(label_key, [str(cell)] if is_whole else _split(cell))
        return list(dict.fromkeys(self._by_key.get(key, key) for key in keys))

    def targets(self, cells: Sequence[Cell | list[str]]) -> np.ndarray:
        """Return what each row wants of the head, as [rows, outputs]: its number, or a 1 for each of its labels."""
        if self.head.kind == "number":
            return np.array([float(str(cell)) for cell in cells], np.float32).reshape(-1, 1)
        targets = np.zeros((len(cells), len(self._numbers)), np.float32)
        for row, cell in zip(targets, cells, strict=True):
            row[[self._numbers[name] for name in self.names(cell) if name in self._numbers]] = 1
        return targets

    def predicted(self, scores: np.ndarray) -> list[str]:
        """Return the likeliest label for one row's scores, or for several labels all that are likelier than not."""
        numbers = np.flatnonzero(scores > 0) if self.head.kind == "multi" else [scores.argmax()]
        return [self.head.labels[number] for number in numbers]

    def check(self, uses: Uses, is_held_out: bool) -> None:
        """Raise InputError for a row whose label the head can't take. A held-out row may have a label that it lacks."""
        kind, unknown = self.head.kind, list[tuple[str, Use]]()
        for cell, use in uses.items():
            if cell in ("", ()) and kind != "multi":
                raise InputError(f"{use.place}: the label is missing. Fill it in, or remove the row.")
            if kind == "number":
                if number_in(cell) is None:
                    raise InputError(
                        f"{use.place}: the label {cell!r:.40} is no number, such as 4.5. Correct or remove the row, "
                        "or train with classify.kind=single."
                    )
            elif len(names := self.names(cell)) > 1 and kind == "single":
                raise InputError(
                    f"{use.place}: the row has several labels. Keep one, or train with classify.kind=multi."
                )
            else:
                unknown += [(name, use) for name in names if name not in self._numbers][:1]
        if unknown:
            (name, first), rows = unknown[0], sum(use.rows for _, use in unknown)
            if not is_held_out:
                raise InputError(f"{first.place}: {name!r:.40} is not among classify.labels. Add it, or fix the row.")
            if kind == "single" and rows == sum(use.rows for use in uses.values()):
                raise InputError(
                    f"{first.place}: neither {name!r:.40} nor any other label there is one of the model's, which are "
                    f"{listed(self.head.labels)}. Write the labels as they were written for training."
                )
            log.warning(
                "%s a label that the model is not trained on, and so count as wrong. The first is %.40r, in %s.",
                *(counted(rows, "held-out row has", "held-out rows have"), name, first.place),
            )


def listed(labels: Sequence[str], most: int = 12) -> str:
    """Return the first labels for a message."""
    first = ", ".join(f"{name:.40}" for name in labels[:most])
    return f"{first} and {len(labels) - most:,} more" if len(labels) > most else first
