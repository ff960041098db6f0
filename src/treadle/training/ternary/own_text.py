"""The text that a float model writes for its own ternary run, so that the result keeps what the data does not cover.

The text is a series of numbered samples. Each has its own seed, and they are generated in groups that do not depend on
the number of ranks. Groups are cached, so neither a killed run nor another run from the same model repeats one. The
run also keeps the text in its folder, so it resumes on the same text on any machine.
"""

import gc
import logging
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain
from pathlib import Path

import numpy as np
import torch

from treadle import hardware
from treadle.checkpoint.own_text import OwnText
from treadle.checkpoint.run_folder import RunFolder
from treadle.checkpoint.shards import Checkpoint
from treadle.data.formats.shapes import Chat
from treadle.data.formats.turns import Turn
from treadle.data.store.encoding import cache_of
from treadle.distributed.ranks import Ranks
from treadle.errors import InputError
from treadle.files import build_once, digest, seed_for
from treadle.inference.generation import Generator
from treadle.inference.sampler import Reply, Request, Sampling
from treadle.inference.saved import Saved, command_settings
from treadle.methods.context.job import OWN_SAMPLE_TOKENS, Job
from treadle.model.loading.adapter_files import permission_files
from treadle.planning.advice import OWN_TEXT_ADVICE
from treadle.planning.auto import Plan
from treadle.recipe import Recipe
from treadle.wording import ProgressTimer

log = logging.getLogger(__name__)

FORMAT_VERSION = 1  # Raise this if the cached files, or the way in which they are written, change.
TOKENS = "tokens.bin"
GROUP_SAMPLES, FEWEST_SAMPLES = 256, 4
QUESTION_SHARE = 0.25  # the most of a chat's tokens that its question may take
MARKER = "⟪question⟫"


def with_own_text(plan: Plan, checkpoint: Checkpoint | None, ranks: Ranks) -> Plan:
    """Return the plan with the text that `ternary.own_text` asks for. A resumed run adds to the text that it had."""
    if not (job := plan.job) or not job.own_tokens:
        return plan
    text = _text_before(checkpoint, plan, ranks) if checkpoint else OwnText.empty()
    return replace(plan, job=job.with_own_text(_extended(text, job.own_tokens, plan, ranks)))


def _text_before(checkpoint: Checkpoint, plan: Plan, ranks: Ranks) -> OwnText:
    """Return the text that a checkpoint was trained on.

    If its run's folder lacks that text, it is written again. Raise `InputError` if it then comes out differently.
    """
    if not (fingerprint := checkpoint.state.get("own_text")):  # An earlier treadle kept the text only in the cache.
        return OwnText.empty()
    folder = RunFolder(checkpoint.path.parent.parent)
    if (kept := OwnText.read(folder, ranks)).begins_with(fingerprint):
        return kept
    if (rewritten := _extended(OwnText.empty(), fingerprint["tokens"], plan, ranks)).begins_with(fingerprint):
        return rewritten
    raise InputError(
        f"Can't resume from {checkpoint.path}: the float model's own text is missing or damaged, and here that model "
        f"writes other text. Copy the run's {folder.own_text.name} to {folder.path}, or add --restart to begin again."
    )


def _extended(text: OwnText, wanted: int, plan: Plan, ranks: Ranks) -> OwnText:
    """Return the text with enough further samples to have `wanted` tokens. The ranks share the writing."""
    if (lacking := wanted - len(text.tokens)) <= 0:
        return text
    assert plan.job
    writer = ranks.together(partial(OwnTextWriter, plan.job, plan.recipe, ranks))
    kinds = "text and chats" if writer.chat_opening else "text"
    shown = lacking if text.samples else lacking - 1  # A text's first token is no row's target.
    log.info("The float model writes %s tokens of %s, unless the cache has them.", f"{shown:,}", kinds)
    groups, samples, progress = [text.tokens], text.samples, ProgressTimer()
    while (written := sum(map(len, groups))) < wanted:
        # Samples that end early leave the text short, so this may take a few rounds.
        numbers = range(samples, samples + max(FEWEST_SAMPLES, math.ceil((wanted - written) / writer.sample_tokens)))
        for start in range(0, len(numbers), GROUP_SAMPLES * ranks.world_size):
            groups += ranks.each(partial(writer.group, numbers[start + GROUP_SAMPLES * ranks.rank :][:GROUP_SAMPLES]))
            if progress.is_due():
                log.info("It has written %s.", f"{min(shown, sum(map(len, groups[1:]))):,}")
        samples = numbers.stop
    del writer
    gc.collect()
    torch.cuda.empty_cache()
    return OwnText(np.concatenate(groups), samples)


