"""`saes/<name>`: a trained checkpoint."""

from collections.abc import Iterator
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from sae_pipeline import user_code
from sae_pipeline.config.project import Project
from sae_pipeline.errors import ConfigError, StoreError, suggest
from sae_pipeline.hub_urls import without_file
from sae_pipeline.identities import Identities
from sae_pipeline.pipeline.checks import FINITE, NOT_EMPTY, Check, Verdict
from sae_pipeline.pipeline.stage import Build, Estimate, Estimating, Node, Stage
from sae_pipeline.stages.estimates.saes import estimate_sae
from sae_pipeline.store import retention
from sae_pipeline.store.artifact import Artifact
from sae_pipeline.store.digests import fingerprint
from sae_pipeline.store.manifest import Manifest
from sae_pipeline.store.store import Store
from sae_pipeline.training.identity import START_INPUT

if TYPE_CHECKING:
    from sae_pipeline.sae.base import Sae

L0_TOLERANCE = 0.1
_WEIGHTS = "sae_weights.safetensors"
_OF_ITS_PAST = {"saes": (_WEIGHTS, "latents.parquet"), "labels": ("labels.parquet",)}
"""By stage: the files that may differ although the inputs are the same."""


class Saes(Stage):
    name, order, icon = "saes", 5, "pytorch"
    irreplaceable = True

    def nodes(self, project: Project) -> Iterator[Node]:
        depths = {name: len(project.ancestors(name)) for name in project.saes}
        nodes = [sae_node(name, project) for name in sorted(depths, key=depths.__getitem__)]
        # SAEs that share a streamed set, directly or through a mixture, are one step, unless one must wait for another.
        steps: list[tuple[set[tuple[str, int]], list[SaeNode]]] = []
        for node in (node for node in nodes if node.streamed):
            passes = {(name, depths[node.name]) for name in node.streamed}
            linked = [step for step in steps if not step[0].isdisjoint(passes)]
            joined = passes.union(*(sets for sets, _ in linked)), [n for _, own in linked for n in own]
            steps = [*(step for step in steps if step[0].isdisjoint(passes)), (joined[0], [*joined[1], node])]
        places = {node.key: at for at, node in enumerate(nodes)}
        for shared, trained_together in steps:
            trained_together.sort(key=lambda node: places[node.key])
            for node in trained_together:
                node.step, node.trained_together = trained_together[0].key, trained_together
                node.step_name = _pass_name(shared)
        return iter(nodes)

    def result_of(self, manifest: Manifest) -> str:
        return str(manifest.files[_WEIGHTS]["digest"])

    def spared_versions(self, store: Store, key: str, count: int) -> list[Path]:
        """The newest copy of each of the last `count` other trainings. A copy of the current one counts for none."""
        current, trainings = store.current_version(key), dict[str, Path]()
        for version in store.readable_versions(key):
            if version.folder == current or not store.known_damage(version):
                trainings.setdefault(self.result_of(version.manifest), version.folder)
        others = [folder for folder in trainings.values() if folder != current and not retention.is_kept(folder)]
        # A label's number means the version that was current when it was saved, which may be the one just replaced.
        return others[:count] + retention.newest_earlier(store, key, min(count, 1))


def _pass_name(shared: set[tuple[str, int]]) -> str:
    """From its streamed sets, and how many SAEs must be trained before it."""
    depth = max(depth for _, depth in shared)
    sets = "_and_".join(sorted(name for name, _ in shared))
    return f"train_saes_on_{sets}" + (f"_round_{depth + 1}" if depth else "")


STAGE = Saes()


