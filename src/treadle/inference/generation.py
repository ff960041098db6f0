"""Generating text with a saved model."""

import logging
from collections.abc import Callable
from typing import Any

import torch

from treadle import hardware
from treadle.errors import InputError, first_line
from treadle.inference.saved import Saved
from treadle.model.config import context_length
from treadle.recipe import Recipe

log = logging.getLogger(__name__)


class Generator:
    def __init__(self, saved: Saved, settings: Recipe, raw: bool = False) -> None:
        self._saved, self._tokenizer = saved, saved.tokenizer
        self.is_chat = bool(saved.tokenizer.chat_template) and saved.metadata.chat is not False and not raw
        self.context = context_length(saved.config)
        self.device, self._dtype = hardware.device_and_dtype(
            settings.train.device, settings.train.precision, saved.config
        )
        self._model: Any = None

    def encode(self, messages: list[dict[str, str]]) -> list[int]:
        """The prompt's token ids. A model that does not chat gets the last message as it is."""
        tokenizer, text = self._tokenizer, messages[-1]["content"]
        if any(message["content"].encode(errors="replace").decode() != message["content"] for message in messages):
            raise InputError("The prompt is not UTF-8 text. Check the terminal's encoding.")
        if self.is_chat:
            if self._saved.system and messages[0]["role"] != "system":
                messages = [{"role": "system", "content": self._saved.system}, *messages]
            try:
                text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
            except Exception as error:  # a template can raise anything
                raise InputError(f"The chat template failed: {first_line(error)} --raw does without it.") from None
        start = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
        ids = tokenizer.encode(text, add_special_tokens=not self.is_chat) or [start]
        if max(ids) >= self._saved.vocab_size:
            raise InputError(f"The prompt has token id {max(ids)}, beyond the embeddings. Check tokenizer.path.")
        return ids

    def load(self) -> None:
        self._model = self._model or self._saved.load(self.device, self._dtype)

    def generate(
        self, ids: list[int], max_tokens: int, temperature: float, show: Callable[[str], None] = lambda text: None
    ) -> tuple[str, bool]:
        """What follows `ids`, and whether it ended by itself. `show` gets it piece by piece.

        Past the model's context, the window slides on by half.
        """
        context = self.context or len(ids) + max_tokens
        if len(ids) >= context:
            raise InputError(f"The prompt has {len(ids)} tokens, and the model's context is {context}. Shorten it.")
        self.load()
        stops = self._model.generation_config.eos_token_id
        stream = _Stream(self._tokenizer, ids, stops if isinstance(stops, list) else [stops], show)
        sampling = {"do_sample": True, "temperature": temperature}
        options = sampling if temperature > 1e-5 else {"do_sample": False, "repetition_penalty": 1.0}
        window = ids
        while (room := min(max_tokens - len(stream.new), context - len(window))) and not stream.stopped:
            inputs = torch.tensor([window], device=self.device)
            with torch.autocast(self.device.type, self._dtype, self._dtype != torch.float32):
                mask = torch.ones_like(inputs)
                self._model.generate(
                    inputs,
                    attention_mask=mask,
                    max_new_tokens=room,
                    use_cache=True,
                    num_beams=1,
                    streamer=stream,
                    **options,
                )
            window = (ids + stream.new)[-(context // 2) :]
        return stream.finish(), stream.stopped


class _Stream:
    """Streams text. transformers' own waits for a whole word, and decodes without the prompt, losing a space."""

    def __init__(self, tokenizer: Any, prompt: list[int], stops: list[int], show: Callable[[str], None]) -> None:
        self._tokenizer, self._tail, self._stops, self._show = tokenizer, prompt[-8:], stops, show
        self.new: list[int] = []
        self.stopped = False
        self._shown = ""

    def put(self, tokens: torch.Tensor) -> None:
        if tokens.ndim > 1:  # the prompt
            return
        self.stopped = (token := int(tokens)) in self._stops
        if not self.stopped:
            self.new.append(token)
            self._advance(self._text().rstrip("\ufffd"))  # the rest of a character may follow

    def end(self) -> None:
        """One window is over."""

    def finish(self) -> str:
        self._advance(text := self._text())
        return text

    def _text(self) -> str:
        before, after = (
            self._tokenizer.decode(ids, skip_special_tokens=True) for ids in (self._tail, self._tail + self.new)
        )
        return after.removeprefix(before)

    def _advance(self, text: str) -> None:
        if len(text) > len(self._shown):
            self._show(text[len(self._shown) :])
            self._shown = text
