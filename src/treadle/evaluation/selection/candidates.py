"""Reading scored samples: the rows that `predict` and `eval` write, or an RL run's rollouts."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, NamedTuple

from treadle.checkpoint.reply_files import ROLLOUTS_WITH_EPISODES
from treadle.checkpoint.run_folder import RunFolder
from treadle.data.chat.episode import to_last_reply
from treadle.data.formats.unread import as_flag
from treadle.data.sources.fields import as_list, as_object, as_text, field_name, is_empty
from treadle.data.sources.readers import container_of, records
from treadle.errors import InputError
from treadle.evaluation.predictions import rows

# This field of a prompt keeps apart the episodes that open alike, such as two games with different secrets.
TASK = "episode_task"
_ROLLOUT_FIELDS = {"reply", "ended", "scores", "place"}
_HOW_TO_SCORE = "Make the file with `treadle predict --samples 8 --metric NAME`, or name an RL run's folder."


class Candidate(NamedTuple):
    """A sample that may be selected."""

    place: str
    prompt: str | None  # the fields of its prompt as JSON, or None if they are not known
    messages: list[dict[str, Any]]  # the reply as the assistant's turn, or the turns of an episode
    ended: bool
    scores: Mapping[str, Any]
    model_labelled: Sequence[str] = ()  # the names of the scores that a judge gave
    usual_score: str | None = None  # the score to go by if the user names none, where that leaves no doubt


def files_of(source: Path) -> list[Path]:
    """Return the files of samples that a path stands for: itself, or those of a run or of its `rollouts/`."""
    if source.is_dir():
        folder = own if (own := RunFolder(source).rollouts_folder).is_dir() else source
        if not (files := sorted(folder.glob("step-*.jsonl"))):
            raise InputError(f"The folder {source} holds no rollouts. Name an RL run's folder, or predict's file.")
        return files
    if not source.is_file():
        raise InputError(f"{source}: no such file. Relative paths start from {Path.cwd()}.")
    if container_of(source) in ("text", "megatron"):
        raise InputError(f"{source} holds no rows of samples. {_HOW_TO_SCORE}")
    return [source]


def read_candidates(files: Sequence[Path], data: Any = None) -> Iterator[Candidate]:
    """Yield every sample in the files. `data` says where a run's training data is now, if that is needed."""
    with ExitStack() as stack:
        run_prompts = None
        for file in files:
            for place, stored, _ in records(file, lambda names: bool({rows.SAMPLES, rows.SCORES} & set(names))):
                row = {field_name(name): value for name, value in stored.items()}
                if not is_empty(row.get(rows.SAMPLES)) or rows.SCORES in row:
                    yield from _of_predictions(row, place)
                elif row.keys() >= _ROLLOUT_FIELDS:
                    candidate = _of_rollout(row, place)
                    if candidate.ended and not row.get("prompt_row") and "episode" not in row:
                        from treadle.evaluation.selection.run_prompts import RunPrompts  # which needs a tokenizer

                        run = file.absolute().parent.parent
                        run_prompts = run_prompts or stack.enter_context(closing(RunPrompts(run, data)))
                        prompt, message = run_prompts.recover(row)
                        candidate = candidate._replace(prompt=prompt, messages=[message])
                    yield candidate
                elif not all(map(is_empty, row.values())):
                    raise InputError(f"{place}: the row has no scored samples. {_HOW_TO_SCORE}")
        if data is not None and not run_prompts:
            raise InputError("--data is for rollouts that lack their prompts, and none is needed here. Leave it out.")


def _of_predictions(row: dict[str, Any], place: str) -> Iterator[Candidate]:
    _require_version(row.get(rows.VERSION), rows.EPISODES_VERSION, place)
    if rows.PROMPT not in row and rows.VERSION not in row:
        raise InputError(f"{place}: the row has no {rows.PROMPT}, so its prompt is not known. {_HOW_TO_SCORE}")
    prompt = _prompt_text(row.get(rows.PROMPT), rows.PROMPT, place)
    judges = _listed(row, rows.MODEL_LABELLED, place)
    for listed in _listed(row, rows.SAMPLES, place) or [row]:
        sample = as_object(listed, "a sample", place)
        message: dict[str, Any] = {"role": "assistant", "content": _text(sample, rows.CONTENT, place)}
        if reasoning := _text(sample, rows.REASONING, place):
            message["reasoning_content"] = reasoning
        if calls := _listed(sample, rows.CALLS, place):
            message["tool_calls"] = calls
        scores = {} if is_empty(value := sample.get(rows.SCORES)) else as_object(value, rows.SCORES, place)
        only = next(iter(scores)) if len(scores) == 1 else None
        candidate = Candidate(place, prompt, [message], _ended(sample, rows.ENDED, place), scores, judges, only)
        yield _with_episode(candidate, sample.get(rows.EPISODE))


def _of_rollout(row: dict[str, Any], place: str) -> Candidate:
    _require_version(row.get("format_version"), ROLLOUTS_WITH_EPISODES, place)
    scores = as_object(row["scores"], "scores", place)
    prompt = _prompt_text(row.get("prompt_row"), "prompt_row", place)
    message = as_object(row.get("message"), "message", place) if prompt else {}
    usual = "reward" if len(scores) <= 2 else None  # The scores are the weighted sum, and then each reward.
    judges = _listed(row, "model_labelled", place)
    judges = [*judges, "reward"] if judges else judges
    candidate = Candidate(place, prompt, [message], _ended(row, "ended", place), scores, judges, usual)
    return _with_episode(candidate, row.get("episode"))


def _with_episode(candidate: Candidate, stored: Any) -> Candidate:
    """Return the candidate with its episode's opening and turns, if any. A turn whose call failed gets weight 0."""
    if is_empty(stored):
        return candidate
    place, episode = candidate.place, as_object(stored, "an episode", candidate.place)
    messages = [as_object(each, "a message", place) for each in _listed(episode, "messages", place)]
    errors = _listed(episode, "errors", place)
    for failed in filter(None, (to_last_reply(messages[:at]) for at in range(len(messages)) if at in errors)):
        failed[-1]["weight"] = 0
    opening = as_object(episode.get("opening"), "opening", place) if episode.get("is_one_chat") and messages else None
    prompt = _prompt_text(opening and opening | {TASK: episode.get("task")}, "opening", place)
    return candidate._replace(prompt=prompt, messages=to_last_reply(messages))


def _prompt_text(value: Any, name: str, place: str) -> str | None:
    if is_empty(value):
        return None
    if not isinstance(turns := (fields := as_object(value, name, place)).get("prompt"), list) or not turns:
        raise InputError(f"{place}: {name} has no list of turns under `prompt`. Use the file as treadle wrote it.")
    return json.dumps(fields)


def _text(fields: dict[str, Any], name: str, place: str) -> str:
    value = fields.get(name)
    return "" if value is None or value != value else as_text(value, place)  # NaN is pandas' missing value


def _listed(fields: dict[str, Any], name: str, place: str) -> list:
    return [] if is_empty(value := fields.get(name)) else as_list(value, name, place)


def _ended(fields: dict[str, Any], name: str, place: str) -> bool:
    if (flag := value if isinstance(value := fields.get(name), bool) else as_flag(value)) is None:
        raise InputError(f"{place}: {name} is {value!r:.40}. It must be true or false.")
    return flag


def _require_version(stored: Any, newest: int, place: str) -> None:
    if not is_empty(stored) and as_text(stored, place) not in map(str, range(1, newest + 1)):
        raise InputError(f"{place}: the row has the format {stored!r:.20}, from a newer treadle. Upgrade treadle.")
