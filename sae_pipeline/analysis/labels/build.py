"""Building `labels/<name>`."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
from safetensors.numpy import load_file, save

from sae_pipeline.analysis.details import EmbedderDetails, LabelDetails, LabelledVersion
from sae_pipeline.analysis.features import schemas, tables
from sae_pipeline.analysis.features.lineage import read_lineage
from sae_pipeline.analysis.features.meanings import write_meanings
from sae_pipeline.analysis.labels.generated import GENERATED, Generated, Row
from sae_pipeline.analysis.labels.makers import Makers, chat_maker
from sae_pipeline.analysis.labels.people import Entry
from sae_pipeline.analysis.labels.placing import place
from sae_pipeline.dictionary.details import SaeHistory
from sae_pipeline.dictionary.formats.checkpoint import WEIGHTS, stored_decoder
from sae_pipeline.dictionary.large_matrices import row_blocks, wherever_it_fits
from sae_pipeline.engine.store import durable
from sae_pipeline.engine.store.artifact import Artifact
from sae_pipeline.engine.store.draft import Draft
from sae_pipeline.engine.store.manifest import check_format

FORMAT = 1
_ANCHORS = "anchors.safetensors"
_OF_PEOPLE = (_ANCHORS, schemas.PEOPLE, schemas.LABELS)
_MOST_LOST = 1000


def build_labels(makers: Makers, sae: Artifact, entries: list[Entry], file_name: str) -> None:
    draft = makers.draft
    manifest = makers.draft.manifest
    table = tables.read(makers.features.checked(schemas.FEATURES), ["id", "density", "count", "rows", "max", "words"])
    ids = table["id"].to_pylist()
    directions = _directions(sae, draft.folder)
    lineage = read_lineage(sae)
    generated = Generated(table, directions)
    samples = makers.features.manifest.files[schemas.SAMPLES]["digest"]
    state = LabelledVersion(weights=lineage["versions"][-1]["weights"], samples=samples)
    stored = _stored_versions(draft, sae)
    reusable = [] if draft.force else [each for each in stored if not each.fault(GENERATED, deep=True)]
    previous = _nearest(reusable, lineage)
    if makers.config.generate:
        good = generated.unchanged(previous)
        # Embedded labels are cheap, so they follow from their inputs alone, unless the SAE continued.
        if previous and LabelDetails.of(previous).of_version != state and lineage["versions"][-1]["how"] != "continued":
            good = {number: row for number, row in good.items() if row["maker"].startswith("chat ")}
        for version in reusable if makers.config.model else ():
            good |= _paid_for(generated.unchanged(version), good, chat_maker(makers.config, manifest.inputs))
        makers.fill(generated, table, directions, good)
    tables.write(generated.table(), draft.folder / GENERATED)

    # Anchors cannot be computed again, so even a forced build takes them over.
    sound = [each for each in stored if not any(each.fault(name, deep=True) for name in _OF_PEOPLE)]
    last = next(iter(sound), None)
    placed, anchors = place(entries, ids, directions, load_file(last.folder / _ANCHORS) if last else {})
    (draft.folder / _ANCHORS).write_bytes(save(anchors))
    rows: list[dict[str, Any]] = [{"feature": number, "id": each} for number, each in enumerate(ids)]
    for number, row in generated.rows.items():
        rows[number] = row | {"generated": row["label"]}
    for entry in (entry for entry in placed if entry["feature"] is not None):
        own = {"label": entry["label"], "by": "person", "score": None, "reliable": None} if entry["label"] else {}
        rows[entry["feature"]] = rows[entry["feature"]] | own | {"note": entry["note"]}
    tables.write(pyarrow.Table.from_pylist(rows, schemas.LABEL), draft.folder / schemas.LABELS)
    _add_meanings(makers, rows, table["words"].to_pylist())
    record = {"format": FORMAT, "file": file_name, "entries": placed, "lost": _lost(_nearest(sound, lineage), lineage)}
    durable.write_json(draft.folder / schemas.PEOPLE, record)

    unplaced = [
        f"{each['key']} ({each['label'] or each['note']!s:.60}): {each['reason']}" for each in placed if each["reason"]
    ]
    manifest.warnings += [f"{file_name}: {each}" for each in unplaced]
    scores = [row["score"] for row in generated.rows.values() if row["score"] is not None]
    LabelDetails(
        of_version=state,
        labelled=sum(bool(row.get("label")) for row in rows),
        unreliable=sum(row.get("reliable") is False for row in rows),
        mean_score=float(np.mean(scores)) if scores else None,
        by_people=len(placed) - len(unplaced),
        unplaced=len(unplaced),
    ).add_to(manifest)
    manifest.work = {"computed": generated.made, "reused": len(generated.rows) - generated.made}
    for version in stored:
        version.close()


def _add_meanings(makers: Makers, rows: list[dict[str, Any]], words: list[list[str]]) -> None:
    """For search by meaning."""
    embedder = makers.embedder
    if embedder is None or makers.embedding is None:
        return
    described = [
        dict.fromkeys(("label", "by", "reliable", "note")) | row | {"words": own}
        for row, own in zip(rows, words, strict=True)
    ]
    write_meanings(described, embedder, makers.draft.folder)
    embedder.save()
    EmbedderDetails(embedder=embedder.pretrained.name, embedder_identity=makers.embedding[1]).add_to(
        makers.draft.manifest
    )


def _stored_versions(draft: Draft, sae: Artifact) -> list[Artifact]:
    """This asset's own, newest first, and then those under the SAE's former names."""
    keys = [draft.key, *(key.replace("saes/", "labels/", 1) for key in SaeHistory.of(sae).formerly)]
    return [version for key in keys for version in draft.store.readable_versions(key)]


def _directions(sae: Artifact, scratch: Path) -> np.ndarray:
    """The decoder's rows at unit length, in a mapped file if they are too many for memory."""
    decoder = stored_decoder(sae.checked(WEIGHTS).parent, scratch)
    directions = wherever_it_fits(scratch)(*decoder.shape).numpy()
    for span, block in row_blocks(decoder, decoder.device):
        rows = block.numpy()
        directions[span] = rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(1e-30)
    return directions


def _nearest(versions: list[Artifact], lineage: dict[str, Any]) -> Artifact | None:
    """The labels of these very weights, or else of the latest version that they come from."""
    ages = {version["weights"]: age for age, version in enumerate(lineage["versions"])}
    return max(versions, key=lambda version: ages.get(LabelDetails.of(version).of_version.weights, -1), default=None)


def _paid_for(rows: dict[int, Row], good: dict[int, Row], maker: str) -> dict[int, Row]:
    """Those of the chat model's labels among `rows` that `good` lacks."""
    has = {number for number, row in good.items() if row["maker"] == maker}
    return {number: row for number, row in rows.items() if row["maker"] == maker and number not in has}


def _lost(last: Artifact | None, lineage: dict[str, Any]) -> dict[str, str | None]:
    """The labels that the densest lost features had, by their old numbers."""
    weights = [version["weights"] for version in lineage["versions"]]
    if last and LabelDetails.of(last).of_version.weights == weights[-1]:
        record = durable.read_json(last.folder / schemas.PEOPLE)
        check_format(record["format"], FORMAT, last.folder / schemas.PEOPLE)
        return dict(record["lost"])
    if last and [LabelDetails.of(last).of_version.weights] == weights[-2:-1]:
        labels = tables.read(last.folder / schemas.LABELS, ["label"])["label"].to_pylist()
        return {str(number): labels[number] for number in lineage["lost"][:_MOST_LOST]}
    return {}
