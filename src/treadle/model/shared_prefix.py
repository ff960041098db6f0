"""A prefix that examples of a micro-batch share, such as a system prompt or a pair's prompt, is computed once.

The model sees each example without the tokens that another has already. Attention, the only part that mixes tokens,
gives their keys and values back to the queries that are left.
"""

from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from treadle.types import Batch, to_device

SHORTEST = 4  # tokens; less does not repay the copies
LEAST_GPU_SAVING = 0.05  # of the tokens, as every key and value is copied


class Repeats(NamedTuple):
    """Targets that are the same token after the same prefix, as where a group's samples begin alike."""

    distinct: Tensor  # the first of each set
    source: Tensor  # for each of all targets, its place among those


class Sharing(NamedTuple):
    shared: Tensor  # [examples], on the host: how many of each one's first tokens another computes
    kept: Tensor  # for each token that is computed, its place among all
    source: Tensor  # for each of all tokens, the computed one that stands for it
    offsets: Tensor  # [examples + 1], among the computed tokens
    repeats: Repeats | None  # if any targets are shared too
    predicting: Tensor | None = None  # the computed tokens that have a target, each once


def sharing_of(batch: Batch) -> Sharing | None:
    """In sorted order, the longest prefix that an example shares with any before it is that with its neighbour."""
    host, device = batch.on_host or batch, batch.input_ids.device
    starts = [0, *accumulate(batch.lengths)]
    tokens = np.stack([host.input_ids.numpy(), host.position_ids.numpy()], 1)
    examples = np.split(tokens, starts[1:-1])
    shared, first = np.zeros(len(examples), np.int64), np.arange(len(tokens))
    for before, after in pairwise(sorted(range(len(examples)), key=lambda number: examples[number].tobytes())):
        most = min(len(examples[before]), len(examples[after]) - 1)  # each keeps a query
        differs = (examples[before][:most] != examples[after][:most]).any(1)
        if (length := int(differs.argmax()) if differs.any() else most) >= SHORTEST:
            shared[after] = length
            first[starts[after] : starts[after] + length] = first[starts[before] : starts[before] + length]
    if shared.sum() <= (0 if device.type == "cpu" else LEAST_GPU_SAVING * len(tokens)):
        return None
    is_kept = first == np.arange(len(tokens))
    offsets = np.array([0, *accumulate(batch.lengths - shared)], np.int32)
    kept, source = np.flatnonzero(is_kept), (is_kept.cumsum() - 1)[first]
    targets = first[host.target_index.numpy()] << 32 | host.target_ids.numpy()
    _, distinct, places = np.unique(targets, return_index=True, return_inverse=True)

    def moved(values: np.ndarray) -> Tensor:
        return to_device(torch.from_numpy(values), device)

    repeats = Repeats(moved(distinct), moved(places)) if len(distinct) < len(targets) else None
    predicting = moved(np.unique(source[host.target_index.numpy()]))
    return Sharing(torch.from_numpy(shared), moved(kept), moved(source), moved(offsets), repeats, predicting)
