"""The rewards of a step's samples. Ranks share the calls, which are the same on any number of them."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from treadle.distributed.ranks import Ranks
from treadle.evaluation.task_metrics import OWN_FIELDS, ROWS_IN_A_CALL, Answered, Call, Judge

TAKEN = OWN_FIELDS | {"reward", "kl", "no_signal_share", "lr", "grad_norm", "tokens", "tokens_per_s", "seconds"}


def field_of(name: str) -> str:
    """What lines of metrics call a reward, or a figure that it logs. Many a function is called `reward`."""
    return f"rewards/{name}" if name in TAKEN else name


@dataclass
class Scored:
    """What the rewards say of some samples. Its methods are those that TRL lends to a reward function."""

    scores: list[dict[str, float | None]] = field(default_factory=list)  # by sample, and then by the reward's field
    columns: list[dict[str, Any]] = field(default_factory=list)  # by sample
    figures: list[tuple[str, float]] = field(default_factory=list)

    def log_extra(self, column: str, values: Sequence[Any]) -> None:
        for own, value in zip(self.columns, values, strict=False):
            own[str(column)] = value if isinstance(value, str | int | float | None) else str(value)

    def log_metric(self, name: str, value: float) -> None:
        self.figures.append((field_of(str(name)), float(value)))

    def means_of_figures(self) -> dict[str, float]:
        by_name: dict[str, list[float]] = defaultdict(list)
        for name, value in self.figures:
            by_name[name] += [value] if abs(value) < float("inf") else []
        return {name: statistics.fmean(values) for name, values in by_name.items() if values}


@dataclass(frozen=True)
class Rewards:
    judge: Judge  # with the functions, and the columns that any row has
    weights: Sequence[float]
    seconds: float | None  # that one call may take
    ranks: Ranks

    @property
    def names(self) -> list[str]:
        return [field_of(metric.name) for metric in self.judge.metrics]

    def __call__(self, groups: Sequence[Sequence[Answered]], trainer_state: Any) -> Scored:
        count, ranks = max(1, ROWS_IN_A_CALL // len(groups[0])), self.ranks
        calls = [list(chain(*groups[first : first + count])) for first in range(0, len(groups), count)]
        by_rank = ranks.each(lambda: self._scored(calls[ranks.rank :: ranks.world_size], trainer_state))
        parts = [by_rank[number % ranks.world_size][number // ranks.world_size] for number in range(len(calls))]
        return Scored(*([each for part in parts for each in getattr(part, name)] for name in vars(Scored())))

    def total(self, scores: dict[str, float | None]) -> float | None:
        """None only if every reward passed over the sample."""
        pairs = zip(self.weights, scores.values(), strict=True)
        terms = [weight * score for weight, score in pairs if score is not None]
        return sum(terms) if terms else None

    def _scored(self, calls: list[list[Answered]], trainer_state: Any) -> list[Scored]:
        parts, waiting = [Scored(columns=[{} for _ in rows]) for rows in calls], []
        for rows, part in zip(calls, parts, strict=True):  # all are begun first, so that async ones overlap
            lent = {"trainer_state": trainer_state, "log_extra": part.log_extra, "log_metric": part.log_metric}
            call = Call(rows, self.judge.columns, lent, self.seconds)
            waiting.append([metric.begin(call) for metric in self.judge.metrics])
        for part, results in zip(parts, waiting, strict=True):
            by_sample = zip(*(result() for result in results), strict=True)
            part.scores = [dict(zip(self.names, scores, strict=True)) for scores in by_sample]
        return parts
