"""The stage and its nodes."""

from collections.abc import Iterator
from pathlib import Path
from types import MappingProxyType
from typing import Any

from sae_pipeline.config import user_code
from sae_pipeline.config.project import Project
from sae_pipeline.dictionary.details import SaeHistory, Trained
from sae_pipeline.dictionary.training.identity import START_INPUT
from sae_pipeline.engine.hub.layouts import SetLayer, local_parts, without_file
from sae_pipeline.engine.hub.urls import SAELENS, is_published
from sae_pipeline.engine.identities import Identities
from sae_pipeline.engine.pipeline.checks import FINITE, NOT_EMPTY, Check
from sae_pipeline.engine.pipeline.stage import Build, Estimate, Estimating, Node, Stage
from sae_pipeline.engine.store import retention
from sae_pipeline.engine.store.artifact import Artifact
from sae_pipeline.engine.store.digests import fingerprint
from sae_pipeline.engine.store.manifest import Manifest
from sae_pipeline.engine.store.store import Store
from sae_pipeline.errors import ConfigError, suggest
from sae_pipeline.stages.saes import checks
from sae_pipeline.stages.saes.as_parent import WEIGHTS_FILE
from sae_pipeline.stages.saes.asset import SaeAsset
from sae_pipeline.stages.saes.checkpoint_step import checkpoint_step
from sae_pipeline.stages.saes.estimates import Forecast, estimate_sae
from sae_pipeline.stages.saes.training_step import train_step


class Saes(Stage):
    name = "saes"
    order = 5
    icon = "pytorch"
    irreplaceable = True

    def nodes(self, project: Project) -> Iterator[Node]:
        depths = {name: len(project.ancestors(name)) for name in project.saes}
        nodes = [sae_node(name, project) for name in sorted(depths, key=depths.__getitem__)]
        _join_steps(nodes, depths)
        return iter(nodes)

    def result_of(self, manifest: Manifest) -> str:
        return str(manifest.files[WEIGHTS_FILE]["digest"])

    def spared_versions(self, store: Store, key: str, count: int) -> list[Path]:
        """The newest copy of each of the last `count` other trainings. A copy of the current one counts for none."""
        current = store.current_version(key)
        trainings = dict[str, Path]()
        for version in store.readable_versions(key):
            if version.folder == current or not store.known_damage(version):
                trainings.setdefault(self.result_of(version.manifest), version.folder)
        others = [folder for folder in trainings.values() if folder != current and not retention.is_kept(folder)]
        # A label's number means the version that was current when it was saved, which may be the one just replaced.
        return others[:count] + retention.newest_earlier(store, key, min(count, 1))


def _join_steps(nodes: list["SaeNode"], depths: dict[str, int]) -> None:
    """SAEs that share a streamed set, directly or through a mixture, are one step, unless one must wait for another."""

    def passes_of(node: SaeNode) -> set[tuple[str, int]]:
        return {(name, depths[node.name]) for name in node.streamed}

    steps: list[set[tuple[str, int]]] = []
    for passes in filter(None, map(passes_of, nodes)):
        linked = [step for step in steps if step & passes]
        apart = [step for step in steps if not step & passes]
        steps = [*apart, passes.union(*linked)]

    for passes in steps:
        trained_together = [node for node in nodes if passes_of(node) & passes]
        for node in trained_together:
            node.step = trained_together[0].key
            node.step_name = _pass_name(passes)
            node.trained_together = trained_together


def _pass_name(shared: set[tuple[str, int]]) -> str:
    """From its streamed sets, and how many SAEs must be trained before it."""
    depth = max(depth for _, depth in shared)
    sets = "_and_".join(sorted(name for name, _ in shared))
    return f"train_saes_on_{sets}" + (f"_round_{depth + 1}" if depth else "")


STAGE = Saes()


