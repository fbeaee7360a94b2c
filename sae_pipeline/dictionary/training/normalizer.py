"""The coordinates that training works in, and folding them into a checkpoint that takes raw rows."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sae_pipeline.activations.storage.stats import Stats, of_columns
from sae_pipeline.config.saes import Training
from sae_pipeline.dictionary.base import Sae, standardize
from sae_pipeline.dictionary.wiring import Wiring
from sae_pipeline.kernels.choice import backend_for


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
        before = median
        median = weights @ points / weights.sum()
        if (median - before).norm() <= tolerance * spread:
            break
    return (median + mean).float()


@dataclass
class Normalizer:
    """normalized = scale · (rows - origin). Targets are columns of that, and inputs are columns times `preconditioner`.

    `origin` is where `b_dec` starts, so the trained bias is what it has moved by.
    """

    origin: Tensor
    start: Tensor
    """`origin` in the user's normalized space."""
    preconditioner: Tensor | None
    scale: Tensor
    """By column, with one value for each site."""
    deviation: float
    """The targets' deviation per dimension."""
    standardize: bool
    wiring: Wiring

    @classmethod
    def fit(cls, config: Training, stats: Stats, sample: Tensor, whiten: float, wiring: Wiring) -> "Normalizer":
        if config.standardize:  # the stored statistics are of other rows than these
            sample = standardize(sample)
            variance, mean = torch.var_mean(sample.double(), 0, correction=0)
            stats = Stats(mean.numpy(), variance.numpy() + 1e-12, len(sample), stats.normalized)
        origin, shift, scale, to_unit = torch.zeros((4, sample.shape[1]))
        deviations = []
        for site in wiring.sites:
            own = of_columns(stats, site)
            shift[site], factor = own.transform(config.mean_center, config.target_norm)
            origin[site] = own.mean if config.b_dec_init == "mean" else shift[site]
            if config.b_dec_init == "geometric_median":
                origin[site] = geometric_median(sample[:8192, site])
            scale[site] = factor
            to_unit[site] = own.scale
            deviations.append(factor / own.scale)
        read = wiring.inputs
        preconditioner = (
            _covariance_power((sample[:, read] - stats.mean[read]) * to_unit[read], -whiten) if whiten else None
        )
        deviation = sum(deviations[site] for site in wiring.written_sites) / len(wiring.decoders)
        return cls(origin, scale * (origin - shift), preconditioner, scale, deviation, config.standardize, wiring)

    def on(self, device: str, dtype: torch.dtype) -> "Normalizer":
        preconditioner = None if self.preconditioner is None else self.preconditioner.to(device, dtype)
        origin, start, scale = (each.to(device) for each in (self.origin, self.start, self.scale))
        return replace(self, origin=origin, start=start, scale=scale, preconditioner=preconditioner)

    def on_host(self) -> "Normalizer":
        return self.on("cpu", torch.float32)

    def grown(self, growth: float) -> "Normalizer":
        return replace(self, start=self.start * growth, scale=self.scale * growth, deviation=self.deviation * growth)

    def normalized(self, raw: Tensor) -> Tensor:
        rows = raw.to(torch.float32, copy=True)
        return (standardize(rows) if self.standardize else rows).sub_(self.origin).mul_(self.scale)

    def inputs(self, normalized: Tensor, dtype: torch.dtype) -> Tensor:
        read = normalized[:, self.wiring.inputs].to(dtype)
        if self.preconditioner is None:
            return read.contiguous()
        return backend_for(read.device).product(read, self.preconditioner.to(dtype))

    @torch.no_grad()
    def fold(self, sae: Sae) -> None:
        """Makes `sae` give the same codes and predictions for raw rows that it gave for inputs."""
        read = self.wiring.inputs
        predicted = self.wiring.targets
        if self.preconditioner is not None:
            for part in (*sae.encoder.split(8192), *([sae.W_skip] if sae.config.skip else ())):
                part.copy_(part @ self.preconditioner.float())
        if self.wiring.reconstructs:
            sae.b_enc.add_(sae.encoder @ sae.b_dec)
        sae.encoder.mul_(self.scale[read])
        sae.W_dec.div_(self.scale[predicted])
        sae.b_dec.div_(self.scale[predicted]).add_(self.origin[predicted])
        if not self.wiring.reconstructs:
            sae.b_enc.sub_(sae.encoder @ self.origin[read])
        if sae.config.skip:
            sae.W_skip.mul_(self.scale[read]).div_(self.scale[predicted, None])
            sae.b_dec.sub_(sae.W_skip @ self.origin[read])
        if len(self.wiring.decoders) > 1:
            first_columns = [self.wiring.sites[block.site].start for block in self.wiring.decoders]
            sae.source_scales.copy_(self.scale[first_columns])


def _covariance_power(centred: Tensor, power: float) -> Tensor:
    """Scaled to keep the rows' norm. Adam then sees directions of like size, and few latents are left to die."""
    variances, directions = torch.linalg.eigh((centred.T @ centred / len(centred)).double())
    variances = variances.clamp(min=1e-12)
    gains = (variances + variances.mean() * max(0.01, centred.shape[1] / len(centred))) ** power
    gains *= (variances.sum() / (variances * gains**2).sum()).sqrt()
    matrix: Tensor = (directions * gains) @ directions.T
    return ((matrix + matrix.T) / 2).float()
