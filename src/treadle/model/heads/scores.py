"""Reading a score head: a few numbers for each example, taken at its one target, which is its last token."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from treadle.types import Batch


def in_fp32(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Apply a head in fp32, as 16 bits would round two close rewards to a tie.

    The product is too thin to gain from a GPU's matmul in any precision.
    """
    with torch.autocast(hidden.device.type, enabled=False):
        return nn.functional.linear(hidden.float(), weight.float(), None if bias is None else bias.float())


def scores_of(model: nn.Module, batch: Batch, group_size: int = 1) -> Tensor:
    """Return the scores of a batch's examples as [examples, outputs]. A dummy batch gives no rows.

    `group_size` is the number of examples in each group of the real batches.
    """
    if batch.is_dummy and group_size > 1:  # Off the fast path, each example gathers the sharded weights.
        lengths = (*[1] * (group_size - 1), sum(batch.lengths) - group_size + 1)
        batch = replace(batch, lengths=lengths, target_counts=(0,) * group_size)
    return model(batch, lambda predictions: {"scores": predictions.scores()})["scores"]
