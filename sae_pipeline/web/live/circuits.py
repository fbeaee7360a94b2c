"""Tracing prompts for the server, and intervening on their graphs."""

import secrets
import shutil
import tempfile
from pathlib import Path
from typing import Annotated, Any

import torch
from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, NonNegativeInt

from sae_pipeline.analysis.circuits.interventions import Change
from sae_pipeline.analysis.circuits.tracer import MOST_TOKENS, Tracer
from sae_pipeline.engine.store.digests import fingerprint
from sae_pipeline.engine.store.store import Store
from sae_pipeline.errors import ConfigError, suggest
from sae_pipeline.models.tokens import read_token
from sae_pipeline.web.circuit import write_circuit
from sae_pipeline.web.live.edition import Sources

_MOST_KEPT = 20
_TOKENS_SHOWN = 5


class Trace(BaseModel):
    model_config = ConfigDict(extra="forbid")

    transcoders: str
    prompt: str
    target: str = ""


class Intervene(BaseModel):
    model_config = ConfigDict(extra="forbid")

    name: str
    version: str
    """These two are the transcoders', as the graph's page has them."""
    ids: Annotated[list[NonNegativeInt], Field(min_length=2, max_length=MOST_TOKENS)]
    changes: list[tuple[NonNegativeInt, NonNegativeInt, NonNegativeInt, FiniteFloat]]
    shown: NonNegativeInt
    """A token that the answer has, however unlikely."""


class Circuits:
    """One set of transcoders is open at a time. Hold the library's `model_lock` to trace or to intervene."""

    def __init__(self, sources: Sources) -> None:
        self._sources = sources
        self._open: tuple[str, Tracer] | None = None
        self._scratch = tempfile.TemporaryDirectory()
        self._traced: dict[str, Path] = {}

    def transcoders(self) -> list[str]:
        """The names of those that are built."""
        project = self._sources.project()
        store = Store(project.store_path)
        sets = {name: project.transcoders_of(name) for name in project.transcoder_sets()}
        return [name for name, saes in sets.items() if all(store.current(f"saes/{each}") for each in saes)]

    def built(self) -> list[str]:
        """The names of the project's circuits that are built."""
        project = self._sources.project()
        return [name for name in project.circuits if Store(project.store_path).current(f"circuits/{name}")]

    def file(self, name: str, file: str) -> Path | None:
        """Of one of the project's circuits, or of a prompt that was traced here."""
        if name in self._traced:
            files = {path.relative_to(self._traced[name]).as_posix(): path for path in self._traced[name].rglob("*.*")}
            return files.get(file)
        if name not in (names := self.built()):
            raise ConfigError(f"The project has no circuit {name!r}. {suggest(name, names)}")
        circuit = Store(self._sources.project().store_path).require(f"circuits/{name}")
        return circuit.checked(file, deep=False) if file in circuit.manifest.files else None

    def _tracer(self, name: str) -> tuple[Tracer, str]:
        """With the transcoders' version."""
        project = self._sources.project()
        if not project.transcoders_of(name):
            raise ConfigError(f"The project has no transcoders {name!r}. {suggest(name, project.transcoder_sets())}")
        store = Store(project.store_path)
        saes = {each: store.require(f"saes/{each}") for each in project.transcoders_of(name)}
        version = fingerprint([self._sources.version_of(each.manifest) for each in saes.values()])
        with_labels = fingerprint(version, [str(store.current_version(f"labels/{each}")) for each in saes])
        if not self._open or self._open[0] != with_labels:
            self._open = None  # or two models would be in memory
            self._open = (with_labels, Tracer({key: self._sources.load_sae(each.folder) for key, each in saes.items()}))
        return self._open[1], version

    def trace(self, asked: Trace) -> dict[str, Any]:
        tracer, version = self._tracer(asked.transcoders)
        graph = tracer.trace([asked.prompt], [asked.target] if asked.target else []).prune()
        name = f"traced-{secrets.token_hex(4)}"  # no asset's name has a hyphen
        folder = Path(self._scratch.name, name)
        folder.mkdir()
        write_circuit(graph, folder, name, {"name": asked.transcoders, "version": version})
        self._traced[name] = folder
        for old in list(self._traced)[:-_MOST_KEPT]:
            shutil.rmtree(self._traced.pop(old))
        return {"url": f"/circuits/{name}/index.html"}

    def intervene(self, asked: Intervene) -> dict[str, Any]:
        tracer, version = self._tracer(asked.name)
        if version != asked.version:
            raise ConfigError("The transcoders have been trained again since this graph was made. Trace it again.")
        changes = [Change(*each) for each in asked.changes]
        tracer.check_fit([*asked.ids, asked.shown], changes, len(asked.ids))
        before, after = tracer.probabilities(asked.ids, changes)
        tokens = dict.fromkeys([asked.shown, *torch.maximum(before, after).topk(_TOKENS_SHOWN).indices.tolist()])
        return {"tokens": [(read_token(tracer.tokenizer, at), float(before[at]), float(after[at])) for at in tokens]}
