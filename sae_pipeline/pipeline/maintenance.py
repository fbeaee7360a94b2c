"""`verify` and `gc`."""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from sae_pipeline.errors import StoreError
from sae_pipeline.pipeline.graph import Pipeline
from sae_pipeline.pipeline.plan import LOST_LINK, Plan, make_plan
from sae_pipeline.runtime import Progress, Runtime
from sae_pipeline.store import durable, retention
from sae_pipeline.store.artifact import Artifact, remove_unless_open
from sae_pipeline.store.digests import digest_file
from sae_pipeline.store.manifest import MANIFEST


def stored_keys(pipeline: Pipeline) -> list[str]:
    """Every key that has a version or unfinished work. Only the store's own hidden folders are searched."""
    store, keys = pipeline.store, set()
    for base in (store.versions(""), store.work(""), store.set_aside("")):
        for stage in pipeline.stages.values():
            keys |= {path.relative_to(base).as_posix() for path in base.glob(stage.name + "/*" * (stage.key_parts - 1))}
    return sorted(keys)


def verify(pipeline: Pipeline, runtime: Runtime) -> Iterator[str]:
    """Yields each fault, and notes it in the store, so that the next build repairs just that."""
    store, graph = pipeline.store, pipeline.graph
    for key in sorted({*stored_keys(pipeline), *graph}):
        version = store.current_version(key)
        if version and key in graph and not store.is_linked(key):
            yield f"{key}: the link to its current version is missing"
        if version is None and not os.path.lexists(store.path(key)):
            continue
        try:
            artifact = Artifact(version or store.path(key))
        except StoreError:
            yield f"{key}: {MANIFEST} is missing, damaged or from a later release"
            continue
        progress, faults = Progress(runtime.log, f"Verifying {key}", artifact.manifest.size, "bytes"), {}
        for name, record in artifact.manifest.files.items():
            if fault := artifact.fault(name, deep=True):
                faults[name] = fault
            progress.advance(record["size"])
        store.note_damage(artifact, list(faults))
        orphan = "" if key in graph else " (no longer in the project, so `gc` is the only cure)"
        yield from (f"{key}: {name} {fault}{orphan}" for name, fault in faults.items())
        if (external := artifact.manifest.external) and key in graph:
            path = pipeline.project.path(external["path"])
            if not path.is_file() or digest_file(path) != external["digest"]:
                yield f"{key}: the imported {path} is missing or has changed"


@dataclass
class Garbage:
    paths: list[Path] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    _links: Counter[tuple[int, int]] = field(default_factory=Counter)
    _counts: dict[tuple[int, int], int] = field(default_factory=dict)

    def remove(self, folder: Path, *, dry_run: bool) -> None:
        files = [each.lstat() for each in folder.rglob("*") if each.is_file()]
        if not remove_unless_open(folder, dry_run=dry_run):
            self.notes.append(f"Left {folder} alone, which a reader has open.")
            return
        self.paths.append(folder)
        for status in files:
            self._links[status.st_ino, status.st_size] += 1
            self._counts.setdefault((status.st_ino, status.st_size), status.st_nlink)

    @property
    def size(self) -> int:
        """A file that a kept version also links to frees nothing."""
        return sum(file[1] for file, links in self._links.items() if links >= self._counts[file])


def collect_garbage(pipeline: Pipeline, *, dry_run: bool = False, checkpoints: bool = False) -> Garbage:
    """`checkpoints` also removes irreplaceable assets that have left the project."""
    store, plan, garbage = pipeline.store, make_plan(pipeline), Garbage()
    if store.read_only and not dry_run:
        raise StoreError(f"{store.root} is read-only, so nothing can be removed. Make it writable, or use --dry-run.")
    inputs = [path.resolve() for node in pipeline.graph.values() for path in node.raw_paths()]
    for key in stored_keys(pipeline):
        listed = key in pipeline.graph
        if pipeline.stages[key.partition("/")[0]].irreplaceable and not listed and not checkpoints:
            garbage.notes.append(f"Kept {key}, which is no longer in the project. --checkpoints removes it.")
            continue
        with store.try_lock(key) as locked:
            if not locked:
                garbage.notes.append(f"Left {key} alone, which is being built.")
                continue
            if listed and not dry_run and store.restore_link(key):
                garbage.notes.append(f"Restored the link {store.path(key)}.")
            garbage.notes += [f"Kept {path}, which `keep` protects." for path in retention.kept_versions(store, key)]
            for path in filter(Path.exists, _unreferenced(plan, key)):
                if any(each.is_relative_to(path.resolve()) for each in inputs):
                    garbage.notes.append(f"Kept {path}, which the project imports.")
                else:
                    garbage.remove(path, dry_run=dry_run)
            if not dry_run and not listed and not store.path(key).exists():
                durable.remove(store.path(key))
                with suppress(OSError):  # a version is protected, or a reader still has it open
                    store.versions(key).rmdir()
    return garbage


def _unreferenced(plan: Plan, key: str) -> list[Path]:
    store, node = plan.pipeline.store, plan.pipeline.graph.get(key)
    if node is None:
        versions = [path for path in store.all_versions(key) if not retention.is_kept(path)]
        return [*versions, store.work(key), store.set_aside(key)]
    versions = retention.expired_versions(store, key, node.earlier_versions if node.stage.irreplaceable else 0)
    will_resume = key in plan.errors or plan.reasons.get(key, LOST_LINK) != LOST_LINK
    return [*versions, *([] if will_resume else [store.work(key)]), store.set_aside(key)]
