"""The generation engine, behind chat, prediction, task metrics, RL's rollouts and the server.

It takes requests at any time, and each step adds a token to all of them that are running. A reply depends only on its
own request. The KV cache outlives a request, so a later turn of a chat pays only for its new tokens.
"""

import math
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import count

import numpy as np
import torch
from torch import Tensor

from treadle.errors import InputError, TreadleError
from treadle.inference.engine import uncached
from treadle.inference.engine.draws import NO_TOKEN, Draw, next_tokens
from treadle.inference.engine.passes import Passes, is_due
from treadle.inference.engine.requests import Delta, Finish, Token, TokenRequest
from treadle.inference.engine.scheduler import KEPT_STATES, Scheduler, Sequence
from treadle.inference.served import Served
from treadle.model.attention.kv_cache import KvCache, Span
from treadle.model.decoding.cast_weights import CastWeights
from treadle.model.loading.config import context_length
from treadle.model.self_check.fast_path import longest_packed

BATCH = {"cpu": 96, "mps": 96, "cuda": 256}  # the default number of sequences that are generated at once
PROMPT_TOKENS = {"cpu": 512, "mps": 1024, "cuda": 8192}  # the most prompt tokens in one forward pass
CACHE_SHARE = 0.5  # the share of free memory that the KV cache may take
NOT_FINITE = "The model's logits are not finite. If its weights are sound, try train.precision=fp32."


