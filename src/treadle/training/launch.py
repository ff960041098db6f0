"""`treadle.train`, which runs the training in this process or starts several local ranks."""

import gc
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any

from treadle.data.sources.in_memory import in_terms_of_rows, write_rows
from treadle.distributed.launchers import launched_ranks
from treadle.distributed.stopping import Outcome, Stopper
from treadle.distributed.supervisor import on_ranks
from treadle.errors import InputError, RetryError
from treadle.recipe import Recipe
from treadle.training.request import Request
from treadle.user_code import FROM_PYTHON, one_or_several, placeholder_for


def train(
    recipe: Recipe,
    *,
    restart: bool = False,
    nproc: int | None = None,
    train_data: Any = None,
    valid_data: Any = None,
    objective: Callable | None = None,
    hooks: Sequence[Callable] | Callable | None = (),
    metrics: Sequence[Callable] | Callable | None = (),
    rewards: Sequence[Callable | str] | Callable | str | None = (),
    method: type | None = None,
    tools: Sequence[Callable | str] | Callable | str | None = (),
    environment: Any = None,
    agent: Callable | None = None,
) -> Outcome:
    """Train until the run ends or pauses, from its newest checkpoint if it has one.

    `restart` moves an old run aside. `nproc` starts that many local ranks; a script that passes it needs the usual
    `if __name__ == "__main__"` guard. docs/extending.md describes the rest:

    - `train_data` and `valid_data` are lists of dicts, `datasets.Dataset`s or DataFrames, and are stored with the run.
    - `objective(logprobs, batch)` returns one loss for each target.
    - Each of `hooks` is called as `hook(run)` after every step.
    - `metrics` are functions to add to `eval.metrics`, and `rewards` to `rl.rewards`.
    - `method` is a subclass of `treadle.methods.Method`.
    - `tools`, `environment` and `agent` are those of `rl`, which docs/agents.md describes.
    """
    code: dict[tuple[str, str], Any] = {}
    for key, functions in {"eval.metrics": metrics, "rl.rewards": rewards, "rl.tools": tools}.items():
        recipe, by_reference = _with_functions(recipe, key, functions)
        code |= by_reference
    single = {"objective": objective, "method": method, "rl.environment": environment, "rl.agent": agent}
    for key, own in single.items():
        recipe, by_reference = _with_code(recipe, key, own)
        code |= by_reference
    with tempfile.TemporaryDirectory() as scratch:
        rows = {}
        for split, passed in (("train", train_data), ("valid", valid_data)):
            if passed is not None:
                if getattr(recipe.data, split):
                    raise InputError(f"{split}_data is passed, and the recipe has data.{split}. Keep one.")
                rows[f"data.{split}"] = write_rows(passed, Path(scratch) / f"{split}_data.jsonl")
        hooks = [hooks] if callable(hooks) else list(hooks or ())
        # Relative paths of pictures would otherwise start in the scratch folder.
        has_other_root = recipe.data.image_root or recipe.data.train or recipe.data.valid
        root = {"data.image_root": Path.cwd()} if rows and not has_other_root else {}
        request = Request(recipe.replace(rows | root), restart, Stopper(recipe.train), rows, hooks, code)
        while True:
            try:
                return on_ranks(partial(_run_rank, request), nproc)
            except RetryError:
                if launched_ranks() > 1:  # only their launcher can start the other ranks again
                    raise
            except InputError as error:
                error.args = (in_terms_of_rows(str(error), scratch),)
                raise
            request = replace(request, restart=False)
            while gc.collect():  # Free the failed attempt's tensors. One pass misses those that a finalizer held.
                pass


def _with_functions(recipe: Recipe, key: str, passed: Any) -> tuple[Recipe, dict]:
    """Add the functions and names that were passed from Python to the list in the recipe's `key`.

    Return the new recipe, in which a placeholder stands for each function, and the functions by (key, placeholder).
    """
    entries = [] if passed is None else one_or_several(passed)
    if any(hasattr(each, "save_pretrained") for each in entries):
        raise InputError(f"{key} takes no loaded model. Name its folder or hub id, or pass a function that calls it.")
    functions = list(filter(callable, entries))
    by_reference = {(key, placeholder_for(each)): each for each in functions}
    if len(by_reference) < len(functions):
        raise InputError(f"Two {key.partition('.')[2]} have one name. Give each a name of its own, with def.")
    if not entries:
        return recipe, {}
    references = [placeholder_for(each) if callable(each) else each for each in entries]
    return recipe.replace({key: list(dict.fromkeys([*_value_of(recipe, key), *references]))}), by_reference


def _with_code(recipe: Recipe, key: str, passed: Any) -> tuple[Recipe, dict[tuple[str, str], Any]]:
    """Set a key that names one piece of code, such as `objective`, to what was passed from Python.

    Return the new recipe, in which a placeholder stands for the code, and the code by (key, placeholder).
    """
    if passed is None:
        return recipe, {}
    if (named := _value_of(recipe, key)) and not named.startswith(FROM_PYTHON):
        raise InputError(f"{key} is passed, and the recipe has {key}={named}. Keep one.")
    if isinstance(passed, str):
        return recipe.replace({key: passed}), {}
    placeholder = placeholder_for(passed)
    return recipe.replace({key: placeholder}), {(key, placeholder): passed}


def _value_of(recipe: Recipe, key: str) -> Any:
    """Return the value of a key for which code is passed. Raise InputError if the recipe lacks its section."""
    section, _, name = key.rpartition(".")
    if section and not getattr(recipe, section):
        raise InputError(f"{name}= is passed, and the recipe has no {section} section. Start from the grpo recipe.")
    return attrgetter(key)(recipe)


def dry_run(recipe: Recipe, *, nproc: int | None = None) -> Outcome:
    """Build and wrap the model on its ranks, and train nothing."""
    return on_ranks(partial(_dry_run_rank, recipe), nproc)


# These import late, so that a process which only supervises never waits for torch.
def _run_rank(request: Request) -> Outcome:
    from treadle.training.run import run_rank

    return run_rank(request)


def _dry_run_rank(recipe: Recipe) -> Outcome:
    from treadle.training.dry_run import dry_run_rank

    return dry_run_rank(recipe)
