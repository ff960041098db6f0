"""Holding a reply to a shape while it is generated: llguidance says which tokens may come next."""

from collections.abc import Collection, Iterable
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from treadle.errors import InputError, TreadleError, first_line, import_extra
from treadle.inference.reply_shape import ReplyShape

if TYPE_CHECKING:
    from treadle.data.chat.chat_format import ChatFormat
    from treadle.data.chat.replies import ParsedReply

__all__ = ["Constraints", "ReplyConstraint", "ReplyShape", "check_tokenizer"]

GRAMMARS_KEPT = 16


class _Mark(NamedTuple):
    """The tokens that are still to be written of one of the template's marks, such as `<think>`."""

    tokens: tuple[int, ...]
    opens_reasoning: bool = False  # Otherwise the answer follows it.


def check_tokenizer(chat_format: "ChatFormat", shape: ReplyShape | None) -> None:
    """Raise InputError if a model's tokenizer can't be held to a shape. This needs no weights."""
    if shape:
        _compiled(chat_format, shape)


@lru_cache(maxsize=2)
def _vocabulary(chat_format: "ChatFormat") -> Any:
    """Return llguidance's form of a tokenizer, which takes about a second to build."""
    tokenizer = chat_format.tokenizer
    end = next(iter(tokenizer.all_special_ids), None) if tokenizer.eos_token_id is None else tokenizer.eos_token_id
    try:
        return import_extra("llguidance.hf").from_tokenizer(tokenizer, eos_token=end)
    except ValueError as error:
        raise InputError(
            "A schema or choices need a tokenizer that is byte-level or has byte fallback, and llguidance can't take "
            f"this model's ({first_line(error):.100}). Leave them out, or use another model."
        ) from None


@lru_cache(maxsize=GRAMMARS_KEPT)
def _compiled(chat_format: "ChatFormat", shape: ReplyShape) -> Any:
    """Return a matcher at the start of a shape. It is only ever copied."""
    llguidance = import_extra("llguidance")
    limits = llguidance.LLParserLimits(verbose_errors=False)
    matcher = llguidance.LLMatcher(_vocabulary(chat_format), shape.grammar, log_level=0, limits=limits)
    if matcher.is_error():
        raise shape.refusal(matcher.get_error())
    return matcher


