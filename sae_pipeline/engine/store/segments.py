"""Collections of units in immutable segments: reusing old ones, writing new ones, and assembling a version."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from sae_pipeline.engine.store import durable, units
from sae_pipeline.engine.store.artifact import Artifact
from sae_pipeline.engine.store.digests import digest_file, fingerprint
from sae_pipeline.engine.store.draft import Draft, describe
from sae_pipeline.engine.store.removal import remove_work
from sae_pipeline.engine.store.units import SPLITS, Table
from sae_pipeline.errors import StoreError

Payload = TypeVar("Payload")
_UNITS = "units.npy"
_MAX_OPEN_SECONDS = 300
_MAX_SMALL_SEGMENTS = 32


class SegmentWriter(ABC, Generic[Payload]):
    size: int = 0
    """Bytes so far."""
    records: Mapping[str, dict[str, Any]] = {}
    """Once closed: the sizes and digests of the files that it hashed as it wrote them."""

    @abstractmethod
    def add(self, unit: bytes, payload: Payload) -> tuple[int, int]:
        """Appends a unit, and returns its count and offset."""

    @abstractmethod
    def close(self) -> dict[str, Any]:
        """Finishes the files, and returns facts about the segment for the manifest."""


class SegmentFormat(ABC, Generic[Payload]):
    """A segment is a few files, told apart by their suffix. `data` is the one that stock readers want."""

    data: str

    @abstractmethod
    def writer(self, folder: Path, split: int) -> SegmentWriter[Payload]:
        """Writes files into `folder`, each named by its suffix alone."""

    @abstractmethod
    def read(self, paths: dict[str, Path], offset: int, count: int) -> Payload: ...


@dataclass
class Segment:
    name: str
    split: int
    info: dict[str, Any]
    paths: dict[str, Path]
    records: dict[str, dict[str, Any]]
    table: Table = field(init=False)

    def __post_init__(self) -> None:
        self.table = np.load(self.paths[_UNITS])

    @property
    def size(self) -> int:
        return sum(record["size"] for record in self.records.values())

    def is_sound(self) -> bool:
        return all(digest_file(path) == self.records[suffix]["digest"] for suffix, path in self.paths.items())


class SegmentSink(Generic[Payload]):
    """Writes new units into segments under `folder`. Several threads may each have one on the same folder."""

    def __init__(self, folder: Path, form: SegmentFormat[Payload], segment_bytes: int) -> None:
        self.folder = folder
        self.form = form
        self.segment_bytes = segment_bytes
        self.finished: list[str] = []
        self._open: dict[int, tuple[Path, SegmentWriter[Payload], list[tuple[Any, ...]], float]] = {}

    def add(self, unit: bytes, split: int, payload: Payload) -> None:
        if split not in self._open:
            scratch = self.folder / f"open-{secrets.token_hex(4)}"
            scratch.mkdir(parents=True)
            self._open[split] = (scratch, self.form.writer(scratch, split), [], time.monotonic())
        _, writer, entries, opened = self._open[split]
        count, offset = writer.add(units.whole_id(unit), payload)
        entries.append((unit, split, count, 0, offset))
        if writer.size >= self.segment_bytes or time.monotonic() - opened > _MAX_OPEN_SECONDS:
            self._finish(split)

    def another(self) -> "SegmentSink[Payload]":
        return SegmentSink(self.folder, self.form, self.segment_bytes)

    def flush(self) -> None:
        for split in list(self._open):
            self._finish(split)

    def _finish(self, split: int) -> None:
        scratch, writer, entries, _ = self._open.pop(split)
        info = writer.close()
        durable.write_array(scratch / _UNITS, np.array(entries, units.UNIT))
        records = {path.name: writer.records.get(path.name) or describe(path) for path in sorted(scratch.iterdir())}
        for suffix in records:
            durable.sync(scratch / suffix)
        durable.write_json(scratch / "segment.json", {"split": split, "info": info, "records": records})
        target = self.folder / f"{SPLITS[split]}-{fingerprint(records)[:16]}"
        if target.exists():  # the same units were written before
            for file in scratch.iterdir():
                file.replace(target / file.name)
            scratch.rmdir()
        else:
            scratch.rename(target)
        self.finished.append(target.name)


class Collection(Generic[Payload]):
    """Builds one collection of a draft. `producer` is the fingerprint of all that turns a unit into bytes."""

    def __init__(
        self, draft: Draft, name: str, producer: str, form: SegmentFormat[Payload], largest_segment: int | None = None
    ) -> None:
        segment_bytes = min(draft.segment_bytes, largest_segment or draft.segment_bytes)
        self._draft = draft
        self._name = name
        self._producer = producer
        self._form = form
        self.sink = SegmentSink(draft.work / "segments" / name / producer, form, segment_bytes)
        is_alone = draft.part is None  # or else the open segments are other parts', and the last step does the checking
        for folder in self.sink.folder.glob("*"):
            if is_alone if _is_open(folder) else draft.starts_afresh:
                remove_work(draft.work, folder)
        self._published = self._published_segments()
        self._segments = dict(self._published)
        self._adopt_finished(check=is_alone)

    def available(self) -> Table:
        """Every unit that needs no computing, with `segment` pointing into this collection's own list."""
        return _joined(list(self._segments.values()))

    def segments(self) -> list[Segment]:
        """Those that are stored, the new ones included."""
        self.sink.flush()
        self._adopt_finished()
        return list(self._segments.values())

    def read(self, ids: units.Ids) -> Iterator[Payload]:
        segments = self.segments()
        stored = self.available()
        for entry in stored[units.find(stored["id"], ids)]:
            yield self._form.read(segments[entry["segment"]].paths, int(entry["offset"]), int(entry["count"]))

    def lacks(self, wanted: Table) -> NDArray[np.bool_]:
        """Which of the wanted units must be computed. A count of 0 accepts a unit of any size."""
        return _match(self.available(), wanted) < 0

    def unpublished(self, wanted: Table) -> NDArray[np.bool_]:
        """Like `lacks`, but with the units that an interrupted build has already finished."""
        return _match(_joined(list(self._published.values())), wanted) < 0

    def assemble(self, wanted: Table) -> Table:
        """Puts exactly the wanted units into the draft, and returns where each lies, in the order of `wanted`."""
        self.sink.flush()
        self._adopt_finished()
        kept = self._whole_segments(wanted)
        kept += self._copy(wanted[_match(_joined(kept), wanted) < 0])
        kept.sort(key=lambda segment: segment.name)
        located = _joined(kept)
        table: Table = located[_match(located, wanted)]
        prefix = f"{self._name}/" if self._name else ""
        entries = []
        for segment in kept:
            names = {}
            for suffix, path in segment.paths.items():
                place = SPLITS[segment.split] if suffix == self._form.data else "index"
                names[suffix] = f"{prefix}{place}/{segment.name}.{suffix}"
                self._draft.link(path, names[suffix], segment.records[suffix])
            entries.append({"name": segment.name, "split": segment.split, "files": names, "info": segment.info})
        (self._draft.folder / prefix).mkdir(exist_ok=True)
        durable.write_array(self._draft.folder / f"{prefix}{_UNITS}", table)
        self._draft.manifest.collections[self._name] = {"recipe": self._producer, "segments": entries}
        return table

    def _published_segments(self) -> dict[str, Segment]:
        previous = self._draft.previous
        entry = previous.manifest.collections.get(self._name) if previous else None
        if previous is None or entry is None or entry["recipe"] != self._producer:
            return {}
        found = {}
        for segment in entry["segments"]:
            files = segment["files"]
            if self._draft.damaged.isdisjoint(files.values()) and not previous.fault(files[_UNITS], deep=True):
                paths = {suffix: previous.folder / name for suffix, name in files.items()}
                records = {suffix: previous.manifest.files[name] for suffix, name in files.items()}
                found[segment["name"]] = Segment(segment["name"], segment["split"], segment["info"], paths, records)
        return found

    def _adopt_finished(self, check: bool = False) -> list[Segment]:
        """Takes in the sink's segments. Those that an interrupted build left are checked first."""
        adopted = []
        for folder in sorted(filter(Path.is_dir, self.sink.folder.glob("*-*"))):
            is_known = folder.name in self._segments and self._segments[folder.name].paths[_UNITS].parent == folder
            if is_known or _is_open(folder):
                continue
            try:
                note = durable.read_json(folder / "segment.json")
                paths = {suffix: folder / suffix for suffix in note["records"]}
                segment = Segment(folder.name, note["split"], note["info"], paths, note["records"])
                sound = not check or segment.is_sound()
            except (OSError, TypeError, ValueError, KeyError, EOFError):
                sound = False
            if sound:
                self._segments[folder.name] = segment
                adopted.append(segment)
            else:
                remove_work(self._draft.work, folder)
        return adopted

    def _whole_segments(self, wanted: Table) -> list[Segment]:
        """Segments that hold only wanted units, each once. Too many small ones are left out, to be merged."""
        available = self.available()
        place = units.find(wanted["id"], available["id"])
        match = wanted[place]
        fits = (place >= 0) & (match["split"] == available["split"]) & _same_count(match, available)
        bounds = units.starts(np.array([len(segment.table) for segment in self._segments.values()], np.int64))
        taken = np.zeros(len(wanted), bool)
        kept = []
        for segment, start, end in zip(self._segments.values(), bounds, bounds[1:], strict=False):
            if fits[start:end].all() and not taken[place[start:end]].any():
                taken[place[start:end]] = True
                kept.append(segment)
        large = [segment for segment in kept if segment.size >= self.sink.segment_bytes // 16]
        if len(kept) - len(large) > _MAX_SMALL_SEGMENTS:
            return large
        return kept

    def _copy(self, survivors: Table) -> list[Segment]:
        """Writes stored units into new segments."""
        self.sink.finished.clear()
        available = self.available()
        found = _match(available, survivors)
        if (found < 0).any():
            raise StoreError(f"{self._draft.key} lost units while it was being built. Materialize it again.")
        segments = list(self._segments.values())
        for number in np.unique(available["segment"][found]):
            if not segments[number].is_sound():
                raise StoreError(
                    f"{segments[number].paths[self._form.data]} has changed bytes. "
                    f"Run `sae-pipeline verify`, then materialize {self._draft.key} again."
                )
        for place in np.argsort(found):
            stored = available[found[place]]
            payload = self._form.read(segments[stored["segment"]].paths, int(stored["offset"]), int(stored["count"]))
            self.sink.add(stored["id"], int(survivors["split"][place]), payload)
        self.sink.flush()
        self._adopt_finished()
        return [self._segments[name] for name in self.sink.finished]


def _is_open(segment: Path) -> bool:
    return segment.name.startswith("open-")


def _joined(segments: list[Segment]) -> Table:
    if segments:
        table = np.concatenate([segment.table for segment in segments])
    else:
        table = units.new_table([])
    table["segment"] = np.repeat(np.arange(len(segments)), [len(segment.table) for segment in segments])
    return table


def _same_count(wanted: Table, stored: Table) -> NDArray[np.bool_]:
    return np.asarray((wanted["count"] == 0) | (wanted["count"] == stored["count"]))


def _match(stored: Table, wanted: Table) -> NDArray[np.int64]:
    """Where each wanted unit stands in `stored`, or -1. A capped unit may be stored with several counts."""
    place = units.find(wanted["id"], stored["id"])
    known = np.flatnonzero(place >= 0)
    usable = known[_same_count(wanted[place[known]], stored[known])]
    found = np.full(len(wanted), -1)
    found[place[usable]] = usable
    return found


def load_table(artifact: Artifact, collection: str = "") -> Table:
    table: Table = np.load(artifact.checked(f"{collection}/{_UNITS}".lstrip("/")))
    return table


def segment_paths(artifact: Artifact, collection: str, number: int, *, deep: bool = False) -> dict[str, Path]:
    files = artifact.manifest.collections[collection]["segments"][number]["files"]
    return {suffix: artifact.checked(name, deep=deep) for suffix, name in files.items()}
