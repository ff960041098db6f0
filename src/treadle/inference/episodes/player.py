"""Playing many episodes at once, so that the engine generates for some while others wait for their tools."""

import logging
import math
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, wait
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from treadle.data.store.prompts import Prompt, Prompter
from treadle.errors import InputError, MetricError, TreadleError
from treadle.files import digest, seed_for
from treadle.inference.episodes import columns
from treadle.inference.episodes.agents import Agent
from treadle.inference.episodes.environments import Environments
from treadle.inference.episodes.script import Ask, Script, Wait
from treadle.inference.episodes.seats import WrongThreadError
from treadle.inference.episodes.transcript import Transcript
from treadle.inference.sampler import Pending, Reply, Request, Sampler, Sampling
from treadle.recipe.episodes import EpisodeSettings
from treadle.user_code import code_digest

log = logging.getLogger(__name__)

# New prompts join the batch after every so many passes. A pass with a prompt in it can't be replayed from a CUDA graph.
PASSES_BETWEEN_PROMPTS = 8
# Before that, the engine waits for tools that are still running, for up to this long in a whole round. With quick
# tools, every batch is then the same in each run, and so is its rounding.
PATIENCE_SECONDS = 0.1
IDLE_SECONDS = 0.05  # the longest wait without a look at time limits, and at ranks that share the weights

Find = Callable[[str, str], Any]


class Start(NamedTuple):
    """An episode to play. The draws of each reply depend on `seed`, and on the reply's number alone."""

    prompt: Prompt
    seed: int


def columns_read(settings: EpisodeSettings, find: Find) -> list[str] | None:
    """Return the columns that the environment or the agent reads, or None if there are only tools."""
    if not isinstance(settings.columns, str):
        return settings.columns
    if settings.agent:
        return columns.of_agent(find(settings.agent, "rl.agent"))
    return columns.of_environment(find(settings.environment, "rl.environment")) if settings.environment else None


class Player:
    """The user's tools, environment or agent, loaded and ready to play with any model. Close it after use."""

    def __init__(self, settings: EpisodeSettings, find: Find) -> None:
        """Load the user's code with `find`, which takes a reference and its recipe key."""
        self.settings, self._has_warned, self._closed = settings, False, threading.Event()
        self.waited_seconds = 0.0  # for which the engine stood still for the user's code, in the last call of `play`
        named = [find(each, "rl.tools") for each in settings.tools]
        tools = [each for found in named for each in (found if isinstance(found, list | tuple) else [found])]
        environment = find(settings.environment, "rl.environment") if settings.environment else None
        agent: Any = find(settings.agent, "rl.agent") if settings.agent else None
        self._code = [*tools, *(environment.values() if isinstance(environment, dict) else [environment]), agent]
        self.host = Agent(settings, agent) if settings.agent else Environments(settings, tools, environment)

    @property
    def definition(self) -> str:
        """A digest that changes when the limits of an episode do, or a file of the user's code."""
        limits = self.settings._replace(tools=[], environment=None, agent=None, reward_seconds=None, tool_threads=True)
        parts = (getattr(each, "reset", each) for each in self._code if each is not None)
        return digest(limits, [(getattr(each, "__qualname__", ""), code_digest(each)) for each in parts])

    def check_format(self, prompter: Prompter, max_tokens: int, longest: int | None) -> None:
        """Raise InputError unless the model chats, in a template and a context that can hold these episodes."""
        if not prompter.is_chat:
            raise InputError("Episodes are chats, and this model only continues text. Fine-tune it on chats first.")
        self.host.check_template(prompter, int(min(self.settings.added_tokens(max_tokens), longest or math.inf)))

    def play(
        self,
        sampler: Sampler,
        starts: Sequence[Start],
        sampling: Sampling,
        longest: int | None,
        with_logprobs: bool = False,
    ) -> list[Reply]:
        """Play the episodes, and return each as a reply. `longest` is the most tokens that the model takes at once.

        Their environments are reused by the next call, so they must be scored before it. If the weights are sharded,
        every rank must call this at the same time.
        """
        begin = partial(self._begun, sampler, starts, self.settings.added_tokens(sampling.max_tokens), longest)
        with sampler.engine.round(), closing(_Round(sampler, begin, sampling, with_logprobs)) as playing:
            transcripts = playing.run(self._closed)
        self.waited_seconds = playing.waited_seconds
        for start, transcript in zip(starts, transcripts, strict=True):
            if transcript.episode.cut_by and not transcript.episode.turns and not self._has_warned:
                self._has_warned = True
                message = "%s: the opening fills the %d tokens of an episode, so the model can't reply. %s"
                log.warning(message, start.prompt.place, transcript.longest, "Shorten it, or raise rl.episode_tokens.")
        return [each.as_reply() for each in transcripts]

    def close(self) -> None:
        """Stop the user's code, and any episodes that another thread is playing."""
        self._closed.set()
        self.host.close()

    def _begun(self, sampler: Sampler, starts: Sequence[Start], added: int, longest: int | None) -> list["_Playing"]:
        self.host.release()
        episodes = []
        for start in starts:
            limit = min(len(start.prompt.ids) + added, longest or math.inf)
            transcript = Transcript(sampler.prompter, sampler.stop_ids, int(limit))
            transcript.episode.task = digest(start.prompt.fields)[:16]
            episodes.append(_Playing(start, transcript, self.host.script(start.prompt, transcript)))
        return episodes


