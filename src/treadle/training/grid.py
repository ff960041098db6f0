"""`treadle sweep`: a run for each point of a grid, and their ranking."""

import json
import logging
import math
import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

from treadle.checkpoint.metadata import ModelMetadata
from treadle.checkpoint.run_folder import RunFolder
from treadle.distributed.supervisor import is_first_rank
from treadle.errors import InputError, TreadleError, first_line
from treadle.files import digest
from treadle.metrics import logs
from treadle.metrics.records import Line, badness, read_lines
from treadle.recipe import Recipe
from treadle.recipe.parsing import Overrides, leaves, merged, parse_overrides
from treadle.recipe.schema import Eval
from treadle.report import write_report
from treadle.training.launch import train

log = logging.getLogger(__name__)

MOST_RUNS = 1000
LONGEST_NAME = 100
CHANGE_THE_ROWS = (
    "data.valid",
    "data.split",
    "data.min_valid",
    "eval.batches",
    "eval.metric_rows",
    "rl.rewards",
    "rl.weights",
    "rl.temperature",
    "rl.max_tokens",
)
CHANGE_THE_LOSS = ("model.path", "tokenizer", "objective", "preference", "data.loss_on", "data.seq_len")


@dataclass(frozen=True)
class Trial:
    settings: dict[str, Any]  # of the keys that are swept
    output: Path
    state: str = "not started"  # or finished, paused, or failed with the reason
    best: Line | None = None  # the valid line of its `best/`


@dataclass(frozen=True)
class Ranking:
    by: str  # `eval.best`
    trials: list[Trial]  # the best first
    report: Path | None
    exit_code: int = 0


def sweep(
    recipe: str | os.PathLike[str],
    over: Overrides,
    overrides: Overrides | None = None,
    *,
    nproc: int | None = None,
    restart: bool = False,
) -> Ranking:
    """Train `recipe`, a file or a bundled name, with each combination of the values that `over` lists by key. The runs
    are folders within `output`. The same call again resumes."""
    axes, common = _axes(over), dict(leaves(parse_overrides(overrides or ())))
    if both := [key for key in axes if key in common]:
        raise InputError(f"{both[0]} is both swept and set. Keep one.")
    points = [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]
    first = Recipe.load(recipe, merged(common, points[0]))
    common |= _held_equal(first, axes)
    folder = Path(first.output if "output" in first.stated_keys() else f"{first.output}-sweep").absolute()
    if RunFolder(folder).is_run:
        raise InputError(f"{folder} is one run's folder, and a sweep makes several within its output. Set another.")
    trials = [Trial(point, folder / _name(point)) for point in points]
    # All are read first, so that a bad value is not found hours in.
    recipes = [Recipe.load(recipe, merged(common, trial.settings) | _places(first, trial)) for trial in trials]
    if not all(each.data.valid or each.data.split[1] for each in recipes):
        raise InputError("A sweep ranks runs by validation. Set data.valid, or give data.split a second share.")
    speaking = {"speak": is_first_rank(), "info_on_stdout": True}
    exit_code, by = 0, first.eval.best
    for number, (trial, own) in enumerate(zip(trials, recipes, strict=True)):
        with logs.console(**speaking):
            log.info("\nRun %d of %d: %s", number + 1, len(trials), trial.output.name)
        try:
            outcome = train(own, restart=restart, nproc=nproc)
        except TreadleError as error:  # a rate that diverges, or a batch that does not fit, is a result too
            if isinstance(error, InputError):
                if not number:  # most likely of every run
                    raise
                exit_code = error.exit_code
            with logs.console(**speaking):
                log.warning("This run failed, and the sweep goes on: %s", error)
            trials[number] = replace(trial, state=f"failed: {first_line(error)}")
            continue
        trials[number] = replace(trial, state="finished" if outcome.finished else "paused")
        if outcome.paused_by.startswith("SIG"):
            exit_code = outcome.exit_code
            break
    trials = sorted(
        (replace(trial, best=_best_line(trial.output, by)) for trial in trials),
        key=lambda trial: (badness(trial.best, by), trial.best["loss"]) if trial.best else (math.inf, math.inf),
    )
    with logs.console(**speaking):
        unfair = (
            *CHANGE_THE_ROWS,
            *(() if first.data.valid else ["data.train"]),
            *(CHANGE_THE_LOSS if by == "loss" else ()),
        )
        if changed := [key for key in axes if key.startswith(unfair)]:
            log.warning("%s changes what validation measures, so the ranking may mislead.", changed[0])
        report = _report(trials, folder) if is_first_rank() else None
    return Ranking(by, trials, report, exit_code or int(all(trial.state.startswith("failed") for trial in trials)))


