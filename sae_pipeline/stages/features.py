"""`features/<name>`: each feature's statistics, examples, promoted tokens and neighbours."""

from collections.abc import Iterator

from sae_pipeline.analysis.details import FeatureDetails
from sae_pipeline.config.project import Project
from sae_pipeline.engine.pipeline.stage import Build, Estimate, Estimating, Node, Stage
from sae_pipeline.engine.store.manifest import Manifest
from sae_pipeline.stages.sae_reader import SaeReader
from sae_pipeline.stages.saes.as_parent import check_code_unchanged, open_checkpoint
from sae_pipeline.stages.saes.estimates import Forecast, estimate_features

_MOST_OTHER_SEEDS = 7


class Features(Stage):
    name = "features"
    order = 6.1
    icon = "parquet"
    version = 3

    def nodes(self, project: Project) -> Iterator[Node]:
        others: dict[str, list[str]] = {}
        for variants in project.sweeps.values():
            alike: dict[str, list[str]] = {}
            for name, values in variants.items():
                alike.setdefault(repr(values | {"seed": None}), []).append(name)
            others |= {name: [each for each in names if each != name] for names in alike.values() for name in names}
        return (FeatureNode(name, others.get(name, [])[:_MOST_OTHER_SEEDS], project) for name in project.saes)


STAGE = Features()


class FeatureNode(SaeReader):
    description = "Each feature's statistics, examples, promoted tokens and neighbours, in Parquet."
    less_disk = "lower `latents` or `report_rows`"
    facts = ("latents", "alive", "rows", "rare_rows", "own_features", "artefacts")

    def __init__(self, name: str, other_seeds: list[str], project: Project) -> None:
        self._others = [f"saes/{each}" for each in other_seeds]
        settings = project.saes[name].model_dump(include={"report_rows", "rare_rows"})
        self._runs_model = project.saes[name].eval_items > 0
        settings |= {} if self._runs_model else {"runs_model": False}
        super().__init__(STAGE, name, settings, project, self._others)
        self.edges = (self.checkpoint, *self._others)  # the SAE has its rows as parents, so more would only tangle

    def estimate(self, asked: Estimating) -> Estimate:
        return estimate_features(self.sae, asked)

    def describe(self, current: Manifest) -> Estimate:
        return Estimate(size=current.size, forecast=Forecast(FeatureDetails.of(current).alive))

    def build(self, build: Build) -> None:
        from sae_pipeline.analysis.features.build import build_features
        from sae_pipeline.analysis.features.corpus import Corpus
        from sae_pipeline.analysis.features.lineage import read_latents

        check_code_unchanged(build, self.key, self._others)
        latents = read_latents(build.parent(self.checkpoint))
        others = (open_checkpoint(build, key).W_dec for key in self._others)
        with self.opened(build) as (sae, sources, traces):
            corpus = Corpus(sources, traces, self.config.report_rows, self.config.rare_rows)
            sites = {site: traces[site] for site in self.config.paired(self.config.sources[0])}
            build_features(
                build.draft(self.key), sae, corpus, sites, latents, others, build.runtime, runs_model=self._runs_model
            )
