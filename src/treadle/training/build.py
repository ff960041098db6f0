"""Checking a plan against the real devices, and building its model on a backend."""

import logging
from functools import partial

import torch

from treadle import hardware
from treadle.backends.ddp import Ddp
from treadle.backends.deepspeed import DeepSpeed, import_deepspeed
from treadle.backends.deepspeed_config import DeepSpeedFile
from treadle.backends.fsdp import Fsdp
from treadle.backends.single import Single
from treadle.distributed.ranks import Ranks
from treadle.errors import InputError, TreadleError, import_extra
from treadle.export.formats import log_export_formats
from treadle.inference.served import Served
from treadle.methods.context.learner import Learner
from treadle.metrics.trackers import require_trackers
from treadle.model import device_check
from treadle.model.architecture import backbone
from treadle.model.assembly import build_model, make_trainee
from treadle.model.cuda import graphs
from treadle.model.loading.snapshots import public_name
from treadle.model.loading.weights import embeddings_and_head, hidden_matrices
from treadle.model.lora.targets import adapted_kinds
from treadle.model.quantization import int8
from treadle.model.quantization.four_bit import preload_bitsandbytes
from treadle.model.quantization.fp8 import import_torchao
from treadle.model.quantization.ternary.choice import choose_layout
from treadle.optim import optimizer_factory
from treadle.planning.advice import advice_text, calibration_advice, gibibytes
from treadle.planning.auto import Machine, Plan
from treadle.planning.layout import check_layout, warn_of_idle_ranks
from treadle.recipe import Recipe
from treadle.training.vision import add_vision
from treadle.types import Backend

log = logging.getLogger(__name__)


def checked_machine(recipe: Recipe, ranks: Ranks, device: torch.device) -> Machine:
    """Return a `Machine` with the abilities that all ranks share.

    Raise `InputError` if the recipe asks for more. This comes before any data is read.
    """
    check_layout(recipe, ranks.world_size)
    for key in ("compile", "compile_regions"):
        if getattr(recipe.train, key) is True and not hardware.can_compile(device):
            raise InputError(f"train.{key}=true needs a C++ compiler and a CPU or CUDA device. Use train.{key}=false.")
    if recipe.train.tf32 and device.type != "cuda":
        log.warning("train.tf32 has no effect on %s.", device.type)
    if recipe.train.offload_activations is True and device.type != "cuda":
        log.warning("train.offload_activations saves nothing on %s, whose memory is the host's.", device.type)
    if recipe.train.fp8:
        import_torchao()
        if device.type == "mps" or (device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 9)):
            raise InputError("train.fp8 needs an Ada or Hopper GPU, or a later one. Use train.fp8=false.")
        if device.type == "cpu":
            log.warning("A CPU emulates train.fp8, which is slower than without it.")
    if recipe.train.int8:
        _check_int8(device)
    if recipe.parallel.implied_backend == "deepspeed":
        import_deepspeed(device)
    if recipe.model.load_in_4bit:
        preload_bitsandbytes()
        import_extra("bitsandbytes", "qlora")
    require_trackers(recipe)
    memory = min(ranks.gather(hardware.memory_bytes(device, ranks.local_size)))
    has_bf16, can_compile, has_kernels = map(all, zip(*ranks.gather(Machine.abilities(device)), strict=True))
    nodes, host = ranks.world_size // ranks.max(ranks.local_size), min(ranks.gather(hardware.total_host_memory()))
    return Machine(device.type, memory, ranks.world_size, has_bf16, can_compile, has_kernels, nodes, host)


def _check_int8(device: torch.device) -> None:
    if device.type != "cpu" and not int8.is_fast(device):
        raise InputError("train.int8 needs a CPU, or an NVIDIA GPU of Ampere or later. Use train.int8=false.")
    if not int8.is_fast(device):
        log.warning("This CPU has no fast int8 matmul, so train.int8 saves memory and costs time.")
    if not (error := int8.product_error(device)) < int8.MOST_ERROR:
        raise TreadleError(
            f"In the self-check on {device.type}, int8 products are {error:.0%} off. Use train.int8=false."
        )


