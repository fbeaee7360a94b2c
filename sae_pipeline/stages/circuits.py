"""`circuits/<name>`: which features led the model to its next token, checked in the real model."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from sae_pipeline.config.project import Project
from sae_pipeline.engine.pipeline.checks import NOT_EMPTY, Check, Verdict
from sae_pipeline.engine.pipeline.stage import Build, Node, Stage
from sae_pipeline.engine.store.artifact import Artifact
from sae_pipeline.engine.store.details import Measured
from sae_pipeline.engine.store.digests import fingerprint
from sae_pipeline.engine.store.manifest import Manifest
from sae_pipeline.errors import ConfigError
from sae_pipeline.stages.saes.as_parent import check_code_unchanged, open_checkpoint, version_of

LEAST_FAITHFULNESS = 0.5
_FIGURES = ("replacement", "completeness", "faithfulness", "probability", "nodes", "edges")


class Circuits(Stage):
    name = "circuits"
    order = 8.1
    icon = "html"

    def nodes(self, project: Project) -> Iterator[Node]:
        return (CircuitNode(name, project) for name in project.circuits)


STAGE = Circuits()


def _is_faithful(manifest: Manifest) -> Verdict:
    faithfulness = Measured.of(manifest).metrics.get("faithfulness")
    if faithfulness is None:
        return False, "The graph has too few features to be checked"
    return faithfulness >= LEAST_FAITHFULNESS, f"Its faithfulness is {faithfulness:.2f}"


FAITHFUL = Check("faithful", "The real model responds to ablations as the graph predicts.", _is_faithful, "warn")


class CircuitNode(Node):
    description = "An attribution graph: which features led the model to its next token."
    devices = 1

    def __init__(self, name: str, project: Project) -> None:
        self._config = project.circuits[name]
        self._saes = project.transcoders_of(self._config.transcoders)
        parents = [f"{stage}/{sae}" for stage in ("saes", "features", "labels") for sae in self._saes]
        super().__init__(STAGE, name, self._config.settings(), parents)
        self.edges = tuple(f"labels/{sae}" for sae in self._saes)
        self.where = f"circuits.{name}"

    def parent_input(self, parent: Manifest) -> str:
        return version_of(parent)

    def checks(self) -> list[Check]:
        return [NOT_EMPTY, FAITHFUL]

    def metadata(self, artifact: Artifact) -> dict[str, Any]:
        return {"circuit": Path("index.html")} | super().metadata(artifact)

    def build(self, build: Build) -> None:
        from sae_pipeline.analysis.circuits.tracer import Tracer
        from sae_pipeline.analysis.features.reader import Features
        from sae_pipeline.web.circuit import metrics_of, write_circuit

        check_code_unchanged(build, self.key, [f"saes/{name}" for name in self._saes])
        with build.runtime.lease(1) as (device, *_):
            saes = {name: open_checkpoint(build, f"saes/{name}").to(device) for name in self._saes}
            for name, sae in saes.items():
                features = partial(Features, build.parent(f"features/{name}"), build.parent(f"labels/{name}"))
                sae.home = replace(sae.home, find_features=features)
            try:
                tracer = Tracer(saes, runtime=build.runtime)
                graph = tracer.trace(self._config.every_prompt, self._config.target)
            except ConfigError as error:
                raise ConfigError(f"{self.where}: {error}") from error
        graph = graph.prune()
        draft = build.draft(self.key)
        version = fingerprint([version_of(build.parent(f"saes/{name}").manifest) for name in self._saes])
        write_circuit(graph, draft.folder, self.name, {"name": self._config.transcoders, "version": version})
        metrics = metrics_of(graph)
        Measured(metrics={key: metrics[key] for key in _FIGURES if metrics[key] is not None}).add_to(draft.manifest)
        draft.manifest.work = {"computed": graph.traced_features, "reused": 0}