class Constraints:
    """Makes the constraints for the replies of one chat format."""

    def __init__(self, chat_format: "ChatFormat", is_chat: bool, stop_ids: Collection[int]) -> None:
        self.chat_format, self.is_chat, self.stop_ids = chat_format, is_chat, frozenset(stop_ids)

    def for_reply(self, shape: ReplyShape, prompt: list[int]) -> "ReplyConstraint":
        """Return a new constraint for one reply to `prompt`."""
        if not self.stop_ids:
            raise InputError("This model has no token that ends a reply, so it can't be held to a schema or choices.")
        return ReplyConstraint(self, _compiled(self.chat_format, shape), prompt)

    @cached_property
    def vocabulary(self) -> Any:
        return _vocabulary(self.chat_format)

    @cached_property
    def stop_bits(self) -> np.ndarray:
        return self.bits_of(self.stop_ids)

    @cached_property
    def reasoning_bits(self) -> np.ndarray:
        """The tokens that reasoning may hold: all that do not end the reply."""
        return self.bits_of(range(self.vocabulary.vocab_size)) & ~self.stop_bits

    @cached_property
    def answer_bits(self) -> np.ndarray:
        """The tokens that an answer may hold: all that are not special and do not end the reply."""
        special = (index for index, token in self.chat_format.tokenizer.added_tokens_decoder.items() if token.special)
        return self.reasoning_bits & ~self.bits_of([*special, self.vocabulary.eos_token])

    def bits_of(self, tokens: Iterable[int]) -> np.ndarray:
        """Return a mask that allows these tokens. Like llguidance's, it is a whole number of 32-bit words."""
        flags = np.zeros(-(-max(self.vocabulary.vocab_size, max(self.stop_ids) + 1) // 32) * 32, bool)
        flags[list(tokens)] = True
        return np.packbits(flags, bitorder="little")

    def begins_in_reasoning(self, prompt: list[int]) -> bool:
        """Return whether a prompt has opened reasoning, so that the parser would take a first word for more of it."""
        return self.is_chat and bool(self.chat_format.parse(prompt, list(self._tokens_of("a")), True).reasoning)

    def first_marks(self, prompt: list[int]) -> list[_Mark]:
        """Return the marks with which a reply may begin, if its prompt has not opened reasoning."""
        if not self.is_chat:
            return [_Mark(())]
        template, text = self.chat_format.template, self.chat_format.tokenizer.decode(prompt[-64:])
        opener, _, answer_opener = (mark.rstrip() for mark in template.reasoning_marks)
        if template.closes_reasoning(text) or (answer_opener and text.rstrip().endswith(answer_opener)):
            return [_Mark(())]
        may_reason = template.reasons or template.thinking_switch
        return [_Mark(self._tokens_of(answer_opener)), *([_Mark(self._tokens_of(opener), True)] if may_reason else [])]

    @cached_property
    def closing(self) -> tuple[str, _Mark]:
        """The text with which the model ends its reasoning, and the mark that the template then wants, if any."""
        marks = self.chat_format.template.reasoning_marks
        end = "</think>" if "</think>" in marks.closer else marks.between_messages or marks.closer.strip()
        return end, _Mark(self._tokens_of(marks.closer.partition(end)[2].rstrip()))

    def _tokens_of(self, text: str) -> tuple[int, ...]:
        return tuple(self.vocabulary.tokenize_str(text, parse_special=True)) if text else ()


class ReplyConstraint:
    """The constraint of one reply, which may reason freely and must then give an answer of the right shape.

    A mark and an answer can begin with the same token, so both are followed until the tokens tell them apart.
    """

    def __init__(self, rules: Constraints, compiled: Any, prompt: list[int]) -> None:
        self._rules, self._compiled, self._prompt = rules, compiled, prompt
        self._ids: list[int] = []
        self._marks: list[_Mark] = []  # those that the reply may be in the middle of
        self._matcher: Any = None  # set while the reply may be in its answer
        self._answer_start = 0
        self._is_reasoning = self._has_reasoned = rules.begins_in_reasoning(prompt)
        if not self._is_reasoning:
            self._expect(rules.first_marks(prompt))

    def allowed(self) -> np.ndarray:
        """Return a bit for each token that may come next. A head's rows beyond these bits are not allowed."""
        rules = self._rules
        if self._is_reasoning:
            return rules.reasoning_bits
        bits = rules.bits_of(mark.tokens[0] for mark in self._marks) & rules.reasoning_bits
        if self._matcher:
            matching = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)[: len(bits)]
            self._check_matcher()
            bits[: len(matching)] |= matching & rules.answer_bits[: len(matching)]
            if self._matcher.is_accepting():
                bits |= rules.stop_bits
        if not bits.any():
            raise TreadleError("The model has no token with which its reply could go on in the required shape.")
        return bits

    def advance(self, token: int) -> None:
        """Take note of the token that was chosen."""
        if token in self._rules.stop_ids:
            return
        self._ids.append(token)
        if self._is_reasoning:
            end, mark = self._rules.closing
            if self._rules.chat_format.tokenizer.decode(self._ids[-len(end) - 1 :]).rstrip().endswith(end):
                self._is_reasoning = False
                self._expect([mark])
            return
        marks = [mark._replace(tokens=mark.tokens[1:]) for mark in self._marks if mark.tokens[0] == token]
        if marks and self._matcher and not self._matcher.validate_tokens([token]):
            self._matcher = None
        if self._matcher:
            self._matcher.consume_token(token)
            self._check_matcher()
            marks = [mark for mark in marks if mark.tokens]  # A choice may spell out a whole mark.
        self._expect(marks)

    def parse(self, ids: list[int]) -> "ParsedReply":
        """Parse the reply so far, without its stop token. Nothing in the answer is taken for markup."""
        rules, start = self._rules, self._answer_start if self._matcher else len(ids)
        before = rules.chat_format.parse(self._prompt, ids[:start] if self._has_reasoned else [], rules.is_chat)
        written = rules.vocabulary.decode_bytes(ids[start:]).decode(errors="replace")
        content = written.lstrip(" \n")
        return before._replace(text=before.text + written if self._has_reasoned else content, content=content, calls=())

    def so_far(self, ids: list[int]) -> str:
        """Return the text of a reply being streamed, holding back an end that may become a mark."""
        chat_format = self._rules.chat_format
        if self._matcher and not self._marks:
            return self.parse(ids).text
        written = chat_format.decode_reply(self._prompt, ids) if self._has_reasoned else ""
        return chat_format.reader(self._rules.is_chat).so_far(written)

    def _expect(self, marks: list[_Mark]) -> None:
        """Wait for the rest of these marks, and begin whatever follows one that is complete."""
        self._marks = [mark for mark in marks if mark.tokens]
        for mark in (mark for mark in marks if not mark.tokens):
            if mark.opens_reasoning:
                self._is_reasoning = self._has_reasoned = True
            else:
                self._matcher, self._answer_start = self._compiled.deep_copy(), len(self._ids)

    def _check_matcher(self) -> None:
        if self._matcher.is_error():
            reason = self._matcher.get_error().partition("\n")[0]
            raise TreadleError(f"A reply could not be held to its shape: {reason:.200}. Try a simpler schema.")
