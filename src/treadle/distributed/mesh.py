"""The ranks as one grid with named axes."""

import math
from dataclasses import dataclass

import torch
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

Axes = tuple[str, ...]
DATA: Axes = ("replicate", "shard")
"""The axes along which ranks have different rows. FSDP also divides the weights along `shard`."""


@dataclass(frozen=True)
class Mesh:
    rank: int
    sizes: dict[str, int]  # by axis; neighbouring ranks differ in the last

    @classmethod
    def of(cls, rank: int, world_size: int, shard_size: int | None = None) -> "Mesh":
        shards = shard_size or world_size
        return cls(rank, {"replicate": world_size // shards, "shard": shards})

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
        """torch's mesh of the data axes. It has `replicate` only for hybrid sharding (HSDP), as FSDP expects."""
        names = DATA if self.sizes["replicate"] > 1 else DATA[1:]
        return init_device_mesh(device.type, tuple(self.sizes[name] for name in names), mesh_dim_names=names)
