"""Scoring replies with a reward model that treadle trained, on exactly the tokens that training would have given it."""

from collections.abc import Sequence
from typing import Any

import torch

from treadle import hardware
from treadle.data.formats.shapes import Chat
from treadle.data.formats.template_args import read_template_args
from treadle.data.formats.turns import Turn, read_history, read_text, read_tools, read_turns
from treadle.data.formats.unread import Unread
from treadle.data.labelled.reading import as_scored
from treadle.data.sources.fields import is_empty
from treadle.distributed.ranks import Ranks
from treadle.errors import InputError
from treadle.inference.saved import Saved
from treadle.inference.scorer import Scorer
from treadle.recipe import Recipe
from treadle.recipe.schema import Model

PLACE = "A sample"


class OwnRewardModel:
    """A reward model that runs on the fast path, in the chat format and on the base that it was trained with."""

    def __init__(self, path: str, settings: Model, device: torch.device, dtype: torch.dtype) -> None:
        precision = next(name for name, each in hardware.DTYPES.items() if each == dtype)
        keys = {f"model.{name}": getattr(settings, name) for name in ("trust_remote_code", "revisions", "cache")}
        recipe = Recipe().replace(keys | {"train.device": device.type, "train.precision": precision})
        saved = Saved.find(path, recipe, may_score=True)
        if saved.metadata.chat is False:
            raise InputError(f"rl.rewards: {path} was trained on plain texts. Train it on prompts with their replies.")
        self._scorer = Scorer(saved, recipe, Ranks())
        self._scorer.load(self._scorer.generator.context or 1)

    @property
    def takes_pictures(self) -> bool:
        return bool(self._scorer.saved.chat_format.processor)

    def __call__(self, prompts: Sequence, completions: Sequence, columns: dict[str, Any]) -> list[float | None]:
        """Return each reply's reward, or None if it does not fit the context. `columns` are those of the rows."""
        chats = [
            _chat(prompt, reply, {name: values[at] for name, values in columns.items() if values})
            for at, (prompt, reply) in enumerate(zip(prompts, completions, strict=True))
        ]
        scores = self._scorer.scores([[example] for example in self._scorer.encoder.ids_of(chats)])
        return [None if each is None else float(each[0, 0]) for each in scores]


def _chat(prompt: Any, reply: Any, row: dict[str, Any]) -> Chat:
    """Return a prompt and its reply as a chat. A prompt that is text has its earlier turns in the row's columns."""
    row, unread = {name: value for name, value in row.items() if not is_empty(value)}, Unread()
    if isinstance(prompt, str):
        system = read_text(row.get("system") or row.get("system_prompt") or "", PLACE, unread)
        history = read_history(row.get("history"), PLACE, unread)
        turns = [*[Turn("system", system)] * bool(system), *history, Turn("user", prompt)]
    else:
        turns = read_turns(list(prompt), PLACE, unread)
    if not isinstance(reply, str) and (reply[1:] or not reply[-1]["content"]):  # an episode, whose turns are parsed
        turns += read_turns([each | {"content": each["content"] or ""} for each in reply], PLACE, unread)
    else:  # The content is all that the model wrote, so it already spells any reasoning and tool calls.
        turns.append(Turn("assistant", reply if isinstance(reply, str) else reply[-1]["content"]))
    arguments = read_template_args(row.get("chat_template_kwargs"), PLACE)
    return as_scored(Chat(PLACE, turns, read_tools(row.get("tools", []), PLACE), arguments))
