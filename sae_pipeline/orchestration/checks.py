"""Asset checks. They report on a manifest: whatever must stop a build has stopped it before publishing."""

import math
from collections.abc import Callable
from typing import NamedTuple

from sae_pipeline.config.project import Project
from sae_pipeline.config.saes import SaeConfig
from sae_pipeline.planning.graph import Node
from sae_pipeline.store.manifest import Manifest

L0_TOLERANCE = 0.1


class Check(NamedTuple):
    name: str
    description: str
    judge: Callable[[Manifest], tuple[bool, str]]
    level: str = "error"
    """`warn`, `error`, or `fail`, which also fails the run."""


def _not_empty(manifest: Manifest) -> tuple[bool, str]:
    count = manifest.counts.get("train", manifest.details.get("files", len(manifest.files)))
    return count > 0, f"{count:,} {'in the training split' if manifest.counts else 'files'}"


def _finite(manifest: Manifest) -> tuple[bool, str]:
    figures = manifest.details.get("metrics") or {"scale": manifest.details["scale"]}
    bad = [name for name, value in figures.items() if not math.isfinite(value)]
    return not bad, f"Not finite: {', '.join(bad)}" if bad else f"Finite: {', '.join(figures)}"


def _all_read(manifest: Manifest) -> tuple[bool, str]:
    names = "; ".join(f"{file['path']}: {file['reason']}" for file in manifest.skipped[:20])
    return not manifest.skipped, f"{len(manifest.skipped):,} skipped: {names}" if names else "No file was skipped"


def _beats_pca(manifest: Manifest) -> tuple[bool, str]:
    fvu, pca = (manifest.details["metrics"][key] for key in ("fvu", "pca_fvu"))
    advice = "" if fvu < pca else ". Train on more rows, or lower `k`"
    return fvu < pca, f"FVU {fvu:.4f}, against {pca:.4f} for PCA{advice}"


def _l0_near_k(manifest: Manifest) -> tuple[bool, str]:
    l0, k = manifest.details["metrics"]["l0"], manifest.config["k"]
    return abs(l0 - k) <= L0_TOLERANCE * k, f"Held-out L0 is {l0:.1f}, and k is {k}"


def _threshold(key: str, limit: float) -> Check:
    bound, _, metric = key.partition("_")

    def judge(manifest: Manifest) -> tuple[bool, str]:
        if (value := manifest.details["metrics"].get(metric)) is None:
            return False, f"{metric} was not measured (metrics.json says why). Remove `{key}`"
        return (
            value <= limit if bound == "max" else value >= limit,
            f"{metric} is {value:.4f}, and `{key}` is {limit:g}",
        )

    return Check(key, f"{metric} is at {'most' if bound == 'max' else 'least'} {limit:g}.", judge, "fail")


def _thresholds(config: SaeConfig) -> list[Check]:
    limits = config.model_dump(include={"max_fvu", "max_dead_fraction", "min_ce_recovered"}, exclude_none=True)
    return [_threshold(key, limit) for key, limit in limits.items()]


def checks_for(project: Project, node: Node) -> list[Check]:
    checks = [Check("not_empty", "The asset holds data.", _not_empty)]
    if node.stage in ("memmaps", "saes", "evals"):
        checks.append(Check("finite", "Its statistics and metrics are finite.", _finite))
    if node.stage == "datasets":
        checks.append(Check("all_files_read", "No file was skipped as unreadable.", _all_read, "warn"))
    if node.stage == "saes":
        checks.append(Check("beats_pca", "Held-out FVU is below PCA's at the same L0.", _beats_pca, "warn"))
        checks.append(Check("l0_near_k", "Held-out L0 is within 10% of k.", _l0_near_k, "warn"))
    return checks + (_thresholds(project.saes[node.name]) if node.stage == "evals" else [])
