"""AdamW, Muon and the learning-rate schedules."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.optim import AdamW, Optimizer

from treadle.recipe.schema import Optim
from treadle.types import OptimizerFactory

MUON_MOMENTUM = 0.95
MUON_STACK_ELEMENTS = 1 << 24  # small matrices are orthogonalised together, up to this size


def learning_rate(optim: Optim, steps: int, step: int) -> float:
    """The rate of `step`, counted from 1. The decay reaches `min_lr` as the last step ends, so no step is wasted."""
    warmup = optim.warmup_steps or 0
    if step <= warmup:
        return optim.lr * step / warmup
    if optim.schedule == "constant":
        return optim.lr
    decay_from = max(warmup, steps * (1 - optim.decay_ratio)) if optim.schedule == "wsd" else warmup
    done = max(0, step - 1 - decay_from) / (steps - decay_from)
    height = (1 + math.cos(math.pi * done)) / 2 if optim.schedule == "cosine" else 1 - done
    return optim.min_lr + (optim.lr - optim.min_lr) * height


def optimizer_factory(
    optim: Optim, parameters: Mapping[str, nn.Parameter], hidden_matrices: Collection[str], muon_dtype: torch.dtype
) -> OptimizerFactory:
    """Sort parameters by name now, because a backend may flatten or replace them before it builds optimizers."""
    for_muon = set(hidden_matrices if optim.name == "muon" else ())
    decaying = {name for name, parameter in parameters.items() if parameter.ndim >= 2}

    def build(trainable: Mapping[str, nn.Parameter]) -> list[Optimizer]:
        by_decay = defaultdict(list)
        for name, parameter in trainable.items():
            if name not in for_muon:
                by_decay[optim.weight_decay if name in decaying else 0.0].append(parameter)
        optimizers: list[Optimizer] = []
        if by_decay:
            groups = [{"params": group, "weight_decay": decay} for decay, group in by_decay.items()]
            optimizers.append(AdamW(groups, optim.lr, optim.betas, optim.eps, fused=True))
        if matrices := [parameter for name, parameter in trainable.items() if name in for_muon]:
            optimizers.append(Muon(matrices, optim.lr, optim.weight_decay, muon_dtype))
        return optimizers

    return build


class Muon(Optimizer):
    """Muon with Nesterov momentum, scaled to AdamW's update size so that the two share one learning rate.

    torch's own always orthogonalises in bf16, which is slow on CPUs without it and too coarse for fp32 runs.
    """

    def __init__(self, matrices: Iterable[Tensor], lr: float, weight_decay: float, dtype: torch.dtype) -> None:
        super().__init__(matrices, {"lr": lr, "weight_decay": weight_decay})
        self.dtype = dtype
        by_shape = defaultdict(list)
        for matrix in self.param_groups[0]["params"]:
            self.state[matrix] = {"momentum": torch.zeros_like(matrix)}
            by_shape[matrix.shape].append(matrix)
        self.stacks = []
        for shape, matrices in by_shape.items():
            size = max(1, MUON_STACK_ELEMENTS // shape.numel())
            self.stacks += [matrices[start : start + size] for start in range(0, len(matrices), size)]

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        lr, weight_decay = self.param_groups[0]["lr"], self.param_groups[0]["weight_decay"]
        for matrices in self.stacks:
            directions = [
                matrix.grad.lerp(self.state[matrix]["momentum"].lerp_(matrix.grad, 1 - MUON_MOMENTUM), MUON_MOMENTUM)
                for matrix in matrices
            ]
            updates = orthogonalize(torch.stack([_whole(direction.to(self.dtype)) for direction in directions]))
            size = 0.2 * math.sqrt(max(updates.shape[-2:]))
            for matrix, update in zip(matrices, updates, strict=True):
                matrix.mul_(1 - lr * weight_decay).add_(_sharded_like(matrix, update), alpha=-lr * size)


def _whole(matrix: Tensor) -> Tensor:
    """One gather for each matrix. Orthogonalising it in place would take eleven reductions."""
    if not isinstance(matrix, DTensor):
        return matrix
    on_device: Any = matrix.to(matrix.device_mesh.device_type)  # it may be offloaded
    return on_device.full_tensor()


def _sharded_like(matrix: Tensor, whole: Tensor) -> Tensor:
    if not isinstance(matrix, DTensor):
        return whole
    return distribute_tensor(whole, matrix.device_mesh, matrix.placements, src_data_rank=None).to(matrix.device)


def orthogonalize(matrices: Tensor) -> Tensor:
    """Five quintic Newton-Schulz steps, which bring the singular values of [..., m, n] near 1."""
    tall = matrices.shape[-2] > matrices.shape[-1]
    x = matrices.flatten(0, -3)
    x = x.mT if tall else x
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return (x.mT if tall else x).reshape(matrices.shape)
