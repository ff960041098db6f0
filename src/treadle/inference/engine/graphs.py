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
from treadle.inference.engine.draws import RESULTS, Mode, choose
from treadle.model.attention.kv_cache import CacheStep, KvCache, PaddedStep, Span
from treadle.model.cuda import graphs

log = logging.getLogger(__name__)

SIZES = (1, 4, 16, 32, 64, 128)  # Larger batches are padded to a multiple of the last.
SHORTEST_BOUND = 512  # the least bound on the sequences' lengths; larger ones are powers of two
EAGER_PASSES = 4  # Recording a graph takes as long as this many passes, so a shape must have had them first.
PROBED_STATES = 4  # A recurrent model's graph is checked on this many sequences, whose states must be put back.
FAILED = "Generation goes on without CUDA graphs: in the self-check, %s."

Work = Callable[[Tensor], Tensor]
"""A function that computes from a graph's inputs, and returns the same output tensor every time."""


class Graph(NamedTuple):
    """A recorded graph, with the tensor that a replay reads and the one that it writes."""

    inputs: Tensor
    output: Tensor
    replay: graphs.Work


def padded_size(sequences: int) -> int:
    """Return the size of the graph that runs this many sequences."""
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

    def logits(self, spans: list[Span], ids: list[int], longest: int, shifts: list[int]) -> Tensor | None:
        """Return the padded logits of a pass that adds one token to each sequence, or None if it must run eagerly.

        `longest` is a length that none of the sequences will pass soon. `shifts` are what each sequence's pictures
        add to its positions, and may be empty if none has any.
        """
        cache, size = self._cache, padded_size(len(spans))
        bound = 1 << (max(SHORTEST_BOUND, longest) - 1).bit_length()
        # The inputs have a column for each sequence: its token, its span's start, row and past, and its shift. Those
        # that only pad the batch point at the cache's spare slot and spare row.
        blank = np.array([0, cache.slots, cache.rows, 0, 0]).repeat(size).reshape(-1, size)
        values = blank.copy()
        values[0, : len(ids)], values[1:4, : len(ids)] = ids, np.array(spans).T[:3]
        values[4, : len(shifts)] = shifts

        def work(inputs: Tensor) -> Tensor:
            logits = self._forward(PaddedStep(cache, inputs[1:], bound), inputs[0])
            if size not in self._logits:
                self._logits[size] = torch.empty_like(logits)
            return self._logits[size].copy_(logits)

        if self._is_due(key := (size, bound)):
            count = min(len(ids), PROBED_STATES) if cache.states else len(ids)
            probed, probe = np.linspace(0, len(ids) - 1, count).round().astype(int), blank.copy()
            probe[:, probed] = values[:, probed]
            self._add(key, work, torch.from_numpy(probe), torch.from_numpy(blank), probed, values[2, probed])
        return self._replayed(key, torch.from_numpy(values))

    def choose(self, settings: Tensor, mode: Mode) -> Tensor | None:
        """Return the draws from the logits that `logits` has just returned, or None if they must be made eagerly."""
        if self._is_due(key := (len(settings), mode.name)):
            logits = self._logits[len(settings)]
            result = logits.new_empty(len(logits), RESULTS, dtype=torch.float32)

            def work(inputs: Tensor) -> Tensor:
                return result.copy_(choose(logits, inputs, mode))

            self._add(key, work, settings, torch.ones_like(settings), np.arange(len(settings)), np.arange(0))
        return self._replayed(key, settings)

    def _is_due(self, key: Hashable) -> bool:
        """Count a use of a shape, and return whether its graph is to be recorded now."""
        self._uses[key] += 1
        return self.is_on and key not in self._graphs and self._uses[key] > EAGER_PASSES

    def _replayed(self, key: Hashable, values: Tensor) -> Tensor | None:
        """Replay a shape's graph on these inputs and return its output, or return None if it has no graph."""
        if not (graph := self._graphs.get(key)):
            return None
        graph.inputs.copy_(values.pin_memory() if graph.inputs.is_cuda else values, non_blocking=True)
        graph.replay()
        return graph.output

    def _add(
        self, key: Hashable, work: Work, probe: Tensor, blank: Tensor, probed: np.ndarray, state_rows: np.ndarray
    ) -> None:
        """Record the graph of `work`, or else turn graphs off. The recurrent states are left as they were.

        The graph is checked on the inputs `probe`, which fill the rows `probed` of the output and change `state_rows`.
        """
        states, device = self._cache.states, self._cache.device
        rows = torch.from_numpy(state_rows).to(device)
        before = [state[rows] for state in states]

        def undo() -> None:
            for state, earlier in zip(states, before, strict=True):
                state[rows] = earlier

        try:
            if graph := self._checked_graph(work, probe.to(device, copy=True), blank, torch.from_numpy(probed), undo):
                self._graphs[key] = graph
            else:
                log.warning(FAILED, "a replay gives other values")
        except graphs.WaitsForDeviceError:
            log.info("Generation goes on without CUDA graphs, as this model waits for the device within a pass.")
        except RuntimeError as error:  # too little memory, or a kernel that can't be recorded
            log.warning(FAILED, f"recording fails ({first_line(error):.120})")
        undo()
        if key not in self._graphs:
            self.is_on = False
            self.forget()

    def _checked_graph(
        self, work: Work, inputs: Tensor, blank: Tensor, probed: Tensor, undo: graphs.Work
    ) -> Graph | None:
        """Record `work` on blank inputs, and return its graph if a replay on the real ones matches an eager run.

        That reveals any number or address that the recording wrongly fixed. The eager run comes first, so that the
        output is allocated on the current stream and outside the graphs' pool.
        """
        real = inputs.clone()
        expected = (output := work(inputs))[probed].float()
        inputs.copy_(blank)
        self._recorder.rehearse(partial(work, inputs))
        replay = self._recorder.record(partial(work, inputs))
        undo()
        inputs.copy_(real)
        output.zero_()
        replay()
        return Graph(inputs, output, replay) if graphs.agrees(output[probed], expected) else None
