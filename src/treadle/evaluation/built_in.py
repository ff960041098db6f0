"""The built-in task metrics. Each reads one value from a reply and from its reference, and compares the two."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from treadle.evaluation.answers.final_number import final_number, same_final_number
from treadle.evaluation.answers.json_answers import find_json, same_json
from treadle.evaluation.answers.math_answers import has_mathematics, same_mathematics
from treadle.evaluation.answers.scripts import composed, has_whole_words


@dataclass(frozen=True)
class BuiltIn:
    """A built-in metric that says whether a reply agrees with a reference.

    The reference is a text, or any other JSON value, which is first serialised as JSON.
    """

    matches: Callable[[str, str], bool]  # takes a reply and a reference
    can_judge: Callable[[str], bool]  # takes a reference
    fault: str  # what is wrong with a reference that `can_judge` rejects

    def agrees(self, reply: str, reference: Any) -> bool:
        return self.objection(reference) is None and self.matches(reply, _as_text(reference))

    def objection(self, reference: Any) -> str | None:
        """Return why no reply can be scored against the reference, as a phrase such as "has no JSON", or else None."""
        return None if self.can_judge(_as_text(reference)) else self.fault


def _as_text(reference: Any) -> str:
    return reference if isinstance(reference, str) else json.dumps(reference, ensure_ascii=False)


def _words(text: str) -> str:
    return " ".join(composed(text).split())


def _has_words(reference: str) -> bool:
    return bool(reference.strip())


BUILT_IN = {
    "exact_match": BuiltIn(lambda reply, reference: _words(reply) == _words(reference), _has_words, "has no text"),
    "contains": BuiltIn(
        lambda reply, reference: has_whole_words(_words(reply), _words(reference)), _has_words, "has no text"
    ),
    "final_number": BuiltIn(
        same_final_number,
        lambda reference: final_number(reference, is_reference=True) is not None,
        "has no number or plain fraction as its final answer; for other mathematics, use the metric math",
    ),
    "math": BuiltIn(same_mathematics, has_mathematics, r"has no mathematical answer; mark one with \boxed{}"),
    "json_match": BuiltIn(
        lambda reply, reference: same_json(find_json(reply), find_json(reference)),
        lambda reference: find_json(reference) is not None,
        "has no JSON",
    ),
}
