"""A model's chat format: how its chats are written, where its replies end, and how they are parsed.

The format is stored with a model and inherited by every later stage. Training, prompts, metrics and exports all use it,
so they can't disagree.
"""

import datetime
import json
import logging
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from treadle.checkpoint.metadata import ModelMetadata
from treadle.data.chat.call_syntax import learn_call_syntax
from treadle.data.chat.chat_examples import ChatExamples
from treadle.data.chat.picture_tokens import expanded, pictures_of
from treadle.data.chat.replies import ParsedReply, ReplyReader
from treadle.data.chat.template import DEFAULT_TEMPLATE, Template
from treadle.data.chat.template_defaults import with_defaults
from treadle.data.chat.tokenizer import token_starts, with_broken_tokens
from treadle.data.chat.turn_spans import Rendered
from treadle.data.formats.earlier_versions import FORMAT_VERSION
from treadle.data.formats.shapes import Chat
from treadle.data.formats.turns import PICTURE, PICTURE_TAG, Call, Turn
from treadle.errors import InputError
from treadle.pictures.decoding import Picture
from treadle.pictures.processor import PictureProcessor
from treadle.recipe import Recipe

log = logging.getLogger(__name__)

LEAD_IN = 8  # tokens of the prompt that are decoded with a reply, or it could lose its first space
_QUESTION = Turn("user", "zq")


@dataclass(frozen=True)
class ChatSettings:
    """The part of a chat format that a tokenizer's files do not hold."""

    system: str | None = None  # the system prompt for chats that have none
    template_args: Mapping[str, Any] = field(default_factory=dict)
    special_tokens: Sequence[str] = ()  # tokens that a user added in any stage, which stay in the text of replies
    date: datetime.date | None = None  # the day that the template is told it is

    @classmethod
    def stored_in(cls, metadata: ModelMetadata) -> "ChatSettings":
        stored = metadata.chat_format
        return cls(**{**stored, "date": datetime.date.fromisoformat(day) if (day := stored.get("date")) else None})

    def to_dict(self) -> dict[str, Any]:
        lists = {"special_tokens": list(self.special_tokens), "template_args": dict(self.template_args)}
        return {"system": self.system, **lists, "date": self.date and self.date.isoformat()}

    def under(self, recipe: Recipe) -> "ChatSettings":
        """Return these inherited settings, overridden by those of a recipe or a command line."""
        tokenizer = recipe.tokenizer
        return ChatSettings(
            recipe.data.system if recipe.data.system or recipe.sets("data.system") else self.system,
            {**self.template_args, **tokenizer.template_args},
            list(dict.fromkeys([*self.special_tokens, *tokenizer.special_tokens])),
            tokenizer.date or self.date,
        )


