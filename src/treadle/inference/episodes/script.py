"""What an episode asks of the player as it goes.

An episode is a generator, its script. It yields whenever it needs a reply from the model or must wait for the user's
code, and the player attends to other episodes in the meantime.
"""

from collections.abc import Generator
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

from treadle.user_calls import Outcome

T = TypeVar("T")


class Ask(NamedTuple):
    """A request for the model's reply to a prompt. The script is sent the `Reply`."""

    prompt: list[int]
    max_tokens: int | None = None  # a limit below the usual one
    stop: tuple[str, ...] = ()


class Wait(NamedTuple):
    """A request to go on once a call has finished, or else after `seconds`."""

    future: Future[Outcome]
    seconds: float | None


Script = Generator[Ask | Wait, Any, T]
