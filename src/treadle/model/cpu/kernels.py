"""The Python bindings of treadle's C++ CPU kernels. Only this module and `few_rows` hand them pointers.

The kernels are built for this CPU on first use and kept in the cache. They need no torch headers, so that takes
seconds.
"""

import ctypes
import logging
import os
import platform
import subprocess
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensor

from treadle.errors import TreadleError, first_line
from treadle.files import build_once, default_cache, digest, sha256
from treadle.hardware import integer_product

log = logging.getLogger(__name__)


def _command(system: str, machine: str) -> tuple[str, ...]:
    common = "-std=c++17", "-O3", "-ffp-contract=fast", "-fno-trapping-math", "-shared", "-fPIC"
    if system != "Darwin":
        return "g++", *common, "-march=native", "-fopenmp"
    # Apple's clang has no OpenMP runtime and refuses a bare -fopenmp. None is linked, because a second copy beside
    # torch's aborts the process: the calls are bound to torch's when the library is loaded.
    native = "-mcpu=native" if machine == "arm64" else "-march=native"
    return "clang++", *common, native, "-Xpreprocessor", "-fopenmp", "-Wl,-undefined,dynamic_lookup"


FOLDER = Path(__file__).parent
COMMAND = _command(platform.system(), platform.machine())
DTYPES = (torch.float32, torch.bfloat16)
KINDS = (*DTYPES, torch.int8, torch.int32)
ROWS_IN_A_BLOCK = 32
INPUTS_IN_A_BLOCK = 36


def _structure(*groups: tuple[Any, str]) -> Any:
    """Return a ctypes structure that mirrors a kernel's C++ arguments, from pairs of a type and its fields' names."""
    fields = [(name, kind) for kind, names in groups for name in names.split()]
    return type("Arguments", (ctypes.Structure,), {"_fields_": fields})


_Rows = _structure((ctypes.c_void_p, "data"), (ctypes.c_int64, "row_stride head_stride kind"))
_Attention = _structure(
    (_Rows, "q k v out grad_out grad_q grad_k grad_v"),
    (ctypes.c_void_p, "log_sums lengths shared"),
    (ctypes.c_int64, "examples heads shared_heads size window"),
    (ctypes.c_float, "scale"),
)
_Decoding = _structure(
    (_Rows, "q k v out"),
    (ctypes.c_void_p, "starts firsts lasts sinks"),
    (ctypes.c_int64, "queries heads shared_heads key_size value_size"),
    (ctypes.c_float, "scale softcap"),
)
_Loss = _structure(
    (_Rows, "logits teacher"),
    (ctypes.c_void_p, "targets terms"),
    (ctypes.c_int64, "rows size with_gradient"),
    (ctypes.c_float, "scale weight temperature"),
)
_Layer = _structure(
    (_Rows, "x other out grad_out grad_x grad_other"), (ctypes.c_int64, "rows size block"), (ctypes.c_float, "eps")
)
_Quantizing = _structure(
    (_Rows, "x out signs"),
    (ctypes.c_void_p, "by_row"),
    (ctypes.c_int64, "rows size"),
    (ctypes.c_float, "scale strength"),
)
_Lookup = _structure(
    (_Rows, "x out"), (ctypes.c_void_p, "codes by_row"), (ctypes.c_int64, "rows inputs outputs transposed")
)
_Int8 = _structure(
    (_Rows, "x out weight"),
    (ctypes.c_void_p, "by_row before after"),
    (ctypes.c_int64, "rows inputs outputs transposed"),
)


