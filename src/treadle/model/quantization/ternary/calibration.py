"""Calibrating one block for ternary weights: its channels are equalised, its layers are rounded in turn, and it is then
trained alone (block-wise reconstruction).

Each stage aims for the float model's outputs from the quantised model's inputs, so each block also makes up for the
errors of the blocks before it. Everything is in fp32, whatever the run's precision.
"""

import copy
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from treadle.model.cpu.matmul import accumulate_product, product
from treadle.model.loading.ternary_layout import linear_layers, matrix_of, widths
from treadle.model.loading.ternary_weights import int8_activations, scale_of
from treadle.model.quantization.ternary.block_calls import Call, is_close, watching
from treadle.model.quantization.ternary.equalize import equalize
from treadle.model.quantization.ternary.layers import make_ternary, normed, requantize
from treadle.model.quantization.ternary.rounding import (
    LATENT_LEVEL,
    Rounded,
    as_parameters,
    best_weights,
    round_together,
)

EPOCHS = 2
WEIGHT_RATE = 0.02  # the learning rate of the latent weights, in quantisation levels
SCALE_RATE = 1e-2  # the learning rate of scales, gains and biases, as a share of their size
WARMUP = 0.1
NEARNESS = 0.9  # the share that a latent weight keeps of its distance from the middle of its level
STORED_STEPS = 64  # steps per level; odd multiples of half a step are stored, so no weight lies on a threshold


@dataclass(frozen=True)
class Sample:
    """One calibration batch at one block. The hidden states are kept on the host, so they take no device memory."""

    call: Call
    exact: Tensor  # the float model's input
    rounded: Tensor  # the quantised model's input
    wanted: Tensor  # the float model's output


@dataclass
class BlockCalibration:
    """The calibration of one transformer block, which changes the block in place."""

    block: nn.Module  # with float weights, on `device`
    layers: Mapping[str, Any]  # the layers that become ternary, by their names in the block
    config: Any
    device: torch.device

    def run(self, samples: Sequence[Sample], probe: Sample, seed: int) -> tuple[dict[str, Tensor], list[str]]:
        """Calibrate the block. Return its tensors in their stored form, and the names of the layers that the samples
        gave no input. `probe` is a short batch that is used only to find out how the block is built."""
        first_layer = next(iter(self.layers.values()))
        by_row, silent = len(first_layer.log_scale) > 1, list[str]()
        with torch.no_grad():
            forward = partial(probe.call, self.block, probe.exact.to(self.device))
            # Layers that stay float may share an input with ternary ones, and must then be rescaled with them.
            equalize(
                self.block, input_groups(linear_layers(self.block).values(), forward), forward, self.config, by_row
            )
            groups = input_groups(self.layers.values(), forward)
            last = (
                groups[-1][0] if groups and len(groups[-1]) == 1 and _adds_to_output(groups[-1][0], forward) else None
            )
            called = {layer for group in groups for layer in group}
            twins: dict[int, Any] = {}
            exact = copy.deepcopy(self.block, twins)
            for group in [*groups, *([layer] for layer in self.layers.values() if layer not in called)]:
                original = torch.cat([matrix_of(layer) for layer in group])
                twin = None if group[0] is last else (twins[id(group[0])], exact)
                hessian, cross = self._moments(group[0], original, twin, samples)
                if not hessian.diagonal().any():
                    silent += [name for name, layer in self.layers.items() if layer in group]
                weights = best_weights(original, hessian, cross).split([widths(layer)[1] for layer in group])
                del original, cross
                for layer, rounded in zip(group, round_together(list(weights), hessian, by_row), strict=True):
                    _set_weights(layer, *as_parameters(rounded, 1))
                del hessian, weights
            exact.to("meta")  # fused layers refer to themselves, so only the garbage collector would free them
        self._reconstruct(samples, seed)
        return self._stored(), silent

    def restore(self, stored: Mapping[str, Tensor]) -> None:
        """Load stored tensors into the block and make its layers ternary, as they will be at the start of training."""
        with torch.no_grad():
            for name, tensor in parameters_of(stored).items():
                self.block.get_parameter(name).copy_(tensor)
        for layer in self.layers.values():
            make_ternary(layer)
            requantize(layer)

    def _moments(self, layer: Any, weight: Tensor, twin: Any, samples: Sequence[Sample]) -> tuple[Tensor, Tensor]:
        """Return XᵀX and YᵀX, where X is the layer's quantised inputs and Y the outputs that are wanted of `weight`.

        `twin` is the float copy of the layer and of its block. It is None for a layer whose output is added to the
        block's, and Y then also includes all of the block's remaining error.
        """
        inputs = weight.shape[1]
        hessian, cross = weight.new_zeros(inputs, inputs), weight.new_zeros(inputs if twin else len(weight), inputs)
        for sample in samples:
            hidden = sample.rounded.to(self.device)
            if twin:
                if (x := sample.call.input_of(layer, self.block, hidden)) is None:
                    continue
                y = sample.call.input_of(twin[0], twin[1], sample.exact.to(self.device))
                y = y if y is not None and y.shape == x.shape == (*hidden.shape[:-1], inputs) else x  # as for an expert
                x, y = _in_int8(normed(layer, x)), y.flatten(0, -2)
            else:
                with watching([layer]) as seen:
                    lacking = (wanted := sample.wanted.to(self.device)) - sample.call(self.block, hidden)
                weights, own = _token_weights(wanted).flatten(0, -2), seen[0].output + lacking
                x = _in_int8(normed(layer, seen[0].input)) * weights
                y = (own if layer.bias is None else own - layer.bias).flatten(0, -2) * weights
            accumulate_product(hessian, x.T, x, overwrite=False)
            accumulate_product(cross, y.T, x, overwrite=False)
        return hessian, product(weight, cross.T) if twin else cross

    def _reconstruct(self, samples: Sequence[Sample], seed: int) -> None:
        """Train the block's ternary weights, scales, gains and biases with Adam to give the float block's outputs."""
        rates = {layer.weight: WEIGHT_RATE * LATENT_LEVEL for layer in self.layers.values()}
        rates |= {layer.log_scale: SCALE_RATE for layer in self.layers.values()}
        for vector in (each for each in self.block.parameters() if each.ndim == 1 and each not in rates):
            rates[vector] = SCALE_RATE * float(vector.detach().abs().mean().clamp(0.02, 1))
        groups = [{"params": [parameter.requires_grad_()], "lr": rate} for parameter, rate in rates.items()]
        optimizer = torch.optim.Adam(groups, betas=(0.9, 0.99), eps=1e-15, fused=True)
        draws = torch.Generator().manual_seed(seed)
        order = torch.cat([torch.randperm(len(samples), generator=draws) for _ in range(EPOCHS)]).tolist()
        for step, number in enumerate(order):
            height = min((step + 1) / math.ceil(WARMUP * len(order)), (1 - step / len(order)) / (1 - WARMUP))
            for group, rate in zip(optimizer.param_groups, rates.values(), strict=True):
                group["lr"] = rate * min(1, height)
            sample = samples[number]
            wanted = sample.wanted.to(self.device)
            with torch.enable_grad():
                error = sample.call(self.block, sample.rounded.to(self.device)) - wanted
                (error * _token_weights(wanted)).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            for layer in self.layers.values():
                requantize(layer)
        self.block.requires_grad_(False)

    def _stored(self) -> dict[str, Tensor]:
        """Return the calibrated tensors in their stored form. Each ternary weight takes one byte, which also says where
        within its level the latent weight lies."""
        floats = {name: each for name, each in self.block.named_parameters() if each.ndim == 1}
        floats |= {
            f"{name}.weight": each.weight for name, each in linear_layers(self.block).items() if name not in self.layers
        }
        stored = {name: each.detach().to("cpu", copy=True).contiguous() for name, each in floats.items()}
        for name, layer in self.layers.items():
            level = scale_of(layer.weight)
            steps = (layer.weight / level).clamp_(-1.49, 1.49).mul_(STORED_STEPS).floor_()
            stored[f"{name}.weight"] = steps.to(torch.int8).cpu().contiguous()
            stored[f"{name}.log_scale"] += level.log().cpu()
        return stored


