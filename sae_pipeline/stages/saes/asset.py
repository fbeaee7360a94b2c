"""What the training step and the estimates know of an SAE's asset."""

from collections.abc import Sequence

from sae_pipeline.config.project import Project
from sae_pipeline.engine.pipeline.stage import Node, Stage


class SaeAsset(Node):
    def __init__(self, stage: Stage, name: str, project: Project) -> None:
        config = project.saes[name]
        self.streamed = project.streamed_sets(name)
        """The sets whose model runs while it trains."""
        memmaps = tuple(f"memmaps/{site}" for site in config.sites)
        run_sets = [*self.streamed, *([config.sources[0].partition("/")[0]] if config.kl_tokens else [])]
        names = filter(None, (project.activations[each].dataset_name() for each in run_sets))
        datasets = dict.fromkeys(f"datasets/{each}" for each in names)
        start = [f"saes/{each}" for each in project.starts_of(name)]
        super().__init__(stage, name, config.settings(), [*memmaps, *start, *datasets])
        # A streamed site's fingerprint covers the items that it will read.
        self.fingerprinted = self.edges = (*memmaps, *start)
        self.config = config
        self.project = project
        self.where = f"saes.{name}"
        self.trained_together: Sequence[SaeAsset] = [self]
        """The SAEs of its step."""
        self.machines = 1 if config.checkpoint else project.cluster_of(name).nodes
        self.devices = max([config.devices, *(each.leased_devices for each in self.streamed.values())])
