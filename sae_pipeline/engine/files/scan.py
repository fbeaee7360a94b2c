"""Content hashes of raw files, without reading those that have not changed.

The cache holds one line per file in the walk's order, so the two are merged in constant memory.
"""

import json
import logging
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import xxhash

from sae_pipeline.config.raw_files import RawFiles
from sae_pipeline.engine.files.remote import Remote
from sae_pipeline.engine.files.selection import Selection
from sae_pipeline.engine.files.walk import Found, Walk
from sae_pipeline.engine.progress import Progress
from sae_pipeline.engine.store import durable
from sae_pipeline.engine.store.digests import digest_file, stamp
from sae_pipeline.engine.store.listing import ListedFile, write_lines
from sae_pipeline.engine.store.store import Store


@dataclass
class Scan:
    digest: str | None = None
    """Of all names and contents. None if that needs more reading than was allowed."""
    files: int = 0
    size: int = 0
    unread_files: int = 0
    """Files that the cache did not know."""
    unread_size: int = 0
    ignored: int = 0
    roots: set[str] = field(default_factory=set)
    """The labels of the folders that hold any."""
    newest_ns: int = 0
    fault: str = ""
    """A file that the machine failed to read just now, and how."""
    notices: list[str] = field(default_factory=list)
    """About files that are passed over."""
    warnings: list[str] = field(default_factory=list)
    """Those of the notices that call for a look."""
    commits: dict[str, str] = field(default_factory=dict)
    """Of the roots that are on the hub."""


class Scanner:
    def __init__(self, store: Store, cache_name: str, files: RawFiles, *, read_only: bool = False) -> None:
        self._store = store
        self._name = cache_name
        self.files = files
        self.remotes = {
            label: Remote(url, f"{files.where}.{label}", store, read_only=read_only)
            for label, url in files.urls.items()
        }
        self._selections = {label: Selection(files, label) for label in (*files.roots, *files.urls)}
        self._cache = store.cache(f"{cache_name}.v1.jsonl")

    def of(self, files: RawFiles) -> "Scanner":
        """One that only looks, at other files of the same folders, and shares the hashes."""
        return Scanner(self._store, self._name, files, read_only=True)

    def survey(self, read_at_most: int = 0) -> Scan:
        """Looks without writing. It hashes changed files up to a number of bytes, and then gives up on `digest`."""
        modes = [selection.mode for selection in self._selections.values()]
        scan = self._survey(read_at_most)
        if modes != [selection.settled().mode for selection in self._selections.values()]:
            self._selections = {label: selection.settled() for label, selection in self._selections.items()}
            scan = self._survey(read_at_most)
        return scan

    def _walk(self) -> Walk:
        self._selections = {label: Selection(self.files, label, *each.mode) for label, each in self._selections.items()}
        return Walk(self.files, self.remotes, self._selections)

    def _survey(self, read_at_most: int) -> Scan:
        scan = Scan()
        walk = self._walk()
        content = xxhash.xxh3_128()
        complete = True
        for found, digest in self._merge(walk):
            scan.files += 1
            scan.roots.add(found.root)
            scan.size += found.stamp[0]
            if digest is None:
                scan.unread_files += 1
                scan.unread_size += found.stamp[0]
                complete = complete and scan.unread_size + 65536 * scan.unread_files <= read_at_most
                digest = _read(found, scan)[0] if complete else ""
            content.update(_line(found.root, found.path, digest))
        scan.digest = content.hexdigest() if complete else None
        scan.ignored = walk.ignored
        scan.newest_ns = walk.newest_ns
        scan.warnings = [warning for selection in self._selections.values() for warning in selection.warnings()]
        scan.warnings += [
            f"{url} is listed with no hash and no time, so only a change of its size is noticed."
            for url in walk.unversioned[:1]
        ]
        scan.notices = scan.warnings + [each for selection in self._selections.values() for each in selection.notices()]
        scan.commits = {label: remote.commit for label, remote in self.remotes.items() if remote.commit}
        return scan

    def refresh(self, log: logging.Logger, *, force: bool = False) -> Scan:
        """Brings the cache up to date, and writes nothing if it is."""
        with self._store.file_lock(f"cache/{self._name}"):
            if force:
                self._cache.unlink(missing_ok=True)
            scan = self.survey()
            if scan.digest is None or scan.digest != _digest(self.listed()):
                progress = Progress(log, f"Hashing {self.files.where}", scan.unread_size, "bytes")
                self._cache.parent.mkdir(parents=True, exist_ok=True)
                temporary = self._cache.with_suffix(".tmp")
                write_lines(temporary, self._hashed(progress, scan))
                durable.sync(temporary)
                temporary.replace(self._cache)
                scan.digest = _digest(self.listed())
        return scan

    def listed(self) -> Iterator[ListedFile]:
        """The files as the last `refresh` saw them."""
        return (ListedFile(root, path, size, digest, error) for root, path, _, size, digest, error in self._cached())

    def found(self) -> Iterator[ListedFile]:
        """The files as they are now, with no hashes."""
        self.survey()
        return (ListedFile(each.root, each.path, each.stamp[0], "0" * 32) for each in self._walk() if not each.error)

    def stamps(self, smallest: int) -> dict[str, list[int]]:
        """By digest, the stamps that large files had when they were hashed."""
        return {digest: seen for _, _, seen, size, digest, _ in self._cached() if seen and size >= smallest}

    def _hashed(self, progress: Progress, scan: Scan) -> Iterator[list[Any]]:
        for found, digest in self._merge(self._walk()):
            error = found.error
            trusted = True
            if digest is None:
                digest, error, trusted = _read(found, scan)
                progress.advance(found.stamp[0])
            yield [found.root, found.path, found.stamp if trusted else None, found.stamp[0], digest, error]

    def _merge(self, walk: Walk) -> Iterator[tuple[Found, str | None]]:
        cached = self._cached()
        record = next(cached, None)
        for found in walk:
            name = [found.root, found.path]
            while record is not None and record[:2] < name:
                record = next(cached, None)
            known = record is not None and record[:2] == name and record[2] == found.stamp
            yield found, found.digest or (record[4] if record is not None and known else None)

    def _cached(self) -> Iterator[list[Any]]:
        try:
            with self._cache.open() as file:
                while lines := file.readlines(1 << 18):
                    yield from json.loads(f"[{','.join(lines)}]")
        except (FileNotFoundError, ValueError):  # a damaged cache costs only reading
            return


def _read(found: Found, scan: Scan) -> tuple[str, str, bool]:
    """The digest, the reason if there is none, and whether the stamp will show the next change."""
    if found.error:
        return "", found.error, True
    # A write within the same tick of the file system's clock would leave the stamp as it is.
    changed_ns = found.stamp[2]
    tick_ns = 2_000_000_000 if changed_ns % 10**9 == 0 else 20_000_000
    age_ns = time.time_ns() - changed_ns
    if 0 <= age_ns < tick_ns:
        time.sleep((tick_ns - age_ns) / 1e9)
    try:
        digest = digest_file(found.location)
        return digest, "", stamp(Path(found.location).stat()) == found.stamp
    except OSError as error:
        if not isinstance(error, PermissionError):
            scan.fault = f"{found.location}: {error.strerror}"
        return "", f"cannot be read ({error.strerror})", False


def _line(*fields: str) -> bytes:
    return os.fsencode("\0".join(fields) + "\n")


def _digest(files: Iterator[ListedFile]) -> str:
    state = xxhash.xxh3_128()
    for file in files:
        state.update(_line(file.root, file.path, file.digest))
    return state.hexdigest()
