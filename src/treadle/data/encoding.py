"""Compiling a source to its token store, once."""

import datetime
import logging
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from tokenizers import Tokenizer

from treadle.data.chat import DEFAULT_TEMPLATE, ChatRenderer
from treadle.data.passages import Passage, passages, split_passages
from treadle.data.readers import container_of, records
from treadle.data.shapes import Chat, Document, interpret
from treadle.data.sources import Located
from treadle.data.splits import Shares
from treadle.data.store import FORMAT_VERSION, StoreWriter, TokenStore
from treadle.errors import InputError
from treadle.files import build_once, content_hash, digest

log = logging.getLogger(__name__)

T = TypeVar("T")
GROUP_CHARS = 1 << 20  # tokenised at once, on all cores


def content_key(source: Located, cache: Path) -> list:
    try:
        return [(container_of(file), content_hash(file, cache)) for file in source.files]
    except OSError as error:
        raise InputError(f"Can't read {error.filename}: {error.strerror}.") from None


def items_of(source: Located) -> Iterator[Document | Chat]:
    """The rows of a source that is not plain text. They are all documents or all examples."""
    first = None
    for item in map(interpret, chain.from_iterable(map(records, source.files))):
        first = first or item
        if isinstance(item, Document) != isinstance(first, Document):
            raise InputError(f"{item.place}: a {item.shape} row among {first.shape} rows. Make it another source.")
        yield item
    if first is None:
        raise InputError(f"{source} is empty. Point to a file with rows in it.")


class Encoder:
    def __init__(self, tokenizer: Any, loss_on: str, cache: Path, date: datetime.date | None) -> None:
        self._date = date or (datetime.date.today() if "strftime_now" in str(tokenizer.chat_template) else None)
        self._tokenizer, self._loss_on, self._cache = tokenizer, loss_on, cache
        serialized = tokenizer.backend_tokenizer.to_str()
        self._key = digest(
            serialized, tokenizer.special_tokens_map, tokenizer.chat_template or DEFAULT_TEMPLATE, loss_on, self._date
        )
        # A copy that adds nothing by itself, so that a template's BOS is never doubled and nothing is cut unseen.
        self._backend = Tokenizer.from_str(serialized)
        self._backend.no_truncation()
        self._backend.no_padding()
        self._start = [tokenizer.bos_token_id] if self._backend.encode("a").ids[0] == tokenizer.bos_token_id else []
        self._end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        self._backend.post_processor = None

    def store(self, source: Located, shares: Shares) -> TokenStore:
        key = digest(FORMAT_VERSION, self._key, content_key(source, self._cache), source.is_plain_text and shares)
        folder = self._cache / "stores" / key
        return TokenStore.open(build_once(folder, lambda draft: self._compile(source, shares, draft)))

    @cached_property
    def chats(self) -> ChatRenderer:
        """Using this gives a tokenizer with no template the default one."""
        if not self._tokenizer.chat_template:
            log.info("The tokenizer has no chat template: using plain `User:` and `Assistant:` turns.")
            self._tokenizer.chat_template = DEFAULT_TEMPLATE
        return ChatRenderer(self._tokenizer, self._date)

    def _compile(self, source: Located, shares: Shares, folder: Path) -> None:
        log.info("Tokenising %s", source)
        with StoreWriter(folder, max(self._backend.get_vocab().values()) + 1) as writer:
            if source.is_plain_text:
                return writer.finish("text", self._write_stream(split_passages(source, shares), writer))
            items: Any = items_of(source)
            first = next(items)
            items = chain([first], items)
            if isinstance(first, Document):
                self._write_stream((part for item in items for part in passages([item.text], item.place)), writer)
            else:
                self._write_chats(items, writer)
            if not writer.length:
                raise InputError(f"Every row of {source} is empty. Point to a file with text in it.")
            writer.finish(first.shape)

    def _write_stream(self, stream: Iterable[Passage], writer: StoreWriter) -> list[int]:
        """Returns the token offsets between which the three splits lie."""
        split_offsets = [0, 0, 0, 0]
        for group in _groups(stream, lambda passage: len(passage.text)):
            # Encoding with the text before keeps tokenizers from adding their start-of-text space at every cut.
            encodings = self._backend.encode_batch_fast([passage.context + passage.text for passage in group])
            for passage, encoding in zip(group, encodings, strict=True):
                ids = encoding.ids
                if not passage.context:
                    ids = self._start + ids
                elif ids[: len(before := self._backend.encode(passage.context).ids)] == before:
                    del ids[: len(before)]
                else:  # the cut fell inside a token
                    ids = self._backend.encode(passage.text).ids
                writer.append(ids + self._end if passage.ends_document else ids, passage.place, passage.ends_document)
                split_offsets[passage.split + 1 :] = [writer.length] * (3 - passage.split)
        return split_offsets

    def _write_chats(self, chats: Iterable[Chat], writer: StoreWriter) -> None:
        rendered = ((chat.place, *self.chats.render(chat, self._loss_on != "all")) for chat in chats)
        for group in _groups(rendered, lambda entry: len(entry[1])):
            encodings = self._backend.encode_batch([text for _, text, _ in group])
            for (place, _, spans), encoding in zip(group, encodings, strict=True):
                starts, stops = np.array(encoding.offsets, np.int64).reshape(-1, 2).T
                is_target = np.full(len(encoding), self._loss_on == "all")
                for start, stop in spans:
                    is_target[stops.searchsorted(start, "right") : starts.searchsorted(stop)] = True
                writer.append_example(encoding.ids, is_target, place)


def _groups(items: Iterable[T], size_of: Callable[[T], int]) -> Iterator[list[T]]:
    group: list[T] = []
    size = 0
    for item in items:
        group.append(item)
        size += size_of(item) + 100  # an encoding's own cost, which matters for very short rows
        if size >= GROUP_CHARS:
            yield group
            group, size = [], 0
    if group:
        yield group
