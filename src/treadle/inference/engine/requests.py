"""What goes into the engine and what comes out of it. It is all token ids: text is the business of its callers."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import numpy as np

from treadle.errors import InputError
from treadle.pictures.decoding import Picture

GREEDY_BELOW = 1e-5  # the temperature up to which decoding is greedy
HOTTEST = 1e6  # Tokens are equally likely long before this temperature, and a far higher one would overflow.

Finish = Literal["stop", "length", "error"] | None
"""Why a reply has ended, if it has."""


class Constraint(Protocol):
    """A rule for one reply, which says at each step what may come next. Either method may raise TreadleError, which
    ends that reply alone."""

    def allowed(self) -> np.ndarray | None:
        """Return a bit for each token, in uint8 and with the lowest bit first, or None if any token may come next."""

    def advance(self, token: int) -> None:
        """Take note of the token that was chosen."""


@dataclass(frozen=True)
class TokenRequest:
    """A prompt for the engine to continue, with its own sampling, seed and adapter."""

    prompt: list[int]
    max_tokens: int = 256  # The model's context also ends a reply.
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps all tokens
    seed: int = 0
    stop_ids: Collection[int] = ()  # A reply ends with the first of these tokens.
    adapter: str | None = None  # the name of one of the engine's adapters
    constraint: Constraint | None = None
    alternatives: int = 0  # how many of the likeliest tokens to report beside each token
    scores_prompt: bool = False  # whether to report the prompt's log-probabilities, which rules out a cached prefix
    pictures: tuple[Picture, ...] = ()  # those for which the prompt's image tokens stand

    def __post_init__(self) -> None:
        if not self.prompt or min(self.max_tokens, self.top_k, self.alternatives) < 0:
            raise InputError("A request needs a prompt of at least one token, and its counts can't be negative.")
        if not (0 <= self.temperature <= HOTTEST and 0 < self.top_p <= 1):
            raise InputError(f"The temperature must be from 0 to {HOTTEST:,.0f}, and top_p above 0 and at most 1.")

    @property
    def is_greedy(self) -> bool:
        return self.temperature <= GREEDY_BELOW


class Token(NamedTuple):
    """A token with its log-probability, which is the model's own: before temperature, top-k, top-p and constraints."""

    id: int
    logprob: float
    alternatives: tuple[tuple[int, float], ...] = ()  # the likeliest ids with their log-probabilities, best first
    drawn_logprob: float = 0.0  # under the distribution that it was drawn from, with all of those; 0 if it was greedy


class Delta(NamedTuple):
    """What one step of the engine has added to one request."""

    request: int  # the number that `Engine.submit` returned
    tokens: tuple[Token, ...] = ()  # A reply's stop token is included.
    finish: Finish = None
    error: str | None = None
    prompt: tuple[Token, ...] = ()  # in the first delta, if it was asked for: every token of the prompt but the first
    cached_tokens: int = 0  # how many of the prompt's tokens were found in the cache
    version: int = 0  # of the weights; it rises with each round of a run's sampling, and when they are overwritten
