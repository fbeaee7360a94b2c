"""The statistics and the manifest of `memmaps/<set>/<site>`, wherever its rows came from."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from sae_pipeline.activations.details import MemmapDetails, SiteDetails
from sae_pipeline.activations.storage.formats import MOMENTS, NpyFormat
from sae_pipeline.activations.storage.moments import Moments
from sae_pipeline.activations.storage.repeats import SAMPLE_ROWS, find_repeat
from sae_pipeline.activations.storage.rows import to_float32
from sae_pipeline.engine.store import durable, units
from sae_pipeline.engine.store.digests import fingerprint
from sae_pipeline.engine.store.draft import Draft
from sae_pipeline.errors import DataError

STATS = "stats.npy"
RECORD_KEYS = "record_keys.npy"
"""In the memmaps of imported tars: for each unit, an id that the same record has at every site."""
_FLOAT16_FULL_PRECISION = 2.0**-14


def finish_memmap(
    draft: Draft,
    table: units.Table,
    facts: SiteDetails,
    computed: int,
    files: str = "",
    train: Moments | None = None,
    mapped: NDArray[Any] | None = None,
    *,
    normalized: bool = False,
) -> None:
    """Adds the training split's statistics, and fills in the manifest.

    An array that is `mapped` in place has no segments, so it comes with its `train` moments.
    """
    manifest = draft.manifest
    train = train or Moments.merge(
        Moments.from_array(np.load(draft.folder / segment["files"][MOMENTS]))
        for segment in manifest.collections[""]["segments"]
        if segment["split"] == units.TRAIN
    )
    if not train.variance.any():
        raise DataError(
            f"{draft.key}: the training rows{files and f' from {files}'} are constant, so there is nothing to learn. "
            "Check the site and the data."
        )
    if facts.dtype == "float16" and np.sqrt(train.variance.mean()) < _FLOAT16_FULL_PRECISION:
        manifest.warnings.append("The rows are so small that float16 loses precision. Set `dtype: bfloat16`.")
    durable.write_array(draft.folder / STATS, train.to_array())
    manifest.counts = units.split_counts(table)
    manifest.work = {"computed": computed, "reused": sum(manifest.counts.values()) - computed}
    repeat = find_repeat(_sample(draft, mapped))
    details = MemmapDetails(
        width=facts.width,
        dtype=facts.dtype,
        stream=facts.stream,
        source=facts.source,
        scale=float(train.variance.mean() ** -0.5),
        repeated_row=repeat.describe() if repeat else None,
        normalized=normalized,
    )
    details.add_to(manifest)
    if repeat:
        manifest.warnings.append(
            f"{repeat.describe()}. They skew the statistics, the sparsity and every metric. Remove them."
        )
    for split, name in enumerate(units.SPLITS):
        manifest.parts[name] = fingerprint(facts.producer, units.content_digest(table[table["split"] == split]))
    if facts.stream:
        decisive = {key: value for key, value in facts.stream.items() if key not in ("model_bytes", "needed")}
        manifest.parts["train"] = fingerprint(manifest.parts["train"], decisive)


def _sample(draft: Draft, mapped: NDArray[Any] | None) -> NDArray[np.float32]:
    """About `SAMPLE_ROWS` rows, from all over the data."""
    segments = draft.manifest.collections[""]["segments"] if mapped is None else []
    stored = (np.load(draft.folder / segment["files"][NpyFormat.data], mmap_mode="r") for segment in segments)
    random = np.random.default_rng(0)
    share = min(SAMPLE_ROWS / sum(draft.manifest.counts.values()), 1)
    picks = [
        rows[np.sort(random.choice(len(rows), random.binomial(len(rows), share), replace=False))]
        for rows in (stored if mapped is None else [mapped])
    ]
    return to_float32(np.concatenate(picks))
