"""Computing the rewards of an RL step's samples.

The calls of the reward functions are divided among the ranks. Each call gets the same samples on any number of ranks.
"""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from treadle.distributed.ranks import Ranks
from treadle.evaluation.task_metrics import OWN_FIELDS, ROWS_IN_A_CALL, Answered, Call, MetricScorer
from treadle.inference.reward_model import RewardModel

RESERVED_FIELDS = OWN_FIELDS | {
    "reward",
    "kl",
    "no_signal_share",
    "lr",
    "grad_norm",
    "tokens",
    "tokens_per_s",
    "seconds",
}


def field_of(name: str) -> str:
    """Return the field of metrics.jsonl for a reward, or for a figure that a reward function logs.

    A name that treadle uses itself gets the prefix `rewards/`. That is common, as many functions are called `reward`.
    """
    return f"rewards/{name}" if name in RESERVED_FIELDS else name


@dataclass
class Scored:
    """The rewards of some samples, with whatever the reward functions logged about them.

    `log_extra` and `log_metric` are passed to a reward function under those names, as they are in TRL.
    """

    scores: list[dict[str, float | None]] = field(default_factory=list)  # by sample, and then by the reward's field
    columns: list[dict[str, Any]] = field(default_factory=list)  # what `log_extra` logged, by sample
    figures: list[tuple[str, float]] = field(default_factory=list)  # what `log_metric` logged

    @classmethod
    def joined(cls, parts: Sequence["Scored"]) -> "Scored":
        return cls(*([each for part in parts for each in getattr(part, name)] for name in vars(cls())))

    def log_extra(self, column: str, values: Sequence[Any]) -> None:
        for own, value in zip(self.columns, values, strict=False):
            own[str(column)] = value if isinstance(value, str | int | float | None) else str(value)

    def log_metric(self, name: str, value: float) -> None:
        self.figures.append((field_of(str(name)), float(value)))

    def means_of_figures(self) -> dict[str, float]:
        """Return the mean of the finite values that were logged under each name with `log_metric`."""
        by_name: dict[str, list[float]] = defaultdict(list)
        for name, value in self.figures:
            by_name[name] += [value] if abs(value) < float("inf") else []
        return {name: statistics.fmean(values) for name, values in by_name.items() if values}


@dataclass(frozen=True)
class Rewards:
    """A run's reward functions and reward models, with their weights."""

    scorer: MetricScorer  # holds the reward functions, and the names of the data's columns
    weights: Sequence[float]
    seconds: float | None  # the time limit for one call
    ranks: Ranks

    @property
    def names(self) -> list[str]:
        return [field_of(metric.name) for metric in self.scorer.metrics]

    @property
    def judges(self) -> list[str]:
        """The names of the rewards that are judges."""
        return list(map(field_of, self.scorer.judges))

    def __call__(self, groups: Sequence[Sequence[Answered]], trainer_state: Any) -> Scored:
        """Score every sample of every group, and return the results in the samples' order. Every rank calls this."""
        count, ranks = max(1, ROWS_IN_A_CALL // len(groups[0])), self.ranks
        calls = [list(chain(*groups[first : first + count])) for first in range(0, len(groups), count)]
        by_rank = ranks.each(lambda: self._scored(calls[ranks.rank :: ranks.world_size], trainer_state))
        parts = [by_rank[number % ranks.world_size][number // ranks.world_size] for number in range(len(calls))]
        return Scored.joined(parts)

    def of_own(self, groups: Sequence[Sequence[Answered]], trainer_state: Any) -> list[Scored]:
        """Score groups on this rank alone, each in a call of its own. An episode's environment can't leave its rank."""
        return self._scored(list(map(list, groups)), trainer_state)

    def total(self, scores: dict[str, float | None]) -> float | None:
        """Return the weighted sum of a sample's rewards, or None if it has none or a model could not score it.

        A function's None says that it does not apply to the row. A judge's or a reward model's says only that
        its score is unknown, and dropping that term would count it as a zero beside the other samples of the group.
        """
        by_models = (each for each in self.scorer.metrics if each.is_judge or isinstance(each.function, RewardModel))
        if any(scores[field_of(metric.name)] is None for metric in by_models):
            return None
        pairs = zip(self.weights, scores.values(), strict=True)
        terms = [weight * score for weight, score in pairs if score is not None]
        return sum(terms) if terms else None

    def _scored(self, calls: list[list[Answered]], trainer_state: Any) -> list[Scored]:
        parts, waiting = [Scored(columns=[{} for _ in rows]) for rows in calls], []
        for rows, part in zip(calls, parts, strict=True):  # Start all calls first, so that async ones overlap.
            keywords = {"trainer_state": trainer_state, "log_extra": part.log_extra, "log_metric": part.log_metric}
            call = Call(rows, self.scorer.columns, keywords, self.seconds)
            waiting.append([metric.begin(call) for metric in self.scorer.metrics])
        for part, results in zip(parts, waiting, strict=True):
            by_sample = zip(*(result() for result in results), strict=True)
            part.scores = [dict(zip(self.names, scores, strict=True)) for scores in by_sample]
        return parts
