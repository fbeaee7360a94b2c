"""One module for each kind of asset, and the table of them all."""

from sae_pipeline.config.project import Project
from sae_pipeline.pipeline.graph import Pipeline
from sae_pipeline.pipeline.stage import Stage
from sae_pipeline.stages import datasets, evals, features, files, labels, memmaps, reports, saes, shards

STAGES: list[Stage] = [
    files.STAGE,
    datasets.STAGE,
    shards.STAGE,
    memmaps.STAGE,
    saes.STAGE,
    evals.STAGE,
    features.STAGE,
    labels.STAGE,
    reports.STAGE,
]


def pipeline_of(project: Project) -> Pipeline:
    return Pipeline(project, STAGES)