@cache
def library() -> ctypes.CDLL | None:
    """Return the kernels' shared library, building it if necessary, or None if it can't be built."""
    abilities = sorted(name for name, value in torch.cpu.get_capabilities().items() if value is True)
    sources = sorted(FOLDER.glob("*.cpp"))
    key = digest(
        list(map(sha256, [*sorted(FOLDER.glob("*.h")), *sources])),
        COMMAND,
        platform.machine(),
        platform.libc_ver(),
        abilities,
    )

    def build(folder: Path) -> None:
        try:
            subprocess.run(
                [*COMMAND, *sources, "-o", folder / "kernels.so"], check=True, capture_output=True, text=True
            )
        except FileNotFoundError:
            raise TreadleError(f"there is no {COMMAND[0]}") from None
        except subprocess.CalledProcessError as error:
            raise TreadleError(error.stderr) from None

    if platform.system() == "Darwin":
        _expose_torchs_openmp()
    try:
        return ctypes.CDLL(str(build_once(default_cache() / "kernels" / key, build) / "kernels.so"))
    except (TreadleError, OSError) as error:
        log.info("Using torch's slower CPU kernels, as treadle's can't be built: %s", first_line(error))
        return None


def _expose_torchs_openmp() -> None:
    """Make the symbols of the OpenMP runtime that torch has loaded global. RTLD_NOLOAD rules out a second copy."""
    for prefix in (Path(torch.__file__).parent, Path(sys.prefix)):  # a wheel's, then conda's
        with suppress(OSError):
            ctypes.CDLL(str(prefix / "lib" / "libomp.dylib"), os.RTLD_GLOBAL | os.RTLD_NOLOAD)
            return


def can_take(*tensors: Tensor) -> bool:
    """Return whether the kernels can run on these tensors. They are not used under `torch.compile`, which makes its
    own."""
    if torch.compiler.is_compiling() or not all(tensor.is_cpu and tensor.dtype in DTYPES for tensor in tensors):
        return False
    return library() is not None


def attention(
    q: Tensor, k: Tensor, v: Tensor, lengths: Tensor, scale: float, window: int, shared: Tensor
) -> tuple[Tensor, Tensor]:
    """Return packed causal attention's output [queries, heads, size] and the log-sum-exp of its scores [queries,
    heads].

    Each example has keys for all its tokens, but no queries for its first `shared` tokens.
    """
    out, log_sums = v.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=torch.float32)
    _attend([q, k, v, out], log_sums, lengths, shared, scale, window)
    return out, log_sums


def attention_backward(
    grad: Tensor, saved: list[Tensor], lengths: Tensor, scale: float, window: int, shared: Tensor
) -> list[Tensor]:
    q, k, v, out, log_sums = saved
    is_grouped = q.shape[1] != k.shape[1]
    grad_q = q.new_empty(q.shape)
    by_query_head = [
        q.new_empty(len(k), *q.shape[1:], dtype=torch.float32 if is_grouped else each.dtype) for each in (k, v)
    ]
    _attend([q, k, v, out, grad, grad_q, *by_query_head], log_sums, lengths, shared, scale, window)
    grad_k, grad_v = (
        each.unflatten(1, (k.shape[1], -1)).sum(2).to(like.dtype) if is_grouped else each
        for each, like in zip(by_query_head, (k, v), strict=True)
    )
    return [grad_q, grad_k, grad_v]


def cached_attention(
    q: Tensor, k: Tensor, v: Tensor, slots: Tensor, sinks: Tensor | None, scale: float, softcap: float
) -> Tensor:
    """Compute the attention of the queries q [queries, heads, size] to the KV cache's k and v.

    `slots` is [3, queries]. It gives the first slot of each query's sequence, and the first and last that it sees.
    """
    assert q.shape[2] == k.shape[2] and slots.shape == (3, len(q)), "the kernel would read out of bounds"
    out, sinks = v.new_empty(*q.shape[:2], v.shape[2]), None if sinks is None else sinks.float().contiguous()
    pointers = *(row.data_ptr() for row in slots), 0 if sinks is None else sinks.data_ptr()
    sizes = *q.shape[:2], k.shape[1], k.shape[2], v.shape[2]
    _call("cached_attention", _Decoding, [q, k, v, out], *pointers, *sizes, scale, softcap)
    return out


