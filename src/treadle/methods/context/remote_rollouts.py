"""Rollouts from a server: sending it the run's weights, and checking that it then samples from them."""

import logging
import secrets
import shutil
import statistics
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from treadle.data.chat.episode import Segment
from treadle.errors import MetricError
from treadle.inference.engine.remote import RemoteEngine, RemoteServer, Weights
from treadle.inference.engine.requests import TokenRequest
from treadle.inference.sampler import Sampler
from treadle.methods.context.rollouts import Rollouts, example_of
from treadle.methods.context.run_context import RunContext

log = logging.getLogger(__name__)

# The check's prompt is long enough to fill several blocks of a prefix cache, and is the same every time, so that a
# cache which has outlived its weights is hit. Its tokens are random, as every weight then shows in the reply.
CHECKED_PROMPT_TOKENS = 256
CHECKED_REPLY_TOKENS = 16
# These limit the median difference between the server's log-probabilities and the trainer's.
FP32_TOLERANCE = 3e-4
ROUNDED_TOLERANCE = 0.25


class _Check(NamedTuple):
    """The server's reply to the check's prompt, with the server's log-probabilities and the trainer's."""

    ids: list[int]
    theirs: list[float]
    ours: list[float]


class RemoteRollouts:
    """A run's dealings with the server that samples for it. Every rank must make the same calls."""

    def __init__(self, run: RunContext, server: RemoteServer) -> None:
        self._run, self._server = run, server
        self._weights: Weights | None = None
        self._last: _Check | None = None
        self._tolerance = ROUNDED_TOLERANCE  # It narrows if the first check shows that both sides compute in fp32.

    def with_current_weights(self) -> Rollouts:
        """Send the weights and check them, and return rollouts that come from the server."""
        run = self._run
        folder = run.folder.sent_weights / run.ranks.on_main(lambda: f"step-{run.progress.step}-{secrets.token_hex(4)}")
        run.save_weights(run, folder)
        self._weights = run.ranks.on_main(
            partial(self._server.take_weights, folder, bool(run.recipe.lora), self._weights)
        )
        for earlier in set(folder.parent.glob("step-*")) - {folder} if run.ranks.is_main else ():
            shutil.rmtree(earlier, ignore_errors=True)
        self._check(self._weights)
        engine = RemoteEngine(self._server, self._weights, run.learner.served)
        sampler = Sampler(engine, run.job.prompter)
        return replace(run.rollouts, sampler=sampler)

    def close(self) -> None:
        if self._run.ranks.is_main:
            with suppress(MetricError):  # The run may be ending because the server has gone.
                self._server.forget(self._weights)
            shutil.rmtree(self._run.folder.sent_weights, ignore_errors=True)

    def _check(self, weights: Weights) -> None:
        """Raise MetricError unless the server gives the trainer's log-probabilities for a reply to a long prompt."""
        job = self._run.job
        assert job.traits.sampling
        reply_tokens = min(CHECKED_REPLY_TOKENS, job.corpus.lengths.example // 2)
        length = min(CHECKED_PROMPT_TOKENS, job.corpus.lengths.example - reply_tokens)
        ordinary = np.setdiff1d(np.arange(len(job.tokenizer)), list(job.tokenizer.added_tokens_decoder))
        prompt = np.random.default_rng(0).choice(ordinary, length).tolist()
        request = TokenRequest(prompt, reply_tokens, job.traits.sampling.temperature)
        tokens = self._run.ranks.on_main(partial(self._server.complete, request, weights))
        ids, theirs = [token.id for token in tokens], [token.drawn_logprob for token in tokens]
        last, check = self._last, _Check(ids, theirs, self._own_logprobs(prompt, ids, request.temperature))
        error = _difference(check.theirs, check.ours)
        is_repeated = last and (last.ids, last.theirs) == (check.ids, check.theirs)
        has_stood_still = last and is_repeated and _difference(last.ours, check.ours) > self._least_change
        if not error <= self._tolerance or has_stood_still:
            raise MetricError(self._diagnosis(error))
        if not last and self._run.recipe.train.precision == "fp32":
            if error <= FP32_TOLERANCE / 3:
                self._tolerance = FP32_TOLERANCE
            else:
                log.warning(
                    "The server's log-probabilities are %.2g off. It computes in 16 bits, or has another base.", error
                )
        self._last = last if is_repeated else check  # Small changes in the trainer add up while the server repeats.

    @property
    def _least_change(self) -> float:
        """The change in the trainer's log-probabilities that can't be lost in a server's rounding."""
        return self._tolerance / 5

    def _own_logprobs(self, prompt: list[int], ids: list[int], temperature: float) -> list[float]:
        run, model = self._run, self._run.learner.backend.model
        (batch,) = run.plain_batcher.divide(
            [example_of(Segment(prompt + ids, list(range(len(prompt), len(prompt + ids))), []))]
        )
        model.eval()
        try:
            with torch.no_grad(), torch.compiler.set_stance("force_eager"):
                own = model(
                    batch.to(run.device), lambda predictions: {"logprobs": predictions.at(temperature).logprobs()}
                )
        finally:
            model.train()
        return run.ranks.gather(own["logprobs"].tolist())[0]

    def _diagnosis(self, error: float) -> str:
        found = f"rl.engine={self._server.address}: its log-probabilities differ from the trainer's by {error:.2g}"
        if self._last:
            return f"{found}, so it is stale. It has kept old weights, or a prefix cache made with them. Restart it."
        return (
            f"{found}, so it samples from something else. Serve the run's own base model, without quantising it. "
            "vLLM also needs --logprobs-mode processed_logprobs."
        )


def _difference(some: list[float], others: list[float]) -> float:
    return statistics.median(abs(one - other) for one, other in zip(some, others, strict=True))
