"""Rollouts: replies that the model samples with its current weights, for a method to score and train on."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from treadle.data.batching.batches import step_indices
from treadle.data.store.prompt_store import prompt_of
from treadle.data.store.prompts import Prompt
from treadle.evaluation.task_metrics import Answered
from treadle.files import seed_for
from treadle.inference.engine import Engine
from treadle.inference.sampler import Reply, Request, Sampler, Sampling
from treadle.inference.served import Served
from treadle.methods.context.job import Job
from treadle.methods.context.learner import Learner
from treadle.model.decoding.cache_check import takes_cache
from treadle.types import IGNORE, Row

Group = list[Answered]
"""The (prompt, reply) pairs that were sampled for one prompt."""


@dataclass(frozen=True)
class Rollouts:
    """Samples groups of replies from the model that is being trained. Every rank gets all of the replies.

    A sample's random draws depend only on the seed and on the sample's place in the run.
    """

    job: Job
    sampler: Sampler
    learner: Learner

    def of_step(self, step: int) -> list[Group]:
        """Return a group of samples for each of a training step's prompts."""
        indices = step_indices(step, self.job.global_batch, self.job.total_rows)
        with self.learner.as_in_training():
            return self._groups("train", {index: prompt_of(self.job.dataset.row(index)) for index in indices})

    def held_out(self, split: str) -> dict[str, list[Group]]:
        """Return a group of samples for each scored prompt of a held-out split, by source.

        Every validation makes the same random draws, so that only a change in the model changes its score.
        """
        return {
            name: self._groups(split, {index: prompt_of(rows.row(index)) for index in range(count)})
            for name, (rows, count) in self.job.scored(split).items()
        }

    def _groups(self, split: str, prompts: dict[int, Prompt]) -> list[Group]:
        recipe, longest = self.job.recipe, self.job.corpus.lengths.example
        assert self.job.traits.sampling
        size, max_tokens, temperature = self.job.traits.sampling
        temperature = temperature if split == "train" else recipe.eval.temperature or temperature
        requests = [
            Request(prompt.ids, seed_for(recipe.seed, split, index, number), longest, tuple(prompt.tools))
            for index, prompt in prompts.items()
            for number in range(size)
        ]
        replies = iter(shared_replies(self.sampler, requests, Sampling(max_tokens, temperature)))
        return [[(prompt, next(replies)) for _ in range(size)] for prompt in prompts.values()]


def live_sampler(job: Job, served: Served) -> Sampler:
    """Return a sampler for the model that is being trained. It uses a KV cache if that works on every rank."""
    wrapped, recipe = served.wrapped, job.recipe
    config, trust = job.models.config, recipe.model.trust_remote_code
    cached = all(
        served.ranks.gather(wrapped.packed and takes_cache(config, trust, served.device, wrapped.compute_dtype))
    )
    return Sampler(Engine(served, cached, recipe.eval.micro_batch), job.prompter)


def shared_replies(sampler: Sampler, requests: Sequence[Request], sampling: Sampling) -> list[Reply]:
    """Divide the requests among the ranks, and return all of the replies on every rank.

    Each rank takes consecutive requests, so that the samples of one prompt can share the work on that prompt.
    """
    ranks = sampler.served.ranks
    start, stop = (len(requests) * (ranks.rank + end) // ranks.world_size for end in (0, 1))
    return [reply for own in ranks.each(lambda: list(sampler.sample(requests[start:stop], sampling))) for reply in own]


def example(prompt: Prompt, reply: Reply, **fields: float | Sequence[float]) -> Row:
    """Return the row that trains on a sampled reply. Each field is one number, or one for each token of the reply."""
    ids = np.array(prompt.ids + reply.ids)
    labels = np.concatenate([np.full(len(prompt.ids) - 1, IGNORE), ids[len(prompt.ids) :]])
    by_token = {name: np.zeros(len(labels), np.float32) for name in fields}
    for name, values in fields.items():
        by_token[name][len(prompt.ids) - 1 :] = values
    return Row("", ids[:-1], labels, np.arange(len(labels)), (len(labels),), fields=by_token)


def reply_tokens(groups: Sequence[Group]) -> int:
    return sum(len(reply.ids) for group in groups for _, reply in group)


def reply_figures(groups: Sequence[Group]) -> dict[str, float | None]:
    """Return the mean length of the replies, and the share of them that were cut off before they ended."""
    is_cut = [not reply.ended for group in groups for _, reply in group]
    return {"reply_tokens": reply_tokens(groups) / len(is_cut), "truncated_share": sum(is_cut) / len(is_cut)}
