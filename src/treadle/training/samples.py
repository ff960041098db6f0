"""The sample replies that the trained model writes for the run's report."""

import math

import numpy as np

from treadle.files import seed_for
from treadle.inference.chat import USUAL_TOP_K
from treadle.inference.sampler import Request, Sampling
from treadle.methods.context.job import Job
from treadle.methods.context.run_context import RunContext
from treadle.types import IGNORE

PROMPT_TOKENS = 12
TEMPERATURE = 0.7


def make_samples(run: RunContext) -> list[dict[str, str]]:
    """Return each sample's prompt and text. Every rank generates all of them, so that a failure happens on all."""
    job, settings = run.job, run.recipe.log
    if isinstance(settings.samples, list):
        prompts = [job.prompter.of_text(text, "log.samples") for text in settings.samples]
    else:
        prompts = _prompts(job, settings.samples)
    requests = [Request(ids, seed_for(job.recipe.seed, number)) for number, ids in enumerate(prompts)]
    replies = run.sampler.sample(requests, Sampling(settings.sample_tokens, TEMPERATURE, top_k=USUAL_TOP_K))
    return [
        {"prompt": job.tokenizer.decode(ids), "text": each.text} for each, ids in zip(replies, prompts, strict=True)
    ]


def _prompts(job: Job, count: int) -> list[list[int]]:
    """Return up to `count` prompts: an example's own prompt, or the first tokens of a text.

    They come from the validation rows, or from the training rows if there are none.
    """
    sources = [*job.corpus.held_out("valid", pack=False).values()] or job.dataset.sources
    prompts = []
    for number in range(min(count, sum(map(len, sources)))):
        source = sources[number % len(sources)]
        row = source.row(number // len(sources) * max(1, len(source) // math.ceil(count / len(sources))))
        first_target = len(row.labels) if job.traits.sampling else int(np.argmax(row.labels != IGNORE))
        prompts.append(
            row.input_ids[: first_target + 1 if first_target else min(PROMPT_TOKENS, job.models.seq_len // 2)].tolist()
        )
    return prompts
