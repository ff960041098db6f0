"""The token store of a run that samples its own replies, as RL does: each prompt, and all that a reward may read."""

import logging
import os
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

from treadle.data.sources.locating import Located
from treadle.data.store.encoding import Encoder, content_key
from treadle.data.store.extras import Extras, writing_extras
from treadle.data.store.prompt_digests import WHOLE_ROW
from treadle.data.store.prompts import Prompt, Prompter
from treadle.data.store.token_store import StoreWriter, TokenStore, built_store
from treadle.errors import InputError
from treadle.files import digest, seed_for
from treadle.types import Row

log = logging.getLogger(__name__)

EXTRAS_VERSION = 2  # Version 2 added the whole prompt as the fields of a row.
PROMPT_SHAPES = PROMPTS, PLAIN_PROMPTS = "prompts", "plain prompts"  # store shapes with and without a chat template


def open_prompts(source: Located, prompter: Prompter, encoder: Encoder) -> tuple[TokenStore, Extras]:
    """Return a source's store of prompts and their other fields, building both in the cache if need be."""
    contents = content_key(source, encoder.cache)
    # Each row's place is stored for messages, relative to the files' common folder, since that folder may move.
    root = os.path.commonpath([Path(file).parent for file in source.files]) + os.sep
    names = [str(file).removeprefix(root) for file in source.files]
    version, settings = prompter.chat_format.version, prompter.chat_format.settings
    # The special tokens stay in the text of references. A run that began on an earlier version keeps its store.
    newer: list = [settings.special_tokens, EXTRAS_VERSION] if version > 2 else []
    newer += ["episodes", prompter.environment_reads] if prompter.of_episodes else []
    newer += [encoder.content_key(source)] if encoder.pictures.key or source.picture_column else []
    key = digest(version, PROMPTS, encoder.key, prompter.is_chat, prompter.ignored, contents, names, *newer)
    build = partial(_compile, source, root, prompter, encoder.cache)
    folder = built_store(encoder.cache / "stores" / key, build, source.files)
    return TokenStore.open(folder), Extras(folder, digest(contents))


def prompt_of(row: Row) -> Prompt:
    """Rebuild the `Prompt` that a row from a store of prompts holds."""
    return Prompt(
        **{**row.extras[0], "ids": row.input_ids.tolist(), "pictures": row.pictures[0] if row.pictures else ()}
    )


def _compile(source: Located, root: str, prompter: Prompter, cache: Path, folder: Path) -> None:
    log.info("Tokenising %s", source)
    reader, shape, longest = replace(prompter, unread=set()), PLAIN_PROMPTS, 0
    with StoreWriter(folder, prompter.chat_format.version) as writer, writing_extras(folder) as add:
        writer.start(prompter.vocab_size)
        for prompt in reader.read(source, cache):
            writer.append_prompt(prompt.ids, prompt.place, is_usable=bool(prompt.text.strip()))
            writer.append_digests(_digests(prompt))
            writer.append_pictures(prompt.pictures, prompt.ids, prompter.pictures.processor)
            add(asdict(replace(prompt, place=prompt.place.removeprefix(root), ids=[], digests=(), pictures=())))
            longest = max(longest, prompt.reference_tokens)
            shape = PROMPTS if prompt.is_templated else shape
        if not writer.length:
            raise InputError(f"{source} is empty. Point to a file with prompts in it.")
        writer.finish(shape, unused_fields=sorted(reader.unread), longest_reference=longest)


def _digests(prompt: Prompt) -> tuple[int, ...]:
    """Return the prompt's digests, with the row's other columns hashed into that of the whole row.

    Rewards read those columns, so they too tell rows with the same prompt apart.
    """
    return (*prompt.digests[:WHOLE_ROW], seed_for(prompt.digests[WHOLE_ROW], prompt.fields) << 4)
