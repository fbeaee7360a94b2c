"""The arithmetic of `max_tokens`, `max_items`, `max_rows` and `max_val_rows`."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from sae_pipeline.engine.store.units import TRAIN, VAL, Table

ORDER_FILE = "order.npy"
ORDER = np.dtype([("rank", "<i8"), ("size", "<i8")])
"""Per unit: its place in the order of reading, and its tokens."""
_SPREAD = 32


def holdout_units(val_share: float) -> int:
    """How many units a holdout should span. Finding them takes about 4,096 units of reading at most."""
    return min(_SPREAD, math.ceil(4096 * val_share))


def pool(splits: NDArray[np.uint8], order: Table, cap: int, val_share: float) -> NDArray[np.bool_]:
    """The whole units that a cap is met from: the first of each split, in the order of reading."""
    inside = np.zeros(len(order), bool)
    val_cap = cap * val_share
    for split, fewest in ((TRAIN, 0), (VAL, holdout_units(val_share))):
        own = np.flatnonzero(splits == split)
        own = own[np.argsort(order["rank"][own])]
        before = np.cumsum(order["size"][own]) - order["size"][own]
        inside[own[: max(fewest, np.searchsorted(before, cap if split == TRAIN else val_cap))]] = True
        val_cap = max(val_cap, cap - order["size"][inside].sum())
    return inside


def capped_counts(
    table: Table,
    rows_in: Callable[[int], int],
    max_rows: int | None,
    max_val_rows: int,
    val_share: float,
    item_rows: int | None = None,
    sample_rows: int | None = None,
) -> NDArray[np.int64]:
    """The rows to take from each unit. Each split takes its units in order, and the last may be cut short.

    The holdout gets its share of `max_rows`, and either split takes what the other cannot use. With `item_rows`, a
    holdout is spread over many units, in items of that many rows: fewer would favour an item's first positions.
    With `sample_rows`, the training split is only such a sample.
    """

    def take(split: int, cap: float) -> NDArray[np.int64]:
        counts = np.zeros(len(table), np.int64)
        own = np.flatnonzero(table["split"] == split)
        turns = [(own, math.inf)]
        if split == VAL and item_rows:
            turns.insert(0, (own[:_SPREAD], math.ceil(cap / _SPREAD / item_rows) * item_rows))
        elif sample_rows and item_rows:
            cap = min(cap, sample_rows)
            turns.insert(0, (own, math.ceil(cap / max(len(own), 1) / item_rows) * item_rows))
        for numbers, most in turns:
            for unit in numbers:
                if cap <= 0:
                    break
                more = min(min(rows_in(int(unit)), most) - counts[unit], cap)
                counts[unit] += more
                cap -= more
        return counts

    if max_rows is None:
        return take(TRAIN, math.inf) + take(VAL, max_val_rows)
    reserved = take(VAL, min(math.ceil(max_rows * val_share), max_rows - 1, max_val_rows))
    train = take(TRAIN, max_rows - reserved.sum())
    if sample_rows and train.sum() == sample_rows:
        return train + reserved
    return train + take(VAL, min(max_rows - train.sum(), max_val_rows))
