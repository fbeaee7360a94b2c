"""The definitions that `dagster -m sae_pipeline` and `workspace.yaml` load."""

from sae_pipeline.demo import current_project
from sae_pipeline.orchestration.assembly import project_definitions

defs = project_definitions(current_project(), own_executor=True)
