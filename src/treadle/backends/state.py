"""The optimizer and loss-scaler state that all backends keep in the same form, so that any can resume a checkpoint."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import AdamW, Optimizer

from treadle.recipe import Recipe
from treadle.types import Shard

ADAM_MOMENTS = ("exp_avg", "exp_avg_sq")
SCALE_GROWTH_INTERVAL = 2000


@dataclass
class Counters:
    """The number of optimizer updates so far, and the state of dynamic loss scaling for fp16."""

    updates: int = 0  # Adam's step: skipped steps do not count
    loss_scale: float = 2.0**16  # used in fp16 only
    updates_at_scale: int = 0

    def count(self, overflowed: bool, scaling: bool) -> None:
        """Record one step. When `scaling`, halve the loss scale on an overflow, and double it after a stretch with
        none."""
        self.updates += not overflowed
        if scaling:
            self.updates_at_scale += 1
            if overflowed or self.updates_at_scale == SCALE_GROWTH_INTERVAL:
                self.loss_scale *= 0.5 if overflowed else 2.0
                self.updates_at_scale = 0


class BaseBackend(ABC):
    """The part of a backend that keeps its counters and restores a checkpoint, however the weights are divided."""

    def __init__(self, recipe: Recipe, device: torch.device) -> None:
        self.device = device
        self._counters = Counters()
        self._scaling = recipe.train.precision == "fp16"

    def accumulating(self, last: bool) -> AbstractContextManager[object]:
        return nullcontext()

    def gathered(self) -> AbstractContextManager[object]:
        return nullcontext()  # Whole weights need no gathering, and ZeRO-3 gathers a module's when it is called.

    def unsharded(self, fits: Callable[[int], bool]) -> AbstractContextManager[bool]:
        return nullcontext(False)

    def counters(self) -> dict[str, float]:
        return asdict(self._counters)

    def restore(self, read_into: Callable[[dict[str, Shard]], None], counters: Mapping[str, Any]) -> None:
        self._counters = Counters(**counters)
        self._prime()
        self.rewrite(read_into)

    @abstractmethod
    def rewrite(self, change: Callable[[dict[str, Shard]], None]) -> None:
        """Let `change` write to this rank's shards, and make the model use the new values."""

    @abstractmethod
    def _prime(self) -> None:
        """Create AdamW's state, with its step set to the number of updates so far."""


def prime_adam(optimizer: Optimizer, updates: int, parameters: Iterable[Tensor] = ()) -> None:
    """Create AdamW's state now, with its step set to `updates`, so that there is always a state to save or load into.

    torch would create the state only at the first step. Other optimizers are left alone.
    """
    if isinstance(optimizer, AdamW):
        for parameter in parameters or [parameter for group in optimizer.param_groups for parameter in group["params"]]:
            state = optimizer.state[parameter]
            state["step"] = torch.tensor(float(updates), device=parameter.device)
            state.update({name: torch.zeros_like(parameter) for name in ADAM_MOMENTS if name not in state})


def set_lr(optimizer: Optimizer, lr: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = lr * group.get("lr_scale", 1)
