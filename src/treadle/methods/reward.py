"""Training a reward model: a head with one output, which learns to score a chosen reply above a rejected one."""

from typing import Any

from torch import nn

from treadle.data.compiled import CompiledSource
from treadle.data.scored_kinds import ScoredPairs
from treadle.evaluation.heads.measures import pair_terms
from treadle.methods.context.run_context import RunContext
from treadle.methods.method import Method, Running
from treadle.methods.scoring import Scoring, without_generation
from treadle.model.heads.scores import scores_of
from treadle.recipe.descriptions import PREFERENCE_HEADLINE
from treadle.recipe.schema import Reward
from treadle.types import REWARD_HEAD, Batch, Loss, Objective, Traits


class BradleyTerry(Objective):
    """The loss -log sigmoid(chosen - rejected), averaged over pairs."""

    is_per_token = False

    def __init__(self, settings: Reward) -> None:
        self._settings = settings

    def denominator(self, batch: Batch) -> int:
        return 0 if batch.is_dummy else len(batch.group_sizes)

    def __call__(self, model: nn.Module, batch: Batch) -> Loss:
        terms = pair_terms(scores_of(model, batch, group_size=2), self._settings.margin, self._settings.center)
        sums = {name: values.sum() for name, values in terms.items()}
        return Loss(sums["loss"], sums)


class RewardModelling(Method):
    """The method of a recipe with a `reward` section."""

    # Dropout would give the two replies of a pair different noise, which swamps a small margin.
    traits = Traits(dropout=False, has_groups=True, headline=PREFERENCE_HEADLINE, head=REWARD_HEAD)

    def resolve(self) -> dict[str, Any]:
        return without_generation(self.recipe)

    def examples(self) -> type[CompiledSource]:
        return ScoredPairs

    def start(self, run: RunContext) -> Running:
        settings = self.recipe.reward
        assert settings
        return Scoring(run, BradleyTerry(settings), settings.margin, settings.center)
