"""The built-in training methods, and the public names with which users write their own."""

from collections.abc import Callable
from typing import Any

from treadle.errors import InputError
from treadle.evaluation.held_out import as_units
from treadle.methods.classification import Classification
from treadle.methods.context.rollouts import example
from treadle.methods.distillation.method import DistillationMethod
from treadle.methods.method import Method, Running
from treadle.methods.preference.method import PreferenceTuning
from treadle.methods.reward import RewardModelling
from treadle.methods.rl.method import ReinforcementLearning
from treadle.methods.supervised import Supervised
from treadle.recipe import Recipe
from treadle.types import RolloutSettings, StepBatches, Traits

__all__ = ["Method", "RolloutSettings", "Running", "StepBatches", "Traits", "as_units", "example"]

_BY_SECTION = {
    "rl": ReinforcementLearning,
    "preference": PreferenceTuning,
    "distill": DistillationMethod,
    "reward": RewardModelling,
    "classify": Classification,
}


def method_of(recipe: Recipe) -> Method:
    """Return the recipe's method. A user's own method counts as supervised until a training command has loaded it."""
    built_in = next((method for section, method in _BY_SECTION.items() if getattr(recipe, section)), Supervised)
    return (recipe._method_class or built_in)(recipe)


def resolve_method(recipe: Recipe) -> Recipe:
    """Return the recipe with its method's defaults filled in. Raise `InputError` for keys that can't work with it."""
    if recipe.method and not recipe._method_class:
        raise InputError(
            f"method={recipe.method} is your own code, which only a training command runs. "
            "To see the run's plan, train with train.stop_at=1."
        )
    method = method_of(recipe)
    if recipe.train.fp8 and (method.traits.sampling or not method.traits.dropout):
        raise InputError(
            "float8's noise would make the model differ from its reference or samples. Use train.fp8=false."
        )
    kind, data = method.examples(), recipe.data
    if not kind.packs and not kind.is_scored and (data.pack is True or data.loss_on == "all"):
        raise InputError(f"A row is one {kind.unit}, and only replies are learnt. Remove data.pack and data.loss_on.")
    if recipe.eval.temperature and not method.traits.sampling:
        raise InputError("eval.temperature is for methods that sample, such as RL. Remove it.")
    return recipe.replace(method.resolve())


def with_own_method(recipe: Recipe, find: Callable[[str, str], Any]) -> Recipe:
    """Return the recipe with the user's class attached, if its `method` key names one. `find` runs the user's file."""
    if recipe.method:
        if not (isinstance(found := find(recipe.method, "method"), type) and issubclass(found, Method)):
            raise InputError(f"method={recipe.method} must be a class that derives from treadle.methods.Method.")
        recipe = recipe.replace({})
        recipe._method_class = found
    return recipe
