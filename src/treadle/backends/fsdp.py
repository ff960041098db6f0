"""FSDP2: weights, gradients and optimizer state sharded block by block, perhaps in groups or off the GPU."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor

from treadle.backends.single import Single
from treadle.distributed.mesh import DATA
from treadle.hardware import DTYPES
from treadle.types import Shard, Trainee


class Fsdp(Single):
    model: Any

    def accumulating(self, last: bool) -> AbstractContextManager[object]:
        # Within a group, gradients are scattered after every micro-batch, or a rank would hold them whole.
        self.model.set_requires_all_reduce(last)
        return nullcontext()

    @contextmanager
    def gathered(self) -> Iterator[None]:
        self.model.unshard()  # what is outside the blocks, which gather themselves
        try:
            yield
        finally:
            self.model.reshard()

    def rewrite(self, change: Callable[[dict[str, Shard]], None]) -> None:
        self.model.reshard()  # a forward pass with no backward one leaves what is outside the blocks gathered
        super().rewrite(change)

    def full_tensor(self, name: str) -> Tensor:
        parameter: Any = self._parameters[name]
        return parameter.detach().to(self.device).full_tensor().cpu()

    def _place(self, trainee: Trainee) -> nn.Module:
        parallel = self.recipe.parallel
        self._device_mesh = self.mesh.on(self.device)
        precision = MixedPrecisionPolicy(DTYPES[self.recipe.train.precision], DTYPES["fp32"], cast_forward_inputs=False)
        offload = CPUOffloadPolicy(pin_memory=self.device.type == "cuda") if parallel.offload else OffloadPolicy()
        # The root comes last, and takes what is outside the blocks, so tied weights share a group.
        for unit in (*trainee.blocks, trainee.module):
            trainee.materialize(unit)
            fully_shard(unit, mesh=self._device_mesh, mp_policy=precision, offload_policy=offload)
        return trainee.module

    def _local(self, tensor: Tensor) -> Tensor:
        assert isinstance(tensor, DTensor)
        return tensor.to_local()

    def _norm(self, gradients: list[Tensor]) -> Tensor:
        square = super()._norm(gradients).square().to(self.device)
        dist.all_reduce(square, group=self._device_mesh.get_group("shard"))
        return square.sqrt()

    def _shard(self, tensor: Tensor, number: int) -> Shard:
        (replica, replicas), (place, shards) = ((self.mesh.index((axis,)), self.mesh.sizes[axis]) for axis in DATA)
        first_row = min(place * math.ceil(len(tensor) / shards), len(tensor))
        start, saved_here = first_row * math.prod(tensor.shape[1:]), replica == number % replicas
        return Shard(self._local(tensor.detach()).view(-1), start, tuple(tensor.shape), saved_here)
