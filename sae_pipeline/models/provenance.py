"""The record of how a site's rows were made, which shards, memmaps and checkpoints carry."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from sae_pipeline.config.activations import HarvestedSet, Site
from sae_pipeline.config.layers import inputs_and_targets
from sae_pipeline.models.adapter import ModelSpec
from sae_pipeline.models.positions import Layout

IMPORTED = "imported"
"""The `kind` in the record of rows that no model of the project made."""


@dataclass(frozen=True)
class Provenance:
    set: str
    model: str
    weights: str | None
    identity: str
    precision: str
    site: Site
    policy: dict[str, Any]
    """The set's keys that decide which positions become rows, and their values."""
    layout: Layout
    dataset: str
    items: str
    """The fingerprint of how the dataset's items are made."""
    kind: str
    text: dict[str, Any]
    resolution: int | None
    resize: str | None
    pixel_map: list[list[float]] | None = None

    @classmethod
    def read(cls, record: dict[str, Any]) -> Self | None:
        """None for imported rows."""
        if record["kind"] == IMPORTED:
            return None
        typed: dict[str, Any] = {"site": Site(**record["site"]), "layout": Layout(**record["layout"])}
        return cls(**record | typed)

    def record(self) -> dict[str, Any]:
        record = dataclasses.asdict(self) | {"site": self.site.settings()}
        return {key: value for key, value in record.items() if key != "pixel_map" or value}

    def spec(self, root: Path) -> ModelSpec:
        """`root` is the project's folder."""
        config = HarvestedSet(
            dataset=self.dataset, model=self.model, weights=self.weights, sites={"site": self.site}, **self.policy
        )
        return ModelSpec(
            config,
            self.identity,
            root,
            f"activations.{self.set}",
            self.kind,
            self.text,
            self.resolution,
            pixel_map=self.pixel_map,
        )


def provenances(metadata: dict[str, Any]) -> dict[str, Provenance]:
    """Of a checkpoint's sources that have a model."""
    records = metadata.get("sources", {})
    return {name: found for name, record in records.items() if (found := Provenance.read(record))}


def inputs_of(metadata: dict[str, Any]) -> dict[str, Provenance]:
    """The same without a transcoder's targets, and with only the first of a crosscoder's sources."""
    return {name: each for name, each in provenances(metadata).items() if name in metadata.get("paired", [name])}


def target_of(metadata: dict[str, Any], source: str) -> Provenance | None:
    """A transcoder's, if it is a site of the model that its input is from. Of several layers, the first's."""
    known = provenances(metadata)
    paired = metadata.get("paired", {}).get(source)
    target = known.get(inputs_and_targets(paired)[1][0]) if paired else None
    if target and target.identity == known[source].identity:
        return target
    return None
