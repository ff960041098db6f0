"""A model's sizes, and formulas for the memory and FLOPs of training it. They need only the architecture."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from treadle.model.architecture import has_score_head, output_head
from treadle.model.cpu.fused_layers import is_swiglu
from treadle.model.experts import is_experts
from treadle.model.heads.chunked_loss import ChunkedHead, chunk_rows
from treadle.model.loading.ternary_layout import linear_layers, widths
from treadle.model.loading.weights import find_blocks, hidden_matrices
from treadle.model.long_rows import TILE_TOKENS, dense_mlps
from treadle.planning.memory.tower import Tower
from treadle.recipe import Recipe

MIB = 1 << 20
RUNTIME_BYTES = {"cpu": 560 * MIB, "mps": 800 * MIB, "cuda": 1500 * MIB}  # Python and libraries, or CUDA's context
HOST_RUNTIME_BYTES = 3072 * MIB  # an allowance for a rank on a GPU: Python, torch, CUDA's libraries and the compiler
COMPILER_BYTES = 200 * MIB
HEAP_SLACK = 1.25  # for the holes in a CPU's heap, which keeps what is freed
FP32_HEAP_SLACK = 1.3  # a further, measured factor in fp32, where later micro-batches fit fewer of the holes
FOUR_BIT_BYTES = 0.5
FOUR_BIT_SCALE_BYTES = 0.016  # the bytes of quantisation scales for each weight; scales are not sharded


@dataclass(frozen=True)
class Footprint:
    """A model's sizes, counted in parameters or elements and not in bytes."""

    parameters: int
    trainable: int
    layers: int
    hidden: int
    inner: int  # the width of the MLP that a token passes through
    vocabulary: int  # the number of the head's outputs, which for a score head is a few
    in_blocks: int
    trainable_in_blocks: int
    in_linears: int  # the parameters of the blocks' linear layers, which are the ones that get quantised
    idle_experts: int  # the parameters of the experts to which a token is not routed
    for_muon: int  # the parameters of the trainable matrices that Muon would update
    head_trains: bool
    head_is_adapted: bool
    caps_logits: bool
    has_fused_layers: bool  # whether treadle's CPU kernels can fuse its layers
    companions: tuple["Footprint", ...] = ()  # the sizes of frozen models that run beside it, such as a teacher
    is_tied: bool = False  # whether the head is the embeddings
    largest_matrix: int = 0  # the size of the largest matrix that Muon would update
    in_reward_models: int = 0
    start_weights: int = 0  # the parameters of which the method keeps a copy on the host, from before step 1
    in_experts: int = 0  # the parameters of stacked experts, which expert parallelism spreads over ranks
    expert_count: int = 0
    chosen_experts: int = 0  # the number of experts to which each token is routed
    key_width: int = 0  # the size of a token's keys in one layer, over all heads
    has_dense_mlps: bool = False
    widest_input: int = 0  # the largest input size among the blocks' linear layers
    in_int8: int = 0  # the parameters that are held in int8
    cached_by_token: int = 0  # the size of a token's keys and values in the KV cache, over all layers
    cached_inputs: int = 0  # the size of the last inputs that a sequence keeps for all convolutions
    cached_states: int = 0  # the size of a sequence's states in all recurrent layers, which are in fp32
    trained_embeddings: int = 0  # the size of the gradient that the backward pass ends with, in the embeddings
    tower: Tower | None = None  # set if the run's data has pictures

    @classmethod
    def of(cls, model: Any) -> "Footprint":
        config, blocks = model.config.get_text_config(), nn.ModuleList(find_blocks(model))
        vocabulary, hidden = model.get_input_embeddings().weight.shape
        inner = getattr(config, "intermediate_size", None) or getattr(config, "n_inner", None) or 4 * hidden
        head, idle_experts, scores = output_head(model), 0, has_score_head(model.config)
        head_trains = head.weight.requires_grad or hasattr(head, "token_adapter")
        embeddings_train = model.get_input_embeddings().weight.requires_grad if scores else head_trains
        if chosen := getattr(config, "num_experts_per_tok", None):
            inner = chosen * getattr(config, "moe_intermediate_size", inner)
            stacks = [p for name, p in blocks.named_parameters() if p.ndim == 3 and "experts" in name]
            idle_experts = sum(stack[0].numel() * max(0, len(stack) - chosen) for stack in stacks)
        trainable = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        mixtures: list[Any] = list(filter(is_experts, blocks.modules()))
        matrices = [trainable[name] for name in hidden_matrices(model) if name in trainable]
        return cls(
            parameters=_count(model.parameters()),
            trainable=_count(trainable.values()),
            layers=len(blocks) or 1,
            hidden=hidden,
            inner=max(inner) if isinstance(inner, list) else inner,
            vocabulary=head.out_features if scores else vocabulary,
            in_blocks=_count(blocks.parameters()),
            trainable_in_blocks=_count(parameter for parameter in blocks.parameters() if parameter.requires_grad),
            in_linears=_count(layer.weight for name, layer in linear_layers(blocks).items() if "lora_" not in name),
            idle_experts=idle_experts,
            for_muon=_count(matrices),
            head_trains=head_trains,
            trained_embeddings=vocabulary * hidden * embeddings_train,
            head_is_adapted=hasattr(head, "base_layer"),
            caps_logits=bool(ChunkedHead.of(config).softcap),
            has_fused_layers=any(map(is_swiglu, blocks.modules())),
            is_tied=head.weight is model.get_input_embeddings().weight,
            largest_matrix=max(map(torch.numel, matrices), default=0),
            in_experts=_count(each for experts in mixtures for each in experts.parameters(recurse=False)),
            expert_count=mixtures[0].num_experts if mixtures else 0,
            chosen_experts=chosen or 0,
            key_width=_key_width(config, hidden),
            has_dense_mlps=bool(dense_mlps(model)),
            widest_input=max((widths(layer)[0] for layer in linear_layers(blocks).values()), default=0),
            cached_by_token=sum(_cached_by_token(block, _key_width(config, hidden)) for block in blocks),
            cached_inputs=sum(each.in_channels * (each.kernel_size[0] - 1) for each in _convolutions(blocks)),
            cached_states=sum(each.num_v_heads * each.head_k_dim * each.head_v_dim for each in _delta_nets(blocks)),
        )

    def gathered(self, expert_ranks: int) -> float:
        """Return the number of parameters that a rank computes with, which leaves out other ranks' experts."""
        return self.parameters - self.in_experts * (1 - 1 / expert_ranks)

    @property
    def head(self) -> int:
        return self.vocabulary * self.hidden

    def flops_per_token(self, context: float, target_share: float, training: bool = True) -> float:
        """Return the FLOPs that one token needs, not counting recomputation.

        `context` is the length of the example that the token is in. Attention counts in full, as is usual for MFU,
        though a causal kernel skips half.
        """
        active = 1 - self.idle_experts / max(1, self.in_blocks)
        head, attention = 2 * self.head * target_share, 4 * self.layers * self.hidden * context
        forward = 2 * self.in_blocks * active + head
        if not training:
            return forward + attention
        for_weights = 2 * self.trainable_in_blocks * active + head * self.head_trains
        companions = sum(each.flops_per_token(context, target_share, training=False) for each in self.companions)
        return 2 * forward + for_weights + 3 * attention + companions


