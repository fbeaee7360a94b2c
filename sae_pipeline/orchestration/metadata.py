"""What the Dagster UI shows of an asset."""

import base64
from pathlib import Path
from typing import Any

import dagster as dg

from sae_pipeline.engine.pipeline.runner import Outcome
from sae_pipeline.engine.pipeline.stage import Node
from sae_pipeline.engine.progress import format_bytes

FVU = "FVU"
"""Dagster orders plots by name, with capitals first."""
THRESHOLDS = "thresholds"
"""The entry from which a tick learns whether the project file's thresholds have been judged."""


def plain(text: str) -> str:
    """File names need not be valid Unicode, and the event log must be."""
    return text.encode("utf-8", "backslashreplace").decode()


def thresholds_of(node: Node) -> str:
    return " ".join(check.limit for check in node.checks() if check.limit)


def asset_metadata(node: Node, path: Path, outcome: Outcome) -> dict[str, Any]:
    """Users' text goes only into text and JSON values, which are never rendered as Markdown."""
    artifact = outcome.artifact
    manifest = outcome.artifact.manifest
    found = node.metadata(artifact)
    for name, value in found.items():
        if isinstance(value, Path) and value.suffix == ".png":
            encoded = base64.b64encode((artifact.folder / value).read_bytes()).decode()
            found[name] = dg.MetadataValue.md(f"![{value}](data:image/png;base64,{encoded})")
        elif isinstance(value, Path):
            found[name] = dg.MetadataValue.path(plain(str(path / value)))
    found["status"] = "built" if outcome.reason else "up to date"
    if outcome.reason:
        found |= {"reason": plain(outcome.reason), **manifest.work}
    thresholds = thresholds_of(node)
    if thresholds:
        found[THRESHOLDS] = thresholds
    found |= manifest.counts
    found |= {"size": format_bytes(manifest.size), "bytes": manifest.size, "seconds": round(manifest.seconds, 2)}
    found["path"] = dg.MetadataValue.path(plain(str(path)))
    if manifest.warnings:
        found["warnings"] = dg.MetadataValue.json([plain(warning) for warning in manifest.warnings[:50]])
    if manifest.skipped:
        found["skipped"] = dg.MetadataValue.json([plain(": ".join(file.values())) for file in manifest.skipped[:50]])
    found = {key: float(f"{value:.5g}") if isinstance(value, float) else value for key, value in found.items()}
    # Dagster plots every number. A dozen single points would come before a training's curves, and a run that built
    # nothing has no new point to give.
    if node.plots or not outcome.reason:
        return {key: str(value) if isinstance(value, int | float) else value for key, value in found.items()}
    return found | ({FVU: found["fvu"]} if "fvu" in found else {})
