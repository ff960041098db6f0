"""What `auto` means for micro-batch, recompute and compile. Estimates come from the configuration alone."""

from dataclasses import dataclass
from typing import Any

import torch

from treadle.recipe.schema import Parallel

CPU_ACTIVATION_BYTES = 1 << 30  # past this, larger passes are no faster
MOST_TOKENS = {"cpu": 2048, "mps": 8192, "cuda": 32_768}
USABLE_MEMORY = 0.75
# About ten minutes on a small CPU, and five on a large GPU.
FLOPS_THAT_REPAY_COMPILING = {"cpu": 6e13, "cuda": 5e16}


@dataclass(frozen=True)
class Residence:
    """The share of each kind of state that lies in one rank's device memory."""

    weights: float = 1.0
    gradients: float = 1.0
    optimizer: float = 1.0  # with the fp32 masters

    @classmethod
    def of(cls, parallel: Parallel, ranks: int, device: torch.device) -> "Residence":
        sharded_kinds = 3 if parallel.backend == "fsdp" else parallel.zero_stage or 0
        share = 0.0 if parallel.offload and device.type != "cpu" else 1 / (parallel.shard_size or ranks)
        return cls(*(share if sharded_kinds >= stage else 1.0 for stage in (3, 2, 1)))


@dataclass(frozen=True)
class Footprint:
    parameters: int
    trainable: int
    layers: int
    hidden: int
    layer_activations: int  # values that one block keeps for the backward pass, per token
    residence: Residence

    @classmethod
    def of(cls, model: Any, residence: Residence | None = None) -> "Footprint":
        config = model.config.get_text_config()
        hidden = model.get_input_embeddings().weight.shape[1]
        inner = getattr(config, "intermediate_size", None) or 4 * hidden
        if experts := getattr(config, "num_experts_per_tok", None):
            inner = experts * getattr(config, "moe_intermediate_size", inner)
        return cls(
            parameters=sum(parameter.numel() for parameter in model.parameters()),
            trainable=sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad),
            layers=getattr(config, "num_hidden_layers", 1),
            hidden=hidden,
            layer_activations=14 * hidden + 4 * (max(inner) if isinstance(inner, list) else inner),
            residence=residence or Residence(),
        )

    def flops_per_token(self) -> int:
        return 4 * self.parameters + 2 * self.trainable

    def state_bytes(self, dtype: torch.dtype) -> int:
        """Weights, gradients and two moments in fp32 for what trains, and the compute type for the rest."""
        share = self.residence
        return int(
            self.trainable * (12 * share.optimizer + 4 * share.gradients)
            + self.parameters * dtype.itemsize * share.weights
        )

    def token_bytes(self, dtype: torch.dtype, recompute: bool) -> int:
        if recompute:
            return 4 * self.layers * self.hidden + 2 * dtype.itemsize * self.layer_activations
        return (self.layers + 1) * self.layer_activations * dtype.itemsize

    def tokens_that_fit(self, memory: int, dtype: torch.dtype, recompute: bool) -> int:
        return max(0, int(USABLE_MEMORY * memory) - self.state_bytes(dtype)) // self.token_bytes(dtype, recompute)

    def micro_tokens(self, device: torch.device, memory: int, dtype: torch.dtype, recompute: bool) -> int:
        tokens = min(MOST_TOKENS[device.type], self.tokens_that_fit(memory, dtype, recompute))
        if device.type == "cpu":
            tokens = min(tokens, max(512, CPU_ACTIVATION_BYTES // self.token_bytes(dtype, recompute)))
        return max(1, tokens // 128 * 128)

    def repays_compiling(self, device: torch.device, tokens: int) -> bool:
        return self.flops_per_token() * tokens > FLOPS_THAT_REPAY_COMPILING.get(device.type, float("inf"))
