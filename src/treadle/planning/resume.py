"""Resuming: which checkpoint a run starts from, which settings it inherits, and which changes it refuses."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from treadle.checkpoint.run_folder import RunFolder
from treadle.checkpoint.shards import Checkpoint, list_checkpoints, newest_checkpoint, open_checkpoint
from treadle.checkpoint.trained_prompts import name_of
from treadle.data.formats.earlier_versions import FORMAT_VERSION
from treadle.data.sources.locating import BUILT_IN, BUILT_IN_WITH_REPEATS
from treadle.distributed.ranks import Ranks
from treadle.errors import InputError
from treadle.methods import method_of
from treadle.methods.context.job import Job
from treadle.optim import learning_rate
from treadle.recipe import Recipe
from treadle.recipe.parsing import EXCLUSIVE_KEYS, leaves
from treadle.recipe.schema import METHOD_SECTIONS, OWN_CODE_KEYS

log = logging.getLogger(__name__)

METHODS = ("lora", "ternary", *METHOD_SECTIONS)
CURVE_SECTIONS = (
    "seed",
    *OWN_CODE_KEYS,
    "model",
    "tokenizer",
    "data",
    *METHODS,
    "optim",
    "train.global_batch",
    "train.flops",
)
"""The keys that shape the loss curve, and so may not change on resuming, except for those in `NOT_COMPARED`."""
NOT_COMPARED = {
    # These may move, as their contents are fingerprinted.
    *("model.path", "tokenizer.path", "tokenizer.chat_template", "data.train", "data.valid", "data.test"),
    *("model.trust_remote_code", "data.cache", "model.cache", "lora.start_from"),
    *("data.ignore_fields", "model.revisions", "data.seen"),
    *("data.image_root", "data.fetch_images", "data.image_cache_gib"),
}
NOT_INHERITED = (
    *(*OWN_CODE_KEYS, "hooks", "model.trust_remote_code"),  # opening a checkpoint must never run code
    # These belong to a launch or its machine.
    *("output", "parallel", "data.cache", "model.cache", "eval.micro_batch", "train.micro_batch", "train.accumulation"),
    *("train.device", "train.tf32", "train.compile", "train.recompute", "train.offload_activations", "train.tile_mlp"),
    *("train.cuda_graphs", "train.resume", "train.accept_changes", "train.stop_at", "train.max_minutes"),
)
DERIVED = (
    *("data.seq_len", "data.truncate", "data.split_by", "data.pack", "model.revisions"),
    *("train.global_batch", "train.precision"),
    *("tokenizer.vocab_size", "tokenizer.date", "ternary.warmup_steps", "ternary.calibration_tokens"),
    *("ternary.own_text", "ternary.keep_float"),
    *("lora.train_tokens", "lora.lr_by_width", "optim.embedding_lr_scale", "classify.kind", "classify.labels"),
)
"""The keys whose values the first launch may have derived. A later launch that leaves them open keeps those values."""


def starting_point(recipe: Recipe, folder: RunFolder, restart: bool, ranks: Ranks) -> Checkpoint | None:
    """Return the checkpoint to resume from, or None. The run's own newest comes before that of `train.resume`."""
    if not restart:
        if checkpoint := newest_checkpoint(folder.checkpoints, ranks):
            if recipe.train.resume:
                log.warning(
                    "train.resume has no effect, as %s has a checkpoint. To go back, set another output.", folder.path
                )
            return _before_divergence(checkpoint, folder, ranks) if recipe.train.accept_changes else checkpoint
        if ranks.on_main(folder.final.exists):
            raise InputError(
                f"{folder.path} holds a finished run with no checkpoint. Add --restart, or set another output."
            )
    if not recipe.train.resume:
        return None
    folder.protect_inputs([recipe.train.resume], restart)
    path = Path(recipe.train.resume).absolute()
    return newest_checkpoint(RunFolder(path).checkpoints, ranks) or open_checkpoint(path, ranks)


