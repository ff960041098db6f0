"""Drawing several samples for each row of data, and scoring them, as `predict` and `eval` both do."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice, tee
from pathlib import Path
from typing import TypeVar

from treadle.data.store.prompts import Prompt
from treadle.errors import InputError
from treadle.evaluation.against_reference import RULES_VERSION
from treadle.evaluation.predictions.rows import Sample
from treadle.evaluation.task_metrics import Answered, EpisodeReward, Judged, Metric, MetricScorer, MetricScores
from treadle.files import seed_for
from treadle.inference.engine.requests import GREEDY_BELOW
from treadle.inference.episodes.player import Start
from treadle.inference.reward_model import RewardModel
from treadle.inference.sampler import Reply, Sampler, Sampling
from treadle.user_code import code_digest

MOST_SAMPLES = 4096  # for one row

T = TypeVar("T")


def temperature_for(samples: int, temperature: float | None) -> float:
    """Check the number of samples, and return the temperature: by default 0 for one sample, and 1 for several."""
    if not isinstance(samples, int) or not 1 <= samples <= MOST_SAMPLES:
        raise InputError(f"--samples must be a whole number from 1 to {MOST_SAMPLES:,}, not {samples!r}.")
    if temperature is None:
        return float(samples > 1)
    if samples > 1 and 0 <= temperature <= GREEDY_BELOW:
        raise InputError("At --temperature 0, all of a row's samples would be the same. Leave it out, or raise it.")
    return temperature


def definition_of(metric: Metric, cache: Path) -> tuple[str, str | int]:
    """Return a metric's name, with a value that changes when its code, rubric or weights or the built-in rules do."""
    if isinstance(metric.function, RewardModel):
        return metric.name, metric.function.files.fingerprint(cache)
    if isinstance(metric, EpisodeReward):
        return metric.name, metric.function
    if metric.is_judge:
        return metric.name, metric.function.definition
    return metric.name, RULES_VERSION if metric.is_built_in else code_digest(metric.function)


def starts_of(prompts: Iterable[Prompt], numbers: Iterable[int], samples: int, seed: int) -> Iterator[Start]:
    """Yield each prompt once for each sample, with its seed. `numbers` are the rows' places in their data.

    A row's first replies are the same however many more are drawn.
    """
    for prompt, row in zip(prompts, numbers, strict=False):
        for each in range(samples):
            yield Start(prompt, seed_for(seed, row, each) if each else seed_for(seed, row))


def answered(sampler: Sampler, starts: Iterable[Start], sampling: Sampling) -> Iterator[Answered]:
    """Yield the prompt of each start with a single reply to it, in order."""
    for_prompts, for_seeds = tee(starts)
    replies = sampler.answer((each.prompt for each in for_prompts), (each.seed for each in for_seeds), sampling)
    return ((prompt, reply) for reply, prompt in replies)


def by_row(results: Iterable[T], samples: int) -> Iterator[list[T]]:
    """Yield the results for each row's samples together."""
    rest = iter(results)
    while of_row := list(islice(rest, samples)):
        yield of_row


def sum_up_rows(
    scorer: MetricScorer, judged: Iterable[Judged], samples: int, keep: Callable[[Prompt, list[Sample]], None]
) -> MetricScores:
    """Return the record of all scores, and call `keep` with each row as soon as all of its samples have theirs."""
    of_row: list[Sample] = []

    def collect(prompt: Prompt, reply: Reply, scores: dict) -> None:
        of_row.append(Sample(reply, scores))
        if len(of_row) == samples:
            keep(prompt, of_row.copy())
            of_row.clear()

    return scorer.summed(judged, collect)
