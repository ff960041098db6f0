"""Continuous batching: which sequences run in each forward pass, and where each lies in the KV cache."""

import heapq
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count

import numpy as np

from treadle.inference.engine.requests import Token, TokenRequest
from treadle.model.attention.kv_cache import Span
from treadle.model.shared_prefix import SHORTEST
from treadle.model.vision.layout import Placed

# At first, cache slots are reserved for this many tokens of a reply. A reply that outgrows its range moves to a new
# one, with twice the room each time.
FIRST_ROOM = 256
SLACK = 1.15  # the cache may be this many times the size of its ranges, to allow for gaps between them
MOST_KEPT = 512  # the most finished sequences whose ranges stay in the cache
KEPT_STATES = 8  # the same limit in a recurrent model, where each of them also holds a row of states


@dataclass(eq=False)
class Place:
    """The range of KV cache slots that holds one sequence, with one slot for each token."""

    tokens: np.ndarray  # the tokens whose slots another sequence may copy, now or once they are computed
    adapter: str | None
    start: int
    size: int
    row: int  # the sequence's row in the states of recurrent layers
    filled: int = 0  # the number of slots that have been computed or copied
    donor: "Place | None" = None  # the range from which the first `shared` tokens are still to be copied
    shared: int = 0
    is_superseded: bool = False  # whether a later sequence has copied all of it, as a chat's next turn does


@dataclass(eq=False)
class Sequence:
    """A request and its reply, while the reply is being generated."""

    number: int
    request: TokenRequest
    longest: int  # the most tokens in the prompt and the reply together
    ended: bool = False  # whether it has reached a stop token, or has failed
    place: Place | None = None
    cached_tokens: int = 0
    prompt_scores: list[Token] = field(default_factory=list)
    pictures: list[Placed] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.tokens = list(self.request.prompt)  # the prompt, and the reply so far
        self.generator = np.random.default_rng(self.request.seed % 2**64)

    @property
    def is_done(self) -> bool:
        return self.ended or len(self.tokens) >= self.longest

    def identities(self) -> np.ndarray:
        """Return the tokens so far as the prefix cache compares them. An image token is a number for its picture."""
        tokens = np.array(self.tokens)
        for each in self.pictures:
            tokens[each.places] = -1 - int(each.picture.digest[:15], 16)
        return tokens

    def chunk(self, filled: int, most: int) -> int:
        """Return `most`, or a larger number of tokens after the first `filled` if that would divide a picture."""
        ends = (each.stop - filled for each in self.pictures if each.start < filled + most < each.stop)
        return next(ends, most)

    @property
    def unscored(self) -> range:
        """The positions in the prompt whose next token is still to be scored."""
        return range(len(self.prompt_scores), len(self.request.prompt) - 1 if self.request.scores_prompt else 0)


