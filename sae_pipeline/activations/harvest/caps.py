"""Applying `max_rows` and `max_val_rows`."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from sae_pipeline.store.units import TRAIN, VAL, Table


def capped_counts(
    table: Table, rows_in: Callable[[int], int], max_rows: int | None, max_val_rows: int, val_share: float
) -> NDArray[np.int64]:
    """The rows to take from each unit. Each split takes its units in order, and the last may be cut short.

    The holdout gets its share of `max_rows`, and either split takes what the other cannot use.
    """

    def take(split: int, cap: float) -> NDArray[np.int64]:
        counts = np.zeros(len(table), np.int64)
        for unit in np.flatnonzero(table["split"] == split):
            if cap <= 0:
                break
            counts[unit] = min(rows_in(int(unit)), cap)
            cap -= counts[unit]
        return counts

    if max_rows is None:
        return take(TRAIN, math.inf) + take(VAL, max_val_rows)
    reserved = take(VAL, min(math.ceil(max_rows * val_share), max_rows - 1, max_val_rows))
    train = take(TRAIN, max_rows - reserved.sum())
    return train + take(VAL, min(max_rows - train.sum(), max_val_rows))
