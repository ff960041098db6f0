"""Reading a stored PEFT adapter: the names of its tensors, its settings as recipe keys, and its weights."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from transformers.conversion_mapping import get_checkpoint_conversion_mapping, get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key
from transformers.utils import cached_file

from treadle.checkpoint.metadata import METADATA, ModelMetadata
from treadle.checkpoint.shards import is_checkpoint
from treadle.errors import InputError, first_line
from treadle.model.architecture import SCORE
from treadle.model.loading.score_head import VOCABULARY_HEADS, head_of, numbered_labels
from treadle.model.loading.snapshots import local_folder, origin_of
from treadle.model.loading.ternary_layout import linear_layers
from treadle.model.loading.weights import weights_fingerprint
from treadle.recipe.parsing import read_mapping
from treadle.types import REWARD_HEAD, ScoreHead

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
PREFIX = "base_model.model."
_SCORE_KEY = f"{PREFIX}{SCORE}.weight"
_RECIPE_KEYS = {"r": "r", "lora_alpha": "alpha", "lora_dropout": "dropout", "use_dora": "dora", "use_rslora": "rslora"}
# These settings change the arithmetic alone. Other unsupported ones show in the tensors' names or shapes.
_UNSUPPORTED = ("alpha_pattern", "layer_replication", "alora_invocation_tokens", "use_qalora")


def model_file(path: str, name: str) -> Path | None:
    """Return the local path of a file in a model folder or hub repository, or None if it can't be found."""
    try:
        return Path(cached_file(path, name))
    except (OSError, ValueError, TypeError):
        return None


def stored_metadata(path: str) -> ModelMetadata:
    """Return the metadata that treadle saved with a model, or empty metadata if there is none."""
    file = model_file(path, METADATA)
    return ModelMetadata.read(file.parent) if file else ModelMetadata()


def adapter_base(path: str) -> str | None:
    """Return the path or hub id of the base model that an adapter was trained on, or None if `path` is not an
    adapter."""
    if not (file := model_file(path, CONFIG)):
        return None
    if not isinstance(base := read_mapping(file).get("base_model_name_or_path"), str) or not base:
        raise InputError(f"{file} does not name a base model. Set its base_model_name_or_path.")
    return base


def permission_files(model: str) -> list[Path]:
    """Return the metadata file of a local model that treadle trained, whose permissions tell who may read the model.
    For any other model, the list is empty."""
    return [Path(model, METADATA)] if model and Path(model, METADATA).is_file() and not origin_of(model) else []


def base_folder(adapter: str, revisions: Mapping[str, str] = {}, cache: str | None = None) -> str | None:
    """Return the local folder of an adapter's base model, or None if `adapter` is not an adapter. A base on the Hub is
    taken at the commit that the adapter names, unless `revisions` names another."""
    if not (base := adapter_base(adapter)):
        return None
    commit = _adapter_config(adapter).get("revision")
    return local_folder(base, {**({base: commit} if commit else {}), **revisions}, cache)


def adapter_weights(path: str) -> Path:
    if not (file := model_file(path, WEIGHTS)):
        raise InputError(f"{path} has no {WEIGHTS}. treadle never unpickles weights.")
    return file


def adapter_names(path: str) -> list[str]:
    """Return the names of an adapter's tensors, without PEFT's prefix."""
    return [key.removeprefix(PREFIX) for key in _shapes(path)]


def adapter_head(path: str) -> ScoreHead | None:
    """Return the score head that an adapter, or a checkpoint of one, brings with it, or None if it has none."""
    if head := stored_metadata(path).head:
        return ScoreHead(head["kind"], tuple(head["labels"]))
    if _adapter_config(path).get("task_type") != "SEQ_CLS" or not (shape := _shapes(path).get(_SCORE_KEY)):
        return None
    return REWARD_HEAD if shape[0] == 1 else ScoreHead("single", numbered_labels(shape[0]))


def adapted_stacks(path: str) -> tuple[str, ...]:
    """Return an adapter's `target_parameters`: the bare parameters that it adapts, such as stacked experts."""
    return tuple(_adapter_config(path).get("target_parameters") or ())


def require_own_base(adapter: str, base: str, cache: Path) -> None:
    """Raise InputError if the adapter records a fingerprint of its base model's weights, and `base` does not match
    it."""
    if (expected := stored_metadata(adapter).base_fingerprint) and weights_fingerprint(base, cache) != expected:
        anyway = f"To put it on these all the same, remove base_fingerprint from its {METADATA}."
        anyway = "" if is_checkpoint(Path(adapter)) else anyway  # A checkpoint's files must not be edited.
        raise InputError(
            f"The adapter {adapter} was trained on other weights than {base} now holds. Name its base with "
            f"model.path=. {anyway}"
        )


def adapter_tensors(model: Any, tensors: Mapping[str, Tensor], whole_modules: list[str] | None) -> dict[str, Tensor]:
    """Return `tensors` under the keys that PEFT stores. If tied modules were trained in full (`whole_modules`), PEFT
    needs a tensor for each of them, so the shared one is copied."""
    key_of = adapter_keys(model)
    named = {key_of(name): tensor for name, tensor in tensors.items()}
    first_names: dict[nn.Parameter, str] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        twin = first_names.setdefault(parameter, name)
        if twin != name and twin in tensors and name.rpartition(".")[0] in (whole_modules or ()):
            named[key_of(name)] = tensors[twin].clone()
    return named


