"""Sending a store's finished versions to a URL."""

import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from logging import Logger

from sae_pipeline.engine.copies.bucket import THREADS, Bucket, File, Push, Version
from sae_pipeline.engine.progress import Progress
from sae_pipeline.engine.store import retention
from sae_pipeline.engine.store.artifact import Artifact, allow_open_files
from sae_pipeline.engine.store.draft import describe
from sae_pipeline.engine.store.manifest import MANIFEST
from sae_pipeline.engine.store.store import Store, version_name
from sae_pipeline.errors import StoreError


@dataclass
class Copied:
    """What a push or a pull did."""

    keys: list[str] = field(default_factory=list)
    """Those of which the other side has gained a version."""
    size: int = 0
    notes: list[str] = field(default_factory=list)


def push(store: Store, keys: Iterable[str], bucket: Bucket, log: Logger) -> Copied:
    """Sends each key's current version, and those that `keep` protects."""
    keys = list(keys)
    allow_open_files(2 * len(keys))
    current = {key: store.current(key) for key in keys}  # while they are open, no build removes them
    artifacts = [each for each in current.values() if each]
    if not artifacts:
        raise StoreError(f"None of these assets has been built in {store.root}. Build the project first.")
    artifacts += [Artifact(folder) for key in keys for folder in retention.kept_versions(store, key)]
    versions = {_version_of(each): each for each in artifacts}
    there = bucket.contents()

    size = _send_pieces(versions, bucket, log)
    new = Push(
        versions=[version for version in versions if version not in there.versions],
        pins={name: pin for name, pin in store.pins().items() if there.pins.get(name) != pin},
    )
    if new.versions or new.pins:
        bucket.record(new)

    notes = [f"{key} has not been built, so it was not sent." for key, each in current.items() if each is None]
    for key, each in current.items():
        if each and any(other.key == key and other.name > version_name(each) for other in there.versions):
            notes.append(f"{key} has a newer version there, which is the one that `pull` takes.")
    return Copied(list(dict.fromkeys(version.key for version in new.versions)), size, notes)


def _version_of(artifact: Artifact) -> Version:
    manifest = File(**describe(artifact.folder / MANIFEST))
    is_kept = retention.is_kept(artifact.folder)
    return Version(key=artifact.manifest.key, name=version_name(artifact), manifest=manifest, is_kept=is_kept)


def _send_pieces(versions: dict[Version, Artifact], bucket: Bucket, log: Logger) -> int:
    """Those that are missing or cut short there. Returns their size."""
    files: dict[File, tuple[Artifact, str]] = {}
    for version, artifact in versions.items():
        files[version.manifest] = (artifact, MANIFEST)
        files |= {File(**record): (artifact, name) for name, record in artifact.manifest.files.items()}
    sizes = bucket.sizes("pieces")
    missing = [(file, *piece) for file in files for piece in file.pieces() if sizes.get(piece[0]) != piece[2]]
    total = sum(size for *_, size in missing)
    progress = Progress(log, "Pushing", total, "bytes")
    turn = threading.Lock()

    def check(file: File) -> None:
        artifact, name = files[file]
        if name != MANIFEST:
            artifact.checked(name)

    def send(file: File, piece: str, start: int, size: int) -> None:
        artifact, name = files[file]
        with (artifact.folder / name).open("rb") as stream:
            stream.seek(start)
            bucket.write(f"pieces/{piece}", stream.read(size))
        with turn:
            progress.advance(size)

    with ThreadPoolExecutor(THREADS) as threads:
        list(threads.map(check, {file for file, *_ in missing}))
        list(threads.map(lambda piece: send(*piece), missing))
    return total
