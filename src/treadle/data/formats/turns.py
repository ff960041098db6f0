"""Reading the turns of a chat, from any of the forms in which data sets and hosted services write them."""

import json
import re
from dataclasses import dataclass, replace
from typing import Any

from treadle.data.formats.unread import FLAGS, Unread
from treadle.data.sources.fields import as_list, as_object, as_text, by_name, field_name, spells_turns, unpacked
from treadle.errors import InputError

ROLES = {
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "model", "bot", "function_call", "tool_call"], "assistant"),
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["tool", "observation", "function", "function_response", "tool_response", "ipython"], "tool"),
}
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
TEXT_PARTS = ("text", "input_text", "output_text")
PICTURE_PARTS = ("image", "image_url", "input_image")
PICTURE = "\N{OBJECT REPLACEMENT CHARACTER}"  # stands for a picture in the content of a turn that has any
PICTURE_TAG = "<image>"  # the same in the text of many data sets, and in prompts as treadle shows them
_PICTURE_FIELDS = ("image", "image_url", "url", "path", "source", "base64", "bytes")
ARGUMENT_FIELDS = ("arguments", "parameters", "args", "input")
TRAINING_FIELDS = ("weight", "train", "training", "trainable", "loss", "loss_mask", "masked")
_TURN_FIELDS = (
    "role",
    "from",
    "tool_calls",
    "function_call",
    "name",
    "tool_call_id",
    *REASONING_FIELDS,
    *TRAINING_FIELDS,
)
_PART_FIELDS = ("type", "text", "content", "thought", "id", "name", "input", "tool_use_id")
_TEXT_PART_FIELDS = ("type", "text", "content", "annotations", "cache_control")
_TURN_KEYS = ({"role", "content"}, {"role", "parts"}, {"role", "tool_calls"}, {"from", "value"})
_CALL_PARTS, _RESULT_PARTS = ("tooluse", "functioncall"), ("toolresult", "functionresponse")


@dataclass(frozen=True)
class Call:
    """One tool call that an assistant makes."""

    name: str
    arguments: dict[str, Any]
    id: str | None = None


@dataclass(frozen=True)
class Turn:
    """One message of a chat. Its role is system, user, assistant or tool."""

    role: str
    content: str
    reasoning: str = ""
    calls: tuple[Call, ...] = ()
    extras: tuple[tuple[str, str], ...] = ()  # `name` and `tool_call_id`, for the template
    trained: bool | None = None  # whether to train on the turn, if the data says so with a field such as `weight`
    is_context: bool = False  # whether the turn is part of a prompt, and so not a reply to learn
    parts: tuple[tuple[int, int, bool], ...] = ()  # (start, stop, trained) for spans of `content` with their own weight
    # One for each `PICTURE` in the content: as it is stored, or None if the row lists it apart, until it is opened.
    pictures: tuple[Any, ...] = ()

    @property
    def text(self) -> str:
        """The content for people to read, with a tag in the place of each picture."""
        return self.content.replace(PICTURE, PICTURE_TAG) if self.pictures else self.content


def read_turns(values: list, place: str, unread: Unread, joins_calls: bool = True) -> list[Turn]:
    """Read a list of stored messages. With `joins_calls`, consecutive turns of tool calls become one turn."""
    turns: list[Turn] = []
    for stored, turn in ((value, turn) for value in values for turn in _read_turn(value, place, unread)):
        # A model makes its calls in one turn. Given a turn for each, it would learn to stop after the first.
        goes_on = turns and turn.calls and not (turn.content or turn.reasoning) and turns[-1].role == turn.role
        if joins_calls and goes_on and (turns[-1].calls or _written_role(stored) == "tool_call"):  # as in ms-swift
            if turns[-1].trained != turn.trained:
                raise InputError(f"{place}: of two tool calls in a row, only one is to be trained on. Mark both alike.")
            turns[-1] = replace(turns[-1], calls=turns[-1].calls + turn.calls)
        else:
            turns.append(turn)
    return turns


