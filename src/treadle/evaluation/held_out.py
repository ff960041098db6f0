"""Held-out loss, the same at any batch size and process count."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from treadle.distributed.ranks import Ranks
from treadle.types import Batch, Objective


@dataclass(frozen=True)
class Score:
    loss: float  # nats per target token
    perplexity: float
    bits_per_byte: float | None  # None where the targets stand for no text
    target_tokens: int
    sources: dict[str, float]  # loss by source


def score(
    model: nn.Module,
    objective: Objective,
    sources: Mapping[str, Iterable[Batch]],
    token_bytes: np.ndarray,
    device: torch.device,
    ranks: Ranks,
) -> Score:
    totals = {}
    was_training = model.training
    model.eval()
    # Evaluation is too short to repay a second compilation.
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        for name, batches in sources.items():
            losses, targets, size = [], 0, 0
            for batch in batches:
                losses.append(objective(model, batch.to(device)).metrics["loss"])
                targets += len(batch.target_ids)
                size += int(token_bytes.take(batch.target_ids.numpy(), mode="clip").sum())
            totals[name] = ranks.sum([math.fsum(torch.stack(losses).tolist()), targets, size])
    model.train(was_training)
    nats, count, text_bytes = map(sum, zip(*totals.values(), strict=True))
    loss = nats / count if count else math.nan
    return Score(
        loss=loss,
        perplexity=math.exp(min(loss, 700)),
        bits_per_byte=nats / math.log(2) / text_bytes if text_bytes else None,
        target_tokens=int(count),
        sources={name: total[0] / total[1] for name, total in totals.items() if total[1]},
    )
