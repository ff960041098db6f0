"""Samples with their rewards and advantages, and a step's samples in the form that training and checkpoints take."""

import base64
import json
import statistics
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from treadle.checkpoint.reply_files import reply_row
from treadle.data.chat.messages import as_message
from treadle.data.formats.turns import Turn
from treadle.data.store.prompts import Prompt
from treadle.errors import InputError
from treadle.methods.context.rollouts import Reply, segments_of

PENDING = "pending"  # the key in the method's state
PENDING_VERSION = 1


class Sample(NamedTuple):
    """One sampled reply or episode, with its rewards and its advantage."""

    prompt: Prompt
    reply: Reply
    scores: dict[str, float | None]  # the weighted sum under "reward", and then each reward under its name
    advantage: float
    logged: dict[str, Any]  # any columns that the reward functions logged for this sample

    def as_rollout(self, group: int, judges: Sequence[str]) -> dict[str, Any]:
        """Return the sample's row in a file of rollouts. `judges` names the rewards that are model-labelled."""
        reply = self.reply
        message = as_message(Turn("assistant", reply.content, reply.reasoning, reply.calls))
        row = reply_row(self.prompt.summary, reply, self.scores) | {"group": group, "advantage": self.advantage}
        row |= {} if reply.episode else {"prompt_row": self.prompt.as_row, "message": message}
        return (
            row
            | ({"model_labelled": list(judges)} if judges else {})
            | ({"logged": self.logged} if self.logged else {})
        )


Groups = list[list[Sample]]


def has_signal(group: Sequence[Sample]) -> bool:
    return any(each.advantage for each in group)


def mean_score(groups: Sequence[Sequence[Sample]], name: str) -> float | None:
    scores = [score for group in groups for each in group if (score := each.scores[name]) is not None]
    return statistics.fmean(scores) if scores else None


class StepSamples(NamedTuple):
    """All that a step needs of its samples, in JSON's own types."""

    groups: list[list[tuple[float, dict[str, list]]]]  # the advantage and the fields of each `Segment` to train on
    samples: int  # This and `tokens` count the whole batch, with the samples that would give no gradient.
    tokens: int
    metrics: dict[str, float | None]
    rollouts: list[dict[str, Any]]

    @classmethod
    def of(cls, batch: Groups, trains_on_all: bool, metrics: dict, rollouts: list[dict[str, Any]]) -> "StepSamples":
        groups = [
            [
                (each.advantage, vars(segment))
                for each in group
                if each.advantage or trains_on_all
                for segment in segments_of(each.prompt, each.reply)
            ]
            for group in batch
        ]
        tokens = sum(len(each.reply.ids) for group in batch for each in group)
        return cls(groups, sum(map(len, batch)), tokens, metrics, rollouts)


class PendingSteps:
    """The samples of steps that are still to come. They are kept in the method's state, and so in every checkpoint."""

    def __init__(self, state: dict[str, Any]) -> None:
        stored = state.setdefault(PENDING, {"format_version": PENDING_VERSION, "steps": {}})
        if stored["format_version"] != PENDING_VERSION:
            raise InputError("The checkpoint's pending samples were written by a newer treadle. Upgrade treadle.")
        self._steps: dict[str, str] = stored["steps"]  # as one text each, since the state is copied after every step

    def __contains__(self, step: int) -> bool:
        return str(step) in self._steps

    def __getitem__(self, step: int) -> StepSamples:
        return StepSamples(**json.loads(zlib.decompress(base64.b64decode(self._steps[str(step)]))))

    def __setitem__(self, step: int, samples: StepSamples) -> None:
        self._steps[str(step)] = base64.b64encode(zlib.compress(json.dumps(samples._asdict()).encode(), 1)).decode()

    def __delitem__(self, step: int) -> None:
        del self._steps[str(step)]
