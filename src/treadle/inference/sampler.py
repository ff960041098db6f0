"""The sampler, which answers a stream of prompts through the engine and turns the tokens into parsed replies."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice, tee
from typing import Any, NamedTuple

from treadle.data.chat.episode import Episode
from treadle.data.formats.turns import Call
from treadle.data.store.prompts import Prompt, Prompter
from treadle.errors import InputError, MetricError, TreadleError
from treadle.inference.constraints import Constraints, ReplyConstraint
from treadle.inference.engine import Engine
from treadle.inference.engine.remote import RemoteEngine
from treadle.inference.engine.requests import GREEDY_BELOW, HOTTEST, Constraint, Delta, TokenRequest
from treadle.inference.reply_shape import ReplyShape
from treadle.inference.served import Served
from treadle.pictures.decoding import Picture

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Sampling:
    """The settings for generating a reply: its greatest length, how tokens are sampled, its stop strings and shape."""

    max_tokens: int = 256
    temperature: float = 0.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps all tokens
    stop: tuple[str, ...] = ()  # a reply ends before the first of these
    shape: ReplyShape | None = None  # the schema or the choices that a reply is held to

    def __post_init__(self) -> None:
        if self.max_tokens < 1 or not 0 <= self.temperature <= HOTTEST:
            raise InputError(
                f"--max-tokens must be at least 1, and --temperature at least 0 and at most {HOTTEST:,.0f}."
            )
        if not 0 < self.top_p <= 1 or self.top_k < 0:
            raise InputError("--top-p must be above 0 and at most 1, and top_k at least 0.")
        if not all(isinstance(text, str) and text for text in self.stop):
            raise InputError("A stop string must be text, and not empty.")
        if self.stop and self.shape:
            raise InputError("--stop could end a reply before it fits --schema or --choices. Leave it out.")

    @property
    def is_greedy(self) -> bool:
        return self.temperature <= GREEDY_BELOW

    def warn_of_unused_settings(self) -> None:
        if self.is_greedy and (self.top_p < 1 or self.top_k):
            log.warning("top-p and top-k have no effect at temperature 0.")


def stop_strings(stop: str | Sequence[str] | None) -> tuple[str, ...]:
    return (stop,) if isinstance(stop, str) else tuple(stop or ())


class Request(NamedTuple):
    """A tokenised prompt to be answered, with the seed for sampling its reply."""

    prompt: list[int]
    seed: int = 0
    longest: int | None = None  # the most tokens in the prompt and the reply together
    tools: tuple[dict[str, Any], ...] = ()  # their schemas give the types of a tool call's arguments
    constraint: Constraint | None = None  # takes the place of the one that `Sampling.shape` would give
    with_logprobs: bool = False  # whether the reply is to have its `logprobs`
    pictures: tuple[Picture, ...] = ()  # those for which the prompt's image tokens stand


class Reply(NamedTuple):
    """A generated reply, as token ids, as text, and parsed into content, reasoning and tool calls."""

    ids: list[int]  # including the stop token; empty if the prompt fills the context
    text: str  # without the template's special tokens, and before any stop string
    ended: bool  # whether it ended at a stop token or string, rather than at a length limit
    content: str = ""  # the text without its reasoning and its tool calls
    reasoning: str = ""
    calls: tuple[Call, ...] = ()
    logprobs: tuple[float, ...] = ()  # of each id as it was drawn, if the request asked for them
    episode: Episode | None = None  # If this is set, the text is that of its last reply, and `ids` are those of all.

    @property
    def all_calls(self) -> tuple[Call, ...]:
        """The reply's tool calls, or those of every reply in an episode."""
        if not self.episode:
            return self.calls
        listed = (call for message in self.episode.messages for call in message.get("tool_calls", ()))
        return tuple(Call(**call["function"], id=call.get("id")) for call in listed)


@dataclass
class Pending:
    """A request that the engine is working on."""

    order: int  # its place among the requests
    request: Request
    sampling: Sampling
    shaped: ReplyConstraint | None  # the constraint that holds it to `Sampling.shape`
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)


