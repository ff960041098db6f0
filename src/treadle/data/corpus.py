"""A recipe's data: its sources compiled and split, then laid out in rows."""

import datetime
import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from treadle.data.comparisons import Comparisons, usable_pairs
from treadle.data.documents import ShuffledDocuments
from treadle.data.encoding import Encoder, cache_of
from treadle.data.extras import Extras, other_columns
from treadle.data.order import Blend, Epochs
from treadle.data.overlap import Documents, count_repeated
from treadle.data.packing import best_fit, in_order
from treadle.data.preferences import PAIRS
from treadle.data.prompt_store import PLAIN_PROMPTS, PROMPTS, open_prompts
from treadle.data.prompts import Prompter
from treadle.data.rows import DocumentEnds, Examples, Windows
from treadle.data.sources import Located, Sources, locate_all
from treadle.data.splits import WHOLE, Shares, split_points
from treadle.data.store import FORMAT_VERSION, TokenStore
from treadle.errors import InputError
from treadle.files import digest, seed_for
from treadle.recipe.schema import Data, Preference

log = logging.getLogger(__name__)

SPLITS = ("train", "valid", "test")
Rows = Windows | Examples | Comparisons
LARGEST_RAISED_SHARE = 0.2  # to which `data.min_valid` raises the validation share
FEW_HELD_OUT = 30  # examples; an accuracy on fewer may be off by 20 points


@dataclass(frozen=True)
class Compiled:
    """One source, read at one row length."""

    source: Located
    store: TokenStore
    seq_len: int
    usable: np.ndarray | None  # the examples with a target within `seq_len`; None for a stream
    ends: DocumentEnds
    vocab_size: int
    extras: Extras | None = None
    are_pairs: bool = False  # if so, `usable` has the chosen example of each
    first_number: int = 0  # of the run's numbers for examples of preferences, of which it takes two for each
    reply_tokens: int = 0  # that a model may add to each example, if those are prompts

    @property
    def documents(self) -> int:
        """Or pairs."""
        return (len(self.store.offsets) - 1) // (1 + self.are_pairs)

    @property
    def skipped(self) -> int:
        return self.store.empty + (0 if self.usable is None else self.documents - len(self.usable))

    @property
    def truncated(self) -> int:
        if self.usable is None:
            return 0
        is_long = np.diff(self.store.offsets) + self.reply_tokens > self.seq_len
        return int((is_long[self.usable] | is_long[self.usable + self.are_pairs]).sum())


@dataclass(frozen=True)
class Part:
    """One split of one source: a range of its tokens, or of its usable examples."""

    compiled: Compiled
    span: slice

    @property
    def examples(self) -> np.ndarray:
        """The numbers of its examples, or of a stream's whole documents."""
        if self.compiled.usable is not None:
            return self.compiled.usable[self.span]
        start, stop, _ = self.span.indices(len(self.compiled.store.tokens))
        return np.arange(*np.searchsorted(self.compiled.store.offsets, [start, stop]))

    def rows(self, training: bool, pack: bool, shuffle: bool = False, documents_seed: int | None = None) -> Rows:
        whole = self.compiled
        if whole.usable is None:
            tokens, shuffled = whole.store.tokens, None
            if documents_seed is not None:
                shuffled = ShuffledDocuments(tokens, whole.store.offsets, self.span, documents_seed)
            return Windows(
                whole.source.name, tokens[self.span], whole.seq_len, training, whole.ends, whole.vocab_size, shuffled
            )
        if whole.store.labels is not None:
            how = whole.seq_len, whole.are_pairs, whole.first_number
            return Comparisons(whole.source.name, whole.store, self.examples, *how)
        packer = (best_fit if shuffle else in_order) if pack else None
        return Examples(whole.source.name, whole.store, whole.usable[self.span], whole.seq_len, packer, whole.extras)


