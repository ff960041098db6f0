"""A tokenised source, the examples in it that a run can use, and its training, validation and test parts."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from treadle.data.batching.comparisons import Comparisons
from treadle.data.batching.documents import ShuffledDocuments
from treadle.data.batching.packing import best_fit, in_order
from treadle.data.batching.rows import DocumentEnds, Examples, Windows
from treadle.data.batching.scored import ScoredExamples
from treadle.data.chat.chat_format import ChatFormat
from treadle.data.pictures.reader import PictureReader
from treadle.data.sources.locating import Located
from treadle.data.sources.splits import Shares
from treadle.data.store import prompt_digests
from treadle.data.store.encoding import Encoder
from treadle.data.store.extras import Extras
from treadle.data.store.prompt_store import PROMPT_SHAPES
from treadle.data.store.prompts import Prompter
from treadle.data.store.token_store import NO_TARGET
from treadle.errors import InputError
from treadle.recipe.schema import Data

SHOWN_TOKENS = 1 << 16  # the most tokens that `treadle inspect` shows of one document in a stream

Rows = Windows | Examples | Comparisons | ScoredExamples


@dataclass(frozen=True)
class Lengths:
    """The limits on the length of rows and examples, in tokens."""

    row: int
    context: int | None = None  # the model's context length, if it has one
    truncates: bool = True  # whether long examples are cut to `row`; if not, those longer than `context` are skipped

    @property
    def example(self) -> int:
        """The most tokens of one example that are kept for training."""
        return self.row if self.truncates else self.context or NO_TARGET - 1

    @property
    def remedy(self) -> str:
        """The advice for a user whose examples are all too long."""
        return "Raise it" if self.truncates else "Shorten them"

    def __str__(self) -> str:
        if self.truncates:
            return f"data.seq_len={self.row} tokens"
        return f"the model's context of {self.context:,} tokens" if self.context else "any length"


@dataclass
class CompiledSource:
    """A tokenised source of texts, chats or token ids for supervised training.

    The class also stands for a kind of example: its methods say how a source is read into a token store, and how the
    store is laid out in rows. The other kinds are its subclasses in `kinds.py` and `scored_kinds.py`.
    """

    packs: ClassVar[bool] = True  # whether several examples may share a row
    examples_in_a_row: ClassVar[int] = 1  # without packing; 2 for a preference pair
    unit: ClassVar[str] = "example"  # This and the next three are phrases for log messages.
    why_skipped: ClassVar[str] = "no target"
    when_cut: ClassVar[str] = "truncated"
    other_fields: ClassVar[str] = "are not used"
    of_preferences: ClassVar[bool] = False  # This and the next say how rows are read, as they do in `Prompter`.
    of_rollouts: ClassVar[bool] = False
    is_scored: ClassVar[bool] = False  # whether each example has one target, at which a score head reads it

    source: Located
    shares: Shares  # how a plain text file is divided into splits
    encoder: Encoder
    lengths: Lengths
    ends: DocumentEnds
    vocab_size: int
    first_number: int  # the first of this source's run-wide numbers for preference examples, two to an example

    def __post_init__(self) -> None:
        self._read()
        if self.store.largest_id >= self.vocab_size:
            raise InputError(
                f"{self.store.largest_id_place} (source {self.source.name}): token id {self.store.largest_id} is "
                f"beyond the model's {self.vocab_size} embeddings. Use the tokenizer that belongs to this model."
            )
        self.usable = self._find_usable()
        if self.usable is not None and self.store.pictures:  # No picture's tokens are ever cut.
            self.usable = np.setdiff1d(self.usable, self.store.pictures.cut_at(self.lengths.example))
            if not len(self.usable):
                raise InputError(self._all_skipped_message())

    @classmethod
    def prompter(cls, chat_format: ChatFormat, vocab_size: int, is_chat: bool, data: Data) -> Prompter:
        """Return the `Prompter` that reads sources of this kind as prompts for the model to answer."""
        pictures = PictureReader(chat_format.processor, data, keeps_embedded=True)
        return Prompter(
            chat_format, vocab_size, is_chat, data.ignore_fields, cls.of_preferences, cls.of_rollouts, pictures=pictures
        )

    def _read(self) -> None:
        """Set `store` to the source's token store, and `extras` to its other columns if this kind keeps them."""
        self.store = self.encoder.store(self.source, self.shares, self.of_preferences)
        self.extras: Extras | None = None

    def _is_stream(self) -> bool:
        """Return whether the source is running text, which is cut into windows, and not a set of examples.

        With `data.pack=false`, each row of a table of texts is an example.
        """
        return self.store.first_target is None and (
            self.encoder.data.pack is not False or self.source.container in ("text", "megatron")
        )

    def _find_usable(self) -> np.ndarray | None:
        """Return the indices of the examples that can be trained on, or None for a stream of running text."""
        if self._is_stream():
            return None
        sizes = np.diff(self.store.offsets)
        is_usable = sizes > 1 if self.store.first_target is None else self.store.first_target < self.lengths.example
        if not self.lengths.truncates:
            is_usable &= sizes <= self.lengths.example
        if not is_usable.any():
            raise InputError(self._all_skipped_message())
        return np.flatnonzero(is_usable)

    def _all_skipped_message(self) -> str:
        """Return the error message for a source in which every example was skipped."""
        if pictures := self.store.pictures:
            return (
                f"All {self.documents} examples of {self.source} were skipped: none has its pictures and a reply "
                f"within {self.lengths}. A picture takes up to {pictures.largest.tokens:,} tokens, which "
                "data.max_pixels lowers."
            )
        return (
            f"All {self.documents} examples of {self.source} were skipped: none has a target within {self.lengths}. "
            f"{self.lengths.remedy}, or check that the rows have answers."
        )

    def rows(self, examples: np.ndarray, pack: bool, shuffle: bool) -> Rows:
        """Lay out the examples with these indices in rows. Packing is best-fit if `shuffle`, else in file order."""
        packer = (best_fit if shuffle else in_order) if pack else None
        return Examples(
            self.source.name, self.store, examples, self.lengths.row, packer, self.extras, self.lengths.example
        )

    def shown(self, number: int) -> dict[str, Any]:
        """Return one document or example as `treadle inspect` shows it."""
        store, is_stream = self.store, self.usable is None
        start, length = int(store.offsets[number]), int(store.offsets[number + 1] - store.offsets[number])
        span = slice(start, start + min(length, SHOWN_TOKENS if is_stream else self.lengths.example))
        ids = store.tokens[span].tolist()
        if store.is_target is not None:
            is_target = store.is_target[span].tolist()
        else:  # In a stream, a document's first token is predicted from the end of the one before.
            first = is_stream and number > 0 and not self.ends.mask_loss
            is_target = [bool(first), *[True] * (len(ids) - 1)][: len(ids)]
        pictures = {"pictures": [each._asdict() for each in store.pictures[number]]} if store.pictures else {}
        return {"input_ids": ids, "is_target": is_target, "length": length, **pictures}

    @property
    def documents(self) -> int:
        """The number of documents or examples, or of preference pairs."""
        return (len(self.store.offsets) - 1) // self.examples_in_a_row

    @property
    def skipped(self) -> int:
        """The number of empty documents and of examples that can't be trained on."""
        return self.store.empty + (0 if self.usable is None else self.documents - len(self.usable))

    @cached_property
    def sizes(self) -> np.ndarray:
        """The length in tokens of each usable example before truncation, or of the longer side of each pair."""
        if self.usable is None:
            return np.zeros(0, np.int64)
        sizes = np.diff(self.store.offsets)
        return np.maximum(sizes[self.usable], sizes[self.usable + self.examples_in_a_row - 1])

    def truncated(self, reply_tokens: int = 0) -> int:
        """Return how many examples are truncated, or how many prompts leave less room than `reply_tokens`."""
        return int(np.count_nonzero(self.sizes + reply_tokens > self.lengths.example))

    @cached_property
    def digests(self) -> np.ndarray:
        """The prompt digests of every example in the store, as [examples, columns]. Plain text is hashed whole."""
        if self.store.digests is not None:
            return self.store.digests.reshape(-1, prompt_digests.COLUMNS)
        tokens, offsets = self.store.tokens, self.store.offsets
        rows = (prompt_digests.of_tokens(tokens[offsets[at] : offsets[at + 1]], None) for at in range(len(offsets) - 1))
        return np.fromiter(rows, np.dtype((np.uint64, prompt_digests.COLUMNS)))

    @cached_property
    def identifying_column(self) -> int:
        """The column of `digests` that decides whether two of this source's examples ask the same question."""
        return prompt_digests.identifying_column(self.digests[self.usable])


