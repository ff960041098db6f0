"""A source compiled for a run that learns from its own replies: each row's prompt, and all that a reward may read."""

import logging
import os
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

from treadle.data.encoding import content_key
from treadle.data.extras import Extras, writing_extras
from treadle.data.prompts import Prompt, Prompter
from treadle.data.sources import Located
from treadle.data.store import FORMAT_VERSION, StoreWriter, TokenStore
from treadle.errors import InputError
from treadle.files import build_once, digest
from treadle.types import Row

log = logging.getLogger(__name__)

PROMPTS, PLAIN_PROMPTS = "prompts", "plain prompts"  # the shapes: through the chat template, and not


def open_prompts(source: Located, prompter: Prompter, encoding_key: str, cache: Path) -> tuple[TokenStore, Extras]:
    contents = content_key(source, cache)
    # Each row's place is stored for messages, from the folder that the files share, which may move.
    root = os.path.commonpath([Path(file).parent for file in source.files]) + os.sep
    names = [str(file).removeprefix(root) for file in source.files]
    key = digest(FORMAT_VERSION, PROMPTS, encoding_key, prompter.is_chat, prompter.ignored, contents, names)
    folder = build_once(cache / "stores" / key, partial(_compile, source, root, prompter, cache))
    return TokenStore.open(folder), Extras(folder, digest(contents))


def prompt_of(row: Row) -> Prompt:
    return Prompt(**{**row.extras[0], "ids": row.input_ids.tolist()})


def _compile(source: Located, root: str, prompter: Prompter, cache: Path, folder: Path) -> None:
    log.info("Tokenising %s", source)
    reader, shape = replace(prompter, unread=set()), PLAIN_PROMPTS
    with StoreWriter(folder) as writer, writing_extras(folder) as add:
        writer.start(prompter.vocab_size)
        for prompt in reader.read(source, cache):
            writer.append_prompt(prompt.ids, prompt.place, is_usable=bool(prompt.text.strip()))
            add(asdict(replace(prompt, place=prompt.place.removeprefix(root), ids=[])))
            shape = PROMPTS if prompt.is_templated else shape
        if not writer.length:
            raise InputError(f"{source} is empty. Point to a file with prompts in it.")
        writer.finish(shape, unused_fields=sorted(reader.unread))