def read_listed_turns(value: Any, name: str, place: str, unread: Unread, joins_calls: bool = True) -> list[Turn]:
    """Read the turns in `value`, the field `name` of a row. Raise InputError if there are none."""
    if not (turns := read_turns(as_list(value, name, place), place, unread, joins_calls)):
        raise InputError(f"{place}: {name} has no turns. Remove the row.")
    return turns


def read_history(value: Any, place: str, unread: Unread) -> list[Turn]:
    """Read an Alpaca-style `history` of [question, answer] pairs as turns."""
    turns = []
    for pair in as_list(value, "history", place):
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise InputError(f"{place}: history must hold [question, answer] pairs, but has {pair!r:.60}")
        turns += [Turn("user", read_text(pair[0], place, unread)), Turn("assistant", read_text(pair[1], place, unread))]
    return turns


def read_text(value: Any, place: str, unread: Unread) -> str:
    """Read a field that must be plain text, which may be stored as a list of text parts.

    Parts with weights, reasoning, tools or pictures are refused, since there is no turn to hold them.
    """
    if not isinstance(value, list | dict):
        return as_text(value, place)
    if isinstance(value, dict) and "parts" in (fields := by_name(value, place)):
        unread.check_turn(fields, ("parts", "role"), "turn", place)
        value = as_list(fields["parts"], "parts", place)
    *results, turn = _from_parts(value if isinstance(value, list) else [value], "user", place, unread)
    if results or turn.calls or turn.reasoning or turn.parts or turn.pictures:
        raise InputError(f"{place}: parts with weights, reasoning, tools or pictures must be in a turn of `messages`.")
    return turn.content


def is_turn(value: Any) -> bool:
    return isinstance(value, dict) and any(names <= set(map(field_name, value)) for names in _TURN_KEYS)


def holds_turns(value: Any) -> bool:
    """Return whether a value is a list of turns, or a string that spells one, as in a CSV file."""
    if isinstance(value, str) and not spells_turns(value) and "role" not in value[:200].lower():
        return False
    if isinstance(turns := unpacked(value), list):
        has_roles = [isinstance(turn, dict) and "role" in map(field_name, turn) for turn in turns]
        return bool(turns) and (all(map(is_turn, turns)) or (turns is value and any(has_roles)))
    return spells_turns(value) and value.rstrip().endswith("}]")


def role_of(turn: Any) -> str | None:
    """Return the standard role of a stored message, or None if it has no known one."""
    return ROLES.get(_written_role(turn))


def _written_role(turn: Any) -> str:
    fields = {field_name(name): value for name, value in turn.items()} if isinstance(turn, dict) else {}
    return field_name(fields.get("role") or fields.get("from"))


def is_part(value: Any) -> bool:
    """Return whether a value is a content part, such as {"type": "text", "text": ...}, and not just any object."""
    names = set(map(field_name, value)) if isinstance(value, dict) else set()
    kind = field_name(by_name(value, "").get("type", "text")) if names else ""
    if kind in TEXT_PARTS:
        return bool(names & {"text", "content"}) and names <= {*_TEXT_PART_FIELDS, *TRAINING_FIELDS}
    return bool(re.fullmatch("(input_)?(image|audio|video)(_url)?|thinking|reasoning|tool_use|tool_result", kind))


def read_tools(value: Any, place: str) -> list[dict[str, Any]]:
    """Convert a row's tools from OpenAI's, Anthropic's, Gemini's or Bedrock's form to the one chat templates expect."""
    if isinstance(value := unpacked(value), dict) and "tools" in value:
        value = value["tools"]
    functions = []
    for tool in (as_object(tool, "a tool", place) for tool in as_list(value, "tools", place)):
        several = tool.get("functionDeclarations", tool.get("function_declarations"))
        functions += as_list(several, "functionDeclarations", place) or [
            tool.get("function", tool.get("toolSpec", tool))
        ]
    return [{"type": "function", "function": _with_parameters(function)} for function in functions]


