"""The rows that a training is set up from."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from sae_pipeline.activations.storage.outliers import Spread
from sae_pipeline.activations.storage.stats import Stats
from sae_pipeline.sae.base import standardize

SAMPLE_ROWS = 32768


@dataclass
class Sample:
    rows: Tensor
    stats: Stats
    """Of all the training rows."""
    sources: Tensor
    """The number of each row's source."""
    quotas: list[int]
    """Each source's rows in a batch, in the batch's order."""
    outliers: Tensor | None = None
    """Those that `typical` left out."""

    @classmethod
    def of_one_source(cls, rows: Tensor, stats: Stats, batch_size: int) -> Self:
        return cls(rows, stats, torch.zeros(len(rows), dtype=torch.int64), [batch_size])

    def by_source(self) -> list[Tensor]:
        return [self.rows[self.sources == n] for n in range(len(self.quotas))] if self.quotas[1:] else [self.rows]

    def typical(self, standardized: bool) -> "Sample":
        """Without outliers. If those weigh on the stored statistics, it has statistics of its own."""
        kept = torch.ones(len(self.rows), dtype=torch.bool)
        for number, rows in enumerate(self.by_source()):
            rows = standardize(rows) if standardized else rows
            kept[self.sources == number] = ~Spread.of(rows).outliers(rows)
        rows, stats = self.rows if kept.all() else self.rows[kept], self.stats
        variance, mean = (each.double() for each in torch.var_mean(rows, 0, correction=0))
        # Outliers may also be too rare for the sample to hold one.
        if variance.any() and (not kept.all() or stats.variance.sum() > 1.5 * variance.sum()):
            stats = Stats(mean.numpy(), variance.numpy(), len(rows), stats.normalized)
        return Sample(rows, stats, self.sources[kept], self.quotas, self.rows[~kept])
