"""Opening the pictures of a chat, whether they are paths, bytes, data URLs or, on request, remote URLs."""

import hashlib
import os
import urllib.request
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from http.client import HTTPException
from itertools import islice
from pathlib import Path
from threading import Lock
from typing import Any, TypeVar
from urllib.parse import urlsplit

from PIL import Image

from treadle.data.formats.shapes import Chat
from treadle.data.formats.turns import PICTURE_TAG
from treadle.data.pictures.placing import with_listed_pictures
from treadle.errors import InputError, first_line
from treadle.files import cache_folder, digest, identity, replacing, writing
from treadle.pictures.decoding import (
    DATA_URL,
    MOST_BYTES,
    MOST_PIXELS,
    Picture,
    as_data_url,
    bytes_of,
    decoded,
    is_data_url,
    name_of,
    pixel_digest,
)
from treadle.pictures.processor import PictureProcessor
from treadle.recipe.schema import Data

T = TypeVar("T")
ROWS_AHEAD = 32  # the rows whose pictures are decoded at once, on several threads
MOST_THREADS = 8
REMEMBERED = 4096  # the pictures that need no second decoding when another row has them
FETCH_SECONDS = 60
NO_TOWER = "this model takes no pictures, or its folder lacks preprocessor_config.json"


@dataclass
class PictureReader:
    """A reader that checks each picture of a chat by decoding it, and replaces what the row stores by a `Picture`."""

    processor: PictureProcessor | None  # None if the model takes no pictures
    data: Data = field(default_factory=Data)
    keeps_embedded: bool = False  # whether a picture that a row holds as bytes gets a file in the cache
    only_embedded: bool = False  # whether paths and URLs are refused, as they must be in a stranger's request

    def __post_init__(self) -> None:
        self._known: OrderedDict[object, tuple[str, int, int]] = OrderedDict()
        self._lock = Lock()

    @property
    def key(self) -> list:
        """The settings that decide which pictures a source's rows have and how they are tokenised."""
        return [self.processor.key, self.data.image_root, self.data.fetch_images] if self.processor else []

    def opened(self, chat: Chat) -> Chat:
        """Return the chat with a `Picture` at each picture's place. Raise InputError, naming the row, for a bad one."""
        if not has_pictures(chat):
            return chat
        if not self.processor:
            raise InputError(f"{chat.place}: the chat has a picture, but {NO_TOWER}. Choose a vision-language model.")
        chat = with_listed_pictures(chat)
        pixels = 0

        def within_limit(stored: Any) -> Picture:
            nonlocal pixels
            picture = self._picture(stored, chat.folder)
            if self.only_embedded and (pixels := pixels + picture.width * picture.height) > MOST_PIXELS:
                raise InputError(f"the pictures have over {MOST_PIXELS:,} pixels together. Send smaller ones.")
            return picture

        try:
            turns = [replace(turn, pictures=tuple(map(within_limit, turn.pictures))) for turn in chat.turns]
        except InputError as error:
            raise InputError(f"{chat.place}: {error}") from None
        return replace(chat, turns=turns)

    def ahead(self, rows: Iterable[T], chat_of: Callable[[T], object] = lambda row: row) -> Iterator[T]:
        """Yield the rows unchanged, after decoding their pictures on several threads, so that `opened` is quick."""

        def warm(chat: Chat) -> None:
            with suppress(InputError):  # `opened` raises it again, in the order of the rows.
                self.opened(chat)

        rest = iter(rows)
        if not self.processor:
            yield from rest
            return
        with ThreadPoolExecutor(min(MOST_THREADS, os.cpu_count() or 1)) as pool:
            while some := list(islice(rest, ROWS_AHEAD)):
                if chats := [each for each in map(chat_of, some) if isinstance(each, Chat) and has_pictures(each)]:
                    warm(chats[0])  # The processor loads on this thread.
                    deque(pool.map(warm, chats[1:]), maxlen=0)
                yield from some

    def _picture(self, stored: Any, folder: Path) -> Picture:
        """Return the `Picture` for what a row stores. One that was decoded lately is not decoded again."""
        assert self.processor
        if isinstance(stored, Picture):
            return stored
        source = self._source(stored, folder)
        is_file = not is_data_url(source) and os.path.isfile(source)  # noqa: PTH113
        if self.keeps_embedded and not (is_file or is_data_url(source)):
            raise InputError(
                f"{name_of(source)} does not exist. Correct its path, in which capitals matter, or set data.image_root "
                "to its folder. If the model is not to see that column, name it in data.ignore_fields."
            )
        key = identity(Path(source)) if is_file else hashlib.sha256(source.encode(errors="replace")).digest()
        if not (known := self._known.get(key)):
            known = pixel_digest(image := decoded(source)), *image.size
            with self._lock:
                self._known[key] = known
                if len(self._known) > REMEMBERED:
                    self._known.popitem(last=False)
        if self.keeps_embedded and is_data_url(source):
            source = self._cached_copy(known[0], lambda: bytes_of(source))
        return Picture(*known, self.processor.expansion(*known[1:]).tokens, source)

    def _source(self, stored: Any, folder: Path) -> str:
        """Return the absolute path or the data URL of a picture in any of the forms in which rows store one."""
        if isinstance(stored, dict):  # a cell of `datasets`, OpenAI's `image_url`, or Anthropic's `source`
            if isinstance(stored.get("data"), str):
                return DATA_URL + stored["data"]
            stored = next(filter(None, map(stored.get, ("bytes", "url", "path"))), stored)
        if isinstance(stored, bytes | Image.Image):
            return as_data_url(stored)
        if not isinstance(stored, str | os.PathLike):
            raise InputError(f"a picture must be a path, bytes or a data URL, but one is {stored!r:.60}.")
        if is_data_url(name := os.fspath(stored).strip()):
            return name
        if name.startswith(("iVBORw0KGgo", "/9j/")) and len(name) > 64:  # how PNG and JPEG files begin in Base64
            return DATA_URL + name
        if self.only_embedded:
            raise InputError("a picture must be a data URL, as the server opens no path and fetches no URL.")
        if name.lower().startswith(("http://", "https://")):
            if not self.data.fetch_images:
                raise InputError(f"the picture {name:.300} is remote. To download it, add data.fetch_images=true.")
            return self._cached_copy(digest(name), lambda: _fetched(name))
        if name.startswith("file://"):
            name = urllib.request.url2pathname(urlsplit(name).path)
        root = Path(self.data.image_root or folder).absolute()
        as_written, from_windows = (root / os.path.expanduser(each) for each in (name, name.replace("\\", "/")))  # noqa: PTH111
        return str(as_written if os.path.exists(as_written) or "\\" not in name else from_windows)  # noqa: PTH110

    def _cached_copy(self, name: str, contents: Callable[[], bytes]) -> str:
        """Return the path of a picture's copy in the cache, which only its owner can read, writing it if need be."""
        folder = cache_folder(self.data.cache).absolute() / "pictures"
        if not (file := folder / name[:2] / name).exists():
            encoded = contents()
            with writing(file):
                folder.mkdir(0o700, parents=True, exist_ok=True)
                with replacing(file) as draft:
                    draft.write_bytes(encoded)
        return str(file)


def has_pictures(chat: Chat) -> bool:
    """Return whether a chat has pictures, or has a tag for one although its row's column for them is empty."""
    has_tags = chat.listed_pictures is not None and any(PICTURE_TAG in turn.content for turn in chat.turns)
    return bool(chat.listed_pictures) or has_tags or any(turn.pictures for turn in chat.turns)


def _fetched(url: str) -> bytes:
    try:
        with urllib.request.urlopen(
            urllib.request.Request(url, headers={"User-Agent": "treadle"}), None, FETCH_SECONDS
        ) as reply:
            contents = reply.read(MOST_BYTES + 1)
    except (OSError, ValueError, HTTPException) as error:
        raise InputError(
            f"the picture {url:.300} can't be fetched ({first_line(error)}). Correct or remove it."
        ) from None
    if len(contents) > MOST_BYTES:
        raise InputError(f"the picture {url:.300} is over {MOST_BYTES >> 20} MiB. Use a smaller one.")
    try:  # A server's page of errors must not stay in the cache.
        decoded(as_data_url(contents))
    except InputError:
        raise InputError(f"{url:.300} gives no picture that treadle can read. Correct or remove it.") from None
    return contents
