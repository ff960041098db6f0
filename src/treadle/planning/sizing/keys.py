"""Writing the rule's choices into a recipe's keys, around those that the user has stated, and saying why."""

import logging
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from treadle import hardware
from treadle.checkpoint.shards import Checkpoint
from treadle.data.bpe import training_characters
from treadle.data.chat.tokenizer import load_tokenizer
from treadle.data.compiled import CompiledSource
from treadle.data.held_out import training_shares
from treadle.data.kinds import WithColumns
from treadle.data.sources.locating import Located, Sources
from treadle.data.store.encoding import Encoder
from treadle.errors import InputError
from treadle.methods import method_of
from treadle.model.loading import induction_head
from treadle.model.loading.config import preset_config
from treadle.model.loading.weights import build_empty
from treadle.planning.inputs.opening import fatal_field_checks, inherited_chat_format, open_tokenizer
from treadle.planning.memory.formulas import Footprint
from treadle.planning.sizing import rule
from treadle.planning.sizing.rule import Shape
from treadle.recipe import Recipe
from treadle.wording import counted

log = logging.getLogger(__name__)

MOST_COUNTED_CHARACTERS = 1 << 28  # A longer text is taken to be long enough for any vocabulary.
LONGEST_ROW_FOR_EXAMPLES = 4096
CONFIG_NAMES = {"width": "hidden_size", "depth": "num_hidden_layers", "row": "max_position_embeddings"}

HEAD_NAMES = ("num_attention_heads", "num_key_value_heads", "head_dim")


@dataclass(frozen=True)
class DataSize:
    """The size of the training data in tokens. The defaults stand for data that is not at hand, and has no end."""

    tokens: float = math.inf
    longest_example: int = 0  # 0 for running text
    unpacked_row: float = math.inf  # the mean length of a row, if `data.pack=false` gives each example its own
    vocabulary: int | None = None

    def filling(self, row: int) -> float:
        """Return how many tokens a row of this length holds."""
        return min(row, self.unpacked_row)


def with_sizes(recipe: Recipe, sources: Sources | None, device: str | None, checkpoint: Checkpoint | None) -> Recipe:
    """Return the recipe with what `model.preset=auto` chooses. A resumed run keeps what its first launch chose."""
    if recipe.model.preset != "auto":
        return recipe
    if checkpoint:
        return _as_stored(recipe, Recipe.from_dict(checkpoint.state["recipe"]))
    if method_of(recipe).examples() not in (CompiledSource, WithColumns):
        raise InputError("model.preset=auto sizes a run on text or chats. For this method, name a preset such as tiny.")
    flops = budget_of(recipe, device)
    # This finds a fault in `model.config` before a tokenizer is trained.
    preset_config("auto", _config(recipe, rule.best_shape(flops, math.inf, _stated_shape(recipe))), {})
    sized = with_vocabulary(recipe, sources["train"] if sources else [], flops)
    data = _measured(sized, sources) if sources else DataSize(vocabulary=_tokenizer_size(sized))
    shape = _shape_for(recipe, flops, data)
    config = _config(recipe, shape) | ({} if sources or not recipe.tokenizer.path else {"vocab_size": shape.vocabulary})
    model = build_empty(preset_config("auto", config, {"vocab_size": shape.vocabulary}), False)
    per_token = Footprint.of(model).flops_per_token(shape.row, 1)
    keys = _run_keys(recipe, shape, min(flops / per_token, rule.MOST_EPOCHS * data.tokens), data)
    keys["model.induction_head"] = _has_induction_head(recipe, model.config, shape)
    sized = sized.replace(keys | {"train.flops": flops, "model.config": config})
    _explain(recipe, sized, shape, per_token, data)
    return sized


def _as_stored(recipe: Recipe, stored: Recipe) -> Recipe:
    """Take from a checkpoint's recipe the choices that resuming does not inherit if they are stated as empty."""
    kept = {
        "model.config": stored.model.config | recipe.model.config,
        "train.flops": recipe.train.flops or stored.train.flops,
    }
    return recipe.replace(kept | ({} if _has_length(recipe) else {"train.steps": stored.train.steps}))


def _shape_for(recipe: Recipe, flops: float, data: DataSize) -> Shape:
    """Return the rule's shape around the stated keys and the tokenizer, with rows that hold the longest example."""
    fixed = _stated_shape(recipe) | ({"vocabulary": data.vocabulary} if data.vocabulary else {})
    if "row" not in fixed and data.longest_example > rule.best_shape(flops, data.tokens, fixed).row:
        fixed["row"] = min(LONGEST_ROW_FOR_EXAMPLES, 1 << (data.longest_example - 1).bit_length())
    return rule.best_shape(flops, data.tokens, fixed)


