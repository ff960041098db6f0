"""The kinds of example that a training method can ask for, besides the supervised ones of `CompiledSource`."""

from dataclasses import replace
from functools import cache, cached_property
from typing import Any, ClassVar

import numpy as np

from treadle.data.batching.comparisons import Comparisons, usable_pairs
from treadle.data.chat.chat_format import ChatFormat
from treadle.data.compiled import CompiledSource, Rows
from treadle.data.formats.preferences import PAIRS
from treadle.data.store import prompt_digests
from treadle.data.store.extras import other_columns
from treadle.data.store.prompt_store import open_prompts
from treadle.data.store.prompts import Prompter
from treadle.errors import InputError
from treadle.recipe.schema import Data


class WithColumns(CompiledSource):
    """Supervised examples that keep their rows' other columns, for a custom objective to read."""

    other_fields = "go to the objective"

    def _read(self) -> None:
        super()._read()
        if not self._is_stream():
            self.extras = other_columns(self.source, self.encoder)


class LabelledReplies(CompiledSource):
    """Replies that are each labelled good or bad, as for KTO. A preference pair gives one of each."""

    packs = False
    of_preferences = True

    def rows(self, examples: np.ndarray, pack: bool, shuffle: bool) -> Rows:
        are_pairs = self.examples_in_a_row == 2
        return Comparisons(self.source.name, self.store, examples, self.lengths.example, are_pairs, self.first_number)

    def shown(self, number: int) -> dict[str, Any]:
        assert self.store.labels is not None
        return super().shown(number) | {"label": bool(self.store.labels[number])}


class Pairs(LabelledReplies):
    """Pairs of a chosen and a rejected reply to one prompt. `usable` has the index of each chosen example."""

    examples_in_a_row = 2
    unit, why_skipped = "pair", "no two different replies"

    def _find_usable(self) -> np.ndarray:
        if self.store.shape != PAIRS:
            raise InputError(f"{self.source} has labelled replies, and no pairs to compare. Add preference.loss=kto.")
        usable, sizes = usable_pairs(self.store, self.lengths.example), np.diff(self.store.offsets)
        if not self.lengths.truncates:
            usable = usable[np.maximum(sizes[usable], sizes[usable + 1]) <= self.lengths.example]
        if not len(usable):
            raise InputError(
                f"All pairs of {self.source} were skipped: none has two different replies within {self.lengths}. "
                f"{self.lengths.remedy}, or check chosen and rejected."
            )
        return usable

    def shown(self, number: int) -> dict[str, Any]:
        return {"chosen": CompiledSource.shown(self, number), "rejected": CompiledSource.shown(self, number + 1)}


class Prompts(CompiledSource):
    """Prompts for the model to answer, each with its reference answer and its row's other columns."""

    packs = False
    unit, why_skipped = "prompt", "empty, or no room for a reply"
    when_cut, other_fields = "with less room than the longest reply", "go only to rewards"
    of_rollouts = True

    def _read(self) -> None:
        chat_format = self.encoder.chat_format
        prompter = self.prompter(
            chat_format, self.vocab_size, bool(chat_format.tokenizer.chat_template), self.encoder.data
        )
        self.store, self.extras = open_prompts(self.source, prompter, self.encoder)

    def _all_skipped_message(self) -> str:
        return (
            f"All prompts of {self.source} were skipped: each is empty, or fills {self.lengths}. {self.lengths.remedy}."
        )

    def shown(self, number: int) -> dict[str, Any]:
        assert self.extras
        return super().shown(number) | {"reference": self.extras[number]["reference"]}


class EpisodePrompts(Prompts):
    """The prompts that episodes begin with. `episode_prompts` gives the kind for the columns that its code reads."""

    environment_reads: ClassVar[tuple[str, ...] | None] = None  # None if there are only tools
    other_fields = "go only to your own code"

    @classmethod
    def prompter(cls, chat_format: ChatFormat, vocab_size: int, is_chat: bool, data: Data) -> Prompter:
        prompter = super().prompter(chat_format, vocab_size, is_chat, data)
        return replace(prompter, of_episodes=True, environment_reads=cls.environment_reads)

    @cached_property
    def identifying_column(self) -> int:
        choose = prompt_digests.task_column if self.environment_reads else prompt_digests.identifying_column
        return choose(self.digests[self.usable])


@cache
def episode_prompts(columns: tuple[str, ...] | None) -> type[EpisodePrompts]:
    """Return the kind of prompts for an environment or agent that reads these columns, or with None for tools alone."""
    return type(EpisodePrompts.__name__, (EpisodePrompts,), {"environment_reads": columns})
