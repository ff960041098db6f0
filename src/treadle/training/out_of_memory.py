"""Retrying a first step that runs out of memory, with settings that need less but give the same updates.

All ranks start afresh, as the others may be stuck in a collective. The setups that failed are recorded in the run's
folder, so they are avoided whoever starts the ranks again, after every pause, and with `--restart`.
"""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager

from treadle.checkpoint.run_folder import RunFolder
from treadle.errors import InputError, RetryError, TreadleError, is_out_of_memory
from treadle.files import write_text, writing
from treadle.methods.context.run_context import RunContext
from treadle.planning.auto import Plan

log = logging.getLogger(__name__)

FORMAT_VERSION = 1


def after_retries(plan: Plan, folder: RunFolder) -> Plan:
    """Return `plan`, or the first smaller one that has not run out of memory in this run on a device of this size."""
    failed, first = _failed_setups(folder), plan
    while _setup_name(plan) in failed and (smaller := plan.smaller()):
        plan = smaller
    if plan is not first:
        log.warning(
            "A first step ran out of memory, so the run goes on with %s. That changes no update. "
            "To try the larger setting again, delete %s.",
            *(_changed_settings(first, plan), folder.out_of_memory),
        )
    return plan


@contextmanager
def retrying(plan: Plan, run: RunContext) -> Iterator[None]:
    """Catch an out-of-memory error in this launch's first step, record the setup, and ask for a retry with less."""
    folder, first_step = run.folder, run.progress.step
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error) or run.progress.step > first_step:
            raise
        if not (smaller := plan.smaller()):
            folder.out_of_memory.unlink(missing_ok=True)  # size was not the cause, and the next launch may have room
            raise
        content = {"format_version": FORMAT_VERSION, "setups": sorted({*_failed_setups(folder), _setup_name(plan)})}
        with writing(folder.path):
            write_text(folder.out_of_memory, json.dumps(content, indent=2))
        # A run that was told to stop must not start again.
        kind = TreadleError if run.stopper.is_signalled else RetryError
        raise kind(
            f"The first step ran out of memory. The same command goes on with {_changed_settings(plan, smaller)}."
        ) from None


def _changed_settings(before: Plan, after: Plan) -> str:
    has_lost_graphs = before.recipe.train.cuda_graphs != after.recipe.train.cuda_graphs
    losses = "; no CUDA graphs" * has_lost_graphs + "; KV cache freed" * (before.keeps_cache != after.keeps_cache)
    return after.memory_settings() + losses


def _setup_name(plan: Plan) -> str:
    """Return the text that identifies a plan in the record of failed setups."""
    size = f"{plan.footprint.trainable} of {plan.footprint.parameters} parameters; rows of {plan.workload.longest_row}"
    return f"{plan.summary()}; {size}; {plan.machine.memory} bytes"


def _failed_setups(folder: RunFolder) -> list[str]:
    if not folder.out_of_memory.exists():
        return []
    try:
        content = json.loads(folder.out_of_memory.read_bytes())
        if content["format_version"] != FORMAT_VERSION:
            raise InputError(f"{folder.out_of_memory} was written by a newer treadle. Upgrade treadle, or delete it.")
        return list(map(str, content["setups"]))
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{folder.out_of_memory} is damaged. Delete it.") from None
