"""An SAE's stored versions: describing them, and making an earlier one current. It imports no torch."""

import copy
from dataclasses import dataclass
from datetime import datetime
from logging import Logger
from typing import Any

from sae_pipeline.dictionary.details import SaeHistory, Trained
from sae_pipeline.dictionary.training.records import record_of
from sae_pipeline.engine.store import retention
from sae_pipeline.engine.store.artifact import Artifact
from sae_pipeline.engine.store.details import Measured
from sae_pipeline.engine.store.draft import Draft
from sae_pipeline.engine.store.store import Store, published_ns
from sae_pipeline.errors import StoreError
from sae_pipeline.stages.saes.stage import STAGE


@dataclass(frozen=True)
class Version:
    name: str
    trained: datetime
    how: str
    """`trained`, `continued` or `imported`."""
    settings: dict[str, Any]
    fvu: float
    size: int
    is_current: bool
    is_kept: bool


def versions_of(store: Store, key: str) -> list[Version]:
    """The current one, and then the newest first. Of several copies of one training, only the first is listed."""
    current = store.current_version(key)
    found = []
    listed = set()
    for version in store.readable_versions(key):
        weights = STAGE.result_of(version.manifest)
        is_kept = retention.is_kept(version.folder)
        if weights in listed and not is_kept:
            continue
        listed.add(weights)
        found.append(
            Version(
                name=version.folder.name,
                trained=datetime.fromtimestamp(_trained_ns(version) / 1e9),
                how=_how(version),
                settings=version.manifest.config | {"latents": Trained.of(version).training.latents} | rows_of(version),
                fvu=Measured.of(version).metrics["fvu"],
                size=version.manifest.size,
                is_current=version.folder == current,
                is_kept=is_kept,
            )
        )
    return found


def rows_of(version: Artifact) -> dict[str, str]:
    """The models and sites whose rows it was trained on."""
    sources = [each for each in record_of(version).get("sources", {}).values() if each.get("site")]
    models = (each["model"] for each in sources)
    sites = (each["site"]["module"] for each in sources)
    if not sources:
        return {}
    return {"model": " and ".join(dict.fromkeys(models)), "site": " and ".join(sites)}


def _trained_ns(version: Artifact) -> int:
    return SaeHistory.of(version).trained_ns or published_ns(version)


def _how(version: Artifact) -> str:
    if "checkpoint" in version.manifest.config:
        return "imported"
    if "continues" in record_of(version).get("lineage", {}):
        return "continued"
    return "trained"


def restore_version(store: Store, key: str, name: str | None, log: Logger) -> Artifact:
    """Publishes a copy of the named version, or else of the training before. Returns the one that it copied.

    Builds leave it in place until the rows or the settings change once more.
    """
    store.check_replaceable(key)
    with store.lock(key, log):
        current = store.current(key)
        if name:
            chosen = retention.named_version(store, key, name)
        else:
            chosen = _training_before(store, key, current)
        manifest = copy.deepcopy(chosen.manifest)
        SaeHistory(trained_ns=_trained_ns(chosen)).add_to(manifest)
        if current:
            data = SaeHistory.of(current).restored_for or record_of(current).get("data")
            SaeHistory(restored_for=data).add_to(manifest)
        with Draft(store, manifest, keeps_work=True) as draft:
            for file, record in chosen.manifest.files.items():
                fault = chosen.fault(file, deep=True)
                if fault:
                    raise StoreError(f"{chosen.folder / file} {fault}, so it is not restored. Name another --version.")
                draft.link(chosen.folder / file, file, record)
            draft.publish().close()
    return chosen


def _training_before(store: Store, key: str, current: Artifact | None) -> Artifact:
    earlier = list(store.readable_versions(key))
    if current:
        others = (each for each in earlier if STAGE.result_of(each.manifest) != STAGE.result_of(current.manifest))
        earlier = [each for each in others if _trained_ns(each) < _trained_ns(current)]
    if not earlier:
        raise StoreError(f"{key} has no earlier training in the store. `sae-pipeline status` lists what there is.")
    return max(earlier, key=_trained_ns)