def _tokenizer_size(recipe: Recipe) -> int | None:
    """Return the size of the tokenizer that the run will have, or None if it is not at hand."""
    if not recipe.tokenizer.path:
        return recipe.tokenizer.vocab_size
    try:
        return len(load_tokenizer(recipe.tokenizer.path, recipe.model.trust_remote_code))
    except InputError:
        return None


def budget_of(recipe: Recipe, device: str | None = None) -> float:
    """Return `train.flops`, or its default on this kind of device, or else on the one that the recipe would take."""
    device = device or recipe.train.device
    return recipe.train.flops or rule.DEFAULT_FLOPS[hardware.choose_device(device).type if device == "auto" else device]


def with_vocabulary(recipe: Recipe, sources: list[Located], flops: float) -> Recipe:
    """Return the recipe with the size of the tokenizer that `model.preset=auto` trains, if that is left open."""
    if recipe.model.preset != "auto" or recipe.tokenizer.path or recipe.tokenizer.vocab_size:
        return recipe
    if stated := recipe.model.config.get("vocab_size"):
        return recipe.replace({"tokenizer.vocab_size": stated})
    size = rule.best_shape(flops, math.inf, _stated_shape(recipe)).vocabulary
    enough = min(size**2, MOST_COUNTED_CHARACTERS)
    if sources and (characters := training_characters(recipe.data, sources, enough)) < enough:
        size = min(size, rule.largest_vocabulary(characters))
    return recipe.replace({"tokenizer.vocab_size": size})


def _measured(recipe: Recipe, sources: Sources) -> DataSize:
    """Tokenise the training data into the cache, where the run will find it, and return its size."""
    recipe, tokenizer = open_tokenizer(recipe, sources)
    encoder = Encoder(inherited_chat_format(recipe, tokenizer), recipe.data, fatal_field_checks(recipe))
    shares = training_shares(recipe.data)
    stores = [encoder.unchecked_store(source, shares) for source in sources["train"]]
    tokens = sum(
        each.split_offsets[1] if each.split_offsets else len(each.tokens) * shares[0] / sum(shares) for each in stores
    )
    lengths = (int(np.diff(each.offsets).max()) for each in stores if each.is_target is not None)
    padded = recipe.tokenizer.vocab_size if recipe.tokenizer.keep_size else 0
    is_unpacked = recipe.data.pack is False and sources["train"][0].container not in ("text", "megatron")
    mean = sum(len(each.tokens) for each in stores) / sum(len(each.offsets) - 1 for each in stores)
    return DataSize(
        max(1, tokens), max(lengths, default=0), mean if is_unpacked else math.inf, max(len(tokenizer), padded or 0)
    )


def _stated_config(recipe: Recipe) -> tuple[dict[str, Any], Any]:
    """Return `model.config` under transformers' usual names, and the default configuration of its architecture."""
    stated = recipe.model.config
    blank = preset_config("auto", {key: stated[key] for key in stated.keys() & {"model_type"}}, {})
    usual = {own: name for name, own in blank.attribute_map.items()}
    return {usual.get(key, key): value for key, value in stated.items()}, blank


def _stated_shape(recipe: Recipe) -> dict[str, int]:
    stated, _ = _stated_config(recipe)
    for name in (*CONFIG_NAMES.values(), *HEAD_NAMES):
        if name in stated and not (type(stated[name]) is int and stated[name] > 0):
            raise InputError(
                f"model.config.{name} is {stated[name]!r:.40}. Give a whole number above 0, or leave it out."
            )
    fixed = {field: stated[name] for field, name in CONFIG_NAMES.items() if name in stated}
    return fixed | ({"row": recipe.data.seq_len} if recipe.data.seq_len else {})


