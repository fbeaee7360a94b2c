"""How well an SAE reconstructs held-out rows, beside PCA, or for a transcoder the best linear map."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sae_pipeline.activations.storage.reader import Activations
from sae_pipeline.analysis.evaluation.coding import encode_rows, spread
from sae_pipeline.analysis.evaluation.sources import Source
from sae_pipeline.analysis.evaluation.uncertainty import Groups, ratio_error
from sae_pipeline.dictionary.base import Sae
from sae_pipeline.dictionary.least_squares import LeastSquares
from sae_pipeline.kernels.pattern import Pattern

DENSE = 0.1
"""A latent that fires on a larger share of rows is very dense."""
_PCA_ROWS = 32768
_LINEAR_ROWS_PER_INPUT = 128
"""With fewer, the linear map would be more than 1% worse than it could be."""
_DENSITY_EDGES = np.arange(-28, 1) / 4


@dataclass
class Judged:
    """The evaluated rows of one source."""

    source: Source
    indexes: np.ndarray
    errors: np.ndarray
    is_outlier: np.ndarray
    means: dict[str, Any]
    """Over those rows, in float64."""

    def groups(self, centre: Tensor, share: float = 1.0) -> Groups:
        """Squared errors and squared distances from `centre`, by unit."""
        parts = np.array_split(self.indexes, len(self.indexes) // 4096 + 1)
        rows = self.source.held_out
        targets = self.source.targets
        distances = torch.cat([(targets(rows[part]).double() - centre).square().sum(1) for part in parts]).numpy()
        unit = np.unique(np.searchsorted(rows.unit_starts, self.indexes, "right"), return_inverse=True)[1]
        return Groups(np.bincount(unit, self.errors), np.bincount(unit, distances), np.bincount(unit), share)


def measure(sae: Sae, sources: dict[str, Source], most_rows: int, batch_size: int | None = None) -> dict[str, Any]:
    """Metrics of the mixture, with each source's own under `sources`."""
    return summarize(sae, sources, {name: judge(sae, each, most_rows, batch_size) for name, each in sources.items()})


def densities(sources: dict[str, Source], judged: dict[str, Judged]) -> np.ndarray:
    """The share of the mixture's rows that each latent fires on."""
    return np.asarray(sum(judged[name].means["fired"] * source.share for name, source in sources.items()))


def summarize(sae: Sae, sources: dict[str, Source], judged: dict[str, Judged]) -> dict[str, Any]:
    if not sae.wiring.reconstructs:
        _add_linear_errors(sources, judged, sae.b_dec.device)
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
    return judge_together(sae, [source], most_rows, batch_size)[0]


def judge_together(sae: Sae, views: Sequence[Source], most_rows: int, batch_size: int | None = None) -> list[Judged]:
    """Sources with the same rows, which are encoded once."""
    rows = views[0].held_out
    indexes = spread(len(rows), most_rows)
    sums = [dict[str, Any]() for _ in views]
    errors = [list[Tensor]() for _ in views]
    outliers = [list[Tensor]() for _ in views]
    for coded in encode_rows(sae, rows, indexes, batch_size):
        targets = coded.targets.cpu()
        predicted = coded.reconstruction(sae).cpu()
        for at, view in enumerate(views):
            x = view.judged(targets).double()
            rebuilt = view.judged(predicted).double()
            errors[at].append((x - rebuilt).square().sum(1))
            outliers[at].append(view.usual.outliers(x))
            parts = _sums(x, rebuilt, errors[at][-1], outliers[at][-1], coded.pattern, len(sae.wiring.encoders))
            sums[at] = {key: sums[at].get(key, 0) + part for key, part in parts.items()}
    means = [{key: total / len(indexes) for key, total in own.items()} for own in sums]
    return [
        Judged(view, indexes, torch.cat(errors[at]).numpy(), torch.cat(outliers[at]).numpy(), means[at])
        for at, view in enumerate(views)
    ]


def _by_layer(rows: Tensor, layers: int) -> Tensor:
    """[layers, rows, width]. Only a cross-layer transcoder has several, and its baselines take each by itself."""
    return torch.unflatten(rows, 1, (layers, -1)).transpose(0, 1)


def _scatter(rows: Tensor, layers: int) -> Tensor:
    """[layers, width, width]"""
    return torch.stack([own.T @ own for own in _by_layer(rows, layers)])


def _sums(
    x: Tensor, rebuilt: Tensor, errors: Tensor, is_outlier: Tensor, pattern: Pattern, layers: int
) -> dict[str, Tensor]:
    size = x.norm(dim=1)
    rebuilt_size = rebuilt.norm(dim=1)
    typical = (~is_outlier).double()
    return {
        "error": errors.sum(),
        "x": x.sum(0),
        "outer": _scatter(x, layers),
        "layer_errors": _by_layer(x - rebuilt, layers).square().sum((1, 2)) if layers > 1 else errors.sum()[None],
        "cosine": ((x * rebuilt).sum(1) / (size * rebuilt_size).clamp(min=1e-300)).sum(),
        "shrinkage": torch.where(size > 0, rebuilt_size / size, 1).sum(),
        "fired": pattern.latents.bincount(minlength=pattern.size).cpu().double(),
        "outliers": is_outlier.double().sum(),
        "typical_error": typical @ errors,
        "typical_x": typical @ x,
        "typical_square": typical @ size.square(),
        "typical_fired": typical[pattern.rows.cpu()].sum(),
    }


