"""Building `reports/<name>`, from the features, their labels, the evaluation and the checkpoint's own records."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
from PIL import Image
from safetensors.numpy import load_file

from sae_pipeline.analysis.details import FeatureDetails, ReportDetails
from sae_pipeline.analysis.evaluation.build import METRICS
from sae_pipeline.analysis.evaluation.reconstruction import DENSE
from sae_pipeline.analysis.features import diff, schemas
from sae_pipeline.analysis.features.lineage import read_lineage
from sae_pipeline.analysis.features.reader import Features
from sae_pipeline.config.activations import PIXELS
from sae_pipeline.dictionary.details import SaeDoubts
from sae_pipeline.dictionary.formats.checkpoint import CONFIG, WEIGHTS
from sae_pipeline.engine.runtime import Runtime
from sae_pipeline.engine.store import durable
from sae_pipeline.engine.store.artifact import Artifact
from sae_pipeline.engine.store.details import Measured
from sae_pipeline.engine.store.digests import fingerprint
from sae_pipeline.engine.store.draft import Draft
from sae_pipeline.models.provenance import Provenance
from sae_pipeline.web import pictures
from sae_pipeline.web.data import write_features, write_word_matches
from sae_pipeline.web.pages import Site, write_links

_SCRIPTS = [
    "dom.js",
    "charts.js",
    "examples.js",
    "search.js",
    "table.js",
    "diff.js",
    "overview.js",
    "feature.js",
    "changes.js",
    "router.js",
]
_MOST_LOST = 1000
_MOST_VERSIONS = 50


def build_report(
    draft: Draft, parents: dict[str, Artifact], points: list[dict[str, float]], sweep: str | None, runtime: Runtime
) -> None:
    """`parents` are by stage, and `points` are the training's history."""
    sae = parents["saes"]
    features = parents["features"]
    labels = parents["labels"]
    site = Site(
        draft.folder, fingerprint(draft.manifest.fingerprint, labels.manifest.files, features.manifest.files)[:12]
    )
    metrics = durable.read_json(parents["evals"].checked(METRICS))
    description = durable.read_json(sae.checked(CONFIG))
    record = description["metadata"]["sae_pipeline"]
    sources = record["sources"]
    lineage = read_lineage(sae)
    is_pixels = all(source.get("model") == PIXELS for source in sources.values()) and "paired" not in record
    table = Features(features, labels).table
    paired = next(iter(record.get("paired", {}).values()), list[str]())
    summary = write_features(site, table, features, runtime) | {
        "diff": _diff(table, paired) if "owner" in table.column_names else None,
        "rows": FeatureDetails.of(features).rows,
        "rareRows": FeatureDetails.of(features).rare_rows,
        "dense": DENSE,
        "wordFiles": write_word_matches(site, labels),
        "isOfWholeItems": any(map(_is_of_whole_items, sources.values())),
        "kinds": sorted({"text" if source.get("text") else source["kind"] for source in sources.values()}),
        "atoms": _draw_atoms(sae, draft.folder / f"atoms-{site.stamp}.png") if is_pixels else None,
        "metrics": metrics,
        "history": points[:: max(len(points) // 300, 1)],
        "curves": pictures.CURVES,
        "versions": lineage["versions"][-_MOST_VERSIONS:],
        "firstVersion": max(len(lineage["versions"]) - _MOST_VERSIONS, 0) + 1,
        "lost": lineage["lost"][:_MOST_LOST],
        "shifted": lineage["shifted"],
        "advice": SaeDoubts.of(sae).retraining_is_better,
        "doubts": SaeDoubts.of(sae).doubts,
        "isForeign": "checkpoint" in record,
        "people": durable.read_json(labels.checked(schemas.PEOPLE)),
    }
    site.write_data("summary", summary)
    shape = {"config": record["config"], "latents": description["d_sae"], "width": description["d_in"]}
    shape["checkpoint"] = record.get("checkpoint")
    if paired:
        is_transcoder = "d_out" in description
        widths = record["widths"]
        if "layers" in record:
            shape["family"] = f"cross-layer transcoder for {record['layers']} layers"
            shape["width"] = widths[0]
        elif is_transcoder:
            shape["family"] = "skip transcoder" if record["config"].get("skip") else "transcoder"
            shape["width"] = " → ".join(map(str, widths))
        else:
            shape["family"] = "crosscoder"
            shape["width"] = widths[0]
        sources = {name: sources[name] for own in record["paired"].values() for name in own}
        if "layers" in record:  # the first input and the last target stand for all
            sources = {name: sources[name] for name in (paired[0], paired[-1])}
    site.write_page("report.html", _SCRIPTS, name=draft.key.split("/")[1], sources=sources, **shape)
    write_links(draft.folder, sweep, is_inside=False)
    pictures.draw_preview(points, metrics, draft.folder / "preview.png")
    draft.manifest.work = {"computed": description["d_sae"], "reused": 0}
    alive = FeatureDetails.of(features).alive
    ReportDetails(alive=alive, dead=1 - alive / len(table), stamp=site.stamp).add_to(draft.manifest)
    Measured.of(parents["evals"]).add_to(draft.manifest)


def _is_of_whole_items(source: dict[str, Any]) -> bool:
    """Whether a row may stand for a whole text or picture, so that a feature of a class fires on many rows."""
    provenance = Provenance.read(source)
    if provenance is None:
        return True
    return provenance.policy.get("positions") in ("class", "pooled") or provenance.layout.positions == 1


def _diff(table: pyarrow.Table, sources: list[str]) -> dict[str, Any]:
    relative = np.array(table["relative_norms"].to_pylist())
    limits = {"only": diff.ONLY, "shared": diff.SHARED, "firings": diff.FEWEST_FIRINGS}
    limits |= {"reconstruction": diff.MOST_IN_RECONSTRUCTION, "error": diff.MOST_IN_ERROR}
    return {
        "sources": sources,
        "norms": relative.T.round(3).tolist(),
        "verdicts": diff.verdicts(table),
        "limits": limits,
    }


def _draw_atoms(sae: Artifact, path: Path) -> dict[str, Any]:
    """One sheet of all decoder rows as patches, each scaled to its own largest value around grey."""
    decoder = load_file(sae.checked(WEIGHTS))["W_dec"]
    side = math.isqrt(decoder.shape[1] // 3)
    columns = math.ceil(math.sqrt(len(decoder)))
    atoms = np.zeros((columns * columns, decoder.shape[1]), np.float32)
    atoms[: len(decoder)] = decoder / np.abs(decoder).max(1, keepdims=True).clip(1e-12)
    sheet = atoms.reshape(columns, columns, 3, side, side).transpose(0, 3, 1, 4, 2).reshape(columns * side, -1, 3)
    Image.fromarray((127.5 + 127.5 * sheet).round().astype(np.uint8)).save(path)
    return {"columns": columns, "file": path.name}
