"""A recipe on a machine: what `auto` means there, and whether it fits. No weights are needed."""

import bisect
import copy
import logging
import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from treadle import hardware
from treadle.data.rows import Windows
from treadle.errors import InputError, first_line
from treadle.inference.reward_model import reward_model_parameters, reward_models
from treadle.model.assembly import build_model, takes_packed
from treadle.model.config import Models
from treadle.model.cpu import kernels
from treadle.model.lora_targets import matching, names_targets
from treadle.model.self_check import idle_linears
from treadle.model.small_copy import keep_few_layers
from treadle.model.weights import kind_of
from treadle.planning.activations import BlockMemory, trace_blocks
from treadle.planning.gpu_memory import GpuMemoryModel
from treadle.planning.job import Job
from treadle.planning.memory import Footprint, MemoryModel
from treadle.recipe import Recipe
from treadle.types import IGNORE

log = logging.getLogger(__name__)

CPU_ACTIVATION_BYTES = 1 << 30  # past this, larger micro-batches are no faster
MOST_TOKENS = {"cpu": 2048, "mps": 8192, "cuda": 32_768}
USABLE_MEMORY = 0.8  # of the device, for what `auto` chooses; the rest is for errors and fragmentation
USABLE_GPU_MEMORY = 0.9  # where a trace leaves less room for error
SAMPLED_ROWS = 32
# About ten minutes on a small CPU, and five on a large GPU.
FLOPS_THAT_REPAY_COMPILING = {"cpu": 6e13, "cuda": 5e16}


@dataclass(frozen=True)
class Machine:
    device: str
    memory: int  # of one rank's device
    ranks: int
    has_bf16: bool
    can_compile: bool
    has_kernels: bool = False  # treadle's own, for CPUs

    @staticmethod
    def abilities(device: torch.device) -> tuple[bool, bool, bool]:
        return hardware.has_bf16(device), hardware.can_compile(device), device.type == "cpu" and bool(kernels.library())


@dataclass(frozen=True)
class Workload:
    """The shape of the data, in tokens."""

    longest_example: int  # or group, such as a pair
    longest_row: int
    mean_row: float
    context: float  # the length of the example that the average token is in
    target_share: float = 1.0
    step_rows: int | None = None
    total_rows: int | None = None
    ragged: bool = False  # whether the tokens in a micro-batch vary in number

    @classmethod
    def of(cls, job: Job) -> "Workload":
        rows = [job.dataset.row(index) for index in range(min(SAMPLED_ROWS, job.total_rows))]
        lengths = np.array([length for row in rows for length in row.lengths], float)
        longest = max(source.longest for source in job.sources)
        if rollouts := job.recipe.rollouts:  # a row is then one sample, and each is taken to be of the longest
            totals = np.minimum(lengths + rollouts.max_tokens, job.models.seq_len)
            longest, size = min(longest + rollouts.max_tokens, job.models.seq_len), rollouts.group_size
            shape = float(totals.mean()), float(totals.mean()), float(1 - lengths.sum() / totals.sum())
            return cls(longest, longest, *shape, size * job.global_batch, size * job.total_rows, ragged=True)
        return cls(
            longest_example=longest,
            longest_row=job.models.seq_len if job.packs else longest,
            mean_row=float(lengths.sum() / len(rows)),
            context=float(lengths @ lengths / lengths.sum()),
            target_share=float(sum(np.count_nonzero(row.labels != IGNORE) for row in rows) / lengths.sum()),
            step_rows=job.global_batch,
            total_rows=job.total_rows,
            ragged=job.recipe.data.reset_attention_mask or not all(isinstance(rows, Windows) for rows in job.sources),
        )

    @classmethod
    def without_data(cls, recipe: Recipe, seq_len: int) -> "Workload":
        """The most that data could ask."""
        train, batch = recipe.train, recipe.train.global_batch
        total_rows = train.steps * batch if train.steps and batch else train.rows
        if size := recipe.rollouts and recipe.rollouts.group_size:
            samples = batch and size * batch, total_rows and size * total_rows
            return cls(seq_len, seq_len, seq_len, seq_len, 1.0, *samples, ragged=True)
        row = seq_len * (2 if recipe.preference else 1)
        return cls(row, row, row, seq_len, 1.0, batch, total_rows)


