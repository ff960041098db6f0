"""The words with which reports and model cards describe a run's training method.

These functions read only the stored recipe, as a dictionary, since opening a run must never run a user's code.
"""

from collections.abc import Callable
from typing import Any

from treadle.user_code import judge_file, score_name

RL_HEADLINE = ("reward",)
PREFERENCE_HEADLINE = ("accuracy", "margin")
CLASSIFIER_OUTPUTS = {"single": "one label", "multi": "several labels", "number": "a number", "auto": "labels"}


def headline_metrics(recipe: dict[str, Any]) -> tuple[str, ...]:
    """Return the names of the metrics that say more about a recipe's run than its loss does."""
    compares_replies = recipe.get("preference") or recipe.get("reward")
    return RL_HEADLINE if recipe.get("rl") else PREFERENCE_HEADLINE if compares_replies else ()


def method_phrase(recipe: dict[str, Any], quote: Callable[[str], str]) -> str:
    """Return the end of a model card's sentence about the training method. `quote` escapes names that a user chose."""
    if distill := recipe.get("distill"):
        return f", distilled from {quote(distill['teacher'])}" + " on its own replies" * bool(distill.get("on_policy"))
    if recipe.get("preference"):
        return f", on preferences with the {recipe['preference']['loss']} loss"
    if recipe.get("reward"):
        return ", as a reward model with the Bradley-Terry loss"
    if classify := recipe.get("classify"):
        return f", as a classifier that gives {CLASSIFIER_OUTPUTS[classify['kind']]}"
    if rl := recipe.get("rl"):
        return _rl_phrase(rl, quote)
    return f", by the method {quote(recipe['method'].rpartition(':')[2])}" if recipe.get("method") else ""


def _rl_phrase(rl: dict[str, Any], quote: Callable[[str], str]) -> str:
    """Return the phrase for RL, which names its rewards and the code of any episodes."""
    phrase = f", by RL ({rl['advantage']})"
    if rewards := [quote(name) + " (model-labelled)" * bool(judge_file(name)) for name in rl["rewards"]]:
        phrase += f" on the rewards {', '.join(rewards)}"
    if code := [*(rl.get("tools") or ()), *filter(None, [rl.get("environment"), rl.get("agent")])]:
        phrase += f", in episodes with {', '.join(quote(score_name(each)) for each in code)}"
    return phrase


def loss_label(keys: dict[str, Any]) -> str | None:
    """Return what follows the word "loss" in a report, given a recipe's dotted keys, or None to hide RL's loss."""
    if "rl.rewards" in keys:
        return None
    if loss := keys.get("preference.loss"):
        return f" of {str(loss).upper()}"
    if "reward.margin" in keys:
        return " of the reward model"
    if kind := keys.get("classify.kind"):
        return f" of predicting {CLASSIFIER_OUTPUTS.get(kind, 'labels')}"
    if keys.get("distill.on_policy"):
        return " against the teacher"
    return f" of {str(code).rpartition(':')[2]}" if (code := keys.get("objective") or keys.get("method")) else ""


def judge_names(keys: dict[str, Any]) -> list[str]:
    """Return the names of the metrics and rewards that are judges, whose scores are model-labelled."""
    named = (str(each) for key in ("eval.metrics", "rl.rewards") for each in keys.get(key) or ())
    return list(dict.fromkeys(map(score_name, filter(judge_file, named))))


def metric_label(keys: dict[str, Any], name: str) -> str:
    """Return a report's label for a metric. In RL it marks the rewards as sampled, since task metrics are greedy."""
    if "rl.rewards" not in keys:
        return name
    metrics, rewards = (
        {score_name(str(each)) for each in keys.get(key) or ()} for key in ("eval.metrics", "rl.rewards")
    )
    if name.startswith("greedy_") or name in metrics - rewards:
        return name.removeprefix("greedy_")
    temperature = keys.get("eval.temperature") or keys.get("rl.temperature", 1)
    return f"{name} (sampled)" if temperature == 1 else f"{name} (sampled at {temperature:g})"
