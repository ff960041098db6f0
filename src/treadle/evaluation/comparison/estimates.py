"""The statistics of scores by row: pass@k, and the interval of a paired difference."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

CONFIDENCE = 0.95


class Interval(NamedTuple):
    """A mean with its standard error and its 95% confidence interval. A single value has neither."""

    mean: float
    standard_error: float | None
    low: float | None
    high: float | None


def pass_at(k: int, samples: int, right: int) -> float:
    """Return the chance that `k` of a row's samples, drawn without replacement, include a right one.

    That is an unbiased estimate of pass@k.
    """
    return 1 - math.comb(samples - right, k) / math.comb(samples, k)


def reported_ks(samples: int) -> list[int]:
    """Return the values of k for which pass@k is reported: all up to 16, then round numbers, and `samples` itself."""
    return [k for k in range(1, samples + 1) if k <= 16 or k.bit_count() == 1 or k in (20, 50, 100, 1000, samples)]


def paired_interval(values: Sequence[float], baseline: Sequence[float]) -> Interval:
    """Return the mean of the rows' differences from the baseline, with the interval of Student's paired t-test."""
    differences = [value - other for value, other in zip(values, baseline, strict=True)]
    mean = statistics.fmean(differences)
    if (rows := len(differences)) < 2:
        return Interval(mean, None, None, None)
    error = statistics.stdev(differences) / math.sqrt(rows)
    reach = t_quantile(rows - 1) * error
    return Interval(mean, error, mean - reach, mean + reach)


def t_quantile(freedom: int) -> float:
    """Return the size that Student's t, with these degrees of freedom, stays within with the chance `CONFIDENCE`.

    With t = √freedom · tan θ, the density of θ is proportional to cos θ to the power of freedom - 1, on a finite range.
    """
    angles = np.linspace(0, min(math.pi / 2, 12 / math.sqrt(freedom)), 50_001)
    density = np.cos(angles) ** (freedom - 1)
    mass = np.concatenate([[0], np.cumsum(density[1:] + density[:-1])])
    return math.sqrt(freedom) * math.tan(np.interp(CONFIDENCE * mass[-1], mass, angles))
