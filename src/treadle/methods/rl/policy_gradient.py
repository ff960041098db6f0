"""The advantages and the policy-gradient loss of GRPO, Dr. GRPO and RLOO, with clipping, CISPO or GSPO."""

import statistics
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import numpy as np
import torch
from torch import Tensor, nn

from treadle.distributed.ranks import Ranks
from treadle.recipe.schema import Rl
from treadle.types import Batch, Loss, Objective, to_device

LEAST_DEVIATION = 1e-4  # GRPO adds this to the rewards' standard deviation, as TRL does.
# How far the ratio may fall below 1 and rise above it, as in the papers of DAPO, MiniMax-M1 and GSPO.
CLIP_RANGES = {"clip": (0.2, 0.28), "cispo": (1.0, 4.0), "gspo": (3e-4, 4e-4)}
TRUSTED_WEIGHTS = 0.5, 5.0  # A token is left out if the trainer's probability over a server's is not within these.


def advantages(rewards: Sequence[float | None], kind: str) -> list[float]:
    """Return the advantage of each sample in one prompt's group.

    A sample whose reward is None gets an advantage of 0, and is left out of the others' baseline.
    """
    scored = [reward for reward in rewards if reward is not None]
    if len(set(scored)) < 2:
        return [0.0] * len(rewards)
    mean = statistics.mean(scored)
    scale = {
        "grpo": 1 / (statistics.stdev(scored) + LEAST_DEVIATION),
        "dr_grpo": 1,
        "rloo": len(scored) / (len(scored) - 1),  # which makes the mean that of the other samples
    }[kind]
    return [0.0 if reward is None else (reward - mean) * scale for reward in rewards]


def token_weight(settings: Rl, samples: int, reply_tokens: int) -> float:
    """Return the factor that gives the loss the normalisation of GRPO, Dr. GRPO or RLOO.

    The loop always divides by the step's reply tokens. The factor replaces that with the algorithm's own denominator.
    """
    own = {"grpo": reply_tokens, "dr_grpo": samples * settings.max_tokens, "rloo": samples}
    return reply_tokens / (own[settings.advantage] or 1)


class PolicyGradient(Objective):
    """The policy-gradient loss, with an optional KL penalty.

    It reads each token's `advantage` and the step's `token_weight` from the batch, and with a lag or a server also the
    `drawn_logprob`. If there is a KL penalty, `as_reference` returns a context in which the model has the reference's
    weights.
    """

    def __init__(self, settings: Rl, as_reference: Callable[[], AbstractContextManager[object]] | None) -> None:
        self._settings, self._as_reference = settings, as_reference
        low, high = CLIP_RANGES[settings.loss]
        self._lowest = 1 - (low if settings.clip_low is None else settings.clip_low)
        self._highest = 1 + (settings.clip_high or high)
        # These are log-probabilities by the `id` of the host's batch: the reference's, and those of the first update.
        self._reference: dict[int, Tensor] = {}
        self._first: dict[int, Tensor] = {}

    def prepare(self, model: nn.Module, batches: Sequence[Batch], device: torch.device, ranks: Ranks) -> None:
        self._first = {}
        if self._as_reference:
            with self._as_reference(), torch.no_grad(), torch.compiler.set_stance("force_eager"):
                self._reference = {id(batch): self._logprobs(model, batch.to(device)) for batch in batches}

    def denominator(self, batch: Batch) -> int:
        return len(batch.target_ids)

    def __call__(self, model: nn.Module, batch: Batch) -> Loss:
        settings, key, logprobs = self._settings, id(batch.on_host or batch), self._logprobs(model, batch)

        def field(name: str) -> Tensor:
            # A dummy batch has no targets, and still needs its backward pass, to keep the ranks in step.
            return logprobs.detach() if batch.is_dummy else batch.per_target(name)

        # Without a lag, the first update has the weights that sampled, and so a ratio of exactly 1.
        at_sampling = field("drawn_logprob") if settings.lag else self._first.setdefault(key, logprobs.detach())
        terms, is_clipped = self._surrogate(logprobs, logprobs - at_sampling, field("advantage"), batch)
        metrics = {"clipped_share": is_clipped.sum()} if settings.lag or settings.updates > 1 else {}
        if settings.engine and not settings.lag:  # With a lag, the ratio is against the server's probability already.
            correction = (at_sampling - field("drawn_logprob")).exp()
            terms = terms * correction.where(correction == correction.clamp(*TRUSTED_WEIGHTS), 0)
        if self._as_reference:
            gap = self._reference[key] - logprobs
            divergence = gap.expm1() - gap
            # The ratio multiplies the KL term too, to give the true KL's gradient.
            terms = terms + settings.kl * divergence * (logprobs - at_sampling).exp()
            metrics["kl"] = divergence.detach().sum()
        total = (terms * field("token_weight")).sum()
        return Loss(total, {"loss": total} | metrics)

    def _surrogate(self, logprobs: Tensor, log_ratio: Tensor, advantage: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return each token's loss, and whether its ratio was clipped."""
        if self._settings.loss == "gspo":  # This has the value of its example's mean, and that mean's gradient in all.
            log_ratio = _mean_by_example(log_ratio.detach(), batch) + (log_ratio - log_ratio.detach())
        ratio = log_ratio.exp()
        limited = ratio.detach().clamp(self._lowest, self._highest)
        if self._settings.loss == "cispo":
            return -limited * advantage * logprobs, ratio > self._highest
        is_clipped = limited * advantage < ratio * advantage
        return -limited.where(is_clipped, ratio) * advantage, is_clipped

    def _logprobs(self, model: nn.Module, batch: Batch) -> Tensor:
        temperature = self._settings.temperature
        return model(batch, lambda predictions: {"logprobs": predictions.at(temperature).logprobs()})["logprobs"]


def _mean_by_example(values: Tensor, batch: Batch) -> Tensor:
    """Return for each target the mean of the values of its example's targets, without waiting for the device."""
    counts = np.array(batch.target_counts)
    bounds = np.stack([counts.cumsum() - counts, counts.cumsum()]).repeat(counts, 1)
    starts, stops = to_device(torch.from_numpy(bounds), values.device)
    running = nn.functional.pad(values.cumsum(0), (1, 0))
    return (running[stops] - running[starts]) / (stops - starts)
