"""Giving a model a score head in place of its vocabulary, as transformers' sequence classifiers have one.

A configuration describes the head in transformers' own keys, so whatever builds a model from it builds the head too.
"""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers.utils import cached_file

from treadle.errors import InputError
from treadle.files import seed_for
from treadle.model.architecture import CLASSIFIER_SUFFIX, SCORE, classifier_class
from treadle.recipe.parsing import read_mapping
from treadle.types import REWARD_HEAD, ScoreHead

PROBLEM_TYPES = {
    "single": "single_label_classification",
    "multi": "multi_label_classification",
    "number": "regression",
    "reward": "regression",
}
VOCABULARY_HEADS = ("lm_head.", "embed_out.")  # the names of a language model's head, which a score head replaces
FIRST_SCORE_SIZE = 0.1  # the standard deviation of a new head's scores, if the hidden state's values are near 1


def head_of(settings: Mapping[str, Any]) -> ScoreHead | None:
    """Return the score head that a configuration's keys describe, or None for a language model."""
    if not any(name.endswith(CLASSIFIER_SUFFIX) for name in settings.get("architectures") or ()):
        return None
    names = {int(number): str(name) for number, name in (settings.get("id2label") or {}).items()}
    labels, problem = tuple(names[number] for number in sorted(names)), settings.get("problem_type")
    if len(labels) == 1:
        is_number = problem == "regression" and labels != REWARD_HEAD.labels
        return ScoreHead("number", labels) if is_number else REWARD_HEAD
    return ScoreHead("multi" if problem == PROBLEM_TYPES["multi"] else "single", labels or numbered_labels(2))


def numbered_labels(count: int) -> tuple[str, ...]:
    """Return the names that transformers gives to labels which have none."""
    return tuple(f"LABEL_{number}" for number in range(count))


def head_in_files(path: str) -> ScoreHead | None:
    """Return the score head whose weights a whole model's files hold, or None if they hold a language model."""
    return head_of(read_mapping(Path(cached_file(path, "config.json"))))


def with_score_head(config: Any, head: ScoreHead) -> Any:
    """Return a copy of the configuration whose model has this head. Raise InputError if transformers has no such
    model, since no other program could then open the result. A vision-language model gets transformers' generic one."""
    remedy = "Choose a base such as Llama, Qwen, Gemma or Mistral, or teach this one to write labels with finetune."
    if not (kind := classifier_class(config)):
        raise InputError(f"transformers has no sequence classifier for {config.model_type} models. {remedy}")
    config = copy.deepcopy(config)
    config.architectures, config.problem_type = [kind.__name__], PROBLEM_TYPES[head.kind]
    config.id2label = dict(enumerate(head.labels))
    config.label2id = {name: number for number, name in enumerate(head.labels)}
    with torch.device("meta"):
        layer = getattr(kind(copy.deepcopy(config)), SCORE, None)
    if type(layer) is not nn.Linear or layer.bias is not None:
        raise InputError(f"{kind.__name__} does not score its last token with one linear layer. {remedy}")
    return config


def draw_head(head: Any, seed: int, modules: list[nn.Module]) -> None:
    """Give a new score head its weights, if it is among `modules`. They depend only on the seed and on its shape."""
    if head in modules:
        generator = torch.Generator().manual_seed(seed_for(seed, "score head"))
        values = torch.randn(head.weight.shape, generator=generator) * FIRST_SCORE_SIZE / head.in_features**0.5
        head.weight.data = values.to(head.weight.device)


def no_vocabulary(path: str, head: ScoreHead) -> InputError:
    """Return the error for a model with a score head that is given to something which needs it to write text."""
    what = "a reward model" if head.kind == "reward" else "a classifier"
    uses = ", and rl.rewards takes it as a reward" if head.kind == "reward" else ""
    return InputError(
        f"{path} is {what}, whose head gives scores and no tokens. Name a language model here, such as the one that "
        f"it was trained from. `treadle predict` and `treadle eval` run {what}{uses}."
    )