@dataclass(eq=False)
class _Playing:
    """An episode, with what it is waiting for."""

    start: Start
    transcript: Transcript
    script: Script[None]
    need: Ask | Wait | None = None  # None while the engine has its request, and once it has ended
    deadline: float = math.inf
    tokens: int = 0  # that the KV cache should keep for its next turn


class _Round:
    """The loop that takes some episodes from their start to their end."""

    def __init__(
        self, sampler: Sampler, begin: Callable[[], list[_Playing]], sampling: Sampling, with_logprobs: bool
    ) -> None:
        """`begin` makes the episodes. It is called again if they turn out to need the main thread."""
        self._sampler, self._begin, self._sampling, self._with_logprobs = sampler, begin, sampling, with_logprobs
        self._episodes: list[_Playing] = []
        self._pending: dict[int, Pending] = {}
        self._failure: TreadleError | None = None
        self._must_begin, self._patience, self.waited_seconds = True, PATIENCE_SECONDS, 0.0

    def run(self, stopped: threading.Event) -> list[Transcript]:
        served, passes = self._sampler.served, 0
        while served.any_busy(bool(self._must_begin or self._pending or self._needing(Ask, Wait))):
            if stopped.is_set():
                raise TreadleError("The episodes were stopped.")
            if self._must_begin:
                self._must_begin, self._episodes = False, self._begin()
                for episode in self._episodes:
                    self._advance(episode)
            self._take_results()
            if not self._pending or passes >= PASSES_BETWEEN_PROMPTS:
                self._wait_for_quick_tools()
                passes = 0 if self._submit() else passes
            if not served.any_busy(bool(self._pending)):
                self._wait(IDLE_SECONDS)
                continue
            passes += 1
            self._step_engine()
            passes = passes if self._pending else 0
        if self._failure:
            raise self._failure
        return [each.transcript for each in self._episodes]

    def close(self) -> None:
        """Give up whatever is unfinished."""
        for number in self._pending:
            self._sampler.engine.cancel(number)
        self._pending, self._sampler.engine.spare_tokens = {}, 0
        for episode in self._episodes:
            episode.script.close()
            episode.need = None

    def _needing(self, *kinds: type) -> list[_Playing]:
        return [each for each in self._episodes if isinstance(each.need, kinds)]

    def _step_engine(self) -> None:
        """Run one pass of the engine, and advance each episode whose reply it has finished."""
        engine = self._sampler.engine
        for delta in engine.step():
            if (own := self._pending.get(delta.request)) and (reply := self._sampler.take(own, delta)):
                engine.cancel(delta.request)
                del self._pending[delta.request]
                if isinstance(reply, TreadleError):
                    self._fail(reply)
                else:
                    self._advance(self._episodes[own.order], reply)

    def _advance(self, episode: _Playing, reply: Reply | None = None) -> None:
        """Run an episode's script until it next needs something."""
        try:
            episode.need = need = episode.script.send(reply)
            episode.deadline = time.monotonic() + need.seconds if isinstance(need, Wait) and need.seconds else math.inf
        except StopIteration:
            episode.need, episode.tokens = None, 0
        except WrongThreadError:
            self.close()
            self._must_begin = True
        except TreadleError as error:
            self._fail(MetricError(f"{episode.start.prompt.place}: {error}"))

    def _fail(self, error: TreadleError) -> None:
        """End this rank's episodes. The loop goes on for as long as ranks that share the weights need it."""
        self._failure = self._failure or error
        self.close()

    def _take_results(self) -> None:
        """Advance every episode whose call has finished, or has run out of time."""
        for episode in self._episodes:
            while isinstance(need := episode.need, Wait) and (
                need.future.done() or time.monotonic() > episode.deadline
            ):
                self._advance(episode)

    def _wait(self, seconds: float) -> float:
        """Wait for any call to finish, and return how long that took."""
        started = time.monotonic()
        if futures := [each.need.future for each in self._episodes if isinstance(each.need, Wait)]:
            wait(futures, seconds, FIRST_COMPLETED)
        self.waited_seconds += (waited := time.monotonic() - started)
        return waited

    def _wait_for_quick_tools(self) -> None:
        while self._patience > 0 and self._needing(Wait) and (self._pending or self._needing(Ask)):
            self._patience -= self._wait(self._patience)
            self._take_results()

    def _submit(self) -> bool:
        """Give the engine the prompts that are ready, in the episodes' order, and return whether there were any."""
        before = len(self._pending)
        for order, episode in enumerate(self._episodes):
            if isinstance(ask := episode.need, Ask):
                transcript, most = episode.transcript, self._sampling.max_tokens
                seed, tools = seed_for(episode.start.seed, transcript.episode.turns), tuple(transcript.chat.tools)
                request = Request(ask.prompt, seed, transcript.longest, tools, with_logprobs=self._with_logprobs)
                sampling = replace(self._sampling, max_tokens=min(ask.max_tokens or most, most), stop=ask.stop)
                self._pending |= self._sampler.submit(order, request, sampling)
                episode.need, episode.tokens = None, len(ask.prompt)
        # A turn is copied from the one before, so for a moment an episode takes room for both.
        self._sampler.engine.spare_tokens = 3 * sum(each.tokens for each in self._episodes) // 2
        return len(self._pending) > before
