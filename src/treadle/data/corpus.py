"""All the data of a recipe: its sources are tokenised, split into training and held-out sets, and laid out in rows."""

import logging
from collections.abc import Collection, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from treadle.data.batching.order import Blend, Epochs
from treadle.data.batching.rows import DocumentEnds
from treadle.data.chat.chat_format import ChatFormat
from treadle.data.compiled import CompiledSource, Lengths, Part, Rows
from treadle.data.held_out import NO_DIGESTS, SPLITS, Division, count_examples, divide, training_shares
from treadle.data.pictures.stored import StoredPictures
from treadle.data.sources.locating import Located, Sources, locate, locate_all
from treadle.data.sources.splits import WHOLE, Shares
from treadle.data.store.encoding import Encoder
from treadle.data.store.prompt_store import PLAIN_PROMPTS
from treadle.errors import InputError
from treadle.files import digest, seed_for
from treadle.recipe.schema import Data
from treadle.wording import counted

log = logging.getLogger(__name__)

FEW_HELD_OUT = 30  # examples; an accuracy on fewer may be off by 20 points


class Corpus:
    """A recipe's training, validation and test data, tokenised and ready to be laid out in rows."""

    def __init__(
        self,
        data: Data,
        chat_format: ChatFormat,
        lengths: Lengths,
        vocab_size: int,
        sources: Sources | None = None,
        *,
        kind: type[CompiledSource] = CompiledSource,
        fatal_checks: Collection[str] = (),
        learnt_before: np.ndarray = NO_DIGESTS,
    ) -> None:
        """Tokenise each source of `data`, or open its token store in the cache.

        `sources` may be given if the caller has located them already, and `kind` is the kind of example to read them
        as. `fatal_checks` are the levels of `Objection` that refuse a source. `learnt_before` has the digests of the
        prompts that earlier stages trained on.
        """
        self._data, sources = data, sources or locate_all(data)
        self.chat_format, self.lengths, self.kind, self.learnt_before = chat_format, lengths, kind, learnt_before
        self._encoder, self.example_numbers = Encoder(chat_format, data, fatal_checks), 0
        self.ends = DocumentEnds(
            self._encoder.end_of_document, data.reset_position_ids, data.reset_attention_mask, data.eod_mask_loss
        )
        if self.ends.any_enabled and self.ends.token is None:
            raise InputError("The end-of-document options need a tokenizer with an <EOD> or EOS token.")
        self._vocab_size = vocab_size
        self._by_split: dict[str, list[CompiledSource]] = {split: [] for split in SPLITS}
        for split, of_split in self._by_split.items():
            for source in sources[split]:
                of_split.append(self._compiled(source, training_shares(data) if split == "train" else WHOLE))
                labels = of_split[-1].store.labels
                self.example_numbers += 0 if labels is None else 2 * len(labels)
        self.sources = [source for sources in self._by_split.values() for source in sources]
        shapes = {source.store.shape for source in self.sources}
        self.template = chat_format.template if shapes - {"text", "megatron", "tokens", PLAIN_PROMPTS} else None
        # None stands for unknown, since pre-tokenised data does not say whether it holds chats.
        self.has_chats = True if self.template else None if shapes - {"text", PLAIN_PROMPTS} else False

    def _compiled(self, source: Located, shares: Shares) -> CompiledSource:
        return self.kind(source, shares, self._encoder, self.lengths, self.ends, self._vocab_size, self.example_numbers)

    @cached_property
    def also_seen(self) -> list[Part]:
        """The sources of `data.seen`, unsplit. Their contents count as trained on when held-out data is scored."""
        return [Part(self._compiled(source, WHOLE), slice(None)) for source in locate(self._data.seen, "train")]

    @cached_property
    def division(self) -> Division:
        return divide(
            self._by_split, self._data, self.learnt_before, self.also_seen, has_digests=self.chat_format.version > 2
        )

    @property
    def parts(self) -> dict[str, list[Part]]:
        return self.division.parts

    @property
    def training_sources(self) -> list[CompiledSource]:
        """The sources of `data.train`, with any of their rows that are held out. They come first in `sources`."""
        return self._by_split["train"]

    @property
    def files(self) -> list[Path]:
        """The sources' files, and of their pictures enough to tell who may read them all."""
        of_pictures = [file for each in self.pictures for file in each.most_private]
        return [file for compiled in self.sources for file in compiled.source.files] + of_pictures

    @property
    def pictures(self) -> list[StoredPictures]:
        """The pictures of each source that has any."""
        return [compiled.store.pictures for compiled in self.sources if compiled.store.pictures]

    @property
    def has_examples(self) -> bool:
        """Whether any training source consists of separate examples, and not of running text."""
        return any(compiled.usable is not None for compiled in self._by_split["train"])

    @property
    def longest_example(self) -> int:
        """The length in tokens of the longest example after truncation, or 0 if all sources are running text."""
        return min(self.lengths.example, max(int(compiled.sizes.max(initial=0)) for compiled in self.sources))

    def fingerprints(self) -> dict[str, str]:
        """Return a digest of each split's tokenised data, under recipe keys such as `data.train`.

        Pictures and their processor have entries of their own, so that a refusal can say what has changed.
        """
        of_pictures = {
            f"a picture of data.{split}": digest(prints)
            for split, sources in self._by_split.items()
            if (prints := [each.store.pictures.fingerprint for each in sources if each.store.pictures])
        }
        if of_pictures and (processor := self.chat_format.processor):
            of_pictures["the model's image processor"] = processor.fingerprint
        return of_pictures | {
            f"data.{split}": digest(
                [each.fingerprint for compiled in sources for each in (compiled.store, compiled.extras) if each]
            )
            for split, sources in self._by_split.items()
        }

    def training_rows(self, pack: bool, seed: int = 0) -> list[Rows]:
        """Return the rows of each training source. Raise InputError if a source does not fill one row."""
        sources = [
            part.rows(True, pack, self._data.shuffle, seed_for(seed, number) if self._data.shuffle_documents else None)
            for number, part in enumerate(self.parts["train"])
        ]
        for part, rows in zip(self.parts["train"], sources, strict=True):
            if not len(rows):
                raise InputError(
                    f"{part.compiled.source} is shorter than one row: it has {len(part.tokens)} tokens for training, "
                    f"and data.seq_len={self.lengths.row} needs {self.lengths.row + 1}. "
                    "Add data, or lower data.seq_len."
                )
        return sources

    def blend(self, sources: Sequence[Rows], seed: int) -> Blend:
        """Return the training order: each source repeats in epochs, and the sources are interleaved by weight."""
        seeds = [seed_for(seed, number) if self._data.shuffle else None for number in range(len(sources))]
        weights = [source.weight or len(rows) for source, rows in zip(self._data.train, sources, strict=True)]
        return Blend([Epochs(rows, key) for rows, key in zip(sources, seeds, strict=True)], weights)

    def held_out(self, split: str, pack: bool, with_seen: bool = False) -> dict[str, Rows]:
        """Return the rows of a held-out split, by source name. `with_seen` keeps examples that are also trained on."""
        sources = {}
        for part in (self.division.with_seen if with_seen else self.parts)[split]:
            if not len(rows := part.rows(False, pack)):
                raise InputError(
                    f"{part.compiled.source} leaves under two tokens to score. Add data or raise data.split."
                )
            sources[rows.source] = rows
        return sources

    def report(self, counts: bool = True, reply_tokens: int = 0) -> None:
        """Log what was read from each source, and everything in it that will not be trained on.

        `reply_tokens` is the room that a prompt must leave for a sampled reply.
        """
        for compiled in self.sources:
            name, store = compiled.source.name, compiled.store
            if counts:
                _report_counts(compiled, reply_tokens)
            if counts and (pictures := store.pictures):
                sizes = (
                    f"{pictures.tokens // pictures.count:,} tokens on average, and up to {pictures.largest.tokens:,}"
                )
                log.info(
                    "%s: %s, of %s.", name, counted(pictures.count // compiled.examples_in_a_row, "picture"), sizes
                )
            if compiled.source.note:
                log.info("%s: %s.", name, compiled.source.note)
            if store.unused_fields:
                outcome = compiled.other_fields if compiled.extras else CompiledSource.other_fields
                log.info("%s: these fields %s: %s.", name, outcome, ", ".join(store.unused_fields))
            if store.left_out:
                log.warning("%s: the chat template leaves out %d turns or pieces of reasoning.", name, store.left_out)
        if self.ends.any_enabled and all(compiled.usable is not None for compiled in self.sources):
            log.warning("The end-of-document options have no effect: examples are always kept apart.")

    def report_held_out(self) -> None:
        """Log how many examples are held out, and warn if they are too few or are all trained on."""
        division = self.division
        for split in SPLITS[1:]:
            count = count_examples(self.parts[split])
            if split in division.all_seen:
                log.warning(
                    "Every %s example is one that this run or an earlier stage trains on, so its figures are training "
                    "scores. For a true score, give data.%s other prompts.",
                    split,
                    split,
                )
            elif seen := division.seen.get(split):
                log.info("The %s scores leave out %s whose prompts are trained on.", split, counted(seen, "example"))
            if split == "valid" and count and not any(part.is_stream for part in self.parts[split]):
                if count < FEW_HELD_OUT:
                    message = "Validation has only %s, too few to mean much. Add data, or set data.valid."
                    log.warning(message, counted(count, "example"))
                elif not self._data.valid:
                    log.info("Held out for validation, by %s: %s.", self._data.split_by, counted(count, "example"))


def _report_counts(compiled: CompiledSource, reply_tokens: int) -> None:
    name, store, truncated = compiled.source.name, compiled.store, compiled.truncated(reply_tokens)
    unit = "document" if compiled.usable is None else compiled.unit
    why = compiled.why_skipped + " or not all of its pictures" * bool(store.pictures)
    if compiled.lengths.truncates:
        why += " within data.seq_len"
    elif compiled.lengths.context and compiled.usable is not None:
        why += f" within {compiled.lengths}" if reply_tokens else f", or longer than {compiled.lengths}"
    log.log(
        logging.WARNING if truncated or compiled.skipped else logging.INFO,
        f"Data: %s ({store.shape}): {counted(compiled.documents, unit)}, {counted(len(store.tokens), 'token')}; "
        f"{truncated:,} {compiled.when_cut}, {compiled.skipped:,} skipped{f' ({why})' if compiled.skipped else ''}",
        name,
    )
    if store.labels is not None and compiled.examples_in_a_row == 1:
        good = int(store.labels[compiled.usable].sum())
        bad = compiled.documents - compiled.skipped - good
        level = logging.INFO if good and bad else logging.WARNING
        log.log(level, "%s: %d are labelled true, and %d false.", name, good, bad)
