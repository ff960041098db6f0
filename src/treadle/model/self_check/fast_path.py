"""Checking the fast path against the model's own forward pass, on a shrunken copy of the architecture.

A few tokens through the real model would not reveal a long sliding window or a high soft cap. The copy has a window of
a few tokens, caps near 1 and large logits, so that each of them changes the result.
"""

import copy
import math
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from treadle.errors import InputError, first_line
from treadle.model.architecture import as_language_model, text_modules
from treadle.model.attention.packed import UnsupportedError
from treadle.model.heads.predictions import Predictions
from treadle.model.loading.ternary_layout import linear_layers
from treadle.model.loading.weights import build_empty, kind_of, seeded
from treadle.model.self_check.small_copy import VOCABULARY, random_model, shrunken
from treadle.model.shared_prefix import SHORTEST
from treadle.model.unused_tokens import skip_in_last_block
from treadle.model.wrapper import ModelWithLoss
from treadle.types import Batch

LENGTHS = (13, 6, 6, 11)
TOLERANCE = 2e-4


def unsupported_reason(config: Any, seq_len: int, trust_remote_code: bool) -> str | None:
    """Return why this architecture can't take packed batches, or None if it can. Raise InputError if the model is not
    causal."""
    if seq_len > longest_packed(config):
        return "its rotary scaling depends on the longest example in a batch"
    try:
        with seeded(0), torch.enable_grad():
            own = random_model(shrunken(config), trust_remote_code)
            fast = copy.deepcopy(own)
            batch = _batch()
            expected = loss_and_gradients(ModelWithLoss(own, False, torch.float32), batch)
            sees_ahead = _sees_ahead(own)
    except Exception as error:  # any architecture, so any failure
        return f"no small copy could be built to check the fast path ({first_line(error):.80})"
    if sees_ahead:
        remedy = " Add model.config.is_decoder=true." if getattr(config, "is_decoder", None) is False else ""
        raise InputError(f"This {config.model_type} model is not causal: a token sees those after it.{remedy}")
    if absent := _kinds_of_module(build_empty(as_language_model(config), trust_remote_code)) - _kinds_of_module(own):
        return f"the small copy that checks the fast path lacks its {min(absent)}"
    if type(fast.get_output_embeddings()) is not nn.Linear:
        return "its head is not a plain linear layer"
    try:
        with torch.enable_grad():
            actual = loss_and_gradients(ModelWithLoss(fast, True, torch.float32), batch)
    except UnsupportedError as error:
        return str(error)
    except Exception as error:
        return f"it does not run on packed examples ({first_line(error):.80})"
    name = first_difference(actual, expected)
    return name and f"packing examples changes its {name}"


def first_difference(actual: dict[str, torch.Tensor], expected: dict[str, torch.Tensor]) -> str | None:
    """Return the name of the first result that differs by more than rounding, or None if all agree."""
    for name, value in expected.items():
        if not (actual[name] - value).square().sum() <= TOLERANCE**2 * value.square().sum():
            return name
    return None


def uncalled_linear_kinds(config: Any, trust_remote_code: bool) -> set[str]:
    """Return the kinds (see `kind_of`) of linear layer that a forward pass on text never calls, because the model reads
    their weights directly or does not use them. The set is empty if no small copy of the model can be run."""
    called = set()
    try:
        with seeded(0), torch.no_grad():
            model = random_model(shrunken(config), trust_remote_code)
            kinds = {layer: kind_of(name) for name, layer in linear_layers(model).items()}
            for layer in kinds:
                layer.register_forward_pre_hook(lambda layer, _: called.add(kinds[layer]))
            ModelWithLoss(model, False, torch.float32)(_batch())
    except Exception:  # any architecture, so any failure; `unsupported_reason` reports it
        return set()
    return set(kinds.values()) - called


def can_skip_in_last_block(config: Any, trust_remote_code: bool) -> bool:
    """Return whether the last block can skip the tokens that predict no target. It can't if its output is mixed across
    tokens again, as in a model that loops over its blocks."""
    ids, targets = torch.arange(1, 13), torch.tensor([5, 11])
    batch = Batch(ids, ids - 1, targets, targets, (len(ids),), (len(targets),))
    try:
        with seeded(0), torch.no_grad():
            wrapped = ModelWithLoss(random_model(shrunken(config), trust_remote_code), True, torch.float32)
            skip_in_last_block(wrapped.model)
            expected, wrapped.skips_unused_tokens = wrapped(batch, _logprobs)["all"], True
            return torch.allclose(wrapped(batch, _logprobs)["all"], expected, rtol=TOLERANCE, atol=TOLERANCE)
    except Exception:  # any architecture, so any failure; nothing is skipped then
        return False


def _logprobs(predictions: Predictions) -> dict[str, torch.Tensor]:
    return {"all": predictions.logprobs()}


def _kinds_of_module(model: Any) -> set[str]:
    """Return the class names of the language model's modules that have weights, except ternary layers' own norms."""
    modules = set(text_modules(model).values())
    modules -= {getattr(layer, "rms_norm", None) for layer in modules if type(layer) in (nn.Linear, Conv1D)}
    return {type(module).__name__ for module in modules if next(module.parameters(), None) is not None}


def _sees_ahead(model: Any) -> bool:
    """Return whether changing the last tokens changes the predictions for the first, which a causal model forbids."""
    ids, first = torch.randint(1, VOCABULARY, (2, 12)), torch.arange(6)
    ids[1, first] = ids[0, first]
    with torch.no_grad():
        batches = (Batch(each, torch.arange(12), first, first, (12,), (6,)) for each in ids)
        wrapped = ModelWithLoss(model, False, torch.float32)
        one, other = (wrapped(batch, _logprobs)["all"] for batch in batches)
    return not torch.allclose(one, other, rtol=1e-3, atol=1e-3)


def longest_packed(config: Any) -> float:
    """Return the length past which one example would change the RoPE scaling of all the others in its batch. It is
    infinite except with LongRoPE."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    return rope.get("original_max_position_embeddings", 0) if rope.get("rope_type") == "longrope" else math.inf


def _batch() -> Batch:
    ids = torch.randint(1, VOCABULARY, (sum(LENGTHS),))
    positions = torch.cat([torch.arange(length) for length in LENGTHS])
    targets = (positions >= 2).nonzero()[:, 0]
    counts = tuple(length - 2 for length in LENGTHS)
    ids = torch.where(positions < SHORTEST, ids[positions], ids)  # a shared prefix
    # Positions do not always show the boundaries: here they jump and restart within the last example.
    positions[SHORTEST - LENGTHS[-1] : -4] += LENGTHS[-2]
    positions[-4:] = torch.arange(4)
    return Batch(ids, positions, targets, ids.flip(0)[targets], LENGTHS, counts)


def loss_and_gradients(wrapped: ModelWithLoss, batch: Batch) -> dict[str, torch.Tensor]:
    sums = wrapped(batch)
    torch.stack(list(sums.values())).sum().backward()
    gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in wrapped.parameters()]
    return sums | {"gradients": torch.cat([gradient.flatten() for gradient in gradients])}
