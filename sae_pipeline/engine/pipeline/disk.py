"""Whether a planned build fits on the disk."""

import shutil
from collections.abc import Container
from contextlib import suppress
from pathlib import Path

from sae_pipeline.engine.pipeline.graph import Pipeline
from sae_pipeline.engine.pipeline.plan import LOST_LINK, Plan, make_plan
from sae_pipeline.engine.pipeline.stage import Estimate
from sae_pipeline.engine.progress import format_bytes
from sae_pipeline.errors import StoreError


def free_disk(plan: Plan) -> int:
    root = plan.pipeline.store.root
    return shutil.disk_usage(next(folder for folder in (root, *root.parents) if folder.exists())).free


def needing_room(plan: Plan, selected: Container[str]) -> list[str]:
    """The selected assets that are written whole. The others reuse an unknown share of their last version."""
    graph = plan.pipeline.graph
    store = plan.pipeline.store
    return [
        key
        for key, reason in plan.reasons.items()
        if key in selected and reason != LOST_LINK and (graph[key].stage.irreplaceable or store.current(key) is None)
    ]


def check_disk(plan: Plan, estimates: dict[str, Estimate], selected: Container[str]) -> None:
    store = plan.pipeline.store
    sizes = {key: max((estimates[key].size or 0) - _size(store.work(key)), 0) for key in needing_room(plan, selected)}
    needed = sum(sizes.values())
    free = free_disk(plan)
    if needed > free:
        largest = plan.pipeline.graph[max(sizes, key=sizes.__getitem__)]
        raise StoreError(
            f"The build needs about {format_bytes(needed)}, and the disk has {format_bytes(free)} free. "
            f"{largest.where} takes the most: {largest.less_disk}."
        )


def _size(work: Path) -> int:
    """Of what an interrupted build has finished. Its draft is only links to that."""
    size = 0
    for path in work.rglob("*"):
        with suppress(FileNotFoundError):  # a build is running
            size += path.stat().st_size if path.is_file() and not path.is_relative_to(work / "draft") else 0
    return size


def check_room(pipeline: Pipeline, selected: Container[str], device: str) -> None:
    """Before a build. Any other error that the plan finds is left to its step, so that the steps before it run."""
    plan = make_plan(pipeline)
    if needing_room(plan, selected):  # estimating imports torch
        check_disk(plan, plan.estimates(device), selected)
