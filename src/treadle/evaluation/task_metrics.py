"""Judging replies. A metric is called as TRL calls a reward function, and every failure is traced to its row."""

import asyncio
import copy
import inspect
import logging
import math
import statistics
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from treadle.data.fields import field_name
from treadle.data.prompts import Prompt, surveyed
from treadle.errors import InputError, MetricError, TreadleError
from treadle.evaluation.built_in import BUILT_IN, BuiltIn
from treadle.inference.sampler import Reply
from treadle.user_code import UserFunction, name_of

log = logging.getLogger(__name__)

ROWS_IN_A_CALL = 64
OWN_FIELDS = {"step", "split", "loss", "perplexity", "bits_per_byte", "target_tokens", "sources", "cross_entropy"}
OWN_FIELDS |= {"aux_loss", "distill_loss", "reply_tokens", "truncated_share"}
KEYWORDS = ("prompts", "completions", "completion_ids", "references")

Answered = tuple[Prompt, Reply]


@dataclass(frozen=True)
class Metric:
    name: str
    function: Callable

    def check(self, prompt: Prompt) -> None:
        """Refuse a row that a built-in metric could not judge."""
        if isinstance(self.function, BuiltIn) and self.function.value(prompt.reference) is None:
            has = f"its reply, {prompt.reference!r:.60}, has no {self.function.what}"
            raise InputError(
                f"{prompt.place}: {self.name} has nothing to compare with: "
                f"{has if prompt.reference.strip() else 'the row has no reply'}. Fix or remove the row, or name the "
                "source's columns, as in {path: FILE, columns: {question: problem, answer: result}}."
            )

    @property
    def parameters(self) -> list[inspect.Parameter]:
        return list(inspect.signature(self.function).parameters.values())

    def __call__(self, rows: Sequence[Answered], columns: Iterable[str]) -> list[float | None]:
        try:
            return self._scores(rows, columns)
        except TreadleError as error:
            for row in rows if len(rows) > 1 else ():
                self([row], columns)
            place = rows[0][0].place + (f", or one of the {len(rows) - 1} rows after it" if len(rows) > 1 else "")
            raise MetricError(f"{place}: {error}") from error

    def _scores(self, rows: Sequence[Answered], columns: Iterable[str]) -> list[float | None]:
        keywords, user = _keywords(rows, columns), UserFunction("metric", self.function)
        if "references" not in keywords or isinstance(self.function, BuiltIn):  # a row's own column comes first
            keywords["references"] = [prompt.reference for prompt, _ in rows]
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in self.parameters):
            keywords = {each.name: keywords[each.name] for each in self.parameters if each.name in keywords}
        scores = user.guarded(lambda: _awaited(self.function(**copy.deepcopy(keywords))))
        scores = scores.tolist() if hasattr(scores, "tolist") else scores
        if not isinstance(scores, list | tuple) or len(scores) != len(rows):
            raise user.error(f"returned {scores!r:.60}. It must return a list with a number or None for each reply.")
        for score in scores:
            if score is not None and not (hasattr(score, "__float__") and math.isfinite(user.guarded(score.__float__))):
                raise user.error(f"gave {score!r:.60}. It must give a finite number, or None to skip a row.")
        return [None if score is None else float(score) for score in scores]


def find_metrics(wanted: Sequence[str | Callable], load: Callable[[str, str], Any], key: str) -> list[Metric]:
    """From built-in names, `FILE.py:name` and functions."""
    metrics: list[Metric] = []
    for each in wanted:
        if not isinstance(each, str):
            metric = Metric(name_of(each), each)
        elif ":" in each or each.endswith(".py"):
            metric = Metric(each.rpartition(":")[2], load(each, key))
        elif each.lower() in BUILT_IN:
            metric = Metric(each.lower(), BUILT_IN[each.lower()])
        else:
            raise InputError(f"{key}: there is no metric {each}. Use {', '.join(BUILT_IN)}, or FILE.py:name.")
        if not callable(metric.function) or inspect.isclass(metric.function):
            raise InputError(f"{key}: {metric.name} must be a function, such as one of (completions, **columns).")
        if metric.name in OWN_FIELDS | {other.name for other in metrics} or metric.name.endswith("_stderr"):
            raise InputError(f"{key}: the name {metric.name} is taken. Give each metric a name of its own.")
        metrics.append(metric)
    return metrics


