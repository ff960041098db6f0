"""`treadle plan`, which estimates a run's size, length, memory and time before it starts. No weights are loaded."""

import logging
import math
import re
from dataclasses import asdict, replace
from typing import Any

import torch

from treadle import hardware
from treadle.data.chat.tokenizer import load_tokenizer
from treadle.data.sources.locating import Sources, is_hub_id, locate_all
from treadle.distributed.process import restoring_process
from treadle.errors import InputError
from treadle.methods.context.job import OWN_TEXT, Job, ternary_warmup
from treadle.metrics import logs
from treadle.metrics.gauges import GPU_PEAK_FLOPS, peak_flops
from treadle.model.loading.adapter_files import adapter_base
from treadle.model.loading.locating import model_folder
from treadle.planning import cluster
from treadle.planning.advice import OWN_TEXT_ADVICE, RANKS_ON_A_NODE, advice, calibration_advice
from treadle.planning.auto import Machine, Plan
from treadle.planning.inputs.ternary import has_training_text, with_default_validation
from treadle.planning.layout import check_layout, warn_of_idle_ranks
from treadle.planning.memory.calibration import calibration_flops
from treadle.planning.resolve import resolve
from treadle.recipe import Recipe

log = logging.getLogger(__name__)

ROWS_TO_COUNT = 20_000  # The tokens of a last, partial epoch are estimated from at most this many rows.
SHARE_OF_PEAK = 0.4
LINK_GB_PER_S = {"node": 200, "nodes": 25, "cpu": 2}  # NVLink, 200 Gb/s InfiniBand for each GPU, and gloo
LEAST_HOST_BYTES = 64 << 30  # Another machine with a GPU is assumed to have at least this much host memory.

Size = int | float | str


def plan(
    recipe: Recipe,
    *,
    nproc: int = 1,
    memory: Size | None = None,
    nodes: int | None = None,
    host_memory: Size | None = None,
    peak_tflops: float | None = None,
    share_of_peak: float = SHARE_OF_PEAK,
    link_gb_per_s: float | None = None,
) -> dict[str, Any]:
    """Return the run's size, length, memory and time, with advice if it does not fit.

    To plan for another machine, give `memory` for one rank's device, such as "80GiB", and `host_memory` for a node. A
    bare number is in GiB. The time is estimated from `peak_tflops`, `share_of_peak` and `link_gb_per_s`, whose defaults
    are in docs/running.md.
    """
    _check_counts(nproc, nodes)
    _check_speeds(peak_tflops, share_of_peak, link_gb_per_s)
    recipe = with_default_validation(recipe)
    check_layout(recipe, nproc)
    with restoring_process(), logs.console():
        machine = _with_hosts(_machine(recipe.train.device, nproc, memory), memory is None, nodes, host_memory)
        plan = replace(resolve(recipe, _sources_at_hand(recipe), machine, with_weights=False), is_shown=True)
        if plan.job:
            plan.job.report_data()
        warn_of_idle_ranks(plan.recipe, nproc, plan.workload.step_rows)
        length = _length(plan.job) if plan.job else _length_without_data(plan)
        speeds = _speeds(plan, memory is None, peak_tflops, share_of_peak, link_gb_per_s)
        tokens, fits = (plan.workload.total_rows or 0) * plan.workload.mean_row, plan.fits and plan.fits_host
        return {
            "parameters": plan.footprint.parameters,
            "trainable_parameters": plan.footprint.trainable,
            **length,
            "seq_len": plan.models.seq_len,
            "row": plan.job.row_description if plan.job else f"up to {plan.models.seq_len:,} tokens",
            "sizing": _sizing(plan) if plan.recipe.train.flops else None,
            "setup": plan.summary(),
            "memory_bytes_by_part": plan.memory_by_part,
            "peak_memory_bytes": plan.peak_memory,
            "sampling": _sampling(plan),
            "available_memory_bytes": machine.memory,
            "nodes": machine.nodes,
            "host_memory_bytes": plan.host_memory,
            "available_host_memory_bytes": machine.host_memory,
            "host_memory_is_assumed": memory is not None and host_memory is None,
            "checkpoint_bytes": cluster.checkpoint_bytes(plan),
            "seconds": cluster.seconds(plan, speeds, length["steps"], tokens) if length["steps"] and tokens else None,
            "speeds": asdict(speeds),
            "calibration": _calibration(plan) if plan.calibration_tokens else None,
            "own_text_tokens": plan.job.own_tokens if plan.job else None,
            "fits": fits and plan.calibration_fits and plan.own_text_fits,
            "advice": ([] if fits else advice(plan))
            + ([] if plan.calibration_fits else [calibration_advice(plan)])
            + ([] if plan.own_text_fits else [OWN_TEXT_ADVICE]),
        }


