"""Episodes with the user's tools and environments, which have the form that TRL gives them.

An environment may also have `step(message)`, with which it answers a reply that calls no tool.
"""

import copy
import inspect
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from treadle.data.chat.messages import as_message
from treadle.data.formats.episode_rows import PROMPT_FIELDS
from treadle.data.formats.shapes import Chat
from treadle.data.formats.template_args import TEMPLATE_ARGS
from treadle.data.formats.turns import Call, Turn, read_turns
from treadle.data.formats.unread import Unread
from treadle.data.sources.fields import by_name, field_name
from treadle.data.store.prompts import Prompt, Prompter
from treadle.errors import InputError, TreadleError
from treadle.inference.episodes.columns import CHOOSING_COLUMN
from treadle.inference.episodes.script import Ask, Script
from treadle.inference.episodes.seats import Seat, WrongThreadError, run_alone
from treadle.inference.episodes.tools import ToolRunner, schemas_of, text_of_parts
from treadle.inference.episodes.transcript import Transcript
from treadle.recipe.episodes import EpisodeSettings
from treadle.user_code import UserFunction, name_of

log = logging.getLogger(__name__)

KEY, ROLE = "rl.environment", "environment's"


@dataclass(frozen=True)
class _Kind:
    """One environment, as its first instance shows it. Tools without an environment are a kind that has no factory."""

    factory: Callable[[], Any] | None
    schemas: dict[str, dict[str, Any]]  # of all the tools that it offers
    methods: Sequence[str] = ()  # those of them that are its own
    parameters: Mapping[str, inspect.Parameter] = field(default_factory=dict)  # of `reset`
    steps: bool = False
    has_reward: bool = False


