"""Checking the fast path on pictures against the model's own forward pass, on a small copy that has a small tower."""

import copy
from typing import Any

import numpy as np
import torch

from treadle.errors import first_line
from treadle.model.attention.packed import UnsupportedError
from treadle.model.loading.weights import seeded
from treadle.model.self_check import fast_path
from treadle.model.self_check.small_copy import VOCABULARY, random_model, shrunken, with_small_tower
from treadle.model.vision.encoder import Vision, picture_of
from treadle.model.vision.parts import finds_pictures_by_markers
from treadle.model.wrapper import ModelWithLoss
from treadle.pictures.processor import PictureProcessor
from treadle.types import Batch

SIZES = ((64, 256), (64, 128))  # Both tell rows from columns. The one that makes fewer tokens is used.
# The pictures of each example. The first two differ in nothing else, and the third shares a prefix with the first.
EXAMPLES = ((0,), (1,), (0, 2), ())
IMAGE_ID = VOCABULARY - 1


class _InSmallVocabulary:
    """A processor whose token ids are mapped into the small copy's vocabulary."""

    def __init__(self, processor: PictureProcessor) -> None:
        self._processor, self.image_id = processor, IMAGE_ID
        self.expansion, self.tower_inputs = processor.expansion, processor.tower_inputs
        self._real_ids = torch.full((VOCABULARY,), -1)

    def mapped(self, real_id: int) -> int:
        small = IMAGE_ID if real_id == self._processor.image_id else VOCABULARY // 2 + real_id % (VOCABULARY // 2 - 1)
        self._real_ids[small] = real_id
        return small

    def adapt(self, config: Any) -> None:
        """Map the ids that a configuration names, in place, as a model may treat a picture's other tokens apart too."""
        small_ids = {real: small for small, real in enumerate(self._real_ids.tolist()) if real >= 0}
        for key, value in list(vars(config).items()):
            if key.endswith(("_id", "_index")) and isinstance(value, int):
                setattr(config, key, small_ids.get(value, value))
            elif key.endswith("_ids") and isinstance(value, list | tuple):
                setattr(config, key, [small_ids.get(each, each) for each in value])
        config.image_token_id = IMAGE_ID

    def token_types(self, ids: torch.Tensor) -> dict[str, torch.Tensor]:
        return self._processor.token_types(self._real_ids[ids])


def unsupported_reason(config: Any, processor: PictureProcessor, trust_remote_code: bool) -> str | None:
    """Return why this architecture can't take pictures in packed batches, or None if it can."""
    small: Any = _InSmallVocabulary(processor)

    def results(model: Any, packed: bool) -> dict[str, torch.Tensor]:
        wrapped = ModelWithLoss(model, packed, torch.float32)
        wrapped.vision = Vision(model, small, None, sharing_devices=("cuda", "cpu"))  # to check what a GPU will do
        return fast_path.loss_and_gradients(wrapped, batch)

    try:
        with seeded(0), torch.enable_grad():
            batch, config = _batch(processor, small), with_small_tower(shrunken(config))
            small.adapt(config)
            own = random_model(config, trust_remote_code, with_tower=True)
            fast = copy.deepcopy(own)
            expected = results(own, False)
    except Exception as error:  # any architecture, so any failure
        return f"no small copy could be built to check the fast path on pictures ({first_line(error):.80})"
    if finds_pictures_by_markers(own):  # The batch has no such tokens, so it would show no difference.
        return "its positions depend on the tokens around a picture"
    try:
        with torch.enable_grad():
            actual = results(fast, True)
    except UnsupportedError as error:
        return str(error)
    except Exception as error:
        return f"it does not run on packed pictures ({first_line(error):.80})"
    name = fast_path.first_difference(actual, expected)
    return name and f"packing examples with pictures changes its {name}"


def _batch(processor: PictureProcessor, small: _InSmallVocabulary) -> Batch:
    draw = np.random.default_rng(0)
    size = min(SIZES, key=lambda each: processor.expansion(*each).tokens)
    shapes = size[::-1], size[::-1], size
    pictures = [picture_of(draw.integers(0, 256, (*shape, 3), np.uint8), processor) for shape in shapes]
    before, after = draw.integers(1, VOCABULARY // 2, (2, 5)).tolist()
    ids, targets, lengths = list[int](), list[int](), list[int]()
    examples = [numbers if processor.takes_several else numbers[-1:] for numbers in EXAMPLES]
    for numbers in examples:
        own = list(before)
        for number in numbers:
            own += [*map(small.mapped, processor.ids_of(pictures[number])), *after]
        ids, lengths = ids + own, [*lengths, len(own)]
        targets += range(len(ids) - 3, len(ids))
    positions, index = torch.cat([torch.arange(length) for length in lengths]), torch.tensor(targets)
    by_example = tuple(tuple(pictures[number] for number in numbers) for numbers in examples)
    counts = (3,) * len(lengths)
    return Batch(torch.tensor(ids), positions, index, index % VOCABULARY, tuple(lengths), counts, pictures=by_example)
