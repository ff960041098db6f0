"""The sample replies that the trained model writes for the run's report."""

import math
from itertools import accumulate
from typing import Any

import numpy as np

from treadle.data.store.encoding import Tokenised
from treadle.files import seed_for
from treadle.inference.chat import USUAL_TOP_K
from treadle.inference.sampler import Request, Sampling
from treadle.methods.context.job import Job
from treadle.methods.context.run_context import RunContext
from treadle.pictures.decoding import Picture
from treadle.types import IGNORE, Row

PROMPT_TOKENS = 12
TEMPERATURE = 0.7


def make_samples(run: RunContext) -> list[dict[str, Any]]:
    """Return each sample's prompt and text. Every rank generates all of them, so that a failure happens on all."""
    job, settings = run.job, run.recipe.log
    if isinstance(settings.samples, list):
        prompts = [Tokenised(job.prompter.of_text(text, "log.samples")) for text in settings.samples]
    else:
        prompts = _prompts(job, settings.samples)
    requests = [
        Request(ids, seed_for(job.recipe.seed, number), pictures=pictures)
        for number, (ids, pictures) in enumerate(prompts)
    ]
    replies = run.sampler.sample(requests, Sampling(settings.sample_tokens, TEMPERATURE, top_k=USUAL_TOP_K))
    return [
        {"prompt": job.corpus.chat_format.shown(ids, pictures), "text": each.text}
        | ({"pictures": pictures} if pictures else {})
        for each, (ids, pictures) in zip(replies, prompts, strict=True)
    ]


def _prompts(job: Job, count: int) -> list[Tokenised]:
    """Return up to `count` prompts: an example's own prompt, or the first tokens of a text.

    They come from the validation rows, or from the training rows if there are none.
    """
    sources = [*job.corpus.held_out("valid", pack=False).values()] or job.dataset.sources
    prompts = []
    for number in range(min(count, sum(map(len, sources)))):
        source = sources[number % len(sources)]
        row = source.row(number // len(sources) * max(1, len(source) // math.ceil(count / len(sources))))
        first_target = len(row.labels) if job.traits.sampling else int(np.argmax(row.labels != IGNORE))
        length = first_target + 1 if first_target else min(PROMPT_TOKENS, job.models.seq_len // 2)
        prompts.append(_start_of(row, length, job))
    return prompts


def _start_of(row: Row, length: int, job: Job) -> Tokenised:
    """Return the first tokens of a row's first example, with their pictures. A picture that they begin is completed."""
    if not row.pictures or not job.models.processor:
        return Tokenised(row.input_ids[:length].tolist())
    places, pictures = np.flatnonzero(row.input_ids == job.models.processor.image_id), list[Picture]()
    for picture, end in zip(row.pictures[0], accumulate(each.tokens for each in row.pictures[0]), strict=True):
        if places[end - picture.tokens] < length:
            pictures, length = [*pictures, picture], max(length, places[end - 1] + 1)
    return Tokenised(row.input_ids[:length].tolist(), tuple(pictures))
