"""Measuring the loss on held-out data, with the same result at any batch size and number of processes."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch import nn

from treadle.distributed.mesh import DATA
from treadle.distributed.ranks import Ranks
from treadle.types import Batch, Objective

COUNTS = ("denominator", "targets", "bytes")


@dataclass(frozen=True)
class Score:
    """The result of an evaluation: the loss, figures that derive from it, and any task metrics."""

    loss: float  # in nats per target token, unless the objective defines another loss
    perplexity: float | None  # None if the loss is not a mean over tokens
    bits_per_byte: float | None  # None if the target tokens stand for no text
    target_tokens: int
    sources: dict[str, float]  # loss by source
    metrics: dict[str, Any] = field(default_factory=dict)  # the objective's other metrics, and task metrics
    standard_errors: dict[str, float | None] = field(default_factory=dict)  # of the task metrics
    reply_tokens: float | None = None  # the mean length of the replies that task metrics judged
    truncated_share: float | None = None  # the share of those replies that a length limit cut short
    seen_rows: int = 0  # the number of rows that the model was trained on, in any stage
    unseen: "Score | None" = None  # the score of the other rows alone, if some rows were seen and some not
    is_training_score: bool = False  # whether the model was trained on every row
    samples: int = 1  # the number of replies to each row
    classes: list[Any] = field(default_factory=list)  # with the metric macro_f1, a `ClassRow` for each class
    model_labelled: tuple[str, ...] = ()  # the task metrics whose scores a judge gave
    unreadable: dict[str, int] = field(default_factory=dict)  # by judge, the verdicts that could not be read
    episodes: dict[str, float] = field(default_factory=dict)  # the mean turns, calls and failed calls in an episode


Units = dict[str, list[tuple[float, float] | None]]
"""For each metric, the scores of the individual examples, or of the passages of running text.

Each entry is a mean and its weight, or None if that unit has no score. Two validations of the same rows list the units
in the same order, which allows a paired comparison.
"""


def as_units(scores: Iterable[float | None]) -> list[tuple[float, float] | None]:
    """Return the examples' scores as entries of `Units`, each with a weight of 1."""
    return [None if value is None else (value, 1.0) for value in scores]


class UnitScores:
    """Collects the scores of individual examples or passages, which may be scored in any order and on any rank.

    Each example or passage is identified by a hash of its tokens.
    """

    def __init__(self, passage_tokens: Mapping[str, int]) -> None:
        """Start with no scores. `passage_tokens` gives the targets in one passage, for each source of running text."""
        self._passage_tokens = passage_tokens
        self._batches: list[tuple[list[tuple[tuple, slice]], Mapping[str, torch.Tensor]]] = []

    def add(self, source: str, batch: Batch, terms: Mapping[str, torch.Tensor], is_per_token: bool) -> None:
        """Record a batch's loss terms. They stay on their device for now, so that scoring never waits for a sync."""
        if terms and not batch.is_dummy:
            self._batches.append((list(self._units(source, batch, is_per_token)), terms))

    def gathered(self, ranks: Ranks) -> Units:
        """Return the scores from all ranks, in an order that depends only on the rows. Every rank must call this."""
        own: dict[str, dict] = defaultdict(dict)
        for units, terms in self._batches:
            for name, values in ((name, tensor.float().cpu().numpy()) for name, tensor in terms.items()):
                own[name] |= {key: (float(values[span].mean()), span.stop - span.start) for key, span in units}
        merged: dict[str, dict] = defaultdict(dict)
        for theirs in ranks.gather(own):
            for name, of_name in theirs.items():
                merged[name] |= of_name
        return {name: [units[key] for key in sorted(units)] for name, units in merged.items()}

    def _units(self, source: str, batch: Batch, is_per_token: bool) -> Iterator[tuple[tuple, slice]]:
        """Yield the key of each example, group or passage in a batch, with its slice of the batch's loss terms."""
        tokens, targets = ([0, *accumulate(counts)] for counts in (batch.lengths, batch.target_counts))
        groups = range(len(batch.lengths) + 1) if is_per_token else [0, *accumulate(batch.group_sizes)]
        for number, (first, stop) in enumerate(pairwise(groups)):
            ids = batch.input_ids[tokens[first] : tokens[stop]].numpy()
            key = source, hashlib.blake2b(ids.tobytes(), digest_size=8).digest()
            start, end = (targets[first], targets[stop]) if is_per_token else (number, number + 1)
            for at in range(start, end, size := self._passage_tokens.get(source) or max(1, end - start)):
                yield (*key, at - start), slice(at, min(at + size, end))


def score(
    model: nn.Module,
    objective: Objective,
    sources: Mapping[str, Iterable[Batch]],
    token_bytes: np.ndarray,
    device: torch.device,
    ranks: Ranks,
    units: UnitScores | None = None,
) -> Score:
    """Return the objective's loss and metrics over all sources, summed across the data-parallel ranks.

    `token_bytes` gives the length of each token id in bytes, for bits per byte. If `units` is given, it also collects
    the scores of individual examples or passages.
    """
    by_source = {}
    was_training = model.training
    model.eval()
    # Evaluation is too short to be worth compiling the model a second time.
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        for source, batches in sources.items():
            values, own = defaultdict(list), dict.fromkeys(COUNTS, 0.0)
            # Per-token objectives need no preparation, and may have too many batches to hold in a list.
            if not objective.is_per_token:
                objective.prepare(model, batches := list(batches), device, ranks)
            for batch in batches:
                loss = objective(model, batch.to(device))
                for name, value in loss.metrics.items():
                    values[name].append(value)
                if units:
                    units.add(source, batch, loss.terms, objective.is_per_token)
                own["denominator"] += objective.denominator(batch)
                own["targets"] += len(batch.target_ids)
                own["bytes"] += int(token_bytes.take(batch.target_ids.numpy(), mode="clip").sum())
            own |= {name: math.fsum(torch.stack(sums).tolist()) for name, sums in values.items()}
            by_source[source] = dict(zip(own, ranks.sum([*own.values()], DATA), strict=True))
    model.train(was_training)
    totals = {name: sum(sums[name] for sums in by_source.values()) for name in own}
    denominator, targets, text_bytes = (totals.pop(name) for name in COUNTS)
    nats = totals.get("cross_entropy", totals["loss"])
    means = {name: total / denominator if denominator else math.nan for name, total in totals.items()}
    perplexity = math.exp(min(nats / targets, 700)) if targets else math.nan
    return Score(
        loss=means.pop("loss"),
        perplexity=perplexity if objective.is_per_token else None,
        bits_per_byte=nats / math.log(2) / text_bytes if text_bytes and objective.is_per_token else None,
        target_tokens=int(targets),
        sources={name: sums["loss"] / sums["denominator"] for name, sums in by_source.items() if sums["denominator"]},
        metrics=means,
    )
