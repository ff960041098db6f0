"""Choosing the next token from logits: greedy decoding, or sampling with temperature, top-k and top-p.

Each sequence has its own settings and its own random number generator, so its tokens do not depend on the rest of the
batch. The Gumbel-max trick picks one of about √V groups of tokens, where V is the size of the vocabulary, and then a
token within that group. The method is exact, and rounding changes its outcome hundreds of times less often than with a
cumulative sum. It also needs so few random numbers that the host can supply them, which makes them the same on any
device. Everything else happens on the logits' device, without waiting for it.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from treadle.inference.engine.requests import Token, TokenRequest
from treadle.types import to_device

NO_TOKEN = -1  # chosen in place of a token when the logits are not finite
TOO_WIDE = -2  # chosen when top-k or top-p keeps more than LIKELY_NUCLEUS tokens, unless all were sorted
# Top-k and top-p look at this many of the likeliest tokens first, because sorting a whole vocabulary takes as long as a
# small model's forward pass.
LIKELY_NUCLEUS = 512
SETTINGS = 3  # A row of settings holds temperature, top-p and top-k, and then the uniform random numbers.
RESULTS = 3  # A row of results holds a token's id, its `logprob` and its `drawn_logprob`.


class Mode(IntEnum):
    """How much work a batch's draws need. Each mode can also do the work of those before it."""

    GREEDY = 0
    SAMPLED = 1
    TRUNCATED = 2


class Draw(NamedTuple):
    """One sequence's turn to choose a token."""

    request: TokenRequest
    generator: np.random.Generator


def next_tokens(
    logits: Tensor,
    draws: Sequence[Draw | None],
    allowed: Mapping[int, np.ndarray],
    replay: Callable[[Tensor, Mode], Tensor | None] | None = None,
) -> dict[int, Token]:
    """Return the next token of each row that has a draw. This waits for the device, and usually only once.

    `allowed` has the bits of the rows that are constrained. `replay` may do the work of `choose` from a CUDA graph.
    """
    mode, settings = settings_of(draws, logits.shape[1], len(logits))
    masks = to_device(_masks(allowed, *logits.shape), logits.device) if allowed else None
    chosen = replay(settings, mode) if replay and masks is None else None
    if chosen is None:
        chosen = choose(logits, to_device(settings, logits.device), mode, masks)
    results = chosen.tolist()
    if wide := [row for row, (token, *_) in enumerate(results) if token == TOO_WIDE]:
        wide_masks = None if masks is None else masks[wide]
        again = choose(logits[wide], settings[wide].to(logits.device), mode, wide_masks, sorts_all=True)
        for row, result in zip(wide, again.tolist(), strict=True):
            results[row] = result
    alternatives = _alternatives(logits, draws)
    return {
        row: Token(int(token), logprob, alternatives.get(row, ()), drawn_logprob)
        for row, (draw, (token, logprob, drawn_logprob)) in enumerate(zip(draws, results, strict=False))
        if draw
    }


def settings_of(draws: Sequence[Draw | None], vocabulary: int, rows: int) -> tuple[Mode, Tensor]:
    """Return the mode and the `rows` rows of settings for `choose`. A row without a draw is greedy."""
    sampled = [(row, *draw) for row, draw in enumerate(draws) if draw and not draw.request.is_greedy]
    numbers = 2 * _group_width(vocabulary) if sampled else 0
    settings = np.zeros((rows, SETTINGS + numbers), np.float32)
    settings[:, 1] = 1  # A top-p of 1 keeps every token.
    if sampled:
        settings[[row for row, _, _ in sampled], :SETTINGS] = [
            (request.temperature, request.top_p, request.top_k * (request.top_k < vocabulary))
            for _, request, _ in sampled
        ]
    uniform, drawn = settings[:, SETTINGS:], np.empty(numbers)
    for row, _, generator in sampled:
        uniform[row] = generator.random(out=drawn)
    is_truncated = bool((settings[:, 1] < 1).any() or settings[:, 2].any())
    mode = Mode.TRUNCATED if is_truncated else Mode.SAMPLED if sampled else Mode.GREEDY
    return mode, torch.from_numpy(settings)


def choose(
    logits: Tensor, settings: Tensor, mode: Mode, allowed: Tensor | None = None, sorts_all: bool = False
) -> Tensor:
    """Return the id, `logprob` and `drawn_logprob` of each row's next `Token`, as [rows, RESULTS] in fp32.

    `allowed` has the bits of each row's `Constraint`. A row that gets TOO_WIDE must be drawn again with `sorts_all`.
    """
    logprobs = logits.log_softmax(-1, dtype=torch.float32)
    if allowed is not None:
        bits = allowed[..., None] >> torch.arange(8, dtype=torch.uint8, device=allowed.device) & 1
        logits = logits.masked_fill(bits.flatten(1)[:, : logits.shape[1]] == 0, -math.inf)
    tokens, is_wide = likeliest(logits), None
    if mode is Mode.GREEDY:
        drawn_logprobs = torch.zeros_like(tokens, dtype=torch.float32)
    else:
        drawn, drawn_logprobs, is_wide = _drawn(logits, logits.gather(1, tokens), settings, mode, sorts_all)
        is_sampled = settings[:, :1] > 0
        tokens, drawn_logprobs = drawn.where(is_sampled, tokens), drawn_logprobs.where(is_sampled, 0)
    chosen = logprobs.gather(1, tokens)
    if is_wide is not None:
        tokens = tokens.masked_fill(is_wide, TOO_WIDE)
    return torch.cat([tokens.where(chosen.isfinite(), NO_TOKEN).float(), chosen, drawn_logprobs], 1)