def _with_parameters(function: Any) -> Any:
    for name in ("input_schema", "inputSchema") if isinstance(function, dict) else ():
        if isinstance(schema := function.get(name), dict):
            return {key: each for key, each in function.items() if key != name} | {
                "parameters": schema.get("json", schema)
            }
    return function


def _read_turn(value: Any, place: str, unread: Unread) -> list[Turn]:
    """Read one stored message as a list of turns, in which each tool result among its parts is a turn of its own."""
    fields = by_name(as_object(value, "a turn", place), place)
    written_role = fields.get("role", fields.get("from"))
    content_field = next((name for name in ("content", "value", "parts") if name in fields), "content")
    content = fields.get(content_field)
    calls = as_list(fields.get("tool_calls"), "tool_calls", place) or [
        fields[k] for k in ["function_call"] if k in fields
    ]
    if written_role is None or (content is None and not calls):
        raise InputError(f"{place}: each turn needs a role and content (or from and value), but one is {value!r:.60}")
    if field_name(written_role) not in ROLES:
        raise InputError(f"{place}: unknown role {written_role!r}. Use one of {', '.join(ROLES)}.")
    role = ROLES[field_name(written_role)]
    if field_name(written_role) in ("function_call", "tool_call"):
        written = unpacked(content)
        calls, content = written if isinstance(written, list) else [written], None
    unread.check_turn(fields, {*_TURN_FIELDS, content_field}, "turn", place)
    *results, turn = _content(content, role, place, unread, are_parts=content_field == "parts")
    turn = replace(
        turn,
        reasoning=next((as_text(fields[name], place) for name in REASONING_FIELDS if fields.get(name)), turn.reasoning),
        calls=turn.calls + tuple(_call(call, place) for call in calls),
        extras=tuple((name, as_text(fields[name], place)) for name in ("name", "tool_call_id") if name in fields),
        trained=_trained(fields, place),
    )
    return results if results and not (turn.content or turn.calls) else [*results, turn]


def _content(content: Any, role: str, place: str, unread: Unread, are_parts: bool = False) -> list[Turn]:
    """Read a message's content, which is text, parts or a JSON value. Any tool results come first, as turns."""
    if not isinstance(content, list | dict):
        return [Turn(role, "" if content is None else as_text(content, place))]
    parts = content if isinstance(content, list) else [content]
    if role == "tool":  # a result may be any JSON
        are_parts |= isinstance(content, list) and all(_is_typed(part) for part in content)
    elif isinstance(content, dict) and "parts" in (fields := by_name(content, place)):
        unread.check_turn(fields, ("parts", "role"), "turn", place)
        return _from_parts(as_list(fields["parts"], "parts", place), role, place, unread)
    else:  # an object that is not a part is taken as JSON only in an assistant's turn
        are_parts |= isinstance(content, list) or is_part(content) or role != "assistant"
    return (
        _from_parts(parts, role, place, unread) if are_parts else [Turn(role, json.dumps(content, ensure_ascii=False))]
    )


def _is_typed(part: Any) -> bool:
    return isinstance(part, dict) and (part.get("type") in TEXT_PARTS or (is_part(part) and "type" in part))


