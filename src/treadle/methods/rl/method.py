"""RL as a method: its rewards, its reward models, and what they need of a run."""

from collections.abc import Callable
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from treadle.data.store.prompt_store import prompt_of
from treadle.distributed.ranks import Ranks
from treadle.errors import InputError
from treadle.evaluation.rewards import Rewards
from treadle.evaluation.task_metrics import MetricScorer, find_metrics
from treadle.files import digest
from treadle.inference.reward_files import RewardFiles
from treadle.inference.reward_model import RewardModel, reward_models
from treadle.methods.context.frozen_models import FrozenModel
from treadle.methods.context.job import Job
from treadle.methods.context.run_context import RunContext
from treadle.methods.method import Method, Running
from treadle.methods.rl.policy_gradient import PolicyGradient
from treadle.methods.rl.rewarded import Rewarded
from treadle.methods.rl.start_weights import StartWeights
from treadle.model.loading.locating import absolute_if_local
from treadle.recipe import Recipe
from treadle.recipe.descriptions import RL_HEADLINE
from treadle.types import RolloutSettings, Traits
from treadle.user_code import absolute_score, score_name


class RewardModels(FrozenModel):
    """The reward models among `rl.rewards`. Every rank holds an unsharded copy of each."""

    @property
    def folders(self) -> list[str]:
        return [folder for files in self._files() for folder in (files.path, files.base) if folder]

    def fingerprint(self, cache: Path) -> str:
        return digest([files.fingerprint(cache) for files in self._files()])

    def resident_parameters(self) -> int:
        return sum(files.parameters() for files in self._files())

    def _files(self) -> list[RewardFiles]:
        return [RewardFiles.find(name, self.recipe.model) for name in self.names]


class ReinforcementLearning(Method):
    """The method of a recipe with an `rl` section."""

    max_tokens_key = "rl.max_tokens"

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        assert recipe.rl
        self._settings = settings = recipe.rl
        self.code = settings.rewards
        self.traits = Traits(
            RolloutSettings(settings.group_size, settings.max_tokens, settings.temperature),
            dropout=False,
            by_target=True,
            has_groups=True,
            has_reference=bool(settings.kl),
            needs_start=True,
            keeps_start_weights=bool(settings.kl),
            scores_by_reward=True,
            headline=RL_HEADLINE,
        )

    def resolve(self) -> dict[str, Any]:
        if (weights := self._settings.weights) and len(weights) != len(self.code) > 0:
            raise InputError(f"rl.weights has {len(weights)} values for {len(self.code)} rewards. Give one for each.")
        return {"rl.rewards": list(map(_absolute_reward, self.code))}

    def frozen_models(self) -> list[FrozenModel]:
        return [RewardModels(self.recipe, "rl.rewards", names)] if (names := reward_models(self.code)) else []

    def not_inherited(self) -> list[str]:
        """Return `rl.rewards` if it names code, or a judge, whose file may send data and a key to any address."""
        return ["rl.rewards"] if any(":" in name for name in self.code) else []

    def as_compared(self) -> dict[str, Any]:
        return {"rl.rewards": [Path(score_name(name)).name for name in self.code], "rl.reward_seconds": None}

    def load(self, job: Job, find: Callable, device: torch.device, dtype: torch.dtype, ranks: Ranks) -> None:
        """Load the reward functions and models, and check that every row has the fields that they read."""
        if not self.code:
            raise InputError(
                "No reward. Add rl.rewards=final_number, or name another metric, FILE.py:name, judge:FILE.yaml or a "
                "reward model's folder. A resumed run must name its own functions again, and its judges."
            )
        version, settings = job.corpus.chat_format.version, self._settings
        models = {
            name: RewardModel(name, self.recipe.model, device, dtype, version) for name in reward_models(self.code)
        }
        wanted = [models.get(name, name) for name in self.code]
        judge = MetricScorer(find_metrics(wanted, find, "rl.rewards", "reward", recipe=self.recipe))
        sources = [part.rows(False, False) for part in chain(*job.corpus.parts.values())]
        judge.survey((prompt_of(rows.row(slot)) for rows in sources for slot in range(len(rows))), None)
        self._rewards = Rewards(judge, settings.weights or [1.0] * len(self.code), settings.reward_seconds, ranks)
        self.score_names = self._rewards.names

    def start(self, run: RunContext) -> Running:
        as_reference = StartWeights(run).in_place if self._settings.kl else None
        return Rewarded(run, PolicyGradient(self._settings, as_reference), self._rewards, self._settings)


def _absolute_reward(name: str) -> str:
    if ":" in name:
        return absolute_score(name, "rl.rewards")
    return absolute_if_local(name) if reward_models([name]) else name
