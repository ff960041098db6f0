"""A chat template, and what it turns out to expect and to write, learnt from a few probes."""

import datetime
import json
import logging
import os
import re
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property
from typing import Any

from treadle.data.shapes import Chat
from treadle.data.turns import REASONING_FIELDS, Call, Turn
from treadle.errors import InputError, first_line

log = logging.getLogger(__name__)

DEFAULT_TEMPLATE = (
    "{{ bos_token if bos_token and bos_token != eos_token else '' }}"
    "{% if tools %}Tools:\n{{ tools | tojson }}\n{% endif %}"
    "{% for message in messages %}"
    "{{ message.role | capitalize }}:\n{{ message.content }}"
    "{% for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "{{ eos_token if message.role == 'assistant' else '' }}{{ '\n' }}"
    "{% endfor %}"
    "{{ 'Assistant:\n' if add_generation_prompt else '' }}"
)
"""For base models. It uses no new tokens, so LoRA can learn it."""
CHATML_TEMPLATE = (
    "{% set has_system = messages[0].role == 'system' %}"
    "{% if tools %}<|im_start|>system\n{{ messages[0].content + '\n\n' if has_system else '' }}<tools>\n"
    "{% for tool in tools %}{{ tool | tojson + '\n' }}{% endfor %}</tools><|im_end|>{{ '\n' }}{% endif %}"
    "{% for message in (messages[1:] if tools and has_system else messages) %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}"
    "{% for call in message.tool_calls or [] %}{{ '\n' if message.content or not loop.first else '' }}"
    "<tool_call>\n{{ call.function | tojson }}\n</tool_call>{% endfor %}<|im_end|>{{ '\n' }}"
    "{% endfor %}"
    "{{ '<|im_start|>assistant\n' if add_generation_prompt else '' }}"
)
BUNDLED = {"builtin:plain": DEFAULT_TEMPLATE, "builtin:chatml": CHATML_TEMPLATE}

_QUESTION, _ANSWER = Turn("user", "zqQUESTION"), Turn("assistant", "zqANSWER")
_CALL = Turn("assistant", "", calls=(Call("zqname", {"zqkey": "zqvalue"}, "call00001"),))
_RESULT = Turn("tool", "zqRESULT", extras=(("name", "zqname"), ("tool_call_id", "call00001")))


