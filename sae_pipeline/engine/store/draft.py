"""A version being written, which readers see only once it is whole."""

import time
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from sae_pipeline.engine.store import durable
from sae_pipeline.engine.store.artifact import Artifact
from sae_pipeline.engine.store.digests import digest_file
from sae_pipeline.engine.store.manifest import Manifest
from sae_pipeline.engine.store.removal import remove_work
from sae_pipeline.engine.store.store import NOTE_FORMAT, Store


class Draft:
    """Use it under the key's lock. Leaving the `with` block without `publish` changes nothing for readers."""

    def __init__(
        self,
        store: Store,
        manifest: Manifest,
        *,
        force: bool = False,
        segment_bytes: int = 256_000_000,
        keeps_work: bool = False,
        part: int | None = None,
    ) -> None:
        """With `keeps_work`, it is no build, and leaves an unfinished one as it is.

        With `part`, it is one of several that write segments side by side, and is never published.
        """
        self.part = part
        self._keeps_work = keeps_work
        self.store = store
        self.manifest = manifest
        self.key = manifest.key
        self.force = force
        self.segment_bytes = segment_bytes
        self.work = store.work(self.key)
        """It outlasts an interrupted build."""
        self.starts_afresh = not keeps_work and self._note_force()
        """It is forced, and the work that it finds is not its own from before an interruption."""
        self.folder = self.work / ("draft" if part is None else f"draft-{part}")
        self.previous = None if force else store.current(self.key)
        self.damaged = store.known_damage(self.previous) if self.previous else set()
        self._started = time.monotonic()
        durable.remove(self.folder)
        self.folder.mkdir(parents=True)

    def _note_force(self) -> bool:
        path = self.store.forced_note(self.key)
        note = {"format": NOTE_FORMAT, "fingerprint": self.manifest.fingerprint}
        if not self.force:
            path.unlink(missing_ok=True)
        elif durable.read_json(path) != note:
            durable.write_json(path, note)
            return True
        return False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        durable.remove(self.folder)
        if self.previous:
            self.previous.close()

    @property
    def follows_edit(self) -> bool:
        """Whether its part of the project file, or an ancestor's, was edited since the last build."""
        if self.previous is None:
            return False
        has_other_code = self.store.last_code_version(self.previous) not in ("", self.manifest.code_version)
        return has_other_code or self.previous.manifest.config != self.manifest.config

    def reusable(self, *names: str) -> Artifact | None:
        """The previous version, if these files of it are sound."""
        old = self.previous
        if old and all(name in old.manifest.files and not old.fault(name, deep=True) for name in names):
            return old
        return None

    def link(self, existing: Path, name: str, record: dict[str, Any]) -> None:
        """Adds a finished file whose size and digest are known."""
        durable.link(existing, self.folder / name)
        self.manifest.files[name] = record

    def publish(self) -> Artifact:
        """Makes it the current version."""
        for path in sorted(self.folder.rglob("*")):
            name = path.relative_to(self.folder).as_posix()
            if name not in self.manifest.files:
                durable.sync(path)
                if path.is_file():
                    self.manifest.files[name] = describe(path)
        self.manifest.seconds = time.monotonic() - self._started
        self.manifest.write(self.folder)
        durable.sync(self.folder)
        version = self.store.new_version(self.key)
        version.parent.mkdir(parents=True, exist_ok=True)
        self.folder.rename(version)
        durable.sync(version.parent)
        self.store.point(self.key, version)
        if not self._keeps_work:
            remove_work(self.work)
        if self.previous:
            self.previous.close()
        return Artifact(version)


def describe(path: Path) -> dict[str, Any]:
    return {"size": path.stat().st_size, "digest": digest_file(path)}
