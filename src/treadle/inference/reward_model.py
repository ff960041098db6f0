"""Scoring replies with a reward model: a sequence classifier with one output, called like a reward function."""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from treadle.checkpoint.run_folder import RECIPE
from treadle.data.chat.episode import to_last_reply
from treadle.data.formats.earlier_versions import FORMAT_VERSION
from treadle.data.formats.turns import REASONING_FIELDS
from treadle.inference.own_reward_model import OwnRewardModel
from treadle.inference.reward_files import RewardFiles
from treadle.inference.scorer import MICRO_BATCH_TOKENS
from treadle.model.loading import adapter_files
from treadle.model.loading.config import context_length
from treadle.recipe.schema import Model


def reward_models(rewards: Sequence[str]) -> list[str]:
    """Return the entries of `rl.rewards` that name a reward model's folder, run or Hub id, rather than a function."""
    names = (name for name in rewards if ":" not in name and not name.endswith(".py"))
    configs = "config.json", adapter_files.CONFIG, RECIPE
    return [name for name in names if "/" in name or any(Path(name, config).is_file() for config in configs)]


class RewardModel:
    """A reward model that scores replies as TRL's GRPOTrainer does. Each rank holds a full copy.

    If treadle trained the reward model on chats, a plain prompt and its reply are given to it as a chat too, in the
    chat format that was saved with it. If treadle also trained its head, it reads the very tokens of that training.
    """

    def __init__(
        self, name: str, settings: Model, device: torch.device, dtype: torch.dtype, version: int = FORMAT_VERSION
    ) -> None:
        """Load the reward model that `name`, a folder or a Hub id, refers to.

        `version` is the format version of the run's token stores. A run that began with an earlier version is scored by
        that version's rules, so that its rewards do not change when it resumes.
        """
        folder, files = Path(name), RewardFiles.find(name, settings)
        self.__name__ = f"{folder.parent.name}/{folder.name}" if folder.name in ("final", "best") else folder.name
        self.files = files
        config, metadata = files.config(), adapter_files.stored_metadata(files.path)
        self._own = OwnRewardModel(files.path, settings, device, dtype) if metadata.head else None
        if self._own:
            return
        self._tokenizer, self._context = files.tokenizer(), context_length(config)
        self._expects_chats = version < 3 or (bool(metadata.recipe) and metadata.chats_with(self._tokenizer))
        # A decoder scores the last token that is not padding. TRL's trainers take the pad token from the tokenizer.
        pads = [self._tokenizer.pad_token_id, self._tokenizer.eos_token_id] if version >= 3 else []
        pads.append(config.get_text_config().pad_token_id)
        self._pad = config.get_text_config().pad_token_id = next((pad for pad in pads if pad is not None), None)
        # An encoder such as BERT scores its first token, [CLS], which is added here only to a pair of texts.
        self._reads_pairs = self._tokenizer.encode("a", "b")[0] == self._tokenizer.cls_token_id
        self._model = files.load(config, dtype).to(device).eval()

    @property
    def takes_pictures(self) -> bool:
        return bool(self._own and self._own.takes_pictures)

    def __call__(
        self,
        prompts: list,
        completions: list,
        system: list | None = None,
        system_prompt: list | None = None,
        history: list | None = None,
        tools: list | None = None,
        chat_template_kwargs: list | None = None,
    ) -> list[float | None]:
        """Return a score for each reply to its prompt. The other arguments are columns that the rows may have.

        An input that is longer than the model's context gets None, because a score of its beginning would mislead.
        """
        completions = [each if isinstance(each, str) else to_last_reply(each) or each for each in completions]
        if self._own:
            columns = {"system": system, "system_prompt": system_prompt, "history": history, "tools": tools}
            return self._own(prompts, completions, columns | {"chat_template_kwargs": chat_template_kwargs})
        texts = [self._encoded(prompt, reply) for prompt, reply in zip(prompts, completions, strict=True)]
        lengths = {number: len(text["input_ids"]) for number, text in enumerate(texts)}
        fitting = (number for number, size in lengths.items() if 0 < size <= (self._context or size))
        waiting = sorted(fitting, key=lengths.__getitem__)
        scores: dict[int, float] = {}
        while waiting:
            longest = lengths[waiting[-1]]
            count = 1 if self._pad is None else max(1, MICRO_BATCH_TOKENS[self._model.device.type] // longest)
            waiting, batch = waiting[:-count], waiting[-count:]
            scores |= zip(batch, self._scores([texts[number] for number in batch], longest), strict=True)
        return [scores.get(number) for number in lengths]

    def _encoded(self, prompt: Any, reply: Any) -> Any:
        """Tokenise a prompt together with its reply. Either both are text, or both are lists of chat turns."""
        if isinstance(prompt, str) and self._expects_chats:
            prompt, reply = [{"role": "user", "content": prompt}], [{"role": "assistant", "content": reply}]
        if not isinstance(prompt, str):
            turns = [_for_template(turn) for turn in (*prompt, *reply)]
            if self._tokenizer.chat_template:
                return self._tokenizer(
                    self._tokenizer.apply_chat_template(turns, tokenize=False), add_special_tokens=False
                )
            return self._tokenizer(turns[-2]["content"], turns[-1]["content"])
        if self._reads_pairs:
            return self._tokenizer(prompt, reply)
        return self._tokenizer(prompt + reply, add_special_tokens=False)

    def _scores(self, texts: list, longest: int) -> list[float]:
        inputs = {
            key: [text[key] + [self._pad if key == "input_ids" else 0] * (longest - len(text[key])) for text in texts]
            for key in texts[0]
        }
        with torch.no_grad():
            on_device = {key: torch.tensor(rows, device=self._model.device) for key, rows in inputs.items()}
            return self._model(**on_device).logits[:, 0].float().tolist()


def _for_template(turn: dict[str, Any]) -> dict[str, Any]:
    """Convert a turn from OpenAI's form to the one that chat templates expect.

    Templates expect the content to be text, and a tool call's arguments to be an object. Many treat any turn that has
    the key `tool_calls` as a call, even if it is empty, and they differ in their name for the reasoning field.
    """
    converted = {key: value for key, value in turn.items() if value} | {"content": turn.get("content") or ""}
    if reasoning := turn.get("reasoning_content"):
        converted |= dict.fromkeys(REASONING_FIELDS, reasoning)
    if calls := turn.get("tool_calls"):
        converted["tool_calls"] = [call | {"function": _with_parsed_arguments(call["function"])} for call in calls]
    return converted


def _with_parsed_arguments(function: dict[str, Any]) -> dict[str, Any]:
    """Return a tool call's function with its arguments parsed from JSON.

    Arguments that are an object already, or that are not valid JSON, stay as they are.
    """
    with suppress(TypeError, ValueError):
        return function | {"arguments": json.loads(function.get("arguments", ""))}
    return function