@dataclass(frozen=True)
class Plan:
    asked: Recipe
    models: Models
    job: Job | None  # None without data
    footprint: Footprint
    machine: Machine
    workload: Workload
    packed: tuple[bool, ...]  # whether the model, and any teacher, can take the fast path
    recipe: Recipe  # with nothing left to `auto` but the micro-batch
    most_tokens: int | None = None  # in a micro-batch, once a larger one has run out of memory
    _traces: dict = field(default_factory=dict, repr=False, compare=False)  # shared with the variants that are tried

    @property
    def takes_many(self) -> bool:
        """Whether a micro-batch may hold several examples."""
        return all(self.packed)

    @property
    def dtype(self) -> torch.dtype:
        return hardware.DTYPES[self.recipe.train.precision]

    @property
    def micro_rows(self) -> int | None:
        rows = self.recipe.train.micro_batch
        return rows if self.takes_many and rows != "auto" else None

    @cached_property
    def micro_tokens(self) -> int:
        """The budget of a micro-batch that goes by tokens. 1 means one example at a time."""
        if not self.takes_many:
            return 1
        tokens = min(self.most_tokens or MOST_TOKENS[self.machine.device], self._tokens_that_fit())
        if self.machine.device == "cpu":
            # Groups fill a micro-batch less well, and what they share is not multiplied.
            room = CPU_ACTIVATION_BYTES * (2 if self.recipe.preference or self.recipe.rl else 1)
            tokens = min(tokens, max(512, room // self._memory.token_bytes()))
        tokens = max(1, tokens // 128 * 128)
        if self.machine.device == "cuda" and self.workload.step_rows:
            # They are of even size, and a step of fewer rows must not make a larger one than was planned.
            rows, length = self._rows_on_a_rank(), self.workload.longest_row
            tokens = min(tokens, math.ceil(rows / math.ceil(rows * length / tokens)) * length)
        return tokens

    @property
    def flops_per_token(self) -> float:
        return self.footprint.flops_per_token(self.workload.context, self.workload.target_share)

    @property
    def memory_by_part(self) -> dict[str, int]:
        return self._parts(self._largest_micro_batch())

    @property
    def peak_memory(self) -> int:
        return sum(self.memory_by_part.values())

    @property
    def fits(self) -> bool:
        return self.peak_memory <= self.machine.memory

    def summary(self) -> str:
        train, parallel = self.recipe.train, self.recipe.parallel
        backend = f"ZeRO-{parallel.zero_stage}" if parallel.zero_stage else parallel.backend
        place = train.device if backend == "single" else f"{self.machine.ranks} {train.device} ranks with {backend}"
        compile = "on" if train.compile else "by regions" if train.compile_regions else "off"
        return f"{place} in {train.precision}; {self.memory_settings()}; compile {compile}"

    def memory_settings(self) -> str:
        by_tokens = f"up to {self.micro_tokens:,} tokens" if self.micro_tokens > 1 else "one example"
        micro = f"{self.micro_rows} rows" if self.micro_rows else by_tokens
        return f"micro-batch {micro}; recompute {'on' if self.recipe.train.recompute else 'off'}"

    def smaller(self) -> "Plan | None":
        """Half the micro-batch, or once that is one example, recompute. What the user set stays as it is."""
        train, stated, tokens = self.asked.train, self.asked.stated_keys(), self._largest_micro_batch()
        if self.micro_rows and self._rows_in_a_micro_batch() > 1 and "train.micro_batch" not in stated:
            return replace(self, recipe=self.recipe.replace({"train.micro_batch": self._rows_in_a_micro_batch() // 2}))
        if not self.micro_rows and tokens > self.workload.longest_example:
            return replace(self, most_tokens=tokens // 2)
        if not self.recipe.train.recompute and (train.recompute == "auto" or "train.recompute" not in stated):
            return replace(self, recipe=self.recipe.replace({"train.recompute": True}), most_tokens=self.micro_tokens)
        return None

    def slower(self) -> "tuple[str, Plan] | None":
        """The next path down, for when this one fails its self-check, and what this one is called."""
        train, packed = self.recipe.train, self.packed
        if not (train.compile or train.compile_regions or any(packed)):
            return None
        changes: dict[str, Any] = {"train.compile": False}
        if not train.compile:
            changes["train.compile_regions"] = False
            packed = packed if train.compile_regions else (False,) * len(packed)
        name = (
            "Compiling blocks" if train.compile else "Compiling regions" if train.compile_regions else "The fast path"
        )
        known = self.models, self.job, self.machine, self.workload, packed, self.footprint
        return name, choose_auto(self.asked.replace(changes), *known)

    def variant(self, changes: dict[str, Any], machine: Machine | None = None) -> "Plan | None":
        """The plan with these changes, or None if the recipe can't take them."""
        try:
            asked = self.asked.replace(changes)
            is_same_model = (asked.lora, asked.distill) == (self.asked.lora, self.asked.distill)
            known = self.packed, self.footprint if is_same_model else None, self._traces
            return choose_auto(asked, self.models, self.job, machine or self.machine, self.workload, *known)
        except InputError:
            return None

    @property
    def _uses_kernels(self) -> bool:
        return self.machine.has_kernels and self.takes_many and self.dtype in kernels.DTYPES

    @cached_property
    def _memory(self) -> MemoryModel:
        known = self.footprint, self.recipe, self.machine.ranks, self.dtype, not self.takes_many, self._uses_kernels
        block = self._block_memory() if self.machine.device == "cuda" else None
        return GpuMemoryModel(*known, block=block) if block else MemoryModel(*known)

    def _block_memory(self) -> BlockMemory | None:
        train, holds_dtype = self.recipe.train, self.recipe.parallel.backend in ("fsdp", "deepspeed")
        tokens = self.workload.longest_example
        how = self.dtype, holds_dtype, tokens, self.packed[0], train.compile is True, train.compile_regions is True
        if (key := (self.recipe.lora is None, *how)) not in self._traces:
            config = copy.deepcopy(self.models.config)
            keep_few_layers(config.get_text_config())
            try:
                alone = self.recipe.replace({"distill": None} | ({"lora.start_from": None} if self.recipe.lora else {}))
                self._traces[key] = trace_blocks(build_model(alone, replace(self.models, config=config))[0].model, *how)
            except Exception as error:  # any architecture, so any failure
                if None not in self._traces.values():
                    log.info("Memory is estimated roughly, as this model can't be traced: %s", first_line(error))
                self._traces[key] = None
        return self._traces[key]

    def _largest_micro_batch(self) -> int:
        """Its size in tokens."""
        workload = self.workload
        tokens, length = self._rows_in_a_micro_batch() * workload.longest_row, workload.longest_example
        if self.micro_rows:
            return tokens
        if workload.ragged:
            return min(tokens, max(self.micro_tokens, length))
        rows = tokens // length
        micro_batches = math.ceil(rows / max(1, self.micro_tokens // length))
        return math.ceil(rows / micro_batches) * length  # as micro-batches are of even size

    def _parts(self, tokens: int) -> dict[str, int]:
        return self._memory.by_part(tokens, is_whole_step=tokens >= self._rows_on_a_rank() * self.workload.longest_row)

    @property
    def _usable_memory(self) -> float:
        return self.machine.memory * (USABLE_GPU_MEMORY if isinstance(self._memory, GpuMemoryModel) else USABLE_MEMORY)

    def _rows_on_a_rank(self) -> int:
        return math.ceil((self.workload.step_rows or 1 << 40) / self.machine.ranks)

    def _rows_in_a_micro_batch(self) -> int:
        return min(self._rows_on_a_rank(), self.micro_rows or self._rows_on_a_rank())

    def _tokens_that_fit(self) -> int:
        sizes = range(1, MOST_TOKENS[self.machine.device] + 1)
        return bisect.bisect(sizes, self._usable_memory, key=self._memory.peak)

    def _needs_recompute(self) -> bool:
        workload = self.workload
        tokens = self._rows_in_a_micro_batch() * workload.longest_row if self.micro_rows else workload.longest_example
        return self._memory.peak(tokens) > self._usable_memory

    def _repays_compiling(self) -> bool:
        # By the whole run's length, not what is left, so that a resumed run rounds the same way.
        flops = self.flops_per_token * (self.workload.total_rows or 0) * self.workload.mean_row / self.machine.ranks
        if self._uses_kernels and self.footprint.has_fused_layers:
            return False  # the CPU kernels leave it nothing to gain
        is_possible = self.takes_many and self.machine.can_compile and not self.recipe.model.load_in_4bit
        return is_possible and flops > FLOPS_THAT_REPAY_COMPILING.get(self.machine.device, math.inf)


def choose_auto(
    asked: Recipe,
    models: Models,
    job: Job | None,
    machine: Machine,
    workload: Workload,
    packed: tuple[bool, ...] | None = None,
    footprint: Footprint | None = None,
    traces: dict | None = None,
) -> Plan:
    """The last arguments are what an earlier plan of the same models has found out."""
    train, parallel, traces = asked.train, asked.parallel, {} if traces is None else traces
    precision = hardware.precision_for(train.precision, machine.device, machine.has_bf16, models.config)
    backend = parallel.implied_backend
    changes: dict[str, Any] = {
        "train.device": machine.device,
        "train.precision": precision,
        "parallel.backend": backend,
    } | (job.derived_keys if job else {})
    if backend == "deepspeed":
        changes["parallel.zero_stage"] = parallel.zero_stage or (1 if parallel.deepspeed_config else 3)
    footprint = footprint or _footprint(asked, models)
    members = [(models.config, footprint.head_is_adapted), (models.teacher_config, False)]
    packed = packed or tuple(
        takes_packed(config, models.seq_len, asked.model.trust_remote_code, head_is_adapted)
        for config, head_is_adapted in members
        if config
    )
    result = Plan(asked, models, job, footprint, machine, workload, packed, asked.replace(changes), None, traces)

    def choosing(key: str, value: Any) -> Plan:
        return replace(result, recipe=result.recipe.replace({key: value}))

    if backend == "auto":
        parts = MemoryModel(footprint, result.recipe, machine.ranks, result.dtype).by_part(0)
        is_small = asked.model.load_in_4bit or sum(parts.values()) - parts["runtime"] < machine.memory / 2
        result = choosing("parallel.backend", "single" if machine.ranks == 1 else "ddp" if is_small else "fsdp")
    if train.compile == "auto":
        result = choosing("train.compile", result._repays_compiling())
    if train.compile_regions == "auto":
        is_possible = machine.device == "cuda" and machine.can_compile and result.takes_many
        result = choosing("train.compile_regions", is_possible and not result.recipe.train.compile)
    if train.recompute == "auto":
        result = choosing("train.recompute", result._needs_recompute())
    return result


def check_layout(recipe: Recipe, ranks: int) -> None:
    parallel = recipe.parallel
    if parallel.backend == "single" and ranks > 1:
        raise InputError(f"The single backend can't use {ranks} processes. Choose ddp, fsdp or deepspeed.")
    if parallel.shard_size and ranks % parallel.shard_size:
        raise InputError(f"parallel.shard_size={parallel.shard_size} must divide the {ranks} processes.")


def _footprint(recipe: Recipe, models: Models) -> Footprint:
    model, *teacher = (member.model for member in build_model(recipe, models)[0].members)
    if recipe.lora and names_targets(recipe.lora.targets) and models.adapted_stacks is None:
        _require_called(model, recipe.lora.targets, idle_linears(models.config, recipe.model.trust_remote_code))
    judges = reward_models(recipe.rl.rewards if recipe.rl else ())
    in_judges = sum(reward_model_parameters(path, recipe.model.trust_remote_code) for path in judges)
    return replace(Footprint.of(model, *map(Footprint.of, teacher)), in_reward_models=in_judges)


def _require_called(model: Any, targets: list[str], idle: set[str]) -> None:
    adapted = [name for name, module in model.named_modules() if hasattr(module, "lora_A")]
    for target in targets:
        if (kinds := set(map(kind_of, matching(adapted, target)))) and kinds <= idle:
            raise InputError(
                f"lora.targets: the model never calls {target}, so its adapter would do nothing. Remove it."
            )
