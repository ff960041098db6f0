"""Computing a prefix only once when several examples of a micro-batch share it, such as a system prompt or the prompt
of a preference pair.

The model sees each example without the tokens that another example already computes. Attention, the only layer that
mixes tokens, copies their keys and values back in for the queries that remain.
"""

from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from treadle.types import Batch, to_device

SHORTEST = 4  # the fewest tokens of a prefix that repay the copying
LEAST_GPU_SAVING = 0.05  # the share of tokens that a GPU must save, to repay copying every key and value


class Repeats(NamedTuple):
    """Indices that deduplicate targets with the same token after the same prefix, as when samples begin alike."""

    distinct: Tensor  # the index of the first target in each set of duplicates
    source: Tensor  # for every target, its index in `distinct`


class Sharing(NamedTuple):
    """Indices that map between all the tokens of a batch and the tokens that are actually computed."""

    shared: Tensor  # [examples], on the host: how many of each one's first tokens another computes
    kept: Tensor  # for each computed token, its index in the whole batch
    source: Tensor  # for every token of the batch, the index of the computed token that stands for it
    offsets: Tensor  # [examples + 1]: where each example starts among the computed tokens
    repeats: Repeats | None  # set if some targets are duplicates too
    predicting: Tensor | None = None  # the computed tokens that have a target, each once
    kept_on_host: np.ndarray | None = None  # the same as `kept`, for selecting from a layout of pictures


def sharing_of(batch: Batch, picture_rows: np.ndarray | None = None) -> Sharing | None:
    """Find the prefixes that the batch's examples share, or return None if sharing would save too little.

    The examples are sorted, so the longest prefix that one shares with any before it is shared with its neighbour.
    Different pictures have the same token ids, so `picture_rows` must tell their tokens apart.
    """
    host, device = batch.on_host or batch, batch.input_ids.device
    starts = [0, *accumulate(batch.lengths)]
    ids = host.input_ids.numpy()
    ids = ids if picture_rows is None else np.where(picture_rows < 0, ids, -1 - picture_rows)
    tokens = np.stack([ids, host.position_ids.numpy()], 1)
    examples = np.split(tokens, starts[1:-1])
    shared, first = np.zeros(len(examples), np.int64), np.arange(len(tokens))
    for before, after in pairwise(sorted(range(len(examples)), key=lambda number: examples[number].tobytes())):
        most = min(len(examples[before]), len(examples[after]) - 1)  # Every example keeps at least one query.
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
    return Sharing(torch.from_numpy(shared), moved(kept), moved(source), moved(offsets), repeats, predicting, kept)
