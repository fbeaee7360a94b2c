"""The files of a store's copy. `docs/store.md` describes them.

Each is named by its content, or by the moment at which it was written. So none is ever replaced by other bytes, and
any number of pushes and pulls may run at once.
"""

import json
import os
import secrets
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Annotated, TypeVar

import fsspec
from pydantic import BaseModel, Field, JsonValue, ValidationError

from sae_pipeline.config.paths import is_url, without_secrets
from sae_pipeline.engine.files.remote import Remote
from sae_pipeline.engine.store.digests import digest_file
from sae_pipeline.engine.store.manifest import check_format
from sae_pipeline.errors import StoreError

T = TypeVar("T")
FORMAT = 1
PIECE_BYTES = 64 << 20
"""A file is stored in pieces of this size, so an interrupted copy goes on within it. It is part of the format."""
THREADS = 8
_WRITE_WHOLE_OR_NOT = {"s3", "s3a", "gs", "gcs", "az", "abfs", "hf"}
"""On other file systems, a reader could see half a file."""
Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]


class File(BaseModel, frozen=True):
    size: int
    digest: Digest

    def pieces(self) -> list[tuple[str, int, int]]:
        """The name, the start and the size of each."""
        starts = range(0, self.size, PIECE_BYTES)
        return [(f"{self.digest}.{n}", start, min(PIECE_BYTES, self.size - start)) for n, start in enumerate(starts)]


class Version(BaseModel, frozen=True):
    key: Annotated[str, Field(pattern=r"^\w+(/\w+)+$")]
    name: Annotated[str, Field(pattern=r"^\d{20}-([0-9a-f]{4}|copy)$")]
    manifest: File
    is_kept: bool = False


class Push(BaseModel):
    """It is written last, so it lists only versions that are whole."""

    format: int = FORMAT
    versions: list[Version] = []
    pins: dict[Digest, dict[str, JsonValue]] = {}


class Bucket:
    def __init__(self, url: str, command: str) -> None:
        """`url` may also be a folder. `command` is for messages."""
        url = url.rstrip("/") if is_url(url) else f"file://{Path(url).expanduser().absolute()}"
        self.shown = without_secrets(url)
        self._remote = Remote(url, command)
        self._system = self._remote.system
        self._root = fsspec.core.strip_protocol(url)
        self._writes_whole = url.partition(":")[0].lower() in _WRITE_WHOLE_OR_NOT

    def _attempt(self, request: Callable[[], T], path: str = "", verb: str = "read") -> T:
        return self._remote.attempt(request, path, verb)

    def sizes(self, folder: str) -> dict[str, int]:
        """Of the files in `pieces` or `pushes`, by name."""

        def listed() -> dict[str, int]:
            with suppress(FileNotFoundError):
                found = self._system.ls(f"{self._root}/{folder}/", detail=True)
                return {each["name"].rpartition("/")[2]: each.get("size") or 0 for each in found}
            return {}

        return self._attempt(listed, folder)

    def read(self, path: str) -> bytes:
        return self._attempt(lambda: bytes(self._system.cat_file(f"{self._root}/{path}")), path)

    def write(self, path: str, content: bytes) -> None:
        """It is read back, and removed if it arrived changed."""
        target = f"{self._root}/{path}"

        def put() -> None:
            if self._writes_whole:
                return self._system.pipe_file(target, content)  # type: ignore[no-any-return]
            temporary = f"{target}.{secrets.token_hex(4)}.tmp"
            self._system.makedirs(target.rpartition("/")[0], exist_ok=True)
            self._system.pipe_file(temporary, content)
            self._system.mv(temporary, target)

        self._attempt(put, path, "write")
        if self.read(path) != content:
            self._attempt(lambda: self._system.rm_file(target), path, "remove")
            raise StoreError(f"{self.shown}/{path} arrived with changed bytes, and was removed. Push again.")

    def contents(self) -> Push:
        """All the pushes together. Of pins that differ, the latest push's counts."""
        names = sorted(name for name in self.sizes("pushes") if name.endswith(".json"))
        with ThreadPoolExecutor(THREADS) as threads:
            pushes = list(threads.map(self._read_push, names))
        versions = dict.fromkeys(version for push in pushes for version in push.versions)
        return Push(versions=list(versions), pins={name: pin for push in pushes for name, pin in push.pins.items()})

    def _read_push(self, name: str) -> Push:
        where = f"{self.shown}/pushes/{name}"
        content = self.read(f"pushes/{name}")
        try:
            found = json.loads(content)
            check_format(found["format"], FORMAT, where)
            return Push.model_validate(found)
        except (ValueError, KeyError, TypeError, ValidationError):
            raise StoreError(f"{where} is damaged, or is not from `push`. Remove it, and push again.") from None

    def record(self, push: Push) -> None:
        self.write(f"pushes/{time.time_ns():020d}-{secrets.token_hex(4)}.json", push.model_dump_json().encode())

    def fetch(self, file: File, target: Path, advance: Callable[[int], None]) -> None:
        """Goes on after the whole pieces that `target` has. It ends with the right digest, or is removed."""
        target.parent.mkdir(parents=True, exist_ok=True)
        target.touch()
        held = target.stat().st_size
        with target.open("r+b") as stream:
            for name, start, size in file.pieces():
                if start + size > held:
                    stream.seek(start)
                    stream.write(self.read(f"pieces/{name}"))
                    stream.flush()
                    advance(size)
            os.fsync(stream.fileno())
        if digest_file(target) == file.digest:
            return
        target.unlink()
        if held:  # the fault may be in what an earlier pull left
            return self.fetch(file, target, advance)
        raise StoreError(
            f"{self.shown}/pieces/{file.digest}.* arrived with changed bytes, so nothing of its version is used. "
            "Pull again. If it stays so, remove those files and push again."
        )
