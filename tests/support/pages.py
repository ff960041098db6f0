"""Follow a page of the docs as a reader would: save its files, and run its Python blocks and `treadle` commands."""

import io
import json
import re
import shlex
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

from treadle.checkpoint.metadata import ModelMetadata

ROOT = Path(__file__).parents[2]
TRAINING_COMMANDS = ("pretrain", "finetune", "dpo", "grpo", "reward", "classify", "ternarize", "train")
REPLYING_COMMANDS = ("generate", "eval", "predict", "chat")
STEPS = 2
REPLY_TOKENS = 4


@dataclass(frozen=True)
class Ran:
    """A command's arguments as the page gives them, and all that the command printed."""

    words: list[str]
    printed: str


def blocks(page):
    """Return the language and the content of each fenced block of a page's text."""
    return re.findall(r"(?ms)^```(\w*)\n(.*?)^```", page)


def follow(page, cli, *, model, text, rows):
    """Run a page's blocks in order, in the current folder, and return its commands with their output.

    The folder `model` stands in for every model on the hub, and the file `text` for Python's help text. The data files
    that the page writes are cut to `rows` rows. A block that starts with a comment such as `# rewards.py` is saved
    under that name, and is not run.
    """
    page = re.sub(r"HuggingFaceTB/[\w-]+", str(model), page).replace("builtin:python-help", str(text))
    ran = []
    for language, content in blocks(page):
        if named := re.match(r"# (\w+\.(?:py|yaml))\n", content):
            Path(named[1]).write_text(content)
        elif language == "python":
            _run_script(content, rows)
        elif language == "sh":
            for line in re.findall(r"(?m)^treadle (.*)", content.replace("\\\n", "")):
                words = shlex.split(line)
                if words[0] == "select":
                    _make_selectable(Path(words[1]))
                with mock.patch("sys.stdin", io.StringIO("wool\n")):  # for `treadle chat`
                    code, out, err = cli(*_shortened(words))
                assert code == 0, (words, err)
                ran.append(Ran(words, out + err))
    return ran


def _run_script(source, rows):
    earlier = set(Path().glob("*.jsonl"))
    with redirect_stdout(io.StringIO()):
        exec(source, {})
    for file in set(Path().glob("*.jsonl")) - earlier:
        file.write_text("".join(file.read_text().splitlines(keepends=True)[:rows]))


def _make_selectable(file):
    """Mark a stand-in model's samples as ended, and every other one as right, since it gets none right by itself."""
    rows = [json.loads(line) for line in file.read_bytes().splitlines()]
    for number, sample in (each for row in rows for each in enumerate(row["prediction_samples"])):
        sample.update(prediction_ended=True, prediction_scores=dict.fromkeys(sample["prediction_scores"], number % 2))
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))


def _shortened(words):
    """Return the command with few steps and short replies. `train` resumes a run, so it gets one more step."""
    command = words[0]
    if command in REPLYING_COMMANDS and not ModelMetadata.read(Path(words[1], "final")).head:
        return [*words, "--max-tokens", REPLY_TOKENS]
    if command not in TRAINING_COMMANDS:
        return words
    limits = {"train.steps": STEPS + (command == "train"), "log.sample_tokens": REPLY_TOKENS}
    if command == "grpo":
        limits["rl.max_tokens"] = REPLY_TOKENS
    if any(word.startswith("eval.metrics=") for word in words):
        limits["eval.max_tokens"] = REPLY_TOKENS
    kept = [word for word in words if word.partition("=")[0] not in (*limits, "train.epochs")]
    return [*kept, *(f"{key}={value}" for key, value in limits.items())]
