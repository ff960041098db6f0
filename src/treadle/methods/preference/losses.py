"""The losses of preference tuning: DPO, IPO, SimPO and ORPO on pairs, and KTO on labelled replies."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid

from treadle.data.batching.batches import mask_common_prefix, select_examples
from treadle.distributed.mesh import DATA
from treadle.distributed.ranks import Ranks
from treadle.evaluation.heads.measures import accuracy_of
from treadle.recipe.schema import Preference
from treadle.types import Batch, Loss, Objective, to_device


def reply_logprobs(model: nn.Module, batch: Batch, settings: Preference) -> Tensor:
    """Return the log-probability of each example's reply, summed over its tokens.

    If the loss cancels the tokens with which both replies of a pair start, they are left out to save computing logits.
    """
    if settings.shared_prefix_cancels and not batch.is_dummy:
        batch = mask_common_prefix(batch.on_host or batch).to(batch.input_ids.device)
    if batch.is_dummy and settings.loss != "kto":  # Off the fast path, each example gathers the sharded weights.
        batch = replace(batch, lengths=(1, sum(batch.lengths) - 1), target_counts=(0, 0))
    logprobs = model(batch, lambda predictions: {"logprobs": predictions.logprobs()})["logprobs"]
    return torch.stack([each.sum() for each in logprobs.split(batch.target_counts)])


class _PreferenceLoss(Objective):
    """The base of the preference losses, which are averaged over pairs or labelled replies and not over tokens.

    `reference` holds the reference model's log-probability of each reply, indexed by the example's number.
    """

    is_per_token = False

    def __init__(self, settings: Preference, reference: np.ndarray) -> None:
        self._settings, self._reference = settings, reference

    def denominator(self, batch: Batch) -> int:
        return 0 if batch.is_dummy else len(batch.group_sizes)

    def _log_ratios(self, logprobs: Tensor, batch: Batch) -> Tensor:
        """Return each reply's log-probability minus the reference's, or unchanged if the loss has no reference."""
        if not self._settings.has_reference:
            return logprobs
        return logprobs - _tensor_for(batch, self._reference[[extras["number"] for extras in batch.extras]])

    def _summed(self, losses: Tensor, margins: Tensor) -> Loss:
        terms = {"loss": losses, "accuracy": accuracy_of(margins), "margin": margins.detach()}
        sums = {name: values.sum() for name, values in terms.items()}
        return Loss(sums["loss"], sums, terms)


class Pairwise(_PreferenceLoss):
    """The DPO, IPO, SimPO and ORPO losses. In a batch, each chosen reply is followed by its rejected one."""

    def __call__(self, model: nn.Module, batch: Batch) -> Loss:
        logprobs, settings, beta = reply_logprobs(model, batch, self._settings), self._settings, self._settings.beta
        if batch.is_dummy:  # it still needs its backward pass, to keep this rank in step with the others
            return self._summed(logprobs[:0], logprobs[:0])
        counts = _tensor_for(batch, batch.target_counts)
        scores = self._log_ratios(logprobs, batch) / (1 if settings.loss == "dpo" else counts)
        if settings.loss == "orpo":  # the log of the odds
            scores = scores - torch.log(-torch.expm1(scores.clamp(max=-1e-7)))
        lead = scores[0::2] - scores[1::2]
        if settings.loss == "ipo":
            losses = (lead - 1 / (2 * beta)).square()
        elif settings.loss == "orpo":
            losses = -beta * logsigmoid(lead)
        else:
            losses = -logsigmoid(beta * lead - settings.target_margin)
        return self._summed(losses - settings.sft_loss_weight * (logprobs / counts)[0::2], beta * lead)


class Kto(_PreferenceLoss):
    """The KTO loss. In a batch, each labelled reply is followed by a mismatched one, which only the baseline uses."""

    _baseline = 0.0

    def prepare(self, model: nn.Module, batches: Sequence[Batch], device: torch.device, ranks: Ranks) -> None:
        """Estimate the KL baseline as the mean log-ratio of the mismatched replies.

        The mean is taken over the whole step, so that it does not depend on the size of a micro-batch.
        """
        total = torch.zeros((), device=device)
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            for batch in batches:
                mismatched = (batch if batch.is_dummy else select_examples(batch, slice(1, None, 2))).to(device)
                logprobs = reply_logprobs(model, mismatched, self._settings)
                total += 0 if batch.is_dummy else self._log_ratios(logprobs, mismatched).sum()
        ratios, count = ranks.sum([float(total), sum(map(self.denominator, batches))], DATA)
        self._baseline = max(0.0, ratios / max(1, count))

    def __call__(self, model: nn.Module, batch: Batch) -> Loss:
        if batch.is_dummy:
            return self._summed(*[reply_logprobs(model, batch, self._settings)[:0]] * 2)
        settings, own = self._settings, select_examples(batch.on_host or batch, slice(0, None, 2))
        own, is_good = own.to(batch.input_ids.device), [each["label"] for each in own.extras]
        logprobs = reply_logprobs(model, own, settings)
        margins = settings.beta * (self._log_ratios(logprobs, own) - self._baseline)
        margins = margins * _tensor_for(batch, [1 if good else -1 for good in is_good])
        weights = _tensor_for(
            batch, [settings.desirable_weight if good else settings.undesirable_weight for good in is_good]
        )
        likelihoods = logprobs * _tensor_for(batch, np.divide(is_good, own.target_counts))
        return self._summed(weights * (1 - margins.sigmoid()) - settings.sft_loss_weight * likelihoods, margins)


def _tensor_for(batch: Batch, values: Sequence[float] | np.ndarray) -> Tensor:
    return to_device(torch.tensor(values, dtype=torch.float32), batch.input_ids.device)
