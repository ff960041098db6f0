"""From a transformers model to what a backend takes: fast path, compile and recompute."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from treadle.model import matmul, self_check
from treadle.model.cuda.regions import compile_regions
from treadle.model.experts import autocast_experts
from treadle.model.weights import cast, find_blocks, modules_outside
from treadle.model.wrapper import ModelWithLoss
from treadle.types import Trainee

log = logging.getLogger(__name__)

Fill = Callable[[list[nn.Module]], None]


def takes_packed(config: Any, seq_len: int, trust_remote_code: bool, head_is_adapted: bool = False) -> bool:
    reason = (
        "lora.targets has its head"
        if head_is_adapted
        else self_check.unsupported_reason(config, seq_len, trust_remote_code)
    )
    if reason:
        log.warning("Using %s's own forward pass, one example at a time: %s.", config.model_type, reason)
    return not reason


def with_loss(model: Any, packed: bool, device: torch.device, dtype: torch.dtype) -> ModelWithLoss:
    scorer = ModelWithLoss(model, packed, dtype)
    autocast_experts(model)
    if matmul.ONEDNN and device.type == "cpu" and dtype == torch.float32:
        matmul.use_onednn_linears(model)
    return scorer


def make_trainee(
    scorer: ModelWithLoss,
    fill: Fill | None,
    compile: bool,
    recompute: bool,
    ragged: bool,
    fill_teacher: Fill | None = None,
    regions: bool = False,
) -> Trainee:
    """`fill` gives weights to a model that has none yet. `ragged` says that the tokens in a pass vary in number.
    `regions` compiles the memory-bound parts of blocks that are not compiled whole."""
    model = scorer.model
    blocks = find_blocks(model)
    members = [(model, blocks, fill)]
    if scorer.teacher:
        members.append((scorer.teacher.model, find_blocks(scorer.teacher.model), fill_teacher))
    all_blocks = [block for _, own_blocks, _ in members for block in own_blocks]
    for block in blocks:
        if any(isinstance(module, nn.ModuleList) for module in block.modules()):
            block.forward = partial(_reaching_all_parameters, block, block.forward)
    for member in filter(None, (scorer, scorer.teacher)):
        member.even_rows = not ragged
    if compile or regions:
        _compile(scorer, all_blocks if compile else [], ragged)
    if recompute:
        # Around the compiled forward pass, and inside the hooks by which backends gather a block's weights.
        for block in blocks:
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)

    def materialize(unit: nn.Module) -> None:
        for member, own_blocks, give_weights in members:
            if unit is scorer or unit in own_blocks:
                modules = list(modules_outside(member if unit is scorer else unit, own_blocks))
                if give_weights:
                    give_weights(modules)
                cast(modules, scorer.compute_dtype)

    scorer.train()
    is_all_text = model.config.get_text_config() is model.config  # a vision tower gets no gradient
    return Trainee(
        scorer, all_blocks, materialize, lambda: dict(model.named_parameters()), scorer.packed and is_all_text
    )


def _reaching_all_parameters(block: nn.Module, forward: Callable, *arguments: Any, **options: Any) -> Any:
    """An expert that gets no token would get no gradient, and this rank would reduce other tensors than its peers."""
    # First, so that its backward pass comes last: ZeRO-2 needs gradients to arrive in one order on all ranks.
    nothing = 0 * sum(parameter.flatten()[0] for parameter in block.parameters() if parameter.requires_grad)
    output = forward(*arguments, **options)
    return (output[0] + nothing, *output[1:]) if isinstance(output, tuple) else output + nothing


def _compile(scorer: ModelWithLoss, blocks: Sequence[nn.Module], ragged: bool) -> None:
    """These blocks whole, or with none the regions. Blocks share one graph, so depth adds no time to compile."""
    import torch._dynamo

    torch._dynamo.reset()  # graphs of an earlier run in this process would count against the limit
    torch._dynamo.config.recompile_limit = 64
    torch._dynamo.config.optimize_ddp = False  # it would cut each block's graph at DDP's buckets, and keep more
    torch._dynamo.config.specialize_float = True  # caps and scales are constants, and FlexAttention takes no others
    # Never `dynamic=None`: it would use a static graph for the first step after each resume, and round differently.
    compiler = partial(torch.compile, dynamic=ragged)
    for block in blocks:
        block.forward = compiler(block.forward)
    for member in filter(None, (scorer, scorer.teacher)):
        member.shares_prefix = ragged  # which would change the number of tokens
        if not blocks:
            compile_regions(member.model, compiler)
    scorer.cross_entropy.chunk = torch.compile(scorer.cross_entropy.chunk, dynamic=True)
    config = scorer.model.config.get_text_config()
    if getattr(config, "attn_logit_softcapping", None):
        scorer.flex_windows = tuple({0, getattr(config, "sliding_window", None) or 0})
