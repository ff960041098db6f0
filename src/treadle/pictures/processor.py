"""A vision-language model's own processor, which turns a picture into tokens of the prompt and inputs of the tower."""

import copy
import inspect
import json
import math
import sys
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from PIL import Image
from torch import Tensor

# Taken from the top of transformers 5.17, this class would demand torchvision.
from transformers.models.auto.image_processing_auto import AutoImageProcessor
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES
from transformers.utils import is_torchvision_available

from treadle.errors import InputError, first_line
from treadle.files import digest
from treadle.pictures.decoding import Picture
from treadle.recipe.parsing import read_mapping

IMAGE_FILE, PROCESSOR_FILE = FILES = ("preprocessor_config.json", "processor_config.json")
TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")  # the inputs that tell a model which tokens are a picture's
LARGE_PICTURE = (4096, 4096)  # Every processor shrinks a picture of this size, or takes it as its largest.
GEMMA_4_TOKENS = (70, 140, 280, 560, 1120)  # the only budgets for a picture that its processor accepts
REMEMBERED_SIZES = 1 << 14


class Expansion(NamedTuple):
    """What a processor writes in place of one picture, which depends only on the picture's size."""

    text: str
    tokens: int  # the number of image tokens in it, without those that mark rows or tiles
    pixels: int  # the number that the tower is given
    grid: tuple[int, ...]  # the patches in time, height and width, for a model whose positions have three axes


