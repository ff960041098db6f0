"""A recipe's data: its sources compiled and split, then laid out in rows."""

import datetime
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, takewhile
from pathlib import Path
from typing import Any

import numpy as np

from treadle.data.encoding import Encoder, content_key, items_of
from treadle.data.order import Blend, Epochs
from treadle.data.packing import best_fit, in_order
from treadle.data.passages import passages, split_passages
from treadle.data.rows import Examples, Windows
from treadle.data.shapes import Document
from treadle.data.sources import Located, locate
from treadle.data.splits import WHOLE, Shares, split_points
from treadle.data.store import FORMAT_VERSION, TokenStore
from treadle.data.tokenizer import load_tokenizer, train_bpe
from treadle.errors import InputError
from treadle.files import build_once, default_cache, digest, seed_for
from treadle.recipe.schema import Data

log = logging.getLogger(__name__)

SPLITS = ("train", "valid", "test")


@dataclass(frozen=True)
class Compiled:
    """One source, read at one row length."""

    source: Located
    store: TokenStore
    seq_len: int
    usable: np.ndarray | None  # the examples with a target within `seq_len`; None for a stream

    @property
    def documents(self) -> int:
        return len(self.store.offsets) - 1

    @property
    def skipped(self) -> int:
        return 0 if self.usable is None else self.documents - len(self.usable)

    @property
    def truncated(self) -> int:
        return 0 if self.usable is None else int((np.diff(self.store.offsets)[self.usable] > self.seq_len).sum())


@dataclass(frozen=True)
class Part:
    """One split of one source: a range of its tokens, or of its usable examples."""

    compiled: Compiled
    span: slice

    def rows(self, training: bool, pack: bool, shuffle: bool = False) -> Windows | Examples:
        whole = self.compiled
        if whole.usable is None:
            return Windows(whole.source.name, whole.store.tokens[self.span], whole.seq_len, ring=training)
        packer = (best_fit if shuffle else in_order) if pack else None
        return Examples(whole.source.name, whole.store, whole.usable[self.span], whole.seq_len, packer)


class Corpus:
    def __init__(
        self, data: Data, tokenizer: Any, seq_len: int, vocab_size: int, date: datetime.date | None = None
    ) -> None:
        self._data = data
        encoder = Encoder(tokenizer, data.loss_on, cache_of(data), date)
        self.sources: list[Compiled] = []
        self.parts: dict[str, list[Part]] = {split: [] for split in SPLITS}
        for split in SPLITS:
            shares, names = (training_shares(data), SPLITS) if split == "train" else (WHOLE, (split,))
            for source in locate(getattr(data, split)):
                compiled = _compile(source, encoder.store(source, shares), seq_len, vocab_size, data.pack is False)
                self.sources.append(compiled)
                points = _bounds(compiled, shares)
                for number, name in enumerate(names):
                    if shares[number]:
                        self.parts[name].append(Part(compiled, slice(points[number], points[number + 1])))
        is_chat = any(compiled.store.is_target is not None for compiled in self.sources)
        self.stop_tokens: list[str] | None = encoder.chats.closers if is_chat else None
        """The tokens that close a reply; None if there are no chats."""

    def fingerprints(self) -> dict[str, str]:
        return {
            f"data.{split}": digest([part.compiled.store.fingerprint for part in self.parts[split]]) for split in SPLITS
        }

    def training_rows(self, pack: bool) -> list[Windows | Examples]:
        sources = [part.rows(True, pack, self._data.shuffle) for part in self.parts["train"]]
        for part, rows in zip(self.parts["train"], sources, strict=True):
            if not len(rows):
                raise InputError(
                    f"{part.compiled.source} is shorter than one row: it has {part.span.stop - part.span.start} "
                    f"tokens for training, and data.seq_len={part.compiled.seq_len} needs {part.compiled.seq_len + 1}. "
                    "Add data, or lower data.seq_len."
                )
        return sources

    def blend(self, sources: Sequence[Windows | Examples], seed: int) -> Blend:
        seeds = [seed_for(seed, number) if self._data.shuffle else None for number in range(len(sources))]
        weights = [source.weight or len(rows) for source, rows in zip(self._data.train, sources, strict=True)]
        return Blend([Epochs(rows, key) for rows, key in zip(sources, seeds, strict=True)], weights)

    def held_out(self, split: str, pack: bool) -> dict[str, Epochs]:
        """The rows to score, by source name."""
        sources = {}
        for part in self.parts[split]:
            if not len(rows := part.rows(False, pack)):
                raise InputError(
                    f"{part.compiled.source} leaves under two tokens to score. Add data or raise data.split."
                )
            sources[rows.source] = Epochs(rows, None)
        return sources

    def report(self) -> None:
        for whole in self.sources:
            log.log(
                logging.WARNING if whole.truncated or whole.skipped else logging.INFO,
                "Data: %s (%s): %s %s, %s tokens; %d truncated, %d skipped%s",
                whole.source.name,
                whole.store.shape,
                f"{whole.documents:,}",
                "document" + "s" * (whole.documents != 1) if whole.usable is None else "examples",
                f"{len(whole.store.tokens):,}",
                whole.truncated,
                whole.skipped,
                f" for having no target within data.seq_len={whole.seq_len}" if whole.skipped else "",
            )


