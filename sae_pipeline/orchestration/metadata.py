"""What the Dagster UI shows of an asset."""

import base64
from typing import Any

import dagster as dg

from sae_pipeline.config.activations import ArraySet, HarvestedSet
from sae_pipeline.config.project import Project
from sae_pipeline.config.saes import ARCHITECTURES
from sae_pipeline.orchestration.steps import Outcome
from sae_pipeline.planning.graph import STAGE_VERSIONS, Node
from sae_pipeline.runtime import format_bytes

GROUPS = {stage: f"{number}_{stage}" for number, stage in enumerate(STAGE_VERSIONS, 1)}
"""One per stage, since the graph labels an asset by the last part of its key alone."""
KINDS = {"files": "file", "datasets": "litdata", "shards": "webdataset", "memmaps": "numpy", "saes": "pytorch"}
KINDS |= {"evals": "json", "reports": "html"}
_FACTS = ("files", "ignored", "duplicates", "width", "dtype", "scale", "alive", "variants", "best_fvu")


def describe(project: Project, node: Node) -> str:
    """Markdown, so it quotes nothing from the project file but names."""
    if node.stage == "files":
        return "Raw files, listed with content hashes."
    if node.stage == "datasets":
        made = {"text": "Windows of tokens", "images": "Resized images", "prompts": "Prompts"}
        return f"{made[project.datasets[node.name].kind]}, split into train and val."
    if node.stage == "shards":
        harvested = isinstance(project.activations[node.name], HarvestedSet)
        return "The model's activations at each site." if harvested else "An index of the imported tars."
    if node.stage == "memmaps":
        imported = isinstance(project.activations[node.name], ArraySet)
        return f"{'Imported rows' if imported else 'Rows to train on'}, with their statistics."
    if node.stage == "saes":
        sae = project.saes[node.name]
        kind = sae.architecture if sae.architecture in ARCHITECTURES else "custom"
        return f"A trained {kind} SAE with {sae.k} active latents per row."
    if node.stage == "evals":
        return "Metrics on held-out rows."
    return "A page that compares the sweep." if node.name in project.sweeps else "A site for browsing the features."


def plain(text: str) -> str:
    """File names need not be valid Unicode, and the event log must be."""
    return text.encode("utf-8", "backslashreplace").decode()


def asset_metadata(project: Project, outcome: Outcome) -> dict[str, Any]:
    """Users' text goes only into text and JSON values, which are never rendered as Markdown."""
    artifact, manifest = outcome.artifact, outcome.artifact.manifest
    path = project.store_path / manifest.key
    found: dict[str, Any] = {"status": "built" if outcome.reason else "up to date"}
    found |= {"reason": plain(outcome.reason)} if outcome.reason else {}
    found |= manifest.details.get("metrics", {})
    for picture in manifest.files.keys() & {"curves.png", "preview.png"}:
        encoded = base64.b64encode((artifact.folder / picture).read_bytes()).decode()
        found[picture.removesuffix(".png")] = dg.MetadataValue.md(f"![{picture}](data:image/png;base64,{encoded})")
    if "index.html" in manifest.files:
        found["report"] = dg.MetadataValue.path(plain(str(path / "index.html")))
    found |= manifest.counts | {key: manifest.details[key] for key in _FACTS if key in manifest.details}
    found |= {f"training_{key}": value for key, value in manifest.details.get("training", {}).items()}
    found |= manifest.work if outcome.reason else {}
    found |= {"size": format_bytes(manifest.size), "bytes": manifest.size, "seconds": round(manifest.seconds, 2)}
    found["path"] = dg.MetadataValue.path(plain(str(path)))
    if manifest.warnings:
        found["warnings"] = dg.MetadataValue.json([plain(warning) for warning in manifest.warnings[:50]])
    if manifest.skipped:
        found["skipped"] = dg.MetadataValue.json([plain(": ".join(file.values())) for file in manifest.skipped[:50]])
    return {key: float(f"{value:.5g}") if isinstance(value, float) else value for key, value in found.items()}
