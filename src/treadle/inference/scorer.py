"""Running a model with a score head: a saved one on token ids, or any one on the batches of some rows."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from treadle.data.batching.batches import Batcher
from treadle.data.batching.scored import scored_row
from treadle.data.store.encoding import Encoder, Tokenised
from treadle.distributed.ranks import Ranks
from treadle.errors import TreadleError
from treadle.inference.generation import Generator
from treadle.inference.saved import Saved
from treadle.model.heads.scores import scores_of
from treadle.recipe import Recipe
from treadle.types import Batch

MICRO_BATCH_TOKENS = {"cpu": 2048, "mps": 4096, "cuda": 8192}  # the tokens in one pass, when a saved model is scored
ROWS_AT_ONCE = 256


class Scored(NamedTuple):
    """The extras of some examples, and their scores as [examples, outputs], in order of the examples' numbers."""

    extras: list[Mapping[str, Any]]
    scores: np.ndarray

    def only(self, is_kept: np.ndarray) -> "Scored":
        return Scored(list(compress(self.extras, is_kept)), self.scores[is_kept])


def gathered_scores(
    model: nn.Module, batches: Iterable[Batch], group_size: int, device: torch.device, ranks: Ranks
) -> Scored:
    """Score this rank's batches, and return the results of all ranks. Every rank must call this."""
    extras, scores = list[Mapping[str, Any]](), []
    was_training = model.training
    model.eval()
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        for batch in batches:
            scores.append(scores_of(model, batch.to(device), group_size))
            extras += () if batch.is_dummy else batch.extras
    model.train(was_training)
    own = list(zip(extras, torch.cat(scores).cpu().numpy(), strict=True))
    by_number = {each[0]["number"]: each for theirs in ranks.gather(own) for each in theirs}
    all_extras, all_scores = zip(*(by_number[number] for number in sorted(by_number)), strict=True)
    return Scored(list(all_extras), np.stack(all_scores))


class Scorer:
    """A saved reward model or classifier. Its weights are loaded when they are first needed."""

    def __init__(self, saved: Saved, settings: Recipe, ranks: Ranks | None = None) -> None:
        assert saved.head
        self.saved, self.head, self._data = saved, saved.head, settings.data
        self.generator = Generator(saved, settings, ranks=ranks)

    @cached_property
    def encoder(self) -> Encoder:
        """Tokenises texts and chats as they were tokenised in training."""
        return Encoder(self.saved.chat_format, self._data)

    @property
    def cut_length(self) -> int | None:
        """The length at which examples are cut, or None if they are not: `data.seq_len`, or else as in training."""
        trained = (self.saved.metadata.recipe or {}).get("data", {})
        if self._data.truncate is False:
            return None
        return self._data.seq_len or (self.saved.metadata.seq_len if trained.get("truncate") else None)

    def load(self, longest: int) -> None:
        """Load the weights now, for examples of up to `longest` tokens."""
        self.generator.seq_len = longest
        self.generator.served  # noqa: B018

    @property
    def batcher(self) -> Batcher:
        wrapped, device = self.generator.served.wrapped, self.generator.device
        rows, tokens = (self.generator.micro_batch, MICRO_BATCH_TOKENS[device.type]) if wrapped.packed else (None, 1)
        return Batcher(ROWS_AT_ONCE, rows, tokens, Ranks(), shares_prefixes=wrapped.shares_prefix_on(device))

    def cut(self, example: Tokenised) -> Tokenised:
        """Return the example cut to `cut_length`, or without any tokens if it would lose some of a picture's."""
        ids, processor = example.ids[: self.cut_length], self.saved.chat_format.processor
        is_whole = not example.pictures or not processor or processor.end_of_pictures(example.ids) <= len(ids)
        return example._replace(ids=ids if is_whole else [])

    def fits(self, example: Tokenised) -> bool:
        return 0 < len(example.ids) <= (self.generator.context or len(example.ids))

    def scores(self, groups: Sequence[Sequence[Tokenised]]) -> list[np.ndarray | None]:
        """Return the scores of each group of examples, as [examples, outputs]. A group's common prefix is shared.

        A group gets None if it has an example that is empty, or longer than the model's context.
        """
        fitting = [number for number, group in enumerate(groups) if group and all(map(self.fits, group))]
        if not fitting:
            return [None] * len(groups)
        pad, rows = self.saved.tokenizer.pad_token_id, []
        for number in fitting:
            extras = [{"number": (number, place)} for place in range(len(groups[number]))]
            ids, pictures = zip(*groups[number], strict=True)
            rows.append(scored_row("", list(map(np.array, ids)), pad, extras, pictures))
        scores = self.scored(self.batcher.divide(rows)).scores
        found = dict(zip(fitting, np.split(scores, np.cumsum([len(row.lengths) for row in rows])), strict=False))
        return [found.get(number) for number in range(len(groups))]

    def scored(self, batches: Iterable[Batch]) -> Scored:
        found = gathered_scores(self.generator.served.wrapped, batches, 1, self.generator.device, Ranks())
        if not np.isfinite(found.scores).all():
            raise TreadleError(f"A score of {self.saved.path} is not finite. If it is sound, try train.precision=fp32.")
        return found
