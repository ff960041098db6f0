"""Finding the fields of a prompt that a row stores under another name, or inside a nested object."""

from typing import Any

from treadle.data.formats.choices import OPTION_LISTS
from treadle.data.formats.prompt_text import PASSAGES, PASSAGES_OF_A_QUESTION, REQUESTS
from treadle.data.formats.template_args import TEMPLATE_ARGS
from treadle.data.formats.turns import holds_turns
from treadle.data.sources.fields import by_name, nested, unpacked

SHARED_FIELDS = (
    *("system", "system_prompt", "tools", "functions", TEMPLATE_ARGS, "instruction", "context"),
    *(*PASSAGES, *PASSAGES_OF_A_QUESTION, *OPTION_LISTS),
)
"""The fields that apply to a prompt when they stand beside it in a nested object, or in an object around the rows."""
_PROMPTS = (*REQUESTS, "input", "messages", "conversations", "conversation", "contents")
_ALIASES = {"system_message": "system_prompt", "chat_history": "history"}


def with_usual_names(row: dict[str, Any], columns: dict[str, str], place: str) -> dict[str, Any]:
    """Return the row with aliased and nested prompt fields at its top level, under their usual names.

    A field that `columns` names stays as it is.
    """
    row, claimed = dict(row), {path.partition(".")[0] for path in columns.values()}
    for path in (path for name, path in columns.items() if name in _PROMPTS and "." in path and path not in row):
        parent = path.rpartition(".")[0]
        if isinstance(around := unpacked(nested(row, parent, place)), dict):
            beside = {name: value for name, value in by_name(around, place).items() if name in SHARED_FIELDS}
            row = {name: beside[name] for name in beside if f"{parent}.{name}" not in columns.values()} | row
    if "preferred_output" in row and "input" not in claimed:  # OpenAI's pairs keep a whole request there
        request = unpacked(row.get("input"))
        if isinstance(request, dict) and "messages" in (request := by_name(request, place)):
            row = {"prompt": request.pop("messages"), **request, **row}
            del row["input"]
    has_prompt = {*row, *columns} & {*_PROMPTS, "text", "input_ids"}
    is_context_the_prompt = not has_prompt and holds_turns(row.get("context"))  # as in HelpSteer3
    for alias, name in (_ALIASES | ({"context": "prompt"} if is_context_the_prompt else {})).items():
        if alias in row and alias not in claimed and name not in row and name not in columns:
            row[name] = row.pop(alias)
    return row
