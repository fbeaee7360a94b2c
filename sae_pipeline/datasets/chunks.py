"""Segments that are litdata chunks.

litdata writes them. They are read here by position, because litdata's reader returns only a share of the items
when `WORLD_SIZE` is set. A chunk is: the item count, item offsets, then per item its leaves' sizes and bytes.
"""

import json
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sae_pipeline.engine.store.segments import SegmentFormat, SegmentWriter
from sae_pipeline.engine.store.units import SPLITS, Table, starts
from sae_pipeline.errors import StoreError

MAX_CHUNK_BYTES = 16 << 20
"""litdata holds a whole chunk in memory while it writes."""

Item = Any
"""A 1-D array of token ids or of a prompt's bytes, or uint8 [3, size, size] arrays by size."""


class ChunkFormat(SegmentFormat[list[Item]]):
    data = "bin"

    def __init__(self, parse: Callable[[NDArray[np.uint8]], Item]) -> None:
        self._parse = parse

    def writer(self, folder: Path, split: int) -> SegmentWriter[list[Item]]:
        return _ChunkWriter(self, folder)

    def read(self, paths: dict[str, Path], offset: int, count: int) -> list[Item]:
        with paths[self.data].open("rb", buffering=0) as file:
            file.seek(4 + 4 * offset)
            bounds = np.frombuffer(file.read(4 * count + 4), "<u4").astype(np.int64)
            file.seek(bounds[0])
            data = np.fromfile(file, np.uint8, bounds[-1] - bounds[0])
        return [self._parse(item) for item in np.split(data, bounds[1:-1] - bounds[0])]

    def read_each(self, paths: dict[str, Path], places: NDArray[np.int64]) -> list[Item]:
        """Items from anywhere in the chunk."""
        with paths[self.data].open("rb", buffering=0) as file:
            bounds = np.frombuffer(file.read(4 * int(places.max()) + 12), "<u4")[1:]
            spans = zip(bounds[places].tolist(), bounds[places + 1].tolist(), strict=True)
            stored = [bytearray(os.pread(file.fileno(), end - start, start)) for start, end in spans]
        return [self._parse(np.frombuffer(item, np.uint8)) for item in stored]


def unit_sizes(
    chunk: Path, table: Table, item_sizes: Callable[[NDArray[np.int64]], NDArray[np.int64]]
) -> NDArray[np.int64]:
    """For units in one chunk, the sum of their items' sizes, which `item_sizes` finds from their stored bytes."""
    count = int(np.fromfile(chunk, "<u4", 1)[0])
    ends = starts(item_sizes(np.diff(np.fromfile(chunk, "<u4", count + 1, offset=4)).astype(np.int64)))
    sizes: NDArray[np.int64] = ends[table["offset"] + table["count"]] - ends[table["offset"]]
    return sizes


class _ChunkWriter(SegmentWriter[list[Item]]):
    def __init__(self, form: ChunkFormat, folder: Path) -> None:
        self._form = form
        self._folder = folder
        self._items: list[Item] = []

    def add(self, unit: bytes, payload: list[Item]) -> tuple[int, int]:
        self._items += payload
        self.size += sum(leaf.nbytes + 64 for item in payload for leaf in _leaves(item))
        return len(payload), len(self._items) - len(payload)

    def close(self) -> dict[str, Any]:
        import litdata
        import torch
        from litdata.streaming import Cache

        target = self._folder / self._form.data
        # Not in the store, whose path litdata would interpret.
        with tempfile.TemporaryDirectory(prefix="sae-chunk-") as scratch:
            cache = Cache(scratch, chunk_bytes=1 << 31)
            for index, item in enumerate(self._items):
                tensors = [torch.from_numpy(leaf) for leaf in _leaves(item)]
                if isinstance(item, dict):
                    cache[index] = dict(zip(item, tensors, strict=True))
                else:
                    cache[index] = tensors[0]
            cache.done()
            litdata.complete_dataset(scratch)
            index_file = json.loads(Path(scratch, "index.json").read_text())
            (chunk,) = index_file["chunks"]
            shutil.move(Path(scratch, chunk.pop("filename")), target)
        (last,) = self._form.read({self._form.data: target}, len(self._items) - 1, 1)
        if chunk["chunk_size"] != len(self._items) or not all(map(np.array_equal, _leaves(last), _leaves(item))):
            raise StoreError(f"litdata {litdata.__version__} wrote a chunk in an unknown layout. Install 0.2.76.")
        return {"chunk": chunk, "config": index_file["config"]}


def _leaves(item: Item) -> list[NDArray[Any]]:
    return list(item.values()) if isinstance(item, dict) else [item]


def write_indexes(folder: Path, segments: list[dict[str, Any]]) -> None:
    """One `index.json` per split over all of its chunks, which makes the split a stock litdata dataset."""
    for split, name in enumerate(SPLITS):
        own = [segment for segment in segments if segment["split"] == split]
        if own:
            chunks = [segment["info"]["chunk"] | {"filename": Path(segment["files"]["bin"]).name} for segment in own]
            index = {"chunks": chunks, "config": own[0]["info"]["config"], "updated_at": "0"}
            (folder / name / "index.json").write_text(json.dumps(index))
