"""Attention within each example of a packed batch, with no mask built between examples."""

from collections.abc import Iterator
from itertools import accumulate, groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from treadle.model import cpu_kernels

NAME = "treadle"


class Boundaries(NamedTuple):
    """Tensors, because a compiled block would be rebuilt for every new tuple of lengths."""

    lengths: Tensor  # [examples], on the host
    offsets: Tensor | None  # [examples + 1], on the GPU, where it has the variable-length kernel
    longest: int


def boundaries(lengths: tuple[int, ...], device: torch.device) -> Boundaries:
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < (8, 0):
        return Boundaries(torch.tensor(lengths), None, 0)
    offsets = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32).pin_memory().to(device, non_blocking=True)
    # The kernel needs only a bound, and a power of two changes seldom.
    return Boundaries(torch.tensor(lengths), offsets, 1 << (max(lengths) - 1).bit_length())


def packed_attention(
    module: nn.Module,
    query: Tensor,  # [1, heads, tokens, size]
    key: Tensor,
    value: Tensor,
    attention_mask: None,  # transformers builds none for an implementation that it does not know
    *,
    treadle_boundaries: Boundaries,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **unused: Any,  # the self-check shows whether any of them mattered
) -> tuple[Tensor, None]:
    bounds, window, scale = treadle_boundaries, sliding_window or 0, scaling or query.shape[-1] ** -0.5
    dtype = value.dtype  # under autocast, rotary embeddings leave query and key in fp32
    q, k, v = (tensor[0].transpose(0, 1) for tensor in (query, key, value))  # [tokens, heads, size]
    assert q.shape[1] % k.shape[1] == 0, "the CPU kernel does not check this, and would read out of bounds"
    fusable = not dropout and not softcap and q.shape[-1] == v.shape[-1]
    if fusable and q.is_cpu:
        held = dtype if dtype in cpu_kernels.DTYPES else torch.float32
        output = _cpu_attention(q.to(held), k.to(held), v.to(held), bounds.lengths, scale, window)[0]
    elif fusable and bounds.offsets is not None and dtype != torch.float32 and q.shape[-1] in range(8, 257, 8):
        output = _varlen_attention(q.to(dtype), k.to(dtype), v, bounds, scale, window)
    else:
        output = _general_attention(q.to(dtype), k.to(dtype), v, bounds.lengths, scale, window, dropout, softcap)
    return output.to(dtype)[None], None


AttentionInterface.register(NAME, packed_attention)


def _varlen_attention(q: Tensor, k: Tensor, v: Tensor, bounds: Boundaries, scale: float, window: int) -> Any:
    from torch.nn.attention.varlen import varlen_attn

    assert bounds.offsets is not None
    k, v = (tensor.repeat_interleave(q.shape[1] // k.shape[1], 1) for tensor in (k, v))  # torch 2.11 has no GQA here
    offsets, longest = bounds.offsets, bounds.longest
    return varlen_attn(q, k, v, offsets, offsets, longest, longest, scale=scale, window_size=(window - 1, 0))


@torch.compiler.disable
def _general_attention(
    q: Tensor, k: Tensor, v: Tensor, lengths: Tensor, scale: float, window: int, dropout: float, softcap: float | None
) -> Tensor:
    outputs = []
    for length, (query, key, value) in _runs(lengths, q, k, v):
        key, value = (tensor.repeat_interleave(q.shape[1] // k.shape[1], 1) for tensor in (key, value))
        if softcap:
            scores = torch.tanh(query @ key.mT * (scale / softcap)) * softcap + _mask(length, window, query)
            output = nn.functional.dropout(scores.softmax(-1, torch.float32).to(v.dtype), dropout) @ value
        else:
            mask = _mask(length, window, query) if 0 < window < length else None
            output = nn.functional.scaled_dot_product_attention(
                query, key, value, mask, dropout, is_causal=mask is None, scale=scale
            )
        outputs.append(output)
    return _join(outputs)


@torch.library.custom_op("treadle::cpu_attention", mutates_args=())
def _cpu_attention(
    q: Tensor, k: Tensor, v: Tensor, lengths: Tensor, scale: float, window: int
) -> tuple[Tensor, Tensor]:
    """One opaque operator, so that a compiled block stays one graph."""
    if cpu_kernels.library():
        return cpu_kernels.attention(q, k, v, lengths, scale, window)
    dtype, (q, k, v) = q.dtype, (tensor.float() for tensor in (q, k, v))  # in which torch's backward pass is faster
    results = [
        torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
            *tensors, is_causal=True, attn_mask=_mask(length, window, q) if 0 < window < length else None, scale=scale
        )
        for length, tensors in _runs(lengths, q, k, v)
    ]
    output, log_sums = map(_join, zip(*results, strict=True))
    return output.to(dtype), log_sums


@torch.library.custom_op("treadle::cpu_attention_backward", mutates_args=())
def _cpu_attention_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    log_sums: Tensor,
    lengths: Tensor,
    scale: float,
    window: int,
) -> tuple[Tensor, Tensor, Tensor]:
    if cpu_kernels.library():
        return cpu_kernels.attention_backward(grad, q, k, v, out, log_sums, lengths, scale, window)
    dtype, (grad, q, k, v, out) = q.dtype, (tensor.float() for tensor in (grad, q, k, v, out))
    results = [
        torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *tensors, 0.0, True, attn_mask=_mask(length, window, q) if 0 < window < length else None, scale=scale
        )
        for length, tensors in _runs(lengths, grad, q, k, v, out, log_sums)
    ]
    grad_q, grad_k, grad_v = (_join(runs).to(dtype) for runs in zip(*results, strict=True))
    return grad_q, grad_k, grad_v


def _remember(ctx: Any, inputs: tuple, output: tuple) -> None:
    ctx.save_for_backward(*inputs[:3], *output, inputs[3])
    ctx.options = inputs[4:]


def _differentiate(ctx: Any, grad: Tensor, unused: Tensor) -> tuple:
    return *_cpu_attention_backward(grad, *ctx.saved_tensors, *ctx.options), None, None, None


_cpu_attention.register_autograd(_differentiate, setup_context=_remember)
_cpu_attention.register_fake(lambda q, *rest: (q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=torch.float32)))
_cpu_attention_backward.register_fake(lambda grad, *rest: tuple(t.new_empty(t.shape) for t in rest[:3]))


def _runs(lengths: Tensor, *tensors: Tensor) -> Iterator[tuple[int, list[Tensor]]]:
    """Neighbours of one length together, from [tokens, heads, ...] to [examples, heads, length, ...]."""
    runs = [(length, len(list(same))) for length, same in groupby(lengths.tolist())]
    parts = zip(*(tensor.split([length * count for length, count in runs]) for tensor in tensors), strict=True)
    for (length, count), run in zip(runs, parts, strict=True):
        yield length, [tensor.unflatten(0, (count, length)).transpose(1, 2) for tensor in run]


def _join(runs: Any) -> Tensor:
    parts = [run.transpose(1, 2).flatten(0, 1) for run in runs]
    return parts[0].contiguous() if len(parts) == 1 else torch.cat(parts)


def _mask(length: int, window: int, like: Tensor) -> Tensor:
    visible = torch.ones(length, length, dtype=torch.bool, device=like.device).tril().triu(1 - (window or length))
    return like.new_zeros(length, length).masked_fill_(~visible, -torch.inf)
