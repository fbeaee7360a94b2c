"""How well an SAE reconstructs held-out rows, beside PCA."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sae_pipeline.activations.batches.quotas import Quotas
from sae_pipeline.activations.storage.outliers import Spread
from sae_pipeline.activations.storage.reader import Activations
from sae_pipeline.config.saes import SaeConfig
from sae_pipeline.evaluation.coding import encode_rows, spread
from sae_pipeline.evaluation.uncertainty import Groups, ratio_error
from sae_pipeline.sae.base import Sae
from sae_pipeline.store.artifact import Artifact

DENSE = 0.1
"""A latent that fires on a larger share of rows is very dense."""
_PCA_ROWS, _SPREAD_ROWS = 32768, 8192
_DENSITY_EDGES = np.arange(-28, 1) / 4


@dataclass
class Source:
    train: Activations
    held_out: Activations
    """The training rows again, where there is no holdout."""
    share: float
    """Of a training batch."""

    @cached_property
    def usual(self) -> Spread:
        return Spread.of(self.train[spread(len(self.train), _SPREAD_ROWS)])

    @classmethod
    def of(cls, memmap: Artifact, share: float = 1.0) -> "Source":
        train, val = Activations(memmap, "train"), Activations(memmap, "val")
        return cls(train, val if len(val) else train, share)


def open_sources(memmaps: dict[str, Artifact], config: SaeConfig) -> dict[str, Source]:
    shares = Quotas(config.quotas(batch_size=1)).shares
    return {name: Source.of(memmaps[name], share) for name, share in shares.items()}


@dataclass
class Judged:
    """The evaluated rows of one source."""

    rows: Activations
    indexes: np.ndarray
    errors: np.ndarray
    is_outlier: np.ndarray
    means: dict[str, Any]
    """Over those rows, in float64."""

    def groups(self, centre: Tensor, share: float = 1.0) -> Groups:
        """Squared errors and squared distances from `centre`, by unit."""
        parts = np.array_split(self.indexes, len(self.indexes) // 4096 + 1)
        distances = torch.cat([(self.rows[part].double() - centre).square().sum(1) for part in parts]).numpy()
        unit = np.unique(np.searchsorted(self.rows.unit_starts, self.indexes, "right"), return_inverse=True)[1]
        return Groups(np.bincount(unit, self.errors), np.bincount(unit, distances), np.bincount(unit), share)


def measure(sae: Sae, sources: dict[str, Source], most_rows: int, batch_size: int | None = None) -> dict[str, Any]:
    """Metrics of the mixture, with each source's own under `sources`."""
    return summarize(sae, sources, {name: judge(sae, each, most_rows, batch_size) for name, each in sources.items()})


def densities(sources: dict[str, Source], judged: dict[str, Judged]) -> np.ndarray:
    """The share of the mixture's rows that each latent fires on."""
    return np.asarray(sum(judged[name].means["fired"] * source.share for name, source in sources.items()))


def summarize(sae: Sae, sources: dict[str, Source], judged: dict[str, Judged]) -> dict[str, Any]:
    keys = next(iter(judged.values())).means
    mixed: dict[str, Any] = {
        key: sum(judged[name].means[key] * sources[name].share for name in sources) for key in keys
    }
    pca = _Pca(sources, sae.b_dec.device)
    own: dict[str, dict[str, Any]] = {
        name: _summarize(each.means, pca)
        | {"rows": len(each.indexes), "fvu_se": ratio_error([each.groups(each.means["x"])])}
        for name, each in judged.items()
    }
    metrics = _summarize(mixed, pca) | {"rows": sum(each["rows"] for each in own.values())}
    if len(sources) > 1:
        metrics["fvu_se"] = ratio_error([judged[name].groups(mixed["x"], sources[name].share) for name in sources])
    else:
        metrics["fvu_se"] = next(iter(own.values()))["fvu_se"]
    metrics["split"] = "val" if all(source.held_out is not source.train for source in sources.values()) else "train"
    density = densities(sources, judged)
    counts = np.histogram(np.log10(density[density > 0]).clip(_DENSITY_EDGES[0], 0), _DENSITY_EDGES)[0]
    metrics["density_histogram"] = {"log10_edges": _DENSITY_EDGES.tolist(), "counts": counts.tolist()}
    return metrics | {"sources": own}


