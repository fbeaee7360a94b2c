"""What a version of an SAE records about the one before: `latents.parquet` and `lineage.json`.

A feature's id is given at its birth, and passes to the latent that is the same feature in each later version.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow
from numpy.typing import NDArray

from sae_pipeline.analysis.evaluation.uncertainty import density_shifts
from sae_pipeline.analysis.features import tables
from sae_pipeline.analysis.features.matching import STATUSES, Matches, match, match_continued
from sae_pipeline.dictionary.base import Sae
from sae_pipeline.dictionary.details import SaeHistory, Trained, TrainingSummary
from sae_pipeline.dictionary.directions import Directions
from sae_pipeline.dictionary.formats.checkpoint import CONFIG, WEIGHTS, read_sae, stored_decoder
from sae_pipeline.engine.store import durable
from sae_pipeline.engine.store.artifact import Artifact
from sae_pipeline.engine.store.digests import digest_file
from sae_pipeline.engine.store.draft import Draft
from sae_pipeline.engine.store.manifest import check_format
from sae_pipeline.errors import PipelineError

FORMAT = 1
LATENTS = "latents.parquet"
LINEAGE = "lineage.json"


def _ids_at_birth(weights: str, latents: int) -> NDArray[np.str_]:
    """An odd multiplier makes them distinct within a version."""
    start = int(weights[:12], 16)
    return np.array([f"{(start + 0x9E3779B97F4B * number) % 2**48:012x}" for number in range(latents)])


def _digest(version: Artifact) -> str:
    return str(version.manifest.files[WEIGHTS]["digest"])


def _table(ids: NDArray[np.str_], matches: Matches, densities: Any, before: Any) -> pyarrow.Table:
    is_new = matches.previous < 0
    return pyarrow.table(
        {
            "feature": np.arange(len(ids), dtype=np.int32),
            "id": ids,
            "status": np.array(STATUSES)[matches.status],
            "previous": pyarrow.array(matches.previous.astype(np.int32), mask=is_new),
            "cosine": pyarrow.array(matches.cosine, mask=np.isnan(matches.cosine)),
            "density": pyarrow.array(densities, pyarrow.float64()),
            "previous_density": pyarrow.array(np.asarray(before, float)[matches.previous], mask=is_new),
        }
    )


def read_latents(version: Artifact) -> pyarrow.Table:
    """The features of a version with no such file count as born in it."""
    if LATENTS in version.manifest.files:
        return tables.read(version.checked(LATENTS))
    latents = Trained.of(version).training.latents
    ids = _ids_at_birth(_digest(version), latents)
    return _table(ids, Matches.of_first(latents), [None] * latents, [0])


def read_lineage(version: Artifact) -> dict[str, Any]:
    """`versions` has an entry for each, oldest first. `lost` and `shifted` compare the last with the one before."""
    if LINEAGE not in version.manifest.files:
        entry = _entry(_digest(version), {}, Trained.of(version).training)
        return {"format": FORMAT, "versions": [entry], "lost": [], "shifted": []}
    lineage = dict(durable.read_json(version.checked(LINEAGE)))
    check_format(lineage["format"], FORMAT, version.folder / LINEAGE)
    return lineage


def _entry(weights: str, origin: dict[str, Any], training: TrainingSummary) -> dict[str, Any]:
    if "continues" in origin:
        how = "continued"
    elif training.steps:
        how = "trained"
    else:
        how = "imported"
    return {"how": how, "weights": weights} | origin | {"steps": training.steps, "rows": training.rows}


def record_version(
    draft: Draft,
    sae: Sae,
    restarted: list[int],
    densities_of: Callable[[Sae], tuple[np.ndarray, int]],
    earlier: Iterable[Artifact],
) -> None:
    """Matches `sae` against the first sound one of the `earlier` versions.

    `densities_of` measures an SAE on today's data, and also says on how many rows.
    """
    weights = digest_file(draft.folder / WEIGHTS)
    origin = sae.metadata.get("lineage", {})

    def can_pass_on(version: Artifact) -> bool:
        needed = [LATENTS, LINEAGE]
        if _digest(version) != weights:
            needed += [CONFIG, WEIGHTS]
        return not any(version.fault(name, deep=True) for name in needed if name in version.manifest.files)

    previous = next(filter(can_pass_on, earlier), None)
    if previous and _digest(previous) == weights:  # a repair, an undone edit, or new held-out rows
        for name in {LATENTS, LINEAGE} & previous.manifest.files.keys():
            draft.link(previous.folder / name, name, previous.manifest.files[name])
        changes = SaeHistory.of(previous).changes
        if changes:
            SaeHistory(changes=changes).add_to(draft.manifest)
        return
    ids = _ids_at_birth(weights, sae.latents)
    entry = _entry(weights, origin, Trained.of(draft.manifest).training)
    matches = Matches.of_first(sae.latents)
    before = np.zeros(1)
    densities, rows = densities_of(sae)
    entry["density_rows"] = rows
    lineage: dict[str, Any] = {"format": FORMAT, "versions": [], "lost": [], "shifted": []}
    if previous:
        table = read_latents(previous)
        old = Directions(stored_decoder(previous.folder, draft.folder), sae.b_dec.device)
        new = Directions(sae.W_dec.data, sae.b_dec.device)
        is_continued = origin.get("continues") == _digest(previous)
        if is_continued:
            matches = match_continued(old, new, restarted)
        else:
            matches = match(old, new)
        before = np.nan_to_num(table["density"].to_numpy())
        lineage["versions"] = read_lineage(previous)["versions"]
        rows_before = lineage["versions"][-1].get("density_rows")
        if not rows_before and old.width == len(sae.b_dec):  # it has no densities that compare with today's
            with suppress(PipelineError):  # the code of a user's architecture may be gone
                old_sae = read_sae(previous.folder, sae.home.project_root, named_code=sae.home.named_code)
                before, rows_before = densities_of(old_sae.to(sae.b_dec.device))
        inherited = matches.previous[matches.heirs]
        ids[matches.heirs] = table["id"].to_numpy()[inherited]
        lost = np.setdiff1d(np.arange(len(old)), inherited)
        lineage["lost"] = lost[np.argsort(-before[lost], kind="stable")].tolist()
        lineage["shifted"] = _shifted(matches, before, rows_before or rows, densities, rows)
        counts = dict(zip(STATUSES, np.bincount(matches.status, minlength=len(STATUSES)).tolist(), strict=True))
        entry["changes"] = counts | {"lost": len(lost)}
        SaeHistory(changes=entry["changes"] | {"shifted": lineage["shifted"][:5]}).add_to(draft.manifest)
    lineage["versions"].append(entry)
    tables.write(_table(ids, matches, densities, before), draft.folder / LATENTS)
    durable.write_json(draft.folder / LINEAGE, lineage)


def _shifted(matches: Matches, before: Any, rows_before: int, now: Any, rows: int) -> list[dict[str, Any]]:
    heirs = np.flatnonzero(matches.heirs)
    old = before[matches.previous[heirs]]
    new = now[heirs]
    return [
        {"feature": int(heirs[at]), "before": float(old[at]), "now": float(new[at])}
        for at in density_shifts(old, rows_before, new, rows)
    ]