def _check_counts(nproc: int, nodes: int | None) -> None:
    if nproc < 1:
        raise InputError(f"--nproc must be at least 1, not {nproc}.")
    if nodes is not None and (nodes < 1 or nproc % nodes):
        raise InputError(f"--nodes {nodes} must divide --nproc {nproc}, which counts the ranks of all nodes.")


def _check_speeds(tflops: float | None, share: float, link: float | None) -> None:
    if not 0 < share <= 1 or not all(each is None or 0 < each < math.inf for each in (tflops, link)):
        raise InputError(
            "--share-of-peak must be above 0 and at most 1, and --peak-tflops and --link-gb-per-s above 0."
        )


def _sizing(plan: Plan) -> dict[str, Any]:
    """Return what `model.preset=auto` has chosen, beside the length and the batch."""
    recipe, model = plan.recipe, plan.footprint
    shape = {"width": model.hidden, "depth": model.layers, "vocabulary": model.vocabulary}
    shape["induction_head"] = recipe.model.induction_head
    return {"flops": recipe.train.flops, **shape, "lr": recipe.optim.lr, "weight_decay": recipe.optim.weight_decay}


def _sampling(plan: Plan) -> dict[str, int] | None:
    if not (needed := plan.sampling_memory):
        return None
    return {
        "replies_at_once": needed.size.replies,
        "longest_sequence": needed.size.longest,
        "cache_bytes": needed.cache,
        "weights_bytes": needed.weights,
        "total_bytes": needed.total,
        "is_resident": plan.keeps_cache,
    }


def _calibration(plan: Plan) -> dict[str, float]:
    return {
        "tokens": plan.calibration_tokens,
        "flops": calibration_flops(plan.footprint, plan.calibration_tokens),
        "peak_memory_bytes": plan.calibration_memory.device,
        "host_memory_bytes": plan.calibration_memory.host,
    }


def _machine(device_name: str, ranks: int, memory: Size | None) -> Machine:
    if memory is None:
        try:
            device = hardware.choose_device(device_name)
        except InputError:
            raise InputError(f"There is no {device_name} device here. To plan for one, add --memory 80GiB.") from None
        return Machine(device.type, hardware.memory_bytes(device, ranks), ranks, *Machine.abilities(device))
    size = _bytes(memory, "--memory")
    device = hardware.choose_device(device_name) if device_name == "auto" else torch.device(device_name)
    if device.type == "cuda":
        return Machine("cuda", size, ranks, has_bf16=True, can_compile=True)
    return Machine(device.type, size, ranks, *Machine.abilities(device))


def _with_hosts(machine: Machine, is_here: bool, nodes: int | None, host_memory: Size | None) -> Machine:
    """Return the machine with its number of nodes and their host memory, assuming usual values where none are given."""
    on_gpus = machine.device == "cuda"
    nodes = nodes or (math.ceil(machine.ranks / RANKS_ON_A_NODE) if on_gpus else 1)
    local_ranks = math.ceil(machine.ranks / nodes)
    if host_memory is not None:
        size = _bytes(host_memory, "--host-memory")
    elif is_here:
        size = hardware.total_host_memory()
    else:
        size = max(LEAST_HOST_BYTES, 2 * local_ranks * machine.memory) if on_gpus else local_ranks * machine.memory
    memory = size // local_ranks if is_here and machine.device == "cpu" else machine.memory
    return replace(machine, memory=memory, nodes=nodes, host_memory=size)


