"""The KV cache for generation, and attention over it.

Each layer has one pool of slots, and each sequence holds a range of them. Ranges are contiguous, not paged, because the
flash kernel of torch 2.11 needs them to be.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from treadle.model.cpu import kernels
from treadle.model.vision.layout import PictureLayout, Stretch, layout_of
from treadle.types import Batch, to_device

MOST_SCORES = 1 << 24  # the most attention scores that are held at once, where no fused kernel applies


class Span(NamedTuple):
    """The tokens that one forward pass adds to one sequence, and where that sequence lies in the cache."""

    start: int  # the first slot of its range
    row: int  # its row in the recurrent layers' states
    past: int  # tokens that the cache already has
    new: int  # tokens that this pass adds


class Scoring(NamedTuple):
    """The settings by which an attention layer turns products of queries and keys into weights."""

    scale: float
    window: int
    chunk: int  # the size of the chunks within which it attends, or 0
    softcap: float | None
    sinks: Tensor | None


class KvCache:
    """The keys, values and recurrent states of all layers. Each layer's tensors are allocated when it first runs, and
    are found again by that order, so the cache needs no knowledge of the architecture."""

    def __init__(self, device: torch.device) -> None:
        # Every tensor has one more slot or row than this at its end, to which the padding of a batch is written.
        self.device, self.slots, self.rows = device, 0, 0
        self.pools: list[Tensor] = []  # [slots + 1, heads, size]: keys and values in turn
        self.states: list[Tensor] = []  # [rows + 1, ...]

    @property
    def slot_bytes(self) -> int:
        return sum(pool[0].nbytes for pool in self.pools)

    @property
    def row_bytes(self) -> int:
        return sum(state[0].nbytes for state in self.states)

    @property
    def nbytes(self) -> int:
        return self.slots * self.slot_bytes + self.rows * self.row_bytes

    def reserve(self, slots: int, rows: int) -> None:
        """Grow the cache to hold at least `slots` tokens and `rows` recurrent states, keeping its contents."""
        if slots > self.slots:
            before, self.slots = self.slots, slots
            for number in range(len(self.pools)):  # one at a time, so that only one exists twice
                grown = self.new_pool(self.pools[number])
                grown[:before] = self.pools[number][:before]
                self.pools[number] = grown
        if rows > self.rows:
            before, self.rows = self.rows, rows
            for number, state in enumerate(self.states):
                self.states[number] = torch.cat([state, state.new_zeros(rows - before, *state.shape[1:])])

    def free(self) -> None:
        """Give back the cache's memory. Only the shapes of its tensors are kept."""
        self.slots = self.rows = 0
        self.pools, self.states = (
            [self.new_pool(pool) for pool in self.pools],
            [state[:1].clone() for state in self.states],
        )

    def new_pool(self, like: Tensor) -> Tensor:
        heads, size = like.shape[1:]
        if like.is_cpu:  # A thread reads one head of a range, so that is made contiguous.
            return like.new_empty(heads, self.slots + 1, size).transpose(0, 1)
        return like.new_empty(self.slots + 1, heads, size)

    def copy(self, pairs: Sequence[tuple[Span, Span]]) -> None:
        """For each pair, copy the first sequence's recurrent states and leading tokens to the second, whose `past` says
        how many tokens."""
        slots = [np.concatenate([pair[side].start + np.arange(pair[1].past) for pair in pairs]) for side in (0, 1)]
        rows = [np.array([pair[side].row for pair in pairs]) for side in (0, 1)]
        for tensors, places in ((self.pools, slots), (self.states, rows)):
            source, target = to_device(torch.from_numpy(np.stack(places)), self.device)
            for tensor in tensors:
                tensor[target] = tensor[source]


