"""The memory of a round of sampling in a training run. A round comes between steps, when no activations are held."""

import math
from dataclasses import dataclass
from typing import Any

from treadle.inference.engine import BATCH, CACHE_SHARE, PROMPT_TOKENS
from treadle.inference.engine.graphs import padded_size
from treadle.inference.engine.scheduler import KEPT_STATES, SLACK
from treadle.inference.served import GATHERED_SHARE
from treadle.methods.context.job import Job
from treadle.model.loading.config import context_length
from treadle.planning.memory.formulas import MemoryModel
from treadle.recipe import Recipe
from treadle.types import RolloutSettings

HELD_OUT = ("valid", "test")
DRAW_BYTES = 12  # for each logit: its copy in fp32, its log-probability and its weight in the draw


@dataclass(frozen=True)
class Round:
    """The size of a round of sampling on one rank."""

    replies: int  # the number that are generated at once
    longest: int  # the most tokens in a prompt and its reply


@dataclass(frozen=True)
class SamplingMemory:
    """The bytes that a round of sampling needs on one rank."""

    size: Round
    cache: int  # the KV cache, with the states of recurrent layers
    weights: int  # the weights that are cast, quantised or gathered
    graphs: int  # the logits and the draws that CUDA graphs hold
    working: int  # what a pass needs while it runs

    @property
    def total(self) -> int:
        return self.cache + self.weights + self.graphs + self.working


def largest_round(
    recipe: Recipe,
    config: Any,
    job: Job | None,
    rollouts: RolloutSettings | None,
    step_replies: int | None,
    longest_example: int,
    ranks: int,
) -> Round | None:
    """Return the round with the most tokens among a run's rollouts and task metrics, or None if it has neither."""
    settings, wanted = recipe.eval, list[tuple[float, int]]()
    if rollouts:
        prompts = [count for split in HELD_OUT for _, count in job.scored(split).values()] if job else []
        replies = max(step_replies or math.inf, rollouts.group_size * max(prompts, default=0))
        wanted.append((replies, longest_example))
    if settings.metrics:
        rows = max(sum(map(len, job.corpus.held_out(split, False).values())) for split in HELD_OUT) if job else math.inf
        more_tokens = max(0, settings.max_tokens - (rollouts.max_tokens if rollouts else 0))
        wanted.append((min(rows, settings.metric_rows or math.inf), longest_example + more_tokens))
    batch, context = settings.micro_batch or BATCH[recipe.train.device], context_length(config)
    rounds = [Round(math.ceil(min(batch, count / ranks)), min(length, context or length)) for count, length in wanted]
    return max((each for each in rounds if each.replies), key=lambda each: each.replies * each.longest, default=None)


def sampling_memory(memory: MemoryModel, size: Round, free: int, records_graphs: bool) -> SamplingMemory:
    """Return what a round needs, given the bytes that are `free` between steps.

    The engine's cache takes only a share of those, and it then generates fewer replies at once.
    """
    model, device, itemsize = memory.footprint, memory.recipe.train.device, memory.dtype.itemsize
    weights = memory.copies_for_sampling(GATHERED_SHARE * free)
    sequence, row = size.longest * model.cached_by_token * itemsize, model.cached_inputs * itemsize
    row += 4 * model.cached_states
    wanted = SLACK * size.replies * sequence + (size.replies + KEPT_STATES) * row
    cache = int(max(sequence + row, min(wanted, CACHE_SHARE * (free - weights))))
    logits = (padded_size(size.replies) if records_graphs else size.replies) * model.vocabulary
    prompt_tokens = min(PROMPT_TOKENS[device], size.replies * size.longest)
    working = max(logits * (itemsize + DRAW_BYTES), prompt_tokens * (3 * itemsize * model.inner + 16 * model.hidden))
    # Each size of batch has a buffer of logits, and the smaller ones add up to the largest.
    return SamplingMemory(size, cache, weights, records_graphs * logits * (2 * itemsize + DRAW_BYTES), working)
