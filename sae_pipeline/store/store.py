"""The store's folder: where each key's versions, work in progress and locks live."""

import logging
import os
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from sae_pipeline.errors import StoreError
from sae_pipeline.store import durable
from sae_pipeline.store.artifact import Artifact
from sae_pipeline.store.digests import fingerprint
from sae_pipeline.store.manifest import FORMAT, MANIFEST, NewerFormatError, check_format

MARKER = ".store.json"


class Store:
    def __init__(self, root: Path) -> None:
        self.root = root

    @cached_property
    def read_only(self) -> bool:
        """Such a store is read without locks, since nothing is built in it from here."""
        return self.root.exists() and not os.access(self.root, os.W_OK)

    def path(self, key: str) -> Path:
        return self.root / key

    def versions(self, key: str) -> Path:
        return self.root / ".versions" / key

    def work(self, key: str) -> Path:
        """Finished segments and checkpoints of a build that has not been published yet."""
        return self.root / ".work" / key

    def set_aside(self, key: str) -> Path:
        """Unfinished work that other inputs have overtaken. It stays until `gc`."""
        return self.root / ".aside" / key

    def cache(self, name: str) -> Path:
        return self.root / ".cache" / name

    def mark(self, project_root: Path) -> None:
        """Records the way back to the project, which lets a checkpoint find local models and code."""
        marker = {"format": FORMAT, "project": os.path.relpath(project_root.resolve(), self.root.resolve())}
        found = durable.read_json(self.root / MARKER)
        check_format((found or {}).get("format"), FORMAT, self.root / MARKER)
        if found != marker and not self.read_only:
            durable.write_json(self.root / MARKER, marker)

    def current(self, key: str) -> Artifact | None:
        """The published version, or None if there is none that can be read."""
        try:
            return Artifact(self.path(key) if self.is_linked(key) else self.current_version(key) or self.path(key))
        except NewerFormatError:
            raise
        except StoreError:
            return None

    def require(self, key: str) -> Artifact:
        if artifact := self.current(key):
            return artifact
        raise StoreError(f"{key} has not been built in {self.root}. Materialize it first, or select '*'.")

    def file_lock(self, key: str) -> FileLock:
        path = self.root / ".locks" / f"{key}.lock"
        path.parent.mkdir(parents=True, exist_ok=True)
        return FileLock(path)

    @contextmanager
    def try_lock(self, key: str) -> Iterator[bool]:
        """Gives whether the key was free. The system frees the lock when its holder dies."""
        with ExitStack() as held:
            try:
                if not self.read_only:
                    held.enter_context(self.file_lock(key).acquire(timeout=0))
                free = True
            except Timeout:
                free = False
            yield free

    @contextmanager
    def lock(self, key: str, log: logging.Logger) -> Iterator[None]:
        """One builder per key."""
        with ExitStack() as held:
            if not held.enter_context(self.try_lock(key)):
                log.info(f"Waiting for another build of {key} to finish")
                held.enter_context(self.file_lock(key).acquire(poll_interval=0.2))
            yield

    def new_version(self, key: str) -> Path:
        """A name that sorts by age."""
        return self.versions(key) / f"{time.time_ns():020d}-{secrets.token_hex(2)}"

    def point(self, key: str, version: Path) -> None:
        """Makes `version` current, in one atomic step."""
        link = self.path(key)
        link.parent.mkdir(parents=True, exist_ok=True)
        if link.is_dir() and not link.is_symlink():  # a copy of the store followed the links
            link.rename(self.versions(key) / f"{int(version.name[:20]) - 1:020d}-copy")
        temporary = durable.sibling(link)
        temporary.symlink_to(os.path.relpath(version.resolve(), link.parent.resolve()))
        temporary.replace(link)
        durable.sync(link.parent)

    def is_linked(self, key: str) -> bool:
        return self.path(key).is_dir()

    def restore_link(self, key: str) -> bool:
        """Copying a store can lose its links. Says whether this one was lost, and is back."""
        if self.is_linked(key) or self.read_only or (version := self.current_version(key)) is None:
            return False
        self.point(key, version)
        return True

    def all_versions(self, key: str) -> list[Path]:
        """Newest first."""
        return sorted(self.versions(key).glob("*"), reverse=True)

    def current_version(self, key: str) -> Path | None:
        """Where the link leads, or without one the newest finished version."""
        if self.is_linked(key):
            return self.path(key).resolve()
        return next((path.resolve() for path in self.all_versions(key) if (path / MANIFEST).exists()), None)

    def earlier_versions(self, key: str) -> list[Path]:
        """Versions that are not current, newest first."""
        current = self.current_version(key)
        return [path for path in self.all_versions(key) if path.resolve() != current]

    def readable_versions(self, key: str) -> Iterator[Artifact]:
        """Those whose manifest is sound: the current one, and then newest first."""
        for path in filter(None, [self.current_version(key), *self.earlier_versions(key)]):
            with suppress(StoreError):
                yield Artifact(path)

    def known_damage(self, artifact: Artifact) -> set[str]:
        """Files that are missing or cut short, or that `verify` found changed."""
        note = durable.read_json(self._damage_note(artifact.manifest.key)) or {}
        noted = note["files"] if note.get("version") == self._identity(artifact) else []
        return {*noted, *(name for name in artifact.manifest.files if artifact.fault(name, deep=False))}

    def note_damage(self, artifact: Artifact, names: list[str]) -> None:
        note = self._damage_note(artifact.manifest.key)
        if self.read_only:
            return
        if names:
            durable.write_json(note, {"format": FORMAT, "version": self._identity(artifact), "files": names})
        else:
            note.unlink(missing_ok=True)

    def _damage_note(self, key: str) -> Path:
        return self.root / ".damage" / f"{key}.json"

    @staticmethod
    def _identity(artifact: Artifact) -> str:
        return fingerprint(artifact.manifest.fingerprint, artifact.manifest.seconds)

    def pinned(self, question: list[Any]) -> Any:
        """A choice that was made once and recorded, such as a hub revision; None if it has not been made."""
        return (durable.read_json(self._pin_file(question)) or {}).get("value")

    def pin(self, question: list[Any], resolve: Callable[[], Any]) -> Any:
        if (value := self.pinned(question)) is None:
            with self.file_lock(f"pins/{fingerprint(question)}"):
                if (value := self.pinned(question)) is None:
                    value = resolve()
                    durable.write_json(
                        self._pin_file(question), {"format": FORMAT, "subject": question, "value": value}
                    )
        return value

    def _pin_file(self, question: list[Any]) -> Path:
        return self.root / ".pins" / f"{fingerprint(question)}.json"


def project_root_of(path: Path) -> Path:
    """The folder of the project whose store holds `path`, or the working folder for a path in no store."""
    for folder in path.resolve().parents:
        if marker := durable.read_json(folder / MARKER):
            return Path(folder / marker["project"]).resolve()
    return Path.cwd()


def store_of(path: Path) -> Store | None:
    return next((Store(folder) for folder in path.resolve().parents if (folder / MARKER).exists()), None)


def published_ns(version: Artifact) -> int:
    """A copy of the store that followed the links has lost the current version's name."""
    stamp = version.folder.name.partition("-")[0]
    return int(stamp) if len(stamp) == 20 and stamp.isdigit() else (version.folder / MANIFEST).stat().st_mtime_ns
