"""A recipe on a machine: what `auto` means there, whether it fits, and what to change if not. No weights are needed."""

import bisect
import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from treadle import hardware
from treadle.data.rows import Windows
from treadle.errors import InputError, first_line
from treadle.model.assembly import takes_packed
from treadle.model.config import with_vocabulary
from treadle.model.cpu import kernels
from treadle.model.self_check import keep_few_layers
from treadle.model.ternary.choice import choose_layout
from treadle.model.weights import build_empty, embedding_parameters
from treadle.planning.activations import BlockMemory, trace_blocks
from treadle.planning.gpu_memory import GpuMemoryModel
from treadle.planning.inputs import Blueprint
from treadle.planning.job import Job
from treadle.planning.memory import Footprint, MemoryModel
from treadle.recipe import Recipe
from treadle.types import IGNORE

log = logging.getLogger(__name__)

CPU_ACTIVATION_BYTES = 1 << 30  # past this, larger passes are no faster
MOST_TOKENS = {"cpu": 2048, "mps": 8192, "cuda": 32_768}
USABLE_MEMORY = 0.8  # of the device, for what `auto` chooses; the rest is for errors and fragmentation
USABLE_GPU_MEMORY = 0.9  # where a trace leaves less room for error
MOST_RANKS = 4096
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

    longest_example: int
    longest_row: int
    mean_row: float
    context: float  # the length of the example that the average token is in
    target_share: float = 1.0
    step_rows: int | None = None
    total_rows: int | None = None
    ragged: bool = False  # whether the tokens in a pass vary in number

    @classmethod
    def of(cls, job: Job) -> "Workload":
        rows = [job.dataset.row(index) for index in range(min(SAMPLED_ROWS, job.total_rows))]
        lengths = np.array([length for row in rows for length in row.lengths], float)
        longest = max(source.longest for source in job.sources)
        return cls(
            longest_example=longest,
            longest_row=job.seq_len if job.recipe.data.pack else longest,
            mean_row=float(lengths.sum() / len(rows)),
            context=float(lengths @ lengths / lengths.sum()),
            target_share=float(sum(np.count_nonzero(row.labels != IGNORE) for row in rows) / lengths.sum()),
            step_rows=job.global_batch,
            total_rows=job.total_rows,
            ragged=job.recipe.data.reset_attention_mask or not all(isinstance(rows, Windows) for rows in job.sources),
        )

    @classmethod
    def of_full_rows(cls, seq_len: int, step_rows: int | None = None, total_rows: int | None = None) -> "Workload":
        """For want of data, the most that it could ask."""
        return cls(seq_len, seq_len, seq_len, seq_len, 1.0, step_rows, total_rows)


