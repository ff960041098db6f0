"""The records and protocols through which data, models, objectives and backends meet the training loop."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from treadle.pictures.decoding import Picture

IGNORE = -100
"""The label of a position that has no target, and so no loss."""


@dataclass(frozen=True)
class Row:
    """One unit of a step's batch: a window of running text, or one or more whole examples.

    A row of examples holds up to `seq_len` tokens, or else a single example that is longer.
    """

    source: str
    input_ids: np.ndarray
    labels: np.ndarray  # already shifted: labels[i] follows input_ids[i]
    position_ids: np.ndarray
    lengths: tuple[int, ...]  # the length of each example; attention never crosses from one to another
    group_sizes: tuple[int, ...] = ()  # how many examples in turn must share a micro-batch; by default, 1 each
    extras: tuple[Mapping[str, Any], ...] = ()  # any data that goes with each example, such as its other columns
    fields: Mapping[str, np.ndarray] = field(default_factory=dict)  # a float for each label, such as its advantage
    pictures: tuple[tuple[Picture, ...], ...] = ()  # those of each example, in the order of their tokens

    @property
    def groups(self) -> tuple[int, ...]:
        return self.group_sizes or (1,) * len(self.lengths)


class Dataset(Protocol):
    """The training rows in the order in which they are trained on. Each row is a pure function of its index."""

    def __len__(self) -> int:
        """Return the number of rows in one epoch."""

    def row(self, index: int) -> Row:
        """Return the row at `index`. Indices past the end of the first epoch go on into the next."""


@dataclass(frozen=True)
class Batch:
    """The micro-batch for one forward pass. Its examples are packed end to end, with no padding."""

    input_ids: Tensor  # [tokens]
    position_ids: Tensor  # [tokens]
    target_index: Tensor  # [targets], the positions with a label; found on the host, to avoid a device sync
    target_ids: Tensor  # [targets]
    lengths: tuple[int, ...]  # the number of tokens in each example
    target_counts: tuple[int, ...]  # the number of targets in each example
    group_sizes: tuple[int, ...] = ()  # the number of examples in each group, such as a preference pair
    extras: tuple[Mapping[str, Any], ...] = ()  # any data that goes with each example, such as its other columns
    is_dummy: bool = False  # whether the batch is only there to keep this rank in step with the others
    on_host: "Batch | None" = None  # the batch's original on the CPU, once it has been moved to a device
    fields: Mapping[str, Tensor] = field(default_factory=dict)  # the rows' fields, each with a value for every target
    pictures: tuple[tuple[Picture, ...], ...] = ()  # those of each example, in the order of their tokens

    @property
    def tokens(self) -> int:
        return 0 if self.is_dummy else sum(self.lengths)

    def per_target(self, column: str) -> Tensor:
        """Return a value for each target: one of `fields`, or a numeric column of the data, repeated by example."""
        if column in self.fields:
            return self.fields[column]
        name = column.strip().lower()
        if lacking := [extras for extras in self.extras if name not in extras]:
            others = ", ".join(lacking[0]) or "none (rows of text keep theirs only with data.pack=false)"
            raise KeyError(f"an example has no {column}; its other columns are: {others}")
        values = np.array([float(extras[name]) for extras in self.extras], np.float32)
        return to_device(torch.from_numpy(values.repeat(self.target_counts)), self.target_ids.device)

    def to(self, device: torch.device) -> "Batch":
        if device.type == "cpu":
            return self
        moved: dict = {
            name: to_device(value, device) for name, value in vars(self).items() if isinstance(value, Tensor)
        }
        fields = {name: to_device(values, device) for name, values in self.fields.items()}
        return replace(self, on_host=self, fields=fields, **moved)


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a tensor from the host to `device`, without waiting for the work that is queued on a GPU."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


class StepBatches(NamedTuple):
    """One rank's micro-batches for a step, with any metrics of the step as a whole."""

    micro_batches: Sequence[Batch]  # Every rank must have the same number.
    sampled_tokens: int | None = None
    """The tokens sampled on all ranks, trained on or not. If set, this is the step's token count and denominator."""
    metrics: Mapping[str, float | None] = {}  # These go into the step's line of `metrics.jsonl`.


class RolloutSettings(NamedTuple):
    """How a method samples the replies that it trains on."""

    group_size: int  # the number of replies to each prompt
    max_tokens: int
    temperature: float = 1.0


class ScoreHead(NamedTuple):
    """A head that gives a few numbers for each example, in place of the vocabulary's logits for each token."""

    kind: str  # `reward`, `single` for one label, `multi` for several, or `number`
    labels: tuple[str, ...]  # the name of each output

    @property
    def group_size(self) -> int:
        """The number of examples that the loss compares with each other."""
        return 2 if self.kind == "reward" else 1


REWARD_HEAD = ScoreHead("reward", ("reward",))


@dataclass(frozen=True)
class Traits:
    """What the planner and the model must know about a method. The defaults are those of supervised training."""

    sampling: RolloutSettings | None = None  # If this is set, rows are prompts, which the model answers at each step.
    dropout: bool = True  # whether the model keeps its own dropout; `lora.dropout` always stays
    by_target: bool = False  # whether the objective reads each target's log-probability, and not only their sum
    has_groups: bool = False  # whether examples come in groups that share a prompt
    has_reference: bool = False  # whether every token also passes through a reference model, which `plan` counts
    needs_start: bool = False  # whether a resumed run must first rebuild the model as it was before step 1
    keeps_start_weights: bool = False  # whether a copy of the trainable weights stays in host memory
    scores_by_reward: bool = False  # whether the validation loss is a negated reward, and not a loss on examples
    headline: tuple[str, ...] = ()  # the metrics that say more than the loss, which progress lines show first
    head: ScoreHead | None = None  # If this is set, it replaces the head that predicts tokens.
    episode_tokens: int | None = None  # If samples are episodes, this is the most tokens that one adds to its prompt.
    updates: int = 1  # the number of optimizer steps on each step's batches

    @property
    def added_tokens(self) -> int:
        """The most tokens that sampling adds to a prompt."""
        return self.episode_tokens or (self.sampling.max_tokens if self.sampling else 0)


