"""`treadle doctor`, which checks each fast path on this machine, and times matrix products and communication."""

import faulthandler
import platform
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib import metadata
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from transformers import AutoConfig

from treadle import hardware
from treadle.distributed import joining, supervisor
from treadle.errors import InputError, TreadleError, first_line
from treadle.inference.saved import Saved, command_settings
from treadle.metrics import logs
from treadle.metrics.gauges import measured_flops
from treadle.model import device_check
from treadle.model.cpu import kernels
from treadle.model.quantization import int8
from treadle.model.quantization.four_bit import four_bit_errors
from treadle.recipe import Recipe
from treadle.recipe.parsing import Overrides, leaves, parse_overrides

PACKAGES = ("treadle", "torch", "triton", "transformers", "peft", "deepspeed", "bitsandbytes")
COLLECTIVE_SECONDS = 120  # a broken link shows as a hang
COLLECTIVE_VALUES = 1 << 22
NF4_TOLERANCE = 0.15  # the format itself moves a normal weight by 9%
LEAST_INT8_GAIN = 1.15  # products are about half of a step, so a smaller gain is lost in the noise
_SIZES = {
    "hidden_size": 128,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "num_hidden_layers": 2,
}


class Check(NamedTuple):
    """The result of one of the doctor's checks."""

    name: str
    passed: bool
    detail: str


@dataclass(frozen=True)
class Diagnosis:
    """What `treadle doctor` found: the versions of packages, the devices, and the result of each check."""

    versions: dict[str, str]
    devices: list[str]
    checks: list[Check]

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.checks)


def diagnose(
    device: str = "auto",
    *,
    nproc: int | None = None,
    compile: bool = True,
    model: str | None = None,
    overrides: Overrides | None = None,
    show: Callable[[Check], None] = lambda _: None,
) -> Diagnosis:
    """Run every check on this machine, and call `show` with each result as soon as it is known.

    `nproc` is the number of ranks in the all-reduce check: by default one for each GPU, or two on a CPU. With a
    `model`, the fast paths are checked on its architecture and head sizes, and not on the usual ones.
    """
    if nproc is not None and nproc < 1:
        raise InputError(f"--nproc must be at least 1, not {nproc}.")
    name = Recipe().replace({"train.device": device}).train.device
    if overrides and model is None:
        raise InputError("Keys such as model.trust_remote_code are for a model. Name one, or leave them out.")
    if others := [key for key, _ in leaves(parse_overrides(overrides or ())) if not key.startswith("model.")]:
        raise InputError(f"{others[0]} has no effect on `treadle doctor`, which takes keys of model, and --device.")
    checks = []
    with logs.console():
        saved = None if model is None else Saved.find(model, command_settings(overrides, "doctor"), may_score=True)
        for check in _checks(name, nproc, compile, saved):
            show(check)
            checks.append(check)
    return Diagnosis(versions(), devices(), checks)


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in PACKAGES:
        found[package] = next((each.version for each in metadata.distributions(name=package)), "not installed")
    found["torch"] = str(torch.__version__)  # with its build, which the package's metadata may lack
    return found | ({"CUDA": torch.version.cuda} if torch.version.cuda else {})


def devices() -> list[str]:
    cpu = f"{torch.cpu.get_capabilities()['cpu_name']}, {torch.backends.cpu.get_cpu_capability()}"
    found = [f"cpu: {cpu}, {hardware.cores()} cores, {hardware.total_host_memory() / 2**30:.0f} GiB"]
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        found.append(f"cuda:{index}: {gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB")
    return found + ["mps"] * torch.backends.mps.is_available()