def lora_settings(path: str) -> dict[str, Any]:
    """Return the keys of a recipe's `lora` section that rebuild a stored adapter's layers. Raise InputError if treadle
    can't train such an adapter."""
    config = _adapter_config(path)
    changes_base = not isinstance(start := config.get("init_lora_weights", True), bool) and start != "gaussian"
    odd = [key for key in _UNSUPPORTED if config.get(key)] + ["init_lora_weights"] * changes_base
    if odd or config.get("peft_type") != "LORA":
        key = odd[0] if odd else "peft_type"
        raise InputError(
            f"{path} has {key}={config.get(key)}, which treadle can't train. Merge it with treadle export."
        )
    layers = [key.removeprefix(PREFIX).partition(".lora_")[0] for key in _shapes(path) if ".lora_" in key]
    settings = {ours: config[theirs] for theirs, ours in _RECIPE_KEYS.items() if theirs in config}
    targets = config.get("target_modules")
    if not isinstance(targets, list) or config.get("layers_to_transform") or config.get("exclude_modules"):
        targets = layers
    targets = sorted({name for name in targets if any(f".{layer}".endswith(f".{name}") for layer in layers)})
    heads = (SCORE, "classifier") if config.get("task_type") == "SEQ_CLS" else ()  # A score head always trains.
    whole = [name for name in config.get("modules_to_save") or () if name not in heads]
    return settings | {"targets": targets, "train_also": whole}


def adapter_loader(model: Any, path: str) -> Callable[[list[nn.Module]], None]:
    """Return a function that loads a stored adapter's weights into a list of the model's modules. Raise InputError
    unless the adapter holds exactly the parameters that train. A score head replaces any other head that it holds."""
    key_of = adapter_keys(model)
    keys = {parameter: key_of(name) for name, parameter in model.named_parameters() if parameter.requires_grad}
    shapes, known = _shapes(path), {key_of(name): each for name, each in model.named_parameters(remove_duplicate=False)}
    if head := head_of(vars(model.config)):
        replaced = tuple(PREFIX + name for name in VOCABULARY_HEADS)
        if adapter_head(path) != head:
            replaced += (_SCORE_KEY,)
        shapes = {key: shape for key, shape in shapes.items() if not key.startswith(replaced)}
        keys = {parameter: key for parameter, key in keys.items() if not key.startswith(replaced)}
    problems = [
        f"lacks {key} in shape {list(each.shape)}" for each, key in keys.items() if shapes.get(key) != each.shape
    ]
    problems += [f"has {key}, which this run would not train" for key in shapes if known.get(key) not in keys]
    if problems:
        raise InputError(f"The adapter {path} {problems[0]}. Merge it with treadle export, and train on the result.")
    with safe_open(adapter_weights(path), "pt") as stored:
        for key in shapes.keys() - keys.values():
            if not stored.get_tensor(key).equal(stored.get_tensor(keys[known[key]])):
                raise InputError(
                    f"The adapter {path} has untied {key}. Merge it with treadle export, and train on that."
                )

    def fill(modules: list[nn.Module]) -> None:
        with safe_open(adapter_weights(path), "pt") as stored:
            for parameter in (each for module in modules for each in module.parameters(recurse=False) if each in keys):
                parameter.data = stored.get_tensor(keys[parameter]).to(parameter.device, copy=True).float()

    return fill


def unreadable_layers(model: Any) -> list[str]:
    """Return the linear layers whose adapters PEFT could not load again, because it would rename their stored keys."""
    renamings, key_of = _renamings(model), adapter_keys(model)
    names = {layer: f"{layer}.lora_A.weight" for layer in linear_layers(model)} if renamings else {}
    read = {layer: _renamed(key_of(name).removeprefix(PREFIX), renamings) for layer, name in names.items()}
    return [layer for layer, name in names.items() if not name.endswith(read[layer])]


def adapter_keys(model: Any) -> Callable[[str], str]:
    """Return a function that maps a parameter's name to its key in an adapter file.

    When PEFT loads a key, it renames it as transformers renames the keys of a published checkpoint. In a few
    architectures that would spoil a name that is already right, so the key is stored with the renaming reversed.
    """
    renamings = _renamings(model)
    undoings = [each.reverse_transform() for each in reversed(renamings)]

    def key_of(name: str) -> str:
        key = name.replace(".default", "").replace("lora_magnitude_vector.weight", "lora_magnitude_vector")
        if ".lora_" not in key or key.endswith(_renamed(key, renamings)):
            return PREFIX + key
        undone = (_renamed(key, [step]) for step in undoings)
        return PREFIX + next((each for each in undone if _renamed(each, renamings) == key), key)

    return key_of


def _adapter_config(path: str) -> dict[str, Any]:
    return read_mapping(model_file(path, CONFIG) or Path(path, CONFIG))


def _renamings(model: Any) -> list[Any]:
    conversions = (
        get_model_conversion_mapping(model) if get_checkpoint_conversion_mapping(model.config.model_type) else []
    )
    return [each for each in conversions if isinstance(each, WeightRenaming)]


def _renamed(key: str, renamings: list[Any]) -> str:
    return rename_source_key(key, renamings, [])[0]


def _shapes(path: str) -> dict[str, tuple[int, ...]]:
    try:
        with safe_open(adapter_weights(path), "pt") as stored:
            return {key: tuple(stored.get_slice(key).get_shape()) for key in stored.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise InputError(f"{path}/{WEIGHTS} is damaged ({first_line(error)}). Copy or download it again.") from None
