"""Resolving `dtype: auto`: the smallest type that holds a site's rows."""

import torch
from torch import Tensor

_HEADROOM = 16
"""The largest value of a whole corpus may be this many times that of a sample."""
_MOST_ROUNDING = 1e-4
"""Of a typical row's variance. Rounding adds about this much to every FVU."""


def choose_storage_type(rows: Tensor, largest: float, earlier: str | None = None) -> str:
    """From a sample of rows, and the largest value at any position. A site keeps its `earlier` type if that serves."""
    rows = rows.float().cpu()
    if earlier and _holds(earlier, rows, largest):
        return earlier
    return next((name for name in ("float16", "bfloat16") if _holds(name, rows, _HEADROOM * largest)), "float32")


def _holds(name: str, rows: Tensor, largest: float) -> bool:
    dtype = getattr(torch, name)
    if largest > torch.finfo(dtype).max:
        return False
    # Medians, so that a few huge rows hide nothing. Rows that are all alike tell nothing of the variance.
    rounding = (rows.to(dtype).float() - rows).square().sum(1).median()
    spread = (rows - rows.mean(0)).square().sum(1).median().minimum((rows - rows.roll(1, 0)).square().sum(1).median())
    return bool(rounding <= _MOST_ROUNDING * spread) or not bool(spread > 0)
