"""Making rows of very unequal size count alike: outliers, and with `balance` the sources of a mixture."""

from typing import NamedTuple

import torch
from torch import Tensor

from sae_pipeline.activations.storage.outliers import FIRING, MEDIANS, Spread
from sae_pipeline.dictionary.training.normalizer import Normalizer
from sae_pipeline.dictionary.training.sample import Sample


class Scaled(NamedTuple):
    scales: Tensor
    """[rows]: a row counts as it would if it were multiplied by this. The SAE still sees it at its true size."""
    is_typical: Tensor
    floors: Tensor
    """[rows]: codes up to this do not count as firing."""


class RowScales:
    """For one rank's share of each batch."""

    def __init__(self, typical: Sample, normalizer: Normalizer, share: slice, balance: bool, device: str) -> None:
        parts = [normalizer.normalized(rows[:8192]) for rows in typical.by_source()]
        spreads = [Spread.of(part) for part in parts]
        quotas = torch.tensor(typical.quotas)
        source = torch.repeat_interleave(quotas)[share]
        variances = torch.stack([part.var(0, correction=0).mean() for part in parts])
        if balance:
            scales = normalizer.deviation / variances.sqrt()
        else:
            scales = torch.ones(len(parts))
        self._source = source[:, None].to(device)
        self._scales = scales.nan_to_num(posinf=1)[source].to(device)
        self._centres = torch.stack([spread.centre for spread in spreads], 1).to(device)
        self._offsets = self._centres.square().sum(0)
        self._typical = torch.tensor([spread.typical for spread in spreads])[source].to(device)

    def of(self, targets: Tensor, most_outliers: int | None) -> Scaled:
        """Keeps at most `most_outliers` outlier rows. It zeroes the rest in place, and gives them no weight."""
        # Expanded, the distance needs no copy of the batch.
        shifts = (self._offsets - 2 * (targets @ self._centres)).gather(1, self._source)[:, 0]
        distances = (targets.norm(dim=1).square() + shifts).clamp(min=0).sqrt()
        is_typical = distances <= MEDIANS * self._typical
        scales = self._scales * torch.where(is_typical, 1, self._typical / distances)
        if most_outliers is not None:
            kept = is_typical | ((~is_typical).cumsum(0) <= most_outliers)
            if targets.is_cuda or not kept.all():  # asking would make a GPU wait
                targets.mul_(kept[:, None])
            scales = scales * kept
        return Scaled(scales, is_typical, ~is_typical * (FIRING * distances))
