"""Generated labels: which are still good from the last version, and making the others."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import pyarrow

from sae_pipeline.analysis.features import tables
from sae_pipeline.analysis.labels.samples import Label, Sampled
from sae_pipeline.engine.progress import Progress
from sae_pipeline.engine.runtime import Runtime
from sae_pipeline.engine.store.artifact import Artifact

GENERATED = "generated.parquet"
_SCHEMA = pyarrow.schema(
    {
        "feature": pyarrow.int32(),
        "id": pyarrow.string(),
        "label": pyarrow.string(),
        "score": pyarrow.float64(),
        "reliable": pyarrow.bool_(),
        "by": pyarrow.string(),
        "maker": pyarrow.string(),
        "density": pyarrow.float64(),
        "sketch": pyarrow.binary(),
    }
)
_SKETCH_WIDTH = 128
_UNCHANGED = 0.9
_DENSITY_FACTOR = 2
_SIGNIFICANT = 4
Row = dict[str, Any]


class Generated:
    """Each label is kept with its feature's density and a sketch of its direction, as they were when it was made."""

    def __init__(self, features: pyarrow.Table, directions: np.ndarray) -> None:
        self.rows: dict[int, Row] = {}
        self.made = 0
        self._ids = features["id"].to_pylist()
        self._densities = features["density"].to_pylist()
        self._searched = features["rows"].to_pylist()
        width = directions.shape[1]
        basis = np.linalg.qr(np.random.default_rng(0).normal(size=(width, min(width, _SKETCH_WIDTH))))[0]
        sketches = directions @ basis.astype(np.float32)
        self._sketches = sketches / np.linalg.norm(sketches, axis=1, keepdims=True).clip(1e-30)

    def unchanged(self, previous: Artifact | None) -> dict[int, Row]:
        """The last version's labels of the features that still have their number, direction and density."""
        rows = tables.read(previous.folder / GENERATED).to_pylist() if previous else []
        return {row["feature"]: row for row in rows if self._is_unchanged(row)}

    def _is_unchanged(self, row: Row) -> bool:
        number = row["feature"]
        if number >= len(self._ids) or row["id"] != self._ids[number]:
            return False
        low, high = sorted((row["density"], self._densities[number]))
        errors = (2 * self._searched[number]) ** 0.5 * (high**0.5 - low**0.5)
        has_shifted = high > _DENSITY_FACTOR * low and errors > _SIGNIFICANT
        return not has_shifted and bool(np.frombuffer(row["sketch"], np.float16) @ self._sketches[number] > _UNCHANGED)

    def add(self, feature: int, label: Label, by: str, maker: str) -> None:
        state = {"density": self._densities[feature], "sketch": self._sketches[feature].astype(np.float16).tobytes()}
        self.rows[feature] = {"feature": feature, "id": self._ids[feature], "by": by, "maker": maker}
        self.rows[feature] |= label._asdict() | state
        self.made += 1

    def table(self) -> pyarrow.Table:
        return pyarrow.Table.from_pylist([self.rows[number] for number in sorted(self.rows)], _SCHEMA)


def at_once(
    label: Callable[[Sampled], Label | None], wanted: list[Sampled], threads: int, runtime: Runtime
) -> Iterable[Label | None]:
    """In order. After an error no further one is begun."""
    progress = Progress(runtime.log, "Labelling", len(wanted), "features")
    pool = ThreadPoolExecutor(threads)
    try:
        return list(progress.track(pool.map(label, wanted) if threads > 1 else map(label, wanted)))
    finally:
        pool.shutdown(cancel_futures=True)
