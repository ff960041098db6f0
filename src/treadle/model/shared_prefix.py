"""A prefix that all examples of a micro-batch share, such as a system prompt, is computed once.

The model then sees the first example whole, and the others without their prefix. Attention, the only part that mixes
tokens, puts it back.
"""

from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from treadle.types import Batch

SHORTEST = 4  # tokens; less does not repay the copies


class Places(NamedTuple):
    kept: Tensor  # for each token that is computed, its place among all
    source: Tensor  # for each of all tokens, the computed one that stands for it


def shared_prefix(batch: Batch) -> int:
    """The length of the prefix that all examples share, or 0 if it is too short to be worth sharing."""
    starts = torch.tensor([0, *accumulate(batch.lengths[:-1])])
    index = starts[:, None] + torch.arange(min(batch.lengths))
    ids, positions = batch.input_ids[index], batch.position_ids[index]
    length = int(((ids == ids[0]) & (positions == positions[0])).all(0).cumprod(0).sum())
    return length if len(starts) > 1 and length >= SHORTEST else 0


@lru_cache(maxsize=2)  # every layer asks
def places(lengths: tuple[int, ...], prefix: int) -> Places:
    positions = torch.cat([torch.arange(length) for length in lengths])
    is_kept = positions >= prefix
    is_kept[:prefix] = True
    return Places(is_kept.nonzero()[:, 0], torch.where(is_kept, is_kept.cumsum(0) - 1, positions))
