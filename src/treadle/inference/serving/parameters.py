"""Reading a request's body into checked parameters. Whatever the server would not honour is refused by name."""

import json
from typing import Annotated, Any, Literal, NoReturn

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from treadle.inference.engine.requests import HOTTEST
from treadle.inference.serving import limits
from treadle.inference.serving.limits import ApiError

# Clients often send these parameters with the value that asks for nothing, which is the only one that is accepted.
NEUTRAL: dict[str, Any] = {
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "repetition_penalty": 1,
    "min_p": 0,
    "min_tokens": 0,
    "logit_bias": {},
    "best_of": 1,
    "suffix": "",
    "store": False,
    "metadata": {},
    "modalities": ["text"],
    "service_tier": "auto",
    "parallel_tool_calls": True,
}
LABELS = ("user", "safety_identifier", "prompt_cache_key")  # These say who is asking, and change no reply.

Count = Annotated[int, Field(ge=0, lt=1 << 31)]
Alternatives = Annotated[int, Field(ge=0, le=limits.MOST_ALTERNATIVES)]
StopStrings = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=limits.MOST_STOP_CHARACTERS)]],
    Field(max_length=limits.MOST_STOP_STRINGS),
    BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop),
]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False, frozen=True)


class StreamOptions(_Strict):
    include_usage: bool | None = None
    include_obfuscation: Literal[False] | None = None


class NamedSchema(_Strict):
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # A reply is always held to its schema.
    definition: dict[str, Any] = Field(alias="schema")


class ResponseFormat(_Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class StructuredOutputs(_Strict):
    definition: dict[str, Any] | None = Field(None, alias="json")
    choice: list[str] | None = None


class Parameters(_Strict):
    """The parameters that chat and text completions have in common."""

    model: str | None = None
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    temperature: float = Field(1.0, ge=0, le=HOTTEST)
    top_p: float = Field(1.0, gt=0, le=1)
    top_k: int = Field(0, ge=-1, lt=1 << 31)
    seed: int | None = None
    n: int = Field(1, ge=1, le=limits.MOST_SAMPLES)
    stop: StopStrings = []
    ignore_eos: bool = False
    stop_token_ids: list[Count] = Field([], max_length=limits.MOST_STOP_STRINGS)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat = ResponseFormat(type="text")
    structured_outputs: StructuredOutputs | None = None
    return_token_ids: bool = False

    @property
    def reply_count(self) -> int:
        return self.n


class ChatParameters(Parameters):
    messages: list[dict[str, Any]] = Field(min_length=1, max_length=limits.MOST_MESSAGES)
    tools: list[dict[str, Any]] = Field([], max_length=limits.MOST_TOOLS)
    tool_choice: Literal["auto", "none"] = "auto"
    chat_template_kwargs: dict[str, Any] = {}
    logprobs: bool = False
    top_logprobs: Alternatives = 0


def _as_prompts(prompt: Any) -> Any:
    """Return a text, a list of token ids, or a list of either as a list of prompts."""
    is_single = not isinstance(prompt, list) or (prompt and isinstance(prompt[0], int))
    return [prompt] if is_single else prompt


class TextParameters(Parameters):
    prompt: Annotated[list[Any], Field(min_length=1, max_length=limits.MOST_REPLIES), BeforeValidator(_as_prompts)]
    echo: bool = False
    logprobs: Alternatives | None = None
    # The version of a run's weights. The seed is then used as it is, and `logprobs` are those of the draws.
    for_training: str | None = None

    @property
    def reply_count(self) -> int:
        return self.n * len(self.prompt)


def read_parameters(body: bytes, is_chat: bool) -> ChatParameters | TextParameters:
    """Parse and check the body of a request for a chat completion, or for a text completion."""
    fields = {name: value for name, value in json_object(body).items() if value is not None and name not in LABELS}
    for name, neutral in NEUTRAL.items():
        if fields.pop(name, neutral) != neutral:
            raise ApiError(f"{name} is not supported. Leave it out, or set it to {json.dumps(neutral)}.", name)
    try:
        parameters = ChatParameters.model_validate(fields) if is_chat else TextParameters.model_validate(fields)
    except ValidationError as error:
        fault = error.errors(include_input=False, include_url=False)[0]
        name = ".".join(map(str, fault["loc"]))[:200]
        is_unknown = fault["type"] == "extra_forbidden"
        message = f"{name} is not supported. Leave it out." if is_unknown else f"{name}: {fault['msg']}."
        raise ApiError(message, name) from None
    if parameters.reply_count > limits.MOST_REPLIES:
        raise ApiError(f"A request's prompts times n may be at most {limits.MOST_REPLIES}. Send several.", "n")
    return parameters


def json_object(body: bytes) -> dict[str, Any]:
    too_deep = ApiError(f"The body's JSON is nested more than {limits.MOST_NESTING} deep.")
    try:
        value = json.loads(body, parse_constant=_refuse_constant)
    except ValueError as error:
        raise ApiError(f"The body is not JSON: {error}") from None
    except RecursionError:
        raise too_deep from None
    if not isinstance(value, dict):
        raise ApiError("The body must be a JSON object.")
    level: list[Any] = [value]
    for _ in range(limits.MOST_NESTING):
        inside = (each for outer in level for each in (outer.values() if isinstance(outer, dict) else outer))
        if not (level := [each for each in inside if isinstance(each, dict | list)]):
            return value
    raise too_deep


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"it has {name}.")
