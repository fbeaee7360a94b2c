"""What an asset should be made from, and whether its published version was."""

from typing import Any

from sae_pipeline import user_code
from sae_pipeline.config.activations import ArraySet, HarvestedSet
from sae_pipeline.config.datasets import TextDataset
from sae_pipeline.config.project import Project
from sae_pipeline.config.sources import raw_source
from sae_pipeline.errors import StoreError
from sae_pipeline.planning.graph import STAGE_VERSIONS, Node
from sae_pipeline.planning.identities import Identities
from sae_pipeline.store.artifact import Artifact
from sae_pipeline.store.digests import fingerprint
from sae_pipeline.store.manifest import Manifest
from sae_pipeline.store.store import Store


def wanted_manifest(node: Node, parents: dict[str, Artifact], identities: Identities) -> Manifest:
    """The start of the manifest that a build would publish now. It needs no model, and no torch."""
    inputs = {key: parent_input(node, parent.manifest) for key, parent in parents.items()}
    return manifest_for(node, inputs | outside_inputs(node, identities))


def manifest_for(node: Node, inputs: dict[str, str]) -> Manifest:
    stage = {"stage": f"{node.stage} {STAGE_VERSIONS[node.stage]}"}
    return Manifest(node.key, fingerprint(stage, node.settings, inputs), inputs | stage, node.settings)


def outside_inputs(node: Node, identities: Identities) -> dict[str, str]:
    """Inputs that are not assets: raw files, tokenizers, models and the user's code."""
    project = identities.project
    if node.stage == "files":
        return {"raw files": identities.scan(node.key, raw_source(project, node.name))}
    if node.stage == "datasets" and isinstance(dataset := project.datasets[node.name], TextDataset):
        return {
            "tokenizer": identities.tokenizer(dataset.tokenizer, dataset.revision, f"datasets.{node.name}.tokenizer")
        }
    if node.stage == "shards" and isinstance(config := project.activations[node.name], HarvestedSet):
        return {"model": identities.model(config, f"activations.{node.name}")}
    if node.stage == "memmaps" and isinstance(arrays := project.activations[node.name], ArraySet):
        return {"location": fingerprint(arrays.arrays[node.site].path)}
    if node.stage == "saes" and user_code.is_reference(reference := project.saes[node.name].architecture):
        return {"architecture": identities.code(reference)}
    return {}


def parent_input(node: Node, parent: Manifest) -> str:
    """Depends on no more of the parent than the child reads."""
    if node.stage == "memmaps":
        if node.site not in parent.parts:
            raise StoreError(f"{parent.key} was built without the site {node.site!r}. Materialize it first.")
        return parent.parts[node.site]
    if node.stage == "saes":
        return fingerprint(parent.parts["train"], parent.parts["val"])
    return parent.fingerprint


def why_stale(project: Project, store: Store, wanted: Manifest, current: Artifact | None) -> str | None:
    """The reason to build, or None if the published version is the wanted one and is whole."""
    if current is None:
        return "not built yet"
    if current.manifest.fingerprint != wanted.fingerprint:
        return _differences(current.manifest, wanted)
    if damaged := sorted(store.known_damage(current)):
        return f"damaged: {', '.join(damaged[:3])}"
    stage, name = wanted.key.split("/")[:2]
    if stage == "shards" and not wanted.config.get("keep_shards", True):
        for site in project.activations[name].sites:
            memmap = store.current(f"memmaps/{name}/{site}")
            made_from = memmap.manifest.inputs.get(wanted.key) if memmap else None
            if memmap is None or made_from != current.manifest.parts[site] or store.known_damage(memmap):
                return f"memmaps/{name}/{site} needs rows that were not kept"
    return None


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
