"""Finding from its source which columns of a row an environment or an agent reads."""

import ast
import inspect
import textwrap
from collections.abc import Callable, Mapping
from typing import Any

from treadle.data.formats.episode_rows import ALL_COLUMNS

CHOOSING_COLUMN = "environment"  # It chooses among several environments.


def of_environment(environment: Any) -> list[str]:
    """Return the columns that `reset` reads, for a class, a function that makes instances, or a dict of either."""
    if isinstance(environment, Mapping):
        return sorted({CHOOSING_COLUMN, *(name for each in environment.values() for name in of_environment(each))})
    if not inspect.isclass(environment) or not inspect.isfunction(reset := getattr(environment, "reset", None)):
        return [ALL_COLUMNS]
    names: set[str] = set()
    for parameter in list(inspect.signature(reset).parameters.values())[1:]:
        if parameter.kind is parameter.VAR_KEYWORD:
            names |= _keys_read(reset, parameter.name)
        elif parameter.kind is not parameter.VAR_POSITIONAL:
            names.add(parameter.name)
    return sorted(names)


def of_agent(agent: Callable) -> list[str]:
    row = next(iter(inspect.signature(agent).parameters), "") if callable(agent) else ""
    return sorted(_keys_read(agent, row))


def _keys_read(function: Callable, variable: str) -> set[str]:
    """Return the keys in each `variable["key"]` and `variable.get("key")`. Any other use of it may read all keys."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, TypeError, SyntaxError):
        return {ALL_COLUMNS}
    keys = {node: ALL_COLUMNS for node in ast.walk(tree) if isinstance(node, ast.Name) and node.id == variable}
    for node in ast.walk(tree):
        match node:
            case (
                ast.Subscript(value=ast.Name() as used, slice=ast.Constant(value=str() as key))
                | ast.Call(
                    func=ast.Attribute(value=ast.Name() as used, attr="get" | "pop"),
                    args=[ast.Constant(value=str() as key), *_],
                )
            ) if used in keys:
                keys[used] = key
    return set(keys.values())
