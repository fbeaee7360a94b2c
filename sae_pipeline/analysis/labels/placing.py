"""Finding the features that people's labels belong to."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import numpy as np

from sae_pipeline.analysis.details import LabelDetails
from sae_pipeline.analysis.features import schemas, tables
from sae_pipeline.analysis.features.lineage import read_latents, read_lineage
from sae_pipeline.analysis.features.matching import SAME_FEATURE
from sae_pipeline.analysis.labels.people import SUFFIX, UNKNOWN, UNTRAINED, Entry, pin_entries, read_entries
from sae_pipeline.config.project import Project
from sae_pipeline.dictionary.details import SaeHistory
from sae_pipeline.engine.store import durable
from sae_pipeline.engine.store.artifact import Artifact
from sae_pipeline.engine.store.digests import fingerprint
from sae_pipeline.engine.store.store import Store, published_ns

_FOUND_AGAIN = 0.9


def id_finder(store: Store, name: str) -> Callable[[int, int], str]:
    """What the SAE and its labels both meant by a number at that time. While one is being replaced, they differ."""

    current = store.current(f"saes/{name}")
    names = [name, *(key.removeprefix("saes/") for key in (SaeHistory.of(current).formerly if current else ()))]

    @cache
    def ids_at(time_ns: int) -> list[list[str]]:
        found = []
        for stage in ("saes", "labels"):
            versions = (version for each in names for version in store.readable_versions(f"{stage}/{each}"))
            earlier = (version for version in versions if published_ns(version) <= time_ns)
            version = next(earlier, None)
            if version:
                if stage == "saes":
                    table = read_latents(version)
                else:
                    table = tables.read(version.checked(schemas.LABELS))
                found.append(table["id"].to_pylist())
        return found

    def id_at(number: int, time_ns: int) -> str:
        if not ids_at(time_ns) and _has_its_first_training(store, name):
            return UNTRAINED
        meant = {ids[number] if number < len(ids) else UNKNOWN for ids in ids_at(time_ns)}
        return meant.pop() if len(meant) == 1 else UNKNOWN

    return id_at


def _has_its_first_training(store: Store, name: str) -> bool:
    """Whether the oldest stored version is the first that there was."""
    versions = list(store.readable_versions(f"saes/{name}"))
    return not versions or len(read_lineage(versions[-1])["versions"]) == 1


def labelled_latents(project: Project, name: str, version: Artifact) -> list[int]:
    """Those of an SAE's version that people have named, also in the file of a name that it had before."""
    store = Store(project.store_path)
    ids = set()
    for key in dict.fromkeys([f"saes/{name}", version.manifest.key, *SaeHistory.of(version).formerly]):
        own = key.removeprefix("saes/")
        file = project.root / f"{own}{SUFFIX}"
        is_just_renamed = own == name and store.current(key) is None
        pin_entries(file, id_finder(store, version.manifest.key.removeprefix("saes/") if is_just_renamed else own))
        ids |= {entry.id for entry in read_entries(file)}
    numbers = {number for number, each in enumerate(read_latents(version)["id"].to_pylist()) if each in ids}
    # A label that found its feature again by its direction has another id in the file.
    for labels in store.readable_versions(version.manifest.key.replace("saes/", "labels/", 1)):
        if LabelDetails.of(labels).of_version.weights == read_lineage(version)["versions"][-1]["weights"]:
            placed = (durable.read_json(labels.folder / schemas.PEOPLE) or {}).get("entries", [])
            numbers |= {each["feature"] for each in placed if each["key"].partition("@")[2] in ids}
            break
    return sorted(numbers - {None})


def place(
    entries: list[Entry], ids: list[str], directions: np.ndarray, anchors: Mapping[str, np.ndarray]
) -> tuple[list[dict[str, Any]], dict[str, np.ndarray]]:
    """Each entry with its `feature`, or else the `reason` that it has none; and the anchors to keep.

    An anchor is the feature's direction when the entry was first placed, which shows small changes that add up.
    """
    numbers = {each: number for number, each in enumerate(ids)}
    placed = list[dict[str, Any]]()
    kept = dict[str, np.ndarray]()
    for entry in entries:
        feature = numbers.get(entry.id or "")
        key = fingerprint(entry.id, entry.label, entry.note)
        reason = None
        anchor = anchors.get(key, None if feature is None else directions[feature])
        cosines = directions @ anchor if anchor is not None and len(anchor) == directions.shape[1] else None
        if feature is None and cosines is not None and cosines.max() >= _FOUND_AGAIN:
            feature = int(cosines.argmax())  # a version in between lacked it
        if entry.id in (UNKNOWN, UNTRAINED) and entry.number >= len(ids):
            reason = (
                f"There is no feature {entry.number}: the SAE has the numbers 0 to {len(ids) - 1}. "
                f"Correct the number, and remove `@{entry.id}`."
            )
        elif entry.id == UNTRAINED:
            reason = (
                f"It was saved before the SAE was first trained, when {entry.number} meant no feature yet. "
                f"Remove `@{UNTRAINED}` to mean today's."
            )
        elif entry.id == UNKNOWN:
            reason = f"It is unclear which version {entry.number} was meant for. Remove `@{UNKNOWN}` to mean today's."
        elif feature is None:
            reason = "Its feature is gone."
            if cosines is not None and cosines.max() >= SAME_FEATURE:
                reason += f" The nearest is number {cosines.argmax()}, at a cosine of {cosines.max():.2f}."
        elif cosines is not None and cosines[feature] < SAME_FEATURE:
            reason = (
                f"Its feature, now number {feature}, has drifted to a cosine of {cosines[feature]:.2f}. "
                "If the label still fits, confirm that by editing it or its note."
            )
        kept |= {} if anchor is None else {key: anchor}
        placed.append({"key": entry.key, "label": entry.label, "note": entry.note})
        placed[-1] |= {"feature": None if reason else feature, "reason": reason}
    last = {each["feature"]: each for each in placed}
    for each in (each for each in placed if each["feature"] is not None and each is not last[each["feature"]]):
        reason = f"The later entry {last[each['feature']]['key']} is of the same feature. Merge the two."
        each |= {"feature": None, "reason": reason}
    return placed, kept
