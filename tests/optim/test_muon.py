"""Muon on real ranks: the update of one process, for a share of the work."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.utils.flop_counter import FlopCounterMode

import treadle
from tests.support import helpers
from treadle.distributed.mesh import Mesh
from treadle.optim import muon

BLOCKS = [(16, 16), (16, 16), (7, 16), (41, 16), (16, 41)] * 6
# Fewer rows or experts than ranks leave a rank with none, and a lone matrix leaves most ranks with no stack.
ODD = [(1, 9), (2, 5), (2, 5), (5, 3), (1, 4, 6), (5, 6, 4), (5, 6, 4), (8, 3, 3)]
EXPERTS = [(12, 8, 16), (12, 16, 8)]
LAYOUTS = [("ddp", 2), ("ddp", 3), ("fsdp", 2), ("fsdp", 3), ("hybrid", 4)]


def two_steps(shapes, layout=None, dtype=torch.float32, stack_elements=muon.MUON_STACK_ELEMENTS):
    """The weights after them, and this rank's matmul FLOPs."""
    shard_size = 2 if layout == "hybrid" else None
    mesh = layout and Mesh.of(dist.get_rank(), dist.get_world_size(), shard_size).on(torch.device("cpu"))
    generator = torch.Generator().manual_seed(0)

    def draw(shape):
        whole = torch.randn(shape, generator=generator)
        if layout in (None, "ddp"):
            return whole
        return distribute_tensor(whole, mesh, [Replicate(), Shard(0)][-mesh.ndim :], src_data_rank=None)

    matrices = [nn.Parameter(draw(shape)) for shape in shapes]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(muon, "MUON_STACK_ELEMENTS", stack_elements)
        optimizer = muon.Muon(matrices, 0.1, 0.1, dtype)
        if layout == "ddp":
            optimizer.share_among(mesh.get_group())
    with FlopCounterMode(display=False) as counter:
        for _ in range(2):
            for matrix in matrices:
                matrix.grad = draw(matrix.shape)
            optimizer.step()
    wholes = [matrix.full_tensor() if isinstance(matrix, DTensor) else matrix for matrix in matrices]
    return [whole.detach().numpy() for whole in wholes], counter.get_total_flops()


@pytest.mark.parametrize(("layout", "size"), LAYOUTS)
@pytest.mark.parametrize(
    ("dtype", "stack_elements", "tolerance"),
    [(torch.float32, 1 << 24, 1e-5), (torch.float32, 50, 1e-5), (torch.bfloat16, 1 << 24, 1e-2)],
)
@pytest.mark.sampled(2)
def test_ranks_make_the_update_of_one_process(layout, size, dtype, stack_elements, tolerance, jobs):
    expected, total = two_steps(ODD + BLOCKS[:5], None, dtype)
    results = jobs[size].call(two_steps, ODD + BLOCKS[:5], layout, dtype, stack_elements)
    for weights, _ in results:
        torch.testing.assert_close(weights, expected, rtol=0, atol=tolerance)
    assert sum(flops for _, flops in results) == total


@pytest.mark.sampled(3)
@pytest.mark.parametrize(("layout", "size"), LAYOUTS)
@pytest.mark.parametrize("shapes", [BLOCKS, EXPERTS], ids=["dense", "experts"])
def test_the_busiest_rank_does_little_more_than_its_share(layout, size, shapes, jobs):
    busiest = max(flops for _, flops in jobs[size].call(two_steps, shapes, layout))
    assert busiest <= 1.15 * two_steps(shapes)[1] / size


def test_experts_are_orthogonalised_one_by_one():
    torch.manual_seed(0)
    experts = nn.Parameter(torch.randn(3, 4, 6))
    apart = [nn.Parameter(expert.clone()) for expert in experts.detach()]
    experts.grad = torch.randn_like(experts)
    for matrix, gradient in zip(apart, experts.grad, strict=True):
        matrix.grad = gradient
    muon.Muon([experts, *apart], 0.1, 0.1, torch.float32).step()
    torch.testing.assert_close(experts, torch.stack(apart))


def matrices_orthogonalised(recipe):
    counts, orthogonalize = [], muon.orthogonalize
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(muon, "orthogonalize", lambda stack: counts.append(len(stack)) or orthogonalize(stack))
        treadle.train(recipe)
    return sum(counts)


def test_a_ddp_run_shares_the_matrices_out(jobs, pretraining):
    recipe = helpers.recipe("pretrain", pretraining, {"train.steps": 1, "parallel.backend": "ddp"})
    counts = jobs[2].call(matrices_orthogonalised, recipe)
    assert all(counts) and sum(counts) == 2 * 7  # two blocks of seven matrices
