"""`verify` and `gc`."""

import os
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path

from filelock import Timeout

from sae_pipeline.config.project import Project, resolve_path
from sae_pipeline.config.sources import raw_source
from sae_pipeline.errors import StoreError
from sae_pipeline.planning.graph import STAGE_VERSIONS, Node, build_graph
from sae_pipeline.planning.plan import make_plan
from sae_pipeline.runtime import Progress, Runtime
from sae_pipeline.store import durable
from sae_pipeline.store.artifact import Artifact, remove_unless_open
from sae_pipeline.store.digests import digest_file
from sae_pipeline.store.manifest import MANIFEST
from sae_pipeline.store.store import Store


def stored_keys(store: Store) -> list[str]:
    """Every key that has a version or unfinished work. Only the store's own hidden folders are searched."""
    keys = set()
    for base in (store.versions(""), store.work("")):
        for stage in STAGE_VERSIONS:
            keys |= {path.relative_to(base).as_posix() for path in base.glob(f"{stage}/*{'/*' * (stage == 'memmaps')}")}
    return sorted(keys)


def verify(project: Project, runtime: Runtime) -> Iterator[str]:
    """Yields each fault, and notes it in the store, so that the next build repairs just that."""
    store, graph = Store(project.store_path), build_graph(project)
    for key in sorted({*stored_keys(store), *graph}):
        if not os.path.lexists(store.path(key)):
            if key in graph and store.earlier_versions(key):
                yield f"{key}: the link to its current version is missing"
            continue
        try:
            artifact = Artifact(store.path(key))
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
            path = resolve_path(project.root, external["path"])
            if not path.is_file() or digest_file(path) != external["digest"]:
                yield f"{key}: the imported {path} is missing or has changed"


@dataclass
class Garbage:
    paths: list[Path] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    _links: Counter[tuple[int, int]] = field(default_factory=Counter)
    _counts: dict[tuple[int, int], int] = field(default_factory=dict)

    def count(self, files: list[os.stat_result]) -> None:
        for status in files:
            self._links[status.st_ino, status.st_size] += 1
            self._counts.setdefault((status.st_ino, status.st_size), status.st_nlink)

    @property
    def size(self) -> int:
        """A file that a kept version also links to frees nothing."""
        return sum(file[1] for file, links in self._links.items() if links >= self._counts[file])


def collect_garbage(project: Project, keep: Callable[[str], int], *, dry_run: bool, checkpoints: bool) -> Garbage:
    store, plan, garbage = Store(project.store_path), make_plan(project), Garbage()
    inputs = _input_paths(project, plan.graph)
    for key in stored_keys(store):
        listed, is_sae = key in plan.graph, key.startswith("saes/")
        if is_sae and not listed and not checkpoints:
            garbage.notes.append(f"Kept {key}, which is no longer in the project. --checkpoints removes it.")
            continue
        with ExitStack() as stack:
            try:
                stack.enter_context(store.file_lock(key).acquire(timeout=0))
            except Timeout:
                garbage.notes.append(f"Left {key} alone, which is being built.")
                continue
            doomed = store.expired_versions(key, keep(key) if is_sae and listed else 0)
            if not listed and store.path(key).is_symlink():
                doomed.append(store.versions(key) / store.path(key).resolve().name)
            if not listed or not (key in plan.reasons or key in plan.errors):
                doomed.append(store.work(key))
            for path in filter(Path.exists, doomed):
                if any(each.is_relative_to(path.resolve()) for each in inputs):
                    garbage.notes.append(f"Kept {path}, which the project imports.")
                    continue
                files = [each.lstat() for each in path.rglob("*") if each.is_file()]
                if remove_unless_open(path, dry_run=dry_run):
                    garbage.paths.append(path)
                    garbage.count(files)
                else:
                    garbage.notes.append(f"Left {path} alone, which a reader has open.")
            if not dry_run and not listed and not store.path(key).exists():
                durable.remove(store.path(key))
                with suppress(OSError):  # a reader still has a version open
                    store.versions(key).rmdir()
    return garbage


def _input_paths(project: Project, graph: dict[str, Node]) -> list[Path]:
    """A project may import what an earlier one built in the same store."""
    sources = (raw_source(project, node.name) for node in graph.values() if node.stage == "files")
    return [root.resolve() for source in sources for root in source.roots.values()]
