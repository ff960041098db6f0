"""Tokenising a source into its token store, which is built once and then kept in the cache."""

import datetime
import logging
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import tokenizers

from treadle.data.chat.chat_format import ChatFormat
from treadle.data.chat.picture_tokens import pictures_of
from treadle.data.chat.prompt_ends import PromptEnds
from treadle.data.chat.template import DEFAULT_TEMPLATE
from treadle.data.chat.turn_spans import Rendered
from treadle.data.formats.preferences import Preferences
from treadle.data.formats.shapes import Chat, Document, Items, Tokens
from treadle.data.formats.turns import Turn
from treadle.data.formats.unread import Objection, Unread
from treadle.data.pictures.reader import PictureReader
from treadle.data.sources.fields import as_text, field_name
from treadle.data.sources.locating import Located
from treadle.data.sources.passages import Passage, passages
from treadle.data.sources.readers import suffix_of
from treadle.data.sources.splits import Shares
from treadle.data.store import prompt_digests
from treadle.data.store.megatron import read_megatron
from treadle.data.store.sections import (
    ITEM_CHARS,
    is_large,
    joined_facts,
    read_rows,
    read_text,
    sections_of,
    shard_bounds,
    size_of,
)
from treadle.data.store.shards import Shards
from treadle.data.store.token_store import StoreWriter, TokenStore, built_store, is_intact
from treadle.errors import InputError
from treadle.files import cache_folder, content_hash, digest
from treadle.pictures.decoding import Picture
from treadle.recipe.schema import Data

log = logging.getLogger(__name__)

T = TypeVar("T")
MANY_FILES = 1000
MAX_CHAT_BYTES = 6 << 20  # over a million tokens. A chat is tokenised whole, at up to 400 bytes of memory a token
GROUP_CHARS = 2 << 20  # how many characters are tokenised at once, on all cores


def cache_of(data: Data) -> Path:
    return cache_folder(data.cache)


def content_key(source: Located, cache: Path) -> list:
    """Return the part of a cache key that stands for a source: its `columns`, files' types and hashes, and `rows`."""
    try:
        files = [(suffix_of(file), content_hash(file, cache)) for file in source.files]
        return [source.columns, *files, *filter(None, [source.rows])]
    except OSError as error:
        raise InputError(f"Can't read {error.filename}: {error.strerror}.") from None


class Tokenised(NamedTuple):
    """The token ids of a text or a chat, with the pictures for which its image tokens stand."""

    ids: list[int]
    pictures: tuple[Picture, ...] = ()


