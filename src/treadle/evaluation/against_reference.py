"""Scoring a reply with a built-in metric: its tool calls against the reference's, or else its text."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from treadle.data.formats.turns import Call, read_turns
from treadle.data.formats.unread import Unread
from treadle.data.sources.fields import unpacked
from treadle.data.store.prompts import Prompt
from treadle.errors import InputError
from treadle.evaluation.answers.json_answers import same_json
from treadle.evaluation.built_in import BUILT_IN
from treadle.evaluation.class_scores import MACRO_F1, LabelScore
from treadle.inference.sampler import Reply

TOOL_CALLS = "tool_calls"
NAMES = (*BUILT_IN, TOOL_CALLS, MACRO_F1)
# Raise this when a built-in metric would give some reply a different score, so that resumed runs notice.
RULES_VERSION = 2


@dataclass(frozen=True)
class AgainstReference:
    """A built-in metric that compares a reply with its row's reference.

    Whichever metric it is, a reply must make exactly the tool calls that its reference makes.
    """

    name: str

    def objection(self, prompt: Prompt) -> str | None:
        """Return the reason why this metric can't score the row, or None if it can."""
        if not prompt.reference.strip():
            return "the row has no reply"
        if self.name == MACRO_F1:
            is_one_label = not (prompt.reference_calls or prompt.alternatives[1:])
            is_one_label &= bool(self._right_answers(prompt)[0].strip())
            return None if is_one_label else f"its reference, {prompt.reference!r:.60}, is not one label"
        if prompt.reference_calls or self.name == TOOL_CALLS:
            return None
        objections = [BUILT_IN[self.name].objection(answer) for answer in self._right_answers(prompt)]
        return f"its reference, {prompt.reference!r:.60}, {objections[0]}" if all(objections) else None

    def score(self, prompt: Prompt, reply: Reply) -> float:
        """Return 1 if the reply agrees with the row's reference, and 0 if it does not."""
        if self.name == MACRO_F1:
            return LabelScore.of(prompt, reply)
        if reply.calls or prompt.reference_calls or self.name == TOOL_CALLS:
            reply = reply._replace(calls=reply.all_calls)
            wanted = [Call(**call) for call in prompt.reference_calls] or _calls_from_json(prompt.reference)
            # A reply that was cut short might still have gone on to make a call.
            has_answered = bool(reply.calls or (reply.ended and reply.content.strip()))
            return float(has_answered and _are_same_calls(reply.calls, wanted))
        return float(any(BUILT_IN[self.name].agrees(reply.content, answer) for answer in self._right_answers(prompt)))

    def _right_answers(self, prompt: Prompt) -> list[str]:
        """Return the texts that count as right: the reference without its reasoning, or the row's alternatives."""
        whole = prompt.reference.rpartition("</think>")[2]
        if not prompt.alternatives or self.name == "json_match":  # For json_match, a list is itself the answer.
            return [whole]
        return [*prompt.alternatives, *([whole] if self.name == "exact_match" else [])]


def _calls_from_json(reference: str) -> list[Call]:
    """Return the tool calls in a reference that holds them as JSON, as a column of ground truth does.

    Any other reference gives an empty list.
    """
    value = unpacked(reference)
    calls = value if isinstance(value, list) else [value]
    try:
        turn = {"role": "assistant", "tool_calls": calls}
        return list(read_turns([turn], "", Unread())[0].calls) if calls and all(map(_is_call, calls)) else []
    except InputError:
        return []


def _is_call(value: Any) -> bool:
    return isinstance(value, Mapping) and bool(value.keys() & {"name", "function"})


def _are_same_calls(made: Sequence[Call], wanted: Sequence[Call]) -> bool:
    """Return whether two lists hold the same tool calls. Order is ignored, as one turn's calls run in parallel."""
    unmatched = list(wanted)
    for call in made:
        same = (each for each in unmatched if each.name == call.name and same_json(each.arguments, call.arguments))
        if (match := next(same, None)) is None:
            return False
        unmatched = [each for each in unmatched if each is not match]
    return not unmatched
