"""`reports/<name>`: the site that shows an SAE's features, or the page that compares a sweep."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sae_pipeline.config.project import Project
from sae_pipeline.engine.pipeline.stage import Build, Estimate, Estimating, Node, Stage
from sae_pipeline.engine.store import durable
from sae_pipeline.engine.store.artifact import Artifact
from sae_pipeline.engine.store.details import Measured
from sae_pipeline.engine.store.manifest import Manifest
from sae_pipeline.stages.all_layers import stacks_of
from sae_pipeline.stages.features import FeatureNode
from sae_pipeline.stages.saes.as_parent import check_code_unchanged, open_checkpoint, version_of
from sae_pipeline.stages.saes.estimates import estimate_report

_SHOWN_FIRST = {"report": Path("index.html"), "preview": Path("preview.png")}
_PARENTS = ("evals", "labels", "features", "saes")


class Reports(Stage):
    name = "reports"
    order = 7
    icon = "html"
    version = 4

    def nodes(self, project: Project) -> Iterator[Node]:
        sweeps = {variant: name for name, variants in project.sweeps.items() for variant in variants}
        reports = {name: ReportNode(name, sweeps.get(name), project) for name in project.saes}
        yield from reports.values()
        for name, variants in project.sweeps.items():
            devices = max(reports[each].devices for each in variants)
            yield ComparisonNode(name, variants, devices, [f"evals/{name}"] if stacks_of(name, project) else [])


STAGE = Reports()


class _Page(Node):
    def parent_input(self, parent: Manifest) -> str:
        return version_of(parent)

    def metadata(self, artifact: Artifact) -> dict[str, Any]:
        return _SHOWN_FIRST | super().metadata(artifact)


class ReportNode(_Page):
    description = "A site for browsing the features."
    less_disk = "lower `latents` or `report_rows`"
    facts = ("alive",)

    def __init__(self, name: str, sweep: str | None, project: Project) -> None:
        super().__init__(STAGE, name, {"sweep": sweep}, [f"{stage}/{name}" for stage in _PARENTS])
        self.where = f"saes.{name}"
        self.edges = self.parents[:2]
        self.brings = (f"features/{name}", f"labels/{name}")
        self.devices = FeatureNode(name, [], project).devices

    def estimate(self, asked: Estimating) -> Estimate:
        return estimate_report(self.name, asked)

    def build(self, build: Build) -> None:
        from sae_pipeline.dictionary.training import history
        from sae_pipeline.web.build import build_report

        parents = dict(zip(_PARENTS, map(build.parent, self.parents), strict=True))
        is_trained = history.METRICS in parents["saes"].manifest.files
        points = history.read_history(parents["saes"].checked(history.METRICS).parent) if is_trained else []
        build_report(build.draft(self.key), parents, points, self.settings["sweep"], build.runtime)


class ComparisonNode(_Page):
    description = "A page that compares the layers or the sweep."
    facts = ("variants", "best_fvu")

    def __init__(self, name: str, variants: dict[str, dict[str, Any]], devices: int, all_layers: list[str]) -> None:
        """`all_layers` has the key of that evaluation, if there is one."""
        parents = [f"{stage}/{variant}" for variant in variants for stage in ("evals", "saes", "reports")]
        super().__init__(STAGE, name, {"variants": variants}, [*parents, *all_layers])
        self._variants = variants
        self.where = f"saes.{name}"
        self.devices = devices
        self.brings = tuple(f"reports/{variant}" for variant in variants)
        self.edges = (*self.brings, *all_layers)
        self._all_layers = all_layers

    def build(self, build: Build) -> None:
        from sae_pipeline.analysis.evaluation.build import METRICS
        from sae_pipeline.web.sweep import build_comparison

        check_code_unchanged(build, self.key, [f"saes/{name}" for name in self._variants])
        evaluations = {name: build.parent(f"evals/{name}") for name in self._variants}
        build_comparison(
            build.draft(self.key),
            self._variants,
            {
                name: Measured.of(each).metrics | {"split": durable.read_json(each.checked(METRICS))["split"]}
                for name, each in evaluations.items()
            },
            lambda name: open_checkpoint(build, f"saes/{name}").W_dec.data,
            {name: build.parent(f"reports/{name}") for name in self._variants},
            [
                row
                for key in self._all_layers
                for row in durable.read_json(build.parent(key).checked(METRICS))["all_layers"]
            ],
        )
