"""The module that backends wrap: a batch goes in, and summed losses come out."""

import inspect
import sys
from collections.abc import Iterator
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from treadle.model import attention
from treadle.model.loss import CrossEntropy, Head
from treadle.types import Batch, Loss


class Scorer(nn.Module):
    """With `packed`, the model's backbone runs once on all examples, and the head on targets alone.
    Without it, the model's own forward pass runs on one example at a time."""

    def __init__(self, model: Any, packed: bool, dtype: torch.dtype) -> None:
        super().__init__()
        self.model = model
        self.packed, self.compute_dtype = packed, dtype
        self.cross_entropy = CrossEntropy.of(model.config.get_text_config())
        self._has_router = has_router(model.config)
        self._options = {"use_cache": False} | ({"output_router_logits": True} if self._has_router else {})
        self._takes_positions = "position_ids" in inspect.signature(model.forward).parameters
        if packed:
            model.set_attn_implementation(attention.NAME)
            model.get_output_embeddings().__class__ = Head

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """`loss` is summed over targets. A router's `aux_loss` is not additive, so it is found for each example and
        weighted by its targets."""
        with torch.autocast(batch.input_ids.device.type, self.compute_dtype, self.compute_dtype != torch.float32):
            loss, router_losses = self._packed(batch) if self.packed else self._one_at_a_time(batch)
        if not self._has_router:
            return {"loss": loss}
        weighted = (value * count for value, count in zip(router_losses, batch.target_counts, strict=True))
        return {"loss": loss, "aux_loss": sum(weighted, torch.zeros_like(loss))}

    def _packed(self, batch: Batch) -> tuple[Tensor, list[Any]]:
        output = self.model.base_model(
            input_ids=batch.input_ids[None],
            position_ids=batch.position_ids[None],
            treadle_boundaries=attention.boundaries(batch.lengths, batch.input_ids.device),
            **self._options,
        )
        hidden = output.last_hidden_state[0]
        if len(batch.target_index) < len(hidden):
            hidden = hidden.index_select(0, batch.target_index)
        loss = self.model.get_output_embeddings()(hidden, partial(self.cross_entropy, batch.target_ids))
        if not self._has_router:
            return loss, []
        balance = sys.modules[type(self.model).__module__].load_balancing_loss_func
        by_example = zip(*(layer.split(batch.lengths) for layer in output.router_logits), strict=True)
        return loss, [balance(layers, self.model.num_experts, self.model.num_experts_per_tok) for layers in by_example]

    def _one_at_a_time(self, batch: Batch) -> tuple[Tensor, list[Any]]:
        losses, router_losses = [], []
        for tokens, targets in zip(_slices(batch.lengths), _slices(batch.target_counts), strict=True):
            ids = batch.input_ids[None, tokens]
            positions = {"position_ids": batch.position_ids[None, tokens]} if self._takes_positions else {}
            # Without a mask, transformers would take a reset of the positions for a new example.
            output = self.model(input_ids=ids, attention_mask=torch.ones_like(ids), **positions, **self._options)
            logits = output.logits[0, batch.target_index[targets] - tokens.start].float()
            losses.append(nn.functional.cross_entropy(logits, batch.target_ids[targets], reduction="sum"))
            router_losses.append(0 if getattr(output, "aux_loss", None) is None else output.aux_loss)
        return torch.stack(losses).sum(), router_losses


class NextToken:
    """The objective of pretraining and fine-tuning: cross-entropy per target token."""

    def __init__(self, config: Any) -> None:
        text = config.get_text_config()
        # As in transformers, the router's loss is minimised only if the configuration asks for it.
        self.router_weight = text.router_aux_loss_coef if has_router(config) and text.output_router_logits else 0.0

    def denominator(self, batch: Batch) -> int:
        return len(batch.target_ids)

    def __call__(self, model: nn.Module, batch: Batch) -> Loss:
        sums = model(batch)
        return Loss(sums["loss"] + self.router_weight * sums["aux_loss"] if self.router_weight else sums["loss"], sums)


def has_router(config: Any) -> bool:
    text = config.get_text_config()
    experts = (
        getattr(text, key, None) or 0
        for key in ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
    )
    return hasattr(text, "router_aux_loss_coef") and hasattr(text, "output_router_logits") and max(experts) > 1


def _slices(lengths: tuple[int, ...]) -> Iterator[slice]:
    return (slice(stop - length, stop) for stop, length in zip(accumulate(lengths), lengths, strict=True))
