"""The bindings of the CPU kernels for generation, which multiply a few rows by weights in the type that holds them.

The arithmetic is fp32, or exact in integers. A row's result has the same bits whatever rows are computed with it.
"""

import ctypes
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from treadle.model.cpu import kernels

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
# These are the values of `Kind` in vectors.h. Ternary codes are held in uint8.
KINDS = {torch.float32: 0, torch.bfloat16: 1, torch.int8: 2, torch.float16: 4, torch.uint8: 5}
ROW_UNIT = 64  # as in generation.h
CODES_IN_A_BYTE = 4

LowRank = tuple[Tensor, Tensor, float]
"""LoRA's A, its B and its scale."""


class Matrix:
    """A linear layer as the kernels take it. It keeps alive the tensors that it points to."""

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None = None,
        lora: LowRank | None = None,
        scales: Sequence[Tensor] = (),
        norm: nn.RMSNorm | None = None,
        inputs: int | None = None,
    ) -> None:
        """Describe a matrix of floats [outputs, inputs], of int8, or of `ternary_codes`.

        For int8, `scales` are the steps and the lengths of `quantization.int8`. Ternary codes have one scale for each
        output, may have a `norm` on their input, and need `inputs` because their width is padded.
        """
        self.inputs, self.outputs = inputs or weight.shape[1], len(scales[0] if scales else weight)
        down, up, lora_scale = lora or (None, None, 0.0)
        steps, lengths = (*scales, None, None)[:2]
        small = (bias, steps, lengths, None if norm is None else norm.weight, down, up)
        self._held = [weight, *(each if each is None else each.float().contiguous() for each in small)]
        rank = 0 if down is None else len(down)
        assert weight.is_contiguous() and weight.is_floating_point() != bool(scales), "the kernel would misread it"
        assert not lora or (lora[0].shape, lora[1].shape) == ((rank, self.inputs), (self.outputs, rank))
        address, *pointers = map(_pointer, self._held)
        sizes, eps = (KINDS[weight.dtype], self.inputs, self.outputs), getattr(norm, "eps", 0.0)
        # These bytes are a `struct Matrix` of generation.h.
        self.packed = struct.pack("11q2f", address, *sizes, *pointers, rank, lora_scale, eps)

    def product(self, x: Tensor) -> Tensor:
        """Return the layer's result for x [..., inputs], in fp32."""
        x = x.float().contiguous()
        assert x.shape[-1] == self.inputs, "the kernel would read out of bounds"
        out = x.new_empty((*x.shape[:-1], self.outputs))
        if rows := x.numel() // self.inputs:
            operands = map(ctypes.c_int64, (x.data_ptr(), out.data_ptr(), rows))
            _library().few_rows_product(self.packed, *operands, torch.get_num_threads())
        return out


def ternary_codes(signs: Tensor) -> Tensor:
    """Pack signs [outputs, inputs] into two bits each. A byte holds one input's codes for four neighbouring outputs."""
    padded = nn.functional.pad(signs, (0, -signs.shape[1] % ROW_UNIT, 0, -len(signs) % CODES_IN_A_BYTE))
    first, second, third, fourth = (padded + 1).to(torch.uint8).unflatten(0, (-1, CODES_IN_A_BYTE)).unbind(1)
    return (first | second << 2 | third << 4 | fourth << 6).contiguous()


class Block(NamedTuple):
    """One transformer block of Llama's kind."""

    matrices: Sequence[Matrix]  # the projections q, k, v, o, gate, up and down
    gains: Sequence[Tensor | None]  # of the RMSNorms before attention and the MLP, and of any on queries and keys
    window: int
    scale: float
    eps: float


class Blocks:
    """All the blocks of a model of Llama's kind, which run in one call of the kernel in decoder.cpp."""

    def __init__(self, blocks: Sequence[Block]) -> None:
        self._blocks = blocks
        self._gains = [
            [each if each is None else each.float().contiguous() for each in block.gains] for block in blocks
        ]
        settings = b"".join(
            struct.pack("5q2f", *map(_pointer, gains), block.window, block.scale, block.eps)
            for block, gains in zip(blocks, self._gains, strict=True)
        )
        matrices = b"".join(matrix.packed for block in blocks for matrix in block.matrices)
        self._settings, self._matrices = (
            torch.frombuffer(bytearray(each), dtype=torch.uint8) for each in (settings, matrices)
        )

    def run(
        self, x: Tensor, rotation: Sequence[Tensor], positions: Tensor, slots: Tensor, pools: Sequence[Tensor]
    ) -> Tensor:
        """Return the last block's output for the embeddings x [tokens, width], and write the tokens to the KV cache.

        `rotation` is the rotary embedding's cosines and sines, and `slots` are the tokens' places in the `pools`.
        """
        hidden, starts, head_size = x.to(torch.float32, copy=True), slots - positions, pools[0].shape[2]
        cos, sin = (each.float().contiguous() for each in rotation)
        assert cos.numel() == len(x) * head_size and len(pools) == 2 * len(self._blocks), "it would read out of bounds"
        layout = *pools[0].stride()[:2], KINDS[pools[0].dtype]
        places = torch.tensor([(pool.data_ptr(), *layout) for pool in pools])
        operands = hidden, cos, sin, starts, slots, self._settings, self._matrices, places
        arguments = struct.pack("11q", *map(_pointer, operands), len(x), len(self._blocks), head_size)
        _library().decode(arguments, torch.get_num_threads())
        return hidden


def _pointer(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _library() -> Any:
    return kernels.library()
