"""The batches of RL: rollouts with their rewards and advantages, without the samples that would give no gradient."""

import logging
import math
import statistics
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from treadle.checkpoint.reply_files import reply_row, write_replies, write_rollouts
from treadle.data.chat.messages import as_message
from treadle.data.formats.turns import Turn
from treadle.data.store.prompts import Prompt
from treadle.evaluation.held_out import Score, Units, as_units
from treadle.evaluation.rewards import Rewards
from treadle.evaluation.task_metrics import standard_error
from treadle.methods.context.rollouts import Group, Reply, example, reply_figures, reply_tokens
from treadle.methods.context.run_context import RunContext
from treadle.methods.method import Running
from treadle.methods.rl.policy_gradient import advantages, token_weight
from treadle.recipe.schema import Rl
from treadle.types import Objective, StepBatches
from treadle.wording import counted

log = logging.getLogger(__name__)


class Sample(NamedTuple):
    """One sampled reply, with its rewards and its advantage."""

    prompt: Prompt
    reply: Reply
    scores: dict[str, float | None]  # the weighted sum under "reward", and then each reward under its name
    advantage: float
    logged: dict[str, Any]  # any columns that the reward functions logged for this sample


class Rewarded(Running):
    """Runs RL. Each step samples replies, rewards them, and trains on them weighted by their advantages."""

    def __init__(self, run: RunContext, objective: Objective, rewards: Rewards, settings: Rl) -> None:
        super().__init__(run, objective)
        self.rewards, self.settings = rewards, settings
        self.skipped = Counter[str]()  # for each reward, how many samples it returned None for in this launch
        self.had_signal = set[bool]()  # holds True if a step had a non-zero advantage, and False if one had none

    def batches(self, step: int) -> StepBatches:
        groups = self.run.rollouts.of_step(step)
        samples, metrics = self._reward_samples(groups, step - 1)
        self.run.ranks.on_main(partial(self._write_rollouts, step, samples))
        for each in (each for group in samples for each in group):
            for name in (name for name in self.rewards.names if each.scores[name] is None):
                if not self.skipped[name] and name not in self.rewards.judges:  # A judge gives its own warning.
                    log.info(
                        "%s returned None for %s, so it is left out of that sample's sum.", name, each.prompt.place
                    )
                self.skipped[name] += 1
        self.had_signal.add(metrics["no_signal_share"] != 1)
        tokens = reply_tokens(groups)
        weight = token_weight(self.settings, sum(map(len, groups)), tokens)
        examples = [
            [
                example(each.prompt, each.reply, advantage=each.advantage, token_weight=weight)
                for each in group
                if each.advantage or self.settings.kl  # the KL term acts on every sample
            ]
            for group in samples
        ]
        return StepBatches(self.run.batcher.deal(examples), tokens, metrics)

    def score(self, split: str, step: int) -> tuple[Score, Units]:
        """Score a held-out split by its rewards. The loss is the negative of the mean reward."""
        by_source = self.run.rollouts.held_out(split)
        groups = [group for own in by_source.values() for group in own]
        samples, metrics = self._reward_samples(groups, step)
        units: Units = {}
        for name in ("reward", *self.rewards.names):  # a prompt's samples are not independent of each other
            units[name] = as_units([_mean([group], name) for group in samples])
            metrics[f"{name}_stderr"] = standard_error([unit[0] for unit in units[name] if unit])
        units["loss"] = as_units([unit and -unit[0] for unit in units["reward"]])
        firsts = [
            reply_row(first.prompt.summary, first.reply.text, first.reply.ended, first.scores) for first, *_ in samples
        ]
        self.run.ranks.on_main(partial(write_replies, self.run.folder, split, step, firsts))
        rest = iter(samples)
        rewards = {name: _mean([next(rest) for _ in own], "reward") for name, own in by_source.items()}
        losses = {name: 0 - reward for name, reward in rewards.items() if reward is not None}
        return Score(0 - (metrics["reward"] or 0.0), None, None, reply_tokens(groups), losses, metrics), units

    def conclude(self) -> None:
        for name, count in self.skipped.items():
            outcome = "no readable verdict" if name in self.rewards.judges else "None"
            log.info("%s gave %s for %s.", name, outcome, counted(count, "sample"))
        if self.had_signal == {False}:
            log.warning(
                "Nothing was learnt in this launch: each prompt's samples all had one reward, or none. Read %s, and "
                "try a higher rl.max_tokens or rl.group_size, or a reward that gives partial credit.",
                self.run.folder.rollouts_folder,
            )
        elif self.run.progress.empty_steps:
            steps = counted(self.run.progress.empty_steps, "step")
            log.info("%s made no update, as each prompt's samples had the same reward.", steps)

    def _reward_samples(self, groups: list[Group], updates: int) -> tuple[list[list[Sample]], dict[str, float | None]]:
        """Return the samples with their rewards and advantages, and the metrics of all of them together.

        `updates` is the number of steps taken so far, which reward functions see in a `TrainerState`, as in TRL.
        """
        from transformers import TrainerState  # which imports PEFT, and so would slow the start of every run

        job = self.run.job
        state = TrainerState(
            epoch=updates * job.global_batch / len(job.dataset),
            global_step=updates,
            max_steps=job.steps,
            num_train_epochs=math.ceil(job.total_rows / len(job.dataset)),
            is_world_process_zero=self.run.ranks.is_main,
        )
        scored, samples = self.rewards(groups, state), []
        scores, logged = iter(scored.scores), iter(scored.columns)
        for group in groups:
            own = [{"reward": self.rewards.total(each := next(scores))} | each for _ in group]
            advantage_of = advantages([each["reward"] for each in own], self.settings.advantage)
            samples.append([Sample(*group[at], own[at], value, next(logged)) for at, value in enumerate(advantage_of)])
        metrics = {name: _mean(samples, name) for name in ("reward", *self.rewards.names)} | reply_figures(groups)
        metrics["no_signal_share"] = statistics.fmean(not any(each.advantage for each in group) for group in samples)
        for name in self.rewards.judges:
            metrics[f"{name}_unreadable"] = sum(each[name] is None for each in scored.scores)
        return samples, metrics | {
            name: mean for name, mean in scored.means_of_figures().items() if name not in metrics
        }

    def _write_rollouts(self, step: int, samples: list[list[Sample]]) -> None:
        rows = [
            reply_row(each.prompt.summary, each.reply.text, each.reply.ended, each.scores)
            | {"group": number, "advantage": each.advantage}
            | {"prompt_row": each.prompt.as_row, "message": as_message(_turn_of(each.reply))}
            | ({"model_labelled": list(self.rewards.judges)} if self.rewards.judges else {})
            | ({"logged": each.logged} if each.logged else {})
            for number, group in enumerate(samples)
            for each in group
        ]
        write_rollouts(self.run.folder, step, rows)


def _turn_of(reply: Reply) -> Turn:
    return Turn("assistant", reply.content, reply.reasoning, reply.calls)


def _mean(groups: Sequence[Sequence[Sample]], name: str) -> float | None:
    scores = [score for group in groups for each in group if (score := each.scores[name]) is not None]
    return statistics.fmean(scores) if scores else None
