"""Qwen's Gated DeltaNet and LFM2's short convolution on packed examples, with a separate state for each example.

For the recurrence, examples are cut into chunks. Everything within a chunk is computed at once. The state then passes
through the n-th chunk of every example together, so a batch takes as many steps as its longest example has chunks.
"""

from types import MethodType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.activations import ACT2FN

from treadle.model.attention.kv_cache import CacheStep
from treadle.types import to_device

CHUNK = 64


class Chunks(NamedTuple):
    """The layout of a batch's tokens in chunks. All the examples' first chunks come first, then their second chunks,
    and so on, and within each such step the longest example comes first."""

    example: Tensor  # [tokens], the number of each token's example
    slot: Tensor  # [tokens], each token's place among the chunks' tokens
    counts: np.ndarray  # [steps]: how many examples have an n-th chunk
    size: int = CHUNK
    cache: CacheStep | None = None  # in generation, where examples start from the states that it holds
    rank: Tensor | None = None  # [examples], with a cache: each example's index when sorted longest first


def chunks_of(lengths: tuple[int, ...], device: torch.device, cache: CacheStep | None = None) -> Chunks:
    if cache and max(lengths) == 1:  # This copies nothing from the host, which a CUDA graph could not record.
        numbers = cache.offsets[:-1]
        return Chunks(numbers, numbers, np.array([len(lengths)]), 1, cache, numbers)
    sizes, size = np.array(lengths), min(CHUNK, max(lengths)) if cache else CHUNK
    example = np.repeat(np.arange(len(sizes)), sizes)
    step, offset = np.divmod(np.arange(len(example)) - (sizes.cumsum() - sizes)[example], size)
    counts = np.bincount(step[offset == 0])
    rank = np.argsort(np.argsort(-sizes, kind="stable"))
    slot = ((counts.cumsum() - counts)[step] + rank[example]) * size + offset
    chunks = Chunks(to_device(torch.from_numpy(example), device), to_device(torch.from_numpy(slot), device), counts)
    return chunks._replace(size=size, cache=cache, rank=to_device(torch.from_numpy(rank), device)) if cache else chunks


def pack_recurrent_layers(model: nn.Module) -> bool:
    """Make the model's recurrent layers take packed examples, and return whether it has any.

    Layers are recognised by their attribute names, and the self-check catches one that computes something else.
    """
    layers = [
        (layer, run)
        for layer in model.modules()
        for parts, run in _KINDS
        if all(hasattr(layer, part) for part in parts)
    ]
    for layer, run in layers:
        layer.forward = MethodType(run, layer)
    return bool(layers)


def _short_convolution(layer: Any, hidden_states: Tensor, *rest: Any, **options: Any) -> Tensor:
    if (chunks := options.get("treadle_chunks")) is None:
        return type(layer).forward(layer, hidden_states, *rest, **options)
    gate_in, gate_out, x = layer.in_proj(hidden_states[0]).chunk(3, -1)
    return layer.out_proj(gate_out * _convolved(layer.conv, gate_in * x, chunks))[None]


def _delta_net(layer: Any, hidden_states: Tensor, *rest: Any, **options: Any) -> Tensor:
    if (chunks := options.get("treadle_chunks")) is None:
        return type(layer).forward(layer, hidden_states, *rest, **options)
    x = hidden_states
    if hasattr(layer, "in_proj_qkvz"):
        *apart, gate, rate, decay = layer.fix_query_key_value_ordering(layer.in_proj_qkvz(x), layer.in_proj_ba(x))
        mixed = torch.cat([each.flatten(2) for each in apart], -1)
    else:
        mixed, gate, rate, decay = layer.in_proj_qkv(x), layer.in_proj_z(x), layer.in_proj_b(x), layer.in_proj_a(x)
    log_decay = -layer.A_log.float().exp() * nn.functional.softplus(decay[0].float() + layer.dt_bias)
    output = _mix(layer, _convolved(layer.conv1d, mixed[0], chunks), rate[0].sigmoid(), log_decay, chunks)
    normed = layer.norm(output.flatten(0, 1), gate.reshape(-1, layer.head_v_dim))
    return layer.out_proj(normed.view(*x.shape[:2], -1))


_DELTA_NET = ("conv1d", "A_log", "dt_bias", "norm", "out_proj")
_KINDS = [
    (("in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", *_DELTA_NET), _delta_net),
    (("in_proj_qkvz", "in_proj_ba", "fix_query_key_value_ordering", *_DELTA_NET), _delta_net),
    (("in_proj", "conv", "out_proj"), _short_convolution),
]


