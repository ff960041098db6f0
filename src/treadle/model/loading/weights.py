"""Loading a model's weights from safetensors files, or initialising them from a seed."""

import copy
import json
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D
from transformers.utils import cached_file

from treadle.errors import InputError, first_line
from treadle.files import content_hash, digest, seed_for
from treadle.model.architecture import SCORE, auto_class, has_score_head, language_model, output_head
from treadle.model.experts import is_experts
from treadle.model.loading import snapshots
from treadle.model.loading.score_head import VOCABULARY_HEADS, head_in_files, head_of
from treadle.model.loading.ternary_layout import TernaryLayout
from treadle.model.loading.ternary_weights import canonical_latent, unpack

log = logging.getLogger(__name__)

PICKLES = (".bin", ".pt", ".pth", ".ckpt")
LATENT = "latent"
"""The variant name in the files of a ternary model's float weights, so that no other program loads them by mistake."""


def weight_file_names(variant: str | None) -> tuple[str, str]:
    """Return the names that transformers gives to a single weights file and to the index of a sharded checkpoint."""
    infix = f".{variant}" if variant else ""
    return f"model{infix}.safetensors", f"model.safetensors.index{infix}.json"


def variant_of(path: str, config: Any) -> str | None:
    """Return `LATENT` if the model is ternary and its latent float weights are stored, and otherwise None."""
    names = weight_file_names(LATENT) if TernaryLayout.of(config) else ()
    found = (
        cached_file(snapshots.with_weights(path), name, _raise_exceptions_for_missing_entries=False) for name in names
    )
    return LATENT if any(found) else None


def weight_files(path: str, variant: str | None = None) -> list[Path]:
    """Return the local paths of a model's safetensors files, downloading them first if they are on the Hub."""
    find: Callable = partial(cached_file, path, _raise_exceptions_for_missing_entries=False)
    snapshots.with_weights(path)
    single_name, index_name = weight_file_names(variant)
    if single := find(single_name):
        return [Path(single)]
    if not (index := find(index_name)):
        is_local = Path(path).is_dir() and not snapshots.origin_of(path)  # Pickles are never downloaded.
        is_lost = is_local and not any(file.suffix in PICKLES for file in Path(path).iterdir())
        remedy = (
            "Copy it again, or use its run."
            if is_lost
            else "treadle never unpickles weights: convert .bin files first."
        )
        raise InputError(f"{snapshots.public_name(path)} has no model.safetensors. {remedy}")
    try:
        files = {name: find(name) for name in sorted(set(json.loads(Path(index).read_bytes())["weight_map"].values()))}
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{index} is damaged. Copy or download the model again.") from None
    if missing := [name for name, file in files.items() if not file]:
        raise InputError(f"{path} lacks {missing[0]}, which its index lists. Copy or download the model again.")
    return [Path(file) for file in files.values()]


def base_fingerprint(path: str, cache: Path, variant: str | None = None) -> str:
    """Return a hash of a model's configuration and weight files."""
    settings = json.loads(Path(cached_file(path, "config.json")).read_bytes())
    settings.pop("transformers_version", None)
    return digest(settings, [content_hash(file, cache) for file in weight_files(path, variant)])


def weights_fingerprint(path: str, cache: Path) -> str:
    """Return a hash of a model's weight files. Unlike `base_fingerprint`, it survives edits to the configuration."""
    return digest([content_hash(file, cache) for file in weight_files(path)])


def is_mxfp4(quantization: Any) -> bool:
    """Return whether a `quantization_config` is MXFP4. Such weights are accepted and dequantised, because gpt-oss is
    published in no other form and a float holds each of its values exactly."""
    return isinstance(quantization, dict) and quantization.get("quant_method") == "mxfp4"


def _is_stored_in_mxfp4(path: str) -> bool:
    return is_mxfp4(json.loads(Path(cached_file(path, "config.json")).read_bytes()).get("quantization_config"))


def refuse_mxfp4_in_four_bits(path: str) -> None:
    """Raise InputError if a model that is to be held in NF4 is stored in MXFP4."""
    if _is_stored_in_mxfp4(path):
        raise InputError(f"{path} is in MXFP4, which bitsandbytes can't take. Use model.load_in_4bit=false.")


