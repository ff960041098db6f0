"""`treadle plan`: the size, length and memory of a run, before it starts. No weights are loaded."""

import logging
import math
import re
from typing import Any

import torch

from treadle import hardware
from treadle.backends.deepspeed_config import DeepSpeedFile
from treadle.data.rows import Windows
from treadle.data.sources import is_hub_id, locate
from treadle.data.tokenizer import load_tokenizer
from treadle.errors import InputError
from treadle.metrics import logs
from treadle.planning.auto import Machine, Workload, check_layout, fit
from treadle.planning.inputs import Blueprint, blueprint_of, prepare, with_absolute_model_paths, with_absolute_paths
from treadle.planning.job import Job, settle, ternary_warmup, with_global_batch
from treadle.recipe import Recipe

log = logging.getLogger(__name__)

ROWS_TO_COUNT = 20_000  # of a last, partial epoch; the tokens of more are estimated from these


def plan(recipe: Recipe, *, nproc: int = 1, memory: int | float | str | None = None) -> dict[str, Any]:
    """`memory` is that of one rank's device on another machine, such as "80GiB"; a bare number is GiB."""
    if nproc < 1:
        raise InputError(f"--nproc must be at least 1, not {nproc}.")
    check_layout(recipe, nproc)
    machine = _machine(recipe.train.device, nproc, memory)
    with logs.console():
        recipe = with_absolute_model_paths(recipe, with_weights=False)
        recipe = DeepSpeedFile.read(recipe.parallel.deepspeed_config).apply(recipe, nproc, resuming=False)
        recipe = with_global_batch(recipe, nproc, resuming=False)
        blueprint: Blueprint
        if reason := _why_no_data(recipe):
            log.warning("Planning without the data, as if every row were full: %s", reason)
            blueprint = blueprint_of(recipe)
            length, workload = _length_without_data(blueprint)
        else:
            blueprint = job = settle(prepare(with_absolute_paths(recipe)))
            job.corpus.report()
            length, workload = _length(job), Workload.of(job)
        plan = fit(blueprint.recipe, blueprint, machine, workload)
        return {
            "parameters": plan.footprint.parameters,
            "trainable_parameters": plan.footprint.trainable,
            **length,
            "seq_len": blueprint.seq_len,
            "setup": plan.summary(),
            "memory_bytes_by_part": plan.memory_by_part,
            "peak_memory_bytes": plan.peak_memory,
            "available_memory_bytes": machine.memory,
            "fits": plan.fits,
            "advice": [] if plan.fits else plan.advice(),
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


def _why_no_data(recipe: Recipe) -> str | None:
    data = recipe.data
    if not data.train:
        return "data.train is not set."
    if remote := [source.path for source in (*data.train, *data.valid, *data.test) if is_hub_id(source.path)]:
        return f"{remote[0]} would have to be downloaded."
    try:
        for split in ("train", "valid", "test"):
            locate(getattr(data, split), split)
        if path := recipe.tokenizer.path or recipe.model.path:
            load_tokenizer(path, recipe.model.trust_remote_code)
    except InputError as error:
        return str(error)
    return None


def _length(job: Job) -> dict[str, Any]:
    counts = job.dataset.counts(job.total_rows)
    tokens = 0.0
    for source, ordered, count in zip(job.sources, job.dataset.sources, counts, strict=True):
        if isinstance(source, Windows):
            tokens += count * job.seq_len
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


def _length_without_data(blueprint: Blueprint) -> tuple[dict[str, Any], Workload]:
    recipe = blueprint.recipe
    train, batch = recipe.train, recipe.train.global_batch
    steps = train.steps or (math.ceil(train.rows / batch) if train.rows and batch else None)
    if steps and recipe.ternary:
        ternary_warmup(recipe.ternary, steps)
    length = {"steps": steps, "global_batch": batch, "tokens": None, "epochs": None, "epochs_by_source": None}
    return length, Workload.of_full_rows(blueprint.seq_len, batch, steps * batch if steps and batch else None)