class PictureProcessor:
    """The processor in a model's folder. It is loaded on first use, so that a run on text alone never needs it."""

    def __init__(self, folder: str, config: Any, tokenizer: Any, max_pixels: int | None, trust: bool) -> None:
        self._folder, self._config, self._tokenizer = Path(folder), config, tokenizer
        self._max_pixels, self._trust = max_pixels, trust
        self.image_id: int = config.image_token_id
        self.expansion = lru_cache(REMEMBERED_SIZES)(self._expansion)

    @classmethod
    def find(
        cls, folders: Sequence[str | None], config: Any, tokenizer: Any, max_pixels: int | None, trust: bool
    ) -> "PictureProcessor | None":
        """Return the processor of the first folder that has one, or None if the model takes no pictures."""
        found = [folder for folder in folders if folder and any(Path(folder, name).is_file() for name in FILES)]
        if found and has_vision_tower(config):
            return cls(found[0], config, tokenizer, max_pixels, trust)
        if max_pixels:
            raise InputError("data.max_pixels is for a model that takes pictures, and this one does not. Leave it out.")
        return None

    @cached_property
    def key(self) -> str:
        """A digest of all that decides how a picture is prepared, which is found without loading the processor."""
        return digest(self._stored, self._max_pixels, transformers.__version__)

    @property
    def backend(self) -> str:
        """The name of the image processor's class, which tells whether Pillow or torchvision resizes."""
        return type(self._processor.image_processor).__name__

    @property
    def fingerprint(self) -> str:
        """The backend, and a digest of the settings that are in effect."""
        return f"{self.backend} {digest(self._settings)}"

    @property
    def placeholder(self) -> str:
        """The token that a chat template writes for a picture, and that the processor expands."""
        return str(self._processor.image_token)

    @cached_property
    def takes_several(self) -> bool:
        """Whether a picture is prepared the same beside another as alone. LLaVA-OneVision tiles only a lone one."""
        wide, tall = (Image.new("RGB", size) for size in ((96, 64), (64, 160)))
        try:
            inputs = (_processed(self._processor, each) for each in ([wide], [tall], [wide, tall]))
            first, second, both = (self._tokenizer.decode(each["input_ids"][0]) for each in inputs)
        except Exception:  # Each processor that takes only one has its own way to say so.
            return False
        return both == first + second

    @property
    def image_token(self) -> str:
        return self._tokenizer.convert_ids_to_tokens(self.image_id)

    def files(self) -> dict[str, bytes]:
        """Return the processor's files with any changes that `data.max_pixels` makes, for a saved model to keep."""
        return {
            name: (self._folder / name).read_bytes()
            if values == self._stored.get(name)
            else json.dumps(values, indent=2).encode()
            for name, values in self._settings.items()
        }

    def tower_inputs(self, pictures: Sequence[Picture]) -> dict[str, Tensor]:
        """Return the pixels of one example's pictures, with whatever else the model needs to encode them."""
        return _without_text(_processed(self._processor, [each.pixels() for each in pictures]))

    def token_types(self, ids: Tensor) -> dict[str, Tensor]:
        """Return the inputs by which the model's own forward pass tells a picture's tokens from text."""
        return {name: torch.isin(ids, ids.new_tensor(typed)).long() for name, typed in self._typed_ids.items()}

    def ids_of(self, picture: Picture) -> list[int]:
        return self._tokenizer.encode(self.expansion(picture.width, picture.height).text, add_special_tokens=False)

    def end_of_pictures(self, ids: Sequence[int]) -> int:
        """Return how many of an example's first tokens hold all of its image tokens."""
        return int(np.flatnonzero(np.equal(ids, self.image_id)).max(initial=-1)) + 1

    def _expansion(self, width: int, height: int) -> Expansion:
        processor = self._processor
        try:
            inputs = _processed(processor, [Image.new("RGB", (width, height))], resample=Image.Resampling.NEAREST)
        except Exception as error:  # Each processor has its own limits, as on a picture's aspect ratio.
            reason = f"{width} by {height} pixels ({first_line(error)})"
            raise InputError(f"the model's processor refuses a picture of {reason}. Crop or pad it.") from None
        ids, grid = inputs["input_ids"][0].tolist(), inputs.get("image_grid_thw", torch.zeros(1, 0))[0].tolist()
        text = sys.intern(self._tokenizer.decode(ids, clean_up_tokenization_spaces=False))
        return Expansion(text, ids.count(self.image_id), _pixel_count(processor, inputs), tuple(grid))

    @cached_property
    def _stored(self) -> dict[str, dict[str, Any]]:
        return {name: read_mapping(self._folder / name) for name in FILES if (self._folder / name).is_file()}

    @cached_property
    def _settings(self) -> dict[str, dict[str, Any]]:
        """The contents of the processor's files, changed so that no picture has more than `data.max_pixels`."""
        settings = copy.deepcopy(self._stored)
        if not self._max_pixels:
            return settings
        self._checked_token_types(own := self._loaded(settings))
        if any(count > self._max_pixels for count in _pixel_counts(own, self._max_pixels)):
            of_images, of_processor = _bounds(own, self._max_pixels)
            _image_settings(settings).update(of_images)
            if of_processor:
                settings.setdefault(PROCESSOR_FILE, {}).update(of_processor)
            if (least := max(_pixel_counts(self._loaded(settings), self._max_pixels))) > self._max_pixels:
                raise InputError(
                    f"data.max_pixels is {self._max_pixels:,}, and treadle can't make this model's processor use "
                    f"fewer than {least:,}. Raise it to that, or leave it out."
                )
        return settings

    @cached_property
    def _processor(self) -> Any:
        processor = self._loaded(self._settings)
        self._typed_ids = self._checked_token_types(processor)
        return processor

    def _loaded(self, settings: dict[str, dict[str, Any]]) -> Any:
        """Build the processor. Pillow resizes wherever it can, so that the pixels do not depend on torchvision."""
        try:
            names = [each.get("processor_class") for each in reversed(settings.values())]
            names.append(PROCESSOR_MAPPING_NAMES.get(self._config.model_type))
            kind = processor_class(next(name for name in names if name and hasattr(transformers, name)))
            of_images = copy.deepcopy(_image_settings(settings))
            images = self._image_processor_class(of_images).from_dict(of_images)
            tokenizer = copy.deepcopy(self._tokenizer)  # Some processors add tokens to theirs.
            return processor_for_stills(kind, images, tokenizer, settings.get(PROCESSOR_FILE, {}))
        except Exception as error:  # a missing library, or files that transformers can't use
            if "torchvision" in f"{error} {error.__cause__}".lower() and not is_torchvision_available():
                raise InputError(
                    f"the processor of {self._config.model_type} models needs torchvision. Install the release of it "
                    "that goes with your torch, as https://pytorch.org/get-started/locally/ shows."
                ) from None
            raise InputError(f"the processor of {self._folder} can't be loaded: {first_line(error)}") from None

    def _image_processor_class(self, settings: dict[str, Any]) -> Any:
        is_custom = self._trust and "auto_map" in settings
        if not is_custom and (kind := pillow_class(settings.get("image_processor_type") or "")):
            return kind
        return type(AutoImageProcessor.from_pretrained(self._folder, backend="pil", trust_remote_code=self._trust))

    def _checked_token_types(self, processor: Any) -> dict[str, list[int]]:
        """Return the ids that each of the processor's token types marks.

        Raise InputError unless the processor only replaces a placeholder by image tokens, as treadle does in its place.
        """
        refusal = f"treadle can't give pictures to {self._config.model_type} models"
        try:
            blank = [Image.new("RGB", (96, 64))]
            alone, within = _processed(processor, blank), _processed(processor, blank, "a{}b")
        except Exception as error:
            raise InputError(f"{refusal}: their processor fails ({first_line(error):.120}).") from None
        ids, text = within["input_ids"][0], self._tokenizer.decode(alone["input_ids"][0])
        types = {name: within[name][0] for name in TOKEN_TYPES if name in within}
        is_plain = ids.tolist() == self._tokenizer.encode(f"a{text}b", add_special_tokens=False)
        is_plain &= all(values[ids == self.image_id].all() and not values[-1] for values in types.values())
        others = _without_text(alone)
        is_plain &= all(np.shape(values) == np.shape(within[name]) for name, values in others.items())
        if not is_plain or self.image_id not in ids or "pixel_values" not in others:
            raise InputError(f"{refusal}, which do not simply take a picture as tokens of the prompt.")
        return {name: ids[values != 0].unique().tolist() for name, values in types.items()}


