"""QLoRA's frozen base: NF4 weights, through bitsandbytes."""

import logging
import sys
from importlib.util import find_spec
from typing import Any

import torch
from transformers import BitsAndBytesConfig

from treadle.errors import InputError, import_extra
from treadle.model.weights import hidden_matrices, kind_of, load_pretrained

log = logging.getLogger(__name__)


def preload_bitsandbytes() -> None:
    """Import bitsandbytes before PEFT or transformers does, with the `kernels` package hidden. Otherwise version 0.50
    would fetch code from the hub as it is imported, and warn if it could not."""
    if "bitsandbytes" in sys.modules or not find_spec("bitsandbytes"):
        return
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)
    modules: dict[str, Any] = sys.modules
    hidden, modules["kernels"] = modules.get("kernels"), None
    try:
        import bitsandbytes  # noqa: F401
    finally:
        del modules["kernels"]
        modules.update({"kernels": hidden} if hidden else {})


def four_bit_errors(device: torch.device, dtype: torch.dtype) -> list[float]:
    """How far an NF4 layer's output and input gradient are from the float layer's, as shares of their norms."""
    preload_bitsandbytes()
    generator = torch.Generator().manual_seed(0)
    weight, x, upstream = (torch.randn(256, 256, generator=generator) for _ in range(3))
    library = import_extra("bitsandbytes", "qlora").nn
    layer = library.Linear4bit(256, 256, bias=False, compute_dtype=dtype, quant_type="nf4", device="meta")
    layer.weight = library.Params4bit(weight.to(dtype), requires_grad=False, quant_type="nf4", module=layer)
    inputs = x.to(device, dtype, copy=True).requires_grad_()
    output = layer.to(device)(inputs)
    (gradient,) = torch.autograd.grad(output, inputs, upstream.to(output))
    pairs = (output.detach(), x @ weight.T), (gradient, upstream @ weight)
    return [float((actual.cpu() - exact).norm() / exact.norm()) for actual, exact in pairs]


def load_in_four_bits(
    path: str, config: Any, dtype: torch.dtype, trust_remote_code: bool, vocab_size: int | None, device: torch.device
) -> Any:
    kind = import_extra("bitsandbytes", "qlora").nn.Linear4bit
    settings = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
    )
    model = load_pretrained(
        path, config, dtype, trust_remote_code, vocab_size, quantization_config=settings, device_map={"": device}
    )
    layers = {f"{name}.weight": layer for name, layer in model.named_modules() if isinstance(layer, kind)}
    if not layers:
        raise InputError(f"bitsandbytes can quantise no layer of {path}. Use model.load_in_4bit=false.")
    if kept := hidden_matrices(model) - layers.keys():
        sizes = (sum(model.get_parameter(name).nbytes for name in names) / 1e6 for names in (kept, layers))
        log.warning(
            "bitsandbytes leaves these in float: %s. They take %s MB, and all that it quantised takes %s MB.",
            ", ".join(sorted(set(map(kind_of, kept)))),
            *(f"{size:,.{0 if size > 10 else 3}f}" for size in sizes),
        )
    for layer in layers.values():
        # Or bitsandbytes 0.50 repacks the weights at the first evaluation, and all gradients after it are wrong.
        layer.support_avx512bf16_for_cpu = False
    return model