@dataclass(frozen=True)
class Plan:
    asked: Recipe
    blueprint: Blueprint
    footprint: Footprint
    machine: Machine
    workload: Workload
    packed: tuple[bool, ...]  # whether the model, and any teacher, can take the fast path
    recipe: Recipe  # with nothing left to `auto` but the micro-batch
    most_tokens: int | None = None  # in a pass, once a larger one has run out of memory
    _traces: dict = field(default_factory=dict, repr=False, compare=False)  # shared with the variants that are tried

    @property
    def takes_many(self) -> bool:
        """Whether a pass may hold several examples."""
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
        """The budget of a pass that goes by tokens. 1 means one example at a time."""
        if not self.takes_many:
            return 1
        tokens = min(self.most_tokens or MOST_TOKENS[self.machine.device], self._tokens_that_fit())
        if self.machine.device == "cpu":
            tokens = min(tokens, max(512, CPU_ACTIVATION_BYTES // self._memory.token_bytes()))
        tokens = max(1, tokens // 128 * 128)
        if self.machine.device == "cuda" and self.workload.step_rows:
            # Passes are of even size, and a step of fewer rows must not make a larger one than was planned.
            rows, length = self._rows_on_a_rank(), self.workload.longest_row
            tokens = min(tokens, math.ceil(rows / math.ceil(rows * length / tokens)) * length)
        return tokens

    @property
    def flops_per_token(self) -> float:
        return self.footprint.flops_per_token(self.workload.context, self.workload.target_share)

    @property
    def memory_by_part(self) -> dict[str, int]:
        return self._parts(self._largest_pass())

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
        train, stated, tokens = self.asked.train, self.asked.stated_keys(), self._largest_pass()
        if self.micro_rows and self._rows_in_a_pass() > 1 and "train.micro_batch" not in stated:
            return replace(self, recipe=self.recipe.replace({"train.micro_batch": self._rows_in_a_pass() // 2}))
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
        return name, fit(
            self.asked.replace(changes), self.blueprint, self.machine, self.workload, packed, self.footprint
        )

    def advice_text(self) -> str:
        return "\n  ".join(["To need less:", *self.advice()])

    def advice(self) -> list[str]:
        """Changes that save memory. First come those that leave the run as it is, each on top of those before."""
        lines, best, settings = [], self, []
        for key, value in (("train.micro_batch", 1), ("train.recompute", True), *self._layouts()):
            if (tried := best._with({key: value})) and tried.peak_memory < 0.95 * best.peak_memory:
                best = tried
                settings += self._words(key, value)
                lines.append(f"{' '.join(settings)}: {best._verdict()}")
                if best.fits and not self.fits:
                    return lines
        for text, tried in best._larger_changes():
            if tried and tried.peak_memory < 0.95 * best.peak_memory:
                lines.append(f"{'that, with ' * bool(settings)}{text}: {tried._verdict()}")
        return lines or ["a smaller model, or a device with more memory"]

    def _words(self, key: str, value: Any) -> list[str]:
        """What to add to the command line for one change."""
        if key == "parallel.backend":
            return [f"--backend {value}"]
        words, stated = [f"{key}={str(value).lower()}"], self.asked.stated_keys()
        if key == "train.micro_batch" and self.asked.train.micro_batch != "auto":  # the global batch may follow from it
            if self.workload.step_rows and "train.global_batch" not in stated:
                words.append(f"train.global_batch={self.workload.step_rows}")
            words += ["train.accumulation=null"] * ("train.accumulation" in stated)
        return words

    def _layouts(self) -> Iterator[tuple[str, Any]]:
        if self.recipe.parallel.zero_stage:
            yield "parallel.zero_stage", 3
        elif self.machine.ranks > 1:
            yield "parallel.backend", "fsdp"
        if self.machine.device == "cuda":
            yield "parallel.offload", True

    def _larger_changes(self) -> Iterator[tuple[str, "Plan | None"]]:
        ranks, flag = self.machine.ranks, "" if self.recipe.parallel.shards_weights else " and --backend fsdp"
        while (ranks := 2 * ranks) <= MOST_RANKS:
            tried = self._with({"parallel.backend": "fsdp"} if flag else {}, replace(self.machine, ranks=ranks))
            if tried and tried.fits and tried.peak_memory < 0.95 * self.peak_memory:
                yield f"{ranks} devices of this size{flag}", tried
                break
        if self.recipe.lora:
            yield "model.load_in_4bit=true", self._with({"model.load_in_4bit": True})
        else:
            yield "LoRA (lora.r=16)", self._with({"lora.r": 16})
        if self.recipe.distill:
            yield "no teacher (distill=null)", self._with({"distill": None})
        if half := self.workload.longest_row // 2:
            shorter = replace(self.workload, longest_row=half, longest_example=min(half, self.workload.longest_example))
            yield f"data.seq_len={half}", replace(self, workload=shorter)._with({})

    def _with(self, changes: dict[str, Any], machine: Machine | None = None) -> "Plan | None":
        """None if the recipe can't take these changes."""
        try:
            asked = self.asked.replace(changes)
            is_same_model = (asked.lora, asked.distill) == (self.asked.lora, self.asked.distill)
            known = self.footprint if is_same_model else None, self._traces
            return fit(asked, self.blueprint, machine or self.machine, self.workload, self.packed, *known)
        except InputError:
            return None

    def _verdict(self) -> str:
        return gibibytes(self.peak_memory) + ("" if self.fits else ", still too much")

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
            config = with_vocabulary(self.blueprint.config, None)
            keep_few_layers(config.get_text_config())
            try:
                self._traces[key] = trace_blocks(_empty_model(self.recipe, self.blueprint, config), *how)
            except Exception as error:  # any architecture, so any failure
                if None not in self._traces.values():
                    log.info("Memory is estimated roughly, as this model can't be traced: %s", first_line(error))
                self._traces[key] = None
        return self._traces[key]

    def _largest_pass(self) -> int:
        """In tokens."""
        workload = self.workload
        tokens, length = self._rows_in_a_pass() * workload.longest_row, workload.longest_example
        if self.micro_rows:
            return tokens
        if workload.ragged:
            return min(tokens, max(self.micro_tokens, length))
        rows = tokens // length
        passes = math.ceil(rows / max(1, self.micro_tokens // length))
        return math.ceil(rows / passes) * length  # as passes are of even size

    def _parts(self, tokens: int) -> dict[str, int]:
        return self._memory.by_part(tokens, is_only_pass=tokens >= self._rows_on_a_rank() * self.workload.longest_row)

    @property
    def _usable_memory(self) -> float:
        return self.machine.memory * (USABLE_GPU_MEMORY if isinstance(self._memory, GpuMemoryModel) else USABLE_MEMORY)

    def _rows_on_a_rank(self) -> int:
        return math.ceil((self.workload.step_rows or 1 << 40) / self.machine.ranks)

    def _rows_in_a_pass(self) -> int:
        return min(self._rows_on_a_rank(), self.micro_rows or self._rows_on_a_rank())

    def _tokens_that_fit(self) -> int:
        sizes = range(1, MOST_TOKENS[self.machine.device] + 1)
        return bisect.bisect(sizes, self._usable_memory, key=self._memory.peak)

    def _needs_recompute(self) -> bool:
        workload = self.workload
        tokens = self._rows_in_a_pass() * workload.longest_row if self.micro_rows else workload.longest_example
        return self._memory.peak(tokens) > self._usable_memory

    def _repays_compiling(self) -> bool:
        # By the whole run's length, not what is left, so that a resumed run rounds the same way.
        flops = self.flops_per_token * (self.workload.total_rows or 0) * self.workload.mean_row / self.machine.ranks
        if self._uses_kernels and self.footprint.has_fused_layers:
            return False  # the CPU kernels leave it nothing to gain
        is_possible = self.takes_many and self.machine.can_compile and not self.recipe.model.load_in_4bit
        return is_possible and flops > FLOPS_THAT_REPAY_COMPILING.get(self.machine.device, math.inf)


def fit(
    asked: Recipe,
    blueprint: Blueprint,
    machine: Machine,
    workload: Workload,
    packed: tuple[bool, ...] | None = None,
    footprint: Footprint | None = None,
    traces: dict | None = None,
) -> Plan:
    train, parallel, traces = asked.train, asked.parallel, {} if traces is None else traces
    precision = hardware.precision_for(train.precision, machine.device, machine.has_bf16, blueprint.config)
    backend = parallel.implied_backend
    changes: dict[str, Any] = {
        "train.device": machine.device,
        "train.precision": precision,
        "parallel.backend": backend,
    }
    if backend == "deepspeed":
        changes["parallel.zero_stage"] = parallel.zero_stage or (1 if parallel.deepspeed_config else 3)
    footprint = footprint or _footprint(asked, blueprint)
    members = [(blueprint.config, footprint.head_is_adapted), (blueprint.teacher_config, False)]
    packed = packed or tuple(
        takes_packed(config, blueprint.seq_len, asked.model.trust_remote_code, head_is_adapted)
        for config, head_is_adapted in members
        if config
    )
    result = Plan(asked, blueprint, footprint, machine, workload, packed, asked.replace(changes), None, traces)

    def settled(key: str, value: Any) -> Plan:
        return replace(result, recipe=result.recipe.replace({key: value}))

    if backend == "auto":
        parts = MemoryModel(footprint, result.recipe, machine.ranks, result.dtype).by_part(0)
        is_small = asked.model.load_in_4bit or sum(parts.values()) - parts["runtime"] < machine.memory / 2
        result = settled("parallel.backend", "single" if machine.ranks == 1 else "ddp" if is_small else "fsdp")
    if train.compile == "auto":
        result = settled("train.compile", result._repays_compiling())
    if train.compile_regions == "auto":
        is_possible = machine.device == "cuda" and machine.can_compile and result.takes_many
        result = settled("train.compile_regions", is_possible and not result.recipe.train.compile)
    if train.recompute == "auto":
        result = settled("train.recompute", result._needs_recompute())
    return result


def check_layout(recipe: Recipe, ranks: int) -> None:
    parallel = recipe.parallel
    if parallel.backend == "single" and ranks > 1:
        raise InputError(f"The single backend can't use {ranks} processes. Choose ddp, fsdp or deepspeed.")
    if parallel.shard_size and ranks % parallel.shard_size:
        raise InputError(f"parallel.shard_size={parallel.shard_size} must divide the {ranks} processes.")


def gibibytes(size: float) -> str:
    return f"{size / 2**30:,.2f} GiB"


def _footprint(recipe: Recipe, blueprint: Blueprint) -> Footprint:
    trust = recipe.model.trust_remote_code
    model = _empty_model(recipe, blueprint, with_vocabulary(blueprint.config, blueprint.grown_vocab_size))
    teacher = Footprint.of(build_empty(blueprint.teacher_config, trust)) if recipe.distill else None
    return Footprint.of(model, teacher)


def _empty_model(recipe: Recipe, blueprint: Blueprint, config: Any) -> Any:
    trust = recipe.model.trust_remote_code
    model = build_empty(config, trust)
    if recipe.ternary and recipe.ternary.norm == "all":
        choose_layout(config, recipe.ternary, "fp32", trust, report=False).add_norms(model)
    if recipe.lora:
        from treadle.model.lora import add_adapters  # PEFT takes seconds to import

        with torch.device("meta"):
            add_adapters(model, recipe.lora, recipe.seed, str(recipe.model.path))
        for parameter in embedding_parameters(model) if blueprint.grown_vocab_size else ():
            parameter.requires_grad = True
    return model
