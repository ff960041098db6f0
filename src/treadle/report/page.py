"""The report's HTML. Jinja escapes all that comes from a run."""

import json
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import jinja2

from treadle.errors import InputError
from treadle.recipe.parsing import to_yaml
from treadle.report.charts import MOST_POINTS, charts, colour_of
from treadle.report.runs import Run

MARK = '<meta name="generator" content="treadle">'


def render(runs: Sequence[Run]) -> str:
    source = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
    summaries = [_summary(run) for run in runs]
    columns = [name for name in summaries[0] if any(summary[name] for summary in summaries)]
    return jinja2.Template(source, autoescape=True, undefined=jinja2.StrictUndefined).render(
        mark=MARK,
        runs=[(run, colour_of(number), summaries[number], to_yaml(run.recipe)) for number, run in enumerate(runs)],
        title=" · ".join(run.name for run in runs),
        columns=columns,
        differences=_differences(runs),
        charts=charts(runs),
        most_points=MOST_POINTS if any(len(run.lines["train"]) > MOST_POINTS for run in runs) else None,
        plotly=_plotly_script(),
    )


def _plotly_script() -> str:
    """plotly is imported only here, so that a host without it can still train."""
    try:
        from plotly.offline import get_plotlyjs
    except ImportError:
        raise InputError(
            "plotly is not installed. Run `pip install plotly`, then `treadle report` on the run's folder."
        ) from None
    return get_plotlyjs()


def _summary(run: Run) -> dict[str, str]:
    train = run.lines["train"]
    last = train[-1] if train else {}
    best = min(run.lines["valid"], key=lambda line: line["loss"], default={})
    speeds = sorted((line for line in train if line.get("tokens_per_s")), key=lambda line: line["tokens_per_s"])
    typical = speeds[len(speeds) // 2] if speeds else {}

    def shown(line: dict[str, Any], key: str, form: str, unit: float = 1) -> str:
        return form.format(line[key] / unit) if isinstance(line.get(key), int | float) else ""

    return {
        "State": "finished" if run.finished else "not finished",
        "Steps": shown(last, "step", "{:,.0f}"),
        "Tokens": shown(last, "tokens", "{:,.0f}"),
        "Time": str(timedelta(seconds=round(last["seconds"]))) if "seconds" in last else "",
        "Last training loss": shown(last, "loss", "{:.4f}"),
        "Best validation loss": shown(best, "loss", "{:.4f}") + shown(best, "step", " at step {:,.0f}"),
        "Bits a byte": shown(best, "bits_per_byte", "{:.3f}"),
        "Test loss": shown((run.lines["test"] or [{}])[-1], "loss", "{:.4f}"),
        "Tokens/s": shown(typical, "tokens_per_s", "{:,.0f}"),
        "MFU": shown(typical, "mfu", "{:.0%}"),
        "Peak memory": shown(last, "peak_memory_bytes", "{:.2f} GiB", 2**30),
    }


def _differences(runs: Sequence[Run]) -> dict[str, list[str]]:
    settings = [run.keys for run in runs]
    keys = dict.fromkeys(key for each in settings for key in each if key not in ("output", "log.name"))
    values = {key: [json.dumps(each.get(key), ensure_ascii=False).strip('"') for each in settings] for key in keys}
    return {key: texts for key, texts in values.items() if len(set(texts)) > 1}
