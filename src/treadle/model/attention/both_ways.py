"""Attention that runs both ways among the tokens of a picture, as in Gemma 3.

No fast kernel has that mask. So all tokens first take the causal kernel, and a picture's are then computed again.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn


def blocks_of(
    runs: Sequence[tuple[int, int, int]], first_queries: np.ndarray, first_keys: np.ndarray, earlier: np.ndarray
) -> Tensor:
    """Return the ranges of queries and of keys for each run of image tokens, as [runs, 4] on the host.

    A run is an example's number, and a start and a stop among the example's tokens. The arrays say, by example, where
    its queries and its keys begin, and how many of its first keys have no query.
    """
    blocks = []
    for example, start, stop in runs:
        shift, keys = first_queries[example] - earlier[example], first_keys[example]
        if stop > earlier[example]:
            blocks.append([max(start, earlier[example]) + shift, stop + shift, keys, keys + stop])
    return torch.tensor(blocks, dtype=torch.long).view(-1, 4)


@torch.compiler.disable
def with_pictures_redone(
    output: Tensor, q: Tensor, k: Tensor, v: Tensor, blocks: Tensor, scale: float, window: int, dropout: float
) -> Tensor:
    """Return the causal `output` with each block's queries attending to all of its keys, within any sliding window.

    The tensors are [tokens, heads, size], and a block's queries belong to its last keys.
    """
    pieces, done = [], 0
    for first, stop, first_key, stop_key in sorted(blocks.tolist()):
        first_key = max(first_key, stop_key - (stop - first) + 1 - window) if window else first_key
        queries, keys, values = q[first:stop], k[first_key:stop_key], v[first_key:stop_key]
        visible = None
        if 0 < window < len(keys):
            visible = torch.ones(len(queries), len(keys), dtype=torch.bool, device=q.device)
            visible = visible.triu(len(keys) - len(queries) + 1 - window)
        keys, values = (each.repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (keys, values))
        queries, keys, values = (each.to(output.dtype).transpose(0, 1)[None] for each in (queries, keys, values))
        redone = nn.functional.scaled_dot_product_attention(queries, keys, values, visible, dropout, scale=scale)
        pieces += [output[done:first], redone[0].transpose(0, 1).to(output.dtype)]
        done = stop
    return torch.cat([*pieces, output[done:]])
