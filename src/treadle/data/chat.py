"""Rendering a chat with any template, and finding the assistant's replies in the result.

Searching for a reply's text would also find it in the question, and rendering growing prefixes fails with templates
that rewrite earlier turns. So the chat is rendered twice, once with a mark at the end of each message. A reply starts
after the previous mark and the generation prompt, and ends with the first closing token after its own mark.
"""

import datetime
import os
import re
from functools import cache
from typing import Any

from treadle.data.shapes import Chat
from treadle.errors import InputError, first_line

DEFAULT_TEMPLATE = (
    "{{ bos_token if bos_token and bos_token != eos_token else '' }}"
    "{% for message in messages %}"
    "{{ message.role | capitalize }}:\n{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' else '' }}{{ '\n' }}"
    "{% endfor %}"
    "{{ 'Assistant:\n' if add_generation_prompt else '' }}"
)
"""For base models. It uses no new tokens, so LoRA can learn it."""

_MARK = re.compile(r"zqTURN(\d+)ENDqz")


class ChatRenderer:
    def __init__(self, tokenizer: Any, date: datetime.date | None = None) -> None:
        self._date = date
        self._tokenizer = tokenizer
        self._openers: dict[str, tuple[str, int]] = {}
        self.closers = self._find_closers()
        self._closer = re.compile("|".join(map(re.escape, self.closers)) or "$^")

    def render(self, chat: Chat, find_replies: bool = True) -> tuple[str, list[tuple[int, int]]]:
        """The chat's text, and the character spans of the replies with their closing tokens."""
        text = self._apply(chat.messages, chat.place)
        if not find_replies:
            return text, []
        marked = [_with_mark(message, number) for number, message in enumerate(chat.messages)]
        unmarked, ends = _remove_marks(self._apply(marked, chat.place))
        if unmarked != text:
            raise InputError(f"{chat.place}: can't find the replies in this chat template. Use data.loss_on=all.")
        spans = []
        for number, message in enumerate(chat.messages):
            if message["role"] == "assistant" and number - 1 in ends and number in ends:
                start = ends[number - 1] + self._opener_length(marked[:number], text, ends[number - 1], chat.place)
                closer = self._closer.search(text, ends[number], ends.get(number + 1, len(text)))
                spans.append((start, closer.end() if closer else ends[number]))
        return text, spans

    def _opener_length(self, history: list[dict], text: str, position: int, place: str) -> int:
        """How much of `text` from `position` the template writes itself when it asks for a reply."""
        role = history[-1]["role"]
        opener, matched_before = self._openers.get(role, ("", 1))
        if _shared_length(opener, text, position) < matched_before:
            opener = _MARK.split(self._apply(history, place, add_generation_prompt=True))[-1]
            self._openers[role] = opener, _shared_length(opener, text, position)
        return _shared_length(opener, text, position)

    def _find_closers(self) -> list[str]:
        """The first added token after a reply, in the middle of a chat and at its end."""
        roles = ["user", "assistant", "user", "assistant"]
        probe = [_with_mark({"role": role, "content": "x"}, number) for number, role in enumerate(roles)]
        text, ends = _remove_marks(self._apply(probe, "A plain chat"))
        tokens = [token for token in self._tokenizer.get_added_vocab() if token.strip()]
        closers = []
        for number in sorted({1, 3} & ends.keys()):
            tail = text[ends[number] : ends.get(number + 1)]
            if found := [token for token in tokens if token in tail]:
                closers.append(min(found, key=lambda token: (tail.index(token), -len(token))))
        return list(dict.fromkeys(closers))

    def _apply(self, messages: list[dict], place: str, **options: Any) -> str:
        try:
            template = _on_date(self._tokenizer.get_chat_template(tools=options.get("tools")), self._date)
            return self._tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False, **options)
        except Exception as error:  # a template can raise anything
            raise InputError(f"{place}: the chat template refused it: {first_line(error)}") from None


@cache
def _on_date(template: str, date: datetime.date | None) -> str:
    """transformers has no way to set a template's clock."""
    if date is None:
        return template
    return re.sub(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""", lambda call: repr(date.strftime(call[2])), template)


def _with_mark(message: dict[str, Any], number: int) -> dict[str, Any]:
    # Before any trailing space, which the template may trim.
    content = message["content"]
    end = len(content.rstrip())
    return message | {"content": f"{content[:end]}zqTURN{number}ENDqz{content[end:]}"}


def _remove_marks(marked: str) -> tuple[str, dict[int, int]]:
    pieces = _MARK.split(marked)
    ends, position = {}, 0
    for text, number in zip(pieces[::2], pieces[1::2], strict=False):
        position += len(text)
        ends[int(number)] = position
    return "".join(pieces[::2]), ends


def _shared_length(opener: str, text: str, position: int) -> int:
    return len(os.path.commonprefix([opener, text[position : position + len(opener)]]))  # noqa: RUF071
