"""What the methods with a score head share: the keys that they can't use, and their held-out score."""

from dataclasses import replace
from typing import Any

from treadle.errors import InputError
from treadle.evaluation.heads.measures import measured
from treadle.evaluation.held_out import Score, Units, as_units
from treadle.inference.scorer import gathered_scores
from treadle.methods.context.run_context import RunContext
from treadle.methods.method import Running
from treadle.recipe import Recipe
from treadle.types import Objective


def without_generation(recipe: Recipe) -> dict[str, Any]:
    """Return the keys that turn off sample replies. Raise `InputError` for a key that a score head can't honour."""
    if recipe.ternary:
        raise InputError("A model with a score head can't be ternary, as no export could hold it. Add ternary=null.")
    if recipe.eval.metrics or (recipe.log.samples and "log.samples" in recipe.stated_keys()):
        key = "eval.metrics" if recipe.eval.metrics else "log.samples"
        raise InputError(f"{key} is for replies, and a model with a score head writes none. Remove it.")
    if recipe.data.pack is True or recipe.data.loss_on == "all":
        raise InputError(
            "A score head learns from each example's last token, and its micro-batches are always packed. "
            "Remove data.pack and data.loss_on."
        )
    return {"log.samples": 0}


class Scoring(Running):
    """Trains a model with a score head. Validation gathers every row's scores, as not all of its figures are sums."""

    def __init__(self, run: RunContext, objective: Objective, margin: float = 0.0, center: float = 0.0) -> None:
        """`margin` and `center` are those of a reward model's loss."""
        super().__init__(run, objective)
        self._margin, self._center = margin, center

    def score(self, split: str, step: int) -> tuple[Score, Units]:
        run, head = self.run, self.run.job.traits.head
        assert head
        model, batcher = run.learner.backend.model, run.eval_batcher
        sources = {
            name: gathered_scores(model, batcher.first_rows(rows, count), head.group_size, run.device, run.ranks)
            for name, (rows, count) in run.scored[split].sources.items()
        }
        score, by_row, *_ = measured(head, sources, self._margin, self._center)
        errors = {f"{name}_stderr": error for name, error in score.standard_errors.items()}
        return replace(score, metrics=score.metrics | errors), {name: as_units(each) for name, each in by_row.items()}
