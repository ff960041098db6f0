"""The fields that `predict` and `eval` add to a row of data, and how such a row is written as a line of JSON."""

import json
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple

from treadle.data.chat.messages import as_tool_call
from treadle.data.sources.fields import as_json_text
from treadle.errors import InputError
from treadle.files import replacing, writing
from treadle.privacy import Readers

if TYPE_CHECKING:  # `select` reads these rows, and does not wait for torch.
    from treadle.data.store.prompts import Prompt
    from treadle.inference.sampler import Reply

FIELDS = CONTENT, ENDED, REASONING, CALLS = (
    "prediction",
    "prediction_ended",
    "prediction_reasoning",
    "prediction_tool_calls",
)
SAMPLE_FIELDS = SCORES, SAMPLES, PROMPT, MODEL_LABELLED, VERSION = (
    "prediction_scores",
    "prediction_samples",
    "prediction_prompt",
    "prediction_model_labelled",
    "prediction_format_version",
)
SAMPLES_VERSION = 3  # the format of rows that have scores or several samples
EPISODE = "prediction_episode"
EPISODES_VERSION = 4  # the same, where each sample also has its episode
# These characters are escaped, because `str.splitlines` would end a line at each of them.
_LINE_ENDS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


class Sample(NamedTuple):
    """One reply to a row, with each metric's score."""

    reply: "Reply"
    scores: Mapping[str, float | None]


def reply_fields(reply: "Reply") -> dict[str, Any]:
    """Return the fields of a reply. Its reasoning and its tool calls are left out if it has none."""
    optional: dict[str, Any] = {REASONING: reply.reasoning, CALLS: list(map(as_tool_call, reply.calls))}
    optional |= {EPISODE: reply.episode.stored()} if reply.episode else {}
    always = {CONTENT: reply.content if reply.ids else None, ENDED: reply.ended}
    return always | {name: value for name, value in optional.items() if value}


def sample_fields(prompt: "Prompt", samples: Sequence[Sample], judges: Sequence[str]) -> dict[str, Any]:
    """Return the fields of a row's samples. `judges` names the metrics whose scores a model gave."""
    each = [reply_fields(reply) | ({SCORES: dict(scores)} if scores else {}) for reply, scores in samples]
    labelled = {MODEL_LABELLED: list(judges)} if judges else {}
    version = EPISODES_VERSION if samples[0].reply.episode else SAMPLES_VERSION
    return ({SAMPLES: each} if each[1:] else each[0]) | labelled | {PROMPT: prompt.as_row, VERSION: version}


def require_free_fields(prompt: "Prompt", names: Collection[str]) -> None:
    """Raise InputError if the row has a field of its own under one of the names that are to be added."""
    if taken := next((name for name in names if name in prompt.fields), None):
        raise InputError(f"{prompt.place}: the row has a {taken} already, which would be lost. Rename that field.")


def json_line(row: dict[str, Any]) -> bytes:
    """Return a row as one line of strict JSON, in which NaN and infinity become null."""
    text = json.dumps(
        json.loads(json.dumps(row, default=as_json_text), parse_constant=lambda nan: None), ensure_ascii=False
    )
    return (text if text.isascii() else text.translate(_LINE_ENDS)).encode(errors="backslashreplace") + b"\n"


def is_json_lines(path: Path) -> bool:
    return path.suffix.lower() in (".jsonl", ".ndjson")


def require_new(path: Path, overwrite: bool, inputs: Iterable[Path] = ()) -> None:
    """Raise InputError if writing `path` would destroy an input, or any other file without `overwrite`."""
    if path.is_dir():
        raise InputError(f"{path} is a folder. Set --out to a file.")
    if path.exists() and any(map(path.samefile, inputs)):
        raise InputError(f"{path} is an input of this command. Set --out to a new file.")
    if path.exists() and not overwrite:
        raise InputError(f"{path} exists. Set another --out, or add --overwrite.")


@contextmanager
def written_whole(path: Path, readers: Readers) -> Iterator[BinaryIO]:
    """Yield a file that only `readers` can read, and that becomes `path` if the block ends without an error."""
    with writing(path), replacing(path.resolve()) as draft, draft.open("wb") as file:
        readers.restrict(draft)
        yield file