def _add_linear_errors(sources: dict[str, Source], judged: dict[str, Judged], device: torch.device) -> None:
    """One map for each layer is fitted to the mixture's training rows."""
    wiring = next(iter(sources.values())).wiring
    layers = len(wiring.encoders)
    fits = [LeastSquares() for _ in range(layers)]

    def pairs(source: Source, rows: Activations, indexes: np.ndarray) -> Iterator[tuple[Tensor, Tensor]]:
        for part in np.array_split(indexes, len(indexes) // 4096 + 1):
            drawn = rows[part].to(device)
            yield _by_layer(drawn[:, wiring.inputs], layers), _by_layer(source.targets(drawn), layers)

    for source in sources.values():
        indexes = spread(len(source.train), max(_PCA_ROWS, _LINEAR_ROWS_PER_INPUT * wiring.encoder_width))
        for inputs, targets in pairs(source, source.train, indexes):
            for fit, x, y in zip(fits, inputs, targets, strict=True):
                fit.add(x, y, source.share / len(indexes))
    weights, biases = (torch.stack(each) for each in zip(*(fit.solve() for fit in fits), strict=True))
    for own in judged.values():
        errors = (
            (torch.baddbmm(biases[:, None], x, weights.mT) - y).square().sum((1, 2)).cpu().double()
            for x, y in pairs(own.source, own.source.held_out, own.indexes)
        )
        own.means["linear_errors"] = sum(errors) / len(own.indexes)


def _summarize(means: dict[str, Any], pca: "_Pca") -> dict[str, Any]:
    layers = len(means["outer"])
    variances = means["outer"].diagonal(dim1=1, dim2=2).sum(1) - means["x"].view(layers, -1).square().sum(1)
    variance = max(float(variances.sum()), 1e-300)
    l0 = float(means["fired"].sum())
    typical = max(1 - float(means["outliers"]), 1e-300)
    square = float(means["typical_square"])
    centre = means["x"]
    typical_variance = max(square - float(means["typical_x"].square().sum()) / typical, 1e-300)
    around_all = square - float(2 * means["typical_x"] @ centre - typical * centre @ centre)
    return {
        "fvu": float(means["error"]) / variance,
        "fvu_typical": float(means["typical_error"]) / typical_variance,
        "l0_typical": float(means["typical_fired"]) / typical,
        "variance_typical": typical_variance / typical,
        "outlier_fraction": float(means["outliers"]),
        "outlier_variance": 1 - around_all / variance if means["outliers"] else 0.0,
        "pca_fvu": pca.error(means["x"], means["outer"], round(l0 / layers)) / variance,
        **({"linear_fvu": float(means["linear_errors"].sum()) / variance} if "linear_errors" in means else {}),
        **({"layers": _each_layer(means, variances)} if layers > 1 else {}),
        "cosine": float(means["cosine"]),
        "shrinkage": float(means["shrinkage"]),
        "l0": l0,
        "dead_fraction": float((means["fired"] == 0).double().mean()),
        "dense_fraction": float((means["fired"] > DENSE).double().mean()),
    }


def _each_layer(means: dict[str, Any], variances: Tensor) -> list[dict[str, float]]:
    fired = means["fired"].view(len(variances), -1)
    columns = {
        "fvu": means["layer_errors"] / variances.clamp(min=1e-300),
        "linear_fvu": means["linear_errors"] / variances.clamp(min=1e-300),
        "l0": fired.sum(1),
        "dead_fraction": (fired == 0).double().mean(1),
    }
    return [{key: float(values[layer]) for key, values in columns.items()} for layer in range(len(variances))]


class _Pca:
    def __init__(self, sources: dict[str, Source], device: torch.device) -> None:
        self._mean = torch.stack(
            [each.targets(each.train.stats.mean).double() * each.share for each in sources.values()]
        ).sum(0)
        covariance: Any = 0
        for source in sources.values():
            indexes = spread(len(source.train), _PCA_ROWS)
            for start in range(0, len(indexes), 4096):
                centred = (source.targets(source.train[indexes[start : start + 4096]]) - self._mean.float()).to(device)
                scatter = _scatter(centred, len(source.wiring.encoders))
                covariance += scatter.cpu().double() * source.share / len(indexes)
        self._directions = torch.linalg.eigh(covariance).eigenvectors.flip(2)

    def error(self, mean: Tensor, outer: Tensor, components: int) -> float:
        """The mean squared error on rows with these first and second moments."""
        theirs, own = (each.view(len(outer), -1, 1) for each in (mean, self._mean))
        cross = theirs @ own.mT
        scatter = outer - cross - cross.mT + own @ own.mT
        kept = self._directions[..., :components]
        return max(float(scatter.diagonal(dim1=1, dim2=2).sum() - (scatter @ kept * kept).sum()), 0)
