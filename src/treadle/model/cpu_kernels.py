"""cpu_kernels.cpp, built for this CPU on first use and kept in the cache. It needs no torch headers, so that takes
seconds. torch's own CPU attention takes about twice as long, and a chunk's loss takes it six passes over memory."""

import ctypes
import logging
import platform
import subprocess
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from treadle.errors import TreadleError, first_line
from treadle.files import build_once, default_cache, digest

log = logging.getLogger(__name__)

SOURCE = Path(__file__).with_suffix(".cpp")
COMMAND = ("g++", "-std=c++17", "-O3", "-march=native", "-ffp-contract=fast", "-fopenmp", "-shared", "-fPIC")
DTYPES = (torch.float32, torch.bfloat16)


def _structure(*groups: tuple[Any, str]) -> Any:
    fields = [(name, kind) for kind, names in groups for name in names.split()]
    return type("Arguments", (ctypes.Structure,), {"_fields_": fields})


_Rows = _structure((ctypes.c_void_p, "data"), (ctypes.c_int64, "row_stride head_stride is_bf16"))
_Attention = _structure(
    (_Rows, "q k v out grad_out grad_q grad_k grad_v"),
    (ctypes.c_void_p, "log_sums lengths"),
    (ctypes.c_int64, "examples heads shared_heads size window"),
    (ctypes.c_float, "scale"),
)
_Loss = _structure(
    (_Rows, "logits teacher"),
    (ctypes.c_void_p, "targets terms"),
    (ctypes.c_int64, "rows size with_gradient"),
    (ctypes.c_float, "scale weight temperature"),
)


@cache
def library() -> ctypes.CDLL | None:
    """None where it can't be built, and torch's kernels must do."""
    abilities = sorted(name for name, value in torch.cpu.get_capabilities().items() if value is True)
    key = digest(SOURCE.read_text(encoding="utf-8"), COMMAND, platform.machine(), platform.libc_ver(), abilities)

    def build(folder: Path) -> None:
        try:
            subprocess.run([*COMMAND, SOURCE, "-o", folder / "kernels.so"], check=True, capture_output=True, text=True)
        except FileNotFoundError:
            raise TreadleError("there is no g++") from None
        except subprocess.CalledProcessError as error:
            raise TreadleError(error.stderr) from None

    try:
        return ctypes.CDLL(str(build_once(default_cache() / "kernels" / key, build) / "kernels.so"))
    except (TreadleError, OSError) as error:
        log.info("Using torch's slower CPU kernels, as treadle's can't be built: %s", first_line(error))
        return None


def attention(q: Tensor, k: Tensor, v: Tensor, lengths: Tensor, scale: float, window: int) -> tuple[Tensor, Tensor]:
    """The output [tokens, heads, size], and the log of each softmax's denominator [tokens, heads]."""
    out, log_sums = v.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=torch.float32)
    _attend([q, k, v, out], log_sums, lengths, scale, window)
    return out, log_sums


def attention_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    log_sums: Tensor,
    lengths: Tensor,
    scale: float,
    window: int,
) -> tuple[Tensor, Tensor, Tensor]:
    is_grouped = q.shape != k.shape
    grad_q = q.new_empty(q.shape)
    by_query_head = [q.new_empty(q.shape, dtype=torch.float32 if is_grouped else each.dtype) for each in (k, v)]
    _attend([q, k, v, out, grad, grad_q, *by_query_head], log_sums, lengths, scale, window)
    grad_k, grad_v = (
        each.unflatten(1, (k.shape[1], -1)).sum(2).to(like.dtype) if is_grouped else each
        for each, like in zip(by_query_head, (k, v), strict=True)
    )
    return grad_q, grad_k, grad_v


def cross_entropy(
    logits: Tensor, targets: Tensor, scale: float, with_gradient: bool, soft: tuple[Tensor, float, float] | None
) -> tuple[Tensor, Tensor | None]:
    """As `loss.chunk_loss`, but the gradient replaces the logits."""
    teacher, weight, temperature = soft or (None, 0, 1)
    logits, targets, terms = logits.contiguous(), targets.contiguous(), torch.empty(len(logits), 2)
    if not 0 <= targets.min() <= targets.max() < logits.shape[1]:
        raise IndexError("A target is beyond the head's rows.")
    teacher = None if teacher is None else teacher.contiguous()
    tensors = _rows(logits), _Rows() if teacher is None else _rows(teacher), targets.data_ptr(), terms.data_ptr()
    _call("cross_entropy", _Loss(*tensors, *logits.shape, with_gradient, scale, weight, temperature))
    return terms.sum(0)[: 2 if soft else 1], logits if with_gradient else None


def _attend(tensors: list[Tensor], log_sums: Tensor, lengths: Tensor, scale: float, window: int) -> None:
    tensors = [tensor if tensor.stride(-1) == 1 else tensor.contiguous() for tensor in tensors]
    q, k, v = tensors[:3]
    assert len(q) == len(k) == lengths.sum() and k.shape == v.shape, "the kernel would read out of bounds"
    rows = [*map(_rows, tensors), *[_Rows()] * (8 - len(tensors))]
    sizes = len(lengths), q.shape[1], k.shape[1], q.shape[2], window
    _call("attention", _Attention(*rows, log_sums.data_ptr(), lengths.data_ptr(), *sizes, scale))


def _rows(tensor: Tensor) -> Any:
    return _Rows(tensor.data_ptr(), tensor.stride(0), tensor.stride(1), DTYPES.index(tensor.dtype))


def _call(name: str, arguments: ctypes.Structure) -> None:
    getattr(library(), name)(ctypes.byref(arguments), torch.get_num_threads())
