"""`treadle predict` with a reward model or a classifier: each row gets its rewards, its labels or its number."""

import logging
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from treadle import hardware
from treadle.data.formats import rated
from treadle.data.formats.preferences import Preferences
from treadle.data.formats.shapes import Chat, Document
from treadle.data.labelled.labels import Labels
from treadle.data.labelled.reading import LabelledItems
from treadle.data.labelled.trained_fields import with_trained_columns, with_trained_ignores
from treadle.data.sources.fields import field_name
from treadle.data.sources.locating import Located
from treadle.data.sources.readers import records
from treadle.data.store.encoding import Tokenised, cache_of, content_key
from treadle.data.store.prompts import Prompt
from treadle.distributed.ranks import Ranks
from treadle.errors import InputError
from treadle.evaluation.predictions.file import PredictionsFile
from treadle.evaluation.predictions.rows import CONTENT, require_free_fields
from treadle.files import digest
from treadle.inference.saved import Saved
from treadle.inference.scorer import Scorer
from treadle.metrics.display import RowProgress
from treadle.privacy import Readers
from treadle.recipe import Recipe
from treadle.wording import counted

log = logging.getLogger(__name__)

FIELDS = _, PROBABILITIES, CHOSEN, REJECTED = (
    CONTENT,
    "prediction_probabilities",
    "prediction_chosen",
    "prediction_rejected",
)
ROWS_IN_A_ROUND = 64  # the number of rows that each rank scores before they are written


class _Row(NamedTuple):
    """A row of the source, with the one text or chat to score, or the two of a pair. A tie has none."""

    prompt: Prompt  # only its place and its fields
    items: list[Document | Chat]


