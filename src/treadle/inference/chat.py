"""`treadle generate` and `treadle chat`, which stream a saved model's replies to one prompt or in a conversation."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from PIL.Image import Image

from treadle.data.chat.episode import message_text
from treadle.data.chat.messages import as_message
from treadle.data.chat.replies import ParsedReply
from treadle.data.formats import shapes
from treadle.data.formats.turns import Turn
from treadle.data.store.encoding import Tokenised
from treadle.errors import InputError
from treadle.inference.constraints import check_tokenizer
from treadle.inference.generation import Generator, fresh_seed
from treadle.inference.reply_shape import Schema, shape_of
from treadle.inference.sampler import Request, Sampling
from treadle.inference.saved import RUNNING_KEYS, Location, Saved, command_settings
from treadle.metrics import logs
from treadle.recipe.parsing import Overrides

log = logging.getLogger(__name__)

USUAL_TOP_K = 50  # transformers' default, for a model whose generation_config.json sets no top_k
Pictures = Sequence[Location | Image] | Location | Image


def generate(
    model: Location,
    prompt: str,
    *,
    max_tokens: int = 256,
    temperature: float = 0.8,
    raw: bool = False,
    seed: int | None = None,
    overrides: Overrides | None = None,
    top_p: float | None = None,
    schema: Schema | None = None,
    choices: str | Sequence[str] | None = None,
    images: Pictures = (),
) -> str:
    """Load a model and return its reply to `prompt`. A `temperature` of 0 means greedy decoding.

    With `raw`, or if the model was trained on plain text, the result is a continuation of the prompt instead.
    `schema`, a JSON Schema or its file, or else `choices` holds the reply to a shape. `images` go before the prompt.
    """
    return Chat(
        model,
        max_tokens=max_tokens,
        temperature=temperature,
        raw=raw,
        seed=seed,
        overrides=overrides,
        top_p=top_p,
        schema=schema,
        choices=choices,
    ).say(prompt, images=images)


class Chat:
    """A conversation with a saved model. A model that was trained on plain text continues each message instead.

    `schema`, a JSON Schema or its file, or else `choices` holds every reply to a shape.
    """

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
        top_p: float | None = None,
        schema: Schema | None = None,
        choices: str | Sequence[str] | None = None,
    ) -> None:
        shape = shape_of(schema, choices)
        self._sampling = Sampling(max_tokens, temperature, 1.0 if top_p is None else top_p, shape=shape)
        with logs.console():
            self._sampling.warn_of_unused_settings()
            settings = command_settings(overrides, "generate` or `chat", *RUNNING_KEYS, "data.fetch_images")
            self.generator = Generator(Saved.find(model, settings), settings, raw)
        if (system or settings.data.system or settings.tokenizer.template_args) and not self.generator.is_chat:
            raise InputError("A system prompt or the template's arguments need a model that chats, and no --raw.")
        check_tokenizer(self.generator.saved.chat_format, shape)
        self._system = [{"role": "system", "content": system}] if system else []
        self._top_p = top_p
        self._seeds = None if seed is None else torch.Generator().manual_seed(seed % 2**64)
        self.turns: list[dict[str, Any]] = []
        self.ended = True  # whether the last reply came to its end, and was not cut off

    def say(self, text: str, show: Callable[[str], None] = lambda text: None, images: Pictures = ()) -> str:
        """Send a user's message and return the reply. `show` is called with each piece of it as it is generated.

        Of a reply that is held to a shape, only the answer is returned, though `show` gets any reasoning too.
        `images` are files, data URLs or Pillow images, which go before the text.
        """
        with logs.console():
            generator = self.generator
            turns = [*self.turns, self.message(text, images)]
            if any(each.encode(errors="replace").decode() != each for each in map(message_text, self._system + turns)):
                raise InputError("The prompt is not UTF-8 text. Check the terminal's encoding.")
            context = generator.context or math.inf
            room = context - min(self._sampling.max_tokens, context / 2)
            while len(turns) > 1 and len(generator.encode(self._system + turns, fits=False)) > room:
                turns = turns[2:]
            if forgotten := len(self.turns) + 1 - len(turns):
                log.warning("The %d oldest turns no longer fit in the model's context, and are forgotten.", forgotten)
            reply = self._stream(generator.tokenised(self._system + turns if generator.is_chat else text), show)
            said = as_message(Turn("assistant", reply.content, reply.reasoning, reply.calls))
            self.turns = [*turns, said] if generator.is_chat else []
            return reply.content if self._sampling.shape else reply.text

    def message(self, text: str, images: Pictures = ()) -> dict[str, Any]:
        """Return a user's message with its pictures. Raise InputError if one of them can't be used."""
        listed = list(images) if isinstance(images, list | tuple) else [images]
        if not listed:
            return {"role": "user", "content": text}
        if not self.generator.is_chat:
            raise InputError("--image needs a model that chats, and no --raw.")
        chat = shapes.Chat("--image", [Turn("user", text)], [], listed_pictures=tuple(listed))
        (turn,) = self.generator.prompter.pictures.opened(chat).turns
        # A file may be overwritten or deleted while the chat goes on, so the message holds its contents.
        return as_message(replace(turn, pictures=tuple(each.embedded() for each in turn.pictures)))

    def _stream(self, tokenised: Tokenised, show: Callable[[str], None]) -> ParsedReply:
        """Generate a reply to the prompt, and pass its text to `show` piece by piece.

        Whenever the model's context is full, generation goes on from the more recent half of it.
        """
        sampler, shown, (prompt, pictures) = self.generator.sampler, "", tokenised
        chat_format, is_chat = self.generator.saved.chat_format, self.generator.is_chat
        model_defaults = sampler.served.wrapped.model.generation_config
        top_k = USUAL_TOP_K if model_defaults.top_k is None else max(0, model_defaults.top_k)
        sampling = replace(self._sampling, top_p=self._top_p or model_defaults.top_p or 1.0, top_k=top_k)
        ids: list[int] = []
        # One constraint serves the whole reply, however often the context is cut.
        shaped = sampler.constraints.for_reply(sampling.shape, prompt) if sampling.shape else None

        def advance(text: str) -> None:
            nonlocal shown
            if len(text) > len(shown):
                show(text[len(shown) :])
                shown = text

        def watch(token: int) -> None:
            if token not in sampler.stop_ids:
                ids.append(token)
                if shaped:
                    text = shaped.so_far(ids)
                else:
                    text = chat_format.reader(is_chat).so_far(chat_format.decode_reply(prompt, ids))
                advance(text.rstrip("\ufffd"))  # The next token may complete a multi-byte character.

        window, ended = prompt, False
        while not ended and (room := sampling.max_tokens - len(ids)):
            request = Request(
                window, 0 if sampling.is_greedy else fresh_seed(self._seeds), constraint=shaped, pictures=pictures
            )
            (reply,) = sampler.sample([request], replace(sampling, max_tokens=room), watch)
            window, ended = (prompt + ids)[-((sampler.engine.context or 2) // 2) :], reply.ended
            if pictures:  # Half of the context might hold only half of a picture.
                break
        advance((parsed := shaped.parse(ids) if shaped else chat_format.parse(prompt, ids, is_chat)).text)
        self.ended = ended
        if shaped and not ended:
            log.warning("The reply was cut off at --max-tokens %d, and may not have its shape.", sampling.max_tokens)
        elif not ended:
            log.info("\nStopped at --max-tokens %d.", sampling.max_tokens)
        return parsed
