"""What a resumed run takes from its checkpoint, and which changes it refuses."""

import logging
from collections.abc import Mapping
from typing import Any

from treadle.checkpoint.shards import Checkpoint
from treadle.errors import InputError
from treadle.optim import learning_rate
from treadle.recipe import Recipe
from treadle.recipe.parsing import leaves

log = logging.getLogger(__name__)

CURVE_SECTIONS = ("seed", "model", "tokenizer", "data", "lora", "ternary", "distill", "optim", "train.global_batch")
"""What shapes the curve, less the keys below."""
COMPARED_OTHERWISE = {
    # These may move, as their contents are fingerprinted.
    *("model.path", "tokenizer.path", "tokenizer.chat_template", "data.train", "data.valid", "data.test"),
    *("model.trust_remote_code", "data.cache", "distill.teacher", "model.cache"),
}
FORMER_DEFAULTS = {"optim.weight_decay": (0.1, 0.25)}
"""Of a bundled recipe, before and now. The same command must still resume a run that began with the former."""


def stored_recipe(checkpoint: Checkpoint) -> Recipe:
    return Recipe.from_dict(checkpoint.state["recipe"])


def inherit(recipe: Recipe, checkpoint: Checkpoint) -> Recipe:
    """Keep the values that the first launch derived, and refuse what would bend the curve."""
    before, now = _flat(stored_recipe(checkpoint)), _flat(recipe)
    derived = (
        "data.seq_len",
        "data.pack",
        "train.global_batch",
        "train.precision",
        "tokenizer.vocab_size",
        "tokenizer.date",
        "ternary.warmup_steps",
    )
    accepted = set(recipe.train.accept_changes) - {"optim.name"}  # another optimizer has no use for the stored state
    changes = {key: before[key] for key in derived if key in before and now.get(key, "") in (None, "auto")}
    for key, values in FORMER_DEFAULTS.items():
        if (before[key], now[key]) == values and key not in recipe.stated_keys():
            changes[key] = before[key]
    if now["data.seq_len"] == checkpoint.state["requested"]["data.seq_len"]:
        changes["data.seq_len"] = before["data.seq_len"]
    if "optim.warmup_ratio" in accepted:
        accepted.add("optim.warmup_steps")
    elif recipe.optim.warmup_steps is None:
        if recipe.optim.warmup_ratio != (ratio := checkpoint.state["requested"]["optim.warmup_ratio"]):
            raise _refusal([f"optim.warmup_ratio was {ratio} and is now {recipe.optim.warmup_ratio}"], checkpoint)
        if ratio is not None:
            changes["optim.warmup_steps"] = before["optim.warmup_steps"]
        else:
            changes["optim.warmup_steps"] = 0
    recipe = recipe.replace(changes)
    now = _flat(recipe)
    differences = {
        key: f"{key} was {before.get(key)} and is now {now.get(key)}"
        for key in sorted(before.keys() | now.keys())
        if key.startswith(CURVE_SECTIONS) and key not in COMPARED_OTHERWISE and before.get(key) != now.get(key)
    }
    if refused := [text for key, text in differences.items() if key not in accepted]:
        raise _refusal(refused, checkpoint)
    for text in differences.values():
        log.warning("%s.", text)
    if before["train.precision"] != now["train.precision"]:
        log.warning("train.precision changes from %s to %s.", before["train.precision"], now["train.precision"])
    return recipe


def check_inputs(fingerprints: Mapping[str, str], checkpoint: Checkpoint) -> None:
    stored = checkpoint.state["fingerprints"]
    if changed := [key for key in sorted({*stored, *fingerprints}) if stored.get(key) != fingerprints.get(key)]:
        raise _refusal([f"{key} no longer has the same contents" for key in changed], checkpoint)


def check_length(recipe: Recipe, steps: int, checkpoint: Checkpoint) -> None:
    before, next_step = checkpoint.state["steps"], checkpoint.state["progress"]["step"] + 1
    if steps < before:
        key = "train.steps" if recipe.train.steps else "train.rows" if recipe.train.rows else "train.epochs"
        raise _refusal([f"{key} gives {steps} steps, down from {before} (train.stop_at stops early)"], checkpoint)
    if steps > before:
        log.info(
            "Extending the run from %d to %d steps: at step %d the rate is %.3g, where it was %.3g.",
            *(before, steps, next_step),
            *(
                learning_rate(recipe.optim, steps, next_step),
                learning_rate(recipe.optim, before, min(next_step, before)),
            ),
        )
        if next_step > before and (missed := before * (recipe.train.global_batch or 0) - checkpoint.state["rows"]):
            log.warning(
                "Step %d was a short one: the %d rows that would have filled it are passed over.", before, missed
            )


def _flat(recipe: Recipe) -> dict[str, Any]:
    values = dict(leaves(recipe.to_dict()))
    weights = [source.weight for source in recipe.data.train]
    return values | {"data.train weights": weights if any(weights) else None}


def _refusal(differences: list[str], checkpoint: Checkpoint) -> InputError:
    return InputError(
        f"Can't resume from {checkpoint.path}: {'; '.join(differences)}.\n"
        "Undo the change to go on, add --restart to move the old run aside and begin again, or set another output. "
        "To go on with a changed rate or schedule, name its key in train.accept_changes."
    )