class Environments:
    """The user's tools and environments, with a pool of instances that are made once and reset often."""

    def __init__(self, settings: EpisodeSettings, functions: Sequence[Callable], environment: Any) -> None:
        """Check the tools, and make one instance of each environment to find out what it offers."""
        self._settings, self._runner = settings, ToolRunner(settings)
        self.needs_main_thread = not settings.tool_threads
        self._functions = dict(zip(schemas_of(functions, "rl.tools"), functions, strict=True))
        self._free: list[Seat] = []
        self._taken: list[Seat] = []
        self._is_chosen = isinstance(environment, Mapping)
        factories = {str(name): each for name, each in environment.items()} if self._is_chosen else {None: environment}
        if self._is_chosen and not factories:
            raise InputError(
                f"{KEY} is an empty dict. Give it a class for each value of the `{CHOOSING_COLUMN}` column."
            )
        try:
            self._kinds = {name: self._examined(name, factory) for name, factory in factories.items()}
        except TreadleError as error:
            self.close()
            raise InputError(str(error)) from None

    @property
    def reward_name(self) -> str | None:
        """The name of the reward that episodes bring with them, if any do."""
        return "environment" if any(kind.has_reward or kind.steps for kind in self._kinds.values()) else None

    def check_template(self, prompter: Prompter, room: int) -> None:
        """Raise InputError unless the chat template writes these tools, a call and its result in `room` tokens."""
        for schemas in (kind.schemas for kind in self._kinds.values() if kind.schemas):
            call = Call(name := next(iter(schemas)), {"zqkey": "zqvalue"}, "call00001")
            result = Turn("tool", "a result", extras=(("name", name), ("tool_call_id", str(call.id))))
            turns = [Turn("user", "Hello."), Turn("assistant", "", calls=(call,)), result]
            chat = Chat("An episode with tools", turns, list(schemas.values()))
            if "zqvalue" not in prompter.chat_format.prompt(chat):
                raise prompter.chat_format.template.no_tools(chat)
            if (tokens := len(prompter.of_chat(replace(chat, turns=turns[:1])))) >= room:
                raise InputError(
                    f"The tools' schemas take {tokens:,} tokens, and an episode may have {room:,}. Raise "
                    "rl.episode_tokens and any data.seq_len, or offer fewer tools."
                )

    def check(self, prompt: Prompt, prompter: Prompter) -> None:
        """Raise InputError unless an episode can begin with this row."""
        kind, turns = self._kinds[self._kind_name(prompt)], _chat_of(prompt).turns
        if turns[-1].role == "assistant" or prompter.chat_format.template.as_templated_prompt(turns[-1].content):
            raise InputError(
                f"{prompt.place}: an episode's prompt can't hold the start of a reply, or have been through the chat "
                "template. Give it as plain text, or as turns that end with the user's."
            )
        self._offered(prompt, kind)
        given = self._arguments(prompt, kind)
        for name, each in kind.parameters.items():
            if (
                each.default is each.empty
                and each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
                and name not in given
            ):
                columns = ", ".join(map(str, prompt.fields))
                raise InputError(f"{prompt.place}: the environment's reset takes {name}, and the row has {columns}.")

    def script(self, prompt: Prompt, transcript: Transcript) -> Script[None]:
        """Play one episode. Its instance of the environment stays taken until `release`.

        After a WrongThreadError, every episode that is under way must begin again.
        """
        try:
            yield from self._play(prompt, transcript)
        except WrongThreadError as error:
            self._leave_threads(error)
            raise

    def _leave_threads(self, error: WrongThreadError) -> None:
        if not self.needs_main_thread:
            log.warning(
                "%s needs the main thread, so plain tools now take turns on it, as with rl.tool_threads=false.", error
            )
        self.needs_main_thread = True
        for seat in self._free + self._taken:
            seat.is_spoilt = True

    def _play(self, prompt: Prompt, transcript: Transcript) -> Script[None]:
        kind, seat = self._kinds[name := self._kind_name(prompt)], self._seat(name)
        chat, episode = replace(_chat_of(prompt), tools=self._offered(prompt, kind)), transcript.episode
        if kind.factory:
            if seat.instance is None:
                seat.instance = yield from self._required(seat, kind.factory)
            observation = yield from self._required(seat, seat.instance.reset, **self._arguments(prompt, kind))
            chat = replace(chat, turns=_opening(chat.turns, observation, seat.instance.reset, prompt, transcript))
        every = self._functions | {method: getattr(seat.instance, method) for method in kind.methods}
        tools = {each["function"]["name"]: every[each["function"]["name"]] for each in chat.tools}
        transcript.follow(chat)
        while episode.turns < self._settings.max_turns:
            if not (ids := transcript.next_prompt()):
                break
            reply = transcript.add((yield Ask(ids)))
            if episode.cut_by or not (yield from self._answer(reply, tools, kind, seat, transcript)):
                break
        else:
            episode.cut_by = "max_turns"
        if kind.has_reward:
            get_reward = seat.instance.get_reward
            _add_reward(transcript, (yield from self._required(seat, get_reward)), get_reward)
        elif kind.steps and episode.own_reward is None:
            episode.own_reward = 0.0  # Without a reward, an episode that is cut off would vanish from the mean.
        episode.environment = seat.instance

    def release(self) -> None:
        """Return every instance to the pool, once its episode has been scored."""
        seats, self._free, self._taken = self._free + self._taken, [], []
        for seat in seats:
            if seat.is_spoilt:
                seat.close()
            else:
                self._free.append(seat)

    def close(self) -> None:
        for seat in self._free + self._taken:
            seat.close()
        self._free, self._taken = [], []

    def _answer(
        self, reply: Turn, tools: Mapping[str, Callable], kind: _Kind, seat: Seat, transcript: Transcript
    ) -> Script[bool]:
        """Add the answer to a reply to the transcript, and return whether the episode goes on."""
        if reply.calls:
            yield from self._runner.answer(reply.calls, tools, seat, transcript)
        elif transcript.has_malformed_call:
            self._runner.answer_malformed(transcript)
        elif kind.steps:
            step = seat.instance.step
            result = yield from self._required(seat, step, copy.deepcopy(as_message(reply)))
            if not isinstance(result, tuple | list) or len(result) != 3:
                raise UserFunction(ROLE, step).error(
                    f"returned {result!r:.60}. It must return (messages, reward, done)."
                )
            _add_reward(transcript, result[1], step)
            if not (turns := _turns_of(result[0], step)) and not result[2]:
                raise UserFunction(ROLE, step).error("gave no message, though the episode is not done. Return one.")
            for turn in turns:
                transcript.tell(turn)
            return not result[2]
        else:
            return False
        return True

    def _required(self, seat: Seat, function: Callable, /, *arguments: Any, **keywords: Any) -> Script[Any]:
        call = partial(function, *arguments, **keywords)
        return seat.required(UserFunction(ROLE, function), call, self._settings.reward_seconds)

    def _seat(self, kind: str | None) -> Seat:
        at = next((at for at, seat in enumerate(self._free) if seat.kind == kind), None)
        self._taken.append(Seat(kind, not self.needs_main_thread) if at is None else self._free.pop(at))
        return self._taken[-1]

    def _examined(self, name: str | None, factory: Any) -> _Kind:
        functions = list(self._functions.values())
        if factory is None:
            return _Kind(None, schemas_of(functions, "rl.tools"))
        if not callable(factory):
            raise InputError(f"{KEY} must be a class, a function that makes an instance, or a dict of those.")
        if inspect.isfunction(factory) and any(
            each.default is each.empty and each.kind is each.POSITIONAL_OR_KEYWORD
            for each in inspect.signature(factory).parameters.values()
        ):
            raise InputError(f"{KEY}: {name_of(factory)} takes arguments. If it is a tool, name it in rl.tools.")
        seat = self._seat(name)
        try:
            instance = seat.instance = run_alone(self._required(seat, factory))
        except WrongThreadError as error:
            self._leave_threads(error)
            self.release()
            return self._examined(name, factory)
        self.release()
        # The class is asked, since looking at the instance would run its properties.
        own = [each for each, _ in inspect.getmembers(type(instance), inspect.isfunction) if not each.startswith("_")]
        if "reset" not in own:
            raise InputError(f"{KEY}: {name_of(type(instance))} has no method reset. Add reset(self, **row).")
        steps = "step" in own and _takes_a_message(instance.step)
        methods = [each for each in own if each not in ("reset", "get_reward", *["step"] * steps)]
        schemas = schemas_of([*functions, *(getattr(instance, method) for method in methods)], KEY)
        return _Kind(
            factory, schemas, methods, inspect.signature(instance.reset).parameters, steps, "get_reward" in own
        )

    def _kind_name(self, prompt: Prompt) -> str | None:
        if not self._is_chosen:
            return None
        if (name := str(by_name(prompt.fields, prompt.place).get(CHOOSING_COLUMN))) not in self._kinds:
            names = ", ".join(map(str, self._kinds))
            raise InputError(f"{prompt.place}: the row's {CHOOSING_COLUMN} is {name:.40}. It must be one of {names}.")
        return name

    def _offered(self, prompt: Prompt, kind: _Kind) -> list[dict[str, Any]]:
        """Return the schemas of the tools that a row's episode offers: those that the row lists, or else all."""
        for tool in prompt.tools:
            name = tool["function"].get("name") if isinstance(tool["function"], dict) else None
            if not isinstance(name, str) or name not in kind.schemas:
                raise InputError(
                    f"{prompt.place}: the row lists the tool {name!s:.40}, which is not among rl.tools. Add it."
                )
        return prompt.tools or list(kind.schemas.values())

    def _arguments(self, prompt: Prompt, kind: _Kind) -> dict[str, Any]:
        """Return the columns for `reset`. A column such as `Seed` is passed as `seed` if that is its parameter."""
        takes_any = any(each.kind is each.VAR_KEYWORD for each in kind.parameters.values())
        row = {
            field_name(name) if name not in kind.parameters and field_name(name) in kind.parameters else name: value
            for name, value in prompt.fields.items()
            if not (self._is_chosen and field_name(name) == CHOOSING_COLUMN)
        }
        return copy.deepcopy({name: value for name, value in row.items() if takes_any or name in kind.parameters})


