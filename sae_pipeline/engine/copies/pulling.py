"""Bringing versions from a URL into a store."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from logging import Logger
from pathlib import Path, PurePosixPath

from pydantic import ValidationError

from sae_pipeline.engine.copies.bucket import THREADS, Bucket, File, Push, Version
from sae_pipeline.engine.copies.pushing import Copied
from sae_pipeline.engine.progress import Progress
from sae_pipeline.engine.store import durable, retention
from sae_pipeline.engine.store.artifact import Artifact
from sae_pipeline.engine.store.manifest import MANIFEST, Manifest
from sae_pipeline.engine.store.removal import remove_work
from sae_pipeline.engine.store.store import Store, version_name
from sae_pipeline.errors import StoreError


class Puller:
    def __init__(
        self, store: Store, bucket: Bucket, log: Logger, is_wanted: Callable[[str], bool] = lambda name: True
    ) -> None:
        """`is_wanted` picks files by their names within a version."""
        self._store = store
        self._bucket = bucket
        self._log = log
        self._is_wanted = is_wanted
        self._turn = threading.Lock()
        self.copied = Copied()
        self.there: Push = bucket.contents()
        if not self.there.versions:
            raise StoreError(f"Nothing has been pushed to {bucket.shown}. Check the URL, or run `sae-pipeline push`.")

    def pull_pins(self) -> None:
        """Without them, this machine might choose another revision or precision, and build everything again."""
        for name, pin in self.there.pins.items():
            own = self._store.adopt_pin(name, pin)
            if own != pin:
                self.copied.notes.append(
                    f"This store has pinned {own.get('subject')} to {own.get('value')}, and the pushed one to "
                    f"{pin.get('value')}. Yours stays, so what was built with the other is out of date here."
                )

    def pull(self, keys: Iterable[str]) -> None:
        """Brings each key's newest version, and those that `keep` protects. Newer work of this store stays current."""
        for key in keys:
            versions = sorted((each for each in self.there.versions if each.key == key), key=lambda each: each.name)
            if not versions:
                self.copied.notes.append(f"{key} has not been pushed.")
                continue
            with self._store.lock(key, self._log):
                self._store.check_replaceable(key)
                self._pull_key(key, versions)
                remove_work(self._store.work(key), self._store.work(key) / "pulling")

    def _pull_key(self, key: str, versions: list[Version]) -> None:
        newest = versions[-1]
        current = self._store.current(key)
        if current and not self._store.is_linked(key):
            self._store.restore_link(key)
        for version in versions:
            if version.is_kept:
                self._bring(version)
                retention.set_kept(self._store, key, version.name, kept=True)
        if current and version_name(current) > newest.name:
            if self._manifest(newest).files != current.manifest.files:
                self.copied.notes.append(f"{key} was built here after the pushed version, so yours stays.")
            return
        folder = self._bring(newest)
        if current is None or current.folder != folder.resolve():
            self._store.point(key, folder)

    def _scratch(self, version: Version, file: File) -> Path:
        return self._store.work(version.key) / "pulling" / file.digest

    def _manifest(self, version: Version) -> Manifest:
        path = self._scratch(version, version.manifest)
        self._bucket.fetch(version.manifest, path, lambda size: None)
        return Manifest.parse(path.read_bytes(), Path(version.key, version.name, MANIFEST))

    def _files(self, version: Version, manifest: Manifest) -> dict[str, File]:
        try:
            files = {name: File(**record) for name, record in manifest.files.items() if self._is_wanted(name)}
            paths = map(PurePosixPath, files)
            if manifest.key == version.key and not any(path.is_absolute() or ".." in path.parts for path in paths):
                return files
        except ValidationError:
            pass
        raise StoreError(f"{self._bucket.shown}: {version.key} lists files that no build makes. It was not pulled.")

    def _bring(self, version: Version) -> Path:
        """Returns the version's folder, once that is whole. One that is here already is repaired."""
        folder = self._store.versions(version.key) / version.name
        if (folder / MANIFEST).exists():
            own = Artifact(folder)
            damaged = self._store.known_damage(own)
            files = {name: file for name, file in self._files(version, own.manifest).items() if name in damaged}
            self._place(version, files, folder)
            if files:
                self._store.note_damage(own, [])
            return folder
        draft = self._store.work(version.key) / "draft"
        durable.remove(draft)
        files = self._files(version, self._manifest(version))
        self._place(version, files | {MANIFEST: version.manifest}, draft)
        folder.parent.mkdir(parents=True, exist_ok=True)
        durable.sync(draft)
        draft.rename(folder)
        durable.sync(folder.parent)
        return folder

    def _place(self, version: Version, files: dict[str, File], folder: Path) -> None:
        if not files:
            return
        held = list(self._store.readable_versions(version.key))
        sources = _sound_copies(held, set(files.values()))
        missing = set(files.values()) - sources.keys()
        progress = Progress(self._log, f"Pulling {version.key}", sum(file.size for file in missing), "bytes")

        def advance(size: int) -> None:
            with self._turn:
                progress.advance(size)
                self.copied.size += size

        sources |= {file: self._scratch(version, file) for file in missing}
        with ThreadPoolExecutor(THREADS) as threads:
            list(threads.map(lambda file: self._bucket.fetch(file, sources[file], advance), missing))
        for name, file in files.items():
            (folder / name).unlink(missing_ok=True)
            durable.link(sources[file], folder / name)
        if version.key not in self.copied.keys:
            self.copied.keys.append(version.key)


def _sound_copies(versions: list[Artifact], wanted: set[File]) -> dict[File, Path]:
    """The wanted files that earlier versions have, such as the segments of data that has only grown."""
    found: dict[File, Path] = {}
    for version in versions:
        for name, record in version.manifest.files.items():
            file = File(**record)
            if file in wanted and file not in found and not version.fault(name, deep=True):
                found[file] = version.folder / name
    return found