class Template:
    def __init__(self, tokenizer: Any, date: datetime.date | None = None) -> None:
        self._tokenizer, self._date = tokenizer, date
        added = sorted((token for token in tokenizer.get_added_vocab() if token.strip()), key=len, reverse=True)
        self._added = re.compile("|".join(map(re.escape, added)) or "(?!)")
        self._as_parts = False
        if "zqANSWER" not in (self._probe(_QUESTION, _ANSWER) or ""):
            self._as_parts = True  # as the templates of vision models want
            if "zqANSWER" not in (self._probe(_QUESTION, _ANSWER) or ""):
                self._as_parts = False
        self._call_style: tuple[bool, str | None] = (False, "")
        self.apply(Chat("A plain question and answer", [_QUESTION, _ANSWER], []))
        # Templates differ in whether arguments are an object or JSON, and whether absent content is "" or None.
        for self._call_style in [(False, ""), (False, None), (True, ""), (True, None), (False, "")]:
            text = self._probe(_QUESTION, _CALL) or ""
            if "zqvalue" in text and "{'zqkey'" not in text:
                break

    def apply(self, chat: Chat, ask_for_reply: bool = False) -> str:
        messages = [self._message(turn) for turn in chat.turns]
        tools = chat.tools or None
        try:
            template = _on_date(self._tokenizer.get_chat_template(tools=tools), self._date)
            return self._tokenizer.apply_chat_template(
                messages, tools, chat_template=template, tokenize=False, add_generation_prompt=ask_for_reply
            )
        except Exception as error:  # a template can raise anything
            raise InputError(f"{chat.place}: the chat template refused it: {first_line(error)}") from None

    @property
    def bundled_with_tools(self) -> str:
        """The name of the bundled template that needs no token which the tokenizer lacks."""
        return "builtin:chatml" if all(map(self._added.fullmatch, ("<|im_start|>", "<|im_end|>"))) else "builtin:plain"

    def without_own_marks(self, chat: Chat) -> Chat:
        """The chat without a BOS or a closing token in its turns that the template would write a second time."""
        start = self._tokenizer.bos_token if self._tokenizer.bos_token in self.tokens else ""
        ends = [token for token in (*self.closers, self._tokenizer.eos_token) if token and self._added.fullmatch(token)]
        turns = list(chat.turns)
        for number, turn in enumerate(turns):
            content = turn.content if number or turn.parts else turn.content.removeprefix(start)
            if (
                turn.role == "assistant"
                and self.closers
                and (end := next(filter(content.rstrip().endswith, ends), None))
            ):
                content = content.rstrip().removesuffix(end)
            turns[number] = turn if content == turn.content else replace(turn, content=content)
        return replace(chat, turns=turns)

    @cached_property
    def prompts_for_reply(self) -> bool:
        """Whether it has a generation prompt, which shows where a header ends."""
        question = Chat("A plain question", [_QUESTION], [])
        return self.apply(question, ask_for_reply=True) != self.apply(question)

    @cached_property
    def has_own_reasoning_format(self) -> bool:
        """Whether it writes reasoning in some other way than between <think> tags."""
        text = self._probe(_QUESTION, replace(_ANSWER, reasoning="zqREASON")) or ""
        return "zqREASON" in text and "</think>" not in text

    @cached_property
    def closes_last_reply(self) -> bool:
        return bool(self._tails[1].strip())

    @cached_property
    def closers(self) -> list[str]:
        """What ends a reply, at the end of a chat and within it: a token, or else plain text."""
        within, at_end = self._tails
        shared = os.path.commonprefix([within, at_end])  # noqa: RUF071
        if token := self._added.search(shared):
            # Some write two tokens, as in <|END_RESPONSE|><|END_OF_TURN_TOKEN|>, and the second is the one that stops.
            while self.prompts_for_reply and token[0] != self._tokenizer.eos_token:
                if not (following := self._added.match(shared, token.end())):
                    break
                token = following
            return [token[0]]
        tokens = [token[0] for tail in (at_end, within) if (token := self._added.search(tail))]
        return tokens or ([at_end.strip()] if self.closes_last_reply else [])

    @property
    def stop_tokens(self) -> list[str]:
        return [*self.closers, *self.call_closers]

    @cached_property
    def tokens(self) -> list[str]:
        """The added tokens that it writes around a question and an answer."""
        return list(dict.fromkeys(self._added.findall(self._probe(_QUESTION, _ANSWER, _QUESTION, _ANSWER) or "")))

    @cached_property
    def call_closers(self) -> list[str]:
        """What ends a turn that calls tools."""
        at_end = (self._probe(_QUESTION, _CALL) or "").partition("zqvalue")[2]
        if any(closer in at_end for closer in self.closers):
            return self.closers
        if self.closes_last_reply:
            return self._added.findall(at_end)[-1:]
        # As in GLM, where a turn ends with the next one's role.
        within = (self._probe(_QUESTION, _CALL, _RESULT) or "").partition("zqvalue")[2]
        return self._added.findall(within.removeprefix(at_end))[:1]

    @cached_property
    def _tails(self) -> tuple[str, str]:
        """What follows a reply before the next question, and at the end of a chat."""
        within = (self._probe(_QUESTION, _ANSWER, _QUESTION) or "").partition("zqANSWER")[2].partition("zqQUESTION")[0]
        return within, (self._probe(_QUESTION, _ANSWER) or "").partition("zqANSWER")[2]

    def _probe(self, *turns: Turn) -> str | None:
        with suppress(InputError):
            return self.apply(Chat("", list(turns), []))
        return None

    def _message(self, turn: Turn) -> dict[str, Any]:
        content = [{"type": "text", "text": turn.content}] if self._as_parts else turn.content
        message: dict[str, Any] = {"role": turn.role, "content": content, **dict(turn.extras)}
        if turn.reasoning:
            message |= dict.fromkeys(REASONING_FIELDS, turn.reasoning)
        if turn.calls:
            as_json, no_content = self._call_style
            message["content"] = content if turn.content else no_content
            message["tool_calls"] = [_call(call, as_json) for call in turn.calls]
        return message


def template_of(tokenizer: Any, date: datetime.date | None) -> Template:
    """This gives the default template to a tokenizer that has none."""
    if not tokenizer.chat_template:
        log.info("The tokenizer has no chat template: using plain `User:` and `Assistant:` turns.")
        tokenizer.chat_template = DEFAULT_TEMPLATE
    return Template(tokenizer, date)


def _call(call: Call, as_json: bool) -> dict[str, Any]:
    arguments = json.dumps(call.arguments, ensure_ascii=False) if as_json else call.arguments
    return {
        **({"id": call.id} if call.id else {}),
        "type": "function",
        "function": {"name": call.name, "arguments": arguments},
    }


@cache
def _on_date(template: str, date: datetime.date | None) -> str:
    """Fix the date that a template sees. transformers has no way to set its clock."""
    if date is None:
        return template
    return re.sub(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""", lambda call: repr(date.strftime(call[2])), template)