class Engine:
    """Continues many prompts at once, with continuous batching and a KV cache. It knows only token ids.

    One thread at a time may use it. If the weights are sharded, every rank must call `step` equally often.
    """

    def __init__(
        self,
        served: Served,
        cached: bool,
        batch: int | None = None,
        adapters: Mapping[str, Served] | None = None,
        spare_bytes: int = 0,
    ) -> None:
        """Prepare to run up to `batch` sequences at once, or the device's default number if that is None.

        Without `cached`, treadle's KV cache is not used, and prompts go one at a time through transformers' `generate`.
        `adapters` are variants of the same model, by name. Finished sequences stay in the cache while they are in
        nobody's way, and it grows by up to `spare_bytes` to keep more of them.
        """
        self._base, config = served, served.wrapped.model.config
        self.batch, self.spare_bytes = batch or BATCH[served.device.type], spare_bytes
        self.spare_tokens = 0  # more room for finished sequences, for a caller that is about to continue them
        self.context = context_length(config)
        self.computed_tokens = 0  # the number of tokens that have gone through the model
        self.version = 0
        self.longest_cached = longest_packed(config) if cached else 0
        self._cache = KvCache(served.device)
        self._cast = CastWeights(served.wrapped.model, served.wrapped.compute_dtype)
        self._passes: dict[str | None, Passes] = {None: Passes(served, self._cache)}
        self._passes.update({name: Passes(each, self._cache) for name, each in (adapters or {}).items()})
        self._numbers, self._sequences = count(), dict[int, Sequence]()
        self._waiting, self._uncached = deque[Sequence](), deque[Sequence]()
        self._scheduler: Scheduler | None = None
        self._stepwise: uncached.Stepwise | None = None
        self._deltas: list[Delta] = []

    @property
    def served(self) -> Served:
        """The model as it runs now. During a round, weights that are sharded may have been gathered."""
        return self._passes[None].served

    @property
    def is_idle(self) -> bool:
        """Whether every request has ended or been cancelled, and `step` has nothing more to return."""
        return not self._sequences and not self._deltas

    def submit(self, request: TokenRequest) -> int:
        """Queue a request, and return the number by which its deltas name it."""
        if request.adapter not in self._passes:
            raise InputError(f"The engine has no adapter named {request.adapter!r}.")
        wrapped, length = self._passes[request.adapter].served.wrapped, len(request.prompt)
        vocabulary = wrapped.model.config.get_text_config().vocab_size
        if not 0 <= min(request.prompt) <= max(request.prompt) < vocabulary:
            raise InputError(f"A prompt's token ids must be from 0 to {vocabulary - 1}.")
        if request.pictures and not wrapped.vision:
            raise InputError("A request has pictures, and this model takes none.")
        pictures = wrapped.vision.placed(np.array(request.prompt), request.pictures) if wrapped.vision else []
        number, room = next(self._numbers), self._room(request)
        if room <= 0 and not (request.scores_prompt and length <= (self.context or math.inf)):
            self._deltas.append(Delta(number, finish="length", version=self.version))
            return number
        self._sequences[number] = sequence = Sequence(number, request, length + max(1, room), pictures=pictures)
        takes_cache = wrapped.packs(bool(pictures)) and sequence.longest <= self.longest_cached
        (self._waiting if takes_cache else self._uncached).append(sequence)
        return number

    def step(self) -> list[Delta]:
        """Run one forward pass, and return what it added to each request. If this raises, all requests are lost."""
        try:
            with torch.no_grad():
                self._step()
        except BaseException:
            self.reset()
            raise
        deltas, self._deltas = self._deltas, []
        return deltas

    def cancel(self, request: int) -> None:
        """Stop a request, and free its place. Nothing happens if it has ended already."""
        self._deltas = [delta for delta in self._deltas if delta.request != request]
        if not (sequence := self._sequences.pop(request, None)):
            return
        if self._stepwise and self._stepwise.sequence is sequence:
            self._end_stepwise()
        elif sequence.place and self._scheduler:
            self._scheduler.cancel(sequence)
        else:
            (self._waiting if sequence in self._waiting else self._uncached).remove(sequence)

    def reset(self) -> None:
        """Drop every request, and forget what the cache holds."""
        self._end_stepwise()
        self._scheduler, self._sequences, self._deltas = None, {}, []
        self._waiting, self._uncached = deque(), deque()

    def after_new_weights(self) -> None:
        """Drop every request and all that was computed, because a saved model's weights were overwritten in place."""
        self.reset()
        self.version += 1
        self._passes[None].end_round(self._base)

    @contextmanager
    def round(self) -> Iterator[None]:
        """Sample from the current weights of a model that is being trained. For a saved model this does nothing.

        The weights are cast, and gathered if they fit, once for the whole `with` block. Afterwards the cache is
        dropped, and its memory is freed unless the run's plan has set it aside.
        """
        if not self._base.is_training:
            yield
            return
        with ExitStack() as stack:
            served = stack.enter_context(self._base.for_a_round())
            if not served.sharded:
                stack.enter_context(self._cast.in_place())
            stack.callback(self._end_round)
            self.version += 1
            self._passes[None].begin_round(served)
            yield

    def _end_round(self) -> None:
        self.reset()
        self._passes[None].end_round(self._base)
        if self._cache.nbytes + self._cast.nbytes > self._base.resident_bytes:
            self._passes[None].forget_graphs()
            self._cache.free()
            self._cast.free()

    def _room(self, request: TokenRequest) -> int:
        """Return the most tokens that a request's reply may have."""
        return int(min(request.max_tokens, (self.context or math.inf) - len(request.prompt)))

    def _step(self) -> None:
        """Advance the sequences that are in the KV cache, and one of those that need transformers' `generate`."""
        served = self.served
        has_cached_work = served.any_busy(bool(self._waiting or (self._scheduler and not self._scheduler.is_idle)))
        if has_cached_work:
            self._cached_step(self._scheduler or self._new_scheduler())
        if not served.sharded:
            self._uncached_step()
        elif not has_cached_work and served.any_busy(bool(self._uncached)):
            self._uncached_together()

    def _new_scheduler(self) -> Scheduler:
        """Make a scheduler for as many sequences as the free memory allows."""
        self._learn_cache_shapes()
        cache, served = self._cache, self.served
        room = int(CACHE_SHARE * (served.available_memory() + cache.nbytes))
        batch = max(1, min(self.batch, room // 2 // max(1, cache.row_bytes) - KEPT_STATES))
        slot_bytes = max(1, cache.slot_bytes)
        slots = (room - (batch + KEPT_STATES) * cache.row_bytes) // slot_bytes
        rows = max(cache.rows, min(batch, len(self._waiting)) + KEPT_STATES)
        if (resident := served.resident_bytes - self._cast.nbytes - rows * cache.row_bytes) > 0:
            # A larger cache would be freed after the round, with its graphs.
            slots = min(slots, resident // slot_bytes)
        slots = max(slots, cache.slots)
        self._scheduler = Scheduler(batch, slots, PROMPT_TOKENS[served.device.type], bool(cache.states))
        return self._scheduler

    def _learn_cache_shapes(self) -> None:
        """Give a new cache the shapes of its layers, which a dummy pass reveals."""
        cache = self._cache
        is_new = not cache.pools and not cache.states
        # Ranks that share weights take this pass together, although some may know the shapes from an earlier round.
        if self.served.any_busy(is_new):
            shapes = self._passes[None].dummy_pass()
            shapes.free()
            if is_new:
                cache.pools, cache.states = shapes.pools, shapes.states

    def _cached_step(self, scheduler: Scheduler) -> None:
        """Admit the waiting sequences that fit, copy their cached prefixes, and run one pass."""
        scheduler.spare_slots = self.spare_tokens + self.spare_bytes // max(1, self._cache.slot_bytes)
        while self._waiting and scheduler.admit(self._waiting[0]):
            self._waiting.popleft()
        self._grow_cache(scheduler)
        for pairs in scheduler.copies():
            self._cache.copy(pairs)
        if not (work := scheduler.next_pass()):
            self._passes[None].dummy_pass()
            return
        for sequence, token in self._pass(work):
            self._append(sequence, token)
        scheduler.advance(work)

    def _grow_cache(self, scheduler: Scheduler) -> None:
        """Make the cache as large as the scheduler needs, and larger where that saves growing it again."""
        cache, slots, rows = self._cache, scheduler.slots, scheduler.rows if self._cache.states else 0
        if rows > cache.rows and self.served.records_graphs:  # Growing spoils the graphs.
            rows = max(rows, min(scheduler.batch, max(rows, 2 * cache.rows)) + KEPT_STATES)
        if slots > cache.slots and self.served.records_graphs:
            # Memory that the run's plan has set aside is all taken at once.
            wanted = (
                scheduler.most_slots if self.served.resident_bytes else max(scheduler.foreseen_slots, 2 * cache.slots)
            )
            slots = max(slots, min(scheduler.most_slots, wanted))
        elif slots > cache.slots and cache.device.type == "cpu":  # Unwritten pages take no memory.
            slots += slots // 2
        if slots > cache.slots or rows > cache.rows:
            for passes in self._passes.values():
                passes.forget_graphs()
            cache.reserve(slots, rows)
        if cache.device.type != "cpu" or self.served.records_graphs:
            scheduler.slots = cache.slots

    def _pass(self, work: list[tuple[Sequence, Span]]) -> list[tuple[Sequence, Token]]:
        """Run one forward pass, and return the next token of each sequence whose last known token was in it."""
        constrained = [
            (row, each) for row, (each, span) in enumerate(work) if each.request.constraint and is_due(each, span)
        ]
        allowed = {row: bits for row, each in constrained if (bits := self._allowed(each)) is not None}
        self.computed_tokens += sum(span.new for _, span in work)
        return self._passes[work[0][0].request.adapter].run(work, allowed)

    def _uncached_step(self) -> None:
        """Add one token to the sequence that `generate` is running, or else begin the next one that needs it."""
        if not self._stepwise and self._uncached:
            sequence = self._uncached.popleft()
            self._stepwise = uncached.Stepwise(self._passes[sequence.request.adapter].served, sequence)
        if self._stepwise:
            self._extend(self._stepwise.sequence, self._stepwise.logits())
            if self._stepwise.sequence.is_done:
                self._end_stepwise()

    def _uncached_together(self) -> None:
        """Complete one sequence, since ranks that share weights must call `generate` together. Some have a dummy."""
        if self._uncached:
            sequence = self._uncached.popleft()
            uncached.generate(self.served, sequence, partial(self._extend, sequence))
        else:
            dummy = Sequence(-1, TokenRequest([0]), 2)
            uncached.generate(self.served, dummy, lambda logits: dummy.tokens.append(0))

    def _end_stepwise(self) -> None:
        stepwise, self._stepwise = self._stepwise, None
        if stepwise:
            stepwise.close()

    def _extend(self, sequence: Sequence, logits: Tensor) -> None:
        """Add a token to a sequence that `generate` runs."""
        bits = self._allowed(sequence)
        self.computed_tokens += 1 if len(sequence.tokens) > len(sequence.request.prompt) else len(sequence.tokens)
        tokens = next_tokens(logits, [Draw(sequence.request, sequence.generator)], {} if bits is None else {0: bits})
        self._append(sequence, tokens[0])

    def _allowed(self, sequence: Sequence) -> np.ndarray | None:
        """Return the bits of the tokens that a sequence's constraint allows. An error there ends the sequence."""
        try:
            return sequence.request.constraint.allowed() if sequence.request.constraint else None
        except TreadleError as error:
            self._fail(sequence, str(error))
            return None

    def _append(self, sequence: Sequence, token: Token) -> None:
        """Add a chosen token to a sequence, and note its delta."""
        request = sequence.request
        if sequence.ended:  # Its constraint has just failed.
            return
        if token.id == NO_TOKEN:
            return self._fail(sequence, NOT_FINITE)
        try:
            if request.constraint:
                request.constraint.advance(token.id)
        except TreadleError as error:
            return self._fail(sequence, str(error))
        is_first = len(sequence.tokens) == len(request.prompt)
        tokens = () if is_first and self._room(request) <= 0 else (token,)  # Such a request only scores its prompt.
        sequence.tokens.append(token.id)
        sequence.ended = bool(tokens) and token.id in request.stop_ids
        finish: Finish = "stop" if sequence.ended else "length" if sequence.is_done else None
        prompt = tuple(sequence.prompt_scores) if is_first else ()
        self._deltas.append(
            Delta(
                sequence.number,
                tokens,
                finish,
                prompt=prompt,
                cached_tokens=sequence.cached_tokens,
                version=self.version,
            )
        )
        if finish:
            del self._sequences[sequence.number]

    def _fail(self, sequence: Sequence, message: str) -> None:
        sequence.ended = True
        self._deltas.append(Delta(sequence.number, finish="error", error=message, version=self.version))
        del self._sequences[sequence.number]