def cross_entropy(
    logits: Tensor,
    scale: float,
    with_gradient: bool,
    targets: Tensor,
    teacher: Tensor | None = None,
    weight: float = 0,
    temperature: float = 1,
) -> tuple[Tensor, Tensor | None]:
    """Return the values and gradient of `cross_entropy_chunk` or, given a teacher's logits, of `distillation_chunk`.
    The gradient overwrites `logits`."""
    logits, targets, terms = logits.contiguous(), targets.contiguous(), torch.empty(len(logits), 3, dtype=torch.float32)
    if not 0 <= targets.min() <= targets.max() < logits.shape[1]:
        raise IndexError("A target is beyond the head's rows.")
    settings = *logits.shape, with_gradient, scale, weight, temperature
    _call("cross_entropy", _Loss, [logits, teacher], targets.data_ptr(), terms.data_ptr(), *settings)
    return terms[:, :1] if teacher is None else terms, logits if with_gradient else None


class RmsNorm(torch.autograd.Function):
    """RMSNorm on [rows, size], with its result in `dtype`. It saves only its inputs for the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
        ctx.save_for_backward(x, gain)
        ctx.eps = eps
        return rms_norm(x, gain, eps, dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, gain = ctx.saved_tensors
        assert gain.shape == x.shape[1:]
        grad_x, by_block = x.new_empty(x.shape), torch.empty(-(-len(x) // ROWS_IN_A_BLOCK), len(gain))
        _layer("rms_norm", [x, gain[None], None, grad, grad_x, by_block], ctx.eps)
        return grad_x, by_block.sum(0) if ctx.needs_input_grad[1] else None, None, None


def rms_norm(x: Tensor, gain: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
    assert gain.shape == x.shape[1:]
    _layer("rms_norm", [x, gain[None], out := x.new_empty(x.shape, dtype=dtype)], eps)
    return out


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    assert gate.shape == up.shape
    _layer("swiglu", [gate, up, out := up.new_empty(up.shape)])
    return out


class SwiGlu(torch.autograd.Function):
    """The SwiGLU activation, silu(gate) * up, on two tensors of [rows, size]."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return swiglu(gate, up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        inputs = ctx.saved_tensors
        grads = tuple(tensor.new_empty(tensor.shape) for tensor in inputs)
        _layer("swiglu", [*inputs, None, grad, *grads])
        return grads


def to_levels(x: Tensor, smallest_range: float) -> tuple[Tensor, Tensor]:
    """Quantise each row of x to int8, and return the integers and each row's scale."""
    levels, level_size = x.new_empty(x.shape, dtype=torch.int8), torch.empty(len(x), 1, dtype=torch.float32)
    _call("to_levels", _Quantizing, [x, levels, None], level_size.data_ptr(), *x.shape, smallest_range)
    return levels, level_size


def scale_rows(x: Tensor, factors: Tensor, dtype: torch.dtype) -> Tensor:
    out, factors = x.new_empty(x.shape, dtype=dtype), factors.float().reshape(len(x)).contiguous()
    _call("scale_rows", _Quantizing, [x, out, None], factors.data_ptr(), *x.shape)
    return out


def absolute_mean(matrix: Tensor) -> Tensor:
    sums = torch.empty(len(matrix), dtype=torch.float32)
    _call("absolute_sums", _Quantizing, [matrix, None, None], sums.data_ptr(), *matrix.shape)
    return (sums.sum(dtype=torch.float64) / matrix.numel()).float()


def to_ternary(weight: Tensor, scale: float, strength: float, with_signs: bool) -> tuple[Tensor, Tensor | None]:
    """Return the weights moved by `strength` towards their ternary values and, if asked, their signs in int8."""
    blended, signs = (
        weight.new_empty(weight.shape),
        weight.new_empty(weight.shape, dtype=torch.int8) if with_signs else None,
    )
    _call("to_ternary", _Quantizing, [weight, blended, signs], 0, *weight.shape, scale, strength)
    return blended, signs


