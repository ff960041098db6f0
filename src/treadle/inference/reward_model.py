"""A reward model: a classifier with one output, called as a reward function is."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification

from treadle.data.tokenizer import load_tokenizer
from treadle.errors import InputError, first_line
from treadle.model.config import any_config, context_length

MICRO_BATCH_TOKENS = {"cpu": 2048, "mps": 4096, "cuda": 8192}  # with padding


def reward_models(rewards: Sequence[str]) -> list[str]:
    """Those of `rl.rewards` that name a folder or a hub id, and no function."""
    names = (name for name in rewards if ":" not in name and not name.endswith(".py"))
    return [name for name in names if "/" in name or Path(name, "config.json").is_file()]


def reward_model_parameters(path: str, trust_remote_code: bool) -> int:
    config = _config(path, trust_remote_code)
    with torch.device("meta"):
        model = AutoModelForSequenceClassification.from_config(config, trust_remote_code=trust_remote_code)
    return model.num_parameters()


class RewardModel:
    """Each rank holds it whole."""

    def __init__(self, path: str, trust_remote_code: bool, device: torch.device, dtype: torch.dtype) -> None:
        folder, config = Path(path), _config(path, trust_remote_code)
        self.__name__ = f"{folder.parent.name}/{folder.name}" if folder.name in ("final", "best") else folder.name
        self._tokenizer, self._context = load_tokenizer(path, trust_remote_code), context_length(config)
        try:
            model, report = AutoModelForSequenceClassification.from_pretrained(
                path, dtype=dtype, use_safetensors=True, trust_remote_code=trust_remote_code, output_loading_info=True
            )
        except Exception as error:  # transformers raises a dozen kinds for weights that it can't read
            raise InputError(f"rl.rewards: can't load the reward model {path}: {first_line(error)}") from None
        if missing := report["missing_keys"]:
            raise InputError(f"rl.rewards: {path} has no weights for {min(missing)}. Name a trained reward model.")
        self._model, self._pad = model.to(device).eval(), config.get_text_config().pad_token_id

    def __call__(self, prompts: list, completions: list) -> list[float | None]:
        """A chat that is longer than the model's context gets None, as a score of its start would mislead."""
        texts = [self._encoded(prompt, reply) for prompt, reply in zip(prompts, completions, strict=True)]
        lengths = {number: len(text["input_ids"]) for number, text in enumerate(texts)}
        waiting = sorted((n for n, size in lengths.items() if size <= (self._context or size)), key=lengths.__getitem__)
        scores: dict[int, float] = {}
        while waiting:
            longest = lengths[waiting[-1]]
            count = 1 if self._pad is None else max(1, MICRO_BATCH_TOKENS[self._model.device.type] // longest)
            waiting, batch = waiting[:-count], waiting[-count:]
            scores |= zip(batch, self._scores([texts[number] for number in batch], longest), strict=True)
        return [scores.get(number) for number in lengths]

    def _encoded(self, prompt: str | list, reply: str | list) -> Any:
        if isinstance(prompt, str):
            prompt, reply = [{"role": "user", "content": prompt}], [{"role": "assistant", "content": reply}]
        turns: list[Any] = [*prompt, *reply]
        if self._tokenizer.chat_template:
            return self._tokenizer.apply_chat_template(turns, return_dict=True)
        return self._tokenizer(turns[-2]["content"], turns[-1]["content"])

    def _scores(self, texts: list, longest: int) -> list[float]:
        """Padded with the model's own token, as that is how it finds each text's last."""
        inputs = {
            key: [text[key] + [self._pad if key == "input_ids" else 0] * (longest - len(text[key])) for text in texts]
            for key in texts[0]
        }
        with torch.no_grad():
            on_device = {key: torch.tensor(rows, device=self._model.device) for key, rows in inputs.items()}
            return self._model(**on_device).logits[:, 0].float().tolist()


def _config(path: str, trust_remote_code: bool) -> Any:
    config = any_config(path, trust_remote_code)
    if config.num_labels != 1:
        raise InputError(
            f"rl.rewards: {path} is no reward model. Name a sequence classifier with one label, as TRL's "
            "RewardTrainer saves."
        )
    return config
