"""Where the pictures of a packed batch lie: which tokens they replace, and how they move the positions of the rest."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from treadle.pictures.decoding import Picture


class Placed(NamedTuple):
    """A picture within one example."""

    picture: Picture
    places: np.ndarray  # the positions of its image tokens, which other tokens may part, as between tiles
    axes: np.ndarray | None  # [3, tokens]: their time, row and column, if the model's positions have three axes

    @property
    def start(self) -> int:
        return int(self.places[0])

    @property
    def stop(self) -> int:
        return int(self.places[-1]) + 1

    @property
    def shift(self) -> int:
        """What the picture adds to later tokens' positions. With three axes, it counts only as its longer side."""
        return 0 if self.axes is None else int(self.axes.max()) + 1 - len(self.places)


class Stretch(NamedTuple):
    """The tokens that a forward pass takes of one example. In generation, earlier ones are in the KV cache."""

    pictures: Sequence[Placed]
    first: int
    length: int

    @property
    def shift(self) -> int:
        """What the pictures before its first token add to that token's position."""
        return sum(each.shift for each in self.pictures if each.stop <= self.first)

    @property
    def within(self) -> list[Placed]:
        return [each for each in self.pictures if each.start < self.first + self.length and each.stop > self.first]


class PictureLayout(NamedTuple):
    """The pictures of a forward pass, by token."""

    pictures: list[Picture]  # each only once
    rows: np.ndarray  # [tokens]: each token's row in the features of those pictures, or -1 for text
    shifts: np.ndarray | None  # [3, tokens]: what each axis adds to the positions, beyond its stretch's own shift
    runs: list[tuple[int, int, int]]  # each unbroken run of image tokens: its stretch, and its start and stop in that


def layout_of(stretches: Sequence[Stretch]) -> PictureLayout | None:
    """Return the layout of a pass whose stretches lie end to end, or None if it has no token of a picture."""
    if not (inside := [each for stretch in stretches for each in stretch.within]):
        return None
    pictures = list({each.picture.digest: each.picture for each in inside}.values())
    ends = accumulate(each.tokens for each in pictures)
    first_rows = {each.digest: end - each.tokens for each, end in zip(pictures, ends, strict=True)}
    offsets = [0, *accumulate(stretch.length for stretch in stretches)]
    rows, runs = np.full(offsets[-1], -1), []
    shifts = None if inside[0].axes is None else np.zeros((3, offsets[-1]), np.int64)
    for number, stretch in enumerate(stretches):
        offset = offsets[number]
        for each in stretch.within:
            (taken,) = np.nonzero((each.places >= stretch.first) & (each.places < stretch.first + stretch.length))
            places = each.places[taken] - stretch.first
            rows[offset + places] = first_rows[each.picture.digest] + taken
            if shifts is not None and each.axes is not None:
                shifts[:, offset + places] += each.axes[:, taken] - taken
                shifts[:, offset + each.stop - stretch.first : offsets[number + 1]] += each.shift
            pieces = np.split(places, np.flatnonzero(np.diff(places) > 1) + 1)
            runs += [(number, int(piece[0]), int(piece[-1]) + 1) for piece in pieces if len(piece)]
    return PictureLayout(pictures, rows, shifts, runs)
