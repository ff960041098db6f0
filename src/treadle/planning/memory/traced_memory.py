"""An estimate of one rank's peak memory that is based on a trace of the model's blocks."""

from dataclasses import dataclass

from treadle.model.heads.chunked_loss import chunk_rows, vocabulary_padding
from treadle.planning.memory.activations import BlockMemory
from treadle.planning.memory.formulas import MemoryModel

ALLOCATOR_SLACK = 0.03  # the memory that CUDA's allocator reserves and can't use, as a share of that allocated
# What glibc leaves between a CPU's activations, as a share of them. Gradients that outlive a micro-batch pin more.
HEAP_HOLES, PINNED_HEAP_HOLES = 0.3, 0.8
MUON_COPIES = 5  # the copies of a matrix, in the compute dtype, that exist while Muon orthogonalises it


@dataclass(frozen=True, kw_only=True)
class TracedMemoryModel(MemoryModel):
    """Estimates the memory at each of the few moments in a step when it can peak, and takes the largest."""

    block: BlockMemory

    def by_part(self, tokens: int, is_whole_step: bool = False) -> dict[str, int]:
        state, tokens = self._state(), self._tokens_per_rank(tokens)
        gradients = state.pop("gradients")
        # DDP and DeepSpeed keep the gradients' buffers. Otherwise a step's first micro-batch starts with none.
        earlier = 0 if is_whole_step and self.recipe.parallel.backend in ("single", "fsdp") else gradients
        between_steps = gradients * (self.recipe.parallel.backend in ("ddp", "deepspeed"))
        pictures = {"pictures": self._kept_of_pictures(tokens)}
        moments = [
            {"gradients": earlier, "pictures": pictures["pictures"] + self._in_the_tower(tokens)},
            {"gradients": earlier} | self._gathering_outside_the_blocks(),
            {"gradients": earlier} | pictures | self._in_the_loss(tokens),
            {"gradients": earlier} | pictures | self._in_the_last_block(tokens),
            {"gradients": gradients} | pictures | self._in_the_first_block(tokens, bool(earlier)),
            {"gradients": gradients} | self._in_the_embeddings(bool(earlier)),
            {"gradients": gradients} | self._in_the_update(),
            {"gradients": between_steps} | self._validating(tokens),
        ]
        parts = max(
            (state | moment | {"runtime": state["runtime"] + self._slack(state | moment)} for moment in moments),
            key=lambda each: sum(each.values()),
        )
        return {name: int(value) for name, value in parts.items() if value}

    def _slack(self, parts: dict[str, float]) -> float:
        """Return the bytes that are lost to fragmentation in the allocator."""
        if self.recipe.train.device == "cuda":
            return ALLOCATOR_SLACK * (sum(parts.values()) - parts["runtime"])
        holes = PINNED_HEAP_HOLES if parts["gradients"] or self.recipe.lora else HEAP_HOLES
        return holes * parts.get("activations", 0) * self._heap_has_holes

    def _gathering_outside_the_blocks(self) -> dict[str, float]:
        """Return the memory while FSDP gathers the weights outside the blocks into a buffer, and copies them out."""
        model, is_fsdp = self.footprint, self.recipe.parallel.backend == "fsdp"
        buffer = (model.parameters - model.in_blocks) * self.dtype.itemsize - self._block_bytes(model)
        return {"working copies": self._gathered() + is_fsdp * buffer}

    def _in_the_loss(self, tokens: int) -> dict[str, float]:
        model, size = self.footprint, self.dtype.itemsize
        # Compiled, a chunk's logits and their gradient; else its scores and log-probabilities too, in fp32.
        per_logit = 2 * size + 8 * (not self._is_fused or self.whole_logits) + size * len(model.companions)
        per_logit = size * (1 + len(model.companions)) if self._is_in_place else per_logit
        head = model.head * model.head_trains * (4 + size * self._casts_weights)
        loss = self._logits(tokens) * per_logit + head + self._padded_head() + tokens * model.hidden * (4 + 2 * size)
        return {"working copies": self._copies(), "activations": self._kept(tokens), "loss": loss}

    def _in_the_last_block(self, tokens: int) -> dict[str, float]:
        recomputed = self.recipe.train.recompute is True
        return {
            "working copies": self._copies() + recomputed * self.block.weight_copies + self._block_gradients(),
            "activations": self._kept(tokens) + tokens * recomputed * self.block.kept + self._working(tokens),
            "loss": self._head_gradient(),
        }

    def _in_the_first_block(self, tokens: int, accumulates: bool) -> dict[str, float]:
        return {
            "working copies": self._gathered() + self.block.weight_copies + accumulates * self._block_gradients(),
            "activations": tokens * self.block.kept + self._working(tokens),
            "loss": accumulates * self._head_gradient(),
        }

    def _in_the_embeddings(self, accumulates: bool) -> dict[str, float]:
        model, size = self.footprint, self.dtype.itemsize
        if self.recipe.parallel.shards_weights:  # their gradients are copied to fp32 to be scattered
            return {"working copies": (model.trainable - model.trainable_in_blocks) * (size + 4)}
        # Tied, the head's gradient waits for the embeddings' own, and their sum is a third tensor.
        tensors = 2 * model.is_tied + accumulates
        return {"working copies": self._gathered() + tensors * model.trained_embeddings * self._held_size}

    def _in_the_update(self) -> dict[str, float]:
        is_muon = self.recipe.optim.name == "muon"
        return {"working copies": is_muon * MUON_COPIES * self.footprint.largest_matrix * self.dtype.itemsize}

    def _validating(self, tokens: int) -> dict[str, float]:
        """Return the memory during validation, where no activations are kept and nothing is compiled."""
        model, size = self.footprint, self.dtype.itemsize
        per_logit = size if self._is_in_place else size + 8 + 4 * model.caps_logits
        loss = self._logits(tokens, False) * per_logit + tokens * model.hidden * (4 + size)
        loss += model.head * model.head_trains * size * self._casts_weights + self._padded_head()
        in_a_block = tokens * (3 * self.block.widest + 4 * 4 * model.hidden)
        return {"working copies": self._gathered(), "validation": max(loss, in_a_block)}

    def _padded_head(self) -> int:
        """Return the bytes of the copy of a head whose vocabulary must be padded.

        A head that is cast needs no other.
        """
        model = self.footprint
        is_cast = model.head_trains and self._casts_weights
        is_copied = vocabulary_padding(model.vocabulary, self.recipe.train.device) and not is_cast
        return model.head * self.dtype.itemsize if is_copied else 0

    def _kept(self, tokens: int) -> float:
        """Return the bytes of the activations that all blocks together keep on the device for the backward pass."""
        train = self.recipe.train
        per_block = self.block.input if train.recompute is True else self.block.kept
        return tokens * (self.footprint.layers * per_block * (train.offload_activations is not True) + self.block.input)

    def _working(self, tokens: int) -> float:
        """Return the bytes of the activations' gradients that exist at once within a block."""
        of_a_token = (1 if self.recipe.train.compile is True else 2) * self.block.widest + 2 * self.block.input
        return tokens * of_a_token + self._tile_bytes(tokens) + self._gathered_kv_bytes(tokens)

    def _block_input(self) -> float:
        return self.block.input

    def _copies(self) -> float:
        is_kept = self.recipe.train.recompute is not True and not self.recipe.ternary
        return self._gathered() + is_kept * self.footprint.layers * self.block.weight_copies

    def _gathered(self) -> float:
        """Return the bytes of the copies of weights that last for the whole micro-batch."""
        model, size = self.footprint, self.dtype.itemsize
        if not self.recipe.parallel.shards_weights:
            return model.in_linears * (size + 1) * bool(self.recipe.ternary)
        # What lies outside the blocks, the block in use, and the buffers of it and of the next.
        members = model, *model.companions
        return sum(size * (each.parameters - each.in_blocks) + 3 * self._block_bytes(each) for each in members)

    def _block_gradients(self) -> float:
        size = self.dtype.itemsize + 4 * self.recipe.parallel.shards_weights
        return size * self._trained_in_a_block()

    def _head_gradient(self) -> float:
        """Return the bytes of the head's gradient, if it is tied or sharded and so lasts through the backward pass."""
        model = self.footprint
        return model.head * model.head_trains * self._held_size * (model.is_tied or self.recipe.parallel.shards_weights)

    def _logits(self, tokens: int, training: bool = True) -> int:
        """Return the number of logits that exist at once."""
        model = self.footprint
        if not self.whole_logits and tokens:
            sizes = model.vocabulary, model.hidden, model.head_trains
            chunks = -(-tokens // chunk_rows(self.recipe.train.device, *sizes, training))
            tokens = -(-tokens // chunks)
        return tokens * model.vocabulary

    @property
    def _is_fused(self) -> bool:
        return True in (self.recipe.train.compile, self.recipe.train.compile_regions)

    @property
    def _held_size(self) -> int:
        """The size in bytes of one trainable parameter, as the forward pass receives it."""
        return self.dtype.itemsize if self.recipe.parallel.backend in ("fsdp", "deepspeed") else 4

    @property
    def _casts_weights(self) -> bool:
        return self._held_size != self.dtype.itemsize
