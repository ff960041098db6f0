"""The tokens of an episode, kept exactly as the model saw and sampled them.

Writing a whole chat again would change its ids, so each new prompt extends the sampled ids with those of the new
turns. That is right only while the chat template leaves the earlier turns as they were. If it rewrites them, as when it
drops old reasoning, the prompt is what the template writes, and begins another segment.
"""

import json
import re
from dataclasses import dataclass, replace

from treadle.data.chat.episode import Episode, Segment
from treadle.data.chat.messages import as_message
from treadle.data.formats.shapes import Chat
from treadle.data.formats.template_args import TEMPLATE_ARGS
from treadle.data.formats.turns import Turn
from treadle.data.store.prompts import Prompter
from treadle.errors import InputError
from treadle.inference.sampler import Reply

_LONE_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass
class _Thread:
    """A segment, with the text of its last prompt and reply."""

    segment: Segment
    prompt: str = ""  # as the template wrote it
    reply: str = ""  # as the model wrote it, without white space
    stop: str = ""  # the token that ended the reply, if one did


class Transcript:
    """Turns an episode's chat into prompts, and records its replies in `episode`."""

    def __init__(self, prompter: Prompter, stop_ids: set[int], longest: int) -> None:
        """`longest` is the most tokens in one segment."""
        self._prompter, self._format, self._stop_ids, self.longest = prompter, prompter.chat_format, stop_ids, longest
        self.episode, self.chat, self.last_reply = Episode(), Chat("", [], []), Reply([], "", False)
        self.tokenizer, self.as_plain_text = prompter.tokenizer, self._format.as_plain_text
        self.has_malformed_call = False  # in the last reply
        self._threads: list[_Thread] = []
        self._asked: tuple[_Thread | None, str, list[int]] = None, "", []  # the last prompt's thread, text and ids

    def follow(self, chat: Chat) -> None:
        """Take up the chat that the model is to answer next. It usually goes on from the one before."""
        known, episode = self.chat.turns, self.episode
        opening = next((at for at, turn in enumerate(chat.turns) if turn.role == "assistant"), len(chat.turns))
        chat = replace(chat, turns=[*chat.turns[:opening], *map(self._as_text, chat.turns[opening:])])
        if known:
            same = [_is_same(*pair) for pair in zip(known, chat.turns, strict=False)]
            common = [*same, False].index(False)
            episode.is_one_chat &= common == len(known) and chat.tools == self.chat.tools
            episode.messages += map(as_message, chat.turns[common:])
        else:
            turns, settings = chat.turns, self._format.settings
            if settings.system and turns[0].role != "system":
                turns = [Turn("system", settings.system), *turns]
            optional = {"tools": chat.tools, TEMPLATE_ARGS: {**settings.template_args, **chat.template_args}}
            episode.opening = {"prompt": list(map(as_message, turns))}
            episode.opening |= {name: value for name, value in optional.items() if value}
        self.chat = chat

    def tell(self, turn: Turn, is_error: bool = False) -> None:
        """Add a tool's result or an environment's message to the chat."""
        self.episode.errors += [len(self.episode.messages)] * is_error
        self._append(self._as_text(turn))

    def next_prompt(self) -> list[int] | None:
        """Return the ids after which the model replies to the chat, or None if the episode must be cut off here."""
        try:
            text = self._format.prompt(self.chat)
        except InputError:
            if not self.last_reply.calls:
                raise
            self.episode.cut_by = "template"  # as when a model makes two calls, and the template takes one
            return None
        for thread in reversed(self._threads):
            if (added := self._added_ids(thread, text)) is not None:
                self._asked = thread, text, thread.segment.ids + added
                break
        else:
            self._asked = None, text, self._prompter.of_rendered(text, self.chat.place)
        if len(self._asked[2]) >= self.longest:
            self.episode.cut_by = "episode_tokens"
            return None
        return self._asked[2]

    def add(self, reply: Reply) -> Turn:
        """Record the reply to the last prompt, and return it as a turn in which each call has an id."""
        (thread, text, prompt), episode = self._asked, self.episode
        # Calls stay text where no tools are offered, as in serving, and if no later prompt could hold them.
        written, has_tools = json.dumps([vars(call) for call in reply.calls], ensure_ascii=False), bool(self.chat.tools)
        if reply.calls and (not has_tools or _LONE_SURROGATE.search(written)):
            reply = reply._replace(content=reply.text.rpartition("</think>")[2].strip(), calls=())
        if not thread:
            self._threads.append(thread := _Thread(Segment([], [], [])))
            episode.segments.append(thread.segment)
        thread.segment.ids = prompt + reply.ids
        thread.segment.sampled += range(len(prompt), len(prompt) + len(reply.ids))
        thread.segment.logprobs += reply.logprobs
        thread.prompt, thread.reply = text, _without_space(self._format.decode_reply(prompt, reply.ids))
        thread.stop = self.tokenizer.decode(reply.ids[-1:]) if self._stop_ids & set(reply.ids[-1:]) else ""
        self.has_malformed_call = (
            has_tools and reply.ended and not reply.calls and self._format.has_malformed_call(prompt, reply.ids)
        )
        # Mistral's templates take only ids of nine letters and digits.
        calls = tuple(replace(call, id=f"call{episode.calls + at:05d}") for at, call in enumerate(reply.calls, 1))
        episode.turns, episode.calls = episode.turns + 1, episode.calls + len(calls) + self.has_malformed_call
        episode.failed_calls += self.has_malformed_call
        is_full = len(thread.segment.ids) >= self.longest
        episode.cut_by = None if reply.ended else "episode_tokens" if is_full else "max_tokens"
        self.last_reply = reply
        self._append(turn := Turn("assistant", reply.content, reply.reasoning, calls))
        return turn

    def as_reply(self) -> Reply:
        """Return the finished episode as one reply, which metrics and rewards can score."""
        episode = self.episode
        ids = [segment.ids[at] for segment in episode.segments for at in segment.sampled]
        return self.last_reply._replace(ids=ids, ended=episode.cut_by is None, logprobs=(), episode=episode)

    def _added_ids(self, thread: _Thread, text: str) -> list[int] | None:
        """Return the ids that `text` adds to a thread, or None unless it goes on from what was sampled.

        White space may differ, as a template lays out the JSON of a call in its own way.
        """
        start = len(thread.prompt)
        if not thread.stop or not text.startswith(thread.prompt) or (end := text.find(thread.stop, start)) < 0:
            return None
        if _without_space(text[start:end] + thread.stop) != thread.reply:
            return None
        # The stop token is encoded too, since some tokenizers would begin a text with a space.
        stop, *added = self._prompter.of_rendered(text[end:], self.chat.place)
        return added if stop == thread.segment.ids[-1] else None

    def _append(self, turn: Turn) -> None:
        self.chat = replace(self.chat, turns=[*self.chat.turns, turn])
        self.episode.messages.append(as_message(turn))

    def _as_text(self, turn: Turn) -> Turn:
        if turn.role == "assistant":
            return turn
        extras = tuple((name, self.as_plain_text(value)) for name, value in turn.extras)
        return replace(turn, content=self.as_plain_text(turn.content), extras=extras)


def _is_same(known: Turn, sent: Turn) -> bool:
    """Return whether an agent has sent a turn back as it got it. Many leave out its reasoning."""
    calls = [[(call.name, call.arguments) for call in turn.calls] for turn in (known, sent)]
    return known.role == sent.role and known.content.strip() == sent.content.strip() and calls[0] == calls[1]


def _without_space(text: str) -> str:
    return "".join(text.split())
