"""The few features that move the output most along a direction, for the least change to everything else.

With g the direction and F the Fisher matrix at the site, adding v gains g·v, and changes the output by a KL divergence
of about vᵀFv / 2. The features are picked one at a time to maximize the difference, with amounts that are not negative.
"""

import numpy as np
from scipy.linalg import solve_triangular
from scipy.optimize import nnls
from torch import Tensor
from torch.nn.functional import normalize

MOST_FEATURES = 16
_CANDIDATES = 1024
_DAMPING = 0.3
"""Added to the Fisher matrix's diagonal, as a share of its mean, since it is estimated from few rows."""


def choose_features(decoder: Tensor, is_usable: Tensor, direction: Tensor, gradients: Tensor) -> dict[int, float]:
    """Their amounts, up to a common factor, with the feature that gains most first.

    `gradients` [rows, width] are those of the log-likelihood of the model's own samples. Their mean square is F.
    """
    cosines = (normalize(decoder) @ direction).where(is_usable, 0)
    candidates = cosines.topk(min(_CANDIDATES, int((cosines > 0).sum()))).indices
    rows = decoder[candidates].cpu().double()
    gradients = gradients.cpu().double()
    projected = rows @ gradients.T
    fisher = projected @ projected.T / len(gradients) + _DAMPING * gradients.square().mean() * rows @ rows.T
    gains = (rows @ direction.cpu().double()).numpy()
    chosen, amounts = _greedy(gains, fisher.numpy())
    order = np.argsort(-amounts * gains[chosen], kind="stable")
    return {int(candidates[chosen[at]]): float(amounts[at]) for at in order if amounts[at] > 0}


def _greedy(gains: np.ndarray, costs: np.ndarray) -> tuple[list[int], np.ndarray]:
    """Maximizes gains·a - aᵀ·costs·a / 2 over a ≥ 0 with few entries."""
    chosen: list[int] = []
    amounts = np.zeros(0)
    if not len(gains) or not costs.any():
        return chosen, amounts
    for _ in range(MOST_FEATURES):
        gains_left = (gains - costs[:, chosen] @ amounts) / np.sqrt(costs.diagonal())
        gains_left[chosen] = 0
        if gains_left.max() <= 1e-6 * (gains / np.sqrt(costs.diagonal())).max():
            break
        chosen.append(int(gains_left.argmax()))
        own_costs = costs[np.ix_(chosen, chosen)]
        # A small dictionary may have more features than dimensions.
        root = np.linalg.cholesky(own_costs + 1e-9 * np.diag(own_costs.diagonal()))
        amounts = nnls(root.T, solve_triangular(root, gains[chosen], lower=True))[0]
    return chosen, amounts
