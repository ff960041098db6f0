"""The model that the engine runs, which is either a saved model or the one that is being trained."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import nn

from treadle import hardware
from treadle.distributed.ranks import Ranks
from treadle.model.cpu.matmul import autocast
from treadle.model.wrapper import ModelWithLoss

GATHERED_SHARE = 0.5  # the share of free memory that gathered weights may take


@dataclass(frozen=True)
class Served:
    """A model that is ready for generation, with what is needed to run it when its weights are sharded."""

    wrapped: ModelWithLoss
    device: torch.device
    ranks: Ranks = field(default_factory=Ranks)
    sharded: nn.Module | None = None  # the backend's module if the weights are sharded; all ranks must then call it
    gathered: Callable[[], AbstractContextManager[object]] = nullcontext  # the backend's `gathered` method
    records_graphs: bool = False  # whether decoding is replayed from CUDA graphs
    is_training: bool = False  # whether the weights change between rounds of sampling
    resident_bytes: int = 0  # the memory that the engine may keep between those rounds
    # The backend's `unsharded` method, which is given a test of whether a number of bytes fits on every rank.
    unsharded: Callable[[Callable[[int], bool]], AbstractContextManager[bool]] = lambda fits: nullcontext(False)

    @contextmanager
    def for_a_round(self) -> Iterator["Served"]:
        """Yield the model in eval mode. Sharded weights are gathered once if they fit, and it then runs on its own."""
        was_training = self.wrapped.training
        self.wrapped.eval()
        try:
            with self.unsharded(self._fits) as is_whole:
                yield replace(self, sharded=None, gathered=nullcontext) if is_whole else self
        finally:
            self.wrapped.train(was_training)

    def available_memory(self) -> float:
        """Return the bytes that this rank may still take. On a CPU, a node's ranks share what is free."""
        sharing = self.ranks.local_size if self.device.type == "cpu" else 1
        return hardware.available_memory(self.device) / sharing

    def _fits(self, size: int) -> bool:
        return not self.ranks.any(size > GATHERED_SHARE * self.available_memory())

    def any_busy(self, is_busy: bool) -> bool:
        """Return whether this rank must run another forward pass, for itself or for ranks that share its weights."""
        return is_busy if self.sharded is None else self.ranks.any(is_busy)

    @contextmanager
    def transformers_model(self) -> Iterator[Any]:
        """Yield the underlying transformers model, ready for its own forward pass or `generate`.

        Each forward pass runs without gradients or dropout, under autocast, and with any sharded weights gathered.
        """
        model, forward = self.wrapped.model, ExitStack()

        def before(*unused: Any) -> None:
            forward.enter_context(self.gathered())
            forward.enter_context(autocast(self.device, self.wrapped.compute_dtype))

        with ExitStack() as stack:
            stack.enter_context(self.wrapped.unpacked())
            stack.enter_context(model.register_forward_pre_hook(before))
            stack.enter_context(model.register_forward_hook(lambda *_: forward.close(), always_call=True))
            # A rank whose reply has ended must go on gathering for the others, but only if the weights are sharded now.
            if hasattr(model, "generate"):  # A model with a score head has none.
                generate = partial(model.generate, synced_gpus=self.sharded is not None)
                # `generate` runs a vision tower before the first forward pass, where the hooks above do not reach.
                model.generate = autocast(self.device, self.wrapped.compute_dtype)(generate)
                stack.callback(delattr, model, "generate")
            yield model
