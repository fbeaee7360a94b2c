"""What a kind of asset must tell the pipeline. `docs/architecture.md` has an example."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol

from sae_pipeline.config.project import Project
from sae_pipeline.engine.identities import Identities
from sae_pipeline.engine.pipeline.checks import NOT_EMPTY, Check
from sae_pipeline.engine.runtime import Runtime
from sae_pipeline.engine.store import retention
from sae_pipeline.engine.store.artifact import Artifact
from sae_pipeline.engine.store.draft import Draft
from sae_pipeline.engine.store.manifest import Manifest
from sae_pipeline.engine.store.store import Store


class Stage(Protocol):
    """One kind of asset."""

    name: str
    """The first part of its assets' keys."""
    order: float
    """Its place from the raw files to the reports. The whole part starts its group's name, which users select by."""
    icon: str
    """One of Dagster's kinds."""
    version: int = 1
    """Raise it when the same inputs start to give another result."""
    key_parts: int = 2
    irreplaceable: bool = False
    """People's notes refer to its results, so dropping one is logged, and `gc` does that only on request."""

    def nodes(self, project: Project) -> Iterable["Node"]: ...

    def spared_versions(self, store: Store, key: str, count: int) -> list[Path]:
        """The versions that stay beside the current one, where `count` earlier ones are wanted."""
        return retention.newest_earlier(store, key, count)

    def result_of(self, manifest: Manifest) -> str:
        """Equal for versions that hold the same result. Asked of irreplaceable stages."""
        return manifest.fingerprint


class Build(Protocol):
    """What a step gets to work with. Every draft that it opens and changes is published when it returns."""

    project: Project
    runtime: Runtime
    identities: Identities

    stale: list["Node"]
    """The step's assets that were asked for and must be built."""

    part: int | None
    """The number of the one part that is to be built. It leaves its work in the store, and nothing is published."""

    def alone(self, key: str) -> AbstractContextManager[None]:
        """For an asset that no other of the step depends on: an error within fails only that one."""

    def publish(self, key: str) -> None:
        """Ahead of the step's other assets."""

    def draft(self, key: str) -> Draft:
        """Of any asset of the step. An asset's draft is opened after its parent's is filled in."""

    def parent(self, key: str) -> Artifact:
        """Refuses an asset that the step's nodes did not declare."""

    def former_keys(self, stage: Stage) -> list[str]:
        """The stage's stored assets that no project has any more, such as those that were renamed."""


class Estimate(NamedTuple):
    """Of the whole asset, of which unchanged segments are reused. None where it cannot be told yet."""

    rows: int | None = None
    size: int | None = None
    width: int | None = None
    tokens: int | None = None
    memory: int | None = None
    """On each of its devices."""
    seconds: float | None = None
    forecast: Any = None
    """A record of its stage's own, for the estimates of its descendants."""
    requests: int | None = None
    """To a service, at most, retries aside."""
    note: str | None = None
    """A sentence on how it would be built."""


class Estimating(NamedTuple):
    identities: Identities
    earlier: Mapping[str, Estimate]
    """Those of the assets before it."""
    stale: Container[str]
    device: Callable[[], str]
    """The one that a build would use. Asking imports torch."""
    measures: bool
    """Run a little of the work, to give its time."""
    timings: dict[Any, Any]
    """Measurements that several assets share."""


class Node(ABC):
    """One asset. Only `build` may import torch, since every tick and every step loads all nodes."""

    description: str
    """Markdown, so it quotes nothing from the project file but names."""
    input_names: Any = None
    """How the project file names the inputs that are fingerprinted by content, such as a model."""
    devices = 0
    """How many its step is scheduled with."""
    machines = 1
    """How many its step can use at once."""
    parts = 1
    """So many parts of its build can run side by side, before the step that puts them together."""
    earlier_versions = 1
    """How many are kept, for readers that take no lock, such as stock litdata."""
    manual_because: str | None = None
    """Why the schedule and the sensor leave it alone."""
    less_disk = "free some space, or set `store`"
    """How to make it fit."""
    op: tuple[str, str] | None = None
    """A name and a description, to show the step in Dagster as an op inside a graph."""
    facts: tuple[str, ...] = ()
    """Details of its manifest that the UI shows."""
    plots: Mapping[str, str] = MappingProxyType({})
    """What to call each value that its step observes while it runs. The UI orders plots by name."""

    def __init__(self, stage: Stage, name: str, settings: dict[str, Any], parents: Iterable[str] = ()) -> None:
        self.stage = stage
        self.name = name
        self.key = f"{stage.name}/{name}"
        self.settings = settings
        """What decides the result, apart from the inputs' content."""
        self.parents = tuple(parents)
        """Every asset that it reads."""
        self.fingerprinted = self.parents
        """The parents whose changes make it out of date. It reaches the others through these."""
        self.edges = self.parents
        """The parents that Dagster draws and waits for."""
        self.brings: tuple[str, ...] = ()
        """Parents that its step brings up to date first, in this order, so that it can be selected without them."""
        self.step = self.key
        """The asset whose `build` makes this one."""
        self.step_name: str | None = None
        """For a step of several equal assets, which should not go by the first one's name."""
        self.where = self.key
        """The key in the project file, for messages."""

    @abstractmethod
    def build(self, build: Build) -> None:
        """Fills `build.draft(self.key)`, and those of the step's other assets."""

    def outside_inputs(self, identities: Identities) -> dict[str, str]:
        """The identities of inputs that are not assets: raw files, tokenizers, models and the user's code."""
        return {}

    def notices(self, identities: Identities) -> list[str]:
        """What a user should know although nothing needs building. Called after `outside_inputs`."""
        return []

    def check_replacement(self, current: Manifest, new: Manifest) -> None:
        """Raises if publishing `new` is likely an accident. It is not asked in a forced build."""
        return

    def parent_input(self, parent: Manifest) -> str:
        """The fingerprint of as much of a parent as it depends on."""
        return parent.fingerprint

    def raw_paths(self) -> list[Path]:
        """The user's files and folders that it reads, which `gc` never touches."""
        return []

    def checks(self) -> list[Check]:
        return [NOT_EMPTY]

    def estimate(self, asked: Estimating) -> Estimate:
        """Of a build. It loads no weights unless it measures, and raises if the build could not succeed."""
        return Estimate()

    def describe(self, current: Manifest) -> Estimate:
        """The same figures of a version that is up to date."""
        details = current.details
        return Estimate(sum(current.counts.values()), current.size, details.get("width"), details.get("tokens"))

    def metadata(self, artifact: Artifact) -> dict[str, Any]:
        """What the UI shows first. A `Path` is relative to the asset, and a `.png` is shown as a picture."""
        details = artifact.details
        return {**details.get("metrics", {}), **{key: details[key] for key in self.facts if key in details}}
