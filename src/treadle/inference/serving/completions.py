"""Building a response in OpenAI's form from the engine's deltas.

A streamed response and a whole one are made from the same pieces of text, so they can't differ.
"""

import codecs
import json
import secrets
import time
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from treadle.data.chat.messages import as_tool_call
from treadle.data.formats.turns import Call
from treadle.inference.engine.requests import Delta, Token
from treadle.inference.serving.limits import ApiError
from treadle.inference.serving.orders import Order
from treadle.inference.serving.spelling import Spelling

LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks
END_OF_STREAM = b"data: [DONE]\n\n"

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


@dataclass
class _Piece:
    """What a choice has gained since it was last sent."""

    is_first: bool = False
    reasoning: list[str] = field(default_factory=list)
    content: list[str] = field(default_factory=list)
    tokens: list[Token] = field(default_factory=list)
    offsets: list[int] = field(default_factory=list)  # where each token begins in the choice's text


class _Choice:
    """One reply while it is being generated."""

    def __init__(self, order: Order, index: int) -> None:
        self._order, self._index, self.prompt = order, index, order.requests[index].prompt
        self._echo = order.echoes[index // order.parameters.n] if order.echoes else ""
        self._stream = order.new_stream()
        self._decoder, self._length = _Utf8Decoder("replace"), len(self._echo)
        self._piece, self._prompt_scores = _Piece(is_first=True, content=[self._echo]), list[Token]()
        self._is_for_training = getattr(order.parameters, "for_training", None) is not None
        self.finish: str | None = None
        self.token_count = self.cached_tokens = 0

    def take(self, delta: Delta) -> None:
        if delta.error:
            raise ApiError(delta.error, status=500)
        self._prompt_scores += delta.prompt
        self.cached_tokens, piece, text = delta.cached_tokens, self._piece, ""
        for token in delta.tokens:
            self.token_count += 1
            piece.tokens.append(token._replace(logprob=token.drawn_logprob) if self._is_for_training else token)
            piece.offsets.append(self._length)
            if token.id not in self._order.requests[self._index].stop_ids:
                text += (added := self._decoder.decode(self._order.model.spelling.bytes_of(token.id)))
                self._length += 0 if self._order.mode.marks.reader.hidden.fullmatch(added) else len(added)
        text += self._decoder.decode(b"", final=bool(delta.finish))
        reasoning, content = self._stream.feed(text, is_last=bool(delta.finish))
        piece.reasoning.append(reasoning)
        piece.content.append(content)
        self.finish = "stop" if self._stream.has_stopped else delta.finish
        if self.finish == "stop" and self._stream.calls:
            self.finish = "tool_calls"

    def flush(self) -> dict[str, Any]:
        """Return, as an entry of `choices`, all that has not been sent yet."""
        piece, self._piece, order = self._piece, _Piece(), self._order
        entry = self._chat_entry(piece) if order.mode.marks.is_chat else self._text_entry(piece)
        if order.parameters.return_token_ids:
            entry["token_ids"] = [token.id for token in piece.tokens]
        return {"index": self._index, **entry, "finish_reason": self.finish}

    def _chat_entry(self, piece: _Piece) -> dict[str, Any]:
        order, reasoning, content = self._order, "".join(piece.reasoning), "".join(piece.content)
        is_streamed = order.parameters.stream
        message: dict[str, Any] = {"role": "assistant"} if piece.is_first else {}
        if content or piece.is_first:
            message["content"] = None if self._stream.calls and not content else content
        if reasoning:
            message |= {"reasoning_content": reasoning, "reasoning": reasoning}
        if self._stream.calls:
            # Mistral's templates take back only ids of nine letters and digits.
            calls = (replace(call, id=secrets.token_hex(5)[:9]) for call in self._stream.calls)
            message["tool_calls"] = listed_calls(calls, is_streamed)
        logprobs = _chat_logprobs(piece.tokens, order.model.spelling) if order.has_logprobs else None
        return {"delta" if is_streamed else "message": message, "logprobs": logprobs}

    def _text_entry(self, piece: _Piece) -> dict[str, Any]:
        order, spelling = self._order, self._order.model.spelling
        entry: dict[str, Any] = {"text": "".join(piece.content), "logprobs": None}
        if order.has_logprobs and order.echoes and piece.is_first:
            tokens = [Token(self.prompt[0], 0.0), *self._prompt_scores, *piece.tokens]
            entry["logprobs"] = logprobs = _text_logprobs(tokens, self._prompt_offsets() + piece.offsets, spelling)
            logprobs["token_logprobs"][0] = logprobs["top_logprobs"][0] = None  # Nothing predicts the first token.
        elif order.has_logprobs:
            entry["logprobs"] = _text_logprobs(piece.tokens, piece.offsets, spelling)
        if order.parameters.return_token_ids and piece.is_first:
            entry["prompt_token_ids"] = self.prompt
        return entry

    def _prompt_offsets(self) -> list[int]:
        """Return where each of the prompt's tokens begins in its text, which lacks any BOS that was put before it."""
        decoder, offsets, length = _Utf8Decoder("replace"), [], 0
        for token in self.prompt:
            offsets.append(length)
            length += len(decoder.decode(self._order.model.spelling.bytes_of(token)))
        return [max(0, offset - max(0, length - len(self._echo))) for offset in offsets]


class Completion:
    """The response to one request."""

    def __init__(self, order: Order) -> None:
        self._order, is_chat = order, order.mode.marks.is_chat
        self._choices = [_Choice(order, index) for index in range(len(order.requests))]
        self._unfinished, self._unsent = len(self._choices), set[int]()
        self._head = response_head(order.model.name, is_chat, order.parameters.stream)
        has_ids = is_chat and order.parameters.return_token_ids
        self._only_once = {"prompt_token_ids": order.requests[0].prompt} if has_ids else {}

    @property
    def is_complete(self) -> bool:
        return not self._unfinished

    def take(self, index: int, delta: Delta) -> bool:
        """Add a delta to a choice, and return whether that has ended the choice. Later deltas are ignored."""
        if (choice := self._choices[index]).finish:
            return False
        choice.take(delta)
        self._unsent.add(index)
        self._unfinished -= bool(choice.finish)
        return bool(choice.finish)

    def whole(self) -> bytes:
        """Return the body of a complete response that is not streamed."""
        choices = [choice.flush() for choice in self._choices]
        return as_json(self._head | self._only_once | {"choices": choices, "usage": self._usage()})

    def events(self) -> bytes:
        """Return the server-sent events for all that has not been sent yet."""
        events, has_usage = [], self._order.parameters.stream_options.include_usage
        head = self._head | ({"usage": None} if has_usage else {})
        for index in sorted(self._unsent):
            events.append(as_event(head | self._only_once | {"choices": [self._choices[index].flush()]}))
            self._only_once = {}
        self._unsent.clear()
        if self.is_complete and has_usage:
            events.append(as_event(head | {"choices": [], "usage": self._usage()}))
        return b"".join(events) + END_OF_STREAM * self.is_complete

    def _usage(self) -> dict[str, Any]:
        firsts = self._choices[:: self._order.parameters.n]  # A prompt counts once, however many replies it has.
        prompt, reply = sum(len(each.prompt) for each in firsts), sum(each.token_count for each in self._choices)
        details = {"cached_tokens": sum(each.cached_tokens for each in firsts)}
        return token_usage(prompt, reply) | {"prompt_tokens_details": details}


def response_head(model: str, is_chat: bool, is_streamed: bool) -> dict[str, Any]:
    """Return the fields with which a new response begins, as does each chunk of its stream."""
    chat_kind = "chat.completion.chunk" if is_streamed else "chat.completion"
    return {
        "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{secrets.token_hex(12)}",
        "object": chat_kind if is_chat else "text_completion",
        "created": int(time.time()),
        "model": model,
    }


def listed_calls(calls: Iterable[Call], is_streamed: bool) -> list[dict[str, Any]]:
    """Return a message's `tool_calls`. In a stream, each also has its index."""
    listed = [as_tool_call(call, as_json=True) for call in calls]
    return [{"index": at, **call} for at, call in enumerate(listed)] if is_streamed else listed


def token_usage(prompt: int, reply: int) -> dict[str, Any]:
    return {"prompt_tokens": prompt, "completion_tokens": reply, "total_tokens": prompt + reply}


def as_json(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def as_event(value: Any) -> bytes:
    return b"data: " + as_json(value) + b"\n\n"


def _chat_logprobs(tokens: list[Token], spelling: Spelling) -> dict[str, Any]:
    def entry(token: int, logprob: float) -> dict[str, Any]:
        spelt = list(spelling.bytes_of(token))
        return {"token": spelling.name_of(token), "logprob": max(LEAST_LOGPROB, logprob), "bytes": spelt}

    content = [
        entry(token.id, token.logprob) | {"top_logprobs": [entry(*each) for each in token.alternatives]}
        for token in tokens
    ]
    return {"content": content, "refusal": None}


def _text_logprobs(tokens: list[Token], offsets: list[int], spelling: Spelling) -> dict[str, Any]:
    def likeliest(token: Token) -> dict[str, float]:
        named: dict[str, float] = {}
        for each, logprob in (*token.alternatives, (token.id, token.logprob)):
            named.setdefault(spelling.name_of(each), max(LEAST_LOGPROB, logprob))
        return named

    return {
        "tokens": [spelling.name_of(token.id) for token in tokens],
        "token_logprobs": [max(LEAST_LOGPROB, token.logprob) for token in tokens],
        "top_logprobs": list(map(likeliest, tokens)),
        "text_offset": offsets,
    }
