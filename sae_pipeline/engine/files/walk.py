"""A recursive, sorted walk of raw folders, local or remote, that follows links and passes over litter."""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from sae_pipeline.config.raw_files import RawFiles
from sae_pipeline.engine.files.remote import Remote
from sae_pipeline.engine.files.selection import Selection, is_litter
from sae_pipeline.engine.store.digests import stamp
from sae_pipeline.errors import DataError


class Found(NamedTuple):
    root: str
    path: str
    location: str
    stamp: list[int]
    error: str
    digest: str | None = None
    """Of a remote file, from its listing."""


class Walk:
    def __init__(self, files: RawFiles, remotes: dict[str, Remote], selections: dict[str, Selection]) -> None:
        self.files = files
        self._remotes = remotes
        self._selections = selections
        self.unversioned: list[str] = []
        """Remote files whose listing gives no hash and no time."""
        self.ignored = 0
        """Files of other kinds."""
        self.newest_ns = 0
        """The last change to any listed file or folder."""

    def __iter__(self) -> Iterator[Found]:
        for label in sorted(self._selections):
            if label in self._remotes:
                yield from self._remote(label, "")
                continue
            root = self.files.roots[label]
            try:
                status = root.stat()
            except OSError as error:
                raise DataError(
                    f"{self.files.where}: cannot open {root}: {error.strerror}. "
                    "Correct the path, or restore or mount it. What was built before is untouched."
                ) from None
            self.newest_ns = max(self.newest_ns, status.st_ctime_ns)
            if stat.S_ISDIR(status.st_mode):
                # A link to a folder above the root would lead back into it, and into the store on the way.
                above = [status, *(folder.stat() for folder in root.resolve().parents)]
                yield from self._folder(label, str(root), "", {(each.st_dev, each.st_ino) for each in above})
            elif stat.S_ISREG(status.st_mode):
                yield Found(label, root.name, str(root), stamp(status), "")
            else:
                raise DataError(f"{self.files.where}: {root} is a pipe or a device. Name a folder or a file.")

    def _remote(self, label: str, folder: str) -> Iterator[Found]:
        remote = self._remotes[label]
        selection = self._selections[label]
        for entry in remote.entries(folder):
            if is_litter(entry.path.removeprefix(folder).rstrip("/")):
                continue
            if entry.path.endswith("/"):
                yield from self._remote(label, entry.path) if selection.enters(entry.path) else ()
                continue
            taken = not entry.path or selection.takes(entry.path)
            if taken is not None:
                selection.count(entry.path, entry.size, taken)
            if taken:
                self.newest_ns = max(self.newest_ns, entry.changed_ns)
                self.unversioned += [] if entry.has_version else [remote.shown(entry.path)]
                yield Found(label, entry.path or remote.name, "", [entry.size, 0, 0], "", entry.digest)
            else:
                self.ignored += 1

    def _folder(self, label: str, folder: str, prefix: str, ancestors: set[tuple[int, int]]) -> Iterator[Found]:
        try:
            with os.scandir(folder) as entries:
                # The slash makes this the order of whole paths.
                wanted = (entry for entry in entries if not is_litter(entry.name))
                names = sorted(f"{entry.name}/" if _is_folder(entry) else entry.name for entry in wanted)
        except OSError as error:
            raise self._unlistable(folder, error) from None
        selection = self._selections[label]
        for name in names:
            location = f"{folder}/{name.rstrip('/')}"
            if name.endswith("/"):
                if not selection.enters(prefix + name):
                    continue
            elif not (taken := selection.takes(prefix + name)):
                self.ignored += 1
                if taken is False and self.files.formats:
                    with suppress(OSError):
                        selection.count(name, os.stat(location).st_size, False)
                continue
            try:
                status = os.stat(location)
            except OSError as error:
                if name.endswith("/"):
                    raise self._unlistable(location, error) from None
                if os.path.islink(location):
                    yield Found(label, prefix + name, location, [0, 0, 0], f"a broken link ({error.strerror})")
                elif error.errno != errno.ENOENT:  # which is a file that was deleted just now
                    yield Found(label, prefix + name, location, [0, 0, 0], f"cannot be read ({error.strerror})")
                continue
            self.newest_ns = max(self.newest_ns, status.st_ctime_ns)
            if stat.S_ISREG(status.st_mode):
                selection.count(name, status.st_size, True)
                yield Found(label, prefix + name, location, stamp(status), "")
            elif name.endswith("/") and (identity := (status.st_dev, status.st_ino)) not in ancestors:
                yield from self._folder(label, location, prefix + name, ancestors | {identity})

    def _unlistable(self, folder: str, error: OSError) -> DataError:
        """Never skipped like a bad file, since it may hold any share of the data."""
        return DataError(
            f"{self.files.where}: cannot list {folder}: {error.strerror}. Fix its access or its path, or move it away."
        )


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError as error:  # a link that cannot be followed: one with no suffix most likely leads to a folder
        return error.errno != errno.ELOOP and "." not in entry.name
