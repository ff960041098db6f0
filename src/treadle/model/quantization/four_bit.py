"""QLoRA's frozen base model, whose weights bitsandbytes holds in 4-bit NF4."""

import logging
import sys
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn
from transformers import BitsAndBytesConfig

from treadle.errors import InputError, import_extra
from treadle.model.architecture import SCORE, has_score_head, language_model, non_text_parts, output_head
from treadle.model.cpu.matmul import plain_linears
from treadle.model.loading.ternary_layout import matrix_of
from treadle.model.loading.weights import (
    build_empty,
    hidden_matrices,
    kind_of,
    load_pretrained,
    refuse_mxfp4_in_four_bits,
)
from treadle.pictures.processor import has_vision_tower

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
    """Return the relative errors of an NF4 layer's output and input gradient on this device, against a float
    layer's."""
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
    """Load a whole model onto `device`, with its linear layers in NF4 with double quantisation."""
    kind = import_extra("bitsandbytes", "qlora").nn.Linear4bit
    settings = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
    )
    if has_score_head(config):
        settings.llm_int8_skip_modules = [SCORE]
    if has_vision_tower(config):  # The vision parts stay in float, as they do when the rest is sharded.
        empty = build_empty(config, trust_remote_code)
        heads = [name for name, module in empty.named_modules() if module is output_head(empty)]
        settings.llm_int8_skip_modules = [*heads, *non_text_parts(empty)]
    model = load_pretrained(
        path, config, dtype, trust_remote_code, vocab_size, quantization_config=settings, device_map={"": device}
    )
    layers = {f"{name}.weight": layer for name, layer in model.named_modules() if isinstance(layer, kind)}
    _check_coverage(model, path, {name: model.get_parameter(name).nbytes for name in layers})
    for layer in layers.values():
        # Otherwise bitsandbytes 0.50 repacks the weights at the first evaluation, and all gradients after it are wrong.
        layer.support_avx512bf16_for_cpu = False
    return model


def _check_coverage(model: Any, path: str, packed_bytes: dict[str, int]) -> None:
    """Raise InputError if no layer is quantised, and warn of the matrices that stay in float."""
    if not packed_bytes:
        raise InputError(f"bitsandbytes can quantise no layer of {path}. Use model.load_in_4bit=false.")
    if kept := {name for name in hidden_matrices(model) - packed_bytes.keys() if "lora_" not in name}:
        sizes = sum(model.get_parameter(name).nbytes for name in kept) / 1e6, sum(packed_bytes.values()) / 1e6
        log.warning(
            "bitsandbytes leaves these in float: %s. They take %s MB, and all that it quantised takes %s MB.",
            ", ".join(sorted({kind_of(name).replace(".base_layer", "") for name in kept})),
            *(f"{size:,.{0 if size > 10 else 3}f}" for size in sizes),
        )


def sharded_quantizer(model: Any, path: str, dtype: torch.dtype, device: torch.device) -> Callable[[list], None]:
    """Return a function that quantises a block's modules as they are loaded. It quantises as `load_in_four_bits` does,
    but into parameters that FSDP can shard."""
    refuse_mxfp4_in_four_bits(path)
    layers = plain_linears(language_model(model)) - set(output_head(model).modules())
    _check_coverage(
        model, path, {f"{n}.weight": m.weight.numel() // 2 for n, m in model.named_modules() if m in layers}
    )
    return lambda modules: _quantize([module for module in modules if module in layers], dtype, device)


def _quantize(layers: list[Any], dtype: torch.dtype, device: torch.device) -> None:
    """Convert linear layers to NF4 in place. The packed bytes are viewed as the compute dtype, so that FSDP does not
    cast them. Their scales, a 32nd of their size, stay unsharded on every rank."""
    for layer in layers:
        if layer.weight.requires_grad:
            raise InputError("lora.train_also names a layer that model.load_in_4bit has quantised. Remove it.")
        packed, layer.quant_state = quantized(matrix_of(layer).to(device, dtype).contiguous())
        padded = nn.functional.pad(packed.flatten(), (0, -packed.numel() % dtype.itemsize))
        layer.__class__, layer.weight = _ShardedFourBit, nn.Parameter(padded.view(dtype), requires_grad=False)


def quantized(weight: Tensor) -> tuple[Tensor, Any]:
    library = import_extra("bitsandbytes", "qlora").functional
    return library.quantize_4bit(weight, blocksize=64, compress_statistics=True, quant_type="nf4")


def dequantized(stored: Tensor, state: Any) -> Tensor:
    packed = stored.view(torch.uint8)[: -(-state.shape.numel() // 2), None]
    return sys.modules["bitsandbytes"].functional.dequantize_4bit(packed, state).view(state.shape)


class _FourBitProduct(torch.autograd.Function):
    """A product with a frozen NF4 matrix. Each pass dequantises the matrix again, so no float copy is kept."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, stored: Tensor, state: Any) -> Tensor:
        ctx.save_for_backward(stored)
        ctx.state = state
        return x @ dequantized(stored, state).T

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad @ dequantized(ctx.saved_tensors[0], ctx.state), None, None


class _ShardedFourBit(nn.Linear):
    has_own_product = True

    @torch.compiler.disable
    def forward(self, input: Tensor) -> Tensor:
        result = _FourBitProduct.apply(input.to(self.weight.dtype), self.weight, self.quant_state)
        return result if self.bias is None else result + self.bias.to(result.dtype)
