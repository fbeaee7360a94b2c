"""`reports/<name>`: the site that shows an SAE's features, or the page that compares a sweep."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sae_pipeline.config.project import Project
from sae_pipeline.pipeline.stage import Build, Estimate, Estimating, Node, Stage
from sae_pipeline.stages.estimates.saes import estimate_report
from sae_pipeline.stages.sae_reader import SaeReader
from sae_pipeline.stages.saes import check_code_unchanged, open_checkpoint
from sae_pipeline.store import durable
from sae_pipeline.store.artifact import Artifact

_SHOWN_FIRST = {"report": Path("index.html"), "preview": Path("preview.png")}


class Reports(Stage):
    name, order, icon = "reports", 7, "html"

    def nodes(self, project: Project) -> Iterator[Node]:
        yield from (ReportNode(name, project) for name in project.saes)
        yield from (ComparisonNode(name, variants) for name, variants in project.sweeps.items())


STAGE = Reports()


class ReportNode(SaeReader):
    description = "A site for browsing the features."
    facts = ("alive",)

    def __init__(self, name: str, project: Project) -> None:
        super().__init__(STAGE, name, {"rows": project.saes[name].report_rows}, project, [f"evals/{name}"])
        self.edges = self.parents[:1]  # the evaluation has all the others as parents, so more would only tangle

    def metadata(self, artifact: Artifact) -> dict[str, Any]:
        return _SHOWN_FIRST | super().metadata(artifact)

    def estimate(self, asked: Estimating) -> Estimate:
        return estimate_report(self.sae, asked)

    def build(self, build: Build) -> None:
        from sae_pipeline.evaluation.build import METRICS
        from sae_pipeline.reports.build import build_report
        from sae_pipeline.reports.corpus import Corpus
        from sae_pipeline.training import history

        draft, evaluation = build.draft(self.key), build.parent(self.parents[0])
        metrics = durable.read_json(evaluation.checked(METRICS))
        points = history.read_history(build.parent(self.checkpoint).checked(history.METRICS).parent)
        with self.opened(build) as (sae, sources, traces):
            build_report(draft, sae, Corpus(sources, traces, self.config.report_rows), metrics, points, build.runtime)
        draft.manifest.details["metrics"] = evaluation.details["metrics"]


class ComparisonNode(Node):
    description = "A page that compares the layers or the sweep."
    facts = ("variants", "best_fvu")

    def __init__(self, name: str, variants: dict[str, dict[str, Any]]) -> None:
        parents = [f"{stage}/{variant}" for variant in variants for stage in ("evals", "saes")]
        super().__init__(STAGE, name, {"variants": variants}, parents)
        self._variants, self.where = variants, f"saes.{name}"
        self.edges = tuple(f"evals/{variant}" for variant in variants)

    def metadata(self, artifact: Artifact) -> dict[str, Any]:
        return _SHOWN_FIRST | super().metadata(artifact)

    def build(self, build: Build) -> None:
        from sae_pipeline.reports.sweep import build_comparison

        check_code_unchanged(build, self.key, [f"saes/{name}" for name in self._variants])
        metrics = {name: build.parent(f"evals/{name}").details["metrics"] for name in self._variants}
        build_comparison(
            build.draft(self.key),
            self._variants,
            metrics,
            lambda name: open_checkpoint(build, f"saes/{name}").W_dec.data,
        )
