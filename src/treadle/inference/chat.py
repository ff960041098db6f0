"""`treadle generate` and `treadle chat`."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from treadle.distributed.process import restoring_process
from treadle.errors import InputError
from treadle.inference.generation import Generator
from treadle.inference.saved import RUNNING_KEYS, Location, Saved, command_settings
from treadle.metrics import logs
from treadle.recipe.parsing import Overrides

log = logging.getLogger(__name__)


def generate(
    model: Location,
    prompt: str,
    *,
    max_tokens: int = 256,
    temperature: float = 0.8,
    raw: bool = False,
    seed: int | None = None,
    overrides: Overrides | None = None,
) -> str:
    """The reply to `prompt`, or what follows it if `raw` or the model was trained on plain text. 0 is greedy."""
    return Chat(model, max_tokens=max_tokens, temperature=temperature, raw=raw, seed=seed, overrides=overrides).say(
        prompt
    )


class Chat:
    """A conversation. A model that was trained on plain text continues each message instead."""

    def __init__(
        self,
        model: Location,
        *,
        system: str | None = None,
        max_tokens: int = 512,
        temperature: float = 0.8,
        raw: bool = False,
        seed: int | None = None,
        overrides: Overrides | None = None,
    ) -> None:
        if max_tokens < 1 or not temperature >= 0:
            raise InputError("--max-tokens must be at least 1, and --temperature at least 0.")
        with logs.console():
            settings = command_settings(overrides, "generate` or `chat", *RUNNING_KEYS)
            self.generator = Generator(Saved.find(model, settings), settings, raw)
        if system and not self.generator.is_chat:
            raise InputError("--system needs a model that chats, and no --raw.")
        self._system = [{"role": "system", "content": system}] if system else []
        self._max_tokens, self._temperature, self._seed = max_tokens, temperature, seed
        self._random_state: torch.Tensor | None = None
        self.turns: list[dict[str, str]] = []

    def say(self, text: str, show: Callable[[str], None] = lambda text: None) -> str:
        """The reply, which `show` gets piece by piece as it is written."""
        with logs.console():
            turns = [*self.turns, {"role": "user", "content": text}]
            context = self.generator.context or math.inf
            room = context - min(self._max_tokens, context / 2)
            while len(ids := self.generator.encode(self._system + turns)) > room and len(turns) > 1:
                turns = turns[2:]
            if forgotten := len(self.turns) + 1 - len(turns):
                log.warning("The %d oldest turns no longer fit in the model's context, and are forgotten.", forgotten)
            with restoring_process():
                self.generator.load()  # which draws numbers of its own
            with nullcontext() if self._seed is None else self._own_random_numbers(self._seed):
                reply, is_whole = self.generator.generate(ids, self._max_tokens, self._temperature, show)
            if not is_whole:
                log.info("\nStopped at --max-tokens %d.", self._max_tokens)
            self.turns = [*turns, {"role": "assistant", "content": reply}] if self.generator.is_chat else []
            return reply

    @contextmanager
    def _own_random_numbers(self, seed: int) -> Iterator[None]:
        """One seeded stream for the whole conversation, apart from the process's."""
        device = self.generator.device
        source: Any = torch if device.type == "cpu" else torch.get_device_module(device)
        with restoring_process():
            torch.manual_seed(seed % 2**64)
            if self._random_state is not None:
                source.set_rng_state(self._random_state)
            yield
            self._random_state = source.get_rng_state()
