"""Collecting RL's samples: replies or episodes, their rewards and advantages, and refills of groups without signal."""

import logging
import math
import statistics
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

from treadle.errors import MetricError
from treadle.evaluation.rewards import Rewards, Scored
from treadle.inference.episodes.player import Player
from treadle.methods.context.rollouts import Asked, Group, Reply, Rollouts, reply_figures, share_of
from treadle.methods.context.run_context import RunContext
from treadle.methods.rl.policy_gradient import advantages
from treadle.methods.rl.samples import Groups, Sample, StepSamples, has_signal, mean_score
from treadle.recipe.schema import Rl
from treadle.user_calls import Worker

log = logging.getLogger(__name__)

MOST_REFILLS = 3  # rounds of sampling after a step's first

OwnReplies = Callable[[], list[Reply]]
"""A function that returns this rank's share of a round's samples, once they are ready."""


class Round(NamedTuple):
    """The samples of all ranks for some prompts."""

    groups: Groups
    scored: Scored
    waited_seconds: float = 0.0  # the longest that a rank's sampling stood still for tools


class Collector:
    """Samples and rewards groups. Every rank must make the same calls, and gets all of the results."""

    def __init__(self, run: RunContext, rewards: Rewards, settings: Rl, player: Player | None) -> None:
        self._run, self._rewards, self._settings, self._player = run, rewards, settings, player
        self.skipped = Counter[str]()  # for each reward, how many samples it returned None for in this launch

    def begin(self, step: int, rollouts: Rollouts, in_background: bool = False) -> Callable[[], StepSamples]:
        """Return a function that gives a step's samples. With `in_background`, their sampling starts now.

        Rewards and refills are left to that function, as they need the main thread and the other ranks.
        """
        asked = rollouts.prompts_of(step)
        own = self._for_training(rollouts, asked)
        own = self._in_background(own) if in_background else own
        return lambda: self._of_step(step, rollouts, self._round(asked, own, step - 1))

    def held_out(self, split: str, step: int) -> tuple[dict[str, Groups], dict[str, float | None]]:
        """Return the samples of a held-out split by source, with their metrics. They come from the model itself."""
        rollouts, by_source = self._run.rollouts, self._run.rollouts.held_out_prompts(split)
        asked = list(chain(*by_source.values()))
        # Each episode of a round has an environment of its own, so a round is only as large as the engines' batches.
        at_once = self._run.ranks.world_size * max(1, rollouts.sampler.engine.batch // self._settings.group_size)
        size = at_once if self._player else len(asked)
        rounds = [
            self._round(some, partial(rollouts.own_replies, some, split, self._player), step)
            for some in (asked[first : first + size] for first in range(0, len(asked), size))
        ]
        whole = Round(
            [group for each in rounds for group in each.groups], Scored.joined([each.scored for each in rounds])
        )
        rest = iter(whole.groups)
        return {name: list(islice(rest, len(own))) for name, own in by_source.items()}, self._metrics(whole)

    def _in_background(self, own: OwnReplies) -> OwnReplies:
        """Start to sample on another thread. Tools that need the main thread wait for it, and so overlap nothing."""
        host = self._player.host if self._player else None
        if host and host.needs_main_thread:
            return own
        with closing(Worker()) as worker:
            future = worker.start(own)

        def finished() -> list[Reply]:
            outcome = future.result()
            if not (host and host.needs_main_thread):
                return outcome()
            host.close()  # Its instances belong to the other thread.
            return own()

        return finished

    def _for_training(self, rollouts: Rollouts, asked: Sequence[Asked]) -> OwnReplies:
        def own() -> list[Reply]:
            with rollouts.learner.as_in_training():
                return rollouts.own_replies(
                    asked, "train", self._player, bool(self._settings.lag or self._settings.engine)
                )

        return own

    def _of_step(self, step: int, rollouts: Rollouts, first: Round) -> StepSamples:
        """Return a step's samples, refilled if asked. The metrics are the first round's, as refills are biased."""
        rounds, batch = [first], first.groups
        for attempt in range(MOST_REFILLS if self._settings.refill else 0):
            if lacking := sum(not has_signal(group) for group in batch):
                asked = rollouts.spare_prompts(step, attempt, lacking)
                rounds.append(self._round(asked, self._for_training(rollouts, asked), step - 1))
                spares = filter(has_signal, rounds[-1].groups)
                batch = [group if has_signal(group) else next(spares, group) for group in batch]
        metrics, everything = self._metrics(first), [group for each in rounds for group in each.groups]
        if self._settings.refill:
            metrics["refilled_groups"] = sum(map(has_signal, batch)) - sum(map(has_signal, first.groups))
        if self._player:
            metrics["waiting_seconds"] = sum(each.waited_seconds for each in rounds)
        if metrics["reward"] is None and not self._settings.rewards:
            name = self._rewards.names[0]
            raise MetricError(f"The {name} gave None as the reward of every episode of step {step}. Return a number.")
        self._count_skipped(everything)
        rows = [
            each.as_rollout(number, self._rewards.judges) for number, group in enumerate(everything) for each in group
        ]
        return StepSamples.of(batch, bool(self._settings.kl), metrics, rows)  # The KL term acts on every sample.

    def _round(self, asked: Sequence[Asked], own: OwnReplies, updates: int) -> Round:
        """Gather and reward a round's samples. Reward functions see `updates`, the steps so far, as they do in TRL."""
        ranks, rollouts, state = self._run.ranks, self._run.rollouts, self._trainer_state(updates)
        if self._player:  # Each rank rewards its own episodes, as only it has their environments.
            replies, parts, waits = zip(*ranks.each(partial(self._own_episodes, asked, own, state)), strict=True)
            groups, scored = rollouts.grouped(asked, chain(*replies)), Scored.joined([*chain(*parts)])
            return Round(self._with_advantages(groups, scored), scored, max(waits))
        groups = rollouts.grouped(asked, chain(*ranks.each(own)))
        scored = self._rewards(groups, state)
        return Round(self._with_advantages(groups, scored), scored)

    def _with_advantages(self, groups: Sequence[Group], scored: Scored) -> Groups:
        """Return each group's replies as samples, with their total rewards and their advantages within the group."""
        scores, logged, samples = iter(scored.scores), iter(scored.columns), []
        for group in groups:
            totals = [{"reward": self._rewards.total(each := next(scores))} | each for _ in group]
            counts = [reply.ended or self._settings.cut_off == "score" for _, reply in group]
            rewards = [each["reward"] if is_counted else None for each, is_counted in zip(totals, counts, strict=True)]
            advantage_of = advantages(rewards, self._settings.advantage)
            samples.append(
                [Sample(*group[at], totals[at], value, next(logged)) for at, value in enumerate(advantage_of)]
            )
        return samples

    def _own_episodes(
        self, asked: Sequence[Asked], own: OwnReplies, state: Any
    ) -> tuple[list[Reply], list[Scored], float]:
        """Return this rank's episodes with their rewards, and how long it waited for tools."""
        assert self._player
        replies = own()
        parts = self._rewards.of_own(self._run.rollouts.grouped(share_of(asked, self._run.ranks), replies), state)
        for episode in filter(None, (reply.episode for reply in replies)):
            episode.environment = None
        return replies, parts, self._player.waited_seconds

    def _metrics(self, drawn: Round) -> dict[str, float | None]:
        groups, rewards = drawn.groups, self._rewards
        metrics = {name: mean_score(groups, name) for name in ("reward", *rewards.names)}
        metrics |= reply_figures([[(each.prompt, each.reply) for each in group] for group in groups])
        metrics["no_signal_share"] = statistics.fmean(not has_signal(group) for group in groups)
        for name in rewards.judges:
            metrics[f"{name}_unreadable"] = sum(each[name] is None for each in drawn.scored.scores)
        return metrics | {name: mean for name, mean in drawn.scored.means_of_figures().items() if name not in metrics}

    def _count_skipped(self, groups: Groups) -> None:
        for each in chain(*groups):
            for name in (name for name in self._rewards.names if each.scores[name] is None):
                if not self.skipped[name] and name not in self._rewards.judges:  # A judge gives its own warning.
                    log.info(
                        "%s returned None for %s, so it is left out of that sample's sum.", name, each.prompt.place
                    )
                self.skipped[name] += 1

    def _trainer_state(self, updates: int) -> Any:
        from transformers import TrainerState  # which imports PEFT, and so would slow the start of every run

        job = self._run.job
        return TrainerState(
            epoch=updates * job.global_batch / len(job.dataset),
            global_step=updates,
            max_steps=job.steps,
            num_train_epochs=math.ceil(job.total_rows / len(job.dataset)),
            is_world_process_zero=self._run.ranks.is_main,
        )
