"""The recipe: everything that decides a run."""

from treadle.recipe.schema import Recipe

__all__ = ["Recipe"]