def _speeds(plan: Plan, is_here: bool, tflops: float | None, share: float, link: float | None) -> cluster.Speeds:
    machine, peak = plan.machine, (tflops or 0) * 1e12
    if not peak and machine.device == "cuda" and not is_here:
        peak = GPU_PEAK_FLOPS["H100"]
    elif not peak:
        device = hardware.choose_device(machine.device if is_here else "cpu")
        peak = peak_flops(device, plan.dtype) / (machine.ranks / machine.nodes if device.type == "cpu" else 1)
    usual = LINK_GB_PER_S["cpu" if machine.device != "cuda" else "nodes" if machine.nodes > 1 else "node"]
    return cluster.Speeds(peak, share, (link or usual) * 1e9)


def _bytes(size: Size, flag: str) -> int:
    found = re.fullmatch(r"(\d+(?:\.\d+)?)\s*(?:([mgt])(i?b?))?", str(size).strip().lower())
    if not found or not float(found[1]):
        raise InputError(f"{flag} {size}: expected a size such as 80GiB, 24GB or 512MiB.")
    if not found[2] and float(found[1]) >= 1 << 20:
        return int(float(found[1]))  # so large a bare number can only be bytes
    # GB too means 2**30, as it does on the box of every GPU.
    return int(float(found[1]) * 1024 ** {"m": 2, "g": 3, "t": 4}[found[2] or "g"])


def _sources_at_hand(recipe: Recipe) -> Sources | None:
    """Return the data's sources, or None with a warning if the data or the tokenizer is not available locally."""
    data = recipe.data
    try:
        if not has_training_text(recipe):
            raise InputError("data.train is not set.")
        if remote := [source.path for source in (*data.train, *data.valid, *data.test) if is_hub_id(source.path)]:
            raise InputError(f"{remote[0]} would have to be downloaded.")
        sources = locate_all(data)
        path = recipe.tokenizer.path or (recipe.model.path and model_folder(recipe.model.path))
        if path and not adapter_base(path):
            load_tokenizer(path, recipe.model.trust_remote_code)
    except InputError as error:
        log.warning("Planning without the data, as if every row were full: %s", error)
        return None
    return sources


def _length(job: Job) -> dict[str, Any]:
    """Return the run's length in steps, tokens and epochs."""
    counts = job.dataset.counts(job.total_rows)
    streams = {OWN_TEXT, *(part.compiled.source.name for part in job.corpus.parts["train"] if part.is_stream)}
    tokens = 0.0
    source: Any
    for source, ordered, count in zip(job.sources, job.dataset.sources, counts, strict=True):
        if rollouts := job.traits.sampling:  # the most that can be sampled
            tokens += count * rollouts.group_size * min(job.traits.added_tokens, job.corpus.lengths.example)
            continue
        if source.source in streams:
            tokens += count * source.longest
            continue
        epochs, rest = divmod(count, len(source))
        counted = [len(ordered.row(count - rest + index).input_ids) for index in range(min(rest, ROWS_TO_COUNT))]
        tokens += epochs * source.epoch_tokens + rest * sum(counted) / max(1, len(counted))
    return {
        "steps": job.steps,
        "global_batch": job.global_batch,
        "tokens": round(tokens),
        "epochs": job.total_rows / job.epoch_rows,
        "epochs_by_source": {rows.source: count / len(rows) for rows, count in zip(job.sources, counts, strict=True)},
    }


def _length_without_data(plan: Plan) -> dict[str, Any]:
    recipe, train, batch = plan.recipe, plan.recipe.train, plan.recipe.train.global_batch
    steps = train.steps or (math.ceil(train.rows / batch) if train.rows and batch else None)
    if steps and recipe.ternary:
        ternary_warmup(recipe.ternary, steps)
    tokens = steps * batch * plan.models.seq_len if steps and batch and train.flops else None
    return {"steps": steps, "global_batch": batch, "tokens": tokens, "epochs": None, "epochs_by_source": None}
