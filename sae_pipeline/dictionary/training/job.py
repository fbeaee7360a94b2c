"""All that a training needs, in a form that another process can read."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel

from sae_pipeline.config.saes import SaeConfig
from sae_pipeline.models.adapter import ModelSpec

ERROR = "error.json"
"""In a job's folder: why it failed, where that was beside other jobs."""


class SeenUnits(BaseModel):
    path: Path
    digest: str


class Update(BaseModel):
    """What has changed since the SAE that a training continues."""

    number: int
    """Counted from 1 after each whole training."""
    new: dict[str, float]
    """The share of each source's rows that it has not trained on."""
    seen: dict[str, SeenUnits]
    """For the sources where that is known, and some may be old."""
    labelled: list[int] = []
    """The latents that a person has named. They are never restarted."""
    coefficient: float | None = None
    """The sparsity penalty's, as it ended."""
    fvu_before: float | None = None
    """A crosscoder's, if the weights of one of its models have changed since."""

    def new_fraction(self, config: SaeConfig) -> float:
        quotas = config.quotas(batch_size=1)
        return sum(self.new[source] * quota for source, quota in quotas.items()) / sum(quotas.values())


class Job(BaseModel):
    config: SaeConfig
    memmaps: dict[str, Path]
    """The version folder of each site."""
    folder: Path
    """Where it works. Its name is a fingerprint, so other data or settings never find its state."""
    project_root: Path
    named_code: list[str] = []
    """What the checkpoint that it starts from may import."""
    metadata: dict[str, Any]
    starts: list[Path] = []
    """The checkpoint that it starts from, or one for each layer of a cross-layer transcoder."""
    update: Update | None = None
    is_split: bool = False
    """Whether its latents are shared out among the ranks."""


class StreamedSet(BaseModel):
    spec: ModelSpec
    dataset: Path
    """Its version folder."""


class Pass(BaseModel):
    """SAEs that train on one run of their streamed sets' models."""

    jobs: dict[str, Job]
    shares: list[list[str]]
    """The jobs of each rank. Those that are split come first, and are in every share."""
    sets: dict[str, StreamedSet]


class Launch(BaseModel):
    """Work for the ranks of one machine or several, and where they meet."""

    work: Job | Pass
    nodes: int
    devices: int
    """On each machine."""
    first_machine: str
    host: str
    port: int
