"""Reading a published dataset by index."""

import operator
import os
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from sae_pipeline.datasets.caps import ORDER_FILE
from sae_pipeline.datasets.chunks import ChunkFormat, Item, unit_sizes
from sae_pipeline.datasets.modalities import MODALITIES
from sae_pipeline.datasets.written import WrittenTexts
from sae_pipeline.engine.store import units
from sae_pipeline.engine.store.artifact import Artifact
from sae_pipeline.engine.store.origins import Origin, Origins
from sae_pipeline.engine.store.segments import load_table, segment_paths


class DatasetUnits:
    """Both splits of a dataset, by unit."""

    def __init__(self, artifact: Artifact) -> None:
        self.artifact = artifact.expect("datasets")
        self.kind: str = artifact.manifest.config["kind"]
        self.resolutions: list[int] = sorted(set(artifact.manifest.config.get("resolutions", [])))
        self.table = load_table(artifact)
        self.origins = Origins(artifact)
        self.modality = MODALITIES[self.kind]
        self._form = ChunkFormat(partial(self.modality.parse, sizes=self.resolutions))
        self._paths: dict[int, dict[str, Path]] = {}

    def items(self, unit: int, first: int = 0, count: int | None = None) -> list[Item]:
        entry = self.table[unit]
        count = int(entry["count"]) - first if count is None else count
        return self._form.read(self.paths(int(entry["segment"])), int(entry["offset"]) + first, count)

    def items_at(self, numbers: NDArray[np.int64], places: NDArray[np.int64]) -> list[Item]:
        """One item of each of these units, with one opening of each chunk."""
        entries = self.table[numbers]
        found = dict[int, Item]()
        for segment in np.unique(entries["segment"]).tolist():
            own = np.flatnonzero(entries["segment"] == segment)
            read = self._form.read_each(self.paths(segment), entries["offset"][own] + places[own])
            found.update(zip(own.tolist(), read, strict=True))
        return [found[at] for at in range(len(entries))]

    @cached_property
    def sizes(self) -> NDArray[np.int64]:
        """Of each unit: its tokens, or else its items."""
        sizes = np.zeros(len(self.table), np.int64)
        for segment in np.unique(self.table["segment"]).tolist():
            own = self.table["segment"] == segment
            sizes[own] = unit_sizes(self.paths(segment)["bin"], self.table[own], self.modality.sizes)
        return sizes

    def order(self) -> units.Table:
        """As `caps.ORDER` describes it."""
        order: units.Table = np.load(self.artifact.checked(ORDER_FILE))
        return order

    def written(self, unit: int) -> str:
        """The unit's text, if the dataset keeps that beside its tokens."""
        return self._written.of(unit)

    @cached_property
    def _written(self) -> WrittenTexts:
        return WrittenTexts(self.artifact)

    def paths(self, segment: int) -> dict[str, Path]:
        if segment not in self._paths:
            # Checked in full, so that damage cannot pass into a child that has a valid digest of its own.
            self._paths[segment] = segment_paths(self.artifact, "", segment, deep=True)
        return self._paths[segment]


class DatasetSplit(torch.utils.data.Dataset[Any]):
    """One split as a PyTorch dataset. It keeps reading the version that it opened."""

    def __init__(self, artifact: Artifact, split: str) -> None:
        self._all = DatasetUnits(artifact)
        self._units = np.flatnonzero(self._all.table["split"] == units.split_number(split))
        self._starts = units.starts(self._all.table["count"][self._units])
        self.kind = self._all.kind
        self.resolutions = self._all.resolutions

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, index: int) -> Any:
        """Text and chat: a window's token ids, unpadded. Images: uint8 [3, size, size] by size. Prompts: the text."""
        (item,) = self._all.items(*self._locate(index), count=1)
        return self._all.modality.present(item)

    def origin(self, index: int) -> Origin:
        return self._all.origins.of(self._locate(index)[0], int(index) % len(self))

    @cached_property
    def labels(self) -> list[str]:
        """The classes, over both splits."""
        return sorted(set(filter(None, self._all.origins.labels)))

    def _locate(self, index: int) -> tuple[int, int]:
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"Item {index} is out of range for a split of {len(self)}.")
        index = int(index) % len(self)
        place = int(np.searchsorted(self._starts, index, "right")) - 1
        return int(self._units[place]), index - int(self._starts[place])


def open_dataset(path: str | os.PathLike[str], split: str = "train") -> DatasetSplit:
    """Opens `<store>/datasets/<name>`."""
    return DatasetSplit(Artifact(path), split)