def load_pretrained(
    path: str,
    config: Any,
    dtype: torch.dtype,
    trust_remote_code: bool,
    vocab_size: int | None = None,
    part: Any = None,
    **options: Any,
) -> Any:
    """Load a model from safetensors files, and raise InputError if any of its weights is missing.

    `vocab_size` grows the embeddings. `part` is a model class that has only some of the modules, so that only their
    weights are read. A ternary model comes with latent float weights, in layers that a `Quantizer` has yet to convert.
    A score head that the files lack is left for the caller to fill.
    """
    variant, layout = variant_of(path, config), TernaryLayout.of(config)
    files = weight_files(path, variant)
    kind = (
        subclass_with_hook(part or type(build_empty(config, trust_remote_code)), layout.add_parameters)
        if layout
        else part
    )
    if "quantization_config" in options:
        refuse_mxfp4_in_four_bits(path)
    if dequantizes := _is_stored_in_mxfp4(path):
        config = copy.deepcopy(config)
        config.quantization_config = {"quant_method": "mxfp4", "dequantize": True}
    try:
        is_packed = layout and not variant
        model, report = (kind or auto_class(config)).from_pretrained(
            None if is_packed else path,
            state_dict=_unpacked(files, config, trust_remote_code) if is_packed else None,
            variant=variant,
            config=config,
            dtype=dtype,
            use_safetensors=True,
            use_kernels=False,  # Otherwise transformers 5.27 fetches code from the hub, and undoes `fuse_layers`.
            trust_remote_code=trust_remote_code,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # to be reported below, by name
            **options,
        )
    except Exception as error:  # a truncated file, a missing library, a configuration that can't be built
        raise InputError(f"Can't load the weights of {path}: {first_line(error)}") from None
    _check_loading(report, path, config, is_whole=not part)
    if dequantizes:
        for parameter in model.parameters():  # transformers dequantises to bf16, whatever is asked for
            parameter.data = parameter.data.to(dtype)
        model._weight_conversions = None  # Otherwise saving would undo the dequantisation.
    if vocab_size:
        grow_embeddings(model, vocab_size)
    return model


def _check_loading(report: dict[str, Any], path: str, config: Any, is_whole: bool) -> None:
    """Raise InputError if transformers reports a weight that it did not fill, and warn of any that a whole model
    did not use."""
    unfilled = sorted([*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])])
    unused = sorted(report["unexpected_keys"])
    if has_new_head(path, config):
        unfilled = [name for name in unfilled if name != f"{SCORE}.weight"]
        unused = [name for name in unused if not any(head in name for head in VOCABULARY_HEADS)]
    if unfilled:
        raise InputError(
            f"{path} has no weights of the right shape for {unfilled[0]} ({len(unfilled)} in all), which would "
            "start at random. Check model.path and model.config."
        )
    if unused and is_whole:
        log.warning(
            "%d tensors of %s have no place in the model and are left out, such as %s.", len(unused), path, unused[0]
        )


def has_new_head(path: str, config: Any) -> bool:
    """Return whether the configuration asks for a score head other than any that the model's files hold."""
    return has_score_head(config) and head_of(vars(config)) != head_in_files(path)


def subclass_with_hook(kind: Any, change: Callable[[Any], None]) -> Any:
    """Return a subclass of the model class `kind` that calls `change` on each instance before its weights are
    loaded."""

    def construct(model: Any, *arguments: Any, **options: Any) -> None:
        kind.__init__(model, *arguments, **options)
        change(model)

    return type(kind.__name__, (kind,), {"__init__": construct, "__module__": kind.__module__})


def _unpacked(files: list[Path], config: Any, trust_remote_code: bool) -> dict[str, Tensor]:
    """Return the state dict of a packed ternary model, with latent float weights in place of the packed ones."""
    tensors = {name: tensor for file in files for name, tensor in load_file(file).items()}
    for name in [name.removesuffix("_scale") for name in tensors if name.endswith(".weight_scale")]:
        tensors[name] = canonical_latent(unpack(tensors[name]), 1 / tensors.pop(f"{name}_scale").float())
    names = (name for name, _ in build_empty(config, trust_remote_code).named_parameters())
    # Packing folded the trained scales into the weights' own, so they start again at 1.
    return tensors | {name: torch.zeros(1) for name in names if name.endswith(".log_scale")}


def grow_embeddings(model: Any, vocab_size: int) -> None:
    """Add rows to the embeddings and the output head. They start at the mean of the old rows, so a new token starts as
    an unremarkable one and nothing is random."""
    known = len(model.get_input_embeddings().weight)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        model.resize_token_embeddings(vocab_size, mean_resizing=False)
        for parameter in embedding_parameters(model):
            parameter[known:] = parameter[:known].mean(0, dtype=torch.float32)


def embedding_parameters(model: Any) -> list[nn.Parameter]:
    """Return the parameters of the input embeddings, and of the output head if that predicts tokens."""
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    return [parameter for end in ends if end is not None for parameter in end.parameters()]