@dataclass(frozen=True)
class Verdict:
    means: dict[str, float | None]  # None if a metric skipped every row
    standard_errors: dict[str, float | None]  # None with under two scores
    reply_tokens: float
    truncated_share: float

    def fields(self) -> dict[str, float | None]:
        """For a line of metrics.jsonl."""
        errors = {f"{name}_stderr": error for name, error in self.standard_errors.items()}
        return self.means | errors | {"reply_tokens": self.reply_tokens, "truncated_share": self.truncated_share}


@dataclass
class Judge:
    metrics: Sequence[Metric]
    rows: int = 0
    all_have_replies: bool = True
    _columns: dict[str, None] = field(default_factory=dict)

    def survey(self, prompts: Iterable[Prompt], context: int | None) -> None:
        """Check every row, which needs no model."""
        first = ""
        for prompt in surveyed(prompts, context, "are judged on an empty reply"):
            for metric in self.metrics:
                metric.check(prompt)
            self._columns |= dict.fromkeys(_columns_of(prompt))
            self.rows, first = self.rows + 1, first or prompt.place
            self.all_have_replies &= prompt.has_reply
        for metric in self.metrics if self.rows else ():
            for each in metric.parameters:
                is_needed = each.default is each.empty and each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
                if is_needed and each.name not in (known := [*KEYWORDS, *self._columns]):
                    raise InputError(
                        f"{first}: the metric {metric.name} takes {each.name}, which no row has. "
                        f"It can take {', '.join(known)}."
                    )

    def verdict(
        self, answered: Iterable[Answered], keep: Callable[[Prompt, Reply, dict], None] = lambda *unused: None
    ) -> Verdict:
        """`keep` gets each row with its scores."""
        scores: dict[str, list[float]] = {metric.name: [] for metric in self.metrics}
        rows, count, tokens, truncated = iter(answered), 0, 0, 0
        while some := list(islice(rows, ROWS_IN_A_CALL)):
            by_row = zip(*(metric(some, self._columns) for metric in self.metrics), strict=True)
            for (prompt, reply), values in zip(some, by_row, strict=True):
                keep(prompt, reply, own := dict(zip(scores, values, strict=True)))
                for name, value in own.items():
                    scores[name] += [] if value is None else [value]
                count, tokens, truncated = count + 1, tokens + len(reply.ids), truncated + (not reply.ended)
        for name, given in scores.items():
            if len(given) < count:
                log.info("%s skipped %d of %d rows.", name, count - len(given), count)
        return Verdict(
            {name: statistics.fmean(values) if values else None for name, values in scores.items()},
            {name: statistics.stdev(each) / len(each) ** 0.5 if each[1:] else None for name, each in scores.items()},
            tokens / count,
            truncated / count,
        )


def _columns_of(prompt: Prompt) -> dict[str, Any]:
    """Under their own names and in lower case, since a spreadsheet's `Answer` is no name for an argument."""
    return {name(key): value for key, value in prompt.fields.items() for name in (field_name, str)}


def _keywords(rows: Sequence[Answered], columns: Iterable[str]) -> dict[str, list]:
    stored = [_columns_of(prompt) for prompt, _ in rows]
    return {name: [row.get(name) for row in stored] for name in columns} | {
        "prompts": [prompt.turns or prompt.text for prompt, _ in rows],
        "completions": [
            [{"role": "assistant", "content": reply.text}] if prompt.turns else reply.text for prompt, reply in rows
        ],
        "completion_ids": [reply.ids for _, reply in rows],
    }


def _awaited(result: Any) -> Any:
    if not inspect.iscoroutine(result):
        return result
    with ThreadPoolExecutor(1) as pool:  # a notebook's own thread already runs a loop
        return pool.submit(asyncio.run, result).result()
