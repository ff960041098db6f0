"""A wrapper around a tokenizer's chat template, which finds out what the template expects and what it writes.

It does so by rendering a few probes: tiny chats whose texts are placeholders that begin with "zq".
"""

import datetime
import inspect
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property
from typing import Any, NamedTuple

from treadle.data.chat.messages import as_parts, as_tool_call
from treadle.data.formats.shapes import Chat
from treadle.data.formats.turns import PICTURE, REASONING_FIELDS, Call, Turn
from treadle.errors import InputError, first_line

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
"""The chat template for base models that have none. It uses no new tokens, so LoRA can learn it."""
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
_REASONED = replace(_ANSWER, reasoning="zqREASON")
THINKING_SWITCHES = ("enable_thinking", "thinking")  # the names of the argument that turns reasoning on


class ReasoningMarks(NamedTuple):
    """The text that a chat template writes around a reply's reasoning, including any white space."""

    opener: str
    closer: str  # all that stands between the reasoning and the answer
    answer_opener: str = ""  # what stands before an answer that has no reasoning, such as the name of its channel

    @property
    def between_messages(self) -> str:
        """The text between a reply's reasoning, content and calls, if the template makes each a separate message."""
        closer, answer_opener = self.closer.strip(), self.answer_opener.strip()
        return closer.removesuffix(answer_opener).strip() if answer_opener and closer.endswith(answer_opener) else ""


THINK_TAGS = ReasoningMarks("<think>\n", "\n</think>\n\n")


