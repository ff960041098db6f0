"""Making the runs of a sweep comparable: they are scored on the same held-out rows, and ranked by one metric.

Throughout this module, `axes` are the recipe keys that the sweep varies.
"""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from treadle.recipe import Recipe
from treadle.recipe.episodes import EPISODE_KEYS
from treadle.recipe.schema import LARGEST_DERIVED_BATCH, USUAL_EVAL_BATCHES
from treadle.user_code import judge_file, score_name

CHANGE_THE_TOKENS = ("model.path", "model.preset", "tokenizer")
CHANGE_THE_SIZING = ("model", "data", "train.flops")  # Under `model.preset=auto`, the vocabulary and rows follow these.
TEMPERATURES = ("rl.temperature", "distill.temperature")
CHANGE_EVERY_MEASURE = ("method", "eval.metric_rows", "eval.temperature")
CHANGE_THE_REWARD = ("rl.rewards", "rl.weights", "rl.max_tokens", *EPISODE_KEYS)
CHANGE_THE_ACCURACY = ("preference.loss", "preference.reference")


class Measure(NamedTuple):
    """The validation metric by which a sweep ranks its runs."""

    key: str
    incomparable_key: str | None = None  # a swept key that makes the runs impossible to compare, if there is one


def common_keys(recipes: Sequence[Recipe], axes: Collection[str]) -> dict[str, Any]:
    """Return the keys to set in every run of a sweep, so that the swept keys don't change what the runs are scored
    on."""
    first, shared = recipes[0], dict[str, Any]()
    if first.eval.batches and not first.eval.rows and not _swept(axes, ("eval.batches", "eval.rows")):
        # A fixed number of rows would cover different text.
        if _swept(axes, ("data.seq_len",)) or _changes_the_tokens(first, axes):
            shared["eval.batches"] = None
        elif _swept(axes, ("train", "data")):
            batch = max(each.train.global_batch or LARGEST_DERIVED_BATCH for each in recipes)
            shared["eval.rows"] = batch * (USUAL_EVAL_BATCHES if first.eval.batches == "auto" else first.eval.batches)
    if all(map(_is_on_policy, recipes)) and not first.eval.temperature and _swept(axes, TEMPERATURES):
        shared["eval.temperature"] = 1.0
    if "data.train" in axes and first.data.valid:
        sources = [source for each in recipes for source in (*each.data.train, *each.data.seen)]
        alike = {source.model_dump_json(exclude={"weight", "name"}): source for source in sources}
        shared["data.seen"] = [source.model_dump(exclude={"weight", "name"}) for source in alike.values()]
    return {key: value for key, value in shared.items() if key not in axes}


def measure_for(recipe: Recipe, axes: Collection[str]) -> Measure:
    """Return the metric that ranks a sweep's runs. It is `eval.best`, unless a swept key changes what that means."""
    key = recipe.best_measure
    if conflict := _swept(axes, CHANGE_EVERY_MEASURE):
        return Measure(key, conflict)
    is_judged = key.removeprefix("greedy_") in map(score_name, filter(judge_file, recipe.eval.metrics))
    if is_judged and (conflict := _swept(axes, ("eval.metrics",))):
        return Measure(key, conflict)
    if recipe.rl and not key.startswith("greedy_") and (conflict := _swept(axes, CHANGE_THE_REWARD)):
        return Measure(key, conflict)
    if recipe.preference and key in ("loss", "margin", "accuracy") and _swept(axes, ("preference", *CHANGE_THE_TOKENS)):
        return Measure("accuracy", _swept(axes, CHANGE_THE_ACCURACY))
    if recipe.reward and key in ("loss", "margin") and _swept(axes, ("reward",)):
        return Measure("accuracy")
    if recipe.classify:
        return Measure(key, _swept(axes, ("classify",)))
    if key != "loss" or recipe.rl or recipe.reward or recipe.method:
        return Measure(key)
    if _is_on_policy(recipe):  # the loss is the per-token KL divergence from the teacher
        return Measure(key, _swept(axes, ("distill.teacher", "distill.max_tokens", "tokenizer")))
    key = "perplexity" if _swept(axes, ("objective",)) else key
    key = "bits_per_byte" if _changes_the_tokens(recipe, axes) else key
    return Measure(key, _swept(axes, ("data.loss_on", "data.eod_mask_loss")))


def _changes_the_tokens(recipe: Recipe, axes: Collection[str]) -> bool:
    return bool(_swept(axes, CHANGE_THE_TOKENS + CHANGE_THE_SIZING * (recipe.model.preset == "auto")))


def _is_on_policy(recipe: Recipe) -> bool:
    """Return whether the recipe trains on the model's own samples, by RL or on-policy distillation."""
    return bool(recipe.rl or (recipe.distill and recipe.distill.on_policy))


def _swept(axes: Collection[str], keys: tuple[str, ...]) -> str | None:
    """Return the first swept key that is one of `keys` or is nested under one, or None if there is none."""
    return next((axis for axis in axes if any(f"{axis}.".startswith(f"{key}.") for key in keys)), None)
