"""Scoring replies with task metrics and reward functions.

A user's function is called in the way that TRL calls a reward function, and every failure is traced to its row.
"""

import copy
import inspect
import logging
import statistics
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import groupby, islice
from pathlib import Path
from typing import Any

from treadle import hardware
from treadle.data.chat.episode import episode_figures
from treadle.data.chat.messages import as_message, as_tool_call
from treadle.data.formats.turns import Turn
from treadle.data.formats.unread import unsupervised_row_advice
from treadle.data.sources.fields import by_name, field_name
from treadle.data.store.prompts import Prompt, surveyed
from treadle.distributed.joining import local_rank
from treadle.errors import InputError, MetricError, TreadleError
from treadle.evaluation.against_reference import NAMES, AgainstReference
from treadle.evaluation.class_scores import MACRO_F1, ClassRow, LabelPair, LabelScore, WrittenLabels
from treadle.evaluation.judge import Judge
from treadle.inference.episodes.seats import NEEDS_MAIN_THREAD
from treadle.inference.reward_files import RewardFiles
from treadle.inference.reward_model import RewardModel, reward_models
from treadle.inference.sampler import Reply
from treadle.recipe import Recipe
from treadle.user_calls import started
from treadle.user_code import UserFunction, absolute_score, file_of, judge_file, name_of, score_name

log = logging.getLogger(__name__)

ROWS_IN_A_CALL = 64
# treadle writes these fields to metrics.jsonl itself, so no task metric may take one of their names.
OWN_FIELDS = {"step", "split", "loss", "perplexity", "bits_per_byte", "target_tokens", "sources", "cross_entropy"}
OWN_FIELDS |= {"aux_loss", "distill_loss", "reply_tokens", "truncated_share", "is_training_score", "measure_changed"}
OWN_FIELDS |= {
    "episode_turns",
    "episode_calls",
    "episode_errors",
    "waiting_seconds",
    "clipped_share",
    "refilled_groups",
}
KEYWORDS = ("prompts", "completions", "completion_ids", "references", "ended", "contents", "reasonings", "tool_calls")
REWARD_KEYWORDS = ("trainer_state", "log_extra", "log_metric")
ENVIRONMENTS = "environments"  # the keyword for each episode's own instance, as in TRL

Answered = tuple[Prompt, Reply]
Judged = tuple[Prompt, Reply, dict[str, float | None]]


@dataclass(frozen=True)
class Call:
    """The rows and other arguments for one call of a metric or a reward function."""

    rows: Sequence[Answered]
    columns: Iterable[str]  # the names of all columns that any row of the data has
    extra_keywords: Mapping[str, Any]  # more keyword arguments, which are passed without being copied
    seconds: float | None = None  # the time limit for the call


