"""Choosing the parts of a recipe that are saved with a model.

A model's folder may be published, so it gets only the keys that are listed here.
"""

from pathlib import Path
from typing import Any

from treadle.checkpoint.metadata import ModelMetadata
from treadle.recipe.episodes import CODE_KEYS
from treadle.recipe.parsing import leaves, overridden
from treadle.recipe.schema import METHOD_SECTIONS
from treadle.user_code import JUDGE, judge_file

# These keys and sections say how the weights were trained, and reveal nothing about a person, project or machine.
PUBLISHED = (
    *("version", "seed", "lora", "ternary", *METHOD_SECTIONS, "optim"),
    *("model.preset", "model.config", "model.load_in_4bit", "model.revisions", "model.train_vision"),
    "model.induction_head",
    *("tokenizer.vocab_size", "tokenizer.special_tokens", "tokenizer.template_args", "tokenizer.date"),
    *("data.split", "data.split_by", "data.min_valid", "data.seq_len", "data.truncate", "data.loss_on", "data.pack"),
    *("data.shuffle", "data.shuffle_documents", "data.reset_position_ids", "data.reset_attention_mask"),
    *("data.eod_mask_loss", "train.steps", "train.epochs", "train.rows", "train.global_batch", "train.precision"),
    *("train.flops", "train.fp8", "train.int8", "checkpoint.final", "data.max_pixels"),
)
# These keys name a file or a folder. A Hub id is kept, and a local path is cut to its last component.
PATH_KEYS = (
    *("output", "objective", "method", "model.path", "tokenizer.path", "tokenizer.chat_template", "lora.start_from"),
    *("distill.teacher", "preference.reference", "rl.rewards", "data.train", *CODE_KEYS),
)
PRIVATE_KEYS = ("rl.engine",)  # These lie within published sections.
SOURCE_KEYS = ("weight", "split", "subset", "rows")


def publishable(recipe: dict[str, Any]) -> dict[str, Any]:
    """Return the part of a recipe that may be published, with its local paths shortened.

    `recipe` is a stored recipe as a dictionary, or an earlier result of this function.
    """
    kept = {}
    for key, value in leaves(recipe):
        if key in PATH_KEYS:
            kept[key] = list(map(published_name, value)) if isinstance(value, list) else published_name(value)
        elif key not in PRIVATE_KEYS and any(f"{key}.".startswith(f"{listed}.") for listed in PUBLISHED):
            kept[key] = value
    return overridden({}, kept)


def stages_of(metadata: ModelMetadata) -> list[dict[str, Any]]:
    """Return the recipe and step of each training stage of a model, for a run that starts from it to record."""
    own = [{"recipe": publishable(metadata.recipe), "step": metadata.step}] if metadata.recipe else []
    return [*metadata.earlier_stages, *own]


def published_name(value: Any) -> Any:
    """Cut an absolute path, or a data source's path, to its last component. `final` and `best` keep their parent.

    Any other value, such as a Hub id, is returned as it is.
    """
    if isinstance(value, dict):  # a data source
        return {"path": published_name(value["path"])} | {key: value[key] for key in SOURCE_KEYS if value.get(key)}
    if isinstance(value, str) and (file := judge_file(value)):
        return f"{JUDGE}./{file.name}"
    if not isinstance(value, str) or not Path(value).is_absolute():
        return value
    path = Path(value)
    return "./" + (f"{path.parent.name}/{path.name}" if path.name in ("final", "best") else path.name)