class SaeNode(SaeAsset):
    op: tuple[str, str] | None = (
        "train",
        "Trains on a device that the GPU resource leases, from the last checkpoint if there is one.",
    )
    plots = MappingProxyType(
        {name: f"train/{name}" for name in ("fvu", "l0", "loss", "lr", "rows_per_second")}
        | {"dead_fraction": "train/share_dead", "coefficient": "train/sparsity_coefficient"}
    )

    less_disk = "lower `latents` or `keep_checkpoints`"

    def __init__(self, name: str, project: Project) -> None:
        super().__init__(STAGE, name, project)
        config = self.config
        self._is_custom = user_code.is_reference(config.architecture)
        kind = "custom" if self._is_custom else config.architecture
        self.description = f"A trained {kind} {config.family} with {config.k * config.layers} active latents per row."
        self.earlier_versions = config.keep_checkpoints
        self.manual_because = None if config.auto_retrain else "has `auto_retrain: false`"

    def outside_inputs(self, identities: Identities) -> dict[str, str]:
        inputs = {"architecture": identities.code(self.config.architecture)} if self._is_custom else {}
        if not self.config.init_from:
            return inputs
        return inputs | self._outside_start(identities)

    def _outside_start(self, identities: Identities) -> dict[str, str]:
        location = str(self.config.init_from)
        where = f"{self.where}.init_from"
        if self.project.starts_of(self.name):
            return {}
        if location.startswith(SAELENS):
            raise ConfigError(f"{where}: add an SAE with `checkpoint: {location}`, and give its name here.")
        if not is_published(location) and not _exists(self.project.path(without_file(location))):
            raise ConfigError(
                f"{where}: {location!r} is no SAE of this project, no folder and no hf:// URL. "
                f"{suggest(location, self.project.saes)}"
            )
        return {START_INPUT: identities.checkpoint(location, where)}

    def raw_paths(self) -> list[Path]:
        start = self.config.init_from
        if start and not self.project.starts_of(self.name):
            return [self.project.path(start)]
        return []

    def parent_input(self, parent: Manifest) -> str:
        if parent.key.startswith("saes/"):
            return str(parent.files[WEIGHTS_FILE]["digest"])
        return fingerprint(parent.parts["train"], parent.parts["val"])

    def checks(self) -> list[Check]:
        beats_baseline = checks.BEATS_LINEAR_MAP if self.config.target else checks.BEATS_PCA
        return [NOT_EMPTY, FINITE, beats_baseline, checks.L0_NEAR_K, checks.WORTH_CONTINUING]

    def estimate(self, asked: Estimating) -> Estimate:
        return estimate_sae(self, asked)

    def describe(self, current: Manifest) -> Estimate:
        return super().describe(current)._replace(forecast=Forecast(Trained.of(current).training.latents))

    def metadata(self, artifact: Artifact) -> dict[str, Any]:
        training = {f"training_{key}": value for key, value in Trained.of(artifact).training.stored().items()}
        changes = {f"features_{key}": value for key, value in SaeHistory.of(artifact).changes.items()}
        shifted = changes.pop("features_shifted", None)
        if shifted:
            changes["density_shifted_most"] = ", ".join(
                f"#{each['feature']}: {each['before']:.2%} to {each['now']:.2%}" for each in shifted
            )
        return super().metadata(artifact) | {"curves": Path("curves.png")} | changes | training

    def build(self, build: Build) -> None:
        train_step(build, {node.key: node for node in build.stale if isinstance(node, SaeNode)}, self.project)


class CheckpointNode(SaeNode):
    """One that was trained elsewhere."""

    op = None
    plots = MappingProxyType({})

    def __init__(self, name: str, project: Project) -> None:
        super().__init__(name, project)
        self.description = "An SAE that was trained elsewhere."
        self.location = str(self.config.checkpoint)

    def outside_inputs(self, identities: Identities) -> dict[str, str]:
        where = f"{self.where}.checkpoint"
        path = self.project.path(without_file(self.location))
        if not is_published(self.location) and not _exists(path):
            raise ConfigError(
                f"{where}: there is no {path}. "
                "Give a checkpoint's folder, hf://owner/repository/folder, or saelens:RELEASE/SAE_ID."
            )
        return {"checkpoint": identities.checkpoint(self.location, where)}

    def raw_paths(self) -> list[Path]:
        return list(local_parts(self.project.path(without_file(self.location))).values())

    def checks(self) -> list[Check]:
        return [NOT_EMPTY, FINITE, checks.FITS_SITE]

    def estimate(self, asked: Estimating) -> Estimate:
        return Estimate()

    def metadata(self, artifact: Artifact) -> dict[str, Any]:
        shown = super().metadata(artifact).items()
        own = {key: value for key, value in shown if not key.startswith(("curves", "training_"))}
        return own | {"checkpoint": self.location, "pinned_to": artifact.manifest.inputs["checkpoint"]}

    def build(self, build: Build) -> None:
        checkpoint_step(build, self)


def _exists(checkpoint: Path) -> bool:
    return checkpoint.exists() or SetLayer.at(checkpoint) is not None


def sae_node(name: str, project: Project) -> SaeNode:
    return (CheckpointNode if project.saes[name].checkpoint else SaeNode)(name, project)