@dataclass(frozen=True)
class Metric:
    """A named task metric or reward, which gives each reply a score."""

    name: str
    function: Any  # a user's function, a reward model, a `Judge` or an `AgainstReference`
    role: str  # "metric" or "reward", for messages

    def check(self, prompt: Prompt) -> None:
        """Raise InputError if this is a built-in metric or a judge that can't score the row."""
        is_blind = self.is_judge or (isinstance(self.function, RewardModel) and not self.function.takes_pictures)
        if prompt.pictures and is_blind:
            raise InputError(
                f"{prompt.place}: the row has a picture, which {self.name} would not see. Use a built-in metric, a "
                "function of your own, or a reward model that `treadle reward` trained from a vision-language model."
            )
        if (self.is_built_in or self.is_judge) and (objection := self.function.objection(prompt)):
            if not prompt.reference and (task := unsupervised_row_advice(by_name(prompt.fields, prompt.place))):
                raise InputError(f"{prompt.place}: {task}")
            raise InputError(
                f"{prompt.place}: {self.name} has nothing to compare with: {objection.rstrip('.')}. Fix or remove the "
                f"row, or say which of its fields ({', '.join(map(str, prompt.fields))}) hold what, as in "
                "{path: FILE, columns: {question: problem, answer: result}}."
            )

    @property
    def is_built_in(self) -> bool:
        return isinstance(self.function, AgainstReference)

    @property
    def is_judge(self) -> bool:
        """Whether the scores are model-labelled. A score of None then means a verdict that could not be read."""
        return isinstance(self.function, Judge)

    @property
    def parameters(self) -> list[inspect.Parameter]:
        return [] if self.is_built_in or self.is_judge else list(inspect.signature(self.function).parameters.values())

    def begin(self, call: Call) -> Callable[[], list[float | None]]:
        """Start scoring some replies, and return a function that waits for their scores.

        An async function keeps running in the background until its scores are asked for.
        """
        if self.is_built_in:
            return lambda: [self.function.score(prompt, reply) for prompt, reply in call.rows]
        if self.is_judge:
            return lambda: self.function.score(call.rows)
        with self._naming_row(call):
            result = self._begin(call)

        def scores() -> list[float | None]:
            with self._naming_row(call):
                return self._checked(result(), call.rows)

        return scores

    @contextmanager
    def _naming_row(self, call: Call) -> Iterator[None]:
        """Turn a failure of the metric into a MetricError that names the row.

        To find that row, the metric is called again on each row alone, together with all of the row's samples.
        """
        try:
            yield
        except TreadleError as error:
            rows = [list(samples) for _, samples in groupby(call.rows, lambda row: id(row[0]))]
            for samples in rows if rows[1:] else ():
                self.begin(replace(call, rows=samples))()
            others = f", or one of the {len(rows) - 1} rows judged with it" if rows[1:] else ""
            has_wrong_thread = call.rows[0][1].episode and NEEDS_MAIN_THREAD.search(str(error))
            remedy = (
                "\nIts environment was made on another thread. Set rl.tool_threads=false." if has_wrong_thread else ""
            )
            raise MetricError(f"{call.rows[0][0].place}{others}: {error}{remedy}") from error

    def _begin(self, call: Call) -> Callable[[], Any]:
        keywords: dict[str, Any] = _keywords(call.rows, call.columns) | dict(call.extra_keywords)
        for at, (prompt, _) in enumerate(call.rows if isinstance(self.function, RewardModel) else ()):
            if prompt.pictures and prompt.as_row:  # A prompt that is text has only tags in their place.
                keywords["prompts"][at] = prompt.as_row["prompt"]
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in self.parameters):
            keywords = {each.name: keywords[each.name] for each in self.parameters if each.name in keywords}
        shared = {*call.extra_keywords, ENVIRONMENTS}
        copies = {name: value if name in shared else copy.deepcopy(value) for name, value in keywords.items()}
        return started(UserFunction(self.role, self.function), copies, call.seconds)

    def _checked(self, scores: Any, rows: Sequence[Answered]) -> list[float | None]:
        """Return a function's result as a list of scores, after checking that each is a finite number or None."""
        user = UserFunction(self.role, self.function)
        scores = scores.tolist() if hasattr(scores, "tolist") else scores
        if not isinstance(scores, list | tuple) or len(scores) != len(rows):
            raise user.error(f"returned {scores!r:.60}. It must return a list with a number or None for each reply.")
        for score in scores:
            if not user.is_score(score):
                raise user.error(f"gave {score!r:.60}. It must give a finite number, or None to skip a row.")
        return [None if score is None else float(score) for score in scores]


@dataclass(frozen=True)
class EpisodeReward(Metric):
    """The reward that an environment or an agent has given to its own episode. `function` is a digest of its code."""

    @property
    def parameters(self) -> list[inspect.Parameter]:
        return []

    def begin(self, call: Call) -> Callable[[], list[float | None]]:
        return lambda: [reply.episode.own_reward if reply.episode else None for _, reply in call.rows]


def find_metrics(
    wanted: Sequence[str | Callable],
    load: Callable[[str, str], Any],
    key: str,
    role: str = "metric",
    *,
    recipe: Recipe | None = None,
) -> list[Metric]:
    """Return a `Metric` for each built-in name, `FILE.py:name`, `judge:FILE` or function in `wanted`.

    `load` imports a function from its file, and `key` is the recipe key or flag that error messages name. `recipe`
    gives a judge its cache, and a local one its device and precision.
    """
    metrics: list[Metric] = []
    for each in wanted:
        if not isinstance(each, str):
            metric = Metric(name_of(each), each, role)
        elif judge_file(each):
            file = Path(file_of(absolute_score(each, key)))
            metric = Metric(score_name(each), Judge(file, recipe or Recipe()), role)
        elif each.lower() == MACRO_F1 and role == "reward":
            raise InputError(f"{key}: {MACRO_F1} scores a whole set of rows, and no single sample. Use exact_match.")
        elif ":" in each or each.endswith(".py"):
            metric = Metric(each.rpartition(":")[2], load(each, key), role)
        elif each.lower() in NAMES:
            metric = Metric(each.lower(), AgainstReference(each.lower()), role)
        elif key == "--metric" and recipe and reward_models([each]):
            metric = Metric(name_of(model := _reward_model(each, recipe)), model, role)
        else:
            others = "FILE.py:name, or a reward model's folder" if role == "reward" else "or FILE.py:name"
            names = ", ".join(name for name in NAMES if name != MACRO_F1 or role != "reward")
            raise InputError(f"{key}: there is no {role} {each}. Use {names}, judge:FILE.yaml, {others}.")
        if not (metric.is_built_in or metric.is_judge or callable(metric.function)) or inspect.isclass(metric.function):
            raise InputError(f"{key}: {metric.name} must be a function, such as one of (completions, **columns).")
        taken = {other.name for other in metrics} | (OWN_FIELDS if role == "metric" else set())
        if metric.name in taken or metric.name.endswith("_stderr"):
            raise InputError(f"{key}: the name {metric.name} is taken. Give each {role} a name of its own.")
        metrics.append(metric)
    return metrics


