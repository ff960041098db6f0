"""The models of one server: finding and checking them, and then loading them into one engine."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from treadle import hardware
from treadle.data.chat.reply_stream import ReplyMarks
from treadle.data.store.encoding import cache_of
from treadle.data.store.prompts import Prompter
from treadle.errors import InputError, TreadleError
from treadle.inference.constraints import Constraints
from treadle.inference.engine import Engine
from treadle.inference.engine.requests import TokenRequest
from treadle.inference.generation import Generator
from treadle.inference.saved import RUNNING_KEYS, Location, Saved, command_settings
from treadle.inference.served import Served
from treadle.inference.serving.spelling import Spelling
from treadle.recipe.parsing import Overrides

SPARE_BYTES = 1 << 30  # of KV cache for finished chats, so that their next turns are cheap
SPARE_SHARE = 0.25  # the most of the free memory that those may take


@dataclass(frozen=True)
class Mode:
    """How a model is prompted and read, either in a chat or when it continues plain text."""

    prompter: Prompter
    stop_ids: frozenset[int]
    marks: ReplyMarks
    constraints: Constraints


@dataclass(frozen=True)
class Model:
    """A model as clients see it."""

    name: str
    adapter: str | None  # its name in the engine
    context: int | None
    longest_cached: float  # the length past which a sequence goes through `generate`, alone
    spelling: Spelling
    text: Mode
    chat: Mode | None  # None if the model only continues text
    version: str | None = None  # names the weights that a run has sent, if any


def find_models(
    model: Location,
    overrides: Overrides | None,
    adapters: Sequence[str] | Mapping[str, Location],
    name: str | None,
    raw: bool,
) -> dict[str, Generator]:
    """Open a model and then its adapters, by name, and check that they can share a base. No weights are loaded."""
    places: dict[str, Location] = {}
    named = adapters.items() if isinstance(adapters, Mapping) else map(_name_and_path, adapters)
    for key, path in [(str(model) if name is None else name, model), *named]:
        if not key or key in places:
            raise InputError(f"Each model needs a name of its own, and {key!r} is empty or taken. Choose another.")
        places[key] = path
    settings = command_settings(overrides, "serve", *RUNNING_KEYS, "train.micro_batch", "eval.micro_batch")
    found = {key: Generator(Saved.find(path, settings), settings, raw) for key, path in places.items()}
    first, *others = (each.saved for each in found.values())
    for adapter in others:
        first.require_same_base(adapter, cache_of(settings.data))
    if (settings.data.system or settings.tokenizer.template_args) and not any(each.is_chat for each in found.values()):
        raise InputError("A system prompt or the template's arguments need a model that chats, and no --raw.")
    for each in found.values():
        each.encode("Hello", fits=False)  # This refuses a broken chat template.
    return found


def load_models(found: Mapping[str, Generator], will_change: bool = False) -> tuple[Engine, dict[str, Model]]:
    """Load the weights once, and return a warmed-up engine with the models that it runs.

    `will_change` keeps an adapter apart from its base, so that it can be overwritten in place.
    """
    (first_name, first), *others = found.items()
    device, saved = first.device, first.saved
    if others:
        loaded = saved.load_with([each.saved for _, each in others], device, first.dtype, first.in_int8)
    else:
        loaded = [saved.load(device, first.dtype, first.in_int8, keeps_adapter=will_change)]
    served = {name: found[name].served_from(model) for name, model in zip(found, loaded, strict=True)}
    spare = min(SPARE_BYTES, int(SPARE_SHARE * hardware.available_memory(device)))
    engine = first.engine_from(served[first_name], {name: served[name] for name, _ in others}, spare)
    models = {
        name: Model(
            name,
            None if each is first else name,
            each.context,
            engine.longest_cached,
            Spelling(each.saved.tokenizer),
            _mode(each, served[name], is_chat=False),
            _mode(each, served[name], is_chat=True) if each.is_chat else None,
        )
        for name, each in found.items()
    }
    _warm_up(engine, models)
    return engine, models


def _name_and_path(argument: str) -> tuple[str, Location]:
    name, _, path = argument.partition("=")
    if not name or not path:
        raise InputError(f"--adapter takes NAME=PATH, such as support=runs/support, and not {argument!r}.")
    return name, path


def _mode(generator: Generator, served: Served, is_chat: bool) -> Mode:
    chat_format = generator.saved.chat_format
    stop_ids = frozenset(chat_format.stop_ids(served.wrapped.model, is_chat))
    marks = ReplyMarks(chat_format.reader(is_chat), chat_format.tokenizer.get_added_vocab(), is_chat)
    pictures = replace(generator.prompter.pictures, only_embedded=True)
    prompter = replace(generator.prompter, is_chat=is_chat, pictures=pictures)
    return Mode(prompter, stop_ids, marks, Constraints(chat_format, is_chat, stop_ids))


def _warm_up(engine: Engine, models: Mapping[str, Model]) -> None:
    """Generate a little from each model, so that no client waits for kernels to be built or checked."""
    for model in models.values():
        prompt = model.text.prompter.of_text("Hello", "The warm-up")
        engine.submit(TokenRequest(prompt, max_tokens=3, temperature=1.0, adapter=model.adapter))
    while not engine.is_idle:
        if errors := [delta.error for delta in engine.step() if delta.error]:
            raise TreadleError(errors[0])
