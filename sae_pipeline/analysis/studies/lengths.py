"""The ways in which an outcome may depend on the documents' length."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.interpolate import BSpline

_DOCUMENTS_PER_KNOT = 100
_FEWEST_KNOTS = 4
_MOST_KNOTS = 24
_MOST_STEPS = 4


class Lengths(NamedTuple):
    values: np.ndarray
    """By document."""
    steps: tuple[float, ...] = ()
    """The lengths above which the outcome jumps, as a column "is long" would."""

    def of(self, documents: np.ndarray) -> "Lengths":
        return self._replace(values=self.values[documents])

    def curves(self, distinct_documents: int) -> sparse.csr_array:
        """[documents, curves]. Their sums are the functions that bend only at quantiles, and jump only at the steps."""
        knots = int(np.clip(distinct_documents // _DOCUMENTS_PER_KNOT, _FEWEST_KNOTS, _MOST_KNOTS))
        logarithms = np.log1p(self.values.astype(float))
        corners = np.unique(np.quantile(logarithms, np.linspace(0, 1, knots)))
        if len(corners) == 1:
            return sparse.csr_array(np.ones((len(logarithms), 1)))
        lines = BSpline.design_matrix(logarithms, np.r_[corners[0], corners, corners[-1]], 1)
        jumps = sparse.csr_array(self.values[:, None] > np.array(self.steps), dtype=float)
        return sparse.csr_array(sparse.hstack([lines, jumps]))


def most_telling(measures: np.ndarray, outcomes: np.ndarray) -> tuple[int, tuple[float, ...]]:
    """Of [documents, measures], the one that best explains [documents, outcomes], and its steps.

    Allowing for several measures at once would also allow for how long the words are, which is a matter of content.
    """
    best = (np.inf, 0, tuple[float, ...]())
    for number, values in enumerate(measures.T):
        lengths = Lengths(values, _steps(values, outcomes))
        curves = lengths.curves(len(values))
        weights = np.linalg.lstsq((curves.T @ curves).toarray(), curves.T @ outcomes, rcond=1e-10)[0]
        best = min(best, (float(((outcomes - curves @ weights) ** 2).sum()), number, lengths.steps))
    return best[1:]


def _steps(values: np.ndarray, outcomes: np.ndarray) -> tuple[float, ...]:
    """The splits of a small regression tree."""
    distinct, value_of, counts = np.unique(values, return_inverse=True, return_counts=True)
    sums = np.column_stack([np.bincount(value_of, outcome) for outcome in outcomes.T])
    bounds = [0, len(distinct)]
    for _ in range(min(_MOST_STEPS, len(distinct) - 1)):
        gains = np.full(len(distinct), -1.0)
        for start, end in pairwise(bounds):
            sizes = counts[start:end].cumsum()
            totals = sums[start:end].cumsum(0)
            excess = totals[:-1] - sizes[:-1, None] * totals[-1] / sizes[-1]
            gains[start + 1 : end] = (excess**2).sum(1) * (1 / sizes[:-1] + 1 / (sizes[-1] - sizes[:-1]))
        bounds = sorted([*bounds, int(gains.argmax())])
    return tuple(float(distinct[bound - 1]) for bound in bounds[1:-1])
