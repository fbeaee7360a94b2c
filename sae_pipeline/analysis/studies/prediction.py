"""How much of a column can be predicted from something, on documents that the fit has not seen."""

from typing import Any

import numpy as np
from scipy import sparse, stats
from scipy.sparse.linalg import LinearOperator, lsqr

_PENALTIES = (0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0, 300.0)
"""For inputs whose variances add up to one."""
_TUNING_EVERY = 4


def explained(known: Any, outcomes: np.ndarray, unseen: Any, truth: np.ndarray, *, are_groups: bool) -> float:
    """Of ridge regression from dense or sparse inputs: the mean AUROC for groups, and R² for a number.

    The penalty is chosen on a quarter of the known documents.
    """
    is_tuning = np.arange(len(outcomes)) % _TUNING_EVERY == 0
    fitting = np.flatnonzero(~is_tuning)
    tuning = np.flatnonzero(is_tuning)
    scores = []
    for outcome, wanted in zip(outcomes.T, truth.T, strict=True):
        if np.ptp(wanted) == 0:
            continue
        tried = (_predicted(known[fitting], outcome[fitting], known[tuning], penalty) for penalty in _PENALTIES)
        penalty = _PENALTIES[np.argmin([((each - outcome[tuning]) ** 2).sum() for each in tried])]
        predicted = _predicted(known, outcome, unseen, penalty)
        if are_groups:
            scores.append(auroc(predicted, wanted > 0))
        else:
            scores.append(max(1 - np.mean((predicted - wanted) ** 2) / wanted.var(), 0))
    return float(np.mean(scores))


def auroc(scores: np.ndarray, is_in_group: np.ndarray) -> float:
    """The chance that a document of the group scores higher than another. A tie counts half."""
    inside = is_in_group.sum()
    ranks = stats.rankdata(scores)[is_in_group].sum()
    return float((ranks - inside * (inside + 1) / 2) / inside / (len(scores) - inside))


def _predicted(known: Any, outcome: np.ndarray, unseen: Any, penalty: float) -> np.ndarray:
    mean = np.asarray(known.mean(0), float)
    squares = known.power(2) if sparse.issparse(known) else known**2
    variance = max(float(squares.sum() / len(outcome) - mean @ mean), 1e-12)
    # The mean is taken off within the products, so that a sparse matrix stays sparse.
    centred = LinearOperator(
        known.shape,
        lambda weights: known @ weights - mean @ weights,
        lambda errors: known.T @ errors - mean * errors.sum(),
    )
    weights = lsqr(centred, outcome - outcome.mean(), damp=np.sqrt(penalty * variance), atol=1e-3, btol=1e-3)[0]
    return np.asarray(unseen @ weights - mean @ weights + outcome.mean())
