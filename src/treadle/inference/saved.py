"""Opening the model that a command is given: a run, a checkpoint, a model or adapter folder, or a Hub id."""

import logging
import os
import re
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import nn
from transformers import GenerationConfig, PreTrainedModel

from treadle.checkpoint.metadata import BUFFERS, ModelMetadata, has_its_weights
from treadle.checkpoint.run_folder import RunFolder
from treadle.checkpoint.shards import Checkpoint, is_checkpoint, newest_checkpoint, open_checkpoint
from treadle.data.chat.chat_format import ChatFormat, ChatSettings, check_template_args
from treadle.data.chat.tokenizer import load_tokenizer, read_template, with_pad_token, with_plain_template
from treadle.data.store.encoding import cache_of
from treadle.distributed.ranks import Ranks
from treadle.errors import InputError, first_line
from treadle.files import content_hash, digest
from treadle.model.architecture import config_for_tensors, has_score_head, text_modules
from treadle.model.cpu import kernels
from treadle.model.cpu.matmul import use_fastest_linears
from treadle.model.decoding.cache_check import takes_narrow_weights
from treadle.model.decoding.compact_weights import make_int8_for_inference, make_ternary_for_inference, narrow
from treadle.model.decoding.shared_weights import sharing_copy
from treadle.model.loading.adapter_files import (
    adapted_stacks,
    adapter_base,
    adapter_head,
    adapter_names,
    adapter_tensors,
    adapter_weights,
    base_folder,
    model_file,
    require_own_base,
    stored_metadata,
)
from treadle.model.loading.by_block import BlockLoader, is_large, load_by_block
from treadle.model.loading.config import is_tied, set_tied, stored_config
from treadle.model.loading.score_head import head_of, no_vocabulary, with_score_head
from treadle.model.loading.snapshots import local_folder
from treadle.model.loading.stored_embeddings import has_head
from treadle.model.loading.ternary_layout import TernaryLayout
from treadle.model.loading.ternary_weights import canonicalize_latent
from treadle.model.loading.weights import (
    base_fingerprint,
    build_empty,
    cast,
    grow_embeddings,
    initialize,
    load_pretrained,
    modules_outside,
    variant_of,
    weights_fingerprint,
)
from treadle.model.quantization.four_bit import load_in_four_bits, preload_bitsandbytes
from treadle.pictures.processor import PictureProcessor
from treadle.recipe import Recipe
from treadle.recipe.parsing import Overrides, leaves, overridden, parse_overrides
from treadle.recipe.schema import known_keys
from treadle.types import ScoreHead

log = logging.getLogger(__name__)

LOADING_KEYS = (
    *("model.path", "model.config", "model.revisions", "model.trust_remote_code"),
    *("tokenizer.path", "tokenizer.chat_template", "tokenizer.template_args", "data.system", "data.max_pixels"),
)
RUNNING_KEYS = ("train.device", "train.precision", "train.int8", "train.cuda_graphs", "model.load_in_4bit")
_IDLE_IN_INFERENCE = re.compile(
    r"^_|drop|router_aux|output_router_logits|use_cache|transformers_version"
)  # config keys

Location = str | os.PathLike[str]


def command_settings(
    overrides: Overrides | None, command: str, *more_keys: str, options: Mapping[str, Any] = {}
) -> Recipe:
    """Return the recipe that holds the overrides of a command which runs a saved model.

    Most recipe keys mean nothing to such a command, so any but `LOADING_KEYS` and `more_keys` raises InputError.
    `options` are the keys that the command's own options stand for.
    """
    changes = dict(leaves(parse_overrides(overrides or ())))
    if twice := changes.keys() & options.keys():
        raise InputError(f"{min(twice)} is given both as a key and as an option. Keep one.")
    changes |= options
    keys = (*LOADING_KEYS, *more_keys)
    if unused := [key for key in changes if key in known_keys() and not key.startswith(keys)]:
        raise InputError(f"{unused[0]} has no effect on `treadle {command}`, which takes {', '.join(keys)}.")
    # A recipe accepts 4-bit and int8 weights only together with LoRA, as they can't be trained.
    is_quantised = changes.get("model.load_in_4bit") or changes.get("train.int8")
    return Recipe.from_dict(overridden({"lora": {}} if is_quantised else {}, changes))


