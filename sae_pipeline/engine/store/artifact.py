"""An open version of an artifact."""

import fcntl
import os
import resource
import weakref
from pathlib import Path
from typing import Any

from sae_pipeline.engine.store.digests import digest_file
from sae_pipeline.engine.store.manifest import MANIFEST, Manifest
from sae_pipeline.errors import StoreError


class Artifact:
    """Holds a shared lock on its version, so that neither a newer build nor clean-up removes it while it is open."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        path = Path(path).expanduser()
        while True:
            self.folder = path.resolve()
            data = self._hold()
            if data is not None:
                break
            if path.resolve() == self.folder:
                raise StoreError(f"There is no finished artifact at {path}. Check the path, or materialize it first.")
        self.manifest = Manifest.parse(data, path / MANIFEST)

    def _hold(self) -> bytes | None:
        try:
            descriptor = os.open(self.folder / MANIFEST, os.O_RDONLY)
        except (FileNotFoundError, NotADirectoryError):
            return None
        self.close = weakref.finalize(self, os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        try:
            return (self.folder / MANIFEST).read_bytes()
        except FileNotFoundError:  # removed between the open and the lock
            self.close()
            return None

    def __reduce__(self) -> tuple[Any, ...]:
        return Artifact, (self.folder,)

    @property
    def details(self) -> dict[str, Any]:
        return self.manifest.details

    def expect(self, stage: str) -> "Artifact":
        if not self.manifest.key.startswith(f"{stage}/"):
            raise StoreError(f"{self.folder} holds {self.manifest.key}. Give a path under <store>/{stage}/.")
        return self

    def fault(self, name: str, *, deep: bool) -> str | None:
        """What is wrong with one file, if anything. Only a deep check reads it."""
        recorded = self.manifest.files.get(name)
        if recorded is None:
            return "is missing"
        try:
            size = (self.folder / name).stat().st_size
            if size != recorded["size"]:
                return f"has {size:,} bytes, not {recorded['size']:,}"
            if deep and digest_file(self.folder / name) != recorded["digest"]:
                return "has changed bytes"
        except FileNotFoundError:
            return "is missing"
        return None

    def checked(self, name: str, *, deep: bool = True) -> Path:
        """The path of a file that is as it was published."""
        fault = self.fault(name, deep=deep)
        if fault:
            raise StoreError(
                f"{self.folder / name} {fault}. Run `sae-pipeline verify`, then materialize {self.manifest.key} again."
            )
        return self.folder / name


def allow_open_files(count: int) -> None:
    """Each open artifact holds one file, and a large sweep's comparison has more parents than the usual limit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < count + 256:
        resource.setrlimit(resource.RLIMIT_NOFILE, (count + 256 if hard < 0 else min(count + 256, hard), hard))
