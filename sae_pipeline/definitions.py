"""The definitions that `dagster -m sae_pipeline` and `workspace.yaml` load."""

from sae_pipeline.config.finding import current_project
from sae_pipeline.orchestration.assembly import project_definitions
from sae_pipeline.stages import pipeline_of

defs = project_definitions(pipeline_of(current_project()), own_executor=True)