class Scheduler:
    """Decides which sequences run in each forward pass, and reserves their ranges of the KV cache.

    Prefixes are cached: a new sequence copies the longest prefix that it shares with another sequence, its donor, once
    the donor has computed it. A finished sequence stays a donor until its room is needed. A recurrent state keeps no
    earlier versions, so in a recurrent model the donor must not yet have passed the end of the prefix, and it waits
    there until the copy is made.
    """

    def __init__(self, batch: int, most_slots: int, step_tokens: int, is_recurrent: bool, spare_slots: int = 0) -> None:
        """Schedule up to `batch` sequences at once. The cache grows by up to `spare_slots` to keep finished ones."""
        self.batch, self._step_tokens, self._is_recurrent = batch, step_tokens, is_recurrent
        self.most_slots, self.spare_slots = most_slots, spare_slots
        self._running: dict[Sequence, Place] = {}
        self._outgrown: deque[Sequence] = deque()  # sequences that are waiting for a larger range
        self._places: list[Place] = []  # oldest first; some are only there to be copied from
        self._kept: list[Place] = []  # those of finished sequences, oldest first
        self._free_rows: list[int] = []
        self._turns, self._last_turn = count(1), dict[str | None, int]()
        self.slots = self.rows = 0  # the size that the cache must have

    @property
    def is_idle(self) -> bool:
        return not self._running and not self._outgrown

    @property
    def foreseen_slots(self) -> int:
        """The slots that would hold the running sequences at their greatest lengths."""
        return int(SLACK * sum(sequence.longest for sequence in self._running))

    def admit(self, sequence: Sequence) -> bool:
        """Start a sequence if there is room for it, and return whether there was."""
        if self._outgrown or len(self._running) >= self.batch:
            return False
        if not self._free_rows:
            self._free_rows, self.rows = [self.rows], self.rows + 1
        if not self._place(sequence, row := heapq.heappop(self._free_rows)):
            heapq.heappush(self._free_rows, row)
            return False
        sequence.cached_tokens = self._running[sequence].shared
        return True

    def cancel(self, sequence: Sequence) -> None:
        """Stop a sequence that was admitted. Those that wait to copy from it take as much as it has computed."""
        if not (place := sequence.place):
            return
        if self._running.pop(sequence, None) is None:
            self._outgrown.remove(sequence)
        for waiter, own in self._running.items():
            if own.donor is place:
                own.shared = min(own.shared, place.filled)
                own.donor, waiter.cached_tokens = place if own.shared else None, min(waiter.cached_tokens, own.shared)
        self._keep(sequence, place)
        self._settle()

    def copies(self) -> Iterator[list[tuple[Span, Span]]]:
        """Yield the prefixes that can now be copied within the KV cache, as lists of (source, target) spans.

        They come in rounds, because the source of one copy may be the target of an earlier one.
        """
        while due := [
            (place.donor, place)
            for place in self._running.values()
            if place.donor and place.donor.filled >= place.shared
        ]:
            yield [
                (Span(donor.start, donor.row, place.shared, 0), Span(place.start, place.row, place.shared, 0))
                for donor, place in due
            ]
            for donor, place in due:
                donor.is_superseded = place.shared == donor.size and donor in self._kept and not self._is_recurrent
                place.filled, place.donor = place.shared, None

    def next_pass(self) -> list[tuple[Sequence, Span]]:
        """Return the spans of the next forward pass: a token of each sequence that is decoding, then prefill chunks.

        A pass has one adapter, and the adapters take turns.
        """
        adapter, pauses = self._next_adapter(), self._pauses()
        singles, prompts, room = [], [], self._step_tokens
        for sequence, place in self._running.items():
            if place.donor or place.adapter != adapter:
                continue
            new = pauses.get(place, len(sequence.tokens)) - place.filled
            if new == 1:
                singles.append((sequence, Span(place.start, place.row, place.filled, 1)))
            elif new and room > 1:
                chunk = min(new, sequence.chunk(place.filled, room))
                prompts.append((sequence, Span(place.start, place.row, place.filled, chunk)))
                room -= new
        # Recurrent layers pad each span to a whole chunk, which would be most of the work in a pass that mixed prefill
        # with decoding.
        return prompts if prompts and self._is_recurrent else singles + prompts

    def advance(self, passed: list[tuple[Sequence, Span]]) -> None:
        """Record a forward pass whose new tokens have been appended, and free or move ranges as needed."""
        for sequence, span in passed:
            place = self._running[sequence]
            place.filled += span.new
            if sequence.is_done:
                self._keep(sequence, self._running.pop(sequence))
            elif place.filled == place.size:
                self._outgrown.append(sequence)
                del self._running[sequence]
        self._settle()

    def _next_adapter(self) -> str | None:
        """Give the turn to the running sequences' adapter that has waited longest, and return it."""
        adapters = dict.fromkeys(place.adapter for place in self._running.values())
        adapter = min(adapters, key=lambda name: self._last_turn.get(name, 0), default=None)
        self._last_turn[adapter] = next(self._turns)
        return adapter

    def _pauses(self) -> dict[Place, int]:
        """Return the length at which each donor in a recurrent model must wait for its state to be copied."""
        pauses: dict[Place, int] = {}
        for place in self._running.values() if self._is_recurrent else ():
            if place.donor:
                pauses[place.donor] = min(place.shared, pauses.get(place.donor, place.shared))
        return pauses

    def _keep(self, sequence: Sequence, place: Place) -> None:
        """Shrink the range of a sequence that has ended to what it has computed, and keep that for later prompts."""
        place.tokens, place.size, place.donor = sequence.identities()[: place.filled], place.filled, None
        sequence.place = None
        self._kept.append(place)
        if not place.filled or place not in self._places:
            self._evict(place)

    def _evict(self, place: Place) -> None:
        """Free the range and the row of a finished sequence."""
        self._kept.remove(place)
        self._places = [each for each in self._places if each is not place]
        heapq.heappush(self._free_rows, place.row)

    def _settle(self) -> None:
        """Free the ranges that nothing needs, and give outgrown sequences their new ranges."""
        in_use = self._in_use()
        for place in [each for each in self._kept if each.is_superseded and each not in in_use]:
            self._evict(place)
        surplus = len(self._kept) - (KEPT_STATES if self._is_recurrent else MOST_KEPT)
        for place in [each for each in self._kept if each not in in_use][:surplus] if surplus > 0 else ():
            self._evict(place)
        in_use.update(self._kept)
        self._places = [place for place in self._places if place in in_use]
        while (first := self._outgrown[0] if self._outgrown else None) and first.place:
            if not self._place(first, first.place.row):
                break
            self._outgrown.popleft()

    def _in_use(self) -> set[Place | None]:
        """Return the ranges that unfinished sequences hold, or still have to copy from."""
        places = {each for place in self._running.values() for each in (place, place.donor)}
        return places | {sequence.place for sequence in self._outgrown}

    def _place(self, sequence: Sequence, row: int) -> bool:
        """Reserve a range of the cache for a new or outgrown sequence, and return whether there was room."""
        known, adapter = len(sequence.tokens), sequence.request.adapter
        size = min(sequence.longest, known + max(FIRST_ROOM, known - len(sequence.request.prompt))) - 1
        tokens = sequence.identities()
        donor: Place | None
        if sequence.place in self._places:
            donor, shared = sequence.place, known - 1
        else:
            donor, shared = (None, 0) if sequence.unscored else self._best_donor(tokens[:-1], adapter)
        if (start := self._make_room(size, donor)) is None:
            return False
        # A recurrent state is that of the last token, so a prompt's last token can't be shared with its twin.
        place = Place(tokens[: known - self._is_recurrent], adapter, start, size, row)
        place.donor, place.shared = (donor, shared) if donor in self._places else (None, 0)
        self._running[sequence] = sequence.place = place
        self._places.append(place)
        if start + size > self.slots:  # Grow by more than is needed, since growing copies the cache.
            is_first_batch = not any(each.filled for each in self._places)
            self.slots = max(start + size, 0 if is_first_batch else min(int(SLACK * self.slots), self.most_slots))
        return True

    def _make_room(self, size: int, donor: Place | None) -> int | None:
        """Return the start of a free range of `size` slots, or None if running sequences must end first.

        Finished sequences give way, oldest first. If nothing is running, so does any other range, whose sequence then
        computes its tokens again.
        """
        in_use = self._in_use() | {donor}
        needed = size + sum(place.size for place in self._places if place in in_use)
        limit = max(self.slots, min(self.most_slots, int(SLACK * needed) + self.spare_slots))
        idle = (place for place in list(self._kept) if place not in in_use)
        while (start := self._gap(size, limit)) is None:
            if oldest := next(idle, None):
                self._evict(oldest)
            elif self._running:
                return None
            elif limit < self.most_slots:
                limit = self.most_slots
            elif self._places[-1] in self._kept:
                self._evict(self._places[-1])
            else:
                self._places.pop()
        return start

    def _gap(self, size: int, limit: int) -> int | None:
        """Return the start of the first free range of `size` slots. Only an empty cache lets it end past `limit`."""
        end = 0
        for place in sorted(self._places, key=lambda place: place.start):
            if place.start - end >= size:
                return end
            end = place.start + place.size
        return end if not self._places or end + size <= limit else None

    def _best_donor(self, tokens: np.ndarray, adapter: str | None) -> tuple[Place | None, int]:
        """Return the range that shares the longest usable prefix with `tokens`, and the length of that prefix."""
        donor, most = None, SHORTEST - 1
        for place in self._places:
            length = min(len(tokens), len(place.tokens))
            if length <= most or place.tokens[most] != tokens[most] or place.adapter != adapter:
                continue
            differs = tokens[:length] != place.tokens[:length]
            common = int(differs.argmax()) if differs.any() else length
            state_length = max(place.filled, place.shared if place.donor else 0)  # A recurrent state can't go back.
            if common > most and not (self._is_recurrent and common < state_length):
                donor, most = place, common
        return donor, most if donor else 0
