"""Initial weights with which a new Qwen3 model can already copy from its context.

An induction head (Olsson et al., 2022) finds an earlier place with the present token, and predicts the token that came
after it. A long run grows one by itself, but a run of minutes may not, and then it can't repeat a name. So the first
head of each of the first two blocks starts as its half of that circuit. All the weights train as usual, and the
architecture does not change.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

# The circuit's weights are far larger than the usual 0.02, so that the first updates do not wash them out.
EMBEDDING_STD, CONSTANT = 0.3, 1.8
QUERY_KEY_GAIN, OUTPUT_GAIN, HEAD_GAIN = 3.0, 0.75, 0.5
# These scales of the norms on queries and keys make each head's attention sharp.
PREVIOUS_TOKEN_SHARPNESS, INDUCTION_SHARPNESS = 2.0, 1.5
SMALLEST_HEAD = 8


class Channels(NamedTuple):
    """The channels of the residual stream that the circuit uses. A token's code is the start of its embedding."""

    token: torch.Tensor  # the code of the token at this position
    previous: torch.Tensor  # the code of the token before it, which the first block writes
    copied: torch.Tensor  # the code of the token to predict, which the second block writes
    constant: int  # a channel that has the same value for all tokens

    @classmethod
    def of(cls, config: Any) -> "Channels":
        size = min(config.head_dim // 4, config.hidden_size // 8) * 2
        token, previous, copied = torch.arange(1, 1 + 3 * size).split(size)
        return cls(token, previous, copied, 0)


def unmet_requirement(config: Any) -> str | None:
    """Return what a model with this configuration lacks for an induction head, or None if it can have one."""
    if config.model_type != "qwen3":
        return "model_type qwen3"
    if config.tie_word_embeddings:
        return "a head that is not tied to the embeddings"
    if config.num_hidden_layers < 2 or min(config.head_dim, config.hidden_size) < SMALLEST_HEAD:
        return f"at least 2 blocks, and heads of at least {SMALLEST_HEAD} channels"
    if config.rope_parameters["rope_type"] != "default":
        return "RoPE without scaling"
    return None


@torch.no_grad()
def wire_induction_head(model: Any, modules: Sequence[nn.Module]) -> None:
    """Write the part of the circuit that lies in `modules`, which have just been given their usual initial values."""
    channels, (first, second, *_) = Channels.of(model.config), model.model.layers
    if model.get_input_embeddings() in modules:
        _wire_embeddings_and_head(model, channels)
    if first.self_attn in modules:
        _attend_to_previous_token(first.self_attn, channels, model.config.rope_parameters["rope_theta"])
        _carry(first.self_attn, channels.token, channels.previous)
    if second.self_attn in modules:
        _attend_to_successors(second.self_attn, channels)
        _carry(second.self_attn, channels.token, channels.copied)


def _wire_embeddings_and_head(model: Any, channels: Channels) -> None:
    embeddings = model.get_input_embeddings().weight
    embeddings *= EMBEDDING_STD / model.config.initializer_range
    embeddings[:, channels.constant] = CONSTANT
    embeddings[:, channels.previous] = embeddings[:, channels.copied] = 0
    model.get_output_embeddings().weight[:, channels.copied] = HEAD_GAIN * embeddings[:, channels.token]


def _attend_to_previous_token(attention: Any, channels: Channels, rope_theta: float) -> None:
    """Give the first head a constant query, and the same key turned on by one position, in RoPE's fastest pairs."""
    size = attention.head_dim
    pairs = torch.arange(size // 8)  # RoPE pairs channel i with channel i + size / 2.
    angles = rope_theta ** (-2 * pairs / size)
    queries, keys = attention.q_proj.weight, attention.k_proj.weight
    queries[:size] = keys[:size] = 0
    queries[pairs, channels.constant] = QUERY_KEY_GAIN
    keys[pairs, channels.constant] = QUERY_KEY_GAIN * angles.cos()
    keys[pairs + size // 2, channels.constant] = QUERY_KEY_GAIN * angles.sin()
    for norm in (attention.q_norm, attention.k_norm):
        norm.weight[pairs] = norm.weight[pairs + size // 2] = PREVIOUS_TOKEN_SHARPNESS


def _attend_to_successors(attention: Any, channels: Channels) -> None:
    """Make the first head match this token with each position's previous one, in the pairs that RoPE turns least."""
    half = attention.head_dim // 2
    pairs = torch.arange(half - len(channels.token) // 2, half)
    slowest = torch.cat([pairs, pairs + half])
    attention.q_proj.weight[slowest, channels.token] = QUERY_KEY_GAIN
    attention.k_proj.weight[slowest, channels.previous] = QUERY_KEY_GAIN
    for norm in (attention.q_norm, attention.k_norm):
        norm.weight[slowest] = INDUCTION_SHARPNESS


def _carry(attention: Any, source: torch.Tensor, target: torch.Tensor) -> None:
    """Make the first head copy the `source` channels of the positions that it attends to into `target`."""
    inner = torch.arange(len(source))
    attention.v_proj.weight[inner, source] = 1
    attention.o_proj.weight[target, inner] = OUTPUT_GAIN
