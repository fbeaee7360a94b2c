"""`saes/<name>`: a trained checkpoint."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from sae_pipeline import user_code
from sae_pipeline.config.project import Project
from sae_pipeline.config.saes import RECIPE
from sae_pipeline.errors import StoreError
from sae_pipeline.identities import Identities
from sae_pipeline.pipeline.checks import FINITE, NOT_EMPTY, Check, Verdict
from sae_pipeline.pipeline.stage import Build, Estimate, Estimating, Node, Stage
from sae_pipeline.stages.estimates.saes import estimate_sae
from sae_pipeline.store.artifact import Artifact
from sae_pipeline.store.digests import fingerprint
from sae_pipeline.store.manifest import Manifest
from sae_pipeline.store.store import Store
from sae_pipeline.training.identity import RECIPE_INPUT, run_name, weights_identity

if TYPE_CHECKING:
    from sae_pipeline.sae.base import Sae
    from sae_pipeline.training.build import SaeBuild
    from sae_pipeline.training.job import StreamedSet

L0_TOLERANCE = 0.1
_QUICK_ROWS = 16384
_QUICK_METRICS = ("fvu", "fvu_typical", "pca_fvu", "l0", "l0_typical", "outlier_fraction", "dead_fraction", "rows")


class Saes(Stage):
    name, order, icon = "saes", 5, "pytorch"
    irreplaceable = True

    def nodes(self, project: Project) -> Iterator[Node]:
        nodes = [SaeNode(name, project) for name in project.saes]
        # SAEs that share a streamed set, directly or through a mixture, are one step.
        steps: list[tuple[set[str], list[SaeNode]]] = []
        for node in (node for node in nodes if node.streamed):
            linked = [step for step in steps if not step[0].isdisjoint(node.streamed)]
            joined = set(node.streamed).union(*(sets for sets, _ in linked)), [n for _, own in linked for n in own]
            steps = [*(step for step in steps if step[0].isdisjoint(node.streamed)), (joined[0], [*joined[1], node])]
        places = {node.key: at for at, node in enumerate(nodes)}
        for _, company in steps:
            company.sort(key=lambda node: places[node.key])
            for node in company:
                node.step, node.company = company[0].key, company
        return iter(nodes)


STAGE = Saes()


class SaeNode(Node):
    op = "train", "Trains on a device that the GPU resource leases, from the last checkpoint if there is one."
    plots = MappingProxyType(
        {name: f"train/{name}" for name in ("fvu", "l0", "loss", "lr", "rows", "rows_per_second", "step")}
        | {"dead_fraction": "train/share_dead", "coefficient": "train/sparsity_coefficient"}
    )

    less_disk = "lower `latents` or `keep_checkpoints`"

    def __init__(self, name: str, project: Project) -> None:
        config, self.streamed = project.saes[name], project.streamed_sets(name)
        memmaps = tuple(f"memmaps/{source}" for source in config.sources)
        datasets = dict.fromkeys(f"datasets/{each.dataset}" for each in self.streamed.values())
        super().__init__(STAGE, name, config.settings(), [*memmaps, *datasets])
        self.fingerprinted = self.edges = memmaps  # a streamed site's fingerprint covers the items that it will read
        self.config, self.project, self.where = config, project, f"saes.{name}"
        self.company = [self]
        """The SAEs of its step."""
        self._is_custom = user_code.is_reference(config.architecture)
        kind = "custom" if self._is_custom else config.architecture
        self.description = f"A trained {kind} SAE with {config.k} active latents per row."
        self.devices = max([config.devices, *(each.leased_devices for each in self.streamed.values())])
        self.earlier_versions = config.keep_checkpoints
        self.manual_because = None if config.auto_retrain else "has `auto_retrain: false`"

    def outside_inputs(self, identities: Identities) -> dict[str, str]:
        inputs = {"architecture": identities.code(self.config.architecture)} if self._is_custom else {}
        keeps_first = not identities.force and self._has_first_recipe(identities.store, inputs)
        return inputs if keeps_first else inputs | {RECIPE_INPUT: str(RECIPE)}

    def _has_first_recipe(self, store: Store, inputs: dict[str, str]) -> bool:
        """Whether an earlier release has trained these very weights, or begun to. An upgrade retrains nothing."""
        published, runs = store.current(self.key), (store.work(self.key), store.set_aside(self.key))
        weights = published and RECIPE_INPUT not in published.manifest.inputs and published.manifest.parts["weights"]
        if published:
            published.close()
        if not weights and not any(folder.exists() for folder in runs):
            return False
        data = {}
        for source in self.config.sources:
            if (memmap := store.current(f"memmaps/{source}")) is None:
                return bool(weights)
            data[source] = memmap.manifest.parts["train"]
            memmap.close()
        identity = weights_identity(inputs | {"stage": f"{STAGE.name} {STAGE.version}"}, self.settings, data)
        if published and published.manifest.parts["weights"] == weights_identity(
            published.manifest.inputs, self.settings, data
        ):
            return weights == identity
        return any((folder / run_name(identity)).exists() for folder in runs)

    def upgrade_note(self, current: Manifest) -> str | None:
        return (
            None
            if RECIPE_INPUT in current.inputs
            else "train it again with today's defaults, which renumbers its features"
        )

    def parent_input(self, parent: Manifest) -> str:
        return fingerprint(parent.parts["train"], parent.parts["val"])

    def checks(self) -> list[Check]:
        return [
            NOT_EMPTY,
            FINITE,
            Check("beats_pca", "Held-out FVU is below PCA's at the same L0.", _beats_pca, "warn"),
            Check("l0_near_k", "Held-out L0 is within 10% of k.", _l0_near_k, "warn"),
        ]

    def estimate(self, asked: Estimating) -> Estimate:
        return estimate_sae(self, asked)

    def metadata(self, artifact: Artifact) -> dict[str, Any]:
        training = {f"training_{key}": value for key, value in artifact.details.get("training", {}).items()}
        return super().metadata(artifact) | {"curves": Path("curves.png")} | training

    def build(self, build: Build) -> None:
        from sae_pipeline.hardware import device_memory
        from sae_pipeline.training.build import train_in_passes

        nodes = {node.key: node for node in build.stale if isinstance(node, SaeNode)}
        builds = {key: node._start(build) for key, node in nodes.items()}
        needed = {key: each for key, each in builds.items() if each.is_needed}
        sets = {name: each for key in needed for name, each in nodes[key]._streamed_sets(build).items()}
        takes_all = any(not each.leased_devices for key in needed for each in nodes[key].streamed.values())
        # One lease for training and measuring, or a finished training would wait behind the next to be published.
        with build.runtime.lease(0 if takes_all else max([1, *(nodes[key].devices for key in needed)])) as devices:
            room = self.project.device_memory or device_memory(devices[0]) // devices.count(devices[0])
            if needed and not sets:
                needed.pop(self.key).run_alone(devices, room, build.runtime)
            ended = [key for key in builds if key not in needed]
            for key in chain(ended, train_in_passes(needed, sets, devices, room, build.runtime) if needed else ()):
                with build.alone(key):
                    nodes[key]._finish(builds[key], devices[0])
                    build.publish(key)

    def _start(self, build: Build) -> "SaeBuild":
        from sae_pipeline.training.build import SaeBuild

        memmaps = {source: build.parent(f"memmaps/{source}") for source in self.config.sources}
        return SaeBuild(build.draft(self.key), self.config, build.identities.root, memmaps, build.runtime.log)

    def _streamed_sets(self, build: Build) -> "dict[str, StreamedSet]":
        from sae_pipeline.evaluation.tracing import trace_rows
        from sae_pipeline.training.job import StreamedSet

        found = {}
        for source in self.config.sources:
            memmap, config = build.parent(f"memmaps/{source}"), self.streamed.get(name := source.partition("/")[0])
            if bool(config) != ("stream" in memmap.details):
                raise StoreError(f"memmaps/{source} was built with another `cache`. Materialize '*'.")
            if config:
                dataset = build.parent(f"datasets/{config.dataset}")
                datasets = {config.dataset: (self.project.datasets[config.dataset], dataset)}
                trace = trace_rows(memmap, config, datasets, build.identities)
                assert trace is not None
                found[name] = StreamedSet(spec=trace.batcher.spec, dataset=dataset.folder)
        return found

    def _finish(self, trained: "SaeBuild", device: str) -> None:
        from sae_pipeline.evaluation.reconstruction import measure, open_sources
        from sae_pipeline.evaluation.repeats import l0_without_repeats
        from sae_pipeline.reports.pictures import draw_curves
        from sae_pipeline.sae.checkpoint import read_sae
        from sae_pipeline.training.history import read_history

        trained.fill_draft()
        draft, manifest, sources = trained.draft, trained.draft.manifest, open_sources(trained.memmaps, self.config)
        sae = read_sae(draft.folder, trained.job.project_root).to(device)
        metrics, repeats = measure(sae, sources, _QUICK_ROWS), l0_without_repeats(sae, sources)
        manifest.details["metrics"] = {key: metrics[key] for key in _QUICK_METRICS}
        if repeats:
            manifest.details["l0_without_repeats"] = repeats.l0
            manifest.warnings.append(repeats.warning)
        for split in ("train", "val"):
            streamed = (each.details.get("stream") if split == "train" else None for each in trained.memmaps.values())
            pairs = zip(streamed, trained.memmaps.values(), strict=True)
            manifest.counts[split] = sum(
                stream["rows"] if stream else each.manifest.counts[split] for stream, each in pairs
            )
        if metrics["split"] == "train":
            manifest.warnings.append("There is no holdout, so the FVU is that of training rows.")
        draw_curves(read_history(draft.folder), draft.folder / "curves.png")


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
    return read_sae(checkpoint.checked(WEIGHTS).parent, build.identities.root).requires_grad_(False).eval()


def _beats_pca(manifest: Manifest) -> Verdict:
    fvu, pca = (manifest.details["metrics"][key] for key in ("fvu", "pca_fvu"))
    advice = "" if fvu < pca else ". Train on more rows, or lower `k`"
    return fvu < pca, f"FVU {fvu:.4f}, against {pca:.4f} for PCA{advice}"


def _l0_near_k(manifest: Manifest) -> Verdict:
    metrics, k = manifest.details["metrics"], manifest.config["k"]
    l0, without = metrics.get("l0_typical", metrics["l0"]), " without outliers" * bool(metrics.get("outlier_fraction"))
    others = manifest.details.get("l0_without_repeats", l0)
    aside = "" if others == l0 else f" ({others:.1f} without the row that is repeated)"
    return max(
        abs(l0 - k), abs(others - k)
    ) <= L0_TOLERANCE * k, f"Held-out L0 is {l0:.1f}{without}{aside}, and k is {k}"