def parameters_of(stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Convert a calibrated block's stored tensors back to its parameters."""
    parameters = dict(stored)
    for name in [name for name, tensor in stored.items() if tensor.dtype == torch.int8]:
        scale_name = f"{name.removesuffix('weight')}log_scale"
        rounded = Rounded((stored[name] + 0.5) / STORED_STEPS, stored[scale_name].exp())
        parameters[name], parameters[scale_name] = as_parameters(rounded, NEARNESS)
    return parameters


def input_groups(layers: Iterable[Any], forward: Any) -> list[list[Any]]:
    """Return the layers grouped by the input that they share, in the order in which the block calls them."""
    with watching(list(layers)) as seen:
        forward()
    inputs = {each.module: each.input for each in reversed(seen)}
    groups: dict[object, list[Any]] = {}
    for layer in dict.fromkeys(each.module for each in seen):
        groups.setdefault(id(inputs[layer]), []).append(layer)
    return list(groups.values())


def _set_weights(layer: Any, latent: Tensor, log_scale: Tensor) -> None:
    matrix_of(layer).copy_(latent)
    layer.log_scale.copy_(log_scale)
    make_ternary(layer)
    requantize(layer)


def _adds_to_output(layer: nn.Module, forward: Any) -> bool:
    """Return whether the layer's output is simply added to the block's output, as on the residual stream."""
    with watching([layer]) as seen:
        once = forward()
    with layer.register_forward_hook(lambda _, __, output: 2 * output):
        twice = forward()
    return len(seen) == 1 and seen[0].output.shape == once.shape and is_close(twice - once, seen[0].output, 0.01)


def _token_weights(wanted: Tensor) -> Tensor:
    """Return a weight for each token's error: the inverse RMS of its hidden state, which is how the next norm sees the
    error. Otherwise the few tokens with massive activations would be all that counts."""
    return wanted.square().mean(-1, keepdim=True).clamp_(min=1e-12).rsqrt_()


def _in_int8(x: Tensor) -> Tensor:
    levels, level_size = int8_activations(x.flatten(0, -2))
    return levels * level_size