class SaeNode(Node):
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
        config, self.streamed = project.saes[name], project.streamed_sets(name)
        memmaps = tuple(f"memmaps/{site}" for site in config.sites)
        datasets = dict.fromkeys(f"datasets/{each.dataset}" for each in self.streamed.values())
        start = [f"saes/{config.init_from}"] if config.init_from in project.saes else []
        super().__init__(STAGE, name, config.settings(), [*memmaps, *start, *datasets])
        # A streamed site's fingerprint covers the items that it will read.
        self.fingerprinted = self.edges = (*memmaps, *start)
        self.config, self.project, self.where = config, project, f"saes.{name}"
        self.trained_together = [self]
        """The SAEs of its step."""
        self._is_custom = user_code.is_reference(config.architecture)
        kind = "custom" if self._is_custom else config.architecture
        self.description = f"A trained {kind} {config.family} with {config.k} active latents per row."
        self.devices = max([config.devices, *(each.leased_devices for each in self.streamed.values())])
        self.earlier_versions = config.keep_checkpoints
        self.manual_because = None if config.auto_retrain else "has `auto_retrain: false`"

    def outside_inputs(self, identities: Identities) -> dict[str, str]:
        inputs = {"architecture": identities.code(self.config.architecture)} if self._is_custom else {}
        return inputs | self._outside_start(identities) if self.config.init_from else inputs

    def _outside_start(self, identities: Identities) -> dict[str, str]:
        location, where = str(self.config.init_from), f"{self.where}.init_from"
        if location in self.project.saes:
            return {}
        if not location.startswith("hf://") and not self.project.path(location).exists():
            raise ConfigError(
                f"{where}: {location!r} is no SAE of this project, no folder and no hf:// URL. "
                f"{suggest(location, self.project.saes)}"
            )
        return {START_INPUT: identities.checkpoint(location, where)}

    def raw_paths(self) -> list[Path]:
        start = self.config.init_from
        return [self.project.path(start)] if start and start not in self.project.saes else []

    def parent_input(self, parent: Manifest) -> str:
        if parent.key.startswith("saes/"):
            return str(parent.files[_WEIGHTS]["digest"])
        return fingerprint(parent.parts["train"], parent.parts["val"])

    def checks(self) -> list[Check]:
        continuing = Check("worth_continuing", "Too little has changed to need retraining.", _worth_continuing, "warn")
        return [
            NOT_EMPTY,
            FINITE,
            Check("beats_linear_map", "Held-out FVU is below the best linear map's.", _beats_linear_map, "warn")
            if self.config.target
            else Check("beats_pca", "Held-out FVU is below PCA's at the same L0.", _beats_pca, "warn"),
            Check("l0_near_k", "Held-out L0 is within 10% of k.", _l0_near_k, "warn"),
            continuing,
        ]

    def estimate(self, asked: Estimating) -> Estimate:
        return estimate_sae(self, asked)

    def describe(self, current: Manifest) -> Estimate:
        return super().describe(current)._replace(facts={"latents": current.details["training"]["latents"]})

    def metadata(self, artifact: Artifact) -> dict[str, Any]:
        training = {f"training_{key}": value for key, value in artifact.details.get("training", {}).items()}
        changes = {f"features_{key}": value for key, value in artifact.details.get("changes", {}).items()}
        if shifted := changes.pop("features_shifted", None):
            changes["density_shifted_most"] = ", ".join(
                f"#{each['feature']}: {each['before']:.2%} to {each['now']:.2%}" for each in shifted
            )
        return super().metadata(artifact) | {"curves": Path("curves.png")} | changes | training

    def build(self, build: Build) -> None:
        from sae_pipeline.stages.training_step import train_step

        train_step(build, {node.key: node for node in build.stale if isinstance(node, SaeNode)}, self.project)


class CheckpointNode(SaeNode):
    """One that was trained elsewhere."""

    op, plots = None, MappingProxyType({})

    def __init__(self, name: str, project: Project) -> None:
        super().__init__(name, project)
        self.description, self.location = "An SAE that was trained elsewhere.", str(self.config.checkpoint)

    def outside_inputs(self, identities: Identities) -> dict[str, str]:
        where = f"{self.where}.checkpoint"
        if not self.location.startswith("hf://") and not (path := self.project.path(self.location)).exists():
            raise ConfigError(
                f"{where}: there is no {path}. Give a checkpoint's folder, or hf://owner/repository/folder."
            )
        return {"checkpoint": identities.checkpoint(self.location, where)}

    def raw_paths(self) -> list[Path]:
        return [self.project.path(without_file(self.location))]

    def checks(self) -> list[Check]:
        return [
            NOT_EMPTY,
            FINITE,
            Check("fits_site", "Nothing suggests that it is for other rows.", _fits_site, "warn"),
        ]

    def estimate(self, asked: Estimating) -> Estimate:
        return Estimate()

    def metadata(self, artifact: Artifact) -> dict[str, Any]:
        shown = super().metadata(artifact).items()
        own = {key: value for key, value in shown if not key.startswith(("curves", "training_"))}
        return own | {"checkpoint": self.location, "pinned_to": artifact.manifest.inputs["checkpoint"]}

    def build(self, build: Build) -> None:
        from sae_pipeline.stages.checkpoint_step import checkpoint_step

        checkpoint_step(build, self)


