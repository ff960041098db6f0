"""Dividing a source by position: training first, then validation, then test."""

from fractions import Fraction
from itertools import accumulate

from treadle.errors import InputError

Shares = tuple[float, float, float]
WHOLE: Shares = (1, 0, 0)


def split_points(count: int, shares: Shares, what: str) -> list[int]:
    """Four bounds on `count` items. Every nonzero share gets at least one."""
    needed = sum(share > 0 for share in shares)
    if count < needed:
        raise InputError(
            f"{what}: {count} is too few to split {needed} ways. Add data, set data.valid, or use data.split=[1,0,0]."
        )
    exact = [Fraction(str(share)) for share in shares]
    points = [0]
    for share, cumulative in zip(exact, accumulate(exact), strict=True):
        needed -= share > 0
        points.append(min(max(round(count * cumulative / sum(exact)), points[-1] + (share > 0)), count - needed))
    return points
