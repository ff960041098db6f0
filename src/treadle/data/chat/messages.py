"""Converting turns and tool calls to OpenAI-style messages, the form that users' code and files expect."""

import json
from collections.abc import Callable
from typing import Any

from treadle.data.formats.turns import PICTURE, Call, Turn


def as_message(turn: Turn) -> dict[str, Any]:
    content = as_parts(turn, lambda picture: {"image": picture.source}) if turn.pictures else turn.content
    message: dict[str, Any] = {"role": turn.role, "content": content, **dict(turn.extras)}
    message |= {"reasoning_content": turn.reasoning} if turn.reasoning else {}
    return message | ({"tool_calls": list(map(as_tool_call, turn.calls))} if turn.calls else {})


def as_parts(turn: Turn, fields_of: Callable[[Any], dict[str, Any]]) -> list[dict[str, Any]]:
    """Return a turn's content as parts of text and pictures. `fields_of` gives the other fields of a picture's part."""
    parts: list[dict[str, Any]] = []
    for number, text in enumerate(turn.content.split(PICTURE)):
        parts += [{"type": "image", **fields_of(turn.pictures[number - 1])}] if number else []
        parts += [{"type": "text", "text": text}] if text else []
    return parts


def as_tool_call(call: Call, as_json: bool = False) -> dict[str, Any]:
    """Return a call as an entry of a message's `tool_calls`.

    The arguments are an object, as in transformers and TRL, unless `as_json` asks for JSON text.
    """
    arguments = json.dumps(call.arguments, ensure_ascii=False) if as_json else call.arguments
    function = {"name": call.name, "arguments": arguments}
    return {**({"id": call.id} if call.id else {}), "type": "function", "function": function}
