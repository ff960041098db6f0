"""The rows, batch and length of a run, settled from its data."""

import logging
import math
from dataclasses import dataclass, replace
from fractions import Fraction

from treadle.data.order import Blend
from treadle.data.rows import Examples, Windows
from treadle.errors import InputError
from treadle.planning.inputs import Inputs
from treadle.recipe.schema import Recipe, Ternary

log = logging.getLogger(__name__)

WANTED_STEPS = 100
FEW_STEPS = 20
LARGEST_DERIVED_BATCH = 16
LONGEST_DERIVED_TERNARY_WARMUP = 1000


@dataclass(frozen=True)
class Job(Inputs):
    """What is trained on what, for how long. It is the same on any machine."""

    sources: list[Windows | Examples]
    dataset: Blend
    global_batch: int
    total_rows: int

    @property
    def steps(self) -> int:
        return math.ceil(self.total_rows / self.global_batch)

    def report(self) -> None:
        self.corpus.report()
        counts = self.dataset.counts(self.total_rows)
        epochs = [f"{count / len(rows):.3g} of {rows.source}" for count, rows in zip(counts, self.sources, strict=True)]
        row = f"up to {self.seq_len:,} tokens" if self.recipe.data.pack else "one example"
        log.info(
            "Length: %s steps of %d rows, each %s; epochs: %s",
            f"{self.steps:,}",
            self.global_batch,
            row,
            ", ".join(epochs),
        )
        if (self.recipe.optim.warmup_steps or 0) > self.steps:
            log.warning("optim.warmup_steps is longer than the run, which will never reach optim.lr.")
        if not self.recipe.data.pack and any(isinstance(rows, Windows) for rows in self.sources):
            log.warning("data.pack=false applies to examples; running text is still cut into windows.")
        if self.recipe.data.shuffle_documents and not any(isinstance(rows, Windows) for rows in self.sources):
            log.warning("data.shuffle_documents applies to streams; data.shuffle orders examples.")
        if self.recipe.log.project and not {"wandb", "mlflow"} & set(self.recipe.log.to):
            log.warning("log.project has no effect unless log.to has wandb or mlflow.")
        if self.steps < FEW_STEPS:
            log.warning("Only %d steps: the model will change little. Raise train.epochs or train.steps.", self.steps)


def with_global_batch(recipe: Recipe, ranks: int, resuming: bool) -> Recipe:
    """Turn `train.accumulation` into the global batch. A resumed run keeps its own, and accumulation adapts."""
    train, stated = recipe.train, recipe.stated_keys()
    if not (passes := train.accumulation):
        return recipe
    changes: dict[str, int | None] = {"train.accumulation": None}
    micro = 1 if train.micro_batch == "auto" else train.micro_batch
    if not resuming and not train.global_batch:
        changes |= {"train.global_batch": micro * passes * ranks, "train.micro_batch": micro}
    elif not resuming and train.global_batch and "train.accumulation" in stated:
        if train.micro_batch == "auto":
            changes["train.micro_batch"] = math.ceil(train.global_batch / (passes * ranks))
        elif train.global_batch != micro * passes * ranks and "train.micro_batch" not in stated:
            log.warning("An accumulation of %d has no effect: it follows from the global batch.", passes)
        elif train.global_batch != micro * passes * ranks:
            raise InputError(
                f"The global batch is {train.global_batch}, but a micro-batch of {micro}, accumulation of {passes} and "
                f"{ranks} processes make {micro * passes * ranks}. Leave out the accumulation, and it is derived."
            )
    return recipe.replace(changes)


def settle(inputs: Inputs) -> Job:
    recipe, corpus = inputs.recipe, inputs.corpus
    train = recipe.train
    epochs = Fraction(str(train.epochs or 1))
    pack = recipe.data.pack is not False
    sources = corpus.training_rows(pack, recipe.seed)
    has_examples = all(source.usable is not None for source in corpus.sources)
    # Passes are packed either way, so one example to a row costs no speed.
    if (
        recipe.data.pack == "auto"
        and has_examples
        and not (train.global_batch or train.rows)
        and sum(map(len, sources)) * epochs < WANTED_STEPS
    ):
        pack = False
        sources = corpus.training_rows(pack, recipe.seed)
    dataset = corpus.blend(sources, recipe.seed)
    rows = train.rows or math.ceil(len(dataset) * epochs)
    global_batch = train.global_batch or min(
        LARGEST_DERIVED_BATCH, 1 << max(0, (rows // WANTED_STEPS).bit_length() - 1)
    )
    total_rows = train.steps * global_batch if train.steps else rows
    steps = math.ceil(total_rows / global_batch)
    warmup = math.ceil(Fraction(str(recipe.optim.warmup_ratio or 0)) * steps)
    recipe = recipe.replace(
        {
            "data.seq_len": inputs.seq_len,
            "data.pack": pack,
            "train.global_batch": global_batch,
            "train.epochs": None if train.steps or train.rows else float(epochs),
            "optim.warmup_steps": recipe.optim.warmup_steps or warmup,
        }
    )
    if recipe.ternary:
        recipe = recipe.replace({"ternary.warmup_steps": ternary_warmup(recipe.ternary, steps)})
    return Job(
        **vars(replace(inputs, recipe=recipe)),
        sources=sources,
        dataset=dataset,
        global_batch=global_batch,
        total_rows=total_rows,
    )


def ternary_warmup(settings: Ternary, steps: int) -> int | None:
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
