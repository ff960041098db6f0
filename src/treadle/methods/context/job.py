"""The training rows, the global batch size and the number of steps of a run, which follow from its data."""

import logging
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from statistics import fmean
from typing import Any

import numpy as np

from treadle.checkpoint.own_text import OwnText
from treadle.data.batching.order import Blend, Epochs
from treadle.data.batching.rows import Windows
from treadle.data.compiled import Rows
from treadle.data.corpus import Corpus
from treadle.data.store.encoding import cache_of
from treadle.data.store.prompts import Prompter
from treadle.errors import InputError
from treadle.files import content_hash
from treadle.methods.context.frozen_models import FrozenModel
from treadle.model.loading.adapter_files import adapter_weights
from treadle.model.loading.config import Models
from treadle.model.loading.weights import base_fingerprint, variant_of
from treadle.recipe.schema import LARGEST_DERIVED_BATCH, USUAL_EVAL_BATCHES, Recipe, Ternary
from treadle.types import Traits
from treadle.wording import counted

log = logging.getLogger(__name__)

WANTED_STEPS = 100  # Automatic packing and batch sizes try to leave a run at least this many steps.
FEW_STEPS = 20  # A shorter run gets a warning.
FEWEST_DERIVED_PROMPTS = 4  # with fewer, many steps of RL have no signal
LONGEST_DERIVED_TERNARY_WARMUP = 1000
PICTURE_SETTINGS = ("image_root", "fetch_images", "image_cache_gib")
MOST_VALIDATIONS = 5
# Validation scores up to this share of the number of rows trained on. Scoring a row takes two fifths of the time of
# training on it, so validation then costs a tenth of the run.
SCORED_SHARE = 0.25
CHEAP_VALIDATION_TOKENS = 2048  # Even the shortest run scores this many tokens.
OWN_TEXT = "the float model's own text"  # the name of that source
OWN_SAMPLE_TOKENS = 256  # Many short samples cover more kinds of text than a few long ones.
EPOCH_OF_OWN_TEXT = 65_536  # the fewest tokens in an epoch of a run that has no data
MOST_OWN_TOKENS = 1 << 27  # Every rank holds them in memory. A longer run goes over them again.


