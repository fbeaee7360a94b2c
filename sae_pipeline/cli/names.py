"""From what a user types to a checkpoint, and to the rows that it is judged on."""

import fnmatch
from pathlib import Path
from typing import TYPE_CHECKING

from sae_pipeline.activations.details import MemmapDetails
from sae_pipeline.config.finding import existing_project
from sae_pipeline.engine.hub.layouts import CHECKPOINT_FILES
from sae_pipeline.engine.hub.urls import is_published
from sae_pipeline.engine.identities import Identities
from sae_pipeline.engine.runtime import Runtime
from sae_pipeline.engine.store.artifact import Artifact
from sae_pipeline.engine.store.manifest import MANIFEST
from sae_pipeline.engine.store.store import Store, project_root_of, store_of
from sae_pipeline.errors import ConfigError, StoreError, suggest
from sae_pipeline.stages.saes.as_parent import version_of

if TYPE_CHECKING:
    from sae_pipeline.analysis.evaluation.tracing import TracedRows
    from sae_pipeline.dictionary.base import Sae


def is_checkpoint(given: str) -> bool:
    return given in CHECKPOINT_FILES or any(Path(given, name).exists() for name in (MANIFEST, *CHECKPOINT_FILES))


def named(given: str, stage: str, project: Path | None) -> str:
    """The folder or URL that is given, or else the asset of that name."""
    if len(Path(given).parts) != 1 or is_checkpoint(given) or is_published(given):
        return given
    loaded = existing_project(project)
    name = Path(given).name
    names = [*loaded.saes, *(loaded.sweeps if stage == "reports" else ())]
    if name not in names:
        raise ConfigError(f"{name!r} is no checkpoint's folder, and no SAE of {loaded.file}. {suggest(name, names)}")
    return str(Store(loaded.store_path).require(f"{stage}/{name}").folder)


def several(given: str, project: Path | None) -> dict[str, str]:
    """The folders by name: of a sweep's or the layers' SAEs, of those that a pattern matches, or within a folder."""
    inside = [each for each in sorted(Path(given).glob("*")) if is_checkpoint(str(each))]
    if inside:
        return {each.name: str(each) for each in inside}
    if len(Path(given).parts) != 1 or is_checkpoint(given):
        return {given: given}
    loaded = existing_project(project)
    names = loaded.sweeps.get(given) or fnmatch.filter(loaded.saes, given)
    if not names:
        raise ConfigError(f"{given!r} names no SAE of {loaded.file}. {suggest(given, [*loaded.sweeps, *loaded.saes])}")
    return {name: str(Store(loaded.store_path).require(f"saes/{name}").folder) for name in names}


def report_of(location: str) -> Path | None:
    """The folder of the report on that very version of an SAE, if its store has one."""
    folder = Path(location).expanduser()
    store = store_of(folder) if (folder / MANIFEST).exists() else None
    if store is None:
        return None
    checkpoint = Artifact(folder).manifest
    reports = store.readable_versions(checkpoint.key.replace("saes/", "reports/", 1))
    same = (each for each in reports if each.manifest.inputs.get(checkpoint.key) == version_of(checkpoint))
    return next((each.folder.resolve() for each in same), None)


def own_data(locations: list[str], saes: "list[Sae]") -> list[str]:
    """The folders of the one site, or the paired ones, that those of the SAEs which lie in a store were trained on."""
    stores = [store_of(Path(each).expanduser()) for each in locations]
    found = {
        ",".join(sites): [str(store.require(f"memmaps/{site}").folder) for site in sites]
        for store, sae in zip(stores, saes, strict=True)
        if store
        for sites in sae.metadata.get("paired", {}).values() or ([each] for each in sae.metadata.get("sources", ()))
    }
    if len(found) != 1:
        cause = f"They have several sites ({', '.join(found)})" if found else "Neither SAE lies in a project's store"
        raise ConfigError(f"{cause}. Name the rows to compare them on, with --data SET/SITE.")
    return found.popitem()[1]


def memmap_of(data: str, project: Path | None) -> "tuple[Artifact, TracedRows | None]":
    """With the way back to its model, if its project still has that."""
    from sae_pipeline.analysis.evaluation.tracing import trace_rows

    if Path(data, MANIFEST).exists():
        memmap = Artifact(data).expect("memmaps")
        project = project or project_root_of(memmap.folder)
    else:
        loaded = existing_project(project)
        sites = [f"{name}/{site}" for name, each in loaded.activations.items() for site in each.sites]
        if data not in sites:
            raise ConfigError(f"--data: {loaded.file} has no site {data!r}. {suggest(data, sites)}")
        memmap = Store(loaded.store_path).require(f"memmaps/{data}")
    if MemmapDetails.of(memmap).source["kind"] == "imported":
        return memmap, None
    try:
        loaded = existing_project(project)
        store = Store(loaded.store_path)
        name = MemmapDetails.of(memmap).source["dataset"]
        datasets = {name: (loaded.datasets[name], store.require(f"datasets/{name}"))}
        identities = Identities(loaded.root, store, read_only=True, most_read=None)
        return memmap, trace_rows(memmap, loaded.activations[memmap.manifest.key.split("/")[1]], datasets, identities)
    except (ConfigError, StoreError, KeyError) as error:
        Runtime().log.warning(f"The effect on the model is left out, since its project does not give it: {error}")
        return memmap, None