@dataclass(frozen=True)
class Saved:
    """A saved model or adapter with its config, tokenizer and metadata. The weights are loaded on request."""

    path: str
    base: str | None  # the base model, if `path` holds an adapter
    checkpoint: Checkpoint | None
    config: Any
    chat_format: ChatFormat
    metadata: ModelMetadata
    trust_remote_code: bool
    in_4bit: bool  # whether the base model runs in 4 bits, as it did in QLoRA training

    @classmethod
    def find(cls, location: Location, recipe: Recipe, may_score: bool = False) -> "Saved":
        """Locate a saved model, and open everything but its weights.

        `recipe` holds the `model` and `tokenizer` keys that were given on the command line. A model with a score head
        is refused unless the caller says that it `may_score`, as most commands need a model that writes text.
        """
        path, checkpoint = _resolve(str(location), recipe)
        trust, metadata = recipe.model.trust_remote_code, stored_metadata(path)
        base = _base_of(path, recipe)
        config = stored_config(path if base is None else base, metadata.config | recipe.model.config, trust)
        if head := (adapter_head(path) if base else None) or head_of(vars(config)):
            if not may_score:
                raise no_vocabulary(str(location), head)
            config = with_score_head(config, head)
        if base is not None:
            config = config_for_tensors(config, checkpoint.tensors if checkpoint else adapter_names(path))
            require_own_base(path, base, cache_of(recipe.data))
            if metadata.config.get("tie_word_embeddings") is False:
                set_tied(config, False)
        elif checkpoint and not head and is_tied(config) and has_head(config, checkpoint.tensors, trust):
            set_tied(config, False)
        tokenizer_path = path if base is None or model_file(path, "tokenizer_config.json") else base
        tokenizer = load_tokenizer(recipe.tokenizer.path or tokenizer_path, trust)
        tokenizer = tokenizer if recipe.tokenizer.path else with_plain_template(tokenizer, metadata)
        if recipe.tokenizer.chat_template:
            tokenizer.chat_template = read_template(recipe.tokenizer.chat_template)
        tokenizer = with_pad_token(tokenizer) if head else tokenizer
        check_template_args(tokenizer, recipe.tokenizer.template_args)
        processor = PictureProcessor.find([path, base], config, tokenizer, recipe.data.max_pixels, trust)
        chat_format = ChatFormat(tokenizer, ChatSettings.stored_in(metadata).under(recipe), processor=processor)
        was_qlora = base is not None and (metadata.recipe or {}).get("model", {}).get("load_in_4bit", False)
        in_4bit = recipe.model.load_in_4bit if recipe.sets("model.load_in_4bit") else was_qlora
        if in_4bit and base is None:
            raise InputError(f"model.load_in_4bit is for an adapter's base, and {path} is no adapter. Leave it out.")
        return cls(path, base, checkpoint, config, chat_format, metadata, trust, in_4bit)

    @property
    def tokenizer(self) -> Any:
        return self.chat_format.tokenizer

    @property
    def head(self) -> ScoreHead | None:
        """The score head of a reward model or a classifier, or None for a model that writes text."""
        return head_of(vars(self.config))

    @property
    def is_chat(self) -> bool:
        """Whether the model answers chat messages, rather than only continuing text."""
        return self.metadata.chats_with(self.tokenizer)

    @property
    def vocab_size(self) -> int:
        return self.metadata.vocab_size or self.config.get_text_config().vocab_size

    def require_input(self, is_chat: bool, place: str) -> None:
        """Raise InputError if treadle trained this model's score head on chats and `place` has text, or the reverse."""
        if self.metadata.head and is_chat != self.metadata.chat:
            trained = "chats" if self.metadata.chat else "plain texts"
            fields = "messages, or prompt and completion" if self.metadata.chat else "a field called text"
            raise InputError(
                f"{place}: {self.path} was trained on {trained}, and reads nothing else. Give it {fields}."
            )

    def fingerprint(self, cache: Path) -> str:
        """Return a digest of the model's weights. For an adapter, it covers the base model's weights too."""
        if self.checkpoint or self.base:
            files = (
                sorted(self.checkpoint.path.glob("*.safetensors")) if self.checkpoint else [adapter_weights(self.path)]
            )
            return digest(
                [content_hash(file, cache) for file in files], self.base and base_fingerprint(self.base, cache)
            )
        return base_fingerprint(self.path, cache, variant_of(self.path, self.config))

    def load(self, device: torch.device, dtype: torch.dtype, in_int8: bool = False, keeps_adapter: bool = False) -> Any:
        """Return a transformers model that is ready for inference, and computes as it did in training.

        An adapter stays unmerged below fp32 and on a quantised base, because rounding the merged weights would turn
        most of them back into those of the base model. It also stays so where its base can then be held in 16 bits,
        and with `keeps_adapter`.
        """
        if in_int8:
            self._require_int8_support()
        narrows = self._takes_narrow_weights(device, dtype)
        is_apart = dtype != torch.float32 or self.in_4bit or in_int8 or keeps_adapter
        stays_unmerged = self.base is not None and (is_apart or (narrows and self._is_plain_lora))

        def put_on_device(modules: list[nn.Module]) -> None:
            cast([module.requires_grad_(False) for module in modules], dtype)
            for parameter in (each for module in modules for each in module.parameters(recurse=False)):
                parameter.data = parameter.data.to(device)
            # The modules outside the blocks may hold a tower, whose code reads the types of its weights.
            if (
                narrows
                and self.base is None
                and not (self.chat_format.processor and isinstance(modules[-1], PreTrainedModel))
            ):
                narrow(modules)

        if stays_unmerged:
            model = self._with_unmerged_adapter(self._base_model(device, dtype, self.metadata.vocab_size))
        else:
            model = self.weights(put_away=put_on_device)
        self._compact([model], device, dtype, in_int8, narrows)
        return model

    def load_with(
        self, adapters: Sequence["Saved"], device: torch.device, dtype: torch.dtype, in_int8: bool = False
    ) -> list[Any]:
        """Return this model and then each of `adapters`, as `load` does, but with one copy of their base's weights.

        This model is that base, or another adapter of it. Each adapter must have passed `require_same_base`.
        """
        if not adapters:
            return [self.load(device, dtype, in_int8)]
        everyone = [self, *adapters]
        for each in everyone if in_int8 else ():
            each._require_int8_support()
        base, models = self._base_model(device, dtype, None).requires_grad_(False), []
        for each in everyone:
            with sharing_copy(base, each._adapter_names if each.base else ()) as model:
                if each.metadata.vocab_size:
                    grow_embeddings(model, each.metadata.vocab_size)
                models.append(each._with_unmerged_adapter(model) if each.base else each._ready_for_inference(model))
        del base  # Its float weights can then be freed as they are quantised.
        are_plain = all(each._is_plain_lora for each in everyone if each.base)
        self._compact(models, device, dtype, in_int8, are_plain and self._takes_narrow_weights(device, dtype))
        return models

    def require_same_base(self, adapter: "Saved", cache: Path, apart: str = "Give it a server of its own.") -> None:
        """Raise InputError unless `adapter` can share this model's weights or base. `apart` is the error's advice."""
        own = self.base or self.path
        if adapter.base is None:
            raise InputError(f"{adapter.path} is a whole model, and no adapter. {apart}")
        if not Path(own).samefile(adapter.base) and (
            is_checkpoint(Path(own)) or weights_fingerprint(own, cache) != weights_fingerprint(adapter.base, cache)
        ):
            raise InputError(f"The base of the adapter {adapter.path} is {adapter.base}, and not {own}. {apart}")
        if TernaryLayout.of(self.config):
            raise InputError(f"{own} is ternary, so the adapter {adapter.path} can't share its weights. {apart}")
        if adapter.in_4bit != self.in_4bit:
            raise InputError(
                f"Of {self.path} and {adapter.path}, only one runs on a 4-bit base. Add model.load_in_4bit=false."
            )
        ours, theirs = self.config.to_dict(), adapter.config.to_dict()
        for key in sorted(ours.keys() | theirs.keys()):
            if ours.get(key) != theirs.get(key) and not _IDLE_IN_INFERENCE.search(key):
                raise InputError(f"{self.path} and {adapter.path} differ in model.config.{key}. {apart}")

    def _compact(
        self, models: Sequence[Any], device: torch.device, dtype: torch.dtype, in_int8: bool, narrows: bool
    ) -> None:
        """Put the models' weights on the device, in the form in which they are to run. Shared weights stay shared."""
        for model in models:
            if not narrows:
                cast(list(model.modules()), dtype)
            # transformers' own `to` refuses 4-bit weights, even if they are on that device already.
            nn.Module.to(model, device)
            if layout := TernaryLayout.of(model.config):
                make_ternary_for_inference(model, layout, device, dtype)
        if in_int8:
            make_int8_for_inference(models, device, dtype, self.trust_remote_code)
        if narrows:
            narrow(module for model in models for name, module in text_modules(model).items() if "lora_" not in name)
            for model in models:
                use_fastest_linears(model)  # These take weights that are narrower than their inputs.

    def _require_int8_support(self) -> None:
        if self.in_4bit or TernaryLayout.of(self.config) or (self.base and not self._is_plain_lora):
            raise InputError("train.int8 takes a float model, with no adapter or with plain LoRA. Leave it out.")

    @property
    def _adapter_names(self) -> Collection[str]:
        """The names of the tensors that the adapter stores."""
        return self.checkpoint.tensors if self.checkpoint else adapter_names(self.path)

    @property
    def _is_plain_lora(self) -> bool:
        """Whether the adapter's low-rank terms are all on the blocks' linear layers, and need no other work."""
        is_unusual = re.compile(r"lora_(magnitude|embedding)|lora_B.*bias|(lm_head|embed_out)\.lora_").search
        return not adapted_stacks(self.path) and not any(map(is_unusual, self._adapter_names))

    def _takes_narrow_weights(self, device: torch.device, dtype: torch.dtype) -> bool:
        """Return whether to hold in 16 bits the matrices that are stored so, although the arithmetic is fp32."""
        may_gain = (device.type, dtype) == ("cpu", torch.float32) and not self.in_4bit and bool(kernels.library())
        is_narrow = getattr(self.config, "dtype", None) in (torch.bfloat16, torch.float16)
        return may_gain and is_narrow and takes_narrow_weights(self.config, self.trust_remote_code)

    def weights(
        self,
        put_away: Callable[[list[nn.Module]], None],
        before_merging: Callable[[Any], None] = lambda model: None,
    ) -> Any:
        """Return the model in fp32, with any adapter merged into it.

        Ternary layers are left as ordinary linear layers, with latent weights that no rounding can move to another
        sign. `before_merging` is called with the model while its adapter is still unmerged.

        A float model that is large for this host's memory is read one block at a time. `put_away` is then called with
        each block's modules, so that it can move them to a device or to disk.
        """
        if self.checkpoint and self.base is None:
            model = build_empty(self.config, self.trust_remote_code)
            initialize(model, 0, list(modules_outside(model, [])))  # This fills the buffers that are not stored.
            buffers = load_file(file) if (file := self.checkpoint.path / BUFFERS).exists() else {}
            trained, wanted = self.checkpoint.weights(), dict(model.named_parameters())
            stored = buffers | trained
            for name in sorted(trained.keys() | wanted.keys()):
                if name not in wanted or name not in stored or stored[name].shape != wanted[name].shape:
                    problem = f"{self.path} has no weights" if name in wanted else "The model has no place"
                    raise InputError(f"{problem} for {name}, in that shape. Check model.config.")
            model.load_state_dict(stored, strict=False)
        else:
            path, trust, vocab_size = self.base or self.path, self.trust_remote_code, self.metadata.vocab_size
            if not TernaryLayout.of(self.config) and is_large(self.config, trust):
                model = load_by_block(BlockLoader(path, self.config, torch.float32, trust, vocab_size), put_away)
            else:
                model = load_pretrained(path, self.config, torch.float32, trust, vocab_size)
        if self.base is not None:
            adapted = self._attach_adapter(model)
            before_merging(model)
            model = _merged(model, adapted)
        if layout := TernaryLayout.of(self.config):
            by_row, tied = layout.scale == "row", layout.tied and not layout.head
            for layer in layout.layers(model).values():
                canonicalize_latent(layer, layout.dtype, by_row)
            replace(layout, precision="fp32", tied=tied, scale="row" if by_row else None).store_in(model.config)
        return self._ready_for_inference(model)

    def _base_model(self, device: torch.device, dtype: torch.dtype, vocab_size: int | None) -> Any:
        """Load the model on which adapters are put."""
        base, trust = self.base or self.path, self.trust_remote_code
        preload_bitsandbytes()
        if self.in_4bit:
            return load_in_four_bits(base, self.config, dtype, trust, vocab_size, device)
        return load_pretrained(base, self.config, dtype, trust, vocab_size, device_map={"": device})

    def _with_unmerged_adapter(self, model: Any) -> Any:
        from treadle.model.lora.adapters import use_own_layers

        self._attach_adapter(model)
        # Only LoRA's low-rank terms stay unmerged. PEFT's other wrappers hold whole modules or embedding rows, which
        # replace those of the base model.
        for name, module in list(model.named_modules()):
            if hasattr(module, "unload_and_optionally_merge_module") and not hasattr(module, "lora_A"):
                model.set_submodule(name, module.unload_and_optionally_merge_module(True, False, None))
        use_own_layers(model)
        return self._ready_for_inference(model)

    def _ready_for_inference(self, model: Any) -> Any:
        """Freeze a loaded model, put it in eval mode, and bring its config and generation config up to date."""
        # PEFT's copies of `modules_to_save` have their own configs, which would miss a later change of the attention
        # implementation.
        shared = {type(each): each for each in (model.config, model.config.get_text_config())}
        for module in model.modules():
            if type(own := vars(module).get("config")) in shared:
                module.config = shared[type(own)]
        if model_file(self.path, "generation_config.json"):
            try:
                model.generation_config = GenerationConfig.from_pretrained(self.path)
            except (OSError, ValueError) as error:
                raise InputError(f"{self.path}/generation_config.json can't be used: {first_line(error)}") from None
        if (
            not has_score_head(model.config)
            and model.get_output_embeddings().weight is not model.get_input_embeddings().weight
        ):
            set_tied(model.config, False)
        return model.requires_grad_(False).eval()

    def _attach_adapter(self, model: Any) -> Any:
        """Attach the adapter to `model` in place, and return PEFT's wrapper around the model."""
        from peft import PeftConfig, get_peft_model, set_peft_model_state_dict

        if not self.checkpoint:
            adapter_weights(self.path)  # This raises InputError if the adapter's weights are missing.
        preload_bitsandbytes()
        config = PeftConfig.from_pretrained(self.path)
        # The base model's weights have been checked already, and PEFT would warn if its name has changed.
        config.base_model_name_or_path = None
        warnings.filterwarnings("ignore", ".*ensure_weight_tying")  # treadle stores both of two tied modules
        try:
            if self.checkpoint:
                tensors = adapter_tensors(model, self.checkpoint.weights(), config.modules_to_save)
                report = set_peft_model_state_dict(adapted := get_peft_model(model, config), tensors)
            else:
                report = (adapted := get_peft_model(model, config)).load_adapter(
                    self.path, "default", torch_device="cpu"
                )
        except Exception as error:  # The file may be truncated, or the adapter trained on another base model.
            raise InputError(f"Can't put the adapter {self.path} on {self.base}: {first_line(error)}") from None
        if unexpected := [key for key in report.unexpected_keys if ".lora_" in key or ".token_adapter." in key]:
            raise InputError(f"The adapter {self.path} has {unexpected[0]}, for which {self.base} has no place.")
        return adapted