@dataclass(frozen=True)
class MemoryModel:
    """Estimates one rank's peak device memory from formulas.

    The recipe's device, precision and backend must be resolved. `TracedMemoryModel` replaces all of these estimates but
    those of the weights, gradients and optimizer.
    """

    footprint: Footprint
    recipe: Recipe
    ranks: int
    dtype: torch.dtype
    whole_logits: bool = False  # whether all logits exist at once, as in a model's own forward pass
    uses_kernels: bool = False

    def by_part(self, tokens: int, is_whole_step: bool = False) -> dict[str, int]:
        """Return the peak bytes of each part, such as weights and activations, with `tokens` in a micro-batch."""
        tokens = self._tokens_per_rank(tokens)
        parts = self._state() | {
            "working copies": self._working_copies(),
            "activations": tokens * self.resident_token_bytes()
            + self._tile_bytes(tokens)
            + self._gathered_kv_bytes(tokens),
            "loss": self._loss(tokens),
        }
        parts["pictures"] = max(self._kept_of_pictures(tokens), self._in_the_tower(tokens) - parts["activations"])
        if is_whole_step and self.recipe.parallel.backend in ("single", "fsdp"):
            parts["reused"] = -min(parts["gradients"], parts["activations"])  # gradients appear as activations go
        return {name: int(value) for name, value in parts.items() if value}

    def _state(self) -> dict[str, float]:
        """Return the bytes of the parts that do not depend on the micro-batch."""
        model, recipe, size = self.footprint, self.recipe, self.dtype.itemsize
        parallel, on_cpu = recipe.parallel, recipe.train.device == "cpu"
        weights, gradients, optimizer = map(self._share, (3, 2, 1))
        frozen = (model.parameters - model.trainable) * size - model.in_int8 * (size - 1)
        if recipe.model.load_in_4bit:
            frozen -= int(model.in_linears * (size - FOUR_BIT_BYTES))
        scales = recipe.model.load_in_4bit * model.in_linears * FOUR_BIT_SCALE_BYTES
        # DeepSpeed keeps its fp32 masters with the optimizer, and runs on a copy.
        trained_size, master_size = (size, 4) if parallel.zero_stage else (4, 0)
        moments = 8 * model.trainable - 4 * model.for_muon * (recipe.optim.name == "muon")
        return {
            "runtime": RUNTIME_BYTES[recipe.train.device] + COMPILER_BYTES * (on_cpu and recipe.train.compile is True),
            "weights": (frozen + model.trainable * trained_size) * weights + scales,
            "teacher": sum(each.parameters * size - each.in_int8 * (size - 1) for each in model.companions) * weights,
            "vision tower": model.tower.frozen * size if model.tower else 0,
            "reward models": model.in_reward_models * size,
            "reference": 4 * model.start_weights * optimizer * on_cpu,  # on the host
            "gradients": 4 * model.trainable * gradients,
            "optimizer": (moments + model.trainable * master_size) * optimizer,
        }

    def _kept_of_pictures(self, tokens: int) -> float:
        """Return the bytes that a trained tower or projector keeps. Under context parallelism it sees every token."""
        tower = self.footprint.tower
        return tower.kept_bytes(tokens * self.recipe.parallel.context, self.dtype.itemsize) if tower and tokens else 0

    def _in_the_tower(self, tokens: int) -> float:
        tower = self.footprint.tower
        return tower.working_bytes(tokens, self.dtype.itemsize, self.recipe.train.device) if tower and tokens else 0

    def between_steps(self) -> int:
        """Return the bytes that stay allocated from one step to the next."""
        state, recipe = self._state(), self.recipe
        keeps_gradients = recipe.parallel.backend in ("ddp", "deepspeed") or recipe.train.cuda_graphs is True
        return int(sum(state.values()) - state["gradients"] * (not keeps_gradients))

    def copies_for_sampling(self, most_gathered: float) -> int:
        """Return the bytes of the weights that a round of sampling casts, quantises or gathers.

        FSDP gathers all of them at once if they take at most `most_gathered` bytes.
        """
        model, parallel, size = self.footprint, self.recipe.parallel, self.dtype.itemsize
        if not parallel.shards_weights:
            cast = model.trainable * size * (size < 4 and not parallel.zero_stage)
            return cast + model.in_linears * (1 + size * (not cast)) * bool(self.recipe.ternary)
        outside = sum(size * (each.parameters - each.in_blocks) for each in (model, *model.companions))
        whole = outside + model.layers * self._block_bytes(model)
        is_whole = parallel.backend == "fsdp" and parallel.experts == 1 and whole <= most_gathered
        return int(whole if is_whole else outside + 3 * self._block_bytes(model))

    def host_peak(self, tokens: int) -> int:
        """Return the peak host memory of a rank on a GPU. Weights pass through it as they load, whole or in parts."""
        model, size, loading = self.footprint, self.dtype.itemsize, 0.0
        by_part = self.recipe.parallel.shards_weights or self.recipe.model.load_in_4bit
        for each in (model, *model.companions):
            held = 4 if each is model and not self.recipe.lora else size
            largest_part = max(each.parameters - each.in_blocks, each.in_blocks / each.layers)
            loading += held * (largest_part if by_part or each.in_int8 else each.parameters)
        return int(HOST_RUNTIME_BYTES + self._offloaded_state() + max(loading, self._offloaded_activations(tokens)))

    def _offloaded_state(self) -> float:
        """Return the bytes that `parallel.offload` moves to the host, plus those of the reference weights of RL."""
        kept = replace(self, recipe=self.recipe.replace({"parallel.offload": False}))
        reference = 4 * self.footprint.start_weights * kept._share(1)
        return sum(kept._state().values()) - sum(self._state().values()) + reference

    def _offloaded_activations(self, tokens: int) -> float:
        if self.recipe.train.offload_activations is not True:
            return 0
        size = int(self._tokens_per_rank(tokens) * self._block_input())
        return self.footprint.layers * (1 << (size - 1).bit_length())  # torch rounds up what it pins

    def _block_input(self) -> float:
        return 4 * self.footprint.hidden

    def _tokens_per_rank(self, tokens: int) -> int:
        """Return how many of a micro-batch's tokens each rank holds under context parallelism."""
        return -(-tokens // self.recipe.parallel.context)

    def _tile_bytes(self, tokens: int) -> int:
        """Return the bytes of the activations and gradients of one tile of an MLP, or 0 without `train.tile_mlp`."""
        tile = min(tokens, TILE_TOKENS) * (self.recipe.train.tile_mlp is True)
        return tile * 6 * self.footprint.inner * self.dtype.itemsize

    def _gathered_kv_bytes(self, tokens: int) -> int:
        """Return the bytes of a whole row's keys and values in one layer, which context parallelism gathers.

        This includes their gradients, which the kernels compute for each query head.
        """
        model, context = self.footprint, self.recipe.parallel.context
        return tokens * context * (context > 1) * 2 * (model.hidden + 2 * model.key_width) * self.dtype.itemsize

    def _block_bytes(self, model: Footprint) -> float:
        """Return the bytes of one block's weights, once they are gathered from their shards."""
        size, is_student = self.dtype.itemsize, model is self.footprint
        saved = model.in_linears * (size - FOUR_BIT_BYTES) * (is_student and self.recipe.model.load_in_4bit)
        elsewhere = model.parameters - model.gathered(self.recipe.parallel.experts)
        return ((model.in_blocks - elsewhere) * size - saved - model.in_int8 * (size - 1)) / model.layers

    def _trained_in_a_block(self) -> float:
        model = self.footprint
        elsewhere = 0 if self.recipe.lora else model.parameters - model.gathered(self.recipe.parallel.experts)
        return (model.trainable_in_blocks - elsewhere) / model.layers

    def peak(self, tokens: int) -> int:
        return sum(self.by_part(tokens).values())

    def token_bytes(self) -> int:
        """Return one token's activation bytes: all that is kept for the backward pass, plus one block's work."""
        model, size = self.footprint, self.dtype.itemsize
        train, is_sharded = self.recipe.train, self.recipe.parallel.shards_weights
        inner = 0 if train.tile_mlp is True else model.inner
        if train.compile is True or (self.uses_kernels and model.has_fused_layers):
            block = model.hidden * (2 * (size if is_sharded else 4) + 6 * size) + inner * 3 * size
        else:
            block = model.hidden * (16 + 8 * size) + inner * 4 * size
        held = 4 * model.layers * model.hidden + 2 * block if train.recompute is True else (model.layers + 1) * block
        return int(held * HEAP_SLACK) if self._heap_has_holes else held

    def resident_token_bytes(self) -> int:
        """Return `token_bytes` with the further fragmentation of a CPU's heap in fp32."""
        return int(
            self.token_bytes() * (FP32_HEAP_SLACK if self._heap_has_holes and self.dtype == torch.float32 else 1)
        )

    @property
    def _heap_has_holes(self) -> bool:
        return self.recipe.train.device == "cpu" and not self.recipe.parallel.shards_weights

    @property
    def _is_in_place(self) -> bool:
        """Whether the gradient of the logits overwrites the logits, and so needs no memory of its own."""
        return self.uses_kernels and not self.footprint.caps_logits

    def _share(self, stage: int) -> float:
        """Return the share that a rank's device holds of the state which this ZeRO stage begins to shard.

        Stage 1 stands for the optimizer's state, 2 for the gradients and 3 for the weights.
        """
        parallel = self.recipe.parallel
        if stage > (3 if parallel.backend == "fsdp" else parallel.zero_stage or 0):
            return 1
        is_away = parallel.offload and self.recipe.train.device != "cpu"
        return 0 if is_away else 1 / (parallel.shard_size or self.ranks)

    def _working_copies(self) -> float:
        """Return the bytes of the temporary copies of weights: cast, quantised or gathered from their shards."""
        model, recipe, size = self.footprint, self.recipe, self.dtype.itemsize
        if not recipe.parallel.shards_weights:
            if recipe.ternary:
                return model.in_linears * (size + 1)
            return model.trainable * size * (size < 4 and not recipe.parallel.zero_stage)  # autocast's
        # What lies outside the blocks is gathered throughout, beside two blocks, and so are their gradients.
        gathered = sum(
            size * (each.parameters - each.in_blocks) + 2 * self._block_bytes(each)
            for each in (model, *model.companions)
        )
        with_gradients = model.trainable - model.trainable_in_blocks + self._trained_in_a_block()
        return gathered + 4 * with_gradients

    def _loss(self, tokens: int) -> int:
        model, size = self.footprint, self.dtype.itemsize
        chunk = chunk_rows(self.recipe.train.device, model.vocabulary, model.hidden, model.head_trains)
        logits = (tokens if self.whole_logits else min(tokens, chunk)) * model.vocabulary
        of_head = size if self.recipe.parallel.shards_weights else 4 + size  # or the rest is a working copy
        for_logits = logits * (size if self._is_in_place else size + 8) * (1 + len(model.companions))
        return for_logits + model.head * model.head_trains * of_head


def _key_width(config: Any, hidden: int) -> int:
    def size(name: str) -> int | None:  # some are lists, or differ by layer and can't be read
        return value if isinstance(value := vars(config).get(name), int) else None

    heads = size("num_attention_heads") or 1
    return (size("num_key_value_heads") or heads) * (size("head_dim") or hidden // heads)


def _cached_by_token(block: nn.Module, key_width: int) -> int:
    """Return the size of a token's keys and values in one block. A recurrent block has none."""
    layer: Any
    for layer in block.modules():
        if all(hasattr(getattr(layer, name, None), "out_features") for name in ("k_proj", "v_proj")):
            return layer.k_proj.out_features + layer.v_proj.out_features
        if all(hasattr(layer, name) for name in ("num_heads", "qk_head_dim", "v_head_dim")):  # latent attention
            return layer.num_heads * (layer.qk_head_dim + layer.v_head_dim)
    return 0 if _convolutions(block) else 2 * key_width


def _convolutions(root: nn.Module) -> list[nn.Conv1d]:
    return [module for module in root.modules() if isinstance(module, nn.Conv1d)]


def _delta_nets(root: nn.Module) -> list[Any]:
    return [each for each in root.modules() if all(hasattr(each, key) for key in ("num_v_heads", "head_k_dim"))]


def _count(parameters: Iterable[torch.Tensor]) -> int:
    return sum(parameter.numel() for parameter in parameters)
