"""Each feature's examples. One pass over the rows spills codes to disk by latent, so memory holds one bucket."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from sae_pipeline.evaluation.coding import encode_rows
from sae_pipeline.reports.corpus import Corpus
from sae_pipeline.runtime import Progress, Runtime
from sae_pipeline.sae.base import Sae

BUCKET = 64
STRONGEST, PER_RANGE, BINS = 12, 3, 24
RANGES = ((0.5, 0.75), (0.25, 0.5), (0.0, 0.25))
"""As shares of the feature's largest activation."""
_ENTRY = np.dtype([("latent", "<i4"), ("row", "<i4"), ("value", "<f4")])
_SPILL_ENTRIES = 1 << 20


def spill_codes(sae: Sae, corpus: Corpus, scratch: Path, runtime: Runtime) -> None:
    progress = Progress(runtime.log, "Finding examples", len(corpus.example_of), "rows")
    waiting, first_row = [], 0
    for part in corpus.parts:
        for coded in encode_rows(sae, part.rows, part.indexes):
            columns = (coded.pattern.latents, coded.pattern.rows + first_row + coded.start, coded.values.abs())
            waiting.append(np.rec.fromarrays([column.cpu().numpy() for column in columns], dtype=_ENTRY))
            if sum(map(len, waiting)) >= _SPILL_ENTRIES:
                _append(waiting, scratch)
            progress.advance(len(coded.x))
        first_row += len(part.indexes)
    _append(waiting, scratch)


def _append(waiting: list[Any], scratch: Path) -> None:
    entries = np.concatenate([np.empty(0, _ENTRY), *waiting])
    waiting.clear()
    entries = entries[np.argsort(entries["latent"] // BUCKET, kind="stable")]
    buckets, starts = np.unique(entries["latent"] // BUCKET, return_index=True)
    for bucket, own in zip(buckets, np.split(entries, starts[1:]), strict=False):
        with (scratch / str(bucket)).open("ab") as file:
            file.write(own.tobytes())


def bucket_features(bucket: int, latents: int, corpus: Corpus, scratch: Path) -> Iterator[dict[str, Any]]:
    path = scratch / str(bucket)
    entries = np.fromfile(path, _ENTRY) if path.exists() else np.empty(0, _ENTRY)
    entries = entries[np.argsort(entries["latent"], kind="stable")]
    numbers = np.arange(bucket * BUCKET, min((bucket + 1) * BUCKET, latents))
    for latent, own in zip(numbers, np.split(entries, np.searchsorted(entries["latent"], numbers[1:])), strict=True):
        yield _feature(int(latent), own["row"], own["value"], corpus)


def _feature(latent: int, rows: np.ndarray, values: np.ndarray, corpus: Corpus) -> dict[str, Any]:
    if not len(rows):
        return {"count": 0, "max": 0, "words": [], "histogram": [], "groups": []}
    top, examples = float(values.max()), corpus.example_of[rows]
    starts = np.flatnonzero(np.diff(examples, prepend=-1))
    ends, peaks = np.r_[starts[1:], len(rows)], np.maximum.reduceat(values, starts) / top
    order = np.argsort(-peaks, kind="stable")
    rest, groups = np.random.default_rng(latent).permutation(order[STRONGEST:]), [order[:STRONGEST]]
    groups += [rest[(peaks[rest] > low) & (peaks[rest] <= high)][:PER_RANGE] for low, high in RANGES]
    positions, shades = corpus.position_of[rows], np.ceil(values / top * 100).astype(int).clip(1, 100)

    def example(at: int) -> list[Any]:
        """Its number, its peak, the positions that fire, and how strongly in percent of the feature's largest."""
        own = slice(starts[at], ends[at])
        return [int(examples[starts[at]]), _rounded(peaks[at] * top), positions[own].tolist(), shades[own].tolist()]

    strong = np.argsort(-values)[:200]
    words, inverse = np.unique(corpus.word_of[rows[strong]], return_inverse=True)
    weights = np.bincount(inverse, values[strong] ** 2)
    common = [corpus.words[words[at]] for at in np.argsort(-weights)[:8] if weights[at] >= 0.03 * weights.max()]
    return {
        "count": len(rows),
        "max": _rounded(top),
        "words": list(filter(None, common)),
        "histogram": np.bincount((shades - 1) * BINS // 100, minlength=BINS).tolist(),
        "groups": [[example(at) for at in group] for group in groups],
    }


def _rounded(value: float) -> float:
    return float(f"{value:.4g}")
