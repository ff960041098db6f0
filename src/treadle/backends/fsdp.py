"""FSDP2: weights, gradients and optimizer state sharded block by block, perhaps in groups or off the GPU."""

import math
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor

from treadle.backends.single import Single
from treadle.backends.state import data_mesh
from treadle.hardware import DTYPES
from treadle.types import Shard, Trainee


class Fsdp(Single):
    model: Any

    def accumulating(self, last: bool) -> AbstractContextManager[object]:
        # Within a group, gradients are scattered after every pass, or a rank would hold them whole.
        self.model.set_requires_all_reduce(last)
        return nullcontext()

    def full_tensor(self, name: str) -> Tensor:
        parameter: Any = self._parameters[name]
        return parameter.detach().to(self.device).full_tensor().cpu()

    def _place(self, trainee: Trainee) -> nn.Module:
        parallel = self.recipe.parallel
        self.data_rank, self.data_size = dist.get_rank(), dist.get_world_size()
        self._mesh = data_mesh(self.device, parallel.shard_size)
        precision = MixedPrecisionPolicy(DTYPES[self.recipe.train.precision], DTYPES["fp32"], cast_forward_inputs=False)
        offload = CPUOffloadPolicy(pin_memory=self.device.type == "cuda") if parallel.offload else OffloadPolicy()
        # The root comes last, and takes what is outside the blocks, so tied weights share a group.
        for unit in (*trainee.blocks, trainee.module):
            trainee.materialize(unit)
            fully_shard(unit, mesh=self._mesh, mp_policy=precision, offload_policy=offload)
        return trainee.module

    def _local(self, tensor: Tensor) -> Tensor:
        assert isinstance(tensor, DTensor)
        return tensor.to_local()

    def _norm(self, gradients: list[Tensor]) -> Tensor:
        square = super()._norm(gradients).square().to(self.device)
        dist.all_reduce(square, group=self._mesh.get_group(self._mesh.ndim - 1))
        return square.sqrt()

    def _shard(self, tensor: Tensor, number: int) -> Shard:
        shards = self._mesh.shape[-1]
        group, place = divmod(self.data_rank, shards)
        first_row = min(place * math.ceil(len(tensor) / shards), len(tensor))
        start, saved_here = first_row * math.prod(tensor.shape[1:]), group == number % (self.data_size // shards)
        return Shard(self._local(tensor.detach()).view(-1), start, tuple(tensor.shape), saved_here)
