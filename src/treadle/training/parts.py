"""What the loop is given: the placed model, its objective, its batches and its writer."""

import logging
from dataclasses import dataclass

import torch

from treadle.backends.deepspeed_config import DeepSpeedFile
from treadle.checkpoint.metadata import ModelMetadata
from treadle.data.batches import Batcher
from treadle.data.corpus import cache_of
from treadle.distributed.ranks import Ranks
from treadle.export.card import shareable
from treadle.export.folder import ModelWriter
from treadle.export.formats import report_exports
from treadle.model.ternary.choice import choose_layout
from treadle.model.ternary.layers import Quantizer
from treadle.model.weights import base_fingerprint, variant_of
from treadle.model.wrapper import NextToken, has_router
from treadle.objectives.distillation import Distillation
from treadle.planning.auto import Plan
from treadle.planning.job import Job
from treadle.recipe import Recipe
from treadle.training.build import place
from treadle.types import Backend, Objective

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Parts:
    recipe: Recipe  # fully resolved
    backend: Backend
    objective: Objective
    batcher: Batcher
    writer: ModelWriter
    quantizer: Quantizer | None
    plan: Plan


def fingerprints(job: Job) -> dict[str, str]:
    """The contents of a run's inputs, by the key that names each."""
    prints, cache = job.corpus.fingerprints(), cache_of(job.recipe.data)
    if path := job.recipe.model.path:
        prints["model.path"] = base_fingerprint(path, cache, variant_of(path, job.config))
    if job.recipe.distill:
        prints["distill.teacher"] = base_fingerprint(str(job.recipe.distill.teacher), cache)
    return prints


def build_parts(job: Job, plan: Plan, ranks: Ranks, device: torch.device, deepspeed_file: DeepSpeedFile) -> Parts:
    recipe, layout = plan.recipe, None
    if recipe.ternary:
        layout = choose_layout(job.config, recipe.ternary, recipe.train.precision, recipe.model.trust_remote_code)
        report_exports(job.config, job.tokenizer, layout, recipe.model.trust_remote_code)
    placed = place(plan, layout, ranks, device, deepspeed_file)
    backend, parallel = placed.backend, recipe.parallel
    batcher = Batcher(job.global_batch, plan.micro_rows, plan.micro_tokens, ranks, backend.data_rank, backend.data_size)
    objective = Distillation(job.config, recipe.distill) if recipe.distill else NextToken(job.config)
    if has_router(job.config) and not objective.router_weight:
        log.info("The router's aux_loss is logged but not minimised; model.config.output_router_logits=true adds it.")

    # The backend is stored as it was asked for, since `auto` follows the launch.
    recipe = recipe.replace({"parallel.backend": job.recipe.parallel.backend})
    template = job.corpus.template
    stop_tokens = [*template.closers, *template.call_closers] if template else []
    base_changes: dict = {"config": recipe.model.config, "vocab_size": job.grown_vocab_size} if recipe.lora else {}
    metadata = ModelMetadata(seq_len=job.seq_len, chat=job.corpus.has_chats, recipe=shareable(recipe), **base_changes)
    shards = (parallel.shard_size or ranks.world_size) if parallel.shards_weights else 1
    shard_bytes = 4 * plan.footprint.parameters // shards
    writer = ModelWriter(placed.model, job.tokenizer, placed.adapter_config, stop_tokens, metadata, shard_bytes)
    return Parts(recipe, backend, objective, batcher, writer, placed.quantizer, plan)
