"""Sparse probes: how well a few latents, or a few raw dimensions, tell the labels of pictures or passages apart."""

from collections import Counter
from itertools import islice
from typing import Any

import numpy as np
import torch
from scipy.optimize import minimize
from scipy.special import logsumexp

from sae_pipeline.activations.storage.reader import Activations
from sae_pipeline.analysis.evaluation.coding import encode_rows, spread
from sae_pipeline.analysis.evaluation.sources import Source
from sae_pipeline.dictionary.base import Sae

FEATURES_PER_CLASS = 4
MOST_CLASSES = 32
"""With a thousand, each class would get two examples, and the regression millions of weights."""
_MOST_UNITS = 2048
_RIDGE = 1e-2


def probe_metrics(sae: Sae, source: Source, most_rows: int) -> dict[str, Any] | None:
    """None unless the training split has two labels, and the holdout one of them."""
    labelled = [_labelled_units(rows) for rows in (source.train, source.held_out)]
    commonest = dict(Counter(labelled[0].values()).most_common(MOST_CLASSES))
    labelled = [dict(islice((each for each in own.items() if each[1] in commonest), _MOST_UNITS)) for own in labelled]
    classes = sorted(set(labelled[0].values()))
    labelled[1] = {unit: label for unit, label in labelled[1].items() if label in classes}
    if len(classes) < 2 or not labelled[1] or source.held_out is source.train:
        return None
    train, test = (
        _pooled(sae, rows, list(own), most_rows)
        for rows, own in zip((source.train, source.held_out), labelled, strict=True)
    )
    known, wanted = (np.searchsorted(classes, list(own.values())) for own in labelled)
    accuracy = {name: sparse_probe(train[name], known, test[name], wanted) for name in train}
    return {
        "accuracy": accuracy["codes"],
        "raw_accuracy": accuracy["raw"],
        "majority_accuracy": float((wanted == np.bincount(known).argmax()).mean()),
        "classes": len(classes),
        "features_per_class": FEATURES_PER_CLASS,
        "units": len(wanted),
    }


def _labelled_units(rows: Activations) -> dict[int, str]:
    picks = spread(len(rows.unit_starts) - 1, MOST_CLASSES * _MOST_UNITS)
    return {int(unit): label for unit in picks if (label := rows.origin(int(rows.unit_starts[unit])).label)}


def _pooled(sae: Sae, rows: Activations, units: list[int], most_rows: int) -> dict[str, np.ndarray]:
    """Each unit's mean code and mean row, over a sample of its positions."""
    starts = rows.unit_starts
    each = max(most_rows // 4 // len(units), 16)
    random = np.random.default_rng(0)
    parts = [starts[unit] + random.permutation(starts[unit + 1] - starts[unit])[:each] for unit in units]
    sizes = torch.tensor([len(part) for part in parts])
    unit_of = torch.repeat_interleave(sizes)
    codes = torch.zeros((len(units), sae.latents))
    raw = torch.zeros((len(units), sae.width))
    for coded in encode_rows(sae, rows, np.concatenate(parts)):
        own = unit_of[coded.start : coded.start + len(coded.x)]
        raw.index_add_(0, own, coded.x.cpu())
        codes.index_put_((own[coded.pattern.rows.cpu()], coded.pattern.latents.cpu()), coded.values.cpu(), True)
    return {"codes": (codes / sizes[:, None]).numpy(), "raw": (raw / sizes[:, None]).numpy()}


def sparse_probe(train: np.ndarray, known: np.ndarray, test: np.ndarray, wanted: np.ndarray) -> float:
    """Held-out accuracy of logistic regression on the features whose mean differs most for some class."""
    classes = known.max() + 1
    centre = train.mean(0)
    gaps = np.stack([np.abs(train[known == label].mean(0) - centre) for label in range(classes)])
    columns = np.unique(np.argsort(-gaps, axis=1, kind="stable")[:, :FEATURES_PER_CLASS])
    spread_of = train[:, columns].std(0) + 1e-12
    x, new = (np.c_[(each[:, columns] - centre[columns]) / spread_of, np.ones(len(each))] for each in (train, test))
    truth = np.eye(classes)[known]

    def loss(flat: np.ndarray) -> tuple[float, np.ndarray]:
        logits = x @ flat.reshape(-1, classes)
        log_probs = logits - logsumexp(logits, 1, keepdims=True)
        gradient = (x.T @ (np.exp(log_probs) - truth)).ravel() / len(x) + _RIDGE * flat
        return -(log_probs * truth).sum() / len(x) + _RIDGE / 2 * flat @ flat, gradient

    weights = minimize(loss, np.zeros(x.shape[1] * classes), jac=True, method="L-BFGS-B", options={"maxiter": 200}).x
    return float(((new @ weights.reshape(-1, classes)).argmax(1) == wanted).mean())
