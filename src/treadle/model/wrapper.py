"""The module that backends wrap: a batch goes in, and summed losses come out."""

import inspect
import sys
from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate
from typing import Any, Self

import torch
from torch import Tensor, nn

from treadle.model import attention
from treadle.model.cpu.fused_layers import fuse_layers
from treadle.model.head import CrossEntropy, Head, SoftTargets, divergence_from
from treadle.model.matmul import autocast
from treadle.model.shared_prefix import places, shared_prefix
from treadle.types import Batch, Loss

_TAUGHT_SUMS = ("mixed", "loss", "distill_loss")


class ModelWithLoss(nn.Module):
    """With `packed`, the model's backbone runs once on all examples, and the head on targets alone.
    Without it, the model's own forward pass runs on one example at a time.

    A `teacher` is a frozen part of this module, so every backend places and shards it as it does the model.
    """

    def __init__(self, model: Any, packed: bool, dtype: torch.dtype) -> None:
        super().__init__()
        self.model = model
        self.teacher: ModelWithLoss | None = None
        self.packed, self.compute_dtype = packed, dtype
        self.cross_entropy = CrossEntropy.of(model.config.get_text_config())
        self.shares_prefix = True
        self.even_rows = False  # whether the run's examples all have one length
        self.flex_windows: tuple[int, ...] = ()  # of the layers that train through FlexAttention; 0 is no window
        self._has_router = has_router(model.config)
        self._options = {"use_cache": False} | ({"output_router_logits": True} if self._has_router else {})
        self._takes_positions = "position_ids" in inspect.signature(model.forward).parameters
        if packed:
            model.set_attn_implementation(attention.NAME)
            fuse_layers(model)
            if not isinstance(head := model.get_output_embeddings(), Head):
                head.__class__ = Head

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.teacher:
            self.teacher.eval()
        return self

    def forward(self, batch: Batch, teaching: tuple[float, float] | None = None) -> dict[str, Tensor]:
        """`loss` is summed over targets. A router's `aux_loss` is not additive, so it is found for each example and
        weighted by its targets. `teaching`, the teacher's weight and temperature, adds `distill_loss` and `mixed`."""
        score = self._packed if self.packed else self._one_at_a_time
        with autocast(batch.input_ids.device, self.compute_dtype):
            sums, router_losses = score(batch, teaching)
        if not self._has_router:
            return sums
        weighted = (value * count for value, count in zip(router_losses, batch.target_counts, strict=True))
        return sums | {"aux_loss": sum(weighted, torch.zeros_like(sums["loss"]))}

    def _packed(self, batch: Batch, teaching: tuple[float, float] | None) -> tuple[dict[str, Tensor], list[Any]]:
        taught = self.teacher._teach(batch) if teaching and self.teacher else None
        hidden, output = self._hidden_at_targets(batch)
        head, loss = self.model.get_output_embeddings(), partial(self.cross_entropy, batch.target_ids)
        if taught and teaching:
            terms = taught(lambda scores: head(hidden, partial(loss, soft=SoftTargets(scores, *teaching))))
            sums = dict(zip(_TAUGHT_SUMS, terms, strict=True))
        else:
            sums = {"loss": head(hidden, loss)}
        if not self._has_router:
            return sums, []
        balance = sys.modules[type(self.model).__module__].load_balancing_loss_func
        by_example = zip(*(layer.split(batch.lengths) for layer in output.router_logits), strict=True)
        # Without a mask, transformers counts tokens with `bincount`, which waits for the device.
        masks = torch.ones_like(batch.input_ids[None]).split(batch.lengths, 1)
        sizes = self.model.num_experts, self.model.num_experts_per_tok
        return sums, [balance(layers, *sizes, mask) for layers, mask in zip(by_example, masks, strict=True)]

    def _one_at_a_time(self, batch: Batch, teaching: tuple[float, float] | None) -> tuple[dict[str, Tensor], list[Any]]:
        losses, divergences, router_losses = [], [], []
        if teaching and self.teacher:
            teacher_scores = self.teacher._teach(batch)(lambda scores: scores(slice(None)))
        for targets, logits, output in self._logits_by_example(batch):
            losses.append(nn.functional.cross_entropy(logits, batch.target_ids[targets], reduction="sum"))
            if teaching:
                divergences.append(divergence_from(teacher_scores[targets], logits, teaching[1])[0])
            router_losses.append(0 if getattr(output, "aux_loss", None) is None else output.aux_loss)
        loss = torch.stack(losses).sum()
        if not teaching:
            return {"loss": loss}, router_losses
        divergence = torch.stack(divergences).sum()
        terms = loss.lerp(divergence, teaching[0]), loss, divergence
        return dict(zip(_TAUGHT_SUMS, terms, strict=True)), router_losses

    @torch.no_grad()
    def _teach(self, batch: Batch) -> Callable[[Callable], Any]:
        """Returns a function that lends this model's scores, by range of targets, to the function that it is given.
        They are only lent because a sharded head is whole only while its forward pass lasts."""
        if not self.packed:
            logits = torch.cat([logits for _, logits, _ in self._logits_by_example(batch)])
            return lambda use: use(logits.__getitem__)
        hidden, head = self._hidden_at_targets(batch)[0], self.model.get_output_embeddings()
        return lambda use: head(hidden, lambda *operands: use(partial(self.cross_entropy.scores, *operands)))

    def _hidden_at_targets(self, batch: Batch) -> tuple[Tensor, Any]:
        ids, positions, targets = batch.input_ids, batch.position_ids, batch.target_index
        prefix = shared_prefix(batch) if self.shares_prefix and ids.is_cpu and not self._has_router else 0
        if prefix:
            kept, source = places(batch.lengths, prefix)
            ids, positions, targets = ids[kept], positions[kept], source[targets]
        # Evaluation compiles nothing, and FlexAttention must be compiled.
        flex_windows = self.flex_windows if torch.is_grad_enabled() else ()
        bounds = attention.boundaries(batch.lengths, ids.device, prefix, self.even_rows, flex_windows)
        output = self.model.base_model(
            input_ids=ids[None], position_ids=positions[None], treadle_boundaries=bounds, **self._options
        )
        hidden = output.last_hidden_state[0]
        return hidden.index_select(0, targets) if prefix or len(targets) < len(hidden) else hidden, output

    def _logits_by_example(self, batch: Batch) -> Iterator[tuple[slice, Tensor, Any]]:
        for tokens, targets in zip(_slices(batch.lengths), _slices(batch.target_counts), strict=True):
            ids = batch.input_ids[None, tokens]
            positions = {"position_ids": batch.position_ids[None, tokens]} if self._takes_positions else {}
            # Without a mask, transformers would take a reset of the positions for a new example.
            output = self.model(input_ids=ids, attention_mask=torch.ones_like(ids), **positions, **self._options)
            yield targets, output.logits[0, batch.target_index[targets] - tokens.start].float(), output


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
        return self._with_router(sums["loss"], sums)

    def _with_router(self, total: Tensor, sums: dict[str, Tensor]) -> Loss:
        return Loss(total + self.router_weight * sums["aux_loss"] if self.router_weight else total, sums)


def has_router(config: Any) -> bool:
    text = config.get_text_config()
    return hasattr(text, "router_aux_loss_coef") and hasattr(text, "output_router_logits") and expert_count(text) > 1


def expert_count(text_config: Any) -> int:
    keys = "num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"
    return max(getattr(text_config, key, None) or 0 for key in keys)


def _slices(lengths: tuple[int, ...]) -> Iterator[slice]:
    return (slice(stop - length, stop) for stop, length in zip(accumulate(lengths), lengths, strict=True))
