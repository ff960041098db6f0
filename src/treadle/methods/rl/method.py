"""RL as a method: its rewards, reward models, episodes and server, and what they need of a run."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from treadle.data.compiled import CompiledSource
from treadle.data.formats.episode_rows import ALL_COLUMNS
from treadle.data.kinds import episode_prompts
from treadle.data.store.prompt_store import prompt_of
from treadle.distributed.ranks import Ranks
from treadle.errors import InputError
from treadle.evaluation.episodes import checked, scorer_for
from treadle.evaluation.rewards import Rewards
from treadle.evaluation.task_metrics import find_metrics
from treadle.files import digest
from treadle.inference.episodes.player import Player, columns_read
from treadle.inference.reward_files import RewardFiles
from treadle.inference.reward_model import RewardModel, reward_models
from treadle.methods.context.frozen_models import FrozenModel
from treadle.methods.context.job import Job
from treadle.methods.context.remote_rollouts import RemoteRollouts, RemoteServer
from treadle.methods.context.run_context import RunContext
from treadle.methods.method import Method, Running
from treadle.methods.rl.policy_gradient import PolicyGradient
from treadle.methods.rl.rewarded import Rewarded
from treadle.methods.rl.start_weights import StartWeights
from treadle.model.loading.locating import absolute_if_local
from treadle.recipe import Recipe
from treadle.recipe.descriptions import RL_HEADLINE
from treadle.recipe.episodes import CODE_KEYS
from treadle.recipe.schema import Log
from treadle.types import RolloutSettings, Traits
from treadle.user_code import absolute_reference, absolute_score, score_name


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
        self._episodes, self._resources = recipe.episodes, ExitStack()
        self._episode_code = self._episodes.code if self._episodes else {}
        self.code = [*settings.rewards, *chain(*self._episode_code.values())]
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
            episode_tokens=self._episodes.added_tokens(settings.max_tokens) if self._episodes else None,
            updates=settings.updates,
        )

    def resolve(self) -> dict[str, Any]:
        settings, recipe = self._settings, self.recipe
        settings.require_no_idle_keys()
        if (weights := settings.weights) and len(weights) != len(settings.rewards) and self.code:
            raise InputError(
                f"rl.weights has {len(weights)} values for {len(settings.rewards)} rewards. Give one for each."
            )
        if settings.engine and (recipe.ternary or recipe.model.load_in_4bit or recipe.train.int8):
            raise InputError("A server would not quantise the model as this run does. Leave out rl.engine.")
        if self._episodes and recipe.eval.stop:
            raise InputError("eval.stop would keep a reply from calling tools. Leave it out.")
        changes: dict[str, Any] = {"rl.rewards": list(map(_absolute_reward, settings.rewards))}
        for key, references in self._episode_code.items():
            absolute = [absolute_reference(each, key) for each in references]
            changes[key] = absolute if key == "rl.tools" else absolute[0]
        if self._episodes and isinstance(count := recipe.log.samples, int):
            if count and "log.samples" in recipe.stated_keys() and count != Log().samples:
                raise InputError(
                    "A held-out row needs its tools, and the report shows its episode. Leave out log.samples."
                )
            changes["log.samples"] = 0
        return changes

    def resolve_from_code(self, find: Callable[[str, str], Any]) -> dict[str, Any]:
        columns = columns_read(self._episodes, find) if self._episodes else None
        return {} if columns is None else {"rl.columns": columns}

    def examples(self) -> type[CompiledSource]:
        if not self._episodes:
            return super().examples()
        if not (self._episodes.environment or self._episodes.agent):
            return episode_prompts(None)
        # `plan` and `inspect` run none of the user's code, and so can't tell which columns it reads.
        return episode_prompts((ALL_COLUMNS,) if isinstance(columns := self._episodes.columns, str) else tuple(columns))

    def frozen_models(self) -> list[FrozenModel]:
        names = reward_models(self._settings.rewards)
        return [RewardModels(self.recipe, "rl.rewards", names)] if names else []

    def not_inherited(self) -> list[str]:
        """Return the keys that name code, or that may send data and a key to an address, as a judge may."""
        return ["rl.engine", *CODE_KEYS, *["rl.rewards"] * any(":" in name for name in self._settings.rewards)]

    def as_compared(self) -> dict[str, Any]:
        code = {key: list(map(score_name, self._episode_code.get(key, ()))) for key in CODE_KEYS}
        rewards = [Path(score_name(name)).name for name in self._settings.rewards]
        may_differ = dict.fromkeys(["rl.reward_seconds", "rl.tool_seconds", "rl.tool_threads", "rl.engine"])
        return {"rl.rewards": rewards, **code, **may_differ}

    def load(self, job: Job, find: Callable, device: torch.device, dtype: torch.dtype, ranks: Ranks) -> None:
        """Load the user's code and any reward models, and check that every row has the fields that they read."""
        version, settings, names = job.corpus.chat_format.version, self._settings, self._settings.rewards
        self._player = self._resources.enter_context(closing(Player(self._episodes, find))) if self._episodes else None
        if not names and not (self._player and self._player.host.reward_name):
            raise InputError(
                "No reward. Add rl.rewards=final_number, or name another metric, FILE.py:name, judge:FILE.yaml or a "
                "reward model's folder. A resumed run must name its own functions again, and its judges."
            )
        if self._player:
            self._player.check_format(job.prompter, settings.max_tokens, job.corpus.lengths.example)
        if settings.engine and job.corpus.pictures:
            raise InputError("The data has pictures, and a server is sent only token ids. Leave out rl.engine.")
        self._server = RemoteServer.at(settings.engine) if settings.engine else None
        models = {name: RewardModel(name, self.recipe.model, device, dtype, version) for name in reward_models(names)}
        metrics = find_metrics(
            [models.get(name, name) for name in names], find, "rl.rewards", "reward", recipe=self.recipe
        )
        scorer = scorer_for(metrics, self._player, "reward")
        sources = [part.rows(False, False) for part in chain(*job.corpus.parts.values())]
        prompts = (prompt_of(rows.row(slot)) for rows in sources for slot in range(len(rows)))
        scorer.survey(checked(prompts, self._player, job.prompter), None)
        weights = [*settings.weights, *[1.0] * (len(scorer.metrics) - len(settings.weights))]
        self._rewards = Rewards(scorer, weights, settings.reward_seconds, ranks)
        self.score_names = self._rewards.names

    def unload(self) -> None:
        self._resources.close()

    def start(self, run: RunContext) -> Running:
        as_reference = StartWeights(run).in_place if self._settings.kl else None
        remote = self._resources.enter_context(closing(RemoteRollouts(run, self._server))) if self._server else None
        objective = PolicyGradient(self._settings, as_reference)
        return Rewarded(run, objective, self._rewards, self._settings, self._player, remote)


def _absolute_reward(name: str) -> str:
    if ":" in name:
        return absolute_score(name, "rl.rewards")
    return absolute_if_local(name) if reward_models([name]) else name
