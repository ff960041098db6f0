"""Rendering the report as HTML. Jinja escapes everything that comes from a run."""

import json
import math
from collections.abc import Sequence
from datetime import timedelta
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

import jinja2

from treadle.data.chat.episode import message_text
from treadle.errors import InputError
from treadle.metrics.records import best_model_key, comparable_validations, format_with_stderr, task_metrics
from treadle.recipe.descriptions import headline_metrics, judge_names
from treadle.recipe.parsing import to_yaml
from treadle.report.charts import MOST_POINTS, charts, colour_of
from treadle.report.measures import Labels, labels_of
from treadle.report.pictures import thumbnailer
from treadle.report.runs import Run

MARK = '<meta name="generator" content="treadle">'
MOST_REPLIES = 50  # shown for a single run; a comparison shows 10 for each run
MOST_ROLLOUTS = 32


def render(runs: Sequence[Run]) -> str:
    summaries = [_summary(run, labels) for run, labels in zip(runs, labels_of(runs), strict=True)]
    columns = [name for name in dict.fromkeys(chain(*summaries)) if any(summary.get(name) for summary in summaries)]
    return _template().render(
        mark=MARK,
        runs=[(run, colour_of(number), summaries[number], to_yaml(run.recipe)) for number, run in enumerate(runs)],
        title=" · ".join(run.name for run in runs),
        columns=columns,
        judges=list(dict.fromkeys(name for run in runs for name in judge_names(run.keys))),
        differences=_differences(runs),
        charts=charts(runs),
        replies=[_replies(run, MOST_REPLIES if len(runs) == 1 else 10) for run in runs],
        message_text=message_text,
        thumbnails=thumbnailer(),
        most_rollouts=MOST_ROLLOUTS,
        most_points=MOST_POINTS if any(len(run.lines["train"]) > MOST_POINTS for run in runs) else None,
        plotly=_plotly_script(),
    )


@cache
def _template() -> jinja2.Template:
    source = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
    return jinja2.Template(source, autoescape=True, undefined=jinja2.StrictUndefined)


def _plotly_script() -> str:
    """Return Plotly's JavaScript. plotly is imported only here, so that a host without it can still train."""
    try:
        from plotly.offline import get_plotlyjs
    except ImportError:
        raise InputError(
            "plotly is not installed. Run `pip install plotly`, then `treadle report` on the run's folder."
        ) from None
    return get_plotlyjs()


def _summary(run: Run, labels: Labels) -> dict[str, str]:
    """Return a run's row of the summary table, as text by column heading."""
    train = run.lines["train"]
    last = train[-1] if train else {}
    best = min(comparable_validations(run.lines["valid"]), key=lambda line: line["loss"], default={})
    speeds = sorted((line for line in train if line.get("tokens_per_s")), key=lambda line: line["tokens_per_s"])
    typical = speeds[len(speeds) // 2] if speeds else {}

    def shown(line: dict[str, Any], key: str, form: str, unit: float = 1) -> str:
        return form.format(line[key] / unit) if isinstance(line.get(key), int | float) else ""

    losses = {
        f"Last training loss{labels.loss}": shown(last, "loss", "{:.4f}"),
        f"Best validation loss{labels.loss}{labels.rows}": shown(best, "loss", "{:.4f}")
        + shown(best, "step", " at step {:,.0f}"),
        f"Bits a byte{labels.rows}": shown(best, "bits_per_byte", "{:.3f}"),
        f"Test loss{labels.loss}{labels.rows}": shown((run.lines["test"] or [{}])[-1], "loss", "{:.4f}"),
    }
    holds_best = run.final_step is not None and run.lines["valid"] and run.final_step < run.lines["valid"][-1]["step"]
    return {
        "State": f"finished, with the weights of step {run.final_step:,}"
        if holds_best
        else "finished"
        if run.finished
        else "not finished",
        **_task_summary(run, labels),
        "Steps": shown(last, "step", "{:,.0f}"),
        "Tokens": shown(last, "tokens", "{:,.0f}"),
        "Time": str(timedelta(seconds=round(last["seconds"]))) if "seconds" in last else "",
        **({} if labels.loss is None else losses),
        "Tokens/s": shown(typical, "tokens_per_s", "{:,.0f}"),
        "MFU": shown(typical, "mfu", "{:.0%}"),
        "Peak memory": shown(last, "peak_memory_bytes", "{:.2f} GiB", 2**30),
    }


def _task_summary(run: Run, labels: Labels) -> dict[str, str]:
    """Return the summary's text for each task metric: its values before training, at the end and at its best."""
    valid, summary = comparable_validations(run.lines["valid"]), {}
    for name in [*headline_metrics(run.recipe)[:1], *task_metrics(valid[-1])] if valid else ():
        start = f"{format_with_stderr(valid[0], name)} → " if not valid[0]["step"] and valid[1:] else ""
        text = start + format_with_stderr(valid[-1], name)
        best = min(valid, key=lambda line: best_model_key(line, name))
        if best_model_key(best, name) < best_model_key(valid[-1], name):
            text += f" (best: {best[name]:.4f} at step {best['step']:,})"
        summary[labels.metrics.get(name, name + labels.rows)] = text
    return summary


def _replies(run: Run, most: int) -> dict[str, Any] | None:
    """Return up to `most` replies of the last validation, each with the reply to its row from before training.

    The replies with the lowest scores on the metric `eval.best` come first.
    """
    if not run.replies:
        return None
    # With `eval.best=auto`, the first metric leads, because the scores keep the metrics' order.
    step, key = max(run.replies), run.keys.get("eval.best")
    before = {_identity(row): row for row in run.replies.get(0, ()) if step}

    def worst_first(row: dict[str, Any]) -> list[float]:
        scores = sorted(row["scores"].items(), key=lambda score: score[0] != key)
        return [math.inf if value is None else value for _, value in scores]

    rows = sorted(run.replies[step], key=worst_first)
    shown = [(row, before.get(_identity(row))) for row in rows[:most]]
    return {"step": step, "rows": shown, "count": len(rows), "has_before": bool(before)}


def _identity(row: dict[str, Any]) -> tuple[str, ...]:
    """Return a key that matches a row across validations. It omits the file's folder, which may have moved."""
    return row["place"].rpartition("/")[2], row["prompt"], row["reference"]


def _differences(runs: Sequence[Run]) -> dict[str, list[str]]:
    """Return the recipe keys on which the runs differ, with each run's value as text."""
    settings = [run.keys for run in runs]
    keys = dict.fromkeys(key for each in settings for key in each if key not in ("output", "log.name"))
    values = {key: [json.dumps(each.get(key), ensure_ascii=False).strip('"') for each in settings] for key in keys}
    return {key: texts for key, texts in values.items() if len(set(texts)) > 1}
