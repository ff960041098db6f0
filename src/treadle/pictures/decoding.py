"""Decoding a picture, however it was saved, to the upright RGB pixels that a person sees."""

import base64
import hashlib
import io
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from treadle.errors import InputError, first_line

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")  # Pillow runs other programs for some others.
SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif", ".ppm", ".pgm")
DATA_URL = "data:application/octet-stream;base64,"  # A picture's own first bytes tell its format.
MOST_PIXELS = 128_000_000
MOST_BYTES = 256 << 20


class Picture(NamedTuple):
    """A picture that has been checked and measured. Its pixels are read again when the model needs them."""

    digest: str  # of its pixels, so it does not depend on the file's name or format
    width: int
    height: int
    tokens: int  # the number of the model's image tokens that stand for it
    source: str  # an absolute path, or a data URL

    def pixels(self) -> Image.Image:
        """Return the decoded picture. Raise InputError if its file no longer holds the same pixels."""
        if pixel_digest(image := decoded(self.source)) != self.digest:
            raise InputError(f"{name_of(self.source)} has changed since it was first read. Put it back as it was.")
        return image

    def embedded(self) -> "Picture":
        """Return the picture with its file's contents in the place of its path."""
        return self if is_data_url(self.source) else self._replace(source=as_data_url(Path(self.source).read_bytes()))


def is_picture(contents: bytes) -> bool:
    """Return whether some bytes begin as a picture's file does."""
    try:
        Image.open(io.BytesIO(contents), formats=FORMATS).close()
    except (OSError, ValueError, Image.DecompressionBombError):  # A text such as "P5 is" gives the ValueError.
        return False
    return True


def is_data_url(source: str) -> bool:
    return source[:5].lower() == "data:"


def name_of(source: str) -> str:
    return "the embedded picture" if is_data_url(source) else f"the picture {source:.300}"


def as_data_url(picture: bytes | Image.Image) -> str:
    """Return a file's bytes, or a Pillow image, as a data URL."""
    if isinstance(picture, Image.Image):
        _as_seen(picture, "a Pillow image").save(buffer := io.BytesIO(), "PNG", compress_level=1)
        picture = buffer.getvalue()
    return f"{DATA_URL}{base64.b64encode(picture).decode()}"


def bytes_of(data_url: str) -> bytes:
    header, _, encoded = data_url.partition(",")
    try:
        if header.lower().endswith(";base64"):
            return base64.b64decode(encoded)
    except ValueError:
        pass
    raise InputError("the picture's data URL is broken. Write it as data:image/png;base64, and then the Base64.")


def decoded(source: str) -> Image.Image:
    """Return the pixels of a file or a data URL. The message of an InputError continues the name of a row."""
    name, is_embedded = name_of(source), is_data_url(source)
    try:
        if not is_embedded and not Path(source).is_file():
            raise InputError(f"{name} does not exist. Correct its path, in which capitals matter.")
        if not is_embedded and Path(source).stat().st_size > MOST_BYTES:
            raise InputError(f"{name} is over {MOST_BYTES >> 20} MiB. Save it smaller.")
        with Image.open(io.BytesIO(bytes_of(source)) if is_embedded else source, formats=FORMATS) as image:
            if image.width * image.height > MOST_PIXELS:
                raise Image.DecompressionBombError
            if getattr(image, "is_animated", False) and image.format != "MPO":  # a camera's JPEG with its previews
                raise InputError(f"{name} has several frames or pages. Save each as a picture of its own.")
            return _as_seen(image, name)
    except InputError:
        raise
    except Image.DecompressionBombError:
        raise InputError(f"{name} has over {MOST_PIXELS:,} pixels. Save it smaller.") from None
    except UnidentifiedImageError:
        raise InputError(f"{name} is broken, or is not {', '.join(FORMATS)}. Save it as PNG or JPEG.") from None
    except Exception as error:  # Each of Pillow's decoders fails in its own way.
        raise InputError(f"{name} can't be read ({first_line(error)}). Copy or save it again.") from None


def pixel_digest(image: Image.Image) -> str:
    hashed = hashlib.sha256(repr(image.size).encode())
    hashed.update(image.tobytes())
    return hashed.hexdigest()[:32]


def thumbnail(picture: Picture, width: int, height: int) -> Image.Image | None:
    """Return the picture shrunk to fit these sizes, or None if its file has gone or changed."""
    try:
        (image := picture.pixels()).thumbnail((width, height))
    except InputError:
        return None
    return image


def _as_seen(image: Image.Image, name: str) -> Image.Image:
    """Return the image turned as its EXIF tag says, in 8-bit RGB, and on white where it is transparent."""
    # Pillow opens 16-bit PGM files with 32 bits a value.
    if image.mode == "F" or (image.mode == "I" and image.format != "PPM"):
        kind = "floating-point" if image.mode == "F" else "32-bit"
        raise InputError(f"{name} holds {kind} values, whose range is unknown. Save it in 8 bits.")
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # Pillow's own conversion would make all but the darkest 16-bit values white.
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")
    image.info = {}
    return image
