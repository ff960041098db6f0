"""`ModelWithLoss`, the module that backends wrap. It runs a transformers model on a batch, and passes the predictions
to a function that the objective supplies."""

import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import accumulate
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from treadle.errors import InputError, first_line
from treadle.model.architecture import backbone, has_score_head, language_model, output_head
from treadle.model.attention import packed as attention
from treadle.model.attention.both_ways import blocks_of
from treadle.model.attention.kv_cache import CacheStep, Span
from treadle.model.attention.recurrent import chunks_of, pack_recurrent_layers
from treadle.model.cpu.fused_layers import fuse_layers
from treadle.model.cpu.matmul import autocast
from treadle.model.cuda import fused_norms
from treadle.model.cuda.graphs import BackboneGraphs
from treadle.model.heads.chunked_loss import ChunkedHead, Head
from treadle.model.heads.predictions import ChunkedPredictions, LogitPredictions, Predictions
from treadle.model.parallel.context_parallel import JoinedPredictions, gathered_tokens, split_of
from treadle.model.shared_prefix import Repeats, Sharing, sharing_of
from treadle.model.unused_tokens import LEAST_SAVING, without_tails
from treadle.model.vision.encoder import Vision
from treadle.model.vision.layout import PictureLayout
from treadle.types import Batch, to_device


def _cross_entropy(predictions: Predictions) -> dict[str, Tensor]:
    return {"loss": predictions.cross_entropy()}


