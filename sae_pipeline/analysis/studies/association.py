"""Whether a feature goes with an outcome, among documents of like length.

Both are first regressed on length, and the test is of the product of their residuals (Shah and Peters, 2020). It holds
if either regression is right.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy import linalg, sparse, stats

from sae_pipeline.analysis.studies.lengths import Lengths

FALSE_DISCOVERY_RATE = 0.05
_NOTHING_LEFT = 1e-9
"""A residual with less than this share of the variance is rounding error."""


class Effect(NamedTuple):
    effect: float
    low: float
    high: float
    """These two bound a 95% interval."""
    p: float
    """Two-sided."""


class LengthAdjusted:
    """A set of documents. Those of one cluster are copies of each other, and together count as one."""

    def __init__(self, lengths: Lengths, clusters: np.ndarray, weights: np.ndarray) -> None:
        self.weights = weights
        self._clusters = np.unique(clusters, return_inverse=True)[1]
        self._curves = lengths.curves(self._clusters.max() + 1)
        self._weighted_curves = sparse.diags_array(weights) @ self._curves
        self._inverse = linalg.pinvh((self._curves.T @ self._weighted_curves).toarray(), rtol=1e-10)

    def residual(self, values: np.ndarray) -> np.ndarray:
        """What length does not explain, of one value for each document."""
        centred = values - np.average(values, weights=self.weights)
        left = centred - self._curves @ (self._inverse @ (self._weighted_curves.T @ centred))
        is_explained = self.weights @ left**2 <= _NOTHING_LEFT * (self.weights @ centred**2)
        return np.zeros_like(left) if is_explained else np.asarray(left)

    def scores(self, marks: Any, residuals: np.ndarray) -> np.ndarray:
        """[features, outcomes]: rough z-scores, for a sparse matrix of zeros and ones, and outcomes' residuals."""
        projections = (marks.T @ self._weighted_curves).toarray()
        spread = marks.T @ self.weights - ((projections @ self._inverse) * projections).sum(1)
        variances = np.average(residuals**2, axis=0, weights=self.weights)
        products = marks.T @ (self.weights[:, None] * residuals)
        return np.asarray(products / np.sqrt(np.outer(spread.clip(1), variances.clip(1e-300))))

    def effect(self, has_feature: np.ndarray, outcome: np.ndarray, *, is_group: bool) -> Effect:
        """For a group, how much larger a share of it has the feature than of the other documents.

        For a number, how much higher it is in the documents that have the feature.
        """
        x = self.residual(has_feature.astype(float))
        y = self.residual(outcome)
        if not x.any() or not y.any():
            return Effect(0.0, 0.0, 0.0, 1.0)
        products = np.bincount(self._clusters, self.weights * x * y)
        # The first variance is too small where a rare feature misses a rare group, and the second where it hits.
        observed = products @ products
        masses = np.bincount(self._clusters, self.weights * x)
        expected = masses @ masses * np.average(y**2, weights=self.weights)
        error = np.sqrt(max(observed, expected))
        total = products.sum()
        margin = stats.norm.ppf(0.975) * error
        bounds = np.array([total, total - margin, total + margin]) / (self.weights @ (y if is_group else x) ** 2)
        effect, low, high = (bounds.clip(-1, 1) if is_group else bounds).tolist()
        return Effect(effect, low, high, float(2 * stats.norm.sf(abs(total) / error)))


def are_discoveries(effects: list[Effect], directions: list[int]) -> list[bool]:
    """By Benjamini and Hochberg's rule. An effect must also have the sign that was predicted for it."""
    p_values = [each.p if each.effect * sign > 0 else 1.0 for each, sign in zip(effects, directions, strict=True)]
    if not p_values:
        return []
    return list((stats.false_discovery_control(p_values) <= FALSE_DISCOVERY_RATE).tolist())