def _axes(over: Overrides) -> dict[str, Sequence]:
    pairs = (
        over.items() if isinstance(over, Mapping) else [each.popitem() for each in (parse_overrides([t]) for t in over)]
    )
    axes: dict[str, Sequence] = {}
    for key, values in pairs:
        if not isinstance(values, list | tuple) or not values:
            raise InputError(f"--over {key} needs a list of values, as in --over 'optim.lr=[1e-4,1e-3]'.")
        if key in axes or len(set(map(_text, values))) < len(values):
            raise InputError(f"--over names {key}, or one of its values, twice. Keep one.")
        if key in ("output", "eval.best", "log.dir", "log.name"):
            raise InputError(f"{key} can't be swept. Set it once, as {key}=VALUE.")
        axes[key] = values
    if not axes:
        raise InputError("Name a key to sweep, as in --over 'optim.lr=[1e-4,1e-3]'.")
    if (size := math.prod(map(len, axes.values()))) > MOST_RUNS:
        raise InputError(f"The grid has {size:,} runs, and the limit is {MOST_RUNS:,}. Sweep fewer values.")
    return axes


def _text(value: Any) -> str:
    return json.dumps(value, default=str, ensure_ascii=False)


def _name(point: dict[str, Any]) -> str:
    """It depends on the point alone, so a grid can grow or be listed in another order."""
    exact = "_".join(f"{key}-{_text(value).strip(chr(34))}" for key, value in sorted(point.items()))
    plain = re.sub(r"[^a-z0-9._-]+", "-", exact.lower())[:LONGEST_NAME].rstrip("-.")
    return plain if plain == exact else f"{plain}_{digest(point)[:8]}"


def _held_equal(first: Recipe, axes: Collection[str]) -> dict[str, Any]:
    """What the swept keys would otherwise change unseen: the rows that are scored, and LoRA's rate."""
    held: dict[str, Any] = {}
    if first.eval.batches == "auto" and any(key.startswith(("train", "data")) for key in axes):
        held["eval.batches"] = Eval().batches
    has_derived_rate = first.lora and first.lora.lr_by_width and not first.sets("optim.lr") and "lora" not in axes
    if has_derived_rate and {"lora.alpha", "lora.rslora", "lora.train_also", "optim.name"}.intersection(axes):
        held["lora.lr_by_width"] = True
    return {key: value for key, value in held.items() if key not in axes}


def _places(recipe: Recipe, trial: Trial) -> dict[str, Any]:
    places: dict[str, Any] = {"output": str(trial.output)}
    places |= {"log.dir": str(Path(recipe.log.dir) / trial.output.name)} if recipe.log.dir else {}
    return places | ({"log.name": f"{recipe.log.name}/{trial.output.name}"} if recipe.log.name else {})


def _best_line(output: Path, by: str) -> Line | None:
    """That of `best/`, if it has the score."""
    run = RunFolder(output)
    step = ModelMetadata.read(run.best).step
    lines = [line for line in read_lines(run.metrics) if (line["split"], line["step"]) == ("valid", step)]
    return lines[-1] if lines and lines[-1].get(by) is not None else None


def _report(trials: list[Trial], folder: Path) -> Path | None:
    begun = [trial.output for trial in trials if RunFolder(trial.output).metrics.exists()]
    try:
        return write_report(begun, RunFolder(folder).comparison) if begun else None
    except TreadleError as error:
        log.warning("No report could be written: %s", error)
        return None
