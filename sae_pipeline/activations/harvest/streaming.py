"""Planning a streamed site, and computing its rounds."""

import math
from collections.abc import Mapping
from logging import Logger
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from sae_pipeline.activations.batches.blend import Blend, are_new
from sae_pipeline.activations.harvest.buffers import RowBuffers
from sae_pipeline.activations.harvest.collect import ALL, Loaded, Share, collect, item_rows, rows_by_layout
from sae_pipeline.activations.harvest.collected import ToTrain
from sae_pipeline.activations.storage.rows import is_finite
from sae_pipeline.activations.storage.stream import Stream, item_order
from sae_pipeline.config.activations import STREAM_ROWS
from sae_pipeline.datasets.caps import pool
from sae_pipeline.datasets.details import DatasetDetails
from sae_pipeline.datasets.reader import DatasetUnits
from sae_pipeline.engine.store import units
from sae_pipeline.errors import DataError
from sae_pipeline.models.adapter import ModelAdapter, ModelSpec
from sae_pipeline.models.batcher import InputBatcher
from sae_pipeline.models.positions import Layout
from sae_pipeline.models.provenance import Provenance

_ITEMS_COUNTED = 4096
_FEWEST_ROUND_ITEMS = 16
_MOST_ROUND_ITEMS = 8192


def pool_of(dataset: DatasetUnits, needed: int | None) -> NDArray[np.int64]:
    """The units that a dataset would hold if only one set read it, so that other sets do not change its rows."""
    if needed is None:
        return np.arange(len(dataset.table))
    share = DatasetDetails.of(dataset.artifact).share_of_cap
    return np.flatnonzero(pool(dataset.table["split"], dataset.order(), needed, share))


def round_items(spec: ModelSpec) -> int:
    """From the set's settings alone, so that all its sites share their rounds."""
    config = spec.config
    positions = spec.text.get("context") or max((spec.resolution or 512) // 16, 8) ** 2
    positions = 1 if config.positions in ("class", "pooled") else min(positions, config.sample_positions or positions)
    moments = len(config.timesteps or config.steps or ()) or (config.inference_steps or 20) * (spec.kind == "prompts")
    wanted = (config.round_rows or STREAM_ROWS) // (positions * max(moments, 1))
    if config.round_rows:
        return max(wanted, 1)
    return int(np.clip(wanted, _FEWEST_ROUND_ITEMS, _MOST_ROUND_ITEMS))


def training_units(dataset: DatasetUnits, needed: int | None) -> NDArray[np.int64]:
    inside = pool_of(dataset, needed)
    return inside.compress(dataset.table["split"][inside] == units.TRAIN)


class Rounds:
    """The training items of one set, in the order of its seed."""

    def __init__(self, batcher: InputBatcher, needed: int | None) -> None:
        self.batcher = batcher
        self._needed = needed
        table = batcher.dataset.table
        self._units = training_units(batcher.dataset, needed)
        self._buffers = RowBuffers()
        self.digest = units.content_digest(table[self._units])

    def _load(self, chosen: NDArray[np.int64], start: int, stop: int, update: int = 0) -> Loaded:
        """A stretch of those units' items."""
        if start == stop:
            return [], []
        starts = units.starts(self.batcher.dataset.table["count"][chosen])
        numbers = item_order(int(starts[-1]), self.batcher.spec.config.seed + update, start, stop)
        places = np.searchsorted(starts, numbers, "right") - 1
        return self.batcher.load_items(chosen[places], numbers - starts[places])

    def load(self, span: tuple[int, int], blend: Blend, seen: Path | None) -> Loaded:
        if not blend.update:
            return self._load(self._units, *span)
        is_new = are_new(self.batcher.dataset.table["id"][self._units], seen, blend.natural)
        first, last = map(blend.new_before, span)
        new = self._load(self._units[is_new], first, last, blend.update)
        old = self._load(self._units[~is_new], span[0] - first, span[1] - last, blend.update)
        return new[0] + old[0], new[1] + old[1]

    def plan(self, layout: Layout, most_rows: int | None, model_bytes: int) -> Stream:
        total = int(self.batcher.dataset.table["count"][self._units].sum())
        counted_items = self._load(self._units, 0, min(total, 1 if layout.positions else _ITEMS_COUNTED))
        counts = item_rows(self.batcher.spec, layout, *counted_items)
        if not counts.any():
            raise DataError(f"{self.batcher.spec.where}: the token policy leaves no rows. Add text, or set `keep`.")
        items = total
        rows = round(float(counts.mean()) * total)
        if most_rows and most_rows < rows:
            counted = int(np.searchsorted(counts.cumsum(), most_rows)) + 1
            items = counted if counted <= len(counts) else math.ceil(most_rows / counts.mean())
            rows = most_rows
        return Stream(self.digest, self._needed, items, round_items(self.batcher.spec), rows, model_bytes)

    def compute(
        self,
        adapter: ModelAdapter,
        sites: Mapping[str, Provenance],
        loaded: Loaded,
        log: Logger,
        share: Share = ALL,
    ) -> dict[str, Tensor]:
        """Each site's rows in the order of the items, on the model's device. Batches that are not mine are zero."""
        dtypes = {name: each.policy["dtype"] for name, each in sites.items()}
        found = self._compute_as(dtypes, adapter, sites, loaded, share, log)
        overflowed = [name for name, rows in found.items() if dtypes[name] == "float16" and not is_finite(rows)]
        overflowed = share.agreed(overflowed)
        if overflowed:  # a round is not stored, so it can have a wider type than the others
            log.info(f"A round of {overflowed[0]} passes the range of float16, so it is computed again in float32")
            found = self._compute_as(dtypes | dict.fromkeys(overflowed, "float32"), adapter, sites, loaded, share, log)
        return found

    def _compute_as(
        self,
        dtypes: Mapping[str, str],
        adapter: ModelAdapter,
        sites: Mapping[str, Provenance],
        loaded: Loaded,
        share: Share,
        log: Logger,
    ) -> dict[str, Tensor]:
        counts = rows_by_layout(self.batcher.spec, sites, loaded)
        found = {
            name: ToTrain(counts[each.layout], each.layout.width, dtypes[name], self._buffers, name, adapter.device)
            for name, each in sites.items()
        }
        is_done = collect(self.batcher, adapter, sites, loaded, found, log, share)
        for each in found.values():
            each.zero(~is_done)
        return {name: each.values for name, each in found.items()}
