"""Which findings are new, stronger, weaker or gone since the data last changed."""

from typing import Any, NamedTuple

import numpy as np

from sae_pipeline.analysis.studies.choosing import have_same_words
from sae_pipeline.analysis.studies.findings import Finding
from sae_pipeline.engine.store import durable
from sae_pipeline.engine.store.draft import Draft
from sae_pipeline.engine.store.manifest import check_format

FORMAT = 1
HISTORY = "history.json"
_SAME_DIRECTION = 0.7

Record = dict[str, Any]


class Changes(NamedTuple):
    documents_before: int
    gone: list[Record]


def note_changes(
    draft: Draft, findings: list[Finding], documents: int, ids: list[str], directions: np.ndarray
) -> Changes | None:
    """Fills in the `change` of these confirmed findings, and stores them. None if there is nothing to compare with."""
    now = [_record(each, ids, directions) for each in findings]
    data = {key: value for key, value in draft.manifest.inputs.items() if key.startswith("datasets/")}
    before = _before(draft, data)
    history = {"format": FORMAT, "data": data, "now": {"documents": documents, "findings": now}, "before": before}
    durable.write_json(draft.folder / HISTORY, history)
    if before is None:
        return None
    for finding, record in zip(findings, now, strict=True):
        earlier = max(before["findings"], key=lambda each: _likeness(each, record), default=None)
        finding.change = _change(earlier, record) if earlier and _likeness(earlier, record) else "new"
    gone = [each for each in before["findings"] if not any(_likeness(each, record) for record in now)]
    return Changes(before["documents"], gone)


def _before(draft: Draft, data: dict[str, str]) -> Record | None:
    """A build on the same data, as after a label was edited, keeps comparing with the data before."""
    previous = draft.reusable(HISTORY)
    if previous is None or any(
        previous.manifest.config.get(key) != draft.manifest.config.get(key) for key in ("by", "between")
    ):
        return None
    history = durable.read_json(previous.folder / HISTORY)
    check_format(history["format"], FORMAT, previous.folder / HISTORY)
    earlier: Record | None = history["before"] if history["data"] == data else history["now"]
    return earlier


def _record(finding: Finding, ids: list[str], directions: np.ndarray) -> Record:
    features = finding.pattern.features
    return {
        "ids": [ids[each] for each in features],
        "direction": directions[features[0]].astype(float).round(4).tolist(),
        "label": finding.label,
        "name": finding.name,
        "group": finding.group,
        "effect": abs(finding.effect.effect),
        "margin": (finding.effect.high - finding.effect.low) / 2,
    }


def _likeness(one: Record, other: Record) -> float:
    """Zero unless they are the same finding. An SAE that was trained anew has it under another number."""
    if one["group"] != other["group"]:
        return 0.0
    is_of_one_width = len(one["direction"]) == len(other["direction"])
    cosine = float(np.dot(one["direction"], other["direction"])) if is_of_one_width else 0.0
    share_a_feature = not set(one["ids"]).isdisjoint(other["ids"])
    is_same = share_a_feature or cosine >= _SAME_DIRECTION or have_same_words(one["name"], other["name"])
    return 2 + cosine if is_same else 0.0


def _change(earlier: Record, now: Record) -> str:
    """An effect has changed if it has left its earlier interval."""
    growth = now["effect"] - earlier["effect"]
    if abs(growth) <= earlier["margin"]:
        return "same"
    return "stronger" if growth > 0 else "weaker"
