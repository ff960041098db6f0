"""`treadle eval` with several models: their paired differences, and a page of the rows on which they differ."""

import heapq
import json
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import IO, Any

import jinja2

from treadle.data.chat.episode import Message, message_text
from treadle.data.store.prompts import Prompt
from treadle.errors import InputError
from treadle.evaluation.command import Evaluated, Replies, evaluate_each
from treadle.evaluation.comparison.differences import Comparison, compared_rows, difference_of
from treadle.evaluation.comparison.figures import RowFigures, share_right
from treadle.evaluation.episodes import EpisodeOptions
from treadle.evaluation.predictions.rows import Sample, require_new, written_whole
from treadle.inference.reply_shape import Schema
from treadle.inference.saved import Location
from treadle.metrics.records import format_with_stderr
from treadle.recipe.parsing import Overrides
from treadle.report.page import MARK

MOST_CELLS = 400  # The page shows at most this many rows, divided by the number of models.
MOST_CHARACTERS = 2000  # of one prompt or reply


def compare(
    models: Sequence[Location],
    data: Location | dict[str, Any],
    overrides: Overrides | None = None,
    *,
    metrics: Sequence[str | Callable] | str | Callable = (),
    samples: int = 1,
    temperature: float | None = None,
    top_p: float = 1.0,
    seed: int = 0,
    max_tokens: int | None = None,
    stop: str | Sequence[str] = (),
    schema: Schema | None = None,
    choices: str | Sequence[str] | None = None,
    out: Location | None = None,
    overwrite: bool = False,
    tools: Sequence[str | Callable] | str | Callable = (),
    environment: Any = None,
    agent: str | Callable | None = None,
    max_turns: int | None = None,
) -> Comparison:
    """Score several models on the same rows with the same seeds, and compare each with the first.

    The options are those of `evaluate`. An `out` that ends in .html gets a page of the rows on which the models differ.
    One that ends in .jsonl gets every row's replies and scores, and the page is written beside it.
    """
    if not isinstance(models, list | tuple) or len(models) < 2:
        raise InputError("compare takes a list of at least two models. For one, use evaluate.")
    if out and not (metrics or environment or agent):  # Reward models and classifiers are compared without one.
        raise InputError("--out shows replies with their scores. Add --metric NAME, or leave it out.")
    path = None if out is None else Path(out).expanduser().absolute()
    page = path if path is None or path.suffix.lower() == ".html" else path.with_name(f"{path.stem}.html")
    if page:
        require_new(page, overwrite)
    elif overwrite:
        raise InputError("--overwrite is for the file that --out names. Leave it out.")
    episodes = EpisodeOptions(tools, environment, agent, max_turns)
    replies = Replies(metrics, samples, temperature, top_p, seed, max_tokens, stop, schema, choices, episodes)
    with tempfile.TemporaryFile("w+") as spool:

        def keep(prompt: Prompt, drawn: list[Sample]) -> None:
            if page:
                print(json.dumps(_cell(prompt, drawn)), file=spool)

        rows_file = None if path == page else path
        evaluated = evaluate_each(models, data, overrides, replies, rows_file, overwrite and bool(rows_file), keep)
        numbers, seen = compared_rows([each.rows for each in evaluated])
        comparison = _compared(list(map(str, models)), evaluated, numbers, seen)
        if page:
            with written_whole(page, evaluated[0].readers) as file:
                file.write(_page(comparison, evaluated, numbers, spool).encode(errors="backslashreplace"))
    return replace(comparison, report=page)


def _compared(names: list[str], evaluated: Sequence[Evaluated], numbers: list[int], seen: int) -> Comparison:
    baseline, *others = ([each.rows[number] for number in numbers] for each in evaluated)
    scores = [each.score for each in evaluated]
    differences = [
        difference_of(name, names[0], figure, rows, baseline)
        for name, rows, score in zip(names[1:], others, scores[1:], strict=True)
        for figure in score.standard_errors
        if figure in scores[0].standard_errors
    ]
    return Comparison(names, scores, differences, seen, is_training_score=seen == len(evaluated[0].rows))


def _cell(prompt: Prompt, samples: list[Sample]) -> dict[str, Any]:
    """Return what the page shows of one model's answer to a row: its best sample, and its worst if that is worse."""

    def rank(sample: Sample) -> list[tuple[bool, float]]:
        return [(score is not None, score or 0) for score in sample.scores.values()]

    best, worst = max(samples, key=rank), min(samples, key=rank)
    turns = prompt.as_row["prompt"] if prompt.as_row else []
    asked = _as_text(turns) if turns[1:] else prompt.text
    shown = [
        {
            "text": _clipped(_as_text(reply.episode.messages) if reply.episode else reply.text),
            "ended": reply.ended,
            "scores": dict(scores),
        }
        for reply, scores in ([best] if best is worst else [best, worst])
    ]
    return {"place": prompt.place, "prompt": _clipped(asked), "reference": _clipped(prompt.reference), "samples": shown}


def _as_text(messages: list[Message]) -> str:
    return "\n\n".join(f"{message['role']}: {message_text(message)}" for message in messages)


def _clipped(text: str) -> str:
    """Return a text without its middle, if it is long. The end of a reply often holds its answer."""
    if (extra := len(text) - MOST_CHARACTERS) <= 0:
        return text
    return f"{text[: MOST_CHARACTERS // 2]}\n[… {extra:,} more characters …]\n{text[-MOST_CHARACTERS // 2 :]}"


def _page(comparison: Comparison, evaluated: Sequence[Evaluated], numbers: list[int], spool: IO[str]) -> str:
    """Render the page. `spool` has a line from `_cell` for each row of each model, one model after another."""
    figures = list(dict.fromkeys(name for score in comparison.scores for name in score.standard_errors))
    metrics, judges = evaluated[0].metrics, comparison.scores[0].model_labelled
    spreads = {number: _spreads([each.rows[number] for each in evaluated], metrics) for number in numbers}
    differing = [number for number in numbers if any(spreads[number])]
    shown = heapq.nlargest(max(1, MOST_CELLS // len(evaluated)), differing, key=spreads.__getitem__)
    cells: dict[int, list[dict[str, Any]]] = {number: [] for number in shown}
    spool.seek(0)
    for place, line in enumerate(spool):
        model, number = divmod(place, len(evaluated[0].rows))
        if number in cells:
            values = evaluated[model].rows[number].values
            means = {name: share_right(values[name]) if name in values else None for name in metrics}
            cells[number].append(json.loads(line) | {"means": means})
    lines = [
        score.metrics | {f"{name}_stderr": error for name, error in score.standard_errors.items()}
        for score in comparison.scores
    ]
    return _template().render(
        mark=MARK,
        comparison=comparison,
        label=lambda name: f"{name} (model-labelled)" if name.partition("/")[0] in judges else name,
        figures={name: [format_with_stderr(line, name) for line in lines] for name in figures},
        rows=list(cells.values()),
        differing=len(differing),
        compared=len(numbers),
        samples=comparison.scores[0].samples,
    )


def _spreads(rows: Sequence[RowFigures], metrics: Sequence[str]) -> list[float]:
    """Return, for each metric, how far apart the models' highest and lowest scores of one row are."""
    by_metric = ([share_right(row.values[name]) for row in rows if name in row.values] for name in metrics)
    return [max(scores, default=0) - min(scores, default=0) for scores in by_metric]


@cache
def _template() -> jinja2.Template:
    source = Path(__file__).with_name("comparison.html").read_text(encoding="utf-8")
    return jinja2.Template(source, autoescape=True, undefined=jinja2.StrictUndefined)
