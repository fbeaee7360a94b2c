"""The store's folder: where each key's versions, work in progress and locks live."""

import fcntl
import logging
import os
import re
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from sae_pipeline.engine.store import durable
from sae_pipeline.engine.store.artifact import Artifact
from sae_pipeline.engine.store.digests import fingerprint
from sae_pipeline.engine.store.manifest import FORMAT, MANIFEST, NewerFormatError, check_format
from sae_pipeline.errors import StoreError

MARKER = ".store.json"
KEPT = "kept.json"
"""It lies in a protected version's own folder, so that every copy of the store carries it."""
NOTE_FORMAT = 1
"""Of pins, and of the notes on damage, on kept versions and on forced builds."""
_VERSION_NAME = re.compile(r"\d{20}-([0-9a-f]{4}|copy)")
_LONGEST_LINK = 4096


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

    def forced_note(self, key: str) -> Path:
        """It says that the unfinished work is a forced build's."""
        return self.work(key) / "forced.json"

    def cache(self, name: str) -> Path:
        return self.root / ".cache" / name

    def _marker(self) -> dict[str, Any]:
        marker = dict(durable.read_json(self.root / MARKER) or {})
        check_format(marker.get("format"), FORMAT, self.root / MARKER)
        return marker

    def mark(self, project_file: Path) -> None:
        """Records the way back to the project, which lets a checkpoint find local models and code."""
        file = os.path.relpath(project_file.parent.resolve() / project_file.name, self.root.resolve())

        def with_project(marker: dict[str, Any]) -> dict[str, Any]:
            return {
                "format": FORMAT,
                "first_format": marker.get("first_format") or marker.get("format") or FORMAT,
                "project": os.path.dirname(file) or ".",
                "project_files": sorted({*marker.get("project_files", ()), file}),
            }

        if with_project(self._marker()) != self._marker() and not self.read_only:
            with self.file_lock("store"):
                durable.write_json(self.root / MARKER, with_project(self._marker()))

    def project_files(self) -> list[Path]:
        """Those that have built in this store, and still exist."""
        files = (self.root.resolve() / name for name in self._marker().get("project_files", ()))
        return [Path(os.path.normpath(file)) for file in files if file.is_file()]

    def may_hold_earlier_formats(self) -> bool:
        return self._marker().get("first_format") != FORMAT

    def keys(self, stage: str, parts: int = 2) -> list[str]:
        """The stage's keys that have a version or unfinished work. Only the store's hidden folders are searched."""
        found = set()
        for base in (self.versions(""), self.work(""), self.set_aside("")):
            folders = filter(Path.is_dir, base.glob(stage + "/*" * (parts - 1)))
            found |= {folder.relative_to(base).as_posix() for folder in folders}
        return sorted(found)

    def check_replaceable(self, key: str) -> None:
        """Refuses a key whose path holds anything that no build put there."""
        path = self.path(key)
        if os.path.lexists(path) and not self.is_own_link(key) and not self._is_followed_link(key):
            raise StoreError(
                f"{path} is where the asset {key} goes, and sae-pipeline did not make it. It is untouched. "
                "Move it away, rename the asset, or set `store` to another folder."
            )

    def is_own_link(self, key: str) -> bool:
        """Some copies turn a link into a text file that holds its target."""
        path = self.path(key)
        if path.is_symlink():
            target = os.readlink(path)
        elif path.is_file() and path.stat().st_size < _LONGEST_LINK:
            target = os.fsdecode(path.read_bytes()).strip()
        else:
            return False
        folder, _, name = target.rpartition("/")
        return folder.endswith(f"/{key}") and _VERSION_NAME.fullmatch(name) is not None

    def _is_followed_link(self, key: str) -> bool:
        """Other copies turn it into a folder with the version's files. An empty folder holds nothing to lose."""
        path = self.path(key)
        if path.is_symlink() or not path.is_dir():
            return False
        manifest = durable.read_json(path / MANIFEST)
        if isinstance(manifest, dict):
            return manifest.get("key") == key
        is_damaged_copy = (path / MANIFEST).exists() and bool(self.all_versions(key))
        return is_damaged_copy or not any(path.iterdir())

    def current(self, key: str) -> Artifact | None:
        """The published version, or None if there is none that can be read."""
        try:
            return Artifact(self.path(key) if self.is_linked(key) else self.current_version(key) or self.path(key))
        except NewerFormatError:
            raise
        except StoreError:
            return None

    def require(self, key: str) -> Artifact:
        artifact = self.current(key)
        if artifact:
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

    @contextmanager
    def part_lock(self, key: str, part: int, log: logging.Logger) -> Iterator[None]:
        """One builder per part. The parts share the key's lock, and so keep a whole build and `gc` waiting."""
        with open(self.file_lock(key).lock_file, "a+") as file:
            fcntl.flock(file, fcntl.LOCK_SH)
            with self.lock(f"{key}, part {part}", log):
                yield

    def new_version(self, key: str) -> Path:
        """A name that sorts by age."""
        return self.versions(key) / f"{time.time_ns():020d}-{secrets.token_hex(2)}"

    def point(self, key: str, version: Path) -> None:
        """Makes `version` current, in one atomic step."""
        self.check_replaceable(key)
        link = self.path(key)
        link.parent.mkdir(parents=True, exist_ok=True)
        if link.is_dir() and not link.is_symlink():
            self._take_in(key, self.versions(key) / f"{int(version.name[:20]) - 1:020d}-copy")
        temporary = durable.sibling(link)
        temporary.symlink_to(os.path.relpath(version.resolve(), link.parent.resolve()))
        temporary.replace(link)
        durable.sync(link.parent)

    def _take_in(self, key: str, target: Path) -> None:
        """Moves a followed link among the versions. One that this store has no original of is kept for good."""
        manifest = durable.read_json(self.path(key) / MANIFEST)
        originals = [durable.read_json(version / MANIFEST) for version in self.all_versions(key)]
        if manifest and manifest not in originals:
            durable.write_json(self.path(key) / KEPT, {"format": NOTE_FORMAT})
        self.path(key).rename(target)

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
        named = (path for path in self.versions(key).glob("*") if _VERSION_NAME.fullmatch(path.name))
        return sorted(filter(Path.is_dir, named), reverse=True)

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
            durable.write_json(note, {"format": NOTE_FORMAT, "version": self._identity(artifact), "files": names})
        else:
            note.unlink(missing_ok=True)

    def note_up_to_date(self, artifact: Artifact, code_version: str) -> None:
        """Records that the version is up to date with a project file that was edited after it was built."""
        if self.last_code_version(artifact) != code_version and not self.read_only:
            note = {"format": NOTE_FORMAT, "version": self._identity(artifact), "code_version": code_version}
            durable.write_json(self._up_to_date_note(artifact.manifest.key), note)

    def last_code_version(self, artifact: Artifact) -> str:
        """Of the project file when a build last found the version up to date. It is empty if that is not known."""
        note = durable.read_json(self._up_to_date_note(artifact.manifest.key)) or {}
        is_noted = note.get("version") == self._identity(artifact)
        if not is_noted:
            return artifact.manifest.code_version
        return str(note["code_version"])

    def _up_to_date_note(self, key: str) -> Path:
        return self.cache("up_to_date") / f"{key}.json"

    def _damage_note(self, key: str) -> Path:
        return self.root / ".damage" / f"{key}.json"

    @staticmethod
    def _identity(artifact: Artifact) -> str:
        return fingerprint(artifact.manifest.fingerprint, artifact.manifest.seconds)

    def pinned(self, question: list[Any]) -> Any:
        """A choice that was made once and recorded, such as a hub revision; None if it has not been made."""
        return (durable.read_json(self._pin_file(question)) or {}).get("value")

    def pin(self, question: list[Any], resolve: Callable[[], Any]) -> Any:
        value = self.pinned(question)
        if value is None:
            with self.file_lock(f"pins/{fingerprint(question)}"):
                value = self.pinned(question)
                if value is None:
                    value = resolve()
                    durable.write_json(
                        self._pin_file(question), {"format": NOTE_FORMAT, "subject": question, "value": value}
                    )
        return value

    def pins(self) -> dict[str, Any]:
        """Every pin's record, by its name."""
        records = {file.stem: durable.read_json(file) for file in sorted((self.root / ".pins").glob("*.json"))}
        return {name: record for name, record in records.items() if record}

    def adopt_pin(self, name: str, record: dict[str, Any]) -> dict[str, Any]:
        """Takes another store's, unless this one has made that choice. Returns the record that holds."""
        file = self.root / ".pins" / f"{name}.json"
        with self.file_lock(f"pins/{name}"):
            if not durable.read_json(file):
                durable.write_json(file, record)
        return dict(durable.read_json(file))

    def _pin_file(self, question: list[Any]) -> Path:
        return self.root / ".pins" / f"{fingerprint(question)}.json"


def project_root_of(path: Path) -> Path:
    """The folder of the project whose store holds `path`, or the working folder for a path in no store."""
    for folder in path.resolve().parents:
        marker = durable.read_json(folder / MARKER)
        if marker:
            return Path(folder / marker["project"]).resolve()
    return Path.cwd()


def store_of(path: Path) -> Store | None:
    return next((Store(folder) for folder in path.resolve().parents if (folder / MARKER).exists()), None)


def version_name(version: Artifact) -> str:
    """Its folder's, unless a copy of the store has followed the links."""
    return version.folder.name if _VERSION_NAME.fullmatch(version.folder.name) else f"{published_ns(version):020d}-copy"


def published_ns(version: Artifact) -> int:
    """A copy of the store that followed the links has lost the current version's name."""
    stamp = version.folder.name.partition("-")[0]
    if len(stamp) == 20 and stamp.isdigit():
        return int(stamp)
    return (version.folder / MANIFEST).stat().st_mtime_ns
