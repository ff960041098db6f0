"""Distillation: the objective, and what a teacher must have in common with its student."""

from typing import Any

from torch import nn

from treadle.errors import InputError
from treadle.model.config import context_length
from treadle.model.ternary.layout import TernaryLayout
from treadle.model.wrapper import NextToken
from treadle.recipe.schema import Distill
from treadle.types import Batch, Loss


class Distillation(NextToken):
    """(1 - weight) cross-entropy + weight τ² KL(teacher ‖ student), per target token.

    The metric `loss` stays the cross-entropy, so it compares with any other run's, and validation needs no teacher.
    """

    def __init__(self, config: Any, settings: Distill) -> None:
        super().__init__(config)
        self._settings = settings

    def __call__(self, model: nn.Module, batch: Batch) -> Loss:
        if not model.training:
            return super().__call__(model, batch)
        sums = model(batch, (self._settings.weight, self._settings.temperature))
        return self._with_router(sums.pop("mixed"), sums)


def check_teacher(path: str, config: Any, tokenizer: Any, student_tokenizer: Any, seq_len: int) -> None:
    if TernaryLayout.of(config):
        raise InputError(f"distill.teacher: {path} is ternary. Name a float model, or set distill=null.")
    if (context := context_length(config)) and context < seq_len:
        raise InputError(f"distill.teacher: {path} has a context of {context} tokens. Lower data.seq_len to that.")
    known = tokenizer.get_vocab()
    if strange := [token for token, index in student_tokenizer.get_vocab().items() if known.get(token) != index]:
        raise InputError(
            f"distill.teacher: {path} lacks {len(strange):,} of the student's tokens or gives them other ids, such as "
            f"{min(strange)!r}. Both need one tokenizer: set tokenizer.path to the teacher's, or distill=null."
        )
