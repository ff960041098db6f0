"""Reading new rows by the same fields as those that a classifier was trained on, unless the user names others."""

import logging
from collections.abc import Collection, Mapping
from typing import Any

from treadle.data.sources.fields import field_name
from treadle.data.sources.locating import Located
from treadle.data.sources.readers import records
from treadle.recipe import Recipe
from treadle.recipe.schema import Data

log = logging.getLogger(__name__)


def fields_read(data: Data) -> dict[str, Any]:
    """Return what a model's metadata keeps of how its training sources were read."""
    return {"columns": [dict(each.columns) for each in data.train if each.columns], "ignored": list(data.ignore_fields)}


def with_trained_ignores(recipe: Recipe, head: Mapping[str, Any] | None) -> Recipe:
    """Return a command's settings with the fields ignored that training ignored."""
    is_stated = recipe.sets("data.ignore_fields")
    return recipe if is_stated or not head else recipe.replace({"data.ignore_fields": head["ignored"]})


def with_trained_columns(source: Located, head: Mapping[str, Any] | None) -> Located:
    """Return the source with the `columns` of training, if it has none of its own and its rows have those fields."""
    for columns in head["columns"] if head and not source.columns and source.container != "text" else ():
        if found := _found_in(source, columns):
            log.info("Reading %s as in training: %s.", source, ", ".join(map(" from ".join, found.items())))
            return source.with_columns(found)
    return source


def _found_in(source: Located, columns: Mapping[str, str]) -> dict[str, str]:
    """Return the `columns` that the source's first row has, or none if it lacks any of them but the label."""

    def found(stored: Collection[str]) -> dict[str, str]:
        names = set(map(field_name, stored))
        present = {
            name: path
            for name, path in columns.items()
            if {field_name(path), field_name(path).partition(".")[0]} & names
        }
        return present if all(name in present or field_name(name) == "label" for name in columns) else {}

    first = next(records(source.files[0], lambda names: bool(found(names)), checks_quotes=False), None)
    return found(first.fields) if first else {}
