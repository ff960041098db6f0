"""The plan of a recipe on a machine: the value of each `auto` setting, and whether the run fits in memory.

No weights are needed.
"""

import bisect
import copy
import logging
import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from operator import attrgetter
from typing import Any

import numpy as np
import torch

from treadle import hardware
from treadle.errors import InputError, first_line
from treadle.evaluation.judge import parameters_of_judges
from treadle.methods import method_of
from treadle.methods.context.job import Job
from treadle.model.assembly import build_model, takes_packed
from treadle.model.cpu import kernels
from treadle.model.cuda.graphs import padded_tokens
from treadle.model.loading.config import Models
from treadle.model.loading.ternary_layout import TernaryLayout
from treadle.model.loading.weights import kind_of, matching
from treadle.model.long_rows import TILE_TOKENS
from treadle.model.lora.targets import names_targets
from treadle.model.quantization.int8 import int8_layers
from treadle.model.quantization.ternary.choice import choose_layout
from treadle.model.quantization.weight_formats import held_in_int8
from treadle.model.self_check.fast_path import uncalled_linear_kinds
from treadle.model.self_check.small_copy import keep_few_layers
from treadle.planning import graph_choice
from treadle.planning.layout import check_layout, check_model, check_vision
from treadle.planning.memory.activations import BlockMemory, trace_blocks
from treadle.planning.memory.calibration import CalibrationMemory, calibration_memory
from treadle.planning.memory.formulas import Footprint, MemoryModel
from treadle.planning.memory.sampling import SamplingMemory, largest_round, sampling_memory
from treadle.planning.memory.tower import tower_sizes
from treadle.planning.memory.traced_memory import TracedMemoryModel
from treadle.recipe import Recipe
from treadle.types import IGNORE, Traits

log = logging.getLogger(__name__)

CPU_ACTIVATION_BYTES = 1 << 30  # past this, larger micro-batches are no faster
MOST_TOKENS = {"cpu": 2048, "mps": 8192, "cuda": 32_768}
USABLE_MEMORY = 0.8  # the share of a device that `auto` may fill; the rest is for errors and fragmentation
USABLE_GPU_MEMORY = 0.9  # the same share on a GPU, where a traced estimate needs less room for error
TRACED_FROM = 0.5  # On a CPU, memory is traced only if the formulas give more than this share of it.
SAMPLED_ROWS = 32  # the number of rows from which the data's shape is estimated
# A run of this size takes about ten minutes on a small CPU, and five on a large GPU.
FLOPS_THAT_REPAY_COMPILING = {"cpu": 6e13, "cuda": 5e16}


@dataclass(frozen=True)
class Machine:
    """The hardware that a plan is made for, which need not be this machine."""

    device: str
    memory: int  # the bytes of memory on one rank's device
    ranks: int
    has_bf16: bool
    can_compile: bool
    has_kernels: bool = False  # whether treadle's own CPU kernels are available
    nodes: int = 1
    host_memory: int | None = None  # the bytes of host memory on one node

    @staticmethod
    def abilities(device: torch.device) -> tuple[bool, bool, bool]:
        """Return `has_bf16`, `can_compile` and `has_kernels` for a local device."""
        return hardware.has_bf16(device), hardware.can_compile(device), device.type == "cpu" and bool(kernels.library())


