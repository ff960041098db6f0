"""The fast path proves itself on a shrunken copy of the architecture before it is used.

A few tokens through the real model would miss a long sliding window or a high soft cap. The copy has a window of
a few tokens, caps near 1 and large logits, so that each of them changes the result.
"""

import copy
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM

from treadle.errors import first_line
from treadle.model.shared_prefix import SHORTEST
from treadle.model.ternary.layout import linear_layers
from treadle.model.weights import build_empty, kind_of
from treadle.model.wrapper import ModelWithLoss
from treadle.types import Batch

LENGTHS = (13, 6, 6, 11)
VOCABULARY = 96
MAX_PARAMETERS = 40_000_000
TOLERANCE = 2e-4

_AT_MOST = {
    "vocab_size": VOCABULARY,
    "vocab_size_per_layer_input": VOCABULARY,
    **dict.fromkeys(["intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size"], 32),
    **dict.fromkeys(["shared_intermediate_size", "intermediate_size_mlp", "n_inner", "ffn_dim"], 32),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], 4),
    **dict.fromkeys(["num_experts_per_tok", "first_k_dense_replace"], 2),
    **dict.fromkeys(["n_group", "topk_group"], 1),
    **dict.fromkeys(["sliding_window", "attention_chunk_size", "window_size"], 4),
    **dict.fromkeys(["attn_logit_softcapping", "final_logit_softcapping"], 2.0),
    **dict.fromkeys(["pad_token_id", "bos_token_id"], 0),
}


def unsupported_reason(config: Any, seq_len: int, trust_remote_code: bool) -> str | None:
    """Why this architecture can't take packed batches, or None if it can."""
    if _rescales_positions(config.get_text_config(), seq_len):
        return "its rotary scaling depends on the longest example in a batch"
    try:
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            torch.default_generator.manual_seed(0)
            own = random_model(shrunken(config), trust_remote_code)
            fast = copy.deepcopy(own)
            batch = _batch()
            expected = _results(ModelWithLoss(own, False, torch.float32), batch)
    except Exception as error:  # any architecture, so any failure
        return f"no small copy could be built to check the fast path ({first_line(error):.80})"
    if type(fast.get_output_embeddings()) is not nn.Linear:
        return "its head is not a plain linear layer"
    try:
        actual = _results(ModelWithLoss(fast, True, torch.float32), batch)
    except Exception as error:
        return f"it does not run on packed examples ({first_line(error):.80})"
    for name, value in expected.items():
        if not (actual[name] - value).square().sum() <= TOLERANCE**2 * value.square().sum():
            return f"packing examples changes its {name}"
    return None


def idle_linears(config: Any, trust_remote_code: bool) -> set[str]:
    """The kinds of linear layer that a forward pass on text does not call: it reads their weights itself, or has no
    use for them. Empty if no small copy can show it."""
    called = set()
    try:
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.default_generator.manual_seed(0)
            model = random_model(shrunken(config), trust_remote_code)
            kinds = {layer: kind_of(name) for name, layer in linear_layers(model).items()}
            for layer in kinds:
                layer.register_forward_pre_hook(lambda layer, _: called.add(kinds[layer]))
            ModelWithLoss(model, False, torch.float32)(_batch())
    except Exception:  # any architecture, so any failure; `unsupported_reason` reports it
        return set()
    return set(kinds.values()) - called


def _rescales_positions(config: Any, seq_len: int) -> bool:
    rope = getattr(config, "rope_parameters", None) or {}
    return rope.get("rope_type") == "longrope" and seq_len > rope.get("original_max_position_embeddings", 0)


def shrunken(config: Any) -> Any:
    config = copy.deepcopy(config)
    for name in config.sub_configs:
        if (part := getattr(config, name, None)) is not None:
            setattr(config, name, shrunken(part))
    for key, limit in _AT_MOST.items():
        if isinstance(value := getattr(config, key, None), int | float) and value > limit:
            setattr(config, key, limit)
    # Heads keep their size, on which rotary settings depend.
    if (heads := getattr(config, "num_attention_heads", 0)) > 2 and config.hidden_size % heads == 0:
        if shared := getattr(config, "num_key_value_heads", None):
            config.num_key_value_heads = 2 if shared == heads else 1
        if getattr(config, "word_embed_proj_dim", None) == config.hidden_size:
            config.word_embed_proj_dim = config.hidden_size // heads * 2
        config.hidden_size, config.num_attention_heads = config.hidden_size // heads * 2, 2
    return keep_few_layers(config)


def keep_few_layers(config: Any) -> Any:
    """Cut `config`, in place, to the first few layers that hold one of each kind."""
    if layers := getattr(config, "num_hidden_layers", 0):
        by_layer = {
            key: value for key, value in vars(config).items() if isinstance(value, list) and len(value) == layers
        }
        kinds = [repr([values[layer] for values in by_layer.values()]) for layer in range(layers)]
        # Enough layers to hold one of each kind, and at least four for patterns that no list shows.
        config.num_hidden_layers = kept = min(layers, max(4, 1 + max(map(kinds.index, set(kinds)))))
        for key, values in by_layer.items():
            setattr(config, key, values[:kept])
    return config


def random_model(config: Any, trust_remote_code: bool) -> Any:
    if build_empty(config, trust_remote_code).num_parameters() > MAX_PARAMETERS:
        raise ValueError("it stays too large")
    model = AutoModelForCausalLM.from_config(
        config, dtype=torch.float32, attn_implementation="eager", trust_remote_code=trust_remote_code
    )
    with torch.no_grad():
        for parameter in model.parameters():  # nothing stays at zero or one, where a mistake could hide
            parameter += torch.randn_like(parameter) * (0.1 if parameter.ndim < 2 else parameter.shape[-1] ** -0.5)
        model.get_output_embeddings().weight *= 3
    return model.eval()


def _batch() -> Batch:
    ids = torch.randint(1, VOCABULARY, (sum(LENGTHS),))
    positions = torch.cat([torch.arange(length) for length in LENGTHS])
    targets = (positions >= 2).nonzero()[:, 0]
    counts = tuple(length - 2 for length in LENGTHS)
    ids = torch.where(positions < SHORTEST, ids[positions], ids)  # a shared prefix
    # Positions do not always show the boundaries: here they jump and restart within the last example.
    positions[SHORTEST - LENGTHS[-1] : -4] += LENGTHS[-2]
    positions[-4:] = torch.arange(4)
    return Batch(ids, positions, targets, ids.flip(0)[targets], LENGTHS, counts)


def _results(wrapped: ModelWithLoss, batch: Batch) -> dict[str, torch.Tensor]:
    sums = wrapped(batch)
    torch.stack(list(sums.values())).sum().backward()
    gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in wrapped.parameters()]
    return sums | {"gradients": torch.cat([gradient.flatten() for gradient in gradients])}
