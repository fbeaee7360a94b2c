"""Which versions of an asset may be removed."""

from collections.abc import Collection
from pathlib import Path

from sae_pipeline.engine.store import durable
from sae_pipeline.engine.store.artifact import Artifact
from sae_pipeline.engine.store.manifest import MANIFEST, NewerFormatError
from sae_pipeline.engine.store.removal import Removal, remove_version
from sae_pipeline.engine.store.store import KEPT, NOTE_FORMAT, Store
from sae_pipeline.errors import StoreError, suggest


def is_kept(version: Path) -> bool:
    return (version / KEPT).exists()


def kept_versions(store: Store, key: str) -> list[Path]:
    return list(filter(is_kept, store.all_versions(key)))


def named_version(store: Store, key: str, version: str) -> Artifact:
    """By its folder's name or path."""
    known = {path.name: path for path in store.all_versions(key) if (path / MANIFEST).exists()}
    if Path(version).name not in known:
        raise StoreError(f"{key} has no version {version!r}. {suggest(version, known)}")
    return Artifact(known[Path(version).name])


def set_kept(store: Store, key: str, version: str | None, *, kept: bool) -> Path:
    """Protects the named version, or else the current one, or lifts that. Returns its folder."""
    artifact = store.require(key) if version is None else named_version(store, key, version)  # holds off pruning
    if kept:
        durable.write_json(artifact.folder / KEPT, {"format": NOTE_FORMAT})
    else:
        (artifact.folder / KEPT).unlink(missing_ok=True)
    return artifact.folder


def newest_earlier(store: Store, key: str, count: int) -> list[Path]:
    """So many versions before the current one, not counting those that `keep` protects."""
    return [path for path in store.earlier_versions(key) if not is_kept(path) and (path / MANIFEST).exists()][:count]


def expired_versions(store: Store, key: str, spared: Collection[Path]) -> list[Path]:
    """All but the current one, the `spared` ones, those that `keep` protects, and the last one that is whole."""
    earlier = [path for path in store.earlier_versions(key) if not is_kept(path)]
    staying = {path.resolve() for path in spared}
    if any(path.resolve() not in staying for path in earlier):
        newest_first = filter(None, [store.current_version(key), *earlier])
        staying |= next(({path.resolve()} for path in newest_first if _is_whole(store, path)), set())
    return [path for path in earlier if path.resolve() not in staying]


def prune(store: Store, key: str, spared: Collection[Path]) -> dict[Path, Removal]:
    """Removes the expired versions that no reader has open, and returns them."""
    removals = {version: remove_version(version) for version in expired_versions(store, key, spared)}
    return {version: removal for version, removal in removals.items() if removal and removal.removed}


def _is_whole(store: Store, version: Path) -> bool:
    try:
        return not store.known_damage(Artifact(version))
    except NewerFormatError:
        raise
    except StoreError:
        return False