class ModelWithLoss(nn.Module):
    """A transformers model that takes a `Batch` and returns losses, or whatever else an objective asks for.

    With `packed` (the fast path), the backbone runs once on all the examples, and the output head runs only on the
    targets. Without it, the model's own forward pass runs on one example at a time.

    `companions` are frozen models, such as a teacher. They are submodules, so every backend places and shards them as
    it does the model.
    """

    def __init__(self, model: Any, packed: bool, dtype: torch.dtype) -> None:
        super().__init__()
        self.model = model
        self.companions: Any = nn.ModuleDict()
        # These functions are called in order on each block's modules, to load and convert their weights.
        self.loaders: list[Callable[[list[nn.Module]], None]] = []
        self.packed, self.compute_dtype = packed, dtype
        self.chunked_head = ChunkedHead.of(model.config.get_text_config())
        self.shares_prefix = True
        self.skips_unused_tokens = False  # If it does, the number of tokens varies from batch to batch.
        self.context: Any = None  # under context parallelism, the process group that shares each batch
        self.recomputes = False  # whether activation checkpointing is on
        self.even_rows = False  # whether the run's examples all have one length
        self.flex_windows: tuple[int, ...] = ()  # the sliding windows that train with FlexAttention; 0 is no window
        self.graphs: BackboneGraphs | None = None
        self.vision: Vision | None = None  # set if the model is to be given pictures
        self.revision = 0  # This rises whenever a user's hook may have changed what the model computes.
        self._has_router = has_router(model.config)
        self._options = {"use_cache": False} | ({"output_router_logits": True} if self._has_router else {})
        self._takes_positions = "position_ids" in inspect.signature(model.forward).parameters
        self._config = config = language_model(model).config.get_text_config()
        self._own_attention = config._attn_implementation
        self.frozen: dict[str, Tensor] = {}  # copies of the frozen weights, in a run that saves whole models
        if packed:
            inner = backbone(model)
            self._backbone = next(name for name, module in model.named_modules() if module is inner)
            self._attention_chunk = attention.mark_chunked_layers(inner, config)
            self._scales_by_position = bool(getattr(config, "attn_temperature_tuning", False))
            self._is_recurrent = pack_recurrent_layers(inner)
            language_model(model).set_attn_implementation(attention.NAME)
            fuse_layers(model)
            self._norms = fused_norms.fusable_norms(inner)
        self._has_score_head = has_score_head(model.config)
        if (packed or self._has_score_head) and not isinstance(head := output_head(model), Head):
            head.__class__ = Head

    @property
    def members(self) -> list["ModelWithLoss"]:
        """This wrapper, followed by those of its companions."""
        return [self, *self.companions.values()]

    @property
    def needs_whole_examples(self) -> bool:
        """Whether every example must be computed whole, which rules out shared prefixes and context parallelism."""
        return bool(not self.packed or self._attention_chunk or self._scales_by_position or self._is_recurrent)

    def packs(self, with_pictures: bool) -> bool:
        """Return whether examples take the fast path, which may hold for text and not for pictures."""
        return self.packed and not (with_pictures and self.vision and not self.vision.is_packed())

    def shares_prefix_on(self, device: torch.device) -> bool:
        """Return whether a prefix that several examples share is computed only once on this device."""
        if self.needs_whole_examples or self.context:
            return False
        # FlexAttention and cuDNN need the batch to keep its shape.
        keeps_shapes = device.type == "cuda" and (self.flex_windows or self.even_rows)
        return self.shares_prefix and not keeps_shapes

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.companions.eval()
        return self

    def forward(
        self,
        batch: Batch,
        ask: Callable[..., dict[str, Tensor]] = _cross_entropy,
        companions: Sequence[str] = (),
        cache: CacheStep | None = None,
    ) -> dict[str, Tensor]:
        """Return the result of calling `ask` on the predictions of the model and of the named companions.

        For a mixture of experts, the result also has the router's `aux_loss`. That loss is not a sum over tokens, so it
        is computed for each example and weighted by the example's number of targets. With a `cache`, each example
        continues the sequence that the KV cache holds for it.
        """
        with autocast(batch.input_ids.device, self.compute_dtype):
            if cache:
                with fused_norms.fused(self._norms if batch.input_ids.is_cuda else []):
                    return ask(self._cached(batch, cache))
            with torch.no_grad():  # Companions run first, before the model's activations take up memory.
                others = [self.companions[name]._predict(batch)[0] for name in companions]
            predictions, router_losses = self._predict(batch)
            answer = ask(predictions, *others)
        if not self._has_router:
            return answer
        weighted = [value * count for value, count in zip(router_losses, batch.target_counts, strict=True)]
        return answer | {"aux_loss": sum(weighted, torch.zeros((), device=batch.input_ids.device))}

    @contextmanager
    def unpacked(self) -> Iterator[None]:
        """Let the transformers model take its usual inputs, masks and KV cache included, in eval mode and without
        gradients."""
        was_training = self.training
        self.eval()
        try:
            with self._with_own_attention(), torch.no_grad(), torch.compiler.set_stance("force_eager"):
                yield
        finally:
            self.train(was_training)

    @contextmanager
    def _with_own_attention(self) -> Iterator[None]:
        before, self._config._attn_implementation = self._config._attn_implementation, self._own_attention
        try:
            yield
        finally:
            self._config._attn_implementation = before

    def _predict(self, batch: Batch) -> tuple[Predictions, list[Any]]:
        """Return the predictions, and each example's router loss."""
        if batch.pictures and not self.vision:
            raise InputError(f"A batch has pictures, and this {self.model.config.model_type} model was given no tower.")
        if self.context:
            return self._across_ranks(batch)
        if self.packs(bool(batch.pictures)):
            return self._packed(batch)
        with self._with_own_attention() if self.packed else nullcontext():
            return self._one_at_a_time(batch)

    def _packed(self, batch: Batch) -> tuple[Predictions, list[Any]]:
        """Predict on the fast path, with one pass of the backbone over all the examples."""
        whole = batch
        if self.skips_unused_tokens and not self._has_router:  # A router's loss counts every token.
            batch = without_tails(batch)
        pictures = self.vision.layout(whole, batch.lengths) if self.vision and batch.pictures else None
        graphs = self.graphs if self.training and torch.is_grad_enabled() else None
        if graphs and (hidden := graphs.hidden_states(batch)) is not None:
            hidden = hidden.index_select(0, batch.target_index) if len(batch.target_index) < len(hidden) else hidden
            return self._predictions(hidden, batch.target_ids), []
        ids, positions, targets = batch.input_ids, batch.position_ids, batch.target_index
        if sharing := sharing_of(batch, pictures and pictures.rows) if self.shares_prefix_on(ids.device) else None:
            ids, positions, targets = ids[sharing.kept], positions[sharing.kept], sharing.source[targets]
        bounds = self._boundaries(batch.lengths, ids.device, sharing)
        needed: Any = sharing.predicting if sharing else targets
        if self.skips_unused_tokens and 0 < len(needed) <= (1 - LEAST_SAVING) * len(ids):
            bounds = bounds._replace(needed=needed)
        if pictures and self.vision and self.vision.attends_both_ways:
            bounds = bounds._replace(pictures=_packed_picture_blocks(pictures, batch.lengths, sharing))
        options: dict[str, Any] = self._options | {"treadle_boundaries": bounds}
        if self._is_recurrent:
            options["treadle_chunks"] = chunks_of(batch.lengths, ids.device)
        output = self._run_backbone(ids, positions, options, pictures, sharing.kept_on_host if sharing else None)
        hidden = output.last_hidden_state[0]
        if sharing or len(targets) < len(hidden):
            hidden = hidden.index_select(0, targets)
        predictions = self._predictions(hidden, batch.target_ids, sharing.repeats if sharing else None)
        if not self._has_router:
            return predictions, []
        by_layer = [each.index_select(0, sharing.source) if sharing else each for each in output.router_logits]
        return predictions, self._router_losses(batch, by_layer)

    def _across_ranks(self, batch: Batch) -> tuple[Predictions, list[Any]]:
        """Predict under context parallelism, where this rank computes only its share of the batch's tokens."""
        split = split_of(batch, self.context)
        bounds = attention.boundaries(split.lengths, batch.input_ids.device, split.pieces)
        bounds = bounds._replace(split=split, keeps_keys=self.recomputes or not torch.is_grad_enabled())
        options = self._options | {"treadle_boundaries": bounds}
        pictures = self.vision.layout(batch, batch.lengths) if self.vision and batch.pictures else None
        ids, positions = batch.input_ids[split.tokens], batch.position_ids[split.tokens]
        output = self._run_backbone(ids, positions, options, pictures, split.tokens.cpu().numpy() if pictures else None)
        hidden = output.last_hidden_state[0].index_select(0, split.target_index)
        own = self._predictions(hidden, batch.target_ids[split.targets])
        by_layer = [gathered_tokens(each, split) for each in output.router_logits] if self._has_router else []
        router_losses = self._router_losses(batch, by_layer) if by_layer else []
        return JoinedPredictions(own, split, len(batch.target_ids)), router_losses

    def _predictions(self, hidden: Tensor, targets: Tensor, repeats: Repeats | None = None) -> ChunkedPredictions:
        return ChunkedPredictions(output_head(self.model), self.chunked_head, hidden, targets, repeats)

    def _run_backbone(
        self,
        ids: Tensor,
        positions: Tensor,
        options: dict[str, Any],
        pictures: PictureLayout | None,
        taken: np.ndarray | None = None,
    ) -> Any:
        """Run the text backbone. `taken` says which tokens of the pictures' layout `ids` are, if they are not all."""
        inputs = {"input_ids": ids[None], "position_ids": positions[None]}
        if self.vision and (pictures or self.vision.is_in_every_pass):
            inputs = self.vision.backbone_inputs(ids, positions, pictures, slice(None) if taken is None else taken)
        return self.model.get_submodule(self._backbone)(**inputs, **options)

    def _cached(self, batch: Batch, cache: CacheStep) -> Predictions:
        """Predict during generation, reading and extending the KV cache."""
        ids, positions = batch.input_ids, batch.position_ids
        places = positions if self._scales_by_position else None
        bounds = attention.Boundaries(cache.offsets, None, 0, places=places, cache=cache, chunk=self._attention_chunk)
        if cache.pictures and self.vision and self.vision.attends_both_ways:
            bounds = bounds._replace(pictures=_cached_picture_blocks(cache.pictures, cache.spans))
        options: dict[str, Any] = {"use_cache": False, "treadle_boundaries": bounds}
        if self._is_recurrent:
            options["treadle_chunks"] = chunks_of(batch.lengths, ids.device, cache)
        hidden = self._run_backbone(ids, positions, options, cache.pictures).last_hidden_state[0]
        return self._predictions(hidden.index_select(0, batch.target_index), batch.target_ids)

    def _boundaries(
        self, lengths: tuple[int, ...], device: torch.device, sharing: Sharing | None
    ) -> attention.Boundaries:
        """Return the boundaries by which attention keeps the packed examples apart."""
        # Evaluation compiles nothing, and FlexAttention must be compiled.
        flex_windows = self.flex_windows if torch.is_grad_enabled() else ()
        bounds = attention.boundaries(lengths, device, sharing, self.even_rows, flex_windows)
        if size := self._attention_chunk:
            by_chunk = attention.boundaries(
                attention.chunk_lengths(lengths, size), device, None, self.even_rows, flex_windows
            )
            bounds = bounds._replace(by_chunk=by_chunk)
        if self._scales_by_position:
            bounds = bounds._replace(places=to_device(torch.cat([torch.arange(length) for length in lengths]), device))
        return bounds

    def _router_losses(self, batch: Batch, router_logits: Sequence[Tensor]) -> list[Tensor]:
        """Return each example's load-balancing loss, computed by the architecture's own function."""
        balance = sys.modules[type(self.model).__module__].load_balancing_loss_func
        by_example = zip(*(layer.split(batch.lengths) for layer in router_logits), strict=True)
        # Without a mask, transformers counts tokens with `bincount`, which waits for the device.
        masks = torch.ones_like(batch.input_ids[None]).split(batch.lengths, 1)
        sizes = expert_count(self._config), self._config.num_experts_per_tok
        return [balance(layers, *sizes, mask) for layers, mask in zip(by_example, masks, strict=True)]

    def _one_at_a_time(self, batch: Batch) -> tuple[Predictions, list[Any]]:
        """Predict with the model's own forward pass, which is called once for each example.

        Under a score head that is the backbone's pass, as the classifier's own would choose the scored token itself.
        """
        outputs, router_losses = [], []
        by_example = _slices(batch.lengths), _slices(batch.target_counts), batch.pictures or [()] * len(batch.lengths)
        for tokens, targets, pictures in zip(*by_example, strict=True):
            ids = batch.input_ids[None, tokens]
            # Positions are passed only if they are not 0, 1, 2 and so on, as a model such as RoBERTa counts otherwise.
            restarts = self._takes_positions and batch.position_ids[tokens.stop - 1] != ids.shape[1] - 1
            more = {"position_ids": batch.position_ids[None, tokens]} if restarts else {}
            more |= self.vision.own_inputs(ids, pictures) if self.vision else {}
            # Without a mask, transformers would take a reset of the positions for a new example.
            output = self._own_forward(input_ids=ids, attention_mask=torch.ones_like(ids), **more, **self._options)
            by_token = output.last_hidden_state if self._has_score_head else output.logits
            outputs.append(by_token[0, batch.target_index[targets] - tokens.start].float())
            router_losses.append(0 if getattr(output, "aux_loss", None) is None else output.aux_loss)
        joined = torch.cat(outputs) if outputs[1:] else outputs[0]
        if self._has_score_head:
            return self._predictions(joined, batch.target_ids), router_losses
        return LogitPredictions(joined, batch.target_ids), router_losses

    def _own_forward(self, **inputs: Any) -> Any:
        try:
            return (self.model.base_model if self._has_score_head else self.model)(**inputs)
        except (TypeError, ValueError, AttributeError) as error:  # Some models also need an image or audio.
            name = type(self.model).__name__
            given = "a picture" if "pixel_values" in inputs else "text"
            raise InputError(f"{name}'s own forward pass fails on {given}: {first_line(error)}") from error


