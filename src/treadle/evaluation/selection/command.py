"""`treadle select`, which keeps each prompt's best sample for `finetune`, or pairs it with the worst for `dpo`."""

import json
import math
import os
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from treadle.errors import InputError, TreadleError
from treadle.evaluation.predictions.rows import is_json_lines, json_line, require_new, written_whole
from treadle.evaluation.selection.candidates import TASK, Candidate, files_of, read_candidates
from treadle.evaluation.selection.ranking import Extremes, Ranked, Ranking, significant
from treadle.privacy import Readers
from treadle.wording import counted

MOST_PER_PROMPT = 4096
REASONS = {  # why a sample is dropped; the first that applies is counted
    "cut_short": "cut short",
    "unknown_prompt": "without a chat prompt that can be written",
    "empty": "empty",
    "unscored": "without a score",
    "duplicate": "the same as another reply to its prompt",
    "too_low": "of a prompt with no reply at --min-score",
    "tied": "of a prompt with no reply better than another",
    "passed_over": "passed over for other replies to its prompt",
}


@dataclass
class Selection:
    """What `select` wrote, and why it dropped the other samples."""

    out: Path
    metric: str | None  # the score by which samples were ranked
    is_model_labelled: bool = False  # whether a judge gave that score
    samples: int = 0  # the number that were read
    rows: int = 0  # the number of examples or pairs that were written
    prompts: int = 0  # the number of prompts that those rows have
    kept: int = 0  # the number of samples that those rows have
    dropped: dict[str, int] = field(default_factory=lambda: dict.fromkeys(REASONS, 0))  # samples, by reason


def select(
    source: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    best: bool = False,
    pairs: bool = False,
    metric: str | None = None,
    min_score: float | None = None,
    per_prompt: int = 1,
    data: Any = None,
    overwrite: bool = False,
) -> Selection:
    """Write the `best` samples of `source` as data for `finetune`, or `pairs` of them as data for `dpo`.

    `source` is a file from `predict` or `eval`, or an RL run's folder or rollouts. `metric` names the score to go by,
    if there are several. No reply that scores below `min_score` is kept or chosen. `data` says where a run's training
    data has moved to, for rollouts that do not hold their whole prompts.
    """
    path = Path(out).expanduser().absolute()
    if best == pairs:
        raise InputError("Give either --best, for `treadle finetune`, or --pairs, for `treadle dpo`.")
    if not 1 <= per_prompt <= MOST_PER_PROMPT:
        raise InputError(f"--per-prompt must be from 1 to {MOST_PER_PROMPT:,}, not {per_prompt}.")
    if min_score is not None and not math.isfinite(min_score):
        raise InputError(f"--min-score must be a finite number, not {min_score}.")
    if not is_json_lines(path):
        raise InputError(f"select writes lines of JSON. End --out in .jsonl, as in {path.stem}.jsonl.")
    files = files_of(Path(source).expanduser())
    require_new(path, overwrite, files)
    selection = Selection(path, metric)
    try:
        with closing(Ranking()) as ranking:
            _rank(read_candidates(files, data), ranking, selection, pairs)
            floor = None if min_score is None else significant(min_score)
            with written_whole(path, Readers.of(files)) as file:
                file.writelines(map(json_line, _rows(ranking, selection, pairs, per_prompt, floor)))
                _require_rows(selection, source)
    except sqlite3.OperationalError as error:
        raise TreadleError(f"Sorting the samples failed: {error}. Set TMPDIR to a folder with more room.") from None
    return selection


def _rank(candidates: Iterable[Candidate], ranking: Ranking, selection: Selection, pairs: bool) -> None:
    """Add the usable samples to the ranking, and count the others."""
    is_named = False
    for candidate in candidates:
        if candidate.scores and not is_named:
            selection.metric, is_named = _metric_of(candidate, selection.metric), True
        selection.samples += 1
        selection.is_model_labelled |= selection.metric in candidate.model_labelled
        messages, score = candidate.messages, _score_of(candidate, selection.metric)
        if not candidate.ended:
            selection.dropped["cut_short"] += 1
        elif candidate.prompt is None:
            selection.dropped["unknown_prompt"] += 1
        elif not any(_says_something(each) for each in messages if pairs or each.get("weight") != 0):
            selection.dropped["empty"] += 1
        elif score is None:
            selection.dropped["unscored"] += 1
        else:
            ranking.add(candidate.prompt, messages, score)


