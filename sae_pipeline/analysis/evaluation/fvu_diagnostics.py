"""Where the headline FVU misleads: outlier rows outweigh the rest, or one source outweighs another."""

from collections import Counter
from typing import Any

import numpy as np

from sae_pipeline.activations.storage.outliers import MEDIANS
from sae_pipeline.activations.storage.reader import Activations
from sae_pipeline.analysis.evaluation.coding import spread
from sae_pipeline.analysis.evaluation.tracing import TracedRows
from sae_pipeline.config.saes import BALANCING, OUTWEIGHED
from sae_pipeline.models.tokens import read_token

_TOLERANCE = 0.1
_MOST_TRACED = 256
_LISTED = 5


def describe_outliers(rows: Activations, indexes: np.ndarray, trace: TracedRows | None, split: str) -> dict[str, Any]:
    """The commonest tokens, positions and files among these rows, each with its share of them."""
    indexes = indexes[spread(len(indexes), _MOST_TRACED)]
    units, places = rows.places(indexes)
    found: dict[str, list[Any]] = {
        "positions": places[:, 1].tolist(),
        "files": [rows.origin(at).path for at in indexes],
    }
    if trace and trace.batcher.spec.modality.has_tokens and (places[:, 1] >= 0).all():
        dataset = trace.batcher.dataset
        spec = trace.batcher.spec
        tokenizer = spec.pretrained_tokenizer().tokenizer()
        found["tokens"] = []
        for unit, (item, position, _) in zip(units, places.tolist(), strict=True):
            ids = spec.modality.token_ids(dataset.items(trace.numbers[split][unit], item, 1)[0])
            found["tokens"].append(read_token(tokenizer, int(ids[position])) if position < len(ids) else "(padding)")
    return {
        key: [[value, count / len(indexes)] for value, count in Counter(values).most_common(_LISTED)]
        for key, values in found.items()
    }


def outlier_warning(name: str, metrics: dict[str, Any]) -> str | None:
    """From one source's metrics."""
    fvu = metrics["fvu"]
    typical = metrics["fvu_typical"]
    variance = metrics["outlier_variance"]
    if variance < _TOLERANCE and abs(fvu - typical) <= _TOLERANCE * typical:
        return None
    found = metrics["outliers"]
    listed = {key: ", ".join(f"{value!r} ({share:.0%})" for value, share in found[key][:3]) for key in found}
    if "tokens" in found:
        where = f"on the tokens {listed['tokens']}"
    else:
        where = f"in {listed['files']}"
    where += f", at the positions {listed['positions']}" if found["positions"][0][1] > _TOLERANCE else ""
    return (
        f"{name}: {metrics['outlier_fraction']:.2%} of the rows are outliers, over {MEDIANS} times as far from the "
        f"centre as a typical row, and hold {variance:.0%} of the variance. They are {where}. FVU is {fvu:.3f} with "
        f"them and {typical:.3f} without, so judge by `fvu_typical`."
    )


def source_warnings(metrics: dict[str, Any]) -> list[str]:
    sources = metrics["sources"]
    largest = max(sources, key=lambda name: sources[name]["variance_typical"])
    most = sources[largest]["variance_typical"]
    best = sources[largest]["fvu_typical"]
    return [
        f"{name} has {(own['variance_typical'] / most) ** 0.5:.2g} times the scale of {largest}, and an FVU of "
        f"{own['fvu_typical']:.3f} that the mixture's {metrics['fvu']:.3f} hides. {BALANCING}"
        for name, own in sources.items()
        if OUTWEIGHED * own["variance_typical"] < most and own["fvu_typical"] > max(1.5 * best, 0.05)
    ]
