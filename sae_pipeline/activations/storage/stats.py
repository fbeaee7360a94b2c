"""Normalization statistics of a training split."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sae_pipeline.activations.storage.moments import Moments


@dataclass(frozen=True)
class Stats:
    _mean: NDArray[np.float64]
    _variance: NDArray[np.float64]
    count: int
    normalized: bool = False
    """The rows were imported as already normalized, so by default they are left alone."""

    @classmethod
    def mix(cls, parts: list["Stats"], quotas: list[int]) -> Self:
        """Of batches that take these many rows from each part."""
        mixed = Moments.merge(
            Moments(quota, part._mean, part._variance) for part, quota in zip(parts, quotas, strict=True)
        )
        count = sum(part.count for part in parts)
        normalized = all(part.normalized for part in parts)
        return cls(mixed.mean, mixed.variance, count, normalized)

    @property
    def mean(self) -> Tensor:
        return torch.from_numpy(self._mean).float()

    @property
    def variance(self) -> Tensor:
        """Per dimension, with n in the denominator."""
        return torch.from_numpy(self._variance).float()

    @property
    def scale(self) -> float:
        """sqrt(d / mean |x - mean|^2)"""
        return 1 / math.sqrt(self._variance.mean())

    def transform(self, mean_center: bool | None = None, target_norm: float | None = None) -> tuple[Tensor, float]:
        """The shift and the scale of x -> scale * (x - shift)."""
        shift = self._mean * (not self.normalized if mean_center is None else mean_center)
        if target_norm is None:
            target_norm = 0 if self.normalized else math.sqrt(len(shift))
        norm = math.sqrt((self._variance + (self._mean - shift) ** 2).sum())
        return torch.from_numpy(shift).float(), target_norm / norm if target_norm else 1.0

    def normalize(self, x: Tensor, mean_center: bool | None = None, target_norm: float | None = None) -> Tensor:
        """Centres, then brings the RMS norm to `target_norm`: the root of the width by default, 0 for no scaling."""
        shift, scale = self.transform(mean_center, target_norm)
        x = torch.as_tensor(x)
        return (x - shift.to(x.device)) * scale

    def denormalize(self, x: Tensor, mean_center: bool | None = None, target_norm: float | None = None) -> Tensor:
        shift, scale = self.transform(mean_center, target_norm)
        x = torch.as_tensor(x)
        return x / scale + shift.to(x.device)


def side_by_side(parts: Sequence[Stats]) -> Stats:
    """Of paired rows. Their sites are always scaled, so that each counts alike."""
    means = [part._mean for part in parts]
    variances = [part._variance for part in parts]
    return Stats(np.concatenate(means), np.concatenate(variances), parts[0].count)


def of_columns(stats: Stats, columns: slice) -> Stats:
    return Stats(stats._mean[columns], stats._variance[columns], stats.count, stats.normalized)