class ChatFormat:
    """A tokenizer with its chat settings, which renders prompts and examples and parses replies."""

    def __init__(
        self,
        tokenizer: Any,
        settings: ChatSettings | None = None,
        version: int = FORMAT_VERSION,
        processor: PictureProcessor | None = None,
    ) -> None:
        """Make the format for token stores of this `version`.

        A run that began on an earlier one keeps its token ids. `processor` is given if the model takes pictures.
        """
        self.tokenizer, self.settings, self.version = tokenizer, settings or ChatSettings(), version
        self.processor = processor

    @cached_property
    def template(self) -> Template:
        """The tokenizer's chat template. A tokenizer that has none is given the default one on first use."""
        if not self.tokenizer.chat_template:
            log.info("The tokenizer has no chat template: using plain `User:` and `Assistant:` turns.")
            self.tokenizer.chat_template = DEFAULT_TEMPLATE
        return Template(self.tokenizer, self.settings.date, self.settings.template_args)

    def prompt(self, chat: Chat) -> str:
        """Return the text after which the model replies to this chat."""
        if pictures_of(chat.turns):
            return self._with_pictures(chat, lambda plain: Rendered(self._examples.prompt(plain), [], {})).text
        return self._examples.prompt(chat) if self.version > 2 else self._examples.prompt_before_version_3(chat)

    def example(self, chat: Chat, loss_on_all: bool = False) -> Rendered:
        """Return a chat's text to train on, with its spans. The text begins with the prompt of the last reply."""
        if pictures_of(chat.turns):
            return self._with_pictures(chat, lambda plain: self._examples.example(plain, loss_on_all))
        if self.version > 2:
            return self._examples.example(chat, loss_on_all)
        return self._examples.example_before_version_3(chat, loss_on_all, keeps_duplicate_tokens=self.version == 1)

    def _with_pictures(self, chat: Chat, render: Callable[[Chat], Rendered]) -> Rendered:
        """Render a chat whose pictures a `PictureReader` has opened."""
        if not self.processor or not all(isinstance(each, Picture) for each in pictures_of(chat.turns)):
            raise InputError(f"{chat.place}: the chat has a picture, and only text can be given here. Remove it.")
        turns = chat.turns
        if not self.template.writes_pictures(placeholder := self.processor.placeholder):
            turns = [
                replace(turn, content=turn.content.replace(PICTURE, placeholder), pictures=())
                if turn.pictures
                else turn
                for turn in turns
            ]
        return expanded(render(replace(chat, turns=turns)), chat, self.processor)

    def stop_ids(self, model: Any, is_chat: bool) -> list[int]:
        """Return the ids that end a reply: the model's and tokenizer's EOS, and in a chat the template's own."""
        known = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
        added, template = self.tokenizer.get_added_vocab(), self.template if is_chat else None
        ids = [*map(added.get, template.stop_tokens if template else ()), self.tokenizer.eos_token_id]
        ids += known if isinstance(known, list) else [known]
        inner = [None, *map(added.get, template.inner_tokens if template else ())]
        return [index for index in dict.fromkeys(ids) if index not in inner]

    def decode_reply(self, prompt: list[int], ids: list[int]) -> str:
        """Decode the `ids` of a reply that follows `prompt`, keeping its special tokens and any leading space."""
        lead_in, decode = prompt[-LEAD_IN:], self.tokenizer.decode
        before, after = decode(lead_in), decode(lead_in + ids)
        return after[len(before) :] if after.startswith(before) else decode(ids)

    def shown(self, ids: Sequence[int], pictures: Sequence[Picture]) -> str:
        """Decode a prompt or an example for people to read, with a tag in the place of each picture's tokens."""
        text = self.tokenizer.decode(ids)
        for each in pictures if self.processor else ():
            assert self.processor
            text = text.replace(self.processor.expansion(each.width, each.height).text, PICTURE_TAG, 1)
        return text

    def has_reached(self, stop: Collection[str], prompt: list[int], ids: list[int], is_chat: bool) -> bool:
        """Return whether the last of a reply's `ids` has completed one of the `stop` strings."""
        if not stop:
            return False
        reach = 4 * max(map(len, stop)) + 1  # A character has at most 4 bytes, and a token at least one.
        written = self.decode_reply(prompt[-LEAD_IN:] + ids[-reach - LEAD_IN : -reach], ids[-reach:])
        visible = self.reader(is_chat).hidden.sub("", written)
        return any(each in visible or each in written for each in stop)

    def parse(
        self,
        prompt: list[int],
        ids: list[int],
        is_chat: bool,
        tools: Sequence[Mapping[str, Any]] = (),
        stop: Collection[str] = (),
    ) -> ParsedReply:
        """Parse the reply that a model wrote after `prompt`. `ids` do not include the stop token."""
        prompt_end = self._open_reply(self.tokenizer.decode(prompt)) if is_chat else ""
        return self.reader(is_chat).read(self.decode_reply(prompt, ids), prompt_end, tools, stop)

    def has_malformed_call(self, prompt: list[int], ids: list[int]) -> bool:
        """Return whether a reply in which `parse` found no tool call begins one, outside its reasoning."""
        prompt_end = self._open_reply(self.tokenizer.decode(prompt))
        return self._chat_reader.begins_call(self.decode_reply(prompt, ids), prompt_end)

    def as_plain_text(self, text: str) -> str:
        """Return a text in which nothing is read as a special token, or as one of the template's own.

        A zero-width space goes after the first character of each, so that a tool's result can't open a turn.
        """
        return with_broken_tokens(text, self._control_token_start)

    @cached_property
    def _control_token_start(self) -> re.Pattern:
        source, added = str(self.tokenizer.chat_template), self.tokenizer.added_tokens_decoder.values()
        return token_starts(each.content for each in added if each.special or each.content in source)

    def as_read_back(self, calls: Sequence[Call], tools: Sequence[Mapping[str, Any]]) -> tuple[Call, ...]:
        """Return the tool calls as they would be parsed from a perfect reply. Some templates write "7" and 7 alike."""
        read = self.reader(True).read(self.written_calls(calls) or "", tools=tools).calls
        return read if len(read) == len(calls) else tuple(calls)

    def reader(self, is_chat: bool) -> ReplyReader:
        """Return the parser for replies in a chat, or for continuations of plain text."""
        return self._chat_reader if is_chat else self._text_reader

    @contextmanager
    def portable_tokenizer(self) -> Iterator[Any]:
        """Yield the tokenizer with the system prompt and template arguments written into its template as defaults.

        This is the form in which to save it, since other programs know only the template.
        """
        tokenizer, system, own = self.tokenizer, self.settings.system, self.tokenizer.chat_template
        if own and (system or self.settings.template_args):
            content = system and self.template.content_of(system)
            tokenizer.chat_template = with_defaults(own, content, self.settings.template_args)
        try:
            yield tokenizer
        finally:
            tokenizer.chat_template = own

    def with_reasoning_on(self) -> "ChatFormat | None":
        """Return this format with a switch such as `enable_thinking` turned on.

        Return None if the template needs no such switch, or if the settings already give it a value.
        """
        if not (switch := self.template.thinking_switch) or switch in self.settings.template_args:
            return None
        args = {**self.settings.template_args, switch: True}
        return ChatFormat(self.tokenizer, replace(self.settings, template_args=args), self.version, self.processor)

    @cached_property
    def _examples(self) -> ChatExamples:
        return ChatExamples(self.template, self.settings.system)

    @cached_property
    def _text_reader(self) -> ReplyReader:
        kept = (*self.settings.special_tokens, "<think>", "</think>")
        added = self.tokenizer.added_tokens_decoder.values()
        hidden = sorted((each.content for each in added if each.special and each.content not in kept), key=len)
        return ReplyReader(re.compile("|".join(map(re.escape, reversed(hidden))) or "(?!)"))

    @cached_property
    def _chat_reader(self) -> ReplyReader:
        template, syntax = self.template, learn_call_syntax(self.written_calls) or learn_call_syntax(_in_tool_call_tags)
        closers = [closer for closer in template.closers if closer not in self.tokenizer.get_added_vocab()]
        return replace(self._text_reader, marks=template.reasoning_marks, call_syntax=syntax, closers=closers)

    def _open_reply(self, prompt: str) -> str:
        """Return the end of a prompt, from about the start of the turn that the model is to continue."""
        template = self.template
        ends = [*template.stop_tokens, *filter(None, [template.after_question.strip(), template.reply_header])]
        return prompt[max((prompt.rfind(end) for end in ends), default=0) + 1 :]

    def written_calls(self, calls: Sequence[Call]) -> str | None:
        """Return the text of a reply that makes these tool calls, without any reasoning or its stop token.

        Return None if the template refuses the calls.
        """
        calls = [call if call.id else replace(call, id="call00001") for call in calls]
        with suppress(InputError):
            chat = Chat("", [_QUESTION, Turn("assistant", "", calls=tuple(calls))], [])
            example = ChatExamples(self.template, None).example(chat)
            reply = example.text[example.spans[0].start : example.spans[0].stop]
            reply, marks = reply.rpartition("</think>")[2].rstrip(), self.template.reasoning_marks
            reply = reply.removeprefix(marks.answer_opener + marks.between_messages)  # an answer that says nothing
            stops = [*self.template.stop_tokens, self.tokenizer.eos_token or ""]
            return next((reply.removesuffix(stop) for stop in stops if reply.endswith(stop)), reply)
        return None


def check_template_args(tokenizer: Any, args: Mapping[str, Any]) -> None:
    """Raise InputError for a template argument that the chat template never mentions."""
    for name in args:
        if not name.isidentifier() or not re.search(rf"\b{name}\b", str(tokenizer.chat_template)):
            raise InputError(f"tokenizer.template_args: the chat template has no argument {name}. Remove it.")


def _in_tool_call_tags(calls: Sequence[Call]) -> str:
    """Write calls in <tool_call> tags, the most common syntax, which a model may know even if its template does not."""
    return "\n".join(
        f"<tool_call>\n{json.dumps({'name': call.name, 'arguments': call.arguments})}\n</tool_call>" for call in calls
    )
