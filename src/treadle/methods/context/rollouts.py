"""Rollouts: replies that the model samples with its current weights, for a method to score and train on."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple, TypeVar

import numpy as np

from treadle.data.batching.batches import step_indices
from treadle.data.chat.episode import Segment, episode_figures
from treadle.data.store.prompt_store import prompt_of
from treadle.data.store.prompts import Prompt
from treadle.distributed.ranks import Ranks
from treadle.evaluation.task_metrics import Answered
from treadle.files import seed_for
from treadle.inference.engine import Engine
from treadle.inference.episodes.player import Player, Start
from treadle.inference.sampler import Reply, Request, Sampler, Sampling
from treadle.inference.served import Served
from treadle.methods.context.job import Job
from treadle.methods.context.learner import Learner
from treadle.model.decoding.cache_check import takes_cache
from treadle.pictures.decoding import Picture
from treadle.types import IGNORE, Row

T = TypeVar("T")

Group = list[Answered]
"""The (prompt, reply) pairs that were sampled for one prompt."""


class Asked(NamedTuple):
    """A prompt that is to get a group of samples."""

    prompt: Prompt
    key: tuple  # its place in the run, which with the seed and a sample's number decides that sample's draws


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
        with self.learner.as_in_training():
            return self._groups(self.prompts_of(step), "train")

    def held_out(self, split: str) -> dict[str, list[Group]]:
        """Return a group of samples for each scored prompt of a held-out split, by source.

        Every validation makes the same random draws, so that only a change in the model changes its score.
        """
        return {name: self._groups(asked, split) for name, asked in self.held_out_prompts(split).items()}

    def prompts_of(self, step: int) -> list[Asked]:
        indices = step_indices(step, self.job.global_batch, self.job.total_rows)
        return [Asked(prompt_of(self.job.dataset.row(index)), ("train", index)) for index in indices]

    def spare_prompts(self, step: int, attempt: int, count: int) -> list[Asked]:
        """Return training prompts that are drawn at random, so that each prompt still has its own turn in the order."""
        dataset, keys = self.job.dataset, [("spare", step, attempt, number) for number in range(count)]
        return [Asked(prompt_of(dataset.row(seed_for(self.job.recipe.seed, *key) % len(dataset))), key) for key in keys]

    def held_out_prompts(self, split: str) -> dict[str, list[Asked]]:
        return {
            name: [Asked(prompt_of(rows.row(index)), (split, index)) for index in range(count)]
            for name, (rows, count) in self.job.scored(split).items()
        }

    def own_replies(
        self, asked: Sequence[Asked], split: str, player: Player | None = None, with_logprobs: bool = False
    ) -> list[Reply]:
        """Return this rank's share of the samples. With a `player` they are episodes, and the share is whole groups."""
        recipe, longest, ranks = self.job.recipe, self.job.corpus.lengths.example, self.sampler.served.ranks
        assert self.job.traits.sampling
        size, max_tokens, temperature = self.job.traits.sampling
        sampling = Sampling(max_tokens, temperature if split == "train" else recipe.eval.temperature or temperature)
        starts = [
            Start(prompt, seed_for(recipe.seed, *key, number))
            for prompt, key in (share_of(asked, ranks) if player else asked)
            for number in range(size)
        ]
        if player:
            return player.play(self.sampler, starts, sampling, longest, with_logprobs)
        requests = [
            Request(
                prompt.ids, seed, longest, tuple(prompt.tools), with_logprobs=with_logprobs, pictures=prompt.pictures
            )
            for prompt, seed in share_of(starts, ranks)
        ]
        return list(self.sampler.sample(requests, sampling))

    def grouped(self, asked: Sequence[Asked], replies: Iterable[Reply]) -> list[Group]:
        """Pair the replies of whole groups, which are in order, with their prompts."""
        assert self.job.traits.sampling
        size, rest = self.job.traits.sampling.group_size, iter(replies)
        return [[(prompt, next(rest)) for _ in range(size)] for prompt, _ in asked]

    def _groups(self, asked: Sequence[Asked], split: str) -> list[Group]:
        return self.grouped(asked, chain(*self.sampler.served.ranks.each(lambda: self.own_replies(asked, split))))


def live_sampler(job: Job, served: Served) -> Sampler:
    """Return a sampler for the model that is being trained. It uses a KV cache if that works on every rank."""
    wrapped, recipe = served.wrapped, job.recipe
    config, trust = job.models.config, recipe.model.trust_remote_code
    cached = all(
        served.ranks.gather(wrapped.packed and takes_cache(config, trust, served.device, wrapped.compute_dtype))
    )
    return Sampler(Engine(served, cached, recipe.eval.micro_batch), job.prompter)


def share_of(items: Sequence[T], ranks: Ranks) -> Sequence[T]:
    """Return this rank's part of some work. It is consecutive, so that a prompt's samples can share that prompt."""
    start, stop = (len(items) * (ranks.rank + end) // ranks.world_size for end in (0, 1))
    return items[start:stop]


def shared_replies(sampler: Sampler, requests: Sequence[Request], sampling: Sampling) -> list[Reply]:
    """Divide the requests among the ranks, and return all of the replies on every rank."""
    ranks = sampler.served.ranks
    return list(chain(*ranks.each(lambda: list(sampler.sample(share_of(requests, ranks), sampling)))))


def segments_of(prompt: Prompt, reply: Reply) -> list[Segment]:
    """Return the sequences of tokens in which a reply, or the replies of an episode, were sampled."""
    if reply.episode:
        return reply.episode.segments
    ids = prompt.ids + reply.ids
    return [Segment(ids, list(range(len(prompt.ids), len(ids))), list(reply.logprobs), prompt.pictures)]


def example(prompt: Prompt, reply: Reply, **fields: float | Sequence[float]) -> Row:
    """Return the row that trains on a sampled reply. Each field is one number, or one for each token of the reply."""
    (segment,) = segments_of(prompt, reply)
    return example_of(segment, **fields)


def example_of(segment: Segment, **fields: float | Sequence[float]) -> Row:
    """Return the row whose targets are a segment's sampled tokens. A field is one number, or one a target."""
    ids, predicting = np.array(segment.ids), np.array(segment.sampled, int) - 1
    labels = np.full(len(ids) - 1, IGNORE)
    labels[predicting] = ids[predicting + 1]
    by_token = {name: np.zeros(len(labels), np.float32) for name in fields}
    for name, values in fields.items():
        by_token[name][predicting] = values
    pictures = (tuple(Picture(*each) for each in segment.pictures),) if segment.pictures else ()  # perhaps from JSON
    return Row("", ids[:-1], labels, np.arange(len(labels)), (len(labels),), fields=by_token, pictures=pictures)


def reply_tokens(groups: Sequence[Group]) -> int:
    return sum(len(reply.ids) for group in groups for _, reply in group)


def reply_figures(groups: Sequence[Group]) -> dict[str, float | None]:
    """Return the replies' mean length and the share that were cut off, and for episodes their turns and calls."""
    is_cut = [not reply.ended for group in groups for _, reply in group]
    lengths = {"reply_tokens": reply_tokens(groups) / len(is_cut), "truncated_share": sum(is_cut) / len(is_cut)}
    return {**lengths, **episode_figures([reply.episode for group in groups for _, reply in group if reply.episode])}
