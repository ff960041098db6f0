"""Turning a request's parameters into work for the engine. This tokenises and compiles grammars, so it may be slow."""

import json
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from treadle.data.chat.chat_format import check_template_args
from treadle.data.chat.picture_tokens import pictures_of
from treadle.data.chat.reply_stream import Marks, ReplyStream
from treadle.data.formats.shapes import Chat
from treadle.data.formats.turns import PICTURE_PARTS, TEXT_PARTS, read_tools, read_turns
from treadle.data.formats.unread import Objection, Unread
from treadle.errors import InputError
from treadle.files import seed_for
from treadle.inference.constraints import ReplyShape
from treadle.inference.engine.requests import TokenRequest
from treadle.inference.serving import limits
from treadle.inference.serving.limits import ApiError
from treadle.inference.serving.models import Mode, Model
from treadle.inference.serving.parameters import ChatParameters, Parameters, TextParameters

TEXT_TOKENS = 16  # OpenAI's default length for a text completion
UNBOUNDED_CHAT_TOKENS = 32768  # the default length of a chat's reply, if the model states no context


@dataclass(frozen=True)
class Order:
    """A checked request, with what is needed to generate its replies and to read them."""

    parameters: ChatParameters | TextParameters
    model: Model
    mode: Mode
    requests: list[TokenRequest]  # one for each choice, with those of one prompt together
    stop: Marks
    has_logprobs: bool
    tools: Sequence[Mapping[str, Any]] = ()
    is_reasoning: bool = False  # whether the prompt has opened a block of reasoning
    may_have_marks: bool = True  # False if a constraint makes the answer come first
    echoes: Sequence[str] = ()  # the text of each prompt, if the replies are to begin with it

    def new_stream(self) -> ReplyStream:
        """Return a parser for one of the replies."""
        return ReplyStream(
            self.mode.marks,
            self.stop,
            tools=self.tools,
            is_reasoning=self.is_reasoning,
            may_have_marks=self.may_have_marks,
            is_shaped=self.requests[0].constraint is not None,
        )


def model_named(name: str | None, models: Mapping[str, Model]) -> Model:
    """Return the model with this name, or the first one if a request names none."""
    if name is not None and name not in models:
        message = f"There is no model named {name[:200]!r}. This server has {', '.join(models)}."
        raise ApiError(message, "model", 404, "model_not_found")
    return next(iter(models.values())) if name is None else models[name]


def make_order(parameters: ChatParameters | TextParameters, model: Model) -> Order:
    return _chat_order(parameters, model) if isinstance(parameters, ChatParameters) else _text_order(parameters, model)


def _chat_order(parameters: ChatParameters, model: Model) -> Order:
    if not (mode := model.chat):
        raise ApiError(f"{model.name} continues plain text, and does not chat. Use /v1/completions.", "model")
    if parameters.top_logprobs and not parameters.logprobs:
        raise ApiError("top_logprobs needs logprobs to be true.", "top_logprobs")
    chat = read_chat(parameters, mode.prompter.tokenizer, takes_pictures=bool(mode.prompter.pictures.processor))
    if len(pictures_of(chat.turns)) > limits.MOST_PICTURES:
        raise ApiError(f"A request may have at most {limits.MOST_PICTURES} pictures.", "messages")
    with blaming("messages"):
        chat = mode.prompter.pictures.opened(chat)
        prompt = mode.prompter.of_chat(chat)
    shape = _shape(parameters)
    if shape and chat.tools:
        raise ApiError("A reply that is held to a format can't call tools. Set tool_choice to none.", "tools")
    requests = _requests(
        parameters,
        model,
        mode,
        [prompt],
        shape,
        max_tokens=stated_max_tokens(parameters, _default_chat_tokens(parameters, model, len(prompt))),
        alternatives=parameters.top_logprobs if parameters.logprobs else None,
    )
    requests = [replace(request, pictures=pictures_of(chat.turns)) for request in requests]
    chat_format = mode.prompter.chat_format
    probe = chat_format.parse(prompt, chat_format.tokenizer.encode("a", add_special_tokens=False), is_chat=True)
    stop, is_reasoning = Marks(parameters.stop), bool(probe.reasoning)
    may_have_marks = not shape or is_reasoning or any(mark.tokens for mark in mode.constraints.first_marks(prompt))
    return Order(parameters, model, mode, requests, stop, parameters.logprobs, chat.tools, is_reasoning, may_have_marks)