class Sampler:
    """Generates replies to many prompts at once. While it does, nothing else may use its engine."""

    def __init__(self, engine: Engine | RemoteEngine, prompter: Prompter) -> None:
        self.prompter = prompter
        self.engine, self._format, self._is_chat = engine, prompter.chat_format, prompter.is_chat
        self.stop_ids = set(self._format.stop_ids(engine.served.wrapped.model, self._is_chat))
        self.constraints = Constraints(self._format, self._is_chat, self.stop_ids)

    @property
    def served(self) -> Served:
        return self.engine.served

    def sample(
        self, requests: Iterable[Request], sampling: Sampling, watch: Callable[[int], None] = lambda token: None
    ) -> Iterator[Reply]:
        """Yield a reply for each request, in the order of the requests.

        Requests are read only as there is room for them, and `watch` is called with each token as it is chosen. If the
        weights are sharded, every rank must call this at the same time and read all of its replies.
        """
        early: dict[int, Reply] = {}  # replies that wait for those of earlier requests
        due, failure = 0, None
        with self.engine.round():
            for order, reply in self._as_they_end(enumerate(requests), sampling, watch):
                if isinstance(reply, TreadleError):
                    failure = reply
                    if self.served.sharded is None:  # Otherwise this rank must go on, as the others still need it.
                        break
                    continue
                early[order] = reply
                while due in early:
                    yield early.pop(due)
                    due += 1
        if failure:
            raise failure

    def answer(
        self, prompts: Iterable[Prompt], seeds: Iterable[int], sampling: Sampling
    ) -> Iterator[tuple[Reply, Prompt]]:
        """Generate a reply to each row of a data source with its seed, and pair the reply with the row's prompt."""
        prompts, to_sample = tee(prompts)
        requests = (
            Request(prompt.ids, seed, tools=tuple(prompt.tools), pictures=prompt.pictures)
            for seed, prompt in zip(seeds, to_sample, strict=False)
        )
        # The replies are the first argument of `zip`, so that the generator of `sample` runs to its end.
        return zip(self.sample(requests, sampling), prompts, strict=False)

    def _as_they_end(
        self, requests: Iterator[tuple[int, Request]], sampling: Sampling, watch: Callable[[int], None]
    ) -> Iterator[tuple[int, Reply | TreadleError]]:
        """Yield each request's place with its reply, or with the reason why it has none."""
        engine, pending = self.engine, dict[int, Pending]()
        try:
            while True:
                for order, request in islice(requests, engine.batch - len(pending)):
                    pending.update(self.submit(order, request, sampling))
                if not self.served.any_busy(bool(pending)):
                    return
                for delta in engine.step():
                    if (own := pending.get(delta.request)) and (reply := self.take(own, delta, watch)):
                        engine.cancel(delta.request)
                        yield pending.pop(delta.request).order, reply
        finally:
            for number in pending:
                engine.cancel(number)

    def submit(self, order: int, request: Request, sampling: Sampling) -> dict[int, Pending]:
        """Give a request to the engine, and return its record under the number by which the engine's deltas name it."""
        shape = None if request.constraint else sampling.shape
        shaped = self.constraints.for_reply(shape, request.prompt) if shape else None
        number = self.engine.submit(self._token_request(request, sampling, shaped))
        return {number: Pending(order, request, sampling, shaped)}

    def _token_request(self, request: Request, sampling: Sampling, shaped: Constraint | None) -> TokenRequest:
        room = max(0, request.longest - len(request.prompt)) if request.longest else sampling.max_tokens
        return TokenRequest(
            request.prompt,
            max_tokens=min(room, sampling.max_tokens),
            temperature=sampling.temperature,
            top_p=sampling.top_p,
            top_k=sampling.top_k,
            seed=request.seed,
            stop_ids=self.stop_ids,
            constraint=shaped or request.constraint,
            pictures=request.pictures,
        )

    def take(
        self, own: Pending, delta: Delta, watch: Callable[[int], None] = lambda token: None
    ) -> Reply | TreadleError | None:
        """Add a delta to its reply, and return the reply if it is complete."""
        if delta.error:
            # A server's failure says nothing against the model, so a run saves a checkpoint before it ends.
            return (MetricError if isinstance(self.engine, RemoteEngine) else TreadleError)(delta.error)
        prompt, ids, sampling = own.request.prompt, own.ids, own.sampling
        has_stop_string = False
        for token in delta.tokens:
            ids.append(token.id)
            own.logprobs += [token.drawn_logprob] * own.request.with_logprobs
            watch(token.id)
            if has_stop_string := self._format.has_reached(sampling.stop, prompt, ids, self._is_chat):
                break  # A remote engine's reply comes whole, and goes on past it.
        ended = delta.finish == "stop" or has_stop_string
        if not ended and not delta.finish:
            return None
        without_stop_token = ids[:-1] if delta.finish == "stop" and ids[-1] in self.stop_ids else ids
        if own.shaped:
            parsed = own.shaped.parse(without_stop_token)
        else:
            parsed = self._format.parse(prompt, without_stop_token, self._is_chat, own.request.tools, sampling.stop)
        return Reply(ids, parsed.text, ended, parsed.content, parsed.reasoning, parsed.calls, tuple(own.logprobs))
