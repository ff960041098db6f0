"""RL while it runs: which weights sample each step, the batches that its samples make, and the held-out reward."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain

from treadle.checkpoint.reply_files import reply_row, write_replies, write_rollouts
from treadle.data.chat.episode import Segment
from treadle.data.store.prompts import Prompt
from treadle.evaluation.episodes import played
from treadle.evaluation.held_out import Score, Units, as_units
from treadle.evaluation.rewards import Rewards
from treadle.evaluation.task_metrics import Judged, MetricScorer, standard_error
from treadle.inference.episodes.player import Player, Start
from treadle.methods.context.remote_rollouts import RemoteRollouts
from treadle.methods.context.rollouts import Sampling, example_of, share_of
from treadle.methods.context.run_context import RunContext
from treadle.methods.method import Running
from treadle.methods.rl.collecting import Collector
from treadle.methods.rl.policy_gradient import token_weight
from treadle.methods.rl.samples import PendingSteps, StepSamples, mean_score
from treadle.recipe.schema import Rl
from treadle.types import Objective, Row, StepBatches
from treadle.wording import counted

log = logging.getLogger(__name__)

FEWEST_TELLING_STEPS = 3  # A resumed launch of fewer steps may lack a signal by chance.


class Rewarded(Running):
    """Runs RL. Each step trains on rewarded samples, weighted by their advantages.

    With a lag of k, the weights that step n begins with sample step n + k. A server does that while step n computes its
    gradient. The update waits for it, so a checkpoint never lacks samples that only earlier weights could give.
    """

    def __init__(
        self,
        run: RunContext,
        objective: Objective,
        rewards: Rewards,
        settings: Rl,
        player: Player | None,
        remote: RemoteRollouts | None,
    ) -> None:
        super().__init__(run, objective)
        self.rewards, self.settings, self._player, self._remote = rewards, settings, player, remote
        self.had_signal = list[bool]()  # whether each step of this launch had a non-zero advantage
        self._collector = Collector(run, rewards, settings, player)
        self._pending = PendingSteps(run.state) if settings.lag else dict[int, StepSamples]()
        self._under_way: dict[int, Callable[[], StepSamples]] = {}

    def batches(self, step: int) -> StepBatches:
        last = min(step + self.settings.lag, self.run.job.steps)
        if lacking := [due for due in range(step, last + 1) if due not in self._pending]:
            rollouts = self._remote.with_current_weights() if self._remote else self.run.rollouts
            for due in lacking:
                if self._remote and step < due == last:
                    self._under_way[due] = self._collector.begin(due, rollouts, in_background=True)
                else:
                    self._pending[due] = self._collector.begin(due, rollouts)()
        samples = self._pending[step]
        self.run.ranks.on_main(partial(write_rollouts, self.run.folder, step, samples.rollouts))
        self.had_signal.append(any(advantage for group in samples.groups for advantage, _ in group))
        weight = token_weight(self.settings, samples.samples, samples.tokens)
        examples = [
            [_example(Segment(**fields), advantage, weight) for advantage, fields in group] for group in samples.groups
        ]
        return StepBatches(self.run.batcher.deal(examples), samples.tokens, samples.metrics)

    def before_update(self, step: int) -> None:
        for due in list(self._under_way):
            self._pending[due] = self._under_way.pop(due)()
        del self._pending[step]

    def judged(self, prompts: Sequence[Prompt], scorer: MetricScorer, sampling: Sampling) -> list[Judged]:
        if not self._player:
            return super().judged(prompts, scorer, sampling)
        run, starts = self.run, [Start(prompt, 0) for prompt in share_of(prompts, self.run.ranks)]
        own = played(self._player, run.sampler, scorer, starts, sampling, run.job.corpus.lengths.example)
        return list(chain(*run.ranks.each(lambda: list(own))))

    def score(self, split: str, step: int) -> tuple[Score, Units]:
        """Score a held-out split by its rewards. The loss is the negative of the mean reward."""
        by_source, metrics = self._collector.held_out(split, step)
        groups, units = list(chain(*by_source.values())), Units()
        for name in ("reward", *self.rewards.names):  # a prompt's samples are not independent of each other
            units[name] = as_units([mean_score([group], name) for group in groups])
            metrics[f"{name}_stderr"] = standard_error([unit[0] for unit in units[name] if unit])
        units["loss"] = as_units([unit and -unit[0] for unit in units["reward"]])
        firsts = [reply_row(first.prompt.summary, first.reply, first.scores) for first, *_ in groups]
        self.run.ranks.on_main(partial(write_replies, self.run.folder, split, step, firsts))
        rewards = {name: mean_score(own, "reward") for name, own in by_source.items()}
        losses = {name: 0 - reward for name, reward in rewards.items() if reward is not None}
        tokens = sum(len(each.reply.ids) for each in chain(*groups))
        return Score(0 - (metrics["reward"] or 0.0), None, None, tokens, losses, metrics), units

    def conclude(self) -> None:
        for name, count in self._collector.skipped.items():
            outcome = "no readable verdict" if name in self.rewards.judges else "None"
            log.info("%s gave %s for %s.", name, outcome, counted(count, "sample"))
        is_telling = len(self.had_signal) >= min(FEWEST_TELLING_STEPS, self.run.progress.step)
        if self.had_signal and not any(self.had_signal) and is_telling:
            log.warning(
                "Nothing was learnt in this launch: each prompt's samples all had one reward, or none. Read %s, and "
                "try a higher rl.max_tokens%s or rl.group_size, or a reward that gives partial credit.",
                self.run.folder.rollouts_folder,
                ", rl.max_turns" if self._player else "",
            )
        elif self.run.progress.empty_steps:
            steps = counted(self.run.progress.empty_steps, "step")
            log.info("%s made no update, as each prompt's samples had the same reward.", steps)


def _example(segment: Segment, advantage: float, weight: float) -> Row:
    drawn = {"drawn_logprob": segment.logprobs} if segment.logprobs else {}
    return example_of(segment, advantage=advantage, token_weight=weight, **drawn)
