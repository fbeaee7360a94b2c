"""Making sure that a build or `gc` takes nothing that is a person's, or another project's."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from sae_pipeline.config.loading import load_project
from sae_pipeline.engine.pipeline.graph import Pipeline
from sae_pipeline.engine.pipeline.stage import Node
from sae_pipeline.errors import ConfigError, StoreError


def occupied_paths(pipeline: Pipeline) -> dict[str, str]:
    """By key, why an asset cannot be put in its place."""
    store = pipeline.store
    problems = {}
    raw_folders = [path for path in pipeline.raw_paths if path.is_dir()]
    inside_raw = {
        parent: next((raw for raw in raw_folders if parent.resolve().is_relative_to(raw)), None)
        for parent in {store.path(key).parent for key in pipeline.graph}
    }
    for key in pipeline.graph:
        try:
            store.check_replaceable(key)
        except StoreError as error:
            problems[key] = str(error)
        raw = inside_raw[store.path(key).parent]
        if raw:
            problems[key] = (
                f"{key} would be put into {raw}, which the project reads and never writes to. "
                "Move the data, or set `store` to another folder."
            )
    return problems


def check_paths(pipeline: Pipeline) -> None:
    """Of every asset, so that a run stops before its first step does any work."""
    if not pipeline.has_own_paths:
        for problem in occupied_paths(pipeline).values():
            raise StoreError(problem)
        pipeline.has_own_paths = True


@dataclass
class OtherProjects:
    """The other project files that use a store."""

    pipelines: list[Pipeline] = field(default_factory=list)
    unreadable: list[Path] = field(default_factory=list)
    """Those that built in it, and cannot be loaded now."""

    @classmethod
    def of(cls, pipeline: Pipeline, *, with_unbuilt: bool = False) -> "OtherProjects":
        """`with_unbuilt` adds the project files beside this one that name the store, and are not recorded in it."""
        own = pipeline.project.file
        recorded = pipeline.store.project_files()
        beside = sorted(own.parent.resolve().glob("*.y*ml")) if with_unbuilt else []
        others = cls()
        for file in dict.fromkeys([*recorded, *beside]):
            if file.resolve() == own.resolve():
                continue
            project = None
            with suppress(ConfigError):
                project = load_project(file)
            if project is None and file in recorded:
                others.unreadable.append(file)
            elif project and project.store_path.resolve() == pipeline.store.root.resolve():
                others.pipelines.append(pipeline.for_project(project))
        return others

    def earlier_versions(self, node: Node) -> int:
        """The most that this project, or another that has the asset, wants kept."""
        shared = [other.graph[node.key] for other in self.pipelines if node.key in other.graph]
        return max(each.earlier_versions for each in (node, *shared))

    def user_of(self, key: str) -> Path | None:
        """A project file that has the asset, or may have it."""
        files = [other.project.file for other in self.pipelines if key in other.graph]
        return next(iter(files + self.unreadable), None)


def _definition(pipeline: Pipeline, key: str) -> tuple[str, list[Path]]:
    """The same words name other files in another folder."""
    return pipeline.code_versions[key], [path.resolve() for path in pipeline.graph[key].raw_paths()]


def check_not_shared(pipeline: Pipeline) -> None:
    """Two projects may share the assets that they define alike. With any other they would undo each other's builds."""
    for other in OtherProjects.of(pipeline).pipelines:
        for key, node in pipeline.graph.items():
            if key in other.graph and _definition(other, key) != _definition(pipeline, key):
                raise ConfigError(
                    f"{pipeline.project.file}: {node.where}: {other.project.file} builds {key} in the same store with "
                    "other settings or files, and each would replace the other's. Rename one of the two, give one "
                    "project its own `store`, or remove the file that you no longer use."
                )
