"""`treadle plan`: the size, length and memory of a run, before it starts. No weights are loaded."""

import logging
import math
import re
from typing import Any

import torch

from treadle import hardware
from treadle.data.rows import Windows
from treadle.data.sources import Sources, is_hub_id, locate_all
from treadle.data.tokenizer import load_tokenizer
from treadle.distributed.process import restoring_process
from treadle.errors import InputError
from treadle.metrics import logs
from treadle.model.adapter_files import adapter_base
from treadle.planning.advice import advice
from treadle.planning.auto import Machine, check_layout
from treadle.planning.inputs import model_folder
from treadle.planning.job import Job, ternary_warmup
from treadle.planning.resolve import resolve
from treadle.recipe import Recipe

log = logging.getLogger(__name__)

ROWS_TO_COUNT = 20_000  # of a last, partial epoch; the tokens of more are estimated from these


def plan(recipe: Recipe, *, nproc: int = 1, memory: int | float | str | None = None) -> dict[str, Any]:
    """`memory` is that of one rank's device on another machine, such as "80GiB"; a bare number is GiB."""
    if nproc < 1:
        raise InputError(f"--nproc must be at least 1, not {nproc}.")
    check_layout(recipe, nproc)
    with restoring_process(), logs.console():
        machine = _machine(recipe.train.device, nproc, memory)
        plan = resolve(recipe, _sources_at_hand(recipe), machine, with_weights=False)
        if plan.job:
            plan.job.corpus.report()
        return {
            "parameters": plan.footprint.parameters,
            "trainable_parameters": plan.footprint.trainable,
            **(_length(plan.job) if plan.job else _length_without_data(plan.recipe)),
            "seq_len": plan.models.seq_len,
            "setup": plan.summary(),
            "memory_bytes_by_part": plan.memory_by_part,
            "peak_memory_bytes": plan.peak_memory,
            "available_memory_bytes": machine.memory,
            "fits": plan.fits,
            "advice": [] if plan.fits else advice(plan),
        }


def _machine(device_name: str, ranks: int, memory: int | float | str | None) -> Machine:
    if memory is None:
        try:
            device = hardware.choose_device(device_name)
        except InputError:
            raise InputError(f"There is no {device_name} device here. To plan for one, add --memory 80GiB.") from None
        return Machine(device.type, hardware.memory_bytes(device, ranks), ranks, *Machine.abilities(device))
    found = re.fullmatch(r"(\d+(?:\.\d+)?)\s*(?:([mgt])(i?b?))?", str(memory).strip().lower())
    if not found or not float(found[1]):
        raise InputError(f"--memory {memory}: expected a size such as 80GiB, 24GB or 512MiB.")
    # GB too means 2**30, as it does on the box of every GPU.
    size = int(float(found[1]) * 1024 ** {"m": 2, "g": 3, "t": 4}[found[2] or "g"])
    if not found[2] and float(found[1]) >= 1 << 20:
        size = int(float(found[1]))  # so large a bare number can only be bytes
    device = hardware.choose_device(device_name) if device_name == "auto" else torch.device(device_name)
    if device.type == "cuda":
        return Machine("cuda", size, ranks, has_bf16=True, can_compile=True)
    return Machine(device.type, size, ranks, *Machine.abilities(device))


def _sources_at_hand(recipe: Recipe) -> Sources | None:
    data = recipe.data
    try:
        if not data.train:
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
    counts = job.dataset.counts(job.total_rows)
    tokens = 0.0
    for source, ordered, count in zip(job.sources, job.dataset.sources, counts, strict=True):
        if rollouts := job.recipe.rollouts:  # the most that can be sampled
            tokens += count * rollouts.group_size * min(rollouts.max_tokens, job.models.seq_len)
            continue
        if isinstance(source, Windows):
            tokens += count * job.models.seq_len
            continue
        epochs, rest = divmod(count, len(source))
        counted = [len(ordered.row(count - rest + index).input_ids) for index in range(min(rest, ROWS_TO_COUNT))]
        tokens += epochs * source.epoch_tokens + rest * sum(counted) / max(1, len(counted))
    return {
        "steps": job.steps,
        "global_batch": job.global_batch,
        "tokens": round(tokens),
        "epochs": job.total_rows / len(job.dataset),
        "epochs_by_source": {rows.source: count / len(rows) for rows, count in zip(job.sources, counts, strict=True)},
    }


def _length_without_data(recipe: Recipe) -> dict[str, Any]:
    train, batch = recipe.train, recipe.train.global_batch
    steps = train.steps or (math.ceil(train.rows / batch) if train.rows and batch else None)
    if steps and recipe.ternary:
        ternary_warmup(recipe.ternary, steps)
    return {"steps": steps, "global_batch": batch, "tokens": None, "epochs": None, "epochs_by_source": None}
