"""The coordinates that training works in, and folding them into a checkpoint that takes raw rows."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sae_pipeline.activations.storage.stats import Stats
from sae_pipeline.config.saes import Training
from sae_pipeline.kernels.choice import backend_for
from sae_pipeline.sae.base import Sae, standardize


def geometric_median(points: Tensor, tolerance: float = 1e-5, most_steps: int = 100) -> Tensor:
    """Weiszfeld's iteration. It works around the mean, and its limits are relative to the points' spread."""
    mean = points.double().mean(0)
    points = (points - mean).float()
    squares = points.square().sum(1)
    spread = math.sqrt(squares.mean()) or 1
    median = torch.zeros_like(points[0])
    for _ in range(most_steps):
        distances = (squares - 2 * points @ median + median @ median).clamp(min=(1e-4 * spread) ** 2).sqrt()
        weights = spread / distances
        median, before = weights @ points / weights.sum(), median
        if (median - before).norm() <= tolerance * spread:
            break
    return (median + mean).float()


@dataclass
class Normalizer:
    """targets = scale · (x - origin), and inputs = targets · preconditioner.

    `origin` is where `b_dec` starts, so the trained bias is what it has moved by.
    """

    origin: Tensor
    start: Tensor
    """`origin` in the user's normalized space."""
    preconditioner: Tensor | None
    scale: float
    deviation: float
    """The targets' deviation per dimension."""
    standardize: bool

    @classmethod
    def fit(cls, config: Training, stats: Stats, sample: Tensor, whiten: float) -> "Normalizer":
        if config.standardize:  # the stored statistics are of other rows than these
            sample = standardize(sample)
            variance, mean = torch.var_mean(sample.double(), 0, correction=0)
            stats = Stats(mean.numpy(), variance.numpy() + 1e-12, len(sample), stats.normalized)
        shift, scale = stats.transform(config.mean_center, config.target_norm)
        origin = stats.mean if config.b_dec_init == "mean" else shift
        if config.b_dec_init == "geometric_median":
            origin = geometric_median(sample[:8192])
        preconditioner = _covariance_power((sample - stats.mean) * stats.scale, -whiten) if whiten else None
        return cls(origin, scale * (origin - shift), preconditioner, scale, scale / stats.scale, config.standardize)

    def on(self, device: str, dtype: torch.dtype) -> "Normalizer":
        preconditioner = None if self.preconditioner is None else self.preconditioner.to(device, dtype)
        return Normalizer(
            self.origin.to(device), self.start.to(device), preconditioner, self.scale, self.deviation, self.standardize
        )

    def rescaled(self, scale: float) -> "Normalizer":
        growth = scale / self.scale
        return replace(self, start=self.start * growth, scale=scale, deviation=self.deviation * growth)

    def targets(self, raw: Tensor) -> Tensor:
        rows = raw.to(torch.float32, copy=True)
        return (standardize(rows) if self.standardize else rows).sub_(self.origin).mul_(self.scale)

    def inputs(self, targets: Tensor, dtype: torch.dtype) -> Tensor:
        if self.preconditioner is None:
            return targets.to(dtype)
        return backend_for(targets.device).product(targets.to(dtype), self.preconditioner.to(dtype))

    @torch.no_grad()
    def fold(self, sae: Sae) -> None:
        """Makes `sae` give the same codes for raw rows that it gave for inputs."""
        if self.preconditioner is not None:
            for part in sae.encoder.split(8192):
                part.copy_(part @ self.preconditioner.float())
        sae.b_enc.add_(sae.encoder @ sae.b_dec)
        sae.encoder.mul_(self.scale)
        sae.W_dec.div_(self.scale)
        sae.b_dec.div_(self.scale).add_(self.origin)


def _covariance_power(centred: Tensor, power: float) -> Tensor:
    """Scaled to keep the rows' norm. Adam then sees directions of like size, and few latents are left to die."""
    variances, directions = torch.linalg.eigh((centred.T @ centred / len(centred)).double())
    variances = variances.clamp(min=1e-12)
    gains = (variances + variances.mean() * max(0.01, centred.shape[1] / len(centred))) ** power
    gains *= (variances.sum() / (variances * gains**2).sum()).sqrt()
    matrix: Tensor = (directions * gains) @ directions.T
    return ((matrix + matrix.T) / 2).float()
