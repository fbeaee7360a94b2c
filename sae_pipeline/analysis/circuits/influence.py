"""How much each node bears on the logits, by every path. A matrix has a row of incoming edges for each node."""

import numpy as np
from scipy.sparse import csr_array


def input_shares(matrix: csr_array) -> csr_array:
    """Each edge's size as a share of all the edges into its target."""
    sizes = csr_array((np.abs(matrix.data), matrix.indices, matrix.indptr), matrix.shape)
    totals = np.maximum(sizes.sum(1), 1e-30)
    sizes.data /= np.repeat(totals, np.diff(matrix.indptr))
    return sizes


def along_all_paths(start: np.ndarray, matrix: csr_array) -> np.ndarray:
    """start · (A + A² + …). Edges lead only to later layers, so the sum ends."""
    total = np.zeros_like(start)
    while (start := start @ matrix).any():
        total += start
    return total


def largest_holding(values: np.ndarray, share: float, total: float | None = None) -> np.ndarray:
    """A mask of the fewest values that hold that share of the total, which is by default their sum."""
    if not values.any():
        return np.zeros(len(values), bool)
    ordered = np.sort(values)[::-1]
    running = np.cumsum(ordered, dtype=np.float64)
    last = min(int(np.searchsorted(running, share * (total or running[-1]))), len(values) - 1)
    return np.asarray(values >= ordered[last])


def targets_of(matrix: csr_array) -> np.ndarray:
    """The row of each stored edge."""
    return np.repeat(np.arange(matrix.shape[0], dtype=np.int32), np.diff(matrix.indptr))