def _says_something(message: dict[str, Any]) -> bool:
    is_reply = message.get("role", "assistant") == "assistant"
    return is_reply and bool(str(message.get("content") or "").strip() or message.get("tool_calls"))


def _metric_of(candidate: Candidate, asked: str | None) -> str:
    """Return the name of the score to go by. `asked` may be written as it was for `predict`, as in FILE.py:name."""
    names = ", ".join(candidate.scores)
    if asked is None:
        if candidate.usual_score is None:
            raise InputError(f"{candidate.place}: the samples have several scores ({names}). Choose with --metric.")
        return candidate.usual_score
    last = asked.rpartition(":")[2]
    for name in (asked, last, last.lower(), Path(last).stem):
        if name in candidate.scores:
            return name
    raise InputError(f"{candidate.place}: the samples have no score {asked}. Set --metric to one of {names}.")


def _score_of(candidate: Candidate, metric: str | None) -> float | None:
    score = candidate.scores.get(metric or "")
    if score is None or score != score:
        return None
    if not isinstance(score, int | float) or abs(score) > 1e300:
        raise InputError(f"{candidate.place}: {metric} is {score!r:.40}. A score must be a finite number, or null.")
    return float(score)


def _rows(
    ranking: Ranking, selection: Selection, pairs: bool, per_prompt: int, floor: float | None
) -> Iterator[dict[str, Any]]:
    """Yield the rows to write, and count the replies that they leave out."""
    dropped = selection.dropped
    dropped["duplicate"] = selection.samples - sum(dropped.values())  # Each distinct reply is taken off again below.
    label = {"selected_by": f"{selection.metric} (model-labelled)"} if selection.is_model_labelled else {}
    # Where every sample has one score, it is that of a right answer only if it is above 0.
    top = math.inf if ranking.lowest == ranking.highest <= 0 else significant(ranking.highest)
    for group in ranking.extremes(per_prompt):
        chosen = _pairs(group, floor) if pairs else _best(group, floor, top)
        kept, is_too_low = sum(map(len, chosen)), floor is not None and group.best[0].score < floor
        dropped["duplicate"] -= group.replies
        dropped["passed_over" if chosen else "too_low" if is_too_low else "tied"] += group.replies - kept
        selection.rows += len(chosen)
        selection.prompts += bool(chosen)
        selection.kept += kept
        for replies in chosen:
            turns = {name: json.loads(reply.messages) for name, reply in replies.items()}
            for message in (each for listed in turns.values() for each in listed) if pairs else ():
                message.pop("weight", None)  # A failed call is just what a rejected episode is to show.
            yield {name: value for name, value in json.loads(group.prompt).items() if name != TASK} | turns | label


def _best(group: Extremes, floor: float | None, top: float) -> list[dict[str, Ranked]]:
    """Return the replies to learn from.

    Without a `floor`, a reply must beat another one to its prompt, or have `top`, the highest score of any sample. So
    a prompt whose replies are all wrong gives nothing, and one whose replies are all right is kept.
    """

    def is_good(score: float) -> bool:
        return score >= floor if floor is not None else score > group.worst[0].score or score >= top

    return [{"completion": reply} for reply in group.best if is_good(reply.score)]


def _pairs(group: Extremes, floor: float | None) -> list[dict[str, Ranked]]:
    """Return the best reply with the worst, the second best with the second worst, and so on, while they differ."""
    return [
        {"chosen": chosen, "rejected": rejected}
        for chosen, rejected in zip(group.best, group.worst, strict=True)
        if chosen.score > rejected.score and (floor is None or chosen.score >= floor)
    ]


def _require_rows(selection: Selection, source: Any) -> None:
    if not selection.samples:
        raise InputError(f"{source} is empty. Point to a file with samples in it.")
    if not selection.rows:
        counts = "; ".join(f"{count:,} {REASONS[name]}" for name, count in selection.dropped.items() if count)
        remedies = {
            "cut_short": "Sample with a higher --max-tokens.",
            "unknown_prompt": "Text to continue and token ids are no chats. Store each prompt in a field `prompt`.",
            "unscored": "Score the samples with `treadle predict --metric NAME`.",
            "too_low": "Lower --min-score, or draw more samples.",
        }
        commonest = max(selection.dropped, key=lambda name: selection.dropped[name])
        remedy = remedies.get(commonest, "Draw more samples, or use a metric that gives partial credit.")
        raise InputError(
            f"Nothing is left of the {counted(selection.samples, 'sample')} in {source}: {counts}. {remedy}"
        )
