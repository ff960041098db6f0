"""The FSDP2 backend, which shards weights, gradients and optimizer state block by block.

It also provides hybrid sharding (HSDP), CPU offload and expert parallelism.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.fsdp._fully_shard import _fsdp_collectives
from torch.distributed.tensor import DTensor

from treadle.backends.gather_check import GatherCheck
from treadle.backends.single import Single
from treadle.hardware import DTYPES
from treadle.types import Shard, Trainee, Update


@cache
def _gather_raw_bytes() -> None:
    """Make FSDP all-gather raw bytes, as it already does for a block whose parameters have different dtypes.

    int8 and 4-bit weights are viewed as floats, since torch 2.11 shards nothing else. Without this patch, FSDP would
    copy them with a CUDA kernel that rewrites every word which looks like NaN (pytorch issue 159333).
    """
    collectives: Any = _fsdp_collectives
    describe = collectives._get_all_gather_input_metadatas
    collectives._get_all_gather_input_metadatas = lambda inputs: (*describe(inputs)[:2], torch.uint8)


@contextmanager
def _suspended(hooks: dict[int, Callable], number: int) -> Iterator[None]:
    """Make one of a module's hooks do nothing during the `with` block. It keeps its place among the others."""
    hook, hooks[number] = hooks[number], lambda *_: None
    try:
        yield
    finally:
        hooks[number] = hook


class Fsdp(Single):
    model: Any

    def accumulating(self, last: bool) -> AbstractContextManager[object]:
        # Only the all-reduce between replicas waits for the last micro-batch. Within a shard group, gradients are
        # reduce-scattered after every micro-batch, or each rank would hold them unsharded.
        self.model.set_requires_all_reduce(last)
        return nullcontext()

    @contextmanager
    def gathered(self) -> Iterator[None]:
        # FSDP takes the first module that runs for its root, which here would be a block.
        self.model._get_fsdp_state()._lazy_init()
        self.model.unshard()  # gathers the weights outside the blocks; each block gathers its own
        try:
            yield
        finally:
            self.model.reshard()

    @contextmanager
    def unsharded(self, fits: Callable[[int], bool]) -> Iterator[bool]:
        size = DTYPES[self.recipe.train.precision].itemsize * self._sampling_parameters
        if self._spread or not fits(size):  # Experts that are spread need every rank in every pass.
            yield False
            return
        self.model._get_fsdp_state()._lazy_init()
        with ExitStack() as stack:
            for unit in self._sampling_units:
                unit.unshard()
                stack.callback(unit.reshard)
                # FSDP's hooks would shard the unit again after each pass, and use streams that a graph can't record.
                state = unit._get_fsdp_state()
                stack.enter_context(_suspended(unit._forward_pre_hooks, state._pre_forward_hook_handle.id))
                stack.enter_context(_suspended(unit._forward_hooks, state._post_forward_hook_handle.id))
            yield True

    def rewrite(self, change: Callable[[dict[str, Shard]], None]) -> None:
        self.model.reshard()  # a forward pass with no backward pass leaves the weights outside the blocks gathered
        if self.recipe.parallel.offload and self.device.type == "cuda":
            torch.cuda.synchronize(self.device)  # Copies to the GPU may still be reading the pinned weights.
        super().rewrite(change)

    def step(self, lr: float) -> Update:
        # Under expert parallelism, an expert's gradient covers the tokens of all ranks, but FSDP has averaged it only
        # over the ranks that hold that expert.
        spread = [each.grad for name in self._spread if (each := self._parameters[name]).grad is not None]
        if spread:
            torch._foreach_div_([self._local(gradient) for gradient in spread], self.mesh.experts)
        return super().step(lr)

    def shards(self) -> dict[str, Shard]:
        shards = super().shards()
        for key, shard in shards.items():
            if key.partition(":")[0] in self._spread:
                start = shard.start + self._experts_group.rank() * math.prod(shard.shape)
                shards[key] = replace(shard, start=start, shape=(shard.shape[0] * self.mesh.experts, *shard.shape[1:]))
        return shards

    def full_tensor(self, name: str) -> Tensor:
        parameter: Any = self._parameters[name]
        own = parameter.detach().to(self.device).full_tensor()
        if name not in self._spread:
            return own.cpu()
        whole = own.new_empty(self.mesh.experts, *own.shape)
        dist.all_gather(list(whole), own, self._experts_group)
        return whole.flatten(0, 1).cpu()

    def _place(self, trainee: Trainee) -> nn.Module:
        parallel = self.recipe.parallel
        self._device_mesh = self.mesh.on(self.device)
        dtype = DTYPES[self.recipe.train.precision]
        precision = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
        offload = CPUOffloadPolicy(pin_memory=self.device.type == "cuda") if parallel.offload else OffloadPolicy()
        shard: Any = partial(fully_shard, mp_policy=precision, offload_policy=offload)
        if self.mesh.experts > 1:
            experts_mesh, self._experts_group = self.mesh.of_experts(self.device)
        if self.recipe.train.int8 or self.recipe.model.load_in_4bit:
            _gather_raw_bytes()
        spread: set[nn.Parameter] = set()
        # The root module comes last and takes every weight outside the blocks, so tied weights share an FSDP group.
        for unit in (*trainee.blocks, trainee.module):
            trainee.materialize(unit)
            for experts in trainee.spread_experts(unit, self._experts_group) if self.mesh.experts > 1 else ():
                shard(experts, mesh=experts_mesh)
                spread |= set(experts.parameters())
            check = GatherCheck(unit, dtype, self.device) if unit in trainee.blocks else None
            shard(unit, mesh=self._device_mesh)
            if check:
                check.arm()
        self._spread = [name for name, parameter in trainee.named_parameters().items() if parameter in spread]
        # Sampling runs the root module and the model's own blocks, but not those of a teacher.
        own = set(trainee.named_parameters().values())
        unused = [block for block in trainee.blocks if own.isdisjoint(block.parameters())]
        self._sampling_units: list[Any] = [trainee.module, *(each for each in trainee.blocks if each not in unused)]
        used = set(trainee.module.parameters()).difference(*(block.parameters() for block in unused))
        self._sampling_parameters = sum(each.numel() for each in used)
        return trainee.module

    def _local(self, tensor: Tensor) -> Tensor:
        assert isinstance(tensor, DTensor)
        return tensor.to_local()

    def _norm(self, gradients: list[Tensor]) -> Tensor:
        square = super()._norm(gradients).square().to(self.device)
        dist.all_reduce(square, group=self._device_mesh.get_group("shard"))
        return square.sqrt()

    def _shard(self, tensor: Tensor, number: int) -> Shard:
        assert isinstance(tensor, DTensor)
        replica, replicas = self.mesh.index(("replicate",)), self.mesh.sizes["replicate"]
        place, shards = tensor.device_mesh.get_local_rank("shard"), tensor.device_mesh.size(-1)
        first_row = min(place * math.ceil(len(tensor) / shards), len(tensor))
        start, saved_here = first_row * math.prod(tensor.shape[1:]), replica == number % replicas
        return Shard(self._local(tensor.detach()).view(-1), start, tuple(tensor.shape), saved_here)
