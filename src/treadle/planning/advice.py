"""What to change in a run that needs too much memory, with the plan's figure for each change."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from treadle.planning.auto import Plan

MOST_RANKS = 4096


def gibibytes(size: float) -> str:
    return f"{size / 2**30:,.2f} GiB"


def advice_text(plan: Plan) -> str:
    return "\n  ".join(["To need less:", *advice(plan)])


def advice(plan: Plan) -> list[str]:
    """First come the changes that leave the run as it is, each on top of those before."""
    lines, best, settings = [], plan, []
    for key, value in (("train.micro_batch", 1), ("train.recompute", True), *_layouts(plan)):
        if (tried := best.variant({key: value})) and _saves(tried, best):
            best = tried
            settings += _words(plan, key, value)
            lines.append(f"{' '.join(settings)}: {_verdict(best)}")
            if best.fits and not plan.fits:
                return lines
    for text, tried in _larger_changes(best):
        if tried and _saves(tried, best):
            lines.append(f"{'that, with ' if settings else ''}{text}: {_verdict(tried)}")
    return lines or ["a smaller model, or a device with more memory"]


def _saves(tried: Plan, plan: Plan) -> bool:
    return tried.peak_memory < 0.95 * plan.peak_memory


def _words(plan: Plan, key: str, value: Any) -> list[str]:
    """What to add to the command line for one change."""
    if key == "parallel.backend":
        return [f"--backend {value}"]
    words, stated = [f"{key}={str(value).lower()}"], plan.asked.stated_keys()
    if key == "train.micro_batch" and plan.asked.train.micro_batch != "auto":  # the global batch may follow from it
        if plan.recipe.train.global_batch and "train.global_batch" not in stated:
            words.append(f"train.global_batch={plan.recipe.train.global_batch}")
        if "train.accumulation" in stated:
            words.append("train.accumulation=null")
    return words


def _layouts(plan: Plan) -> Iterator[tuple[str, Any]]:
    if plan.recipe.parallel.zero_stage:
        yield "parallel.zero_stage", 3
    elif plan.machine.ranks > 1:
        yield "parallel.backend", "fsdp"
    if plan.machine.device == "cuda":
        yield "parallel.offload", True


def _larger_changes(plan: Plan) -> Iterator[tuple[str, Plan | None]]:
    ranks, flag = plan.machine.ranks, "" if plan.recipe.parallel.shards_weights else " and --backend fsdp"
    while (ranks := 2 * ranks) <= MOST_RANKS:
        tried = plan.variant({"parallel.backend": "fsdp"} if flag else {}, replace(plan.machine, ranks=ranks))
        if tried and tried.fits and _saves(tried, plan):
            yield f"{ranks} devices of this size{flag}", tried
            break
    if plan.recipe.lora:
        yield "model.load_in_4bit=true", plan.variant({"model.load_in_4bit": True})
    else:
        yield "LoRA (lora.r=16)", plan.variant({"lora.r": 16})
    if plan.recipe.distill:
        yield "no teacher (distill=null)", plan.variant({"distill": None})
    if half := plan.workload.longest_row // 2:
        shorter = replace(plan.workload, longest_row=half, longest_example=min(half, plan.workload.longest_example))
        yield f"data.seq_len={half}", replace(plan, workload=shorter).variant({})


def _verdict(plan: Plan) -> str:
    return gibibytes(plan.peak_memory) + ("" if plan.fits else ", still too much")
