"""Building the report's charts as Plotly figures."""

import html
import math
from collections.abc import Sequence
from typing import Any

from treadle.recipe.descriptions import headline_metrics
from treadle.report.measures import Labels, labels_of
from treadle.report.runs import Run

MOST_POINTS = 2000
COLOURS = ("#2563eb", "#ea580c", "#16a34a", "#9333ea", "#dc2626", "#0891b2", "#a16207", "#db2777", "#475569")
DASHES = ("solid", "dash", "dot", "dashdot", "longdash")
LEADING_CHARTS = {"reward": "Reward", "accuracy": "Preference accuracy", "margin": "Margin of the preferred reply"}
TRAINING_CHARTS = {
    "reply_tokens": "Tokens in a reply",
    "episode_turns": "Turns in an episode",
    "episode_calls": "Tool calls in an episode",
    "episode_errors": "Failed calls in an episode",
    "waiting_seconds": "Seconds of a step in which sampling waited for tools",
    "clipped_share": "Share of tokens whose ratio was clipped",
    "truncated_share": "Share of replies that were cut short",
    "no_signal_share": "Share of prompts whose samples had equal rewards",
    "kl": "KL divergence from the reference model, per token",
    "lr": "Learning rate",
    "grad_norm": "Gradient norm, before clipping",
    "tokens_per_s": "Speed, in tokens a second",
    "distill_loss": "Divergence from the teacher",
    "aux_loss": "Router's loss",
    "lambda": "Strength of the quantisation, λ",
}

Points = list[tuple[float, float]]


def charts(runs: Sequence[Run]) -> list[dict[str, Any]]:
    """Return the title, Plotly traces and layout of every chart for which the runs have data."""
    labels = labels_of(runs)
    losses = [f"{chart}{own.loss}" for own in labels for chart in ("Loss", "Validation loss by source")]
    titles = *LEADING_CHARTS.values(), *losses, *TRAINING_CHARTS.values()
    traces: dict[str, list[dict]] = {title: [] for title in titles}
    for number, (run, own) in enumerate(zip(runs, labels, strict=True)):
        colour, label = colour_of(number), f"{run.name}: " * (len(runs) > 1)
        train, valid = run.lines["train"], run.lines["valid"]
        shown = {key: LEADING_CHARTS[key] for key in headline_metrics(run.recipe)}
        has_loss = own.loss is not None
        for key, title in (shown | ({"loss": f"Loss{own.loss}"} if has_loss else {})).items():
            traces[title] += [
                _trace(f"{label}train", _points(train, key), colour) | {"opacity": 0.45 if valid else 1},
                _trace(f"{label}valid{own.rows}", _points(valid, key), colour, markers=True),
            ]
        sources = dict.fromkeys(name for line in valid for name in line.get("sources", ()) if has_loss)
        for place, source in enumerate(sources):
            points = [(line["step"], line["sources"][source]) for line in valid if source in line.get("sources", ())]
            style = (colour, DASHES[place % len(DASHES)]) if len(runs) > 1 else (colour_of(place), "solid")
            traces[f"Validation loss by source{own.loss}"].append(_trace(label + source, points, *style, markers=True))
        for key, title in TRAINING_CHARTS.items():
            traces[title].append(_trace(run.name, _points(train, key), colour) | {"showlegend": False})
    drawn = {title: [trace for trace in group if trace["x"]] for title, group in traces.items()}
    figures = [{"title": title, "data": group, "layout": _layout(title)} for title, group in drawn.items() if group]
    return sorted(
        _task_charts(runs, labels) + figures, key=lambda figure: figure["title"] not in LEADING_CHARTS.values()
    )


def _task_charts(runs: Sequence[Run], labels: Sequence[Labels]) -> list[dict[str, Any]]:
    """Return a chart for each task metric, with its standard error as error bars."""
    traces: dict[str, list[dict]] = {}
    for number, run in enumerate(runs):
        for name, title in labels[number].metrics.items():
            lines = [line for line in run.lines["valid"] if isinstance(line.get(name), int | float)]
            errors = [(line["step"], line.get(f"{name}_stderr") or 0) for line in lines]
            bars = {"type": "data", "array": _trace("", errors, "")["y"], "thickness": 1, "width": 3}
            trace = _trace(run.name, _points(lines, name), colour_of(number), markers=True)
            traces.setdefault(title, []).append(trace | {"error_y": bars})
    layout = _layout("") | {"showlegend": len(runs) > 1}
    return [
        {"title": f"{name}, with its standard error", "data": group, "layout": layout} for name, group in traces.items()
    ]


def colour_of(number: int) -> str:
    return COLOURS[number % len(COLOURS)]


def _points(lines: list[dict[str, Any]], key: str) -> Points:
    return [(line["step"], line[key]) for line in lines if isinstance(line.get(key), int | float)]


def _trace(name: str, points: Points, colour: str, dash: str = "solid", markers: bool = False) -> dict[str, Any]:
    """Return a Plotly line through the points. Neighbours are averaged if there are more than `MOST_POINTS`."""
    size = max(1, math.ceil(len(points) / MOST_POINTS))
    groups = [points[start : start + size] for start in range(0, len(points), size)]
    return {
        "name": html.escape(name, quote=False),  # Plotly reads some HTML in a name
        "x": [group[-1][0] for group in groups],
        "y": [sum(value for _, value in group) / len(group) for group in groups],
        "mode": "lines+markers" if markers or len(points) == 1 else "lines",
        "line": {"color": colour, "dash": dash, "width": 2 if markers else 1.5},
    }


def _layout(title: str) -> dict[str, Any]:
    axis = {"gridcolor": "#e5e7eb", "zeroline": False, "automargin": True}
    is_loss = "loss" in title.lower()
    ticks = {"tickformat": ",~r"} if title == TRAINING_CHARTS["tokens_per_s"] else {"exponentformat": "e"}
    ticks = {"tickformat": ".2~e"} if title == TRAINING_CHARTS["lr"] else ticks
    return {
        "xaxis": axis | {"title": {"text": "step", "standoff": 4}},
        "yaxis": axis | ticks | {"rangemode": "normal" if is_loss else "tozero"},
        "margin": {"l": 10, "r": 10, "t": 28, "b": 10},  # the toolbar has the top to itself
        "showlegend": is_loss or title in LEADING_CHARTS.values(),
        "legend": {"orientation": "h", "x": 0, "y": 0, "yref": "container", "yanchor": "bottom"},
        "hovermode": "x unified",
        "font": {"family": "system-ui, sans-serif", "size": 12},
    }
