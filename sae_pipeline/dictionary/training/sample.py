"""The rows that a training is set up from."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from sae_pipeline.activations.storage.outliers import outliers_at_any
from sae_pipeline.activations.storage.stats import Stats
from sae_pipeline.dictionary.base import standardize
from sae_pipeline.dictionary.wiring import Wiring

SAMPLE_ROWS = 32768


def sample_rows(wiring: Wiring) -> int:
    """How many a training is set up from. A row of all a model's layers is wide."""
    return SAMPLE_ROWS // 2 if wiring.is_cross_layer else SAMPLE_ROWS


@dataclass
class Sample:
    rows: Tensor
    stats: Stats
    """Of all the training rows."""
    sources: Tensor
    """The number of each row's source."""
    quotas: list[int]
    """Each source's rows in a batch, in the batch's order."""
    wiring: Wiring
    outliers: Tensor | None = None
    """Those that `typical` left out."""

    @classmethod
    def of_one_source(cls, rows: Tensor, stats: Stats, batch_size: int, wiring: Wiring | None = None) -> Self:
        sources = torch.zeros(len(rows), dtype=torch.int64)
        return cls(rows, stats, sources, [batch_size], wiring or Wiring.sae(rows.shape[1]))

    def by_source(self) -> list[Tensor]:
        if self.quotas[1:]:
            return [self.rows[self.sources == n] for n in range(len(self.quotas))]
        return [self.rows]

    def typical(self, standardized: bool) -> "Sample":
        """Without outliers. If those weigh on the stored statistics, it has statistics of its own."""
        kept = torch.ones(len(self.rows), dtype=torch.bool)
        for number, rows in enumerate(self.by_source()):
            rows = standardize(rows) if standardized else rows
            kept[self.sources == number] = ~outliers_at_any(rows, self.wiring.sites)
        rows = self.rows if kept.all() else self.rows[kept]
        stats = self.stats
        variance, mean = (each.double() for each in torch.var_mean(rows, 0, correction=0))
        # Outliers may also be too rare for the sample to hold one.
        is_skewed = any(stats.variance[site].sum() > 1.5 * variance[site].sum() for site in self.wiring.sites)
        if all(variance[site].any() for site in self.wiring.sites) and (not kept.all() or is_skewed):
            stats = Stats(mean.numpy(), variance.numpy(), len(rows), stats.normalized)
        return Sample(rows, stats, self.sources[kept], self.quotas, self.wiring, self.rows[~kept])