def has_router(config: Any) -> bool:
    """Return whether the model has a load-balancing loss for its experts. Llama 4's configuration has the keys for one,
    but its model has no such loss."""
    text = config.get_text_config()
    if text.model_type == "llama4_text":
        return False
    return hasattr(text, "router_aux_loss_coef") and hasattr(text, "output_router_logits") and expert_count(text) > 1


def expert_count(text_config: Any) -> int:
    keys = "num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"
    return max(getattr(text_config, key, None) or 0 for key in keys)


def _packed_picture_blocks(pictures: PictureLayout, lengths: tuple[int, ...], sharing: Sharing | None) -> Tensor:
    """Return the blocks in which attention runs both ways, in a packed batch. A shared prefix has no queries."""
    sizes = np.array(lengths)
    shared = sharing.shared.numpy() if sharing else np.zeros_like(sizes)
    return blocks_of(pictures.runs, _starts(sizes - shared), _starts(sizes), shared)


def _cached_picture_blocks(pictures: PictureLayout, spans: Sequence[Span]) -> Tensor:
    """Return the blocks in which attention runs both ways, in a pass whose keys lie in the KV cache."""
    starts, _, past, new = np.array(spans).T
    runs = [(span, start + past[span], stop + past[span]) for span, start, stop in pictures.runs]
    return blocks_of(runs, _starts(new), starts, past)


def _starts(lengths: np.ndarray) -> np.ndarray:
    return lengths.cumsum() - lengths


def _slices(lengths: tuple[int, ...]) -> Iterator[slice]:
    return (slice(stop - length, stop) for stop, length in zip(accumulate(lengths), lengths, strict=True))