def checked_reward(value: Any, user: UserFunction) -> float | None:
    """Return what a user's function gave as a reward, or raise TreadleError unless it is a finite number or None."""
    if not user.is_score(value):
        raise user.error(f"gave the reward {value!r:.60}. It must give a finite number, or None.")
    return None if value is None else float(value)


def _add_reward(transcript: Transcript, value: Any, function: Callable) -> None:
    if (reward := checked_reward(value, UserFunction(ROLE, function))) is not None:
        transcript.episode.own_reward = (transcript.episode.own_reward or 0.0) + reward


def _takes_a_message(step: Callable) -> bool:
    """Return whether `step` answers whole replies. In TRL's environments, it is often a tool that takes text."""
    parameters = list(inspect.signature(step).parameters.values())
    return (
        len(parameters) == 1
        and parameters[0].name in ("message", "reply")
        and parameters[0].annotation not in (str, "str")
    )


def _chat_of(prompt: Prompt) -> Chat:
    if not prompt.as_row:
        raise InputError(
            f"{prompt.place}: an episode is a chat, and the row is none. Give it a `prompt` of text or turns."
        )
    turns = read_turns(prompt.as_row["prompt"], prompt.place, Unread())
    return Chat(prompt.place, turns, prompt.tools, prompt.as_row.get(TEMPLATE_ARGS, {}))


def _turns_of(said: Any, function: Callable) -> list[Turn]:
    """Return what an environment said as turns. It may be None, a user's text, a message, or a list of messages."""
    if isinstance(said, str):
        return [Turn("user", said)]
    if not isinstance(said, dict | list | tuple | None):
        raise UserFunction(ROLE, function).error(f"gave {said!r:.60}. It must give a text, or a list of messages.")
    return read_turns(
        [said] if isinstance(said, dict) else list(said or ()), f"What {name_of(function)} gave", Unread()
    )


def _opening(
    turns: list[Turn], observation: Any, reset: Callable, prompt: Prompt, transcript: Transcript
) -> list[Turn]:
    """Return a row's turns with what `reset` returned. A text joins the last turn, and messages come after it."""
    *before, last = turns
    if isinstance(text := text_of_parts(observation, "reset") or observation, str):
        # TRL reads only `prompt`, so an environment that was written for it says a row's `question` itself.
        is_repeated = PROMPT_FIELDS[0] not in map(field_name, prompt.fields) and last.content.strip() in text
        turns = [*before, replace(last, content=last.content * (not is_repeated) + transcript.as_plain_text(text))]
    else:
        told = [replace(each, content=transcript.as_plain_text(each.content)) for each in _turns_of(text, reset)]
        has_own_system = bool(told) and told[0].role == "system" and not last.content
        turns = [*before * (not has_own_system), *[last] * bool(last.content or not told), *told]
    if not turns[-1].content.strip():
        raise InputError("The row has no prompt, and the environment's reset returned none. Give one of them a text.")
    return turns
