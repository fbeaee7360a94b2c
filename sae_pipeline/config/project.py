"""A loaded project, and the top-level keys of its file."""

import fnmatch
from dataclasses import dataclass
from pathlib import Path
from typing import Literal
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from pydantic import JsonValue, field_validator

from sae_pipeline.config import user_code
from sae_pipeline.config.activations import HarvestedSet
from sae_pipeline.config.circuits import Circuit
from sae_pipeline.config.cluster import Cluster
from sae_pipeline.config.datasets import Dataset
from sae_pipeline.config.fields import Count, NonNegative, Positive, Section, Text
from sae_pipeline.config.paths import resolve_path
from sae_pipeline.config.raw_files import RawFiles
from sae_pipeline.config.saes import SaeConfig
from sae_pipeline.config.sets import ActivationSet
from sae_pipeline.config.studies import Study


class Schedule(Section):
    cron: Text = "0 * * * *"
    """When the schedule looks for changes."""
    timezone: Text = "UTC"
    """The cron expression's time zone."""
    enabled: bool = True
    """Whether the schedule is on until it is switched in the UI."""
    sensor: bool = False
    """Whether the sensor is on until it is switched in the UI."""
    sensor_seconds: Count = 60
    """How often the sensor looks for changes."""
    settle_seconds: NonNegative = 30
    """How long a folder must have been quiet before it is built."""
    max_attempts: Count = 3
    """Automatic runs for one change before giving up."""

    @field_validator("timezone")
    @classmethod
    def _known_zone(cls, name: str) -> str:
        try:
            ZoneInfo(name)
        except (ZoneInfoNotFoundError, ValueError, OSError):
            raise ValueError(f"{name!r} is not a time zone; use a name such as Europe/Paris") from None
        return name


class Compute(Section):
    executor: Literal["local", "celery"] = "local"
    """`local`, or `celery` to run steps on workers that share the store."""
    max_concurrent: Count | None = None
    """Local steps that run at once."""
    device_memory_gb: Positive | None = None
    """What one device has for training, in place of what it reports."""
    slurm: dict[str, JsonValue] = {}
    """For `sae-pipeline submit`: submitit's Slurm settings, such as `partition`, `time` and `gpus_per_node`."""
    celery: dict[str, JsonValue] = {}
    """dagster-celery's executor config, such as `broker` and `backend`."""
    gpu_queue: Text = "gpu"
    """The Celery queue of steps that use a device."""
    gpu_pool: Text | None = None
    """A Dagster pool that steps with a device join."""
    gpu_resource: Text = "nvidia.com/gpu"
    """The Kubernetes resource that steps with a device ask for."""


class General(Section):
    store: Text = "artifacts"
    """The folder that holds every artifact."""
    segment_mb: Positive = 256
    """The size at which a segment is finished, and so safe from a crash."""
    schedule: Schedule = Schedule()
    compute: Compute = Compute()
    datasets: dict[str, object] = {}
    activations: dict[str, object] = {}
    saes: dict[str, object] = {}
    studies: dict[str, object] = {}
    circuits: dict[str, object] = {}


@dataclass(frozen=True)
class Project:
    file: Path
    general: General
    datasets: dict[str, Dataset]
    activations: dict[str, ActivationSet]
    saes: dict[str, SaeConfig]
    """Sweeps are expanded: each variant is an entry."""
    sweeps: dict[str, dict[str, dict[str, JsonValue]]]
    """The swept values, by sweep and variant."""
    studies: dict[str, Study]
    circuits: dict[str, Circuit]

    @property
    def root(self) -> Path:
        return self.file.parent

    @property
    def store_path(self) -> Path:
        return self.path(self.general.store)

    @property
    def segment_bytes(self) -> int:
        return int(self.general.segment_mb * 1e6)

    @property
    def device_memory(self) -> int | None:
        stated = self.general.compute.device_memory_gb
        return None if stated is None else round(stated * 1e9)

    def path(self, text: str) -> Path:
        return resolve_path(self.root, text)

    def readers(self, dataset: str) -> list[HarvestedSet]:
        """The sets that run a dataset through a model."""
        sets = self.activations.values()
        return [each for each in sets if isinstance(each, HarvestedSet) and each.dataset == dataset]

    def streamed_sets(self, sae: str) -> dict[str, HarvestedSet]:
        """Those whose model runs while the SAE trains."""
        if self.saes[sae].checkpoint:
            return {}
        sets = {name: self.activations[name] for name in (each.partition("/")[0] for each in self.saes[sae].sites)}
        return {name: each for name, each in sets.items() if isinstance(each, HarvestedSet) and each.is_streamed}

    def cluster_of(self, sae: str) -> Cluster:
        """The machines that it trains on: the most that it or any of its streamed sets asks for."""
        asked = [self.saes[sae].cluster, *(each.cluster for each in self.streamed_sets(sae).values())]
        return Cluster.largest(asked)

    def sources_of(self, study: str) -> list[str]:
        """The `set/site` of each corpus that it reads."""
        return self.studies[study].between or self.saes[self.studies[study].sae].sources

    def datasets_of(self, study: str) -> list[str]:
        """In the order of its sources."""
        return [str(self.activations[source.partition("/")[0]].dataset_name()) for source in self.sources_of(study)]

    def transcoders_of(self, name: str) -> list[str]:
        """The SAEs that stand in for a model's MLPs under that name or pattern, by layer. Empty if there are none."""
        if name in self.saes:
            return [name] if self.saes[name].cross_layer else []
        layers = {variant: values.get("layer") for each in self.sweeps.values() for variant, values in each.items()}
        found = list(self.sweeps.get(name) or fnmatch.filter(layers, name))
        numbers = {layers[each] for each in found if self.saes[each].target} - {None}
        return found if len(numbers) == len(found) else []

    def transcoder_sets(self) -> list[str]:
        """The names that a prompt can be traced with."""
        return [name for name in (*self.sweeps, *self.saes) if self.transcoders_of(name)]

    def starts_of(self, sae: str) -> list[str]:
        """The SAEs of this project that its `init_from` names. A cross-layer transcoder has one for each layer."""
        start = self.saes[sae].init_from or ""
        if self.saes[sae].cross_layer:
            return self.transcoders_of(start)
        return [start] if start in self.saes else []

    def ancestors(self, sae: str) -> list[str]:
        """The SAEs of this project that it starts from, nearest first. A circle ends with one that is listed twice."""
        chain = [sae]
        while (starts := self.starts_of(chain[-1])) and chain.count(chain[-1]) == 1:
            chain.append(starts[0])
        return chain[1:]

    def named_code(self) -> list[str]:
        """Every `module:name` of the user's own code that the project file has."""
        models = [each.model for each in self.activations.values() if isinstance(each, HarvestedSet)]
        architectures = [each.architecture for each in self.saes.values()]
        return sorted(set(filter(user_code.is_reference, models + architectures)))

    def raw_files(self) -> dict[str, RawFiles]:
        """By the name of the dataset or the imported set."""
        found = {name: each.raw_files(self.root, f"datasets.{name}") for name, each in self.datasets.items()}
        for name, config in self.activations.items():
            files = config.raw_files(self.root, f"activations.{name}")
            if files:
                found[name] = files
        return found
