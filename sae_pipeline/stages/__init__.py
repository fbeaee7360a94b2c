"""One module for each kind of asset, and the table of them all."""

from sae_pipeline.config.project import Project
from sae_pipeline.engine.pipeline.graph import Pipeline
from sae_pipeline.engine.pipeline.stage import Stage
from sae_pipeline.stages import circuits, datasets, evals, features, files, labels, memmaps, reports, shards, studies
from sae_pipeline.stages.known_faults.verdicts import known_fault
from sae_pipeline.stages.saes import stage as saes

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
    studies.STAGE,
    circuits.STAGE,
]


def pipeline_of(project: Project) -> Pipeline:
    return Pipeline(project, STAGES, known_fault)
