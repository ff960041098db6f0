"""The sizes of a vision tower, and of what it computes for the run's pictures."""

from dataclasses import dataclass

from treadle.data.corpus import Corpus
from treadle.model.loading.config import Models
from treadle.model.loading.weights import build_empty
from treadle.model.vision.encoder import GPU_PASS_PIXELS
from treadle.model.vision.parts import frozen_parts
from treadle.recipe import Recipe


@dataclass(frozen=True)
class Tower:
    """A vision tower's sizes, counted in parameters or elements and not in bytes."""

    frozen: int  # the parameters that every rank holds whole, with those of a teacher's tower
    layers: int
    hidden: int
    inner: int
    patches_by_token: float  # the patches that stand behind an average token of the data, text included
    patches: int  # those of the largest picture
    patches_on_a_gpu: int  # the most in one pass of the tower there
    train_vision: str

    def kept_bytes(self, tokens: int, size: int) -> float:
        """Return the bytes that a micro-batch's pictures leave for the backward pass, with `size` bytes a value."""
        if self.train_vision == "none":
            return 0
        of_a_patch = self.layers * self._layer_bytes(size) if self.train_vision == "all" else 4 * size * self.hidden
        return max(self.patches, tokens * self.patches_by_token) * of_a_patch

    def working_bytes(self, tokens: int, size: int, device: str) -> float:
        """Return the bytes that one pass of the tower needs without gradients. The blocks reuse them afterwards."""
        most = self.patches_on_a_gpu if device == "cuda" else self.patches
        return max(self.patches, min(most, tokens * self.patches_by_token)) * self._layer_bytes(size)

    def _layer_bytes(self, size: int) -> int:
        return self.hidden * (8 + 7 * size) + 2 * self.inner * size


def tower_sizes(recipe: Recipe, models: Models, corpus: Corpus) -> Tower:
    """Return the tower's sizes. They come from a new empty model, as a built one hides its frozen parts."""
    assert models.processor
    config, trust, train_vision = models.config.vision_config, recipe.model.trust_remote_code, recipe.model.train_vision
    members = [(models.config, train_vision), *((each.config, "none") for each in models.companions.values())]
    parts = [part for each, trains in members for part in frozen_parts(build_empty(each, trust), trains).values()]
    largest = max((each.largest for each in corpus.pictures), key=lambda picture: picture.tokens)
    patch = getattr(config, "patch_size", 16)  # InternVL states a height and a width.
    patch_pixels = patch**2 if isinstance(patch, int) else patch[0] * patch[-1]
    patches = models.processor.expansion(largest.width, largest.height).pixels // patch_pixels
    share = sum(each.tokens for each in corpus.pictures) / sum(len(each.store.tokens) for each in corpus.sources)
    hidden = getattr(config, "embed_dim", None) or getattr(config, "hidden_size", 1024)
    return Tower(
        frozen=sum(parameter.numel() for part in parts for parameter in part.parameters()),
        layers=getattr(config, "depth", None) or getattr(config, "num_hidden_layers", 1),
        hidden=hidden,
        inner=getattr(config, "intermediate_size", None) or 4 * hidden,
        patches_by_token=share * patches / largest.tokens,
        patches=patches,
        patches_on_a_gpu=GPU_PASS_PIXELS // patch_pixels,
        train_vision=train_vision,
    )