def require_same_processor(ours: PictureProcessor, theirs: PictureProcessor | None, path: str) -> None:
    """Raise InputError unless the model at `path`, such as a teacher, makes the same tokens of a picture as ours."""
    sizes = (LARGE_PICTURE, (640, 480), (96, 64))
    if not theirs or any(ours.expansion(*size) != theirs.expansion(*size) for size in sizes):
        raise InputError(
            f"The data has pictures, and {path} does not take them as the model does. Use a model of the same "
            "family, and state data.max_pixels if either was trained with it."
        )


def has_vision_tower(config: Any) -> bool:
    """Return whether a configuration is of a model that has a vision tower, and a token that stands for pictures."""
    has_token = getattr(config, "image_token_id", None) is not None
    is_text_class = any(name.endswith("ForCausalLM") for name in config.architectures or ())
    return has_token and getattr(config, "vision_config", None) is not None and not is_text_class


def processor_class(name: str) -> Any:
    """Return one of transformers' processor classes, also where torchvision is not installed.

    Pixtral's needs it only to import one function, which the image processor for Pillow has too.
    """
    if name != "PixtralProcessor" or is_torchvision_available():
        return getattr(transformers, name)
    package = "transformers.models.pixtral"
    sys.modules[stand_in := f"{package}.image_processing_pixtral"] = import_module(
        f"{package}.image_processing_pil_pixtral"
    )
    try:
        return import_module(f"{package}.processing_pixtral").PixtralProcessor
    finally:
        del sys.modules[stand_in]


def pillow_class(name: str) -> Any:
    """Return the form for Pillow of one of transformers' image processors, or None if it has none.

    It is taken from its own module, as transformers 5.17 withholds some without torchvision, which they do not use.
    """
    name = name.removesuffix("Fast").removesuffix("Pil") + "Pil"
    listed = getattr(transformers, name, None)
    return None if listed is None else getattr(import_module(listed.__module__), name)


def processor_for_stills(kind: Any, images: Any, tokenizer: Any, settings: dict[str, Any]) -> Any:
    """Build a processor without its parts for video and sound, and so without the libraries that only they need."""
    accepted = inspect.signature(kind.__init__).parameters
    options = {name: value for name, value in settings.items() if name in accepted}
    parts = dict.fromkeys(kind.get_attributes()) | {"image_processor": images, "tokenizer": tokenizer}
    lenient = type(kind.__name__, (kind,), {"check_argument_for_proper_class": lambda *_: None})
    names = vars(sys.modules[kind.__module__])
    if lacks_num2words := names.get("num2words", True) is None:  # SmolVLM2's demands it, to count a video's frames.
        names["num2words"] = str
    try:
        return lenient(**options | parts)
    finally:
        if lacks_num2words:
            names["num2words"] = None


