"""All that a training needs, in a form that another process can read."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel

from sae_pipeline.config.saes import RECIPE, SaeConfig
from sae_pipeline.models.adapter import ModelSpec

ERROR = "error.json"
"""In a job's folder: why it failed, where that was in another process or beside other jobs."""


class Job(BaseModel):
    config: SaeConfig
    memmaps: dict[str, Path]
    """The version folder of each source."""
    folder: Path
    """Where it works. Its name is a fingerprint, so other data or settings never find its state."""
    project_root: Path
    metadata: dict[str, Any]
    recipe: int = RECIPE


class StreamedSet(BaseModel):
    spec: ModelSpec
    dataset: Path
    """Its version folder."""


class Pass(BaseModel):
    """SAEs that train on one run of their streamed sets' models."""

    jobs: dict[str, Job]
    shares: list[list[str]]
    """The jobs of each device."""
    sets: dict[str, StreamedSet]