class Corpus:
    def __init__(
        self,
        data: Data,
        tokenizer: Any,
        seq_len: int,
        vocab_size: int,
        date: datetime.date | None = None,
        sources: Sources | None = None,
        with_extras: bool = False,
        heeded: Collection[str] = (),
        store_version: int = FORMAT_VERSION,
        preference: Preference | None = None,
        prompter: Prompter | None = None,
        reply_tokens: int = 0,
    ) -> None:
        """`sources` are those of `data`, if they have been located. `with_extras` keeps examples' other columns.
        `heeded` and `store_version` are the `Encoder`'s. With a `prompter`, rows are prompts for replies of up to
        `reply_tokens`."""
        self._data, sources = data, sources or locate_all(data)
        encoder = Encoder(tokenizer, data, date, heeded, store_version, bool(preference))
        self.are_pairs, self.example_numbers = preference is not None and preference.loss != "kto", 0
        self.ends = DocumentEnds(
            encoder.end_of_document, data.reset_position_ids, data.reset_attention_mask, data.eod_mask_loss
        )
        if self.ends.matter and self.ends.token is None:
            raise InputError("The end-of-document options need a tokenizer with an <EOD> or EOS token.")
        self._by_split: dict[str, list[Compiled]] = {split: [] for split in SPLITS}
        for split, compiled in self._by_split.items():
            for source in sources[split]:
                extras: Extras | None = None
                if prompter:
                    store, extras = open_prompts(source, prompter, encoder.key, cache_of(data))
                else:
                    store = encoder.store(source, training_shares(data) if split == "train" else WHOLE)
                _require_ids_below(vocab_size, source, store)
                usable = _pairs(source, store, seq_len) if self.are_pairs else _usable(source, store, seq_len, data)
                extras = other_columns(source, cache_of(data)) if with_extras and usable is not None else extras
                by_kind = extras, self.are_pairs, self.example_numbers, reply_tokens
                compiled.append(Compiled(source, store, seq_len, usable, self.ends, vocab_size, *by_kind))
                self.example_numbers += 0 if store.labels is None else 2 * len(store.labels)
        self.sources = [source for sources in self._by_split.values() for source in sources]
        shapes = {source.store.shape for source in self.sources}
        self.template = encoder.template if shapes - {"text", "megatron", "tokens", PLAIN_PROMPTS} else None
        # Token ids do not say whether they spell chats.
        self.has_chats = True if self.template else None if shapes - {"text", PLAIN_PROMPTS} else False

    @cached_property
    def parts(self) -> dict[str, list[Part]]:
        parts = {
            split: [] if split == "train" else [Part(whole, slice(None)) for whole in self._by_split[split]]
            for split in SPLITS
        }
        examples = sum(len(whole.usable) for whole in self._by_split["train"] if whole.usable is not None)
        for whole in self._by_split["train"]:
            shares = training_shares(self._data)
            shares = shares if whole.usable is None else _raised(shares, self._data.min_valid / examples)
            points = _bounds(whole, shares)
            for number, split in enumerate(SPLITS):
                if shares[number]:
                    parts[split].append(Part(whole, slice(points[number], points[number + 1])))
        return parts

    def fingerprints(self) -> dict[str, str]:
        return {
            f"data.{split}": digest(
                [each.fingerprint for whole in sources for each in (whole.store, whole.extras) if each]
            )
            for split, sources in self._by_split.items()
        }

    def training_rows(self, pack: bool, seed: int = 0) -> list[Rows]:
        sources = [
            part.rows(True, pack, self._data.shuffle, seed_for(seed, number) if self._data.shuffle_documents else None)
            for number, part in enumerate(self.parts["train"])
        ]
        for part, rows in zip(self.parts["train"], sources, strict=True):
            if not len(rows):
                raise InputError(
                    f"{part.compiled.source} is shorter than one row: it has {part.span.stop - part.span.start} "
                    f"tokens for training, and data.seq_len={part.compiled.seq_len} needs {part.compiled.seq_len + 1}. "
                    "Add data, or lower data.seq_len."
                )
        return sources

    def blend(self, sources: Sequence[Rows], seed: int) -> Blend:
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

    def report(self, counts: bool = True) -> None:
        """Say what was read, and all that will not be trained on."""
        for whole in self.sources:
            name, store = whole.source.name, whole.store
            unit = "document" if whole.usable is None else "pair" if whole.are_pairs else "example"
            lack = "no two different replies" if whole.are_pairs else "no target"
            cut = "truncated"
            if whole.reply_tokens:
                unit, lack, cut = "prompt", "empty, or no room for a reply", "with less room than the longest reply"
            reason = f" ({lack} within data.seq_len)" if whole.skipped else ""
            if counts:
                log.log(
                    logging.WARNING if whole.truncated or whole.skipped else logging.INFO,
                    f"Data: %s ({store.shape}): {whole.documents:,} {unit}{'s' * (whole.documents != 1)}, "
                    f"{len(store.tokens):,} tokens; {whole.truncated:,} {cut}, {whole.skipped:,} skipped{reason}",
                    name,
                )
            if counts and store.labels is not None and not whole.are_pairs:
                good = int(store.labels[whole.usable].sum())
                bad = whole.documents - whole.skipped - good
                log.log(
                    logging.INFO if good and bad else logging.WARNING,
                    "%s: %d are labelled true, and %d false.",
                    name,
                    good,
                    bad,
                )
            if whole.source.note:
                log.info("%s: %s.", name, whole.source.note)
            if store.unused_fields:
                fate = (
                    "are in no prompt"
                    if whole.reply_tokens
                    else "go to the objective"
                    if whole.extras
                    else "are not used"
                )
                log.info("%s: these fields %s: %s.", name, fate, ", ".join(store.unused_fields))
            if store.left_out:
                log.warning("%s: the chat template leaves out %d turns or pieces of reasoning.", name, store.left_out)
        if self.template and not self.template.closes_last_reply:
            log.warning(
                "The chat template writes nothing after a chat's last reply, so the model will not learn to stop "
                "there. Set tokenizer.chat_template to one that closes it."
            )
        if self._data.system and not self.template:
            log.warning("data.system has no effect: the data holds no chats.")
        if self.ends.matter and all(whole.usable is not None for whole in self.sources):
            log.warning("The end-of-document options have no effect: examples are always kept apart.")

    def report_held_out(self) -> None:
        """Say what would make validation mislead."""

        def documents(split: str) -> list[Documents]:
            of_rows = (part for part in self.parts[split] if part.compiled.source.container not in ("text", "megatron"))
            return [(part.compiled.store, part.examples) for part in of_rows]

        for split in ("valid", "test"):
            count = sum(len(numbers) for _, numbers in documents(split))
            if count and (repeated := count_repeated(documents(split), documents("train"))):
                message = "%d of the %d %s rows also occur in training, so their scores flatter the model."
                log.warning(message, repeated, count, split)
            if split == "valid" and count and all(part.compiled.usable is not None for part in self.parts[split]):
                if count < FEW_HELD_OUT:
                    message = "Validation has only %d examples, too few to mean much. Add data, or set data.valid."
                    log.warning(message, count)
                elif not self._data.valid:
                    log.info("Held out for validation: the last %s examples.", f"{count:,}")