def _from_parts(parts: list, role: str, place: str, unread: Unread) -> list[Turn]:
    """Read a message's content parts. Return a turn for each tool result among them, and then the turn itself."""
    text, reasoning, calls, results, spans, length = [], [], [], [], [], 0
    pictures: dict[int, Any] = {}  # by their place in `text`
    for part in parts:
        fields = {"text": part} if isinstance(part, str) else by_name(as_object(part, "a part", place), place)
        # Gemini and Bedrock give a part no type, but one key that says what it is.
        key = next((name for name in fields if name.replace("_", "") in _CALL_PARTS + _RESULT_PARTS), None)
        kind = field_name(
            fields.get("type", key or ("text" if fields.keys() & {"text", "content"} else min(fields, default="text")))
        )
        inner = by_name(as_object(fields[key], "a part", place), place) if key else fields
        if kind.replace("_", "") in _CALL_PARTS:
            calls.append(_call(inner | {"id": inner.get("id", inner.get("tooluseid"))}, place))
        elif kind.replace("_", "") in _RESULT_PARTS:
            results.append(_result(inner, place, unread))
        elif kind in ("thinking", "reasoning") or fields.get("thought") is True:
            reasoning.append(as_text(fields.get(kind, fields.get("text")), place))
        elif kind in TEXT_PARTS:
            text.append(as_text(fields.get("text", fields.get("content")), place))
            length += len(text[-1])
            if (trained := _trained(fields, place)) is not None:
                spans.append((length - len(text[-1]), length, trained))
            fields = {name: value for name, value in fields.items() if name not in TRAINING_FIELDS}
        elif kind in PICTURE_PARTS:
            pictures[len(text)] = next((fields[name] for name in _PICTURE_FIELDS if fields.get(name)), None)
            text, length = [*text, PICTURE], length + 1
            fields = {name: value for name, value in fields.items() if name not in _PICTURE_FIELDS}
        else:
            raise InputError(f"{place}: a part of type {kind}, but treadle takes text and pictures. Remove such rows.")
        unread.check_turn(fields, {*_PART_FIELDS, key or kind}, "part", place)
    if pictures:
        text = [each if at in pictures else each.replace(PICTURE, " ") for at, each in enumerate(text)]
    stored = tuple(pictures.values())
    return [*results, Turn(role, "".join(text), "".join(reasoning), tuple(calls), parts=tuple(spans), pictures=stored)]


def _result(fields: dict[str, Any], place: str, unread: Unread) -> Turn:
    names = {
        "name": fields.get("name"),
        "tool_call_id": fields.get("tool_use_id", fields.get("tooluseid", fields.get("id"))),
    }
    content = fields.get("content", fields.get("response"))
    if isinstance(content, list) and len(content) == 1 and isinstance(content[0], dict) and len(content[0]) == 1:
        content = content[0].get("json", content[0].get("text", content))
    extras = tuple((name, as_text(value, place)) for name, value in names.items() if value is not None)
    return replace(_content(content, "tool", place, unread)[-1], extras=extras)


def _call(value: Any, place: str) -> Call:
    outer = by_name(as_object(value, "a tool call", place), place)
    call = by_name(as_object(outer.get("function", outer), "a tool call", place), place)
    if not call.get("name"):
        raise InputError(f"{place}: a tool call has no name: {value!r:.60}")
    if call.keys() - {"name", "id", "tooluseid", "type", "index"} and not call.keys() & ARGUMENT_FIELDS:
        raise InputError(f"{place}: a tool call's arguments must be under `arguments`: {value!r:.60}")
    arguments = as_object(next(filter(None, map(call.get, ARGUMENT_FIELDS)), {}), "a tool call's arguments", place)
    return Call(as_text(call["name"], place), arguments, as_text(outer["id"], place) if "id" in outer else None)


def _trained(fields: dict[str, Any], place: str) -> bool | None:
    """Return whether a turn or a part is marked to be trained on, or None if it is unmarked.

    If it has several marks, one against training is enough.
    """
    marks = []
    for name in (name for name in TRAINING_FIELDS if name in fields):
        flag = None if isinstance(fields[name], list | dict) else FLAGS.get(as_text(fields[name], place).lower())
        if flag is None:
            raise InputError(
                f"{place}: a turn has {name}={fields[name]!r:.40}, but it is trained on or not. Use 0 or 1."
            )
        marks.append(flag != (name == "masked"))
    return all(marks) if marks else None
