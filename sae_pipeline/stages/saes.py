"""`saes/<name>`: a trained checkpoint."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from sae_pipeline import user_code
from sae_pipeline.config.project import Project
from sae_pipeline.config.saes import SaeConfig
from sae_pipeline.errors import StoreError
from sae_pipeline.identities import Identities
from sae_pipeline.pipeline.checks import FINITE, NOT_EMPTY, Check, Verdict
from sae_pipeline.pipeline.stage import Build, Estimate, Node, Stage
from sae_pipeline.store.artifact import Artifact
from sae_pipeline.store.digests import fingerprint
from sae_pipeline.store.manifest import Manifest

if TYPE_CHECKING:
    from sae_pipeline.sae.base import Sae

L0_TOLERANCE = 0.1
_QUICK_ROWS = 16384


class Saes(Stage):
    name, order, icon = "saes", 5, "pytorch"
    irreplaceable = True

    def nodes(self, project: Project) -> Iterator[Node]:
        return (SaeNode(name, config) for name, config in project.saes.items())


STAGE = Saes()


class SaeNode(Node):
    op = "train", "Trains on a device that the GPU resource leases, from the last checkpoint if there is one."
    plots = MappingProxyType(
        {name: f"train/{name}" for name in ("fvu", "l0", "loss", "lr", "rows", "rows_per_second", "step")}
        | {"dead_fraction": "train/share_dead", "coefficient": "train/sparsity_coefficient"}
    )

    def __init__(self, name: str, config: SaeConfig) -> None:
        super().__init__(STAGE, name, config.settings(), [f"memmaps/{source}" for source in config.sources])
        self._config, self.where = config, f"saes.{name}"
        self._is_custom = user_code.is_reference(config.architecture)
        kind = "custom" if self._is_custom else config.architecture
        self.description = f"A trained {kind} SAE with {config.k} active latents per row."
        self.devices, self.earlier_versions = config.devices, config.keep_checkpoints
        self.manual_because = None if config.auto_retrain else "has `auto_retrain: false`"

    def outside_inputs(self, identities: Identities) -> dict[str, str]:
        return {"architecture": identities.code(self._config.architecture)} if self._is_custom else {}

    def parent_input(self, parent: Manifest) -> str:
        return fingerprint(parent.parts["train"], parent.parts["val"])

    def checks(self) -> list[Check]:
        return [
            NOT_EMPTY,
            FINITE,
            Check("beats_pca", "Held-out FVU is below PCA's at the same L0.", _beats_pca, "warn"),
            Check("l0_near_k", "Held-out L0 is within 10% of k.", _l0_near_k, "warn"),
        ]

    def estimate(self, identities: Identities, earlier: Mapping[str, Estimate]) -> Estimate:
        width = earlier[self.parents[0]].width
        return Estimate(self._config.rows, width and 8 * width * (self._config.latents or 8 * width))

    def metadata(self, artifact: Artifact) -> dict[str, Any]:
        training = {f"training_{key}": value for key, value in artifact.details.get("training", {}).items()}
        return super().metadata(artifact) | {"curves": Path("curves.png")} | training

    def build(self, build: Build) -> None:
        from sae_pipeline.evaluation.reconstruction import measure, open_sources
        from sae_pipeline.evaluation.repeats import l0_without_repeats
        from sae_pipeline.reports.pictures import draw_curves
        from sae_pipeline.sae.checkpoint import read_sae
        from sae_pipeline.training.build import train_into
        from sae_pipeline.training.history import read_history

        draft, config, root = build.draft(self.key), self._config, build.identities.root
        manifest, memmaps = draft.manifest, {source: build.parent(f"memmaps/{source}") for source in config.sources}
        with ExitStack() as stack:
            held: list[str] = []

            def lease(count: int) -> AbstractContextManager[list[str]]:
                """One lease for both parts, or a finished training would wait behind the next to be published."""
                if not held:
                    held.extend(stack.enter_context(build.runtime.lease(count)))
                return nullcontext(held)

            train_into(draft, config, root, memmaps, replace(build.runtime, lease=lease))
            sources = open_sources(memmaps, config)
            with lease(1) as (device, *_):
                sae = read_sae(draft.folder, root).to(device)
                metrics, repeats = measure(sae, sources, _QUICK_ROWS), l0_without_repeats(sae, sources)
        manifest.details["metrics"] = {key: metrics[key] for key in ("fvu", "pca_fvu", "l0", "dead_fraction", "rows")}
        if repeats:
            manifest.details["l0_without_repeats"] = repeats.l0
            manifest.warnings.append(repeats.warning)
        manifest.counts = {
            split: sum(each.manifest.counts[split] for each in memmaps.values()) for split in ("train", "val")
        }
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
    l0, k = manifest.details["metrics"]["l0"], manifest.config["k"]
    others = manifest.details.get("l0_without_repeats", l0)
    aside = "" if others == l0 else f" ({others:.1f} without the row that is repeated)"
    return max(abs(l0 - k), abs(others - k)) <= L0_TOLERANCE * k, f"Held-out L0 is {l0:.1f}{aside}, and k is {k}"
