"""The report's figures, in Plotly's terms."""

import html
import math
from collections.abc import Sequence
from typing import Any

from treadle.report.runs import Run

MOST_POINTS = 2000
COLOURS = ("#2563eb", "#ea580c", "#16a34a", "#9333ea", "#dc2626", "#0891b2", "#a16207", "#db2777", "#475569")
DASHES = ("solid", "dash", "dot", "dashdot", "longdash")
TRAINING_CHARTS = {
    "lr": "Learning rate",
    "grad_norm": "Gradient norm, before clipping",
    "tokens_per_s": "Speed, in tokens a second",
    "distill_loss": "Divergence from the teacher",
    "aux_loss": "Router's loss",
    "lambda": "Strength of the quantisation, λ",
}

Points = list[tuple[float, float]]


def charts(runs: Sequence[Run]) -> list[dict[str, Any]]:
    traces: dict[str, list[dict]] = {
        title: [] for title in ("Loss", "Validation loss by source", *TRAINING_CHARTS.values())
    }
    for number, run in enumerate(runs):
        colour, label = colour_of(number), f"{run.name}: " * (len(runs) > 1)
        train, valid = run.lines["train"], run.lines["valid"]
        traces["Loss"] += [
            _trace(f"{label}train", _points(train, "loss"), colour) | {"opacity": 0.45 if valid else 1},
            _trace(f"{label}valid", _points(valid, "loss"), colour, markers=True),
        ]
        sources = dict.fromkeys(name for line in valid for name in line.get("sources", ()))
        for place, source in enumerate(sources):
            points = [(line["step"], line["sources"][source]) for line in valid if source in line.get("sources", ())]
            style = (colour, DASHES[place % len(DASHES)]) if len(runs) > 1 else (colour_of(place), "solid")
            traces["Validation loss by source"].append(_trace(label + source, points, *style, markers=True))
        for key, title in TRAINING_CHARTS.items():
            traces[title].append(_trace(run.name, _points(train, key), colour) | {"showlegend": False})
    drawn = {title: [trace for trace in group if trace["x"]] for title, group in traces.items()}
    return [{"title": title, "data": group, "layout": _layout(title)} for title, group in drawn.items() if group]


def colour_of(number: int) -> str:
    return COLOURS[number % len(COLOURS)]


def _points(lines: list[dict[str, Any]], key: str) -> Points:
    return [(line["step"], line[key]) for line in lines if isinstance(line.get(key), int | float)]


def _trace(name: str, points: Points, colour: str, dash: str = "solid", markers: bool = False) -> dict[str, Any]:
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
    return {
        "xaxis": axis | {"title": {"text": "step", "standoff": 4}},
        "yaxis": axis | {"exponentformat": "e", "rangemode": "normal" if is_loss else "tozero"},
        "margin": {"l": 10, "r": 10, "t": 10, "b": 10},
        "showlegend": is_loss,
        "legend": {"x": 1, "y": 1, "xanchor": "right", "bgcolor": "rgba(255,255,255,0.7)"},
        "hovermode": "x unified",
        "font": {"family": "system-ui, sans-serif", "size": 12},
    }
