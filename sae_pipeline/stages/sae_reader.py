"""What the stages share that run a trained SAE on its rows and its model."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from sae_pipeline.config.activations import HarvestedSet
from sae_pipeline.config.project import Project
from sae_pipeline.engine.pipeline.stage import Build, Node, Stage
from sae_pipeline.engine.store.manifest import Manifest
from sae_pipeline.stages.saes.as_parent import check_code_unchanged, open_checkpoint, version_of
from sae_pipeline.stages.saes.stage import SaeNode, sae_node

if TYPE_CHECKING:
    from sae_pipeline.analysis.evaluation.sources import Source
    from sae_pipeline.analysis.evaluation.tracing import TracedRows
    from sae_pipeline.dictionary.base import Sae


class SaeReader(Node):
    def __init__(
        self,
        stage: Stage,
        name: str,
        settings: dict[str, Any],
        project: Project,
        also: Sequence[str] = (),
        further: Sequence[str] = (),
    ) -> None:
        """`also` has more parents, and `further` more sources."""
        self.config = project.saes[name]
        self.checkpoint = f"saes/{name}"
        self._project = project
        self._sources = (*self.config.sources, *further)
        sites = (*self._sources, *(site for source in self._sources for site in self.config.paired(source)))
        self._sets = {site: project.activations[site.partition("/")[0]] for site in sites}
        self._datasets = {
            dataset: project.datasets[dataset] for each in self._sets.values() if (dataset := each.dataset_name())
        }
        fingerprinted = (*also, self.checkpoint, *(f"memmaps/{source}" for source in self._sets))
        super().__init__(stage, name, settings, [*fingerprinted, *(f"datasets/{name}" for name in self._datasets)])
        # The memmaps' fingerprints cover the items that they came from, and no others are read.
        self.fingerprinted = fingerprinted
        self.where = f"saes.{name}"
        sets = self._sets.values()
        self._spans = [each.leased_devices for each in sets if isinstance(each, HarvestedSet) and each.device_map]
        self.devices = max([1, *self._spans])

    def parent_input(self, parent: Manifest) -> str:
        return version_of(parent)

    @property
    def sae(self) -> SaeNode:
        return sae_node(self.name, self._project)

    def rows(self, build: Build) -> "tuple[dict[str, Source], dict[str, TracedRows | None]]":
        """Each source's rows, further ones too, and for each site the way back to its model and items."""
        from sae_pipeline.analysis.evaluation.sources import open_source, open_sources
        from sae_pipeline.analysis.evaluation.tracing import trace_rows

        check_code_unchanged(build, self.key, [self.checkpoint])
        memmaps = {site: build.parent(f"memmaps/{site}") for site in self._sets}
        datasets = {name: (config, build.parent(f"datasets/{name}")) for name, config in self._datasets.items()}
        traces = {
            name: trace_rows(memmaps[name], each, datasets, build.identities) for name, each in self._sets.items()
        }
        sources = open_sources(memmaps, self.config)
        sources |= {name: open_source(memmaps, self.config, name) for name in self._sources if name not in sources}
        for name, source in sources.items():
            trace = traces[name]
            traces[name] = trace and trace.of_pairs(source.train, source.held_out)
        return sources, traces

    @contextmanager
    def leased(self, build: Build, traces: "Iterable[TracedRows | None]") -> Iterator[str]:
        """The device for the SAE. The models may use all that are leased."""
        with build.runtime.lease(0 if 0 in self._spans else self.devices) as devices:
            for trace in filter(None, traces):
                trace.batcher.spec = replace(trace.batcher.spec, leased=tuple(devices))
            yield devices[0]

    @contextmanager
    def opened(self, build: Build) -> "Iterator[tuple[Sae, dict[str, Source], dict[str, TracedRows | None]]]":
        """The SAE on a leased device, with its `rows`."""
        sources, traces = self.rows(build)
        with self.leased(build, traces.values()) as device:
            yield open_checkpoint(build, self.checkpoint, device), sources, traces