def predict_scores(saved: Saved, settings: Recipe, source: Located, out: Path, overwrite: bool, ranks: Ranks) -> None:
    """Score this rank's share of the rows, and on the main rank write all of the results to `out`."""
    trained = saved.metadata.head
    settings, source = with_trained_ignores(settings, trained), with_trained_columns(source, trained)
    scorer, cache = Scorer(saved, settings, ranks), cache_of(settings.data)

    def rows() -> Iterator[_Row]:
        return _rows(source, saved, settings.data.ignore_fields)

    def resume() -> int:
        generator = scorer.generator
        formats = generator.dtype, saved.in_4bit, generator.in_int8, settings.model.config
        key = digest(content_key(source, cache), saved.fingerprint(cache), scorer.head, formats, tokens_digest)
        return file.resume(key, lambda: (row.prompt for row in rows()), total, overwrite)

    total, longest, tokens_digest = ranks.on_main(lambda: _survey(rows(), scorer))
    with closing(PredictionsFile(out, Readers.of(source.files))) as file:
        if (done := ranks.on_main(resume)) == total:
            return
        ranks.together(lambda: scorer.load(longest))
        hardware.tune_allocator(scorer.generator.device)
        waiting, labels = islice(rows(), done, None), Labels(scorer.head)
        with closing(RowProgress(done, total, is_shown=ranks.is_main)) as tally:
            while some := list(islice(waiting, ROWS_IN_A_ROUND * ranks.world_size)):
                own = _token_ids(some[ranks.rank :: ranks.world_size], scorer)
                by_rank = ranks.each(lambda own=own: scorer.scores(own))  # type: ignore[misc]
                for number, row in enumerate(some if ranks.is_main else ()):
                    scores = by_rank[number % ranks.world_size][number // ranks.world_size]
                    file.append(row.prompt.fields | _fields(labels, scores))
                tally.add(0, len(some))
        ranks.on_main(file.finish)
    log.info("The predictions are in %s", out)


def _rows(source: Located, saved: Saved, ignored: list[str]) -> Iterator[_Row]:
    """Yield the source's rows. A reward model reads them as pairs if they compare replies."""
    assert saved.head
    takes_pictures = bool(saved.chat_format.processor)
    if saved.head.kind == "reward" and _compares_replies(source):
        chats = iter(pairs := Preferences(source, ignored=ignored, takes_pictures=takes_pictures))
        for chosen, rejected in zip(chats, chats, strict=True):
            is_tie = chosen.turns == rejected.turns
            yield _Row(Prompt(chosen.place, [], "", fields=pairs.fields), [] if is_tie else [chosen, rejected])
        return
    of_chats = saved.metadata.chat if saved.metadata.head else None  # unknown, for a model from elsewhere
    items = LabelledItems(source, ignored=ignored, takes_pictures=takes_pictures)
    for item, _, fields in items.labelled(needs_labels=False, of_chats=bool(of_chats) or saved.head.kind == "reward"):
        saved.require_input(isinstance(item, Chat), item.place)
        if saved.head.kind == "reward" and isinstance(item, Chat) and item.turns[-1].role != "assistant":
            raise InputError(f"{item.place}: the chat ends with no reply to reward. Add one, or remove the row.")
        yield _Row(Prompt(item.place, [], "", fields=fields), [item])


def _compares_replies(source: Located) -> bool:
    """Return whether the first row holds a pair or rated replies, and not a single reply."""

    def compares(stored: Any) -> bool:
        names = set(map(field_name, [*stored, *source.columns]))
        return set(rated.SIDES) <= names or rated.compares_replies(names)

    if source.container in ("text", "megatron") or {"completion", "text"} & set(map(field_name, source.columns)):
        return False
    first = next(records(source.files[0], lambda names: len(names) > 1 and compares(names), checks_quotes=False), None)
    return bool(first and compares(first.fields))


def _token_ids(rows: list[_Row], scorer: Scorer) -> list[list[Tokenised]]:
    ids = iter(scorer.encoder.ids_of([item for row in rows for item in row.items]))
    return [[scorer.cut(next(ids)) for _ in row.items] for row in rows]


def _survey(rows: Iterator[_Row], scorer: Scorer) -> tuple[int, int, str]:
    """Check every row before any weights are loaded, and return their number, longest length and tokens' digest."""
    total, longest, running, unscored = 0, 1, "", list[str]()
    while some := list(islice(rows, ROWS_IN_A_ROUND)):
        for row, group in zip(some, _token_ids(some, scorer), strict=True):
            require_free_fields(row.prompt, FIELDS)
            ids, pictures = [each.ids for each in group], [p.digest for each in group for p in each.pictures]
            total, running = total + 1, digest(running, ids, *pictures)
            if not group or not all(map(scorer.fits, group)):
                unscored.append(row.prompt.place)
            elif (largest := max(map(max, ids))) >= scorer.saved.vocab_size:
                place = row.prompt.place
                raise InputError(f"{place}: token id {largest} is beyond the model's embeddings. Check tokenizer.path.")
            else:
                longest = max(longest, *map(len, ids))
    if unscored:
        message = "%s empty, tied or longer than the model's context, so the prediction is null. The first is %s."
        log.warning(message, counted(len(unscored), "row is", "rows are"), unscored[0])
    return total, longest, running


def _fields(labels: Labels, scores: np.ndarray | None) -> dict[str, Any]:
    """Return the fields that a row gains, given its scores as [examples, outputs]."""
    kind, names = labels.head
    if scores is None:
        return {CONTENT: None}
    if kind in ("reward", "number"):
        first, *second = scores[:, 0].tolist()
        return {CONTENT: first - second[0], CHOSEN: first, REJECTED: second[0]} if second else {CONTENT: first}
    logits, predicted = torch.from_numpy(scores[0]), labels.predicted(scores[0])
    probabilities = dict(zip(names, (logits.sigmoid() if kind == "multi" else logits.softmax(0)).tolist(), strict=True))
    return {CONTENT: predicted if kind == "multi" else predicted[0], PROBABILITIES: probabilities}