@dataclass(frozen=True)
class Workload:
    """The shape of the training data, as far as memory and speed depend on it. Lengths are in tokens."""

    longest_example: int  # A group, such as a preference pair, counts as one example.
    longest_row: int
    mean_row: float
    context: float  # the length of the example that the average token is in
    target_share: float = 1.0
    step_rows: int | None = None
    total_rows: int | None = None
    ragged: bool = False  # whether the tokens in a micro-batch vary in number

    @classmethod
    def of(cls, job: Job) -> "Workload":
        """Estimate the workload from the job's first rows."""
        rows = [job.dataset.row(index) for index in range(min(SAMPLED_ROWS, job.total_rows))]
        lengths = np.array([length for row in rows for length in row.lengths], float)
        longest = max(source.longest for source in job.sources)
        if rollouts := job.traits.sampling:  # A row is then one sample, assumed to have the longest possible reply.
            totals = np.minimum(lengths + job.traits.added_tokens, job.corpus.lengths.example)
            longest, size = min(longest + job.traits.added_tokens, job.corpus.lengths.example), rollouts.group_size
            shape = float(totals.mean()), float(totals.mean()), float(1 - lengths.sum() / totals.sum())
            return cls(longest, longest, *shape, size * job.global_batch, size * job.total_rows, ragged=True)
        return cls(
            longest_example=longest,
            longest_row=max(job.models.seq_len, longest) if job.packs else longest,
            mean_row=float(lengths.sum() / len(rows)),
            context=float(lengths @ lengths / lengths.sum()),
            target_share=float(sum(np.count_nonzero(row.labels != IGNORE) for row in rows) / lengths.sum()),
            step_rows=job.global_batch,
            total_rows=job.total_rows,
            ragged=job.recipe.data.reset_attention_mask or job.corpus.has_examples,
        )

    @classmethod
    def without_data(cls, recipe: Recipe, seq_len: int) -> "Workload":
        """Return the workload to assume when the data is not available, in which every row is full."""
        train, batch = recipe.train, recipe.train.global_batch
        total_rows = train.steps * batch if train.steps and batch else train.rows
        traits = method_of(recipe).traits
        if traits.sampling:
            size = traits.sampling.group_size
            samples = batch and size * batch, total_rows and size * total_rows
            return cls(seq_len, seq_len, seq_len, seq_len, 1.0, *samples, ragged=True)
        row = seq_len * (1 + traits.has_groups)
        return cls(row, row, row, seq_len, 1.0, batch, total_rows)


