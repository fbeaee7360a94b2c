"""What an asset should be made from, and whether its published version was."""

from collections.abc import Mapping
from typing import Any

from sae_pipeline.errors import StoreError
from sae_pipeline.identities import Identities
from sae_pipeline.pipeline.stage import Node
from sae_pipeline.store.artifact import Artifact
from sae_pipeline.store.digests import fingerprint
from sae_pipeline.store.manifest import Manifest
from sae_pipeline.store.store import Store

NOT_BUILT = "not built yet"
RETRY = "some files could not be read last time"


def wanted_manifest(node: Node, parents: Mapping[str, Manifest], identities: Identities) -> Manifest:
    """The start of the manifest that a build would publish now. It needs no model, and no torch."""
    inputs = {key: node.parent_input(parents[key]) for key in node.fingerprinted} | node.outside_inputs(identities)
    stage = {"stage": f"{node.stage.name} {node.stage.version}"}
    return Manifest(node.key, fingerprint(stage, node.settings, inputs), inputs | stage, node.settings)


def why_stale(store: Store, wanted: Manifest, current: Artifact | None) -> str | None:
    """The reason to build, or None if the published version is the wanted one and is whole."""
    if current is None:
        return NOT_BUILT
    incomplete = current.manifest.stands_in_for(wanted)
    if current.manifest.fingerprint != wanted.fingerprint and not incomplete:
        return _differences(current.manifest, wanted)
    if damaged := sorted(store.known_damage(current)):
        return f"damaged: {', '.join(damaged[:3])}"
    return RETRY if incomplete else None


def check_parents_agree(node: Node, graph: Mapping[str, Node], parents: Mapping[str, Manifest]) -> None:
    """Refuses a parent that was made from an older version of another, such as a checkpoint from other rows."""
    for key, parent in parents.items():
        for other in parents.keys() & parent.inputs.keys():
            if parent.inputs[other] != graph[key].parent_input(parents[other]):
                raise StoreError(f"{node.key}: {key} is out of date, since {other} has changed. Materialize '*'.")


def _differences(old: Manifest, new: Manifest) -> str:
    before, after = _flatten(old.config), _flatten(new.config)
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
