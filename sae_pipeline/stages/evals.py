"""`evals/<name>`: an SAE's metrics, and the thresholds that the project file sets on them."""

from collections.abc import Iterator
from dataclasses import replace

from sae_pipeline.analysis.details import FvuDiagnostics
from sae_pipeline.config.project import Project
from sae_pipeline.engine.pipeline.checks import FINITE, NOT_EMPTY, Check, Verdict
from sae_pipeline.engine.pipeline.stage import Build, Estimate, Estimating, Node, Stage
from sae_pipeline.engine.store.details import Measured
from sae_pipeline.engine.store.manifest import Manifest
from sae_pipeline.stages.all_layers import AllLayersNode, stacks_of
from sae_pipeline.stages.sae_reader import SaeReader
from sae_pipeline.stages.saes.estimates import estimate_evaluation

_THRESHOLDS = ("max_fvu", "max_dead_fraction", "min_ce_recovered")


class Evals(Stage):
    name = "evals"
    order = 6
    icon = "json"
    version = 2

    def nodes(self, project: Project) -> Iterator[Node]:
        own = {name: EvalNode(name, project) for name in project.saes}
        yield from own.values()
        for name in project.sweeps:
            stacks = stacks_of(name, project)
            if stacks:
                yield AllLayersNode(self, name, [[own[each] for each in stack] for stack in stacks], project)


STAGE = Evals()


class EvalNode(SaeReader):
    description = "Metrics on held-out rows."

    def __init__(self, name: str, project: Project) -> None:
        config = project.saes[name]
        settings = config.model_dump(include={"eval_rows", "eval_items"})
        if config.eval_data:
            settings |= config.model_dump(include={"eval_data"})
        super().__init__(STAGE, name, settings, project, further=config.eval_data)

    def checks(self) -> list[Check]:
        return [
            NOT_EMPTY,
            FINITE,
            _unflattered("outliers", "no_outliers", "Outlier rows do not skew the FVU."),
            _unflattered("sources", "sources_balanced", "No source is outweighed by a larger one."),
            *(_threshold(key, getattr(self.config, key)) for key in _THRESHOLDS),
        ]

    def estimate(self, asked: Estimating) -> Estimate:
        return estimate_evaluation(self.sae, asked)

    def build(self, build: Build) -> None:
        from sae_pipeline.analysis.evaluation.build import evaluate

        with self.opened(build) as (sae, sources, traces):
            further = {name: replace(sources[name], share=1.0) for name in self.config.eval_data}
            own = {name: sources[name] for name in self.config.sources}
            evaluate(build.draft(self.key), sae, self.config, own, further, traces, build.runtime)


def _unflattered(cause: str, name: str, description: str) -> Check:
    def judge(manifest: Manifest) -> Verdict:
        warnings = FvuDiagnostics.of(manifest).flattery.get(cause, [])
        return not warnings, " ".join(warnings).removesuffix(".") or description.removesuffix(".")

    return Check(name, description, judge, "warn")


def _threshold(key: str, limit: float | None) -> Check:
    bound, _, metric = key.partition("_")

    def judge(manifest: Manifest) -> Verdict:
        if limit is None:
            return True, f"The project file sets no `{key}`"
        value = Measured.of(manifest).metrics.get(metric)
        if value is None:
            return False, f"{metric} was not measured (metrics.json says why). Remove `{key}`"
        passed = value <= limit if bound == "max" else value >= limit
        return passed, f"{metric} is {value:.4f}, and `{key}` is {limit:g}"

    demand = f"{metric} is at {'most' if bound == 'max' else 'least'}"
    return Check(
        key,
        f"{demand} `{key}`, if the project file sets that.",
        judge,
        "block",
        fix="Improve the SAE, or change the threshold.",
        limit="" if limit is None else f"{demand} {limit:.12g}.",
    )