def _checks(device_name: str, nproc: int | None, compile: bool, saved: Saved | None) -> Iterator[Check]:
    device = hardware.choose_device(device_name, joining.local_rank())
    config = saved.config if saved else _config("llama")
    precision = hardware.precision_for("auto", device.type, hardware.has_bf16(device), config)
    flops = measured_flops(device, hardware.DTYPES[precision], 0.5)
    yield Check("Matmul", True, f"{flops / 1e12:,.3g} TFLOP/s on {device} in {precision}")
    if device.type == "cpu":
        built = kernels.library() is not None
        yield Check("CPU kernels", built, "built" if built else "they need a C++ compiler with OpenMP")

    trust = bool(saved and saved.trust_remote_code)

    def self_check(name: str, model_type: str, changes: dict[str, Any], ragged: bool = True) -> Check:
        recipe = Recipe().replace({"train.precision": precision, "model.trust_remote_code": trust} | changes)
        try:
            reason = device_check.disagreement(config if saved else _config(model_type), recipe, device, True, ragged)
        except TreadleError as error:
            reason = str(error)
        return Check(name, not reason, reason or "agrees with the model's own forward pass")

    yield self_check("Packed examples", "llama", {})
    yield self_check("Rows of one length", "llama", {}, ragged=False)
    yield self_check("LoRA", "llama", {"lora.r": 8})
    if not saved:
        yield self_check("Soft caps and windows", "gemma2", {})
        yield self_check("Mixture of experts", "mixtral", {})
        yield self_check("Ternary layers", "llama", {"ternary.norm": "none"})
    if device.type == "cpu" or int8.is_fast(device):
        yield _int8_products(device, precision)
    if find_spec("bitsandbytes"):
        yield _four_bits(device, hardware.DTYPES[precision])
    if compile and not hardware.can_compile(device):
        yield Check("Compiler", device.type == "mps", "torch can't compile here, so runs are slower")
    elif compile:
        if device.type == "cuda":
            yield self_check("Compiled regions", "gemma2", {"train.compile_regions": True})
        yield self_check("Compiled blocks", "llama", {"lora.r": 8, "train.compile": True})
    if device.type != "mps":
        yield _collective(device.type, nproc)


def _config(model_type: str) -> Any:
    return AutoConfig.for_model(model_type, **_SIZES)


def _int8_products(device: torch.device, precision: str) -> Check:
    if not (error := int8.product_error(device)) < int8.MOST_ERROR:
        return Check("int8 products", False, f"they are {error:.0%} off, so leave train.int8 unset")
    gain = int8.speedup(device, hardware.DTYPES[precision])
    saves = "time and memory" if gain >= LEAST_INT8_GAIN else "memory but not time"
    return Check("int8 products", True, f"{gain:.2f} times the speed of {precision}, so train.int8 saves {saves} here")


def _four_bits(device: torch.device, dtype: torch.dtype) -> Check:
    try:
        errors = four_bit_errors(device, dtype)
    except Exception as error:  # There are many causes, such as a build of bitsandbytes for another CUDA.
        return Check("4-bit layers", False, f"bitsandbytes fails ({first_line(error):.120})")
    detail = "the output is {:.0%} from the float layer's, and the gradient {:.0%}".format(*errors)
    return Check("4-bit layers", all(error < NF4_TOLERANCE for error in errors), detail)


def _collective(device_type: str, nproc: int | None) -> Check:
    if nproc is None and supervisor.launched_ranks() == 1:
        nproc = torch.cuda.device_count() if device_type == "cuda" else 2
    try:
        return supervisor.on_ranks(partial(_sum_over_ranks, device_type), nproc)
    except (RuntimeError, TreadleError) as error:
        return Check("All-reduce", False, first_line(error) if isinstance(error, RuntimeError) else str(error))


def _sum_over_ranks(device_type: str) -> Check:
    faulthandler.dump_traceback_later(COLLECTIVE_SECONDS, exit=True, file=2)
    try:
        with joining.joined(device_type, needs_group=True) as (ranks, device):
            for _ in range(2):  # the first also connects the ranks
                values = torch.full((COLLECTIVE_VALUES,), ranks.rank + 1.0, device=device)
                started = time.perf_counter()
                dist.all_reduce(values)
                is_right = bool((values == ranks.world_size * (ranks.world_size + 1) / 2).all())
                speed = values.nbytes / (time.perf_counter() - started)
            where = f"over {ranks.world_size} rank{'s' * (ranks.world_size > 1)} with {dist.get_backend()}"
            if ranks.any(not is_right):
                return Check("All-reduce", False, f"a wrong sum {where}")
            return Check("All-reduce", True, f"{speed / 1e9:.3g} GB/s {where}" if ranks.world_size > 1 else where)
    finally:
        faulthandler.cancel_dump_traceback_later()
