"""Causal attention within each example of a packed batch, without building a mask between the examples.

`packed_attention` is registered with transformers as an attention implementation, and chooses a kernel for each call.
"""

import inspect
from collections.abc import Callable, Iterator
from itertools import accumulate, groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from treadle.model.attention import both_ways, efficient, flex
from treadle.model.attention.kv_cache import CacheStep, Scoring
from treadle.model.cpu import kernels
from treadle.model.parallel.context_parallel import Split, gathered_keys
from treadle.model.shared_prefix import Sharing
from treadle.model.vision.parts import only_in_windows
from treadle.types import to_device

NAME = "treadle"
# Models pass these on to attention, which has no use for them. Any other unknown argument turns the fast path off.
IGNORED_ARGUMENTS = {"position_ids", "cache_position", "use_cache", "return_dict", "treadle_chunks"}
IGNORED_ARGUMENTS |= {"output_attentions", "output_hidden_states", "output_router_logits"}
TILE = 256  # the number of queries whose scores are held at once, where no fused kernel applies
# The kernel reads grouped heads in place on torch 2.11 too, which only lacks this switch and the check behind it.
_GROUPED_HEADS: dict = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}


class UnsupportedError(Exception):
    """The model's attention needs a feature that the fast path lacks."""


class Boundaries(NamedTuple):
    """Where a batch's examples begin and end, and what else attention must know about the batch.

    The lengths are tensors, because each new tuple of lengths would make a compiled block compile again.
    """

    lengths: Tensor  # [examples], on the host
    offsets: Tensor | None  # [examples + 1]: `cu_seqlens`, on a GPU that has the flash kernels
    longest: int  # an upper bound on the lengths, for the flash kernels
    sharing: Sharing | None = None  # if set, there are queries only for the tokens that it keeps
    row_length: int = 0  # on a GPU, the length of every example if the run's all have one length; otherwise 0
    block_masks: dict[int, flex.Mask] | None = None  # FlexAttention's block masks, by sliding window
    by_chunk: "Boundaries | None" = None  # for layers with chunked attention, which treat a chunk as an example
    places: Tensor | None = None  # [tokens]: positions within the example, for layers that scale queries by them
    cache: CacheStep | None = None  # in generation, the KV cache whose sequences the examples continue
    chunk: int = 0  # with a cache, the size of an attention chunk, which replaces `by_chunk`
    split: Split | None = None  # under context parallelism, where the examples are this rank's pieces
    keeps_keys: bool = True  # whether other ranks' keys are saved for the backward pass, or gathered again
    needed: Tensor | None = None  # the tokens that predict a target, if the last block may skip the others
    pictures: Tensor | None = None  # on the host, the blocks of tokens within which attention runs both ways


def has_sinks(model: nn.Module) -> bool:
    """Return whether the model has learned attention sinks, as gpt-oss does."""
    return any(hasattr(module, "sinks") for module in model.modules())


def mark_chunked_layers(model: nn.Module, config: Any) -> int:
    """Mark the layers that use chunked attention, and return the size of a chunk, or 0 if there are none. Llama 4 tells
    its attention function of the chunks only through a mask, which the fast path does not build."""
    kinds = getattr(config, "layer_types", None) or ()
    if "chunked_attention" not in kinds:
        return 0
    for module in model.modules():
        if isinstance(number := getattr(module, "layer_idx", None), int):
            module.treadle_chunked = kinds[number] == "chunked_attention"
    return config.attention_chunk_size


def chunk_lengths(lengths: tuple[int, ...], size: int) -> tuple[int, ...]:
    """Return the lengths of the pieces that result from cutting each example into chunks of `size` tokens."""
    return tuple(min(size, length - start) for length in lengths for start in range(0, length, size))


def boundaries(
    lengths: tuple[int, ...],
    device: torch.device,
    sharing: Sharing | None = None,
    even_rows: bool = False,
    flex_windows: tuple[int, ...] = (),
) -> Boundaries:
    """Return the `Boundaries` of examples with these lengths, in the form that the device's kernels need."""
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < (8, 0):
        return Boundaries(torch.tensor(lengths), None, 0, sharing)
    return Boundaries(
        torch.tensor(lengths),
        to_device(torch.tensor([0, *accumulate(lengths)], dtype=torch.int32), device),
        1 << (max(lengths) - 1).bit_length(),  # the kernel needs only a bound, and a power of two changes seldom
        sharing,
        row_length=lengths[0] if even_rows and not sharing and len(set(lengths)) == 1 else 0,
        block_masks={window: flex.block_mask(lengths, window, device) for window in flex_windows},
    )


