"""The recipe's keys for episodes, which RL, `eval` and `predict` all play in the same way."""

from collections.abc import Sequence
from typing import Any, NamedTuple

USUAL_EPISODE_TOKENS = 4096
CODE_KEYS = ("rl.tools", "rl.environment", "rl.agent")


class EpisodeSettings(NamedTuple):
    """The keys of the `rl` section that have these names."""

    tools: list[str]
    environment: str | None
    agent: str | None
    max_turns: int
    episode_tokens: int | None
    tool_seconds: float
    tool_characters: int
    tool_threads: bool
    reward_seconds: float | None
    columns: str | list[str]

    @property
    def code(self) -> dict[str, list[str]]:
        """The references to the user's code, by the key that holds them."""
        values = self.tools, [self.environment] if self.environment else [], [self.agent] if self.agent else []
        return {key: value for key, value in zip(CODE_KEYS, values, strict=True) if value}

    def added_tokens(self, max_tokens: int) -> int:
        """Return the most tokens that an episode may add to its row's prompt, given those of one reply."""
        return self.episode_tokens or max(USUAL_EPISODE_TOKENS, 4 * max_tokens)


EPISODE_KEYS = tuple(f"rl.{name}" for name in EpisodeSettings._fields)


def trained_columns(stages: Sequence[dict[str, Any] | None]) -> list[str] | None:
    """Return `rl.columns` from the last of a model's stored recipes that has them, or None if none has."""
    stored = (((recipe or {}).get("rl") or {}).get("columns") for recipe in reversed(stages))
    return next((each for each in stored if isinstance(each, list)), None)


def trained_code_keys(recipe: dict[str, Any] | None) -> list[str]:
    """Return the keys of a model's stored recipe that name the code of its episodes."""
    return [key for key in CODE_KEYS if ((recipe or {}).get("rl") or {}).get(key.removeprefix("rl."))]