@dataclass(frozen=True)
class Job:
    """The part of a run that is the same on any machine: which model trains on which data, and for how long.

    Rows are laid out only when they are first needed.
    """

    recipe: Recipe  # before the `auto` values that depend on the machine are chosen
    models: Models
    tokenizer: Any
    corpus: Corpus
    traits: Traits
    frozen_models: Sequence[FrozenModel]
    own_text: OwnText | None = None  # what the float model has written for `ternary.own_text`

    def with_own_text(self, text: OwnText) -> "Job":
        """Return the job with the float model's text. The data is not packed again, nor the inputs fingerprinted."""
        job, unaffected = replace(self, own_text=text), ("_packed_sources", "_data_sources", "fingerprints")
        vars(job).update({name: cached for name, cached in vars(self).items() if name in unaffected})
        return job

    @cached_property
    def packs(self) -> bool:
        """Whether several examples are packed into one row."""
        data = self.recipe.data
        if not self.corpus.kind.packs:
            return False
        has_streams = any(source.usable is None for source in self.corpus.sources)
        if data.pack != "auto" or has_streams:
            return bool(data.pack)
        # Micro-batches are packed either way, so one example to a row costs no speed.
        return sum(map(len, self._packed_sources)) * self._epochs >= WANTED_STEPS

    @cached_property
    def sources(self) -> list[Rows]:
        """The rows of each source that is trained on: the data's, and then any that the float model writes."""
        return [*(self._data_sources if self.own_share < 1 else ()), *([self._own_rows] if self.own_share else ())]

    @cached_property
    def dataset(self) -> Blend:
        if not self.own_share:
            return self.data_rows
        own = Epochs(self._own_rows, seed=None)  # Its samples are independent already.
        return self.data_rows.beside(own, self.own_share) if self.own_share < 1 else Blend([own], [1])

    @cached_property
    def data_rows(self) -> Blend:
        """The rows of `data.train` alone, in the order of training."""
        return self.corpus.blend(self._data_sources, self.recipe.seed)

    @property
    def own_share(self) -> float:
        """The share of the rows that the float model writes itself."""
        return float(self.recipe.ternary.own_text) if self.recipe.ternary else 0

    @property
    def own_tokens(self) -> int:
        """The number of tokens that the float model must write, for calibration and for training."""
        if not (settings := self.recipe.ternary) or not self.own_share:
            return 0
        wanted = self.own_share * max(self.total_rows * self._own_row_length, int(settings.calibration_tokens))
        return math.ceil(min(wanted, MOST_OWN_TOKENS) / self._own_row_length) * self._own_row_length + 1

    @property
    def epoch_rows(self) -> int:
        """The number of rows in one epoch, with any own text that goes with the data's rows."""
        if not self._data_sources:
            calibrated = int(self.recipe.ternary.calibration_tokens) if self.recipe.ternary else 0
            return math.ceil(max(EPOCH_OF_OWN_TEXT, 4 * calibrated) / self._own_row_length)
        return math.ceil(len(self.data_rows) / (1 - Fraction(str(self.own_share)) or 1))

    @property
    def global_batch(self) -> int:
        derived = 1 << max(0, (self._rows_by_length // WANTED_STEPS).bit_length() - 1)
        derived = max(derived, FEWEST_DERIVED_PROMPTS) if self.traits.sampling else derived
        return self.recipe.train.global_batch or min(LARGEST_DERIVED_BATCH, derived)

    @property
    def total_rows(self) -> int:
        """The number of rows that the whole run trains on, over all epochs."""
        return steps * self.global_batch if (steps := self.recipe.train.steps) else self._rows_by_length

    @cached_property
    def steps(self) -> int:
        return math.ceil(self.total_rows / self.global_batch)

    @cached_property
    def derived_keys(self) -> dict[str, Any]:
        """The values of the dotted keys that the recipe leaves to be derived from the data."""
        train, optim, ternary = self.recipe.train, self.recipe.optim, self.recipe.ternary
        return {
            "data.seq_len": self.models.seq_len,
            "data.system": self.corpus.chat_format.settings.system,
            "data.truncate": self.corpus.lengths.truncates,
            "data.split_by": self.recipe.data.split_by if self.corpus.has_examples else "position",
            "data.pack": self.packs,
            "train.global_batch": self.global_batch,
            "train.epochs": None if train.steps or train.rows else float(self._epochs),
            "optim.warmup_steps": optim.warmup_steps or math.ceil(Fraction(str(optim.warmup_ratio or 0)) * self.steps),
        } | ({"ternary.warmup_steps": ternary_warmup(ternary, self.steps)} if ternary else {})

    @cached_property
    def fingerprints(self) -> dict[str, str]:
        """A digest of the contents of each of the run's inputs, by the recipe key that names it."""
        recipe, prints, cache = self.recipe, self.corpus.fingerprints(), cache_of(self.recipe.data)
        if path := recipe.model.path:
            prints["model.path"] = base_fingerprint(path, cache, variant_of(path, self.models.config))
        if recipe.lora and recipe.lora.start_from:
            prints["lora.start_from"] = content_hash(adapter_weights(recipe.lora.start_from), cache)
        return prints | {each.key: each.fingerprint(cache) for each in self.frozen_models}

    def scored(self, split: str) -> dict[str, tuple[Rows, int]]:
        """Return each held-out source of a split by name, with the number of its first rows that are scored."""
        settings = self.recipe.eval
        sources = self.corpus.held_out(split, self.packs and not settings.rows)
        rows, batches = sum(map(len, sources.values())), settings.batches
        most = settings.rows or (USUAL_EVAL_BATCHES if batches == "auto" else batches or rows) * self.global_batch
        if batches == "auto" and split == "valid" and not settings.rows:
            cheap = math.ceil(CHEAP_VALIDATION_TOKENS / _mean_tokens(sources.values()))
            most = min(most, max(cheap, math.ceil(SCORED_SHARE * self.total_rows)))
        share = Fraction(min(rows, most), rows or 1)
        return {name: (source, math.ceil(len(source) * share)) for name, source in sources.items()}

    @cached_property
    def validation_interval(self) -> int | None:
        """The number of steps between validations, or None if only the last step is validated."""
        if (settings := self.recipe.eval).every != "auto":
            return settings.every
        scored = self.scored("valid").values()
        rows, count = sum(count for _, count in scored), MOST_VALIDATIONS
        # Patience counts validations, and RL's validation costs more than its rows say.
        is_plain = not (settings.patience or self.traits.sampling)
        if is_plain and (rows - 1) * _mean_tokens(source for source, _ in scored) > CHEAP_VALIDATION_TOKENS / 2:
            count = min(count, max(1, int(SCORED_SHARE * self.total_rows / rows)))
        return math.ceil(self.steps / count)

    @cached_property
    def prompter(self) -> Prompter:
        is_chat = bool(self.tokenizer.chat_template) and self.corpus.has_chats is not False
        size = self.models.grown_vocab_size or self.models.config.get_text_config().vocab_size
        return self.corpus.kind.prompter(self.corpus.chat_format, size, is_chat, self.recipe.data)

    @cached_property
    def _data_sources(self) -> list[Rows]:
        return self._packed_sources if self.packs else self.corpus.training_rows(False, self.recipe.seed)

    @cached_property
    def _own_rows(self) -> Windows:
        """The rows of the float model's own text. Until it is written they hold zeros, which serve for planning."""
        length = self.own_tokens
        tokens = self.own_text.tokens[:length] if self.own_text else np.broadcast_to(np.int32(0), length)
        return Windows(OWN_TEXT, tokens, self._own_row_length, ring=True)

    @cached_property
    def _own_row_length(self) -> int:
        """The length of a row of own text. It is that of the data's rows, so a share of rows is one of tokens too."""
        if self._data_sources:
            return min(self.models.seq_len, math.ceil(_mean_tokens(self._data_sources)))
        return self.models.seq_len if self.corpus.lengths.truncates else min(self.models.seq_len, OWN_SAMPLE_TOKENS)

    @cached_property
    def _packed_sources(self) -> list[Rows]:
        return self.corpus.training_rows(True, self.recipe.seed)

    @property
    def _epochs(self) -> Fraction:
        return Fraction(str(self.recipe.train.epochs or 1))

    @property
    def _rows_by_length(self) -> int:
        return self.recipe.train.rows or math.ceil(self.epoch_rows * self._epochs)

    @property
    def reply_tokens(self) -> int:
        """The number of tokens that each row must leave free for a sampled reply."""
        return self.traits.sampling.max_tokens if self.traits.sampling else 0

    @property
    def row_description(self) -> str:
        """A phrase for messages that says what one row holds, such as "one pair"."""
        if rollouts := self.traits.sampling:
            if self.traits.episode_tokens:
                longest = self.models.longest_example
                return f"one prompt with {rollouts.group_size} episodes of up to {longest:,} tokens"
            replies = f"{rollouts.group_size} replies" if rollouts.group_size > 1 else "a reply"
            return f"one prompt with {replies} of up to {rollouts.max_tokens:,} tokens"
        if not self.corpus.has_examples:
            return f"{self.sources[0].longest:,} tokens of text"
        if not self.packs:
            return f"one {self.corpus.kind.unit}"
        longer = ", or one longer example" if self.corpus.longest_example > self.models.seq_len else ""
        return f"up to {self.models.seq_len:,} tokens of packed examples{longer}"

    def report_data(self, counts: bool = True) -> None:
        self.corpus.report(counts, self.reply_tokens)
        if self.traits.episode_tokens:
            log.info("These prompts do not yet have the tools, or any text from an environment or agent.")

    def report(self) -> None:
        """Log the run's data and length, and warn of settings that will have no effect."""
        self.report_data()
        counts = self.dataset.counts(self.total_rows)
        epochs = [f"{count / len(rows):.3g} of {rows.source}" for count, rows in zip(counts, self.sources, strict=True)]
        length = f"{counted(self.steps, 'step')} of {counted(self.global_batch, 'row')}"
        log.info("Length: %s, each %s; epochs: %s", length, self.row_description, ", ".join(epochs))
        if "data.system" in self.recipe.stated_keys() and self.recipe.data.system and not self.corpus.template:
            log.warning("data.system has no effect on training: the data holds no chats.")
        for name in () if self.corpus.pictures else PICTURE_SETTINGS:
            is_changed = getattr(self.recipe.data, name) != type(self.recipe.data).model_fields[name].default
            if is_changed and f"data.{name}" in self.recipe.stated_keys():
                log.warning("data.%s has no effect: the data holds no pictures.", name)
        if (self.recipe.optim.warmup_steps or 0) > self.steps:
            log.warning("optim.warmup_steps is longer than the run, which will never reach optim.lr.")
        has_streams = any(part.is_stream for part in self.corpus.parts["train"])
        if not self.packs and has_streams:
            log.warning("data.pack=false applies to examples; running text is still cut into windows.")
        if self.recipe.data.shuffle_documents and not has_streams:
            log.warning("data.shuffle_documents applies to streams; data.shuffle orders examples.")
        if self.recipe.log.project and not {"wandb", "mlflow"} & set(self.recipe.log.to):
            log.warning("log.project has no effect unless log.to has wandb or mlflow.")
        if self.steps < FEW_STEPS:
            steps = counted(self.steps, "step")
            log.warning("Only %s, which may be too few. Raise train.epochs or train.steps if scores stay poor.", steps)


def _mean_tokens(sources: Iterable[Rows]) -> float:
    lengths = [len(source.row(number).input_ids) for source in sources for number in range(min(len(source), 16))]
    return fmean(lengths or [1])


def ternary_warmup(settings: Ternary, steps: int) -> int | None:
    """Return the number of steps over which the layers become ternary. Raise `InputError` if the run is shorter."""
    if settings.schedule == "constant":
        if settings.warmup_steps:
            log.warning("ternary.warmup_steps has no effect: with ternary.schedule=constant, λ is always 1.")
        return settings.warmup_steps
    if settings.warmup_steps is None:
        return min(LONGEST_DERIVED_TERNARY_WARMUP, steps // 4)
    if settings.warmup_steps > steps:
        raise InputError(
            f"The run would end at λ = {steps / settings.warmup_steps:.2g}, before the model is ternary: it has "
            f"{steps} steps, and ternary.warmup_steps is {settings.warmup_steps}. Lower that, or raise train.steps."
        )
    return settings.warmup_steps
