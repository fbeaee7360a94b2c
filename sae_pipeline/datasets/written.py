"""Passages as they were written. A dataset keeps them where its tokens lose the spelling, as uncased ones do."""

from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from sae_pipeline.engine.store import units
from sae_pipeline.engine.store.artifact import Artifact
from sae_pipeline.engine.store.draft import Draft
from sae_pipeline.engine.store.segments import Collection, SegmentFormat, SegmentWriter, load_table, segment_paths

COLLECTION = "texts"
_PRODUCER = "utf-8-1"
"""It is also the version of the format."""


class _TextFormat(SegmentFormat[bytes]):
    """One passage after another. Counts and offsets are in bytes."""

    data = "txt"

    def writer(self, folder: Path, split: int) -> SegmentWriter[bytes]:
        return _TextWriter(folder / self.data)

    def read(self, paths: dict[str, Path], offset: int, count: int) -> bytes:
        with paths[self.data].open("rb", buffering=0) as file:
            file.seek(offset)
            return file.read(count)


class _TextWriter(SegmentWriter[bytes]):
    def __init__(self, path: Path) -> None:
        self._file = path.open("wb")

    def add(self, unit: bytes, payload: bytes) -> tuple[int, int]:
        offset = self.size
        self.size += self._file.write(payload)
        return len(payload), offset

    def close(self) -> dict[str, Any]:
        self._file.close()
        return {}


class TextKeeper:
    def __init__(self, draft: Draft) -> None:
        self._collection = Collection(draft, COLLECTION, _PRODUCER, _TextFormat())
        self._stored = set(map(units.whole_id, self._collection.available()["id"]))

    def has(self, unit: bytes) -> bool:
        return unit in self._stored

    def add(self, unit: bytes, split: int, content: Any) -> None:
        """A passage that came as token ids has no text, and is stored as an empty one."""
        if unit not in self._stored:
            self._stored.add(unit)
            self._collection.sink.add(unit, split, content if isinstance(content, bytes) else b"")

    def add_copy(self, source: bytes, unit: bytes, split: int) -> None:
        (content,) = self._collection.read(np.array([source], units.ID))
        self.add(unit, split, content)

    def assemble(self, wanted: units.Table) -> None:
        of_any_size = units.new_table(wanted["id"])
        of_any_size["split"] = wanted["split"]
        self._collection.assemble(of_any_size)


class WrittenTexts:
    def __init__(self, dataset: Artifact) -> None:
        self._table = load_table(dataset, COLLECTION) if COLLECTION in dataset.manifest.collections else None
        self._paths = cache(lambda segment: segment_paths(dataset, COLLECTION, segment, deep=True))

    def of(self, unit: int) -> str:
        """Empty if the dataset has not kept it."""
        if self._table is None:
            return ""
        entry = self._table[unit]
        return (
            _TextFormat().read(self._paths(int(entry["segment"])), int(entry["offset"]), int(entry["count"])).decode()
        )
