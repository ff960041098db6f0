"""One forward pass over the KV cache, with its draws, by the fastest route that a model has on its device."""

from collections.abc import Callable
from collections.abc import Sequence as Many
from functools import cached_property
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from treadle.inference.engine.draws import Draw, next_tokens, scored
from treadle.inference.engine.graphs import DecodingGraphs
from treadle.inference.engine.requests import Token
from treadle.inference.engine.scheduler import Sequence
from treadle.inference.served import Served
from treadle.model.attention.kv_cache import CacheStep, KvCache, Span
from treadle.model.decoding.native import NativeDecoder
from treadle.model.heads.chunked_loss import MIN_CHUNK_ROWS
from treadle.model.heads.predictions import Predictions
from treadle.model.vision.layout import Stretch
from treadle.types import to_device

Logits = Callable[[slice], Tensor]
"""A function that returns the logits of some of a pass's targets."""


class Passes:
    """Runs the passes of one model, natively on a CPU, as CUDA graphs, or else through the model's own modules."""

    def __init__(self, served: Served, cache: KvCache) -> None:
        self.served, self._cache = served, cache
        self._addresses: list[object] = []  # where the weights lay in the last round; the graphs read from there

    def begin_round(self, served: Served) -> None:
        """Take up weights that may have changed. The graphs stay only if they would read the right ones."""
        self.served, wrapped = served, served.wrapped
        if not served.sharded and self._graphs:
            tensors = chain(wrapped.model.parameters(), wrapped.model.buffers())
            is_ternary = any(hasattr(module, "quantizer") for module in wrapped.model.modules())  # Its copies move.
            addresses = [object() if is_ternary else wrapped.revision, *(tensor.data_ptr() for tensor in tensors)]
            if addresses != self._addresses:
                self._graphs.forget()
            self._addresses = addresses

    def end_round(self, served: Served) -> None:
        """Go back to the model as it is between rounds, and drop the native decoder that was made for its weights."""
        self.served = served
        vars(self).pop("_native", None)

    def forget_graphs(self) -> None:
        """Drop any graphs that have been recorded, because the cache that they read is about to move."""
        if graphs := vars(self).get("_graphs"):
            graphs.forget()

    def dummy_pass(self) -> KvCache:
        """Run one token through the model, to learn the shapes of its cache or to keep in step with other ranks."""
        (cache := KvCache(self.served.device)).reserve(1, 1)
        self._forward(CacheStep(cache, [Span(0, 0, 0, 1)]), to_device(torch.tensor([0]), self.served.device))
        return cache

    def run(self, work: Many[tuple[Sequence, Span]], allowed: dict[int, np.ndarray]) -> list[tuple[Sequence, Token]]:
        """Run one pass, and return the next token of each sequence whose last known token was in it.

        `allowed` has the bits of the constrained sequences, by their place in `work`.
        """
        ids = list(chain.from_iterable(each.tokens[span.past : span.past + span.new] for each, span in work))
        logits, choose = self._replayed_logits(work, ids), None
        if logits is None:
            logits = self._eager_logits(work, ids)
        elif self._graphs:
            choose = self._graphs.choose
        draws = [Draw(each.request, each.generator) if is_due(each, span) else None for each, span in work]
        tokens = next_tokens(logits, draws, allowed, choose)
        return [(work[row][0], token) for row, token in tokens.items()]

    @cached_property
    def _native(self) -> NativeDecoder | None:
        return None if self.served.sharded else NativeDecoder.of(self.served.wrapped, self.served.device)

    @cached_property
    def _graphs(self) -> DecodingGraphs | None:
        return DecodingGraphs(self._forward, self._cache) if self.served.records_graphs else None

    def _replayed_logits(self, work: Many[tuple[Sequence, Span]], ids: list[int]) -> Tensor | None:
        """Return the padded logits from a graph, or None if there is none for this pass.

        A graph only adds one token to each sequence. It scores no prompt, and encodes no picture.
        """
        if self.served.sharded is not None or len(ids) != len(work) or any(each.unscored for each, _ in work):
            return None
        stretches = _stretches(work)
        if any(each.within for each in stretches) or not self._graphs:
            return None
        longest = max(each.place.size for each, _ in work if each.place)
        return self._graphs.logits([span for _, span in work], ids, longest, [each.shift for each in stretches])

    def _eager_logits(self, work: Many[tuple[Sequence, Span]], ids: list[int]) -> Tensor:
        """Return the logits after each span, and score any of the pass's tokens that belong to a scored prompt."""
        step = CacheStep(self._cache, [span for _, span in work], _stretches(work))
        tokens = to_device(torch.tensor(ids), self.served.device)
        more_targets: list[int] = []
        to_score, offset = [], 0
        for each, span in work:
            if positions := range(max(span.past, each.unscored.start), min(span.past + span.new, each.unscored.stop)):
                to_score.append((each, len(work) + len(more_targets), len(positions)))
                more_targets += [offset + position - span.past for position in positions]
            offset += span.new

        def use(logits: Logits) -> Tensor:
            for sequence, first, count in to_score:
                score_prompt(sequence, logits, first, count)
            return logits(slice(len(work)))

        if step.pictures or not self._native or not self._native.takes(len(ids)):
            return self._forward(step, tokens, more_targets, use)
        logits, targets = self._native.logits_of(step, tokens), step.batch(tokens, more_targets).target_index
        return use(lambda rows: logits(targets[rows]))

    def _forward(
        self,
        step: CacheStep,
        ids: Tensor,
        more_targets: Many[int] = (),
        use: Callable[[Logits], Tensor] = lambda logits: logits(slice(None)),
    ) -> Tensor:
        """Run the model's own modules on `ids` with the KV cache, and return the result of `use`."""

        def ask(predictions: Predictions) -> dict[str, Tensor]:
            return {"used": predictions.with_logits(use)}

        # Every pass has a different shape, so compiling the blocks would cost more time than it saves.
        with torch.compiler.set_stance("force_eager"):
            return (self.served.sharded or self.served.wrapped)(step.batch(ids, more_targets), ask, cache=step)["used"]


def _stretches(work: Many[tuple[Sequence, Span]]) -> list[Stretch]:
    """Return what the pass takes of each sequence's pictures, or nothing if no sequence has any."""
    has_pictures = any(each.pictures for each, _ in work)
    return [Stretch(each.pictures, span.past, span.new) for each, span in work] if has_pictures else []


def is_due(sequence: Sequence, span: Span) -> bool:
    """Return whether a span reaches its sequence's last known token, so that the next one is to be chosen."""
    return span.past + span.new == len(sequence.tokens)


def score_prompt(sequence: Sequence, logits: Logits, first: int, count: int) -> None:
    """Score the next `count` tokens of a sequence's prompt, from the logits of the targets that begin at `first`."""
    for start in range(first, first + count, MIN_CHUNK_ROWS):
        rows, done = logits(slice(start, min(start + MIN_CHUNK_ROWS, first + count))), len(sequence.prompt_scores)
        sequence.prompt_scores += scored(
            rows, sequence.tokens[done + 1 : done + 1 + len(rows)], sequence.request.alternatives
        )