@dataclass(frozen=True)
class Plan:
    """A recipe with its `auto` settings resolved for one machine, and the estimates of memory that follow."""

    asked: Recipe  # the recipe before its `auto` settings were resolved
    models: Models
    job: Job | None  # None if the plan was made without the data
    footprint: Footprint
    machine: Machine
    workload: Workload
    packed: tuple[bool, ...]  # whether the model, and any teacher, can take the fast path
    recipe: Recipe  # with nothing left to `auto` but the micro-batch
    most_tokens: int | None = None  # a limit on a micro-batch's tokens, once a larger one has run out of memory
    _traces: dict = field(default_factory=dict, repr=False, compare=False)  # shared with the variants that are tried
    is_shown: bool = False  # whether `treadle plan` shows this plan, in which case a CPU's memory is always traced
    keeps_cache: bool = False  # whether the KV cache and the graphs of decoding stay in memory during a step

    @property
    def takes_many(self) -> bool:
        """Whether a micro-batch may hold several examples."""
        return all(self.packed)

    @cached_property
    def traits(self) -> Traits:
        return method_of(self.recipe).traits

    @cached_property
    def ternary_layout(self) -> TernaryLayout | None:
        """The choice of the layers that become ternary, if any do."""
        settings, trust = self.recipe.ternary, self.recipe.model.trust_remote_code
        return choose_layout(self.models.config, settings, self.recipe.train.precision, trust) if settings else None

    @property
    def dtype(self) -> torch.dtype:
        return hardware.DTYPES[self.recipe.train.precision]

    @property
    def micro_rows(self) -> int | None:
        """The number of rows in a micro-batch, or None if micro-batches are sized by `micro_tokens`."""
        rows = self.recipe.train.micro_batch
        return rows if self.takes_many and rows != "auto" else None

    @cached_property
    def micro_tokens(self) -> int:
        """The token budget of a micro-batch that is not sized in rows. A budget of 1 means one example at a time."""
        if not self.takes_many:
            return 1
        tokens = min(self.most_tokens or self._most_tokens, self._tokens_that_fit())
        if self.machine.device == "cpu":
            # Groups get twice the room, as they fill a micro-batch less well and share their prompt's tokens.
            room = CPU_ACTIVATION_BYTES * (1 + self.traits.has_groups)
            tokens = min(tokens, max(512, room // self._memory.token_bytes()) * self.recipe.parallel.context)
        tokens = max(1, tokens // 128 * 128)
        if self.machine.device == "cuda" and self.workload.step_rows:
            # Micro-batches are of even size, and a step of fewer rows must not make a larger one than was planned.
            rows, length = self._rows_on_a_rank(), self.workload.longest_row
            tokens = min(tokens, math.ceil(rows / math.ceil(rows * length / tokens)) * length)
        return tokens

    @property
    def flops_per_token(self) -> float:
        return self.footprint.flops_per_token(self.workload.context, self.workload.target_share)

    @property
    def graph_tokens(self) -> int:
        """The number of tokens in the largest micro-batch that runs as a CUDA graph."""
        host_bound = graph_choice.host_bound_tokens(self.flops_per_token, self.footprint.layers)
        largest = self._largest_micro_batch()
        return min(largest, host_bound) if self.asked.train.cuda_graphs == "auto" else largest

    @property
    def memory_by_part(self) -> dict[str, int]:
        """The bytes at the peak. Sampling counts as far as it stays during a step, or needs more than a step does."""
        parts = self._parts(self._largest_micro_batch())
        if not (needed := self.sampling_memory):
            return parts
        kept = needed.total - needed.working if self.keeps_cache else 0
        more = max(kept, self._between_steps() + needed.total - sum(parts.values()))
        return parts | ({"sampling": more} if more else {})

    @property
    def records_decoding(self) -> bool:
        """Whether the run replays its decoding from CUDA graphs, wherever that is possible."""
        return self.machine.device == "cuda" and self.asked.train.cuda_graphs is not False

    @cached_property
    def sampling_memory(self) -> SamplingMemory | None:
        """The memory of the largest round of rollouts or task metrics, or None if the run has neither."""
        rows, longest, rollouts = self.workload.step_rows, self.workload.longest_example, self.traits.sampling
        size = largest_round(self.recipe, self.models.config, self.job, rollouts, rows, longest, self.machine.ranks)
        if not size:
            return None
        size, free = size if self.packed[0] else replace(size, replies=1), self.machine.memory - self._between_steps()
        return sampling_memory(self._memory, size, free, self.records_decoding and self.packed[0])

    @property
    def resident_bytes(self) -> int:
        """The bytes of KV cache and cast weights that the engine may keep between rounds of sampling."""
        needed = self.sampling_memory
        return needed.cache + needed.weights if needed and self.keeps_cache else 0

    @property
    def peak_memory(self) -> int:
        return sum(self.memory_by_part.values())

    @property
    def fits(self) -> bool:
        return self.peak_memory <= self.machine.memory

    @property
    def overlong_example(self) -> int | None:
        """The length of the longest example if it is too long for memory where a row of `seq_len` fits, or None."""
        longest = self.workload.longest_example
        usual = Workload.without_data(self.recipe, self.models.seq_len).longest_example
        is_too_long = longest > usual and self._memory.peak(longest) > self.machine.memory >= self._memory.peak(usual)
        return longest if is_too_long else None

    @property
    def host_memory(self) -> int:
        """The peak bytes of host memory on one node. A background checkpoint takes more only if there is room."""
        on_gpu = self.machine.device == "cuda"
        of_a_rank = self._memory.host_peak(self._largest_micro_batch()) if on_gpu else self.peak_memory
        return math.ceil(self.machine.ranks / self.machine.nodes) * of_a_rank

    @property
    def fits_host(self) -> bool:
        return self.machine.host_memory is None or self.host_memory <= self.machine.host_memory

    @property
    def calibration_tokens(self) -> int:
        return int(self.recipe.ternary.calibration_tokens) if self.recipe.ternary else 0

    @property
    def calibration_memory(self) -> CalibrationMemory:
        return calibration_memory(self.footprint, self.calibration_tokens, self.machine.device)

    @property
    def calibration_fits(self) -> bool:
        """Whether calibration fits in memory. On a CPU it has the whole host, as the other ranks hold no model yet."""
        needed, machine = self.calibration_memory, self.machine
        fits_device = machine.device == "cpu" or needed.device <= machine.memory
        return fits_device and needed.host <= (machine.host_memory or math.inf)

    @property
    def own_text_fits(self) -> bool:
        """Whether one device holds the float model's weights, if that model is to write its own text."""
        writes = self.recipe.ternary and self.recipe.ternary.own_text
        return not writes or self.dtype.itemsize * self.footprint.parameters <= USABLE_MEMORY * self.machine.memory

    @property
    def micro_batches_in_a_step(self) -> int:
        """The number of micro-batches that each rank runs in a step, which is the gradient accumulation."""
        rows = self._rows_on_a_rank() if self.workload.step_rows else 1
        return math.ceil(rows * self.workload.mean_row / self._largest_micro_batch())

    def summary(self) -> str:
        """Describe the devices, backend, precision and memory settings in one line."""
        train, parallel = self.recipe.train, self.recipe.parallel
        backend = f"ZeRO-{parallel.zero_stage}" if parallel.zero_stage else parallel.backend
        place = train.device if backend == "single" else f"{self.machine.ranks} {train.device} ranks with {backend}"
        place += "".join(f", {key} {size}" for key in ("context", "experts") if (size := getattr(parallel, key)) > 1)
        precision = " and ".join([train.precision, *(kind for kind in ("fp8", "int8") if getattr(train, kind))])
        compile = "on" if train.compile else "by regions" if train.compile_regions else "off"
        return f"{place} in {precision}; {self.memory_settings()}; compile {compile}"

    def memory_settings(self) -> str:
        by_tokens = f"up to {self.micro_tokens:,} tokens" if self.micro_tokens > 1 else "one example"
        micro = f"{self.micro_rows} rows" if self.micro_rows else by_tokens
        train, names = self.recipe.train, {"tile_mlp": "MLP in tiles", "offload_activations": "activations offloaded"}
        names["cuda_graphs"] = "CUDA graphs"
        more = "".join(f"; {name}" for key, name in names.items() if getattr(train, key))
        more += "; KV cache kept" * self.keeps_cache
        return f"micro-batch {micro}; recompute {'on' if train.recompute else 'off'}{more}"

    def smaller(self) -> "Plan | None":
        """Return the next plan to try after running out of memory, or None if there is none.

        In turn, this frees the KV cache during steps, drops CUDA graphs, halves the micro-batch, and turns on
        recomputation (gradient checkpointing), activation offloading and tiled MLPs. It never changes a key that the
        user set.
        """
        if self.keeps_cache:
            return replace(self, keeps_cache=False)
        train, stated, tokens = self.asked.train, self.asked.stated_keys(), self._largest_micro_batch()
        if self.recipe.train.cuda_graphs and train.cuda_graphs == "auto":
            return self._with("train.cuda_graphs", False)
        if self.micro_rows and self._rows_in_a_micro_batch() > 1 and "train.micro_batch" not in stated:
            return self._with("train.micro_batch", self._rows_in_a_micro_batch() // 2)
        if not self.micro_rows and tokens > self.workload.longest_example:
            return replace(self, most_tokens=tokens // 2)
        keys = ["train.recompute"] if train.recompute == "auto" or "train.recompute" not in stated else []
        for key in keys + (self._keys_for_long_rows() if self._has_long_rows else []):
            if not attrgetter(key)(self.recipe):
                return replace(self._with(key, True), most_tokens=self.micro_tokens)
        return None

    def slower(self) -> "tuple[str, Plan] | None":
        """Return the name of the optimisation to turn off after a failed self-check, and the plan without it.

        Return None if this plan is already the plainest.
        """
        train, packed = self.recipe.train, self.packed
        changes = {"train.compile": False} | ({} if train.compile else {"train.compile_regions": False})
        if train.compile or train.compile_regions:
            name = "Compiling blocks" if train.compile else "Compiling regions"
        elif any(packed):
            name, packed = "The fast path", (False,) * len(packed)
        else:
            return None
        asked, footprint = self.asked.replace(changes), self.footprint if all(packed) else None
        return name, choose_auto(asked, self.models, self.job, self.machine, self.workload, packed, footprint)

    def variant(self, changes: dict[str, Any], machine: Machine | None = None) -> "Plan | None":
        """Return the plan with these changes to its recipe, or None if the result is not valid."""
        try:
            asked = self.asked.replace(changes)
            check_layout(asked, (machine or self.machine).ranks)
            checked = attrgetter("lora", "parallel.context", "parallel.experts", "train.tile_mlp")
            models = self.models if method_of(asked).frozen_models() else replace(self.models, companions={})
            is_same = checked(asked) == checked(self.asked) and len(models.companions) == len(self.models.companions)
            known = self.packed[: 1 + len(models.companions)], self.footprint if is_same else None, self._traces
            return choose_auto(asked, models, self.job, machine or self.machine, self.workload, *known)
        except InputError:
            return None

    def _with(self, key: str, value: Any) -> "Plan":
        """Return the plan with one key of its resolved recipe changed. Nothing else is chosen again."""
        return replace(self, recipe=self.recipe.replace({key: value}))

    @property
    def _uses_kernels(self) -> bool:
        return self.machine.has_kernels and self.takes_many and self.dtype in kernels.DTYPES

    @cached_property
    def _memory(self) -> MemoryModel:
        """The estimator of memory. It traces the model where accuracy matters, and otherwise uses formulas."""
        known = self.footprint, self.recipe, self.machine.ranks, self.dtype, not self.takes_many, self._uses_kernels
        rough, device, workload = MemoryModel(*known), self.machine.device, self.workload
        most = max(self._most_tokens, (self.micro_rows or 1) * workload.longest_row)
        is_near = device == "cpu" and (self.is_shown or rough.peak(most) > TRACED_FROM * self.machine.memory)
        block = self._block_memory() if device == "cuda" or is_near else None
        return TracedMemoryModel(*known, block=block) if block else rough

    def _block_memory(self) -> BlockMemory | None:
        """Trace a few of the model's blocks and return their memory, or None if they can't be traced."""
        train, holds_dtype = self.recipe.train, self.recipe.parallel.backend in ("fsdp", "deepspeed")
        tokens, tiles = self.workload.longest_example, train.tile_mlp is True
        setup = self.dtype, holds_dtype, tokens, self.packed[0], train.compile is True, train.compile_regions is True
        if (key := (self.recipe.lora is None, tiles, *setup)) not in self._traces:
            config = copy.deepcopy(self.models.config)
            keep_few_layers(config.get_text_config())
            try:
                alone = self.recipe.replace(
                    {"train.int8": False} | ({"lora.start_from": None} if self.recipe.lora else {})
                )
                model = build_model(alone, replace(self.models, config=config, companions={}))[0].model
                self._traces[key] = trace_blocks(model, *setup, tiles, self.machine.device, self._uses_kernels)
            except Exception as error:  # The model may be of any architecture, so it may fail in any way.
                if None not in self._traces.values():
                    log.info("Memory is estimated roughly, as this model can't be traced: %s", first_line(error))
                self._traces[key] = None
        return self._traces[key]

    def _largest_micro_batch(self) -> int:
        """Return the number of tokens in the largest micro-batch."""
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
        parts = self._memory.by_part(tokens, is_whole_step=tokens >= self._rows_on_a_rank() * self.workload.longest_row)
        if self.recipe.train.cuda_graphs is True:  # Graphs keep their activations, and gradients of their own.
            kept = self._memory.peak(padded_tokens(self.graph_tokens)) - self._memory.peak(0)
            parts["graphs"] = kept + 8 * self.footprint.trainable
        return parts

    @property
    def _step_peak(self) -> int:
        """The peak bytes of a training step alone. Each `auto` follows this, so that sampling changes none of them."""
        return sum(self._parts(self._largest_micro_batch()).values())

    def _between_steps(self) -> int:
        return self._memory.between_steps() + self._parts(self._largest_micro_batch()).get("graphs", 0)

    def _with_cache_kept(self) -> "Plan":
        """Return the plan that keeps the KV cache during steps if that fits and keeps the graphs, or else this plan.

        Weights that are gathered or quantised afresh spoil the graphs anyway. A run that samples only in validation
        would gain little, and its first step could not show that the cache leaves it too little room.
        """
        weights_move = self.recipe.parallel.shards_weights or self.recipe.ternary
        if not (self.traits.sampling and self.records_decoding and self.packed[0]) or weights_move:
            return self
        kept = replace(self, keeps_cache=True)
        return kept if kept.peak_memory <= self._usable_memory else self

    @property
    def _usable_memory(self) -> float:
        is_exact = self.machine.device == "cuda" and isinstance(self._memory, TracedMemoryModel)
        return self.machine.memory * (USABLE_GPU_MEMORY if is_exact else USABLE_MEMORY)

    def _rows_on_a_rank(self) -> int:
        return math.ceil((self.workload.step_rows or 1 << 40) * self.recipe.parallel.context / self.machine.ranks)

    def _rows_in_a_micro_batch(self) -> int:
        return min(self._rows_on_a_rank(), self.micro_rows or self._rows_on_a_rank())

    def _tokens_that_fit(self) -> int:
        sizes = range(1, self._most_tokens + 1)
        return bisect.bisect(sizes, self._usable_memory, key=self._memory.peak)

    @property
    def _most_tokens(self) -> int:
        return MOST_TOKENS[self.machine.device] * self.recipe.parallel.context

    @property
    def _has_long_rows(self) -> bool:
        return self.workload.longest_example > TILE_TOKENS * self.recipe.parallel.context

    def _keys_for_long_rows(self) -> list[str]:
        """Return the keys that are left to `auto` and could make room for a long row, the cheaper first."""
        is_possible = {
            "train.offload_activations": self.machine.device == "cuda" and self.recipe.train.recompute,
            "train.tile_mlp": self.footprint.has_dense_mlps and self._has_long_rows,
        }
        return [key for key, possible in is_possible.items() if possible and attrgetter(key)(self.asked) == "auto"]

    def _is_too_large(self) -> bool:
        """Return whether even the smallest micro-batch needs more than the usable memory."""
        workload = self.workload
        tokens = self._rows_in_a_micro_batch() * workload.longest_row if self.micro_rows else workload.longest_example
        return self._memory.peak(tokens) > self._usable_memory

    def _gains_by_graphs(self) -> bool:
        """Return whether CUDA graphs would speed up the run and still fit in memory.

        Graphs can't share prefixes, which saves preference tuning and RL more time than launching kernels costs them.
        """
        usual = min(self._largest_micro_batch(), self._rows_on_a_rank() * self.workload.mean_row)
        has_groups = self.traits.has_groups or self.traits.sampling
        return not has_groups and usual <= self.graph_tokens and self._step_peak <= self._usable_memory

    def _repays_compiling(self) -> bool:
        """Return whether `torch.compile` can be used on whole blocks, and would save more time than it takes."""
        # This uses the whole run's length, not what is left, so that a resumed run makes the same choice.
        flops = self.flops_per_token * (self.workload.total_rows or 0) * self.workload.mean_row / self.machine.ranks
        parallel, train = self.recipe.parallel, self.recipe.train
        if parallel.context > 1 or parallel.experts > 1 or train.tile_mlp:
            return False  # they cut a block's graph in pieces
        if train.fp8 and self.machine.device == "cuda":
            flops = math.inf  # its casts cost more than it saves, unless they are fused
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
    """Return the plan in which every `auto` setting has a value that suits the machine and the workload.

    `packed`, `footprint` and `traces` may come from an earlier plan of the same models, to save finding them again.
    """
    train, parallel, traces = asked.train, asked.parallel, {} if traces is None else traces
    precision = hardware.precision_for(train.precision, machine.device, machine.has_bf16, models.config)
    backend = parallel.implied_backend
    changes: dict[str, Any] = {
        "train.device": machine.device,
        "train.precision": precision,
        "parallel.backend": backend,
        "train.offload_activations": train.offload_activations is True,
        "train.tile_mlp": train.tile_mlp is True,
        "train.cuda_graphs": False,
    } | (job.derived_keys if job else {})
    if backend == "deepspeed":
        changes["parallel.zero_stage"] = parallel.zero_stage or (1 if parallel.deepspeed_config else 3)
    if train.fp8 and machine.device == "cuda" and precision != "bf16":
        raise InputError(
            f"On a GPU, train.fp8 gives its products in bf16, and not in {precision}. Set train.precision=bf16."
        )
    if not footprint or not packed:
        footprint, packed = _examine_models(asked, models, packed, machine.ranks)
        footprint = replace(
            footprint, tower=tower_sizes(asked, models, job.corpus) if job and models.processor else None
        )
    result = Plan(asked, models, job, footprint, machine, workload, packed, asked.replace(changes), None, traces)
    if backend == "auto":
        parts = MemoryModel(footprint, result.recipe, machine.ranks, result.dtype).by_part(0)
        is_small = sum(parts.values()) - parts["runtime"] < machine.memory / 2
        is_small |= bool(asked.model.load_in_4bit and asked.lora and asked.lora.dora)  # which FSDP can't take
        result = result._with("parallel.backend", "single" if machine.ranks == 1 else "ddp" if is_small else "fsdp")
    if train.compile == "auto":
        result = result._with("train.compile", result._repays_compiling())
    if train.compile_regions == "auto":
        is_possible = machine.device == "cuda" and machine.can_compile and result.takes_many
        result = result._with("train.compile_regions", is_possible and not result.recipe.train.compile)
    if train.recompute == "auto":
        result = result._with("train.recompute", train.offload_activations is True or result._is_too_large())
    if (keys := result._keys_for_long_rows()) and result._is_too_large():
        fewest_first = dict.fromkeys([*((key,) for key in keys), tuple(keys)])
        tried = [result.variant({key: key in chosen for key in keys}) for chosen in fewest_first]
        if enough := [plan for plan in tried if plan and not plan._is_too_large()]:
            return replace(next((plan for plan in enough if plan.fits_host), enough[0]), asked=asked)
        if tried[-1] and tried[-1]._step_peak <= machine.memory < result._step_peak:
            return replace(tried[-1], asked=asked)
    if train.cuda_graphs:
        unmet = graph_choice.unmet_requirement(result.recipe, models.config, result.takes_many)
        unmet = "data without pictures" if models.processor else unmet
        if unmet and train.cuda_graphs is True:
            raise InputError(f"train.cuda_graphs needs {unmet}. Use train.cuda_graphs=false.")
        if not unmet and (train.cuda_graphs is True or result._with("train.cuda_graphs", True)._gains_by_graphs()):
            result = result._with("train.cuda_graphs", True)
    return result._with_cache_kept()


def _examine_models(
    recipe: Recipe, models: Models, packed: tuple[bool, ...] | None, ranks: int
) -> tuple[Footprint, tuple[bool, ...]]:
    """Return the model's sizes, and whether it and any teacher can take the fast path.

    The models are built on the meta device. Raise `InputError` if the recipe asks for what they can't do.
    """
    wrapped, trust = build_model(recipe, models)[0], recipe.model.trust_remote_code
    footprints = {member.model: Footprint.of(member.model) for member in wrapped.members}
    model, *companions = footprints
    for each in (member.model for member in held_in_int8(recipe, wrapped)):
        layers: list[Any] = int8_layers(each, uncalled_linear_kinds(each.config, trust))[0]
        footprints[each] = replace(footprints[each], in_int8=sum(layer.weight.numel() for layer in layers))
    if recipe.lora and names_targets(recipe.lora.targets) and models.adapted_stacks is None:
        _require_called(model, recipe.lora.targets, uncalled_linear_kinds(models.config, trust))
    method = method_of(recipe)
    footprint = replace(
        footprints[model],
        companions=tuple(footprints[each] for each in companions),
        in_reward_models=sum(each.resident_parameters() for each in method.frozen_models())
        + parameters_of_judges([*recipe.eval.metrics, *method.code], recipe),
        start_weights=footprints[model].trainable * method.traits.keeps_start_weights,
    )
    members = [
        (models.config, footprint.head_is_adapted),
        *((each.config, False) for each in models.companions.values()),
    ]
    packed = packed or tuple(
        takes_packed(config, models.longest_sequence, trust, head_is_adapted, models.processor)
        for config, head_is_adapted in members
    )
    check_model(recipe, list(footprints), packed, ranks)
    if models.processor:
        check_vision(recipe, model, packed[0], ranks)
    return footprint, packed


def _require_called(model: Any, targets: list[str], idle: set[str]) -> None:
    """Raise `InputError` if one of `lora.targets` matches only layers that the forward pass never calls."""
    adapted = [name for name, module in model.named_modules() if hasattr(module, "lora_A")]
    for target in targets:
        if (kinds := set(map(kind_of, matching(adapted, target)))) and kinds <= idle:
            raise InputError(
                f"lora.targets: the model never calls {target}, so its adapter would do nothing. Remove it."
            )
