"""`Vision`, which turns the pictures of a batch into the inputs of a vision-language model's text backbone."""

import inspect
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from treadle.errors import InputError, TreadleError
from treadle.model.architecture import backbone
from treadle.model.vision.feature_cache import FeatureCache
from treadle.model.vision.layout import PictureLayout, Placed, Stretch, layout_of
from treadle.model.vision.parts import attends_both_ways, finds_pictures_by_markers
from treadle.pictures.decoding import Picture, as_data_url, pixel_digest
from treadle.pictures.processor import PictureProcessor
from treadle.types import Batch, to_device

# On a GPU, pictures of one shape share a pass of the tower up to this many pixels. On a CPU each has its own, so that
# its features are the same to the bit whatever else is in the batch or the cache.
GPU_PASS_PIXELS = 1 << 22
MOST_THREADS = 8


class Vision:
    """The tower and projector of one model, with its processor. It is no module, as its parts belong to the model."""

    def __init__(
        self,
        model: Any,
        processor: PictureProcessor,
        cache: FeatureCache | None,
        *,
        is_in_every_pass: bool = False,
        common_passes: Callable[[int], int] = lambda own: own,
        is_packed: Callable[[], bool] = lambda: True,
        sharing_devices: Collection[str] = ("cuda",),
    ) -> None:
        """`cache` is None if the tower or the projector trains.

        With `is_in_every_pass`, a pass calls the same modules with or without pictures, as sharded weights need.
        `common_passes` turns a rank's own number of the tower's passes into the number that it must make to keep step.
        `is_packed` says whether pictures can take the fast path. On the types of device in `sharing_devices`, pictures
        of one shape share a pass.
        """
        self.processor, self.cache, self._model = processor, cache, model
        self.is_in_every_pass, self.is_packed = is_in_every_pass, is_packed
        self._common_passes, self._sharing_devices = common_passes, sharing_devices
        self.attends_both_ways = attends_both_ways(model)
        self.tower_passes = 0  # the number of pictures that have gone through the tower
        self._axes = lru_cache(1024)(self._axes_of)

    def placed(self, ids: np.ndarray, pictures: Sequence[Picture]) -> list[Placed]:
        """Find an example's pictures among its ids. Later image tokens, which a model may write, are only tokens."""
        places = np.flatnonzero(ids == self.processor.image_id) if pictures else ids[:0]
        ends = list(accumulate(each.tokens for each in pictures))
        if ends and len(places) < ends[-1]:
            raise InputError(f"A prompt's pictures take {ends[-1]} image tokens, and it has only {len(places)}.")
        return [
            Placed(each, places[end - each.tokens : end], self._axes(each.width, each.height))
            for each, end in zip(pictures, ends, strict=True)
        ]

    def layout(self, batch: Batch, lengths: Sequence[int]) -> PictureLayout | None:
        """Return the layout of a batch whose examples are cut to these lengths."""
        examples = np.split((batch.on_host or batch).input_ids.numpy(), list(accumulate(batch.lengths[:-1])))
        own = zip(examples, batch.pictures, lengths, strict=False)
        return layout_of([Stretch(self.placed(ids, pictures), 0, length) for ids, pictures, length in own])

    def backbone_inputs(
        self, ids: Tensor, positions: Tensor, layout: PictureLayout | None, taken: np.ndarray | slice
    ) -> dict[str, Any]:
        """Return the keyword arguments of the text backbone for the tokens of a layout that `taken` selects."""
        features, zero = self._features(layout.pictures if layout else [], ids.device)
        embedded = self._model.get_input_embeddings()(ids)
        inputs: dict[str, Any] = {"position_ids": positions[None]} | self._inputs_by_layer(ids)
        embedded = embedded if zero is None else embedded + zero.to(embedded.dtype)
        if not layout or features is None:
            return inputs | {"inputs_embeds": embedded[None]}
        (places,) = np.nonzero((rows := layout.rows[taken]) >= 0)
        index, source = to_device(torch.from_numpy(np.stack([places, rows[places]])), ids.device)
        first, *deeper = features.to(embedded.dtype).index_select(1, source)
        inputs["inputs_embeds"] = embedded.index_copy(0, index, first)[None]
        if layout.shifts is not None:  # The first of the four rows is for text alone.
            shifts = to_device(torch.from_numpy(np.pad(layout.shifts[:, taken], ((1, 0), (0, 0)))), ids.device)
            inputs["position_ids"] = (positions + shifts)[:, None]
        if deeper:  # Qwen3-VL adds features from within its tower after each of its first blocks.
            # It would wait for the device to count a mask's tokens, so it gets the whole row, with zeros for text.
            whole = [torch.zeros_like(embedded).index_copy(0, index, each) for each in deeper]
            inputs |= {"visual_pos_masks": index.new_zeros(1), "deepstack_visual_embeds": whole}
        return inputs

    def own_inputs(self, ids: Tensor, pictures: Sequence[Picture]) -> dict[str, Tensor]:
        """Return what the model's own forward pass takes for one example's pictures, beside its `ids`."""
        if not pictures:
            return {}
        self.tower_passes += len(pictures)
        inputs = self.processor.tower_inputs(pictures) | self.processor.token_types(ids)
        return {name: _on(ids.device, value) for name, value in inputs.items()}

    def _inputs_by_layer(self, ids: Tensor) -> dict[str, Tensor]:
        """Return Gemma 4's further embeddings for each layer, in which an image token counts as padding."""
        text = self._model.config.get_text_config()
        if not getattr(text, "hidden_size_per_layer_input", 0):
            return {}
        ids = ids.masked_fill(ids == self.processor.image_id, text.pad_token_id)
        return {"per_layer_inputs": backbone(self._model).get_per_layer_inputs(ids[None], None)}

    def _features(self, pictures: list[Picture], device: torch.device) -> tuple[Tensor | None, Tensor | None]:
        """Return the features of some pictures as [layers, tokens, width], and any zero to add to the embeddings.

        The zero comes from passes of a blank picture, by which a rank keeps step with those that have more pictures.
        """
        found = {each: self._cached(each, device) for each in pictures}
        passes = self._passes([each for each in pictures if found[each] is None], device)
        blank_passes = self._common_passes(len(passes)) - len(passes)  # The ranks agree before any of them begins.
        with torch.set_grad_enabled(torch.is_grad_enabled() and not self.cache):
            for some in passes:
                for each, features in zip(some, self._encoded(some, device), strict=True):
                    found[each] = features
                    if self.cache:
                        self.cache.put(each.digest, features)
            blanks = [self._encoded([self._blank], device)[0] for _ in range(blank_passes)]
        joined = torch.cat([each for each in found.values() if each is not None], 1) if pictures else None
        return joined, 0 * torch.stack(blanks).float().sum() if blanks else None

    def _cached(self, picture: Picture, device: torch.device) -> Tensor | None:
        features = self.cache.get(picture.digest) if self.cache else None
        return None if features is None else _on(device, features)

    def _passes(self, pictures: list[Picture], device: torch.device) -> list[list[Picture]]:
        """Divide the pictures among passes of the tower."""
        passes: list[list[Picture]] = []
        filling: dict[object, list[Picture]] = {}  # by the shape in which the tower gets them
        for each in pictures:
            shape = self.processor.expansion(each.width, each.height)
            some = filling.get(shape)
            if not some or device.type not in self._sharing_devices or (len(some) + 1) * shape.pixels > GPU_PASS_PIXELS:
                passes.append(some := [])
                filling[shape] = some
            some.append(each)
        return passes

    def _encoded(self, pictures: list[Picture], device: torch.device) -> list[Tensor]:
        """Run the tower and the projector once, and return each picture's features as [layers, tokens, width]."""
        self.tower_passes += len(pictures)
        with ThreadPoolExecutor(min(MOST_THREADS, len(pictures))) as pool:
            prepared = list(pool.map(self.processor.tower_inputs, ([each] for each in pictures)))
        encode = getattr(self._model.base_model, "get_image_features", None) or self._model.get_image_features
        names = prepared[0].keys() & inspect.signature(encode).parameters.keys()
        output = encode(**{name: _on(device, torch.cat([each[name] for each in prepared])) for name in names})
        layers = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
        features, counts = torch.stack([_by_token(each) for each in layers]), [each.tokens for each in pictures]
        if features.shape[1] != sum(counts):
            raise TreadleError(
                f"The vision tower gives {features.shape[1]} tokens where the processor writes {sum(counts)}. "
                "Check that preprocessor_config.json belongs to this model."
            )
        return [each.clone() for each in features.split(counts, 1)] if counts[1:] else [features]

    @cached_property
    def _blank(self) -> Picture:
        return picture_of(np.full((64, 64, 3), 200, np.uint8), self.processor)

    def _axes_of(self, width: int, height: int) -> np.ndarray | None:
        """Return the positions that the model itself gives to the tokens of a picture that begins a prompt."""
        model, shape = self._model.base_model, self.processor.expansion(width, height)
        if not shape.grid or not hasattr(model, "get_rope_index") or finds_pictures_by_markers(self._model):
            return None
        ids = torch.full((1, shape.tokens), self.processor.image_id)
        options = {"mm_token_type_ids": torch.ones_like(ids), "image_grid_thw": torch.tensor([shape.grid])}
        return model.get_rope_index(ids, **options)[0][:, 0].numpy()


def picture_of(pixels: np.ndarray, processor: PictureProcessor) -> Picture:
    """Return the `Picture` of an array of bytes that is [height, width, 3]."""
    image = Image.fromarray(pixels)
    return Picture(pixel_digest(image), *image.size, processor.expansion(*image.size).tokens, as_data_url(image))


def _by_token(features: Tensor | Sequence[Tensor]) -> Tensor:
    return features.flatten(0, -2) if isinstance(features, Tensor) else torch.cat(list(map(_by_token, features)))


def _on(device: torch.device, value: Any) -> Any:
    return to_device(value, device) if isinstance(value, Tensor) and value.device != device else value