def packed_attention(
    module: Any,
    query: Tensor,  # [1, heads, tokens, size]
    key: Tensor,
    value: Tensor,
    attention_mask: Any,  # transformers builds none for an implementation that it does not know
    *,
    treadle_boundaries: Boundaries | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,  # [heads]: sinks, the score of a key that every query sees and that has no value
    is_causal: bool | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Compute attention for a transformers layer, within the examples that `treadle_boundaries` describes. Raise
    UnsupportedError if the layer passes a mask or an option that the fast path does not implement."""
    if treadle_boundaries is None:
        raise UnsupportedError("its layers do not pass the examples' bounds on to attention")
    others |= {"a mask of its own": attention_mask, "is_causal=False": True if is_causal is False else None}
    for name, argument in others.items():
        if argument is not None and name not in IGNORED_ARGUMENTS:
            raise UnsupportedError(f"its attention takes {name}, which the fast path does not")
    bounds, window, scale = treadle_boundaries, sliding_window or 0, scaling or query.shape[-1] ** -0.5
    if bounds.places is not None and not module.use_rope:
        query = _with_own_temperature(module, query, bounds.places)
    if bounds.by_chunk and module.treadle_chunked:
        bounds = bounds.by_chunk
    if bounds.pictures is not None and not window and only_in_windows(module.config):
        bounds = bounds._replace(pictures=None)
    dtype = value.dtype  # under autocast, rotary embeddings leave query and key in fp32
    q, k, v = (tensor[0].transpose(0, 1) for tensor in (query, key, value))  # [tokens, heads, size]
    assert q.shape[1] % k.shape[1] == 0, "the CPU kernel does not check this, and would read out of bounds"
    if bounds.cache:
        chunk = bounds.chunk if bounds.chunk and module.treadle_chunked else 0
        output = bounds.cache.attend(q, k, v, Scoring(scale, window, chunk, softcap, s_aux)).to(dtype)
        if bounds.pictures is not None:
            keys, values = bounds.cache.last_pools()
            output = both_ways.with_pictures_redone(output, q, keys, values, bounds.pictures, scale, window, 0.0)
        return output[None], None
    settings = bounds, scale, window, dropout, softcap, s_aux
    if bounds.split:
        return _across_ranks(q.to(dtype), k.to(dtype), v, *settings)[None], None
    if bounds.sharing:  # Copying through fp32 makes the gradients of a key's copies add up in fp32.
        k, v = (each.float().index_select(0, bounds.sharing.source).to(each.dtype) for each in (k, v))
    output = _attention(q, k, v, *settings)
    if bounds.pictures is not None:
        output = both_ways.with_pictures_redone(output, q, k, v, bounds.pictures, scale, window, dropout)
    return output[None], None


@torch.compiler.disable
def _across_ranks(q: Tensor, k: Tensor, v: Tensor, bounds: Any, *settings: Any) -> Tensor:
    """Compute attention under context parallelism, after gathering the keys and values of the other ranks."""

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return _attention(q, gathered_keys(k, bounds.split), gathered_keys(v, bounds.split), bounds, *settings)

    return attend(q, k, v) if bounds.keeps_keys else checkpoint(attend, q, k, v, use_reentrant=False)


def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bounds: Boundaries,
    scale: float,
    window: int,
    dropout: float,
    softcap: float | None,
    s_aux: Tensor | None,
) -> Tensor:
    """Compute attention on [tokens, heads, size] with the fastest kernel that supports these settings."""
    size, dtype = q.shape[-1], v.dtype
    fusable = not dropout and size == v.shape[-1]
    if fusable and not softcap and q.is_cpu:
        held = dtype if dtype in kernels.DTYPES else torch.float32
        shared = bounds.sharing.shared if bounds.sharing else torch.zeros_like(bounds.lengths)
        operands = q.to(held), k.to(held), v.to(held), bounds.lengths, shared, s_aux
        return _cpu_attention(*operands, scale, window)[0].to(dtype)
    q, k = q.to(dtype), k.to(dtype)
    has_flash = not dropout and q.is_cuda and bounds.offsets is not None and dtype != torch.float32
    takes_flash, value_size = has_flash and size % 8 == 0 and v.shape[-1] <= size <= 256, v.shape[-1]
    if takes_flash and value_size < size:  # as in DeepSeek's latent attention; the kernels want one size
        v = nn.functional.pad(v, (0, size - value_size))
    is_plain = not softcap and s_aux is None
    if takes_flash and is_plain and bounds.row_length and not 0 < window < bounds.row_length:
        output = _row_attention(q, k, v, bounds.row_length, scale)
    elif takes_flash and is_plain:
        output = _varlen_attention(q, k, v, bounds, scale, window)
    elif takes_flash and size >= flex.SMALLEST_HEAD and bounds.block_masks and window in bounds.block_masks:
        output = flex.capped_attention(q, k, v, bounds.block_masks[window], scale, softcap, s_aux)
    else:
        output = _general_attention(q, k, v, bounds, scale, window, dropout, softcap, s_aux)
    return (output[..., :value_size] if output.shape[-1] > value_size else output).to(dtype)


AttentionInterface.register(NAME, packed_attention)


def _with_own_temperature(module: Any, query: Tensor, places: Tensor) -> Tensor:
    """Correct Llama 4's attention temperature. The layer has scaled each query by its position in the whole packed
    batch, and this rescales it by its position within its example."""

    def scales(places: Tensor) -> Tensor:
        return ((places + 1.0) / module.floor_scale).floor().log1p() * module.attn_scale + 1

    ratio = scales(places) / scales(torch.arange(len(places), device=places.device))
    return (query * ratio[:, None]).to(query.dtype)


def _row_attention(q: Tensor, k: Tensor, v: Tensor, length: int, scale: float) -> Tensor:
    """Compute attention on rows of one length with SDPA, which unlike causal `varlen_attn` may use cuDNN's kernel.
    cuDNN plans again for each new shape, so this suits only runs whose shapes repeat."""
    query, key, value = (tensor.unflatten(0, (-1, length)).transpose(1, 2) for tensor in (q, k, v))
    output = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True, scale=scale, enable_gqa=True)
    return output.transpose(1, 2).flatten(0, 1)


def _varlen_attention(q: Tensor, k: Tensor, v: Tensor, bounds: Boundaries, scale: float, window: int) -> Any:
    """Compute attention with the variable-length flash kernel. If an example has fewer queries than keys, the kernel
    takes the queries to be those of its last tokens.

    The queries' and the keys' offsets are never the same object, or torch 2.16 would choose cuDNN, which plans again
    for each new shape.
    """
    assert bounds.offsets is not None
    of_queries = bounds.sharing.offsets if bounds.sharing else bounds.offsets.view(-1)
    sizes = of_queries, bounds.offsets, bounds.longest, bounds.longest
    return varlen_attn(q, k, v, *sizes, scale=scale, window_size=(window - 1, 0), **_GROUPED_HEADS)


@torch.compiler.disable
def _general_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bounds: Boundaries,
    scale: float,
    window: int,
    dropout: float,
    softcap: float | None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Compute attention in the cases that the flash, FlexAttention and CPU kernels do not cover."""
    if bounds.split and bounds.sharing:  # most of a piece's keys have no query here
        counts, lengths = (bounds.lengths - bounds.sharing.shared).tolist(), bounds.lengths.tolist()
        pieces = zip(q.split(counts), k.split(lengths), v.split(lengths), strict=True)
        by_head = ([each.transpose(0, 1)[None] for each in piece] for piece in pieces)
        return _join(
            [
                _tiled_attention(query, key, value, scale, window, dropout, softcap, sinks)
                for query, key, value in by_head
            ]
        )
    if bounds.sharing:
        q = q.index_select(0, bounds.sharing.source)
    lengths = bounds.lengths.tolist()
    if not (dropout or softcap or sinks is not None) and _takes_efficient_kernel(q, v, lengths, window):
        output = efficient.attention(q, k, v, lengths, scale, window)
    else:
        output = _by_example(q, k, v, lengths, scale, window, dropout, softcap, sinks)
    return output.index_select(0, bounds.sharing.kept) if bounds.sharing else output


def _takes_efficient_kernel(q: Tensor, v: Tensor, lengths: list[int], window: int) -> bool:
    """Return whether to use the memory-efficient kernel. It is not needed if the examples have one length and fit in
    the window, because one call of SDPA then does."""
    sizes, has_window = (q.shape[-1], v.shape[-1]), 0 < window < max(lengths)
    suits = q.is_cuda and not any(size % 8 for size in sizes) and (has_window or len(set(lengths)) > 1)
    return suits and efficient.is_sound(q.device, q.dtype, sizes, has_window, _by_example)


def _by_example(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lengths: list[int],
    scale: float,
    window: int,
    dropout: float = 0.0,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Compute attention with SDPA or in tiles, in one call for each run of neighbouring examples of equal length."""
    outputs = []
    for length, (query, key, value) in _runs(lengths, q, k, v):
        holds_scores = q.is_cpu and length > TILE  # On a CPU, SDPA would hold every score in these cases.
        if softcap or sinks is not None or 0 < window < length or holds_scores:
            outputs.append(_tiled_attention(query, key, value, scale, window, dropout, softcap, sinks))
            continue
        # Of SDPA's kernels only flash takes grouped heads, and without it SDPA would hold every score.
        key, value = (tensor.repeat_interleave(q.shape[1] // k.shape[1], 1) for tensor in (key, value))
        outputs.append(nn.functional.scaled_dot_product_attention(query, key, value, None, dropout, True, scale=scale))
    return _join(outputs)


def _tiled_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    window: int,
    dropout: float,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """Compute attention on [examples, heads, length, size], one tile of queries at a time. The backward pass recomputes
    each tile's scores, so memory grows with the length and not with its square."""

    def attend(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        grouped = queries.unflatten(1, (keys.shape[1], -1))
        scores = (grouped.flatten(2, 3) @ keys.mT).unflatten(2, grouped.shape[2:4]).float()
        scores = torch.tanh(scores * (scale / softcap)) * softcap if softcap else scores * scale
        scores = scores + _mask(keys.shape[2], window, scores, queries.shape[2])
        weights = scores.softmax(-1)
        if sinks is not None:
            weights = weights * (scores.logsumexp(-1, True) - sinks.view(keys.shape[1], -1, 1, 1)).sigmoid()
        output = nn.functional.dropout(weights.to(values.dtype), dropout).flatten(2, 3) @ values
        return output.unflatten(2, grouped.shape[2:4]).flatten(1, 2)

    tiles = []
    for number, queries in enumerate(query.split(TILE, 2)):
        first = key.shape[2] - query.shape[2] + number * TILE  # the queries are those of the last keys
        seen = slice(max(0, first - window + 1) if window else 0, first + TILE)
        tiles.append(checkpoint(attend, queries, key[:, :, seen], value[:, :, seen], use_reentrant=False))
    return torch.cat(tiles, 2)


@torch.library.custom_op("treadle::cpu_attention", mutates_args=())
def _cpu_attention(
    q: Tensor, k: Tensor, v: Tensor, lengths: Tensor, shared: Tensor, sinks: Tensor | None, scale: float, window: int
) -> tuple[Tensor, Tensor]:
    """Return attention's output and the log-sum-exp of its scores, on a CPU. This is a custom operator so that a
    compiled block stays one graph."""
    # treadle's kernel gives each thread a whole head of an example, while torch's divides the work further.
    fills_threads = 2 * len(lengths) * q.shape[1] >= torch.get_num_threads()
    attend = kernels.attention if fills_threads and kernels.can_take(q) else _torch_attention
    output, log_sums = attend(q, k, v, lengths, scale, window, shared)
    if sinks is None:
        return output, log_sums
    # A sink only adds to the softmax's denominator, so once both results include it, the backward kernel can ignore it.
    return output.mul_((log_sums - sinks).sigmoid()[..., None]), torch.logaddexp(log_sums, sinks.float())


@torch.library.custom_op("treadle::cpu_attention_backward", mutates_args=())
def _cpu_attention_backward(
    grad: Tensor, saved: list[Tensor], lengths: Tensor, shared: Tensor, scale: float, window: int
) -> list[Tensor]:
    """Return the gradients of q, k and v. `saved` holds those three and the two results of `_cpu_attention`."""
    differentiate = kernels.attention_backward if kernels.can_take(grad) else _torch_attention_backward
    return differentiate(grad, saved, lengths, scale, window, shared)


def _save_cpu_attention(ctx: Any, inputs: tuple, output: tuple) -> None:
    ctx.save_for_backward(*inputs[:3], *output, *inputs[3:6])
    ctx.options = inputs[6:]


def _cpu_attention_gradients(ctx: Any, grad: Tensor, unused: Tensor) -> tuple:
    *saved, lengths, shared, sinks = ctx.saved_tensors
    grad_sinks, (output, log_sums) = None, saved[3:]
    if sinks is not None:
        grad_sinks = -((sinks - log_sums).exp() * (grad.float() * output).sum(-1)).sum(0).to(sinks.dtype)
    return *_cpu_attention_backward(grad, saved, lengths, shared, *ctx.options), None, None, grad_sinks, None, None


_cpu_attention.register_autograd(_cpu_attention_gradients, setup_context=_save_cpu_attention)
_cpu_attention.register_fake(lambda q, *rest: (q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=torch.float32)))
_cpu_attention_backward.register_fake(lambda grad, saved, *rest: [each.new_empty(each.shape) for each in saved[:3]])


def _torch_attention(
    q: Tensor, k: Tensor, v: Tensor, lengths: Tensor, scale: float, window: int, shared: Tensor
) -> tuple[Tensor, Tensor]:
    """Run torch's CPU flash attention. It runs in fp32, because its backward pass is slower in bf16."""
    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    spread, kept = _queries_among_keys(lengths, shared)
    output, log_sums = _by_runs(kernel, [spread(q), k, v], lengths, scale, window)
    return output[kept].to(q.dtype), log_sums[kept]


def _torch_attention_backward(
    grad: Tensor, saved: list[Tensor], lengths: Tensor, scale: float, window: int, shared: Tensor
) -> list[Tensor]:
    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
    (spread, kept), (q, k, v, *results) = _queries_among_keys(lengths, shared), saved
    grad_q, *others = _by_runs(kernel, [spread(grad), spread(q), k, v, *map(spread, results)], lengths, scale, window)
    return [each.to(grad.dtype) for each in (grad_q[kept], *others)]


def _queries_among_keys(lengths: Tensor, shared: Tensor) -> tuple[Callable[[Tensor], Tensor], Tensor | slice]:
    """Return a function that inserts zeros for the queries of shared prefixes, and the indices of the real queries in
    its result. torch's kernel needs a query for every key."""
    if not shared.any():
        return lambda tensor: tensor, slice(None)
    kept = torch.arange(int((lengths - shared).sum())) + shared.cumsum(0).repeat_interleave(lengths - shared)
    return lambda tensor: tensor.new_zeros(int(lengths.sum()), *tensor.shape[1:]).index_copy_(0, kept, tensor), kept


def _by_runs(kernel: Any, tensors: list[Tensor], lengths: Tensor, scale: float, window: int) -> list[Tensor]:
    """Call one of torch's CPU kernels on each run of examples of equal length, and join the results."""
    results = [
        kernel(*run, 0.0, True, attn_mask=_mask(length, window, run[0]) if 0 < window < length else None, scale=scale)
        for length, run in _runs(lengths.tolist(), *(tensor.float() for tensor in tensors))
    ]
    return list(map(_join, zip(*results, strict=True)))


def _runs(lengths: list[int], *tensors: Tensor) -> Iterator[tuple[int, list[Tensor]]]:
    """Yield each run of neighbouring examples of equal length as a batch, reshaped from [tokens, heads, ...] to
    [examples, heads, length, ...]."""
    runs = [(length, len(list(same))) for length, same in groupby(lengths)]
    parts = zip(*(tensor.split([length * count for length, count in runs]) for tensor in tensors), strict=True)
    for (length, count), run in zip(runs, parts, strict=True):
        yield length, [tensor.unflatten(0, (count, length)).transpose(1, 2) for tensor in run]


def _join(runs: Any) -> Tensor:
    parts = [run.transpose(1, 2).flatten(0, 1) for run in runs]
    return parts[0].contiguous() if len(parts) == 1 else torch.cat(parts)


def _mask(keys: int, window: int, like: Tensor, queries: int | None = None) -> Tensor:
    """Return the additive causal mask, with any sliding window, for the last `queries` of `keys` tokens."""
    earlier = keys - (queries or keys)
    visible = torch.ones(keys - earlier, keys, dtype=torch.bool, device=like.device)
    visible = visible.tril(earlier).triu(earlier + 1 - (window or keys))
    return like.new_zeros(visible.shape).masked_fill_(~visible, -torch.inf)