@dataclass(frozen=True)
class Part:
    """The training, validation or test split of one source."""

    compiled: CompiledSource
    span: slice | np.ndarray  # a range of a stream's tokens, or indices into the usable examples

    @property
    def is_stream(self) -> bool:
        return self.compiled.usable is None

    @property
    def examples(self) -> np.ndarray:
        """The indices in the token store of this part's examples."""
        assert self.compiled.usable is not None
        return self.compiled.usable[self.span]

    @property
    def digests(self) -> np.ndarray:
        return self.compiled.digests[self.examples]

    @property
    def tokens(self) -> np.ndarray:
        """The token ids of this part, which must be a stream of running text."""
        return self.compiled.store.tokens[self.span]

    @property
    def longest_reply(self) -> int:
        """The length in tokens of the longest reference reply.

        In a supervised example, that is the last run of targets.
        """
        store, longest = self.compiled.store, self.compiled.store.longest_reference
        for number in self.examples if store.is_target is not None and store.shape not in PROMPT_SHAPES else ():
            is_target = store.is_target[store.offsets[number] : store.offsets[number + 1]]  # type: ignore[index]
            *_, start, stop = np.flatnonzero(np.diff(is_target, append=False))
            longest = max(longest, int(stop - start))
        return longest

    def only(self, which: np.ndarray) -> "Part":
        """Return the part with only the examples that `which`, a boolean mask or an array of indices, selects."""
        return Part(self.compiled, np.arange(len(self.compiled.sizes))[self.span][which])

    def rows(self, training: bool, pack: bool, shuffle: bool = False, documents_seed: int | None = None) -> Rows:
        """Lay this part out in rows. If `documents_seed` is given, the documents of a stream are shuffled with it."""
        compiled = self.compiled
        if not self.is_stream:
            return compiled.rows(self.examples, pack, shuffle)
        assert isinstance(self.span, slice)
        shuffled = None
        if documents_seed is not None:
            shuffled = ShuffledDocuments(compiled.store.tokens, compiled.store.offsets, self.span, documents_seed)
        return Windows(
            compiled.source.name,
            self.tokens,
            compiled.lengths.row,
            training,
            compiled.ends,
            compiled.vocab_size,
            shuffled,
        )
