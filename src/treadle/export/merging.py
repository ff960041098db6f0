"""Merging several LoRA adapters of one base into one model: the base, plus each adapter's update times its weight.

PEFT merges each adapter into the base alone, and the differences from the base are then summed. That is exact for any
ranks, targets and scalings, and also for trained token rows and whole modules, which PEFT's `add_weighted_adapter`
leaves out or refuses.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from treadle.checkpoint import trained_prompts
from treadle.checkpoint.metadata import ModelMetadata
from treadle.errors import InputError
from treadle.export.publishable import published_name, stages_of
from treadle.inference.saved import Saved
from treadle.model.loading.adapter_files import CONFIG, model_file, permission_files
from treadle.model.loading.config import set_tied
from treadle.model.loading.snapshots import public_name
from treadle.recipe.parsing import read_mapping
from treadle.wording import counted

MOST_ADAPTERS = 100
ALONE = "Export it on its own."


def checked_weights(weights: Sequence[float] | None, count: int) -> list[float] | None:
    """Return the weight of each of `count` models, or None for one model that is exported as it is.

    Several models without weights get equal shares.
    """
    if not 0 < count <= MOST_ADAPTERS:
        raise InputError(f"Name a model to export, or up to {MOST_ADAPTERS} adapters to merge.")
    if weights is None:
        return [1 / count] * count if count > 1 else None
    if isinstance(weights, str | Real) or not all(isinstance(each, Real) and math.isfinite(each) for each in weights):
        raise InputError(f"--weights must be a list of finite numbers, such as 0.7,0.3, and not {weights!r:.60}.")
    if len(weights) != count:
        values, adapters = counted(len(weights), "value"), counted(count, "adapter")
        raise InputError(f"--weights has {values} for {adapters}. Give one for each.")
    return [float(each) for each in weights]


@dataclass(frozen=True)
class Merge:
    """Some adapters with their weights. The first adapter supplies the tokenizer and the generation settings."""

    adapters: Sequence[Saved]
    weights: Sequence[float]
    cache: Path

    def check(self) -> None:
        """Raise InputError unless these are plain LoRA adapters of one base and one chat format."""
        first = self.adapters[0]
        for each in self.adapters:
            if each.base is None:
                raise InputError(f"{each.path} is a whole model, and only adapters are merged with weights. {ALONE}")
            settings = read_mapping(model_file(each.path, CONFIG) or Path(each.path, CONFIG))
            if settings.get("use_dora") or settings.get("peft_type") != "LORA":
                kind = "DoRA" if settings.get("use_dora") else settings.get("peft_type")
                raise InputError(f"{each.path} is a {kind} adapter, and only LoRA's updates add up. {ALONE}")
            if each.head:
                raise InputError(f"{each.path} has a head that its base lacks, so it has no update to weigh. {ALONE}")
            # An export always takes the float base, so QLoRA's adapters go with any others.
            replace(first, in_4bit=False).require_same_base(replace(each, in_4bit=False), self.cache, ALONE)
            ours, theirs = _chat_format(first), _chat_format(each)
            if part := next((part for part in ours if ours[part] != theirs[part]), None):
                raise InputError(
                    f"{first.path} and {each.path} differ in their {part}, and a model has one chat format. "
                    "Export each on its own."
                )

    def model(self, put_away: Callable[[list[nn.Module]], None], before_merging: Callable[[Any], None]) -> Any:
        """Return the merged model in fp32. The arguments are those of `Saved.weights`."""
        first, *others = self.adapters
        base = replace(first, path=str(first.base), base=None, checkpoint=None).weights(put_away)
        total = first.weights(put_away, before_merging)
        with torch.no_grad():
            for name, parameter in total.named_parameters():
                start = base.get_parameter(name)
                parameter.sub_(start).mul_(self.weights[0]).add_(start)
            for adapter, weight in zip(others, self.weights[1:], strict=True):
                _add_update(total, adapter.weights(put_away), base, weight)
        return total

    def metadata(self) -> ModelMetadata:
        """Return the merged model's metadata, and store the prompts that any adapter was trained on as its own."""
        all_metadata, stages = [each.metadata for each in self.adapters], list[dict[str, Any]]()
        for stage in chain.from_iterable(map(stages_of, all_metadata)):
            if stage not in stages:  # The adapters all list their base's stages.
                stages.append(stage)
        found = [trained_prompts.find(each.path, each.metadata.training_set, self.cache) for each in self.adapters]
        digests = np.unique(np.concatenate(found))
        sources = [file for each in self.adapters for file in permission_files(each.path)]
        trained_prompts.keep_in_cache(digests, self.cache, sources)
        adapters = [
            {"name": _published(each.path), "weight": weight, "step": each.metadata.step}
            for each, weight in zip(self.adapters, self.weights, strict=True)
        ]
        return ModelMetadata(
            seq_len=max((each.seq_len for each in all_metadata if each.seq_len), default=None),
            chat=self.adapters[0].metadata.chat,
            vocab_size=self.adapters[0].metadata.vocab_size,
            earlier_stages=stages,
            training_set=trained_prompts.name_of(digests),
            merged={"base": _published(str(self.adapters[0].base)), "adapters": adapters},
        )


def _chat_format(saved: Saved) -> dict[str, Any]:
    """Return the parts of a chat format that merged adapters must share. The day of training is not one."""
    settings, tokenizer = saved.chat_format.settings, saved.tokenizer
    return {
        "tokens": (tokenizer.get_vocab(), saved.vocab_size, tokenizer.eos_token, set(settings.special_tokens)),
        "chat template": (saved.is_chat, saved.is_chat and tokenizer.chat_template),
        "system prompt (data.system)": settings.system,
        "tokenizer.template_args": dict(settings.template_args),
    }


def _add_update(total: Any, merged: Any, base: Any, weight: float) -> None:
    """Add to `total` the weighted difference between one adapter's merged model and the base."""
    if _is_tied(total) and not _is_tied(merged):  # This adapter changes the embeddings and the head differently.
        head = total.get_output_embeddings()
        head.weight = nn.Parameter(head.weight.clone(), requires_grad=False)
        set_tied(total.config, False)
    for name, parameter in total.named_parameters():
        parameter.add_(merged.get_parameter(name) - base.get_parameter(name), alpha=weight)


def _is_tied(model: Any) -> bool:
    return model.get_output_embeddings().weight is model.get_input_embeddings().weight


def _published(folder: str) -> str:
    return published_name(public_name(str(Path(folder).absolute())))
