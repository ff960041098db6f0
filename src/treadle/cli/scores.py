"""Printing the results of `eval` and `select`, at a terminal or as JSON."""

import json
import math
from dataclasses import asdict
from typing import Any

from treadle.cli.views import print_columns
from treadle.errors import printable
from treadle.metrics.records import format_with_stderr
from treadle.wording import counted

LOSS_FIGURES = ("loss", "perplexity", "bits_per_byte", "target_tokens")
MOST_CLASSES = 100  # in a table at a terminal
FEW_ROWS = 30  # With fewer rows than this, an interval is only a rough guide.


def show_score(score: Any, as_json: bool) -> None:
    """Print the result of `treadle eval --data`, as a table or as JSON."""
    if as_json:
        return print(json.dumps(_score_fields(score)))
    columns = [_score_texts(each) for each in (score, score.unseen) if each]
    rows = [[name, *(texts.get(name, "") for texts in columns)] for name in columns[0]]
    if score.unseen:
        print(f"The model was trained on {counted(score.seen_rows, 'row')} of this file.")
        rows.insert(0, ["", "whole file", "unseen rows"])
    elif score.is_training_score:
        print("These are training scores: the model was trained on every prompt of this file.")
    print_columns(rows)
    _show_details(score)


def _show_details(score: Any, of_model: str = "") -> None:
    """Print how many verdicts could not be read, and the table by class, if the score has them."""
    for name, count in score.unreadable.items():
        if count:
            print(printable(f"{name} leaves out {counted(count, 'sample')}{of_model}, as the verdict can't be read."))
    if score.classes:
        print(printable(f"\nThe classes{of_model}:"))
        commonest = sorted(score.classes, key=lambda row: -row.support)[:MOST_CLASSES]
        rows = [
            [name[:60], *(f"{ratio:.4f}" for ratio in ratios), f"{support:,}"]
            for name, *ratios, support in sorted(commonest)
        ]
        print_columns([["class", "precision", "recall", "f1", "support"], *rows])
        if score.classes[MOST_CLASSES:]:
            print(f"These are the {MOST_CLASSES} commonest of {len(score.classes):,}. --json gives them all.")


def _labelled(figure: str, score: Any) -> str:
    return f"{figure} (model-labelled)" if figure.partition("/")[0] in score.model_labelled else figure


def _score_fields(score: Any) -> dict[str, Any]:
    fields = {name: None if math.isnan(score.loss) else getattr(score, name) for name in LOSS_FIGURES}
    if means := {name: score.metrics[name] for name in score.standard_errors}:
        fields |= {"metrics": means, "standard_errors": score.standard_errors}
        fields |= {"reply_tokens": score.reply_tokens, "truncated_share": score.truncated_share, **score.episodes}
    optional = {
        "samples": score.samples if score.samples > 1 else None,
        "classes": [row._asdict() for row in score.classes],
        "model_labelled": score.model_labelled,
        "unreadable": score.unreadable,
    }
    fields |= {name: value for name, value in optional.items() if value}
    if score.seen_rows:
        fields |= {"seen_rows": score.seen_rows, "is_training_score": score.is_training_score}
        fields["unseen"] = score.unseen and _score_fields(score.unseen)
    return fields


def _score_texts(score: Any) -> dict[str, str]:
    fields = _score_fields(score)
    line = fields.get("metrics", {}) | {f"{name}_stderr": error for name, error in score.standard_errors.items()}
    figures = {name: fields.get(name) for name in ("reply_tokens", "truncated_share", *score.episodes, *LOSS_FIGURES)}
    texts = {_labelled(name, score): format_with_stderr(line, name) for name in score.standard_errors}
    return texts | {name: f"{round(value, 4):,}" for name, value in figures.items() if value is not None}


def show_tasks(tasks: dict[str, dict[str, Any]], as_json: bool) -> None:
    """Print the scores from lm-evaluation-harness, as a table or as JSON."""
    if as_json:
        return print(json.dumps({"tasks": tasks}, default=float))
    rows = [["task", "metric", "filter", "value"]]
    for task, figures in tasks.items():
        for name, _, kind in (key.partition(",") for key in figures if "_stderr," not in key):
            line = {"value": figures[f"{name},{kind}"], "value_stderr": figures.get(f"{name}_stderr,{kind}")}
            rows.append([task, name, kind, format_with_stderr(line, "value")])
    print_columns(rows)


def show_comparison(comparison: Any, as_json: bool) -> None:
    """Print the scores of several models side by side, and then how each differs from the first."""
    scored = list(zip(comparison.models, comparison.scores, strict=True))
    if as_json:
        fields = {
            "models": [{"model": name} | _score_fields(score) for name, score in scored],
            "differences": [asdict(each) | {"verdict": each.verdict} for each in comparison.differences],
            "seen_rows": comparison.seen_rows,
            "is_training_score": comparison.is_training_score,
            "report": comparison.report and str(comparison.report),
        }
        return print(json.dumps(fields))
    columns = [_score_texts(score) for score in comparison.scores]
    names = dict.fromkeys(name for texts in columns for name in texts)
    print_columns([["", *comparison.models], *([name, *(texts.get(name, "") for texts in columns)] for name in names)])
    for name, score in scored:
        _show_details(score, f" of {name}")
    print(printable(f"\nDifferences from {comparison.models[0]}, row by row:"))
    rows = [["model", "metric", "difference", "95% interval", "rows", "better", "worse", "verdict"]]
    for each in comparison.differences:
        difference = "" if each.difference is None else f"{each.difference:+.4f}"
        interval = "" if each.low is None else f"{each.low:+.4f} to {each.high:+.4f}"
        counts = (f"{count:,}" for count in (each.rows, each.better, each.worse))
        rows.append([each.model, _labelled(each.metric, scored[0][1]), difference, interval, *counts, each.verdict])
    print_columns(rows)
    if comparison.is_training_score:
        print("These are training scores: one model or another was trained on every prompt of this file.")
    elif comparison.seen_rows:
        seen = counted(comparison.seen_rows, "row")
        print(f"The differences leave out {seen} that a model was trained on. The scores above them do not.")
    if max(each.rows for each in comparison.differences) < FEW_ROWS:
        print(f"With fewer than {FEW_ROWS} rows, the intervals are only a rough guide.")
    if comparison.report:
        print(printable(f"The rows on which they differ are in {comparison.report}"))
    elif comparison.scores[0].reply_tokens is not None:  # A model with a score head has no replies to show.
        print("To see the rows on which they differ, add --out FILE.html.")


def show_selection(selection: Any, are_pairs: bool, as_json: bool) -> None:
    """Print what `treadle select` kept, and why it dropped the rest."""
    from treadle.evaluation.selection.command import REASONS

    if as_json:
        return print(json.dumps(asdict(selection), default=str))
    rows = counted(selection.rows, *(("pair",) if are_pairs else ("reply", "replies")))
    metric = selection.metric + " (model-labelled)" * selection.is_model_labelled
    prompts, samples = counted(selection.prompts, "prompt"), counted(selection.samples, "sample")
    print(printable(f"Kept {rows} for {prompts}, from {samples}, by {metric}. The samples that were dropped:"))
    print(*(f"{count:>9,}  {REASONS[name]}" for name, count in selection.dropped.items()), sep="\n")
    print(printable(f"The data for `treadle {'dpo' if are_pairs else 'finetune'}` is in {selection.out}"))
