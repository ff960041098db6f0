"""Estimates of the storage and the time that a run needs."""

from dataclasses import dataclass

from treadle.planning.auto import Plan


def checkpoint_bytes(plan: Plan) -> int:
    """Return the size of a checkpoint, which holds the trainable weights and the optimizer's moments in fp32."""
    model = plan.footprint
    return 12 * model.trainable - 4 * model.for_muon * (plan.recipe.optim.name == "muon")


@dataclass(frozen=True)
class Speeds:
    """The speeds of computation and communication from which a run's time is estimated."""

    peak_flops: float  # the peak FLOP/s of one device
    share_of_peak: float  # the share of that peak which training reaches
    link_bytes_per_s: float  # the bandwidth into one rank


def seconds(plan: Plan, speeds: Speeds, steps: int, tokens: float) -> float:
    """Estimate a run's time as that of its computation plus its communication, as if the two never overlapped."""
    model, recipe, ranks, size = plan.footprint, plan.recipe, plan.machine.ranks, plan.dtype.itemsize
    parallel, workload = recipe.parallel, plan.workload
    forward = model.flops_per_token(workload.context, workload.target_share, training=False)
    repeats = plan.traits.has_reference + bool(plan.traits.sampling)
    busy = min(ranks, (workload.step_rows or ranks) * parallel.context)
    training = plan.traits.updates * (plan.flops_per_token + bool(recipe.train.recompute) * forward)
    computing = tokens * (training + repeats * forward) / (busy * speeds.peak_flops * speeds.share_of_peak)

    def from_others(group: int) -> float:
        return (group - 1) / group

    steps, tokens = steps * plan.traits.updates, tokens * plan.traits.updates
    passes, own_tokens = 2 + bool(recipe.train.recompute), tokens / busy
    if parallel.shards_weights:
        shards, replicas = parallel.shard_size or ranks, ranks // (parallel.shard_size or ranks)
        weights = size * (2 * model.gathered(parallel.experts) + sum(each.parameters for each in model.companions))
        gradients = 4 * (model.gathered(parallel.experts) if not recipe.lora else model.trainable)
        in_a_step = plan.micro_batches_in_a_step * (weights + gradients) * from_others(shards)
        in_a_step += 2 * 4 * model.trainable / shards * from_others(replicas)
    else:
        in_a_step = 2 * 4 * model.trainable * from_others(ranks)
    keys = 2 * model.key_width * (2 * size + 4) * (parallel.context - 1)  # gathered twice, and reduced in fp32
    routed = passes * 2 * model.chosen_experts * model.hidden * size * from_others(parallel.experts)
    return computing + (steps * in_a_step + own_tokens * model.layers * (keys + routed)) / speeds.link_bytes_per_s
