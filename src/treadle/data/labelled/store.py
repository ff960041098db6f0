"""The token store of a labelled source, which keeps each row's label beside its tokens."""

import hashlib
import json
import logging
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

from treadle.data.formats.shapes import Chat
from treadle.data.formats.turns import Turn
from treadle.data.labelled.reading import Labelled, LabelledItems
from treadle.data.sources.locating import Located
from treadle.data.store import prompt_digests
from treadle.data.store.encoding import Encoder, Tokenised
from treadle.data.store.extras import Extras, writing_extras
from treadle.data.store.token_store import StoreWriter, TokenStore, built_store
from treadle.errors import InputError
from treadle.files import digest

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
ROWS_AT_ONCE = 256
LABELS_DIGEST = "labels.sha256"  # a digest of the labels alone, which stays the same if a file is renamed


def open_labelled(source: Located, encoder: Encoder) -> tuple[TokenStore, Extras]:
    """Return a source's token store, and each row's `label` and `place`. They are built if the cache lacks them."""
    settings = encoder.key, encoder.chat_format.version, sorted(encoder.data.ignore_fields)
    key = digest(FORMAT_VERSION, settings, encoder.content_key(source), [file.name for file in source.files])
    folder = built_store(encoder.cache / "labelled" / key, partial(_compile, source, encoder), source.files)
    return TokenStore.open(folder), Extras(folder, (folder / LABELS_DIGEST).read_text("ascii"))


def _compile(source: Located, encoder: Encoder, folder: Path) -> None:
    log.info("Tokenising %s", source)
    reader, labels = encoder.pictures, hashlib.sha256()
    items = LabelledItems(source, ignored=encoder.data.ignore_fields, takes_pictures=bool(reader.processor))
    with StoreWriter(folder, encoder.chat_format.version) as writer, writing_extras(folder) as add:
        writer.start(len(encoder.chat_format.tokenizer))
        for (item, cell, _), (ids, pictures) in _tokenised(items.labelled(), encoder):
            turns = reader.opened(item).turns if isinstance(item, Chat) else [Turn("user", item.text)]
            writer.append_example(ids, np.zeros(len(ids), bool), item.place)
            writer.append_digests(prompt_digests.of_chat(turns))
            writer.append_pictures(pictures, ids, reader.processor)
            add({"label": cell, "place": item.place.rpartition("/")[2]})
            labels.update(json.dumps(cell).encode())
        if not writer.length:
            raise InputError(f"Every text of {source} is empty. Point to a file with text in it.")
        writer.finish(items.shape, unused_fields=sorted(items.unread.names))
    (folder / LABELS_DIGEST).write_text(labels.hexdigest(), "ascii")


def _tokenised(rows: Iterator[Labelled], encoder: Encoder) -> Iterator[tuple[Labelled, Tokenised]]:
    while some := list(islice(rows, ROWS_AT_ONCE)):
        yield from zip(some, encoder.ids_of([row.item for row in some]), strict=True)
