"""`treadle.load`, which loads a saved model so that it can generate replies to prompts."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch

from treadle import hardware
from treadle.data.chat.picture_tokens import pictures_of
from treadle.data.formats.shapes import Chat
from treadle.data.formats.turns import read_tools, read_turns
from treadle.data.formats.unread import Unread
from treadle.data.pictures.reader import PictureReader
from treadle.data.store.encoding import Tokenised
from treadle.data.store.prompts import Prompter
from treadle.distributed import joining
from treadle.distributed.process import restoring_process
from treadle.distributed.ranks import Ranks
from treadle.errors import InputError
from treadle.files import seed_for
from treadle.inference.constraints import check_tokenizer
from treadle.inference.engine import Engine
from treadle.inference.reply_shape import Schema, shape_of
from treadle.inference.sampler import Request, Sampler, Sampling, stop_strings
from treadle.inference.saved import RUNNING_KEYS, Location, Saved, command_settings
from treadle.inference.served import Served
from treadle.metrics import logs
from treadle.model import device_check
from treadle.model.assembly import add_vision, takes_packed, with_loss
from treadle.model.decoding.cache_check import takes_cache
from treadle.model.loading.adapter_files import adapter_base
from treadle.model.loading.config import context_length
from treadle.recipe import Recipe
from treadle.recipe.parsing import Overrides

log = logging.getLogger(__name__)

PICTURE_KEYS = ("data.image_root", "data.fetch_images")
SAMPLING_KEYS = (*RUNNING_KEYS, *PICTURE_KEYS, "data.ignore_fields", "train.micro_batch", "eval.micro_batch")

Messages = Sequence[Mapping[str, Any]]


def load(model: Location, overrides: Overrides | None = None, *, raw: bool = False) -> "Generator":
    """Load a model for generation from a run, a checkpoint, a model or adapter folder, or a Hub id.

    With `raw`, the model continues each text as it is, instead of answering it as a chat message.
    """
    with logs.console():
        settings = command_settings(overrides, "load", *SAMPLING_KEYS)
        (generator := Generator(Saved.find(model, settings), settings, raw)).load()
    return generator


class Generator:
    """A saved model that generates replies to prompts.

    The weights are loaded only when they are first needed, so that bad input is refused without waiting for them.
    """

    def __init__(
        self, saved: Saved, settings: Recipe, raw: bool = False, seq_len: int = 1, ranks: Ranks | None = None
    ) -> None:
        """Choose the device and the prompt format, without loading the weights.

        If the model will also be used to measure a loss, `seq_len` is the length of the longest example.
        """
        self.saved, self._settings, self.seq_len, self._ranks = saved, settings, seq_len, ranks or Ranks()
        self.is_chat = saved.is_chat and not raw
        self.context = context_length(saved.config)
        pictures = PictureReader(saved.chat_format.processor, settings.data)
        self.prompter = Prompter(
            saved.chat_format, saved.vocab_size, self.is_chat, settings.data.ignore_fields, pictures=pictures
        )
        local_rank = joining.local_rank() if ranks else 0
        train = settings.train
        self.micro_batch = settings.eval.micro_batch or (None if train.micro_batch == "auto" else train.micro_batch)
        self.device, self.dtype = hardware.device_and_dtype(train.device, train.precision, saved.config, local_rank)
        self.in_int8, self._raw = train.int8, raw
        if train.cuda_graphs is True and self.device.type != "cuda":
            raise InputError("train.cuda_graphs needs a CUDA GPU. Leave it out.")

    def for_other_weights(self, folder: Location) -> "Generator":
        """Return a generator with these settings for a whole model, or for an adapter on this one's base."""
        base = (self.saved.base or self.saved.path) if adapter_base(str(folder)) else None
        return Generator(Saved.find(folder, self._settings.replace({"model.path": base})), self._settings, self._raw)

    def generate(
        self,
        prompts: Sequence[str | Messages],
        *,
        max_tokens: int = 256,
        temperature: float = 0.0,
        top_p: float | None = None,
        top_k: int | None = None,
        stop: str | Sequence[str] | None = None,
        seed: int | None = None,
        tools: Sequence[Mapping[str, Any]] = (),
        schema: Schema | None = None,
        choices: str | Sequence[str] | None = None,
    ) -> list[str]:
        """Return a reply to each prompt, which is a text or a list of chat messages.

        A `temperature` of 0 means greedy decoding. To get several samples for one prompt, repeat it in the list.
        `schema`, a JSON Schema or its file, or else `choices` holds each reply to a shape. Any reasoning before such an
        answer is left out.
        """
        prompts = prompts if isinstance(prompts, str | Mapping) else list(prompts)
        if not isinstance(prompts, list) or any(isinstance(each, Mapping) for each in prompts):
            raise InputError("generate takes a list of texts or of chats. Put a single one in a list.")
        shape, top_p = shape_of(schema, choices), 1.0 if top_p is None else top_p
        sampling = Sampling(max_tokens, temperature, top_p, top_k or 0, stop_strings(stop), shape)
        check_tokenizer(self.saved.chat_format, shape)
        seed = fresh_seed() if seed is None and not sampling.is_greedy else seed
        with logs.console():
            sampling.warn_of_unused_settings()
            tokenised = (
                self.tokenised(prompt, f"Prompt {number}", tools=tools) for number, prompt in enumerate(prompts)
            )
            requests = [
                Request(ids, seed_for(seed, at), pictures=pictures) for at, (ids, pictures) in enumerate(tokenised)
            ]
            replies = list(self.sampler.sample(requests, sampling))
            if cut := [number for number, reply in enumerate(replies) if not reply.ended]:
                log.info("%d of %d replies were cut short by max_tokens or the context.", len(cut), len(replies))
            if cut and shape:
                log.warning("The replies to these prompts are unfinished, and may not have their shape: %.200s", cut)
        return [reply.content if shape else reply.text for reply in replies]

    def encode(
        self,
        prompt: str | Messages,
        place: str = "The prompt",
        fits: bool = True,
        tools: Sequence[Mapping[str, Any]] = (),
    ) -> list[int]:
        """Return the token ids of a prompt, which is a text or a list of chat messages.

        `place` names the prompt in error messages. With `fits`, a prompt that leaves no room for a reply in the model's
        context raises InputError.
        """
        return self.tokenised(prompt, place, fits, tools).ids

    def tokenised(
        self,
        prompt: str | Messages,
        place: str = "The prompt",
        fits: bool = True,
        tools: Sequence[Mapping[str, Any]] = (),
    ) -> Tokenised:
        """Return the token ids of a prompt as `encode` does, and the pictures that its messages hold."""
        prompt = [{"role": "user", "content": prompt}] if tools and isinstance(prompt, str) else prompt
        if isinstance(prompt, str):
            ids, pictures = Tokenised(self.prompter.of_text(prompt, place))
        elif isinstance(prompt, list | tuple):
            turns = [replace(turn, is_context=True) for turn in read_turns(list(prompt), place, Unread())]
            chat = self.prompter.pictures.opened(Chat(place, turns, read_tools(list(tools), place)))
            ids, pictures = self.prompter.of_chat(chat), pictures_of(chat.turns)
        else:
            raise InputError(f"{place} is {prompt!r:.40}. Give a text, or a list of turns with role and content.")
        if fits and self.context and len(ids) >= self.context:
            raise InputError(f"{place} has {len(ids)} tokens, and the model's context is {self.context}. Shorten it.")
        return Tokenised(ids, pictures)

    def load(self) -> Sampler:
        """Load the weights now, if that has not happened yet, and return the sampler."""
        return self.sampler

    @cached_property
    def served(self) -> Served:
        """The model on its device, ready for forward passes. The first access loads the weights."""
        with restoring_process():  # Loading draws random numbers, so the caller's random state is restored.
            return self.served_from(self.saved.load(self.device, self.dtype, self.in_int8))

    def served_from(self, model: Any) -> Served:
        """Wrap this model's loaded weights for generation, on the fast path if that passes its self-checks."""
        saved, device = self.saved, self.device
        with restoring_process():
            head_is_adapted = hasattr(model.get_output_embeddings(), "lora_A")
            is_packed = takes_packed(saved.config, self.seq_len, saved.trust_remote_code, head_is_adapted)
            precision = next(name for name, each in hardware.DTYPES.items() if each == self.dtype)
            in_float = {"model.load_in_4bit": False, "train.int8": False, "lora": None}
            resolved = self._settings.replace({"train.precision": precision} | in_float)
            if is_packed and (reason := device_check.unsupported_reason(saved.config, resolved, device, True, True)):
                log.warning("The fast path is turned off: in the self-check on %s, %s.", device.type, reason)
                is_packed = False
            wrapped = with_loss(model, is_packed, device, self.dtype)
        if processor := saved.chat_format.processor:
            add_vision(wrapped, processor, saved.config, saved.trust_remote_code)
        records_graphs = device.type == "cuda" and self._settings.train.cuda_graphs is not False
        return Served(wrapped.eval(), device, self._ranks, records_graphs=records_graphs)

    @cached_property
    def engine(self) -> Engine:
        """The engine that takes requests as token ids. The first access loads the weights."""
        return self.engine_from(self.served)

    def engine_from(self, served: Served, adapters: Mapping[str, Served] | None = None, spare_bytes: int = 0) -> Engine:
        """Return an engine for the result of `served_from`, with the KV cache if that passes its self-check."""
        saved = self.saved
        cached = served.wrapped.packed and takes_cache(saved.config, saved.trust_remote_code, self.device, self.dtype)
        return Engine(served, cached, self.micro_batch, adapters, spare_bytes)

    @cached_property
    def sampler(self) -> Sampler:
        return Sampler(self.engine, self.prompter)


def fresh_seed(source: torch.Generator | None = None) -> int:
    """Draw a seed from `source`, or else from torch's global generator, so that `torch.manual_seed` decides it."""
    return int(torch.randint(1 << 62, (), generator=source))