def _config(recipe: Recipe, shape: Shape) -> dict[str, Any]:
    """Return `model.config` with the sizes that it leaves open, as far as its architecture has such keys."""
    stated, blank = _stated_config(recipe)
    shared = stated.get("num_key_value_heads") or 1
    counts = [count for count in range(shared, shape.width + 1, shared) if not shape.width % count] or [shared]
    wanted = shape.width / (stated.get("head_dim") or shape.head_size)
    heads = stated.get("num_attention_heads") or min(counts, key=lambda count: abs(count - wanted))
    chosen = {name: getattr(shape, field) for field, name in CONFIG_NAMES.items()} | {
        "intermediate_size": rule.MLP_RATIO * shape.width,
        "num_attention_heads": heads,
        "num_key_value_heads": heads,
        "head_dim": max(2, shape.width // heads // 2 * 2),  # RoPE turns channels in pairs.
        "tie_word_embeddings": False,
    }
    known = {*blank.to_dict(), *blank.attribute_map} - stated.keys()
    return {name: value for name, value in chosen.items() if name in known} | recipe.model.config


def _has_induction_head(recipe: Recipe, config: Any, shape: Shape) -> bool:
    """Return whether the model starts with an induction head. A stated `initializer_range` asks for plain weights."""
    lack = induction_head.unmet_requirement(config)
    if not recipe.sets("model.induction_head"):
        is_plain = recipe.ternary or "initializer_range" in recipe.model.config
        return not (lack or is_plain) and shape.width <= rule.WIDEST_WITH_INDUCTION_HEAD
    if recipe.model.induction_head and lack:
        raise InputError(f"model.induction_head needs {lack}. Change model.config, or set model.induction_head=false.")
    return recipe.model.induction_head


def _has_length(recipe: Recipe) -> bool:
    return any(getattr(recipe.train, name) and recipe.sets(f"train.{name}") for name in ("steps", "epochs", "rows"))


def _run_keys(recipe: Recipe, shape: Shape, affordable: float, data: DataSize) -> dict[str, Any]:
    """Return the batch, length, rate, decay and betas of a run that may train on `affordable` tokens."""
    train, optim, row = recipe.train, recipe.optim, data.filling(shape.row)
    batch = (recipe.sets("train.global_batch") and train.global_batch) or rule.batch_rows(affordable, math.ceil(row))
    keys: dict[str, Any] = {"train.global_batch": batch, "data.pack": recipe.data.pack is not False}
    if not _has_length(recipe):
        keys["train.steps"] = max(1, int(affordable / (batch * row)))
    trained = _trained_tokens(recipe.replace(keys), row, data.tokens)
    trained = trained if math.isfinite(trained) else affordable
    rate = optim.lr if recipe.sets("optim.lr") else max(optim.min_lr, rule.learning_rate(shape.width, optim.name))
    decay = rule.weight_decay(
        rate, math.ceil(trained / (batch * row)), trained / shape.parameters, trained / data.tokens
    )
    chosen = {"optim.weight_decay": decay, "optim.betas": rule.adam_betas(batch * row)}
    return keys | {"optim.lr": rate} | {key: value for key, value in chosen.items() if not recipe.sets(key)}


def _trained_tokens(recipe: Recipe, row: float, tokens: float) -> float:
    train = recipe.train
    return (
        train.epochs * tokens if train.epochs else (train.rows or (train.steps or 1) * (train.global_batch or 1)) * row
    )


def _explain(asked: Recipe, sized: Recipe, shape: Shape, per_token: float, size: DataSize) -> None:
    flops, tokens = budget_of(sized), size.tokens
    trained = _trained_tokens(sized, size.filling(shape.row), tokens)
    budget = f"train.flops={_short(flops)}" + ", this kind of device's default," * (not asked.train.flops)
    data = f"{tokens:,.0f} tokens of training data" if math.isfinite(tokens) else "as much data as it needs"
    log.info("Sizing the run for %s and %s. Keys that you have stated are kept.", budget, data)
    log.info(
        "It gets %s of width %s, a vocabulary of %s and rows of %s tokens, at a rate of %g and a decay of %g.",
        *(counted(shape.depth, "block"), f"{shape.width:,}", f"{shape.vocabulary:,}", f"{shape.row:,}"),
        *(sized.optim.lr, sized.optim.weight_decay),
    )
    if sized.model.induction_head and not asked.model.induction_head:
        log.info("It starts with an induction head, as a model this small may not learn to copy from its context.")
    if not math.isfinite(trained):
        return
    cost = f"{trained:,.0f} tokens in {_short(trained * per_token)} FLOPs"
    if _has_length(asked):
        why = "as the length that you have stated asks"
    elif flops / per_token > rule.MOST_EPOCHS * tokens:
        why = f"which is {rule.MOST_EPOCHS} passes over the data. With more, or a larger model, it would only memorise"
    elif trained > tokens:
        why = f"which is {trained / tokens:.2g} passes over the data"
    else:
        why = f"which is {trained / shape.parameters:.0f} for each parameter of the blocks and the head"
    log.info("It trains on %s, %s.", cost, why)
    if trained < tokens < math.inf and not _has_length(asked):
        enough = rule.flops_to_read(
            tokens,
            _stated_shape(asked)
            | ({"vocabulary": shape.vocabulary} if asked.tokenizer.path or asked.tokenizer.vocab_size else {}),
        )
        log.info(
            "That reads %.2g%% of the data. train.flops=%s would read it all.", 100 * trained / tokens, _short(enough)
        )


def _short(value: float) -> str:
    """Write a large number as a user would type it, such as 1.5e13."""
    digits, power = f"{value:.2e}".split("e")
    return f"{float(digits):g}e{int(power)}"
