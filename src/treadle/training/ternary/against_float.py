"""Measuring what ternary weights cost, by comparing the model's perplexity with the float model's on several texts."""

import argparse
import inspect
import logging
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from treadle.data.batching.rows import Windows
from treadle.data.chat.tokenizer import token_bytes
from treadle.data.compiled import Rows
from treadle.data.sources.locating import BUILT_IN, python_help
from treadle.evaluation.held_out import score
from treadle.methods.context.job import Job
from treadle.methods.context.learner import Learner
from treadle.methods.context.run_context import RunContext
from treadle.model.loading.ternary_layout import TernaryLayout
from treadle.model.next_token import NextToken

log = logging.getLogger(__name__)

OTHER_TOKENS = 2048  # the tokens that are scored of each text that is not the run's own data
LONGEST_WINDOW = 512


class AgainstFloat:
    """Compares a ternary model's perplexity with that of the float model that it started from.

    Create it while the model still has the float weights that it was loaded with. Every rank must make the same calls.
    """

    def __init__(self, run: RunContext, learner: Learner) -> None:
        self._job, self._learner, self._batcher = run.job, learner, run.plain_batcher
        self._texts: dict[str, Mapping[str, tuple[Rows, int]]] = {}
        if (valid := run.scored.get("valid")) and run.job.corpus.kind.packs:
            self._texts["Data that it trained on" if valid.is_training_score else _held_out_name(run)] = valid.sources
        # Both come with Python, so they are on every machine. The manual is left out if it is the run's data.
        if not any(source.path.startswith(BUILT_IN) for source in (*run.recipe.data.train, *run.recipe.data.valid)):
            self._add_text("Python's manual", python_help())
        self._add_text("Python code", inspect.getsource(argparse))
        with learner.as_float():
            self._of_float = self._perplexities()

    @staticmethod
    def applies_to(job: Job) -> bool:
        """Return whether the run turns a pretrained float model into a ternary one."""
        return bool(job.recipe.ternary and job.recipe.model.path) and not TernaryLayout.of(job.models.config)

    def figures(self) -> list[dict[str, Any]]:
        """Return, for each text, the perplexity of the float model and that of the model as it is now."""
        pairs = zip(self._texts, self._of_float, self._perplexities(), strict=True)
        return [{"text": text, "float": a, "ternary": b} for text, a, b in pairs if math.isfinite(a + b)]

    def _add_text(self, name: str, text: str) -> None:
        middle = text[len(text) // 2 :][: 8 * OTHER_TOKENS]
        ids = np.array(self._job.tokenizer.backend_tokenizer.encode(middle, add_special_tokens=False).ids)
        ids = ids[ids < self._job.models.config.get_text_config().vocab_size][: OTHER_TOKENS + 1]
        windows = Windows(name, ids, min(self._job.models.seq_len, LONGEST_WINDOW), ring=False)
        self._texts[name] = {name: (windows, len(windows))}

    def _perplexities(self) -> list[float]:
        backend, objective = self._learner.backend, NextToken(self._job.models.config)
        sizes = token_bytes(self._job.tokenizer)
        perplexities = []
        for sources in self._texts.values():
            batches = {name: self._batcher.first_rows(rows, count) for name, (rows, count) in sources.items()}
            found = score(backend.model, objective, batches, sizes, backend.device, self._batcher.ranks)
            perplexities.append(found.perplexity or math.nan)
        return perplexities


def _held_out_name(run: RunContext) -> str:
    """Name the held-out text. A run without data validates on Python's manual, which the user has not chosen."""
    is_manual = [source.path for source in run.recipe.data.valid] == [BUILT_IN]
    return "Python's manual" if is_manual else "Held-out data"


def report_against_float(figures: list[dict[str, Any]]) -> None:
    for each in figures:
        sizes = f"{each['float']:,.1f} in float and {each['ternary']:,.1f} ternary"
        ratio = f"{each['ternary'] / each['float']:,.2f}"
        log.info("%s: a perplexity of %s, or %s times as high.", each["text"], sizes, ratio)