def _text_order(parameters: TextParameters, model: Model) -> Order:
    mode, has_logprobs = model.text, parameters.logprobs is not None
    prompts = [_token_ids(prompt, mode) for prompt in parameters.prompt]
    if parameters.for_training is not None:
        _check_for_training(parameters, model)
    requests = _requests(
        parameters,
        model,
        mode,
        prompts,
        _shape(parameters),
        max_tokens=stated_max_tokens(parameters, TEXT_TOKENS),
        alternatives=parameters.logprobs,
        scores_prompt=parameters.echo and has_logprobs,
    )
    if parameters.for_training is not None:
        requests = [replace(requests[0], seed=parameters.seed or 0)]
    decode = mode.prompter.tokenizer.decode
    echoes = [each if isinstance(each, str) else decode(each) for each in parameters.prompt if parameters.echo]
    return Order(parameters, model, mode, requests, Marks(parameters.stop), has_logprobs, echoes=echoes)


def _check_for_training(parameters: TextParameters, model: Model) -> None:
    if parameters.for_training != model.version:
        message = "The server no longer has the weights that this run sent. Each run needs a server of its own."
        raise ApiError(message, "for_training", 409)
    if parameters.reply_count > 1 or parameters.echo or parameters.logprobs or parameters.seed is None:
        raise ApiError("for_training takes one prompt with a seed, n=1, no echo, and logprobs=0.", "for_training")


def _requests(
    parameters: Parameters,
    model: Model,
    mode: Mode,
    prompts: list[list[int]],
    shape: tuple[ReplyShape, str] | None,
    *,
    max_tokens: int,
    alternatives: int | None,
    scores_prompt: bool = False,
) -> list[TokenRequest]:
    """Return the engine's request for each choice. `alternatives` is None if no log-probabilities are wanted."""
    context, longest = model.context, max(map(len, prompts))
    if context and longest + bool(max_tokens) > context:
        message = f"The prompt has {longest} tokens, and the model's context is {context}. Shorten it."
        raise ApiError(message, "messages" if mode.prompter.is_chat else "prompt", code="context_length_exceeded")
    tokens = sum(min(max_tokens, context or max_tokens) + scores_prompt * len(prompt) for prompt in prompts)
    if alternatives is not None and parameters.n * tokens * (1 + alternatives) > limits.MOST_LOGPROBS:
        message = f"A request may ask for {limits.MOST_LOGPROBS:,} log-probabilities. Lower max_tokens or n."
        raise ApiError(message, "logprobs")
    seed = secrets.randbits(62) if parameters.seed is None else parameters.seed
    with blaming(shape[1] if shape else None):
        return [
            TokenRequest(
                prompt,
                max_tokens=max_tokens,
                temperature=parameters.temperature,
                top_p=parameters.top_p,
                top_k=max(0, parameters.top_k),
                seed=seed_for(seed, index),
                stop_ids={*parameters.stop_token_ids, *(() if parameters.ignore_eos else mode.stop_ids)},
                adapter=model.adapter,
                constraint=mode.constraints.for_reply(shape[0], prompt) if shape else None,
                alternatives=alternatives or 0,
                scores_prompt=scores_prompt,
            )
            for index, prompt in enumerate(each for each in prompts for _ in range(parameters.n))
        ]


