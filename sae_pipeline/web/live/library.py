"""The project's current reports, and the SAE and model behind each. A rebuild is seen at the next request."""

import threading

from sae_pipeline.analysis.details import ReportDetails
from sae_pipeline.analysis.inference.attached import Attached
from sae_pipeline.analysis.labels import people
from sae_pipeline.engine.store.artifact import Artifact
from sae_pipeline.engine.store.store import Store
from sae_pipeline.errors import ConfigError, StoreError, suggest
from sae_pipeline.models.loading import is_diffusion
from sae_pipeline.web.live.circuits import Circuits
from sae_pipeline.web.live.edition import Edition, Sources

_MOST_OPEN = 3


class Library:
    def __init__(self, sources: Sources) -> None:
        self._sources = sources
        self._project = sources.project()
        self._opening = threading.RLock()
        self._reports: dict[str, Artifact] = {}
        self._editions: dict[str, Edition] = {}
        self._model_identity: tuple[str, str] | None = None
        self._probes: dict[tuple[Edition, str], Attached] = {}
        self.circuits = Circuits(sources)
        self.model_lock = threading.RLock()
        """Whoever uses a probe holds it."""

    def names(self) -> list[str]:
        """Of the sweeps and SAEs that have a report, by the project file as it is now."""
        self._project = self._sources.project()
        store = Store(self._project.store_path)
        return [name for name in (*self._project.sweeps, *self._project.saes) if store.current(f"reports/{name}")]

    def studies(self) -> list[str]:
        """Those that are built, by the project file as it is now."""
        self._project = self._sources.project()
        store = Store(self._project.store_path)
        return [name for name in self._project.studies if store.current(f"studies/{name}")]

    def study(self, name: str) -> Artifact:
        names = self.studies()
        if name not in names:
            raise ConfigError(f"The project has no study {name!r}. {suggest(name, names)}")
        return Store(self._project.store_path).require(f"studies/{name}")

    def is_sweep(self, name: str) -> bool:
        return name in self._project.sweeps

    def report(self, name: str) -> Artifact:
        with self._opening:
            if name not in self._project.saes and not self.is_sweep(name) and name not in (names := self.names()):
                raise ConfigError(f"The project has no report {name!r}. {suggest(name, names)}")
            store = Store(self._project.store_path)
            known = self._reports.get(name)
            if known is None or known.folder != store.current_version(f"reports/{name}"):
                self._reports[name] = store.require(f"reports/{name}")
            return self._reports[name]

    def edition(self, name: str) -> Edition:
        """The last few stay open."""
        with self._opening:
            report = self.report(name)
            if self.is_sweep(name):
                raise ConfigError(f"{name} is a sweep. Open one of its SAEs.")
            known = self._editions.pop(name, None)
            if known is None or known.report is not report:
                known = self._open(name, report)
            self._editions = dict(list(self._editions.items())[1 - _MOST_OPEN :]) | {name: known}
            return known

    def _open(self, name: str, report: Artifact) -> Edition:
        rebuild = "Run `sae-pipeline build`, and reload."
        if not ReportDetails.of(report).stamp:
            raise StoreError(f"reports/{name} is out of date. {rebuild}")
        store = Store(self._project.store_path)
        parents = {}
        for stage in ("saes", "features", "labels"):
            key = f"{stage}/{name}"
            wanted = report.manifest.inputs[key]
            versions = (
                each for each in store.readable_versions(key) if self._sources.version_of(each.manifest) == wanted
            )
            parent = next(versions, None)
            if parent is None:
                raise StoreError(f"{key} has changed since its report was built. {rebuild}")
            parents[stage] = parent
        return Edition(report, parents, self._project.root / f"{name}{people.SUFFIX}", self._sources)

    def probe(self, edition: Edition, source: str) -> Attached:
        """Hold `model_lock`. Only one model is in memory, and all its SAEs share it."""
        if (edition, source) not in self._probes:
            provenance = edition.inputs[source]
            spec = provenance.spec(edition.sae.home.project_root)
            identity = (provenance.identity, provenance.kind)
            can_share = identity == self._model_identity and spec.config.is_pretrained and not is_diffusion(spec)
            model = next((each.model for each in self._probes.values()), None) if can_share else None
            for key in list(self._probes):
                if model is None or key[0] not in self._editions.values():
                    del self._probes[key]
            self._probes[edition, source] = edition.sae.attach(model, source=source)
            self._model_identity = identity
        return self._probes[edition, source]
