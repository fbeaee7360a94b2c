"""Standard errors of ratios. Rows of one passage or picture are alike, so whole groups count as the observations."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_SHIFTS = 20
"""At most this many shifts in density are listed."""
_SIGNIFICANT = 4.0
"""A shift is listed only if it is this many standard errors."""


class Groups(NamedTuple):
    """One source's sums, with an entry for each group."""

    numerators: np.ndarray
    denominators: np.ndarray
    sizes: np.ndarray
    share: float = 1.0
    """The source's weight in the mixture."""


def ratio_error(sources: Sequence[Groups]) -> float | None:
    """Of Σ share · mean numerator / Σ share · mean denominator, by the delta method. None without two groups each."""
    weights = [each.share / max(each.sizes.sum(), 1) for each in sources]
    numerator, denominator = sum(
        weight * np.array([each.numerators.sum(), each.denominators.sum()])
        for weight, each in zip(weights, sources, strict=True)
    ) + np.zeros(2)
    if not denominator or any(len(each.sizes) < 2 for each in sources):
        return None
    variance = 0.0
    for weight, each in zip(weights, sources, strict=True):
        misses = each.numerators - numerator / denominator * each.denominators
        misses = misses - each.sizes * misses.sum() / max(each.sizes.sum(), 1)  # quotas are fixed, not drawn
        variance += weight**2 * (misses @ misses) * len(misses) / (len(misses) - 1)
    return math.sqrt(variance) / abs(float(denominator))


def density_shifts(before: np.ndarray, rows_before: int, now: np.ndarray, rows_now: int) -> list[int]:
    """The places that differ most, by the gap between the roots, whose noise is alike for rare and dense features."""
    errors = 2 * np.abs(np.sqrt(now) - np.sqrt(before)) / np.sqrt(1 / rows_before + 1 / rows_now)
    return [int(at) for at in np.argsort(-errors, kind="stable")[:_SHIFTS] if errors[at] >= _SIGNIFICANT]