def sae_node(name: str, project: Project) -> SaeNode:
    return (CheckpointNode if project.saes[name].checkpoint else SaeNode)(name, project)


def version_of(parent: Manifest) -> str:
    """What a child depends on. An SAE that continued has other weights than one that was retrained on those rows."""
    names = _OF_ITS_PAST.get(parent.key.partition("/")[0], ())
    if not names or names[-1] not in parent.files:  # it records no past
        return parent.fingerprint
    return fingerprint(parent.fingerprint, *(parent.files[name]["digest"] for name in names))


def check_code_unchanged(build: Build, reader: str, keys: list[str]) -> None:
    """A checkpoint of the user's own architecture must not be run with other code than it was trained with."""
    trained_with = {
        (manifest.config["architecture"], manifest.inputs["architecture"]): key
        for key in keys
        if "architecture" in (manifest := build.parent(key).manifest).inputs
    }
    for (reference, code), key in trained_with.items():
        if build.identities.code(reference) != code:
            raise StoreError(f"{reader}: {key} is out of date, since {reference} has changed. Materialize '*'.")


def open_checkpoint(build: Build, key: str) -> "Sae":
    from sae_pipeline.sae.checkpoint import CONFIG, WEIGHTS, read_sae

    checkpoint = build.parent(key)
    checkpoint.checked(CONFIG)
    folder = checkpoint.checked(WEIGHTS).parent
    return read_sae(folder, build.project.root, named_code=build.project.named_code()).requires_grad_(False).eval()


def _worth_continuing(manifest: Manifest) -> Verdict:
    advice = manifest.details.get("retraining_is_better")
    return not advice, advice or "Nothing calls for retraining"


def _fits_site(manifest: Manifest) -> Verdict:
    doubts = manifest.details["doubts"]
    return not doubts, " ".join(doubts).removesuffix(".") or "Nothing suggests that it is for other rows"


def _beats_pca(manifest: Manifest) -> Verdict:
    fvu, pca = (manifest.details["metrics"][key] for key in ("fvu", "pca_fvu"))
    advice = "" if fvu < pca else ". Train on more rows, or lower `k`"
    return fvu < pca, f"FVU {fvu:.4f}, against {pca:.4f} for PCA{advice}"


def _beats_linear_map(manifest: Manifest) -> Verdict:
    fvu, linear = (manifest.details["metrics"][key] for key in ("fvu", "linear_fvu"))
    advice = (
        ""
        if fvu < linear
        else f". Train on more rows, or {'raise `k`' if manifest.config.get('skip') else 'set `skip: true`'}"
    )
    return fvu < linear, f"FVU {fvu:.4f}, against {linear:.4f} for the best linear map{advice}"


def _l0_near_k(manifest: Manifest) -> Verdict:
    metrics, k = manifest.details["metrics"], manifest.config["k"]
    l0, without = metrics.get("l0_typical", metrics["l0"]), " without outliers" * bool(metrics.get("outlier_fraction"))
    others = manifest.details.get("l0_without_repeats", l0)
    aside = "" if others == l0 else f" ({others:.1f} without the row that is repeated)"
    found = f"{'Held-out' if manifest.counts['val'] else 'Training'} L0 is {l0:.1f}{without}{aside}, and k is {k}"
    epochs = manifest.details.get("training", {}).get("rows", 0) / max(manifest.counts["train"], 1)
    if l0 > (1 + L0_TOLERANCE) * k and epochs >= 2 and manifest.counts["val"]:
        found += f". It saw each training row {epochs:.0f} times, and new rows take more latents: add data"
    return max(abs(l0 - k), abs(others - k)) <= L0_TOLERANCE * k, found