class CacheStep:
    """One forward pass's view of the KV cache. Spans of a single token must come first in `spans`."""

    pictures: PictureLayout | None = None
    _shifts: Tensor | None = None  # [tokens]: what earlier pictures add to the positions that rotary embeddings get

    def __init__(self, cache: KvCache, spans: Sequence[Span], stretches: Sequence[Stretch] = ()) -> None:
        """`stretches` has the pictures of each span's sequence, if any of them has one."""
        starts, rows, past, new = np.array(spans).T
        singles, offsets = int((new == 1).sum()), np.concatenate([[0], new.cumsum()])
        assert (new[:singles] == 1).all() and (starts + past + new).max() <= cache.slots
        positions = np.arange(offsets[-1]) + (past - offsets[:-1]).repeat(new)
        parts = starts, rows, past, offsets, positions, positions + starts.repeat(new)
        on_device = to_device(torch.from_numpy(np.concatenate(parts)), cache.device).split(list(map(len, parts)))
        self._starts, self._rows, self._past, self.offsets, self.positions, self.slots = on_device
        self._longest, self._longest_single = int((past + new).max()), int(past[:singles].max(initial=0)) + 1
        self._begin(cache, singles, spans[singles:])
        self.spans, self.pictures = spans, layout_of(stretches)
        if any(shifts := [each.shift for each in stretches]):
            self._shifts = to_device(torch.from_numpy(np.repeat(shifts, new)), cache.device)

    def _begin(self, cache: KvCache, singles: int, chunks: Sequence[Span]) -> None:
        self.cache, self._singles, self._chunks = cache, singles, chunks
        self.scorings: list[Scoring] = []  # of the attention layers that have run
        self._pools_used = self._states_used = 0
        self._bounds: dict[tuple[int, int], Tensor] = {}

    def batch(self, ids: Tensor, more_targets: Sequence[int] = ()) -> Batch:
        """Return a batch of the spans' new tokens, with a target after each span and then after each token that
        `more_targets` numbers. The target ids are only placeholders."""
        targets, lengths = self.offsets[1:] - 1, (1,) * self._singles + tuple(span.new for span in self._chunks)
        if more_targets:
            targets = torch.cat([targets, to_device(torch.tensor(more_targets), targets.device)])
        positions = self.positions if self._shifts is None else self.positions + self._shifts
        return Batch(ids, positions, targets, targets, lengths, (1,) * len(lengths))

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        """Store k and v in the next layer's pools, and attend to all of each sequence's cached tokens. The inputs and
        the result are [tokens, heads, size]."""
        keys, values = self._stored(k.to(v.dtype)), self._stored(v)
        self.scorings.append(scoring)
        if self._takes_flash(q, v, scoring):
            return self._flash(q.to(v.dtype), keys, values, scoring)
        outputs, done = [], self._singles
        if done:
            outputs.append(self._attend_singles(q[:done], keys, values, scoring))
        for start, _, past, new in self._chunks:
            tile = max(1, MOST_SCORES // (q.shape[1] * (past + new)))
            for first in range(0, new, tile):
                rows = slice(done + first, done + min(first + tile, new))
                low, high = int(_earliest(past + first, scoring)), past + rows.stop - done
                places, positions = torch.arange(low, high, device=q.device), self.positions[rows, None]
                visible = (places <= positions) & (places >= _earliest(positions, scoring))
                seen = slice(start + low, start + high)
                outputs.append(
                    _eager_attention(q[None, rows], keys[None, seen], values[None, seen], visible[None], scoring)[0]
                )
            done += new
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)

    def last_pools(self) -> list[Tensor]:
        """Return the pools of keys and of values of the layer that last called `attend`."""
        return self.cache.pools[self._pools_used - 2 : self._pools_used]

    def state(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Return the next recurrent layer's state for each sequence. The layer must then call `keep`."""
        cache = self.cache
        if self._states_used == len(cache.states):
            cache.states.append(torch.zeros(cache.rows + 1, *shape, dtype=dtype, device=cache.device))
        is_new = (self._past == 0).view(-1, *[1] * len(shape))
        return cache.states[self._states_used][self._rows].masked_fill_(is_new, 0)

    def keep(self, state: Tensor) -> None:
        """Store the new state of the layer that last called `state`, and move on to the next layer."""
        self.cache.states[self._states_used][self._rows] = state
        self._states_used += 1

    def _stored(self, new: Tensor) -> Tensor:
        pools = self.cache.pools
        if self._pools_used == len(pools):
            pools.append(self.cache.new_pool(new))
        self._pools_used += 1
        return pools[self._pools_used - 1].index_copy_(0, self.slots, new)

    def _attend_singles(self, q: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        """Compute attention for the sequences that add one token each, as in decoding."""
        starts, past = self._starts[: len(q)], self._past[: len(q)]
        if (kind := (scoring.window, scoring.chunk)) not in self._bounds:
            self._bounds[kind] = torch.stack([starts, starts + _earliest(past, scoring), starts + past])
        _, firsts, lasts = bounds = self._bounds[kind]
        if kernels.can_take(q, values):
            softcap = scoring.softcap or 0
            return kernels.cached_attention(q, keys, values, bounds, scoring.sinks, scoring.scale, softcap)
        longest, outputs = min(self._longest_single, scoring.chunk or scoring.window or self._longest_single), []
        at_once = max(1, 4 * MOST_SCORES // (longest * keys[0].numel()))  # limits the memory of the gathered keys
        for rows in (slice(first, first + at_once) for first in range(0, len(q), at_once)):
            slots = firsts[rows, None] + torch.arange(longest, device=q.device)
            # An unwritten slot may hold NaN, which no mask would hide.
            visible, slots = slots <= lasts[rows, None], slots.minimum(lasts[rows, None])
            outputs.append(_eager_attention(q[rows, None], keys[slots], values[slots], visible[:, None], scoring)[:, 0])
        return torch.cat(outputs)

    def _takes_flash(self, q: Tensor, v: Tensor, scoring: Scoring) -> bool:
        size, is_plain = q.shape[-1], not scoring.softcap and scoring.sinks is None and not scoring.chunk
        suits = size == v.shape[-1] and size % 8 == 0 and size <= 256 and v.dtype != torch.float32
        return q.is_cuda and is_plain and suits and self._flash_layout is not None

    @cached_property
    def _flash_layout(self) -> Tensor | None:
        if torch.cuda.get_device_capability(self.cache.device) < (8, 0):
            return None
        starts = nn.functional.pad(self._starts, (0, 1), value=self.cache.slots + 1)
        return torch.stack([self.offsets, starts, nn.functional.pad(self._past + self.offsets.diff(), (0, 1))]).int()

    def _flash(self, q: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        """Attend with the flash kernel. Given `seqused_k`, it reads the keys' offsets only as starts, so ranges may lie
        apart. The operator is called directly because `varlen_attn` does not pass that argument on in torch 2.11."""
        assert self._flash_layout is not None
        offsets, starts, lengths = self._flash_layout
        longest = max((span.new for span in self._chunks), default=1), self._longest
        window = {"window_size_left": scoring.window - 1, "window_size_right": 0} if scoring.window else {}
        return torch.ops.aten._flash_attention_forward(
            *(q, keys, values, offsets, starts, *longest, 0.0, True, False),
            scale=scoring.scale,
            seqused_k=lengths[:-1],
            **window,
        )[0]


class PaddedStep(CacheStep):
    """A pass that adds one token to each sequence, and that reads where they lie from the device.

    It has no number from the host but its size and a bound on the lengths, so a CUDA graph can record it.
    """

    def __init__(self, cache: KvCache, layout: Tensor, longest: int) -> None:
        """`layout` is [4, sequences], and holds each span's start, row and past, and the shift of its position."""
        self._starts, self._rows, self._past, self._shifts = layout
        self.offsets = torch.arange(layout.shape[1] + 1, device=layout.device)
        self.positions, self.slots = self._past, self._starts + self._past
        self._longest = self._longest_single = longest
        self._begin(cache, layout.shape[1], ())


def _earliest(positions: Any, scoring: Scoring) -> Any:
    """Return the first position that a query at each of `positions` sees. They may be a number, an array or a
    tensor."""
    if scoring.chunk:
        return positions - positions % scoring.chunk
    behind = positions + 1 - scoring.window
    return behind * (behind > 0) if scoring.window else positions * 0


def _eager_attention(q: Tensor, k: Tensor, v: Tensor, visible: Tensor, scoring: Scoring) -> Tensor:
    """Compute attention on [sequences, tokens, heads, size] without a fused kernel. The mask `visible` is [sequences,
    queries, keys]."""
    queries, shared = q.shape[1], k.shape[2]
    grouped = (q * scoring.scale).to(k.dtype).unflatten(2, (shared, -1)).permute(0, 2, 3, 1, 4).flatten(2, 3)
    scores = (grouped @ k.permute(0, 2, 3, 1)).unflatten(2, (-1, queries)).float()
    if scoring.softcap:
        scores = torch.tanh(scores / scoring.softcap) * scoring.softcap
    weights = scores.masked_fill_(~visible[:, None, None], -torch.inf).softmax(-1)
    if scoring.sinks is not None:
        weights *= (scores.logsumexp(-1, True) - scoring.sinks.view(shared, -1, 1, 1)).sigmoid()
    output = weights.to(v.dtype).flatten(2, 3) @ v.transpose(1, 2)
    return output.unflatten(2, (-1, queries)).flatten(1, 2).transpose(1, 2)
