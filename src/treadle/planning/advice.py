"""Advice for a run that needs too much memory: which settings to change, and how much it would then need."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from treadle.methods import method_of
from treadle.planning.auto import Plan

MOST_RANKS = 4096
OWN_TEXT_ADVICE = "To write its own text, the float model must fit on one device. Set ternary.own_text=0."
RANKS_ON_A_NODE = 8
FEWEST_TOKENS_ON_A_RANK = 2048  # With less of a row each, context-parallel ranks mostly wait for each other.


def gibibytes(size: float) -> str:
    return f"{size / 2**30:,.2f} GiB"


def advice_text(plan: Plan) -> str:
    return "\n  ".join(["To need less:", *advice(plan)])


def calibration_advice(plan: Plan) -> str:
    needed = plan.calibration_memory
    return (
        f"Calibration needs {gibibytes(needed.device)} on one device, and {gibibytes(needed.host)} on its host. "
        "Fewer ternary.calibration_tokens need less of the host's memory, and 0 leaves calibration out."
    )


def advice(plan: Plan) -> list[str]:
    """Return a line for each change that saves memory, with the memory that the run would then need.

    The changes that leave the run's results as they are come first, each on top of those before it.
    """
    if plan.fits and not plan.fits_host:
        return list(_host_memory_advice(plan))
    lines, best, settings = [], plan, list[str]()
    without_graphs = [("train.cuda_graphs", False)] if plan.recipe.train.cuda_graphs else []
    for key, value in (*without_graphs, ("train.micro_batch", 1), ("train.recompute", True), *_layout_changes(plan)):
        if (tried := best.variant({key: value})) and _saves_memory(tried, best):
            best = tried
            settings = [word for word in settings if not word.startswith(f"{key}=")] + _command_line_words(
                plan, key, value
            )
            lines.append(f"{' '.join(settings)}: {_verdict(best)}")
            if _fits(best) and not plan.fits:
                return lines
    for text, tried in _larger_changes(best):
        if tried and _saves_memory(tried, best):
            lines.append(f"{'that, with ' if settings else ''}{text}: {_verdict(tried)}")
    return lines or ["a smaller model, or a device with more memory"]


def _saves_memory(tried: Plan, plan: Plan) -> bool:
    return tried.peak_memory < 0.95 * plan.peak_memory


def _command_line_words(plan: Plan, key: str, value: Any) -> list[str]:
    """Return what to add to the command line to set `key` to `value`."""
    if key == "parallel.backend":
        return [f"--backend {value}"]
    words, stated = [f"{key}={str(value).lower()}"], plan.asked.stated_keys()
    if key == "train.micro_batch" and plan.asked.train.micro_batch != "auto":  # the global batch may follow from it
        if plan.recipe.train.global_batch and "train.global_batch" not in stated:
            words.append(f"train.global_batch={plan.recipe.train.global_batch}")
        if "train.accumulation" in stated:
            words.append("train.accumulation=null")
    return words


def _layout_changes(plan: Plan) -> Iterator[tuple[str, Any]]:
    """Yield the keys and values for sharding, parallelism and offloading that may save memory, in the order to try."""
    if plan.recipe.parallel.zero_stage:
        yield "parallel.zero_stage", 3
    elif plan.machine.ranks > 1:
        yield "parallel.backend", "fsdp"
    for size in _group_sizes(plan, plan.footprint.expert_count)[-1:] if plan.footprint.expert_count else ():
        yield "parallel.experts", size
    yield "train.tile_mlp", True
    if plan.machine.device == "cuda":
        yield "train.offload_activations", True
    for size in _context_sizes(plan):
        yield "parallel.context", size
    if plan.machine.device == "cuda":
        yield "parallel.offload", True


def _group_sizes(plan: Plan, also_of: int) -> list[int]:
    """Return the possible sizes of a context- or expert-parallel group that also divide `also_of`.

    A group is kept within one node, where links are fast.
    """
    ranks = math.gcd(plan.recipe.parallel.shard_size or plan.machine.ranks, also_of)
    return [size for size in range(2, min(ranks, RANKS_ON_A_NODE) + 1) if not ranks % size]


def _context_sizes(plan: Plan) -> list[int]:
    most = plan.workload.longest_example // FEWEST_TOKENS_ON_A_RANK
    return [size for size in _group_sizes(plan, 0) if plan.recipe.parallel.context < size <= most]


def _with_ranks(plan: Plan, ranks: int, changes: dict[str, Any]) -> Plan | None:
    """Return the plan with these changes on `ranks` ranks, using more nodes of the same kind."""
    machine = replace(plan.machine, ranks=ranks, nodes=plan.machine.nodes * ranks // plan.machine.ranks)
    return plan.variant(changes, machine)


def _host_memory_advice(plan: Plan) -> Iterator[str]:
    """Yield advice for a run that fits its devices, but needs too much host memory."""
    changes: dict[str, dict] = {
        f"{key}=false": {key: False} for key in ("parallel.offload", "train.offload_activations")
    }
    changes |= {"--backend fsdp": {"parallel.backend": "fsdp"}} if not plan.recipe.parallel.shards_weights else {}
    changes |= {f"parallel.context={size}": {"parallel.context": size} for size in _context_sizes(plan)[-1:]}
    tried = {text: plan.variant(change) for text, change in changes.items()}
    tried |= {
        f"{times * plan.machine.nodes} such nodes": _with_ranks(plan, times * plan.machine.ranks, {})
        for times in (2, 4)
    }
    for text, each in tried.items():
        if each and each.fits and each.host_memory < 0.95 * plan.host_memory:
            verdict = "" if each.fits_host else ", still too much"
            yield f"{text}: {gibibytes(each.host_memory)} of host memory{verdict}"
    yield f"nodes with {gibibytes(plan.host_memory)} of host memory"


def _fits(plan: Plan) -> bool:
    return plan.fits and plan.fits_host


def _more_ranks(plan: Plan) -> Iterator[tuple[str, Plan | None]]:
    """Yield a plan with the fewest doublings of the ranks that fit. It uses context parallelism only if it must."""
    ranks, is_sharded = plan.machine.ranks, plan.recipe.parallel.shards_weights
    while (ranks := 2 * ranks) <= MOST_RANKS:
        text = f"{ranks} devices of this size{'' if is_sharded else ' and --backend fsdp'}"
        tried = _with_ranks(plan, ranks, {} if is_sharded else {"parallel.backend": "fsdp"})
        if tried and not _fits(tried) and (sizes := _context_sizes(tried)):
            text, tried = f"{text} and parallel.context={sizes[-1]}", tried.variant({"parallel.context": sizes[-1]})
        if tried and _fits(tried) and _saves_memory(tried, plan):
            rows = ranks // tried.recipe.parallel.context
            has_idle = rows > (plan.workload.step_rows or rows)
            yield f"{text} (some idle, under train.global_batch={rows})" if has_idle else text, tried
            return


def _larger_changes(plan: Plan) -> Iterator[tuple[str, Plan | None]]:
    """Yield the changes that need other hardware or change the run, each with the plan that it gives."""
    yield from _more_ranks(plan)
    if plan.recipe.parallel.zero_stage and (sizes := _context_sizes(plan)):
        others = {"parallel.zero_stage": None, "parallel.deepspeed_config": None}
        shared = plan.variant(others | {"parallel.backend": "fsdp", "parallel.context": sizes[-1]})
        yield f"--backend fsdp parallel.context={sizes[-1]}", shared
    if plan.recipe.lora:
        yield "model.load_in_4bit=true", plan.variant({"model.load_in_4bit": True})
    else:
        yield "LoRA (lora.r=16)", plan.variant({"lora.r": 16})
    for frozen in method_of(plan.recipe).frozen_models():
        if frozen.companion:
            section = frozen.key.partition(".")[0]
            yield f"no {frozen.companion} ({section}=null)", plan.variant({section: None})
    if half := plan.workload.longest_row // 2:
        shorter = replace(plan.workload, longest_row=half, longest_example=min(half, plan.workload.longest_example))
        yield f"data.seq_len={half}", replace(plan, workload=shorter).variant({})


def _verdict(plan: Plan) -> str:
    if plan.fits and not plan.fits_host:
        return f"{gibibytes(plan.peak_memory)}, but a node then needs {gibibytes(plan.host_memory)} of host memory"
    return gibibytes(plan.peak_memory) + ("" if plan.fits else ", still too much")