def _before_divergence(newest: Checkpoint, folder: RunFolder, ranks: Ranks) -> Checkpoint:
    """Return the newest checkpoint that is not marked as diverged.

    If there is none, return one at step 0 without tensors, so that the recipe is still compared with the old one.
    """
    if newest.path not in (diverged := ranks.on_main(folder.diverged)):
        return newest
    earlier = ranks.on_main(
        lambda: [path for path in list_checkpoints(folder.checkpoints) if path < newest.path and path not in diverged]
    )
    if earlier:
        return open_checkpoint(earlier[-1], ranks)
    return Checkpoint(newest.path, newest.state | {"progress": {"step": 0}, "hooks": {}, "method": {}}, {})


def checkpoint_state(job: Job, stored: Recipe, resumed: Checkpoint | None) -> dict[str, Any]:
    """Return the state that a checkpoint must hold for a later launch to check that it continues the same run."""
    requested = {"data.seq_len": job.recipe.data.seq_len, "optim.warmup_ratio": job.recipe.optim.warmup_ratio}
    state = {"steps": job.steps, "rows": job.total_rows, "fingerprints": job.fingerprints, "recipe": stored.to_dict()}
    if job.own_text:
        state["own_text"] = job.own_text.fingerprint(job.own_tokens)
    first = {"requested": requested, "token_store": FORMAT_VERSION, "learnt_before": name_of(job.corpus.learnt_before)}
    return (resumed.state if resumed else first) | state


def _stored_recipe(checkpoint: Checkpoint, asked: Recipe) -> Recipe:
    """Return the checkpoint's recipe. It holds no code, so a method of the user's comes from the one `asked` for."""
    stored = Recipe.from_dict(checkpoint.state["recipe"])
    stored._method_class = asked._method_class
    return stored


def inherit(recipe: Recipe, checkpoint: Checkpoint) -> Recipe:
    """Return the recipe with the checkpoint's value for each key left unset, so that a new default changes no run."""
    stored = _stored_recipe(checkpoint, recipe)
    before, now = (dict(leaves(each.to_dict())) for each in (stored, recipe))
    # A method that only one of them has is refused later: `ternarize` must not go on with a LoRA run.
    skipped = [*NOT_INHERITED, *(name for name in METHODS if not getattr(stored, name) or not getattr(recipe, name))]
    skipped += method_of(stored).not_inherited()
    if not checkpoint.path.is_relative_to(Path(recipe.output).absolute()):  # a new run, which must not log as the old
        skipped += ["log.dir", "log.name"]
    changes = {}
    for key, value in before.items():
        group = next((rivals for rivals in EXCLUSIVE_KEYS if key in rivals), (key,))
        is_given = any(recipe.sets(each) or each in recipe.train.accept_changes for each in group)
        if not is_given and not key.startswith(tuple(skipped)) and value != now.get(key):
            changes[key] = value
    if "data.split" in changes and not recipe.sets("data.min_valid"):  # Setting the split would clear min_valid.
        changes["data.min_valid"] = stored.data.min_valid
    if (own := [name for name in stored.eval.metrics if ":" in name]) and "eval.metrics" in changes:
        changes["eval.metrics"] = [name for name in stored.eval.metrics if name not in own]
        log.warning("The run had eval.metrics=%s. They run again only if the command names them.", own)
    if kept := [key for key in changes if key not in DERIVED and not key.startswith(("optim.warmup", "train.epochs"))]:
        log.info("Keeping the checkpoint's %s.", ", ".join(kept))
    if stored.hooks and not recipe.sets("hooks"):
        log.warning("The run had hooks=%s. They run again only if the command names them.", stored.hooks)
    if not recipe.sets("data.system"):  # Even None is kept, or an earlier stage's system prompt would replace it.
        changes["data.system"] = stored.data.system
    if checkpoint.state.get("token_store", 1) < 3:
        changes |= _with_first_built_in_text(changes.get("data.train", now["data.train"]))
    try:
        return recipe.replace(changes)
    except InputError as error:
        raise _refusal([f"with its keys kept, {str(error).removeprefix('In the recipe, ')[:-1]}"], checkpoint) from None


def _with_first_built_in_text(sources: list[dict[str, Any]]) -> dict[str, Any]:
    """Return the change that keeps an old run on the built-in text as it was before its repeats were removed."""
    if not any(source["path"] == BUILT_IN for source in sources):
        return {}
    return {
        "data.train": [each | {"path": BUILT_IN_WITH_REPEATS} if each["path"] == BUILT_IN else each for each in sources]
    }


