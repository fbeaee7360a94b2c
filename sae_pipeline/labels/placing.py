"""Finding the features that people's labels belong to."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import numpy as np

from sae_pipeline.features import schemas, tables
from sae_pipeline.features.lineage import read_latents
from sae_pipeline.features.matching import SAME_FEATURE
from sae_pipeline.labels.people import UNKNOWN, Entry
from sae_pipeline.store.digests import fingerprint
from sae_pipeline.store.store import Store, published_ns

_FOUND_AGAIN = 0.9


def id_finder(store: Store, name: str) -> Callable[[int, int], str | None]:
    """What the SAE and its labels both meant by a number at that time. While one is being replaced, they differ."""

    @cache
    def ids_at(time_ns: int) -> list[list[str]]:
        found = []
        for stage in ("saes", "labels"):
            earlier = (each for each in store.readable_versions(f"{stage}/{name}") if published_ns(each) <= time_ns)
            if version := next(earlier, None):
                table = read_latents(version) if stage == "saes" else tables.read(version.checked(schemas.LABELS))
                found.append(table["id"].to_pylist())
        return found

    def id_at(number: int, time_ns: int) -> str | None:
        meant = {ids[number] if number < len(ids) else None for ids in ids_at(time_ns)}
        return meant.pop() if len(meant) == 1 else None

    return id_at


def place(
    entries: list[Entry], ids: list[str], directions: np.ndarray, anchors: Mapping[str, np.ndarray]
) -> tuple[list[dict[str, Any]], dict[str, np.ndarray]]:
    """Each entry with its `feature`, or else the `reason` that it has none; and the anchors to keep.

    An anchor is the feature's direction when the entry was first placed, which shows small changes that add up.
    """
    numbers, placed, kept = (
        {each: number for number, each in enumerate(ids)},
        list[dict[str, Any]](),
        dict[str, np.ndarray](),
    )
    for entry in entries:
        feature, key, reason = numbers.get(entry.id or ""), fingerprint(entry.id, entry.label, entry.note), None
        anchor = anchors.get(key, None if feature is None else directions[feature])
        cosines = directions @ anchor if anchor is not None and len(anchor) == directions.shape[1] else None
        if feature is None and cosines is not None and cosines.max() >= _FOUND_AGAIN:
            feature = int(cosines.argmax())  # a version in between lacked it
        if entry.id == UNKNOWN:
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