def judge(sae: Sae, source: Source, most_rows: int, batch_size: int | None = None) -> Judged:
    rows, usual = source.held_out, source.usual
    indexes, errors, outliers = spread(len(rows), most_rows), [], []
    sums: dict[str, Any] = {}
    for coded in encode_rows(sae, rows, indexes, batch_size):
        x, rebuilt = coded.x.cpu().double(), coded.reconstruction(sae).cpu().double()
        size, rebuilt_size = x.norm(dim=1), rebuilt.norm(dim=1)
        errors.append((x - rebuilt).square().sum(1))
        outliers.append(usual.outliers(x))
        typical = (~outliers[-1]).double()
        parts = {
            "error": errors[-1].sum(),
            "x": x.sum(0),
            "outer": x.T @ x,
            "cosine": ((x * rebuilt).sum(1) / (size * rebuilt_size).clamp(min=1e-300)).sum(),
            "shrinkage": torch.where(size > 0, rebuilt_size / size, 1).sum(),
            "fired": coded.pattern.latents.bincount(minlength=sae.latents).cpu().double(),
            "outliers": outliers[-1].double().sum(),
            "typical_error": typical @ errors[-1],
            "typical_x": typical @ x,
            "typical_square": typical @ size.square(),
            "typical_fired": typical[coded.pattern.rows.cpu()].sum(),
        }
        sums = {key: sums.get(key, 0) + part for key, part in parts.items()}
    means = {key: total / len(indexes) for key, total in sums.items()}
    return Judged(rows, indexes, torch.cat(errors).numpy(), torch.cat(outliers).numpy(), means)


def _summarize(means: dict[str, Any], pca: "_Pca") -> dict[str, Any]:
    variance = max(float(means["outer"].trace() - means["x"].square().sum()), 1e-300)
    l0, typical = float(means["fired"].sum()), max(1 - float(means["outliers"]), 1e-300)
    square, centre = float(means["typical_square"]), means["x"]
    typical_variance = max(square - float(means["typical_x"].square().sum()) / typical, 1e-300)
    around_all = square - float(2 * means["typical_x"] @ centre - typical * centre @ centre)
    return {
        "fvu": float(means["error"]) / variance,
        "fvu_typical": float(means["typical_error"]) / typical_variance,
        "l0_typical": float(means["typical_fired"]) / typical,
        "variance_typical": typical_variance / typical,
        "outlier_fraction": float(means["outliers"]),
        "outlier_variance": 1 - around_all / variance if means["outliers"] else 0.0,
        "pca_fvu": pca.error(means["x"], means["outer"], round(l0)) / variance,
        "cosine": float(means["cosine"]),
        "shrinkage": float(means["shrinkage"]),
        "l0": l0,
        "dead_fraction": float((means["fired"] == 0).double().mean()),
        "dense_fraction": float((means["fired"] > DENSE).double().mean()),
    }


class _Pca:
    def __init__(self, sources: dict[str, Source], device: torch.device) -> None:
        self._mean = torch.stack([source.train.stats.mean.double() * source.share for source in sources.values()]).sum(
            0
        )
        covariance: Any = 0
        for source in sources.values():
            indexes = spread(len(source.train), _PCA_ROWS)
            for start in range(0, len(indexes), 4096):
                centred = (source.train[indexes[start : start + 4096]] - self._mean.float()).to(device)
                covariance += (centred.T @ centred).cpu().double() * source.share / len(indexes)
        self._directions = torch.linalg.eigh(covariance).eigenvectors.flip(1)

    def error(self, mean: Tensor, outer: Tensor, components: int) -> float:
        """The mean squared error on rows with these first and second moments."""
        cross = torch.outer(mean, self._mean)
        scatter = outer - cross - cross.T + torch.outer(self._mean, self._mean)
        kept = self._directions[:, :components]
        return max(float(scatter.trace() - (scatter @ kept * kept).sum()), 0)
