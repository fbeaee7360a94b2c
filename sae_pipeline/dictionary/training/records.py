"""What a checkpoint says of its own training, and whether today's rows are of that kind. It imports no torch."""

from collections.abc import Mapping
from typing import Any

from sae_pipeline.activations.details import MemmapDetails
from sae_pipeline.engine.store import durable
from sae_pipeline.engine.store.artifact import Artifact

MAKES_ROWS = ("identity", "site", "policy", "items", "pixel_map")
"""With another of these in a source's provenance, the same unit gives other rows."""


def record_of(checkpoint: Artifact) -> dict[str, Any]:
    description = durable.read_json(checkpoint.folder / "cfg.json") or {}
    return dict(description.get("metadata", {}).get("sae_pipeline", {}))


def widths_of(checkpoint: Artifact) -> list[int]:
    """Of the rows that it reads, and of their partners."""
    return list(record_of(checkpoint).get("widths") or [durable.read_json(checkpoint.folder / "cfg.json")["d_in"]])


def has_rows_made_alike(checkpoint: Artifact, memmaps: Mapping[str, Artifact]) -> bool:
    """Whether the same units would give the rows that it was trained on: the same model, site and tokens."""
    before = record_of(checkpoint).get("sources", {})
    has_widths = set(widths_of(checkpoint)) == {MemmapDetails.of(memmap).width for memmap in memmaps.values()}
    return has_widths and all(
        before.get(site, {}).get(key) == MemmapDetails.of(memmap).source.get(key)
        for site, memmap in memmaps.items()
        for key in MAKES_ROWS
    )
