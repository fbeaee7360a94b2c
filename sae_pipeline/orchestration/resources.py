"""What the Launchpad offers: only settings that cannot change a result, since an override leaves an asset fresh."""

import logging
from contextlib import AbstractContextManager
from pathlib import Path

import dagster as dg
from pydantic import Field

from sae_pipeline.engine.pipeline import devices

GPU = "sae_gpu"
OPTIONS = "sae_options"


class GpuResource(dg.ConfigurableResource):  # type: ignore[type-arg]
    """Leases a device to each step that harvests, trains or evaluates, so that two never share one."""

    device: str = Field(default="auto", description="auto (CUDA, then MPS, then the CPU), cuda, cuda:N, mps or cpu.")

    def lease(self, count: int, store: Path, log: logging.Logger) -> AbstractContextManager[list[str]]:
        return devices.lease(self.device, count, store, log)


class BuildOptions(dg.ConfigurableResource):  # type: ignore[type-arg]
    """How the selected assets are built."""

    workers: int = Field(default=0, description="Threads that tokenize and decode. 0 uses every core.")
    force: bool = Field(
        default=False, description="Build the selected assets from nothing, even if they are up to date."
    )