def _reward_model(name: str, recipe: Recipe) -> RewardModel:
    """Load a reward model as a command's metric, on this rank's device."""
    config, train = RewardFiles.find(name, recipe.model).config(), recipe.train
    return RewardModel(
        name, recipe.model, *hardware.device_and_dtype(train.device, train.precision, config, local_rank())
    )


@dataclass
class MetricScores:
    """The scores that each metric gave to a set of replies, in the order of the replies."""

    scores: dict[str, list[float | None]]  # by metric; None where it skipped the row
    tokens: int = 0
    truncated: int = 0
    rows: int = 0
    judges: Collection[str] = ()  # the metrics whose None is a verdict that could not be read
    episode_sums: Counter[str] = field(default_factory=Counter)  # of turns, calls and errors, if replies are episodes

    def add(self, reply: Reply, scores: Mapping[str, float | None]) -> None:
        for name, value in scores.items():
            self.scores[name].append(value)
        self.rows, self.tokens = self.rows + 1, self.tokens + len(reply.ids)
        self.truncated += not reply.ended
        self.episode_sums.update(episode_figures([reply.episode] if reply.episode else []))

    @property
    def episode_means(self) -> dict[str, float]:
        return {name: total / self.rows for name, total in self.episode_sums.items()}

    @property
    def means(self) -> dict[str, float | None]:
        """The mean score of each metric, or None for one that skipped every row. `macro_f1` has its own average."""
        means = {name: statistics.fmean(values) if values else None for name, values in self._unskipped().items()}
        return means | ({MACRO_F1: labels.macro_f1()} if (labels := self._written_labels()) else {})

    @property
    def standard_errors(self) -> dict[str, float | None]:
        errors = {name: standard_error(values) for name, values in self._unskipped().items()}
        return errors | ({MACRO_F1: labels.standard_error()} if (labels := self._written_labels()) else {})

    @property
    def by_row(self) -> dict[str, Sequence[float | None]]:
        """Each metric's values by row, for a paired test. Their mean is the metric's entry in `means`."""
        return {**self.scores, **({MACRO_F1: labels.pseudo_values()} if (labels := self._written_labels()) else {})}

    @property
    def labels(self) -> list[LabelPair]:
        """Each row's expected and predicted label under `macro_f1`. A label that is no class is given as None."""
        return labels.pairs if (labels := self._written_labels()) else []

    @property
    def classes(self) -> list[ClassRow]:
        """The table of `macro_f1` by class, which is empty without that metric."""
        return labels.table() if (labels := self._written_labels()) else []

    @property
    def unreadable(self) -> dict[str, int]:
        """The number of each judge's verdicts that could not be read."""
        return {name: self.scores[name].count(None) for name in self.judges}

    @property
    def lengths(self) -> dict[str, float]:
        return {"reply_tokens": self.tokens / self.rows, "truncated_share": self.truncated / self.rows}

    def _written_labels(self) -> WrittenLabels | None:
        pairs = [score.labels for score in self.scores.get(MACRO_F1, ()) if isinstance(score, LabelScore)]
        return WrittenLabels(pairs) if pairs else None

    def _unskipped(self) -> dict[str, list[float]]:
        return {name: [value for value in values if value is not None] for name, values in self.scores.items()}

    def fields(self) -> dict[str, float | None]:
        """Return the means, standard errors, unreadable verdicts and reply lengths as fields of metrics.jsonl."""
        errors = {f"{name}_stderr": error for name, error in self.standard_errors.items()}
        unreadable = {f"{name}_unreadable": count for name, count in self.unreadable.items()}
        return self.means | errors | unreadable | self.lengths


