"""Estimating the memory and FLOPs that the calibration of a ternary run takes."""

from typing import NamedTuple

from treadle.planning.memory.formulas import HOST_RUNTIME_BYTES, RUNTIME_BYTES, Footprint

FORWARD_PASSES = 20  # Calibration costs as much as this many forward passes, as timed on SmolLM2-135M.


class CalibrationMemory(NamedTuple):
    """The peak bytes that calibration needs on the first rank.

    The model to train is loaded only after they are freed.
    """

    device: int
    host: int


def calibration_memory(model: Footprint, tokens: int, device: str) -> CalibrationMemory:
    if not tokens:
        return CalibrationMemory(0, 0)
    block, linears = 4 * model.in_blocks / model.layers, 4 * model.in_linears / model.layers
    hessian, matrix = 4 * model.widest_input**2, 4 * model.widest_input * model.hidden
    starting = 4 * (model.parameters - model.in_blocks - model.head * (not model.is_tied)) + block
    rounding = 2 * block + 1.25 * linears + max(4 * hessian + 4 * matrix, 16 * matrix)
    reconstructing = block + 4.25 * linears + 2 * matrix  # gradients, Adam's moments, and the quantised copies
    working = max(starting, rounding, reconstructing)
    # The float and the quantised model's hidden states, before and after a block.
    on_host = max(4 * 4 * tokens * model.hidden + block, 4 * (model.parameters - model.in_blocks) + block)
    if device == "cpu":
        return CalibrationMemory(*[int(RUNTIME_BYTES[device] + working + on_host)] * 2)
    return CalibrationMemory(int(RUNTIME_BYTES[device] + working), int(HOST_RUNTIME_BYTES + on_host))


def calibration_flops(model: Footprint, tokens: int) -> float:
    """Estimate calibration's fp32 FLOPs, for gathering moments, passing on hidden states and reconstructing blocks."""
    return 2 * (model.in_blocks - model.idle_experts) * tokens * FORWARD_PASSES
