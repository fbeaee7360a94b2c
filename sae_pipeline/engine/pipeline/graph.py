"""The project's assets and how they depend on each other."""

from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path

from sae_pipeline.config.loading import load_project
from sae_pipeline.config.project import Project
from sae_pipeline.engine.pipeline.stage import Node, Stage
from sae_pipeline.engine.store.artifact import Artifact
from sae_pipeline.engine.store.digests import fingerprint
from sae_pipeline.engine.store.store import Store

FaultFinder = Callable[[Artifact, Project], str | None]
"""Says what an earlier release did wrong in an artifact, if anything."""


class Pipeline:
    def __init__(self, project: Project, stages: Iterable[Stage], find_fault: FaultFinder) -> None:
        self._find_fault = find_fault
        self.project = project
        self.store = Store(project.store_path)
        self.stages = {stage.name: stage for stage in sorted(stages, key=lambda stage: stage.order)}
        self.graph = _parents_first({node.key: node for each in self.stages.values() for node in each.nodes(project)})
        """Every asset by key, parents before children."""
        self.has_own_paths = False
        """Set once every asset's path is known to hold nothing of a person's, so that only the first step looks."""

    def reloaded(self) -> "Pipeline":
        """For the project file as it is now."""
        return self.for_project(load_project(self.project.file))

    def for_project(self, project: Project) -> "Pipeline":
        """The same stages, on another project."""
        return Pipeline(project, self.stages.values(), self._find_fault)

    def known_fault(self, stored: Artifact) -> str | None:
        return self._find_fault(stored, self.project)

    @cached_property
    def steps(self) -> dict[str, list[Node]]:
        """The assets that are built together, by the key of the first."""
        steps: dict[str, list[Node]] = {}
        for node in self.graph.values():
            steps.setdefault(node.step, []).append(node)
        return steps

    @cached_property
    def code_versions(self) -> dict[str, str]:
        """They follow from the project file alone, which is how the UI shows an asset as stale before any run.

        Each covers its ancestors', since Dagster passes staleness on only once a parent has been built again.
        """
        versions: dict[str, str] = {}
        for key, node in self.graph.items():
            inherited = [versions[parent] for parent in node.fingerprinted]
            versions[key] = fingerprint(node.stage.version, node.settings, node.input_names, *inherited)[:12]
        return versions

    @cached_property
    def raw_paths(self) -> list[Path]:
        """The user's files and folders that the project reads, with links followed."""
        return list({path.resolve() for node in self.graph.values() for path in node.raw_paths()})

    def imports_from(self, folder: Path) -> bool:
        resolved = folder.resolve()
        return any(path.is_relative_to(resolved) for path in self.raw_paths)

    def ancestors(self, key: str) -> set[str]:
        found = set[str]()
        waiting = list(self.graph[key].parents)
        while waiting:
            parent = waiting.pop()
            if parent not in found:
                found.add(parent)
                waiting += self.graph[parent].parents
        return found

    def descendants(self, keys: Iterable[str]) -> set[str]:
        """The keys, and everything downstream of them."""
        found = set(keys)
        for node in self.graph.values():
            if not found.isdisjoint(node.parents):
                found.add(node.key)
        return found

    def connected(self, keys: Iterable[str]) -> list[str]:
        """The keys, and the assets between them, without which Dagster would not run them in order."""
        chosen = set(keys)
        below = self.descendants(chosen)
        for key in reversed(self.graph):
            if key in chosen:
                chosen |= below.intersection(self.graph[key].edges)
        return [key for key in self.graph if key in chosen]


def _parents_first(nodes: dict[str, Node]) -> dict[str, Node]:
    ordered: dict[str, Node] = {}

    def place(key: str) -> None:
        if key not in ordered:
            for parent in nodes[key].parents:
                place(parent)
            ordered[key] = nodes[key]

    for key in nodes:
        place(key)
    return ordered
