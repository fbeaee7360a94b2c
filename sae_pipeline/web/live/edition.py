"""One version of a report, with its SAE, its features, and the labels that people have saved since."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import pyarrow

from sae_pipeline.analysis.details import ReportDetails
from sae_pipeline.analysis.features import schemas
from sae_pipeline.analysis.features.reader import Features
from sae_pipeline.analysis.labels import people
from sae_pipeline.config.project import Project
from sae_pipeline.dictionary.base import Sae
from sae_pipeline.engine.store import durable
from sae_pipeline.engine.store.artifact import Artifact
from sae_pipeline.engine.store.manifest import Manifest
from sae_pipeline.errors import ConfigError
from sae_pipeline.models.provenance import Provenance, inputs_of


@dataclass(frozen=True)
class Sources:
    """What the layers above this one provide."""

    project: Callable[[], Project]
    """Reads the project file as it is now."""
    load_sae: Callable[[Path], Sae]
    version_of: Callable[[Manifest], str]
    """What a child's manifest records of this parent."""


class Edition:
    """One version of an SAE's report, with the very versions that it was built from."""

    def __init__(self, report: Artifact, parents: dict[str, Artifact], labels_file: Path, sources: Sources) -> None:
        self.report = report
        self.stamp = ReportDetails.of(report).stamp
        self._parents = parents
        self._labels_file = labels_file
        self._sources = sources
        self._naming = threading.Lock()
        self._named: tuple[dict[int, str], Features] | None = None

    @cached_property
    def sae(self) -> Sae:
        return self._sources.load_sae(self._parents["saes"].folder)

    @cached_property
    def inputs(self) -> dict[str, Provenance]:
        """The sources that can be run on a person's input. A crosscoder and imported rows have none."""
        return inputs_of(self.sae.metadata) if len(self.sae.wiring.read_sites) == 1 else {}

    @cached_property
    def _built(self) -> Features:
        return Features(self._parents["features"], self._parents["labels"])

    @cached_property
    def _feature_of_id(self) -> dict[str, int]:
        """Also for the id of an entry that the build found again by its direction."""
        placed = durable.read_json(self._parents["labels"].checked(schemas.PEOPLE))["entries"]
        found_again = {each["key"].partition("@")[2]: each["feature"] for each in placed if not each["reason"]}
        return found_again | {each: number for number, each in enumerate(self._built.table["id"].to_pylist())}

    def _entries(self) -> dict[int, people.Entry]:
        """By feature. A number without an id is taken as this version's."""
        entries = people.read_entries(self._labels_file)
        numbers = (entry.number if entry.id is None else self._feature_of_id.get(entry.id) for entry in entries)
        pairs = zip(numbers, entries, strict=True)
        return {number: entry for number, entry in pairs if number is not None and number < len(self._built)}

    def written_labels(self) -> dict[int, str]:
        """All that the file has for these features, also those that the build doubts, since the feature has drifted."""
        return {number: entry.label for number, entry in self._entries().items() if entry.label}

    def new_names(self) -> dict[int, str]:
        """The labels that people have saved since the report was built."""
        built = durable.read_json(self._parents["labels"].folder / schemas.PEOPLE)["entries"]
        known = {(each["key"], each["label"]) for each in built}
        entries = self._entries().items()
        return {
            number: entry.label for number, entry in entries if entry.label and (entry.key, entry.label) not in known
        }

    def features(self) -> Features:
        """With the `new_names`."""
        names = self.new_names()
        if not names:
            return self._built
        if self._named is None or self._named[0] != names:
            features = Features(self._parents["features"], self._parents["labels"])
            features.table = _with_names(features.table, names)
            self._named = names, features
        return self._named[1]

    def name(self, feature: int, label: str) -> None:
        if feature >= len(self._built):
            raise ConfigError(f"There is no feature {feature}. This SAE has {len(self._built):,}, numbered from 0.")
        with self._naming:
            entry = self._entries().get(feature)
            is_in_doubt = self.features()[feature].by != "person"
            if entry and entry.label == label and is_in_doubt:
                raise ConfigError("This feature has drifted since it got that name. Reword the name to confirm it.")
            people.set_label(self._labels_file, entry.key if entry else f"{feature}@{self._built[feature].id}", label)


def _with_names(table: pyarrow.Table, names: dict[int, str]) -> pyarrow.Table:
    for column in ("label", "by", "score", "reliable"):
        values: list[Any] = table[column].to_pylist()
        for feature, label in names.items():
            values[feature] = {"label": label, "by": "person"}.get(column)
        table = table.set_column(table.column_names.index(column), column, pyarrow.array(values, table[column].type))
    return table
