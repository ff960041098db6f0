"""Answering a model's tool calls. Whatever goes wrong with one is told to the model, in the form that TRL uses."""

import copy
import inspect
import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from treadle.data.formats.turns import Call, Turn
from treadle.errors import InputError, MetricError, first_line, printable
from treadle.inference.episodes.script import Script
from treadle.inference.episodes.seats import Seat, TimeIsUpError
from treadle.inference.episodes.transcript import Transcript
from treadle.recipe.episodes import EpisodeSettings
from treadle.user_calls import Outcome, on_event_loop
from treadle.user_code import name_of

log = logging.getLogger(__name__)

MOST_CALLS = 32  # in one reply
MALFORMED = "The tool call is malformed, and was not run."


def schemas_of(functions: Sequence[Any], key: str) -> dict[str, dict[str, Any]]:
    """Return the JSON Schema of each tool by its name. transformers reads them from type hints and docstrings."""
    from transformers.utils import get_json_schema

    schemas = {}
    for function in functions:
        if not callable(function) or inspect.isclass(function):
            raise InputError(f"{key}: {name_of(function)} must be a function, or a list of functions.")
        try:
            schema = get_json_schema(function)
        except Exception as error:  # A type hint may be any expression.
            private = " If it is no tool, begin its name with an underscore." * inspect.ismethod(function)
            if private and name_of(function) == "step":
                private = " If it is to answer whole replies, define it as step(self, message), without `: str`."
            raise InputError(
                f"{key}: {name_of(function)} can't be described to the model: {first_line(error).rstrip('.!')}. Give "
                f"it type hints, and a docstring that describes each argument under `Args:`.{private}"
            ) from None
        if (name := schema["function"]["name"]) in schemas:
            raise InputError(f"{key}: two tools are called {name}. Give each a name of its own.")
        schemas[name] = schema
    return schemas


class ToolRunner:
    """Runs the calls of replies within the limits of `settings`."""

    def __init__(self, settings: EpisodeSettings) -> None:
        self._seconds, self._characters = settings.tool_seconds, settings.tool_characters
        self._have_failed: set[str] = set()

    def answer(
        self, calls: Sequence[Call], tools: Mapping[str, Callable], seat: Seat, transcript: Transcript
    ) -> Script[None]:
        """Add the result of each call to the transcript. Plain tools run in turn, and async ones together."""
        started = {
            at: on_event_loop(_awaited(tools[call.name], call))
            for at, call in enumerate(calls[:MOST_CALLS])
            if inspect.iscoroutinefunction(tools.get(call.name))
        }
        for at, call in enumerate(calls):
            if at >= MOST_CALLS:
                text, has_failed = _error(f"A reply may make at most {MOST_CALLS} calls."), True
            elif (tool := tools.get(call.name)) is None:
                text, has_failed = self._failed("an unknown tool", f"Tool {call.name[:100]} not found.")
            else:
                waiting = (
                    seat.finished(started[at], self._seconds)
                    if at in started
                    else seat.result(tool, partial(_called, tool, call), self._seconds)
                )
                text, has_failed = yield from self._result(call.name, waiting)
            if (surplus := len(text) - self._characters) > 0:
                text, has_failed = f"{text[: self._characters]}\n[{surplus:,} more characters were cut off.]", True
            transcript.episode.failed_calls += has_failed
            extras = ("name", call.name[:100]), ("tool_call_id", str(call.id))
            transcript.tell(Turn("tool", text, extras=extras), has_failed)

    def answer_malformed(self, transcript: Transcript) -> None:
        """Tell the model that its call could not be read. Some templates take a tool's turn only after a sound call."""
        transcript.tell(Turn("user", _error(MALFORMED)), is_error=True)

    def _result(self, name: str, waiting: Script[Outcome]) -> Script[tuple[str, bool]]:
        """Return the text of a call's result, and whether the call failed."""
        try:
            outcome = yield from waiting
        except TimeIsUpError:
            return self._failed(name, f"The tool gave no result in {self._seconds:g} seconds.")
        try:
            result = outcome()
            text = str(result)
        except BaseException as error:  # SystemExit too, which must not end the run
            return self._failed(name, str(error) or type(error).__name__)
        return text if (parts := text_of_parts(result, name)) is None else parts, False

    def _failed(self, name: str, message: str) -> tuple[str, bool]:
        if name not in self._have_failed:
            self._have_failed.add(name)
            said = printable(" ".join(message.split())[:200])
            log.info("The first failed call of %s is answered with: %s", name, said)
        return _error(message), True


def text_of_parts(value: Any, name: str) -> str | None:
    """Return the text of a list of content parts that the function `name` gave, or None for any other value."""
    is_listed = isinstance(value, list) and value and all(isinstance(part, dict) for part in value)
    kinds = (
        {str(part.get("type")) if part.get(str(part.get("type"))) is not None else "" for part in value}
        if is_listed
        else {""}
    )
    if "image" in kinds:
        raise MetricError(f"{name} returned a picture, and episodes hold only text. Return a description of it.")
    return "".join(str(part["text"]) for part in value) if kinds == {"text"} else None


def _called(tool: Callable, call: Call) -> Any:
    return tool(**copy.deepcopy(call.arguments))


async def _awaited(tool: Callable, call: Call) -> Any:
    return await _called(tool, call)


def _error(message: str) -> str:
    return str({"error": message})