class Template:
    """A tokenizer's chat template, with what probing shows of its generation prompt, stop tokens and reasoning."""

    def __init__(self, tokenizer: Any, date: datetime.date | None = None, args: Mapping[str, Any] = {}) -> None:
        """Probe the form of messages that the template takes.

        `date` fixes the day that the template sees. `args` are keyword arguments for it, which a chat's own override.
        """
        self._tokenizer, self._date, self._args = tokenizer, date, dict(args)
        parameters = inspect.signature(tokenizer.apply_chat_template).parameters
        self._reserved_args = {"messages", *parameters} - {"documents"}
        self._writes_tools: dict[tuple[str, ...], bool] = {}
        added = sorted((token for token in tokenizer.get_added_vocab() if token.strip()), key=len, reverse=True)
        self._added = re.compile("|".join(map(re.escape, added)) or "(?!)")
        self._as_parts = False
        if "zqANSWER" not in self._probe(_QUESTION, _ANSWER):
            self._as_parts = True  # as the templates of vision models want
            if "zqANSWER" not in self._probe(_QUESTION, _ANSWER):
                self._as_parts = False
        self._call_style: tuple[bool, str | None] = (False, "")
        self.apply(Chat("A plain question and answer", [_QUESTION, _ANSWER], []))
        # Templates differ in whether arguments are an object or JSON, and whether absent content is "" or None.
        for self._call_style in [(False, ""), (False, None), (True, ""), (True, None), (False, "")]:
            text = self._probe(_QUESTION, _CALL)
            if "zqvalue" in text and "{'zqkey'" not in text:
                break

    def apply(self, chat: Chat, ask_for_reply: bool = False) -> str:
        """Render a chat as text. `ask_for_reply` adds the generation prompt."""
        messages = [self._message(turn) for turn in chat.turns]
        tools, args = chat.tools or None, self._args | chat.template_args
        if reserved := args.keys() & self._reserved_args:
            raise InputError(f"{chat.place}: {min(reserved)} can't be an argument of the chat template. Remove it.")
        try:
            template = _on_date(self._tokenizer.get_chat_template(tools=tools), self._date)
            return self._tokenizer.apply_chat_template(
                messages, tools, chat_template=template, tokenize=False, add_generation_prompt=ask_for_reply, **args
            )
        except Exception as error:  # a template can raise anything
            raise InputError(f"{chat.place}: the chat template refused it: {first_line(error)}") from None

    def require_tools(self, chat: Chat) -> None:
        """Raise InputError if the template would leave out a chat's tool definitions."""
        if not chat.tools:
            return
        start = replace(chat, turns=chat.turns[:2])
        if (roles := tuple(turn.role for turn in start.turns)) not in self._writes_tools:
            self._writes_tools[roles] = self.apply(start) != self.apply(replace(start, tools=[]))
        if not self._writes_tools[roles]:
            raise self.no_tools(chat)

    def require_turns(self, chat: Chat, prompt: str) -> None:
        """Raise InputError if `prompt`, the rendered chat, lacks a tool call or a turn that the model should see."""
        for number, turn in enumerate(chat.turns):
            if any(call.name not in prompt for call in turn.calls):
                raise self.no_tools(chat)
            if turn.role == "assistant" or turn.content.strip() in prompt:
                continue
            # The template may only have escaped or trimmed the text, which a plain word in its place will show.
            turns = [*chat.turns[:number], replace(turn, content="zqTOLD"), *chat.turns[number + 1 :]]
            if "zqTOLD" in self.apply(replace(chat, turns=turns), ask_for_reply=True):
                continue
            if turn.role == "tool":
                raise self.no_tools(chat)
            raise InputError(
                f"{chat.place}: the chat template leaves out the {turn.role} turn {turn.content!r:.40}. Put that text "
                f"into a user's turn, or use a template that writes it: tokenizer.chat_template={self._bundled}"
            )

    def writes_pictures(self, placeholder: str) -> bool:
        """Return whether the template writes `placeholder` for a part of type image. One for text alone does not."""
        return self._with_a_picture.count(placeholder) == 1

    @cached_property
    def _with_a_picture(self) -> str:
        return self._probe(Turn("user", f"{PICTURE}zqQUESTION", pictures=(None,)))

    def no_tools(self, chat: Chat) -> InputError:
        """Return the error for a chat whose tools or tool calls the template leaves out."""
        return InputError(
            f"{chat.place}: the chat template leaves out its tools or tool calls. Set tokenizer.chat_template to one "
            f"that writes them, such as the bundled one: tokenizer.chat_template={self._bundled}"
        )

    @property
    def _bundled(self) -> str:
        """The name of a bundled template to suggest: ChatML if the tokenizer has its tokens, and else the plain one."""
        return "builtin:chatml" if all(map(self._added.fullmatch, ("<|im_start|>", "<|im_end|>"))) else "builtin:plain"

    def as_templated_prompt(self, text: str) -> str | None:
        """Return `text` as a prompt ready for a reply if it has been through the template already, or else None."""
        start = self._tokenizer.bos_token or ""
        bare = text.lstrip()
        if not (bare.startswith(self._openings) or bare.removeprefix(start).lstrip().startswith(self._openings)):
            return None
        question, after_question, header = self._probe(_QUESTION), self.after_question, self.generation_prompt
        if not self._added.match(bare) and (header or after_question).strip() not in text:
            return None  # a person may well begin a message with a word such as "User:"
        if header and after_question.strip() and text.rstrip().endswith(after_question.strip()):
            text = text.rstrip().removesuffix(after_question.strip()) + after_question + header
        return start + text if question.startswith(start) and not bare.startswith(start) else text

    @cached_property
    def _openings(self) -> tuple[str, ...]:
        """The strings with which the template's output may begin, not counting a BOS that opens no turn."""
        start, openings = self._tokenizer.bos_token or "", list[str]()
        opens_turns = bool(start) and start in self._probe(_QUESTION, _ANSWER).partition("zqQUESTION")[2]
        for turns in ([_QUESTION], [Turn("system", "zqSYSTEM"), _QUESTION]):
            head = self._probe(*turns).partition("zq")[0]
            head = (head if opens_turns else head.removeprefix(start)).strip()
            openings += self._added.findall(head) or head.splitlines()[-1:]
        return tuple(dict.fromkeys(openings))

    @cached_property
    def after_question(self) -> str:
        """The text with which the template closes a user's turn."""
        return self._probe(_QUESTION).partition("zqQUESTION")[2]

    @cached_property
    def reply_header(self) -> str:
        """The text that opens an assistant's turn: the generation prompt up to any mark of reasoning."""
        marks = "<think>", "</think>", self.reasoning_marks.opener.strip()
        return re.split("|".join(map(re.escape, marks)), self.generation_prompt)[0].strip()

    @cached_property
    def generation_prompt(self) -> str:
        """The text that `add_generation_prompt` adds after a user's turn."""
        plain, asking = self._probe(_QUESTION), self._probe(_QUESTION, ask_for_reply=True)
        return asking[len(_common_start(plain, asking)) :]

    @cached_property
    def reasoning_marks(self) -> ReasoningMarks:
        """The marks that the template writes around reasoning, or <think> tags if it shows none."""
        for args in [{}, *({name: True} for name in THINKING_SWITCHES)]:
            plain, reasoned = (
                self._probe(_QUESTION, reply, args=args).partition("zqQUESTION")[2] for reply in (_ANSWER, _REASONED)
            )
            if found := re.match(r"(.*)zqREASON(.*)zqANSWER", reasoned, re.DOTALL):
                if "</think>" in found[2]:
                    return THINK_TAGS._replace(closer=found[2])
                prompt = self._probe(_QUESTION, ask_for_reply=True, args=args).partition("zqQUESTION")[2]
                header, plain = _common_start(prompt, plain, reasoned), plain.partition("zqANSWER")[0]
                opener, answer_opener = found[1][len(header) :], plain[len(header) :]
                if not opener.strip() and (tokens := list(self._added.finditer(header))):
                    opener, answer_opener = found[1][tokens[-1].start() :], ""  # the default is an empty block
                if opener.strip() and found[2].strip():
                    return ReasoningMarks(opener, found[2], answer_opener)
        return THINK_TAGS

    @property
    def reasons(self) -> bool:
        """Whether a reply under this template may begin with reasoning."""
        has_marks = self.reasoning_marks is not THINK_TAGS or "</think>" in str(self._tokenizer.chat_template)
        prompt = self.generation_prompt
        return self.opens_reasoning(prompt) or (has_marks and not self.closes_reasoning(prompt))

    def opens_reasoning(self, prompt: str) -> bool:
        """Return whether a prompt ends by opening a block of reasoning, so that the reply begins inside it."""
        return prompt.rstrip().endswith(("<think>", self.reasoning_marks.opener.strip()))

    def closes_reasoning(self, prompt: str) -> bool:
        """Return whether a prompt ends by closing a block of reasoning, so that the reply has none."""
        return prompt.rstrip().endswith(("</think>", self.reasoning_marks.closer.strip()))

    @cached_property
    def thinking_switch(self) -> str | None:
        """The name of the template argument that turns reasoning on, if the template has it off by default."""
        for name in THINKING_SWITCHES if self.closes_reasoning(self.generation_prompt) else ():
            if not self.closes_reasoning(self._probe(_QUESTION, ask_for_reply=True, args={name: True}) or "</think>"):
                return name
        return None

    def without_duplicate_tokens(self, chat: Chat) -> Chat:
        """Return the chat without any BOS or closing token in its turns that the template would write a second time."""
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
    def has_own_reasoning_format(self) -> bool:
        """Whether the template writes reasoning in some other way than between <think> tags."""
        text = self._probe(_QUESTION, _REASONED)
        return "zqREASON" in text and "</think>" not in text

    @cached_property
    def closes_last_reply(self) -> bool:
        """Whether the template writes anything but white space after a chat's last reply."""
        return bool(self._tails[1].strip())

    @cached_property
    def closers(self) -> list[str]:
        """The strings that end a reply, at the end of a chat and within it.

        They are added tokens, or else plain text.
        """
        within, at_end = self._tails
        shared = os.path.commonprefix([within, at_end])  # noqa: RUF071
        if token := self._added.search(shared):
            # Some templates write two tokens, as in <|END_RESPONSE|><|END_OF_TURN_TOKEN|>, and the second one stops.
            while self.generation_prompt and token[0] != self._tokenizer.eos_token:
                if not (following := self._added.match(shared, token.end())):
                    break
                token = following
            return [token[0]]
        tokens = [token[0] for tail in (at_end, within) if (token := self._added.search(tail))]
        return tokens or ([at_end.strip()] if self.closes_last_reply else [])

    @cached_property
    def inner_tokens(self) -> list[str]:
        """The tokens that close some replies and also stand within others, as gpt-oss's `<|end|>` does."""
        inner = [token for token in self.closers if token in self.reasoning_marks.closer]
        return inner if len(inner) < len(self.closers) else []

    @cached_property
    def stop_tokens(self) -> list[str]:
        """The tokens at which generation stops. The first is the one that ends a reply without tool calls."""
        closers = dict.fromkeys([*self.closers, *self.call_closers])
        return [token for token in closers if self._added.fullmatch(token) and token not in self.inner_tokens]

    def missing_stop(self, reply: str, has_calls: bool, place: str) -> str:
        """Return the stop token to append to a chat's last reply, or "" if the template has written one."""
        end = self._tokenizer.eos_token
        if any(token in reply for token in [*self.stop_tokens, *filter(None, [end])]):
            return ""
        fitting = [token for token in (self.call_closers if has_calls else self.closers) if token in self.stop_tokens]
        if not (stop := next(iter(fitting), end)):
            raise InputError(
                f"{place}: the chat template writes no token after a reply and the tokenizer has no EOS, so the model "
                "could never stop. Set tokenizer.chat_template to one that closes replies with a token."
            )
        return stop

    @cached_property
    def tokens(self) -> list[str]:
        """The added tokens that the template writes around questions and answers."""
        return list(dict.fromkeys(self._added.findall(self._probe(_QUESTION, _ANSWER, _QUESTION, _ANSWER))))

    @cached_property
    def call_closers(self) -> list[str]:
        """The strings that end a turn which calls tools."""
        at_end = self._probe(_QUESTION, _CALL).partition("zqvalue")[2]
        if any(closer in at_end for closer in self.closers):
            return self.closers
        if self.closes_last_reply:
            return self._added.findall(at_end)[-1:]
        # As in GLM, where a turn ends with the next one's role.
        within = self._probe(_QUESTION, _CALL, _RESULT).partition("zqvalue")[2]
        return self._added.findall(within.removeprefix(at_end))[:1]

    @cached_property
    def _tails(self) -> tuple[str, str]:
        """The text that follows a reply before the next question, and the text that follows it at the end of a chat."""
        within = self._probe(_QUESTION, _ANSWER, _QUESTION).partition("zqANSWER")[2].partition("zqQUESTION")[0]
        return within, self._probe(_QUESTION, _ANSWER).partition("zqANSWER")[2]

    def _probe(self, *turns: Turn, ask_for_reply: bool = False, args: Mapping[str, Any] = {}) -> str:
        """Render a chat of these turns, or return "" if the template refuses it."""
        with suppress(InputError):
            return self.apply(Chat("", list(turns), [], dict(args)), ask_for_reply)
        return ""

    def content_of(self, text: str) -> Any:
        """Return a turn's text in the form that the template takes: a string, or a list of typed parts."""
        return [{"type": "text", "text": text}] if self._as_parts else text

    def _message(self, turn: Turn) -> dict[str, Any]:
        content = as_parts(turn, lambda picture: {}) if turn.pictures else self.content_of(turn.content)
        message: dict[str, Any] = {"role": turn.role, "content": content, **dict(turn.extras)}
        if turn.reasoning:
            message |= dict.fromkeys(REASONING_FIELDS, turn.reasoning)
        if turn.calls:
            as_json, no_content = self._call_style
            message["content"] = content if turn.content else no_content
            message["tool_calls"] = [as_tool_call(call, as_json) for call in turn.calls]
        return message


def _common_start(*texts: str) -> str:
    """Return the common prefix of the texts, without an unfinished tag at its end."""
    common = os.path.commonprefix(texts)  # noqa: RUF071
    return common if common in texts else re.sub(r"<[^<>]*$", "", common)


@cache
def _on_date(template: str, date: datetime.date | None) -> str:
    """Return the template with `date` in place of its calls of `strftime_now`, whose clock transformers can't set."""
    if date is None:
        return template
    return re.sub(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""", lambda call: repr(date.strftime(call[2])), template)
