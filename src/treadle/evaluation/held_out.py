"""Held-out loss, the same at any batch size and process count."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import nn

from treadle.distributed.mesh import DATA
from treadle.distributed.ranks import Ranks
from treadle.types import Batch, Objective

COUNTS = ("denominator", "targets", "bytes")
MICRO_BATCH_TOKENS = {"cpu": 2048, "mps": 4096, "cuda": 8192}  # for a saved model


@dataclass(frozen=True)
class Score:
    loss: float  # nats per target token, or what the objective makes of them
    perplexity: float | None  # None if the loss is not for each token
    bits_per_byte: float | None  # None where the targets stand for no text
    target_tokens: int
    sources: dict[str, float]  # loss by source
    metrics: dict[str, Any] = field(default_factory=dict)  # the objective's others, and task metrics
    standard_errors: dict[str, float | None] = field(default_factory=dict)  # of the task metrics


def score(
    model: nn.Module,
    objective: Objective,
    sources: Mapping[str, Iterable[Batch]],
    token_bytes: np.ndarray,
    device: torch.device,
    ranks: Ranks,
) -> Score:
    by_source = {}
    was_training = model.training
    model.eval()
    # Evaluation is too short to repay a second compilation.
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        for source, batches in sources.items():
            values, own = defaultdict(list), dict.fromkeys(COUNTS, 0.0)
            if not objective.is_per_token:  # the others need no second look, and their batches may be very many
                objective.prepare(model, batches := list(batches), device, ranks)
            for batch in batches:
                for name, value in objective(model, batch.to(device)).metrics.items():
                    values[name].append(value)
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
