"""Which versions of an asset may be removed."""

from pathlib import Path

from sae_pipeline.errors import StoreError, suggest
from sae_pipeline.store import durable
from sae_pipeline.store.artifact import Artifact, remove_unless_open
from sae_pipeline.store.manifest import MANIFEST, NewerFormatError
from sae_pipeline.store.store import Store

FORMAT = 1
KEPT = "kept.json"
"""It lies in the version's own folder, so that every copy of the store carries it."""


def is_kept(version: Path) -> bool:
    return (version / KEPT).exists()


def kept_versions(store: Store, key: str) -> list[Path]:
    return list(filter(is_kept, store.all_versions(key)))


def set_kept(store: Store, key: str, version: str | None, *, kept: bool) -> Path:
    """Protects the named version, or else the current one, or lifts that. Returns its folder."""
    known = {path.name: path for path in store.all_versions(key) if (path / MANIFEST).exists()}
    if version is not None and Path(version).name not in known:
        raise StoreError(f"{key} has no version {version!r}. {suggest(version, known)}")
    artifact = store.require(key) if version is None else Artifact(known[Path(version).name])  # holds off pruning
    if kept:
        durable.write_json(artifact.folder / KEPT, {"format": FORMAT})
    else:
        (artifact.folder / KEPT).unlink(missing_ok=True)
    return artifact.folder


def expired_versions(store: Store, key: str, keep: int) -> list[Path]:
    """All but the current one, the `keep` before it, those that `keep` protects, and the last one that is whole."""
    earlier = [path for path in store.earlier_versions(key) if not is_kept(path)]
    spared = [path for path in earlier if (path / MANIFEST).exists()][:keep]
    if len(spared) < len(earlier):
        newest_first = filter(None, [store.current_version(key), *earlier])
        spared += next(([path] for path in newest_first if _is_whole(store, path)), [])
    return [path for path in earlier if path not in spared]


def prune(store: Store, key: str, keep: int) -> list[Path]:
    """Removes the expired versions that no reader has open, and returns them."""
    return [version for version in expired_versions(store, key, keep) if remove_unless_open(version)]


def _is_whole(store: Store, version: Path) -> bool:
    try:
        return not store.known_damage(Artifact(version))
    except NewerFormatError:
        raise
    except StoreError:
        return False