def _processed(processor: Any, images: list[Image.Image], text: str = "{}", **options: Any) -> dict[str, Any]:
    prompt = text.format(str(processor.image_token) * len(images))
    inputs = processor(text=[prompt], images=[images], add_special_tokens=False, return_tensors="pt", **options)
    return dict(inputs.to(torch.float32))  # Llama 4's pixels are in bf16, whatever its weights are.


def _without_text(inputs: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in inputs.items() if name not in ("input_ids", "attention_mask", *TOKEN_TYPES)}


def _image_settings(settings: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """Return the image processor's settings, which newer folders keep within those of the whole processor."""
    return settings.get(PROCESSOR_FILE, {}).get("image_processor") or settings[IMAGE_FILE]


def _pixel_count(processor: Any, inputs: dict[str, Any]) -> int:
    frames = getattr(processor.image_processor, "temporal_patch_size", 1)  # Qwen repeats a still picture.
    return inputs["pixel_values"].numel() // (3 * frames)


def _pixel_counts(processor: Any, max_pixels: int) -> Iterator[int]:
    """Yield the pixels that the tower is given for pictures of several shapes, all well over `max_pixels` in size."""
    area = min(max(2 * max_pixels, 1 << 21), math.prod(LARGE_PICTURE))
    for ratio in (1, 4 / 3, 3, 6):  # A square does not always make the most tiles.
        blank = Image.new("RGB", (round((area * ratio) ** 0.5), round((area / ratio) ** 0.5)))
        yield _pixel_count(processor, _processed(processor, [blank], resample=Image.Resampling.NEAREST))


def _bounds(processor: Any, max_pixels: int) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the settings of the image processor, and of the whole one, that keep a picture within `max_pixels`."""
    images, edge = processor.image_processor, math.isqrt(max_pixels)
    size = {name: value for name, value in dict(getattr(images, "size", None) or {}).items() if value}
    if hasattr(images, "max_image_size"):  # Idefics3 and SmolVLM take square tiles, and one of the whole picture.
        tile = images.max_image_size["longest_edge"]
        if images.do_image_splitting and (across := math.isqrt(max(0, max_pixels // tile**2 - 1))) > 1:
            return {"size": {"longest_edge": across * tile}}, {}
        token_edge = tile // math.isqrt(processor.image_seq_len)
        across = max(1, min(tile, edge) // token_edge)
        one_tile = {"longest_edge": across * token_edge}
        return {"do_image_splitting": False, "size": one_tile, "max_image_size": one_tile}, {"image_seq_len": across**2}
    if size.keys() == {"shortest_edge", "longest_edge"} and hasattr(images, "merge_size"):  # Qwen's are areas.
        least = min(size["shortest_edge"], max_pixels // 4)  # A picture that grows to the least is rounded up.
        areas = {"shortest_edge": least, "longest_edge": max_pixels}
        return {"size": areas, "min_pixels": least, "max_pixels": max_pixels}, {}
    if size.keys() == {"longest_edge"} and hasattr(processor, "spatial_merge_size"):  # Pixtral and Mistral 3
        token_edge = processor.patch_size * processor.spatial_merge_size
        return {"size": {"longest_edge": max(1, edge // token_edge) * token_edge}}, {}
    if size.keys() == {"height", "width"} and hasattr(images, "max_patches"):  # InternVL and Llama 4 add a thumbnail.
        return {"max_patches": max(1, max_pixels // (size["height"] * size["width"]) - 1)}, {}
    if hasattr(images, "max_soft_tokens"):
        token_pixels = (images.patch_size * images.pooling_kernel_size) ** 2
        fitting = [count for count in GEMMA_4_TOKENS if count * token_pixels <= max_pixels]
        return {"max_soft_tokens": max(fitting, default=GEMMA_4_TOKENS[0])}, {}
    return {}, {}