def _raised(shares: Shares, least: float) -> Shares:
    """With the validation share, if there is one, at least that part of the whole."""
    more = min(min(least, LARGEST_RAISED_SHARE) * sum(shares) - shares[1], shares[0] / 2)
    return (shares[0] - more, shares[1] + more, shares[2]) if shares[1] and more > 0 else shares


def training_shares(data: Data) -> Shares:
    """`data.split`, with a share that `valid` or `test` replaces given to training."""
    valid, test = 0 if data.valid else data.split[1], 0 if data.test else data.split[2]
    return (data.split[0] + (data.split[1] - valid) + (data.split[2] - test), valid, test) if valid or test else WHOLE


def _require_ids_below(vocab_size: int, source: Located, store: TokenStore) -> None:
    if store.largest_id >= vocab_size:
        raise InputError(
            f"{store.largest_id_place} (source {source.name}): token id {store.largest_id} is beyond the model's "
            f"{vocab_size} embeddings. Use the tokenizer that belongs to this model."
        )


def _usable(source: Located, store: TokenStore, seq_len: int, data: Data) -> np.ndarray | None:
    if store.first_target is not None:
        usable = np.flatnonzero(store.first_target < seq_len)
    elif data.pack is False and source.container not in ("text", "megatron"):  # each row of text is an example
        usable = np.flatnonzero(np.diff(store.offsets) > 1)
    else:
        return None
    if not len(usable) and store.shape in (PROMPTS, PLAIN_PROMPTS):
        raise InputError(
            f"All prompts of {source} were skipped: each is empty, or fills data.seq_len={seq_len} tokens. Raise it."
        )
    if not len(usable):
        raise InputError(
            f"All {len(store.offsets) - 1} examples of {source} were skipped: none has a target within "
            f"data.seq_len={seq_len} tokens. Raise it, or check that the rows have answers."
        )
    return usable


def _pairs(source: Located, store: TokenStore, seq_len: int) -> np.ndarray:
    if store.shape != PAIRS:
        raise InputError(f"{source} has labelled replies, and no pairs to compare. Add preference.loss=kto.")
    if not len(usable := usable_pairs(store, seq_len)):
        raise InputError(
            f"All pairs of {source} were skipped: none has two different replies within data.seq_len={seq_len} tokens. "
            "Raise it, or check chosen and rejected."
        )
    return usable


def _bounds(compiled: Compiled, shares: Shares) -> list[int]:
    store = compiled.store
    if compiled.usable is not None:
        return split_points(len(compiled.usable), shares, f"Usable examples in {compiled.source}")
    if store.split_offsets:
        return store.split_offsets
    return store.offsets[split_points(compiled.documents, shares, f"Documents in {compiled.source}")].tolist()