class Encoder:
    """A builder of token stores, for one tokenizer, chat format and set of data settings."""

    def __init__(self, chat_format: ChatFormat, data: Data, fatal_checks: Collection[str] = ()) -> None:
        """Prepare the tokenizer. `fatal_checks` are the levels of `Objection` at which a source is refused."""
        tokenizer, settings = chat_format.tokenizer, chat_format.settings
        self.chat_format, self.data, self._version = chat_format, data, chat_format.version
        self._fatal_checks, self._ignored = fatal_checks, set(map(field_name, data.ignore_fields))
        self._tokenizer, self._loss_on_all, self.cache = tokenizer, data.loss_on == "all", cache_of(data)
        date = settings.date or (datetime.date.today() if "strftime_now" in str(tokenizer.chat_template) else None)
        serialized, template = tokenizer.backend_tokenizer.to_str(), tokenizer.chat_template or DEFAULT_TEMPLATE
        self._key = digest(serialized, tokenizer.special_tokens_map)
        self._chat_key = digest(template, data.loss_on, date, *filter(None, [settings.system, settings.template_args]))
        self.end_of_document: int | None = tokenizer.get_added_vocab().get("<EOD>", tokenizer.eos_token_id)
        # This copy adds no special tokens and never truncates, so a template's BOS is not doubled and no text is lost.
        self._backend = tokenizers.Tokenizer.from_str(serialized)
        self._backend.no_truncation()
        self._backend.no_padding()
        self._start = [tokenizer.bos_token_id] if self._backend.encode("a").ids[:1] == [tokenizer.bos_token_id] else []
        self._backend.post_processor = None
        self.pictures = PictureReader(chat_format.processor, data, keeps_embedded=True)
        self._id_limit = max(self._backend.get_vocab().values()) + 1

    @property
    def key(self) -> str:
        """A digest of everything that decides how a chat is tokenised."""
        return digest(self._key, self._chat_key)

    def content_key(self, source: Located) -> list:
        """Return the part of a cache key that stands for a source, with all that decides what pictures it has."""
        key = content_key(source, self.cache)
        if self.pictures.key and source.container != "text":  # The same relative path may name another picture.
            places = [str(Path(self.data.image_root or file.parent, file.name).absolute()) for file in source.files]
            key += [self.pictures.key, places]
        return key + [source.picture_column] * bool(source.picture_column)

    def store(self, source: Located, shares: Shares, of_preferences: bool = False) -> TokenStore:
        """Return a source's token store, building it if the cache lacks it. `shares` divide plain text files."""
        if len(source.files) >= MANY_FILES:
            log.info("Checking the %s files of %s", f"{len(source.files):,}", source.name)
        store = self.unchecked_store(source, shares, of_preferences)
        for objection in (Objection(*fields) for fields in store.objections):
            self._refuse_if_fatal(objection)
            if objection.level == "text" and self._fatal_checks and objection.field not in self._ignored:
                log.warning("%s: %s", objection.place, objection.message)
        return store

    def unchecked_store(self, source: Located, shares: Shares, of_preferences: bool = False) -> TokenStore:
        """Return the same store as `store` does, but say nothing of the objections that it has recorded."""
        if of_preferences and source.container in ("text", "megatron"):
            raise InputError(f"{source} holds no preferences. Give rows with chosen and rejected, or with a label.")
        if source.container == "megatron":
            return read_megatron(source.files[0], source.files[1], self.cache)
        folder = self._folder_of(source, shares, of_preferences)
        may_have_pictures = self.pictures.processor and source.container != "text"
        if of_preferences or may_have_pictures or not is_large(source):
            return self._built(folder, source, partial(self._compile, source, shares, of_preferences))
        return self._built_in_shards(folder, source, shares)

    def ids_of(self, items: Sequence[Chat | Document]) -> list[Tokenised]:
        """Return the token ids and pictures that a score head reads: a chat's as in a store, and a text's as the
        tokenizer alone gives them. An empty text has none."""
        chats = self._tokenised(item for item in items if isinstance(item, Chat))
        texts = [item for item in items if isinstance(item, Document) and item.text]
        for text in texts:
            _within_limit(Chat(text.place, [Turn("user", text.text)], []))
        plain = iter(self._tokenizer([each.text for each in texts], verbose=False)["input_ids"] if texts else ())
        of_chats = (Tokenised(ids, pictures_of(chat.turns)) for chat, _, ids, _ in chats)
        return [
            next(of_chats) if isinstance(item, Chat) else Tokenised(next(plain) if item.text else []) for item in items
        ]

    def _refuse_if_fatal(self, objection: Objection) -> None:
        if objection.level in self._fatal_checks and objection.field not in self._ignored:
            raise objection.refusal()

    def _folder_of(self, source: Located, shares: Shares, of_preferences: bool) -> Path:
        """Return the folder of a source's store, whose name is a digest of all that decides its contents."""
        options: Any = shares if source.container == "text" else self._chat_key
        options = [options, "preferences"] if of_preferences else options
        options = [options, sorted(self._ignored)] if self._ignored and self._version > 2 else options
        return self.cache / "stores" / digest(self._version, self._key, self.content_key(source), options)

    def _built(self, folder: Path, source: Located, build: Callable[[Path], None]) -> TokenStore:
        """Open the store in `folder`, after calling `build` if it is missing or damaged."""
        is_sound = partial(is_intact, checksum=partial(content_hash, cache=self.cache))
        return TokenStore.open(built_store(folder, build, source.files, is_sound))

    def _compile(self, source: Located, shares: Shares, of_preferences: bool, folder: Path) -> None:
        """Tokenise a whole source at once."""
        log.info("Tokenising %s", source)
        with StoreWriter(folder, self._version) as writer:
            items = None if source.container == "text" else self._items(source, of_preferences)
            reading = read_rows(items) if items else read_text(source, shares)
            counts = self._write(reading.items, writer, of_preferences)
            if isinstance(items, Preferences):
                writer.write_labels(items.labels)
            _finish(writer, source, reading.facts() | counts)

    def _built_in_shards(self, folder: Path, source: Located, shares: Shares) -> TokenStore:
        """Open the store in `folder`. If it is missing, all processes write its shards, and then one joins them."""
        shards = Shards(
            folder=self.cache / "shards" / digest(folder.name, shard_bounds()),
            files=source.files,
            find_sections=partial(sections_of, source, shares, partial(self._items, source, of_preferences=False)),
            size_of=size_of,
            write=self._write,
            version=self._version,
        )
        if not folder.exists():
            log.info("Tokenising %s, in shards", source)
            with shards.in_use():
                shards.fill(is_built=folder.exists)
        store = self._built(folder, source, partial(self._join, source, shards))
        shards.remove()  # also any that a kill left behind once the store was built
        return store

    def _join(self, source: Located, shards: Shards, folder: Path) -> None:
        with shards.in_use(), StoreWriter(folder, self._version) as writer:
            _finish(writer, source, joined_facts(*shards.join(writer)))

    def _items(self, source: Located, of_preferences: bool) -> Items:
        unread, takes_pictures = Unread(self._refuse_if_fatal), bool(self.pictures.processor)
        kind = Preferences if of_preferences else Items
        return kind(source, unread, self._version, ignored=self._ignored, takes_pictures=takes_pictures)

    def _write(self, items: Iterator[Any], writer: StoreWriter, of_preferences: bool = False) -> dict[str, Any]:
        """Tokenise and write passages or rows of one kind, and return the fields of `TokenStore` that count them."""
        first = next(items)
        items = chain([first], items)
        writer.start(1 << 31 if isinstance(first, Tokens) else self._id_limit)
        if isinstance(first, Passage):
            return {"split_offsets": self._write_stream(items, writer)}
        if isinstance(first, Document):
            return {"empty": self._write_documents(items, writer)}
        if isinstance(first, Chat):
            return self._write_chats(items, writer, of_preferences)
        self._write_tokens(items, writer)
        return {}

    def _write_stream(self, stream: Iterable[Passage], writer: StoreWriter) -> list[int]:
        """Tokenise and write running text, and return the four token offsets that bound its three splits."""
        split_offsets, adds_once = [0, 0, 0, 0], self._version > 1
        for group in _groups(stream, lambda passage: len(passage.text)):
            # Encoding a passage after its context keeps tokenizers from adding a start-of-text space at every cut.
            encodings = self._backend.encode_batch_fast([passage.context + passage.text for passage in group])
            for passage, encoding in zip(group, encodings, strict=True):
                ids = encoding.ids
                if not passage.context:
                    ids[:0] = [] if ids[:1] == self._start and adds_once else self._start
                elif ids[: len(before := self._backend.encode(passage.context).ids)] == before:
                    del ids[: len(before)]
                else:  # the cut fell inside a token
                    ids = self._backend.encode(passage.text).ids
                if passage.ends_document and (end := self.end_of_document) is not None:
                    ids += [] if ids[-1:] == [end] and adds_once else [end]
                writer.append(ids, passage.place, passage.ends_document)
                split_offsets[passage.split + 1 :] = [writer.length] * (3 - passage.split)
        return split_offsets

    def _write_documents(self, documents: Iterable[Document], writer: StoreWriter) -> int:
        """Tokenise and write rows of text, and return how many of them were empty."""
        empty, end = 0, self._tokenizer.eos_token if self._version > 1 else None

        def stream() -> Iterator[Passage]:
            nonlocal empty
            for document in documents:
                empty += not document.text
                is_closed = end and document.text[-len(end) - 8 :].rstrip().endswith(end)
                yield from passages([document.text.rstrip() if is_closed else document.text], document.place)

        self._write_stream(stream(), writer)
        return empty

    def _write_chats(self, chats: Iterable[Chat], writer: StoreWriter, of_preferences: bool) -> Counter[str]:
        """Tokenise and write chats, and return the counts for `TokenStore.left_out` and `TokenStore.silenced`."""
        counts = Counter[str](left_out=0)
        for chat, example, ids, (starts, stops) in self._tokenised(chats):
            is_target = np.full(len(ids), self._loss_on_all)
            for _, start, stop, trained in example.spans:
                is_target[stops.searchsorted(start, "right") : starts.searchsorted(stop)] = trained
            writer.append_example(ids, is_target, chat.place)
            writer.append_digests(prompt_digests.of_chat(chat.turns))
            if of_preferences and any(turn.pictures and not turn.is_context for turn in chat.turns):
                raise InputError(f"{chat.place}: a picture comes after the two sides part. Move it into the prompt.")
            writer.append_pictures(pictures_of(chat.turns), ids, self.pictures.processor)
            counts.update(left_out=example.left_out, **({"silenced": 1} if example.silenced else {}))
        return counts

    def _tokenised(self, chats: Iterable[Chat]) -> Iterator[tuple[Chat, Rendered, list[int], np.ndarray]]:
        """Yield each chat with its text, its token ids, and the character offsets at which they start and stop."""
        prompt_ends = PromptEnds(self._backend)
        chats = map(_within_limit, chats) if self._version > 1 else chats
        chats = map(self.pictures.opened, self.pictures.ahead(chats))
        rendered = ((chat, self.chat_format.example(chat, self._loss_on_all)) for chat in chats)
        for group in _groups(rendered, lambda entry: len(entry[1].text)):
            encodings = self._backend.encode_batch([as_text(example.text, chat.place) for chat, example in group])
            for (chat, example), encoding in zip(group, encodings, strict=True):
                yield chat, example, *prompt_ends.split_at_prompt_ends(example, encoding.ids, _offsets(encoding))

    def _write_tokens(self, rows: Iterable[Tokens], writer: StoreWriter) -> None:
        """Write pre-tokenised rows, without the padding at their ends."""
        tokenizer = self._tokenizer
        pad, bos, eos = tokenizer.pad_token_id, tokenizer.bos_token_id, tokenizer.eos_token_id
        pad = eos if pad is None else pad
        for row in rows:
            kept = slice(None)
            if row.may_be_padded and len(
                real := np.flatnonzero((row.ids != pad) | (row.is_target is not None and row.is_target))
            ):
                # If the pad token is also the BOS or EOS, one is kept in that role, unless labels say otherwise.
                kept = slice(max(0, real[0] - (pad == bos)), real[-1] + 1 + (pad == eos and row.is_target is None))
            is_target = np.ones(len(row.ids), bool) if row.is_target is None or self._loss_on_all else row.is_target
            writer.append_example(row.ids[kept], is_target[kept], row.place)
            writer.append_digests(prompt_digests.of_tokens(row.ids, row.is_target))


