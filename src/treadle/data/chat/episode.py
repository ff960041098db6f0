"""The record of an episode: a chat of many turns between a model and its tools, environment or agent."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from treadle.data.formats.turns import PICTURE_TAG
from treadle.pictures.decoding import Picture

Message = dict[str, Any]
"""A turn in OpenAI's form, with a role and content."""

CutBy = Literal["max_tokens", "max_turns", "episode_tokens", "template"]
"""The limit that ended an episode early. `template` means that the chat template can't write the model's calls."""


@dataclass
class Segment:
    """Tokens that the model saw as one sequence, and that become one example for training.

    It ends with a sampled token. An episode has several if the chat template rewrites earlier turns.
    """

    ids: list[int]
    sampled: list[int]  # the positions in `ids` of the tokens that the model chose
    logprobs: list[float]  # of those tokens as they were drawn, if that was recorded
    pictures: Sequence[Picture] = ()  # those of the prompt


@dataclass
class Episode:
    """All that happened in one episode."""

    task: str = ""  # a digest of its row, which tells apart the tasks that open with the same words
    opening: dict[str, Any] = field(default_factory=dict)  # its first prompt and its tools, as the fields of a row
    messages: list[Message] = field(default_factory=list)  # all turns after the opening
    errors: list[int] = field(default_factory=list)  # the places in `messages` that tell the model of a failed call
    segments: list[Segment] = field(default_factory=list)
    turns: int = 0  # the number of the model's replies
    calls: int = 0  # the number of its tool calls, with the malformed ones
    failed_calls: int = 0
    cut_by: CutBy | None = None
    is_one_chat: bool = True  # false if an agent rewrote or restarted its chat, so that no row of data could hold it
    own_reward: float | None = None  # from the environment or the agent
    environment: Any = None  # the user's instance, until the episode has been scored

    def stored(self) -> dict[str, Any]:
        """Return the part of the record that files of rollouts, replies and predictions keep."""
        names = "task", "opening", "messages", "errors", "turns", "calls", "failed_calls", "cut_by", "is_one_chat"
        return {name: getattr(self, name) for name in names}


def message_text(message: Message) -> str:
    """Return a message for people to read: its content, and then each tool call on a line of its own."""
    functions = [call["function"] for call in message.get("tool_calls", ())]
    calls = [f"{each['name']}({json.dumps(each['arguments'], ensure_ascii=False)})" for each in functions]
    content = message["content"]
    text = "".join(part.get("text", PICTURE_TAG) for part in content) if isinstance(content, list) else content
    return "\n".join(filter(None, [text, *calls]))


def to_last_reply(messages: list[Message]) -> list[Message]:
    """Return an episode's messages without any that follow the model's last reply."""
    return messages[: max((at for at, each in enumerate(messages, 1) if each.get("role") == "assistant"), default=0)]


def episode_figures(episodes: list[Episode]) -> dict[str, float]:
    """Return the mean number of turns, calls and failed calls in an episode, or nothing if there is none."""
    names = {"episode_turns": "turns", "episode_calls": "calls", "episode_errors": "failed_calls"}
    return {
        figure: sum(getattr(each, name) for each in episodes) / len(episodes)
        for figure, name in names.items()
        if episodes
    }
