"""One turn of a chat, from any of the ways in which data sets write it."""

import json
from dataclasses import dataclass
from typing import Any

from treadle.data.fields import as_list, as_object, as_text, by_name, field_name, unpacked
from treadle.errors import InputError

ROLES = {
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "model", "bot", "function_call"], "assistant"),
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["tool", "observation", "function", "function_response", "ipython"], "tool"),
}
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
TEXT_PARTS = ("text", "input_text", "output_text")
ARGUMENT_FIELDS = ("arguments", "parameters", "args", "input")
TRAINING_FIELDS = ("weight", "train", "training", "loss")
_FLAGS = {"0": False, "false": False, "no": False, "1": True, "true": True, "yes": True}


@dataclass(frozen=True)
class Call:
    name: str
    arguments: dict[str, Any]
    id: str | None = None


@dataclass(frozen=True)
class Turn:
    role: str
    content: str
    reasoning: str = ""
    calls: tuple[Call, ...] = ()
    extras: tuple[tuple[str, str], ...] = ()  # `name` and `tool_call_id`, for the template
    trained: bool | None = None  # what the data says, if it says
    is_context: bool = False  # part of a prompt, so not a reply to learn


def read_turn(value: Any, place: str) -> Turn:
    fields = by_name(as_object(value, "a turn", place), place)
    written_role = fields.get("role", fields.get("from"))
    content = fields.get("content", fields.get("value"))
    calls = as_list(fields.get("tool_calls"), "tool_calls", place) or [
        fields[k] for k in ["function_call"] if k in fields
    ]
    if written_role is None or (content is None and not calls):
        raise InputError(f"{place}: each turn needs a role and content (or from and value), but one is {value!r:.60}")
    if field_name(written_role) not in ROLES:
        raise InputError(f"{place}: unknown role {written_role!r}. Use one of {', '.join(ROLES)}.")
    role = ROLES[field_name(written_role)]
    if field_name(written_role) == "function_call":
        written = unpacked(content)
        calls, content = written if isinstance(written, list) else [written], None
    text, reasoning = _content(content, role, place)
    reasoning = next((as_text(fields[name], place) for name in REASONING_FIELDS if fields.get(name)), reasoning)
    extras = tuple((name, as_text(fields[name], place)) for name in ("name", "tool_call_id") if name in fields)
    return Turn(role, text, reasoning, tuple(_call(call, place) for call in calls), extras, _trained(fields, place))


def read_tools(value: Any, place: str) -> list[dict[str, Any]]:
    """A row's tools in the form that chat templates expect, whether or not they came wrapped in it."""
    tools = [as_object(tool, "a tool", place) for tool in as_list(value, "tools", place)]
    return [{"type": "function", "function": tool.get("function", tool)} for tool in tools]


def _content(content: Any, role: str, place: str) -> tuple[str, str]:
    """The text, and any reasoning among its parts."""
    is_parts = isinstance(content, list) and all(
        isinstance(part, dict) and part.get("type") in TEXT_PARTS for part in content
    )
    if role == "tool" and isinstance(content, dict | list) and not is_parts:
        return json.dumps(content, ensure_ascii=False), ""
    if not isinstance(content, list):
        return "" if content is None else as_text(content, place), ""
    text, reasoning = [], []
    for part in content:
        fields = {"text": part} if isinstance(part, str) else by_name(as_object(part, "a part", place), place)
        kind = field_name(fields.get("type", "text"))
        if kind in ("thinking", "reasoning"):
            reasoning.append(as_text(fields.get(kind, fields.get("text")), place))
        elif kind in TEXT_PARTS:
            text.append(as_text(fields.get("text", fields.get("content")), place))
        else:
            raise InputError(f"{place}: a part of type {kind}, but treadle trains on text. Remove such rows.")
    return "".join(text), "".join(reasoning)


def _call(value: Any, place: str) -> Call:
    outer = by_name(as_object(value, "a tool call", place), place)
    call = by_name(as_object(outer.get("function", outer), "a tool call", place), place)
    if not call.get("name"):
        raise InputError(f"{place}: a tool call has no name: {value!r:.60}")
    if call.keys() - {"name", "id", "type", "index"} and not call.keys() & ARGUMENT_FIELDS:
        raise InputError(f"{place}: a tool call's arguments must be under `arguments`: {value!r:.60}")
    arguments = as_object(next(filter(None, map(call.get, ARGUMENT_FIELDS)), {}), "a tool call's arguments", place)
    return Call(as_text(call["name"], place), arguments, as_text(outer["id"], place) if "id" in outer else None)


def _trained(fields: dict[str, Any], place: str) -> bool | None:
    for name in (*TRAINING_FIELDS, "masked"):
        if name in fields:
            flag = _FLAGS.get(as_text(fields[name], place).lower())
            if flag is None:
                raise InputError(
                    f"{place}: a turn has {name}={fields[name]!r}, but it is trained on or not. Use 0 or 1."
                )
            return flag != (name == "masked")
    return None
