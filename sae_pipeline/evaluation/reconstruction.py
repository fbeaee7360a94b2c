"""How well an SAE reconstructs held-out rows, beside PCA."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sae_pipeline.activations.batches.quotas import Quotas
from sae_pipeline.activations.storage.reader import Activations
from sae_pipeline.config.saes import SaeConfig
from sae_pipeline.evaluation.coding import encode_rows, spread
from sae_pipeline.sae.base import Sae
from sae_pipeline.store.artifact import Artifact

DENSE = 0.1
"""A latent that fires on a larger share of rows is very dense."""
_PCA_ROWS = 32768
_DENSITY_EDGES = np.arange(-28, 1) / 4


@dataclass
class Source:
    train: Activations
    held_out: Activations
    """The training rows again, where there is no holdout."""
    share: float
    """Of a training batch."""


def open_sources(memmaps: dict[str, Artifact], config: SaeConfig) -> dict[str, Source]:
    sources = {}
    for name, share in Quotas(config.quotas(batch_size=1)).shares.items():
        train, val = Activations(memmaps[name], "train"), Activations(memmaps[name], "val")
        sources[name] = Source(train, val if len(val) else train, share)
    return sources


def measure(sae: Sae, sources: dict[str, Source], most_rows: int, batch_size: int | None = None) -> dict[str, Any]:
    """Metrics of the mixture, with each source's own under `sources`. Sums are in float64."""
    means = {name: _mean_statistics(sae, source.held_out, most_rows, batch_size) for name, source in sources.items()}
    rows = {name: min(len(source.held_out), most_rows) for name, source in sources.items()}
    mixed = {key: sum(means[name][key] * sources[name].share for name in sources) for key in next(iter(means.values()))}
    pca = _Pca(sources, sae.b_dec.device)
    metrics = _summarize(mixed, pca) | {"rows": sum(rows.values())}
    metrics["split"] = "val" if all(source.held_out is not source.train for source in sources.values()) else "train"
    density = torch.as_tensor(mixed["fired"]).cpu().numpy()
    counts = np.histogram(np.log10(density[density > 0]).clip(_DENSITY_EDGES[0], 0), _DENSITY_EDGES)[0]
    metrics["density_histogram"] = {"log10_edges": _DENSITY_EDGES.tolist(), "counts": counts.tolist()}
    metrics["decoder_overlap"] = decoder_overlap(sae.W_dec.data)
    metrics["sources"] = {name: _summarize(means[name], pca) | {"rows": rows[name]} for name in sources}
    return metrics


def _mean_statistics(sae: Sae, rows: Activations, most_rows: int, batch_size: int | None) -> dict[str, Any]:
    indexes = spread(len(rows), most_rows)
    sums: dict[str, Any] = {}
    for coded in encode_rows(sae, rows, indexes, batch_size):
        x, rebuilt = coded.x.cpu().double(), coded.reconstruction(sae).cpu().double()
        size, rebuilt_size = x.norm(dim=1), rebuilt.norm(dim=1)
        parts = {
            "error": (x - rebuilt).square().sum(),
            "x": x.sum(0),
            "outer": x.T @ x,
            "cosine": ((x * rebuilt).sum(1) / (size * rebuilt_size).clamp(min=1e-300)).sum(),
            "shrinkage": torch.where(size > 0, rebuilt_size / size, 1).sum(),
            "fired": coded.pattern.latents.bincount(minlength=sae.latents).cpu().double(),
        }
        sums = {key: sums.get(key, 0) + part for key, part in parts.items()}
    return {key: total / len(indexes) for key, total in sums.items()}


def _summarize(means: dict[str, Any], pca: "_Pca") -> dict[str, Any]:
    variance = max(float(means["outer"].trace() - means["x"].square().sum()), 1e-300)
    l0 = float(means["fired"].sum())
    return {
        "fvu": float(means["error"]) / variance,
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


def decoder_overlap(decoder: Tensor) -> float:
    """The mean squared cosine between distinct rows, through the [d, d] Gram matrix, which has the same norm."""
    unit = torch.nn.functional.normalize(decoder.float())
    gram, own = (unit.T @ unit).cpu().double(), unit.square().sum(1).cpu().double()
    return max(float(gram.square().sum() - own.square().sum()), 0) / max(len(unit) * (len(unit) - 1), 1)
