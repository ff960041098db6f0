"""The self-checks of generation: a small copy of the model must give the same logits with treadle's KV cache as in its
own forward pass, and with its weights in 16 bits as in 32."""

import logging
from typing import Any

import torch
from torch import Tensor

from treadle.errors import first_line
from treadle.model import device_check
from treadle.model.attention.kv_cache import CacheStep, KvCache, Span
from treadle.model.decoding.compact_weights import narrow
from treadle.model.device_check import CPU
from treadle.model.heads.predictions import Predictions
from treadle.model.loading.weights import seeded
from treadle.model.self_check import small_copy
from treadle.recipe import Recipe
from treadle.types import Batch

log = logging.getLogger(__name__)

LENGTH = 12
STARTS = (LENGTH + 3, 1)  # the first cache slots of two sequences, which lie apart and out of order
PASSES = [{0: 7}, {0: 1, 1: 3}, {0: 1, 1: 6}, {0: 1, 1: 1}, {1: 1, 0: 1}]  # each pass's new tokens, by sequence
TOLERANCE, NARROW_TOLERANCE = 1e-3, 1e-5


def takes_cache(config: Any, trust_remote_code: bool, device: torch.device, dtype: torch.dtype) -> bool:
    """Return whether the KV cache works for an architecture that is on the fast path, and warn if it does not."""
    try:
        with seeded(0), torch.no_grad():
            reason = _difference(config, trust_remote_code, device, dtype)
    except Exception as error:  # any architecture, or a kernel that this device lacks
        reason = f"fails ({first_line(error):.120})"
    if reason:
        log.warning("Using transformers' generate, one prompt at a time: in the self-check, the KV cache %s.", reason)
    return not reason


def takes_narrow_weights(config: Any, trust_remote_code: bool) -> bool:
    """Return whether an architecture computes the same in fp32 when its matrices are held in 16 bits. It does not if
    its code reads a layer's weight, or that weight's type, by itself."""
    recipe = Recipe().replace({"model.trust_remote_code": trust_remote_code})
    try:
        with seeded(0), torch.no_grad():
            model = device_check.small_model(config, recipe, torch.bfloat16)
            wrapped = device_check.small_trainee(model, recipe, CPU, torch.float32).module.eval()
            batch = _whole_sequences(torch.randint(1, small_copy.VOCABULARY, (2, LENGTH)))
            exact = wrapped(batch, _logits)["logits"]
            narrow(wrapped.modules())
            return bool((wrapped(batch, _logits)["logits"] - exact).norm() <= NARROW_TOLERANCE * exact.norm())
    except Exception:  # any architecture, so any failure
        return False


def _whole_sequences(ids: Tensor) -> Batch:
    positions, lengths = torch.arange(LENGTH).repeat(len(ids)), (LENGTH,) * len(ids)
    return Batch(ids.flatten(), positions, torch.arange(ids.numel()), ids.flatten(), lengths, lengths)


def _difference(config: Any, trust_remote_code: bool, device: torch.device, dtype: torch.dtype) -> str | None:
    """Describe how far the cached logits are from the model's own, or return None if rounding explains it."""
    recipe = Recipe().replace({"model.trust_remote_code": trust_remote_code})
    model, ids = device_check.small_model(config, recipe, dtype), torch.randint(1, small_copy.VOCABULARY, (2, LENGTH))

    def own_logits(device: torch.device, dtype: torch.dtype) -> Tensor:
        own = device_check.small_trainee(model, recipe, device, dtype).module
        return own(_whole_sequences(ids).to(device), _logits)["logits"].view(2, LENGTH, -1)

    exact = own_logits(CPU, torch.float32)
    rounded = exact if (device, dtype) == (CPU, torch.float32) else own_logits(device, dtype)
    fast = device_check.small_trainee(model, recipe, device, dtype, packed=True).module
    (cache := KvCache(device)).reserve(max(STARTS) + LENGTH, len(STARTS))
    past, actual = [0, 0], torch.zeros_like(exact)
    for counts in PASSES:
        step = CacheStep(cache, [Span(STARTS[row], row, past[row], new) for row, new in counts.items()])
        tokens = torch.cat([ids[row, past[row] : past[row] + new] for row, new in counts.items()]).to(device)
        for row, logits in zip(counts, fast(step.batch(tokens), _logits, cache=step)["logits"], strict=True):
            past[row] += counts[row]
            actual[row, past[row] - 1] = logits
    made = actual.any(-1)
    rounding, error = ((each - exact)[made].norm() / exact[made].norm() for each in (rounded, actual))
    is_close = error <= TOLERANCE + device_check.ROUNDING_FACTOR * rounding
    return None if is_close else f"changes the logits by {error:.1%}"


def _logits(predictions: Predictions) -> dict[str, Tensor]:
    return {"logits": predictions.with_logits(lambda logits: logits(slice(None)).float().cpu())}
