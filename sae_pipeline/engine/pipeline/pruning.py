"""Removing an asset's old versions once a new one is published."""

from logging import Logger
from pathlib import Path

from sae_pipeline.engine.pipeline.graph import Pipeline
from sae_pipeline.engine.pipeline.ownership import OtherProjects
from sae_pipeline.engine.pipeline.stage import Node
from sae_pipeline.engine.store import retention


def drop_earlier_versions(pipeline: Pipeline, node: Node, log: Logger) -> None:
    store = pipeline.store
    key = node.key
    earlier = store.earlier_versions(key)
    if not earlier:
        return
    others = OtherProjects.of(pipeline, with_unbuilt=node.stage.irreplaceable)
    count = others.earlier_versions(node)
    projects = [pipeline, *others.pipelines]
    spared = node.stage.spared_versions(store, key, count)
    spared += [version for version in earlier if any(each.imports_from(version) for each in projects)]
    before = _results(pipeline, node)
    removals = retention.prune(store, key, spared)
    remaining = set(_results(pipeline, node).values())
    for version, removal in removals.items():
        if version.name in before and before[version.name] not in remaining:
            log.warning(
                f"Dropped {version.name}, an earlier version of {key}: the newest {count} "
                f"stay. `sae-pipeline keep {key}` protects a version for good."
            )
        if removal.left:
            log.warning(left_alone(version, removal.left))


def _results(pipeline: Pipeline, node: Node) -> dict[str, str]:
    """What each version holds, for an asset that cannot be made again."""
    versions = pipeline.store.readable_versions(node.key) if node.stage.irreplaceable else ()
    return {version.folder.name: node.stage.result_of(version.manifest) for version in versions}


def left_alone(folder: Path, files: list[Path]) -> str:
    more = f" and {len(files) - 1:,} more" if files[1:] else ""
    return f"Left {files[0].relative_to(folder)}{more} in {folder}: the store deletes only what it has a record of."
