"""Student's t-tests and intervals, for the handful of seeds that a comparison has."""

import math
from collections.abc import Hashable, Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

from scipy.special import stdtr, stdtrit  # scipy.stats takes a second to import


class Estimate(NamedTuple):
    """A mean, its standard error, and the degrees of freedom of that error: 0 when a single run leaves it unknown."""

    mean: float
    error: float
    freedom: float

    def interval(self, alpha: float) -> tuple[float, float] | None:
        """The two-sided interval that misses the true mean with chance `alpha`."""
        if not self.freedom:
            return None
        half = critical_t(alpha / 2, self.freedom) * self.error
        return self.mean - half, self.mean + half

    def p_below(self, bound: float) -> float | None:
        """The one-sided p-value for the claim that the true mean is under `bound`."""
        if not self.freedom:
            return None
        if not self.error:
            return float(self.mean >= bound)
        return float(stdtr(self.freedom, (self.mean - bound) / self.error))


def critical_t(alpha: float, freedom: float) -> float:
    """The value that Student's t exceeds with chance `alpha`."""
    return -float(stdtrit(freedom, alpha))


def estimate(values: Sequence[float]) -> Estimate:
    mean, n = fmean(values), len(values)
    return Estimate(mean, math.hypot(*(value - mean for value in values)) / math.sqrt(n * max(n - 1, 1)), n - 1)


def p_under_target(losses: Sequence[float], target: float) -> float | None:
    """The test that a record must pass: one-sided, that the mean of the final `losses` is under `target`."""
    return estimate(losses).p_below(target)


def difference(a: Mapping[Hashable, float], b: Mapping[Hashable, float]) -> Estimate:
    """The mean of `a` less that of `b`, both by seed: paired if they have the same seeds, else by Welch's rule."""
    if a.keys() == b.keys():
        return estimate([a[seed] - b[seed] for seed in a])
    x, y = estimate(list(a.values())), estimate(list(b.values()))
    error, freedom = math.hypot(x.error, y.error), min(x.freedom, y.freedom)
    if error and freedom:
        freedom = 1 / ((x.error / error) ** 4 / x.freedom + (y.error / error) ** 4 / y.freedom)
    return Estimate(x.mean - y.mean, error, freedom)