def likeliest(logits: Tensor) -> Tensor:
    """Return the place of each row's largest value, as [rows, 1]. On a CPU numpy finds it ten times as fast."""
    is_for_numpy = logits.is_cpu and logits.dtype is torch.float32 and logits.shape[1] > LIKELY_NUCLEUS
    return torch.from_numpy(logits.numpy().argmax(1, keepdims=True)) if is_for_numpy else logits.argmax(1, True)


def scored(logits: Tensor, ids: Sequence[int], alternatives: int) -> list[Token]:
    """Return each id with its log-probability under its row of logits, and with that row's likeliest tokens."""
    logprobs = logits.log_softmax(-1, dtype=torch.float32)
    chosen = logprobs.gather(1, torch.tensor(ids, device=logits.device)[:, None])[:, 0].tolist()
    values, places = (each.tolist() for each in logprobs.topk(min(alternatives, logits.shape[1])))
    others = (tuple(zip(*row, strict=True)) for row in zip(places, values, strict=True))
    return list(map(Token, ids, chosen, others))


def _alternatives(logits: Tensor, draws: Sequence[Draw | None]) -> dict[int, tuple[tuple[int, float], ...]]:
    """Return the likeliest ids with their log-probabilities, for each row whose request asks for some."""
    counts = {row: draw.request.alternatives for row, draw in enumerate(draws) if draw and draw.request.alternatives}
    if not counts:
        return {}
    tokens = scored(logits[list(counts)], [0] * len(counts), max(counts.values()))  # Any id will do.
    return {row: token.alternatives[:count] for (row, count), token in zip(counts.items(), tokens, strict=True)}


def _masks(allowed: Mapping[int, np.ndarray], rows: int, vocabulary: int) -> Tensor:
    """Return the bits of all rows. A constrained row is not allowed the rows of the head that its bits do not reach."""
    masks = np.full((rows, -(-vocabulary // 8)), 255, np.uint8)
    for row, bits in allowed.items():
        masks[row, : len(bits)], masks[row, len(bits) :] = bits[: masks.shape[1]], 0
    return torch.from_numpy(masks)


def _group_width(vocabulary: int) -> int:
    """Return the number of tokens in a group: the square root of the vocabulary's size, rounded up."""
    return math.isqrt(vocabulary - 1) + 1


def _drawn(
    logits: Tensor, best: Tensor, settings: Tensor, mode: Mode, sorts_all: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return a sampled token for each row, its log-probability, and whether any truncation saw too few tokens.

    `best` is each row's largest logit.
    """
    size, width = logits.shape[1], _group_width(logits.shape[1])
    temperature, top_p, top_k, uniform = settings.tensor_split((1, 2, SETTINGS), 1)
    grouped = logits.new_empty(len(logits), -(-size // width), width, dtype=torch.float32)
    grouped.flatten(1)[:, size:].zero_()
    weights = grouped.flatten(1)[:, :size].copy_(logits).sub_(best).div_(temperature.where(temperature > 0, 1)).exp_()
    is_wide = _truncate(weights, top_p, top_k.long(), sorts_all) if mode is Mode.TRUNCATED else None
    noise = -(-(-uniform.clamp(1e-30, 1 - 2**-24)).log1p()).log()  # Gumbel noise: -log(-log(1 - u))
    totals = grouped.sum(-1)
    group = (totals.log() + noise[:, : grouped.shape[1]]).argmax(-1, True)
    members = grouped.gather(1, group[..., None].expand(-1, 1, width))[:, 0]
    member = (members.log() + noise[:, width:]).argmax(-1, True)
    logprobs = (members.gather(1, member) / totals.sum(-1, True)).log()
    return (group * width + member).clamp(max=size - 1), logprobs, is_wide


def _truncate(weights: Tensor, top_p: Tensor, top_k: Tensor, sorts_all: bool) -> Tensor:
    """Apply top-k and then top-p to unnormalised probabilities, in place and as transformers does.

    Tokens that tie with the last token that is kept are kept too. Return which rows needed `sorts_all`.
    """
    if sorts_all and weights.is_cpu:  # numpy sorts with vector instructions, ten times as fast as torch.
        largest = -torch.from_numpy(np.sort(-weights.numpy()))
    else:
        largest = weights.topk(weights.shape[1] if sorts_all else min(LIKELY_NUCLEUS, weights.shape[1])).values
    seen = largest.shape[1]
    least = largest.gather(1, (top_k - 1).clamp(0, seen - 1)).where(top_k > 0, 0)
    total = weights.masked_fill_(weights < least, 0).sum(-1, True)
    short = ((largest.where(largest >= least, 0) / total).cumsum(-1) < top_p).sum(-1, True)
    weights.masked_fill_(weights < largest.gather(1, short.clamp(max=seen - 1)).where(top_p < 1, 0), 0)
    return ((top_k > seen) | (top_p < 1) & (short == seen)) & (seen < weights.shape[1])