@torch.compiler.disable  # the number of examples changes with each batch
def _convolved(convolution: Any, x: Tensor, chunks: Chunks) -> Tensor:
    """Apply a causal convolution to [tokens, channels].

    It reads a few tokens back, so zeros go between the examples. During generation, each example is instead preceded by
    its last few cached inputs.
    """
    gap = convolution.kernel_size[0] - 1
    spaced = torch.arange(len(x), device=x.device) + gap * chunks.example
    if cache := chunks.cache:
        spaced += gap  # The first example has a gap before it too.
        before = cache.state((gap, x.shape[1]), x.dtype)
        in_gaps = torch.arange(len(before) * gap, device=x.device).view(-1, gap)
        apart = x.new_empty(len(x) + in_gaps.numel(), x.shape[1]).index_copy_(0, spaced, x)
        apart[cache.offsets[:-1, None] + in_gaps] = before
        cache.keep(apart[cache.offsets[1:, None] + in_gaps])
    else:
        apart = x.new_zeros(len(x) + gap * int(chunks.counts[0]), x.shape[1]).index_copy(0, spaced, x)
    return convolution(apart.T[None])[0].T.index_select(0, spaced)


@torch.compiler.disable
def _mix(layer: Any, convolved: Tensor, rate: Tensor, log_decay: Tensor, chunks: Chunks) -> Tensor:
    """Apply Gated DeltaNet's activation and recurrence to the convolved queries, keys and values."""
    counts = chunks.counts.tolist()

    def recur(convolved: Tensor, rate: Tensor, log_decay: Tensor) -> Tensor:
        q, k, v = ACT2FN[layer.activation](convolved).split([layer.key_dim, layer.key_dim, layer.value_dim], -1)
        q, k = (_normalized(each.unflatten(-1, (layer.num_k_heads, -1)), layer.num_v_heads) for each in (q, k))
        by_token = q * q.shape[-1] ** -0.5, k, v.unflatten(-1, (layer.num_v_heads, -1)), rate[..., None], log_decay
        by_chunk = (_in_chunks(each.float(), chunks, sum(counts)) for each in by_token)
        state = q.new_zeros(counts[0], layer.num_v_heads, k.shape[-1], layer.head_v_dim)
        if chunks.cache:
            state[chunks.rank] = chunks.cache.state(state.shape[1:], state.dtype)
        output = _delta_rule(counts, state, bool(chunks.cache), *by_chunk)
        if chunks.cache:
            chunks.cache.keep(state[chunks.rank])
        return output.transpose(1, 2).flatten(0, 1).index_select(0, chunks.slot).to(v.dtype)

    # The backward pass recomputes the recurrence, which is a tenth of the layer's work but would be most of its memory.
    return checkpoint(recur, convolved, rate, log_decay, use_reentrant=False, preserve_rng_state=False)


def _normalized(vectors: Tensor, heads: int) -> Tensor:
    """L2-normalise [tokens, key heads, size] in fp32, and repeat the key heads to make `heads` of them."""
    vectors = vectors.float()
    vectors = vectors * torch.rsqrt(vectors.square().sum(-1, keepdim=True) + 1e-6)
    return vectors[:, :, None].expand(-1, -1, heads // vectors.shape[1], -1).flatten(1, 2)


def _in_chunks(values: Tensor, chunks: Chunks, count: int) -> Tensor:
    """Rearrange [tokens, heads, ...] into [count, heads, size, ...]. The zero padding leaves a state unchanged."""
    padded = values.new_zeros(count * chunks.size, *values.shape[1:]).index_copy(0, chunks.slot, values)
    return padded.unflatten(0, (count, chunks.size)).transpose(1, 2)


def _delta_rule(
    counts: list[int], states: Tensor, updates: bool, q: Tensor, k: Tensor, v: Tensor, rate: Tensor, log_decay: Tensor
) -> Tensor:
    """Compute the gated delta rule in the chunked form of Yang et al., "Gated Delta Networks" (2024).

    For each token, S ← decay·S, then S ← S + rate·kᵀ(v - kS), and the output is qS. With `updates`, each example's
    final state replaces its initial one in `states`.
    """
    since_start = log_decay.cumsum(-1)[..., None]
    is_later = torch.ones(q.shape[2], q.shape[2], dtype=torch.bool, device=q.device).triu(1)
    between = (since_start - since_start.mT).masked_fill(is_later, -torch.inf).exp()
    # What each token writes depends on what the earlier ones of its chunk wrote, which is a triangular system.
    sides = rate * torch.cat([v, k * since_start.exp()], -1)
    if q.shape[2] > 1:
        sides = torch.linalg.solve_triangular((rate * k) @ k.mT * between, sides, upper=False, unitriangular=True)
    written, erased = sides.split([v.shape[-1], k.shape[-1]], -1)
    whole = since_start[..., -1:, :]
    parts = (
        written,
        erased,
        q * since_start.exp(),
        q @ k.mT * between,
        (k * (whole - since_start).exp()).mT,
        whole.exp(),
    )
    state, outputs = states, []
    for write, erase, queries, scores, keys, fade in zip(*(part.split(counts) for part in parts), strict=True):
        state = state[: len(write)]
        change = write - erase @ state
        outputs.append(queries @ state + scores @ change)
        state = state * fade + keys @ change
        if updates:
            states[: len(state)] = state
    return torch.cat(outputs)