def _merged(model: Any, adapted: Any) -> Any:
    """Return the model with its LoRA adapter merged into the weights."""
    uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
    for layer in [module.base_layer for module in model.modules() if hasattr(module, "lora_A")]:
        # Merging would also change the weight that is tied to this one.
        if uses[vars(layer)["_parameters"].get("weight")] > 1:
            layer.weight = nn.Parameter(layer.weight.clone())
    return adapted.merge_and_unload()


def _base_of(path: str, recipe: Recipe) -> str | None:
    """Return the folder of an adapter's base model, or None if `path` holds no adapter.

    If the base model has moved since training, `model.path` says where it is now.
    """
    base, moved = adapter_base(path), recipe.model.path
    if moved and base is None:
        raise InputError(f"model.path names an adapter's base, and {path} is no adapter. Leave it out.")
    if base and not moved and Path(base).is_absolute() and not Path(base).exists():
        raise InputError(f"The base of the adapter {path} is no longer at {base}. Add model.path=ITS_NEW_PLACE.")
    return _resolve(moved, recipe)[0] if moved else base_folder(path, recipe.model.revisions)


def _resolve(path: str, recipe: Recipe) -> tuple[str, Checkpoint | None]:
    """Return the local folder that a model's name stands for, and the opened checkpoint if that folder is one.

    A run's folder stands for its `final/`, or for its newest checkpoint if `final/` has no weights.
    """
    folder = Path(path).expanduser()
    if folder.suffix.lower() == ".gguf":
        raise InputError(f"{path} is for llama.cpp. treadle opens the run that it came from, or its hf export.")
    if is_checkpoint(folder):
        return str(folder), open_checkpoint(folder, Ranks())
    if not (run := RunFolder(folder)).is_run:
        return str(folder) if folder.exists() else local_folder(path, recipe.model.revisions), None
    checkpoint = None if has_its_weights(run.final) else newest_checkpoint(run.checkpoints, Ranks())
    chosen = checkpoint.path if checkpoint else run.final
    if not chosen.is_dir():
        raise InputError(f"The run {path} has neither final/ nor a checkpoint yet.")
    log.info("Using %s", chosen)
    return str(chosen), checkpoint
