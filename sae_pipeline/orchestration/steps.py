"""Bringing one asset up to date. Stages are imported only once there is work, since torch takes seconds to load."""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from sae_pipeline.config.activations import ArraySet, HarvestedSet
from sae_pipeline.config.project import Project
from sae_pipeline.config.sources import raw_source
from sae_pipeline.errors import PipelineError, StoreError
from sae_pipeline.planning.freshness import manifest_for, wanted_manifest, why_stale
from sae_pipeline.planning.graph import Node
from sae_pipeline.planning.identities import Identities
from sae_pipeline.planning.scan import Scanner
from sae_pipeline.runtime import Runtime
from sae_pipeline.store.artifact import Artifact, allow_open_files
from sae_pipeline.store.draft import Draft
from sae_pipeline.store.manifest import Manifest
from sae_pipeline.store.store import Store
from sae_pipeline.torch_state import torch_defaults

_DISK_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EACCES, errno.EROFS)


@dataclass
class Outcome:
    artifact: Artifact
    reason: str | None
    """Why it was built, or None if it was up to date."""


def materialize(project: Project, graph: dict[str, Node], key: str, runtime: Runtime) -> Outcome:
    store = Store(project.store_path)
    try:
        store.mark(project.root)
        return _materialize(project, store, graph, graph[key], runtime)
    except PipelineError:
        raise
    except Exception as error:
        if not (fault := _disk_fault(error)):
            raise
        raise StoreError(
            f"{key}: {fault}: {getattr(error, 'filename', None) or store.root}. Free some space (`sae-pipeline gc`) "
            "or fix the access, then run again. The last good version and all finished work are kept."
        ) from error


def _disk_fault(error: Exception) -> str | None:
    """By the text, since safetensors raises an error of its own and NumPy drops the error number."""
    if isinstance(error, OSError) and re.search(r"\d+ requested and \d+ written", str(error)):
        return "A write was cut short"
    return next((text for text in map(os.strerror, _DISK_FAULTS) if text in str(error)), None)


def _materialize(project: Project, store: Store, graph: dict[str, Node], node: Node, runtime: Runtime) -> Outcome:
    config = project.activations.get(node.name)
    if node.stage == "memmaps" and isinstance(config, HarvestedSet) and not config.keep_shards:
        return _memmap_without_shards(project, store, graph, node, runtime)
    with store.lock(node.key, runtime.log):
        allow_open_files(2 * len(node.parents))
        parents = {parent: store.require(parent) for parent in node.parents}
        for parent, artifact in parents.items():
            if artifact.manifest.config != graph[parent].settings:
                runtime.log.warning(f"{parent} was built with other settings than the project's. Materialize '*'.")
        identities = Identities(project, store, runtime.log, runtime.force and node.stage == "files")
        wanted, current = wanted_manifest(node, parents, identities), store.current(node.key)
        reason = "forced" if runtime.force else why_stale(project, store, wanted, current)
        if current and reason is None:
            return Outcome(current, None)
        runtime.log.info(f"Building {node.key}: {reason}")
        if current:
            current.close()
        with Draft(store, wanted, force=runtime.force) as draft, torch_defaults():
            _build(draft, project, node, parents, identities, _confirming(runtime, identities))
            return Outcome(draft.publish(versions_to_keep(project, node.key)), reason)


def _confirming(runtime: Runtime, identities: Identities) -> Runtime:
    """The wait for a device can take hours, and only then are the model and the user's code loaded."""

    @contextmanager
    def lease(count: int) -> Iterator[list[str]]:
        with runtime.lease(count) as devices:
            identities.confirm()
            yield devices

    return replace(runtime, lease=lease)


def _memmap_without_shards(
    project: Project, store: Store, graph: dict[str, Node], node: Node, runtime: Runtime
) -> Outcome:
    """The harvest writes these memmaps itself, so making one is making sure of the harvest."""
    unforced = Runtime(runtime.log, runtime.workers, lease=runtime.lease)
    harvested = _materialize(project, store, graph, graph[node.parents[0]], unforced)
    return Outcome(store.require(node.key), harvested.reason)


def versions_to_keep(project: Project, key: str) -> int:
    stage, name = key.split("/")[:2]
    if stage == "saes" and name in project.saes:
        return project.saes[name].keep_checkpoints
    config = project.activations.get(name)
    return int(stage != "shards" or not isinstance(config, HarvestedSet) or config.keep_shards)


def _build(
    draft: Draft, project: Project, node: Node, parents: dict[str, Artifact], identities: Identities, runtime: Runtime
) -> None:
    parent = next(iter(parents.values()), None)
    if parent is None:
        from sae_pipeline.planning.files import build_files

        scanner = Scanner(draft.store, node.key, raw_source(project, node.name))
        build_files(draft, scanner, identities.scans[node.key])
    elif node.stage == "datasets":
        from sae_pipeline.datasets.build import build_dataset

        build_dataset(draft, project, node.name, parent, runtime)
    elif node.stage in ("shards", "memmaps"):
        _build_activations(draft, project, node, parent, runtime)
    else:
        from sae_pipeline.orchestration.results import build_result

        build_result(draft, project, node, parents, identities, runtime)


def _build_activations(draft: Draft, project: Project, node: Node, parent: Artifact, runtime: Runtime) -> None:
    config = project.activations[node.name]
    if isinstance(config, ArraySet):
        from sae_pipeline.activations.imported_arrays import import_array

        import_array(draft, project, parent, runtime)
    elif node.stage == "memmaps":
        from sae_pipeline.activations.memmaps import build_memmap

        build_memmap(draft, project, parent, runtime)
    elif isinstance(config, HarvestedSet):
        from sae_pipeline.activations.harvest import harvest

        def memmap_manifest(site: str, part: str) -> Manifest:
            return manifest_for(Node(f"memmaps/{node.name}/{site}", (node.key,), {}), {node.key: part})

        harvest(draft, project, parent, runtime, memmap_manifest)
    else:
        from sae_pipeline.activations.imported_shards import import_shards

        import_shards(draft, project, parent, runtime)
