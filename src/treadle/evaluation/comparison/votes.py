"""Majority vote: grouping a row's samples by the answer that a metric reads in them."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from treadle.evaluation.answers.final_number import final_number
from treadle.evaluation.answers.json_answers import find_json, same_json
from treadle.evaluation.answers.math_answers import has_mathematics, same_mathematics
from treadle.evaluation.answers.scripts import composed
from treadle.evaluation.class_scores import LabelScore
from treadle.evaluation.predictions.rows import Sample
from treadle.evaluation.task_metrics import Metric


def _words(text: str) -> str | None:
    return " ".join(composed(text).split()) or None


def _number(text: str) -> Any:
    return None if (number := final_number(text)) is None else number.written * number.scale


# For each metric, a function that reads a reply's answer or gives None, and one that compares two answers. Any other
# metric reads the whole reply.
_READERS: dict[str, tuple[Callable[[str], Any], Callable[[Any, Any], bool]]] = {
    "final_number": (_number, operator.eq),
    "json_match": (find_json, same_json),
    "math": (lambda text: text if has_mathematics(text) else None, lambda a, b: a == b or same_mathematics(a, b)),
}


def winners(metric: Metric, samples: Sequence[Sample]) -> list[Sample]:
    """Return the samples that give the commonest answer, or any of several that tie.

    A sample in which the metric finds no answer has no vote. If none has one, all are returned.
    """
    read, same = _READERS.get(metric.name if metric.is_built_in else "", (_words, operator.eq))
    groups: list[tuple[bool, Any, list[Sample]]] = []
    for sample in samples:
        reply, score = sample.reply, sample.scores[metric.name]
        if isinstance(score, LabelScore):
            answer: Any = score.labels[1]
        elif reply.calls:
            answer = sorted(([call.name, call.arguments] for call in reply.calls), key=lambda call: str(call[0]))
        else:
            answer = read(reply.content)
        if answer is not None:
            is_call, is_same = bool(reply.calls), same_json if reply.calls else same
            alike = (members for kind, other, members in groups if kind == is_call and is_same(answer, other))
            if (members := next(alike, None)) is None:
                groups.append((is_call, answer, members := []))
            members.append(sample)
    most = max((len(members) for *_, members in groups), default=0)
    return [sample for *_, members in groups if len(members) == most for sample in members] or list(samples)