SUPERVISED = Traits()


class Loss(NamedTuple):
    """An objective's sums over one micro-batch. The loop divides them by the whole step's denominator."""

    total: Tensor  # what is minimised
    metrics: dict[str, Tensor]  # the sums to log, which always include "loss"
    terms: Mapping[str, Tensor] = {}  # for validation, the terms of some of those sums: one for each target or group


class Objective(Protocol):
    """A loss function. Calling it runs the model on one micro-batch."""

    is_per_token: bool = True  # whether its denominator is the targets, so that there is a perplexity

    def prepare(self, model: nn.Module, batches: Sequence[Batch], device: torch.device, ranks: Any) -> None:
        """Compute whatever depends on a whole step, or a whole held-out source. Every rank passes its own batches."""
        return

    def denominator(self, batch: Batch) -> int:
        """Return this batch's part of the count by which the step's sums are divided. This must not run the model."""

    def __call__(self, model: nn.Module, batch: Batch) -> Loss: ...


@dataclass(frozen=True)
class Trainee:
    """A model that is ready to be wrapped by a backend, and whose weights may not be loaded yet."""

    module: nn.Module  # its forward takes a Batch
    blocks: Sequence[nn.Module]  # the units of sharding
    materialize: Callable[[nn.Module], None]  # gives real weights to one block, or to all of `module` outside them
    named_parameters: Callable[[], dict[str, nn.Parameter]]  # under the names that checkpoints use
    uses_all_parameters: bool  # whether every forward pass is known to use every trainable parameter
    spread_experts: Callable[[nn.Module, Any], list[nn.Module]]  # leaves in a block only this rank's experts


OptimizerFactory = Callable[[Mapping[str, nn.Parameter]], list[torch.optim.Optimizer]]


@dataclass(frozen=True)
class Shard:
    """The part of a weight or optimizer tensor that one rank holds, as a range of the flattened tensor."""

    values: Tensor  # one-dimensional, and a view of the live state
    start: int
    shape: tuple[int, ...]  # the shape of the whole tensor
    saved_here: bool = True  # false where another rank saves the same range


class Update(NamedTuple):
    """The result of one optimizer step."""

    grad_norm: Tensor  # before clipping
    overflowed: bool  # fp16 gradients overflowed, so the weights were left alone


class Backend(Protocol):
    """Holds the weights and makes the updates, on one device or with DDP, FSDP or DeepSpeed.

    Every rank must make the same calls in the same order.
    """

    model: nn.Module
    device: torch.device

    def accumulating(self, last: bool) -> AbstractContextManager[object]:
        """Return the context for one micro-batch's forward and backward passes. `last` marks the step's last one."""

    def backward(self, loss: Tensor) -> None:
        """Backpropagate `loss`. Gradients are summed, not averaged, over micro-batches and ranks."""

    def step(self, lr: float) -> Update:
        """Clip the gradients, update the weights and clear the gradients."""

    def gathered(self) -> AbstractContextManager[object]:
        """Return the context for a forward pass that calls the transformers model directly, bypassing `model`."""

    def unsharded(self, fits: Callable[[int], bool]) -> AbstractContextManager[bool]:
        """Return a context that gathers all sharded weights at once, if the backend can and their size `fits`.

        It yields whether it has. The model then runs on each rank alone, without gradients.
        """

    def shards(self) -> dict[str, Shard]:
        """Return this rank's part of the trainable weights and optimizer state."""

    def counters(self) -> dict[str, float]:
        """Return the state that is not in the shards: the number of updates and the loss scaler's values."""

    def restore(self, read_into: Callable[[dict[str, Shard]], None], counters: Mapping[str, float]) -> None: ...

    def rewrite(self, change: Callable[[dict[str, Shard]], None]) -> None:
        """Overwrite weights or optimizer state outside an optimizer step, as when loading saved weights.

        `change` is called with what `shards` returns, and edits those tensors in place. The backend then refreshes any
        other copy that the model runs on, such as DeepSpeed's 16-bit copy of its fp32 master weights.
        """

    def full_tensor(self, name: str) -> Tensor:
        """Gather one whole parameter from all ranks, and return it on the CPU."""


@dataclass
class Progress:
    """How far a run has come. Checkpoints store it."""

    step: int = 0
    tokens: int = 0
    seconds: float = 0.0
    empty_steps: int = 0
    overflow_steps: int = 0
    best_loss: float | None = None  # the loss of `best/`, or the negative of the metric that chose it
    stale_validations: int = 0  # the number of validations since the one that chose `best/`
    validations: int = 0  # the number of validations among which `best/` was chosen
    measure_changed: bool = False  # whether scoring has changed, so that the next validation starts a new comparison
    owes_validation: bool = False  # whether this step's validation failed, so that a resumed run does it first
    owed_line: dict[str, Any] | None = None  # that step's train line, which the hooks have yet to see


@dataclass(frozen=True)
class Step:
    """The token count, duration and metrics of one step. `metrics` is empty if the step had nothing to report."""

    tokens: int
    seconds: float
    metrics: dict[str, Any] = field(default_factory=dict)
