"""Opening a listed file, wherever it lies."""

import io
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import BinaryIO

from sae_pipeline.config.suffixes import split_suffix
from sae_pipeline.engine.files.remote import Remote, RemoteError, RemoteStream
from sae_pipeline.engine.files.scan import Scanner
from sae_pipeline.engine.store.digests import stamp
from sae_pipeline.engine.store.listing import ChangedFileError, ListedFile

_SMALL = 1 << 20
_REQUESTS_AT_ONCE = 16


class RawFile:
    is_remote = False

    def __init__(self, listed: ListedFile) -> None:
        self.listed = listed
        self.form, self.compression = split_suffix(listed.path)

    def open(self) -> BinaryIO:
        raise NotImplementedError

    def confirm(self) -> None:
        """Call it after reading. Fails if what was read may not be what was listed."""
        raise NotImplementedError

    def content_hash(self) -> bytes | None:
        """Where it is known without reading."""
        return None

    def can_seek(self) -> bool:
        """Whether a place in it is reached without reading all that comes before."""
        return True

    def fetch(self) -> None:
        """Does the waiting that `open` would do, where that can be done ahead."""


class _LocalFile(RawFile):
    def __init__(self, listed: ListedFile, folder: "RawFolder") -> None:
        super().__init__(listed)
        self._path = listed.locate(folder.files.roots)
        self._stamp = folder.stamps.get(listed.digest)

    def __str__(self) -> str:
        return str(self._path)

    def open(self) -> BinaryIO:
        return self._path.open("rb")

    def confirm(self) -> None:
        if not (self._stamp and self._path.exists() and stamp(self._path.stat()) == self._stamp):
            self.listed.confirm(self._path)

    def content_hash(self) -> bytes:
        return bytes.fromhex(self.listed.digest)


class _RemoteFile(RawFile):
    is_remote = True

    def __init__(self, listed: ListedFile, remote: Remote, path: str) -> None:
        super().__init__(listed)
        self._remote = remote
        self._path = path
        self._faults: list[RemoteError] = []
        self._content: bytes | None = None
        self._first_blocks: dict[int, bytes] = {}

    def __str__(self) -> str:
        return self._remote.shown(self._path)

    def open(self) -> BinaryIO:
        if self._content is not None:
            return io.BytesIO(self._content)
        return io.BufferedReader(
            RemoteStream(self._remote, self._path, self.listed.size, self._faults, self._first_blocks)
        )

    def confirm(self) -> None:
        for fault in self._faults:
            raise fault
        is_fixed = self._content is not None or self._remote.commit
        if not is_fixed and self._remote.digest_now(self._path) != self.listed.digest:
            raise ChangedFileError(f"{self} changed after it was listed. Once it has settled, materialize '*' again.")

    def can_seek(self) -> bool:
        return self._remote.gives_ranges(self._path, self.listed.size)

    def fetch(self) -> None:
        if 0 < self.listed.size <= _SMALL:
            with self.open() as stream:
                content = stream.read()
            self.confirm()
            self._content = content


class RawFolder:
    """All the roots of a dataset."""

    def __init__(self, scanner: Scanner) -> None:
        self.files = scanner.files
        self._remotes = scanner.remotes
        self.stamps = scanner.stamps(_SMALL)

    def file(self, listed: ListedFile) -> RawFile:
        remote = self._remotes.get(listed.root)
        if remote is None:
            return _LocalFile(listed, self)
        is_whole_url = listed.path == remote.name and [entry.path for entry in remote.entries()] == [""]
        return _RemoteFile(listed, remote, "" if is_whole_url else listed.path)

    def fetched(
        self, listing: Iterable[ListedFile], is_needed: Callable[[RawFile], bool]
    ) -> Generator[RawFile, None, None]:
        """In order. Small remote files are fetched side by side, further ahead the more of them have been used."""
        if not self._remotes:
            yield from map(self.file, listing)
            return
        waiting: deque[tuple[RawFile, Future[None] | None]] = deque()

        def first() -> RawFile:
            file, request = waiting.popleft()
            if request:
                request.result()
            return file

        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
            for number, file in enumerate(map(self.file, listing)):
                waiting.append((file, pool.submit(file.fetch) if is_needed(file) else None))
                while len(waiting) > min(number // 4, 2 * _REQUESTS_AT_ONCE):
                    yield first()
            while waiting:
                yield first()
