"""`verify` and `gc`."""

import stat
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from sae_pipeline.engine.pipeline.graph import Pipeline
from sae_pipeline.engine.pipeline.ownership import OtherProjects, occupied_paths
from sae_pipeline.engine.pipeline.plan import LOST_LINK, Plan, make_plan
from sae_pipeline.engine.pipeline.pruning import left_alone
from sae_pipeline.engine.progress import Progress
from sae_pipeline.engine.runtime import Runtime
from sae_pipeline.engine.store import retention
from sae_pipeline.engine.store.artifact import Artifact
from sae_pipeline.engine.store.digests import digest_file
from sae_pipeline.engine.store.manifest import MANIFEST
from sae_pipeline.engine.store.removal import Removal, remove_version, remove_work
from sae_pipeline.engine.store.store import Store
from sae_pipeline.errors import StoreError


def stored_keys(pipeline: Pipeline) -> list[str]:
    """Every key that has a version or unfinished work."""
    return sorted(key for stage in pipeline.stages.values() for key in pipeline.store.keys(stage.name, stage.key_parts))


def disk_use(pipeline: Pipeline) -> dict[str, int]:
    """Bytes by stage, of versions and unfinished work. A file that several versions share counts once."""
    store = pipeline.store
    seen = set()
    sizes = dict.fromkeys(pipeline.stages, 0)
    for stage in sizes:
        for folder in (store.versions(stage), store.work(stage), store.set_aside(stage)):
            for path in folder.rglob("*"):
                with suppress(FileNotFoundError):  # a build is running
                    status = path.lstat()
                    if stat.S_ISREG(status.st_mode) and status.st_ino not in seen:
                        seen.add(status.st_ino)
                        sizes[stage] += status.st_size
    return sizes


def verify(pipeline: Pipeline, runtime: Runtime) -> Iterator[str]:
    """Yields each fault, and notes it in the store, so that the next build repairs just that."""
    store = pipeline.store
    graph = pipeline.graph
    occupied = occupied_paths(pipeline)
    for key in sorted({*stored_keys(pipeline), *graph}):
        if key in occupied:
            yield occupied[key]
            continue
        if key not in graph and not store.all_versions(key):
            continue
        version = store.current_version(key)
        if version and key in graph and not store.is_linked(key):
            yield f"{key}: the link to its current version is missing"
        if version is None and not store.is_own_link(key):
            continue
        try:
            artifact = Artifact(version or store.path(key))
        except StoreError:
            yield f"{key}: {MANIFEST} is missing, damaged or from a later release"
            continue
        progress = Progress(runtime.log, f"Verifying {key}", artifact.manifest.size, "bytes")
        faults = {}
        for name, record in artifact.manifest.files.items():
            fault = artifact.fault(name, deep=True)
            if fault:
                faults[name] = fault
            progress.advance(record["size"])
        store.note_damage(artifact, list(faults))
        orphan = "" if key in graph else " (no longer in the project, so `gc` is the only cure)"
        yield from (f"{key}: {name} {fault}{orphan}" for name, fault in faults.items())
        external = artifact.manifest.external
        if external and key in graph:
            path = pipeline.project.path(external["path"])
            if not path.is_file() or digest_file(path) != external["digest"]:
                yield f"{key}: the imported {path} is missing or has changed"


@dataclass
class Garbage:
    paths: list[Path] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    _links: Counter[tuple[int, int]] = field(default_factory=Counter)
    _counts: dict[tuple[int, int], int] = field(default_factory=dict)

    def add(self, folder: Path, removal: Removal | None) -> None:
        if removal is None:
            self.notes.append(f"Left {folder} alone, which a reader has open.")
            return
        if removal.left:
            self.notes.append(left_alone(folder, removal.left))
        if removal.removed:
            self.paths.append(folder)
        for status in removal.removed:
            self._links[status.st_ino, status.st_size] += 1
            self._counts.setdefault((status.st_ino, status.st_size), status.st_nlink)

    @property
    def size(self) -> int:
        """A file that a kept version also links to frees nothing."""
        return sum(file[1] for file, links in self._links.items() if links >= self._counts[file])


def collect_garbage(pipeline: Pipeline, *, dry_run: bool = False, checkpoints: bool = False) -> Garbage:
    """`checkpoints` also removes irreplaceable assets that have left the project."""
    store = pipeline.store
    plan = make_plan(pipeline)
    garbage = Garbage()
    if store.read_only and not dry_run:
        raise StoreError(f"{store.root} is read-only, so nothing can be removed. Make it writable, or use --dry-run.")
    others = OtherProjects.of(pipeline, with_unbuilt=True)
    occupied = occupied_paths(pipeline)
    for key in stored_keys(pipeline):
        listed = key in pipeline.graph
        if not listed and (file := others.user_of(key)):
            garbage.notes.append(f"Left {key} alone, which {file} may use.")
            continue
        if pipeline.stages[key.partition("/")[0]].irreplaceable and not listed and not checkpoints:
            garbage.notes.append(f"Kept {key}, which is no longer in the project. --checkpoints removes it.")
            continue
        with store.try_lock(key) as locked:
            if not locked:
                garbage.notes.append(f"Left {key} alone, which is being built.")
                continue
            if listed and not dry_run and key not in occupied and store.restore_link(key):
                garbage.notes.append(f"Restored the link {store.path(key)}.")
            garbage.notes += [f"Kept {path}, which `keep` protects." for path in retention.kept_versions(store, key)]
            removers: dict[Path, Callable[..., Removal | None]] = dict.fromkeys(
                _unwanted_versions(plan, others, key, checkpoints), remove_version
            )
            removers |= {folder: remove_work for folder in _unwanted_work(plan, key) if folder.exists()}
            for folder, remove in removers.items():
                if any(each.imports_from(folder) for each in (pipeline, *others.pipelines)):
                    garbage.notes.append(f"Kept {folder}, which the project imports.")
                else:
                    garbage.add(folder, remove(folder, dry_run=dry_run))
            if not dry_run and not listed and not (store.path(key) / MANIFEST).exists():
                _forget(store, key)
    return garbage


def _unwanted_versions(plan: Plan, others: OtherProjects, key: str, checkpoints: bool) -> list[Path]:
    store = plan.pipeline.store
    stage = plan.pipeline.stages[key.partition("/")[0]]
    node = plan.pipeline.graph.get(key)
    if node:
        spared = stage.spared_versions(store, key, others.earlier_versions(node) if stage.irreplaceable else 0)
        return retention.expired_versions(store, key, spared)
    staying = {path.resolve() for path in ([] if checkpoints else stage.spared_versions(store, key, 0))}
    return [path for path in store.all_versions(key) if not retention.is_kept(path) and path.resolve() not in staying]


def _unwanted_work(plan: Plan, key: str) -> list[Path]:
    store = plan.pipeline.store
    is_stale = key in plan.errors or plan.reasons.get(key, LOST_LINK) != LOST_LINK
    is_forced = key in plan.pipeline.graph and store.forced_note(key).exists()
    if is_stale or is_forced:
        return [store.set_aside(key)]
    return [store.work(key), store.set_aside(key)]


def _forget(store: Store, key: str) -> None:
    """Removes the link and the empty folder of an asset whose current version is gone."""
    if store.is_own_link(key):
        store.path(key).unlink()
    with suppress(OSError):  # a version is protected, or a reader still has it open
        store.versions(key).rmdir()
