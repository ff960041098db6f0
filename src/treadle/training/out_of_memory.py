"""A first step that runs out of memory is tried again with less, which changes no update.

The ranks start afresh, as the others may be stuck in a collective. What was learnt is kept in the run's folder, so it
holds whoever starts them again, after every pause, and with `--restart`.
"""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from treadle.distributed.stopping import Stopper
from treadle.errors import InputError, RetryError, TreadleError, is_out_of_memory
from treadle.files import write_text, writing
from treadle.planning.auto import Plan
from treadle.types import Progress

log = logging.getLogger(__name__)

FILE = "out-of-memory.json"
FORMAT_VERSION = 1


def after_retries(plan: Plan, output: Path) -> Plan:
    """The first setup, from `plan` down, that has not run out of memory in this run on a device of this size."""
    failed, first = _failed_setups(output), plan
    while _setup(plan) in failed and (smaller := plan.smaller()):
        plan = smaller
    if plan is not first:
        log.warning(
            "A first step ran out of memory, so the run goes on with %s. That changes no update. "
            "To try the larger setting again, delete %s.",
            *(plan.memory_settings(), output / FILE),
        )
    return plan


@contextmanager
def retrying(plan: Plan, output: Path, progress: Progress, stopper: Stopper) -> Iterator[None]:
    first_step = progress.step
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error) or progress.step > first_step:
            raise
        if not (smaller := plan.smaller()):
            (output / FILE).unlink(missing_ok=True)  # size was not the cause, and the next launch may have more room
            raise
        content = {"format_version": FORMAT_VERSION, "setups": sorted({*_failed_setups(output), _setup(plan)})}
        with writing(output):
            write_text(output / FILE, json.dumps(content, indent=2))
        kind = TreadleError if stopper.is_signalled else RetryError  # a run that was told to stop must not start again
        raise kind(
            f"The first step ran out of memory. The same command goes on with {smaller.memory_settings()}."
        ) from None


def _setup(plan: Plan) -> str:
    size = f"{plan.footprint.trainable} of {plan.footprint.parameters} parameters; rows of {plan.workload.longest_row}"
    return f"{plan.summary()}; {size}; {plan.machine.memory} bytes"


def _failed_setups(output: Path) -> list[str]:
    if not (output / FILE).exists():
        return []
    try:
        content = json.loads((output / FILE).read_bytes())
        if content["format_version"] != FORMAT_VERSION:
            raise InputError(f"{output / FILE} was written by a newer treadle. Upgrade treadle, or delete it.")
        return list(map(str, content["setups"]))
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{output / FILE} is damaged. Delete it.") from None
