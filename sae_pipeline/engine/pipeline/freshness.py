"""What an asset should be made from, and whether its published version was."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from sae_pipeline.engine import migration
from sae_pipeline.engine.identities import Identities
from sae_pipeline.engine.pipeline.graph import Pipeline
from sae_pipeline.engine.pipeline.stage import Node
from sae_pipeline.engine.store.artifact import Artifact
from sae_pipeline.engine.store.manifest import WANTED, Manifest, fingerprint_of
from sae_pipeline.errors import PipelineError, StoreError

NOT_BUILT = "not built yet"
RETRY = "some files could not be read last time"


def wanted_manifest(node: Node, parents: Mapping[str, Manifest], identities: Identities) -> Manifest:
    """The start of the manifest that a build would publish now. It needs no model, and no torch."""
    inputs = {key: node.parent_input(parents[key]) for key in node.fingerprinted} | node.outside_inputs(identities)
    inputs["stage"] = f"{node.stage.name} {node.stage.version}"
    return Manifest(node.key, fingerprint_of(inputs, node.settings), inputs, node.settings)


def why_stale(pipeline: Pipeline, wanted: Manifest, current: Artifact | None) -> str | None:
    """The reason to build, or None if the published version is the wanted one and is whole."""
    if current is None:
        return NOT_BUILT
    changes = _changes(pipeline, wanted, current.manifest)
    if changes:
        return changes
    damaged = sorted(pipeline.store.known_damage(current))
    if damaged:
        return f"damaged: {', '.join(damaged[:3])}"
    fault = pipeline.known_fault(current)
    if fault:
        return f"an earlier release {fault}"
    return RETRY if WANTED in current.details else None


def _changes(pipeline: Pipeline, wanted: Manifest, stored: Manifest) -> str | None:
    stored = migration.restated(stored, wanted, pipeline.store)
    if stored.fingerprint == wanted.fingerprint or stored.stands_in_for(wanted):
        return None
    return _differences(stored, wanted)


class EditedAssets:
    """Finds assets that an edit of the project file has left behind. New raw files alone leave none behind."""

    def __init__(self, pipeline: Pipeline, identities: Identities) -> None:
        self._pipeline = pipeline
        self._identities = identities
        self._found: dict[str, tuple[str, str] | None] = {}

    def first_up_to(self, key: str) -> tuple[str, str] | None:
        """The earliest such asset among that one and its ancestors, and what has changed."""
        if key not in self._found:
            self._found[key] = self._look(self._pipeline.graph[key])
        return self._found[key]

    def _look(self, node: Node) -> tuple[str, str] | None:
        pipeline = self._pipeline
        store = self._pipeline.store
        current = store.current(node.key)
        if current is None or current.manifest.code_version == pipeline.code_versions[node.key]:
            return None
        earlier = next(filter(None, map(self.first_up_to, node.fingerprinted)), None)
        if earlier:
            return earlier
        stored = current.manifest
        # The edit may have been harmless, as a new site is to the others. Only its inputs can tell.
        wanted = replace(stored, config=node.settings, fingerprint=fingerprint_of(stored.inputs, node.settings))
        if stored.code_version:
            with suppress(PipelineError):  # a step that needs what is missing says so itself
                parents = {key: store.require(key).manifest for key in node.fingerprinted}
                wanted = wanted_manifest(node, parents, self._identities)
        elif migration.restated(stored, wanted, store).config == node.settings:
            return None
        changes = _changes(pipeline, wanted, stored)
        return (node.key, changes) if changes else None


def check_parents_agree(node: Node, graph: Mapping[str, Node], parents: Mapping[str, Manifest]) -> None:
    """Refuses a parent that was made from an older version of another, such as a checkpoint from other rows."""
    for key, parent in parents.items():
        for other in parents.keys() & parent.inputs.keys():
            if parent.inputs[other] != graph[key].parent_input(parents[other]):
                raise StoreError(f"{node.key}: {key} is out of date, since {other} has changed. Materialize '*'.")


def _differences(old: Manifest, new: Manifest) -> str:
    before = _flatten(old.config)
    after = _flatten(new.config)
    changes = [
        f"{key} changed from {before.get(key, 'unset')} to {after.get(key, 'unset')}"
        for key in sorted(before.keys() | after.keys())
        if before.get(key) != after.get(key)
    ]
    changes += [f"{key} changed" for key in new.inputs if old.inputs.get(key) != new.inputs[key]]
    return "; ".join(changes[:4]) or "its inputs changed"


def _flatten(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        flat |= _flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat
