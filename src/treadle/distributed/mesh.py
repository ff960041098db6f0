"""The ranks as one grid with named axes."""

import math
from dataclasses import dataclass
from functools import cache

import torch
from torch.distributed import ProcessGroup, group
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

Axes = tuple[str, ...]
DATA: Axes = ("replicate", "shard")
"""The axes along which ranks have different rows. Along `context` they have different tokens of the same rows."""
WEIGHTS: Axes = ("shard", "context")
"""The axes along which FSDP divides the weights."""
ALL: Axes = ("replicate", *WEIGHTS)


@dataclass(frozen=True)
class Mesh:
    rank: int
    sizes: dict[str, int]  # by axis; neighbouring ranks differ in the last
    experts: int = 1  # neighbours among the ranks of `WEIGHTS` that hold different experts of a mixture

    @classmethod
    def of(
        cls, rank: int, world_size: int, shard_size: int | None = None, context: int = 1, experts: int = 1
    ) -> "Mesh":
        shards = shard_size or world_size
        return cls(rank, {"replicate": world_size // shards, "shard": shards // context, "context": context}, experts)

    def size(self, axes: Axes) -> int:
        return math.prod(self.sizes[axis] for axis in axes)

    def index(self, axes: Axes) -> int:
        """This rank's place among those that differ from it only along `axes`."""
        names, index = tuple(self.sizes), 0
        for axis in axes:
            place = self.rank // self.size(names[names.index(axis) + 1 :]) % self.sizes[axis]
            index = index * self.sizes[axis] + place
        return index

    def on(self, device: torch.device) -> DeviceMesh:
        """torch's mesh of the weights. It has `replicate` only for hybrid sharding (HSDP), as FSDP expects."""
        return self._grid(device, shard=self.size(WEIGHTS))

    def of_experts(self, device: torch.device) -> tuple[DeviceMesh, ProcessGroup]:
        """The same for the ranks that have this rank's experts, and the group of one rank for each set of experts."""
        grid = self._grid(device, shard=self.size(WEIGHTS) // self.experts, experts=self.experts)
        assert grid.mesh_dim_names
        return grid[grid.mesh_dim_names[:-1]], grid.get_group("experts")

    def context_group(self, device: torch.device) -> ProcessGroup:
        return self._grid(device, shard=self.sizes["shard"], context=self.sizes["context"]).get_group("context")

    def _grid(self, device: torch.device, **sizes: int) -> DeviceMesh:
        sizes = ({"replicate": replicas} if (replicas := self.sizes["replicate"]) > 1 else {}) | sizes
        return device_mesh(group.WORLD, device.type, tuple(sizes.values()), tuple(sizes))


@cache
def device_mesh(world: ProcessGroup, device_type: str, shape: tuple[int, ...], axes: Axes) -> DeviceMesh:
    """Shared by the runs of one `world`, as torch frees a mesh's threads and communicators only with the world."""
    return init_device_mesh(device_type, shape, mesh_dim_names=axes)
