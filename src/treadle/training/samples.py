"""Sample generations of a finished model, for its report."""

import logging
import math
from pathlib import Path

import numpy as np
import torch

from treadle import hardware
from treadle.checkpoint.run_folder import RunFolder
from treadle.inference.generation import Generator
from treadle.inference.saved import Saved
from treadle.planning.job import Job
from treadle.recipe import Recipe
from treadle.types import IGNORE

log = logging.getLogger(__name__)

PROMPT_TOKENS = 12
TEMPERATURE = 0.7
DEVICE_HEADROOM = 1.25  # over the weights, for the KV cache and activations


def make_samples(job: Job, recipe: Recipe, parameters: int) -> list[dict[str, str]]:
    """Generate from `final/`, opened as any user would open it."""
    if not _has_room(recipe, parameters):
        log.info("The report has no samples, as the model is too large to load beside the run.")
        return []
    settings = Recipe().replace(
        {"model.trust_remote_code": recipe.model.trust_remote_code, "train.device": recipe.train.device}
    )
    generator = Generator(Saved.find(RunFolder(Path(recipe.output)).final, settings), settings)
    if isinstance(wanted := recipe.log.samples, list):
        prompts = [generator.encode([{"role": "user", "content": text}]) for text in wanted]
    else:
        prompts = _prompts(job, wanted)
    samples = []
    torch.manual_seed(recipe.seed)
    for ids in prompts:
        text, _ = generator.generate(ids, recipe.log.sample_tokens, TEMPERATURE)
        samples.append({"prompt": job.tokenizer.decode(ids), "text": text})
    return samples


def _has_room(recipe: Recipe, parameters: int) -> bool:
    """Whether a second copy of the model fits: it is loaded and merged on the host in fp32, then cast and moved."""
    device = hardware.choose_device(recipe.train.device)
    weight_bytes = 2 if device.type == "cuda" else 4
    if recipe.ternary:
        weight_bytes += 4 + 1  # the latent weights and their signs
    fits_device = DEVICE_HEADROOM * weight_bytes * parameters <= hardware.available_memory(device)
    return fits_device and 3 * 4 * parameters <= hardware.available_host_memory()


def _prompts(job: Job, count: int) -> list[list[int]]:
    """Prompts from held-out rows, if there are any: an example's own, or the first words of a text."""
    sources = [*job.corpus.held_out("valid", pack=False).values()] or job.dataset.sources
    prompts = []
    for number in range(min(count, sum(map(len, sources)))):
        source = sources[number % len(sources)]
        row = source.row(number // len(sources) * max(1, len(source) // math.ceil(count / len(sources))))
        first_target = int(np.argmax(row.labels != IGNORE))
        prompts.append(
            row.input_ids[: first_target + 1 if first_target else min(PROMPT_TOKENS, job.models.seq_len // 2)].tolist()
        )
    return prompts
