"""What a checkpoint says of its own training, and whether today's rows are of that kind. It imports no torch."""

from collections.abc import Mapping
from typing import Any

from sae_pipeline.activations.details import MemmapDetails
from sae_pipeline.engine.store import durable
from sae_pipeline.engine.store.artifact import Artifact

_MAKES_ROWS = ("identity", "site", "policy", "items", "pixel_map")


def differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> set[str]:
    """Between two records of a source's provenance. With any, the same unit gives other rows."""
    keys = {key for key in _MAKES_ROWS if before.get(key) != now.get(key)}
    if before.get("text", {}).get("embedding") != now.get("text", {}).get("embedding"):
        keys.add("embedding")
    return keys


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
    return has_widths and not any(
        differences(before.get(site, {}), MemmapDetails.of(memmap).source) for site, memmap in memmaps.items()
    )
