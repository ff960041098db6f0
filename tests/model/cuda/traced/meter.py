"""Prices a step on the null GPU: the FLOPs and bytes of each kernel, and the least time that those allow on an H100."""

import re
import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from statistics import median

import pytest
import torch
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._library.custom_ops import OPDEFS
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.jit import JITFunction

from tests.model.cuda.traced.counters import COUNTED, COUNTS

# What one H100 was measured to reach: a large bf16 matmul, and a copy. The fp32 figure is the published one.
HALF_FLOPS, FP32_FLOPS, BYTES_A_SECOND = 798e12, 67e12, 3.0e12
LAUNCHES = COUNTED.index("launches")
LOOKUPS = ("embedding", "index_select", "gather", "index")  # They read only what they return.
OVERWRITING = ("copy_", "fill_", "zero_", "_foreach_copy_", "_foreach_zero_")
WARM_STEPS, TIMED_STEPS = 2, 3
STEPS = WARM_STEPS + TIMED_STEPS + 1


def _bytes(*values):
    tensors = (each for each in tree_leaves(values) if isinstance(each, torch.Tensor) and each.is_cuda)
    return sum(min(each.nbytes, each.untyped_storage().nbytes()) for each in tensors)


class Meter(TorchDispatchMode):
    """A kernel takes the longer of its FLOPs at peak and its operands' bytes, each of which is taken to move once."""

    active = None

    def __init__(self, context, least_seconds=0):
        """`context` is the length of the example that the average token is in. No kernel beats `least_seconds`."""
        super().__init__()
        self.least_seconds, self.kernels = least_seconds, 0
        self.context, self.flops, self.bytes, self.seconds = context, 0, 0, Counter()

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def add(self, kind, moved, half_flops=0, fp32_flops=0):
        self.flops, self.bytes = self.flops + half_flops + fp32_flops, self.bytes + moved
        computing = half_flops / HALF_FLOPS + fp32_flops / FP32_FLOPS
        self.seconds[kind] += max(moved / BYTES_A_SECOND, computing, self.least_seconds)
        self.kernels += 1

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        before, options, name = list(COUNTS), options or {}, operator.overloadpacket.__name__
        if operator.namespace == "treadle":  # Its parts are kernels of their own.
            with self:
                return OPDEFS[operator.name()]._init_fn(*arguments, **options)
        result = operator(*arguments, **options)
        if name == "addmm" and COUNTS[LAUNCHES] > before[LAUNCHES] + 1:  # torch has copied the addend to the result.
            self.add("copy_", 2 * _bytes(result))
        if COUNTS[LAUNCHES] == before[LAUNCHES]:  # a view, an allocation or work on the host
            return result
        half, fp32 = (COUNTS[place] - before[place] for place in (1, 2))
        changed = [
            value
            for value, declared in zip(arguments, operator._schema.arguments, strict=False)
            if declared.alias_info and declared.alias_info.is_write
        ]
        moved = _bytes(arguments[name in OVERWRITING :], changed or result)
        if name == "index_copy_":  # It touches only the rows that it is given.
            self.add(name, 2 * _bytes(arguments[3]))
        elif options.get("seqused_k") is not None:  # Each query reads its own range of the KV cache.
            queries, *pools = arguments[:3]
            ranges = len(queries) * self.context * sum(pool[0].nbytes for pool in pools)
            self.add("attention", ranges + 2 * _bytes(queries), 4 * queries.numel() * self.context)
        elif "attention" in name or "attn" in name:
            # Two products forward and five backward, of which a causal kernel skips half.
            half = (5 if "backward" in name else 2) * arguments[0].numel() * self.context
            self.add("attention", moved, half)
        else:
            kind = "matmul" if half or fp32 else name
            self.add(kind, 2 * _bytes(result) if name in LOOKUPS else moved, half, fp32)
        return result

    @contextmanager
    def measuring(self):
        def inductors(kernel, *arguments, run=CachingAutotuner.run, **options):
            names = kernel.fn.arg_names
            self.add(
                re.sub(r"^triton_|_\d+$", "", kernel.fn.__name__)[:60],
                _bytes(arguments, [each for name, each in zip(names, arguments, strict=False) if "in_out" in name]),
            )
            return run(kernel, *arguments, **options)

        def handwritten(kernel, *arguments, run=JITFunction.run, **options):
            self.add(kernel.__name__, _bytes(arguments, options))
            return run(kernel, *arguments, **options)

        with pytest.MonkeyPatch.context() as patch, self:
            patch.setattr(CachingAutotuner, "run", inductors)
            patch.setattr(JITFunction, "run", handwritten)
            patch.setattr(Meter, "active", self)
            yield


class Steps:
    """Call `end_step` after each step. Some steps warm up, some are timed, and the last one is metered."""

    def __init__(self, context, least_seconds=0):
        self._meter, self._metering, self._marks = Meter(context, least_seconds), ExitStack(), []

    def end_step(self):
        self._marks.append((time.process_time(), COUNTS[LAUNCHES], COUNTS[0]))
        if len(self._marks) == STEPS - 1:
            self._metering.enter_context(self._meter.measuring())
        elif len(self._marks) == STEPS:
            self._metering.close()

    def figures(self):
        timed = self._marks[WARM_STEPS - 1 : STEPS - 1]
        host, launches, syncs = (
            median(after[part] - before[part] for before, after in pairwise(timed)) for part in range(3)
        )
        meter = self._meter
        counted = {"launches": int(launches), "syncs": int(syncs), "flops": meter.flops, "bytes": meter.bytes}
        return counted | {
            "kernels": meter.kernels,
            "host_seconds": round(host, 4),
            "device_seconds": {k: round(v, 5) for k, v in meter.seconds.most_common()},
        }
