"""The training state that all backends keep alike, so that a checkpoint belongs to none."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.optim import AdamW, Optimizer

ADAM_MOMENTS = ("exp_avg", "exp_avg_sq")
SCALE_GROWTH_INTERVAL = 2000


@dataclass
class Counters:
    updates: int = 0  # Adam's step: skipped steps do not count
    loss_scale: float = 2.0**16  # used in fp16 only
    updates_at_scale: int = 0

    def count(self, overflowed: bool, scaling: bool) -> None:
        self.updates += not overflowed
        if scaling:
            self.updates_at_scale += 1
            if overflowed or self.updates_at_scale == SCALE_GROWTH_INTERVAL:
                self.loss_scale *= 0.5 if overflowed else 2.0
                self.updates_at_scale = 0


def prime_adam(optimizer: Optimizer, updates: int, parameters: Iterable[Tensor] = ()) -> None:
    """Create Adam's state, which torch leaves to the first step, so that there is always one to save or fill."""
    if isinstance(optimizer, AdamW):
        for parameter in parameters or [parameter for group in optimizer.param_groups for parameter in group["params"]]:
            state = optimizer.state[parameter]
            state["step"] = torch.tensor(float(updates), device=parameter.device)
            state.update({name: torch.zeros_like(parameter) for name in ADAM_MOMENTS if name not in state})


def set_lr(optimizer: Optimizer, lr: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = lr * group.get("lr_scale", 1)
