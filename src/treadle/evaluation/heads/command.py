"""`treadle eval` with a reward model or a classifier: the figures of a run's validation, on every row of a source."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from treadle import hardware
from treadle.checkpoint import trained_prompts
from treadle.data.compiled import Lengths, Part
from treadle.data.corpus import Corpus
from treadle.data.labelled.labels import Labels
from treadle.data.labelled.trained_fields import with_trained_columns, with_trained_ignores
from treadle.data.scored_kinds import LabelledExamples, ScoredPairs
from treadle.data.sources.locating import Sources
from treadle.data.store.encoding import cache_of
from treadle.data.store.prompt_digests import are_seen
from treadle.errors import InputError
from treadle.evaluation.comparison.figures import RowFigures, Value
from treadle.evaluation.heads.measures import Measured, measured
from treadle.evaluation.held_out import Score
from treadle.inference.saved import Saved
from treadle.inference.scorer import Scored, Scorer
from treadle.recipe import Recipe

_FOR_TOKENS = (
    "data.loss_on",
    "data.pack",
    "data.reset_position_ids",
    "data.reset_attention_mask",
    "data.eod_mask_loss",
)


@dataclass(frozen=True)
class HeadEvaluation:
    """A model with a score head that has been checked against the data, and whose weights are not loaded yet."""

    scorer: Scorer
    corpus: Corpus

    @classmethod
    def checked(cls, saved: Saved, recipe: Recipe, located: Sources, has_metrics: bool) -> "HeadEvaluation":
        if has_metrics:
            raise InputError(
                f"--metric scores replies, and {saved.path} writes none. Leave it out for the model's own figures, "
                "and use `treadle predict` for each row's scores."
            )
        if key := next(filter(recipe.stated_keys().__contains__, _FOR_TOKENS), None):
            raise InputError(f"{key} has no effect on a model with a score head. Leave it out.")
        recipe = with_trained_ignores(recipe, head := saved.metadata.head)
        located = {split: [with_trained_columns(each, head) for each in sources] for split, sources in located.items()}
        scorer, trained = Scorer(saved, recipe), saved.metadata.training_set
        cut, context, is_reward = scorer.cut_length, scorer.generator.context, scorer.head.kind == "reward"
        corpus = Corpus(
            recipe.data,
            saved.chat_format,
            Lengths(min(cut or 1, context or cut or 1), context, truncates=bool(cut)),
            saved.vocab_size,
            located,
            kind=ScoredPairs if is_reward else LabelledExamples,
            fatal_checks=("turn", "row"),
            learnt_before=trained_prompts.find(saved.path, trained, cache_of(recipe.data)),
        )
        for source in () if is_reward else cast(list[LabelledExamples], corpus.sources):
            saved.require_input(source.store.shape != "text", str(source.source))
            Labels(scorer.head).check(source.label_uses, is_held_out=True)
        corpus.report()
        return cls(scorer, corpus)

    def scored(self, *about_replies: object) -> tuple[Score, list[RowFigures]]:
        """Return the model's score, also on the rows alone that it was not trained on, and its figures by row."""
        scorer, corpus = self.scorer, self.corpus
        scorer.load(corpus.longest_example)
        hardware.tune_allocator(scorer.generator.device)
        parts = [Part(source, slice(None)) for source in corpus.sources]
        found, seen = {}, {}
        for part in parts:
            rows = part.rows(False, False)
            found[rows.source] = scorer.scored(scorer.batcher.first_rows(rows, len(rows)))
            seen[rows.source] = are_seen(part.digests, corpus.learnt_before)
        whole, is_seen = self._measured(found), np.concatenate(list(seen.values()))
        score = replace(whole.score, seen_rows=int(is_seen.sum()), is_training_score=bool(is_seen.all()))
        if is_seen.any() and not is_seen.all():
            size = scorer.head.group_size
            unseen = {name: each.only(~seen[name].repeat(size)) for name, each in found.items() if not seen[name].all()}
            score = replace(score, unseen=self._measured(unseen).score)
        return score, _row_figures(parts, whole, is_seen)

    def _measured(self, sources: Mapping[str, Scored]) -> Measured:
        """Return the figures of these sources. A reward model's loss is the plain one, so that models compare."""
        found = measured(self.scorer.head, sources)
        return found._replace(score=replace(found.score, classes=found.classes))


def _row_figures(parts: list[Part], whole: Measured, is_seen: np.ndarray) -> list[RowFigures]:
    """Return the figures of every row of the sources. A row that was skipped has none, as another model may take it."""
    rows, scored = [], iter(range(len(is_seen)))
    for part in parts:
        own = [RowFigures({}, frozenset(), False, 0, 0)] * part.compiled.documents
        for number, at in zip(part.examples // part.compiled.examples_in_a_row, scored, strict=False):
            values: dict[str, Value] = {
                name: value for name, each in whole.by_row.items() if (value := each[at]) is not None
            }
            pooled = {name: each[at] for name, each in whole.pooled.items() if name in values}
            own[number] = own[number]._replace(values=values | pooled, is_seen=bool(is_seen[at]))
        rows += own
    return rows
