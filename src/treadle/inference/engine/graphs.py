"""CUDA graphs of decoding, which replace a pass's thousands of kernel launches with two.

A batch is padded to one of a few sizes. One graph of that size runs the model, and a second chooses the tokens. The
host makes the second one's random numbers while the first is running.
"""

import logging
from collections import Counter
from collections.abc import Callable, Hashable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from treadle.errors import first_line
from treadle.inference.engine.draws import Mode, choose
from treadle.model.attention.kv_cache import CacheStep, KvCache, PaddedStep, Span
from treadle.model.cuda import graphs

log = logging.getLogger(__name__)

SIZES = (1, 4, 16, 32, 64, 128)  # Larger batches are padded to a multiple of the last.
SHORTEST_BOUND = 512  # the least bound on the sequences' lengths; larger ones are powers of two
EAGER_PASSES = 4  # Recording a graph takes as long as this many passes, so a shape must have had them first.


class Graph(NamedTuple):
    inputs: Tensor
    output: Tensor
    replay: graphs.Work


def padded_size(sequences: int) -> int:
    return next((size for size in SIZES if size >= sequences), -(-sequences // SIZES[-1]) * SIZES[-1])


class DecodingGraphs:
    """The graphs of one model on one KV cache. A shape is recorded once it recurs, and checked against an eager run."""

    def __init__(self, forward: Callable[[CacheStep, Tensor], Tensor], cache: KvCache) -> None:
        """`forward` takes a step and its token ids, and returns the logits."""
        self._forward, self._cache, self._recorder = forward, cache, graphs.Recorder()
        self._graphs: dict[Hashable, Graph] = {}
        self._logits: dict[int, Tensor] = {}  # by size, where the model's graphs leave them for the draws' graphs
        self._uses = Counter[Hashable]()
        self.is_on = True

    def forget(self) -> None:
        """Drop the graphs. Call this when any tensor that they read has moved."""
        if self._graphs:
            self._recorder.renew()
        self._graphs, self._logits = {}, {}
        self._uses.clear()

    def logits(self, spans: list[Span], ids: list[int], longest: int) -> Tensor | None:
        """Return the padded logits of a pass that adds one token to each sequence, or None if it must run eagerly.

        `longest` is a length that none of the sequences will pass soon.
        """
        cache, size = self._cache, padded_size(len(spans))
        bound = 1 << (max(SHORTEST_BOUND, longest) - 1).bit_length()
        blank = np.array([0, cache.slots, cache.rows, 0]).repeat(size).reshape(-1, size)
        values = blank.copy()
        values[0, : len(ids)], values[1:, : len(ids)] = ids, np.array(spans).T[:3]

        def work(inputs: Tensor) -> Tensor:
            logits = self._forward(PaddedStep(cache, inputs[1:], bound), inputs[0])
            if size not in self._logits:
                self._logits[size] = torch.empty_like(logits)
            return self._logits[size].copy_(logits)

        return self._run((size, bound), work, torch.from_numpy(values), torch.from_numpy(blank), cache.states)

    def choose(self, settings: Tensor, mode: Mode) -> Tensor | None:
        """Return the draws from the logits that `logits` has just returned, or None if they must be made eagerly."""
        logits = self._logits[len(settings)]
        results = (
            [] if (len(logits), mode.name) in self._graphs else [logits.new_empty(len(logits), 2, dtype=torch.float32)]
        )

        def work(inputs: Tensor) -> Tensor:
            return results[0].copy_(choose(logits, inputs, mode))

        return self._run((len(logits), mode.name), work, settings, settings.new_ones(()), [])

    def _run(
        self, key: Hashable, work: Callable[[Tensor], Tensor], values: Tensor, blank: Tensor, changed: list[Tensor]
    ) -> Tensor | None:
        """Replay the graph of `work` on `values`, and return its output. `changed` are tensors that it updates."""
        if graph := self._graphs.get(key):
            graph.inputs.copy_(values.pin_memory() if graph.inputs.is_cuda else values, non_blocking=True)
            graph.replay()
            return graph.output
        self._uses[key] += 1
        if not self.is_on or self._uses[key] <= EAGER_PASSES:
            return None
        before = [tensor.to("cpu", copy=True) for tensor in changed]

        def undo() -> None:
            for tensor, earlier in zip(changed, before, strict=True):
                tensor.copy_(earlier)

        try:
            if graph := self._checked_graph(work, values.to(self._cache.device, copy=True), blank, undo):
                self._graphs[key] = graph
                return graph.output
            reason = "a replay gives other values"
        except RuntimeError as error:  # a model that waits for the device, or too little memory
            reason = f"recording fails ({first_line(error):.120})"
        log.warning("Generation goes on without CUDA graphs: in the self-check, %s.", reason)
        undo()
        self.is_on = False
        self.forget()
        return None

    def _checked_graph(
        self, work: Callable[[Tensor], Tensor], inputs: Tensor, blank: Tensor, undo: graphs.Work
    ) -> Graph | None:
        """Record `work` on blank inputs, and return its graph if a replay on the real ones matches an eager run.

        That reveals any number or address that the recording wrongly fixed.
        """
        real = inputs.clone()
        expected = (output := work(inputs)).to(torch.float32, copy=True)
        inputs.copy_(blank)
        self._recorder.rehearse(partial(work, inputs))
        replay = self._recorder.record(partial(work, inputs))
        undo()
        inputs.copy_(real)
        output.zero_()
        replay()
        return Graph(inputs, output, replay) if graphs.agrees(output, expected) else None
