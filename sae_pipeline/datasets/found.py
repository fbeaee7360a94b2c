"""The units that reading found: their origins, their order, and which of them a cap keeps."""

import numpy as np
from numpy.typing import NDArray

from sae_pipeline.datasets.caps import ORDER, capped_counts
from sae_pipeline.datasets.ingest import Ingest
from sae_pipeline.datasets.readings import OCCURRENCE, Reading, write_readings
from sae_pipeline.datasets.rounds import ranks
from sae_pipeline.engine.store import units
from sae_pipeline.engine.store.draft import Draft
from sae_pipeline.engine.store.listing import ListedFile
from sae_pipeline.engine.store.origins import ORIGIN, write_origins
from sae_pipeline.engine.store.records import ENTRY, RecordIndex
from sae_pipeline.engine.store.units import Table


class FoundUnits:
    """Each unit once, in hash order, from its first file."""

    def __init__(self, listing: list[ListedFile], readings: list[Reading], ingest: Ingest) -> None:
        self._listing = listing
        self._readings = readings
        self._ingest = ingest
        counts = list(map(len, readings))
        self.occurrences = np.frombuffer(bytearray().join(reading.occurrences for reading in readings), OCCURRENCE)
        self._files = np.repeat(np.arange(len(listing)), counts)
        self._indexes = np.arange(len(self._files)) - units.starts(np.array(counts))[self._files]
        ids, self._first, self._unit_of = np.unique(self.occurrences["id"], return_index=True, return_inverse=True)
        self.wanted = units.new_table(ids)
        self.order = np.zeros(len(ids), ORDER)
        held_out = np.array(list(map(ingest.splits.is_held_out, listing)))
        # An id's second half is the same for copies that differ only in whitespace.
        is_published_holdout = np.isin(units.sides(ids), units.sides(self.occurrences["id"][held_out[self._files]]))
        self.wanted["split"] = is_published_holdout | (units.draws(ids) < ingest.splits.fraction)
        self.order["rank"] = len(self._files)
        np.minimum.at(self.order["rank"], self._unit_of, ranks(listing, self._files, self.occurrences["turn"]))
        self.order["size"] = [ingest.sizes.get(units.whole_id(unit), 0) for unit in ids]

    def keep(self, kept: NDArray[np.bool_]) -> None:
        stays = kept[self._unit_of]
        self.occurrences["starts_document"][1:] |= ~stays[:-1]
        self.occurrences = self.occurrences[stays]
        self._files = self._files[stays]
        self._indexes = self._indexes[stays]
        self._first = (np.cumsum(stays) - 1)[self._first[kept]]
        self._unit_of = (np.cumsum(kept) - 1)[self._unit_of[stays]]
        self.wanted = self.wanted[kept]
        self.order = self.order[kept]

    def cut_to(self, cap: int, item_size: int) -> None:
        """In whole items. What is left of a unit that is cut is a unit of its own, on the same side of the split."""
        ingest = self._ingest
        in_order = np.argsort(self.order["rank"])
        share = ingest.splits.share_of_cap
        sizes = self.order["size"][in_order]
        share = share and max(share, item_size / cap)
        allowed = capped_counts(self.wanted[in_order], sizes.__getitem__, cap, cap, share, item_size)[
            np.argsort(in_order)
        ]
        cut = np.flatnonzero((allowed > 0) & (allowed < self.order["size"]))
        for unit, items in zip(cut, list(ingest.collection.read(self.wanted["id"][cut])), strict=True):
            ends = np.cumsum(list(map(ingest.modality.length, items)))
            items = items[: np.searchsorted(ends, allowed[unit], "right")]
            allowed[unit] = ends[len(items) - 1] if items else 0
            whole = units.whole_id(self.wanted["id"][unit])
            self.wanted["id"][unit] = part = units.unit_id(whole + b"%d" % len(items))[:8] + whole[8:]
            if items and part not in ingest.sizes:
                ingest.add(part, int(self.wanted["split"][unit]), items)
            if items and ingest.texts:
                ingest.texts.add_copy(whole, part, int(self.wanted["split"][unit]))
        self.order["size"] = allowed
        self.occurrences["id"] = self.wanted["id"][self._unit_of]
        self.keep(allowed > 0)
        by_id = np.argsort(self.wanted["id"])
        self.wanted = self.wanted[by_id]
        self.order = self.order[by_id]
        self._first = self._first[by_id]
        self._unit_of = np.argsort(by_id)[self._unit_of]

    def write(self, draft: Draft, table: Table) -> None:
        keys = []
        for file, index in zip(self._files[self._first].tolist(), self._indexes[self._first].tolist(), strict=True):
            listed = self._listing[file]
            labels = self._readings[file].labels
            keys.append((listed.root, listed.path, (labels[index] or "") if labels else "", file))
        numbers = {key: number for number, key in enumerate(sorted(set(keys)))}
        origins = np.zeros(len(table), ORIGIN)
        origins["file"] = list(map(numbers.get, keys))
        for split in (units.TRAIN, units.VAL):
            own = table["split"] == split
            origins["item"][own] = units.starts(table["count"][own])[:-1]
        places = (self._ingest.splits.place(self._listing[file], label or None) for _, _, label, file in numbers)
        write_origins(draft.folder, origins, places)
        entries = np.zeros(len(self.occurrences), ENTRY)
        entries["unit"] = self._unit_of
        entries["file"] = self._files
        entries["record"] = self.occurrences["record"]
        RecordIndex(entries, [(file.root, file.path) for file in self._listing]).write(draft.folder)
        write_readings(draft.folder, self._readings, self.occurrences)