def to_codes(weight: Tensor, scale: float) -> list[Tensor]:
    """Encode the ternary signs of `weight` [out, in] for `look_up`: once for the forward pass and once, transposed, for
    the backward pass."""
    signs, both = weight.new_empty(weight.shape, dtype=torch.int8), []
    _call("to_ternary", _Quantizing, [weight, None, signs], 0, *weight.shape, scale, 1)
    for transposed, (outputs, inputs) in enumerate((signs.shape, signs.T.shape)):
        codes = torch.empty(-(-inputs // INPUTS_IN_A_BLOCK), outputs, INPUTS_IN_A_BLOCK // 3, dtype=torch.uint16)
        _call("to_codes", _Lookup, [signs, None], codes.data_ptr(), 0, 0, inputs, outputs, transposed)
        both.append(codes)
    return both


def look_up(x: Tensor, codes: Tensor, factors: Tensor) -> Tensor:
    """Multiply x, in int8 or fp32, by encoded ternary weights using lookup tables. The result is scaled by `factors`,
    which is one number or one for each row."""
    assert len(codes) == -(-x.shape[1] // INPUTS_IN_A_BLOCK), "the kernel would read out of bounds"
    out, factors = torch.empty(len(x), codes.shape[1], dtype=torch.float32), factors.expand(len(x), 1).contiguous()
    _call("look_up", _Lookup, [x, out], codes.data_ptr(), factors.data_ptr(), *x.shape, codes.shape[1])
    return out


def has_int8_product() -> bool:
    """Return whether the library has its own int8 matmul, which is built only for some instruction sets."""
    return hasattr(library(), "int8_product")


def int8_product(x: Tensor, weight: Tensor, scales: Tensor, backward: bool) -> Tensor:
    """Compute `quantization.int8.product` with the CPU kernels."""
    inputs, outputs = weight.shape if backward else weight.T.shape
    assert x.shape[1] == inputs and scales.shape == (2, len(weight)), "the kernel would read out of bounds"
    assert not inputs % 64 and not outputs % 64 and scales.is_contiguous() and scales.dtype is torch.float32
    levels, level_size = x.new_empty(x.shape, dtype=torch.int8), x.new_empty(len(x), dtype=torch.float32)
    lengths, steps, out = scales[0].data_ptr(), scales[1].data_ptr(), x.new_empty(len(x), outputs)
    sizes, by_row = (len(x), inputs, outputs, backward), level_size.data_ptr()
    _call("to_rotated_levels", _Int8, [x, levels, None], by_row, *((lengths, steps) if backward else (0, 0)), *sizes)
    settings = by_row, *((0, 0) if backward else (steps, lengths)), *sizes
    if len(x) and has_int8_product():
        _call("int8_product", _Int8, [levels, out, weight], *settings)
    elif len(x):
        sums = integer_product(levels, weight if backward else weight.T)
        _call("from_rotated_sums", _Int8, [sums, out, None], *settings)
    return out


def _layer(name: str, tensors: list[Any], eps: float = 0) -> None:
    _call(name, _Layer, [*tensors, None, None, None][:6], *tensors[0].shape, ROWS_IN_A_BLOCK, eps)


def _attend(
    tensors: list[Tensor], log_sums: Tensor, lengths: Tensor, shared: Tensor, scale: float, window: int
) -> None:
    q, k, v = tensors[:3]
    assert len(q) + shared.sum() == len(k) == lengths.sum() and k.shape == v.shape, (
        "the kernel would read out of bounds"
    )
    sizes = len(lengths), q.shape[1], k.shape[1], q.shape[2], window
    _call(
        "attention",
        _Attention,
        [*tensors, *[None] * 4][:8],
        log_sums.data_ptr(),
        lengths.data_ptr(),
        shared.data_ptr(),
        *sizes,
        scale,
    )


def _call(name: str, structure: Any, tensors: list[Tensor | None], *settings: float) -> None:
    """Call a kernel with a `structure` that is filled from `tensors` and then from `settings`."""
    if isinstance(tensors[0], FakeTensor):  # Planning traces with fake tensors, and needs only the results' sizes.
        return
    held = [each if each is None or each.stride(-1) == 1 else each.contiguous() for each in tensors]
    rows = [
        _Rows() if each is None else _Rows(each.data_ptr(), *each.stride()[:2], KINDS.index(each.dtype))
        for each in held
    ]
    getattr(library(), name)(ctypes.byref(structure(*rows, *settings)), torch.get_num_threads())
