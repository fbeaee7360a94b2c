"""Asset checks. They judge a manifest, so a changed threshold is judged again without building anything.

An asset has the same checks whatever its settings, since Dagster launches a run by definitions that may be older than
the project file. One that does not apply passes, and says so.
"""

import math
from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple

from sae_pipeline.engine.store.manifest import Manifest

Verdict = tuple[bool, str]
"""Whether it passed, and what was found."""


class Check(NamedTuple):
    name: str
    description: str
    judge: Callable[[Manifest], Verdict]
    level: Literal["warn", "error", "block"] = "error"
    """`block` also fails the run, and keeps the asset's children from being built."""
    fix: str = ""
    limit: str = ""
    """For a threshold that the project file sets: what it asks, in words."""


def blockage(checks: Iterable[Check], manifest: Manifest) -> str | None:
    """What the blocking checks that fail have found, and the fix."""
    verdicts = [(check, *check.judge(manifest)) for check in checks if check.level == "block"]
    failed = [(note, check.fix) for check, passed, note in verdicts if not passed]
    if not failed:
        return None
    return f"{'; '.join(note for note, _ in failed)}. {failed[0][1]}".strip()


def _not_empty(manifest: Manifest) -> Verdict:
    count = manifest.counts.get("train", manifest.details.get("files", len(manifest.files)))
    return count > 0, f"{count:,} {'in the training split' if manifest.counts else 'files'}"


def _finite(manifest: Manifest) -> Verdict:
    figures = manifest.details.get("metrics") or {"scale": manifest.details["scale"]}
    bad = [name for name, value in figures.items() if not math.isfinite(value)]
    return not bad, f"Not finite: {', '.join(bad)}" if bad else f"Finite: {', '.join(figures)}"


NOT_EMPTY = Check("not_empty", "The asset holds data.", _not_empty)
FINITE = Check("finite", "Its statistics and metrics are finite.", _finite)