def _default_chat_tokens(parameters: ChatParameters, model: Model, prompt_tokens: int) -> int:
    """Return the longest reply to a chat that states no limit: the context, unless that has a cost of its own."""
    most = model.context or UNBOUNDED_CHAT_TOKENS
    if prompt_tokens < model.longest_cached:  # A request that might pass this length can't run in the batch.
        most = int(min(most, model.longest_cached - prompt_tokens))
    if parameters.logprobs:
        most = min(most, limits.MOST_LOGPROBS // (parameters.n * (1 + (parameters.top_logprobs or 0))))
    return most


def stated_max_tokens(parameters: Parameters, default: int) -> int:
    stated = {each for each in (parameters.max_tokens, parameters.max_completion_tokens) if each is not None}
    if len(stated) > 1:
        raise ApiError("max_tokens and max_completion_tokens differ. Give one of them.", "max_tokens")
    return min(stated, default=default)


def _token_ids(prompt: Any, mode: Mode) -> list[int]:
    if isinstance(prompt, str):
        with blaming("prompt"):
            return mode.prompter.of_text(prompt, "prompt")
    size = mode.prompter.vocab_size
    if not isinstance(prompt, list) or not prompt or not all(type(each) is int and 0 <= each < size for each in prompt):
        raise ApiError(f"A prompt must be a text, or a list of token ids from 0 to {size - 1}.", "prompt")
    return prompt


def read_chat(parameters: ChatParameters, tokenizer: Any, takes_pictures: bool = False) -> Chat:
    """Read the messages and tools as those of training data are read."""
    for message in parameters.messages:
        _check_parts(message.get("content"), takes_pictures)
    for tool in parameters.tools:
        _check_tool(tool)
    try:
        check_template_args(tokenizer, parameters.chat_template_kwargs)
    except InputError as error:
        problem = str(error).replace("tokenizer.template_args", "chat_template_kwargs")
        raise ApiError(problem, "chat_template_kwargs") from None
    with blaming("messages"):
        turns = read_turns(parameters.messages, "messages", Unread(_refuse_field))
    with blaming("tools"):
        tools = read_tools(parameters.tools, "tools") if parameters.tool_choice == "auto" else []
    return Chat("messages", [replace(turn, is_context=True) for turn in turns], tools, parameters.chat_template_kwargs)


def _check_parts(content: Any, takes_pictures: bool) -> None:
    """Raise ApiError if a message's content has a part that the model can't be given as it asks."""
    kinds = (*TEXT_PARTS, *PICTURE_PARTS) if takes_pictures else TEXT_PARTS
    known = "text and pictures are" if takes_pictures else "text is"
    for part in content if isinstance(content, list) else [content]:
        if not isinstance(part, dict):
            continue
        if (kind := part.get("type")) not in kinds:
            raise ApiError(f"messages: a part has the type {kind!r:.40}, and only {known} supported.", "messages")
        if isinstance(url := part.get("image_url"), dict) and url.get("detail") not in (None, "auto"):
            raise ApiError("messages: detail must be auto, as data.max_pixels sets a picture's size.", "messages")


def _check_tool(tool: dict[str, Any]) -> None:
    function = tool.get("function")
    if tool.get("type") != "function" or not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ApiError('Each of tools must be {"type": "function", "function": {"name": ...}}.', "tools")
    if function.get("strict"):
        raise ApiError("tools: strict is not supported, as calls are not held to their schema.", "tools")


def _refuse_field(objection: Objection) -> None:
    raise InputError(f"messages: a message has {objection.field}, which is not supported. Leave it out.")


def _shape(parameters: Parameters) -> tuple[ReplyShape, str] | None:
    """Return the shape to which replies are held, if there is one, with the name of the parameter that gives it."""
    form, outputs = parameters.response_format, parameters.structured_outputs
    if (form.type == "json_schema") != (form.json_schema is not None):
        raise ApiError("response_format needs json_schema if that is its type, and not otherwise.", "response_format")
    asked: list[Any] = [outputs.definition, outputs.choice] if outputs else []
    if form.type != "text":
        asked.append(form.json_schema.definition if form.json_schema else {"type": "object"})
    if not asked:
        return None
    name = "structured_outputs" if outputs else "response_format"
    if len(asked := [each for each in asked if each is not None]) != 1:
        raise ApiError("Give one of response_format, structured_outputs.json and structured_outputs.choice.", name)
    if len(json.dumps(asked[0], ensure_ascii=False)) > limits.MOST_SCHEMA_CHARACTERS:
        raise ApiError(f"{name} may have at most {limits.MOST_SCHEMA_CHARACTERS:,} characters.", name)
    if parameters.ignore_eos:
        raise ApiError(f"ignore_eos can't be used with {name}, whose replies must end.", "ignore_eos")
    if parameters.stop or parameters.stop_token_ids:
        raise ApiError(f"stop could end a reply before it fits {name}. Leave it out.", "stop")
    with blaming(name):
        is_schema = isinstance(asked[0], dict)
        return (ReplyShape.of_schema(asked[0], name) if is_schema else ReplyShape.of_choices(asked[0], name)), name


@contextmanager
def blaming(parameter: str | None) -> Iterator[None]:
    """Turn an InputError into the refusal of a parameter."""
    try:
        yield
    except InputError as error:
        raise ApiError(str(error), parameter) from None