class OwnTextWriter:
    """Samples from the float model at temperature 1. Its weights are loaded only if the cache lacks a group.

    Half of the texts begin as a document does, and half with a random token, which reaches rarer kinds of text. If the
    model chats, every other sample is a chat, in which it writes both the question and the reply.
    """

    def __init__(self, job: Job, recipe: Recipe, ranks: Ranks) -> None:
        model, train = recipe.model, recipe.train
        keys = {"model.config": model.config, "model.trust_remote_code": model.trust_remote_code}
        keys |= {"train.device": train.device, "train.precision": train.precision}
        keys |= {
            f"tokenizer.{name}": getattr(recipe.tokenizer, name) for name in ("path", "chat_template", "template_args")
        }
        keys |= {"data.system": job.corpus.chat_format.settings.system}
        settings = command_settings(keys, "ternarize", "train")
        self._generator = Generator(Saved.find(str(model.path), settings), settings, ranks=ranks)
        self._seed, self._cache, self._files = recipe.seed, cache_of(recipe.data), permission_files(str(model.path))
        self.sample_tokens = min(OWN_SAMPLE_TOKENS, self._generator.context or OWN_SAMPLE_TOKENS)
        tokenizer = self._generator.saved.tokenizer
        self._start = next((each for each in (tokenizer.bos_token_id, tokenizer.eos_token_id) if each is not None), 0)
        self._vocabulary = min(len(tokenizer), self._generator.saved.vocab_size)
        chat = self.chat_opening and self._generator.prompter.of_chat(_chat(MARKER))
        inputs = job.fingerprints["model.path"], model.config, self._start, self._vocabulary, chat
        self._key = digest(FORMAT_VERSION, inputs, self._seed, train.precision)

    @cached_property
    def chat_opening(self) -> list[int]:
        """The tokens after which a user's first message begins, or none if the model can't write chats."""
        if not self._generator.is_chat:
            return []
        opening, found, _ = self._generator.saved.chat_format.prompt(_chat(MARKER)).partition(MARKER)
        if not found:
            return []
        return self._generator.saved.tokenizer.encode(opening, add_special_tokens=False) or [self._start]

    def group(self, numbers: range) -> np.ndarray:
        """Return the samples with these numbers, end to end."""
        if not numbers:
            return np.zeros(0, "<i4")

        def write(folder: Path) -> None:
            chats = [number for number in numbers if self.chat_opening and number % 2]
            texts = [number for number in numbers if number not in chats]
            with hardware.explaining_out_of_memory(lambda: OWN_TEXT_ADVICE):
                samples = dict(zip(texts + chats, [*self._texts(texts), *self._chats(chats)], strict=True))
            np.fromiter(chain.from_iterable(map(samples.__getitem__, numbers)), "<i4").tofile(folder / TOKENS)

        folder = self._cache / "own-text" / digest(self._key, numbers.start, numbers.stop)
        return np.fromfile(build_once(folder, write, derived_from=self._files) / TOKENS, "<i4")

    def _texts(self, numbers: list[int]) -> list[list[int]]:
        prompts = [
            [self._start, seed_for(self._seed, "first token", number) % self._vocabulary][: 1 + number // 2 % 2]
            for number in numbers
        ]
        replies = self._replies(prompts, numbers, "text", self.sample_tokens - 1)
        return [(prompt + reply.ids)[: self.sample_tokens] for prompt, reply in zip(prompts, replies, strict=True)]

    def _chats(self, numbers: list[int]) -> list[list[int]]:
        generator, longest = self._generator, math.ceil(QUESTION_SHARE * self.sample_tokens)
        questions = self._replies([self.chat_opening] * len(numbers), numbers, "question", longest)
        asked = (_chat(generator.saved.chat_format.as_plain_text(each.text.strip()) or "Hello") for each in questions)
        prompts = list(map(generator.prompter.of_chat, asked))
        replies = self._replies(prompts, numbers, "reply", self.sample_tokens - longest)
        return [prompt + reply.ids for prompt, reply in zip(prompts, replies, strict=True)]

    def _replies(self, prompts: list[list[int]], numbers: list[int], kind: str, max_tokens: int) -> Iterator[Reply]:
        requests = map(Request, prompts, (seed_for(self._seed, kind, number) for number in numbers))
        return self._generator.sampler.sample(requests, Sampling(max_tokens, temperature=1))


def _chat(question: str) -> Chat:
    return Chat("The float model's own chat", [Turn("user", question, is_context=True)], [])