def self_checked(plan: Plan, ranks: Ranks, device: torch.device) -> Plan:
    """Return the fastest plan, starting from this one, that passes the self-check on every rank's device.

    The self-check compares treadle's fast paths with the model's own forward pass. This also logs the chosen plan, and
    warns if it may not fit in memory.
    """
    while reason := next(filter(None, ranks.gather(_unsupported_reason(plan, device))), None):
        if not (slower := plan.slower()):
            raise TreadleError(
                f"Even the plainest path fails the self-check on {device.type} in {plan.recipe.train.precision}: "
                f"{reason}. Run `treadle doctor`, and try another train.precision or version of torch."
            )
        name, plan = slower
        log.warning("%s is turned off: in the self-check on %s, %s.", name, device.type, reason)
    model, footprint = plan.recipe.model, plan.footprint
    counts = f"{footprint.parameters:,} parameters, {footprint.trainable:,} trainable"
    counts += ", beside its frozen vision parts" if footprint.tower and model.train_vision != "all" else ""
    name = public_name(model.path or "") or ("from scratch" if model.config else str(model.preset))
    log.info("Model: %s (%s), %s", name, plan.models.config.model_type, counts)
    if plan.models.config.get_text_config() is not plan.models.config and not plan.models.processor:
        log.info("Only the language model trains. The rest, such as a vision tower, is kept as it is.")
    log.info("Running on %s", plan.summary())
    if tokens := plan.overlong_example:
        raise InputError(
            f"The longest example has {tokens:,} tokens, and a rank would need about "
            f"{gibibytes(plan.peak_memory)} for it, "
            f"of its {gibibytes(plan.machine.memory)}. Remove the longest rows, or set data.seq_len to cut them. "
            f"{advice_text(plan)}"
        )
    if not plan.fits:
        sizes = gibibytes(plan.peak_memory), gibibytes(plan.machine.memory)
        log.warning("A rank needs about %s, and has %s. %s", *sizes, advice_text(plan))
    elif not plan.fits_host:
        sizes = gibibytes(plan.host_memory), gibibytes(plan.machine.host_memory or 0)
        log.warning("A node needs about %s of host memory, and has %s. %s", *sizes, advice_text(plan))
    if not plan.calibration_fits:
        log.warning("There may be too little memory. %s", calibration_advice(plan))
    if settings := plan.recipe.ternary:
        config, trust = plan.models.config, model.trust_remote_code
        layout = choose_layout(config, settings, plan.recipe.train.precision, trust, report=True)
        if plan.job:
            log_export_formats(config, plan.job.tokenizer, layout, trust)
    if plan.recipe.train.fp8 and device.type == "cuda" and not plan.recipe.train.compile:
        log.warning("train.fp8 is likely to cost more time than it saves, as blocks are not compiled.")
    warn_of_idle_ranks(plan.recipe, ranks.world_size, plan.workload.step_rows)
    return plan


def _unsupported_reason(plan: Plan, device: torch.device) -> str | None:
    recipe, models, ragged = plan.recipe, plan.models, plan.workload.ragged
    reason = device_check.unsupported_reason(models.config, recipe, device, plan.packed[0], ragged, plan.traits)
    for (_, config), is_packed in zip(models.companions.values(), plan.packed[1:], strict=True):
        if not reason and config.model_type != models.config.model_type:
            plain = recipe.replace({"lora": None, "ternary": None, "model.load_in_4bit": False})
            reason = device_check.unsupported_reason(config, plain, device, is_packed, ragged)
    return reason


def build(plan: Plan, ranks: Ranks, device: torch.device) -> Learner:
    """Load the model, apply LoRA and the other transforms, and wrap it in the plan's backend with its optimizers."""
    recipe, models = plan.recipe, plan.models
    parallel, precision = recipe.parallel, recipe.train.precision
    if recipe.lora and models.grown_vocab_size:
        log.info("The tokenizer has new tokens, so the embeddings and head train too, and are saved with the adapter.")
    if device.type == "cuda":
        torch.backends.cuda.matmul.allow_tf32 = recipe.train.tf32
    hardware.tune_allocator(device, frugal=True)  # so that the memory used for loading is released
    wrapped, transforms = ranks.together(
        partial(
            build_model, recipe, models, device, plan.traits, plan.packed, plan.workload.ragged, plan.ternary_layout
        )
    )
    if recipe.lora:
        kinds = adapted_kinds(wrapped.model)
        log.info("LoRA adapts %s.", ", ".join(f"{count} of {kind}" for kind, count in kinds.items()))
    if parallel.context > 1:
        group = ranks.mesh.context_group(device)
        for member in wrapped.members:
            member.context = group
    if models.processor:
        add_vision(wrapped, plan, ranks)
    trainee = make_trainee(wrapped, ranks.together)
    muon_dtype = torch.bfloat16 if precision != "fp32" and plan.machine.has_bf16 else torch.float32
    matrices, embeddings = hidden_matrices(wrapped.model), embeddings_and_head(wrapped.model)
    optimizers = optimizer_factory(recipe.optim, trainee.named_parameters(), matrices, muon_dtype, embeddings)
    backend: Backend
    if parallel.backend == "deepspeed":
        config = DeepSpeedFile.read(parallel.deepspeed_config).config(recipe, plan.footprint.hidden)
        backend = DeepSpeed(trainee, optimizers, recipe, device, ranks.mesh, config)
    else:
        kind = {"single": Single, "ddp": Ddp, "fsdp": Fsdp}[parallel.backend]
        backend = kind(trainee, optimizers, recipe, device, ranks.mesh)
    if recipe.train.cuda_graphs and wrapped.needs_whole_examples:
        log.warning("CUDA graphs are turned off, as some layers of this model need the examples' lengths on the host.")
    elif recipe.train.cuda_graphs:
        inner, dtype = backbone(wrapped.model), wrapped.compute_dtype
        wrapped.graphs = graphs.BackboneGraphs(inner, dtype, plan.graph_tokens, graphs.Recorder())
    hardware.tune_allocator(device, frugal=parallel.shards_weights)
    served = Served(
        wrapped,
        device,
        ranks,
        sharded=backend.model if parallel.shards_weights else None,
        gathered=backend.gathered,
        unsharded=backend.unsharded,
        records_graphs=plan.records_decoding,
        is_training=True,
        resident_bytes=plan.resident_bytes,
    )
    return Learner(backend, wrapped, transforms, served)
