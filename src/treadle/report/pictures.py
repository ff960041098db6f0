"""Showing a row's pictures in a page, as small copies that the page itself holds."""

import base64
import io
from collections.abc import Callable, Sequence
from functools import cache

from treadle.pictures.decoding import Picture, thumbnail

SIDE = 192  # in pixels
MOST_SHOWN = 8  # of one row


def thumbnailer() -> Callable[[Sequence[Sequence]], list[str | None]]:
    """Return a function from a row's stored pictures to their data URLs. One that is gone or changed gets None."""

    @cache
    def data_url(picture: Picture) -> str | None:
        if not (image := thumbnail(picture, SIDE, SIDE)):
            return None
        image.save(buffer := io.BytesIO(), "JPEG", quality=85)
        return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"

    return lambda stored: [data_url(Picture(*fields)) for fields in stored[:MOST_SHOWN]]
