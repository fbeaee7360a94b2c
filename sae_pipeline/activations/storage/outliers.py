"""Outlier rows: a few that lie so far out that they would outweigh all others."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

MEDIANS = 5
"""An outlier is further from the centre than so many times the median row."""
MOST = 0.05
"""Where a larger share of the rows is that far out, they are a part of the data like any other."""
FIRING = 0.25
"""Thousands of latents may pass their thresholds on an outlier. Only one that explains this much of it counts."""
_CENTRE_ROWS = 2048


class Spread(NamedTuple):
    centre: Tensor
    """The median of each dimension."""
    typical: float
    """A typical row's distance from it."""

    @classmethod
    def of(cls, rows: Tensor) -> Self:
        centre = rows[:: max(len(rows) // _CENTRE_ROWS, 1)].median(0).values
        distances = cls(centre, 0).distances(rows)
        typical = float(distances.median())
        if (distances > MEDIANS * typical).float().mean() > MOST:
            typical = float(distances.quantile(1 - MOST))
        return cls(centre, typical or float(distances.max()) or 1.0)

    def distances(self, rows: Tensor) -> Tensor:
        centre = self.centre.to(rows.device)
        return torch.cat([(part - centre).norm(dim=1) for part in rows.split(4096)])

    def outliers(self, rows: Tensor) -> Tensor:
        """[rows], boolean."""
        return self.distances(rows) > MEDIANS * self.typical


def outliers_at_any(rows: Tensor, sites: Sequence[slice]) -> Tensor:
    """[rows], boolean. `sites` are the columns of paired rows."""
    return torch.stack([Spread.of(rows[:, site]).outliers(rows[:, site]) for site in sites]).any(0)
