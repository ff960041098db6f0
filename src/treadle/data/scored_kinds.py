"""The kinds of example that a model with a score head reads: pairs of replies, and labelled texts or chats."""

from functools import cached_property
from typing import Any

import numpy as np

from treadle.data.batching.scored import ScoredExamples, up_to_scored_token
from treadle.data.compiled import CompiledSource, Rows
from treadle.data.formats.preferences import PAIRS
from treadle.data.kinds import Pairs
from treadle.data.labelled.labels import Use
from treadle.data.labelled.reading import Cell
from treadle.data.labelled.store import open_labelled
from treadle.errors import InputError


class _Scored(CompiledSource):
    """Examples that are each scored at their last token."""

    packs = False
    is_scored = True

    def rows(self, examples: np.ndarray, pack: bool, shuffle: bool) -> Rows:
        name, size = self.source.name, self.examples_in_a_row
        return ScoredExamples(name, self.store, examples, size, self.lengths.example, self._pad_id, self.extras)

    @property
    def _pad_id(self) -> int | None:
        return self.encoder.chat_format.tokenizer.pad_token_id

    def _shown_example(self, number: int) -> dict[str, Any]:
        shown = CompiledSource.shown(self, number)
        ids = up_to_scored_token(np.array(shown["input_ids"]), self._pad_id).tolist()
        return shown | {"input_ids": ids, "is_target": [*[False] * (len(ids) - 1), True]}


class ScoredPairs(_Scored, Pairs):
    """Pairs of a chosen and a rejected reply, read and tokenised as they are for preference tuning."""

    def _find_usable(self) -> np.ndarray:
        if self.store.shape != PAIRS:
            raise InputError(
                f"{self.source} has labelled replies, and a reward model learns from pairs. Give it chosen and "
                "rejected replies, or learn the labels with `treadle classify`."
            )
        return super()._find_usable()

    def shown(self, number: int) -> dict[str, Any]:
        return {"chosen": self._shown_example(number), "rejected": self._shown_example(number + 1)}


class LabelledExamples(_Scored):
    """Texts or chats that each have a label, several labels or a number."""

    why_skipped = "no text"

    def _read(self) -> None:
        self.store, self.extras = open_labelled(self.source, self.encoder)

    def _find_usable(self) -> np.ndarray:
        sizes = np.diff(self.store.offsets)
        is_usable = (sizes > 0) & (self.lengths.truncates | (sizes <= self.lengths.example))
        if not is_usable.any():
            raise InputError(f"No example of {self.source} fits {self.lengths}. Set data.seq_len to cut them.")
        return np.flatnonzero(is_usable)

    @cached_property
    def label_uses(self) -> dict[Cell, Use]:
        """Each label of the usable examples as it is written, with its number of rows and its first place."""
        assert self.extras and self.usable is not None
        uses: dict[Cell, Use] = {}
        for row in map(self.extras.__getitem__, self.usable):
            cell = row["label"] if isinstance(row["label"], str) else tuple(row["label"])
            rows, place = uses.get(cell, (0, row["place"]))
            uses[cell] = Use(rows + 1, place)
        return uses

    def shown(self, number: int) -> dict[str, Any]:
        assert self.extras
        return self._shown_example(number) | {"label": self.extras[number]["label"]}