def reconcile(recipe: Recipe, checkpoint: Checkpoint) -> Recipe:
    """Return the recipe with the values that the first launch derived.

    Raise `InputError` for a change that would alter the loss curve, unless `train.accept_changes` names its key.
    """
    before, now = _comparable_keys(_stored_recipe(checkpoint, recipe)), _comparable_keys(recipe)
    accepted = set(recipe.train.accept_changes) - {"optim.name"}  # another optimizer has no use for the stored state
    changes = {key: before[key] for key in DERIVED if key in before and now.get(key, "") in (None, "auto")}
    if now["data.seq_len"] == checkpoint.state["requested"]["data.seq_len"]:
        changes["data.seq_len"] = before["data.seq_len"]
    if "optim.warmup_ratio" in accepted:
        accepted.add("optim.warmup_steps")
    elif recipe.optim.warmup_steps is None:
        if recipe.optim.warmup_ratio != (ratio := checkpoint.state["requested"]["optim.warmup_ratio"]):
            raise _refusal([f"optim.warmup_ratio was {ratio} and is now {recipe.optim.warmup_ratio}"], checkpoint)
        changes["optim.warmup_steps"] = 0 if ratio is None else before["optim.warmup_steps"]
    recipe = recipe.replace(changes)
    now = _comparable_keys(recipe)
    differences = {
        key: f"{key} was {before.get(key)} and is now {now.get(key)}"
        for key in sorted(before.keys() | now.keys())
        if key.startswith(CURVE_SECTIONS) and key not in NOT_COMPARED and before.get(key) != now.get(key)
    }
    for name in METHODS:
        if (name in before) != (name in now):  # only a section that is null is a leaf
            remedy = f"add {name}=null" if name in before else f"add {name}={{}}"
            raise _refusal([f"the run had {'no ' if name in before else ''}{name}, so to go on, {remedy}"], checkpoint)
    if "train.flops" in differences:
        raise _refusal([f"{differences['train.flops']}, but a run keeps its size (train.steps extends it)"], checkpoint)
    if refused := [text for key, text in differences.items() if key not in accepted]:
        raise _refusal(refused, checkpoint)
    for text in differences.values():
        log.warning("%s.", text)
    for key in ("train.precision", "train.fp8", "train.int8"):
        if before[key] != now[key]:
            log.warning("%s changes from %s to %s.", key, before[key], now[key])
    return recipe


def check_inputs(fingerprints: Mapping[str, str], checkpoint: Checkpoint) -> None:
    """Raise `InputError` if the contents of the data or of a model have changed since the checkpoint."""
    stored = checkpoint.state["fingerprints"]
    if changed := [key for key in sorted({*stored, *fingerprints}) if stored.get(key) != fingerprints.get(key)]:
        raise _refusal([f"{key} no longer has the same contents" for key in changed], checkpoint)


def check_length(job: Job, checkpoint: Checkpoint) -> None:
    """Raise `InputError` if the run is now shorter than the checkpoint's, and tell the user if it is longer."""
    recipe, steps = job.recipe, job.steps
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
        if next_step > before and (missed := before * job.global_batch - checkpoint.state["rows"]):
            log.warning(
                "Step %d was a short one: the %d rows that would have filled it are passed over.", before, missed
            )


def _comparable_keys(recipe: Recipe) -> dict[str, Any]:
    """Return the recipe's dotted keys as resuming compares them, without the paths of code and frozen models."""
    values, method = dict(leaves(recipe.to_dict())), method_of(recipe)
    values |= {key: values[key].rpartition(":")[2] for key in OWN_CODE_KEYS if values[key]}
    values |= {each.key: None for each in method.frozen_models()} | method.as_compared()
    weights = [source.weight for source in recipe.data.train]
    return values | {"data.train weights": weights if any(weights) else None}


def _refusal(differences: list[str], checkpoint: Checkpoint) -> InputError:
    return InputError(
        f"Can't resume from {checkpoint.path}: {'; '.join(differences)}.\n"
        "Undo the change to go on, add --restart to move the old run aside and begin again, or set another output. "
        "To go on with a changed rate or schedule, name its key in train.accept_changes. "
        "A checkpoint never supplies code, so name your own objective or method again."
    )
