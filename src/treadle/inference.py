"""Scoring a trained model, sampling it and talking to it."""

import logging
import math
import os
from collections.abc import Callable
from typing import Any

import torch

from treadle import hardware
from treadle.data.batches import Batcher
from treadle.data.corpus import Corpus
from treadle.data.sources import locate
from treadle.data.tokenizer import token_bytes
from treadle.errors import InputError, TreadleError
from treadle.evaluation import Score, score
from treadle.inputs import row_length
from treadle.metrics import logs
from treadle.model import device_check
from treadle.model.assembly import make_scorer, takes_packed
from treadle.model.scorer import NextToken
from treadle.ranks import Ranks
from treadle.recipe.parsing import Overrides
from treadle.saved import Saved, command_settings
from treadle.speaking import Speaker

log = logging.getLogger(__name__)

RUNNING_KEYS = ("train.device", "train.precision")
SCORING_KEYS = (
    "data.seq_len",
    "data.loss_on",
    "data.cache",
    "data.pack",
    "data.reset_position_ids",
    "data.reset_attention_mask",
    "data.eod_mask_loss",
    "train.micro_batch",
)
ROWS_AT_ONCE = 256
TOKENS_IN_A_PASS = {"cpu": 2048, "mps": 4096, "cuda": 8192}

Location = str | os.PathLike[str]


def evaluate(model: Location, data: Location | dict[str, Any], overrides: Overrides | None = None) -> Score:
    """Score a model on the whole of a source. `model` is a run, checkpoint, model or adapter folder, or a hub id."""
    with logs.console():
        recipe = command_settings(overrides, "eval", *RUNNING_KEYS, *SCORING_KEYS).replace({"data.valid": data})
        locate(recipe.data.valid, "valid")
        saved = Saved.find(model, recipe)
        if not recipe.data.seq_len and saved.notes.seq_len:
            recipe = recipe.replace({"data.seq_len": saved.notes.seq_len})
        seq_len = row_length(recipe, saved.config)
        corpus = Corpus(recipe.data, saved.tokenizer, seq_len, saved.vocab_size)
        corpus.report()
        sources = corpus.held_out("valid", pack=True)

        device, dtype = hardware.device_and_dtype(recipe.train.device, recipe.train.precision, saved.config)
        hardware.tune_allocator(device)
        is_packed = takes_packed(saved.config, seq_len, saved.trust_remote_code)
        precision = next(name for name, each in hardware.DTYPES.items() if each == dtype)
        if reason := device_check.objection(
            saved.config, recipe.replace({"train.precision": precision}), device, is_packed, ragged=True
        ):
            log.warning("The fast path is turned off: in the self-check on %s, %s.", device.type, reason)
            is_packed = False
        scorer = make_scorer(saved.load(device, dtype), is_packed, device, dtype)
        micro_rows = None if recipe.train.micro_batch == "auto" else recipe.train.micro_batch
        batcher = Batcher(ROWS_AT_ONCE, micro_rows, TOKENS_IN_A_PASS[device.type], Ranks())
        batches = {name: batcher.first_rows(rows, len(rows)) for name, rows in sources.items()}
        result = score(scorer, NextToken(saved.config), batches, token_bytes(saved.tokenizer), device, Ranks())
        if not math.isfinite(result.loss):
            raise TreadleError(f"The loss of {saved.path} is {result.loss}. If it is sound, try train.precision=fp32.")
        return result


def generate(
    model: Location,
    prompt: str,
    *,
    max_tokens: int = 256,
    temperature: float = 0.8,
    raw: bool = False,
    seed: int | None = None,
    overrides: Overrides | None = None,
) -> str:
    """The reply to `prompt`, or what follows it if `raw` or the model was trained on plain text. 0 is greedy."""
    return Chat(model, max_tokens=max_tokens, temperature=temperature, raw=raw, seed=seed, overrides=overrides).say(
        prompt
    )


class Chat:
    """A conversation. A model that was trained on plain text continues each message instead."""

    def __init__(
        self,
        model: Location,
        *,
        system: str | None = None,
        max_tokens: int = 512,
        temperature: float = 0.8,
        raw: bool = False,
        seed: int | None = None,
        overrides: Overrides | None = None,
    ) -> None:
        if max_tokens < 1 or not temperature >= 0:
            raise InputError("--max-tokens must be at least 1, and --temperature at least 0.")
        with logs.console():
            settings = command_settings(overrides, "generate` or `chat", *RUNNING_KEYS)
            self.speaker = Speaker(Saved.find(model, settings), settings, raw)
        if system and not self.speaker.is_chat:
            raise InputError("--system needs a model that chats, and no --raw.")
        self._system = [{"role": "system", "content": system}] if system else []
        self._max_tokens, self._temperature, self._seed = max_tokens, temperature, seed
        self.turns: list[dict[str, str]] = []

    def say(self, text: str, show: Callable[[str], None] = lambda text: None) -> str:
        """The reply, which `show` gets piece by piece as it is written."""
        with logs.console():
            turns = [*self.turns, {"role": "user", "content": text}]
            context = self.speaker.context or math.inf
            room = context - min(self._max_tokens, context / 2)
            while len(ids := self.speaker.encode(self._system + turns)) > room and len(turns) > 1:
                turns = turns[2:]
            if forgotten := len(self.turns) + 1 - len(turns):
                log.warning("The %d oldest turns no longer fit in the model's context, and are forgotten.", forgotten)
            if self._seed is not None:
                self.speaker.load()  # which draws numbers of its own
                torch.manual_seed(self._seed % 2**64)
                self._seed = None
            reply, is_whole = self.speaker.write(ids, self._max_tokens, self._temperature, show)
            if not is_whole:
                log.info("\nStopped at --max-tokens %d.", self._max_tokens)
            self.turns = [*turns, {"role": "assistant", "content": reply}] if self.speaker.is_chat else []
            return reply