def _finish(writer: StoreWriter, source: Located, facts: dict[str, Any]) -> None:
    if not writer.length:
        raise InputError(f"Every row of {source} is empty. Point to a file with text in it.")
    writer.finish(**facts)


def _within_limit(chat: Chat) -> Chat:
    texts = [text for turn in chat.turns for text in (turn.content, turn.reasoning, *map(str, turn.calls))]
    if (size := sum(len(text.encode(errors="replace")) for text in [*texts, *map(str, chat.tools)])) > MAX_CHAT_BYTES:
        sizes = f"{size / (1 << 20):.1f} MiB of text, and the limit is {MAX_CHAT_BYTES >> 20}"
        raise InputError(f"{chat.place}: the chat has {sizes}. Shorten or divide it.")
    return chat


def _offsets(encoding: Any) -> np.ndarray:
    """Return the character offsets at which each token starts and stops, as [2, tokens].

    For a long text they are read one at a time, since a list of pairs would take too much memory.
    """
    pairs = encoding.offsets if len(encoding) < GROUP_CHARS // 8 else map(encoding.token_to_chars, range(len(encoding)))
    return np.fromiter(chain.from_iterable(pairs), np.int32, 2 * len(encoding)).reshape(-1, 2).T.copy()


def _groups(items: Iterable[T], size_of: Callable[[T], int]) -> Iterator[list[T]]:
    """Yield the items in lists of about `GROUP_CHARS` characters, to be tokenised together."""
    group: list[T] = []
    size = 0
    for item in items:
        group.append(item)
        size += size_of(item) + ITEM_CHARS
        if size >= GROUP_CHARS:
            yield group
            group, size = [], 0
    if group:
        yield group