def cache_of(data: Data) -> Path:
    return Path(data.cache) if data.cache else default_cache()


def training_shares(data: Data) -> Shares:
    """`data.split`, with a share that `valid` or `test` replaces given to training."""
    valid, test = 0 if data.valid else data.split[1], 0 if data.test else data.split[2]
    return (data.split[0] + (data.split[1] - valid) + (data.split[2] - test), valid, test) if valid or test else WHOLE


def trained_tokenizer(data: Data, vocab_size: int, seed: int) -> Any:
    """A BPE for the training split, from the cache if it was trained before."""
    sources, shares, cache = locate(data.train), training_shares(data), cache_of(data)

    def build(folder: Path) -> None:
        log.info("Training a tokenizer of %s tokens", f"{vocab_size:,}")
        texts = (text for source in sources for text in _training_text(source, shares))
        train_bpe(texts, vocab_size, seed).save_pretrained(folder)

    key = digest(FORMAT_VERSION, [content_key(source, cache) for source in sources], shares, vocab_size, seed)
    return load_tokenizer(build_once(cache / "tokenizers" / key, build))


def _training_text(source: Located, shares: Shares) -> Iterator[str]:
    if source.is_plain_text:
        yield from (part.text for part in takewhile(lambda part: part.split == 0, split_passages(source, shares)))
        return
    count = split_points(sum(1 for _ in items_of(source)), shares, f"Rows in {source}")[1]
    for item in islice(items_of(source), count):
        for text in [item.text] if isinstance(item, Document) else [turn["content"] for turn in item.messages]:
            yield from (part.text for part in passages([text], item.place))


def _compile(source: Located, store: TokenStore, seq_len: int, vocab_size: int, unpacked: bool) -> Compiled:
    if store.largest_id >= vocab_size:
        raise InputError(
            f"{store.largest_id_place} (source {source.name}): token id {store.largest_id} is beyond the model's "
            f"{vocab_size} embeddings. Use the tokenizer that belongs to this model."
        )
    if store.first_target is not None:
        usable = np.flatnonzero(store.first_target < seq_len)
    elif unpacked and not source.is_plain_text:  # each row of text is an example
        usable = np.flatnonzero(np.diff(store.offsets) > 1)
    else:
        return Compiled(source, store, seq_len, None)
    if not len(usable):
        raise InputError(
            f"All {len(store.offsets) - 1} examples of {source} were skipped: none has a target within "
            f"data.seq_len={seq_len} tokens. Raise it, or check that the rows have answers."
        )
    return Compiled(source, store, seq_len, usable)


def _bounds(compiled: Compiled, shares: Shares) -> list[int]:
    store = compiled.store
    if compiled.usable is not None:
        return split_points(len(compiled.usable), shares, f"Usable examples in {compiled.source}")
    if store.split_offsets:
        return store.split_offsets
    return store.offsets[split_points(compiled.documents, shares, f"Documents in {compiled.source}")].tolist()
