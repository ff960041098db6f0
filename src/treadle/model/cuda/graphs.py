"""CUDA graphs of the backbone's forward and backward passes, for LoRA steps so small that the GPU would wait for the
host.

A graph replays fixed kernels on fixed addresses. So a micro-batch is padded to one of a few sizes, and copied to where
the graph of that size reads it. The output head and the loss stay outside the graph, and see only the real targets.
"""

import gc
import logging
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from treadle.errors import TreadleError, first_line
from treadle.model.attention.packed import Boundaries
from treadle.model.cpu.matmul import autocast
from treadle.types import Batch

log = logging.getLogger(__name__)

SIZES_IN_AN_OCTAVE = 8  # padded sizes per doubling, so padding adds a sixteenth on average
FEWEST_TOKENS, FEWEST_EXAMPLES = 128, 16
SHORTEST_BOUND = 512  # the least `max_seqlen`. Attention starts threads up to that bound for every example.
MOST_GRAPHS = 48
TOLERANCE = 0.03  # The same kernels run, but attention's backward pass sums in any order.

Work = Callable[[], object]


class WaitsForDeviceError(RuntimeError):
    """The work reads a value from the device, as dynamic RoPE does, so no graph can record it."""


def padded_tokens(tokens: int) -> int:
    """Round a number of tokens up to the next size for which a graph is recorded."""
    step = max(FEWEST_TOKENS, (1 << tokens.bit_length() - 1) // SIZES_IN_AN_OCTAVE)
    return -(-tokens // step) * step


def padded(batch: Batch) -> tuple[int, Tensor]:
    """Return the padded number of tokens, and one tensor that holds the batch's ids, positions and offsets. The padding
    forms an extra example, which is followed by empty ones."""
    host, real = batch.on_host or batch, sum(batch.lengths)
    tokens, examples = padded_tokens(real), max(FEWEST_EXAMPLES, 1 << len(batch.lengths).bit_length())
    values = np.zeros(2 * tokens + examples + 1, np.int64)
    values[:real], values[tokens : tokens + real] = host.input_ids.numpy(), host.position_ids.numpy()
    offsets = values[2 * tokens + 1 :]
    offsets[:], offsets[: len(batch.lengths)] = tokens, np.cumsum(batch.lengths)
    return tokens, torch.from_numpy(values)


def agrees(replayed: Tensor, eager: Tensor) -> bool:
    """Return whether a replay's result is that of an eager run, as far as the order of sums allows."""
    return float((replayed - eager).norm()) <= TOLERANCE * float(eager.norm())


@cache
def _recording_stream(device: int) -> torch.cuda.Stream:
    """Return the stream that all recorders share, as cuBLAS keeps up to 32 MiB for each stream that it has used."""
    return torch.cuda.Stream(device)


class Recorder:
    """A recorder of CUDA graphs. Its graphs share one memory pool, so replaying one overwrites another's results."""

    def __init__(self) -> None:
        self._stream, self._pool = _recording_stream(torch.cuda.current_device()), torch.cuda.graph_pool_handle()

    def renew(self) -> None:
        """Begin a new memory pool. torch can't record into a pool whose graphs have all been dropped."""
        self._pool = torch.cuda.graph_pool_handle()

    def rehearse(self, work: Work) -> None:
        """Run the work once, so that everything is compiled and allocated, and then again, raising if it synchronises
        with the device. A capture would fail on that too, but might leave torch unusable."""
        self._stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(self._stream):
                work()
                with _refusing_syncs():
                    work()
        finally:
            torch.cuda.current_stream().wait_stream(self._stream)

    def record(self, work: Work) -> Work:
        """Capture the work in a CUDA graph, and return the function that replays it."""
        graph, failures = torch.cuda.CUDAGraph(), []
        capture = torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local")
        try:
            with _without_collecting(), capture:
                try:
                    work()
                except RuntimeError as error:  # The capture may still end well, as after a lack of memory.
                    failures.append(error)
        except RuntimeError as error:
            raise TreadleError(
                f"CUDA broke off the recording of a graph ({first_line([*failures, error][0]):.120}), and torch "
                "can't go on after that. Add train.cuda_graphs=false, and the same command resumes."
            ) from None
        if failures:
            raise failures[0]
        return graph.replay


@contextmanager
def _without_collecting() -> Iterator[None]:
    """Pause the garbage collector, because freeing a graph while another is being recorded would spoil the recording
    (pytorch pull request 161037)."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def _refusing_syncs() -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        except RuntimeError as error:
            if "synchronizing CUDA operation" in str(error):
                raise WaitsForDeviceError(first_line(error)) from error
            raise
        finally:
            torch.cuda.set_sync_debug_mode(before)


class BackboneGraphs:
    """The CUDA graphs of a backbone. A forward and a backward graph are recorded when each padded size first occurs."""

    def __init__(self, backbone: nn.Module, dtype: torch.dtype, most_tokens: int, recorder: Recorder) -> None:
        self._backbone, self._dtype, self._recorder = backbone, dtype, recorder
        self._most_tokens = padded_tokens(most_tokens)
        self._trainable = {name: each for name, each in backbone.named_parameters() if each.requires_grad}
        sizes, self._device = [each.numel() for each in self._trainable.values()], next(backbone.parameters()).device
        self._flat_gradients = torch.zeros(sum(sizes), device=self._device)
        parts = zip(self._flat_gradients.split(sizes), self._trainable.values(), strict=True)
        self._gradients = [part.view_as(parameter) for part, parameter in parts]
        # This buffer holds the hidden states after a forward pass, and their gradient before a backward pass.
        self._exchange = torch.empty(0)
        # For each padded shape, this holds the input buffer and the replays of the two passes.
        self._graphs: dict[tuple[int, ...], tuple[Tensor, Work, Work]] = {}
        self._awaited: Callable[[], object] = lambda: None  # the backward pass for which the graphs' memory is kept

    def hidden_states(self, batch: Batch) -> Tensor | None:
        """Return the backbone's output as [tokens, size], or None if this micro-batch must run without a graph."""
        if sum(batch.lengths) > self._most_tokens or self._awaited():
            return None
        tokens, values = padded(batch)
        values = values.pin_memory() if self._device.type == "cuda" else values
        longest = 1 << (max(SHORTEST_BOUND, *batch.lengths, tokens - sum(batch.lengths)) - 1).bit_length()
        shape = tokens, longest, len(values)
        if shape not in self._graphs and (
            len(self._graphs) == MOST_GRAPHS or not self._add_graph(tokens, longest, values)
        ):
            return None
        inputs, forward, backward = self._graphs[shape]
        inputs.copy_(values, non_blocking=True)
        forward()

        def finish(gradient: Tensor) -> None:
            self._exchange[: len(gradient)], self._awaited = gradient, lambda: None
            self._exchange[len(gradient) : tokens].zero_()
            backward()
            for parameter in self._trainable.values():
                parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            torch._foreach_add_([each.grad for each in self._trainable.values()], self._gradients)  # type: ignore[misc]

        self._awaited = weakref.ref(finish)
        anchor = self._exchange.new_empty(0).requires_grad_()
        return _Replayed.apply(anchor, self._exchange[: sum(batch.lengths)], finish)

    def turn_off(self) -> None:
        self._most_tokens, self._graphs = 0, {}

    def _add_graph(self, tokens: int, longest: int, values: Tensor) -> bool:
        """Record both passes for a new size, and return whether that worked. If it did not, graphs are turned off.

        The passes are recorded on a dummy input, and their replay on `values` must match a run without a graph. That
        reveals any number or address that the recording wrongly fixed.
        """
        inputs = values.to(self._device, copy=True)
        forward, backward = self._passes(tokens, longest, inputs)
        results: list[Tensor] = []

        def run(forward: Work, backward: Work) -> None:
            forward()
            hidden = self._exchange[:tokens].to(torch.float32, copy=True)
            self._exchange[:tokens] = hidden.roll(1, 0).sin()  # any gradient will do
            backward()
            results[:] = hidden, self._flat_gradients.clone()

        try:
            self._recorder.rehearse(lambda: run(forward, backward))
            expected = list(results)
            inputs[: 2 * tokens + 1], inputs[2 * tokens + 1 :] = 0, tokens
            replays = self._recorder.record(forward), self._recorder.record(backward)
            inputs.copy_(values)
            self._flat_gradients.zero_()
            run(*replays)
            if all(map(agrees, results, expected)):
                self._graphs[tokens, longest, len(values)] = inputs, *replays
                return True
            log.warning("CUDA graphs are turned off: in the self-check, a replay gives other values.")
        except RuntimeError as error:  # a model that waits for the device, or too little memory
            log.warning("CUDA graphs are turned off: in the self-check, recording fails (%.120s).", first_line(error))
        self.turn_off()
        return False

    def _passes(self, tokens: int, longest: int, inputs: Tensor) -> tuple[Work, Work]:
        kept: list[Any] = []

        def forward() -> None:
            ids, positions, offsets = inputs.tensor_split((tokens, 2 * tokens))
            bounds = Boundaries(offsets.diff(), offsets.int(), longest)
            options = {"input_ids": ids[None], "position_ids": positions[None], "use_cache": False}
            # These are new leaves on the same memory, as autograd ties a parameter to the stream that last used it.
            leaves: dict[str, Tensor] = {name: nn.Parameter(each.detach()) for name, each in self._trainable.items()}
            with torch.enable_grad(), autocast(self._device, self._dtype):
                output = torch.func.functional_call(
                    self._backbone, leaves, (), options | {"treadle_boundaries": bounds}
                )
                kept[:] = output.last_hidden_state[0], list(leaves.values())
            if not len(self._exchange):
                self._exchange = kept[0].new_empty(self._most_tokens, kept[0].shape[1])
            self._exchange[:tokens] = kept[0].detach()

        def backward() -> None:
            (hidden, leaves), kept[:] = kept, []
            with torch.autocast(self._device.type, enabled=False):
                gradients = torch.autograd.grad(hidden, leaves, self._exchange[:tokens], materialize_grads=True)
            torch._foreach_copy_(self._gradients, [each.detach() for each in gradients])

        return forward, backward


class _Replayed(torch.autograd.Function):
    """The link between a replayed graph's hidden states and autograd. `anchor` only makes the result require a
    gradient."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, hidden: Tensor, finish: Callable[[Tensor], None]) -> Tensor:
        ctx.finish = finish
        return hidden.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None, None]:
        ctx.finish(gradient)
        return None, None, None