def build_empty(config: Any, trust_remote_code: bool = False) -> Any:
    """Build the architecture on the meta device, where it has shapes but no weights."""
    layout = TernaryLayout.of(config)
    config = copy.deepcopy(config)  # `from_config` overwrites its dtype, from which `auto` chooses the precision
    try:
        with torch.device("meta"):
            model = auto_class(config).from_config(config, dtype=torch.float32, trust_remote_code=trust_remote_code)
            if layout:
                layout.add_parameters(model)
    except Exception as error:  # each architecture validates in its own way
        raise InputError(f"model.config does not make a valid model: {first_line(error)}") from None
    if output_head(model) is None:
        raise InputError(
            f"{type(model).__name__} does not say which of its layers is the head, so it can't be trained."
        )
    return model


def find_blocks(model: nn.Module) -> list[nn.Module]:
    """Return the transformer blocks, which are taken to be the language model's `ModuleList` with the most
    parameters."""
    lists = [module for module in language_model(model).modules() if isinstance(module, nn.ModuleList)]
    return list(max(lists, key=lambda layers: sum(p.numel() for p in layers.parameters()), default=[]))


def matching(names: Any, target: str) -> list[str]:
    """Return the names that equal `target` or end with it after a dot, which is how PEFT matches targets."""
    return [name for name in names if f".{name}".endswith(f".{target}")]


def kind_of(name: str) -> str:
    """Return a module's name with each list index replaced by `*`, as in `model.layers.*.mlp`."""
    return re.sub(r"\.\d+(?=\.|$)", ".*", name)


def is_mamba_mixer(module: nn.Module) -> bool:
    """Return whether this is a Mamba mixer, whose kernels read most of its layers' weights without calling the
    layers."""
    return bool(re.search("Mamba.*Mixer|H1Mixer", type(module).__name__))


def modules_outside(root: nn.Module, blocks: Sequence[nn.Module]) -> Iterator[nn.Module]:
    """Yield `root` and its descendants, children first, leaving out any of `blocks` that lie below it."""
    for child in root.children():
        if child not in blocks:
            yield from modules_outside(child, blocks)
    yield root


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed torch's random generator on the CPU, and restore its state afterwards."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def initialize(model: Any, seed: int, modules: Sequence[nn.Module]) -> None:
    """Give some modules of an empty model the architecture's own initial values.

    The values are drawn on the CPU, from `seed` and the name of the last module, so they do not depend on the device or
    on the number of processes.
    """
    unit = next(name for name, module in model.named_modules() if module is modules[-1])
    parts = (part for part in model.modules() if isinstance(part, PreTrainedModel))
    owners = {module: part for part in parts for module in part.modules()}  # the innermost, as in transformers
    made: dict[torch.Tensor, Any] = {}  # keeps tied weights tied
    for module in modules:
        for name, tensor in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            if tensor not in made:
                blank = torch.zeros_like(tensor, device="cpu")
                made[tensor] = nn.Parameter(blank, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else blank
            setattr(module, name, made[tensor])
    with seeded(seed_for(seed, "weights", unit)), torch.no_grad():
        for module in modules:
            owners.get(module, model)._init_weights(module)
            if isinstance(module, nn.RMSNorm):  # a ternary layer's extra norm, of which an architecture knows nothing
                module.reset_parameters()


def cast(modules: Sequence[nn.Module], compute_dtype: torch.dtype) -> None:
    """Cast trainable parameters to fp32, and frozen matrices to the compute dtype, to which autocast would otherwise
    convert them at every step."""
    for module in modules:
        for parameter in module.parameters(recurse=False):
            if not parameter.is_floating_point():  # four-bit weights
                continue
            can_be_narrow = isinstance(module, nn.Linear | nn.Embedding | Conv1D) or parameter.dtype == compute_dtype
            can_be_narrow |= is_experts(module) and parameter.ndim == 3
            parameter.data = parameter.data.to(
                compute_dtype if can_be_narrow and not parameter.requires_grad else torch.float32
            )


def embeddings_and_head(model: Any) -> set[str]:
    """Return the names of the parameters of every embedding layer and of the output head."""
    outer = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    found = {parameter for module in (*outer, output_head(model)) for parameter in module.parameters()}
    return {name for name, parameter in model.named_parameters() if parameter in found}


def hidden_matrices(model: Any) -> set[str]:
    """Return the names of the weights that Muon suits: those of linear layers and stacked experts, without the
    embeddings and the output head."""
    excluded = embeddings_and_head(model)
    return {
        name
        for name, parameter in model.named_parameters()
        if name not in excluded and (parameter.ndim == 2 or (parameter.ndim == 3 and "experts" in name))
    }
