"""Holding a saved model's weights on a CPU in the type in which they are stored.

One stream of tokens runs at the speed at which the weights are read. So 16-bit weights stay in 16 bits and ternary ones
in two, although the arithmetic is fp32. Neither changes a result by more than rounding.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from treadle.model.cpu import kernels
from treadle.model.cpu.few_rows import Matrix, ternary_codes
from treadle.model.cpu.matmul import compute_dtype, is_plain_linear
from treadle.model.heads.chunked_loss import Head
from treadle.model.loading.ternary_layout import TernaryLayout, matrix_of
from treadle.model.loading.ternary_weights import gain_of, ternary_weights
from treadle.model.quantization import int8
from treadle.model.quantization.ternary.layers import Quantizer
from treadle.model.self_check.fast_path import uncalled_linear_kinds


def narrow(modules: Iterable[Any]) -> None:
    """Hold the modules' fp32 matrices in 16 bits wherever that loses nothing. They then need `use_fastest_linears`."""
    narrowed: dict[Tensor, nn.Parameter | None] = {}  # This keeps tied weights tied.
    for module in modules:
        is_linear = isinstance(module, nn.Linear) and (is_plain_linear(module) or type(module) is Head)
        if is_linear or type(module) is nn.Embedding:
            if module.weight not in narrowed:
                narrowed[module.weight] = _in_16_bits(module.weight)
            if (weight := narrowed[module.weight]) is not None:
                module.weight = weight
                module.__class__ = type(module) if is_linear else _NarrowEmbedding


def _in_16_bits(weight: Tensor) -> nn.Parameter | None:
    for dtype in (torch.bfloat16, torch.float16) if weight.dtype is torch.float32 else ():
        # The first row rules out most types at no cost.
        if all(part.to(dtype).float().equal(part) for part in (weight[0], weight)) and weight.sum().isfinite():
            return nn.Parameter(weight.to(dtype), requires_grad=False)
    return None


class _NarrowEmbedding(nn.Embedding):
    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input).float()


def make_int8_for_inference(
    models: Sequence[Any], device: torch.device, dtype: torch.dtype, trust_remote_code: bool
) -> None:
    """Quantise the blocks' matrices to int8, as `train.int8` does in training. Models that share a weight still do.

    On a CPU the output head also gets a copy in int8 for the native decoder, as it is a fifth of a small model.
    """
    idle = uncalled_linear_kinds(models[0].config, trust_remote_code)
    groups = _by_weight(layer for model in models for layer in int8.int8_layers(model, idle)[0])
    for model in models:
        int8.quantizer(model, idle, dtype, device)([first for first, *_ in groups])
    for first, *others in groups:
        for layer in others:
            layer.__class__, layer.weight, layer.int8_scales = type(first), first.weight, first.int8_scales
            layer.out_features, layer.in_features = first.out_features, first.in_features
    heads = [model.get_output_embeddings() for model in models if device.type == "cpu"]
    for group in _by_weight(
        head for head in heads if type(head) is nn.Linear and head.bias is None and not head.in_features % int8.BLOCK
    ):
        rows = group[0].weight.split(64 * int8.BLOCK)
        parts = (nn.functional.pad(part, (0, 0, 0, -len(part) % int8.BLOCK)) for part in rows)
        stored, scales = zip(*map(int8.quantized, parts), strict=True)
        int8_copy = torch.cat(stored), torch.cat(scales, 1)
        for head in group:
            vars(head)["int8_copy"] = int8_copy


def _by_weight(layers: Iterable[Any]) -> list[list[Any]]:
    """Group the layers that have the same weight."""
    groups: dict[Tensor, list[Any]] = {}
    for layer in layers:
        groups.setdefault(layer.weight, []).append(layer)
    return list(groups.values())


def make_ternary_for_inference(model: Any, layout: TernaryLayout, device: torch.device, dtype: torch.dtype) -> None:
    """Make a model's layers with latent weights ternary. On a CPU, those of the blocks are packed."""
    if device.type == "cpu" and kernels.library():
        for name, layer in layout.layers(model).items():
            if layer is not model.get_output_embeddings():
                model.set_submodule(name, PackedTernary(layer, dtype))
    Quantizer(model, layout, dtype, sharded=False)


class PackedTernary(nn.Module):
    """A ternary layer for inference, which holds two bits for each weight in place of the latent floats."""

    def __init__(self, layer: Any, dtype: torch.dtype) -> None:
        """Pack a linear layer's latent weights, as they are quantised when the compute type is `dtype`."""
        super().__init__()
        signs, scale = ternary_weights(matrix_of(layer), dtype)
        gain = gain_of(layer.log_scale, dtype).float() if hasattr(layer, "log_scale") else 1
        self.weight = nn.Parameter(ternary_codes(signs), requires_grad=False)
        scales, norm = [(scale * gain).expand(len(signs))], getattr(layer, "rms_norm", None)
        self.matrix = Matrix(self.weight, layer.bias, scales=scales, norm=norm, inputs=signs.shape[1])

    def forward(self, input: Tensor) -> Tensor:
        return self.matrix.product(input).to(compute_dtype(input))