@dataclass
class MetricScorer:
    """Scores replies with several metrics, after `survey` has checked the rows and collected their columns."""

    metrics: Sequence[Metric]
    rows: int = 0
    all_have_replies: bool = True
    longest_reference: int = 0  # in tokens
    has_environments: bool = False  # whether the replies will be episodes in an environment
    columns: dict[str, None] = field(default_factory=dict)

    @property
    def judges(self) -> list[str]:
        """The names of the metrics whose scores a model gives."""
        return [metric.name for metric in self.metrics if metric.is_judge]

    def survey(self, prompts: Iterable[Prompt], context: int | None) -> None:
        """Check that every metric can score every row, record what the rows hold, and prepare any judge.

        This does not need the model whose replies are to be scored.
        """
        first = ""
        for prompt in surveyed(prompts, context, "are judged on an empty reply"):
            for metric in self.metrics:
                metric.check(prompt)
            self.columns |= dict.fromkeys(_columns_of(prompt))
            self.rows, first = self.rows + 1, first or prompt.place
            self.all_have_replies &= prompt.has_reply
            self.longest_reference = max(self.longest_reference, prompt.reference_tokens)
        for metric in self.metrics if self.rows else ():
            for each in metric.parameters:
                is_needed = each.default is each.empty and each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
                known = [*KEYWORDS, *REWARD_KEYWORDS, *[ENVIRONMENTS] * self.has_environments, *self.columns]
                if is_needed and each.name not in known:
                    raise InputError(
                        f"{first}: the {metric.role} {metric.name} takes {each.name}, which no row has. "
                        f"It can take {', '.join(known)}."
                    )
        for metric in self.metrics if self.rows else ():
            if metric.is_judge:
                metric.function.prepare()

    def scored(self, answered: Iterable[Answered]) -> Iterator[Judged]:
        """Yield each prompt and its reply with every metric's score."""
        rows = iter(answered)
        while some := list(islice(rows, ROWS_IN_A_CALL if self.metrics else 1)):
            results = [metric.begin(Call(some, self.columns, _placeholder_keywords(metric))) for metric in self.metrics]
            by_metric = {metric.name: result() for metric, result in zip(self.metrics, results, strict=True)}
            for at, (prompt, reply) in enumerate(some):
                yield prompt, reply, {name: scores[at] for name, scores in by_metric.items()}

    def summed(self, judged: Iterable[Judged], keep: Callable[[Prompt, Reply, dict], None]) -> MetricScores:
        """Return the record of replies that have been scored, after passing each to `keep`."""
        record = MetricScores({metric.name: [] for metric in self.metrics}, judges=self.judges)
        for prompt, reply, scores in judged:
            keep(prompt, reply, scores)
            record.add(reply, scores)
        for name, of_metric in record.scores.items():
            if skipped := of_metric.count(None):
                outcome = "gave no readable verdict for" if name in record.judges else "skipped"
                log.info("%s %s %d of %d rows.", name, outcome, skipped, record.rows)
        return record


def _placeholder_keywords(metric: Metric) -> dict[str, Any]:
    """Return placeholders for the arguments that only RL supplies, so that a reward function works as a metric."""
    if not (names := {parameter.name for parameter in metric.parameters} & set(REWARD_KEYWORDS)):
        return {}
    from transformers import TrainerState

    return {name: TrainerState(max_steps=1) if name == "trainer_state" else lambda *_, **__: None for name in names}


def standard_error(values: Sequence[float]) -> float | None:
    return statistics.stdev(values) / len(values) ** 0.5 if values[1:] else None


def _columns_of(prompt: Prompt) -> dict[str, Any]:
    """Return a row's columns, each under its own name and also under a normalised name in lower case.

    That lets a function take a spreadsheet's column `Answer` as the argument `answer`.
    """
    return {name(key): value for key, value in prompt.fields.items() for name in (field_name, str)}


def _keywords(rows: Sequence[Answered], columns: Iterable[str]) -> dict[str, list]:
    """Return the keyword arguments for a user's function, each of which is a list with one entry for each reply.

    A column of the data overrides a keyword of the same name, except for `prompts`, `completions` and `completion_ids`.
    """
    stored, replies = [_columns_of(prompt) for prompt, _ in rows], [reply for _, reply in rows]
    episodes = [reply.episode for reply in replies if reply.episode]
    keywords: dict[str, list] = {
        "ended": [reply.ended for reply in replies],
        "references": [prompt.reference for prompt, _ in rows],
        "contents": [reply.content for reply in replies],
        "reasonings": [reply.reasoning for reply in replies],
        "tool_calls": [list(map(as_tool_call, reply.all_calls)) for reply in replies],
        **{name: [row.get(name) for row in stored] for name in columns},
        "prompts": [prompt.turns or prompt.text for prompt, _ in rows],
        "completions": [_completion(reply) if prompt.turns else reply.text for prompt, reply in rows],
        "completion_ids": [reply.ids for reply in replies],
    }
    if episodes:
        keywords["prompts"] = [episode.opening.get("prompt", []) for episode in episodes]
        keywords["completions"] = [each.messages or [as_message(Turn("assistant", ""))] for each in episodes]
    if any(episode.environment is not None for episode in episodes):
        keywords[ENVIRONMENTS] = [episode.environment for episode in episodes]
    return keywords


def _completion(reply: Reply) -> list[dict[str, Any]]:
    """Return a reply as a list of one assistant message, which is TRL's form for the completion of a chat.

    The content is everything that the model wrote, because format rewards look for their tags there.
    """
    return [as_message(Turn("assistant", reply.text, reply.reasoning, reply.calls))]
