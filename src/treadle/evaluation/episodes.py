"""Playing and scoring episodes for held-out rows, as `eval`, `predict` and a run's task metrics all do."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from treadle.data.store.prompts import Prompt, Prompter
from treadle.errors import InputError
from treadle.evaluation.task_metrics import EpisodeReward, Judged, Metric, MetricScorer
from treadle.inference.episodes.player import Find, Player, Start, columns_read
from treadle.inference.generation import Generator
from treadle.inference.sampler import Sampler, Sampling
from treadle.recipe import Recipe
from treadle.recipe.episodes import EPISODE_KEYS, trained_code_keys, trained_columns
from treadle.user_code import loader, name_of, one_or_several, placeholder_for

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class EpisodeOptions:
    """The options of `evaluate` and `predict` for episodes. Each piece of code is an object, or `FILE.py:name`."""

    tools: Sequence[str | Callable] | str | Callable = ()
    environment: Any = None
    agent: str | Callable | None = None
    max_turns: int | None = None

    def as_keys(self) -> tuple[dict[str, Any], dict[tuple[str, str], Any]]:
        """Return the recipe keys that these options stand for, and the objects by the key and placeholder of each."""
        passed: dict[tuple[str, str], Any] = {}

        def reference(key: str, code: Any) -> str | None:
            if code is None or isinstance(code, str):
                return code
            if passed.setdefault((key, placeholder := placeholder_for(code)), code) is not code:
                raise InputError(f"Two tools are called {name_of(code)}. Give each a name of its own.")
            return placeholder

        keys = {
            "rl.tools": [reference("rl.tools", each) for each in one_or_several(self.tools)] or None,
            "rl.environment": reference("rl.environment", self.environment),
            "rl.agent": reference("rl.agent", self.agent),
            "rl.max_turns": self.max_turns,
        }
        return {key: value for key, value in keys.items() if value is not None}, passed


@dataclass(frozen=True)
class Episodes:
    """The episodes that a command plays in place of single replies."""

    player: Player
    columns: list[str] | None  # those that the environment or agent reads

    def reading(self, generator: Generator, max_tokens: int) -> Prompter:
        """Check a model's chat format, and return a prompter that reads rows as RL does.

        Rows are identified by the columns that the model was trained with, or it would not be known which it has seen.
        """
        self.player.check_format(generator.prompter, max_tokens, generator.context)
        metadata, columns = generator.saved.metadata, self.columns
        trained = trained_columns([*(stage["recipe"] for stage in metadata.earlier_stages), metadata.recipe])
        if columns is not None and trained is not None and self.player.settings.columns == "auto":
            columns = trained
        return replace(generator.prompter, of_rollouts=True, of_episodes=True, environment_reads=columns)


@contextmanager
def loaded_code(settings: Recipe, passed: dict, sampling: Sampling) -> Iterator[tuple[Find, Episodes | None]]:
    """Yield the function that loads the user's code, and the episodes that a command's settings ask for, if any."""
    if settings.episodes and (sampling.stop or sampling.shape):
        raise InputError("--stop, --schema and --choices would keep a reply from calling tools. Leave them out.")
    if not settings.episodes and (unused := sorted(settings.stated_keys() & set(EPISODE_KEYS))):
        raise InputError(f"{unused[0]} is for episodes. Add --tools, --environment or --agent, or leave it out.")
    has_only_tools = settings.episodes and not (settings.episodes.environment or settings.episodes.agent)
    if has_only_tools and "rl.reward_seconds" in settings.stated_keys():
        raise InputError("rl.reward_seconds limits an environment or an agent. For tools, set rl.tool_seconds.")
    with loader(passed) as find:
        if not settings.episodes:
            yield find, None
            return
        with closing(Player(settings.episodes, find)) as player:
            yield find, Episodes(player, columns_read(settings.episodes, find))


def prepare_for_episodes(generator: Generator, episodes: Episodes | None, max_tokens: int) -> None:
    """Make the generator read its rows for the episodes. If there are none, warn if the model was trained in some."""
    saved = generator.saved
    if episodes:
        generator.prompter = episodes.reading(generator, max_tokens)
    elif options := [key.replace("rl.", "--") for key in trained_code_keys(saved.metadata.recipe)]:
        log.warning("%s was trained in episodes. To play them here too, add %s.", saved.path, " and ".join(options))


def scorer_for(metrics: Sequence[Metric], player: Player | None, role: str = "metric") -> MetricScorer:
    """Return a scorer with these metrics, and then any reward that the episodes bring with them."""
    if not player:
        return MetricScorer(metrics)
    name = player.host.reward_name
    if name in [metric.name for metric in metrics]:
        raise InputError(f"The name {name} is that of the episodes' own reward. Give your {role} another.")
    own = [EpisodeReward(name, player.definition, role)] if name else []
    return MetricScorer([*metrics, *own], has_environments=bool(player.settings.environment))


def checked(prompts: Iterable[Prompt], player: Player | None, prompter: Prompter) -> Iterator[Prompt]:
    """Yield the prompts, after checking that an episode can begin with each, if episodes are to be played."""
    for prompt in prompts:
        if player:
            player.host.check(prompt, prompter)
        yield prompt


def played(
    player: Player,
    sampler: Sampler,
    scorer: MetricScorer,
    starts: Iterable[Start],
    sampling: Sampling,
    longest: int | None,
) -> Iterator[Judged]:
    """Yield each episode with its scores, in order. They are played in rounds of as many as the engine runs at once.

    If the weights are sharded, every rank must read this to its end.
    """
    waiting = iter(starts)
    while sampler.served.any_busy(bool(some := list(islice(waiting, sampler.engine.batch)))):

        def play_and_score(some: list[Start] = some) -> list[Judged]:
            replies = player.play(sampler, some, sampling, longest)
            return list(scorer.scored(zip((start.prompt for start in some), replies, strict=True)))

        # Ranks that share weights must fail together, or the others would wait for this one in the next round.
        judged = sampler.served.ranks.together(play_and_score) if sampler.served.sharded else play_and_score()
        for _, reply, _ in judged:
            assert reply.episode
            reply.episode.environment = None
        yield from judged
