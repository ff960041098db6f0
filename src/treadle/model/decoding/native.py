"""The native CPU decoder, which runs all the blocks of a Llama, Mistral or Qwen model in one call of a C++ kernel.

Going through transformers' modules costs more time in Python than reading a small model's weights. The decoder reads
the model's own tensors where they lie, and must give the model's own logits before it is used.
"""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from treadle.model.architecture import backbone
from treadle.model.attention.kv_cache import CacheStep, KvCache, Scoring, Span
from treadle.model.cpu import kernels
from treadle.model.cpu.few_rows import FLOAT_DTYPES, Block, Blocks, Matrix
from treadle.model.cpu.fused_layers import is_swiglu
from treadle.model.cpu.matmul import autocast, is_plain_linear
from treadle.model.decoding.compact_weights import PackedTernary
from treadle.model.heads.chunked_loss import Head
from treadle.model.quantization import int8
from treadle.model.wrapper import ModelWithLoss

log = logging.getLogger(__name__)

BACKBONES = ("LlamaModel", "MistralModel", "Qwen2Model", "Qwen3Model")
CHECKED_TOKENS = 5
TOLERANCE = 1e-3
ROUNDED_TOLERANCE = 0.15  # for bf16, and for quantised activations, which a last bit can move to the next level
MOST_BF16_TOKENS = 16  # A CPU with bf16 instructions multiplies more tokens faster with those.


class NativeDecoder:
    """A model's blocks and head, bound to the CPU kernels. It must be made again when the weights have changed."""

    def __init__(self, wrapped: ModelWithLoss, blocks: Sequence[Block]) -> None:
        self._backbone, self._blocks = backbone(wrapped.model), Blocks(blocks)
        self._is_fp32 = wrapped.compute_dtype is torch.float32
        self._head = _head_of(wrapped.model.get_output_embeddings(), wrapped.compute_dtype)

    @classmethod
    def of(cls, wrapped: ModelWithLoss, device: torch.device) -> "NativeDecoder | None":
        """Return the decoder for a model in eval mode, or None if it can't run that model."""
        inner = backbone(wrapped.model)
        is_known = type(inner).__name__ in BACKBONES and type(inner).__module__.startswith("transformers.models.")
        if device.type != "cpu" or not is_known or wrapped.compute_dtype not in kernels.DTYPES or not kernels.library():
            return None
        matrices = [list(map(_matrix_of, _projections(layer))) for layer in inner.layers]
        if not all(map(all, matrices)) or not all(is_swiglu(layer.mlp) for layer in inner.layers):
            return None
        # One pass through the model's own modules gives the logits to match, and each layer's window and scale.
        (cache := KvCache(device)).reserve(CHECKED_TOKENS, 1)
        step, ids = CacheStep(cache, [Span(0, 0, 0, CHECKED_TOKENS)]), torch.arange(1, CHECKED_TOKENS + 1)
        expected = wrapped(step.batch(ids), cache=step, ask=lambda predictions: predictions.with_logits(_all_rows))
        decoder = cls(wrapped, list(map(_block_of, inner.layers, matrices, step.scorings)))
        is_quantized = any(isinstance(each, int8.Int8Linear | PackedTernary) for each in inner.modules())
        tolerance = TOLERANCE if decoder._is_fp32 and not is_quantized else ROUNDED_TOLERANCE
        error = (decoder.logits_of(step, ids)(slice(-1, None)) - expected).norm() / expected.float().norm()
        if expected.isfinite().all() and not error <= tolerance:
            log.info(
                "The native CPU decoder is not used: in the self-check, it changes the logits by %.1f%%.", 100 * error
            )
            return None
        return decoder

    def takes(self, tokens: int) -> bool:
        """Return whether the decoder is the faster way to run a pass of this many tokens."""
        return self._is_fp32 or tokens <= MOST_BF16_TOKENS

    def logits_of(self, step: CacheStep, ids: Tensor) -> Callable[[slice | Tensor], Tensor]:
        """Run the blocks on a pass's tokens, and return a function that gives the logits after some of them."""
        inner = self._backbone
        embedded = inner.embed_tokens(ids).float()
        rotation = inner.rotary_emb(embedded, step.positions[None])
        hidden = self._blocks.run(embedded, rotation, step.positions, step.slots, step.cache.pools)
        return lambda tokens: self._head(inner.norm(hidden[tokens]))


def _all_rows(logits: Callable[[slice], Tensor]) -> Tensor:
    return logits(slice(None))


def _projections(layer: Any) -> list[nn.Module]:
    attention, mlp = layer.self_attn, layer.mlp
    return [
        attention.q_proj,
        attention.k_proj,
        attention.v_proj,
        attention.o_proj,
        mlp.gate_proj,
        mlp.up_proj,
        mlp.down_proj,
    ]


def _matrix_of(layer: Any) -> Matrix | None:
    """Return a layer in the kernels' form, or None if they can't compute it, as with DoRA or 4-bit weights."""
    if isinstance(layer, PackedTernary):
        return layer.matrix
    lora = getattr(layer, "low_rank", None)
    base = layer.base_layer if lora else layer
    if isinstance(base, int8.Int8Linear):
        return int8.as_matrix(base.weight, base.int8_scales, base.bias, lora)
    is_usable = is_plain_linear(base) and base.weight.dtype in FLOAT_DTYPES and base.weight.is_contiguous()
    return Matrix(base.weight, base.bias, lora) if is_usable else None


def _block_of(layer: Any, matrices: Sequence[Any], scoring: Scoring) -> Block:
    on_heads = (getattr(layer.self_attn, name, None) for name in ("q_norm", "k_norm"))
    gains = [norm and norm.weight for norm in (layer.input_layernorm, layer.post_attention_layernorm, *on_heads)]
    return Block(matrices, gains, scoring.window, scoring.scale, layer.input_layernorm.variance_epsilon)


def _head_of(head: Any, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    """Return the function from normalised hidden states to logits."""
    if held := getattr(head, "int8_copy", None):
        matrix = int8.as_matrix(*held)
        return lambda hidden: matrix.product(hidden)[:, : head.out_features]
    if type(head) is not Head:  # a ternary head, whose quantised weights are in the compute type
        return autocast(head.weight.device, dtype)(head.forward)
    rows = getattr(head, "token_adapter", None)
    return Matrix((rows(head.weight) if rows else head.weight).contiguous(), head.bias).product
