"""Training a classifier: a head that gives each text or chat one label, several labels or a number."""

import logging
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import nn

from treadle.data.compiled import CompiledSource
from treadle.data.corpus import Corpus
from treadle.data.labelled.labels import LARGE_NUMBER, NUMBER_HEAD, Labels, Use, Uses, head_for, label_key, listed
from treadle.data.labelled.reading import Cell
from treadle.data.scored_kinds import LabelledExamples
from treadle.errors import InputError
from treadle.evaluation.heads.measures import label_terms
from treadle.methods.context.run_context import RunContext
from treadle.methods.method import Method, Running
from treadle.methods.scoring import Scoring, without_generation
from treadle.model.heads.scores import scores_of
from treadle.model.loading.score_head import numbered_labels
from treadle.recipe import Recipe
from treadle.types import Batch, Loss, Objective, ScoreHead, Traits, to_device

log = logging.getLogger(__name__)


class LabelLoss(Objective):
    """Cross-entropy for one label, binary cross-entropy for several, or a number's squared error, by example."""

    is_per_token = False

    def __init__(self, head: ScoreHead) -> None:
        self._labels = Labels(head)

    def denominator(self, batch: Batch) -> int:
        return 0 if batch.is_dummy else len(batch.lengths)

    def __call__(self, model: nn.Module, batch: Batch) -> Loss:
        wanted = self._labels.targets([] if batch.is_dummy else [each["label"] for each in batch.extras])
        targets = to_device(torch.from_numpy(wanted), batch.input_ids.device)
        terms = label_terms(self._labels.head.kind, scores_of(model, batch), targets)
        sums = {name: values.sum() for name, values in terms.items()}
        return Loss(sums["loss"], sums)


class Classification(Method):
    """The method of a recipe with a `classify` section. Until the data is read, it assumes two labels."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        assert recipe.classify
        self._settings = settings = recipe.classify
        if settings.kind == "number":
            self._head, self.score_names = NUMBER_HEAD, ["r2"]
        else:
            kind = "multi" if settings.kind == "multi" else "single"
            self._head, self.score_names = ScoreHead(kind, tuple(settings.labels or numbered_labels(2))), ["macro_f1"]
        self.traits = Traits(headline=() if settings.kind == "number" else ("accuracy",), head=self._head)

    def resolve(self) -> dict[str, Any]:
        if len(set(map(label_key, labels := self._settings.labels or []))) < len(labels):
            raise InputError("classify.labels has a label twice, perhaps in another letter case. Keep one.")
        return without_generation(self.recipe)

    def examples(self) -> type[CompiledSource]:
        return LabelledExamples

    def resolve_from_data(self, corpus: Corpus) -> dict[str, Any]:
        """Return the kind of head and its labels, which come from `data.train` alone, and check every row's label."""
        sources = cast(list[LabelledExamples], corpus.sources)
        if other := next((each for each in sources if each.store.shape != sources[0].store.shape), None):
            raise InputError(
                f"One of {sources[0].source} and {other.source} has plain texts and the other chats, which the model "
                "would read differently. Store both in one way."
            )
        trained = cast(list[LabelledExamples], corpus.training_sources)
        uses = _joined(trained)
        labels = Labels(head := head_for(uses, self._settings.kind, self._settings.labels))
        labels.check(uses, is_held_out=False)
        for source in sources[len(trained) :]:
            labels.check(source.label_uses, is_held_out=True)
        _report(labels, uses)
        return {"classify.kind": head.kind, "classify.labels": None if head.kind == "number" else list(head.labels)}

    def start(self, run: RunContext) -> Running:
        return Scoring(run, LabelLoss(self._head))


def _joined(sources: Sequence[LabelledExamples]) -> Uses:
    joined: dict[Cell, Use] = {}
    for source in sources:
        for cell, use in source.label_uses.items():
            rows, place = joined.get(cell, (0, use.place))
            joined[cell] = Use(rows + use.rows, place)
    return joined


def _report(labels: Labels, uses: Uses) -> None:
    """Say what the head will predict, and warn of labels that it can hardly learn."""
    head = labels.head
    if head.kind == "number":
        numbers = labels.targets(list(uses))
        log.info("Each row has a number (classify.kind=number), from %g to %g.", numbers.min(), numbers.max())
        if abs(numbers).max() > LARGE_NUMBER:
            log.warning("A head learns such large numbers slowly. Divide them, so that they are near 1.")
        return
    how_many = "one" if head.kind == "single" else "any"
    message = "Each row has %s of %d labels (classify.kind=%s): %s."
    log.info(message, how_many, len(head.labels), head.kind, listed(head.labels))
    rows = dict.fromkeys(head.labels, 0)
    for cell, use in uses.items():
        for name in labels.names(cell):
            rows[name] += use.rows
    if rare := [name for name, count in rows.items() if count < 2]:
        log.warning("These labels have at most one row, so check their spelling: %s.", listed(rare))
